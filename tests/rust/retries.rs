//! What happens to a message that fails: retries, dead letters, parking and redrives.

use std::time::{Duration, Instant};

use orderlymq::{
    client::{Delivery, Failure},
    model::{GroupConfig, OnExhausted, Ordering, RetryPolicy, names::dead_letter_topic},
    wire::{admin::Resolution, report::StuckBecause},
};

use crate::harness::*;

const ORDERED: [Ordering; 2] = [Ordering::Queue, Ordering::Key];

fn failing(ordering: Ordering, max_retries: u32, on_exhausted: OnExhausted) -> GroupConfig {
    GroupConfig { ordering, retry: RetryPolicy { max_retries, on_exhausted, ..group().retry }, ..group() }
}

async fn dead_letters_reach(shard: &Shard, count: usize) {
    until("dead letters", async || shard.dead_letters().await.len() == count).await;
}

#[tokio::test]
async fn the_retry_limit_leads_to_one_dead_letter_before_the_next_message() {
    for ordering in ORDERED {
        let mut shard = Shard::lone(1, failing(ordering, 2, OnExhausted::DeadLetter)).await;
        send_all(&shard.producer().await, ["k1", "k2"]).await;
        let mut a = shard.puppet("a").await;
        for attempt in 1..=3 {
            assert_eq!(a.expect("k1").await.end(Err(Failure::retry("declined"))).attempt(), attempt);
        }
        let next = a.expect("k2").await;
        shard.restart(0);
        let letters = shard.dead_letters().await;
        let letters: Vec<_> = letters.iter().map(|letter| (letter.offset, letter.attempts, &*letter.error)).collect();
        assert_eq!(letters, [(0, 3, "declined")]);
        next.done();
        shard.progress_reaches(2).await;
        a.expect_nothing().await;

        let reader = shard.client("reader").consumer("reader").subscribe(dead_letter_topic(GROUP));
        assert_eq!(Puppet::start(reader).await.expect("k1").await.done().key(), Some("k"));
    }
}

#[tokio::test]
async fn a_parked_key_waits_alone_and_a_redrive_keeps_its_order() {
    for ordering in ORDERED {
        let mut shard = Shard::lone(1, failing(ordering, 16, OnExhausted::ParkKey)).await;
        let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
        send_all(&producer, ["k1", "k2"]).await;
        a.expect("k1").await.end(Err(Failure::give_up("malformed")));
        send_all(&producer, ["j1", "k3", "j2"]).await;
        a.finish(["j1", "j2"]).await;
        until("the outcomes to be durable", async || shard.group().await.queues[0].lag == 3).await;
        shard.restart(0);
        send_all(&producer, ["k4"]).await;
        a.expect_nothing().await;

        assert_eq!(shard.admin().resolve_dead_letters(GROUP, Some("k"), Resolution::Redrive).await, Ok(1));
        send_all(&producer, ["k5"]).await;
        assert_eq!(a.expect("k1").await.done().attempt(), 1);
        a.finish(numbered("k", 2..6)).await;
        shard.progress_reaches(7).await;
        assert_eq!(shard.dead_letters().await, []);
    }
}

#[tokio::test]
async fn a_blocking_group_skips_nothing_until_it_is_told_to() {
    for ordering in ORDERED {
        let shard = Shard::lone(1, failing(ordering, 0, OnExhausted::Block)).await;
        send_all(&shard.producer().await, ["k1", "k2"]).await;
        let mut a = shard.puppet("a").await;
        a.expect("k1").await.end(Err(Failure::retry("declined")));
        let stuck = eventually("a stuck message", async || shard.group().await.stuck.pop()).await;
        assert_eq!((stuck.why, stuck.last_error.as_deref()), (StuckBecause::Exhausted, Some("declined")));
        a.expect_nothing().await;

        let wrong = shard.orderly_fed("group skip billing --topic orders --queue 0 --offset 1", b"").await;
        assert_eq!(wrong.code, Some(1), "{wrong:?}");
        shard.orderly("group skip billing --topic orders --queue 0 --offset 0").await;
        a.finish(["k2"]).await;
        dead_letters_reach(&shard, 1).await;
    }
}

#[tokio::test]
async fn skipping_a_message_cancels_its_hung_handler() {
    for ordering in ORDERED {
        let shard = Shard::lone(1, failing(ordering, 16, OnExhausted::DeadLetter)).await;
        send_all(&shard.producer().await, ["k1", "k2"]).await;
        let mut a = Puppet::start(shard.consumer("a").concurrency(1)).await;
        // A message that has failed can be skipped at once, without waiting until it counts as stalled.
        a.expect("k1").await.end(Err(Failure::retry("declined")));
        let _hung = a.expect("k1").await;
        shard.orderly("group skip billing --topic orders --queue 0 --offset 0").await;
        a.finish(["k2"]).await;
        a.leave().await;
    }
}

