//! What a replica needs of the machine that it runs on. The simulation puts its own machine in this place.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, LazyLock, mpsc},
};

use tokio::{
    runtime::{Builder, Runtime},
    sync::oneshot,
};

use crate::{
    model::{Millis, unix_millis},
    store::Disk,
};

/// Work that may wait for the disk.
pub type Job = Box<dyn FnOnce() + Send>;

/// Where a job runs. None of these threads serves requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thread {
    /// The one that writes the log. It takes its jobs in order.
    Log,
    /// The one that goes on appending to the log while the other waits for a sync. It too takes its jobs in order.
    Append,
    Pool,
    /// For reading old messages and encoding checkpoints, which should give way to live traffic.
    LowPriority,
}

pub trait Host: Send + Sync + 'static {
    fn disk(&self) -> Arc<dyn Disk>;
    /// The time since the Unix epoch. It may be wrong, and it may jump.
    fn wall_clock(&self) -> Millis;
    fn spawn(&self, thread: Thread, job: Job);
}

impl dyn Host {
    /// Starts `work` at once. It runs to its end even if the future is dropped.
    pub(super) fn run_on<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
        &self,
        thread: Thread,
        work: W,
    ) -> impl Future<Output = T> + use<T, W> {
        let (done, result) = oneshot::channel();
        self.spawn(thread, Box::new(|| drop(done.send(catch_unwind(AssertUnwindSafe(work))))));
        async {
            match result.await {
                Ok(result) => result.unwrap_or_else(|panic| resume_unwind(panic)),
                // The runtime is shutting down, and will drop this task too.
                Err(_) => std::future::pending().await,
            }
        }
    }

    pub(super) fn blocking<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = T> + use<T, W> {
        self.run_on(Thread::Pool, work)
    }
}

/// The allocator keeps a few MiB for each thread that has read messages, so there are few. Each asks the disk for
/// many ranges at once.
const LOW_PRIORITY_THREADS: usize = 6;
/// On a busy core such a thread gets a tenth of what the others get, so it is slowed but never starved.
const NICENESS: i32 = 10;

static LOW_PRIORITY: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .thread_name("read")
        .max_blocking_threads(LOW_PRIORITY_THREADS)
        // On Linux this concerns the calling thread alone. Where it is not allowed, the thread works as well without.
        .on_thread_start(|| _ = rustix::process::nice(NICENESS))
        .build()
        .expect("a runtime without drivers needs nothing from the system")
});

/// The operating system's clock and threads.
pub struct OsHost {
    disk: Arc<dyn Disk>,
    log_thread: LazyLock<mpsc::Sender<Job>>,
    append_thread: LazyLock<mpsc::Sender<Job>>,
}

impl OsHost {
    pub fn with(disk: Arc<dyn Disk>) -> Arc<Self> {
        Arc::new(Self {
            disk,
            log_thread: LazyLock::new(|| start_thread("sync")),
            append_thread: LazyLock::new(|| start_thread("append")),
        })
    }
}

/// The thread ends when the sender is dropped.
fn start_thread(name: &str) -> mpsc::Sender<Job> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().name(name.into());
    thread.spawn(|| jobs.into_iter().for_each(|job| job())).expect("a thread can be started");
    sender
}

impl Host for OsHost {
    fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    fn wall_clock(&self) -> Millis {
        unix_millis()
    }

    fn spawn(&self, thread: Thread, job: Job) {
        match thread {
            Thread::Log => self.log_thread.send(job).expect("the log's thread outlives its host"),
            Thread::Append => self.append_thread.send(job).expect("the log's thread outlives its host"),
            Thread::Pool => drop(tokio::task::spawn_blocking(job)),
            Thread::LowPriority => drop(LOW_PRIORITY.spawn_blocking(job)),
        }
    }
}
