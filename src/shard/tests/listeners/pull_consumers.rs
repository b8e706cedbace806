//! Which of a pull consumer's offsets are seeks.

use super::*;
use crate::{
    model::{Ordering, Start},
    wire::admin::{DeleteGroup, DeleteTopic, Reset},
};

/// A lite pull consumer that assigns itself the queue.
#[derive(Clone, Copy)]
struct Lite(Listener, &'static str);

impl Lite {
    fn new(port: u16, filter: &'static str) -> Self {
        let mut listener = Listener::new("", Language::Java, port);
        listener.caller.library.pulls = true;
        Self(listener, filter)
    }

    /// Where it goes on.
    fn pull(self, shard: &mut Shard, offset: Offset) -> Offset {
        let (group, from, filter) = (GROUP.into(), first_queue(), TagFilter::parse(self.1).ok());
        let mut pull =
            Pull { group, from, offset, max_messages: 2, max_bytes: u64::MAX, filter, lite: true, arrival: None };
        shard.turn().stock_pull(&mut pull, self.0.caller).unwrap().next
    }

    /// Handles the first two messages.
    fn begin(self, shard: &mut Shard) -> Self {
        assert_eq!((self.0.progress(shard), self.pull(shard, 0)), (0, 2));
        self.0.commit(shard, 2);
        self
    }
}

fn unordered() -> Shard {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::None);
    shard.send("a1 a2 a3 a4");
    shard
}

fn reset(shard: &mut Shard, to: Start) {
    shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to }).unwrap();
}

#[test]
fn its_pulls_make_no_group_and_count_as_handled_once_it_commits() {
    let (mut shard, lite) = (Shard::new(|_| ()), Lite::new(2, "*"));
    shard.send("a1 a2 a3");
    assert_eq!((lite.0.progress(&mut shard), lite.pull(&mut shard, 0)), (0, 2));
    assert_eq!(shard.report().groups, []);
    lite.0.commit(&mut shard, 3);
    assert_eq!(standings(&mut shard), "Done Done Seek");
}

#[test]
fn its_commit_is_refused_if_it_has_pulled_with_another_filter_than_the_group_s() {
    let (mut shard, lite) = (unordered(), Lite::new(2, "ship"));
    Listener::new("java", Language::Java, 3).heartbeat(&mut shard, "pay").unwrap();
    assert_eq!(lite.pull(&mut shard, 0), 4);
    assert!(shard.turn().stock_commit(GROUP, &first_queue(), 4, lite.0.caller).is_err());
    assert_eq!(lag(&mut shard), 4);
}

#[test]
fn a_commit_that_it_repeats_undoes_no_reset_even_under_a_new_leader() {
    for (to, progress) in [(Start::Latest, 4), (Start::Earliest, 0)] {
        let mut shard = unordered();
        let lite = Lite::new(2, "*").begin(&mut shard);
        assert_eq!(lite.pull(&mut shard, 2), 4);
        lite.0.commit(&mut shard, 3);
        reset(&mut shard, to);
        assert_eq!(lite.pull(&mut shard, 4), progress);
        lite.pull(&mut shard, progress);
        for lite in [lite, Lite::new(3, "*")] {
            lite.0.commit(&mut shard, 3);
            lite.0.commit(&mut shard, 3);
            assert_eq!(lag(&mut shard), 4 - progress, "{to:?}");
            shard.fail_over();
        }
    }
}

#[test]
fn it_may_seek_again_once_it_has_followed_a_reset() {
    let mut shard = unordered();
    let lite = Lite::new(2, "*").begin(&mut shard);
    reset(&mut shard, Start::Earliest);
    assert_eq!([2, 0, 3].map(|offset| lite.pull(&mut shard, offset)), [0, 2, 4]);
    lite.0.commit(&mut shard, 4);
    assert_eq!(lag(&mut shard), 0);
}

#[test]
fn the_progress_that_it_was_told_is_no_seek_when_others_have_gone_on() {
    let (mut shard, late) = (unordered(), Lite::new(3, "*"));
    assert_eq!(late.0.progress(&mut shard), 0);
    Lite::new(2, "*").begin(&mut shard);
    late.0.commit(&mut shard, 0);
    assert_eq!(lag(&mut shard), 2);
}

#[test]
fn its_offset_passes_nothing_when_group_and_topic_are_both_made_anew() {
    let mut shard = unordered();
    let lite = Lite::new(2, "*").begin(&mut shard);
    shard.turn().delete_group(DeleteGroup { name: GROUP.into(), owner: None }).unwrap();
    shard.turn().delete_topic(DeleteTopic { name: TOPIC.into(), owner: None }).unwrap();
    shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new(TOPIC, 1), replacing: None }).unwrap();
    shard.send("b1 b2 b3 b4");
    assert_eq!(lite.pull(&mut shard, 2), 4);
    lite.0.commit(&mut shard, 4);
    assert_eq!((lag(&mut shard), lite.pull(&mut shard, 4)), (4, 0));
}

