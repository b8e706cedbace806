//! A log whose entries are decided first and committed later.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::{
    super::*,
    reference::{Command, number_of},
};

pub enum Record {
    Message(Stamp, Message),
    Change(Change),
}

/// What one turn has written.
#[derive(Default)]
pub struct Entry {
    /// Turns are numbered across all shards and leaders.
    pub turn: u64,
    pub records: Vec<Record>,
    pub command: Option<Command>,
    pub rebalance: Vec<SocketAddr>,
}

impl Entry {
    pub fn grown(&self) -> impl Iterator<Item = QueueId> {
        self.records
            .iter()
            .filter_map(|record| if let Record::Message(stamp, _) = record { Some(stamp.queue) } else { None })
    }

    pub fn trace(&self, shard: usize) {
        for record in &self.records {
            match record {
                Record::Message(Stamp { queue, offset, .. }, message) => {
                    trace!("  shard {shard} stores #{} at {queue:?} {offset}", number_of(message))
                }
                Record::Change(change) => trace!("  shard {shard} logs {change:?}"),
            }
        }
    }
}

#[derive(Default)]
pub struct SlowLog {
    pub(super) committed: MemoryLog,
    pub tail: VecDeque<Entry>,
    /// The records of the turn that is being taken.
    pub open: Vec<Record>,
    /// Whether half of all that was not `fetched` is missing from memory.
    pub is_cold: bool,
    pub fetched: FxHashSet<Wanted>,
}

impl SlowLog {
    pub fn commit(&mut self) -> Entry {
        let entry = self.tail.pop_front().expect("an entry is waiting");
        for record in &entry.records {
            match record {
                Record::Message(stamp, message) => drop(self.committed.append(stamp, message)),
                Record::Change(change) => self.committed.record(change),
            }
        }
        if entry.records.iter().any(|record| matches!(record, Record::Change(Change::Trimmed { .. }))) {
            self.committed.compact();
        }
        entry
    }
}

impl Log for SlowLog {
    fn append(&mut self, stamp: &Stamp, message: &Message) -> u32 {
        self.open.push(Record::Message(*stamp, message.clone()));
        message.size() as u32
    }

    fn record(&mut self, change: &Change) {
        self.open.push(Record::Change(change.clone()));
    }

    fn boundary(&mut self) {}

    fn uncommitted(&self) -> Range<u64> {
        let committed = self.committed.position + self.committed.changes;
        let waiting = self.tail.iter().map(|entry| entry.records.len()).sum::<usize>() + self.open.len();
        committed..committed + waiting as u64
    }

    fn end(&self, queue: QueueId) -> Offset {
        self.committed.end(queue)
    }

    fn entries(&self, queue: QueueId, offsets: Range<Offset>, start: Offset) -> Result<Vec<IndexEntry>> {
        self.committed.entries(queue, offsets, start)
    }

    fn read(&self, queue: QueueId, offset: Offset) -> Result<(Stamp, Stored)> {
        let mut waiting = self.tail.iter().flat_map(|entry| &entry.records).chain(&self.open);
        let found = waiting.find_map(|record| match record {
            Record::Message(stamp, message) if (stamp.queue, stamp.offset) == (queue, offset) => Some((
                *stamp,
                Stored { offset, position: 0, stored_at: stamp.traits.stored_at, message: message.clone() },
            )),
            _ => None,
        });
        found.map_or_else(|| self.committed.read(queue, offset), Ok)
    }

    fn is_in_memory(&self, wanted: &Wanted) -> bool {
        !self.is_cold || self.fetched.contains(wanted) || fastrand::bool()
    }
}
