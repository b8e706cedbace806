#![expect(clippy::duplicated_attributes, reason = "printer columns share their types")]

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DeletionPolicy, Duration, GroupStatus, Kind, StartFrom, rules};
use crate::model::{GroupConfig, MessageModel, OnExhausted, Ordering, RetryPolicy, Strategy, limits};

/// The group's settings.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "orderlymq.io",
    version = "v1alpha1",
    kind = "ConsumerGroup",
    namespaced,
    status = "GroupStatus",
    shortname = "omqg",
    category = "orderlymq",
    doc = "Consumers that share the work of some topics, and their progress.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Ordering", type_ = "string", json_path = ".spec.ordering"),
    printcolumn(name = "Members", type_ = "integer", json_path = ".status.members"),
    printcolumn(name = "Lag", type_ = "integer", json_path = ".status.lag"),
    printcolumn(name = "Blocked", type_ = "string", json_path = ".status.conditions[?(@.type==\"Blocked\")].status"),
    printcolumn(name = "Dead", type_ = "integer", json_path = ".status.deadLetters"),
    printcolumn(name = "Holders", type_ = "string", json_path = ".status.holders"),
    printcolumn(name = "Oldest", type_ = "date", json_path = ".status.oldestUnconsumedTime", priority = 1),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].reason",
        priority = 1
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ConsumerGroupSpec {
    /// The topics that the group consumes, by the names that clients use. They need not exist yet.
    #[schemars(
        length(max = limits::TOPICS_PER_GROUP),
        inner(length(min = 1, max = limits::TOPIC_NAME_BYTES)),
        extend("x-kubernetes-validations" = [rules::rule("size(self) > 0", "must name at least one topic")])
    )]
    pub topics: Vec<String>,
    /// The name that clients use, which may hold capitals and `_`. By default the resource's name. It cannot be changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = limits::GROUP_NAME_BYTES), extend("x-kubernetes-validations" = [rules::name()]))]
    pub group_name: Option<String>,
    /// The unit of order. Queue handles one message of a queue at a time, Key one message of a key, and None keeps no order. A change waits until it is safe.
    #[serde(default)]
    pub ordering: Ordering,
    /// Clustering shares the messages among the members. Broadcasting gives every member every message.
    #[serde(default)]
    pub message_model: MessageModel,
    /// Where the group begins in a topic that is new to it: Earliest, Latest or a time such as 2026-01-31T09:00:00+08:00, which is UTC if it has no offset. Left out, it begins at the earliest, unless a stock Remoting client asks for a time, or for the last offset of a topic that is no longer young.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_from: Option<StartFrom>,
    /// How queues are shared among Rust clients. Sticky moves as few as it can, Average gives each member a run of each topic, and Circle deals them in turn.
    #[serde(default)]
    pub assignment: Strategy,
    /// How long a silent member keeps what it holds, from 1s to 10m. Stock Remoting clients get the longer time that they assume.
    #[serde(default = "default_lease")]
    #[schemars(extend("x-kubernetes-validations" = [rules::duration_between(limits::LEASE_MIN, limits::LEASE_MAX)]))]
    pub lease_duration: Duration,
    /// A handler that runs for longer fails its attempt. By default a handler may run for as long as its member lives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = [rules::duration_between(1, limits::HOLD_MAX)]))]
    pub handler_timeout: Option<Duration>,
    /// What happens when a handler fails. Stock Remoting consumers follow only onExhausted, and retry by their own settings.
    #[serde(default)]
    pub retry: RetrySpec,
    /// While true, the group is given no further messages.
    #[serde(default)]
    pub paused: bool,
    /// What deleting this resource does. Retain keeps the group's progress and dead letters for a new resource to adopt; Delete destroys them.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
