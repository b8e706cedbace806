//! The store's log as openraft sees it.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{Stream, TryStreamExt, stream};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};

use super::{
    Flush, blocking, level,
    mark::Mark,
    node::Node,
    raft::{self, Entry, LogId, Types, Vote},
    syncer::Syncer,
    transfer::Transfers,
};
use crate::{
    model::{FEATURE_LEVEL, limits::MIB},
    store::{self, Store},
};

/// The most that is read for one message to a peer, or for one step of applying.
const READ_BYTES: u64 = MIB as u64;

#[derive(Clone)]
pub struct RaftLog {
    store: Arc<Store>,
    node: Arc<Node>,
    mark: Arc<Mark>,
    transfers: Arc<Transfers>,
    /// `None` under `Async` flush, where upkeep syncs.
    syncer: Option<Syncer>,
    /// Whether no other replica waits for this one, or is waited for.
    alone: Arc<AtomicBool>,
    /// Set while a write waits for room.
    pub stuck: Arc<AtomicBool>,
}

impl RaftLog {
    pub fn start(
        store: Arc<Store>,
        node: Arc<Node>,
        mark: Arc<Mark>,
        transfers: Arc<Transfers>,
        flush: Flush,
        alone: Arc<AtomicBool>,
    ) -> Self {
        let syncer = (flush == Flush::Sync).then(|| Syncer::start(&store));
        Self { store, node, mark, transfers, syncer, alone, stuck: Arc::default() }
    }

    fn read(&self, indexes: Range<u64>, bytes: u64) -> io::Result<Vec<Entry>> {
        self.store.log.entries(indexes, bytes).map_err(io::Error::other)?.into_iter().map(raft::from_stored).collect()
    }

    /// Marks the folder with the level that `entry` announces, if that is a higher one.
    async fn mark_for(&self, entry: &store::Entry) -> io::Result<()> {
        let marked = self.mark.level();
        let level = if marked < FEATURE_LEVEL { level::announced_in(entry) } else { marked };
        if level <= marked {
            return Ok(());
        }
        self.despite_full_disk(|| {
            let mark = self.mark.clone();
            blocking(move || mark.raise(level))
        })
        .await
    }

    /// Raft cannot go on past a write that failed, so on a full disk we free what we can and wait for room.
    async fn despite_full_disk<F: Future<Output = store::Result<()>>>(&self, write: impl Fn() -> F) -> io::Result<()> {
        for attempt in 0u64.. {
            let written = write().await;
            self.stuck.store(written.as_ref().is_err_and(store::Error::is_disk_full), Relaxed);
            match written {
                Err(error) if error.is_disk_full() => {
                    if attempt.is_multiple_of(100) {
                        tracing::error!(%error, "the disk is full; waiting for room");
                    }
                    self.store.release_reserve().map_err(io::Error::other)?;
                    tokio::time::sleep(Duration::from_millis(100 * attempt.min(1))).await;
                }
                written => return written.map_err(io::Error::other),
            }
        }
        Ok(())
    }
}

fn indexes(range: impl RangeBounds<u64>) -> Range<u64> {
    let at = |bound: Bound<&u64>, included: u64, unbounded| match bound {
        Bound::Included(index) => index + included,
        Bound::Excluded(index) => index + 1 - included,
        Bound::Unbounded => unbounded,
    };
    at(range.start_bound(), 0, 0)..at(range.end_bound(), 1, u64::MAX)
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.read(indexes(range), u64::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, READ_BYTES)
    }

    /// Reads as it goes, so that applying a long stretch takes little memory.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (log, wanted) = (&*self, indexes(range));
        let pieces = stream::try_unfold(wanted.start, move |next| {
            std::future::ready(log.read(next..wanted.end, READ_BYTES).map(|entries| {
                let next = next + entries.len() as u64;
                (!entries.is_empty()).then(|| (stream::iter(entries.into_iter().map(Ok)), next))
            }))
        });
        pieces.try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.node.vote())
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let (purged, last) = self.store.log.bounds();
        Ok(LogState { last_purged_log_id: purged.map(raft::log_id), last_log_id: last.map(raft::log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.despite_full_disk(|| {
            let (node, vote) = (self.node.clone(), *vote);
            blocking(move || node.save_vote(&vote))
        })
        .await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let mut bytes = 0;
        for entry in entries.into_iter().map(raft::to_stored) {
            bytes += entry.size();
            self.mark_for(&entry).await?;
            self.despite_full_disk(|| std::future::ready(self.store.log.append(&entry))).await?;
        }
        match &self.syncer {
            Some(syncer) => syncer.sync(&self.store, bytes, self.alone.load(Relaxed), callback),
            None => callback.io_completed(Ok(())),
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let store = self.store.clone();
        blocking(move || store.log.cut_after(last.as_ref().map(raft::entry_id))).await.map_err(io::Error::other)?;
        let (mark, Some(no_copy)) = (self.mark.clone(), self.transfers.exclude_copies()) else { return Ok(()) };
        match blocking(move || mark.after_cut(no_copy)).await {
            // A mark that is too high is safe, and the next start corrects it.
            Err(error) if !error.is_disk_full() => Err(io::Error::other(error)),
            _ => Ok(()),
        }
    }

    async fn purge(&mut self, id: LogId) -> io::Result<()> {
        self.store.log.purge(raft::entry_id(&id));
        Ok(())
    }
}
