//! The CommitLog, which is also the Raft log: appending, syncing, reading back and cutting entries.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use parking_lot::{Mutex, MutexGuard};

use super::{
    Checkpoint, Disk, Entry, EntryId, Error, OnDamage, Result, disk,
    frame::{Content, Header},
    recovery,
    segment::{Cursor, Segment},
    segments::{Part, Segments},
    spare::Spare,
};
use crate::model::{Position, limits::MIB};

/// The newest entries stay in memory, for replication and for applying them.
const RECENT_BYTES: u64 = 8 * MIB as u64;
/// Of the applied entries only this many stay in memory, for a follower that is a step behind. Freeing the rest early
/// lets new entries reuse memory that the processor still has cached.
const RECENT_APPLIED: u64 = 4;
/// What an entry in memory costs beside its payload.
const RECENT_OVERHEAD: u64 = 1024;

pub struct Log {
    disk: Arc<dyn Disk>,
    segments: Arc<Segments>,
    segment_bytes: u64,
    spare: Spare,
    /// Raft's task takes this lock, so it is never held during a write or a sync.
    tail: Mutex<Option<Tail>>,
    /// Held while a frame is written at the end of the log.
    writing: Mutex<()>,
    /// Held during a sync, and while the tail is cut or replaced. Holds the cause once a sync has failed.
    syncing: Mutex<Option<String>>,
}

/// The entries that Raft may still ask for, and the segment being written.
pub(super) struct Tail {
    pub segment: Segment,
    /// The segment is zeroed, and so quick to sync, up to here.
    pub prepared: Position,
    /// The last entry that Raft has purged. The *purge point* is the position at which it ends.
    pub purged: Option<EntryId>,
    /// The position of each entry after `purged`.
    pub positions: VecDeque<Position>,
    pub last: Option<EntryId>,
    pub end: Position,
    pub chain: u32,
    pub synced: Position,
    /// The highest `synced` that a frame records.
    pub marked: Position,
    pub recent: VecDeque<Entry>,
    pub recent_bytes: u64,
}

impl Tail {
    fn first_index(&self) -> u64 {
        self.purged.map_or(0, |id| id.index + 1)
    }

    fn next_index(&self) -> u64 {
        self.first_index() + self.positions.len() as u64
    }

    /// Where entry `index` begins, or the nearest that we know of.
    fn position(&self, index: u64) -> Position {
        self.positions.get(index.saturating_sub(self.first_index()) as usize).copied().unwrap_or(self.end)
    }

    fn remember(&mut self, entry: Entry) {
        self.recent_bytes += entry.size() + RECENT_OVERHEAD;
        self.recent.push_back(entry);
        while self.recent_bytes > RECENT_BYTES && self.recent.len() > 1 {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        self.recent_bytes -= self.recent.pop_front().map_or(0, |oldest| oldest.size() + RECENT_OVERHEAD);
    }
}

impl Log {
    pub(super) fn new(disk: Arc<dyn Disk>, segments: Arc<Segments>, segment_bytes: u64) -> Self {
        let spare = Spare::new(disk.clone(), segment_bytes);
        Self {
            disk,
            segments,
            segment_bytes,
            spare,
            tail: Mutex::default(),
            writing: Mutex::default(),
            syncing: Mutex::default(),
        }
    }

    pub(super) fn recover(&self, checkpoint: &Checkpoint, on_damage: OnDamage<'_>) -> Result<()> {
        let tail = recovery::recover(&*self.disk, &self.segments, checkpoint, on_damage)?;
        *self.tail.lock() = Some(tail);
        Ok(())
    }

    fn tail(&self) -> parking_lot::MappedMutexGuard<'_, Tail> {
        MutexGuard::map(self.tail.lock(), |tail| tail.as_mut().expect("a log is recovered before it is used"))
    }

    pub(super) fn pause_syncs(&self) -> impl Drop {
        self.syncing.lock()
    }

    pub fn segment_bytes(&self) -> u64 {
        self.segment_bytes
    }

    pub fn end(&self) -> Position {
        self.tail().end
    }

    /// The last entry below the purge point, and the last of all.
    pub fn bounds(&self) -> (Option<EntryId>, Option<EntryId>) {
        let tail = self.tail();
        (tail.purged, tail.last)
    }

    /// Where an entry above the purge point is.
    pub fn span(&self, index: u64) -> Range<Position> {
        let tail = self.tail();
        tail.position(index)..tail.position(index + 1)
    }

    /// The first entry that is within both `bytes` and `entries` of the end.
    pub fn index_before_end(&self, bytes: u64, entries: u64) -> u64 {
        let tail = self.tail();
        let older = tail.positions.partition_point(|position| position + bytes < tail.end) as u64;
        (tail.first_index() + older).max(tail.next_index().saturating_sub(entries))
    }

