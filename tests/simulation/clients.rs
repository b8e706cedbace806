//! The programs on the hosts that are not brokers. Faults strike these hosts too.

use std::{sync::Arc, time::Duration};

use orderlymq::{
    client::{CallError, Client},
    controller::standalone,
    model::{Outcome, ShardNumber},
    wire::native::{Receipt, Settle, Subscription, Take},
};
use tokio::{sync::Notify, time::sleep};

use crate::{
    chance::{millis, one_in},
    checker::Place,
    clock::{self, seconds},
    network::{ClientNetwork, Network},
    notebook::id_in,
    plan::{BILLING, ORDERS},
    stock,
    world::World,
};

/// Tries again after each failure, as a program that is restarted would.
pub async fn persist<T>(mut attempt: impl AsyncFnMut() -> Result<T, CallError>) -> T {
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(error) => trace!("tries again: {error}"),
        }
        sleep(seconds(1)).await;
    }
}

/// Ends when sending has stopped and every send has its answer.
pub async fn produce(world: Arc<World>) {
    let native = async |index| {
        // Short enough that some sends fail for good.
        let client = Client::from(ClientNetwork::cluster(&world)).with_timeout(seconds(3));
        let producer = persist(async || client.producer(ORDERS).start().await).await;
        let pause = || millis(if one_in(4) { 0..2_400 } else { 0..10 });
        world.orders.clone().produce(producer, index, pause, world.stop_sending.clone()).await;
    };
    tokio::join!(native(0), native(1), stock::produce(&world));
}

/// A Rust consumer. Each process has a new `number`.
pub async fn consume(world: Arc<World>, number: u32, stop: Arc<Notify>) {
    let client = Client::from(ClientNetwork::cluster(&world));
    let start = async || {
        let notebook = world.orders.clone();
        let consumer = client.consumer(BILLING).name(format!("member-{number}")).subscribe(ORDERS);
        consumer
            .prefetch(fastrand::u32(1..40), 1 << 20)
            .start(move |delivery| notebook.clone().handle(number, delivery))
            .await
    };
    let consumer = persist(start).await;
    stop.notified().await;
    trace!("leaves: {:?}", consumer.shutdown().await);
}

/// Takes one message at a time with the requests that the gRPC and HTTP front ends make.
pub async fn work(world: Arc<World>, number: u32, stop: Arc<Notify>) {
    let (cluster, member, hold) = (ClientNetwork::cluster(&world), format!("worker-{number}"), world.plan.lease);
    let attempt = async || {
        let link = cluster.link(fastrand::usize(..world.shards.len()) as ShardNumber, seconds(3)).await?;
        let take = Take {
            group: BILLING.into(),
            member: member.clone(),
            subscription: Subscription { topic: ORDERS.into(), filter: "*".into() },
            max_messages: 1,
            hold,
            renews: false,
            request_id: fastrand::u64(1..),
            wait: hold / 2,
        };
        // A message that comes later than this may be another's by now.
        let start_by = clock::now() + Duration::from_millis(hold - hold / 10);
        for batch in link.request(&take, seconds(5)).await?.batches.into_iter().filter(|_| clock::now() < start_by) {
            let stored = &batch.deliveries[0].stored;
            let place = Place { queue: batch.queue.into(), offset: stored.offset as usize };
            let handled = world.orders.work_on(id_in(&stored.message.body), place, number, batch.token).await;
            let outcome = handled.map_or(Outcome::Retry { after: None, error: "failed".into() }, |()| Outcome::Done);
            let receipt = Receipt { topic: batch.topic, queue: batch.queue, offset: stored.offset, token: batch.token };
            let (group, member, outcomes) = (BILLING.into(), member.clone(), vec![(receipt, outcome)]);
            link.request(&Settle { group, member, outcomes, release: Vec::new() }, seconds(5)).await?;
        }
        Ok(())
    };
    let keep_working = async {
        loop {
            persist(attempt).await;
        }
    };
    tokio::select! {
        () = keep_working => {}
        () = stop.notified() => {}
    }
}

/// The part of the controller that needs no Kubernetes.
pub async fn control(world: Arc<World>) {
    persist(async || standalone::assign(&Network::cluster(&world)).await).await;
}
