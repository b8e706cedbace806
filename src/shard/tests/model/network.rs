//! Connections. Each keeps its requests in order, and repeats the unanswered ones to a new leader or over a new relay.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    net::Ipv4Addr,
    rc::Rc,
};

use super::{super::*, World, broker::Session, tasks::*};

pub struct Connection {
    pub shard: usize,
    pub address: SocketAddr,
    /// The term of the last leader that it has spoken to.
    pub known_in: Cell<u64>,
    /// The number of its present relay, and the tasks that wait at the leader for it.
    pub relay: Cell<u64>,
    pub waiting: RefCell<Vec<Ticket>>,
    /// Until this time its relay loses every answer.
    muted_until: Cell<Millis>,
    /// By number, the requests that have no answer, and those of them that the present relay has yet to bring.
    unanswered: RefCell<BTreeSet<u64>>,
    to_repeat: RefCell<BTreeSet<u64>>,
    open: Cell<bool>,
    last_arrival: Cell<Millis>,
    process: Rc<Process>,
    prompted: Rc<Bell>,
    /// The tasks that hear at once when it closes.
    watchers: RefCell<Vec<Ticket>>,
}

impl Connection {
    pub fn is_open(&self) -> bool {
        self.open.get()
    }

    pub fn prompt(&self) {
        if !self.process.cut_off.get() {
            self.prompted.ring();
        }
    }
}

/// One client's end of its connections.
pub struct Endpoint {
    pub world: Rc<World>,
    pub process: Rc<Process>,
    /// Rings when a broker tells it to rebalance.
    pub prompted: Rc<Bell>,
    /// Whether its waiting requests fail when their connection closes.
    pub notices_closing: bool,
    /// Rings when it has made a connection anew.
    pub reconnected: Bell,
    pub host: u8,
    connections: RefCell<[Option<Rc<Connection>>; 2]>,
}

impl World {
    pub fn close(self: &Rc<Self>, connection: &Connection) {
        if !connection.open.replace(false) {
            return;
        }
        trace!("{} closes", connection.address);
        if self.shards[connection.shard]
            .borrow()
            .leader
            .state
            .groups
            .values()
            .any(|group| group.stock_ids.contains_key(&connection.address))
        {
            connection.process.troubled.set(true);
        }
        connection.watchers.take().into_iter().for_each(wake);
        self.shards[connection.shard].borrow_mut().connections.retain(|other| other.is_open());
        if self.shards[connection.shard].borrow().term == connection.known_in.get() {
            self.turn(connection.shard, |turn| turn.stock_disconnected([GROUP], connection.address));
        }
    }

    /// For the operator, and for one shard's requests to another.
    pub fn insider(self: &Rc<Self>) -> Endpoint {
        Endpoint::new(self, Rc::default(), 0)
    }
}

impl Endpoint {
    pub fn new(world: &Rc<World>, process: Rc<Process>, host: u8) -> Self {
        let (prompted, reconnected, connections) = Default::default();
        Self { world: world.clone(), process, prompted, notices_closing: true, reconnected, host, connections }
    }

    /// A second set of connections of the same process.
    pub fn another(&self) -> Self {
        Self::new(&self.world, self.process.clone(), self.host)
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) {
        spawn_at(0, Some(self.process.clone()), future);
    }

    pub fn disconnect(&self) {
        self.connections.borrow().iter().flatten().for_each(|connection| self.world.close(connection));
    }

    /// The leader's answers are lost for a `time`. A new relay then repeats their requests to the same leader.
    pub async fn break_relay(&self, shard: usize, time: Millis) {
        let Some(connection) = self.connections.borrow()[shard].clone() else { return };
        connection.muted_until.set(now() + time);
        sleep(time).await;
        trace!("{} gets a new relay", connection.address);
        self.process.troubled.set(true);
        connection.relay.set(self.world.next_number());
        connection.to_repeat.replace(connection.unanswered.borrow().clone());
        connection.waiting.take().into_iter().for_each(wake);
        if connection.is_open() && self.world.has_leader(shard) {
            self.world.turn(shard, |turn| {
                if one_in(2) {
                    turn.stock_disconnected([GROUP], connection.address);
                }
                turn.stock_relayed(GROUP, connection.address);
            });
        }
    }

