//! Which waiting polls to wake when something happens.
//!
//! Most polls are woken by each event that they wait for. Polls that would all find the same messages share a *pool*
//! instead, and an event wakes only the one that has waited longest. If that one leaves the pool, because it has found
//! something or has failed, it wakes the next. So the work for a message does not grow with the number of idle workers.

use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Notify;

use crate::shard::{Interest, Pool, Waiting};

#[derive(Default)]
pub(super) struct Waiters {
    alone: FxHashMap<Interest, Vec<Weak<Notify>>>,
    pooled: FxHashMap<Interest, FxHashSet<Pool>>,
    pools: FxHashMap<Pool, Weak<Notify>>,
}

/// One poll's place among the waiters.
#[derive(Default)]
pub(super) struct Waiter {
    /// Most polls are answered at once, and never need one.
    signal: Option<Arc<Notify>>,
    pool: Option<(Pool, Arc<Notify>)>,
    /// It was woken for its whole pool, which hears of nothing more until one of its polls waits again.
    acts_for_pool: bool,
}

impl Waiters {
    /// Enters a poll for the next of these interests, beside any that it has.
    pub fn add(&mut self, waiter: &mut Waiter, Waiting { interests, pool, .. }: Waiting) {
        let signal = waiter.signal.get_or_insert_default();
        for interest in interests {
            match pool.filter(|_| !matches!(interest, Interest::Member(_))) {
                Some(pool) => drop(self.pooled.entry(interest).or_default().insert(pool)),
                None => {
                    let waiters = self.alone.entry(interest).or_default();
                    if waiters.len() == waiters.capacity() {
                        waiters.retain(|waiter| waiter.strong_count() > 0);
                        waiters.reserve(waiters.len());
                    }
                    waiters.push(Arc::downgrade(signal));
                }
            }
        }
        if let Some(pool) = pool {
            let shared = self.pools.get(&pool).and_then(Weak::upgrade).unwrap_or_default();
            self.pools.insert(pool, Arc::downgrade(&shared));
            waiter.pool = Some((pool, shared));
        }
    }

    pub fn wake(&mut self, interest: Interest) {
        let notify = |signal: &Weak<Notify>| signal.upgrade().inspect(|signal| signal.notify_one());
        if !self.alone.is_empty() {
            self.alone.remove(&interest).iter().flatten().for_each(|signal| drop(notify(signal)));
        }
        if !self.pooled.is_empty() {
            self.pooled.remove(&interest).iter().flatten().for_each(|pool| drop(self.pools.get(pool).and_then(notify)));
        }
    }

    /// Forgets polls that have ended.
    pub fn prune(&mut self) {
        self.alone.retain(|_, waiters| {
            waiters.retain(|waiter| waiter.strong_count() > 0);
            !waiters.is_empty()
        });
        self.pools.retain(|_, signal| signal.strong_count() > 0);
        self.pooled.retain(|_, pools| {
            pools.retain(|pool| self.pools.contains_key(pool));
            !pools.is_empty()
        });
    }
}

impl Waiter {
    pub fn pool(&self) -> Option<Pool> {
        self.pool.as_ref().map(|(pool, _)| *pool)
    }

    /// Takes over from the poll's place before its last try. If it has left that pool, another poll is woken.
    pub fn replace(&mut self, next: Self) {
        self.acts_for_pool &= self.pool() != next.pool();
        *self = next;
    }

    /// If this is cancelled just as it is woken, the pool's next poll is woken in its place.
    pub async fn woken(&mut self) {
        let signal = self.signal.as_ref().expect("it was entered among the waiters");
        let Some((_, shared)) = &self.pool else { return signal.notified().await };
        tokio::select! {
            biased;
            () = shared.notified() => self.acts_for_pool = true,
            () = signal.notified() => {}
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some((_, shared)) = self.pool.as_ref().filter(|_| self.acts_for_pool) {
            shared.notify_one();
        }
    }
}
