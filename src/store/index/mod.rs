//! The ConsumeQueues: for each queue, an array of [`IndexEntry`] by offset.
//!
//! New entries wait in memory, are written in bulk to `index/TOPIC-QUEUE-FIRST.idx`, and are read back through a
//! read-only mapping. All of it can be rebuilt from the log.

mod cache;
mod file;
mod rebuild;

use std::{
    collections::BTreeSet,
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::file::{decode, encode, files};
pub(super) use self::{
    file::{Chunk, ENTRY_BYTES, chunks},
    rebuild::trim_to,
};
use super::{
    Damage, Disk, Error, QueueExtent, Result,
    disk::{self, Named, Read},
    file_header::{self, FileHeader, Kind},
};
use crate::model::{IndexEntry, Offset, Position, QueueId, QueueNumber, Stamp, TopicId, limits::QUEUES_PER_TOPIC};

/// A file that is being made to replace another.
pub(super) const UNFINISHED: &str = "index/thin.tmp";
/// Linux allows a process 65,530 mappings by default.
const MAPPINGS: usize = 20_000;
/// How many entries may wait in memory: this many for each queue, within these bounds.
const WAITING_PER_QUEUE: usize = 64;
const WAITING: RangeInclusive<usize> = 40_000..=250_000;
/// A sync follows each time that this many more files are dirty. The log's own syncs wait behind one of many more.
const FILES_PER_SYNC: usize = if cfg!(test) { 4 } else { 1_024 };

#[derive(Default)]
struct Queue {
    /// Entries below this are in files.
    written: Offset,
    waiting: Vec<IndexEntry>,
    /// How many entries the last write added to the files, if that was since the last [`Index::close_idle`].
    just_written: Offset,
}

#[derive(Default)]
struct State {
    queues: FxHashMap<QueueId, Queue>,
    waiting: usize,
    /// The mapped files, each with whether it was used since the last [`Index::close_idle`].
    mappings: FxHashMap<Chunk, (Arc<dyn Read>, bool)>,
}

pub struct Index {
    disk: Arc<dyn Disk>,
    state: Mutex<State>,
    /// Files written since the last sync. Held while files are written.
    unsynced: Mutex<BTreeSet<Chunk>>,
}

/// Adds entries under one lock.
pub struct Appender<'a>(parking_lot::MutexGuard<'a, State>);

impl Appender<'_> {
    /// Forgets a deleted topic's queues. Their files go when space is next reclaimed.
    pub fn forget(&mut self, topic: TopicId) {
        for number in 0..QUEUES_PER_TOPIC as QueueNumber {
            let forgotten = self.0.queues.remove(&QueueId { topic, number });
            self.0.waiting -= forgotten.map_or(0, |queue| queue.waiting.len());
        }
    }

    pub fn push(&mut self, stamp: &Stamp, position: Position, size: usize) {
        let queue = self.0.queues.entry(stamp.queue).or_default();
        assert_eq!(stamp.offset, queue.written + queue.waiting.len() as Offset, "offsets follow each other");
        queue.waiting.push(IndexEntry { position, size: size as u32, traits: stamp.traits });
        self.0.waiting += 1;
    }
}

