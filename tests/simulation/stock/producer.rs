//! A Java producer with a selector. Its application sends a message again until it is acknowledged.

use std::sync::Arc;

use orderlymq::{
    fields,
    model::{Language, Properties, properties},
    wire::{
        Frame,
        stock::{code, status},
    },
};

use super::{Endpoint, endpoint::PATIENCE, now, sleep};
use crate::{
    checker::{Answer, Id, Place, Send},
    clock::{self, seconds},
    notebook::{self, KEYS},
    plan::{PARCELS, SLOTS_PER_SHARD},
    world::World,
};

const PRODUCER: u32 = 2;

pub async fn produce(world: &Arc<World>) {
    let (net, mut first_route) = (Endpoint::new(world), None);
    // Handlers fail by the number, so steps of ten make them fail often.
    for number in
        (10..).step_by(10).take_while(|_| !world.plan.stock_kinds.is_empty() && !world.stop_sending.is_cancelled())
    {
        sleep(fastrand::u64(..1_600)).await;
        if number % 100 == 0 {
            let route = Frame::request(code::ROUTE, fields!["topic" => PARCELS], "".into());
            if let Some(route) = net.request(0, PATIENCE, route).await.filter(|reply| reply.code == status::SUCCESS) {
                let mut route: serde_json::Value = serde_json::from_slice(&route.body).unwrap();
                for shard in route["queueDatas"].as_array_mut().unwrap().iter_mut().filter(|_| world.plan.is_elastic) {
                    shard["readQueueNums"].take();
                }
                assert_eq!(*first_route.get_or_insert(route.clone()), route, "a route has changed its shape");
            }
        }
        send(world, &net, Id { producer: PRODUCER, number }).await;
    }
}

async fn send(world: &World, net: &Endpoint, id: Id) {
    let key_number = fastrand::u64(..KEYS);
    let (key, slot) = (format!("parcel-{key_number}"), key_number as u16 % world.plan.slots());
    let unique = format!("{:032X}", id.number);
    let properties = Properties::from_pairs([(properties::KEY, &*key), (properties::ID, &unique)]).unwrap();
    let properties = str::from_utf8(properties.encoded()).unwrap();
    let (began, mut is_retried) = (clock::now(), false);
    let reply = loop {
        let born_at = crate::machine::EPOCH + now();
        let fields =
            fields!["a" => "senders", "b" => PARCELS, "e" => slot % SLOTS_PER_SHARD, "g" => born_at, "i" => properties];
        let request =
            Frame { language: Language::Java, ..Frame::request(code::SEND_SHORT, fields, notebook::body(id).into()) };
        match net.request((slot / SLOTS_PER_SHARD).into(), PATIENCE, request).await {
            Some(reply) if reply.code == status::SUCCESS => break reply,
            failed => tracing::debug!("{id:?} has failed: {:?}", failed.map(|reply| reply.remark)),
        }
        sleep(fastrand::u64(..500)).await;
        is_retried = true;
    };
    // A relay can repeat a send too, and a leader whose clock has jumped ahead may not match that.
    let resends = &mut *world.resends.lock();
    if began < resends.unsure_until || (is_retried && clock::now() > began + seconds(20)) {
        resends.unsure.insert(id);
    }
    let queue = slot - slot % SLOTS_PER_SHARD + reply.fields.number::<u16>("queueId").unwrap();
    let answer = Answer::Stored(Place { queue: queue.into(), offset: reply.fields.number("queueOffset").unwrap() });
    tracing::debug!("{id:?}, first sent at {began:?}: {answer:?}");
    world.parcels.history.lock().sends.push(Send { id, key, chain: id.number, answer });
}
