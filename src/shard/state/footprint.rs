//! How much memory each part of the state is reckoned to take. `progress::memory` has the rules that keep it in bounds.
//!
//! The figures count the leader's copy of the state, the applied one, and what a checkpoint adds while it is written.

use std::ops::{Add, AddAssign, SubAssign};

use super::{
    Topic,
    group::{Group, Member},
    history::{Fate, Mark},
    lane::Lane,
};
use crate::model::{GroupConfig, ShardNumber, TagFilter, TopicConfig};

/// An open key with the longest error text.
pub(in crate::shard) const KEY_BYTES: u64 = 3_328;
const REDRIVEN_BYTES: u64 = 128;
const LANE_BYTES: u64 = 448;
/// What the leader keeps for a stock member that reads a queue.
const READER_BYTES: u64 = 768;
const MARK_BYTES: u64 = 256;
/// An assignment, a lease, or the note that a key's dead letters are resolved.
const ENTRY_BYTES: u64 = 64;
const TOPIC_BYTES: u64 = 2_048;
/// With its place in the index and in a checkpoint.
const QUEUE_BYTES: u64 = 512;
/// With its counts of sends.
const SLOT_BYTES: u64 = 128;
/// A slot's note of a queue that it has left.
const STAY_BYTES: u64 = 64;
/// A cut's note of one queue's end.
const END_BYTES: u64 = 32;
pub(in crate::shard) const GROUP_BYTES: u64 = 2_560;
pub(in crate::shard) const MEMBER_BYTES: u64 = 2_048;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::shard) struct Footprint {
    /// Open keys, which go when their messages are settled.
    pub keys: u64,
    pub rest: u64,
}

impl Footprint {
    pub fn of(rest: u64) -> Self {
        Self { keys: 0, rest }
    }

    pub fn total(self) -> u64 {
        self.keys + self.rest
    }
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { keys: self.keys + other.keys, rest: self.rest + other.rest }
    }
}

impl AddAssign for Footprint {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Footprint {
    fn sub_assign(&mut self, other: Self) {
        *self = Self { keys: self.keys - other.keys, rest: self.rest - other.rest };
    }
}

fn text_bytes(text: &str) -> u64 {
    3 * (text.len() as u64 + 40)
}

fn filter_bytes(filter: &TagFilter) -> u64 {
    filter.tags().map(text_bytes).sum()
}

pub(in crate::shard) fn subscription_bytes((topic, filter): (&String, &TagFilter)) -> u64 {
    2 * text_bytes(topic) + filter_bytes(filter)
}

/// What a lane takes more once it goes over to a filter.
pub(in crate::shard) fn refilter_bytes(from: &TagFilter, to: &TagFilter) -> u64 {
    if from == to { 0 } else { MARK_BYTES + filter_bytes(to) }
}

pub(in crate::shard) fn lane_bytes(filter: &TagFilter) -> u64 {
    LANE_BYTES + refilter_bytes(TagFilter::everything(), filter)
}

/// What a new topic would take on a shard.
pub(in crate::shard) fn topic_bytes(config: &TopicConfig, shard: ShardNumber) -> u64 {
    Topic::new(config.clone(), shard, 0).footprint().total()
}

pub(in crate::shard) fn cut_bytes(queues: usize, moves: usize) -> u64 {
    queues as u64 * END_BYTES + moves as u64 * STAY_BYTES
}

pub(in crate::shard) fn config_bytes(config: &GroupConfig) -> u64 {
    GROUP_BYTES + config.topics.iter().map(|topic| text_bytes(topic)).sum::<u64>()
}

impl Topic {
    pub(super) fn footprint(&self) -> Footprint {
        let table = self.table.iter().map(|table| {
            let ends = table.cuts.iter().map(|cut| cut.ends.len()).sum();
            table.slots.len() as u64 * SLOT_BYTES
                + cut_bytes(ends, table.slots.iter().map(|slot| slot.earlier.len()).sum())
        });
        let ignored =
            self.config.elastic.iter().flat_map(|elastic| &elastic.ignored_groups).map(|group| text_bytes(group));
        Footprint::of(TOPIC_BYTES + self.queues.len() as u64 * QUEUE_BYTES + table.chain(ignored).sum::<u64>())
    }
}

impl Member {
    pub(super) fn footprint(&self) -> Footprint {
        let subscriptions = self.subscriptions.iter().map(subscription_bytes).sum::<u64>();
        Footprint::of(MEMBER_BYTES + 2 * text_bytes(&self.name) + subscriptions)
    }
}

impl Mark {
    pub(in crate::shard) fn bytes(&self) -> u64 {
        MARK_BYTES + if let Fate::Offered(filter) = &self.fate { filter_bytes(filter) } else { 0 }
    }
}

impl Lane {
    pub(super) fn footprint(&self) -> Footprint {
        Footprint {
            keys: self.open.len() as u64 * KEY_BYTES + self.again.len() as u64 * REDRIVEN_BYTES,
            rest: LANE_BYTES + self.in_step.len() as u64 * READER_BYTES + self.history.bytes(),
        }
    }
}

impl Group {
    pub fn footprint(&self) -> Footprint {
        let entries = self.assignees.len() + self.leases.len() + self.letters.by_key.len();
        self.parts + Footprint::of(entries as u64 * ENTRY_BYTES)
    }
}
