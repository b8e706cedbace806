//! Topics and groups as a broker is told of them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{KeyHash, Millis, QueueNumber, Refusal, ShardNumber, limits, names};

/// Where clients reach a shard. A list of these is indexed by shard number.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardAddress {
    /// `host:port` of the Remoting port. Empty means the address that the client already dialled.
    pub address: String,
    pub zone: Option<String>,
}

/// A run of a topic's queues on one shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub shard: ShardNumber,
    pub queues: QueueNumber,
}

/// Which shard holds which queues: spans in rising order of shard, which number the queues in turn.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement(pub Vec<Span>);

impl Placement {
    pub fn queues(&self) -> QueueNumber {
        self.0.iter().fold(0, |sum, span| sum.saturating_add(span.queues))
    }

    pub fn ranges(&self) -> impl Iterator<Item = (ShardNumber, Range<QueueNumber>)> {
        self.0.iter().scan(0, |next: &mut QueueNumber, span| {
            let first = std::mem::replace(next, next.saturating_add(span.queues));
            Some((span.shard, first..*next))
        })
    }

    /// The queues on `shard`, which may be none.
    pub fn on(&self, shard: ShardNumber) -> Range<QueueNumber> {
        self.ranges().find(|(found, _)| *found == shard).map_or(0..0, |(_, queues)| queues)
    }

    pub fn shard_of(&self, queue: QueueNumber) -> Option<ShardNumber> {
        self.ranges().find(|(_, queues)| queues.contains(&queue)).map(|(shard, _)| shard)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicConfig {
    pub name: String,
    /// Fixed for the topic's life.
    pub placement: Placement,
    /// Fixed for the topic's life.
    pub key_hash: KeyHash,
    /// How long a message stays after it was stored. It stays longer while any group needs it.
    pub retention: Millis,
    pub quota: Option<Quota>,
    /// The resource that declared the topic, such as `namespace/name`. Only it may change or delete it.
    pub owner: Option<String>,
}

impl TopicConfig {
    pub const DEFAULT_RETENTION: Millis = 72 * 3_600_000;

    /// A topic with default settings and all its queues on shard 0.
    pub fn new(name: impl Into<String>, queues: QueueNumber) -> Self {
        Self {
            name: name.into(),
            placement: Placement(vec![Span { shard: 0, queues }]),
            key_hash: KeyHash::default(),
            retention: Self::DEFAULT_RETENTION,
            quota: None,
            owner: None,
        }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        names::check_topic(&self.name)?;
        let spans = &self.placement.0;
        if spans.is_empty() || spans.iter().any(|span| span.queues == 0) {
            return Err(Refusal::invalid("a topic needs at least one queue on each of its shards"));
        }
        if !spans.is_sorted_by(|left, right| left.shard < right.shard) {
            return Err(Refusal::invalid("a placement must list its shards once each, in rising order"));
        }
        Refusal::past_limit("queues in a topic", self.placement.queues().into(), limits::QUEUES_PER_TOPIC)
    }
}

/// The most that a topic may store. Each shard enforces the share that its queues make up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub bytes: u64,
    pub when_full: WhenFull,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub enum WhenFull {
    #[default]
    Refuse,
    DropOldest,
}

/// A group's unit of order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub enum Ordering {
    #[default]
    Queue,
    Key,
    None,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub enum MessageModel {
    #[default]
    Clustering,
    Broadcasting,
}

/// How the controller shares queues among members.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub enum Strategy {
    #[default]
    Sticky,
    Average,
    Circle,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub enum OnExhausted {
    #[default]
    ParkKey,
    DeadLetter,
    Block,
}

/// A place in a queue to start from or reset to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    Earliest,
    Latest,
    /// The first message stored at or after this time.
    Time(Millis),
    Offset(super::Offset),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryPolicy {
    /// Attempts after the first.
    pub max_retries: u32,
    pub initial_backoff: Millis,
    pub max_backoff: Millis,
    pub on_exhausted: OnExhausted,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_retries: 16, initial_backoff: 1_000, max_backoff: 60_000, on_exhausted: OnExhausted::default() }
    }
}

impl RetryPolicy {
    /// The wait after `failures` failed attempts. It doubles each time.
    pub fn backoff(&self, failures: u32) -> Millis {
        self.initial_backoff.saturating_mul(2u64.saturating_pow(failures.saturating_sub(1))).min(self.max_backoff)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupConfig {
    pub name: String,
    /// False for a group that the broker made on first use. Such a group takes any topic, and the
    /// mode that a stock Remoting client asks for.
    pub declared: bool,
    pub topics: Vec<String>,
    pub ordering: Ordering,
    pub message_model: MessageModel,
    /// Left out, a stock Remoting client's own setting counts, and other members start from the earliest.
    pub start_from: Option<Start>,
    pub strategy: Strategy,
    pub lease: Millis,
    /// A handler that runs for longer fails its attempt.
    pub handler_timeout: Option<Millis>,
    pub retry: RetryPolicy,
    pub paused: bool,
    /// The resource that declared the group. Only it may change or delete it.
    pub owner: Option<String>,
}

impl GroupConfig {
    /// A declared group with default settings.
    pub fn new(name: impl Into<String>, topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            name: name.into(),
            declared: true,
            topics: topics.into_iter().map(Into::into).collect(),
            ordering: Ordering::default(),
            message_model: MessageModel::default(),
            start_from: None,
            strategy: Strategy::default(),
            lease: 5_000,
            handler_timeout: None,
            retry: RetryPolicy::default(),
            paused: false,
            owner: None,
        }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        names::check_group(&self.name)?;
        Refusal::past_limit("topics in a group", self.topics.len(), limits::TOPICS_PER_GROUP)?;
        for topic in &self.topics {
            names::dead_letter_group(topic).map_or_else(|| names::check_topic(topic), names::check_group)?;
        }
        if !(limits::LEASE_MIN..=limits::LEASE_MAX).contains(&self.lease) {
            return Err(Refusal::invalid("leaseDuration must be between 1s and 10m"));
        }
        if self.retry.initial_backoff > self.retry.max_backoff || self.retry.max_backoff > limits::HOLD_MAX {
            return Err(Refusal::invalid("retry.maxBackoff must be between retry.initialBackoff and 24h"));
        }
        if self.handler_timeout.is_some_and(|timeout| !(1..=limits::HOLD_MAX).contains(&timeout)) {
            return Err(Refusal::invalid("handlerTimeout must be between 1ms and 24h"));
        }
        Ok(())
    }
}
