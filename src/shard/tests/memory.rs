//! The state stays within the shard's memory.

use super::*;
use crate::{
    model::{
        KeyId, OnExhausted, Ordering,
        RefusalKind::{Busy, Full},
        Start,
        limits::MIB,
    },
    shard::state::{footprint::KEY_BYTES, history::Fate},
    wire::admin::{DeleteTopic, Reset, Resolution},
};

/// Has memory for 200 keys, and a message for each of 300.
fn shard(change: impl FnOnce(&mut GroupConfig)) -> Shard {
    let mut shard = Shard::with_group(change);
    assert!(shard.take("worker", "*", 1_000, 1).is_empty());
    shard.leader.live.settings.memory = shard.leader.state().footprint.total() + 200 * KEY_BYTES;
    (0..300).for_each(|key| drop(shard.turn().send(TOPIC, None, &[(0, message(&key.to_string(), "x"))]).unwrap()));
    shard
}

impl Shard {
    /// Returns how many messages there were to take.
    fn settle_all(&mut self, outcome: &Outcome) -> usize {
        let mut count = 0;
        while let got @ [_, ..] = &self.take("worker", "*", 1_000, 1)[..] {
            got.iter().for_each(|got| assert!(self.settle("worker", got, outcome.clone())));
            count += got.len();
            self.wait(1);
        }
        count
    }
}

#[test]
fn an_outage_stops_at_the_group_s_share_leaves_room_for_others_and_loses_nothing() {
    let mut shard = shard(|group| group.ordering = Ordering::Key);
    assert_eq!((shard.settle_all(&retry()), shard.group().memory_full), (100, true));
    shard.fail_over();
    assert_eq!((shard.settle_all(&retry()), shard.group().memory_full), (0, true));
    shard.turn().declare_group(DeclareGroup { config: GroupConfig::new("other", [TOPIC]), replacing: None }).unwrap();
    let other = shard.leader.state().group_id("other").unwrap();
    assert_eq!(shard.turn().keys_that_fit(other), 49);
    shard.wait(60_000);
    assert_eq!((shard.settle_all(&Outcome::Done), shard.group().memory_full), (300, false));
    assert_eq!(shard.leader.state().footprint.keys, 0);
}

#[test]
fn a_queue_in_order_blocks_where_another_parked_key_would_not_fit_and_a_redrive_frees_it() {
    let mut shard = shard(|_| ());
    assert_eq!((shard.settle_all(&give_up()), shard.group().queues[0].parked_keys), (99, 98));
    let redrive =
        ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution: Resolution::Redrive, rest: None };
    let mut request = redrive;
    while let Some(rest) = shard.turn().resolve_at_once(&request).unwrap().rest {
        request.rest = Some(rest);
    }
    assert_eq!(shard.settle_all(&Outcome::Done), 300);
}

#[test]
fn a_redrive_waits_for_consumers_where_its_letters_would_not_fit() {
    let mut shard =
        shard(|group| (group.ordering, group.retry.on_exhausted) = (Ordering::Key, OnExhausted::DeadLetter));
    assert_eq!(shard.settle_all(&give_up()), 300);
    let redrive =
        ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution: Resolution::Redrive, rest: None };
    let mut handled = 0;
    while shard.group().dead_letters > 0 {
        if let Err(refusal) = shard.turn().resolve_at_once(&redrive) {
            assert_eq!(refusal.kind, Busy);
            handled += shard.settle_all(&Outcome::Done);
        }
        assert!(shard.leader.state().footprint.keys <= 120 * KEY_BYTES);
    }
    assert_eq!(handled + shard.settle_all(&Outcome::Done), 300);
}

fn declare_topic(shard: &mut Shard, name: &str, queues: u16) -> Result<()> {
    shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new(name, queues), replacing: None })
}

