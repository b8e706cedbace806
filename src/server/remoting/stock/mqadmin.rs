//! The requests of RocketMQ's admin tool. Each is a native admin request or a part of a report, in other words.

use serde_json::{Value, json};

use super::{Call, Reply, Result, queue, routes};
use crate::{
    fields,
    model::{
        MessageModel, Offset, Placement, QueueNumber, Refusal, RefusalKind::Unsupported, Span, Start, TopicConfig,
        limits, names,
    },
    shard::{Library, Turn, undeclared},
    wire::{
        Fields,
        admin::{DeclareTopic, Describe, DescribePage, Query, Reset},
        report::{GroupReport, MemberReport, TopicReport},
        stock::{code, encode_record, status},
    },
};

/// Where mqadmin keeps the order of a topic's queues. Ours follows from the route, so there is nothing to keep.
const QUEUE_ORDER: &str = "ORDER_TOPIC_CONFIG";
/// What mqadmin gives for a number that it was not given.
const NONE: &str = "-1";
/// mqadmin shows this as `HIGHER_VERSION`.
const UNKNOWN_VERSION: i32 = i16::MAX as i32;

pub(super) fn answer(call: &mut Call<'_>) -> Result<()> {
    call.rights.admin()?;
    let (fields, managed) = (&call.frame.fields, call.session.context.options.managed);
    match call.frame.code {
        code::UPDATE_TOPIC => call.turn(|turn| update_topic(turn, fields, managed)),
        code::GET_SETTING | code::PUT_SETTING => call.turn(|turn| queue_order(turn, fields)),
        code::TOPIC_CONFIG => call.turn(|turn| topic_config(turn, fields.text("topic")?)),
        code::TOPIC_STATUS => call.turn(|turn| topic_status(turn, fields.text("topic")?)),
        code::GROUPS_OF_TOPIC => call.turn(|turn| groups_of_topic(turn, fields.text("topic")?)),
        code::GROUP_PROGRESS => call.turn(|turn| progress(turn, fields)),
        code::GROUP_CONNECTIONS => call.turn(|turn| connections(turn, fields.text("consumerGroup")?)),
        code::RESET => call.turn(|turn| reset(turn, fields)),
        code::QUERY_MESSAGES => query(call),
        _ => runtime_info(call),
    }
}

fn topic_report(turn: &Turn<'_>, topic: &str) -> Option<TopicReport> {
    turn.describe(&Describe { topics: Some(vec![topic.into()]), groups: Some(Vec::new()) }).topics.pop()
}

fn group_report(turn: &Turn<'_>, group: &str) -> Option<GroupReport> {
    turn.describe(&Describe { topics: Some(Vec::new()), groups: Some(vec![group.into()]) }).groups.pop()
}

