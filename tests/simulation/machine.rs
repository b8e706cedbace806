//! A replica's disk and wall clock, and the threads that wait for that disk.
//!
//! A job runs in one piece, after it has waited for as long as the disk would take. Only the power can go in the
//! middle of one.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use orderlymq::{
    broker::{Host, Job, Thread},
    model::Millis,
    store::Disk,
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use crate::{chance::one_in, clock, disk::SimulatedDisk};

/// As the time of a sync, one that ends only when that time is changed.
pub const FOR_EVER: Duration = clock::seconds(86_400);
/// What the wall clocks show when a run begins.
pub const EPOCH: Millis = 1_800_000_000_000;

thread_local! {
    /// The syncs that the running job has made, if one is running.
    static SYNCS: Cell<Option<u32>> = const { Cell::new(None) };
}

/// It outlasts the replica's processes.
pub struct Machine {
    disk: Mutex<SimulatedDisk>,
    pub sync_time: watch::Sender<Duration>,
    /// How many milliseconds the wall clock is ahead.
    pub clock_error: AtomicI64,
    /// Writes and syncs that were made on the thread that serves requests, which all of them would have waited for.
    pub stalls: AtomicU32,
}

/// The machine as one process sees it.
struct Process {
    machine: Arc<Machine>,
    log_jobs: mpsc::UnboundedSender<Job>,
    append_jobs: mpsc::UnboundedSender<Job>,
}

impl Machine {
    pub fn new(sync_time: Duration) -> Arc<Self> {
        let disk = SimulatedDisk::new(fastrand::u64(..)).into();
        Arc::new(Self { disk, sync_time: watch::Sender::new(sync_time), clock_error: 0.into(), stalls: 0.into() })
    }

    pub fn disk(&self) -> SimulatedDisk {
        self.disk.lock().clone()
    }

    pub fn replace_disk(&self) {
        *self.disk.lock() = SimulatedDisk::new(fastrand::u64(..));
    }

    /// Its tasks end with the simulated host.
    pub fn start_process(self: &Arc<Self>) -> Arc<dyn Host> {
        let machine = self.clone();
        let count = move || match SYNCS.get() {
            Some(syncs) => SYNCS.set(Some(syncs + 1)),
            None => drop(machine.stalls.fetch_add(1, Relaxed)),
        };
        let machine = self.clone();
        let check = move || _ = machine.stalls.fetch_add(SYNCS.get().is_none().into(), Relaxed);
        self.disk().faults(|faults| faults.before_sync = Some(Arc::new(count)));
        self.disk().faults(|faults| faults.before_write = Some(Arc::new(check)));
        let log_jobs = self.start_thread(|| 1);
        // A copy to the page cache waits for the disk only now and then.
        let append_jobs = self.start_thread(|| one_in(20).into());
        Arc::new(Process { machine: self.clone(), log_jobs, append_jobs })
    }

    /// Runs jobs one by one. Each waits for `syncs_before` syncs, and afterwards for any more that it has made.
    fn start_thread(self: &Arc<Self>, syncs_before: fn() -> u32) -> mpsc::UnboundedSender<Job> {
        let ((sender, mut jobs), machine) = (mpsc::unbounded_channel(), self.clone());
        tokio::spawn(async move {
            while let Some(job) = jobs.recv().await {
                let waited = syncs_before();
                machine.wait_for_syncs(waited).await;
                machine.wait_for_syncs(run(job).saturating_sub(waited)).await;
            }
        });
        sender
    }

    async fn wait_for_syncs(&self, count: u32) {
        let mut sync_time = self.sync_time.subscribe();
        let time = (*sync_time.borrow_and_update() * count).mul_f64(0.5 + fastrand::f64());
        if !time.is_zero() {
            drop(timeout(time, sync_time.changed()).await);
        }
    }
}

/// Returns how many syncs the job made.
fn run(job: Job) -> u32 {
    SYNCS.set(Some(0));
    job();
    SYNCS.take().unwrap()
}

impl Host for Process {
    fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.machine.disk())
    }

    fn wall_clock(&self) -> Millis {
        (EPOCH + clock::now().as_millis() as Millis).saturating_add_signed(self.machine.clock_error.load(Relaxed))
    }

    fn spawn(&self, thread: Thread, job: Job) {
        match thread {
            Thread::Log => return drop(self.log_jobs.send(job)),
            Thread::Append => return drop(self.append_jobs.send(job)),
            Thread::Pool | Thread::LowPriority => {}
        }
        let machine = self.machine.clone();
        // Most of these jobs find nothing to write.
        let waits = one_in(4) || *machine.sync_time.borrow() == FOR_EVER;
        tokio::spawn(async move {
            machine.wait_for_syncs(waits.into()).await;
            run(job);
        });
    }
}
