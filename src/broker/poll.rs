//! Long polls: requests that take one turn after another until they have something to answer.

use std::time::Duration;

use tokio::{sync::oneshot, time::Instant};

use super::{
    Leadership,
    leadership::{Answer, postponable},
    waiters::Waiter,
};
use crate::{
    model::limits,
    shard::{Interest, Pool, Turn, Waiting, Wanted},
    wire::report::Version,
};

/// One try of a long poll. `Found` means that it should wait, and holds the answer to give if its
/// time is up.
pub(super) enum Attempt<T> {
    Done(T),
    Found(T, Waiting),
    /// It has nothing to show until what its turn wanted has been fetched.
    Postponed,
}

/// One look through all of a poll's queues, which can take several turns. The poll is entered among the waiters part by
/// part, so that it misses nothing that happens between them.
#[derive(Default)]
struct Pass {
    waiter: Waiter,
    parts: usize,
}

impl Pass {
    /// A poll waits in one pool, or in none, for all of its parts.
    fn fits(&self, waiting: &Waiting) -> bool {
        self.parts == 0 || self.waiter.pool() == waiting.pool
    }
}

impl Leadership {
    /// Tries until `attempt` is done or `wait` has passed. An attempt that changes nothing is answered without
    /// waiting for other requests' entries, so it may rest only on what is committed.
    pub(super) async fn poll<T>(&self, wait: Duration, mut attempt: impl FnMut(&mut Turn<'_>) -> Attempt<T>) -> T {
        enum Next<T> {
            Answer(T, Option<oneshot::Receiver<()>>),
            Wait(Instant),
            Again,
            Fetch(Vec<Wanted>),
            Never,
        }
        let deadline = Instant::now() + wait.min(Duration::from_millis(limits::POLL_WAIT));
        let mut step = |waiter: &mut Waiter, pass: &mut Pass, was_postponed: bool| {
            let (mut core, at) = (self.core.lock(), Instant::now());
            if core.ending {
                return Next::Never;
            }
            let may_go_on = at < deadline + Duration::from_secs(1);
            match self.turn(&mut core, at, postponable(&mut attempt)) {
                (Attempt::Postponed, taken) => Next::Fetch(taken.wanted),
                (Attempt::Found(_, waiting), taken) if may_go_on && (taken.unfinished || !pass.fits(&waiting)) => {
                    *pass = Pass::default();
                    Next::Again
                }
                (Attempt::Found(_, waiting), _) if may_go_on && pass.parts < waiting.other_parts => {
                    core.waiters.add(&mut pass.waiter, waiting);
                    pass.parts += 1;
                    Next::Again
                }
                (Attempt::Found(_, waiting), _) if at < deadline => {
                    core.waiters.add(&mut pass.waiter, waiting);
                    waiter.replace(std::mem::take(pass).waiter);
                    let renew_at = at + Duration::from_millis(Pool::RENEW_AFTER);
                    Next::Wait(waiter.pool().map_or(deadline, |_| deadline.min(renew_at)))
                }
                (Attempt::Done(found) | Attempt::Found(found, ..), taken) => {
                    (*waiter, *pass) = Default::default();
                    let sure = at < core.leader_lease_until;
                    // The answer may rest on what a postponed try has changed.
                    let awaits_commit = taken.awaits_commit || (was_postponed && !core.batches.is_empty());
                    let committed = (!sure || awaits_commit).then(|| {
                        let (sender, committed) = oneshot::channel();
                        core.batches.after_commit(!sure, Box::new(|| sender.send(()).unwrap_or_default()));
                        self.decided.notify_one();
                        committed
                    });
                    drop(core);
                    self.fetcher.fetch_in(&self.poll_fetches, taken.wanted);
                    Next::Answer(found, committed)
                }
            }
        };
        let (mut waiter, mut pass, mut was_postponed) = (Waiter::default(), Pass::default(), false);
        loop {
            match self.pace.take(|| step(&mut waiter, &mut pass, was_postponed)).await {
                Next::Answer(found, None) => return found,
                Next::Answer(found, Some(committed)) => {
                    Answer(committed).await;
                    return found;
                }
                Next::Wait(until) => tokio::time::timeout_at(until, waiter.woken()).await.unwrap_or_default(),
                Next::Again => tokio::task::yield_now().await,
                Next::Fetch(wanted) => {
                    was_postponed = true;
                    self.fetcher.fetch(wanted).expect("a postponed turn wants something").await
                }
                Next::Never => std::future::pending().await,
            }
        }
    }

    pub async fn watch(&self, seen: Option<Version>, wait: Duration) -> Version {
        self.poll(wait, |turn| match turn.version() {
            version if seen.is_some_and(|seen| seen.shape == version.shape) => {
                Attempt::Found(version, vec![Interest::Shape].into())
            }
            version => Attempt::Done(version),
        })
        .await
    }
}
