//! Requests that controllers and the command line make. Each concerns the one shard it is sent to, and is safe to repeat.

use serde::{Deserialize, Serialize};

use super::{
    report::{Report, ReportCursor, Version},
    request::requests,
};
use crate::model::{GroupConfig, Millis, Offset, QueueNumber, ShardAddress, SlotNumber, Start, Stored, TopicConfig};

requests! {
    compact: false;
    20_100 SetShards => (),
    20_101 DeclareTopic => (),
    20_102 DeleteTopic => (),
    20_103 DeclareGroup => (),
    20_104 DeleteGroup => (),
    20_105 Assign => (),
    20_106 Watch => Version,
    20_107 Describe => Report,
    20_107 DescribePage => Report,
    20_108 Reset => Vec<Moved>,
    20_109 Skip => DeadLetter,
    20_110 ListDeadLetters => Page<DeadLetter>,
    20_111 ResolveDeadLetters => Resolved,
    20_112 Query => Page<Found>,
    20_113 Resize => (),
    20_114 Balance => Vec<MovedSlot>,
    20_115 ListQueues => (),
    20_150 CheckLevel => (),
}

/// Tells a shard of all shards. `Conflict` if one that holds queues would go.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetShards {
    pub shards: Vec<ShardAddress>,
}

/// Creates or updates a topic. Every shard is told of every topic, those that hold its queues first.
///
/// `Conflict` if it would move keys without keeping their order (see [`TopicConfig::check_follows`]), or if the topic has another owner.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeclareTopic {
    pub config: TopicConfig,
    /// An owner that is known to be gone, and may be replaced.
    pub replacing: Option<String>,
}

/// Moves slots of an elastic topic off the queues that lately got far more sends than the others. `Conflict` if a
/// group's order could not be kept.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Balance {
    pub topic: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MovedSlot {
    pub slot: SlotNumber,
    pub from: QueueNumber,
    pub to: QueueNumber,
    /// Its sends in the last 10 to 20 seconds.
    pub recent: u64,
}

/// Says how many queues the route of an elastic topic should name for reading, so that all shards give the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListQueues {
    pub topic: String,
    pub queues: QueueNumber,
}

/// Deletes a topic and its messages. `Conflict` if it has another owner. An absent topic counts as deleted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeleteTopic {
    pub name: String,
    pub owner: Option<String>,
}

/// Creates or updates a group, on every shard. Its topics need not exist yet. A change of ordering or
/// message model takes effect when it is safe; see `GroupReport::waiting`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeclareGroup {
    pub config: GroupConfig,
    /// An owner that is known to be gone, and may be replaced.
    pub replacing: Option<String>,
}

/// Deletes a group with its progress, retries and dead letters.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeleteGroup {
    pub name: String,
    pub owner: Option<String>,
}

/// Says which session consumers should hold which of this shard's queues. A queue that is not named keeps its assignee.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Assign {
    pub group: String,
    pub assignments: Vec<Assignment>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Assignment {
    pub topic: String,
    pub queue: QueueNumber,
    pub member: String,
}

/// Returns as soon as `Version::shape` differs from `seen`, or after `wait`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Watch {
    pub seen: Option<Version>,
    pub wait: Millis,
}

/// Asks for a report on the named topics and groups. `None` means all of them.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
// The tag tells the sender from the hook of feature level 1; see `broker::rollback`.
#[serde(tag = "request")]
pub struct Describe {
    pub topics: Option<Vec<String>>,
    pub groups: Option<Vec<String>>,
}

/// A [`Describe`] whose answer fits in one frame however large the report is. [`super::Link::describe`] fetches all pages.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DescribePage {
    #[serde(flatten)]
    pub request: Describe,
    /// `None` asks for the whole report. A leader of feature level 1 always gives that.
    #[serde(default)]
    pub from: Option<ReportCursor>,
}

/// Moves a group's progress. Running handlers end first; their outcomes no longer count.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reset {
    pub group: String,
    /// `None` means each of the group's topics.
    pub topic: Option<String>,
    pub queue: Option<QueueNumber>,
    pub to: Start,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moved {
    pub topic: String,
    pub queue: QueueNumber,
    pub from: Offset,
    pub to: Offset,
}

