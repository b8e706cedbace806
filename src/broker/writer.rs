//! Waiting for the disk on the log's own thread, so that Raft's task does not.
//!
//! The thread works in rounds. A round carries out the [`Backlog`] of Raft's writes and then syncs the log, so one sync
//! covers all that was waiting. Even a copy to the page cache can wait for the disk, so entries that arrive during a round
//! are appended by a second thread.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use openraft::storage::IOFlushed;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Flush,
    backlog::{Backlog, Write},
    host::{Host, Thread},
    level,
    machine::Machine,
    mark::LevelMark,
    node::Node,
    raft::{Types, Vote},
    transfer::Transfers,
};
use crate::{
    model::{FEATURE_LEVEL, FeatureLevel, limits::KIB},
    store::{self, Entry, EntryId, Store},
};

/// An append this small is one request or a few, so there is little to overlap its sync with.
const LONE_REQUEST_BYTES: u64 = 4 * KIB as u64;
const QUICK_SYNC: Duration = Duration::from_millis(1);

/// What the writer is doing, as seen at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    /// With the number of the write or sync, which tells a long one from many short ones.
    Working(u64),
    WaitingForRoom,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Idle,
    /// A round is with the thread.
    Writing,
    /// The backlog's first write does not fit, and no round follows before [`Writer::retry`].
    Full,
    /// A round is trying that write again.
    Retrying,
}

#[derive(Default)]
struct Inbox {
    phase: Phase,
    /// To be called after the next sync.
    callbacks: Vec<IOFlushed<Types>>,
}

pub struct Writer {
    host: Arc<dyn Host>,
    store: Arc<Store>,
    backlog: Arc<Backlog>,
    node: Arc<Node>,
    mark: Arc<LevelMark>,
    transfers: Arc<Transfers>,
    flush: Flush,
    inbox: Mutex<Inbox>,
    /// Held by the thread that is carrying out the backlog.
    writing: Mutex<()>,
    last_sync_was_quick: AtomicBool,
    /// Counts the writes and rounds that have ended.
    steps: AtomicU64,
    /// Once the broker is stopping, a write that does not fit fails.
    waits_for_room: AtomicBool,
    /// Why nothing more is written. It is set before `failed` is cancelled.
    failure: OnceLock<String>,
    failed: CancellationToken,
}

impl Writer {
    pub fn new(
        machine: &Machine,
        node: Arc<Node>,
        mark: Arc<LevelMark>,
        transfers: Arc<Transfers>,
        flush: Flush,
    ) -> Self {
        Self {
            host: machine.host.clone(),
            store: machine.store.clone(),
            backlog: machine.backlog.clone(),
            node,
            mark,
            transfers,
            flush,
            inbox: Mutex::default(),
            writing: Mutex::default(),
            last_sync_was_quick: AtomicBool::new(false),
            steps: AtomicU64::new(0),
            waits_for_room: AtomicBool::new(true),
            failure: OnceLock::new(),
            failed: CancellationToken::new(),
        }
    }

    /// [`Self::sync`] must follow. A replica that is `alone` has no election to lose, and so appends on the spot.
    pub fn append(&self, entry: Entry, alone: bool) {
        if !(alone && self.backlog.is_empty() && self.append_in_place(&entry)) {
            self.backlog.push(Write::Append(entry));
        }
    }

    /// Returns false if the entry is left to a round, because it needs a sync of its own or more room.
    fn append_in_place(&self, entry: &Entry) -> bool {
        let appended = (self.failure.get().is_none() && self.level_to_mark(entry).is_none())
            .then(|| self.store.log.append_in_place(entry));
        if let Some(Err(error)) = &appended
            && !error.is_disk_full()
        {
            self.fail(error);
        }
        matches!(appended, Some(Ok(true)))
    }

    /// Appends the entries at the front of the backlog, so that they can be applied before the next round begins.
    fn append_ahead(&self) {
        let _writing = self.writing.lock();
        while matches!(self.next_write(), Some(Write::Append(entry)) if self.append_in_place(&entry)) {
            self.backlog.pop();
        }
    }

    pub fn cut_after(self: &Arc<Self>, last: Option<EntryId>) {
        self.queue(Write::Cut(last));
    }

    /// Ends once `vote` is durable, and every entry before it. Raft takes a saved vote as proof that those entries are
    /// saved too.
    pub async fn save_vote(self: &Arc<Self>, vote: Vote) -> io::Result<()> {
        self.queue(Write::Vote(vote));
        tokio::select! {
            () = self.backlog.drained() => Ok(()),
            cause = self.failed() => Err(io::Error::other(cause)),
        }
    }

    fn queue(self: &Arc<Self>, write: Write) {
        self.backlog.push(write);
        self.wake(self.inbox.lock());
    }

    fn wake(self: &Arc<Self>, inbox: MutexGuard<'_, Inbox>) {
        if inbox.phase == Phase::Idle {
            self.start_round(inbox, Phase::Writing);
        }
    }

    fn start_round(self: &Arc<Self>, mut inbox: MutexGuard<'_, Inbox>, phase: Phase) {
        inbox.phase = phase;
        drop(inbox);
        let writer = self.clone();
        self.host.spawn(Thread::Log, Box::new(move || writer.round(phase)));
    }

    /// Calls back once all that is appended is durable, or under `Async` flush once it is written.
    ///
    /// On a fast disk, waking the thread and being woken by it cost as much as the sync. So a replica that is
    /// `alone` syncs a small append on the spot.
    pub fn sync(self: &Arc<Self>, appended: u64, alone: bool, callback: IOFlushed<Types>) {
        let is_quick = self.flush == Flush::Async
            || (alone && appended <= LONE_REQUEST_BYTES && self.last_sync_was_quick.load(SeqCst));
        let mut inbox = self.inbox.lock();
        let (phase, is_written) = (inbox.phase, self.backlog.is_empty());
        if is_quick && is_written && phase == Phase::Idle {
            drop(inbox);
            return self.sync_for([callback]);
        }
        inbox.callbacks.push(callback);
        self.wake(inbox);
        if !is_written && phase == Phase::Writing {
            let writer = self.clone();
            self.host.spawn(Thread::Append, Box::new(move || writer.append_ahead()));
        }
    }

