use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use orderlymq::{
    client::{Delivery, Failure},
    model::{GroupConfig, Ordering},
};
use parking_lot::Mutex;

use crate::harness::*;

#[tokio::test]
async fn a_topic_of_one_queue_gives_global_order() {
    let shard = Shard::lone(1, group()).await;
    let bodies: Vec<_> = (0..3000).map(|n| format!("{}{n}", ["a", "b", "c", ""][n % 4])).collect();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let mut consumers = Vec::new();
    for name in ["a", "b"] {
        let seen = seen.clone();
        let handler = move |delivery: Delivery| {
            seen.lock().push(text(&delivery).to_owned());
            async { Ok(()) }
        };
        consumers.push(shard.consumer(name).start(handler).await.unwrap());
    }
    send_all(&shard.producer().await, &bodies).await;
    shard.progress_reaches(3000).await;
    assert_eq!(shard.stored(0).await, bodies);
    assert_eq!(*seen.lock(), bodies);
}

#[tokio::test]
async fn a_retry_is_not_overtaken_by_what_was_fetched_behind_it() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let shard = Shard::lone(1, GroupConfig { ordering, ..group() }).await;
        send_all(&shard.producer().await, numbered("k", 1..5)).await;
        let mut a = shard.puppet("a").await;
        a.finish(["k1"]).await;
        let mut attempts = Vec::new();
        for result in [Err(Failure::retry("no")), Err(Failure::retry("no")), Ok(())] {
            attempts.push(a.expect("k2").await.end(result).attempt());
        }
        assert_eq!(attempts, [1, 2, 3]);
        assert_eq!(a.expect("k3").await.done().attempt(), 1);
        a.finish(["k4"]).await;
    }
}

#[tokio::test]
async fn keys_of_one_queue_run_side_by_side_and_messages_without_a_key_do_not() {
    let shard = Shard::lone(1, GroupConfig { ordering: Ordering::Key, ..group() }).await;
    send_all(&shard.producer().await, ["1", "2", "j1", "j2", "k1", "k2"]).await;
    let mut a = shard.puppet("a").await;
    let mut running = HashMap::new();
    for _ in 0..3 {
        let call = a.next().await;
        running.insert(text(&call.delivery).to_owned(), call);
    }
    a.expect_nothing().await;
    for (first, second) in [("k1", "k2"), ("1", "2"), ("j1", "j2")] {
        running.remove(first).unwrap().done();
        a.finish([second]).await;
    }
}

#[tokio::test]
async fn a_key_does_not_move_while_its_message_is_in_a_handler() {
    let shard = Shard::lone(2, GroupConfig { ordering: Ordering::Key, ..group() }).await;
    let keys: Vec<_> = ('a'..='t').collect();
    send_all(&shard.producer().await, (0..30).flat_map(|n| keys.iter().map(move |key| format!("{key}{n}")))).await;
    let mut first = shard.puppet("first").await;
    let mut held = Vec::new();
    for _ in &keys {
        held.push(first.next().await);
    }

    let (busy, seen) = (Arc::new(Mutex::new(HashSet::new())), Arc::new(Mutex::new(HashMap::<_, Vec<_>>::new())));
    let handler = {
        let seen = seen.clone();
        move |delivery: Delivery| {
            let (busy, key) = (busy.clone(), delivery.key().unwrap().to_owned());
            let alone = busy.lock().insert(key.clone());
            seen.lock()
                .entry(key.clone())
                .or_default()
                .push(if alone { text(&delivery) } else { "overlap" }.to_owned());
            async move {
                tokio::time::sleep(Duration::from_millis(10)).await;
                busy.lock().remove(&key);
                Ok(())
            }
        }
    };
    let start = async |name| shard.consumer(name).concurrency(8).start(handler.clone()).await.unwrap();
    let (b, c) = (start("b").await, start("c").await);
    tokio::time::sleep(A_WHILE).await;
    assert_eq!(*seen.lock(), HashMap::new());

    let leaving = first.member.shut_down();
    until("the member to stop asking", async || shard.group().await.members.iter().any(|m| m.subscriptions.is_empty()))
        .await;
    held.into_iter().for_each(|call| _ = call.done());
    leaving.await.unwrap().unwrap();
    b.shutdown().await.unwrap();
    let _b = start("b").await;
    c.shutdown().await.unwrap();
    let _c = start("c").await;
    shard.drained().await;
    let expected = keys.iter().map(|key| (key.to_string(), numbered(&key.to_string(), 1..30)));
    assert_eq!(*seen.lock(), expected.collect());
}
