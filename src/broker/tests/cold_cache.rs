//! With nothing in the page cache, no request makes the thread that serves the others read the disk.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{cluster::until, lone_leader};
use crate::{
    broker::Leadership,
    model::{GroupConfig, Message, OnExhausted, Ordering, Outcome, Properties, Start, TopicConfig, limits, properties},
    shard::Turn,
    store::simulated::SimulatedDisk,
    wire::{
        admin::{
            DeclareGroup, DeclareTopic, DescribePage, ListDeadLetters, Query, Reset, Resolution, ResolveDeadLetters,
        },
        native::{Receipt, Settle, Subscription, Take},
    },
};

const TOPIC: &str = "orders";
const GROUP: &str = "billing";
const MESSAGES: u64 = 300;

struct Rig {
    leadership: Arc<Leadership>,
    disk: SimulatedDisk,
    /// The reads that went to the disk from other threads, and from the one that serves.
    cold_reads: Arc<[AtomicU64; 2]>,
}

impl Rig {
    /// With a group that has read nothing of a topic with two queues.
    async fn start() -> Self {
        let disk = SimulatedDisk::new(1);
        let leadership = lone_leader(&disk).await;
        let rig = Self { leadership, disk, cold_reads: Arc::default() };
        let (counts, serving) = (rig.cold_reads.clone(), std::thread::current().id());
        let count = move || _ = counts[usize::from(std::thread::current().id() == serving)].fetch_add(1, Relaxed);
        rig.disk.faults(|faults| faults.on_cold_read = Some(Arc::new(count)));
        rig.declare(TopicConfig::new(TOPIC, 2)).await;
        let mut config = GroupConfig { ordering: Ordering::Key, ..GroupConfig::new(GROUP, [TOPIC]) };
        config.retry.on_exhausted = OnExhausted::DeadLetter;
        rig.leadership.ask(|turn| turn.declare_group(DeclareGroup { config, replacing: None })).await.unwrap();
        rig.send(TOPIC, properties::KEY, |number| number.to_string()).await;
        rig
    }

    async fn declare(&self, config: TopicConfig) {
        self.leadership.ask(|turn| turn.declare_topic(DeclareTopic { config, replacing: None })).await.unwrap();
    }

    async fn send(&self, topic: &str, property: &str, value: impl Fn(u64) -> String) {
        let message = |number| {
            let properties = Properties::from_pairs([(property, &*value(number))]).unwrap();
            (number as u16 % 2, Message { body: vec![7; 200].into(), properties, ..Message::default() })
        };
        let messages: Vec<_> = (0..MESSAGES).map(message).collect();
        self.leadership.ask(|turn| turn.send(topic, None, &messages)).await.unwrap();
    }

    /// Empties the page cache, and checks that `work` then reads the disk, but only from other threads.
    async fn on_cold_cache<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let store = &self.leadership.broker.store;
        store.index.write_out().unwrap();
        store.close_idle();
        self.disk.drop_cache();
        self.leadership.fetcher.forget();
        let done = tokio::time::timeout(Duration::from_secs(60), work).await.expect(what);
        let [elsewhere, serving] = self.cold_reads.each_ref().map(|count| count.swap(0, Relaxed));
        assert!(elsewhere > 0 && serving == 0, "{what}: {serving} reads held up requests, and {elsewhere} did not");
        done
    }

    async fn take_all(&self, first_request: u64) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        while receipts.len() < MESSAGES as usize {
            let take = Take {
                group: GROUP.into(),
                member: "worker".into(),
                subscription: Subscription { topic: TOPIC.into(), filter: "*".into() },
                max_messages: 32,
                hold: limits::HOLD_MAX,
                renews: false,
                request_id: first_request + receipts.len() as u64,
                wait: 0,
            };
            let hand = |turn: &mut Turn<'_>| turn.take(&take, ([127, 0, 0, 1], 1).into());
            let dispatched = self.leadership.hand_out(0, hand).await.unwrap();
            let received = self.leadership.read_dispatched(dispatched, |received| received).await.unwrap();
            assert!(!received.batches.is_empty(), "a poll that cannot wait gets its messages too");
            for batch in received.batches {
                let (queue, token) = (batch.queue, batch.token);
                let offsets = batch.deliveries.iter().map(|delivery| delivery.stored.offset);
                receipts.extend(offsets.map(|offset| Receipt { topic: TOPIC.into(), queue, offset, token }));
            }
        }
        receipts
    }

    async fn settle(&self, receipts: Vec<Receipt>, outcome: Outcome) {
        let outcomes = receipts.into_iter().map(|receipt| (receipt, outcome.clone())).collect();
        let settle = Settle { group: GROUP.into(), member: "worker".into(), outcomes, release: Vec::new() };
        assert_eq!(self.leadership.ask_fetching(|turn| turn.settle(settle.clone())).await.unwrap().stale, [0; 0]);
    }

    /// Waits until each queue of `topic` holds these offsets.
    async fn holds(&self, topic: &str, offsets: std::ops::Range<u64>) {
        let holds = |state: &crate::shard::State| {
            let mut extents = state.extents().into_iter();
            extents.all(|(queue, _, held)| state.topic_name(queue.topic) != Some(topic) || held == offsets)
        };
        until("the topic's offsets", || self.leadership.broker.applied(holds).then_some(())).await;
    }
}

