//! Real threads under tokio's paused clock. The clock stands still while they work, so only a slow sync takes time.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::{
    broker::{Host, Job, OsHost, Thread},
    model::Millis,
    store::{Disk, simulated::SimulatedDisk},
};

pub const TICK: Duration = Duration::from_millis(10);

pub struct Machine {
    host: Arc<OsHost>,
    /// Each job that has not ended holds a clone.
    jobs: Arc<()>,
    /// When each slow sync that is under way ends.
    syncs: Arc<Mutex<Vec<Instant>>>,
}

impl Machine {
    /// Makes the syncs of `disk` take `sync_time`. A slow sync panics if it is made on the runtime's thread.
    pub fn new(disk: &SimulatedDisk, sync_time: &watch::Sender<Duration>) -> Arc<Self> {
        let (runtime, sync_time, syncs) = (Handle::current(), sync_time.subscribe(), Arc::<Mutex<Vec<_>>>::default());
        let machine = Self { host: OsHost::with(Arc::new(disk.clone())), jobs: Arc::default(), syncs: syncs.clone() };
        let wait = move || {
            let mut sync_time = sync_time.clone();
            let time = *sync_time.borrow_and_update();
            if !time.is_zero() {
                runtime.block_on(async {
                    let end = Instant::now() + time;
                    syncs.lock().push(end);
                    drop(timeout_at(end, sync_time.changed()).await);
                    let mut syncs = syncs.lock();
                    syncs.iter().position(|other| *other == end).map(|at| syncs.swap_remove(at));
                });
            }
        };
        disk.faults(|faults| faults.before_sync = Some(Arc::new(wait)));
        Arc::new(machine)
    }

    /// While a sync waits for the clock, the other jobs may be waiting for that sync.
    fn is_working(&self) -> bool {
        Arc::strong_count(&self.jobs) > 1 && self.syncs.lock().iter().all(|end| *end + TICK <= Instant::now())
    }
}

impl Host for Machine {
    fn disk(&self) -> Arc<dyn Disk> {
        self.host.disk()
    }

    fn wall_clock(&self) -> Millis {
        self.host.wall_clock()
    }

    fn spawn(&self, thread: Thread, job: Job) {
        let running = self.jobs.clone();
        let job = move || {
            job();
            drop(running);
        };
        self.host.spawn(thread, Box::new(job));
    }
}

/// Tokio does not advance a paused clock while blocking work runs, and here that work can wait for the clock.
pub async fn advance_clock(machines: Vec<Arc<Machine>>) {
    loop {
        let mut idle_looks = 0;
        while idle_looks < 3 {
            std::thread::sleep(Duration::from_micros(20));
            for _ in 0..4 {
                tokio::task::yield_now().await;
            }
            idle_looks += usize::from(!machines.iter().any(|machine| machine.is_working()));
        }
        tokio::time::advance(TICK).await;
    }
}
