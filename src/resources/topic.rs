#![expect(clippy::duplicated_attributes, reason = "printer columns share their types")]

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DeletionPolicy, Duration, Kind, Size, TopicStatus, rules};
use crate::model::{
    Elastic, KeyHash, Placement, QueueNumber, Quota, ShardNumber, SlotNumber, TopicConfig, WhenFull, limits,
};

/// The topic's settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "orderlymq.io",
    version = "v1alpha1",
    kind = "Topic",
    namespaced,
    status = "TopicStatus",
    shortname = "omqt",
    category = "orderlymq",
    doc = "A set of ordered queues. Messages with the same key keep their order.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Queues", type_ = "integer", json_path = ".spec.queues"),
    printcolumn(name = "Messages", type_ = "integer", json_path = ".status.messages"),
    printcolumn(name = "Retention", type_ = "string", json_path = ".spec.retention"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct TopicSpec {
    /// The number of queues, from 1 to 1024. It can be changed only if the topic has slots.
    #[schemars(with = "i32", extend("x-kubernetes-validations" = [rules::between(1, limits::QUEUES_PER_TOPIC)]))]
    pub queues: QueueNumber,
    /// What producers hash over, from queues to 1024, such as 256. Each slot goes to one queue, and can move to another with its order kept. Leave it out for one order over all messages in one queue. Once set, it cannot be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", extend("x-kubernetes-validations" = [rules::between(1, limits::SLOTS_PER_TOPIC)]))]
    pub slots: Option<SlotNumber>,
    /// Whether slots move by themselves when one queue keeps getting far more sends than the others. It needs slots.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub balance: bool,
    /// Up to 64 groups, by the names that clients use, that a move of slots does not wait for. Stock consumers that broadcast or pull then lose their order across the move.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::IGNORED_GROUPS), inner(length(max = limits::GROUP_NAME_BYTES)))]
    pub ignore_groups: Vec<String>,
    /// The name that clients use, which may hold capitals and `_`. By default the resource's name. It cannot be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = limits::TOPIC_NAME_BYTES), extend("x-kubernetes-validations" = [rules::name()]))]
    pub topic_name: Option<String>,
    /// How many shards the queues are spread over. It cannot be changed.
    #[serde(default = "one")]
    #[schemars(with = "i32", extend("x-kubernetes-validations" = [rules::between(1, limits::SHARDS), rules::fixed_for_order()]))]
    pub shards: ShardNumber,
    /// How a key chooses its slot or queue. JavaString and JavaLong agree with the Java client's hash selector, Fnv1a with the Go client's, and Md5 spreads most evenly. It cannot be changed.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [rules::fixed_for_order()]))]
    pub key_hash: KeyHash,
    /// How long a message stays after it was stored. It stays longer while any group has yet to consume it.
    #[serde(default = "default_retention")]
    pub retention: Duration,
    /// The most that the topic may store. By default only the disk limits it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<QuotaSpec>,
    /// What deleting this resource does. Retain keeps the topic and its messages for a new resource to adopt; Delete destroys them.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct QuotaSpec {
    /// A size such as 20Gi, counted once however many replicas there are.
    pub size: Size,
    /// Refuse turns this topic's sends away. DropOldest deletes its oldest messages, even unconsumed ones.
    #[serde(default)]
    pub when_full: WhenFull,
}

fn spec_rules() -> [serde_json::Value; 6] {
    [
        rules::rule("self.shards <= self.queues", "shards cannot be more than queues"),
        rules::rule("!has(self.slots) || self.queues <= self.slots", "queues cannot be more than slots"),
        rules::rule("has(self.slots) || !has(self.balance) || !self.balance", "balance needs slots; set those too"),
        rules::rule(
            "has(self.slots) || has(oldSelf.slots) || self.queues == oldSelf.queues",
            "queues cannot be changed in a Topic without slots, because keys would move to other queues and lose their \
             order; first set slots to a multiple of queues",
        ),
        rules::rule(
            "!has(oldSelf.slots) || (has(self.slots) && self.slots == oldSelf.slots)",
            "slots cannot be changed or removed, because producers hash over them; keep them, and change queues instead",
        ),
        rules::rule(
            "has(oldSelf.slots) || !has(self.slots) || \
             (self.shards == 1 ? self.slots % oldSelf.queues == 0 : self.slots == oldSelf.queues)",
            "slots that are added to a Topic must be a multiple of its present queues, and on several shards the same \
             number, so that every key stays in its queue",
        ),
    ]
}

fn one() -> ShardNumber {
    1
}

fn default_retention() -> Duration {
    Duration::from_millis(TopicConfig::DEFAULT_RETENTION)
}

impl Topic {
    /// What producers hash over.
    pub fn slots(&self) -> SlotNumber {
        self.spec.slots.unwrap_or(self.spec.queues)
    }

    pub fn config(&self, placement: Placement) -> TopicConfig {
        TopicConfig {
            name: self.broker_name().into(),
            placement,
            elastic: self.spec.slots.map(|_| Elastic {
                queues: self.spec.queues,
                balance: self.spec.balance,
                ignored_groups: self.spec.ignore_groups.clone(),
            }),
            key_hash: self.spec.key_hash,
            retention: self.spec.retention.value,
            quota: self.spec.quota.as_ref().map(|quota| Quota { bytes: quota.size.value, when_full: quota.when_full }),
            owner: Some(self.owner()),
        }
    }
}

impl From<&TopicConfig> for Topic {
    /// The resource that would declare `config`.
    fn from(config: &TopicConfig) -> Self {
        let metadata = super::metadata(config.owner.as_deref(), &config.name);
        let Elastic { balance, ignored_groups, .. } = config.elastic.clone().unwrap_or_default();
        let spec = TopicSpec {
            queues: config.queues(),
            slots: config.elastic.as_ref().map(|_| config.placement.slots()),
            balance,
            ignore_groups: ignored_groups,
            topic_name: Some(config.name.clone()).filter(|name| Some(name) != metadata.name.as_ref()),
            shards: config.placement.0.len() as ShardNumber,
            key_hash: config.key_hash,
            retention: Duration::from_millis(config.retention),
            quota: config
                .quota
                .map(|quota| QuotaSpec { size: Size::from_bytes(quota.bytes), when_full: quota.when_full }),
            deletion_policy: DeletionPolicy::default(),
        };
        Self { metadata, spec, status: None }
    }
}

impl Kind for Topic {
    const QUALIFIED: &str = "topic.orderlymq.io";
    const NAME_FIELD: (&str, usize) = ("topicName", limits::TOPIC_NAME_BYTES);

    fn broker_name(&self) -> &str {
        self.spec.topic_name.as_deref().or(self.metadata.name.as_deref()).unwrap_or_default()
    }

    fn deletion_policy(&self) -> DeletionPolicy {
        self.spec.deletion_policy
    }
}
