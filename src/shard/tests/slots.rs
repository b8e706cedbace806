//! Topics with slots: what a cut holds back, what it waits for, and what producers and routes see of it.

use super::*;
use crate::{
    model::{Elastic, KeyHash, Language, Ordering, QueueNumber, RefusalKind, SlotNumber, Start, TagFilter},
    wire::{
        admin::{Balance, Reset, Resolution},
        native::{Send, SendNumber},
        report::{CutWaitsFor, SlotsReport},
    },
};

const SLOTS: SlotNumber = 8;

impl Shard {
    fn elastic(queues: QueueNumber, ordering: Ordering) -> Self {
        let mut shard = Self::new(|topic| *topic = TopicConfig::with_slots(TOPIC, SLOTS, queues));
        shard.declare(|group| group.ordering = ordering);
        shard
    }

    fn redeclare(&mut self, config: TopicConfig) -> Result<()> {
        self.turn().declare_topic(DeclareTopic { config, replacing: None })
    }

    fn resize(&mut self, queues: QueueNumber) {
        self.redeclare(TopicConfig::with_slots(TOPIC, SLOTS, queues)).unwrap();
    }

    /// A body begins with its key, or with `_` if it has none.
    fn send_to(&mut self, slot: SlotNumber, bodies: &str) {
        for body in bodies.split(' ') {
            self.turn().send(TOPIC, None, &[(slot, message(body[..1].trim_matches('_'), body))]).unwrap();
        }
    }

    fn slots(&mut self) -> SlotsReport {
        self.report().topics.remove(0).slots.unwrap()
    }

    fn queues_in_use(&mut self) -> usize {
        self.report().topics[0].queues.iter().filter(|queue| queue.is_in_use()).count()
    }

    /// What a pop consumer can have now, sorted.
    fn offered(&mut self) -> Vec<Got> {
        let takes = std::iter::repeat_with(|| self.take("worker", "*", 600_000, fastrand::u64(1..)));
        let mut got: Vec<_> = takes.take_while(|got| !got.is_empty()).flatten().collect();
        got.sort_by_key(|got| got.body.clone());
        got
    }

    /// Handles all that comes, and returns it round by round.
    fn work_off(&mut self) -> String {
        let mut rounds = Vec::new();
        while let got @ [_, ..] = &self.offered()[..] {
            got.iter().for_each(|got| assert!(self.settle("worker", got, Outcome::Done)));
            rounds.push(bodies(got).join("+"));
        }
        rounds.join(" ")
    }

    fn park(&mut self, body: &str) {
        let got = self.offered();
        assert_eq!(bodies(&got), [body]);
        self.settle("worker", &got[0], give_up());
    }

    fn redrive_all(&mut self) {
        let request = ResolveDeadLetters {
            group: GROUP.into(),
            key: None,
            slot: None,
            resolution: Resolution::Redrive,
            rest: None,
        };
        self.turn().resolve_at_once(&request).unwrap();
    }

    fn pass(&mut self, seconds: u64) {
        (0..2 * seconds).for_each(|_| self.wait(500));
    }
}

/// An orderly Java listener, or a broadcasting one.
struct Java(u16);

impl Java {
    fn caller(&self) -> StockCaller {
        let library = Library { language: Language::Java, version: 479, pulls: false };
        StockCaller { address: SocketAddr::new(ADDRESS.ip(), self.0), library }
    }

    fn heartbeat(&self, shard: &mut Shard, group: &str, broadcasting: bool) {
        let (client_id, subscriptions) = (self.0.to_string(), [(TOPIC.into(), TagFilter::default())].into());
        let consumer = StockConsumer {
            group: group.into(),
            client_id,
            broadcasting,
            start: None,
            caller: self.caller(),
            subscriptions,
        };
        shard.turn().stock_heartbeat(consumer).unwrap();
    }

    fn lock(&self, shard: &mut Shard, queue: QueueNumber) -> bool {
        self.heartbeat(shard, GROUP, false);
        let queues = [StockQueue { topic: TOPIC.into(), queue }];
        shard.turn().stock_lock(GROUP, &self.0.to_string(), self.caller().address, &queues)[0]
    }

    fn pull(&self, shard: &mut Shard, queue: QueueNumber, offset: Offset) -> Result<Pulled> {
        self.pull_as(shard, GROUP, queue, offset)
    }

    fn pull_as(&self, shard: &mut Shard, group: &str, queue: QueueNumber, offset: Offset) -> Result<Pulled> {
        let (group, from, max_bytes) = (group.into(), StockQueue { topic: TOPIC.into(), queue }, u64::MAX);
        let mut pull =
            Pull { group, from, offset, max_messages: 32, max_bytes, filter: None, lite: false, arrival: None };
        loop {
            let mut turn = shard.turn();
            let pulled = turn.stock_pull(&mut pull, self.caller())?;
            if !turn.effects.unfinished || !pulled.can_wait() {
                return Ok(pulled);
            }
        }
    }

