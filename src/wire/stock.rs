//! What Apache RocketMQ's clients put in frames: request codes, statuses and two binary layouts.

use std::net::SocketAddrV4;

use bytes::{Buf, BufMut, Bytes};

use crate::model::{Message, MessageId, Position, Properties, QueueNumber, Refusal, Stored, limits};

/// Request codes.
pub mod code {
    pub const SEND: i16 = 10;
    pub const PULL: i16 = 11;
    pub const QUERY_MESSAGES: i16 = 12;
    pub const QUERY_PROGRESS: i16 = 14;
    pub const COMMIT: i16 = 15;
    pub const UPDATE_TOPIC: i16 = 17;
    pub const RUNTIME_INFO: i16 = 28;
    pub const OFFSET_AT_TIME: i16 = 29;
    pub const MAX_OFFSET: i16 = 30;
    pub const MIN_OFFSET: i16 = 31;
    pub const EARLIEST_TIME: i16 = 32;
    pub const HEARTBEAT: i16 = 34;
    pub const UNREGISTER: i16 = 35;
    pub const SEND_BACK: i16 = 36;
    pub const END_TRANSACTION: i16 = 37;
    pub const LIST_MEMBERS: i16 = 38;
    /// From broker to client.
    pub const MEMBERS_CHANGED: i16 = 40;
    pub const LOCK: i16 = 41;
    pub const UNLOCK: i16 = 42;
    pub const CHECK_FILTER: i16 = 46;
    pub const PUT_SETTING: i16 = 100;
    pub const GET_SETTING: i16 = 101;
    pub const ROUTE: i16 = 105;
    pub const CLUSTER: i16 = 106;
    pub const TOPIC_STATUS: i16 = 202;
    pub const GROUP_CONNECTIONS: i16 = 203;
    pub const LIST_TOPICS: i16 = 206;
    pub const GROUP_PROGRESS: i16 = 208;
    pub const RESET: i16 = 222;
    pub const GROUPS_OF_TOPIC: i16 = 300;
    /// Like [`SEND`], with one-letter field names.
    pub const SEND_SHORT: i16 = 310;
    pub const SEND_BATCH: i16 = 320;
    pub const TOPIC_CONFIG: i16 = 351;
    pub const LITE_PULL: i16 = 361;
    /// Our own, from a replica: a copy of a send that it is about to repeat, to see whether that is stored already.
    pub const REVIEW_SEND: i16 = 19_999;
}

/// Reply codes.
pub mod status {
    pub const SUCCESS: i16 = 0;
    pub const ERROR: i16 = 1;
    pub const BUSY: i16 = 2;
    pub const UNSUPPORTED: i16 = 3;
    pub const ILLEGAL_MESSAGE: i16 = 13;
    pub const UNAVAILABLE: i16 = 14;
    pub const NO_PERMISSION: i16 = 16;
    pub const NO_TOPIC: i16 = 17;
    pub const PULL_NOTHING_NEW: i16 = 19;
    pub const PULL_NOTHING_MATCHED: i16 = 20;
    pub const PULL_MOVED: i16 = 21;
    pub const NOT_FOUND: i16 = 22;
    pub const NO_GROUP: i16 = 26;
    pub const GROUP_OFFLINE: i16 = 206;
    pub const GO_AWAY: i16 = 1500;
}

const RECORD_MAGIC: u32 = 0xDAA3_20A7;
/// A record's size without body, topic and properties.
const RECORD_FIXED_BYTES: usize = 91;
/// The `sysFlag` bits that say a record's hosts are IPv6.
const IPV6_HOSTS: [i32; 2] = [0x10, 0x20];
/// The `sysFlag` bits that say whether and how a body is compressed.
const COMPRESSION: i32 = Message::COMPRESSED | 0x700;
/// No bytes, in zlib's format.
const DEFLATED_NOTHING: &[u8] = b"\x78\x9c\x03\x00\x00\x00\x00\x01";

/// A body and `sysFlag` that Java can read. An empty body would stop its queue for good. One that it cannot inflate
/// it would drop without a word, along with the rest of the reply.
fn readable_body(message: &Message) -> (&[u8], i32) {
    let plain = message.system_flag & !COMPRESSION;
    if message.body.is_empty() {
        (DEFLATED_NOTHING, plain | Message::COMPRESSED)
    } else {
        (&message.body, if message.is_falsely_compressed() { plain } else { message.system_flag })
    }
}

