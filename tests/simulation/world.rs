//! What the hosts and the schedule share.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use orderlymq::{
    model::{Ordering, Position},
    wire::report::Report,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    checker::{History, Id, Time},
    clock,
    notebook::Notebook,
    plan::Plan,
    replica::Replica,
};

pub struct World {
    pub plan: Plan,
    pub shards: Vec<Shard>,
    /// The records of the Rust clients and of the stock clients.
    pub orders: Arc<Notebook>,
    pub parcels: Arc<Notebook>,
    pub stop_sending: CancellationToken,
    pub resends: Mutex<StockResends>,
    /// Connections to this port are reset now and then.
    pub flaky_port: Mutex<Option<u16>>,
}

pub struct Shard {
    /// One for each seat, whether or not it runs.
    pub replicas: Vec<Arc<Replica>>,
    /// How many of them should run.
    size: AtomicU8,
    /// The latest report, and when it was asked for.
    pub report: Mutex<(Time, Report)>,
    /// When the latest probe that has reached its consumer was sent.
    pub probe: Mutex<Time>,
    /// By position in the log, a hash of the state that some replica had there.
    pub states: Mutex<HashMap<Position, u64>>,
}

/// A stock producer's retry is sure to be matched only for 30 s, and only while the clocks are right.
#[derive(Default)]
pub struct StockResends {
    pub unsure_until: Time,
    /// The sends that were retried without that assurance.
    pub unsure: BTreeSet<Id>,
}

impl Shard {
    pub fn size(&self) -> u8 {
        self.size.load(Relaxed)
    }

    pub fn set_size(&self, size: u8) {
        self.size.store(size, Relaxed);
    }

    /// The replicas that should run.
    pub fn wanted(&self) -> &[Arc<Replica>] {
        &self.replicas[..self.size().into()]
    }
}

impl World {
    pub fn new(plan: Plan) -> Arc<Self> {
        let shard = |shard| Shard {
            replicas: (0..plan.seats).map(|ordinal| Replica::new(&plan, shard, ordinal)).collect(),
            size: plan.replicas.into(),
            report: Mutex::default(),
            probe: Mutex::default(),
            states: Mutex::default(),
        };
        let notebook = |by_key, lease_margin| {
            Notebook::new(
                History { by_key, is_elastic: plan.is_elastic, lease_margin, ..History::default() },
                clock::now,
            )
        };
        Arc::new(Self {
            shards: (0..plan.shards).map(shard).collect(),
            orders: notebook(plan.ordering == Ordering::Key, Duration::from_millis(plan.lease / 10)),
            // A listener that gives a message up has its key parked, and the queue's other keys go on.
            parcels: notebook(plan.retry_limit.is_some(), Duration::from_millis(500)),
            stop_sending: CancellationToken::new(),
            resends: Mutex::default(),
            flaky_port: Mutex::default(),
            plan,
        })
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Arc<Replica>> {
        self.shards.iter().flat_map(|shard| &shard.replicas)
    }
}
