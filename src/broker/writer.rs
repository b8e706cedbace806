//! The thread that waits for the disk, so that Raft's task does not.
//!
//! It syncs the log, and one sync covers all that was waiting. It also carries out the [`Backlog`]: each write that
//! needs a sync of its own or more room, and whatever Raft has written after such a one. Any other append only copies
//! its entry to the page cache, which the caller does itself.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use openraft::storage::IOFlushed;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Flush,
    backlog::{Backlog, Write},
    blocking, level,
    machine::Machine,
    mark::Mark,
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
const RETRY_WHEN_FULL: Duration = Duration::from_millis(100);

/// What the writer is doing, as seen at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    /// With the number of the write or sync, which tells a long one from many short ones.
    Working(u64),
    WaitingForRoom,
}

pub struct Writer {
    requests: mpsc::Sender<Request>,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

enum Request {
    /// The backlog has grown, or the writer is to stop.
    Wake,
    Sync(IOFlushed<Types>),
}

struct Shared {
    store: Arc<Store>,
    backlog: Arc<Backlog>,
    node: Arc<Node>,
    mark: Arc<Mark>,
    transfers: Arc<Transfers>,
    flush: Flush,
    /// The callbacks that the thread has yet to call.
    with_thread: AtomicUsize,
    last_sync_was_quick: AtomicBool,
    /// Rises when a write or sync begins and when it ends, so it is odd during one.
    steps: AtomicU64,
    waiting_for_room: AtomicBool,
    stopping: AtomicBool,
    /// Why nothing more is written. It is set before `failed` is cancelled.
    failure: OnceLock<String>,
    failed: CancellationToken,
}

impl Writer {
    pub fn start(machine: &Machine, node: Arc<Node>, mark: Arc<Mark>, transfers: Arc<Transfers>, flush: Flush) -> Self {
        let shared = Arc::new(Shared {
            store: machine.store.clone(),
            backlog: machine.backlog.clone(),
            node,
            mark,
            transfers,
            flush,
            with_thread: AtomicUsize::new(0),
            last_sync_was_quick: AtomicBool::new(false),
            steps: AtomicU64::new(0),
            waiting_for_room: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            failure: OnceLock::new(),
            failed: CancellationToken::new(),
        });
        let ((requests, inbox), working) = (mpsc::channel(), shared.clone());
        let thread = std::thread::Builder::new().name("sync".into()).spawn(move || working.run(&inbox));
        Self { requests, shared, thread: Some(thread.expect("a thread can be started")).into() }
    }

    pub fn append(&self, entry: Entry) -> io::Result<()> {
        let shared = &self.shared;
        if shared.backlog.is_empty() && shared.level_to_mark(&entry).is_none() {
            match shared.store.log.append_in_place(&entry) {
                Ok(true) => return Ok(()),
                Err(error) if !error.is_disk_full() => return Err(io::Error::other(error)),
                _ => {}
            }
        }
        self.queue(Write::Append(entry));
        Ok(())
    }

    pub fn cut_after(&self, last: Option<EntryId>) {
        self.queue(Write::Cut(last));
    }

    /// Ends once `vote` is durable, and every entry before it. Raft takes the one for proof of the other.
    pub async fn save_vote(&self, vote: Vote) -> io::Result<()> {
        self.queue(Write::Vote(vote));
        tokio::select! {
            () = self.shared.backlog.drained() => Ok(()),
            cause = self.failed() => Err(io::Error::other(cause)),
        }
    }

    fn queue(&self, write: Write) {
        self.shared.backlog.push(write);
        self.send(Request::Wake);
    }

    fn send(&self, request: Request) {
        // The thread ends only after Raft has.
        let _ = self.requests.send(request);
    }

    /// Calls back once all that is appended is durable, or under `Async` flush once it is written.
    ///
    /// On a fast disk, waking the thread and being woken by it cost as much as the sync. So a replica that is
    /// `alone`, and thus has no election to lose, syncs a small append on the spot.
    pub fn sync(&self, appended: u64, alone: bool, callback: IOFlushed<Types>) {
        let shared = &self.shared;
        let is_quick = shared.flush == Flush::Async
            || (alone && appended <= LONE_REQUEST_BYTES && shared.last_sync_was_quick.load(SeqCst));
        if is_quick && shared.with_thread.load(SeqCst) == 0 && shared.backlog.is_empty() {
            shared.sync();
            return shared.report(callback);
        }
        shared.with_thread.fetch_add(1, SeqCst);
        self.send(Request::Sync(callback));
    }

