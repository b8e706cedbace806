//! Telling the rules which records are in memory, and fetching the others on a thread that may wait.
//!
//! The records themselves stay in the page cache. This only remembers, for a second, which of them were there.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::Semaphore;

use super::host::{Host, Thread};
use crate::{
    model::{
        IndexEntry, Offset, QueueId,
        limits::{KIB, MIB},
    },
    shard::Wanted,
    store::Store,
};

/// An index is looked for, and fetched, in blocks of this many entries.
const BLOCK: Offset = if cfg!(test) { 16 } else { 1_024 };
/// A scan that wants some entries will soon want more, so this many times as many are fetched.
const READ_AHEAD: Offset = 16;
/// Of the messages that begin in one such stretch of the log, only the first and the last are looked for.
const STRETCH: u64 = 16 * KIB as u64;
const REMEMBERED: usize = 65_536;

/// Ends once a postponed turn can be taken again.
pub type Fetch = BoxFuture<'static, ()>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Item {
    Block(QueueId, u64),
    Message(QueueId, Offset),
}

pub(super) struct Fetcher {
    store: Arc<Store>,
    host: Arc<dyn Host>,
    /// What was in memory lately. What could not be fetched is here too, so that the rules get to see the damage.
    seen: Mutex<FxHashSet<Item>>,
}

/// Lets one fetch run at a time for callers that do not wait for it, and that will want the same again.
pub(super) struct Background(Arc<Semaphore>);

impl Default for Background {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

fn blocks(offsets: &Range<Offset>) -> Range<u64> {
    if offsets.is_empty() { 0..0 } else { offsets.start / BLOCK..offsets.end.div_ceil(BLOCK) }
}

fn offsets_of(blocks: Range<u64>) -> Range<Offset> {
    blocks.start * BLOCK..blocks.end * BLOCK
}

impl Fetcher {
    pub fn new(store: Arc<Store>, host: Arc<dyn Host>) -> Arc<Self> {
        Arc::new(Self { store, host, seen: Mutex::default() })
    }

    pub fn is_in_memory(&self, wanted: &Wanted) -> bool {
        let index = &self.store.index;
        match *wanted {
            Wanted::Entries(queue, ref offsets) => blocks(&index.older_part(queue, offsets.clone())).all(|block| {
                self.look_for(Item::Block(queue, block), || index.is_cached(queue, offsets_of(block..block + 1)))
            }),
            Wanted::Message(queue, offset) => self.look_for(Item::Message(queue, offset), || {
                self.is_in_memory(&Wanted::entry(queue, offset))
                    && index.get(queue, offset).is_none_or(|entry| self.store.is_cached(&entry))
            }),
            Wanted::Messages(queue, ref offsets) => {
                self.is_in_memory(&Wanted::Entries(queue, offsets.clone())) && self.are_cached(queue, offsets.clone())
            }
            Wanted::NextTurn => true,
        }
    }

    fn are_cached(&self, queue: QueueId, offsets: Range<Offset>) -> bool {
        let entries = self.store.entries(queue, offsets.clone(), Offset::MAX).unwrap_or_default();
        let messages: Vec<(Offset, IndexEntry)> = offsets.zip(entries).collect();
        let stretches = messages.chunk_by(|(_, left), (_, right)| left.position / STRETCH == right.position / STRETCH);
        let mut ends = stretches.flat_map(|stretch| [stretch[0], stretch[stretch.len() - 1]]);
        ends.all(|(offset, entry)| self.look_for(Item::Message(queue, offset), || self.store.is_cached(&entry)))
    }

    fn look_for(&self, item: Item, is_cached: impl FnOnce() -> bool) -> bool {
        if self.seen.lock().contains(&item) {
            return true;
        }
        is_cached().then(|| self.remember([item])).is_some()
    }

    fn remember(&self, items: impl IntoIterator<Item = Item>) {
        let mut seen = self.seen.lock();
        if seen.len() >= REMEMBERED {
            seen.clear();
        }
        seen.extend(items);
    }

    /// Call it once a second, since the page cache may have dropped something.
    pub fn forget(&self) {
        self.seen.lock().clear();
    }

    /// Starts at once. `None` if nothing is wanted.
    pub fn fetch(self: &Arc<Self>, wanted: Vec<Wanted>) -> Option<Fetch> {
        if wanted == [Wanted::NextTurn] {
            return Some(Box::pin(tokio::task::yield_now()));
        }
        (!wanted.is_empty()).then(|| {
            let fetcher = self.clone();
            Box::pin(self.host.run_on(Thread::LowPriority, move || fetcher.read(wanted))) as Fetch
        })
    }

    pub fn fetch_in(self: &Arc<Self>, background: &Background, wanted: Vec<Wanted>) {
        if !wanted.is_empty()
            && let Ok(permit) = background.0.clone().try_acquire_owned()
        {
            let fetcher = self.clone();
            self.host.spawn(
                Thread::LowPriority,
                Box::new(move || {
                    fetcher.read(wanted);
                    drop(permit);
                }),
            );
        }
    }

    fn read(&self, wanted: Vec<Wanted>) {
        let (mut fetched, mut messages) = (FxHashSet::default(), BTreeMap::<QueueId, Vec<Offset>>::new());
        for wanted in wanted {
            let (queue, Range { start, end }) = match wanted {
                Wanted::Entries(queue, offsets) => (queue, offsets),
                Wanted::Message(queue, offset) => {
                    messages.entry(queue).or_default().push(offset);
                    (queue, offset..offset.saturating_add(1))
                }
                Wanted::Messages(queue, offsets) => {
                    messages.entry(queue).or_default().extend(offsets.clone());
                    (queue, offsets)
                }
                Wanted::NextTurn => continue,
            };
            let ahead = start..start.saturating_add((end - start).saturating_mul(READ_AHEAD));
            let blocks = blocks(&self.store.index.older_part(queue, ahead));
            if blocks.clone().filter(|block| fetched.insert(Item::Block(queue, *block))).count() > 0 {
                self.store.index.fetch(queue, offsets_of(blocks));
            }
        }
        for (queue, mut offsets) in messages {
            offsets.sort_unstable();
            offsets.dedup();
            self.read_messages(queue, &offsets);
            fetched.extend(offsets.into_iter().map(|offset| Item::Message(queue, offset)));
        }
        self.remember(fetched);
    }

    /// Reads about a MiB at a time, and leaves any fault for the rules to meet.
    fn read_messages(&self, queue: QueueId, offsets: &[Offset]) {
        let entry = |&offset| Some((offset, self.store.index.get(queue, offset)?));
        let entries: Vec<_> = offsets.iter().filter_map(entry).filter(|(_, entry)| !entry.is_gap()).collect();
        let mut bytes = 0;
        for part in entries.chunk_by(|(_, entry), _| {
            bytes += entry.size as usize;
            let fits = bytes < MIB;
            bytes = if fits { bytes } else { 0 };
            fits
        }) {
            self.store.each_message(queue, part).for_each(drop);
        }
    }
}
