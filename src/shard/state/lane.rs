//! One group's progress in one queue, and who may work on it.
//!
//! Everything from the `cursor` on is unsettled. Below it, only the messages of *open* keys are: those
//! at or after the key's `from`, and those listed in `again`. So a key with a million waiting messages
//! costs one entry, and its backlog is read again from the index.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    group::{GroupId, MemberId},
    history::History,
    sparse::{Empty, Sparse},
};
use crate::{
    model::{KeyId, Millis, Offset, QueueId, Token, lone_key},
    shard::{Steady, stock::Reader},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LaneId {
    pub(in crate::shard) group: GroupId,
    pub(in crate::shard) queue: QueueId,
}

/// A grant of the whole queue. While there is one, no key is out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lease {
    pub(in crate::shard) member: MemberId,
    pub(in crate::shard) token: Token,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OpenKey {
    /// The key's messages below this offset are settled, except those in `again`. The message at this offset may have
    /// another key.
    pub(in crate::shard) from: Offset,
    /// The key's unsettled messages below the cursor. A ready key closes when there are none.
    pub(in crate::shard) pending: u64,
    pub(in crate::shard) hold: Hold,
    pub(in crate::shard) failure: Option<Box<Failure>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::shard) enum Hold {
    Ready,
    Out(Out),
    /// Waits for a retry until this time of the shard's.
    Backoff(Millis),
    /// Out of attempts, and not dead-lettered.
    Exhausted,
    Parked,
    /// Unparked while a member leased the queue. That member's acknowledgements must not cover it, so it
    /// becomes ready only when the lease ends.
    Redriven,
    /// Its next message waits for another open key of its slot, or for its own key in a queue that the slot has left.
    Behind,
}

impl Hold {
    /// Whether the key is kept even from a consumer that does its own retrying.
    pub fn is_set_aside(&self) -> bool {
        matches!(self, Self::Parked | Self::Redriven | Self::Behind)
    }
}

/// A grant of one message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::shard) struct Out {
    pub member: MemberId,
    pub token: Token,
    pub offset: Offset,
    /// For a pop consumer: how long it may hold the message, and the id of the request that took it.
    pub pop: Option<(Millis, u64)>,
}

/// The failed attempts at one message.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::shard) struct Failure {
    pub offset: Offset,
    pub attempts: u32,
    /// How many of the last attempts in a row ended with the death of the consumer.
    pub crashes: u32,
    pub error: String,
    pub since: Millis,
}

impl OpenKey {
    pub(in crate::shard) fn ready(from: Offset, pending: u64) -> Self {
        Self { from, pending, hold: Hold::Ready, failure: None }
    }

    pub(in crate::shard) fn out(&self) -> Option<&Out> {
        if let Hold::Out(out) = &self.hold { Some(out) } else { None }
    }

    pub(in crate::shard) fn failure_at(&self, offset: Offset) -> Option<&Failure> {
        self.failure.as_deref().filter(|failure| failure.offset == offset)
    }

    pub(in crate::shard) fn with(&self, hold: Hold) -> Self {
        Self { hold, ..self.clone() }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::shard) enum Phase {
    /// A stock consumer has locked the queue but not yet said, by its first pull, where it starts.
    Provisional,
    #[default]
    Open,
    /// Progress was moved, by a reset for instance, while members had messages, so their outcomes do not count. `from`
    /// is where it was before.
    Rewound { from: Offset },
}

/// The rules can only read this. It changes when a [`crate::shard::Change`] is applied, except for `live`.
#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct Lane {
    pub cursor: Offset,
    pub open: Sparse<FxHashMap<KeyId, OpenKey>>,
    pub again: Sparse<BTreeSet<(KeyId, Offset)>>,
    pub lease: Option<Lease>,
    pub phase: Phase,
    /// The stock members whose offsets can be believed, because they began at this lane's progress.
    pub in_step: Sparse<BTreeSet<MemberId>>,
    pub history: Sparse<History>,
    /// No pending dead letter came from below this.
    pub lowest_dead: Option<Offset>,
    pub by_hold: Sparse<ByHold>,
    pub live: Sparse<LiveLane>,
}

