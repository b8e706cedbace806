//! The names that the chart gives to a release's objects.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::{Api, Client, ResourceExt, api::ListParams};

use crate::{model::ShardNumber, resources::RELEASE_LABEL};

pub const SHARD_LABEL: &str = "orderlymq.io/shard";
pub const REMOTING_PORT: u16 = 9876;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    pub name: String,
    pub namespace: String,
}

impl Release {
    /// Unique in a cluster.
    pub fn id(&self) -> String {
        format!("{}.{}", self.name, self.namespace)
    }

    /// The name of a shard's StatefulSet and of its Service.
    pub fn shard_name(&self, shard: ShardNumber) -> String {
        format!("{}-{shard}", self.name)
    }

    pub fn shard_address(&self, shard: ShardNumber) -> String {
        format!("{}.{}.svc:{REMOTING_PORT}", self.shard_name(shard), self.namespace)
    }

    /// Selects the release's objects.
    pub fn selector(&self) -> String {
        format!("{RELEASE_LABEL}={}", self.name)
    }

    /// Runs `orderly` with an administrator's rights, and needs nothing but `kubectl`. `{}` stands for the arguments.
    pub fn command(&self) -> String {
        format!("kubectl -n {} exec deploy/{}-operator -- orderly {{}}", self.namespace, self.name)
    }

    /// The shards that are installed now.
    pub async fn stateful_sets(&self, client: &Client) -> kube::Result<Vec<(ShardNumber, StatefulSet)>> {
        let api = Api::<StatefulSet>::namespaced(client.clone(), &self.namespace);
        let sets = api.list(&ListParams::default().labels(&self.selector())).await?;
        Ok(sets.into_iter().filter_map(|set| Some((set.labels().get(SHARD_LABEL)?.parse().ok()?, set))).collect())
    }

    /// Whether this release may serve a resource with the given release label, last served by `served_by`.
    ///
    /// A resource stays with the release that has it, unless its label names another.
    pub fn may_serve(&self, label: Option<&str>, served_by: Option<&str>) -> bool {
        let fits = |id: &str| {
            label.is_none_or(|label| label == id || id.rsplit_once('.').is_some_and(|(name, _)| name == label))
        };
        let me = self.id();
        fits(&me) && served_by.is_none_or(|id| id == me || !fits(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_stays_with_its_release_until_its_label_names_another() {
        let release = Release { name: "mq".into(), namespace: "infra".into() };
        for (label, served_by, expected) in [
            (None, None, true),
            (None, Some("mq.infra"), true),
            (None, Some("other.infra"), false),
            (Some("other"), None, false),
            (Some("other"), Some("mq.infra"), false),
            (Some("mq"), Some("other.infra"), true),
            (Some("mq"), Some("mq.staging"), false),
            (Some("mq.infra"), Some("mq.staging"), true),
        ] {
            assert_eq!(release.may_serve(label, served_by), expected, "{label:?} {served_by:?}");
        }
    }
}
