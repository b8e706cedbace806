//! What a RocketMQ name server answers. A route has the same shape whichever replicas are up.

use serde_json::{Value, json};

use super::{Call, Reply, Result, respond};
use crate::{
    model::{Placement, ShardNumber, Span},
    server::{
        Context,
        remoting::{Caller, pending::Responder},
    },
    shard::State,
    wire::{Frame, stock::code},
};

const CLUSTER: &str = "DefaultCluster";
pub const READ_AND_WRITE: u8 = 6;

/// Padded, because clients sort brokers by name.
pub fn broker_name(shard: ShardNumber) -> String {
    format!("shard-{shard:03}")
}

/// `ours` is the address of a shard that the controller has given none.
fn broker(state: &State, shard: ShardNumber, ours: &str) -> Value {
    let given =
        state.shards().into_iter().nth(shard.into()).map(|found| found.address).filter(|address| !address.is_empty());
    json!({"cluster": CLUSTER, "brokerName": broker_name(shard), "brokerAddrs": {"0": given.as_deref().unwrap_or(ours)}})
}

/// The order in which a selector sees a topic's slots, which it takes for queues.
pub fn queue_order(placement: &Placement) -> String {
    let counts: Vec<_> = placement.0.iter().map(|span| format!("{}:{}", broker_name(span.shard), span.slots)).collect();
    counts.join(";")
}

fn route(state: &State, topic: &str, ours: &str) -> Result<Value> {
    let found = state.route(topic)?;
    let spans = &found.placement.0;
    let queues = |span: &Span| {
        json!({
            "brokerName": broker_name(span.shard), "readQueueNums": found.listed_on(span.shard), "writeQueueNums": span.slots,
            "perm": READ_AND_WRITE, "topicSysFlag": 0,
        })
    };
    let mut route = json!({
        "brokerDatas": spans.iter().map(|span| broker(state, span.shard, ours)).collect::<Value>(),
        // The Go client 2.1.2 reverses this list. The others sort it, or follow `orderTopicConf`.
        "queueDatas": spans.iter().rev().map(queues).collect::<Value>(),
        "filterServerTable": {},
    });
    if spans.len() > 1 {
        route["orderTopicConf"] = queue_order(&found.placement).into();
    }
    Ok(route)
}

fn look_up(state: &State, frame: &Frame, ours: &str) -> Result<Reply> {
    let shards = || 0..state.shards().len() as ShardNumber;
    Ok(Reply::json(&match frame.code {
        code::ROUTE => route(state, frame.fields.text("topic")?, ours)?,
        code::CLUSTER => json!({
            "brokerAddrTable": shards().map(|shard| (broker_name(shard), broker(state, shard, ours))).collect::<Value>(),
            "clusterAddrTable": {CLUSTER: shards().map(broker_name).collect::<Value>()},
        }),
        _ => json!({"topicList": state.topic_names()}),
    }))
}

fn own_address(context: &Context, caller: &Caller) -> String {
    context.options.advertise.clone().unwrap_or_else(|| {
        std::net::SocketAddr::new(caller.dialled.ip().to_canonical(), caller.dialled.port()).to_string()
    })
}

pub(super) fn answer(call: &mut Call<'_>) -> Result<()> {
    let (frame, ours) = (call.frame, own_address(&call.session.context, &call.session.caller));
    if frame.code == code::LIST_TOPICS {
        call.rights.admin()?;
    }
    call.turn(|turn| look_up(turn.state(), frame, &ours))
}

/// Answers from what this replica has applied, if that knows the topic. Anything else waits for a leader.
pub fn route_without_leader(context: &Context, caller: &Caller, frame: &Frame, responder: Responder) {
    let is_declared = |topic| !crate::model::names::is_system_topic(topic);
    if frame.code == code::ROUTE
        && frame.fields.get("topic").is_some_and(is_declared)
        && let Ok(reply) = context.broker.applied(|state| look_up(state, frame, &own_address(context, caller)))
    {
        respond(responder, frame.code, Ok(reply));
    }
}
