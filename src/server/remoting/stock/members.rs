//! Heartbeats, the list of a group's members, and queue locks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Call, Reply, Result, queue};
use crate::{
    model::{QueueNumber, Refusal, RefusalKind::Busy, Start, TagFilter, limits},
    shard::{Library, StockCaller, StockConsumer, Turn},
    wire::stock::code,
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
    fn into_consumer(self, client_id: &str, caller: StockCaller) -> Result<StockConsumer> {
        let is = |value: &Value, name: &str, ordinal: u8| value == name || value == ordinal;
        let pulls = is(&self.consume_type, "CONSUME_ACTIVELY", 0);
        let start = match &self.consume_from_where {
            // Java 4's lite pull consumer claims the last offset, whatever it is set to.
            _ if pulls => None,
            from if is(from, "CONSUME_FROM_FIRST_OFFSET", 4) => Some(Start::Earliest),
            from if is(from, "CONSUME_FROM_TIMESTAMP", 5) => None,
            // Clients take the deprecated values for the last offset.
            _ => Some(Start::Latest),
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
            client_id: client_id.into(),
            broadcasting: is(&self.message_model, "BROADCASTING", 0),
            start,
            caller: StockCaller { library: Library { pulls, ..caller.library }, ..caller },
            subscriptions,
        })
    }
}

pub(super) fn heartbeat(call: &mut Call<'_>) -> Result<()> {
    let Heartbeat { client_id, consumer_data_set } = call.body()?;
    let (caller, rights, leadership, others) =
        (call.caller(), call.rights, call.session.leadership.clone(), call.other_shards());
    let consumers = consumer_data_set.unwrap_or_default();
    Refusal::past_limit("groups in a heartbeat", consumers.len(), limits::TOPICS_PER_GROUP)?;
    consumers.iter().for_each(|consumer| call.speaks_for(&consumer.group_name));
    // One group's refusal does not keep the client's other groups out.
    let answers = leadership.ask(|turn| {
        let join = |data: ConsumerData| {
            let group = data.group_name.clone();
            let joined = rights.group(&group).and_then(|()| {
                let consumer = data.into_consumer(&client_id, caller).and_then(|consumer| {
                    consumer.subscriptions.keys().try_for_each(|topic| rights.consume(&group, topic)).map(|()| consumer)
                });
                let consumer =
                    consumer.map_err(|refusal| turn.stock_refuse(&group, &client_id, caller.address, refusal))?;
                turn.stock_heartbeat(consumer)
            });
            (group, joined)
        };
        consumers.into_iter().map(join).collect::<Vec<_>>()
    });
    call.later(async move {
        let settle = async |(group, joined): (String, Result<()>)| match joined {
            Err(Refusal { kind: Busy, .. }) if others.agree_for(&group, caller.address).await? => {
                leadership.ask(|turn| turn.stock_reconsider(&group, caller.address)).await
            }
            joined => joined,
        };
        let answers = futures_util::future::join_all(answers.await.into_iter().map(settle)).await;
        answers.into_iter().collect::<Result<()>>().map(|()| Reply::default())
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
    let (group, leadership, others) = (group.to_owned(), call.session.leadership.clone(), call.other_shards());
    let peers = move |turn: &mut Turn<'_>, group: &str| {
        Reply::json(&BTreeMap::from([("consumerIdList", turn.stock_peers(group, address))]))
    };
    call.later(async move {
        // A list costs time for each member, and all members ask together, so it waits for a round.
        let list = |turn: &mut Turn<'_>| (peers(turn, &group), turn.stock_unagreed(&group, address).is_some());
        let (reply, unagreed) = leadership.ask_fetching(list).await;
        // A failure to agree is not answered with an error, which the Go client would take for an empty list. The next
        // heartbeat reports it.
        if unagreed && others.agree_for(&group, address).await.unwrap_or(false) {
            return Ok(leadership.ask_fetching(|turn| peers(turn, &group)).await);
        }
        Ok(reply)
    })
}

pub(super) fn lock_or_unlock(call: &mut Call<'_>) -> Result<()> {
    let LockRequest { consumer_group: group, client_id, mq_set } = call.body()?;
    let (named, address) = (mq_set.unwrap_or_default(), call.session.caller.address);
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
        let one_way = call.frame.is_one_way_for_client();
        return call.turn(|turn| {
            turn.stock_unlock(&group, &client_id, address, one_way, &known(turn).1);
            Ok(Reply::default())
        });
    }
    let lock = |turn: &mut Turn<'_>| {
        let (named, queues) = known(turn);
        let granted = turn.stock_lock(&group, &client_id, address, &queues);
        let granted: Vec<_> =
            named.into_iter().zip(granted).filter_map(|(queue, granted)| granted.then_some(queue)).collect();
        Ok(Reply::json(&json!({"lockOKMQSet": granted})))
    };
    match call.session.leadership.try_ask(lock) {
        Ok(locked) => return call.later(call.session.leadership.confirmed(locked)),
        Err(fetch) => call.session.fetch = Some(fetch),
    }
    Ok(())
}
