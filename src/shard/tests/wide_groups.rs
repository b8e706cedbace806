//! No turn goes through all the queues of a group that reads very many.

use super::*;
use crate::{
    model::{Start, limits},
    shard::state::shared::LOOKS,
    wire::{
        admin::{Assign, Assignment, DeleteTopic, Reset},
        native::{Leave, Renew},
        report::ReportCursor,
    },
};

const TOPICS: usize = 260;
const QUEUES: usize = TOPICS * 32;
const MEMBER: &str = "ann";

fn topics() -> impl Iterator<Item = String> {
    (0..TOPICS).map(|number| format!("topic-{number}"))
}

fn join(member: &str, holding: Vec<Token>) -> Join {
    let subscriptions = topics().map(|topic| Subscription { topic, filter: "*".into() }).collect();
    Join { group: GROUP.into(), member: member.into(), instance: 1, attempt: 0, subscriptions, holding }
}

impl Shard {
    /// With the session of a member that leases every queue.
    fn wide() -> (Self, u64) {
        let mut shard = Self::new(|_| ());
        for topic in topics() {
            shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new(topic, 32), replacing: None }).unwrap();
        }
        shard.declare(|group| group.topics = topics().collect());
        let session = shard.turn().join(join(MEMBER, Vec::new()), ADDRESS).unwrap().session;
        assert!((0..TOPICS).all(|_| shard.poll_once(session).is_empty()));
        assert_eq!(shard.leases(), QUEUES);
        (shard, session)
    }

    /// Repeats a turn while it is postponed. Each must look at fewer things than the group has queues.
    fn in_small_turns<T>(&mut self, decide: impl Fn(&mut Turn<'_>) -> T) -> T {
        loop {
            let mut turn = self.turn();
            turn.allow_postponing();
            LOOKS.set(0);
            let decided = decide(&mut turn);
            assert!(LOOKS.get() < QUEUES, "a turn took {} looks", LOOKS.get());
            if !turn.is_postponed() {
                return decided;
            }
        }
    }

    fn poll_once(&mut self, session: u64) -> Dispatched {
        let (group, member) = (GROUP.into(), MEMBER.into());
        let receive = Receive { group, member, session, capacity: 1, prefetch_messages: 1, prefetch_bytes: 1, wait: 0 };
        self.in_small_turns(|turn| turn.receive(&receive, 0)).unwrap()
    }

    /// Sends one message, and returns the token under which the member gets it.
    fn deliver_one(&mut self, session: u64) -> Token {
        self.turn().send("topic-77", None, &[(5, message("a", "x"))]).unwrap();
        (0..TOPICS).find_map(|_| self.poll_once(session).handouts.pop()).unwrap().token
    }

    fn leases(&self) -> usize {
        self.log.follower.groups.values().map(|group| group.leases.len()).sum()
    }
}

#[test]
fn polls_joins_releases_reports_and_the_deletion_of_a_topic_take_small_turns() {
    let (mut shard, session) = Shard::wide();
    let token = shard.deliver_one(session);
    shard.turn().join(join("bob", Vec::new()), ADDRESS).unwrap();
    shard.in_small_turns(|turn| turn.join(join("bob", Vec::new()), ADDRESS)).unwrap();

    let settle = Settle { group: GROUP.into(), member: MEMBER.into(), outcomes: Vec::new(), release: vec![token] };
    shard.in_small_turns(|turn| turn.settle(settle.clone())).unwrap();
    assert_eq!(shard.leases(), QUEUES - 1);

    let (mut next, mut queues) = (Some(ReportCursor::default()), std::collections::BTreeSet::new());
    while let Some(from) = next {
        let step = shard.in_small_turns(|turn| turn.describe_step(&Describe::default(), &from));
        let mut here = step.groups.into_iter().flat_map(|group| group.queues);
        assert!(here.all(|queue| queues.insert((queue.topic, queue.queue))));
        next = step.next;
    }
    assert_eq!(queues.len(), QUEUES);

    shard.in_small_turns(|turn| turn.delete_topic(DeleteTopic { name: "topic-3".into(), owner: None })).unwrap();
    assert_eq!(shard.leases(), QUEUES - 33);
    shard.log.follower.check_derived();
}

#[test]
fn a_member_that_joins_again_or_leaves_gives_its_leases_up_in_small_turns() {
    let (mut shard, session) = Shard::wide();
    let token = shard.deliver_one(session);
    let joined = shard.in_small_turns(|turn| turn.join(join(MEMBER, vec![token]), ADDRESS)).unwrap();
    assert_eq!((joined.lost, shard.leases()), (Vec::new(), 1));

    let (mut shard, _) = Shard::wide();
    let leave = Leave { group: GROUP.into(), member: MEMBER.into(), instance: Some(1) };
    shard.in_small_turns(|turn| turn.leave(&leave)).unwrap();
    assert_eq!((shard.leases(), shard.group().members.len()), (0, 0));
}

#[test]
fn a_silent_member_loses_its_leases_over_several_ticks_and_cannot_renew_between_them() {
    let (mut shard, session) = Shard::wide();
    shard.now = Now { wall: shard.now.wall + 60_000, steady: shard.now.steady + 60_000 };
    shard.in_small_turns(|turn| turn.tick());
    assert!((1..QUEUES).contains(&shard.leases()));
    let renew = Renew { group: GROUP.into(), member: MEMBER.into(), session: Some(session) };
    assert!(shard.turn().renew(&renew).is_err());
    (0..QUEUES / TURN_BUDGET).for_each(|_| shard.in_small_turns(|turn| turn.tick()));
    let group = shard.group();
    assert_eq!((shard.leases(), group.members.len(), group.totals.expired_leases), (0, 0, QUEUES as u64));
}

#[test]
fn a_queue_that_a_silent_member_has_lost_is_no_longer_assigned_to_it() {
    let (mut shard, _) = Shard::wide();
    let assignments = topics().map(|topic| Assignment { topic, queue: 0, member: MEMBER.into() }).collect();
    shard.turn().assign(Assign { group: GROUP.into(), assignments }).unwrap();
    let assigned = |shard: &mut Shard| shard.group().queues.iter().filter(|queue| queue.assignee.is_some()).count();
    assert_eq!(assigned(&mut shard), TOPICS);
    shard.wait(60_000);
    assert_eq!((assigned(&mut shard), shard.leases()), (0, QUEUES - TURN_BUDGET));
}

#[test]
fn a_reset_of_too_many_queues_changes_nothing_and_names_the_remedy() {
    const { assert!(QUEUES > limits::RESET_QUEUES) };
    let (mut shard, _) = Shard::wide();
    let (before, reset) =
        (shard.leader.version(), Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Latest });
    assert!(shard.in_small_turns(|turn| turn.reset(reset.clone())).unwrap_err().text.contains("one topic at a time"));
    assert_eq!(shard.leader.version(), before);
    let one = Reset { topic: Some("topic-3".into()), ..reset };
    assert_eq!(shard.in_small_turns(|turn| turn.reset(one.clone())).unwrap().len(), 32);
}