#[tokio::test]
async fn a_skip_reaches_a_consumer_that_was_cut_off_until_the_broker_restarted() {
    for ordering in ORDERED {
        let mut shard = Shard::lone(1, failing(ordering, 16, OnExhausted::ParkKey)).await;
        let (producer, mut a) = (shard.producer().await, Puppet::start(shard.consumer("a").concurrency(1)).await);
        send_all(&producer, ["k1"]).await;
        a.expect("k1").await.end(Err(Failure::retry("declined")));
        let _hung = a.expect("k1").await;
        shard.network.block(shard.node(0), Node::Client("a"));
        shard.orderly("group skip billing --topic orders --queue 0 --offset 0").await;
        shard.restart(0);
        shard.network.sever(Node::Client("a"));
        shard.network.heal();
        shard.orderly("dlq redrive billing --key k").await;
        a.finish(["k1"]).await;
    }
}

#[tokio::test]
async fn a_panic_and_a_timeout_each_cost_an_attempt() {
    let config = GroupConfig { handler_timeout: Some(100), ..failing(Ordering::Queue, 1, OnExhausted::DeadLetter) };
    let shard = Shard::lone(1, config).await;
    send_all(&shard.producer().await, ["panic1", "hang1", "fine1"]).await;
    let handler = async |delivery: Delivery| match text(&delivery) {
        "panic1" => panic!("on purpose"),
        "hang1" => std::future::pending().await,
        _ => Ok(()),
    };
    let _consumer = shard.consumer("a").start(handler).await.unwrap();
    shard.progress_reaches(3).await;
    let letters = shard.dead_letters().await;
    let letters: Vec<_> = letters.iter().map(|letter| (letter.attempts, &*letter.error)).collect();
    assert_eq!(letters, [(2, "the handler panicked: on purpose"), (2, "the handler ran past 100ms")]);
}

#[tokio::test]
async fn a_message_that_kills_its_consumers_runs_out_of_attempts_and_no_other_does() {
    let shard =
        Shard::lone(1, GroupConfig { lease: 1500, ..failing(Ordering::Queue, 1, OnExhausted::DeadLetter) }).await;
    send_all(&shard.producer().await, numbered("k", 0..50)).await;
    let mut deaths = 0;
    while shard.progress().await < 50 {
        let (died, mut death) = tokio::sync::mpsc::unbounded_channel();
        let handler = move |delivery: Delivery| {
            let fatal = text(&delivery) == "k30" && died.send(()).is_ok();
            async move { if fatal { std::future::pending().await } else { Ok(()) } }
        };
        let _consumer = shard.client("a").consumer(GROUP).subscribe(TOPIC).start(handler).await.unwrap();
        tokio::select! {
            _ = death.recv() => deaths += 1,
            () = shard.progress_reaches(50) => {}
        }
        assert!(deaths <= 3, "the message has killed {deaths} consumers");
    }
    assert_eq!(shard.dead_letters().await.iter().map(|letter| letter.offset).collect::<Vec<_>>(), [30]);
}

#[tokio::test]
async fn a_handler_can_put_its_retry_off() {
    let shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, ["k1"]).await;
    let mut a = shard.puppet("a").await;
    let call = a.expect("k1").await;
    let failed_at = Instant::now();
    call.end(Err(Failure::retry_after(Duration::from_secs(1), "later")));
    a.finish(["k1"]).await;
    assert!(failed_at.elapsed() >= Duration::from_millis(950));
}

#[tokio::test]
async fn without_order_a_failure_holds_up_nothing_and_comes_again() {
    let shard = Shard::lone(1, failing(Ordering::None, 1, OnExhausted::DeadLetter)).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    send_all(&producer, ["k0", "k1"]).await;
    let mut calls = [a.next().await, a.next().await];
    calls.sort_by_key(|call| call.delivery.offset());
    let [first, second] = calls;
    first.done();
    second.end(Err(Failure::retry("declined")));
    shard.progress_reaches(2).await;
    let again = a.expect("k1").await.end(Err(Failure::retry("declined")));
    assert_eq!((again.topic(), again.offset(), again.attempt()), (TOPIC, 1, 2));
    dead_letters_reach(&shard, 1).await;
}