#[test]
fn a_commit_of_what_it_had_fetched_before_a_reset_does_not_undo_it() {
    let mut shard = unordered();
    let lite = Lite::new(2, "*").begin(&mut shard);
    assert_eq!(lite.pull(&mut shard, 2), 4);
    reset(&mut shard, Start::Earliest);
    assert_eq!([4, 0, 2].map(|offset| lite.pull(&mut shard, offset)), [0, 2, 4]);
    for (commit, left) in [(3, 4), (4, 4), (1, 3), (4, 0)] {
        lite.0.commit(&mut shard, commit);
        assert_eq!(lag(&mut shard), left);
    }
}

#[test]
fn messages_that_it_had_fetched_ahead_and_then_seeks_past_do_not_count_as_handled() {
    let mut shard = unordered();
    let lite = Lite::new(2, "*").begin(&mut shard);
    assert_eq!(lite.pull(&mut shard, 2), 4);
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    shard.turn().stock_looked_up(lite.0.caller.address, queue, 4);
    assert_eq!([4, 3].map(|offset| lite.pull(&mut shard, offset)), [4, 4]);
    lite.0.commit(&mut shard, 4);
    assert_eq!(standings(&mut shard), "Done Done Seek Done");
}

#[test]
fn one_that_registers_no_topic_finds_itself_in_the_list_before_and_after_its_first_commit() {
    let (mut shard, puller) = (Shard::new(|_| ()), Lite::new(2, "*"));
    shard.send("a1 a2");
    let (group, caller, subscriptions) = (GROUP.into(), puller.0.caller, Default::default());
    let consumer =
        StockConsumer { group, client_id: "old".into(), broadcasting: false, start: None, caller, subscriptions };
    for _ in 0..2 {
        shard.turn().stock_heartbeat(consumer.clone()).unwrap();
        assert_eq!(shard.turn().stock_peers(GROUP, caller.address), ["old"]);
        puller.pull(&mut shard, 0);
        puller.0.commit(&mut shard, 2);
    }
    assert_eq!(lag(&mut shard), 0);
}

#[test]
fn its_commits_count_in_a_topic_that_was_made_anew_and_is_still_short_of_its_old_offset() {
    let mut shard = unordered();
    let lite = Lite::new(2, "*").begin(&mut shard);
    assert_eq!(lite.pull(&mut shard, 2), 4);
    shard.turn().delete_topic(DeleteTopic { name: TOPIC.into(), owner: None }).unwrap();
    shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new(TOPIC, 1), replacing: None }).unwrap();
    shard.send("b1 b2");
    assert_eq!([4, 0].map(|offset| lite.pull(&mut shard, offset)), [0, 2]);
    lite.0.commit(&mut shard, 2);
    assert_eq!(lag(&mut shard), 0);
}

#[test]
fn commits_that_a_new_relay_repeats_are_no_seek() {
    for look_ups in [0, 1] {
        let mut shard = unordered();
        let lite = Lite::new(2, "*").begin(&mut shard);
        assert_eq!(lite.pull(&mut shard, 2), 4);
        lite.0.commit(&mut shard, 3);
        let other = Listener::new("java", Language::Java, 3);
        other.heartbeat(&mut shard, "*").unwrap();
        assert_eq!((other.progress(&mut shard), other.pull(&mut shard, 3)), (3, Ok(1)));
        other.commit(&mut shard, 4);
        shard.turn().stock_relayed(GROUP, lite.0.caller.address);
        let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
        (0..look_ups).for_each(|_| shard.turn().stock_looked_up(lite.0.caller.address, queue, 4));
        [2, 3].into_iter().for_each(|offset| lite.0.commit(&mut shard, offset));
        assert_eq!(lag(&mut shard), 0);
    }
}

#[test]
fn after_a_new_relay_its_last_commit_is_no_seek_despite_a_look_up_and_a_further_one_counts() {
    let mut shard = unordered();
    let lite = Lite::new(2, "*").begin(&mut shard);
    assert_eq!(lite.pull(&mut shard, 2), 4);
    shard.turn().stock_relayed(GROUP, lite.0.caller.address);
    lite.0.commit(&mut shard, 3);
    assert_eq!(lag(&mut shard), 1);

    let other = Listener::new("java", Language::Java, 3);
    other.heartbeat(&mut shard, "*").unwrap();
    assert_eq!((other.progress(&mut shard), other.pull(&mut shard, 3)), (3, Ok(1)));
    other.commit(&mut shard, 4);
    let queue = shard.leader.state().queue_id(TOPIC, 0).unwrap();
    for commits_before_look_up in [0, 1] {
        shard.turn().stock_relayed(GROUP, lite.0.caller.address);
        (0..commits_before_look_up).for_each(|_| lite.0.commit(&mut shard, 3));
        shard.turn().stock_looked_up(lite.0.caller.address, queue, 4);
        lite.0.commit(&mut shard, 3);
        assert_eq!(lag(&mut shard), 0);
    }
}
