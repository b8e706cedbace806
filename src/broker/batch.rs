//! What the leader has decided and not yet committed, and the rules' view of the log.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;

use super::fetch::Fetcher;
use crate::{
    model::{IndexEntry, Message, Offset, QueueId, Refusal, RefusalKind, Stamp, Stored, limits::MIB},
    shard::{Change, Log, Wanted},
    store::{
        self, Store,
        record::{self, Record},
    },
};

/// An entry is closed at this size, though never in the middle of a decision.
pub const ENTRY_BYTES: usize = MIB;

/// What to do once an entry is committed.
#[derive(Default)]
pub struct OnCommit {
    pub answers: Vec<Box<dyn FnOnce() + Send>>,
    /// The queues that have grown.
    pub queues: Vec<QueueId>,
    /// How many records were written up to the entry's end.
    written: u64,
}

pub struct Batches {
    store: Arc<Store>,
    fetcher: Arc<Fetcher>,
    /// The entry that decisions are added to.
    open: Vec<u8>,
    open_on_commit: OnCommit,
    /// Oldest first. The first `proposed` are with Raft.
    closed: VecDeque<(Bytes, OnCommit)>,
    proposed: usize,
    /// Counts records, so that a caller can tell whether a turn wrote any.
    pub written: u64,
    committed: u64,
}

pub fn unreadable(error: store::Error) -> Refusal {
    RefusalKind::Damaged.because(error.to_string())
}

impl Batches {
    pub fn new(store: Arc<Store>, fetcher: Arc<Fetcher>) -> Self {
        Self {
            store,
            fetcher,
            open: Vec::new(),
            open_on_commit: OnCommit::default(),
            closed: VecDeque::new(),
            proposed: 0,
            written: 0,
            committed: 0,
        }
    }

    fn has_open(&self) -> bool {
        !self.open.is_empty() || !self.open_on_commit.answers.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.closed.is_empty() && !self.has_open()
    }

    pub fn bytes(&self) -> usize {
        self.open.len() + self.closed.iter().map(|(payload, _)| payload.len()).sum::<usize>()
    }

    /// Calls `answer` once all that is decided so far is committed. With `fresh`, or if nothing is waiting,
    /// that takes a new entry, which also proves that we still lead.
    pub fn after_commit(&mut self, fresh: bool, answer: Box<dyn FnOnce() + Send>) {
        let last = if fresh || self.has_open() { None } else { self.closed.back_mut() };
        last.map_or(&mut self.open_on_commit, |(_, on_commit)| on_commit).answers.push(answer);
    }

    fn close(&mut self) {
        let next = Vec::with_capacity(self.open.len().min(ENTRY_BYTES) * 9 / 8);
        let payload = std::mem::replace(&mut self.open, next);
        let on_commit = OnCommit { written: self.written, ..std::mem::take(&mut self.open_on_commit) };
        self.closed.push_back((payload.into(), on_commit));
    }

    /// The next entry for Raft. One that is not full yet is closed only if it has `least_bytes`.
    pub fn propose(&mut self, least_bytes: usize) -> Option<Bytes> {
        if self.proposed == self.closed.len() && self.open.len() >= least_bytes && self.has_open() {
            self.close();
        }
        let (payload, _) = self.closed.get(self.proposed)?;
        self.proposed += 1;
        Some(payload.clone())
    }

    /// The oldest proposed entry is committed.
    pub fn committed(&mut self) -> OnCommit {
        self.proposed -= 1;
        let (_, on_commit) = self.closed.pop_front().expect("only a proposed entry is committed");
        self.committed = on_commit.written;
        on_commit
    }

    /// Drops every waiting answer.
    pub fn abandon(&mut self) -> impl Sized + use<> {
        std::mem::replace(self, Self::new(self.store.clone(), self.fetcher.clone()))
    }

    fn read_waiting(&self, queue: QueueId, offset: Offset) -> Option<(Stamp, Stored)> {
        let payloads = self.closed.iter().map(|(payload, _)| &payload[..]).chain([&self.open[..]]);
        let is_it = |bytes: &&[u8]| matches!(Record::parse(bytes), Some(Record::Message(stamp)) if (stamp.queue, stamp.offset) == (queue, offset));
        let bytes = payloads.flat_map(record::split).map(|(_, bytes)| bytes).find(is_it)?;
        record::read_message(&Bytes::copy_from_slice(bytes), 0)
    }
}

impl Log for Batches {
    fn append(&mut self, stamp: &Stamp, message: &Message) -> u32 {
        self.written += 1;
        if self.open_on_commit.queues.last() != Some(&stamp.queue) {
            self.open_on_commit.queues.push(stamp.queue);
        }
        record::put_message(&mut self.open, stamp, message)
    }

    fn record(&mut self, change: &Change) {
        self.written += 1;
        record::put_change(&mut self.open, |out| change.encode(out));
    }

    fn boundary(&mut self) {
        if self.open.len() >= ENTRY_BYTES {
            self.close();
        }
    }

    fn uncommitted(&self) -> Range<u64> {
        self.committed..self.written
    }

    fn end(&self, queue: QueueId) -> Offset {
        self.store.index.end(queue)
    }

    fn entries(&self, queue: QueueId, offsets: Range<Offset>, start: Offset) -> Result<Vec<IndexEntry>, Refusal> {
        self.store.entries(queue, offsets, start).map_err(unreadable)
    }

    fn read(&self, queue: QueueId, offset: Offset) -> Result<(Stamp, Stored), Refusal> {
        let gone = || Refusal::invalid(format!("offset {offset} of queue {} is no longer stored", queue.number));
        let Some(entry) = self.entries(queue, offset..offset + 1, Offset::MAX)?.pop() else {
            return self.read_waiting(queue, offset).ok_or_else(gone);
        };
        let entry = Some(entry).filter(|entry| !entry.is_gap()).ok_or_else(gone)?;
        let stored = self.store.messages(queue, &[(offset, entry)]).map_err(unreadable)?.pop().ok_or_else(gone)?;
        Ok((Stamp { queue, offset, traits: entry.traits }, stored))
    }

    fn read_all(&self, queue: QueueId, messages: &[(Offset, IndexEntry)]) -> Result<Vec<Stored>, Refusal> {
        self.store.messages(queue, messages).map_err(unreadable)
    }

    fn is_in_memory(&self, wanted: &Wanted) -> bool {
        self.fetcher.is_in_memory(wanted)
    }
}