/// The open keys, sorted by what they wait for.
#[derive(Debug, Clone)]
pub(in crate::shard) struct ByHold {
    /// By the lowest offset at which their next message can be.
    pub ready: BTreeSet<(Offset, KeyId)>,
    pub backoff: BTreeSet<(Millis, KeyId)>,
    /// With the time from which each grant counts.
    pub out: FxHashMap<KeyId, Steady>,
    pub exhausted: usize,
    pub parked: usize,
    pub redriven: usize,
    pub behind: usize,
    pub pending: u64,
    /// All of them. In an elastic topic this sorts them by slot.
    pub keys: BTreeSet<KeyId>,
}

#[derive(Debug, Clone)]
pub(in crate::shard) struct LiveLane {
    /// What the session consumer that holds the lease has been given. `None` if that was under an earlier leader or
    /// session.
    pub run: Option<Run>,
    pub recalled: bool,
    pub renewed_at: Steady,
    pub moved_at: Steady,
    /// No ready key has an unsettled message below this, though its `from` may be lower.
    pub settled_through: Offset,
    /// Nothing at all below this is unsettled. It is brought up to date only where a cut depends on it.
    pub finished_below: Offset,
    /// No message from before a cut that it has settled went out under a higher token.
    pub cut_token: Token,
    /// Whether its next message was last found to wait for another queue.
    pub is_waiting: bool,
    /// Messages below this go out one at a time, so that a crash points to its cause.
    pub alone_until: Offset,
    /// Nothing goes out before this time, because the last read failed.
    pub resting_until: Steady,
    /// The next message of ready keys, as seen while looking for another's.
    pub next_of: Sparse<FxHashMap<KeyId, Offset>>,
    /// In a retry queue: the topic that each open copy came from, once it has been read.
    pub origins: Sparse<FxHashMap<KeyId, Option<Box<str>>>>,
    /// Whether the lane's history and open keys are known to agree with the group's filter.
    pub follows_filter: bool,
    pub readers: Sparse<FxHashMap<MemberId, Reader>>,
}

#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct Run {
    pub next: Offset,
    /// Delivered and not acknowledged, each with its size.
    pub unsettled: VecDeque<(Offset, u32)>,
    pub bytes: u64,
}

impl Empty for ByHold {
    const EMPTY: &'static Self = &Self {
        ready: BTreeSet::new(),
        backoff: BTreeSet::new(),
        out: FxHashMap::with_hasher(FxBuildHasher),
        exhausted: 0,
        parked: 0,
        redriven: 0,
        behind: 0,
        pending: 0,
        keys: BTreeSet::new(),
    };
}

impl Empty for LiveLane {
    const EMPTY: &'static Self = &Self {
        run: None,
        recalled: false,
        renewed_at: Steady::START,
        moved_at: Steady::START,
        settled_through: 0,
        finished_below: 0,
        cut_token: 0,
        is_waiting: false,
        alone_until: 0,
        resting_until: Steady::START,
        next_of: Sparse::UNSET,
        origins: Sparse::UNSET,
        follows_filter: false,
        readers: Sparse::UNSET,
    };
}

impl Lane {
    pub fn free_unused(&mut self) {
        if self.open.is_empty() {
            (self.open, self.by_hold) = (Sparse::UNSET, Sparse::UNSET);
            if let Some(live) = self.live.if_set() {
                (live.next_of, live.origins) = (Sparse::UNSET, Sparse::UNSET);
            }
        } else if self.open.capacity() > 64 + 8 * self.open.len() {
            self.open.shrink_to_fit();
            self.by_hold.out.shrink_to_fit();
        }
        self.again.unset_if(BTreeSet::is_empty);
        self.in_step.unset_if(BTreeSet::is_empty);
    }

    /// The times from which its lease and its grants count.
    pub fn renewals(&mut self) -> impl Iterator<Item = &mut Steady> {
        let grants = self.by_hold.if_set().into_iter().flat_map(|by_hold| by_hold.out.values_mut());
        grants.chain([&mut self.live.renewed_at])
    }