#[tokio::test]
async fn deliveries_failures_and_commands_fetch_what_they_read() {
    let rig = Rig::start().await;
    let leadership = &rig.leadership;
    let report = rig.on_cold_cache("a report", leadership.describe(&DescribePage::default())).await;
    assert!(report.groups[0].queues.iter().all(|queue| queue.oldest.is_some()));
    let receipts = rig.on_cold_cache("a backlog", rig.take_all(0)).await;
    rig.on_cold_cache("dead letters", rig.settle(receipts, Outcome::GiveUp { error: "no".into() })).await;
    let list = leadership.list_dead_letters(ListDeadLetters { group: GROUP.into(), key: None, from: 0 });
    assert!(!rig.on_cold_cache("a listing", list).await.unwrap().items.is_empty());
    let query = leadership.query(Query { topic: TOPIC.into(), since: Some(1), ..Query::default() });
    assert_eq!(rig.on_cold_cache("a query", query).await.unwrap().items.len() as u64, MESSAGES / 2);
    let redrive = async {
        let mut request = ResolveDeadLetters {
            group: GROUP.into(),
            key: None,
            slot: None,
            resolution: Resolution::Redrive,
            rest: None,
        };
        while let Some(rest) = leadership.resolve_dead_letters(request.clone()).await.unwrap().rest {
            request.rest = Some(rest);
        }
    };
    rig.on_cold_cache("a redrive", redrive).await;
    let receipts = rig.on_cold_cache("redriven messages", rig.take_all(MESSAGES)).await;
    rig.on_cold_cache("successes", rig.settle(receipts, Outcome::Done)).await;
    let reset = Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Time(1) };
    let moves = rig.on_cold_cache("a reset", leadership.ask_fetching(|turn| turn.reset(reset.clone()))).await.unwrap();
    assert_eq!(Vec::from_iter(moves.iter().map(|moved| (moved.from, moved.to))), [(MESSAGES / 2, 0); 2]);
    leadership.broker.stop().await.unwrap();
}

#[tokio::test]
async fn delays_and_retention_fetch_what_they_read() {
    let rig = Rig::start().await;
    rig.declare(TopicConfig::new("later", 2)).await;
    rig.send("later", properties::DELAY_LEVEL, |_| "1".into()).await;
    rig.on_cold_cache("delays", rig.holds("later", 0..MESSAGES / 2)).await;
    rig.settle(rig.take_all(0).await, Outcome::Done).await;
    let expire = async {
        rig.declare(TopicConfig { retention: 1_000, ..TopicConfig::new(TOPIC, 2) }).await;
        rig.holds(TOPIC, MESSAGES / 2..MESSAGES / 2).await;
    };
    rig.on_cold_cache("retention", expire).await;
    rig.leadership.broker.stop().await.unwrap();
}
