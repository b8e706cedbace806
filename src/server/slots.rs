//! Sharing the process's file descriptors out, so that connections never take those that the log and Raft need.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use crate::{model::limits, store};

/// Connections that the peer port and the metrics port can each still take when clients have taken all the rest.
pub const KEPT_FOR_PORT: usize = 32;
/// For listeners, connections to peers and to other shards, and the files that are open for a moment.
const KEPT_FOR_OTHER_USES: usize = 64;
const KEPT: usize = store::OPEN_SEGMENTS + 2 * KEPT_FOR_PORT + KEPT_FOR_OTHER_USES;
const REPORT_EVERY: Duration = Duration::from_secs(10);

/// The connections that all ports together may hold.
#[derive(Clone)]
pub struct Budget {
    open_files: usize,
    connections: usize,
    shared: Arc<Semaphore>,
    reported_at: Arc<Mutex<Option<Instant>>>,
}

/// The connections that one port may hold.
pub struct Slots {
    budget: Budget,
    port: Arc<Semaphore>,
    kept: Arc<Semaphore>,
}

/// Held for as long as a connection is open.
pub enum Slot {
    Shared {
        _permits: [OwnedSemaphorePermit; 2],
    },
    /// One of those that are kept for the port's own purpose. A client must not stay in it.
    Kept {
        _permit: OwnedSemaphorePermit,
    },
}

impl Budget {
    /// With `relays`, a client's connection may need a second one, to the leader.
    pub fn of_process(relays: bool) -> anyhow::Result<Self> {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let open_files = limit.map_or(usize::MAX, |limit| limit as usize).min(Semaphore::MAX_PERMITS);
        let connections = open_files.saturating_sub(KEPT) / if relays { 2 } else { 1 };
        anyhow::ensure!(
            connections > 0,
            "the limit of {open_files} open files leaves none for clients, since the broker keeps {KEPT} for itself; \
             raise it with `ulimit -n`"
        );
        Ok(Self { open_files, connections, shared: Arc::new(Semaphore::new(connections)), reported_at: Arc::default() })
    }

    /// Logs which limit a connection was refused for, unless that was done lately.
    pub fn report_refusal(&self) {
        let mut reported_at = self.reported_at.lock();
        if reported_at.is_some_and(|at| at.elapsed() < REPORT_EVERY) {
            return;
        }
        *reported_at = Some(Instant::now());
        let Self { open_files, connections, .. } = *self;
        if self.shared.available_permits() == 0 || connections < limits::CONNECTIONS {
            tracing::warn!(
                "refusing connections: the limit of {open_files} open files allows {connections} on all ports \
                 together; raise it with `ulimit -n`"
            );
        } else {
            tracing::warn!("refusing connections: a port takes at most {}", limits::CONNECTIONS);
        }
    }

    pub fn for_port(&self, kept: usize) -> Slots {
        let [port, kept] = [limits::CONNECTIONS, kept].map(|count| Arc::new(Semaphore::new(count)));
        Slots { budget: self.clone(), port, kept }
    }
}

impl Slots {
    pub fn take(&self) -> Option<Slot> {
        let take = |slots: &Arc<Semaphore>| slots.clone().try_acquire_owned().ok();
        let shared = || Some(Slot::Shared { _permits: [take(&self.port)?, take(&self.budget.shared)?] });
        let slot = shared().or_else(|| Some(Slot::Kept { _permit: take(&self.kept)? }));
        if slot.is_none() {
            self.budget.report_refusal();
        }
        slot
    }
}
