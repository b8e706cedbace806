//! Stock listeners in the tight corners that the model has led them into.

mod batches;
mod changes;
mod pull_consumers;
mod relays;

use super::*;
use crate::{
    model::{Language, OnExhausted, Start, TagFilter},
    wire::admin::{DeleteGroup, DeleteTopic, Passed, Reset, Resolution, ResolveDeadLetters, Standing},
};

#[derive(Clone, Copy)]
struct Listener {
    name: &'static str,
    caller: StockCaller,
}

fn first_queue() -> StockQueue {
    StockQueue { topic: TOPIC.into(), queue: 0 }
}

fn pull_from(offset: Offset, filter: Option<TagFilter>) -> Pull {
    let (group, from) = (GROUP.into(), first_queue());
    Pull { group, from, offset, max_messages: 32, max_bytes: u64::MAX, filter, lite: false, arrival: None }
}

impl Listener {
    /// All are on one host.
    fn new(name: &'static str, language: Language, port: u16) -> Self {
        let library = Library { language, ..Library::default() };
        Self { name, caller: StockCaller { address: SocketAddr::new(ADDRESS.ip(), port), library } }
    }

    fn consumer(self, filter: &str) -> StockConsumer {
        StockConsumer {
            group: GROUP.into(),
            client_id: self.name.into(),
            broadcasting: false,
            start: Some(Start::Earliest),
            caller: self.caller,
            subscriptions: [(TOPIC.into(), TagFilter::parse(filter).unwrap())].into(),
        }
    }

    fn heartbeat(self, shard: &mut Shard, filter: &str) -> Result<()> {
        shard.turn().stock_heartbeat(self.consumer(filter))
    }

    fn lock(self, shard: &mut Shard) -> bool {
        shard.turn().stock_lock(GROUP, self.name, self.caller.address, &[first_queue()])[0]
    }

    fn progress(self, shard: &mut Shard) -> Offset {
        shard.turn().stock_progress(GROUP, &first_queue(), self.caller.address).unwrap().unwrap()
    }

    /// Joins, locks the queue and asks where to start.
    fn take_queue(self, shard: &mut Shard) -> Offset {
        self.heartbeat(shard, "*").unwrap();
        assert!(self.lock(shard));
        self.progress(shard)
    }

    fn try_pull(self, shard: &mut Shard, offset: Offset, filter: Option<TagFilter>) -> Result<Pulled> {
        shard.turn().stock_pull(&mut pull_from(offset, filter), self.caller)
    }

    fn pull_with(self, shard: &mut Shard, offset: Offset, filter: Option<TagFilter>) -> Result<usize> {
        self.try_pull(shard, offset, filter).and_then(Pulled::into_answer).map(|pulled| pulled.messages.len())
    }

    fn pull(self, shard: &mut Shard, offset: Offset) -> Result<usize> {
        self.pull_with(shard, offset, None)
    }

    fn commit(self, shard: &mut Shard, offset: Offset) {
        shard.turn().stock_commit(GROUP, &first_queue(), offset, self.caller).unwrap();
    }

    fn disconnect(self, shard: &mut Shard) {
        shard.turn().stock_disconnected([GROUP], self.caller.address);
    }
}

/// What `orderly query` shows for each message.
fn standings(shard: &mut Shard) -> String {
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    let entries: Vec<_> = (0..).zip(shard.log.entries(queue, 0..Offset::MAX, 0).unwrap()).collect();
    let messages: Vec<_> = shard.log.queues[&queue].iter().map(|(_, stored)| stored.clone()).collect();
    let shown = |found: crate::wire::admin::Found| match &found.passed[..] {
        [(_, why)] => format!("{why:?}"),
        _ => format!("{:?}", found.groups[0].1),
    };
    shard.turn().standings(queue, &entries, &messages).unwrap().into_iter().map(shown).collect::<Vec<_>>().join(" ")
}

fn lag(shard: &mut Shard) -> u64 {
    shard.group().queues[0].lag
}

