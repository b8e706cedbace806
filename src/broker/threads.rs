//! Running work that blocks, off the threads that serve requests.

use std::sync::LazyLock;

use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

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

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    result_of(tokio::task::spawn_blocking(work)).await
}

/// Like [`blocking`], for work that should give way to live traffic.
pub async fn at_low_priority<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    result_of(LOW_PRIORITY.spawn_blocking(work)).await
}

async fn result_of<T>(work: JoinHandle<T>) -> T {
    match work.await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}
