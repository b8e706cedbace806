//! RocketMQ's Java and Go clients. The consumers are the reference model's, and here they speak Remoting.

mod endpoint;
#[path = "../../../src/shard/tests/model/feed.rs"]
mod feed;
mod producer;
mod requests;
#[path = "../../../src/shard/tests/model/stock.rs"]
#[expect(clippy::module_inception, reason = "the shared files know it by this name")]
mod stock;

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use orderlymq::model::{Message, Millis, Offset, Place, Position, QueueNumber, TagFilter, properties};
pub use producer::produce;
use tokio::sync::Notify;

use self::{
    endpoint::Endpoint,
    requests::Fetched,
    stock::{Queue, StockClient},
};
use crate::{
    chance::{any, one_in},
    checker, clock,
    notebook::id_in,
    plan::{PARCELS, Plan},
    world::World,
};

const RETRIES: &str = "%RETRY%shipping";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Java4,
    Java5,
    Go,
}

pub struct Release {
    topics: Vec<&'static str>,
}

pub struct Consumer {
    name: String,
    number: u32,
    kind: Kind,
    orderly: bool,
    release: Release,
    filter: TagFilter,
    net: Endpoint,
    stopping: Cell<bool>,
    stop: Bell,
}

#[derive(Clone)]
pub struct Delivery {
    queue: QueueNumber,
    offset: Offset,
    position: Position,
    message: Message,
}

/// One process of a service with an orderly listener.
pub async fn consume(world: Arc<World>, number: u32, stop: Arc<Notify>) {
    let kind = any(&world.plan.stock_kinds);
    let consumer = Rc::new(Consumer {
        name: format!("{}{number}-{kind:?}", fastrand::lowercase()),
        number,
        kind,
        orderly: true,
        release: Release { topics: vec![PARCELS] },
        filter: TagFilter::everything().clone(),
        net: Endpoint::new(&world),
        stopping: Cell::new(false),
        stop: Bell::default(),
    });
    trace!("{} starts", consumer.name);
    StockClient::start(&consumer);
    stop.notified().await;
    consumer.stopping.set(true);
    consumer.stop.ring();
    sleep(1_000).await;
}

impl Consumer {
    /// Runs the listener, and returns whether it succeeded.
    async fn handle(&self, Delivery { queue, offset, message, .. }: &Delivery) -> bool {
        let place = checker::Place { queue: (*queue).into(), offset: *offset as usize };
        // Only Java is told its token. Where the others may run, the time stands in for it, and only overlaps are judged.
        let token = match self.net.world.plan.stock_kinds.contains(&Kind::Go) {
            true => clock::now().as_micros() as u64,
            false => message.properties.parsed::<Place>(properties::PLACE).expect("Java is told the place").token,
        };
        self.net.world.parcels.work_on(id_in(&message.body), place, self.number, token).await.is_ok()
    }
}

impl Plan {
    fn shards_of(&self, _topic: &str) -> Vec<usize> {
        (0..self.shards).collect()
    }
}

fn now() -> Millis {
    clock::now().as_millis() as Millis
}

async fn sleep(time: Millis) {
    tokio::time::sleep(Duration::from_millis(time)).await;
}

/// Wakes one task, and is remembered if that is busy.
#[derive(Default)]
pub struct Bell(Notify);

impl Bell {
    fn ring(&self) {
        self.0.notify_one();
    }

    async fn wait(&self, at_most: Millis) {
        drop(tokio::time::timeout(Duration::from_millis(at_most.min(86_400_000)), self.0.notified()).await);
    }
}