    fn commit(&self, shard: &mut Shard, queue: QueueNumber, offset: Offset) {
        shard.turn().stock_commit(GROUP, &StockQueue { topic: TOPIC.into(), queue }, offset, self.caller()).unwrap();
    }

    /// Stays on the first message of queue 0.
    fn stall(&self, shard: &mut Shard, seconds: u64) {
        for _ in 0..seconds / 5 {
            shard.pass(5);
            self.lock(shard, 0);
            self.commit(shard, 0, 0);
        }
    }
}

#[test]
fn a_message_without_a_key_is_ordered_against_all_of_its_slot_and_nothing_else() {
    let mut shard = Shard::elastic(1, Ordering::Key);
    shard.send_to(0, "a1 b1 _1 a2 b2 _2");
    shard.send_to(1, "_x _y");
    assert_eq!(shard.work_off(), "_x+a1+b1 _1+_y a2+b2 _2");
}

#[test]
fn a_parked_key_holds_only_itself_in_the_queue_that_its_slot_has_moved_to() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let mut shard = Shard::elastic(1, ordering);
        shard.send_to(1, "a1");
        shard.park("a1");
        for (queues, bodies) in [(2, "a2 b1"), (1, "a3 b2"), (2, "a4 b3")] {
            shard.resize(queues);
            shard.send_to(1, bodies);
        }
        assert_eq!(shard.work_off(), "b1 b2 b3");
        shard.fail_over();
        assert_eq!(
            (shard.work_off(), shard.group().queues.iter().map(|queue| queue.workable).sum()),
            (String::new(), 0)
        );
        shard.redrive_all();
        assert_eq!(shard.work_off(), "a1 a2 a3 a4");
    }
}

#[test]
fn the_dead_letters_of_one_slot_are_resolved_apart_from_the_others() {
    let mut shard = Shard::elastic(1, Ordering::Queue);
    for (slot, body) in [(1, "_1"), (2, "_2"), (3, "_3")] {
        shard.send_to(slot, body);
        shard.park(body);
    }
    shard.send_to(2, "_after");
    let resolve = |shard: &mut Shard, slot, resolution| {
        let request = ResolveDeadLetters { group: GROUP.into(), key: Some("".into()), slot, resolution, rest: None };
        (shard.turn().resolve_at_once(&request).unwrap().count, shard.work_off())
    };
    assert_eq!(resolve(&mut shard, Some(2), Resolution::Discard), (1, "_after".into()));
    shard.fail_over();
    assert_eq!(resolve(&mut shard, Some(2), Resolution::Redrive), (0, String::new()));
    assert_eq!(resolve(&mut shard, None, Resolution::Redrive), (2, "_1 _3".into()));
    assert_eq!(resolve(&mut shard, Some(1), Resolution::Redrive), (0, String::new()));
}

#[test]
fn a_parked_message_from_before_the_first_cut_keeps_the_change_in_the_status() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 1));
    shard.send_to(0, "a1");
    shard.resize(2);
    shard.pass(66);
    shard.park("a1");
    assert_eq!(shard.slots().slowest, Some((GROUP.into(), 1)));
}

#[test]
fn a_declared_broadcasting_group_holds_a_change_while_its_stock_members_are_away() {
    let mut shard = Shard::elastic(2, Ordering::Queue);
    shard.declare(|group| group.message_model = crate::model::MessageModel::Broadcasting);
    shard.pass(1);
    shard.resize(1);
    assert_eq!(shard.slots().wait.unwrap().reason, CutWaitsFor::UnorderedGroup);
}

#[test]
fn a_broadcaster_misses_nothing_in_a_queue_that_is_new_to_it_unless_the_whole_topic_is() {
    let mut shard = Shard::elastic(1, Ordering::Queue);
    shard.resize(2);
    shard.send_to(1, "_early");
    let topic = shard.leader.state().topic_id(TOPIC).unwrap();
    for (java, unknown_queues, expected) in [(Java(1), 1..2, 1), (Java(2), 0..2, 0)] {
        java.heartbeat(&mut shard, "caches", true);
        for number in unknown_queues {
            shard.turn().stock_looked_up(java.caller().address, QueueId { topic, number }, number.into());
        }
        let mut pull = || java.pull_as(&mut shard, "caches", 1, 1).unwrap().messages.len();
        assert_eq!((pull(), pull()), (expected, 0));
    }
}

