//! No single step's work grows with the number of queues or of waiting messages.

use super::*;
use crate::{
    model::Ordering,
    wire::admin::{Assign, Assignment, DeleteTopic, Reset, Resolution},
};

#[test]
fn a_new_leader_s_retention_looks_into_a_few_queues_in_each_tick_and_reaches_all() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig { retention: 1_000, ..TopicConfig::new(TOPIC, 1024) });
    shard.declare(|_| ());
    (0..1024).for_each(|queue| drop(shard.turn().send(TOPIC, None, &[(queue, message("a", "x"))]).unwrap()));
    let reset = Reset { group: GROUP.into(), topic: None, queue: None, to: crate::model::Start::Latest };
    shard.turn().reset(reset).unwrap();
    shard.fail_over();
    shard.now = Now { wall: shard.now.wall + 2_000, steady: shard.now.steady + 2_000 };
    for _ in 0..50 {
        shard.log.lookups.set(0);
        shard.wait(50);
        assert!(shard.log.lookups.get() <= 64, "{}", shard.log.lookups.get());
    }
    assert_eq!(shard.report().topics[0].bytes, 0);
}

#[test]
fn delays_that_fall_due_together_go_in_small_steps_that_wait_for_no_tick_and_leave_no_level_behind() {
    let mut shard = Shard::new(|_| ());
    let send = |shard: &mut Shard, body, level| {
        let plain = message("", body);
        let properties = plain.properties.with(&[(properties::DELAY_LEVEL, level)]);
        shard.turn().send(TOPIC, None, &[(0, Message { properties, ..plain })]).unwrap();
    };
    (0..1_000).for_each(|_| send(&mut shard, "many", "1"));
    send(&mut shard, "one", "2");
    shard.now = Now { wall: shard.now.wall + 5_000, steady: shard.now.steady + 5_000 };
    while shard.turn().release_delayed() {
        assert!(shard.log.reads.take() <= 8);
    }
    let released = &shard.log.queues[&shard.leader.state().queue_id(TOPIC, 0).unwrap()];
    assert_eq!(released.len(), 1_001);
    assert!(released[..300].iter().any(|(_, stored)| stored.message.body == "one"));
}

#[test]
fn a_redrive_reads_no_message_within_a_turn_and_leaves_out_what_was_resolved_between_its_turns() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1 b1 c1");
    for got in shard.take("worker", "*", 1_000, 1) {
        shard.settle("worker", &got, give_up());
    }
    let request = |key: Option<&str>, resolution| ResolveDeadLetters {
        group: GROUP.into(),
        key: key.map(Into::into),
        slot: None,
        resolution,
        rest: None,
    };
    let redrive = request(None, Resolution::Redrive);
    shard.log.reads.set(0);
    let page = shard.turn().letters_to_resolve(&redrive).unwrap();
    assert_eq!(shard.log.reads.get(), 0);
    let copies = shard.turn().read_letters(&page).unwrap();
    shard.turn().resolve_at_once(&request(Some("b"), Resolution::Discard)).unwrap();
    shard.log.reads.set(0);
    assert_eq!(shard.turn().resolve_dead_letters(&redrive, &page, &copies).unwrap().count, 2);
    assert_eq!((shard.log.reads.get(), shard.group().dead_letters), (0, 0));
    assert_eq!(bodies(&shard.take("worker", "*", 1_000, 2)), ["a1", "c1"]);
}

#[test]
fn a_report_comes_in_small_steps_that_add_up_to_the_whole() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 200));
    shard.declare(|group| group.ordering = Ordering::Key);
    for number in 0..30 {
        let (topic, group) = (format!("topic-{number:02}"), format!("group-{number:02}"));
        shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new(&topic, 8), replacing: None }).unwrap();
        shard
            .turn()
            .declare_group(DeclareGroup { config: GroupConfig::new(&group, [&topic]), replacing: None })
            .unwrap();
    }
    (0..100).for_each(|queue| drop(shard.turn().send(TOPIC, None, &[(2 * queue, message("a", "x"))]).unwrap()));
    for got in shard.take("worker", "*", 1_000, 1) {
        shard.settle("worker", &got, if got.receipt.queue == 198 { retry() } else { give_up() });
        shard.now = Now { wall: shard.now.wall + 1, steady: shard.now.steady + 1 };
    }
    (0..99).for_each(|number| drop(shard.take(&number.to_string(), "*", 1_000, 1)));

    let mut whole = Report { next: Some(Default::default()), ..Report::default() };
    while let Some(next) = whole.next.take() {
        let step = shard.turn().describe_step(&Describe::default(), &next);
        let items = step.groups.iter().map(|group| group.members.len() + group.queues.len()).sum::<usize>();
        assert!(items + step.topics.len() <= 64);
        whole.append(step);
    }
    let group = &whole.groups[0];
    assert_eq!((whole.topics.len(), whole.groups.len(), group.members.len()), (31, 31, 100));
    assert!(group.queues.iter().map(|queue| queue.queue).eq(0..200));
    assert!(whole.groups[1..].iter().all(|group| group.queues.len() == 8));
    assert!(group.stuck.iter().map(|stuck| stuck.queue).eq((0..63).map(|n| 2 * n).chain([198])));
}

