//! What the controller writes. A figure that cannot be known now is left out, and every list has a bound.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommonStatus {
    /// The generation of the spec that this status is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The release that serves this resource, as NAME.NAMESPACE.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// When the brokers created it. An adopted topic or group is older than its resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created_time: Option<Time>,
    /// Ready comes first. Each message names the remedy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

impl CommonStatus {
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == name)
    }

    /// The condition, if its status is `True`.
    pub fn holding(&self, name: &str) -> Option<&Condition> {
        self.condition(name).filter(|condition| condition.status == "True")
    }
}

/// The topic as the brokers report it. Figures are left out while one of its shards is unreachable.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopicStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// The number of queues that sends go to now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queues: Option<i32>,
    /// How far a change of queues or a move of slots has got. Left out when none is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<QueueChange>,
    /// Messages stored now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<i64>,
    /// Their size on one replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<i64>,
    /// Messages that the quota has dropped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<i64>,
    /// Where the queues are. Shards number the slots in turn, and each counts its queues from its first slot. Without slots, they number the queues in turn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub placement: Vec<ShardPlacement>,
    /// Up to 5 queues that lately got more than twice the average of the others, busiest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hot_queues: Vec<HotQueue>,
    /// Up to 5 keys that each made up a twentieth or more of recent sends, busiest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hot_keys: Vec<HotKey>,
    /// Up to 5 keys that producers lately sent to two queues or slots, so that their order is not kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub split_keys: Vec<SplitKey>,
    /// Up to 16 groups that hold back messages older than the retention.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retained_by: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueChange {
    /// Waiting until the slots can move, or Draining while a group works off the messages from before the move.
    pub phase: String,
    /// The group that it waits for, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// While Draining, how many of those messages that group has left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages_left: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ShardPlacement {
    /// The shard's number.
    pub shard: i32,
    /// How many of the topic's queues it holds.
    pub queues: i32,
    /// How many of the topic's slots it holds, if the topic has slots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<i32>,
    /// The shard's zone, if it names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The pod that leads the shard. Left out while the shard is unreachable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// Replicas in sync out of those wanted, such as 3/3.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas_in_sync: Option<String>,
    /// The shard's feature level. A version that does not support it cannot be installed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feature_level: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HotQueue {
    /// The queue's number.
    pub queue: i32,
    /// Its share of the topic's sends in the last 10 to 20 seconds.
    pub percent: i32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HotKey {
    /// The key, shortened, with control characters escaped.
    pub key: String,
    /// The queue that it goes to.
    pub queue: i32,
    /// Its estimated share of the topic's sends in the last 10 to 20 seconds.
    pub percent: i32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SplitKey {
    /// The key, shortened, with control characters escaped.
    pub key: String,
    /// The queues that it was sent to, or the slots if the topic has those.
    pub queues: Vec<i32>,
}

/// The group as the brokers report it. Figures are left out while a shard of its topics is unreachable.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// Consumers in the group now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub members: Option<i64>,
    /// The members that hold most queues, each with how many, in one line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holders: Option<String>,
    /// Members that have nothing to do: they hold no queue, and have lately been given no key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_members: Option<i64>,
    /// Messages that are not settled yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag: Option<i64>,
    /// When the oldest of them was stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_unconsumed_time: Option<Time>,
    /// Messages that wait for a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retrying: Option<i64>,
    /// Dead letters that are neither redriven nor discarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dead_letters: Option<i64>,
    /// Keys whose messages wait behind a dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parked_keys: Option<i64>,
    /// Leases that have run out since the group was made, because their holders died or froze.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expired_leases: Option<i64>,
    /// Up to 32 queues with their holders, most lag first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub assignments: Vec<QueueAssignment>,
    /// How many queues are not listed in assignments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub more_assignments: Option<i64>,
    /// Up to 8 messages that hold up their key or queue, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocked: Vec<BlockedMessage>,
    /// At least this many more are not listed in blocked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub more_blocked: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueAssignment {
    /// The queue's topic.
    pub topic: String,
    /// The queue's number.
    pub queue: i32,
    /// The member that leases the queue. Left out if none does, as under Key ordering.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    /// The fencing token of that lease.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease_token: Option<i64>,
    /// The queue's messages that are not settled yet.
    pub lag: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BlockedMessage {
    /// Retrying, Stalled (its holder reports nothing), Exhausted (out of attempts) or Parked (dead-lettered, with its key held back).
    pub reason: String,
    /// The message's topic.
    pub topic: String,
    /// The message's queue.
    pub queue: i32,
    /// The message's offset in the queue.
    pub offset: i64,
    /// Its key, shortened, with control characters escaped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The slot that stands in for its key, if it has none and its topic has slots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<i32>,
    /// The id that its producer gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_id: Option<String>,
    /// The member that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    /// Failed attempts that the broker knows of. A stock Remoting consumer reports none.
    pub attempts: i64,
    /// What the handler last said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
    /// When it got stuck.
    pub since: Time,
}

macro_rules! has_standing {
    ($($status:ty),*) => {$(
        impl AsRef<CommonStatus> for $status {
            fn as_ref(&self) -> &CommonStatus {
                &self.common
            }
        }

        impl AsMut<CommonStatus> for $status {
            fn as_mut(&mut self) -> &mut CommonStatus {
                &mut self.common
            }
        }
    )*};
}

has_standing!(TopicStatus, GroupStatus);