    /// Raft needs nothing below this position.
    pub fn purge_point(&self) -> Position {
        self.tail().position(0)
    }

    /// Writes `entry` without syncing it, in a new segment if the last is full. After an error that
    /// [`Error::is_disk_full`], it can be tried again. Appends and cuts must not overlap each other.
    pub fn append(&self, entry: &Entry) -> Result<()> {
        if self.append_in_place(entry)? {
            return Ok(());
        }
        self.guarding_syncs(|| self.roll())?;
        self.write(entry)
    }

    /// Like [`Self::append`], but never waits for a sync. It returns false if `entry` needs a new segment.
    pub fn append_in_place(&self, entry: &Entry) -> Result<bool> {
        let tail = self.tail();
        let (written, end) = (tail.end - tail.segment.base, tail.end + entry.size());
        if written > 0 && (written >= self.segment_bytes || (end > tail.prepared && self.spare.is_ready())) {
            return Ok(false);
        }
        drop(tail);
        self.write(entry).map(|()| true)
    }

    fn write(&self, entry: &Entry) -> Result<()> {
        let (_writing, tail) = (self.writing.lock(), self.tail());
        assert_eq!(entry.id.index, tail.next_index(), "entries are appended in order");
        let (segment, prepared, end) = (tail.segment.clone(), tail.prepared, tail.end + entry.size());
        let (position, synced, chain) = (tail.end, tail.synced, tail.chain);
        drop(tail);
        let header = Header::of(entry, position, synced, chain);
        if let Err(error) = segment.write_frame(&header, &entry.payload, prepared) {
            self.tail().prepared = position;
            segment.file.resize(segment.at(position))?;
            return Err(error);
        }
        let mut tail = self.tail();
        tail.positions.push_back(header.position);
        (tail.last, tail.end, tail.chain, tail.marked) = (Some(entry.id), end, header.chain, header.synced);
        tail.remember(entry.clone());
        Ok(())
    }

    pub fn note_applied(&self, index: u64) {
        let mut tail = self.tail();
        while tail.recent.front().is_some_and(|oldest| oldest.id.index + RECENT_APPLIED <= index) {
            tail.forget_oldest();
        }
    }

    /// Runs `work` with no other sync under way, and remembers if one of its own fails.
    fn guarding_syncs(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut failure = self.syncing.lock();
        if let Some(cause) = &*failure {
            return Err(Error::SyncFailed(cause.clone()));
        }
        work().inspect_err(|error| {
            if let Error::SyncFailed(cause) = error {
                *failure = Some(cause.clone());
            }
        })
    }

    fn roll(&self) -> Result<()> {
        let tail = self.tail();
        let (full, end) = (tail.segment.clone(), tail.end);
        drop(tail);
        full.cut(end)?;
        let mut tail = self.tail();
        (tail.synced, tail.prepared) = (end, end);
        drop(tail);
        let next = Segment::begin(&*self.disk, self.spare.take()?, end)?;
        let prepared = next.limit()?;
        self.segments.add(Part { base: next.base, packed: false });
        let mut tail = self.tail();
        (tail.segment, tail.prepared) = (next, prepared);
        drop(tail);
        // This header says that a next segment exists, so that recovery notices if that one is ever missing.
        full.write_frame(&Header::without_entry(Content::Continued, end, end), &[], end)
    }

    /// Makes everything appended so far durable. Appends can go on meanwhile.
    pub fn sync(&self) -> Result<()> {
        self.guarding_syncs(|| {
            let tail = self.tail();
            let (file, synced, end) = (tail.segment.file.clone(), tail.synced, tail.end);
            drop(tail);
            if synced < end {
                file.sync()?;
                self.tail().synced = end;
                self.spare.note_sync(end - synced);
            }
            Ok(())
        })
    }

    /// Records that the last entries were synced, so that later damage to them is not taken for a torn write.
    pub fn mark(&self) -> Result<()> {
        self.guarding_syncs(|| {
            let (writing, tail) = (self.writing.lock(), self.tail());
            let (segment, prepared, end) = (tail.segment.clone(), tail.prepared, tail.end);
            if tail.synced < end || tail.marked == end {
                return Ok(());
            }
            drop(tail);
            segment.write_frame(&Header::without_entry(Content::Mark, end, end), &[], prepared)?;
            self.tail().marked = end;
            drop(writing);
            segment.file.sync()
        })
    }

    /// Zeroes the next segment ahead of time, if syncs are small enough to gain from it.
    pub fn prepare_spare(&self) -> Result<()> {
        self.spare.prepare()
    }