#[test]
fn an_offset_that_is_left_from_before_a_rewind_settles_nothing() {
    let (mut shard, go) = (Shard::with_group(|_| ()), Listener::new("go", Language::Go, 2));
    shard.send("a1 a2 a3");
    let reset = |shard: &mut Shard, to| {
        shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to }).unwrap()
    };
    reset(&mut shard, Start::Latest);
    assert_eq!(go.take_queue(&mut shard), 3);
    reset(&mut shard, Start::Earliest);
    assert_eq!(go.progress(&mut shard), 0);
    go.commit(&mut shard, 3);
    assert!(go.pull(&mut shard, 0).is_err());
    go.commit(&mut shard, 3);
    assert_eq!(lag(&mut shard), 3);
}

#[test]
fn an_undeclared_group_keeps_order_while_an_absent_member_holds_a_lease() {
    let (mut shard, java) = (Shard::new(|_| ()), Listener::new("java", Language::Java, 2));
    shard.send("a1 a2");
    java.take_queue(&mut shard);
    assert_eq!(java.pull(&mut shard, 0), Ok(2));
    java.disconnect(&mut shard);
    shard.wait(5_000);
    let elsewhere = SocketAddr::new(ADDRESS.ip(), 3);
    assert!(
        shard
            .turn()
            .stock_send_to_retry(GROUP, &Message { failures: 1, ..message("a", "a1") }, Some(0), elsewhere)
            .is_err()
    );
}

#[test]
fn an_orderly_client_gets_nothing_without_a_lock_after_its_group_was_deleted() {
    let (mut shard, java) = (Shard::new(|_| ()), Listener::new("java", Language::Java, 2));
    shard.send("a1");
    java.take_queue(&mut shard);
    shard.turn().delete_group(DeleteGroup { name: GROUP.into(), owner: None }).unwrap();
    java.heartbeat(&mut shard, "*").unwrap();
    assert!(java.pull(&mut shard, 0).is_err());
}

#[test]
fn neither_a_tool_nor_a_refused_client_is_taken_for_a_member_on_its_host_that_is_reconnecting() {
    let mut shard = Shard::new(|_| ());
    let [member, refused, unknown] =
        [("member", 2), ("refused", 3), ("", 4)].map(|(name, port)| Listener::new(name, Language::Java, port));
    shard.send("a1 a2");
    member.heartbeat(&mut shard, "*").unwrap();
    assert_eq!(member.pull(&mut shard, 0), Ok(2));
    member.commit(&mut shard, 1);
    member.disconnect(&mut shard);
    assert_eq!(unknown.pull_with(&mut shard, 0, Some(TagFilter::default())), Ok(2), "a tool sees what is settled too");
    assert_eq!(unknown.pull(&mut shard, 1), Ok(1));
    assert!(shard.turn().stock_commit(GROUP, &first_queue(), 2, unknown.caller).is_err());
    assert!(refused.heartbeat(&mut shard, "pay").is_err());
    assert!(unknown.pull(&mut shard, 1).is_err());
}

#[test]
fn a_stranger_on_the_holders_host_does_not_inherit_its_lease() {
    let mut shard = Shard::with_group(|_| ());
    let (holder, stranger) = (Listener::new("holder", Language::Java, 2), Listener::new("", Language::Java, 3));
    shard.send("a1 a2");
    holder.take_queue(&mut shard);
    assert_eq!(holder.pull(&mut shard, 0), Ok(2));
    assert!(stranger.pull(&mut shard, 1).is_err());
    holder.disconnect(&mut shard);
    assert!(stranger.pull(&mut shard, 1).is_err());
}

#[test]
fn a_new_leader_takes_no_forgotten_listener_for_the_holder_on_its_host() {
    let remake_group: fn(&mut Shard) = |shard| {
        shard.turn().delete_group(DeleteGroup { name: GROUP.into(), owner: None }).unwrap();
        shard.turn().declare_group(DeclareGroup { config: GroupConfig::new(GROUP, [TOPIC]), replacing: None }).unwrap();
    };
    for forget in [remake_group, |shard| shard.wait(150_000)] {
        let mut shard = Shard::with_group(|_| ());
        let (holder, concurrent) = (Listener::new("holder", Language::Go, 2), Listener::new("other", Language::Go, 3));
        concurrent.heartbeat(&mut shard, "*").unwrap();
        assert!(concurrent.pull(&mut shard, 0).is_err());
        forget(&mut shard);
        shard.send("a1 a2");
        holder.take_queue(&mut shard);
        assert_eq!(holder.pull(&mut shard, 0), Ok(2));
        shard.fail_over();
        assert!(concurrent.pull(&mut shard, 0).is_err());
    }
}

