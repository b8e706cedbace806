//! When the feature level rises, among replicas of this version. `upgrades` has the tests beside the oldest version.

use std::fs;

use orderlymq::{
    client::CallError,
    model::{FEATURE_LEVEL, RefusalKind},
    wire::admin::{CheckLevel, Describe},
};

use crate::harness::{Version::Current, *};

const HOLD: [&str; 2] = ["--feature-level", "1"];
const DELAY: [&str; 2] = ["--feature-level-delay", "1h"];

#[tokio::test]
async fn a_new_shard_begins_at_the_highest_level_whatever_the_delay() {
    for replicas in [0, 3] {
        let shard = Shard::launch(Setup { replicas, arguments: DELAY.into(), ..Setup::default() }).await;
        assert_eq!(shard.report().await.feature_level, FEATURE_LEVEL);
    }
}

#[tokio::test]
async fn the_level_rises_only_when_no_replica_holds_it_delays_it_or_is_missing() {
    let mut shard = Shard::launch(Setup { replicas: 3, arguments: HOLD.into(), ..Setup::default() }).await;
    shard.roll(&[2, 1], Current, &[]).await;
    shard.level_stays(1).await;
    shard.stop(0).await;
    shard.level_stays(1).await;
    shard.replace(0, Current, &DELAY).await;
    shard.healthy().await;
    shard.level_stays(1).await;
    shard.roll(&[0], Current, &[]).await;
    shard.level_reaches(FEATURE_LEVEL).await;
    shard.logs(0, "the feature level has risen").await;

    shard.roll(&[0], Current, &HOLD).await;
    shard.level_stays(FEATURE_LEVEL).await;
}

#[tokio::test]
async fn the_hook_of_a_version_that_cannot_read_the_shard_is_refused() {
    let shard = Shard::lone(1, group()).await;
    let check = async |supported| shard.link().request(&CheckLevel { supported }, PATIENCE).await;
    check(FEATURE_LEVEL).await.unwrap();
    let Err(CallError::Refused(refusal)) = check(FEATURE_LEVEL - 1).await else { panic!("it was not refused") };
    assert_eq!(refusal.kind, RefusalKind::Conflict);
    assert!(refusal.text.contains(&format!("at feature level {FEATURE_LEVEL}")), "{refusal}");

    // The oldest version's hook is known by asking for this, and no client of this version may pass for it.
    let bare = Describe { topics: Some(vec![]), groups: Some(vec![]) };
    assert_eq!(shard.admin().describe(&bare).await.unwrap()[0].wanted_replicas, 1);
}

#[tokio::test]
async fn a_folder_of_a_higher_level_is_refused_unharmed() {
    let mut shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, ["k1"]).await;
    shard.stop(0).await;
    for file in ["node", "checkpoint"].map(|name| shard.data(0).join(name)) {
        let mut bytes = fs::read(&file).unwrap();
        let half = bytes.len() / 2;
        for copy in bytes.chunks_mut(half) {
            assert_eq!(copy[4..8], FEATURE_LEVEL.to_le_bytes());
            copy[4..8].copy_from_slice(&(FEATURE_LEVEL + 1).to_le_bytes());
            let checksum = crc32fast::hash(&copy[..20]);
            copy[20..24].copy_from_slice(&checksum.to_le_bytes());
        }
        fs::write(file, bytes).unwrap();
    }
    assert_refuses_folder(Current, &shard.data(0), FEATURE_LEVEL + 1).await;
}