#[test]
fn a_failure_that_is_retried_in_place_wants_no_message_from_the_disk() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1 b1 c1");
    let session = shard.join("crashing");
    let got = shard.try_receive("crashing", session, 2).unwrap().0;
    assert_eq!((got.len(), shard.take("slow", "*", 1_000, 1).len()), (2, 1));
    shard.log.messages_are_cold = true;
    shard.log.reads.set(0);
    shard.now = Now { wall: shard.now.wall + 60_000, steady: shard.now.steady + 60_000 };
    let mut turn = shard.turn();
    turn.allow_postponing();
    let outcomes = vec![(got[0].receipt.clone(), retry())];
    turn.settle(Settle { group: GROUP.into(), member: "crashing".into(), outcomes, release: Vec::new() }).unwrap();
    turn.tick();
    assert_eq!((turn.take_wanted(), shard.log.reads.get()), (Vec::new(), 0));
    assert_eq!(shard.group().queues[0].retrying, 3);
}

#[test]
fn a_tick_sees_to_some_of_many_groups_and_a_few_ticks_to_all() {
    let mut shard = Shard::new(|_| ());
    for number in 0..1_000 {
        let (group, member) = (format!("group-{number}"), "member".into());
        let subscriptions = vec![Subscription { topic: TOPIC.into(), filter: "*".into() }];
        shard
            .turn()
            .join(Join { group, member, instance: 1, attempt: 1, subscriptions, holding: Vec::new() }, ADDRESS)
            .unwrap();
    }
    shard.now = Now { wall: shard.now.wall + 60_000, steady: shard.now.steady + 60_000 };
    let members = |shard: &Shard| shard.log.follower.groups.values().map(|group| group.members.len()).sum::<usize>();
    for _ in 0..15 {
        let before = members(&shard);
        shard.turn().tick();
        assert!(before - members(&shard) <= 128);
    }
    assert_eq!(members(&shard), 0);
}

#[test]
fn deliveries_whose_time_runs_out_together_are_taken_back_over_several_ticks() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    (0..2_000).for_each(|key| drop(shard.turn().send(TOPIC, None, &[(0, message(&key.to_string(), "x"))]).unwrap()));
    let mut requests = 1..;
    while !shard.take("worker", "*", 1_000, requests.next().unwrap()).is_empty() {}
    shard.wait(2_000);
    assert!((1..=256).contains(&shard.group().totals.failed_attempts));
    (0..20).for_each(|_| shard.wait(50));
    assert_eq!(shard.group().totals.failed_attempts, 2_000);
}

#[test]
fn a_new_leader_and_its_ticks_copy_no_lane_that_is_at_rest() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 100));
    shard.declare(|group| group.ordering = Ordering::Key);
    shard.send("a1");
    assert_eq!(shard.take("worker", "*", 1_000, 1).len(), 1);
    shard.leader = Leader::new(shard.log.follower.clone(), Settings::default(), 2, shard.now);
    let (applied, group) = (shard.log.follower.clone(), shard.log.follower.group_id(GROUP).unwrap());
    shard.wait(500);
    let is_copied = |id: &_| !std::ptr::eq(applied.lane(*id), shard.leader.state().lane(*id));
    assert_eq!(
        (applied.lanes_of(group).len(), applied.lanes_of(group).into_iter().filter(is_copied).count()),
        (100, 1)
    );
}

#[test]
fn a_message_and_its_outcome_wake_only_the_holder_of_its_queue_and_one_of_the_members_that_have_none() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 4));
    shard.declare(|_| ());
    let members: Vec<_> = (0..20).map(|number| (number.to_string(), shard.join(&number.to_string()))).collect();
    let assignment = |queue: u16| Assignment { topic: TOPIC.into(), queue, member: queue.to_string() };
    shard.turn().assign(Assign { group: GROUP.into(), assignments: (0..4).map(assignment).collect() }).unwrap();
    let wait = |shard: &mut Shard, (member, session): &(String, u64)| {
        let (group, member) = (GROUP.into(), member.clone());
        let (capacity, prefetch_messages, prefetch_bytes) = (1, 1, 1);
        let receive =
            Receive { group, member, session: *session, capacity, prefetch_messages, prefetch_bytes, wait: 0 };
        shard.turn().receive(&receive, 0).unwrap().waiting
    };
    let waiting: Vec<_> = members.iter().map(|member| wait(&mut shard, member)).collect();
    assert!(waiting[4].pool.is_some() && waiting[4..].iter().all(|each| each.pool == waiting[4].pool));

    shard.send("a1");
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    let got = shard.try_receive("0", members[0].1, 1).unwrap().0.remove(0);
    let (mut turn, outcomes) = (shard.turn(), vec![(got.receipt, Outcome::Done)]);
    turn.settle(Settle { group: GROUP.into(), member: "0".into(), outcomes, release: Vec::new() }).unwrap();
    for events in [vec![Interest::Queue(queue), Interest::Topic(queue.topic)], turn.effects.woken] {
        let is_woken = |holder: &usize| waiting[*holder].interests.iter().any(|interest| events.contains(interest));
        assert_eq!((0..4).filter(is_woken).collect::<Vec<_>>(), [0]);
    }

    // The assignments count again if the group goes back to the order of queues.
    shard.declare(|group| group.ordering = Ordering::Key);
    wait(&mut shard, &members[0]);
    assert_eq!(wait(&mut shard, &members[0]).pool, None);
}

#[test]
fn a_member_without_capacity_is_woken_when_a_deleted_topic_frees_some() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1");
    let (session, group, member) = (shard.join("member"), GROUP.into(), "member".into());
    let receive = Receive { group, member, session, capacity: 1, prefetch_messages: 1, prefetch_bytes: 1, wait: 0 };
    assert!(!shard.turn().receive(&receive, 0).unwrap().is_empty());
    let (interests, mut turn) = (shard.turn().receive(&receive, 0).unwrap().waiting.interests, shard.turn());
    turn.delete_topic(DeleteTopic { name: TOPIC.into(), owner: None }).unwrap();
    assert!(turn.effects.woken.iter().any(|interest| interests.contains(interest)));
}