#[test]
fn a_send_back_that_may_come_from_a_neighbour_settles_nothing_before_it() {
    let mut shard = Shard::with_group(|_| ());
    let (holder, neighbour) = (Listener::new("holder", Language::Go, 2), Listener::new("neighbour", Language::Go, 3));
    shard.send("a1 b1");
    holder.take_queue(&mut shard);
    neighbour.heartbeat(&mut shard, "*").unwrap();
    assert_eq!(holder.pull(&mut shard, 0), Ok(2));
    let second = (shard.leader.state().queue_id(TOPIC, 0).unwrap(), 1);
    assert!(shard.turn().stock_send_back(GROUP, second, (-1, 0), ADDRESS).is_err());
    holder.commit(&mut shard, 1);
    assert_eq!(shard.turn().stock_send_back(GROUP, second, (-1, 0), ADDRESS), Ok(()));
}

#[test]
fn java_4s_late_unlock_ends_no_later_tenure_after_a_leader_change_or_a_freeze() {
    for fails_over in [true, false] {
        let (mut shard, java) = (Shard::with_group(|_| ()), Listener::new("java", Language::Java, 2));
        shard.send("a1");
        for _ in 0..2 {
            java.take_queue(&mut shard);
            assert_eq!(java.pull(&mut shard, 0), Ok(1));
        }
        if fails_over {
            shard.fail_over();
        }
        shard.wait(if fails_over { 20_000 } else { 30_000 });
        shard.turn().stock_unlock(GROUP, java.name, java.caller.address, true, &[first_queue()]);
        assert_eq!(shard.group().queues[0].holder.as_deref(), Some("java"));
    }
}

#[test]
fn a_late_unlock_from_before_a_leader_change_is_not_taken_for_one_from_after_it() {
    let (mut shard, java) = (Shard::with_group(|_| ()), Listener::new("java", Language::Java, 2));
    shard.send("a1");
    java.take_queue(&mut shard);
    shard.fail_over();
    for pause in [12_000, 4_000] {
        java.take_queue(&mut shard);
        assert_eq!(java.pull(&mut shard, 0), Ok(1));
        for _ in 0..pause / 4_000 {
            shard.wait(4_000);
            java.commit(&mut shard, 0);
        }
    }
    for _ in 0..4 {
        shard.turn().stock_unlock(GROUP, java.name, java.caller.address, true, &[first_queue()]);
        assert_eq!(shard.group().queues[0].holder.as_deref(), Some("java"));
        shard.wait(4_000);
        java.commit(&mut shard, 0);
    }
}

#[test]
fn a_late_unlock_is_expected_of_a_holder_that_has_pulled_only_under_an_earlier_leader() {
    let (mut shard, java) = (Shard::with_group(|_| ()), Listener::new("java", Language::Java, 2));
    shard.send("a1");
    java.take_queue(&mut shard);
    assert_eq!(java.pull(&mut shard, 0), Ok(1));
    shard.fail_over();
    let renew_for_20_seconds = |shard: &mut Shard| {
        for _ in 0..5 {
            shard.wait(4_000);
            assert!(java.lock(shard));
        }
    };
    renew_for_20_seconds(&mut shard);
    java.take_queue(&mut shard);
    renew_for_20_seconds(&mut shard);
    shard.turn().stock_unlock(GROUP, java.name, java.caller.address, true, &[first_queue()]);
    assert_eq!(shard.group().queues[0].holder.as_deref(), Some("java"));
}

#[test]
fn the_last_pull_of_a_dropped_loop_gets_no_offset_past_unfinished_messages() {
    let (mut shard, go) = (Shard::with_group(|_| ()), Listener::new("go", Language::Go, 2));
    shard.send("a1 a2");
    go.take_queue(&mut shard);
    assert_eq!(go.pull(&mut shard, 0), Ok(2));
    assert!(go.pull(&mut shard, 2).is_err());
    shard.wait(5_000);
    assert_eq!(go.pull(&mut shard, 2), Ok(0));
}

