//! Listeners and retries while a group's filter, ordering or members change.

use super::*;
use crate::{
    model::Ordering,
    wire::admin::{Resolution, ResolveDeadLetters},
};

fn send_tagged(shard: &mut Shard, tag: &str) {
    let plain = message("a", tag);
    let properties = plain.properties.with(&[(properties::TAG, tag)]);
    shard.turn().send(TOPIC, None, &[(0, Message { properties, ..plain })]).unwrap();
}

/// A concurrent listener fails on the first message, which then waits two hours for its retry.
fn delay_first(shard: &mut Shard) {
    let java = Listener::new("concurrent", Language::Java, 9);
    java.heartbeat(shard, "*").unwrap();
    java.pull(shard, 0).unwrap();
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    shard.turn().stock_send_back(GROUP, (queue, 0), (18, 16), java.caller.address).unwrap();
    java.commit(shard, 1);
    shard.turn().stock_unregister(GROUP, java.caller.address);
}

#[test]
fn a_member_keeps_the_filter_through_a_break_in_its_connection_and_no_longer() {
    let mut shard = Shard::new(|_| ());
    let (old, new) = (Listener::new("old", Language::Java, 2), Listener::new("new", Language::Java, 3));
    old.heartbeat(&mut shard, "pay").unwrap();
    old.disconnect(&mut shard);
    shard.wait(10_000);
    assert!(new.heartbeat(&mut shard, "ship").is_err());
    shard.wait(25_000);
    assert_eq!(shard.group().members.iter().map(|member| &*member.name).collect::<Vec<_>>(), ["new"]);
    assert_eq!(shard.group().refused, None);
}

#[test]
fn the_filter_of_a_listener_that_is_then_refused_costs_no_message() {
    let (mut shard, concurrent) = (Shard::with_group(|_| ()), Listener::new("concurrent", Language::Java, 2));
    send_tagged(&mut shard, "pay");
    let got = shard.take("ann", "pay", 1_000, 1);
    shard.settle("ann", &got[0], retry());
    shard.wait(31_000);
    concurrent.heartbeat(&mut shard, "ship").unwrap();
    assert!(concurrent.pull(&mut shard, 0).is_err());
    assert_eq!(bodies(&shard.take("ann", "pay", 1_000, 2)), ["pay"]);
}

#[test]
fn a_retry_that_a_new_filter_excludes_becomes_a_dead_letter_and_stays_one() {
    for ordering in [Ordering::Key, Ordering::None] {
        let mut shard = Shard::with_group(|group| group.ordering = ordering);
        send_tagged(&mut shard, "pay");
        let got = shard.take("ann", "pay", 1_000, 1);
        shard.settle("ann", &got[0], retry());
        shard.wait(6_000);
        assert_eq!(shard.take("ann", "ship", 1_000, 2), []);
        let resolution = Resolution::Redrive;
        let redrive = ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution, rest: None };
        assert!(shard.turn().resolve_at_once(&redrive).is_err());
        assert_eq!(shard.group().dead_letters, 1, "{ordering:?}");
    }
}

#[test]
fn while_a_retry_holds_a_new_ordering_back_messages_flow_and_none_is_given_up() {
    let (mut shard, go) = (Shard::new(|_| ()), Listener::new("go", Language::Go, 2));
    shard.send("x1 y1");
    delay_first(&mut shard);
    shard.declare(|_| ());
    assert!(shard.group().waiting.unwrap().contains("retry"));
    let got = shard.take("ann", "*", 1_000, 1);
    assert!(shard.settle("ann", &got[0], Outcome::Done));

    shard.send("a1 a2");
    assert_eq!((go.take_queue(&mut shard), go.pull(&mut shard, 2)), (2, Ok(2)));
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    assert!(shard.turn().stock_send_back(GROUP, (queue, 2), (-1, 0), go.caller.address).is_err());
    assert_eq!(standings(&mut shard), "Retrying Done Waiting Waiting");
}

