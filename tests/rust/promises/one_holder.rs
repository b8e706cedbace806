use std::time::Duration;

use orderlymq::{
    client::CallError,
    model::{GroupConfig, Ordering, Outcome, RefusalKind},
    wire::native::{Join, Receipt, Receive, Settle, Subscription},
};

use crate::harness::*;

fn short_lease(ordering: Ordering) -> GroupConfig {
    GroupConfig { lease: 3000, ordering, ..group() }
}

#[tokio::test]
async fn a_frozen_holder_wakes_to_start_nothing_that_it_had_fetched() {
    let shard = Shard::lone(1, short_lease(Ordering::Queue)).await;
    send_all(&shard.producer().await, numbered("k", 0..60)).await;
    let mut a = shard.puppet("a").await;
    a.finish(numbered("k", 0..10)).await;
    let stale = a.expect("k10").await;
    shard.progress_reaches(10).await;
    a.member.freeze().await;

    let mut b = shard.puppet("b").await;
    assert!(b.expect("k10").await.done().token() > stale.delivery.token());
    b.finish(numbered("k", 11..50)).await;
    let _running = b.expect("k50").await;
    shard.progress_reaches(50).await;
    stale.done();
    a.member.thaw();
    until("the member to be back", async || shard.group().await.members.len() == 2).await;
    a.expect_nothing().await;
    assert_eq!(shard.progress().await, 50);
}

/// The client above stops itself. Here the requests are made all the same.
#[tokio::test]
async fn a_former_holder_can_neither_commit_nor_read() {
    let shard = Shard::lone(1, short_lease(Ordering::Queue)).await;
    send_all(&shard.producer().await, numbered("k", 0..10)).await;
    let (link, group, member) = (shard.link(), GROUP.to_owned(), "a".to_owned());
    let subscriptions = vec![Subscription { topic: TOPIC.into(), filter: "*".into() }];
    let join =
        Join { group: group.clone(), member: member.clone(), instance: 1, attempt: 1, subscriptions, holding: vec![] };
    let session = link.request(&join, PATIENCE).await.unwrap().session;
    let (capacity, prefetch_messages, prefetch_bytes, wait) = (1, 8, 1 << 20, 10_000);
    let receive = Receive {
        group: group.clone(),
        member: member.clone(),
        session,
        capacity,
        prefetch_messages,
        prefetch_bytes,
        wait,
    };
    let token = link.request(&receive, PATIENCE).await.unwrap().batches[0].token;

    let mut b = shard.puppet("b").await;
    b.finish(numbered("k", 0..5)).await;
    shard.progress_reaches(5).await;
    let outcomes = [1, 7].map(|offset| (Receipt { topic: TOPIC.into(), queue: 0, offset, token }, Outcome::Done));
    let settle = Settle { group, member, outcomes: outcomes.into(), release: vec![] };
    assert_eq!(link.request(&settle, PATIENCE).await.unwrap().stale, [0, 1]);
    let read = link.request(&receive, PATIENCE).await;
    assert!(matches!(&read, Err(CallError::Refused(refusal)) if refusal.kind == RefusalKind::Stale), "{read:?}");
    assert_eq!(shard.progress().await, 5);
}

#[tokio::test]
async fn a_leaving_member_hands_over_when_its_handler_ends_and_at_no_cost() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let shard = Shard::lone(1, GroupConfig { ordering, ..group() }).await;
        send_all(&shard.producer().await, ["k1", "k2"]).await;
        let mut a = shard.puppet("a").await;
        let running = a.expect("k1").await;
        let mut b = shard.puppet("b").await;
        let leaving = a.member.shut_down();
        b.expect_nothing().await;
        running.done();
        assert_eq!(b.expect("k2").await.done().attempt(), 1);
        leaving.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_leaving_member_does_not_keep_other_queues_for_its_slowest_handler() {
    let shard = Shard::lone(2, group()).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    send_all(&producer, ["j1"]).await;
    a.finish(["j1"]).await;
    send_all(&producer, ["k1"]).await;
    let _slow = a.expect("k1").await;
    let mut b = shard.puppet("b").await;
    let _leaving = a.member.shut_down();
    until("the queue to move", async || shard.group().await.queues[0].holder.as_deref() != Some("a")).await;
    send_all(&producer, ["k2", "j2"]).await;
    b.finish(["j2"]).await;
    b.expect_nothing().await;
}