    fn connection(&self, shard: usize) -> Rc<Connection> {
        let slot = &mut self.connections.borrow_mut()[shard];
        if let Some(open) = slot.as_ref().filter(|connection| connection.is_open()) {
            return open.clone();
        }
        let connection = Rc::new(Connection {
            shard,
            address: (Ipv4Addr::new(127, 0, 0, self.host), self.world.next_number() as u16).into(),
            known_in: Cell::new(0),
            relay: self.world.next_number().into(),
            waiting: RefCell::default(),
            muted_until: Cell::new(0),
            unanswered: RefCell::default(),
            to_repeat: RefCell::default(),
            open: Cell::new(true),
            last_arrival: Cell::new(0),
            process: self.process.clone(),
            prompted: self.prompted.clone(),
            watchers: RefCell::default(),
        });
        if self.host != 0 {
            self.world.shards[shard].borrow_mut().connections.push(connection.clone());
        }
        if slot.replace(connection.clone()).is_some() {
            self.reconnected.ring();
        }
        connection
    }

    /// Sends a request that has no answer.
    pub fn tell(&self, shard: usize, serve: impl AsyncFn(&Session) -> Option<()> + 'static) {
        self.send(shard, serve, async |(), _| ());
    }

    /// Serves a request until its answer has got past the relay, and then passes that on.
    fn send<T: 'static>(
        &self,
        shard: usize,
        serve: impl AsyncFn(&Session) -> Option<T> + 'static,
        pass_on: impl AsyncFnOnce(T, &Connection) + 'static,
    ) {
        if self.process.cut_off.get() {
            return;
        }
        let (world, connection, number) = (self.world.clone(), self.connection(shard), self.world.next_number());
        connection.last_arrival.set(connection.last_arrival.get().max(now() + fastrand::u64(1..8)));
        spawn_at(connection.last_arrival.get(), None, async move {
            connection.unanswered.borrow_mut().insert(number);
            connection.to_repeat.borrow_mut().insert(number);
            while connection.is_open() {
                let (term, until) = (world.shards[shard].borrow().term, world.shards[shard].borrow().leaderless_until);
                if until > now() || connection.to_repeat.borrow().first().is_some_and(|first| *first < number) {
                    sleep_until(until.max(now() + 1)).await;
                    continue;
                }
                connection.to_repeat.borrow_mut().remove(&number);
                connection.known_in.set(term);
                let relay = connection.relay.get();
                let served =
                    serve(&Session { world: world.clone(), connection: connection.clone(), term, relay }).await;
                if connection.muted_until.get() >= now() {
                    sleep_until(connection.muted_until.get() + 1).await;
                }
                if let Some(served) = served.filter(|_| connection.relay.get() == relay) {
                    connection.unanswered.borrow_mut().remove(&number);
                    return pass_on(served, &connection).await;
                }
            }
        });
    }

    /// `None` if no answer came in time.
    pub async fn request<T: 'static>(
        &self,
        shard: usize,
        patience: Millis,
        serve: impl AsyncFn(&Session) -> Option<T> + 'static,
    ) -> Option<T> {
        let (answer, deadline, asker) = (Rc::new(Cell::new(None)), now() + patience, ticket());
        let slot = answer.clone();
        self.send(shard, serve, async move |served, connection| {
            sleep(fastrand::u64(1..8)).await;
            if connection.is_open() && !connection.process.cut_off.get() {
                slot.set(Some(served));
                wake(asker);
            }
        });
        if let Some(connection) = self.connections.borrow()[shard].as_ref().filter(|_| self.notices_closing) {
            connection.watchers.borrow_mut().push(asker);
        }
        sleep_until(deadline).await;
        // A client that was frozen may still find the answer to a long poll.
        answer.take().filter(|_| now() <= deadline || (patience > 5_000 && one_in(2)))
    }
}