/// Dead-letters the message at `offset`, which must be one that the report lists as stuck and not parked.
/// Under `ParkKey` its key, if it has one, is parked.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Skip {
    pub group: String,
    pub topic: String,
    pub queue: QueueNumber,
    pub offset: Offset,
}

/// One part of a long answer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page<T> {
    /// May be empty though more follows.
    pub items: Vec<T>,
    /// The `from` that gets the next part, if there is one.
    pub next: Option<Offset>,
}

/// Lists dead letters that are neither redriven nor discarded, oldest first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListDeadLetters {
    pub group: String,
    /// `Some("")` selects messages without a key.
    pub key: Option<String>,
    pub from: Offset,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    pub topic: String,
    pub queue: QueueNumber,
    pub offset: Offset,
    pub attempts: u32,
    pub error: String,
    /// Whether later messages of its key wait behind it.
    pub parked: bool,
    /// The copy in the group's dead-letter topic.
    pub copy: Stored,
}

/// Redrives or discards dead letters, a bounded number at a time. Repeat it as [`Resolved`] says.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ResolveDeadLetters {
    pub group: String,
    /// As in [`ListDeadLetters`].
    pub key: Option<String>,
    /// Narrows the messages without a key to those of one slot.
    #[serde(default)]
    pub slot: Option<SlotNumber>,
    pub resolution: Resolution,
    /// `None` at first, then the last answer's `rest`.
    pub rest: Option<std::ops::Range<Offset>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resolution {
    /// Deliver it again with fresh attempts, ahead of its key's later messages.
    Redrive,
    /// Count it as done, so that its key's later messages go on.
    Discard,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolved {
    pub count: u64,
    /// What is left to look at. Dead letters that came after the first request are not part of it.
    pub rest: Option<std::ops::Range<Offset>>,
}

/// Searches one queue for messages that meet every given condition.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Query {
    pub topic: String,
    pub queue: QueueNumber,
    pub key: Option<String>,
    pub id: Option<String>,
    /// One of the words in RocketMQ's `KEYS`.
    pub search_key: Option<String>,
    /// Stored at or after.
    pub since: Option<Millis>,
    /// Stored before.
    pub until: Option<Millis>,
    pub from: Offset,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub stored: Stored,
    /// How far each group of the topic has got with it.
    pub groups: Vec<(String, Standing)>,
    /// The groups that are done with it though none of their handlers has finished it.
    #[serde(default)]
    pub passed: Vec<(String, Passed)>,
}

impl From<Stored> for Found {
    fn from(stored: Stored) -> Self {
        Self { stored, groups: Vec::new(), passed: Vec::new() }
    }
}

/// Why a group's progress passed a message without its being handled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Passed {
    /// The group's filter excluded it.
    Filtered,
    /// It comes before the place where the group began.
    BeforeStart,
    Reset,
    /// A pull consumer committed an offset past it without having fetched it.
    Seek,
    /// Its dead letter was discarded.
    Discarded,
    /// So many were passed or dead-lettered that the broker cannot tell. It may have been handled.
    Unrecorded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Waiting,
    Delivered,
    Retrying,
    Blocked,
    /// Dead-lettered with its key parked, or waiting behind such a message.
    Parked,
    DeadLettered,
    /// It was handled, unless [`Found::passed`] names the group.
    Done,
}

/// Sets how many replicas the shard should have. The leader then adds or removes them; [`Report::replicas`] shows how
/// far it is. `Conflict` if a replica that would stay is not in sync, so that the step could lose data.
#[derive(Debug, Clone, Serialize, Deserialize)]
// The tag tells the sender from the hook of feature level 1; see `broker::rollback`.
#[serde(tag = "request")]
pub struct Resize {
    pub replicas: u8,
}

/// Says that a version is about to be installed. `Conflict` if the shard's feature level is above what it supports.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CheckLevel {
    pub supported: crate::model::FeatureLevel,
}