#[schemars(extend("x-kubernetes-validations" = [backoff_grows()]))]
pub struct RetrySpec {
    /// Attempts after the first.
    #[schemars(with = "i32", extend("x-kubernetes-validations" = [rules::between(0, i32::MAX as usize)]))]
    pub max_retries: u32,
    /// The wait before the first retry. Each further wait is twice as long.
    #[schemars(extend("x-kubernetes-validations" = [rules::duration_between(0, limits::HOLD_MAX)]))]
    pub initial_backoff: Duration,
    /// The longest wait between two attempts.
    #[schemars(extend("x-kubernetes-validations" = [rules::duration_between(0, limits::HOLD_MAX)]))]
    pub max_backoff: Duration,
    /// What follows the last attempt. ParkKey dead-letters the message and holds back the rest of its key, DeadLetter lets the rest go on, and Block skips nothing.
    pub on_exhausted: OnExhausted,
}

fn default_lease() -> Duration {
    Duration::from_millis(GroupConfig::new("", [""; 0]).lease)
}

fn backoff_grows() -> serde_json::Value {
    let (initial, max) = ("self.initialBackoff", "self.maxBackoff");
    rules::rule(
        format!(
            "!{} || !{} || duration({initial}) <= duration({max})",
            rules::comparable(initial),
            rules::comparable(max)
        ),
        "initialBackoff cannot be longer than maxBackoff",
    )
}

impl Default for RetrySpec {
    fn default() -> Self {
        RetryPolicy::default().into()
    }
}

impl From<RetryPolicy> for RetrySpec {
    fn from(policy: RetryPolicy) -> Self {
        Self {
            max_retries: policy.max_retries,
            initial_backoff: Duration::from_millis(policy.initial_backoff),
            max_backoff: Duration::from_millis(policy.max_backoff),
            on_exhausted: policy.on_exhausted,
        }
    }
}

impl ConsumerGroup {
    pub fn config(&self) -> GroupConfig {
        let spec = &self.spec;
        let mut topics = spec.topics.clone();
        topics.sort();
        topics.dedup();
        GroupConfig {
            name: self.broker_name().into(),
            declared: true,
            topics,
            ordering: spec.ordering,
            message_model: spec.message_model,
            start_from: spec.start_from.as_ref().map(|start| start.value),
            strategy: spec.assignment,
            lease: spec.lease_duration.value,
            handler_timeout: spec.handler_timeout.as_ref().map(|timeout| timeout.value),
            retry: RetryPolicy {
                max_retries: spec.retry.max_retries,
                initial_backoff: spec.retry.initial_backoff.value,
                max_backoff: spec.retry.max_backoff.value,
                on_exhausted: spec.retry.on_exhausted,
            },
            paused: spec.paused,
            owner: Some(self.owner()),
        }
    }
}

impl From<&GroupConfig> for ConsumerGroup {
    /// The resource that would declare `config`.
    fn from(config: &GroupConfig) -> Self {
        let metadata = super::metadata(config.owner.as_deref(), &config.name);
        let spec = ConsumerGroupSpec {
            topics: config.topics.clone(),
            group_name: Some(config.name.clone()).filter(|name| Some(name) != metadata.name.as_ref()),
            ordering: config.ordering,
            message_model: config.message_model,
            start_from: config.start_from.and_then(StartFrom::from_start),
            assignment: config.strategy,
            lease_duration: Duration::from_millis(config.lease),
            handler_timeout: config.handler_timeout.map(Duration::from_millis),
            retry: config.retry.into(),
            paused: config.paused,
            deletion_policy: DeletionPolicy::default(),
        };
        Self { metadata, spec, status: None }
    }
}

impl Kind for ConsumerGroup {
    const QUALIFIED: &str = "consumergroup.orderlymq.io";
    const NAME_FIELD: (&str, usize) = ("groupName", limits::GROUP_NAME_BYTES);

    fn broker_name(&self) -> &str {
        self.spec.group_name.as_deref().or(self.metadata.name.as_deref()).unwrap_or_default()
    }

    fn deletion_policy(&self) -> DeletionPolicy {
        self.spec.deletion_policy
    }
}
