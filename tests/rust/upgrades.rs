//! This version beside the oldest one, of feature level 1. `tests/run upgrade` builds that, and runs these tests.

use futures_util::TryStreamExt;
use orderlymq::{
    client::{Failure, Message},
    model::{self, FEATURE_LEVEL, GroupConfig, Ordering, Properties, TopicConfig},
    wire::{admin::Query, native::Send},
};
use tokio::net::TcpStream;

use crate::{
    faults::load::{Load, QUEUES, group_for_load},
    harness::{
        Version::{Current, Oldest},
        *,
    },
};

const SMALL_SEGMENTS: [&str; 2] = ["--segment-size", "1048576"];

impl Shard {
    /// Runs a command of the oldest version, and so its Rust client. It must succeed.
    async fn oldest(&self, line: &str, input: &str) -> String {
        let ran = Oldest.run(line, &self.addresses(), input.as_bytes()).await;
        assert_eq!(ran.code, Some(0), "orderly {line}: {ran:?}");
        ran.stdout
    }

    /// The Rust client offers no delays, so this is a bare request. `topic` has one queue.
    async fn send_delayed(&self, topic: &str, body: &'static str, seconds: &str) {
        let properties = Properties::from_pairs([("TIMER_DELAY_SEC", seconds)]).unwrap();
        let messages = vec![(0, model::Message { body: body.into(), properties, ..Default::default() })];
        let send = Send { topic: topic.into(), placed_by: (1, Default::default()), number: None, messages };
        self.link().request(&send, PATIENCE).await.unwrap();
    }

    async fn bodies_in(&self, topic: &str) -> Vec<Vec<u8>> {
        let (admin, query) = (self.admin(), Query { topic: topic.into(), ..Query::default() });
        admin.query(query).map_ok(|found| found.stored.message.body.to_vec()).try_collect().await.unwrap()
    }

    /// Writes so much that a replica that lacks it needs a copy rather than entries.
    async fn outrun_entries(&self) {
        let producer = self.producer().await;
        for _ in 0..8 {
            producer.send(Message::new(vec![b'x'; 1 << 20])).await.unwrap();
        }
        tokio::time::sleep(2 * A_WHILE).await;
    }
}

#[tokio::test]
#[ignore = "needs the oldest version"]
async fn its_folder_opens_whole_with_parked_keys_dead_letters_and_pending_delays() {
    let by_key = GroupConfig { ordering: Ordering::Key, ..group() };
    let mut shard = Shard::launch(Setup { version: Oldest, ..Setup::default() }).await.with(1, by_key).await;
    shard.admin().declare_topic(TopicConfig::new("later", 1)).await.unwrap();
    let park = async |shard: &Shard, key: &str| {
        send_all(&shard.producer().await, [format!("{key}0"), format!("{key}1")]).await;
        let mut ann = shard.puppet("ann").await;
        ann.expect(&format!("{key}0")).await.end(Err(Failure::give_up("declined")));
        send_all(&shard.producer().await, ["done0"]).await;
        ann.finish(["done0"]).await;
        ann.leave().await;
    };
    // The first key is parked in the checkpoint, and the second in the log after it.
    park(&shard, "a").await;
    shard.replace(0, Oldest, &[]).await;
    park(&shard, "b").await;
    send_all(&shard.producer().await, ["c0"]).await;
    let (messages, letters) = (shard.stored(0).await, shard.dead_letters().await);
    assert!(letters.len() == 2 && letters.iter().all(|letter| letter.parked), "{letters:?}");
    shard.send_delayed("later", "distant", "3600").await;
    shard.send_delayed("later", "near", "3").await;
    shard.kill(0);

    shard.orderly(&format!("store verify {}", shard.data(0).display())).await;
    shard.replace(0, Current, &[]).await;
    shard.level_reaches(FEATURE_LEVEL).await;
    assert_eq!((shard.stored(0).await, shard.dead_letters().await), (messages, letters));
    let mut ann = shard.puppet("ann").await;
    ann.finish(["c0"]).await;
    ann.expect_nothing().await;
    for key in ["a", "b"] {
        shard.orderly(&format!("dlq redrive {GROUP} --key {key}")).await;
        ann.finish(numbered(key, 0..2)).await;
    }
    until("the delayed message", async || !shard.bodies_in("later").await.is_empty()).await;
    assert_eq!(shard.bodies_in("later").await, [b"near"]);
}

