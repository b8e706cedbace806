use std::{fs, path::PathBuf, time::Duration};

use orderlymq::{
    client::{Message, Selector},
    model::Ordering,
};
use tokio::time::{sleep, timeout};

use crate::{
    faults::load::{Load, QUEUES, group_for_load},
    harness::*,
};

fn small_segments() -> Setup {
    Setup { arguments: vec!["--segment-size", "1048576"], ..Setup::default() }
}

#[tokio::test]
async fn fifty_kills_under_load_lose_no_message_and_no_progress() {
    let mut shard = Shard::launch(small_segments()).await.with(QUEUES, group_for_load(Ordering::Queue)).await;
    let load = Load::start(&shard, Ordering::Queue).await;
    let mut random = fastrand::Rng::with_seed(50);
    for kill in 0..50 {
        // Every fifth kill comes while the broker may still be recovering from the last.
        if kill % 5 != 0 {
            load.flowing().await;
        }
        sleep(Duration::from_millis(random.u64(..60))).await;
        shard.restart(0);
    }
    load.flowing().await;
    let (history, violations) = load.finish(&shard).await;
    assert_eq!(violations, []);
    assert!(history.sends.len() > 100 && !history.progress.is_empty());
}

fn files(shard: &Shard, folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(shard.data(0).join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect();
    paths.sort();
    paths
}

#[tokio::test]
async fn a_missing_index_file_is_rebuilt_from_the_log() {
    let mut shard = Shard::launch(small_segments()).await.with(3, group()).await;
    let by_tag = Selector::custom(|message, _| message.tag().unwrap().parse().unwrap());
    let producer = shard.client("producer").producer(TOPIC).selector(by_tag).start().await.unwrap();
    let mut expected: [Vec<String>; 3] = Default::default();
    // A clean stop leaves a checkpoint that vouches for the file, and a kill leaves records behind that checkpoint.
    for clean in [true, false, false] {
        for n in 0..300 {
            let body = format!("{n:4096}");
            expected[n % 3].push(body.clone());
            producer.submit(Message::new(body).with_tag((n % 3).to_string())).await.unwrap();
        }
        producer.flush().await.unwrap();
        if clean {
            shard.stop(0).await
        } else {
            shard.kill(0)
        }
        fs::remove_file(files(&shard, "index", "idx").last().expect("an index file")).unwrap();
        shard.start(0);
    }
    assert!(files(&shard, "log", "log").len() >= 3);
    for (queue, expected) in (0..).zip(expected) {
        assert!(shard.stored(queue).await == expected, "queue {queue} differs");
        assert_eq!(producer.send(Message::new("more").with_tag(queue.to_string())).await.unwrap().offset, 300);
    }
}

#[tokio::test]
async fn what_two_replicas_acknowledged_outlives_either_of_them() {
    let mut shard = Shard::of_three(1, group()).await;
    let a = shard.leader().await;
    let [b, c] = [1, 2].map(|step| (a + step) % 3);
    shard.kill(c);
    let producer = shard.producer().await;
    for body in numbered("k", 0..100) {
        producer.send(message(body)).await.unwrap();
    }
    shard.kill(b);
    shard.freeze(a);
    [c, b].into_iter().for_each(|replica| shard.start(replica));
    assert_eq!(shard.stored(0).await, numbered("k", 0..100));

    producer.send(message("k100")).await.unwrap();
    shard.thaw(a);
    shard.healthy().await;
    (0..3).for_each(|replica| shard.kill(replica));
    [a, c].into_iter().for_each(|replica| shard.start(replica));
    assert_eq!(shard.stored(0).await, numbered("k", 0..101));
}

#[tokio::test]
async fn a_leader_without_a_majority_neither_acknowledges_nor_delivers() {
    let shard = Shard::of_three(1, group()).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    producer.send(message("k1")).await.unwrap();
    a.finish(["k1"]).await;
    shard.progress_reaches(1).await;
    (0..3).for_each(|replica| shard.isolate(replica));
    let mut pending = producer.submit(message("k2")).await.unwrap();
    assert!(timeout(Duration::from_secs(1), &mut pending).await.is_err());
    a.expect_nothing().await;
    shard.network.heal();
    assert_eq!(pending.await.unwrap().offset, 1);
    a.finish(["k2"]).await;
}
