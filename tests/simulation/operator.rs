//! The host that no fault strikes. It watches the shards, gives an operator's commands, and runs the schedule's errands.

use std::sync::Arc;

use futures_util::future::{LocalBoxFuture, join_all};
use orderlymq::{
    client::{Client, Delivery, Message, Selector},
    model::{GroupConfig, ShardAddress, ShardNumber, TopicConfig},
    wire::{
        Link,
        admin::{Describe, Resolution, SetShards, Skip},
        report::StuckBecause,
    },
};
use tokio::{sync::mpsc, task::spawn_local, time::sleep};

use crate::{
    chance::{any, millis},
    checker::Time,
    clients::persist,
    clock::{self, seconds},
    network::{self, Network},
    plan::{BILLING, ORDERS, PARCELS, SHIPPING, SLOTS_PER_SHARD},
    world::World,
};

const PROBES: &str = "probes";

pub type Errand = Box<dyn FnOnce(Client) -> LocalBoxFuture<'static, ()>>;

fn client(world: &Arc<World>) -> Client {
    Client::from(Network::cluster(world)).with_timeout(seconds(3))
}

fn link(world: &Arc<World>, shard: usize) -> Link {
    Link::new(&network::service(shard), Arc::new(Network(world.clone())), None)
}

pub async fn run(world: Arc<World>, mut errands: mpsc::UnboundedReceiver<Errand>) {
    let client = client(&world);
    declare(&world, &client).await;
    for shard in 0..world.shards.len() {
        spawn_local(observe(world.clone(), shard));
        spawn_local(send_probes(world.clone(), shard));
    }
    spawn_local(take_probes(world.clone()));
    spawn_local(give_commands(world.clone(), client.clone()));
    if world.plan.is_elastic {
        for topic in [ORDERS, PARCELS] {
            spawn_local(change_queues(world.clone(), client.clone(), topic));
        }
    }
    while let Some(errand) = errands.recv().await {
        spawn_local(errand(client.clone()));
    }
}

async fn declare(world: &Arc<World>, client: &Client) {
    let (plan, admin) = (&world.plan, client.admin());
    let shards = (0..plan.shards).map(|shard| ShardAddress { address: network::service(shard), zone: None });
    let request = SetShards { shards: shards.collect() };
    join_all(
        (0..plan.shards)
            .map(async |shard| persist(async || link(world, shard).request(&request, seconds(30)).await).await),
    )
    .await;
    for topic in [plan.resized(ORDERS, 2), plan.resized(PARCELS, 2), plan.topic(PROBES)] {
        persist(async || admin.declare_topic(topic.clone()).await).await;
    }
    for group in [plan.billing(), GroupConfig::new(SHIPPING, [PARCELS]), GroupConfig::new(PROBES, [PROBES])] {
        persist(async || admin.declare_group(group.clone()).await).await;
    }
}

async fn observe(world: Arc<World>, shard: usize) {
    let link = link(&world, shard);
    let request = Describe { topics: Some(Vec::new()), groups: Some(vec![BILLING.into(), SHIPPING.into()]) };
    loop {
        let asked_at = clock::now();
        if let Ok(report) = link.describe(&request, seconds(2)).await {
            for group in &report.groups {
                let notebook = if group.config.name == BILLING { &world.orders } else { &world.parcels };
                notebook.note_report(report.term, group);
            }
            *world.shards[shard].report.lock() = (asked_at, report);
        }
        sleep(millis(200..800)).await;
    }
}

/// A probe goes all the way from a producer to a consumer, and so shows whether its shard works.
async fn send_probes(world: Arc<World>, shard: usize) {
    let (client, queue) = (client(&world), shard as ShardNumber * SLOTS_PER_SHARD);
    let producer =
        persist(async || client.producer(PROBES).selector(Selector::custom(move |_, _| queue)).start().await).await;
    while !world.stop_sending.is_cancelled() {
        drop(producer.send(Message::new(clock::now().as_millis().to_string())).await);
        sleep(millis(400..600)).await;
    }
}

async fn take_probes(world: Arc<World>) {
    let client = client(&world);
    let start = async || {
        let world = world.clone();
        let take = move |probe: Delivery| {
            let sent_at = Time::from_millis(str::from_utf8(probe.body()).unwrap().parse().unwrap());
            *world.shards[usize::from(probe.queue() / SLOTS_PER_SHARD)].probe.lock() = sent_at;
            async { Ok(()) }
        };
        client.consumer(PROBES).name("prober").subscribe(PROBES).start(take).await
    };
    let _consumer = persist(start).await;
    std::future::pending().await
}

/// A command that fails is not repeated. Each round redrives, so every message is done in the end.
async fn give_commands(world: Arc<World>, client: Client) {
    let admin = client.admin();
    loop {
        sleep(millis(500..4_000)).await;
        let groups: Vec<_> = world.shards.iter().flat_map(|shard| shard.report.lock().1.groups.clone()).collect();
        for group in groups {
            let name = &group.config.name;
            // A skip parks a key, which lets the other keys of its queue pass.
            let by_key = if name == BILLING { &world.orders } else { &world.parcels }.history.lock().by_key;
            if let Some(stuck) = group.stuck.iter().find(|stuck| by_key && stuck.why != StuckBecause::Parked) {
                let skip =
                    Skip { group: name.clone(), topic: stuck.topic.clone(), queue: stuck.queue, offset: stuck.offset };
                trace!("{skip:?}: {:?}", admin.skip(&skip).await.map(drop));
            } else if group.dead_letters > 0 {
                trace!("redrives {name}: {:?}", admin.resolve_dead_letters(name, None, Resolution::Redrive).await);
            }
        }
        if !world.stop_sending.is_cancelled() {
            change_scratch(&world, &client).await;
        }
    }
}

async fn change_queues(world: Arc<World>, client: Client, topic: &str) {
    while !world.stop_sending.is_cancelled() {
        let config = world.plan.resized(topic, fastrand::u16(world.plan.shards as u16..=world.plan.slots()));
        trace!("{topic} gets {} queues", config.queues());
        persist(async || client.admin().declare_topic(config.clone()).await).await;
        sleep(millis(0..if topic == ORDERS { 15_000 } else { 50_000 })).await;
    }
}

/// Makes, fills and deletes a topic and a group that no check looks at, which must disturb nothing else.
async fn change_scratch(world: &World, client: &Client) {
    let (admin, name) = (client.admin(), any(&["scratch-1", "scratch-2"]));
    match fastrand::u8(..8) {
        0 | 1 => drop(admin.declare_topic(TopicConfig { retention: 1_000, ..world.plan.topic(name) }).await),
        2 => drop(admin.declare_group(GroupConfig::new(name, [name])).await),
        3 => drop(admin.delete_topic(name).await),
        4 => drop(admin.delete_group(name).await),
        _ => {
            if let Ok(producer) = client.producer(name).start().await {
                drop(producer.send(Message::new(vec![7; fastrand::usize(1..20_000)])).await);
            }
        }
    }
}
