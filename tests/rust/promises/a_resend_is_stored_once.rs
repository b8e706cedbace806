use std::time::Duration;

use orderlymq::client::SendError;
use tokio::time::sleep;

use crate::harness::*;

const PRODUCER: Node = Node::Client("producer");

#[tokio::test]
async fn pipelined_sends_keep_their_order_through_a_broken_connection() {
    let shard = Shard::lone(1, group()).await;
    let producer = shard.producer().await;
    producer.send(message("k1")).await.unwrap();
    shard.network.block(PRODUCER, shard.node(0));
    for body in numbered("k", 2..6) {
        producer.submit(message(body)).await.unwrap();
        sleep(Duration::from_millis(10)).await;
    }
    shard.network.sever(PRODUCER);
    shard.network.heal();
    producer.flush().await.unwrap();
    assert_eq!(shard.stored(0).await, numbered("k", 1..6));
}

#[tokio::test]
async fn nothing_is_stored_past_a_send_that_failed_for_good() {
    let shard = Shard::lone(1, group()).await;
    let client = shard.client("producer").with_timeout(Duration::from_secs(3));
    let producer = client.producer(TOPIC).start().await.unwrap();
    producer.send(message("k1")).await.unwrap();
    shard.network.block(PRODUCER, shard.node(0));
    let mut pending = Vec::new();
    for body in ["k2", "k3"] {
        pending.push(producer.submit(message(body)).await.unwrap());
    }
    for outcome in pending {
        outcome.await.unwrap_err();
    }
    shard.network.sever(PRODUCER);
    shard.network.heal();

    // The broker is there again, but an application that has not looked at the outcomes must not get past them.
    assert!(matches!(producer.submit(message("k4")).await, Err(SendError::Halted { queue: 0, .. })));
    assert!(matches!(producer.flush().await, Err(SendError::Halted { queue: 0, .. })));
    assert_eq!(shard.stored(0).await, ["k1"]);
    producer.resume(0);
    send_all(&producer, numbered("k", 2..5)).await;
    assert_eq!(shard.stored(0).await, numbered("k", 1..5));
}

/// Stores `k1` without the producer hearing of it, loses the leader, and lets the producer resend.
async fn resend_after_losing_the_leader(mut shard: Shard, comes_back: bool) {
    let producer = shard.producer().await;
    producer.send(message("k0")).await.unwrap();
    shard.nodes().for_each(|node| shard.network.block(node, PRODUCER));
    let first = producer.submit(message("k1")).await.unwrap();
    until("the send to be stored", async || shard.stored(0).await.len() == 2).await;
    let leader = shard.leader().await;
    shard.kill(leader);
    if comes_back {
        shard.start(leader);
    }
    shard.network.sever(PRODUCER);
    shard.network.heal();
    let second = producer.submit(message("k2")).await.unwrap();
    assert_eq!([first.await.unwrap().offset, second.await.unwrap().offset], [1, 2]);
    assert_eq!(shard.stored(0).await, numbered("k", 0..3));
}

#[tokio::test]
async fn a_resend_to_a_new_leader_gets_its_first_offset() {
    resend_after_losing_the_leader(Shard::of_three(1, group()).await, false).await;
}

#[tokio::test]
async fn a_resend_after_a_crash_gets_its_first_offset() {
    resend_after_losing_the_leader(Shard::lone(1, group()).await, true).await;
}
