//! The rules' view of the log, and how they avoid waiting for the disk.
//!
//! A read of something that is not in memory is *postponed*: it fails, and notes what it [`Wanted`]. The caller fetches
//! that outside the turn, and makes the request again. This is safe wherever an entry may end, because a request is also
//! repeated after a change of leader, with any part of its entries in the log. Anywhere else the read waits. So a rule
//! reads before it changes anything, or names its reads first with [`TurnLog::need`].

use std::{
    cell::{Cell, RefCell},
    ops::Range,
};

use super::{Change, Result};
use crate::model::{IndexEntry, Message, Offset, QueueId, RefusalKind::Busy, Stamp, Stored};

/// The log and its index. Only [`Log::read`] sees what is not yet committed.
pub trait Log {
    /// Returns the record's size.
    fn append(&mut self, stamp: &Stamp, message: &Message) -> u32;
    fn record(&mut self, change: &Change);
    /// What was written so far makes sense by itself, so an entry may end here.
    fn boundary(&mut self);
    /// The records that are written and not yet committed. They are numbered as they are written.
    fn uncommitted(&self) -> Range<u64>;
    fn end(&self, queue: QueueId) -> Offset;
    /// As many of `offsets` as there are. Gaps are expected only below `start`.
    fn entries(&self, queue: QueueId, offsets: Range<Offset>, start: Offset) -> Result<Vec<IndexEntry>>;
    fn read(&self, queue: QueueId, offset: Offset) -> Result<(Stamp, Stored)>;
    /// Committed messages, in rising order.
    fn read_all(&self, queue: QueueId, messages: &[(Offset, IndexEntry)]) -> Result<Vec<Stored>> {
        messages.iter().map(|(offset, _)| Ok(self.read(queue, *offset)?.1)).collect()
    }
    /// Whether it can be read without waiting for the disk. What has just been fetched counts as in memory, even if it
    /// turned out to be damaged.
    fn is_in_memory(&self, wanted: &Wanted) -> bool;
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Wanted {
    Entries(QueueId, Range<Offset>),
    Message(QueueId, Offset),
    Messages(QueueId, Range<Offset>),
    /// Nothing but another turn, after other requests have had theirs.
    NextTurn,
}

/// How far the present piece of work has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    /// It has changed nothing since the last boundary.
    Fresh,
    /// A read was postponed, and it must change nothing before the next boundary.
    Postponed,
    /// It has changed something since the last boundary.
    Begun,
    /// It cannot be repeated, so it postpones nothing until it ends.
    Unrepeatable,
}

/// The log as one turn uses it.
pub(super) struct TurnLog<'a> {
    log: &'a mut dyn Log,
    step: Cell<Step>,
    /// `None` unless the caller can make its request again.
    wanted: Option<RefCell<Vec<Wanted>>>,
}

impl<'a> TurnLog<'a> {
    pub fn new(log: &'a mut dyn Log) -> Self {
        Self { log, step: Cell::new(Step::Fresh), wanted: None }
    }

    pub fn allow_postponing(&mut self) {
        self.wanted = Some(RefCell::default());
    }

    pub fn has_wants(&self) -> bool {
        self.wanted.as_ref().is_some_and(|wanted| !wanted.borrow().is_empty())
    }

    pub fn take_wanted(&mut self) -> Vec<Wanted> {
        self.wanted.take().unwrap_or_default().into_inner()
    }

    /// Call it for each change, logged or not.
    pub fn note_change(&mut self) {
        debug_assert_ne!(self.step.get(), Step::Postponed, "a decision rests on a read that was postponed");
        if self.step.get() != Step::Unrepeatable {
            self.step.set(Step::Begun);
        }
    }

    pub fn append(&mut self, stamp: &Stamp, message: &Message) -> u32 {
        self.note_change();
        self.log.append(stamp, message)
    }

    pub fn record(&mut self, change: &Change) {
        self.log.record(change);
    }

    pub fn boundary(&mut self) {
        if self.step.get() != Step::Unrepeatable {
            self.step.set(Step::Fresh);
        }
        self.log.boundary();
    }

    /// The rest of this piece of work would do harm if it were repeated, so its reads wait if they must.
    pub fn no_postponing(&self) {
        self.step.set(Step::Unrepeatable);
    }

    /// One piece of work has ended, and another may begin in the same turn.
    pub fn end_of_work(&mut self) {
        self.step.set(Step::Fresh);
        self.log.boundary();
    }

    /// Fails if a read was postponed. Call it after code that takes a failed read for a missing message.
    pub fn check_postponed(&self) -> Result<()> {
        if self.step.get() == Step::Postponed {
            return Err(Busy.because("this must first be read from the disk"));
        }
        Ok(())
    }

    fn postpones(&self, wanted: Wanted) -> bool {
        let list = self.wanted.as_ref().filter(|_| matches!(self.step.get(), Step::Fresh | Step::Postponed));
        let Some(list) = list.filter(|_| wanted == Wanted::NextTurn || !self.log.is_in_memory(&wanted)) else {
            return false;
        };
        list.borrow_mut().push(wanted);
        self.step.set(Step::Postponed);
        true
    }

    /// Postpones the work unless all of `wanted` is in memory. What is missing is then fetched together.
    pub fn need(&self, wanted: impl IntoIterator<Item = Wanted>) -> Result<()> {
        wanted.into_iter().for_each(|wanted| _ = self.postpones(wanted));
        self.check_postponed()
    }

    /// Leaves the rest of the work to a repeat of the request, which must find what is done already.
    pub fn give_way(&mut self) -> Result<()> {
        self.boundary();
        self.need([Wanted::NextTurn])
    }

    pub fn uncommitted(&self) -> Range<u64> {
        self.log.uncommitted()
    }

    pub fn end(&self, queue: QueueId) -> Offset {
        self.log.end(queue)
    }

    pub fn entries(&self, queue: QueueId, offsets: Range<Offset>, start: Offset) -> Result<Vec<IndexEntry>> {
        if self.postpones(Wanted::Entries(queue, offsets.clone())) {
            self.check_postponed()?;
        }
        self.log.entries(queue, offsets, start)
    }

    pub fn read(&self, queue: QueueId, offset: Offset) -> Result<(Stamp, Stored)> {
        if self.postpones(Wanted::Message(queue, offset)) {
            self.check_postponed()?;
        }
        self.log.read(queue, offset)
    }

    /// For messages that follow each other in their queue.
    pub fn read_all(&self, queue: QueueId, messages: &[(Offset, IndexEntry)]) -> Result<Vec<Stored>> {
        let offsets = messages.first().zip(messages.last()).map(|((first, _), (last, _))| *first..last + 1);
        self.need(offsets.map(|offsets| Wanted::Messages(queue, offsets)))?;
        self.log.read_all(queue, messages)
    }
}

impl Wanted {
    pub fn entry(queue: QueueId, offset: Offset) -> Self {
        Self::Entries(queue, offset..offset.saturating_add(1))
    }
}
