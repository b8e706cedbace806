//! Consumers without a session, as over gRPC and HTTP.

use super::*;
use crate::model::Ordering;

fn send_lone(shard: &mut Shard, body: &'static str) {
    let properties = Properties::from_pairs([(properties::UNORDERED, "true")]).unwrap();
    shard.turn().send(TOPIC, None, &[(0, Message { body: body.into(), properties, ..Message::default() })]).unwrap();
}

#[test]
fn two_workers_under_one_name_do_not_take_turns_with_their_filters() {
    let mut shard = Shard::with_group(|_| ());
    shard.take("http", "pay", 1_000, 1);
    shard.wait(6_000);
    shard.take("http", "ship", 1_000, 2);
    for round in 3..9 {
        shard.wait(12_000);
        assert!(shard.try_take("http", "pay", 1_000, round).is_err());
        assert!(shard.group().refused.is_some());
        shard.wait(12_000);
        shard.take("http", "ship", 1_000, round);
    }
    shard.wait(31_000);
    shard.take("http", "pay", 1_000, 9);
}

#[test]
fn a_consumer_whose_name_is_taken_shows_in_the_status_until_it_gets_in() {
    let mut shard = Shard::with_group(|_| ());
    shard.join("worker");
    assert!(shard.try_take("worker", "*", 1_000, 1).is_err());
    assert!(shard.group().refused.unwrap().contains("member name"));
    shard.wait(31_000);
    shard.take("worker", "*", 1_000, 2);
    assert_eq!(shard.group().refused, None);
}

#[test]
fn in_queue_order_messages_without_a_message_group_wait_only_for_those_with_one() {
    let mut shard = Shard::with_group(|_| ());
    ["x", "y"].into_iter().for_each(|body| send_lone(&mut shard, body));
    let first = shard.take("worker", "*", 60_000, 1);
    assert_eq!(bodies(&first), ["x", "y"]);
    shard.settle("worker", &first[0], retry());
    send_lone(&mut shard, "z");
    shard.send("a1");
    send_lone(&mut shard, "last");
    let second = shard.take("worker", "*", 60_000, 2);
    assert_eq!(bodies(&second), ["z"]);
    shard.wait(10_000);
    let again = shard.take("worker", "*", 60_000, 3);
    assert_eq!(bodies(&again), ["x"]);
    for got in [&first[1], &second[0], &again[0]] {
        assert_eq!(shard.take("worker", "*", 60_000, 4), []);
        assert!(shard.settle("worker", got, Outcome::Done));
    }
    let keyed = shard.take("worker", "*", 60_000, 5);
    assert_eq!((bodies(&keyed), shard.take("worker", "*", 60_000, 6)), (vec!["a1"], Vec::new()));
    shard.settle("worker", &keyed[0], Outcome::Done);
    assert_eq!(bodies(&shard.take("worker", "*", 60_000, 7)), ["last"]);
}

#[test]
fn in_queue_order_a_message_that_crashes_consumers_takes_no_other_with_it() {
    let mut shard = Shard::with_group(|_| ());
    ["x", "y"].into_iter().for_each(|body| send_lone(&mut shard, body));
    let (group, member) = (GROUP.into(), "worker".into());
    let subscription = Subscription { topic: TOPIC.into(), filter: "*".into() };
    let take =
        Take { group, member, subscription, max_messages: 9, hold: 600_000, renews: true, request_id: 1, wait: 0 };
    let mut crash = || {
        let (got, _) = shard.poll(|turn| turn.take(&take, ADDRESS)).unwrap();
        shard.wait(31_000);
        got.len()
    };
    assert_eq!([crash(), crash(), crash()], [2, 2, 1]);
}

#[test]
fn a_repeated_request_gets_its_deliveries_again_with_their_whole_hold() {
    let mut shard = Shard::with_group(|config| config.ordering = Ordering::Key);
    shard.send("a1");
    for _ in 0..2 {
        assert_eq!(bodies(&shard.take("first", "*", 10_000, 1)), ["a1"]);
        shard.wait(8_000);
    }
    assert!(shard.take("second", "*", 10_000, 2).is_empty());
}