fn try_join(shard: &mut Shard, member: &str, filter: &str) -> Result<()> {
    let subscriptions = vec![Subscription { topic: TOPIC.into(), filter: filter.into() }];
    let (group, member) = (GROUP.into(), member.into());
    let join = Join { group, member, instance: 1, attempt: 1, subscriptions, holding: Vec::new() };
    shard.turn().join(join, ADDRESS).map(drop)
}

fn fill_with_topics(shard: &mut Shard) {
    shard.leader.live.settings.memory = 0;
    declare_topic(shard, "first", 1024).unwrap();
    assert!((0..1_000).any(|number| declare_topic(shard, &format!("n{number}"), 1).is_err()));
}

#[test]
fn a_filter_is_refused_if_the_note_of_it_in_each_queue_would_not_fit() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 1024));
    shard.leader.live.settings.memory = 4 * MIB as u64;
    assert!(shard.take("worker", "*", 1_000, 1).is_empty());
    shard.wait(60_000);
    let tags: Vec<_> = (0..256).map(|number| format!("tag-{number}")).collect();
    assert_eq!(try_join(&mut shard, "next", &tags.join("||")).unwrap_err().kind, Full);
    assert_eq!(try_join(&mut shard, "next", "pay||ship"), Ok(()));
}

#[test]
fn a_groups_first_retry_is_delivered_though_memory_is_full() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::None);
    shard.send("a1");
    let got = shard.take("worker", "*", 1_000, 1).remove(0);
    fill_with_topics(&mut shard);
    assert!(shard.settle("worker", &got, retry()));
    shard.wait(20_000);
    assert_eq!(bodies(&shard.take("worker", "*", 1_000, 2)), ["a1"]);
}

#[test]
fn whatever_stays_in_memory_is_refused_at_the_budget_and_fits_again_after_a_deletion() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 1024));
    shard.leader.live.settings.memory = 4 * MIB as u64;
    shard.declare(|group| group.ordering = Ordering::Key);
    let fill = |shard: &mut Shard, add: fn(&mut Shard, &str) -> Result<()>| {
        let refusal = (0..5_000).find_map(|number| add(shard, &format!("n{number}")).err()).expect("one is refused");
        assert_eq!(refusal.kind, Full, "{refusal}");
        assert!(shard.log.follower.footprint.total() <= 4 * MIB as u64 + 16_384, "the first members are extra");
    };
    fill(&mut shard, |shard, name| declare_topic(shard, name, 1024));
    fill(&mut shard, |shard, name| {
        shard.turn().declare_group(DeclareGroup { config: GroupConfig::new(name, [TOPIC]), replacing: None })
    });
    let reset = Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Latest };
    assert_eq!(shard.turn().reset(reset).unwrap_err().kind, Full);
    assert_eq!(try_join(&mut shard, "first", "*").unwrap_err().kind, Full);
    assert!(shard.group().members.is_empty());
    assert!(shard.group().refused.is_some_and(|why| why.contains("memory limit")));
    shard.turn().delete_topic(DeleteTopic { name: "n0".into(), owner: None }).unwrap();
    shard.send("a1");
    let session = shard.join("first");
    assert_eq!(bodies(&shard.try_receive("first", session, 1).unwrap().0), ["a1"]);
    fill(&mut shard, |shard, name| try_join(shard, name, "*"));
}

#[test]
fn notes_for_queries_give_way_when_memory_is_short_and_no_passed_message_then_shows_as_handled() {
    let mut shard = Shard::with_group(|_| ());
    assert!(shard.take("worker", "*", 1_000, 1).is_empty());
    fill_with_topics(&mut shard);
    for _ in 0..100 {
        shard.send("a1");
        shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Latest }).unwrap();
    }
    let state = &shard.log.follower;
    let (_, lane) = state.lanes_in(state.queue_id(TOPIC, 0).unwrap()).next().unwrap();
    assert!(lane.history.marks().len() < 16);
    let is_passed = |offset| matches!(lane.history.fate(KeyId::NONE, offset), Some(Fate::Reset | Fate::Unrecorded));
    assert!((0..100).all(is_passed));
}
