//! Sends.

use std::fmt::Display;

use super::{Call, Reply, Result, respond};
use crate::{
    fields,
    model::{Message, MessageId, Properties, QueueNumber, Refusal, limits, names, properties},
    server::remoting::Way,
    shard::{Producer, SLOW_ANSWER, StockSend, Turn, gap_keys},
    wire::{
        Frame,
        stock::{code, decode_batch, offset_id},
    },
};

/// A review has this field if the client has been refused an earlier send with the same key.
const BEHIND_REFUSAL: &str = "behindRefusal";

#[derive(Default)]
struct Header<'a> {
    producer_group: &'a [u8],
    topic: &'a str,
    /// `None` if the client leaves the choice to the broker.
    queue: Option<QueueNumber>,
    max_retries: Option<u32>,
    batch: bool,
    message: Message,
}

fn number<T: std::str::FromStr>(name: &[u8], value: &[u8]) -> Result<T> {
    let parsed = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| Refusal::invalid(format!("the field {} is not a number in range", name.escape_ascii())))
}

/// Reads both the long field names and the one-letter ones.
fn header(frame: &Frame) -> Result<Header<'_>> {
    let mut header =
        Header { message: Message { body: frame.body.clone(), ..Message::default() }, ..Header::default() };
    for (name, value) in frame.fields.iter() {
        match name {
            b"a" | b"producerGroup" => header.producer_group = value,
            b"b" | b"topic" => header.topic = str::from_utf8(value).unwrap_or_default(),
            b"e" | b"queueId" if !value.starts_with(b"-") => header.queue = Some(number(name, value)?),
            b"f" | b"sysFlag" => header.message.system_flag = number(name, value)?,
            b"g" | b"bornTimestamp" => header.message.born_at = number(name, value)?,
            b"h" | b"flag" => header.message.flag = number(name, value)?,
            b"i" | b"properties" => header.message.properties = Properties::from_encoded(frame.fields.share(value)),
            b"j" | b"reconsumeTimes" => header.message.failures = number(name, value)?,
            b"l" | b"maxReconsumeTimes" => header.max_retries = number(name, value).ok(),
            b"m" | b"batch" => header.batch = value == b"true" || value == b"1",
            _ => {}
        }
    }
    Ok(header)
}

/// The request's number at the client's own replica, which is the same when that repeats it.
fn request_number(call: &Call<'_>) -> i32 {
    let responder = call.responder.as_ref().expect("the request is not answered yet");
    let is_numbered = call.session.caller.way == Way::Relayed || call.frame.code == code::REVIEW_SEND;
    if is_numbered { call.frame.opaque } else { responder.number as i32 }
}

fn decode(header: &Header<'_>) -> Result<Vec<(QueueNumber, Message)>> {
    let (queue, shared) = (header.queue.unwrap_or(0), Message { failures: 0, ..header.message.clone() });
    Ok(match header.batch {
        true => decode_batch(shared.body.clone(), &shared)?.into_iter().map(|message| (queue, message)).collect(),
        false => vec![(queue, shared)],
    })
}

/// The [`gap_keys`] of a send. One that is malformed has none.
pub fn keys_of(send: &Frame) -> Vec<u64> {
    let keys = |header: Header<'_>| {
        Ok(gap_keys((header.topic, header.producer_group), send.is_one_way_for_client(), &decode(&header)?).collect())
    };
    header(send).and_then(keys).unwrap_or_default()
}

/// The request that shows the leader a send before it is repeated.
pub fn review_of(send: &Frame, number: u64, is_behind_refusal: bool) -> Frame {
    let fields = if is_behind_refusal { send.fields.with(BEHIND_REFUSAL, "true") } else { send.fields.clone() };
    Frame { code: code::REVIEW_SEND, opaque: number as i32, fields, ..send.clone() }.one_way()
}

