//! What stays the same throughout a seed.

use super::{super::*, LEASE, TOPICS, consumer::Kind, tasks::*};
use crate::model::{OnExhausted, Ordering, Placement, QueueNumber, RetryPolicy, Span};

/// What kind of topic the first one is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slots {
    None,
    FromTheStart,
    /// It gains them with its first change of queues.
    Later,
}

#[derive(Debug)]
pub struct Plan {
    pub slots: Slots,
    pub shards: usize,
    placements: [Placement; 2],
    pub keeps_order: bool,
    pub declared: bool,
    on_exhausted: OnExhausted,
    pub kinds: Vec<Kind>,
    /// The stock clients' own.
    pub retry_limit: Option<u32>,
    pub handler_time: Millis,
    retention: Millis,
}

impl Plan {
    pub fn draw() -> Self {
        use Kind::*;
        let (shards, keeps_order) = (fastrand::usize(1..=2), !one_in(3));
        let span = |shard, most| Span { shard: shard as u16, slots: fastrand::u16(1..=most) };
        let slots = any(&[Slots::None, Slots::None, Slots::FromTheStart, Slots::FromTheStart, Slots::Later]);
        let most = if shards == 1 || slots != Slots::None { 3 } else { 1 };
        let orders = (0..shards).map(|shard| span(shard, most)).collect();
        let kinds = any::<&[Kind]>(&[
            &[Java4],
            &[Java5],
            &[Go],
            &[Java4, Java5, Go],
            &[Session, Pop],
            &[Java4, Java5, Go, Session, Pop],
        ]);
        // An undeclared group keeps order unless all its members are concurrent.
        let declared = !one_in(3) || (!keeps_order && kinds.contains(&Session));
        let policies = [OnExhausted::ParkKey, OnExhausted::ParkKey, OnExhausted::DeadLetter, OnExhausted::Block];
        Self {
            slots,
            shards,
            placements: [Placement(orders), Placement(vec![span(shards - 1, 1)])],
            keeps_order,
            declared,
            on_exhausted: any(&policies),
            kinds: kinds.to_vec(),
            retry_limit: any(&[None, Some(0), Some(1), Some(2)]),
            handler_time: any(&[20, 300, 2_000]),
            retention: any(&[2_000, 30_000, 3_600_000]),
        }
    }

    pub fn topic(&self, name: &str) -> TopicConfig {
        if name == TOPICS[0] && self.slots == Slots::FromTheStart {
            return self.resized(self.placements[0].slots());
        }
        let placement = self.placements[usize::from(name != TOPICS[0])].clone();
        TopicConfig { placement, retention: self.retention, ..TopicConfig::new(name, 1) }
    }

    /// The first topic with slots, and as near to this many queues as it can have.
    pub fn resized(&self, queues: QueueNumber) -> TopicConfig {
        let factor = if self.shards == 1 { 2 } else { 1 };
        let placement =
            Placement(self.placements[0].0.iter().map(|span| Span { slots: span.slots * factor, ..*span }).collect());
        let config = TopicConfig::with_slots(TOPICS[0], 1, queues.clamp(self.shards as u16, placement.slots()));
        TopicConfig { placement, retention: self.retention, ..config }
    }

    pub fn group(&self) -> GroupConfig {
        GroupConfig {
            ordering: if self.keeps_order { any(&[Ordering::Queue, Ordering::Key]) } else { Ordering::None },
            retry: RetryPolicy {
                max_retries: 2,
                initial_backoff: 500,
                max_backoff: 4_000,
                on_exhausted: self.on_exhausted,
            },
            lease: LEASE,
            ..GroupConfig::new(GROUP, TOPICS)
        }
    }

    pub fn shards_of(&self, topic: &str) -> Vec<usize> {
        (if topic == TOPICS[1] { self.shards - 1 } else { 0 }..self.shards).collect()
    }
}