#[test]
fn a_reset_to_before_the_cuts_replays_in_order_and_brings_retired_queues_back_into_the_route() {
    let mut shard = Shard::elastic(1, Ordering::Queue);
    for (queues, body) in [(4, "a1"), (2, "a2"), (1, "a3")] {
        shard.resize(queues);
        shard.send_to(3, body);
    }
    shard.pass(40);
    assert_eq!((shard.slots().listed, shard.slots().slowest), (4, Some((GROUP.into(), 2))));
    assert_eq!(shard.work_off(), "a1 a2 a3");
    shard.pass(2);
    assert_eq!((shard.slots().listed, shard.slots().slowest), (1, None));

    shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Earliest }).unwrap();
    shard.pass(2);
    assert_eq!(shard.leader.state().route(TOPIC).unwrap().listed_on(0), 4);
    assert_eq!(shard.work_off(), "a1 a2 a3");
}

#[test]
fn a_resend_is_matched_and_answered_with_its_first_place_across_a_cut() {
    let mut shard = Shard::elastic(1, Ordering::Queue);
    let with_id = Message { properties: Properties::default().with(&[(properties::ID, "1")]), ..message("", "x") };
    let numbered = Some(SendNumber { producer: 7, epoch: 0, sequence: 0, confirmed: 0 });
    let sends = [(None, vec![(1, with_id)]), (numbered, vec![(0, message("a", "y")), (1, message("b", "z"))])].map(
        |(number, messages)| Send { topic: TOPIC.into(), placed_by: (SLOTS, KeyHash::JavaString), number, messages },
    );
    for queues in [1, 2, 1] {
        shard.resize(queues);
        let places =
            sends.each_ref().map(|send| send.places(&shard.turn().send_request(send).unwrap()).collect::<Vec<_>>());
        assert_eq!(places, [vec![(0, 0)], vec![(0, 1), (0, 2)]]);
    }
}

#[test]
fn a_topic_gains_slots_with_its_order_kept_for_producers_that_do_not_know_of_them() {
    let mut shard = Shard::new(|topic| *topic = TopicConfig::new(TOPIC, 2));
    shard.declare(|group| group.ordering = Ordering::Key);
    for (config, remedy) in
        [(TopicConfig::new(TOPIC, 4), "set spec.slots"), (TopicConfig::with_slots(TOPIC, 7, 2), "multiple of 2")]
    {
        assert!(shard.redeclare(config).unwrap_err().text.contains(remedy));
    }
    // The key "g" hashes to queue 1 of 2, and to slot 7 of 8.
    let send_as_of_old = |shard: &mut Shard, body| {
        let messages = vec![(1, message("g", body))];
        let send = Send { topic: TOPIC.into(), placed_by: (2, KeyHash::JavaString), number: None, messages };
        send.places(&shard.turn().send_request(&send).unwrap()).next().unwrap().0
    };
    assert_eq!(send_as_of_old(&mut shard, "g1"), 1);
    shard.resize(8);
    shard.send_to(7, "g2");
    shard.pass(60);
    assert_eq!((shard.queues_in_use(), shard.slots().wait.unwrap().reason), (2, CutWaitsFor::Producers));
    shard.pass(6);
    assert_eq!(send_as_of_old(&mut shard, "g3"), 7);
    shard.send_to(1, "_1");
    assert_eq!(shard.work_off(), "g1 g2 _1+g3");
    assert!(shard.report().topics[0].split_keys.is_empty());
    assert!(shard.redeclare(TopicConfig::new(TOPIC, SLOTS)).unwrap_err().text.contains("keep spec.slots at 8"));
}

#[test]
fn slots_need_the_feature_level_that_can_store_them() {
    let mut shard = Shard::new(|_| ());
    shard.leader.state.logged_level = 1;
    assert_eq!(shard.redeclare(TopicConfig::with_slots(TOPIC, SLOTS, 1)).unwrap_err().kind, RefusalKind::Conflict);
}

