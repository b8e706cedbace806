//! Every reason for which a resource is not `Ready`.

use kube::ResourceExt;

use super::text::{list, shown};
use crate::{
    controller::{Managed, View},
    model::{Refusal, SLOTS_LEVEL, ShardNumber},
    resources::{Kind, RECONCILE_ANNOTATION},
    wire::{CallError, report::CutWait},
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    /// The status of `Ready`: `False` or `Unknown`.
    pub ready: &'static str,
    pub reason: &'static str,
    pub message: String,
    /// Whether it lasts until a user acts.
    pub stalled: bool,
    /// Whether what the brokers hold under the name is not this resource's to report on.
    pub foreign: bool,
}

impl Problem {
    fn passing(reason: &'static str, message: String) -> Self {
        Self { ready: "False", reason, message, stalled: false, foreign: false }
    }

    fn lasting(reason: &'static str, message: String) -> Self {
        Self { stalled: true, ..Self::passing(reason, message) }
    }

    pub fn pending() -> Self {
        Self { foreign: true, ..Self::passing("Pending", "The brokers are being told.".into()) }
    }

    pub fn failed(error: &CallError) -> Self {
        Self::passing(
            "RequestFailed",
            format!("The operator goes on trying after this answer: {}", shown(&error.to_string())),
        )
    }

    pub fn invalid(refusal: Refusal) -> Self {
        Self::lasting("Invalid", format!("The spec is not in effect: {refusal}."))
    }

    pub fn paused<K: Kind>(resource: &K) -> Self {
        let message = format!(
            "Changes and deletion wait. To go on: kubectl -n {} annotate {}/{} {RECONCILE_ANNOTATION}-",
            resource.namespace().unwrap_or_default(),
            K::QUALIFIED,
            resource.name_any()
        );
        Self { ready: "Unknown", ..Self::passing("ReconcilePaused", message) }
    }

    pub fn deletion_waits(namespace: &str) -> Self {
        let message = format!(
            "The data stays until the operator can list namespace {namespace}, where another resource may be waiting \
             for the name. If this lasts, read the operator's log, or take that namespace out of watchNamespaces."
        );
        Self::passing("DeletionWaiting", message)
    }

    pub fn owned_by<K: Managed>(name: &str, owner: &str) -> Self {
        let (noun, kind) = (K::NOUN, K::QUALIFIED);
        let resource = match owner.split_once('/') {
            Some((namespace, name)) => format!("{kind}/{name} in namespace {namespace}"),
            None => format!("{kind}/{owner}"),
        };
        let message =
            format!("The {noun} {name} belongs to {resource}. Use another name, or change that resource instead.");
        Self { foreign: true, ..Self::lasting("OwnedByAnother", message) }
    }

    pub fn level_too_low(shard: ShardNumber) -> Self {
        let message = format!(
            "spec.slots needs feature level {SLOTS_LEVEL}, which shard {shard} has not reached. Finish the upgrade, or \
             raise broker.featureLevel."
        );
        Self::passing("FeatureLevelTooLow", message)
    }

    pub fn mismatch(refusal: Refusal) -> Self {
        let message = format!("This resource does not fit what the brokers hold: {refusal}.");
        Self { foreign: true, ..Self::lasting("Mismatch", message) }
    }

    pub fn too_few_shards(wanted: ShardNumber, present: usize) -> Self {
        let message = format!(
            "The topic asks for {wanted} shards, and there are {present}. Ask for fewer, or raise broker.shards."
        );
        Self::lasting("TooFewShards", message)
    }

    /// Fails if one of `shards` is unreachable.
    pub fn reachable(view: &View, shards: impl IntoIterator<Item = ShardNumber>) -> Result<(), Self> {
        let Some((shard, why)) = view.outage(shards) else { return Ok(()) };
        let message = format!(
            "Shard {shard} does not answer, so figures are left out ({}). Look at its pods: \
             kubectl get pods -A -l orderlymq.io/shard={shard}",
            shown(why)
        );
        Err(Self::passing("ShardUnreachable", message))
    }

    pub fn missing_topics(topics: &[&str]) -> Self {
        Self::passing("TopicMissing", format!("Waiting for a topic.orderlymq.io to declare {}.", list(topics.iter())))
    }

    pub fn consumer_refused(why: &str) -> Self {
        Self::passing("ConsumerRefused", format!("A consumer was turned away: {}", shown(why)))
    }

    pub fn cut_waits(wait: &CutWait) -> Self {
        Self::passing("ChangeWaiting", format!("The new number of queues is not in effect yet. {wait}"))
    }

    pub fn change_waits(why: &str) -> Self {
        Self::passing(
            "ChangeWaiting",
            format!("The new ordering or messageModel is not in effect yet: {}.", shown(why)),
        )
    }
}