    pub fn holder(&self) -> Option<MemberId> {
        self.lease.map(|lease| lease.member)
    }

    pub fn is_rewound(&self) -> bool {
        matches!(self.phase, Phase::Rewound { .. })
    }

    /// Whether a handler from before a reset may still be running.
    pub fn is_draining(&self) -> bool {
        self.is_rewound() && (self.lease.is_some() || !self.by_hold.out.is_empty())
    }

    pub fn is_unsettled(&self, key: KeyId, offset: Offset) -> bool {
        offset >= self.cursor
            || self.open.get(&key).is_some_and(|open| offset >= open.from || self.is_again(key, offset))
    }

    /// Whether a holder of the whole queue gets this message.
    #[inline]
    pub fn is_deliverable(&self, key: KeyId, offset: Offset) -> bool {
        self.is_unsettled(key, offset) && self.open.get(&key).is_none_or(|open| open.hold == Hold::Ready)
    }

    pub fn is_parked_at(&self, key: KeyId, offset: Offset) -> bool {
        self.open.get(&key).is_some_and(|open| open.hold == Hold::Parked && open.failure_at(offset).is_some())
    }

    /// The key's settled messages that must be delivered again.
    pub fn again_of(&self, key: KeyId) -> impl Iterator<Item = Offset> {
        self.again.range((key, 0)..=(key, Offset::MAX)).map(|(_, offset)| *offset)
    }

    pub fn is_again(&self, key: KeyId, offset: Offset) -> bool {
        self.again.contains(&(key, offset))
    }

    pub fn first_again(&self, key: KeyId) -> Option<Offset> {
        self.again_of(key).next()
    }

    pub fn lowest_of(&self, key: KeyId, open: &OpenKey) -> Offset {
        self.first_again(key).unwrap_or(open.from)
    }

    /// Nothing below this is deliverable.
    pub fn resume_at(&self) -> Offset {
        self.by_hold.ready.first().map_or(self.cursor, |(offset, _)| self.cursor.min(*offset))
    }

    /// Nothing below this is unsettled.
    pub fn lowest_unsettled(&self) -> Offset {
        self.open.iter().map(|(key, open)| self.lowest_of(*key, open)).fold(self.cursor, Offset::min)
    }

    /// Whether a message that is out, waits for its retry or is exhausted holds up a queue that keeps its order.
    pub fn is_held_up(&self) -> bool {
        !self.by_hold.out.is_empty() || !self.by_hold.backoff.is_empty() || self.by_hold.exhausted > 0
    }

    /// Whether the queue is held up even for messages that keep no order with any other. A message that keeps order is
    /// handed out only when nothing else is out, so a look at one key is enough.
    pub fn is_held_up_in_order(&self) -> bool {
        let is_ordered = |key: &KeyId| *key != lone_key(self.lowest_of(*key, &self.open[key]));
        let mut holding = self.by_hold.out.keys().take(1).chain(self.by_hold.backoff.first().map(|(_, key)| key));
        self.by_hold.exhausted > 0 || holding.any(is_ordered)
    }

    pub fn keys_out(&self) -> impl Iterator<Item = (KeyId, &Out)> {
        self.by_hold.out.keys().filter_map(|key| Some((*key, self.open[key].out()?)))
    }

    pub fn keys_where(&self, wanted: impl Fn(&Hold) -> bool) -> Vec<KeyId> {
        self.open.iter().filter(|(_, open)| wanted(&open.hold)).map(|(key, _)| *key).collect()
    }

