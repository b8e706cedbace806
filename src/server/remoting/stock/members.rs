//! Heartbeats, the list of a group's members, and queue locks.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Call, Reply, Result, queue};
use crate::{
    model::{QueueNumber, Refusal, Start, TagFilter, limits},
    shard::{Library, StockConsumer, Turn},
    wire::{Frame, stock::code},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heartbeat {
    #[serde(rename = "clientID")]
    client_id: String,
    consumer_data_set: Option<Vec<ConsumerData>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConsumerData {
    group_name: String,
    /// A name, or from the C++ client an ordinal.
    #[serde(default)]
    message_model: Value,
    #[serde(default)]
    consume_type: Value,
    #[serde(default)]
    consume_from_where: Value,
    subscription_data_set: Option<Vec<SubscriptionData>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SubscriptionData {
    topic: String,
    sub_string: Option<String>,
    expression_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LockRequest {
    consumer_group: String,
    client_id: String,
    mq_set: Option<Vec<MessageQueue>>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct MessageQueue {
    broker_name: String,
    queue_id: QueueNumber,
    topic: String,
}

impl ConsumerData {
    fn into_consumer(self, frame: &Frame) -> Result<StockConsumer> {
        let is = |value: &Value, name: &str, ordinal: u8| value == name || value == ordinal;
        let pulls = is(&self.consume_type, "CONSUME_ACTIVELY", 0);
        let start = match &self.consume_from_where {
            // Java 4's lite pull consumer claims the last offset, whatever it is set to.
            _ if pulls => None,
            from if is(from, "CONSUME_FROM_FIRST_OFFSET", 4) => Some(Start::Earliest),
            from if is(from, "CONSUME_FROM_LAST_OFFSET", 0) => Some(Start::Latest),
            _ => None,
        };
        let mut subscriptions = std::collections::BTreeMap::new();
        for SubscriptionData { topic, sub_string, expression_type } in self.subscription_data_set.unwrap_or_default() {
            // The Go client claims a tag filter in every pull, so only the heartbeat shows that it is none.
            if expression_type.is_some_and(|kind| !matches!(kind.as_str(), "" | "TAG")) {
                return Err(super::only_tags());
            }
            subscriptions.insert(topic, TagFilter::parse(&sub_string.unwrap_or_default())?);
        }
        Ok(StockConsumer {
            group: self.group_name,
            broadcasting: is(&self.message_model, "BROADCASTING", 0),
            start,
            library: Library { language: frame.language, version: frame.version, pulls },
            subscriptions,
        })
    }
}

pub(super) fn heartbeat(call: &mut Call<'_>) -> Result<()> {
    let Heartbeat { client_id, consumer_data_set } = call.body()?;
    let (address, frame, rights) = (call.session.caller.address, call.frame, call.rights);
    let consumers = consumer_data_set.unwrap_or_default();
    Refusal::past_limit("groups in a heartbeat", consumers.len(), limits::TOPICS_PER_GROUP)?;
    consumers.iter().for_each(|consumer| call.speaks_for(&consumer.group_name));
    call.turn(|turn| {
        let join = |consumer: ConsumerData| {
            let consumer = consumer.into_consumer(frame)?;
            rights.group(&consumer.group)?;
            consumer.subscriptions.keys().try_for_each(|topic| rights.consume(&consumer.group, topic))?;
            turn.stock_heartbeat(&client_id, address, consumer)
        };
        // One group's refusal does not keep the client's other groups out.
        consumers.into_iter().map(join).fold(Ok(()), Result::and).map(|()| Reply::default())
    })
}

pub(super) fn unregister(call: &mut Call<'_>) -> Result<()> {
    let (group, address) =
        (call.frame.fields.get("consumerGroup").filter(|group| !group.is_empty()), call.session.caller.address);
    group.map(|group| call.rights.group(group)).transpose()?;
    call.turn(|turn| {
        group.into_iter().for_each(|group| turn.stock_unregister(group, address));
        Ok(Reply::default())
    })
}

pub(super) fn list(call: &mut Call<'_>) -> Result<()> {
    let (group, address) = (call.frame.fields.text("consumerGroup")?, call.session.caller.address);
    call.rights.group(group)?;
    call.speaks_for(group);
    call.turn(|turn| Ok(Reply::json(&json!({"consumerIdList": turn.stock_peers(group, address)?}))))
}

pub(super) fn lock_or_unlock(call: &mut Call<'_>) -> Result<()> {
    let LockRequest { consumer_group: group, client_id, mq_set } = call.body()?;
    let (named, address, language) = (mq_set.unwrap_or_default(), call.session.caller.address, call.frame.language);
    call.rights.group(&group)?;
    named.iter().try_for_each(|queue| call.rights.consume(&group, &queue.topic))?;
    call.speaks_for(&group);
    // A queue that does not exist is simply not granted.
    let known = |turn: &Turn<'_>| -> (Vec<_>, Vec<_>) {
        named
            .iter()
            .filter_map(|named| Some((named.clone(), queue(turn.state(), &named.topic, named.queue_id).ok()?)))
            .unzip()
    };
    if call.frame.code == code::UNLOCK {
        let one_way = call.frame.reply_to().one_way;
        return call.turn(|turn| {
            turn.stock_unlock(&group, &client_id, address, language, one_way, &known(turn).1).map(|()| Reply::default())
        });
    }
    let (reign, (sender, locked)) = (call.session.reign.clone(), tokio::sync::oneshot::channel());
    let lock = |turn: &mut Turn<'_>| {
        let (named, queues) = known(turn);
        let granted = turn.stock_lock(&group, &client_id, address, language, &queues)?;
        let granted: Vec<_> =
            named.into_iter().zip(granted).filter_map(|(queue, granted)| granted.then_some(queue)).collect();
        Ok(Reply::json(&json!({"lockOKMQSet": granted})))
    };
    reign.decide(lock, |reply| drop(sender.send(reply)));
    call.later(async move {
        reign.confirm().await;
        crate::broker::or_never(locked).await
    })
}
