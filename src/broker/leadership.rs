//! One unbroken period as leader: taking turns on the rules, and holding answers until they are safe to give.

use std::{
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};
use tracing::Level;

use super::{
    Broker,
    batch::Batches,
    fetch::{Background, Fetch, Fetcher},
    membership::ReplicaView,
    pace::Pace,
    waiters::Waiters,
};
use crate::shard::{Effects, Interest, Leader, Log, Now, Sabotage, Skew, Steady, Turn, Wanted};

/// Every other request waits for a turn, so one that takes longer than this is logged.
const SLOW_TURN: Duration = Duration::from_millis(10);

pub(super) struct TurnFlags {
    pub unfinished: bool,
    pub awaits_commit: bool,
    pub wanted: Vec<Wanted>,
}

/// Lets the rules put off what they would have to read from the disk.
pub(super) fn postponable<T>(decide: impl FnOnce(&mut Turn<'_>) -> T) -> impl FnOnce(&mut Turn<'_>) -> T {
    |turn| {
        turn.allow_postponing();
        decide(turn)
    }
}

type Listener = Arc<dyn Fn(&str) + Send + Sync>;

pub struct Leadership {
    pub(super) broker: Arc<Broker>,
    pub(super) term: u64,
    pub(super) core: Mutex<Core>,
    /// Wakes the sequencer.
    pub(super) decided: Notify,
    pub(super) pace: Pace,
    pub(super) replica_view: Mutex<ReplicaView>,
    pub(super) fetcher: Arc<Fetcher>,
    /// For the queues that a poll has passed over, because it found messages in others.
    pub(super) poll_fetches: Background,
    tick_fetches: Background,
    /// The [`Skew`] of the last turn, for the messages that are read after it.
    skew: AtomicI64,
    /// For each connection of a stock consumer: how to tell it that a group should rebalance.
    listeners: Arc<Mutex<FxHashMap<SocketAddr, Listener>>>,
}

pub(super) struct Core {
    pub leader: Leader,
    pub batches: Batches,
    pub waiters: Waiters,
    /// No other replica can become leader before this time, so until then answers need no round to the followers.
    pub leader_lease_until: Instant,
    /// The leadership is ending, and takes no more turns.
    pub ending: bool,
}

impl Leadership {
    pub(super) fn new(broker: Arc<Broker>, term: u64) -> Self {
        let at = Instant::now();
        let state = broker.machine.applied().state.clone();
        let leader = Leader::new(state, broker.config.rules.clone(), term, broker.now(at));
        let fetcher = Fetcher::new(broker.store.clone(), broker.host.clone());
        let batches = Batches::new(broker.store.clone(), fetcher.clone());
        let core = Core { leader, batches, waiters: Waiters::default(), leader_lease_until: at, ending: false };
        Self {
            broker,
            term,
            core: Mutex::new(core),
            decided: Notify::new(),
            pace: Pace::new(),
            replica_view: Mutex::default(),
            fetcher,
            poll_fetches: Background::default(),
            tick_fetches: Background::default(),
            skew: AtomicI64::new(0),
            listeners: Arc::default(),
        }
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    /// The bytes that are decided and not yet proposed.
    pub fn backlog(&self) -> usize {
        self.core.lock().batches.bytes()
    }

    pub(super) fn skew(&self) -> Skew {
        Skew(self.skew.load(Relaxed))
    }

    pub(super) fn turn<T>(
        &self,
        core: &mut Core,
        at: Instant,
        decide: impl FnOnce(&mut Turn<'_>) -> T,
    ) -> (T, TurnFlags) {
        let work = std::any::type_name_of_val(&decide);
        let (shape, written) = (core.leader.version().shape, core.batches.written);
        let mut resends = self.broker.machine.resends.lock();
        let mut turn = core.leader.turn(&mut core.batches, &mut resends, self.broker.now(at));
        if turn.skew() != self.skew() {
            self.skew.store(turn.skew().0, Relaxed);
        }
        let (decided, wanted) = (decide(&mut turn), turn.take_wanted());
        let Effects { woken, rebalance, unfinished, awaits_commit, .. } = turn.effects;
        drop(resends);
        if tracing::enabled!(Level::DEBUG) && at.elapsed() > SLOW_TURN {
            tracing::debug!(took = ?at.elapsed(), work, "a turn was slow");
        }
        woken.into_iter().for_each(|interest| core.waiters.wake(interest));
        if core.leader.version().shape != shape {
            core.waiters.wake(Interest::Shape);
        }
        if !rebalance.is_empty() {
            let listeners = self.listeners.clone();
            let tell = move || {
                rebalance
                    .iter()
                    .for_each(|(address, group)| listeners.lock().get(address).into_iter().for_each(|tell| tell(group)))
            };
            core.batches.after_commit(false, Box::new(tell));
            self.decided.notify_one();
        }
        if core.batches.written != written {
            core.batches.boundary();
            self.decided.notify_one();
        }
        (
            decided,
            TurnFlags {
                unfinished,
                awaits_commit: core.batches.written != written || (awaits_commit && !core.batches.is_empty()),
                wanted,
            },
        )
    }

    /// Takes a turn now, and calls `answer` once all that it may have seen is committed. If the leadership
    /// ends first, `answer` is dropped. It is also dropped if the turn was postponed, and the caller must then decide
    /// again after the fetch.
    #[must_use]
    pub fn decide<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut Turn<'_>) -> T,
        answer: impl FnOnce(T) + Send + 'static,
    ) -> Option<Fetch> {
        self.fetcher.fetch(self.answered_turn(postponable(decide), answer))
    }

    fn answered_turn<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut Turn<'_>) -> T,
        answer: impl FnOnce(T) + Send + 'static,
    ) -> Vec<Wanted> {
        let (mut core, at) = (self.core.lock(), Instant::now());
        if core.ending {
            return Vec::new();
        }
        let (decided, TurnFlags { wanted, .. }) = self.turn(&mut core, at, decide);
        if !wanted.is_empty() {
            return wanted;
        }
        let sure = at < core.leader_lease_until;
        if (sure && core.batches.is_empty()) || self.broker.config.rules.is_sabotaged(Sabotage::EarlyAck) {
            drop(core);
            answer(decided);
            return Vec::new();
        }
        core.batches.after_commit(!sure, Box::new(move || answer(decided)));
        if !sure {
            self.decided.notify_one();
        }
        Vec::new()
    }

    /// Like [`Self::decide`]: the turn is taken before this returns.
    pub fn try_ask<T: Send + 'static>(&self, decide: impl FnOnce(&mut Turn<'_>) -> T) -> Result<Answer<T>, Fetch> {
        let (sender, answer) = oneshot::channel();
        self.decide(decide, |decided| drop(sender.send(decided))).map_or(Ok(Answer(answer)), Err)
    }

    /// Like [`Self::try_ask`], for a turn that reads no records.
    pub fn ask<T: Send + 'static>(&self, decide: impl FnOnce(&mut Turn<'_>) -> T) -> Answer<T> {
        let (sender, answer) = oneshot::channel();
        self.answered_turn(decide, |decided| drop(sender.send(decided)));
        Answer(answer)
    }

    /// Takes the turn in a round of the leader's pace, and again for as long as it is postponed.
    pub async fn decide_fetching<T: Send + 'static>(&self, mut decide: impl FnMut(&mut Turn<'_>) -> T) -> Answer<T> {
        loop {
            match self.pace.take(|| self.try_ask(&mut decide)).await {
                Ok(answer) => return answer,
                Err(fetch) => fetch.await,
            }
        }
    }

    /// Like [`Self::decide_fetching`], and waits for the answer.
    pub async fn ask_fetching<T: Send + 'static>(&self, decide: impl FnMut(&mut Turn<'_>) -> T) -> T {
        self.decide_fetching(decide).await.await
    }

    /// For a turn that starts or renews a lease. Its answer also waits for [`Self::confirm`].
    pub fn confirmed<T: Send + 'static>(self: &Arc<Self>, answer: Answer<T>) -> BoxFuture<'static, T> {
        let leadership = self.clone();
        Box::pin(async move { tokio::join!(answer, leadership.confirm()).0 })
    }

    /// Takes a turn whose result nobody waits for. If it was postponed, the caller must take it again after the fetch.
    #[must_use]
    pub fn try_tell(&self, decide: impl FnOnce(&mut Turn<'_>)) -> Option<Fetch> {
        self.fetcher.fetch(self.unanswered_turn(postponable(decide)))
    }

    /// Like [`Self::try_tell`], for a turn that reads no records.
    pub fn tell(&self, decide: impl FnOnce(&mut Turn<'_>)) {
        self.unanswered_turn(decide);
    }

    /// A later tick does whatever this one postpones.
    pub(super) fn tick(&self, tick: impl FnOnce(&mut Turn<'_>)) {
        self.fetcher.fetch_in(&self.tick_fetches, self.unanswered_turn(postponable(tick)));
    }

    fn unanswered_turn(&self, decide: impl FnOnce(&mut Turn<'_>)) -> Vec<Wanted> {
        let mut core = self.core.lock();
        if core.ending { Vec::new() } else { self.turn(&mut core, Instant::now(), decide).1.wanted }
    }

    /// One of a series of turns that change nothing. Other requests are served before it, and what it sees may not be
    /// committed yet.
    pub(super) async fn look<T>(&self, look: impl Fn(&Turn<'_>) -> T) -> T {
        let step = || {
            let mut core = self.core.lock();
            let (seen, TurnFlags { wanted, .. }) = self.turn(&mut core, Instant::now(), postponable(|turn| look(turn)));
            MutexGuard::unlock_fair(core);
            self.fetcher.fetch(wanted).map_or(Ok(seen), Err)
        };
        tokio::task::yield_now().await;
        loop {
            match self.pace.take(step).await {
                Ok(seen) => return seen,
                Err(fetch) => fetch.await,
            }
        }
    }

    /// Ends once a majority has confirmed that we still lead. A renewal waits for this, since its holder acts on it for
    /// seconds, and that must not depend on the replicas' clocks running at the same rate.
    async fn confirm(&self) {
        let term = || self.broker.raft.as_leader().ok().map(|leader| leader.term());
        while self.broker.raft.ensure_linearizable(openraft::ReadPolicy::ReadIndex).await.is_err()
            || term() != Some(self.term)
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Calls `listener` with a group's name whenever the stock consumer at `address` should rebalance it, until the
    /// returned value is dropped.
    pub fn listen(
        &self,
        address: SocketAddr,
        listener: impl Fn(&str) + Send + Sync + 'static,
    ) -> impl Send + Sync + 'static {
        let listener: Listener = Arc::new(listener);
        self.listeners.lock().insert(address, listener.clone());
        scopeguard::guard(self.listeners.clone(), move |listeners| {
            let mut listeners = listeners.lock();
            if listeners.get(&address).is_some_and(|current| Arc::ptr_eq(current, &listener)) {
                listeners.remove(&address);
            }
        })
    }
}

/// The result of a turn, once it is committed. If the leadership ends first it never comes, and the front end repeats
/// the request to the next leader.
pub struct Answer<T>(pub(super) oneshot::Receiver<T>);

impl<T> Future for Answer<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        if self.0.is_terminated() {
            return Poll::Pending;
        }
        ready!(Pin::new(&mut self.0).poll(context)).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Broker {
    fn now(&self, at: Instant) -> Now {
        Now { wall: self.wall_clock(), steady: Steady((at - self.started_at).as_millis() as u64) }
    }
}
