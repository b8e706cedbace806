//! A message's properties, kept in RocketMQ's encoding so that they pass through untouched.

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::{Refusal, names::quoted};

/// The key that orders a message, as RocketMQ 5 names it.
pub const KEY: &str = "__SHARDINGKEY";
/// The same, as the Go Remoting client names it.
pub const GO_KEY: &str = "SHARDING_KEY";
pub const TAG: &str = "TAGS";
/// Search words, separated by spaces. They have no bearing on order.
pub const SEARCH_KEYS: &str = "KEYS";
/// The id that the producer gave the message.
pub const ID: &str = "UNIQ_KEY";
/// A delay level, from 1.
pub const DELAY_LEVEL: &str = "DELAY";
/// When a delayed message is due, in milliseconds since the Unix epoch.
pub const DELIVER_AT: &str = "TIMER_DELIVER_MS";
/// The ways in which stock clients ask for a delay: by level, by length in seconds or milliseconds, and by time.
pub const DELAYS: [&str; 5] = [DELAY_LEVEL, "TIMER_DELAY_SEC", "TIMER_DELAY_MS", DELIVER_AT, "__STARTDELIVERTIME"];
/// These ask for kinds of message that the broker refuses.
pub const TRANSACTION: &str = "TRAN_MSG";
pub const REPLY_TO: &str = "REPLY_TO_CLIENT";
/// The host of a gRPC producer.
pub const BORN_HOST: &str = "__BORNHOST";
/// On a gRPC message without a message group, which is ordered against no other.
pub const UNORDERED: &str = "ORDERLY_UNORDERED";
/// On a delivery to an orderly Java listener: where the message is stored. The client copies it when it gives up.
pub const PLACE: &str = "ORDERLY_PLACE";
/// W3C trace context.
pub const TRACE_PARENT: &str = "traceparent";
pub const TRACE_STATE: &str = "tracestate";
/// On a retried or dead-lettered copy: where the original is.
pub const ORIGIN_TOPIC: &str = "RETRY_TOPIC";
/// Tells the original's topic from a later one of the same name.
pub const ORIGIN_TOPIC_ID: &str = "ORDERLY_TOPIC_ID";
pub const ORIGIN_QUEUE: &str = "ORDERLY_QUEUE";
/// On a dead letter without a key, from a topic with slots.
pub const ORIGIN_SLOT: &str = "ORDERLY_SLOT";
pub const ORIGIN_OFFSET: &str = "ORDERLY_OFFSET";
pub const ORIGIN_ID: &str = "ORIGIN_MESSAGE_ID";
/// On a retried or dead-lettered copy: the last error.
pub const ERROR: &str = "ORDERLY_ERROR";
/// On a retried copy: when it is due.
pub const DUE: &str = "ORDERLY_DUE";

/// Whether a property steers the broker, and so is not an application's to set.
pub fn is_reserved(name: &str) -> bool {
    [KEY, GO_KEY, TAG, ID, TRANSACTION, REPLY_TO, UNORDERED].contains(&name) || DELAYS.contains(&name)
}

const AFTER_NAME: u8 = 1;
const AFTER_VALUE: u8 = 2;

/// Named text values: `name 0x01 value 0x02`, repeated.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Properties(Bytes);

impl Properties {
    pub fn from_encoded(bytes: Bytes) -> Self {
        Self(bytes)
    }

    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    /// Refuses an empty name, and the two separator characters anywhere.
    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, Refusal> {
        let mut encoded = Vec::with_capacity(128);
        for (name, value) in pairs {
            if name.is_empty() || name.bytes().chain(value.bytes()).any(is_separator) {
                return Err(Refusal::invalid(format!(
                    "property {} has an empty name or holds U+0001 or U+0002; remove them",
                    quoted(name)
                )));
            }
            put(&mut encoded, name.as_bytes(), value.as_bytes());
        }
        Ok(Self(encoded.into()))
    }

    pub fn raw_pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            while !rest.is_empty() {
                let end = memchr::memchr(AFTER_VALUE, rest).unwrap_or(rest.len());
                let pair = &rest[..end];
                rest = rest.get(end + 1..).unwrap_or_default();
                if let Some(at) = pair.iter().position(|&byte| byte == AFTER_NAME) {
                    return Some((&pair[..at], &pair[at + 1..]));
                }
            }
            None
        })
    }

    /// The pairs that are valid UTF-8.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.raw_pairs().filter_map(|(name, value)| Some((str::from_utf8(name).ok()?, str::from_utf8(value).ok()?)))
    }

    /// An empty value counts as absent, as it does for stock clients. Of two values, the first counts.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.raw_pairs().find(|(found, value)| *found == name.as_bytes() && !value.is_empty())?;
        str::from_utf8(value).ok()
    }

    /// The key that orders the message.
    pub fn key(&self) -> Option<&str> {
        self.get(KEY).or_else(|| self.get(GO_KEY))
    }

    pub fn parsed<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    /// A copy with each of `changes` set, or removed if its value is empty. Separators become spaces.
    pub fn with(&self, changes: &[(&str, &str)]) -> Self {
        let mut encoded = Vec::with_capacity(self.0.len() + 64);
        for (name, value) in self.raw_pairs() {
            if !changes.iter().any(|(changed, _)| changed.as_bytes() == name) {
                put(&mut encoded, name, value);
            }
        }
        for (name, value) in changes.iter().filter(|(_, value)| !value.is_empty()) {
            put(&mut encoded, name.as_bytes(), value.replace(['\u{1}', '\u{2}'], " ").as_bytes());
        }
        Self(encoded.into())
    }
}

fn is_separator(byte: u8) -> bool {
    byte == AFTER_NAME || byte == AFTER_VALUE
}

fn put(encoded: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    encoded.put_slice(name);
    encoded.put_u8(AFTER_NAME);
    encoded.put_slice(value);
    encoded.put_u8(AFTER_VALUE);
}

impl std::fmt::Debug for Properties {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn pairs_come_back_as_given(pairs in prop::collection::vec(("[^\u{1}\u{2}]{1,8}", "[^\u{1}\u{2}]{0,8}"), 0..6)) {
            let pairs: Vec<_> = pairs.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
            let properties = Properties::from_pairs(pairs.clone()).unwrap();
            prop_assert_eq!(properties.iter().collect::<Vec<_>>(), pairs);
        }

        #[test]
        fn a_change_holds_whatever_bytes_were_there(bytes in prop::collection::vec(0u8..4, 0..40)) {
            let changed = Properties::from_encoded(bytes.into()).with(&[("a", "b\u{2}c")]);
            prop_assert_eq!(changed.get("a"), Some("b c"));
        }
    }
}
