//! What all kinds of consumer share: their settings and their application.

use std::{cell::Cell, rc::Rc};

use super::{
    super::*,
    World, native,
    network::Endpoint,
    reference::{Delivery, Reader, number_of},
    stock::StockClient,
    tasks::*,
};
use crate::model::TagFilter;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Java4,
    Java5,
    Go,
    Session,
    Pop,
}

/// One version of the application.
#[derive(Debug, Clone, PartialEq)]
pub struct Release {
    pub topics: Vec<&'static str>,
    pub filter: &'static str,
}

pub struct Consumer {
    pub name: String,
    pub kind: Kind,
    pub orderly: bool,
    pub release: Release,
    pub filter: TagFilter,
    pub net: Endpoint,
    pub stopping: Cell<bool>,
    /// Rings when it is told to stop.
    pub stop: Bell,
}

impl Kind {
    pub fn is_stock(self) -> bool {
        !matches!(self, Self::Session | Self::Pop)
    }
}

impl Delivery {
    pub fn read(turn: &Turn<'_>, world: &World, (queue, offset): (QueueId, Offset), token: Option<Token>) -> Self {
        turn.log.no_postponing();
        let message = turn.log.read(queue, offset).expect("what is handed out is stored").1.message;
        Self { queue, offset, message, turn: world.turns.get(), token }
    }
}

impl Consumer {
    pub fn start(world: &Rc<World>, kind: Kind, orderly: bool, release: Release) -> Rc<Self> {
        let mut net = Endpoint::new(world, Rc::default(), fastrand::u8(1..=4));
        net.notices_closing = kind != Kind::Go;
        // The order of the names decides the shares.
        let name = format!("{}{}-{kind:?}", fastrand::lowercase(), world.next_number());
        trace!("{name} starts on host {} with {release:?}, orderly: {orderly}", net.host);
        let (filter, stopping, stop) = (TagFilter::parse(release.filter).unwrap(), Cell::new(false), Bell::default());
        let consumer = Rc::new(Self { name, kind, orderly, release, filter, net, stopping, stop });
        match kind {
            Kind::Session => native::run_session_consumer(&consumer),
            Kind::Pop => native::run_pop_consumer(&consumer),
            Kind::Java4 | Kind::Java5 | Kind::Go => StockClient::start(&consumer),
        }
        consumer
    }

    pub fn kill(&self) {
        trace!("{} ends", self.name);
        self.net.process.dead.set(true);
        self.net.process.troubled.set(true);
        self.net.disconnect();
    }

    pub async fn shut_down(&self) {
        trace!("{} shuts down", self.name);
        self.net.process.troubled.set(true);
        self.stopping.set(true);
        self.stop.ring();
        sleep(1_000).await;
        self.kill();
    }

    pub fn subscriptions(&self) -> Vec<Subscription> {
        let subscription = |topic: &&str| Subscription { topic: (*topic).into(), filter: self.release.filter.into() };
        self.release.topics.iter().map(subscription).collect()
    }

    /// Runs the handler, and returns whether it succeeded.
    pub async fn handle(&self, delivery: &Delivery) -> bool {
        let (world, number) = (&self.net.world, number_of(&delivery.message));
        let reader =
            Reader { name: &self.name, process: &self.net.process, topics: &self.release.topics, filter: &self.filter };
        trace!("{} starts #{number} from turn {}", self.name, delivery.turn);
        world.reference.borrow_mut().started(&reader, delivery);
        let hangs = !world.calm.get() && one_in(60);
        world.reference.borrow_mut().has_hung |= hangs;
        self.net.process.troubled.set(self.net.process.troubled.get() || (hangs && self.kind == Kind::Pop));
        sleep(fastrand::u64(if hangs { 20_000..45_000 } else { 1..world.plan.handler_time })).await;
        let succeeded = world.calm.get() || !(world.poisoned.borrow().contains(&number) || one_in(12));
        trace!("{} ends #{number}: {succeeded}", self.name);
        world.reference.borrow_mut().ended(delivery, succeeded);
        succeeded
    }
}
