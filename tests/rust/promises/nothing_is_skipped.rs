use orderlymq::{
    model::{GroupConfig, Ordering, Start},
    wire::admin::Reset,
};

use crate::harness::*;

#[tokio::test]
async fn the_next_holder_begins_where_the_last_handler_ended() {
    let shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, numbered("k", 0..10)).await;
    let mut a = shard.puppet("a").await;
    a.finish(numbered("k", 0..3)).await;
    let running = a.expect("k3").await;
    let mut b = shard.puppet("b").await;
    shard.assign(0, "b").await;
    b.expect_nothing().await;
    running.done();
    b.finish(numbered("k", 4..10)).await;
    a.expect_nothing().await;
}

#[tokio::test]
async fn progress_does_not_roll_back_when_an_old_leader_leads_again() {
    let mut shard = Shard::of_three(1, group()).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    send_all(&producer, numbered("k", 0..100)).await;
    a.finish(numbered("k", 0..100)).await;
    shard.progress_reaches(100).await;
    let old = shard.leader().await;
    shard.kill(old);
    send_all(&producer, numbered("k", 100..500)).await;
    a.finish(numbered("k", 100..500)).await;
    a.leave().await;

    shard.start(old);
    shard.make_leader(old).await;
    assert_eq!(shard.progress().await, 500);
    send_all(&producer, ["k500"]).await;
    shard.puppet("a").await.finish(["k500"]).await;
}

#[tokio::test]
async fn work_settled_out_of_order_stays_settled_and_the_rest_is_not_passed() {
    let mut shard = Shard::of_three(1, GroupConfig { ordering: Ordering::Key, ..group() }).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    send_all(&producer, ["j1"]).await;
    let slow = a.expect("j1").await;
    send_all(&producer, ["j2", "k1", "k2"]).await;
    a.finish(["k1", "k2"]).await;
    until("the outcomes to be durable", async || shard.group().await.queues[0].lag == 2).await;
    (0..3).for_each(|replica| shard.restart(replica));
    assert_eq!(shard.progress().await, 0);
    slow.done();
    a.finish(["j2"]).await;
    shard.progress_reaches(4).await;
    a.expect_nothing().await;
}

#[tokio::test]
async fn a_reset_waits_for_the_running_handler_and_is_not_undone_by_it() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let shard = Shard::lone(1, GroupConfig { ordering, ..group() }).await;
        send_all(&shard.producer().await, numbered("k", 0..5)).await;
        let mut a = shard.puppet("a").await;
        a.finish(numbered("k", 0..3)).await;
        let running = a.expect("k3").await;
        let reset = Reset { group: GROUP.into(), topic: Some(TOPIC.into()), queue: Some(0), to: Start::Offset(1) };
        shard.admin().reset(&reset).await.unwrap();
        a.expect_nothing().await;
        running.done();
        a.finish(numbered("k", 1..5)).await;
    }
}

#[tokio::test]
async fn a_paused_group_goes_on_where_it_stopped() {
    let shard = Shard::lone(1, group()).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    send_all(&producer, ["k1", "k2"]).await;
    let running = a.expect("k1").await;
    shard.admin().declare_group(GroupConfig { paused: true, ..group() }).await.unwrap();
    a.expect_nothing().await;
    running.done();
    a.expect_nothing().await;
    shard.admin().declare_group(group()).await.unwrap();
    a.finish(["k2"]).await;
}