#[tokio::test]
#[ignore = "needs the oldest version"]
async fn its_client_and_commands_work_at_the_highest_level() {
    let shard = Shard::of_three(1, GroupConfig { ordering: Ordering::Key, ..group() }).await;
    assert_eq!(shard.report().await.feature_level, FEATURE_LEVEL);
    shard.oldest(&format!("send {TOPIC} --key k"), "k0\nk1\nk2\n").await;
    let mut ann = shard.puppet("ann").await;
    ann.expect("k0").await.end(Err(Failure::give_up("declined")));
    until("a dead letter", async || !shard.dead_letters().await.is_empty()).await;
    ann.leave().await;

    assert!(shard.oldest(&format!("dlq list {GROUP}"), "").await.contains("declined"));
    assert!(shard.oldest(&format!("describe group {GROUP}"), "").await.contains("Parked"));
    shard.oldest(&format!("dlq redrive {GROUP} --all"), "").await;
    assert_eq!(shard.oldest(&format!("consume {TOPIC} --group {GROUP} --count 3"), "").await, "k0\nk1\nk2\n");
    shard.drained().await;
    assert!(shard.oldest(&format!("query {TOPIC} --key k"), "").await.contains("k2"));
    let in_sync = async || shard.oldest(&format!("describe topic {TOPIC}"), "").await.contains("3/3");
    until("its description of the replicas", in_sync).await;
}

#[tokio::test]
#[ignore = "needs the oldest version"]
async fn three_replicas_under_load_go_halfway_up_back_and_all_the_way_losing_nothing() {
    let setup = Setup { replicas: 3, version: Oldest, arguments: SMALL_SEGMENTS.into(), ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(QUEUES, group_for_load(Ordering::Key)).await;
    let load = Load::start(&shard, Ordering::Key).await;
    load.flowing().await;

    // This version leads a follower of each version, so the oldest must apply all that it writes at level 1.
    shard.roll(&[2, 1], Current, &SMALL_SEGMENTS).await;
    until("this version to lead", async || {
        let old_leads = shard.leader().await == 0;
        if old_leads {
            shard.roll(&[0], Oldest, &SMALL_SEGMENTS).await;
        }
        !old_leads
    })
    .await;
    load.flowing().await;
    shard.level_stays(1).await;

    shard.roll(&[1, 2], Oldest, &SMALL_SEGMENTS).await;
    load.flowing().await;

    shard.roll(&[2, 1, 0], Current, &SMALL_SEGMENTS).await;
    shard.level_reaches(FEATURE_LEVEL).await;
    load.flowing().await;
    let (_, violations) = load.finish(&shard).await;
    assert!(violations.is_empty(), "{violations:#?}");
    shard.assert_none_crashed();
}

#[tokio::test]
#[ignore = "needs the oldest version"]
async fn it_refuses_a_risen_folder_unharmed_whether_entries_or_a_copy_filled_it() {
    let setup = Setup { replicas: 3, arguments: SMALL_SEGMENTS.into(), ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(1, group()).await;
    shard.logs(2, "the feature level has risen").await;
    // Killed so early, a replica has taken no checkpoint of its own.
    shard.kill(2);
    assert_refuses_folder(Oldest, &shard.data(2), FEATURE_LEVEL).await;

    until("a copy to fill the folder", async || {
        shard.outrun_entries().await;
        shard.replace_volume(2).await;
        let mut files = std::fs::read_dir(shard.data(2).join("log")).unwrap().flatten();
        files.any(|file| file.path().extension().is_some_and(|extension| extension == "pack"))
    })
    .await;
    shard.kill(2);
    assert_refuses_folder(Oldest, &shard.data(2), FEATURE_LEVEL).await;

    shard.orderly(&format!("store repair --alone {}", shard.data(2).display())).await;
    assert_refuses_folder(Oldest, &shard.data(2), FEATURE_LEVEL).await;
}

#[tokio::test]
#[ignore = "needs the oldest version"]
async fn with_an_outdated_or_an_empty_volume_it_gets_nothing_of_a_risen_shard() {
    let setup = Setup { replicas: 3, version: Oldest, arguments: SMALL_SEGMENTS.into(), ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(1, group()).await;
    shard.roll(&[0, 1], Current, &SMALL_SEGMENTS).await;
    shard.stop(2).await;
    let outdated = shard.data(2).with_extension("outdated");
    assert!(std::process::Command::new("cp").arg("-a").arg(shard.data(2)).arg(&outdated).status().unwrap().success());
    // With this folder it is as if the replica had agreed to the level, and gone back before the entry reached it.
    shard.start(2);
    shard.level_reaches(FEATURE_LEVEL).await;
    shard.wipe(2);
    std::fs::rename(outdated, shard.data(2)).unwrap();

    let is_left_out = async |shard: &mut Shard| {
        until("it to listen", async || TcpStream::connect(shard.peer_address(2)).await.is_ok()).await;
        shard.logs(shard.leader().await, "so it is left out").await;
        shard.outrun_entries().await;
        shard.missed(2).await;
        shard.stop(2).await;
        let dump = shard.oldest(&format!("store dump {}", shard.data(2).display()), "").await;
        assert!(!dump.contains(r#""change":null"#) && !dump.contains("bodyBase64"), "it has stored a newer record");
    };
    shard.replace(2, Oldest, &SMALL_SEGMENTS).await;
    is_left_out(&mut shard).await;
    std::fs::remove_dir_all(shard.data(2)).unwrap();
    shard.start(2);
    is_left_out(&mut shard).await;

    shard.replace(2, Current, &SMALL_SEGMENTS).await;
    shard.healthy().await;
}