    pub fn activity(&self) -> Activity {
        match self.shared.steps.load(SeqCst) {
            _ if self.shared.waiting_for_room.load(SeqCst) => Activity::WaitingForRoom,
            step if step % 2 == 1 => Activity::Working(step),
            _ => Activity::Idle,
        }
    }

    /// Ends with the cause once a write or a sync has failed for good.
    pub async fn failed(&self) -> String {
        self.shared.failed.cancelled().await;
        self.shared.failure.get().cloned().unwrap_or_default()
    }

    /// Finishes the backlog, unless that needs more room. What is left of it was never acknowledged.
    pub async fn stop(&self) {
        self.shared.stopping.store(true, SeqCst);
        self.send(Request::Wake);
        let thread = self.thread.lock().take();
        blocking(|| drop(thread.map(JoinHandle::join))).await;
    }
}

impl Shared {
    fn run(&self, inbox: &mpsc::Receiver<Request>) {
        let callback = |request| if let Request::Sync(callback) = request { Some(callback) } else { None };
        while let Ok(first) = inbox.recv() {
            // These come first, so that their entries are in the store once the backlog is empty.
            let mut waiting: Vec<_> = std::iter::once(first).chain(inbox.try_iter()).filter_map(callback).collect();
            let is_last_round = self.stopping.load(SeqCst);
            while let Some(write) = self.backlog.front().filter(|_| self.failure.get().is_none()) {
                if matches!(write, Write::Vote(_)) {
                    waiting.extend(inbox.try_iter().filter_map(callback));
                    self.sync_for(&mut waiting);
                }
                match self.step(|| self.write(&write)) {
                    Ok(()) if self.failure.get().is_none() => self.backlog.pop(),
                    Ok(()) => {}
                    Err(error) => self.fail(&error),
                }
            }
            self.sync_for(&mut waiting);
            if is_last_round {
                return;
            }
        }
    }

    fn step<T>(&self, work: impl FnOnce() -> T) -> T {
        self.steps.fetch_add(1, SeqCst);
        scopeguard::defer!(self.steps.fetch_add(1, SeqCst););
        work()
    }

    fn fail(&self, error: &store::Error) {
        self.failure.get_or_init(|| error.to_string());
        self.failed.cancel();
    }

    fn sync_for(&self, waiting: &mut Vec<IOFlushed<Types>>) {
        let count = waiting.len();
        if count > 0 {
            self.step(|| self.sync());
            waiting.drain(..).for_each(|callback| self.report(callback));
            self.with_thread.fetch_sub(count, SeqCst);
        }
    }

    fn sync(&self) {
        if self.flush == Flush::Sync {
            let began = Instant::now();
            self.store.log.sync().unwrap_or_else(|error| self.fail(&error));
            self.last_sync_was_quick.store(began.elapsed() < QUICK_SYNC, SeqCst);
        }
    }

    fn report(&self, callback: IOFlushed<Types>) {
        callback.io_completed(self.failure.get().map_or(Ok(()), |cause| Err(io::Error::other(cause.clone()))));
    }

    /// The level that `entry` announces, if the folder is not marked with it yet.
    fn level_to_mark(&self, entry: &Entry) -> Option<FeatureLevel> {
        let marked = self.mark.level();
        (marked < FEATURE_LEVEL).then(|| level::announced_in(entry)).filter(|level| *level > marked)
    }

    fn write(&self, write: &Write) -> store::Result<()> {
        match write {
            Write::Append(entry) => self.despite_full_disk(|| {
                self.level_to_mark(entry).map_or(Ok(()), |level| self.mark.raise(level))?;
                self.store.log.append(entry)
            }),
            Write::Vote(vote) => self.despite_full_disk(|| self.node.save_vote(vote)),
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

    /// Raft cannot go on past a write that failed, so on a full disk we free what we can and wait for room.
    fn despite_full_disk(&self, write: impl Fn() -> store::Result<()>) -> store::Result<()> {
        scopeguard::defer!(self.waiting_for_room.store(false, SeqCst););
        let mut attempt = 0u64;
        loop {
            match write() {
                Err(error) if error.is_disk_full() && !self.stopping.load(SeqCst) => {
                    if attempt.is_multiple_of(100) {
                        tracing::error!(%error, "the disk is full; waiting for room");
                    }
                    self.store.release_reserve()?;
                    if attempt > 0 {
                        self.waiting_for_room.store(true, SeqCst);
                        std::thread::sleep(RETRY_WHEN_FULL);
                    }
                    attempt += 1;
                }
                written => return written,
            }
        }
    }
}
