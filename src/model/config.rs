//! Topics and groups as a broker is told of them.

use serde::{Deserialize, Serialize};

use super::{KeyHash, Millis, Placement, QueueNumber, Refusal, ShardNumber, SlotNumber, Span, limits, names};

/// Where clients reach a shard. A list of these is indexed by shard number.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardAddress {
    /// `host:port` of the Remoting port. Empty means the address that the client already dialled.
    pub address: String,
    pub zone: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicConfig {
    pub name: String,
    /// Fixed for the topic's life, except that it may be widened in the step that makes the topic elastic.
    pub placement: Placement,
    /// Without this, the topic has one queue for each slot, for good.
    #[serde(default)]
    pub elastic: Option<Elastic>,
    /// Fixed for the topic's life.
    pub key_hash: KeyHash,
    /// How long a message stays after it was stored. It stays longer while any group needs it.
    pub retention: Millis,
    pub quota: Option<Quota>,
    /// The resource that declared the topic, such as `namespace/name`. Only it may change or delete it.
    pub owner: Option<String>,
}

/// The settings of a topic whose slots can move between queues.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Elastic {
    /// How many queues it should have, on all shards together.
    pub queues: QueueNumber,
    /// Whether slots move by themselves when one queue gets far more sends than the others.
    pub balance: bool,
    /// The groups that a move does not wait for.
    pub ignored_groups: Vec<String>,
}

impl TopicConfig {
    pub const DEFAULT_RETENTION: Millis = 72 * 3_600_000;

    /// A topic with default settings and all its queues on shard 0.
    pub fn new(name: impl Into<String>, queues: QueueNumber) -> Self {
        Self {
            name: name.into(),
            placement: Placement(vec![Span { shard: 0, slots: queues }]),
            elastic: None,
            key_hash: KeyHash::default(),
            retention: Self::DEFAULT_RETENTION,
            quota: None,
            owner: None,
        }
    }

    /// Like [`Self::new`], for a topic whose number of queues can be changed, up to `slots`.
    pub fn with_slots(name: impl Into<String>, slots: SlotNumber, queues: QueueNumber) -> Self {
        Self { elastic: Some(Elastic { queues, ..Elastic::default() }), ..Self::new(name, slots) }
    }

    /// How many queues the topic should have.
    pub fn queues(&self) -> QueueNumber {
        self.elastic.as_ref().map_or_else(|| self.placement.slots(), |elastic| elastic.queues)
    }

    /// How many of them are on `shard`.
    pub fn queues_on(&self, shard: ShardNumber) -> QueueNumber {
        match &self.elastic {
            Some(elastic) => self.placement.queues_on(shard, elastic.queues),
            None => self.placement.on(shard).len() as QueueNumber,
        }
    }

    /// Refuses a change that would move keys between queues without keeping their order.
    pub fn check_follows(&self, old: &Self) -> Result<(), Refusal> {
        let (name, slots, shards) = (&old.name, old.placement.slots(), old.placement.0.len());
        let is_widened = matches!(
            (&old.placement.0[..], &self.placement.0[..]),
            ([before], [after]) if before.shard == after.shard && after.slots.is_multiple_of(before.slots)
        );
        let why = match (&old.elastic, &self.elastic) {
            _ if self.key_hash != old.key_hash || self.placement.0.len() != shards => format!(
                "topic {name} exists on {shards} shard(s) with keyHash {:?}. These are fixed, since a change would \
                 move keys between queues and break their order; use those values, or make a new topic",
                old.key_hash
            ),
            (None, _) | (Some(_), Some(_)) if self.placement == old.placement => return Ok(()),
            (None, Some(_)) if is_widened => return Ok(()),
            (Some(_), _) => format!(
                "topic {name} exists with {slots} slots. They are fixed, since producers hash over them; keep \
                 spec.slots at {slots}, and change spec.queues"
            ),
            (None, _) => format!(
                "topic {name} exists with {slots} queues and no slots, so a change would move keys between queues and \
                 break their order. First set spec.slots to {}{slots}, and then spec.queues can be changed",
                if shards == 1 { "a multiple of " } else { "" }
            ),
        };
        Err(super::RefusalKind::Conflict.because(why))
    }

    pub fn check(&self) -> Result<(), Refusal> {
        names::check_topic(&self.name)?;
        let spans = &self.placement.0;
        if spans.is_empty() || spans.iter().any(|span| span.slots == 0) || usize::from(self.queues()) < spans.len() {
            return Err(Refusal::invalid("a topic needs at least one queue on each of its shards"));
        }
        if !spans.is_sorted_by(|left, right| left.shard < right.shard) {
            return Err(Refusal::invalid("a placement must list its shards once each, in rising order"));
        }
        Refusal::past_limit("queues in a topic", self.queues().into(), limits::QUEUES_PER_TOPIC)?;
        Refusal::past_limit("slots in a topic", self.placement.slots().into(), limits::SLOTS_PER_TOPIC)?;
        if self.queues() > self.placement.slots() {
            return Err(Refusal::invalid("a topic cannot have more queues than slots; ask for fewer queues"));
        }
        let ignored = self.elastic.as_ref().map_or(&[][..], |elastic| &elastic.ignored_groups);
        Refusal::past_limit("groups in ignoreGroups", ignored.len(), limits::IGNORED_GROUPS)?;
        ignored.iter().try_for_each(|group| names::check_group(group))
    }
}

/// The most that a topic may store. Each shard enforces the share that its slots make up.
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

    /// All the waits of a message that never succeeds.
    pub fn total_backoff(&self) -> Millis {
        let doubling = self.max_retries.min(Millis::BITS);
        let rest = Millis::from(self.max_retries - doubling) * self.backoff(doubling);
        (1..=doubling).map(|failures| self.backoff(failures)).sum::<Millis>() + rest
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
