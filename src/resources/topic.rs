#![expect(clippy::duplicated_attributes, reason = "printer columns share their types")]

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DeletionPolicy, Duration, Kind, Size, TopicStatus, rules};
use crate::model::{KeyHash, Placement, QueueNumber, Quota, ShardNumber, TopicConfig, WhenFull, limits};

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
    doc = "A fixed set of ordered queues. Messages with the same key go to the same queue.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Queues", type_ = "integer", json_path = ".spec.queues"),
    printcolumn(name = "Messages", type_ = "integer", json_path = ".status.messages"),
    printcolumn(name = "Retention", type_ = "string", json_path = ".spec.retention"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(extend("x-kubernetes-validations" = [rules::rule("self.shards <= self.queues", "shards cannot be more than queues")]))]
pub struct TopicSpec {
    /// The number of queues, from 1 to 1024. 1 gives one order over all messages. It cannot be changed.
    #[schemars(with = "i32", extend("x-kubernetes-validations" = [rules::between(1, limits::QUEUES_PER_TOPIC), rules::fixed_for_order()]))]
    pub queues: QueueNumber,
    /// The name that clients use, which may hold capitals and `_`. By default the resource's name. It cannot be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = limits::TOPIC_NAME_BYTES), extend("x-kubernetes-validations" = [rules::name()]))]
    pub topic_name: Option<String>,
    /// How many shards the queues are spread over. It cannot be changed.
    #[serde(default = "one")]
    #[schemars(with = "i32", extend("x-kubernetes-validations" = [rules::between(1, limits::SHARDS), rules::fixed_for_order()]))]
    pub shards: ShardNumber,
    /// How a key chooses its queue. JavaString and JavaLong agree with the Java client's hash selector, Fnv1a with the Go client's, and Md5 spreads most evenly. It cannot be changed.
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

fn one() -> ShardNumber {
    1
}

fn default_retention() -> Duration {
    Duration::from_millis(TopicConfig::DEFAULT_RETENTION)
}

impl Topic {
    pub fn config(&self, placement: Placement) -> TopicConfig {
        TopicConfig {
            name: self.broker_name().into(),
            placement,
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
        let spec = TopicSpec {
            queues: config.placement.queues(),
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