fn put_host(out: &mut Vec<u8>, host: SocketAddrV4) {
    out.put_slice(&host.ip().octets());
    out.put_u32(host.port().into());
}

/// The id by which stock clients find a message again: its broker and log position, in hex.
pub fn offset_id(host: SocketAddrV4, position: Position) -> MessageId {
    let id = u128::from(host.ip().to_bits()) << 96 | u128::from(host.port()) << 64 | u128::from(position);
    MessageId(id)
}

/// Appends one message to a pull reply. `queue` counts within the shard.
pub fn encode_record(out: &mut Vec<u8>, topic: &str, queue: QueueNumber, host: SocketAddrV4, stored: &Stored) {
    let message = &stored.message;
    let (properties, (body, system_flag)) = (message.properties.encoded(), readable_body(message));
    out.put_u32((RECORD_FIXED_BYTES + body.len() + topic.len() + properties.len()) as u32);
    out.put_u32(RECORD_MAGIC);
    out.put_u32(crc32fast::hash(body) & 0x7fff_ffff);
    out.put_u32(queue.into());
    out.put_i32(message.flag);
    out.put_u64(stored.offset);
    out.put_u64(stored.position);
    out.put_i32(system_flag & !(IPV6_HOSTS[0] | IPV6_HOSTS[1]));
    out.put_u64(message.born_at);
    // The producer's address is not kept.
    out.put_u64(0);
    out.put_u64(stored.stored_at);
    put_host(out, host);
    out.put_u32(message.failures);
    out.put_u64(0);
    out.put_u32(body.len() as u32);
    out.put_slice(body);
    out.put_u8(topic.len() as u8);
    out.put_slice(topic.as_bytes());
    out.put_u16(properties.len() as u16);
    out.put_slice(properties);
}

/// Gives the record that begins at `start` and ends `out` one more property. `properties` are those that it has.
pub fn append_property(
    out: &mut Vec<u8>,
    start: usize,
    properties: &Properties,
    name: &str,
    value: impl std::fmt::Display,
) {
    use std::io::Write;
    let length_at = out.len() - properties.encoded().len() - 2;
    let separator = if properties.encoded().last().is_none_or(|last| *last == 2) { "" } else { "\u{2}" };
    write!(out, "{separator}{name}\u{1}{value}\u{2}").expect("a vector takes any bytes");
    let (size, length) = ((out.len() - start) as u32, (out.len() - length_at - 2) as u16);
    out[start..][..4].copy_from_slice(&size.to_be_bytes());
    out[length_at..][..2].copy_from_slice(&length.to_be_bytes());
}

fn take(bytes: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= bytes.len()).then(|| bytes.split_to(length))
}

/// Takes one message off the front of a pull reply. `None` at the end, or if the rest is malformed.
pub fn decode_record(reply: &mut Bytes) -> Option<Stored> {
    let size = reply.try_get_u32().ok()? as usize;
    let mut record = take(reply, size.checked_sub(4)?).filter(|record| record.len() + 4 >= RECORD_FIXED_BYTES)?;
    record.advance(12);
    let (flag, offset, position, system_flag) =
        (record.get_i32(), record.get_u64(), record.get_u64(), record.get_i32());
    let [born_host, store_host] = IPV6_HOSTS.map(|bit| if system_flag & bit == 0 { 8 } else { 20 });
    let born_at = record.get_u64();
    take(&mut record, born_host)?;
    let stored_at = record.try_get_u64().ok()?;
    take(&mut record, store_host)?;
    let failures = record.try_get_u32().ok()?;
    take(&mut record, 8)?;
    let body = record.try_get_u32().ok().and_then(|length| take(&mut record, length as usize))?;
    record.try_get_u8().ok().and_then(|length| take(&mut record, length.into()))?;
    let properties = record.try_get_u16().ok().and_then(|length| take(&mut record, length.into()))?;
    let message =
        Message { body, properties: Properties::from_encoded(properties), born_at, flag, system_flag, failures };
    Some(Stored { offset, position, stored_at, message })
}

