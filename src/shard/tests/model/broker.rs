//! Runs the rules as the broker does: turns, answers that wait for their commit, long polls and changes of leader.

use std::{cell::RefCell, rc::Rc};

use super::{
    super::*,
    World,
    log::{Entry, SlowLog},
    network::Connection,
    reference::Command,
    tasks::*,
};
use crate::{
    model::TagFilter,
    wire::native::{AgreeFilter, Agreement},
};

const TICK: Millis = 500;
const ELECTION: Range<Millis> = 900..1_200;

pub struct Replicas {
    pub leader: Leader,
    pub log: SlowLog,
    resends: Resends,
    pub term: u64,
    pub leaderless_until: Millis,
    /// The leader dies with entries that are not committed.
    pub doomed: bool,
    /// Under `None` are those that wait for a commit.
    waiters: FxHashMap<Option<Interest>, Vec<Ticket>>,
    pub connections: Vec<Rc<Connection>>,
}

pub struct TurnFlags {
    pub wrote: bool,
    unfinished: bool,
    awaits_commit: bool,
    is_postponed: bool,
}

fn clock(steady: Millis) -> Now {
    Now { wall: 1_000_000 + steady, steady: Steady(steady) }
}

fn settings() -> Settings {
    Settings { delay_levels: vec![1_000, 2_000, 3_000, 5_000, 10_000], ..Settings::default() }
}

impl Replicas {
    pub fn new(shard: usize) -> RefCell<Self> {
        let (state, mut log) = (State::new(shard as u16), SlowLog { is_cold: one_in(2), ..SlowLog::default() });
        log.committed.follower = state.clone();
        RefCell::new(Self {
            leader: Leader::new(state, settings(), 1, clock(0)),
            log,
            resends: Resends::default(),
            term: 1,
            leaderless_until: 0,
            doomed: false,
            waiters: FxHashMap::default(),
            connections: Vec::new(),
        })
    }

    fn wake(&mut self, interest: Option<Interest>) {
        self.waiters.get_mut(&interest).into_iter().flat_map(|tickets| tickets.drain(..)).for_each(wake);
    }
}