#[test]
fn a_message_behind_a_redriven_one_is_not_taken_for_given_up() {
    let mut shard = Shard::with_group(|group| group.retry.on_exhausted = OnExhausted::DeadLetter);
    let go = Listener::new("go", Language::Go, 2);
    shard.send("a1 a2");
    go.take_queue(&mut shard);
    assert_eq!(go.pull(&mut shard, 0), Ok(2));
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    assert_eq!(shard.turn().stock_send_back(GROUP, (queue, 0), (-1, 0), ADDRESS), Ok(()));
    let redrive =
        ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution: Resolution::Redrive, rest: None };
    shard.turn().resolve_at_once(&redrive).unwrap();
    assert!(shard.turn().stock_send_back(GROUP, (queue, 1), (-1, 0), ADDRESS).is_err());
}

fn standing_of_first(shard: &mut Shard) -> (Standing, Option<Passed>) {
    let turn = shard.turn();
    let queue = turn.state().queue_id(TOPIC, 0).unwrap();
    let (entry, stored) = (turn.entry(queue, 0).unwrap().unwrap(), turn.log.read(queue, 0).unwrap().1);
    let found = turn.standings(queue, &[(0, entry)], &[stored]).unwrap().remove(0);
    (found.groups[0].1, found.passed.first().map(|(_, passed)| *passed))
}

/// A concurrent listener fetches the topic's first message and gives it up.
fn give_up_first(shard: &mut Shard, listener: Listener) {
    shard.send("a1");
    listener.heartbeat(shard, "*").unwrap();
    assert_eq!(listener.pull(shard, 0), Ok(1));
    let first = (shard.leader.state().queue_id(TOPIC, 0).unwrap(), 0);
    shard.turn().stock_send_back(GROUP, first, (-1, 0), listener.caller.address).unwrap();
}

#[test]
fn a_message_whose_letter_is_discarded_before_its_commit_does_not_count_as_handled() {
    let (mut shard, java) = (Shard::new(|_| ()), Listener::new("java", Language::Java, 2));
    give_up_first(&mut shard, java);
    let discard =
        ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution: Resolution::Discard, rest: None };
    shard.turn().resolve_at_once(&discard).unwrap();
    java.commit(&mut shard, 1);
    assert_eq!(standing_of_first(&mut shard), (Standing::Done, Some(Passed::Discarded)));
}

#[test]
fn a_dead_letter_says_nothing_of_a_later_topic_of_the_same_name() {
    let (mut shard, java) = (Shard::new(|_| ()), Listener::new("java", Language::Java, 2));
    give_up_first(&mut shard, java);
    shard.turn().delete_topic(DeleteTopic { name: TOPIC.into(), owner: None }).unwrap();
    shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new(TOPIC, 1), replacing: None }).unwrap();
    shard.send("a2");
    assert_eq!(java.pull(&mut shard, 0), Ok(1));
    java.commit(&mut shard, 1);
    assert_eq!(standing_of_first(&mut shard), (Standing::Done, None));
}

#[test]
fn no_message_is_stalled_under_a_filter_that_nobody_has_pulled_with() {
    let (mut shard, java) = (Shard::with_group(|_| ()), Listener::new("java", Language::Java, 2));
    java.heartbeat(&mut shard, "pay").unwrap();
    assert!(java.lock(&mut shard));
    java.heartbeat(&mut shard, "*").unwrap();
    shard.send("a1");
    shard.wait(25_000);
    assert!(shard.group().stuck.is_empty());
}

#[test]
fn a_listener_from_before_a_leader_change_may_have_outlived_its_tenure() {
    let (mut shard, go) = (Shard::with_group(|_| ()), Listener::new("go", Language::Go, 2));
    shard.send("a1 b1");
    go.take_queue(&mut shard);
    assert_eq!(go.pull(&mut shard, 0), Ok(2));
    shard.fail_over();
    let second = (shard.leader.state().queue_id(TOPIC, 0).unwrap(), 1);
    assert!(shard.turn().stock_send_back(GROUP, second, (-1, 0), ADDRESS).is_err());
}
