//! Damaged and full disks, retention, backups, and data from earlier versions.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use futures_util::TryStreamExt;
use orderlymq::{
    client::{Failure, Message, SendError},
    model::{GroupConfig, Ordering, RefusalKind, TopicConfig},
    wire::admin::Query,
};

use crate::harness::*;

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

fn copy_folder(from: &Path, to: &Path) {
    for file in files(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
}

fn disk_use(data: &Path) -> u64 {
    files(data).iter().filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

/// Flips a bit in the stored body `text`, and returns the file's name.
fn damage(data: &Path, text: &str) -> String {
    for file in files(&data.join("log")) {
        let mut bytes = fs::read(&file).unwrap();
        if let Some(at) = memchr::memmem::find(&bytes, text.as_bytes()) {
            bytes[at] ^= 1;
            fs::write(&file, bytes).unwrap();
            return file.file_name().unwrap().to_str().unwrap().into();
        }
    }
    panic!("{text} is not in the log");
}

async fn store(command: &str, data: &Path) -> (bool, String) {
    let ran = run(&format!("store {command} {}", data.display()), "", b"").await;
    (ran.code == Some(0), ran.stdout + &ran.stderr)
}

const BODIES: [&str; 3] = ["order1111", "order2222", "order3333"];

#[tokio::test]
async fn f15_a_replica_heals_a_damaged_record_from_its_peers() {
    let mut shard = Shard::of_three(1, group()).await;
    send_all(&shard.producer().await, BODIES).await;
    let victim = shard.leader().await;
    shard.stop(victim).await;
    damage(&shard.data(victim), BODIES[1]);
    assert!(!store("verify", &shard.data(victim)).await.0);
    shard.start(victim);
    shard.make_leader(victim).await;
    let mut ann = shard.puppet("ann").await;
    ann.finish(BODIES).await;
    // Another election may have let a peer serve the consumer.
    until("the replica to heal", async || {
        shard.make_leader(victim).await;
        shard.orderly_fed(&format!("query {TOPIC}"), b"").await;
        files(&shard.data(victim).join("log"))
            .iter()
            .any(|file| memchr::memmem::find(&fs::read(file).unwrap_or_default(), BODIES[1].as_bytes()).is_some())
    })
    .await;
    shard.stop(victim).await;
    assert_eq!(store("verify", &shard.data(victim)).await, (true, "the data folder is sound\n".into()));
}

#[tokio::test]
async fn f15_a_lone_broker_names_the_damaged_file_and_neither_skips_nor_drops() {
    let mut shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, BODIES).await;
    shard.stop(0).await;
    let file = damage(&shard.data(0), BODIES[1]);
    shard.start(0);
    let mut ann = shard.puppet("ann").await;
    ann.finish([BODIES[0]]).await;
    ann.expect_nothing().await;
    let query = shard.orderly_fed(&format!("query {TOPIC}"), b"").await;
    assert!(query.stderr.contains(&file) && query.stderr.contains("orderly store verify"), "{query:?}");
    ann.leave().await;
    shard.stop(0).await;

    for command in ["verify", "repair"] {
        let (sound, said) = store(command, &shard.data(0)).await;
        assert!(!sound && said.contains(&file) && said.contains("topic orders queue 0 offset 1"), "{said}");
    }
    assert!(store("repair --accept-loss", &shard.data(0)).await.0);
    let (sound, dump) = store("dump", &shard.data(0)).await;
    assert!(sound && dump.contains("ORDERLY_LOST") && dump.matches(r#""topic":"orders""#).count() == 3, "{dump}");
    shard.start(0);
    let mut bob = shard.puppet("bob").await;
    assert!(bob.next().await.done().body().iter().all(|byte| *byte == 0));
    bob.finish([BODIES[2]]).await;
}

#[tokio::test]
async fn damage_after_the_checkpoint_is_not_taken_for_a_torn_tail() {
    let mut shard = Shard::lone(1, group()).await;
    let producer = shard.producer().await;
    for body in BODIES {
        producer.send(message(body)).await.unwrap();
    }
    shard.kill(0);
    drop(fs::remove_file(shard.data(0).join("checkpoint")));
    let file = damage(&shard.data(0), BODIES[1]);
    let ran = run(&format!("broker --metrics-port 0 --data {}", shard.data(0).display()), "", b"").await;
    assert!(ran.code != Some(0) && ran.stderr.contains(&file) && ran.stderr.contains("orderly store"), "{ran:?}");
}

#[tokio::test]
async fn a_replica_with_a_damaged_tail_rejoins_as_a_new_one() {
    let mut shard = Shard::of_three(1, group()).await;
    let (producer, victim) = (shard.producer().await, shard.leader().await);
    for body in BODIES {
        producer.send(message(body)).await.unwrap();
    }
    shard.stop(victim).await;
    shard.missed(victim).await;
    fs::remove_file(shard.data(victim).join("checkpoint")).unwrap();
    damage(&shard.data(victim), BODIES[1]);
    shard.start(victim);
    shard.make_leader(victim).await;
    assert_eq!(shard.stored(0).await, BODIES);
}

#[tokio::test]
async fn other_damaged_files_are_rebuilt_or_reported_and_never_taken_for_empty() {
    let mut shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, BODIES).await;
    shard.stop(0).await;
    let data = shard.data(0);
    for (name, repair) in [("checkpoint", "repair"), ("node", "repair --alone")] {
        fs::write(data.join(name), "").unwrap();
        let ran = run(&format!("broker --metrics-port 0 --data {}", data.display()), "", b"").await;
        assert!(
            ran.code != Some(0) && ran.stderr.contains(&format!("{name} in the data folder is damaged")),
            "{ran:?}"
        );
        assert!(store(repair, &data).await.0);
    }
    shard.start(0);
    assert_eq!(shard.stored(0).await, BODIES);
    shard.stop(0).await;

    let index = files(&data.join("index")).remove(0);
    let mut bytes = fs::read(&index).unwrap();
    bytes[30] ^= 1;
    fs::write(index, bytes).unwrap();
    shard.start(0);
    shard.puppet("ann").await.finish(BODIES).await;
}

#[tokio::test]
async fn a_backup_of_one_replica_restores_the_shard_with_its_progress() {
    let mut shard = Shard::of_three(1, group()).await;
    send_all(&shard.producer().await, BODIES).await;
    let mut ann = shard.puppet("ann").await;
    ann.finish([BODIES[0]]).await;
    shard.progress_reaches(1).await;
    ann.expect(BODIES[1]).await.end(Err(Failure::retry("later")));
    drop(ann);
    // A frozen process leaves its files as a volume snapshot would find them.
    let (backup, leader) = (tempfile::tempdir().unwrap(), shard.leader().await);
    shard.freeze(leader);
    copy_folder(&shard.data(leader), backup.path());
    (0..3).for_each(|replica| shard.wipe(replica));

    copy_folder(backup.path(), &shard.data(0));
    assert!(store("repair --alone", &shard.data(0)).await.0);
    (0..3).for_each(|replica| shard.start(replica));
    shard.admin().resize(0, 3).await.unwrap();
    shard.make_leader(1).await;
    assert_eq!((shard.stored(0).await, shard.progress().await), (BODIES.map(String::from).to_vec(), 1));
}

/// About 4 MB in messages of 4 KB, whose keys are `0` to `9`.
async fn send_bulk(shard: &Shard) {
    let producer = shard.producer().await;
    for count in 0..1_000 {
        producer.submit(Message::new(vec![b'x'; 4_000]).with_key((count % 10).to_string())).await.unwrap();
        if count % 10 == 0 {
            producer.flush().await.unwrap();
        }
    }
    producer.flush().await.unwrap();
}

#[tokio::test]
async fn a_parked_key_and_a_small_topic_do_not_pin_the_log_on_any_replica() {
    let setup = Setup { replicas: 3, arguments: vec!["--segment-size", "65536"], ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(1, GroupConfig { ordering: Ordering::Key, ..group() }).await;
    shard.admin().declare_topic(TopicConfig { retention: 1, ..TopicConfig::new(TOPIC, 1) }).await.unwrap();
    shard.admin().declare_topic(TopicConfig::new("audit", 1)).await.unwrap();
    let (producer, audit) = (shard.producer().await, shard.client("audit").producer("audit").start().await.unwrap());
    let (mut worker, joining) = Member::spawn(shard.consumer("worker"), async |delivery| {
        if delivery.body().starts_with(b"stuck") { Err(Failure::give_up("no")) } else { Ok(()) }
    });
    joining.await.unwrap().unwrap();
    for round in 0..3 {
        producer.send(message(format!("stuck{round}"))).await.unwrap();
        audit.send(message(round)).await.unwrap();
        send_bulk(&shard).await;
    }
    until("all but the parked key to be consumed", async || shard.group().await.queues[0].lag == 3).await;
    worker.shut_down().await.unwrap().unwrap();
    for replica in 0..3 {
        until("the space to be freed", async || disk_use(&shard.data(replica)) < 1_000_000).await;
    }

    shard.replace_volume(2).await;
    shard.make_leader(2).await;
    let audited: Vec<_> =
        shard.admin().query(Query { topic: "audit".into(), ..Query::default() }).try_collect().await.unwrap();
    assert_eq!(audited.iter().map(|found| &found.stored.message.body[..]).collect::<Vec<_>>(), [b"0", b"1", b"2"]);
    shard.orderly(&format!("dlq redrive {GROUP} --all")).await;
    shard.puppet("ann").await.finish(numbered("stuck", 0..3)).await;
}

/// `tests/fixtures/format-1` was written by the first version, and must never change. `orders` has `a0` to `a2`, whose
/// key is parked, and `b0` to `b2`, of which `b0` is consumed. Its oldest files are packs, and `b2` follows its checkpoint.
#[tokio::test]
async fn a_data_folder_of_format_1_opens_whole() {
    let mut shard = Shard::launch(Setup::default()).await;
    shard.wipe(0);
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1"), &shard.data(0));
    assert!(store("verify", &shard.data(0)).await.0);
    shard.start(0);
    let mut ann = shard.puppet("ann").await;
    ann.finish(["b1", "b2"]).await;
    assert_eq!(
        shard.dead_letters().await.iter().map(|letter| (letter.offset, letter.parked)).collect::<Vec<_>>(),
        [(0, true)]
    );
    shard.orderly(&format!("dlq redrive {GROUP} --all")).await;
    ann.finish(numbered("a", 0..3)).await;
}

/// Makes the fixture of a new format, in `ORDERLY_FIXTURE`.
#[tokio::test]
#[ignore = "run by hand when the format changes"]
async fn write_fixture() {
    let setup = Setup { arguments: vec!["--segment-size", "4096"], ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(1, GroupConfig { ordering: Ordering::Key, ..group() }).await;
    shard.admin().declare_topic(TopicConfig { retention: 1, ..TopicConfig::new(TOPIC, 1) }).await.unwrap();
    let (producer, mut ann) = (shard.producer().await, shard.puppet("ann").await);
    send_all(&producer, numbered("a", 0..3)).await;
    ann.expect("a0").await.end(Err(Failure::give_up("no")));
    for body in numbered("c", 0..40).into_iter().chain(["b0".into()]) {
        producer.send(message(&body)).await.unwrap();
        ann.finish([body]).await;
    }
    ann.leave().await;
    producer.send(message("b1")).await.unwrap();
    until("a pack", async || {
        files(&shard.data(0)).iter().any(|file| file.extension().is_some_and(|kind| kind == "pack"))
    })
    .await;
    shard.stop(0).await;
    shard.start(0);
    producer.send(message("b2")).await.unwrap();
    shard.kill(0);
    ["reserve", "log/spare.tmp"].into_iter().for_each(|name| drop(fs::remove_file(shard.data(0).join(name))));
    copy_folder(&shard.data(0), Path::new(&std::env::var("ORDERLY_FIXTURE").unwrap()));
}

/// A broker whose data folder is on the small file system that `tests/run` mounts.
async fn on_small_disk() -> (Shard, PathBuf) {
    let disk = PathBuf::from(std::env::var_os("ORDERLY_SMALL_DISK").expect("tests/run mounts a small file system"));
    fs::read_dir(&disk).unwrap().flatten().for_each(|entry| fs::remove_dir_all(entry.path()).unwrap());
    let mut shard = Shard::launch(Setup::default()).await;
    shard.wipe(0);
    fs::create_dir(disk.join("data")).unwrap();
    std::os::unix::fs::symlink(disk.join("data"), shard.data(0)).unwrap();
    shard.start(0);
    (shard.with(1, group()).await, disk)
}

fn is_full<T>(sent: &Result<T, SendError>) -> bool {
    match sent {
        Err(SendError::Refused(refusal)) if refusal.kind == RefusalKind::Full => true,
        Err(other) => panic!("{other}"),
        Ok(_) => false,
    }
}

fn padded(count: u64) -> Message {
    Message::new(format!("{count:60000}"))
}

#[tokio::test]
#[ignore = "needs the small file system that tests/run mounts"]
async fn small_disk_o12_sends_stop_at_the_watermark_while_all_else_goes_on() {
    let (mut shard, _) = on_small_disk().await;
    shard.admin().declare_topic(TopicConfig { retention: 1, ..TopicConfig::new(TOPIC, 1) }).await.unwrap();
    let (producer, mut stored) = (shard.producer().await, 0);
    until("the disk to be full", async || {
        while !is_full(&producer.send(padded(stored)).await) {
            stored += 1;
        }
        shard.report().await.disk.full
    })
    .await;
    assert!(shard.report().await.disk.free_bytes > 1 << 20, "sends have run past the watermark");
    shard.restart(0);
    let mut ann = shard.puppet("ann").await;
    for count in 0..stored {
        assert_eq!(text(&ann.next().await.done()).trim(), count.to_string());
    }
    until("sends to resume unaided", async || !is_full(&producer.send(padded(stored)).await)).await;
    assert_eq!(ann.next().await.delivery.offset(), stored);
}

#[tokio::test]
#[ignore = "needs the small file system that tests/run mounts"]
async fn small_disk_f13_a_disk_that_something_else_fills_stops_sends_only_while_it_is_full() {
    let (shard, disk) = on_small_disk().await;
    let (producer, mut stored) = (shard.producer().await, 0);
    let hog = disk.join("hog");
    for _ in 0..3 {
        fs::create_dir(&hog).unwrap();
        let filling = hog.clone();
        let filled = tokio::task::spawn_blocking(move || {
            std::io::copy(&mut std::io::repeat(1), &mut fs::File::create(filling.join("file"))?)
        });
        while !is_full(&producer.send(message(stored)).await) {
            stored += 1;
        }
        assert_eq!(filled.await.unwrap().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
        assert_eq!(shard.stored(0).await.len() as u64, stored);
        fs::remove_dir_all(&hog).unwrap();
        until("sends to resume unaided", async || !is_full(&producer.send(message(stored)).await)).await;
        stored += 1;
    }
    assert_eq!(shard.stored(0).await, numbered("", 0..stored));
}
