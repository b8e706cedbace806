//! Syncing the log on a thread of its own, so that replication and the next requests overlap the sync, and one sync
//! covers all that was waiting.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};

use openraft::storage::IOFlushed;

use super::raft::Types;
use crate::{model::limits::KIB, store::Store};

/// An append this small is one request or a few, so there is little to overlap its sync with.
const LONE_REQUEST_BYTES: u64 = 4 * KIB as u64;
const QUICK_SYNC: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Syncer {
    requests: mpsc::Sender<IOFlushed<Types>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    with_thread: AtomicUsize,
    last_was_quick: AtomicBool,
}

impl Shared {
    fn sync(&self, store: &Store, waiting: impl IntoIterator<Item = IOFlushed<Types>>) {
        let began = Instant::now();
        let synced = store.log.sync();
        self.last_was_quick.store(began.elapsed() < QUICK_SYNC, SeqCst);
        for callback in waiting {
            callback.io_completed(synced.as_ref().map_err(|error| io::Error::other(error.to_string())).copied());
        }
    }
}

impl Syncer {
    pub fn start(store: &Arc<Store>) -> Self {
        let (requests, inbox) = mpsc::channel();
        let syncer = Self { requests, shared: Arc::default() };
        // Weak, so that the data folder is unlocked as soon as the broker has stopped.
        let (store, shared) = (Arc::downgrade(store), syncer.shared.clone());
        let run = move || {
            while let Some((first, store)) = inbox.recv().ok().zip(store.upgrade()) {
                let waiting: Vec<_> = std::iter::once(first).chain(inbox.try_iter()).collect();
                let count = waiting.len();
                shared.sync(&store, waiting);
                shared.with_thread.fetch_sub(count, SeqCst);
            }
        };
        std::thread::Builder::new().name("sync".into()).spawn(run).expect("a thread can be started");
        syncer
    }

    /// Calls back once all that is appended is durable.
    ///
    /// On a fast disk, waking the thread and being woken by it cost as much as the sync. So a replica that is
    /// `alone` syncs a small append on the spot.
    pub fn sync(&self, store: &Store, appended: u64, alone: bool, callback: IOFlushed<Types>) {
        let shared = &self.shared;
        if alone
            && appended <= LONE_REQUEST_BYTES
            && shared.last_was_quick.load(SeqCst)
            && shared.with_thread.load(SeqCst) == 0
        {
            return shared.sync(store, [callback]);
        }
        shared.with_thread.fetch_add(1, SeqCst);
        self.requests.send(callback).expect("the thread lives as long as the store");
    }
}