impl World {
    pub fn turn<T>(self: &Rc<Self>, shard: usize, decide: impl FnOnce(&mut Turn<'_>) -> T) -> (T, TurnFlags) {
        let replicas = &mut *self.shards[shard].borrow_mut();
        self.turns.set(self.turns.get() + 1);
        let mut turn = replicas.leader.turn(&mut replicas.log, &mut replicas.resends, clock(now()));
        let (decided, wanted) = (decide(&mut turn), turn.take_wanted());
        let Effects { woken, rebalance, unfinished, awaits_commit, .. } = turn.effects;
        let is_postponed = !wanted.is_empty();
        replicas.log.fetched.extend(wanted);
        woken.into_iter().for_each(|interest| replicas.wake(Some(interest)));
        let (records, command) = (std::mem::take(&mut replicas.log.open), self.command.take());
        let wrote = !records.is_empty();
        if wrote || !rebalance.is_empty() {
            if replicas.log.tail.is_empty() {
                spawn(self.clone().replicate(shard, replicas.term));
            }
            let rebalance = rebalance.into_iter().map(|(address, _)| address).collect();
            let entry = Entry { turn: self.turns.get(), records, command, rebalance };
            entry.trace(shard);
            replicas.log.tail.push_back(entry);
        }
        (decided, TurnFlags { wrote, unfinished, awaits_commit: wrote || awaits_commit, is_postponed })
    }

    /// What the turn wants is in memory as soon as it has ended.
    fn postponable_turn<T>(self: &Rc<Self>, shard: usize, decide: impl FnOnce(&mut Turn<'_>) -> T) -> (T, TurnFlags) {
        self.turn(shard, |turn| {
            turn.allow_postponing();
            decide(turn)
        })
    }

    /// Tells the reference, once the turn that is being taken is committed, what the operator meant by it.
    pub fn commanded(&self, command: Command) {
        self.command.set(Some(command));
    }

    async fn replicate(self: Rc<Self>, shard: usize, term: u64) {
        let replicas = &self.shards[shard];
        while replicas.borrow().term == term && !replicas.borrow().log.tail.is_empty() {
            let (proposed, doomed) = (replicas.borrow().log.tail.len(), replicas.borrow().doomed);
            let slow = doomed || (!self.calm.get() && one_in(30));
            sleep(fastrand::u64(if slow { 100..800 } else { 1..20 })).await;
            if replicas.borrow().term != term {
                return;
            } else if doomed {
                return self.fail_over(shard);
            }
            (0..proposed).for_each(|_| self.commit(shard));
            replicas.borrow_mut().wake(None);
        }
    }

    fn commit(&self, shard: usize) {
        let mut replicas = self.shards[shard].borrow_mut();
        let entry = replicas.log.commit();
        for queue in entry.grown() {
            replicas.wake(Some(Interest::Queue(queue)));
            replicas.wake(Some(Interest::Topic(queue.topic)));
        }
        let listens = |connection: &&Rc<Connection>| {
            connection.known_in.get() == replicas.term && entry.rebalance.contains(&connection.address)
        };
        replicas.connections.iter().filter(listens).for_each(|connection| connection.prompt());
        if entry.turn.is_multiple_of(16) {
            [&replicas.leader.state, &replicas.log.committed.follower].into_iter().for_each(State::check_derived);
        }
        self.reference.borrow_mut().follow(shard, &entry, &replicas.log.committed);
    }

    /// A follower takes over by way of a checkpoint, with some of the entries that were on their way.
    pub fn fail_over(self: &Rc<Self>, shard: usize) {
        let kept = fastrand::usize(..=self.shards[shard].borrow().log.tail.len());
        (0..kept).for_each(|_| self.commit(shard));
        let mut replicas = self.shards[shard].borrow_mut();
        trace!("shard {shard} loses its leader and {} entries", replicas.log.tail.len());
        replicas.log.tail.clear();
        let checkpoint = rmp_serde::to_vec_named(&replicas.log.committed.follower).unwrap();
        let mut state: State = rmp_serde::from_slice(&checkpoint).unwrap();
        state.restore();
        (replicas.term, replicas.doomed) = (replicas.term + 1, false);
        replicas.leaderless_until = now() + fastrand::u64(ELECTION);
        replicas.leader = Leader::new(state, settings(), replicas.term, clock(replicas.leaderless_until));
        let mut waiting: Vec<_> = replicas.waiters.drain().flat_map(|(_, tickets)| tickets).collect();
        waiting.sort_unstable();
        waiting.into_iter().for_each(wake);
        // The others were made to followers, which relay their requests to the next leader.
        let direct: Vec<_> = replicas.connections.iter().filter(|_| one_in(3)).cloned().collect();
        drop(replicas);
        direct.iter().for_each(|connection| self.close(connection));
    }

    pub async fn keep_ticking(self: Rc<Self>) {
        loop {
            sleep(TICK).await;
            for shard in (0..self.shards.len()).filter(|shard| self.has_leader(*shard)) {
                self.shards[shard].borrow_mut().log.fetched.clear();
                while self.postponable_turn(shard, |turn| (turn.release_delayed(), turn.tick())).1.is_postponed {}
            }
        }
    }

    pub fn has_leader(&self, shard: usize) -> bool {
        self.shards[shard].borrow().leaderless_until <= now()
    }
}

/// A connection's dealings with one leader over one relay. Its methods return `None` once any of them has gone.
pub struct Session {
    pub world: Rc<World>,
    pub connection: Rc<Connection>,
    pub term: u64,
    pub relay: u64,
}

impl Session {
    pub fn check(&self) -> Option<()> {
        let (connection, term) = (&self.connection, self.world.shards[self.connection.shard].borrow().term);
        (connection.is_open() && (term, connection.relay.get()) == (self.term, self.relay)).then_some(())
    }

    /// A postponed turn is taken again before any other request of the connection.
    pub fn turn<T>(&self, mut decide: impl FnMut(&mut Turn<'_>) -> T) -> Option<(T, TurnFlags)> {
        self.check()?;
        let mut turns = std::iter::repeat_with(|| self.world.postponable_turn(self.connection.shard, &mut decide));
        turns.find(|(_, taken)| !taken.is_postponed)
    }

    /// Returns whether one of the interests has ended the wait.
    async fn wait(&self, interests: &[Option<Interest>], until: Millis) -> Option<bool> {
        let (replicas, ticket) = (&self.world.shards[self.connection.shard], ticket());
        interests.iter().for_each(|interest| replicas.borrow_mut().waiters.entry(*interest).or_default().push(ticket));
        self.connection.waiting.borrow_mut().push(ticket);
        sleep_until(until).await;
        self.check()?;
        Some(interests.iter().any(|interest| !replicas.borrow().waiters[interest].contains(&ticket)))
    }

    async fn committed(&self) -> Option<()> {
        let (replicas, turn) = (&self.world.shards[self.connection.shard], self.world.turns.get());
        while replicas.borrow().log.tail.front().is_some_and(|entry| entry.turn <= turn) {
            self.wait(&[None], now() + 1_000).await?;
        }
        Some(())
    }

    pub async fn ask<T>(&self, decide: impl FnMut(&mut Turn<'_>) -> T) -> Option<T> {
        let (decided, _) = self.turn(decide)?;
        self.committed().await.map(|()| decided)
    }

    /// For a request that must log nothing if it is refused.
    pub async fn ask_whole<T>(&self, decide: impl FnMut(&mut Turn<'_>) -> Result<T>) -> Option<Result<T>> {
        let (decided, taken) = self.turn(decide)?;
        if let Some(refusal) = decided.as_ref().err().filter(|_| taken.wrote) {
            panic!("a refused request was logged: {refusal}");
        }
        self.committed().await.map(|()| decided)
    }

    /// Tries until `attempt` names nothing to wait for, or `wait` has passed. It is told if nothing that it named has
    /// happened since its last try.
    pub async fn poll<T>(
        &self,
        wait: Millis,
        mut attempt: impl FnMut(&mut Turn<'_>, bool) -> (Result<T>, Option<Vec<Interest>>),
    ) -> Option<Result<T>> {
        let (deadline, mut was_postponed, mut is_unprompted) = (now() + wait, false, false);
        loop {
            self.check()?;
            let attempt = |turn: &mut Turn<'_>| attempt(turn, std::mem::take(&mut is_unprompted));
            match self.world.postponable_turn(self.connection.shard, attempt) {
                ((Err(_), _), TurnFlags { is_postponed: true, .. }) => {
                    was_postponed = true;
                    sleep(fastrand::u64(1..if one_in(30) { 2_000 } else { 10 })).await
                }
                ((_, Some(_)), TurnFlags { unfinished: true, .. }) if now() < deadline + 1_000 => sleep(1).await,
                ((_, Some(interests)), _) if now() < deadline => {
                    is_unprompted = !self.wait(&interests.into_iter().map(Some).collect::<Vec<_>>(), deadline).await?
                }
                ((found, _), taken) if taken.awaits_commit || was_postponed => {
                    return self.committed().await.map(|()| found);
                }
                ((found, _), _) => return Some(found),
            }
        }
    }

    /// Has the shards agree on a member's filters, as the front end does. Returns whether it is worth trying again.
    pub async fn agree(&self, member: &str, subscriptions: &[Subscription]) -> Option<bool> {
        let shards_of = |wanted: &Subscription, state: &State| {
            state.shards_to_agree(GROUP, &wanted.topic, &TagFilter::parse(&wanted.filter).unwrap())
        };
        let shards: Vec<_> =
            self.ask(|turn| subscriptions.iter().map(|wanted| shards_of(wanted, turn.state())).collect()).await?;
        for round in [Agreement::Check, Agreement::Propose, Agreement::Accept] {
            for (subscription, shards) in subscriptions.iter().zip(&shards) {
                for shard in shards {
                    let (group, member, subscription) = (GROUP.into(), member.into(), subscription.clone());
                    let request = AgreeFilter { group, member, subscription, round };
                    let serve = async move |other: &Session| other.ask_whole(|turn| turn.agree_filter(&request)).await;
                    let answer = self.world.insider().request(usize::from(*shard), 1_500, serve).await;
                    self.check()?;
                    if answer != Some(Ok(())) || (!self.world.calm.get() && one_in(30)) {
                        return Some(false);
                    }
                }
            }
        }
        Some(shards.iter().any(|shards| !shards.is_empty()))
    }
}
