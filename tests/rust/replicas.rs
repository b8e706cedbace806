//! Replicas that leave, return, lose their volumes and change in number.

use std::time::Duration;

use orderlymq::{
    client::{CallError, Client, Message},
    model::{GroupConfig, Ordering, RefusalKind},
    wire::Link,
};
use tokio::time::Instant;

use crate::harness::*;

#[tokio::test]
async fn a_rolling_restart_fails_no_send_and_repeats_no_delivery() {
    let mut shard = Shard::of_three(1, group()).await;
    let (producer, mut a) = (shard.producer().await, shard.puppet("a").await);
    let rolled = tokio_util::sync::CancellationToken::new();
    let rolling = async {
        for replica in 0..3 {
            shard.stop(replica).await;
            shard.start(replica);
            shard.healthy().await;
        }
        rolled.cancel();
    };
    let flowing = async {
        for offset in (0..).take_while(|_| !rolled.is_cancelled()) {
            assert_eq!(producer.send(message(format!("k{offset}"))).await.unwrap().offset, offset);
            a.finish([format!("k{offset}")]).await;
        }
    };
    tokio::join!(rolling, flowing);
}

/// A client that can reach only `follower`.
fn outsider(shard: &Shard, follower: usize) -> Client {
    shard.network.separate(Node::Client("outsider"), shard.nodes().filter(|node| *node != shard.node(follower)));
    Client::from(orderlymq::wire::Cluster::new(&shard.address(follower), shard.network.dialer("outsider"), None))
}

#[tokio::test]
async fn a_follower_relays_for_a_client_that_cannot_reach_the_leader() {
    let shard = Shard::of_three(1, group()).await;
    let client = outsider(&shard, (shard.leader().await + 1) % 3);
    send_all(&client.producer(TOPIC).start().await.unwrap(), numbered("k", 0..100)).await;
    Puppet::start(client.consumer(GROUP).subscribe(TOPIC)).await.finish(numbered("k", 0..100)).await;
}

#[tokio::test]
async fn messages_that_are_lost_with_a_relay_are_delivered_again() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let shard = Shard::of_three(1, GroupConfig { ordering, ..group() }).await;
        let (leader, producer) = (shard.leader().await, shard.producer().await);
        let follower = (leader + 1) % 3;
        let mut consumer = Puppet::start(outsider(&shard, follower).consumer(GROUP).subscribe(TOPIC)).await;
        send_all(&producer, ["k0"]).await;
        consumer.finish(["k0"]).await;
        shard.progress_reaches(1).await;

        shard.network.block(shard.node(leader), shard.node(follower));
        send_all(&producer, ["k1"]).await;
        consumer.expect_nothing().await;
        shard.network.sever(shard.node(follower));
        shard.network.heal();
        send_all(&producer, ["k2"]).await;
        consumer.finish(["k1", "k2"]).await;
    }
}

#[tokio::test]
async fn a_client_leaves_a_replica_that_stays_without_a_leader() {
    let shard = Shard::of_three(1, group()).await;
    let cut_off = (shard.leader().await + 1) % 3;
    shard.isolate(cut_off);
    shard.missed(cut_off).await;
    let alone = Link::new(&shard.address(cut_off), shard.network.dialer("outsider"), None);
    shard.network.separate(Node::Client("outsider"), shard.nodes().filter(|node| *node != shard.node(cut_off)));
    // With nothing asked of it, the replica itself would keep the connection for five minutes.
    let leaderless = async || alone.greeting(Instant::now() + PATIENCE).await.unwrap().leaderless;
    until("the client to connect anew and hear of no leader", leaderless).await;
    soon("it to leave again", alone.connection(Instant::now() + PATIENCE).await.unwrap().closed()).await;
}

#[tokio::test]
async fn a_replica_that_returns_does_not_depose_the_leader() {
    let shard = Shard::of_three(1, group()).await;
    shard.isolate((shard.leader().await + 1) % 3);
    tokio::time::sleep(Duration::from_secs(3)).await;
    let before = shard.report().await.term;
    shard.network.heal();
    shard.producer().await.send(message("k1")).await.unwrap();
    shard.healthy().await;
    assert_eq!(shard.report().await.term, before);
}