#[test]
fn stock_listeners_take_a_new_queue_before_the_cut_and_read_it_once_the_old_one_is_committed() {
    let (mut shard, first, second) = (Shard::elastic(1, Ordering::Queue), Java(1), Java(2));
    second.heartbeat(&mut shard, GROUP, false);
    shard.send_to(1, "_1");
    assert!(first.lock(&mut shard, 0));
    shard.resize(2);
    assert!(!second.lock(&mut shard, 1));
    assert_eq!(shard.turn().stock_peers(GROUP, first.caller().address), ["1"], "its route may be the old one");
    shard.pass(20);
    first.lock(&mut shard, 0);
    shard.pass(13);
    assert_eq!(shard.turn().stock_peers(GROUP, first.caller().address), ["1", "2"]);
    assert_eq!(shard.slots().wait.unwrap().reason, CutWaitsFor::Locks);

    assert!(second.lock(&mut shard, 1));
    shard.pass(1);
    shard.send_to(1, "_2");
    assert_eq!(second.pull(&mut shard, 1, 0).unwrap().messages, []);
    let old = first.pull(&mut shard, 0, 0).unwrap();
    assert_eq!(second.pull(&mut shard, 1, 0).unwrap().messages, []);
    shard.pass(1);
    assert!(!first.pull(&mut shard, 0, 1).unwrap().can_wait(), "the next pull brings the commit");
    first.commit(&mut shard, 0, 1);
    let new = second.pull(&mut shard, 1, 0).unwrap();
    assert!(new.messages.len() == 1 && new.token > old.token, "{new:?}");
}

#[test]
fn a_change_waits_for_a_broadcasting_stock_group_until_it_is_told_not_to() {
    let mut shard = Shard::elastic(2, Ordering::Queue);
    Java(1).heartbeat(&mut shard, "caches", true);
    shard.resize(1);
    shard.pass(1);
    let wait = shard.slots().wait.unwrap();
    assert_eq!((wait.reason, wait.group.as_deref()), (CutWaitsFor::UnorderedGroup, Some("caches")));
    let elastic = Some(Elastic { queues: 1, balance: false, ignored_groups: vec!["caches".into()] });
    shard.redeclare(TopicConfig { elastic, ..TopicConfig::new(TOPIC, SLOTS) }).unwrap();
    assert_eq!(shard.queues_in_use(), 1);
}

#[test]
fn a_stuck_listener_s_slot_is_parked_once_its_time_is_up_and_that_frees_another() {
    let (mut shard, java) = (Shard::elastic(1, Ordering::Queue), Java(1));
    shard.declare(|group| (group.retry.max_retries, group.retry.initial_backoff) = (2, 10_000));
    shard.send_to(0, "_pay _ship");
    assert!(java.lock(&mut shard, 0));
    java.pull(&mut shard, 0, 0).unwrap();
    java.stall(&mut shard, 100);
    assert_eq!((shard.group().dead_letters, shard.group().queues[0].workable), (0, 0), "parking would free nothing");

    // A consumer that was frozen or cut off has not had its time.
    shard.pass(15);
    shard.send_to(1, "_other");
    java.stall(&mut shard, 30);
    assert_eq!(shard.group().dead_letters, 0);
    java.stall(&mut shard, 5);
    let group = shard.group();
    assert_eq!((group.dead_letters, group.stuck[0].slot), (1, Some(0)));
}

#[test]
fn a_hot_queue_is_evened_out_once_and_only_after_it_has_stayed_hot() {
    let mut shard = Shard::elastic(2, Ordering::Queue);
    let elastic = Some(Elastic { queues: 2, balance: true, ignored_groups: Vec::new() });
    shard.redeclare(TopicConfig { elastic, ..TopicConfig::new(TOPIC, SLOTS) }).unwrap();
    let cuts_after = |shard: &mut Shard, windows, sends| {
        for _ in 0..windows {
            (0..sends).for_each(|number| shard.send_to(number % 4 * 2, "_"));
            shard.pass(10);
        }
        shard.leader.state.topics.values().next().unwrap().table.as_ref().unwrap().cuts.len()
    };
    assert_eq!(cuts_after(&mut shard, 1, 400) + cuts_after(&mut shard, 3, 0), 0, "one burst moves nothing");
    assert_eq!(cuts_after(&mut shard, 3, 400), 1);
    assert_eq!(cuts_after(&mut shard, 12, 400), 1);
    assert_eq!(shard.report().topics[0].queues.iter().map(|queue| queue.recent).collect::<Vec<_>>(), [200, 200]);
    assert_eq!(shard.turn().balance(&Balance { topic: TOPIC.into() }), Ok(Vec::new()));
}

#[test]
fn cuts_are_kept_up_to_their_limit_and_forgotten_with_their_messages() {
    let mut shard = Shard::elastic(2, Ordering::Queue);
    for cut in 0..=crate::model::limits::CUTS {
        shard.send_to(1, "a");
        shard.resize(1 + cut as QueueNumber % 2);
    }
    assert_eq!(shard.slots().wait.unwrap().reason, CutWaitsFor::Room);
    assert_eq!(shard.work_off().split(' ').count(), crate::model::limits::CUTS + 1);
    shard.wait(TopicConfig::DEFAULT_RETENTION + 1);
    shard.pass(2);
    assert_eq!((shard.slots().wait, shard.queues_in_use()), (None, 1));
}