    /// Gives the spare segment's space back.
    pub fn drop_spare(&self) -> Result<()> {
        self.spare.discard()
    }

    /// Whether [`Self::entries`] finds entry `index` and all later ones in memory.
    pub fn is_recent(&self, index: u64) -> bool {
        let tail = self.tail();
        index.saturating_add(tail.recent.len() as u64) >= tail.next_index()
    }

    /// The entries of `indexes` that are above the purge point: at least one, and no more once `bytes` are reached.
    pub fn entries(&self, indexes: Range<u64>, bytes: u64) -> Result<Vec<Entry>> {
        let (mut entries, mut read) = (Vec::new(), 0);
        let mut tail = self.tail();
        for index in indexes.start.max(tail.first_index())..indexes.end {
            if read >= bytes || !(tail.first_index()..tail.next_index()).contains(&index) {
                break;
            }
            let entry = match tail.recent.len().checked_sub((tail.next_index() - index) as usize) {
                Some(at) => tail.recent[at].clone(),
                None => {
                    let range = tail.position(index)..tail.position(index + 1);
                    drop(tail);
                    let entry = self.segments.read_entry(range.clone());
                    tail = self.tail();
                    // The entry was cut off or purged while we read it.
                    if entry.is_err() && range != (tail.position(index)..tail.position(index + 1)) {
                        break;
                    }
                    entry?
                }
            };
            read += entry.size();
            entries.push(entry);
        }
        Ok(entries)
    }

    /// Drops the entries after `last`, for good.
    pub fn cut_after(&self, last: Option<EntryId>) -> Result<()> {
        self.guarding_syncs(|| {
            let mut tail = self.tail();
            let next = last.map_or(0, |id| id.index + 1).max(tail.first_index());
            if next >= tail.next_index() {
                return Ok(());
            }
            // The entries are removed from the tail first, so that no reader looks for them while their files change.
            let (end, kept, mut segment) = (tail.position(next), next - tail.first_index(), tail.segment.clone());
            tail.positions.truncate(kept as usize);
            (tail.last, tail.recent, tail.recent_bytes) = (last.max(tail.purged), VecDeque::new(), 0);
            (tail.end, tail.synced, tail.prepared, tail.marked) = (end, tail.synced.min(end), end, 0);
            drop(tail);
            // Segments are removed newest first, and each only once the one before has lost its `Continued` header, so
            // that a crash leaves a whole log.
            while segment.base > end {
                let doomed = segment.base;
                segment = Segment::open(&*self.disk, self.segments.base_of(doomed - 1))?;
                segment.cut(doomed)?;
                self.segments.remove(Part { base: doomed, packed: false })?;
                disk::sync_folder(&*self.disk, "log")?;
            }
            let first_cut = Cursor::new(&segment)?.header(end)?.ok_or_else(|| self.segments.damaged(end..end))?;
            segment.cut(end)?;
            let mut tail = self.tail();
            (tail.segment, tail.chain, tail.synced) = (segment, first_cut.previous, end);
            Ok(())
        })
    }

    /// Moves the purge point past `id`. No file changes.
    pub fn purge(&self, id: EntryId) {
        let mut tail = self.tail();
        if id.index >= tail.first_index() {
            let gone = ((id.index + 1 - tail.first_index()) as usize).min(tail.positions.len());
            tail.positions.drain(..gone);
            let room = tail.positions.len() * 2;
            tail.positions.shrink_to(room);
            tail.purged = Some(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{EntryKind, Store, simulated::SimulatedDisk};

    #[test]
    fn no_write_or_sync_keeps_readers_of_the_log_waiting() {
        let disk = SimulatedDisk::new(1);
        let store = Arc::new(Store::open(Arc::new(disk.clone()), 200, &|_| Ok(false)).unwrap().0);
        let (watched, log) = (Arc::downgrade(&store), &store.log);
        let check = move || assert!(!watched.upgrade().unwrap().log.tail.is_locked());
        let check: Arc<dyn Fn() + Send + Sync> = Arc::new(check);
        disk.faults(|faults| (faults.before_sync, faults.before_write) = (Some(check.clone()), Some(check)));
        let id = |index| EntryId { term: 1, index };
        for index in 0..10 {
            log.append(&Entry { id: id(index), kind: EntryKind::Records, payload: vec![0; 50].into() }).unwrap();
        }
        assert_eq!(store.segments.parts().len(), 5);
        log.sync().and_then(|()| log.mark()).and_then(|()| log.cut_after(Some(id(2)))).unwrap();
        assert_eq!((log.bounds().1, store.segments.parts().len()), (Some(id(2)), 2));
    }
}