/// The messages of a send. Each gets an id if it lacks one, the same on a resend, so that it is stored once.
fn messages(call: &Call<'_>, header: &Header<'_>) -> Result<Vec<(QueueNumber, Message)>> {
    let mut messages = decode(header)?;
    for (at, (_, message)) in messages.iter_mut().enumerate().filter(|(_, (_, message))| message.id().is_none()) {
        let request = || format!("{} {} {}", call.session.caller.address, header.message.born_at, request_number(call));
        let source = format!("{} {at}", header.message.id().map_or_else(request, Into::into));
        let id = MessageId(xxhash_rust::xxh3::xxh3_128(source.as_bytes())).to_string();
        message.properties = message.properties.with(&[(properties::ID, &id)]);
    }
    if messages.is_empty() { Err(Refusal::invalid("a batch needs at least one message")) } else { Ok(messages) }
}

fn check_inflated(messages: &[(QueueNumber, Message)]) -> Result<()> {
    let mut inflated = 0;
    messages.iter().try_for_each(|(_, message)| {
        inflated += message.inflated_size()?;
        Refusal::past_limit("bytes in a send once it is inflated", inflated, limits::FRAME_BYTES)
    })
}

fn stock_send<'a>(call: &Call<'_>, header: &Header<'a>) -> Result<StockSend<'a>> {
    call.rights.send(header.topic)?;
    let (address, one_way) = (call.session.caller.address, call.frame.is_one_way_for_client());
    let (producer, messages) = (Producer { address, group: header.producer_group, one_way }, messages(call, header)?);
    Ok(StockSend { topic: header.topic, producer, request: request_number(call), messages, checked: Ok(()) })
}

pub(super) fn review(call: &mut Call<'_>) -> Result<()> {
    let send = stock_send(call, &header(call.frame)?)?;
    let sending = &mut call.session.stock.sending;
    call.session.fetch = call.session.leadership.try_tell(|turn| {
        sending.begin(turn, send.producer.address);
        turn.stock_review_send(send, call.frame.fields.get(BEHIND_REFUSAL).is_some(), &mut sending.gaps)
    });
    if call.session.fetch.is_none() {
        respond(call.responder(), call.frame.code, Ok(Reply::default()));
    }
    Ok(())
}

pub(super) fn send(call: &mut Call<'_>) -> Result<()> {
    let header = header(call.frame)?;
    let host = call.store_host();
    if let Some(group) = names::retry_group(header.topic) {
        return super::hand_back::send_to_retry(call, group, header.message, header.max_retries);
    }
    let (send, number, address) = (stock_send(call, &header)?, header.queue.unwrap_or(0), call.session.caller.address);
    let send = StockSend { checked: check_inflated(&send.messages), ..send };
    let (responder, code, leadership) = (call.responder(), call.frame.code, call.session.leadership.clone());
    let sending = &mut call.session.stock.sending;
    let decide = |turn: &mut Turn<'_>| {
        sending.begin(turn, address);
        let first = turn.state().first_queue(send.topic).unwrap_or(0);
        let stored = turn.stock_send_without_gap(send, &mut sending.gaps);
        (stored.map(|places| (places, first)), turn.store_time(), turn.skew())
    };
    call.session.fetch = call.session.leadership.decide(decide, move |(stored, taken_at, skew)| {
        if skew.to_shard(leadership.broker().wall_clock()) >= taken_at + SLOW_ANSWER {
            leadership.tell(|turn| turn.answered_slowly(taken_at));
        }
        let reply = stored.map(|(places, first)| {
            let position = |(queue, offset)| leadership.position_of(queue, offset);
            let ids = std::fmt::from_fn(|out| {
                places.iter().enumerate().try_for_each(|(at, place)| {
                    out.write_str(if at == 0 { "" } else { "," })?;
                    offset_id(host, place.and_then(position).unwrap_or(0)).fmt(out)
                })
            });
            let (number, offset) = places[0].map_or((number, 0), |(queue, offset)| (queue.number - first, offset));
            Reply::of(fields!["msgId" => ids, "queueId" => number, "queueOffset" => offset])
        });
        respond(responder, code, reply);
    });
    Ok(())
}

/// A producer that shuts down in good order is waiting for no answer.
pub(super) fn unregister(call: &mut Call<'_>) {
    if call.frame.fields.get("producerGroup").is_some_and(|group| !group.is_empty()) {
        call.session.stock.sending.unregistered();
    }
}
