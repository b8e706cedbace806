//! The store's log as openraft sees it.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::{Stream, TryStreamExt, stream};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    backlog::Backlog,
    host::Host,
    node::Node,
    pre_vote::PreVotes,
    raft::{self, Entry, LogId, Types, Vote},
    writer::Writer,
};
use crate::{model::limits::MIB, store::Store};

/// The most that is read for one message to a peer, or for one step of applying.
const READ_BYTES: u64 = MIB as u64;

#[derive(Clone)]
pub struct RaftLog {
    pub host: Arc<dyn Host>,
    pub store: Arc<Store>,
    pub backlog: Arc<Backlog>,
    pub writer: Arc<Writer>,
    pub node: Arc<Node>,
    pub pre_votes: Arc<Mutex<PreVotes>>,
    /// Whether no other replica waits for this one, or is waited for.
    pub alone: Arc<AtomicBool>,
}

impl RaftLog {
    /// The first entries of `indexes`, from the store or else from the backlog.
    async fn read(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        let (stored_below, waiting) = self.backlog.view();
        if indexes.start < stored_below {
            return self.read_stored(indexes.start..indexes.end.min(stored_below)).await;
        }
        let mut read = 0;
        let wanted = waiting.into_iter().filter(|entry| indexes.contains(&entry.id.index)).take_while(|entry| {
            read += entry.size();
            read - entry.size() < READ_BYTES
        });
        wanted.map(raft::from_stored).collect()
    }

    async fn read_stored(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        let entries = if self.store.log.is_recent(indexes.start) {
            self.store.log.entries(indexes, READ_BYTES)
        } else {
            let store = self.store.clone();
            self.host.blocking(move || store.log.entries(indexes, READ_BYTES)).await
        };
        entries.map_err(io::Error::other)?.into_iter().map(raft::from_stored).collect()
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
        let (mut wanted, mut entries) = (indexes(range), Vec::new());
        loop {
            let piece = self.read(wanted.clone()).await?;
            let Some(last) = piece.last() else { return Ok(entries) };
            wanted.start = last.log_id.index + 1;
            entries.extend(piece);
        }
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end).await
    }

    /// The entries to apply. Applying makes their messages readable, so each waits until the store has it.
    /// Reads as it goes, so that a long stretch takes little memory.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (log, wanted) = (&*self, indexes(range));
        let pieces = stream::try_unfold(wanted.start, move |next| async move {
            if next >= wanted.end {
                return Ok(None);
            }
            let entries = log.read_stored(next..wanted.end.min(log.backlog.stored(next).await)).await?;
            let next = next + entries.len() as u64;
            io::Result::Ok((!entries.is_empty()).then(|| (stream::iter(entries.into_iter().map(Ok)), next)))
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

    /// This is the one write that Raft's task waits for, as it must.
    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        if self.node.note_win(vote) {
            return Ok(());
        }
        let began = Instant::now();
        self.pre_votes.lock().saving_vote();
        self.writer.save_vote(*vote).await?;
        self.pre_votes.lock().saved_vote(began, Instant::now(), fastrand::f64());
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let (mut bytes, alone) = (0, self.alone.load(Relaxed));
        for entry in entries.into_iter().map(raft::to_stored) {
            bytes += entry.size();
            self.writer.append(entry, alone);
        }
        self.writer.sync(bytes, alone, callback);
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.writer.cut_after(last.as_ref().map(raft::entry_id));
        Ok(())
    }

    async fn purge(&mut self, id: LogId) -> io::Result<()> {
        self.store.log.purge(raft::entry_id(&id));
        Ok(())
    }
}