/// A body whose `offsetTable` is keyed by queues. That is not legal JSON, but it is what Java reads.
fn offset_table(
    turn: &Turn<'_>,
    rows: impl IntoIterator<Item = Result<(String, QueueNumber, Value)>>,
) -> Result<Reply> {
    let row = |row: Result<(String, QueueNumber, Value)>| {
        let (topic, queue, value) = row?;
        let (name, number) = (routes::broker_name(turn.state().shard), queue - turn.state().first_queue(&topic)?);
        Ok(format!("{}:{value}", json!({"brokerName": name, "queueId": number, "topic": topic})))
    };
    let rows = rows.into_iter().map(row).collect::<Result<Vec<_>>>()?;
    Ok(Reply { body: format!(r#"{{"offsetTable":{{{}}}}}"#, rows.join(",")).into(), ..Reply::default() })
}

/// A queue's first offset and end, and when the message before `offset` (by default, the last) was stored.
fn extent(turn: &Turn<'_>, topic: &str, number: QueueNumber, offset: Option<Offset>) -> Result<[u64; 3]> {
    let Ok(queue) = turn.state().queue_id(topic, number) else { return Ok([0; 3]) };
    let bounds = turn.bounds(queue);
    let before = offset.unwrap_or(bounds.end).checked_sub(1).filter(|before| bounds.contains(before));
    let stored_at = before.map(|before| turn.stored_at(queue, before)).transpose()?;
    Ok([bounds.start, bounds.end, stored_at.flatten().unwrap_or(0)])
}

fn update_topic(turn: &mut Turn<'_>, fields: &Fields, managed: bool) -> Result<Reply> {
    let (name, queues): (_, QueueNumber) = (fields.text("topic")?, fields.number("writeQueueNums")?);
    if fields.number("readQueueNums") != Ok(queues) || fields.number("perm") != Ok(routes::READ_AND_WRITE) {
        return Err(Unsupported.because("every queue is both read and written; give -r and -w alike, and no -p"));
    }
    let placement = Placement(vec![Span { shard: turn.state().shard, slots: queues }]);
    let config = match topic_report(turn, name) {
        Some(known) if known.slots.is_some() => {
            return Err(Unsupported.because(format!("topic {name} has slots; change spec.queues in its manifest")));
        }
        Some(known) if known.config.queues() == queues => return Ok(Reply::default()),
        // The rules refuse this, and say why.
        Some(known) => TopicConfig { placement, ..known.config },
        None if managed || turn.state().shards().len() > 1 => return Err(undeclared(name, queues)),
        None => TopicConfig::new(name, queues),
    };
    turn.declare_topic(DeclareTopic { config, replacing: None }).map(|()| Reply::default())
}

fn queue_order(turn: &Turn<'_>, fields: &Fields) -> Result<Reply> {
    if fields.text("namespace")? != QUEUE_ORDER {
        return Err(Unsupported.because("OrderlyMQ does not support the name server's key-value store"));
    }
    let order = routes::queue_order(&turn.state().route(fields.text("key")?)?.placement);
    if fields.get("value").is_some_and(|wanted| wanted != order) {
        return Err(Unsupported.because(format!("the order of this topic's queues is fixed at {order}")));
    }
    Ok(Reply::of(fields!["value" => order]))
}

fn topic_config(turn: &Turn<'_>, topic: &str) -> Result<Reply> {
    let (route, shard) = (turn.state().route(topic)?, turn.state().shard);
    let (read, write) = (route.listed_on(shard), route.placement.on(shard).len());
    Ok(Reply::json(&json!({
        "topicName": topic, "readQueueNums": read, "writeQueueNums": write, "perm": routes::READ_AND_WRITE,
        "topicFilterType": "SINGLE_TAG", "topicSysFlag": 0, "order": true, "attributes": {},
    })))
}

fn topic_status(turn: &Turn<'_>, topic: &str) -> Result<Reply> {
    let row = |queue| {
        let [start, end, stored_at] = extent(turn, topic, queue, None)?;
        Ok((topic.into(), queue, json!({"minOffset": start, "maxOffset": end, "lastUpdateTimestamp": stored_at})))
    };
    offset_table(turn, turn.state().queue_numbers(topic)?.map(row))
}

fn groups_of_topic(turn: &Turn<'_>, topic: &str) -> Result<Reply> {
    let state = turn.state();
    let groups = state.topic_names().into_iter().filter_map(|name| state.group_config(names::retry_group(&name)?).ok());
    let readers = groups.filter(|group| group.topics.iter().any(|read| read == topic)).map(|group| group.name);
    Ok(Reply::json(&json!({"groupList": readers.collect::<Value>()})))
}

fn progress(turn: &Turn<'_>, fields: &Fields) -> Result<Reply> {
    let group = group_report(turn, fields.text("consumerGroup")?);
    let shared = group.filter(|group| group.config.message_model == MessageModel::Clustering);
    let only = fields.get("topic").filter(|topic| !topic.is_empty());
    let queues = shared.into_iter().flat_map(|group| group.queues);
    let rows = queues.filter(|queue| only.is_none_or(|only| only == queue.topic)).map(|queue| {
        let [_, end, stored_at] = extent(turn, &queue.topic, queue.queue, Some(queue.offset))?;
        let at = queue.offset;
        let row = json!({"brokerOffset": end, "consumerOffset": at, "pullOffset": at, "lastTimestamp": stored_at});
        Ok((queue.topic, queue.queue, row))
    });
    offset_table(turn, rows)
}

fn connections(turn: &Turn<'_>, name: &str) -> Result<Reply> {
    let Some(group) = group_report(turn, name).filter(|group| !group.members.is_empty()) else {
        return Ok(Reply::status(status::GROUP_OFFLINE));
    };
    let stock = |member: &MemberReport| turn.stock_library(name, &member.name);
    let connection = |member: &MemberReport| {
        let library = stock(member).map_or(Library { version: UNKNOWN_VERSION, ..Library::default() }, |found| found.0);
        json!({
            "clientId": member.name, "clientAddr": member.address, "language": library.language,
            "version": library.version,
        })
    };
    let subscriptions = group.members.iter().flat_map(|member| &member.subscriptions);
    let subscriptions = subscriptions.map(|each| (&each.topic, json!({"topic": each.topic, "subString": each.filter})));
    let first = group.members.iter().find_map(stock);
    Ok(Reply::json(&json!({
        "connectionSet": group.members.iter().map(connection).collect::<Value>(),
        "subscriptionTable": subscriptions.collect::<Value>(),
        "consumeType": if first.is_some_and(|(library, _)| library.pulls) { "CONSUME_ACTIVELY" } else { "CONSUME_PASSIVELY" },
        "messageModel": format!("{:?}", group.config.message_model).to_uppercase(),
        "consumeFromWhere": match group.config.start_from.or(first.map_or(Some(Start::Earliest), |(_, start)| start)) {
            Some(Start::Earliest) => "CONSUME_FROM_FIRST_OFFSET",
            Some(Start::Latest) => "CONSUME_FROM_LAST_OFFSET",
            _ => "CONSUME_FROM_TIMESTAMP",
        },
    })))
}

fn number_if_any<T: std::str::FromStr>(fields: &Fields, name: &str) -> Result<Option<T>> {
    fields.get(name).filter(|text| *text != NONE).map(|_| fields.number(name)).transpose()
}

fn reset(turn: &mut Turn<'_>, fields: &Fields) -> Result<Reply> {
    let (group, topic) = (fields.text("group")?, fields.text("topic")?);
    let to = match number_if_any(fields, "offset")? {
        Some(offset) => Start::Offset(offset),
        None if fields.get("isForce") != Some("true") => {
            return Err(Unsupported.because("a reset that only moves back is not supported; leave out -f false"));
        }
        None if fields.text("timestamp")? == NONE => Start::Latest,
        None => Start::Time(fields.number("timestamp")?),
    };
    let only = number_if_any(fields, "queueId")?.map(|number| queue(turn.state(), topic, number)).transpose()?;
    let moved =
        turn.reset(Reset { group: group.into(), topic: Some(topic.into()), queue: only.map(|only| only.queue), to })?;
    offset_table(turn, moved.into_iter().map(|moved| Ok((moved.topic, moved.queue, moved.to.into()))))
}

fn query(call: &mut Call<'_>) -> Result<()> {
    let (fields, leadership, host) = (&call.frame.fields, call.session.leadership.clone(), call.store_host());
    let (topic, wanted, most) = (fields.text("topic")?, fields.text("key")?, fields.number::<usize>("maxNum")?);
    Refusal::past_limit("messages in a query", most, limits::CALL_MESSAGES)?;
    let by_id = fields.get("_UNIQUE_KEY_QUERY") == Some("true");
    let query = Query {
        topic: topic.into(),
        id: by_id.then(|| wanted.into()),
        search_key: (!by_id).then(|| wanted.into()),
        since: fields.number("beginTimestamp").ok(),
        until: fields.number::<u64>("endTimestamp").ok().map(|end| end.saturating_add(1)),
        ..Query::default()
    };
    call.later(async move {
        let queues = leadership.ask(|turn| turn.state().queue_numbers(&query.topic)).await?;
        let (mut records, mut count) = (Vec::new(), 0);
        for (number, queue) in (0..).zip(queues) {
            let mut next = Some(0);
            while let Some(from) = next.filter(|_| count < most && records.len() < limits::REPLY_BYTES) {
                let page = leadership.query(Query { queue, from, ..query.clone() }).await?;
                for found in page.items.iter().take(most - count) {
                    encode_record(&mut records, &query.topic, number, host, &found.stored);
                    count += 1;
                }
                next = page.next;
            }
        }
        let fields = fields!["indexLastUpdateTimestamp" => 0, "indexLastUpdatePhyoffset" => 0];
        Ok(Reply { status: if count == 0 { status::NOT_FOUND } else { status::SUCCESS }, fields, body: records.into() })
    })
}

/// Rates are left to the metrics, and there are no thread pools whose queues could be reported.
fn runtime_info(call: &mut Call<'_>) -> Result<()> {
    let leadership = call.session.leadership.clone();
    call.later(async move {
        let request = Describe { topics: Some(Vec::new()), groups: Some(Vec::new()) };
        let disk = leadership.describe(&DescribePage { request, from: None }).await.disk;
        let used = disk.total_bytes.saturating_sub(disk.free_bytes) as f64 / disk.total_bytes.max(1) as f64;
        let mut table = json!({
            "brokerVersionDesc": concat!("OrderlyMQ-", env!("CARGO_PKG_VERSION")),
            "brokerActive": "true",
            "commitLogDiskRatio": used.to_string(),
            "pageCacheLockTimeMills": "0",
        });
        for pool in ["send", "pull"] {
            table[format!("{pool}ThreadPoolQueueSize")] = "0".into();
            table[format!("{pool}ThreadPoolQueueHeadWaitTimeMills")] = "0".into();
        }
        Ok(Reply::json(&json!({"table": table})))
    })
}