    /// Returns what the key was before.
    pub fn put_key(&mut self, key: KeyId, new: Option<OpenKey>) -> Option<OpenKey> {
        let out_since = self.by_hold.out.get(&key).copied();
        let old = self.open.if_set().and_then(|open| open.remove(&key));
        if let Some(old) = &old {
            self.sort(key, old, false);
        }
        if !self.live.next_of.is_empty() {
            self.live.next_of.remove(&key);
        }
        if let Some(new) = new.filter(|new| new.pending > 0 || new.hold != Hold::Ready) {
            self.sort(key, &new, true);
            if new.hold == Hold::Ready && self.live.settled_through > 0 {
                self.live.settled_through = self.live.settled_through.min(self.lowest_of(key, &new));
            }
            if let Some(since) = self.by_hold.out.get_mut(&key) {
                *since = out_since.unwrap_or(Steady::START);
            }
            if old.is_none() {
                self.by_hold.keys.insert(key);
            }
            self.open.insert(key, new);
        } else if old.is_some() {
            self.by_hold.keys.remove(&key);
            self.live.if_set().and_then(|live| live.origins.if_set()?.remove(&key));
        }
        old
    }

    /// Adds an open key to [`ByHold`], or takes it out.
    fn sort(&mut self, key: KeyId, open: &OpenKey, add: bool) {
        let lowest = self.lowest_of(key, open);
        let put = |set: &mut BTreeSet<_>, item| _ = if add { set.insert(item) } else { set.remove(&item) };
        let count = |count: &mut usize| *count = if add { *count + 1 } else { *count - 1 };
        let by_hold = &mut *self.by_hold;
        by_hold.pending = if add { by_hold.pending + open.pending } else { by_hold.pending - open.pending };
        match open.hold {
            Hold::Ready => put(&mut by_hold.ready, (lowest, key)),
            Hold::Backoff(until) => put(&mut by_hold.backoff, (until, key)),
            Hold::Out(_) => _ = if add { by_hold.out.insert(key, Steady::START) } else { by_hold.out.remove(&key) },
            Hold::Exhausted => count(&mut by_hold.exhausted),
            Hold::Parked => count(&mut by_hold.parked),
            Hold::Redriven => count(&mut by_hold.redriven),
            Hold::Behind => count(&mut by_hold.behind),
        }
    }

    pub fn put_again(&mut self, key: KeyId, offset: Offset, wanted: bool) {
        let (out_since, open) = (self.by_hold.out.get(&key).copied(), self.put_key(key, None));
        if wanted {
            self.again.insert((key, offset));
            self.live.if_set().into_iter().for_each(|live| live.finished_below = 0);
        } else {
            self.again.remove(&(key, offset));
        }
        self.put_key(key, open);
        if let Some(since) = out_since {
            self.by_hold.out.insert(key, since);
        }
    }

    pub fn grant(&mut self, lease: Lease) {
        self.lease = Some(lease);
        self.forget_readers();
    }

    fn forget_readers(&mut self) {
        self.in_step = Sparse::UNSET;
        if let Some(live) = self.live.if_set() {
            live.readers = Sparse::UNSET;
        }
    }

    pub fn release(&mut self, freely: bool) {
        self.lease = None;
        if let Some(live) = self.live.if_set() {
            (live.run, live.recalled) = (None, false);
        }
        // A stock client unlocks before its last commit. That commit must not cover the keys that become ready here.
        if !freely || self.by_hold.redriven > 0 {
            self.forget_readers();
        }
        if self.by_hold.redriven > 0 {
            for key in self.keys_where(|hold| *hold == Hold::Redriven) {
                self.put_key(key, Some(self.open[&key].with(Hold::Ready)));
            }
        }
    }

    pub fn rewind(&mut self) {
        if !self.is_rewound() {
            self.phase = Phase::Rewound { from: self.resume_at() };
        }
        self.in_step = Sparse::UNSET;
        if !self.live.readers.is_empty() {
            self.live.readers.values_mut().for_each(|reader| *reader = Reader::Stale);
        }
    }

    pub fn reset(&mut self, cursor: Offset) {
        self.rewind();
        for key in self.keys_where(|hold| !matches!(hold, Hold::Out(_))) {
            self.put_key(key, None);
        }
        (self.cursor, self.again) = (cursor, Sparse::UNSET);
        if let Some(live) = self.live.if_set() {
            (live.settled_through, live.finished_below, live.alone_until) = (0, 0, 0);
        }
    }
}