/// Appends one message to the body of a batch send.
pub fn encode_batch_item(out: &mut Vec<u8>, message: &Message) {
    let properties = message.properties.encoded();
    out.put_u32((22 + message.body.len() + properties.len()) as u32);
    out.put_u64(0);
    out.put_i32(message.flag);
    out.put_u32(message.body.len() as u32);
    out.put_slice(&message.body);
    out.put_u16(properties.len() as u16);
    out.put_slice(properties);
}

/// Reads the body of a batch send. What items do not say comes from `shared`.
pub fn decode_batch(mut batch: Bytes, shared: &Message) -> Result<Vec<Message>, Refusal> {
    let mut messages = Vec::new();
    while !batch.is_empty() {
        let mut item = || {
            take(&mut batch, 12)?;
            let flag = batch.try_get_i32().ok()?;
            let body = batch.try_get_u32().ok().and_then(|length| take(&mut batch, length as usize))?;
            let properties = batch.try_get_u16().ok().and_then(|length| take(&mut batch, length.into()))?;
            Some(Message { body, properties: Properties::from_encoded(properties), flag, ..*shared })
        };
        let malformed = || Refusal::invalid(format!("message {} of the batch is cut short", messages.len() + 1));
        messages.push(item().ok_or_else(malformed)?);
        Refusal::past_limit("messages in a batch", messages.len(), limits::BATCH_MESSAGES)?;
    }
    Ok(messages)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn message((body, properties, flag): (Vec<u8>, Vec<u8>, i32)) -> Message {
        Message {
            body: body.into(),
            properties: Properties::from_encoded(properties.into()),
            flag,
            ..Message::default()
        }
    }

    fn delivered(body: &[u8], system_flag: i32) -> Message {
        let message = Message { body: Bytes::copy_from_slice(body), system_flag, ..Message::default() };
        let (mut reply, stored) = (Vec::new(), Stored { offset: 0, position: 0, stored_at: 0, message });
        encode_record(&mut reply, "orders", 0, "127.0.0.1:9876".parse().unwrap(), &stored);
        decode_record(&mut reply.into()).unwrap().message
    }

    #[test]
    fn an_empty_body_is_delivered_compressed() {
        for system_flag in [0, 0x001, 0x201] {
            let message = delivered(b"", system_flag);
            assert!(!message.body.is_empty() && message.plain_body().unwrap().is_empty());
        }
    }

    #[test]
    fn a_body_that_is_wrongly_marked_as_compressed_is_delivered_as_plain_bytes() {
        let mut packed = Vec::new();
        let mut packer = flate2::read::ZlibEncoder::new(&[7; 9_000][..], flate2::Compression::default());
        std::io::copy(&mut packer, &mut packed).unwrap();
        assert_eq!(delivered(&packed, 0x301).system_flag, 0x301);
        let plain = &b"plain text"[..];
        for (body, flag) in [(plain, 1), (plain, 0x101), (plain, 0x201), (&packed, 0x701)] {
            let message = delivered(body, flag);
            assert_eq!((&message.body[..], message.system_flag), (body, 0));
        }
    }

    proptest! {
        #[test]
        fn a_batch_is_read_whole_or_refused(items: Vec<(Vec<u8>, Vec<u8>, i32)>, cut in 1usize..22) {
            let messages: Vec<_> = items.into_iter().map(message).collect();
            let mut batch = Vec::new();
            messages.iter().for_each(|message| encode_batch_item(&mut batch, message));
            let batch = Bytes::from(batch);
            prop_assert_eq!(decode_batch(batch.clone(), &Message::default()), Ok(messages));
            if !batch.is_empty() {
                prop_assert!(decode_batch(batch.slice(..batch.len() - cut), &Message::default()).is_err());
            }
        }

        #[test]
        fn a_record_comes_back_as_written(item: (Vec<u8>, Vec<u8>, i32), offset: u64, position: u64) {
            prop_assume!(!item.0.is_empty());
            let stored = Stored { offset, position, stored_at: 7, message: message(item) };
            let mut reply = Vec::new();
            encode_record(&mut reply, "orders", 3, "127.0.0.1:9876".parse().unwrap(), &stored);
            let mut reply = Bytes::from(reply);
            prop_assert_eq!(decode_record(&mut reply), Some(stored));
            prop_assert!(reply.is_empty());
        }
    }
}