    pub fn activity(&self) -> Activity {
        match self.inbox.lock().phase {
            Phase::Idle => Activity::Idle,
            Phase::Writing => Activity::Working(self.steps.load(SeqCst)),
            Phase::Full | Phase::Retrying => Activity::WaitingForRoom,
        }
    }

    /// Tries again if the disk was full.
    pub fn retry(self: &Arc<Self>) {
        let inbox = self.inbox.lock();
        if inbox.phase == Phase::Full {
            self.start_round(inbox, Phase::Retrying);
        }
    }

    /// Ends with the cause once a write or a sync has failed for good.
    pub async fn failed(&self) -> String {
        self.failed.cancelled().await;
        self.failure.get().cloned().unwrap_or_default()
    }

    /// Fails the backlog if it needs more room, so that Raft can stop. None of it was acknowledged.
    pub fn stop_waiting_for_room(self: &Arc<Self>) {
        self.waits_for_room.store(false, SeqCst);
        self.retry();
    }

    /// Ends when the threads have nothing left to do. Raft must have stopped.
    pub async fn finished(&self) {
        loop {
            let was_idle = self.activity() == Activity::Idle;
            self.host.run_on(Thread::Log, || ()).await;
            self.host.run_on(Thread::Append, || ()).await;
            if was_idle {
                return;
            }
        }
    }

    fn round(self: Arc<Self>, mut phase: Phase) {
        // The callbacks are taken before the backlog is written, so that the sync at the end covers all their entries.
        let mut callbacks = std::mem::take(&mut self.inbox.lock().callbacks);
        let writing = self.writing.lock();
        while let Some(write) = self.next_write() {
            if matches!(write, Write::Vote(_)) {
                callbacks.append(&mut self.inbox.lock().callbacks);
                self.sync_for(callbacks.drain(..));
            }
            match self.write(&write) {
                Ok(()) if self.failure.get().is_none() => self.backlog.pop(),
                Ok(()) => {}
                Err(error) => {
                    let mut inbox = self.inbox.lock();
                    // A cut that has failed halfway cannot be repeated.
                    if error.is_disk_full() && !matches!(write, Write::Cut(_)) && self.waits_for_room.load(SeqCst) {
                        if phase == Phase::Writing {
                            tracing::error!(%error, "the disk is full; waiting for room");
                        }
                        inbox.phase = Phase::Full;
                        inbox.callbacks.splice(..0, callbacks);
                        return;
                    }
                    self.fail(&error);
                }
            }
            (phase, self.inbox.lock().phase) = (Phase::Writing, Phase::Writing);
            self.steps.fetch_add(1, SeqCst);
        }
        drop(writing);
        self.sync_for(callbacks);
        self.steps.fetch_add(1, SeqCst);
        let mut inbox = self.inbox.lock();
        if inbox.callbacks.is_empty() && self.next_write().is_none() {
            inbox.phase = Phase::Idle;
        } else {
            self.start_round(inbox, Phase::Writing);
        }
    }

    fn next_write(&self) -> Option<Write> {
        self.backlog.front().filter(|_| self.failure.get().is_none())
    }

    fn fail(&self, error: &store::Error) {
        self.failure.get_or_init(|| error.to_string());
        self.failed.cancel();
    }

    fn sync_for(&self, callbacks: impl IntoIterator<Item = IOFlushed<Types>, IntoIter: ExactSizeIterator>) {
        let callbacks = callbacks.into_iter();
        if callbacks.len() > 0 && self.flush == Flush::Sync {
            let began = Instant::now();
            self.store.log.sync().unwrap_or_else(|error| self.fail(&error));
            self.last_sync_was_quick.store(began.elapsed() < QUICK_SYNC, SeqCst);
        }
        let outcome = || self.failure.get().map_or(Ok(()), |cause| Err(io::Error::other(cause.clone())));
        callbacks.for_each(|callback| callback.io_completed(outcome()));
    }

    /// The level that `entry` announces, if the folder is not marked with it yet.
    fn level_to_mark(&self, entry: &Entry) -> Option<FeatureLevel> {
        let marked = self.mark.level();
        (marked < FEATURE_LEVEL).then(|| level::announced_in(entry)).filter(|level| *level > marked)
    }

    fn write(&self, write: &Write) -> store::Result<()> {
        match write {
            Write::Append(entry) => self.using_reserve(|| {
                self.level_to_mark(entry).map_or(Ok(()), |level| self.mark.raise(level))?;
                self.store.log.append(entry)
            }),
            Write::Vote(vote) => self.using_reserve(|| self.node.save_vote(vote)),
            Write::Cut(last) => {
                self.store.log.cut_after(*last)?;
                match self.transfers.exclude_copies().map(|no_copy| self.mark.after_cut(no_copy)) {
                    // A mark that is too high is safe, and the next start corrects it.
                    Some(Err(error)) if !error.is_disk_full() => Err(error),
                    _ => Ok(()),
                }
            }
        }
    }

    /// Raft cannot go on past a write that failed, so on a full disk we free what we can and try once more.
    fn using_reserve(&self, write: impl Fn() -> store::Result<()>) -> store::Result<()> {
        match write() {
            Err(error) if error.is_disk_full() => self.store.release_reserve().and_then(|()| write()),
            written => written,
        }
    }
}