impl Index {
    pub(super) fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, state: Mutex::default(), unsynced: Mutex::default() }
    }

    /// Starts over from a checkpoint, and returns the offsets that the files lack or that are `doubted`.
    pub(super) fn load(
        &self,
        extents: &[QueueExtent],
        doubted: &[(QueueId, Offset)],
    ) -> Result<Vec<(QueueId, Range<Offset>)>> {
        let doubted: FxHashMap<_, _> = doubted.iter().copied().collect();
        let queues = extents.iter().map(|extent| (extent.queue, Queue { written: extent.end, ..Queue::default() }));
        // No write that began on the earlier queues may end on these.
        let mut unsynced = self.unsynced.lock();
        *self.state.lock() = State { queues: queues.collect(), ..State::default() };
        let present = self.files()?;
        unsynced.retain(|chunk| present.contains(chunk));
        let mut missing = Vec::new();
        for extent in extents {
            for (chunk, offsets) in chunks(extent.queue, extent.floor..extent.end) {
                let sound = if present.contains(&chunk) {
                    self.sound_until(chunk, &offsets, extent.start)?
                } else {
                    offsets.start
                };
                let sound = doubted.get(&extent.queue).map_or(sound, |doubted| sound.min(*doubted).max(offsets.start));
                if sound < offsets.end {
                    missing.push((extent.queue, sound..extent.end));
                    break;
                }
            }
        }
        Ok(missing)
    }

    /// How much of `offsets` a file seems to hold, judging by its size and its last entry.
    fn sound_until(&self, chunk: Chunk, offsets: &Range<Offset>, start: Offset) -> Result<Offset> {
        let file = Named::open(&*self.disk, &chunk.name())?;
        let header =
            file.read(0, file_header::BYTES).and_then(|bytes| FileHeader::decode(&file.name, Kind::Index, &bytes));
        if let Err(error @ (Error::Format { .. } | Error::Io { .. })) = header {
            return Err(error);
        }
        let held = file.size()?.saturating_sub(file_header::BYTES as u64) / ENTRY_BYTES as u64;
        let until = (chunk.1 + held).min(offsets.end);
        if header.is_err() || until <= offsets.start {
            return Ok(offsets.start);
        }
        let last = decode(chunk.0, until - 1, &file.read(chunk.at(until - 1), ENTRY_BYTES)?);
        Ok(if last.is_some_and(|last| !last.is_gap() || until <= start) { until } else { offsets.start })
    }

    pub(super) fn files(&self) -> Result<BTreeSet<Chunk>> {
        files(&*self.disk)
    }

    pub fn appender(&self) -> Appender<'_> {
        Appender(self.state.lock())
    }

    /// The offset after the last indexed message.
    pub fn end(&self, queue: QueueId) -> Offset {
        self.state.lock().queues.get(&queue).map_or(0, |queue| queue.written + queue.waiting.len() as Offset)
    }

    /// Whether enough waits in memory to be worth a [`Self::write_out`], which opens a file for each queue.
    pub fn is_heavy(&self) -> bool {
        let state = self.state.lock();
        state.waiting > (state.queues.len() * WAITING_PER_QUEUE).clamp(*WAITING.start(), *WAITING.end())
    }

    /// One entry, if it is sound. Cheaper than a range.
    pub fn get(&self, queue: QueueId, offset: Offset) -> Option<IndexEntry> {
        let state = self.state.lock();
        let found = state.queues.get(&queue)?;
        if let Some(at) = offset.checked_sub(found.written) {
            return found.waiting.get(at as usize).copied();
        }
        drop(state);
        self.read(queue, offset..offset + 1, 0).ok()?.pop()
    }

    pub(super) fn read(&self, queue: QueueId, offsets: Range<Offset>, start: Offset) -> Result<Vec<IndexEntry>> {
        let state = self.state.lock();
        let Some(found) = state.queues.get(&queue).filter(|_| !offsets.is_empty()) else { return Ok(Vec::new()) };
        let place = |offset: Offset| (offset.saturating_sub(found.written) as usize).min(found.waiting.len());
        let waiting = found.waiting[place(offsets.start)..place(offsets.end)].to_vec();
        let written = offsets.start..offsets.end.min(found.written);
        drop(state);
        if written.is_empty() {
            return Ok(waiting);
        }
        let mut entries = Vec::with_capacity((written.end - written.start) as usize + waiting.len());
        for (chunk, offsets) in chunks(queue, written) {
            let mut bytes = vec![0; (offsets.end - offsets.start) as usize * ENTRY_BYTES];
            self.read_mapped(chunk, chunk.at(offsets.start), &mut bytes)?;
            for (offset, bytes) in offsets.zip(bytes.as_chunks::<ENTRY_BYTES>().0) {
                let entry = decode(queue, offset, bytes).filter(|entry| !entry.is_gap() || offset < start);
                entries.push(entry.ok_or_else(|| Error::Damaged {
                    file: chunk.name(),
                    why: format!("the entry of offset {offset} is missing or fails its checksum"),
                    what: Some(Damage::Index(queue, offset)),
                })?);
            }
        }
        entries.extend(waiting);
        Ok(entries)
    }

    /// Leaves `bytes` as they are if the file lacks them.
    fn read_mapped(&self, chunk: Chunk, at: u64, bytes: &mut [u8]) -> Result<()> {
        let known = self.state.lock().mappings.get_mut(&chunk).map(|(mapping, used)| {
            *used = true;
            mapping.clone()
        });
        if known.is_some_and(|mapping| mapping.read_at(at, bytes).is_ok()) {
            return Ok(());
        }
        // The file is new to us, or has grown past its mapping.
        let mapping = match self.disk.open(&chunk.name(), false).and_then(|file| file.map()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            mapping => mapping.map_err(Error::at("map", &chunk.name()))?,
        };
        let _ = mapping.read_at(at, bytes);
        let mut state = self.state.lock();
        let is_full = state.mappings.len() >= MAPPINGS;
        let evicted = is_full.then(|| state.mappings.extract_if(|_, _| true).next());
        let replaced = state.mappings.insert(chunk, (mapping, true));
        // Unmapping is slow, and every commit needs the lock.
        drop((state, evicted, replaced));
        Ok(())
    }

    pub(super) fn close_idle(&self) {
        let mut state = self.state.lock();
        let idle: Vec<_> = state.mappings.extract_if(|_, (_, used)| !std::mem::take(used)).collect();
        state.queues.values_mut().for_each(|queue| queue.just_written = 0);
        drop((state, idle));
    }

    /// The position of a sound entry shortly before `offset`, or 0.
    pub(super) fn position_before(&self, queue: QueueId, offset: Offset) -> Position {
        (offset.saturating_sub(256)..offset)
            .rev()
            .find_map(|offset| self.get(queue, offset))
            .map_or(0, |entry| entry.position)
    }

    /// Moves the entries that wait in memory to their files, without syncing them.
    pub fn write_out(&self) -> Result<()> {
        self.write_waiting(&mut self.unsynced.lock())
    }

    fn write_waiting(&self, unsynced: &mut BTreeSet<Chunk>) -> Result<()> {
        let busy = |(id, queue): (&QueueId, &Queue)| (!queue.waiting.is_empty()).then_some(*id);
        let ids: Vec<_> = self.state.lock().queues.iter().filter_map(busy).collect();
        let mut dirtied = Vec::new();
        for id in ids {
            let found = self.state.lock().queues.get(&id).map(|queue| (queue.written, queue.waiting.clone()));
            let Some((first, entries)) = found else { continue };
            dirtied.extend(Some(Chunk::of(id, first)).filter(|chunk| !unsynced.contains(chunk)));
            self.write(id, first, &entries, unsynced)?;
            if dirtied.len() == FILES_PER_SYNC {
                self.sync_files(dirtied.drain(..))?;
            }
            let state = &mut *self.state.lock();
            if let Some(queue) = state.queues.get_mut(&id) {
                queue.waiting = queue.waiting.split_off(entries.len());
                queue.just_written = entries.len() as Offset;
                queue.written += queue.just_written;
                state.waiting -= entries.len();
            }
        }
        Ok(())
    }

    fn write(
        &self,
        queue: QueueId,
        first: Offset,
        entries: &[IndexEntry],
        unsynced: &mut BTreeSet<Chunk>,
    ) -> Result<()> {
        for (chunk, offsets) in chunks(queue, first..first + entries.len() as Offset) {
            let mut bytes = Vec::with_capacity((offsets.end - offsets.start) as usize * ENTRY_BYTES);
            offsets.clone().for_each(|offset| encode(&mut bytes, queue, offset, &entries[(offset - first) as usize]));
            self.open_for_writing(chunk, unsynced)?.write(chunk.at(offsets.start), &[&bytes])?;
        }
        Ok(())
    }

    fn open_for_writing(&self, chunk: Chunk, unsynced: &mut BTreeSet<Chunk>) -> Result<Named> {
        let file = Named::open_or_create(&*self.disk, &chunk.name())?;
        if !unsynced.contains(&chunk) {
            file.write(0, &[&FileHeader::new(Kind::Index, chunk.1).encode()])?;
            unsynced.insert(chunk);
        }
        Ok(file)
    }

    pub(super) fn sync(&self) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        self.write_waiting(&mut unsynced)?;
        if !unsynced.is_empty() {
            self.sync_files(unsynced.iter().copied())?;
            disk::sync_folder(&*self.disk, "index")?;
            unsynced.clear();
        }
        Ok(())
    }

    fn sync_files(&self, chunks: impl Iterator<Item = Chunk>) -> Result<()> {
        let names: Vec<_> = chunks.map(Chunk::name).collect();
        self.disk.sync_files(&names).map_err(|error| Error::SyncFailed(format!("index: {error}")))
    }

    pub(super) fn is_known(&self, queue: QueueId) -> bool {
        self.state.lock().queues.contains_key(&queue)
    }

    pub(super) fn remove(&self, chunk: Chunk) -> Result<()> {
        let mut unsynced = self.unsynced.lock();
        unsynced.remove(&chunk);
        self.state.lock().mappings.remove(&chunk);
        disk::remove(&*self.disk, &chunk.name())
    }

    /// Whether a file has an entry and not a hole. On tmpfs, touching a hole through a mapping would take up room.
    pub(super) fn holds(&self, chunk: Chunk, offset: Offset) -> bool {
        let bytes = Named::open(&*self.disk, &chunk.name()).and_then(|file| file.read(chunk.at(offset), ENTRY_BYTES));
        bytes.is_ok_and(|bytes| bytes.iter().any(|&byte| byte != 0))
    }

    /// Replaces a file with a sparse one that has only the entries from `extent`'s floor on that are `live`.
    pub(super) fn thin(
        &self,
        chunk: Chunk,
        extent: &QueueExtent,
        live: impl Fn(Offset, &IndexEntry) -> bool,
    ) -> Result<()> {
        let _no_writer = self.unsynced.lock();
        let Some(written) = self.state.lock().queues.get(&chunk.0).map(|queue| queue.written) else { return Ok(()) };
        let offsets = chunk.1.max(extent.floor)..chunk.offsets().end.min(written);
        let mut kept: Vec<_> = offsets.clone().zip(self.read(chunk.0, offsets.clone(), extent.start)?).collect();
        kept.retain(|(offset, entry)| !entry.is_gap() && live(*offset, entry));
        // An unfinished file is removed at once, since it may take up the last of the disk's room.
        scopeguard::defer!(drop(disk::remove(&*self.disk, UNFINISHED)));
        let file = Named::create(&*self.disk, UNFINISHED)?;
        file.write(0, &[&FileHeader::new(Kind::Index, chunk.1).encode()])?;
        file.resize(chunk.at(offsets.end))?;
        for run in kept.chunk_by(|left, right| left.0 + 1 == right.0) {
            let mut bytes = Vec::new();
            run.iter().for_each(|(offset, entry)| encode(&mut bytes, chunk.0, *offset, entry));
            file.write(chunk.at(run[0].0), &[&bytes])?;
        }
        file.publish(&*self.disk, &chunk.name())?;
        self.state.lock().mappings.remove(&chunk);
        Ok(())
    }
}