#[test]
fn a_delayed_retry_is_not_forgotten_with_a_leader_of_level_1() {
    let mut shard = Shard::new(|_| ());
    shard.log.follower.logged_level = 0;
    shard.fail_over();
    shard.send("a1");
    delay_first(&mut shard);
    shard.fail_over();
    shard.turn().raise_level(FEATURE_LEVEL);
    shard.fail_over();
    assert_eq!(standings(&mut shard), "Retrying");
}

#[test]
fn a_concurrent_listener_can_take_over_an_orderly_one_s_client_id() {
    let mut shard = Shard::new(|_| ());
    let (orderly, concurrent) = (Listener::new("app", Language::Java, 2), Listener::new("app", Language::Java, 3));
    shard.send("a1");
    orderly.take_queue(&mut shard);
    orderly.disconnect(&mut shard);
    for _ in 0..2 {
        concurrent.heartbeat(&mut shard, "*").unwrap();
        shard.wait(16_000);
    }
    concurrent.heartbeat(&mut shard, "*").unwrap();
    assert!(concurrent.pull(&mut shard, 0).is_err());
    let list = |_| {
        shard.wait(4_000);
        shard.turn().stock_peers(GROUP, concurrent.caller.address)
    };
    assert_eq!((0..4).map(list).collect::<Vec<_>>()[3], ["app"]);
    assert_eq!((concurrent.progress(&mut shard), concurrent.pull(&mut shard, 0)), (0, Ok(1)));
}

#[test]
fn no_dead_letter_shows_as_done_however_large_they_are_together() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::None);
    for request in 1..=10 {
        let message = Message { body: vec![b'x'; crate::model::limits::BODY_BYTES].into(), ..message("a", "") };
        shard.turn().send(TOPIC, None, &[(0, message)]).unwrap();
        let got = shard.take("ann", "*", 1_000, request);
        shard.settle("ann", &got[0], give_up());
    }
    assert_eq!(standings(&mut shard), format!("{}Unrecorded Unrecorded", "DeadLettered ".repeat(8)));
}

#[test]
fn a_client_that_has_lost_one_of_two_connections_is_not_its_own_twin() {
    let mut shard = Shard::with_group(|_| ());
    let [leaked, used] = [2, 3].map(|port| Listener::new("app", Language::Java, port));
    leaked.heartbeat(&mut shard, "*").unwrap();
    assert!(used.heartbeat(&mut shard, "*").is_err());
    shard.fail_over();
    let again = Listener::new("app", Language::Java, 4);
    assert_eq!(again.take_queue(&mut shard), 0);
    assert_eq!(shard.turn().stock_peers(GROUP, again.caller.address), ["app"]);
}

#[test]
fn the_last_pull_of_a_dropped_go_loop_does_not_make_the_new_one_start_over() {
    let (mut shard, go) = (Shard::with_group(|_| ()), Listener::new("go", Language::Go, 2));
    shard.send("a1 a2");
    go.take_queue(&mut shard);
    assert_eq!(go.pull(&mut shard, 0), Ok(2));
    let reset =
        crate::wire::admin::Reset { group: GROUP.into(), topic: None, queue: None, to: crate::model::Start::Earliest };
    shard.turn().reset(reset).unwrap();
    assert_eq!(go.progress(&mut shard), 0);
    assert!(go.pull(&mut shard, 2).is_err());
    assert_eq!(go.pull(&mut shard, 0), Ok(2));
}

#[test]
fn members_of_a_large_group_hear_once_of_many_that_join_together() {
    let mut shard = Shard::with_group(|_| ());
    let mut told = 0;
    for port in 0..500 {
        let listener = Listener::new(format!("member-{port}").leak(), Language::Java, port);
        let mut turn = shard.turn();
        turn.stock_heartbeat(listener.consumer("*")).unwrap();
        told += if port < 100 { 0 } else { turn.effects.rebalance.len() };
    }
    for _ in 0..60 {
        (shard.now.wall, shard.now.steady) = (shard.now.wall + 50, shard.now.steady + 50);
        let mut turn = shard.turn();
        turn.tick();
        told += turn.effects.rebalance.len();
    }
    assert_eq!(told, 500);
}