#[tokio::test]
async fn every_volume_can_be_lost_in_turn() {
    let setup = Setup { replicas: 3, arguments: vec!["--segment-size", "1048576"], ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(1, group()).await;
    let (producer, mut bodies) = (shard.producer().await, Vec::new());
    for replica in 0..3 {
        for n in 0..100 {
            bodies.push(format!("{replica} {n:16384}"));
            producer.submit(Message::new(bodies[bodies.len() - 1].clone())).await.unwrap();
        }
        producer.flush().await.unwrap();
        shard.replace_volume(replica).await;
    }
    assert!(shard.stored(0).await == bodies);
}

#[tokio::test]
async fn a_follower_that_has_more_than_the_leader_knows_keeps_it_through_a_copy() {
    let setup = Setup { replicas: 3, arguments: vec!["--segment-size", "1048576"], ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(1, group()).await;
    let (producer, leader) = (shard.producer().await, shard.leader().await);
    let (unheard, bodies) = ((leader + 1) % 3, ["a".repeat(4 << 20), "b".repeat(3 << 20)]);
    let checkpoint = shard.data(unheard).join("checkpoint");
    let earlier = eventually("a checkpoint", async || std::fs::read(&checkpoint).ok()).await;
    shard.network.block(shard.node(unheard), shard.node(leader));
    // The first message calls for a checkpoint, and the second lets the leader forget the first one's entry.
    for body in &bodies {
        producer.send(Message::new(body.clone())).await.unwrap();
        tokio::time::sleep(A_WHILE).await;
    }
    // As if it were killed before its next checkpoint, it no longer knows that the first one is committed.
    shard.kill(unheard);
    std::fs::write(checkpoint, earlier).unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    shard.start(unheard);
    shard.network.sever(shard.node(leader));
    shard.network.heal();
    shard.healthy().await;
    shard.make_leader(unheard).await;
    assert!(shard.stored(0).await == bodies);
}

#[tokio::test]
async fn an_empty_replica_neither_votes_nor_founds_a_second_shard() {
    let mut shard = Shard::of_three(1, group()).await;
    shard.kill(2);
    send_all(&shard.producer().await, ["k1"]).await;
    // Replica 1 now has the only copy, and replica 2 lacks it.
    shard.kill(1);
    shard.wipe(0);
    [0, 2].into_iter().for_each(|replica| shard.start(replica));
    assert_eq!(shard.try_report().await, None);
    shard.start(1);
    shard.healthy().await;
    assert_eq!(shard.stored(0).await, ["k1"]);
}

#[tokio::test]
async fn a_shard_grows_from_one_replica_to_five_and_back() {
    let mut shard = Shard::launch(Setup { replicas: 1, ..Setup::default() }).await.with(1, group()).await;
    let mut sent = 0;
    for size in [3, 5, 3, 1] {
        (0..size).for_each(|replica| shard.start(replica));
        shard.admin().resize(0, size as u8).await.unwrap();
        send_all(&shard.producer().await, numbered("k", sent..sent + 50)).await;
        sent += 50;
        shard.healthy().await;
        let mut ordinals: Vec<usize> =
            shard.report().await.replicas.iter().map(|replica| replica.ordinal.into()).collect();
        ordinals.sort_unstable();
        assert_eq!(Vec::from_iter(0..size), ordinals);
        (size..shard.nodes().count()).for_each(|replica| shard.kill(replica));
        assert_eq!(shard.stored(0).await, numbered("k", 0..sent));
    }
}

#[tokio::test]
async fn the_founder_of_a_shard_that_has_grown_founds_no_second_one_when_it_loses_its_volume() {
    let mut shard = Shard::launch(Setup { replicas: 1, ..Setup::default() }).await.with(1, group()).await;
    (0..3).for_each(|replica| shard.start(replica));
    shard.admin().resize(0, 3).await.unwrap();
    send_all(&shard.producer().await, ["k1"]).await;
    shard.healthy().await;
    shard.replace_volume(0).await;
    assert_eq!(shard.report().await.replicas_in_sync(), 3);
    assert_eq!(shard.stored(0).await, ["k1"]);
}

#[tokio::test]
async fn shrinking_onto_a_replica_that_is_behind_is_refused() {
    let mut shard = Shard::of_three(1, group()).await;
    shard.kill(0);
    send_all(&shard.producer().await, ["k1"]).await;
    shard.missed(0).await;
    let answer = shard.admin().resize(0, 1).await;
    assert!(matches!(&answer, Err(CallError::Refused(refusal)) if refusal.kind == RefusalKind::Conflict), "{answer:?}");
    assert_eq!(shard.report().await.wanted_replicas, 3);
}