#[tokio::test]
async fn a_killed_assignee_loses_its_work_when_its_lease_runs_out() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let shard = Shard::lone(1, GroupConfig { lease: 2000, ordering, ..group() }).await;
        let mut a = shard.puppet("a").await;
        shard.assign(0, "a").await;
        send_all(&shard.producer().await, ["k1", "k2"]).await;
        let dead = a.expect("k1").await.delivery;
        let mut b = shard.puppet("b").await;
        drop(a);
        b.expect_nothing().await;
        let again = b.expect("k1").await.done();
        assert!(again.token() > dead.token() && again.attempt() == 2, "{dead:?} and then {again:?}");
    }
}

#[tokio::test]
async fn a_live_handler_may_run_for_longer_than_the_lease() {
    let shard = Shard::lone(1, short_lease(Ordering::Key)).await;
    send_all(&shard.producer().await, ["k1"]).await;
    let mut a = shard.puppet("a").await;
    let running = a.expect("k1").await;
    let mut b = shard.puppet("b").await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    b.expect_nothing().await;
    running.done();
    shard.progress_reaches(1).await;
    assert_eq!(shard.group().await.totals.failed_attempts, 0);
}

/// The holder cannot speak for itself meanwhile, so only the log can tell the new leader of it.
async fn lease_outlives_the_leader(mut shard: Shard) {
    send_all(&shard.producer().await, ["k1", "k2"]).await;
    let mut a = shard.puppet("a").await;
    let running = a.expect("k1").await;
    a.member.freeze().await;
    let leader = shard.leader().await;
    shard.restart(leader);
    let mut b = shard.puppet("b").await;
    b.expect_nothing().await;
    let leaving = a.member.shut_down();
    b.expect_nothing().await;
    let first = running.done();
    assert!(b.expect("k2").await.done().token() > first.token());
    leaving.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_lease_outlives_a_restart() {
    lease_outlives_the_leader(Shard::lone(1, group()).await).await;
}

#[tokio::test]
async fn a_lease_on_a_key_outlives_a_change_of_leader() {
    lease_outlives_the_leader(Shard::of_three(1, GroupConfig { ordering: Ordering::Key, ..group() }).await).await;
}

#[tokio::test]
async fn a_member_that_regains_its_work_waits_for_its_own_overdue_handler() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let shard = Shard::lone(1, GroupConfig { lease: 1000, ordering, ..group() }).await;
        send_all(&shard.producer().await, ["k1"]).await;
        let mut a = shard.puppet("a").await;
        let overdue = a.expect("k1").await;
        a.member.freeze().await;
        until("the lease to run out", async || shard.group().await.members.is_empty()).await;
        a.member.thaw();
        until("the member to be back", async || !shard.group().await.members.is_empty()).await;
        a.expect_nothing().await;
        let stale = overdue.done();
        assert!(a.expect("k1").await.done().token() > stale.token());
    }
}

#[tokio::test]
async fn an_overdue_handler_is_cancelled_once_its_queue_comes_back_past_its_message() {
    let shard = Shard::lone(1, short_lease(Ordering::Queue)).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    send_all(&producer, ["k1"]).await;
    let _hung = a.expect("k1").await;
    a.member.freeze().await;
    let mut b = shard.puppet("b").await;
    b.finish(["k1"]).await;
    b.leave().await;
    a.member.thaw();
    send_all(&producer, ["k2"]).await;
    a.finish(["k2"]).await;
}
