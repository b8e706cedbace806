//! The controller without Kubernetes. There is no store of resources: the brokers keep each one's
//! settings and name, and these functions run wherever the command does.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context as _, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use kube::ResourceExt;

use super::{
    Managed, View,
    plan::{Step, Unseen, plan},
    shards::{CONCURRENT_REQUESTS, Interest, Shards},
    status::Context,
};
use crate::{
    model::{Refusal, RefusalKind, ShardNumber, names::quoted, unix_millis},
    resources::{
        Topic,
        manifest::{Manifests, Rules},
    },
    wire::{CallError, Cluster, Link, admin::Describe},
};

const PATIENCE: Duration = Duration::from_secs(10);

/// Fetches a report from every shard of `cluster`.
pub async fn observe(cluster: &Cluster) -> Result<Shards, CallError> {
    let shards = Shards::observe(links(cluster).await?, Interest::Everything).await;
    if shards.observed().iter().all(|seen| seen.failure.is_some()) {
        // Asking again gives the failure with its kind.
        shards.request(0, &Describe { topics: Some(Vec::new()), groups: Some(Vec::new()) }).await?;
        return Err(CallError::Unreachable("the broker does not answer reliably".into()));
    }
    Ok(shards)
}

/// Keeps every group's queues assigned to its members, for as long as it is awaited.
pub async fn assign(cluster: &Cluster) -> Result<(), CallError> {
    Shards::observe(links(cluster).await?, Interest::Assignments).await.follow().await;
    Ok(())
}

async fn links(cluster: &Cluster) -> Result<Vec<Link>, CallError> {
    let shards = 0..cluster.shards(PATIENCE).await?.len() as ShardNumber;
    try_join_all(shards.map(|shard| cluster.link(shard, PATIENCE))).await
}

/// Everything of one kind that the brokers hold, as resources with their status.
pub fn list<K: Managed>(view: &View, command: &str) -> Vec<K> {
    let context = Context { now: unix_millis(), command };
    let resources = stored::<K>(view).map(|mut resource| {
        let status = resource.describe(None, view, &context);
        resource.meta_mut().creation_timestamp = status.as_ref().created_time.clone();
        *resource.status_mut() = Some(status);
        resource
    });
    resources.collect()
}

fn stored<K: Managed>(view: &View) -> impl Iterator<Item = K> {
    K::names(view).into_iter().map(|name| K::from(K::stored(view, name)[0].1))
}

/// Finds a resource by its own name, or else by the one that clients use.
pub fn find<'a, K: Managed>(resources: &'a [K], name: &str) -> Result<&'a K, Refusal> {
    let by_client_name = || resources.iter().find(|resource| resource.broker_name() == name);
    resources.iter().find(|resource| resource.name_any() == name).or_else(by_client_name).ok_or_else(|| {
        let kind = if K::NOUN == Topic::NOUN { RefusalKind::NoTopic } else { RefusalKind::NoGroup };
        kind.because(format!("there is no {0} {1}; `orderly get {0}s` lists them", K::NOUN, quoted(name)))
    })
}

fn is_managed(view: &View) -> bool {
    view.reachable().any(|(_, report)| report.managed)
}

/// Checks every resource, and only then declares them. Returns a line for each that says what became of it.
pub async fn apply(shards: &Shards, manifests: &Manifests) -> anyhow::Result<Vec<String>> {
    let observed = shards.observed();
    let view = View::new(&observed);
    ensure!(!is_managed(&view), "an operator runs this broker; use `kubectl apply` instead");
    let (topics, groups) = (checked(&manifests.topics, &view)?, checked(&manifests.groups, &view)?);
    Ok([take(shards, topics).await?, take(shards, groups).await?].concat())
}

struct Checked<K: Managed> {
    name: String,
    outcome: &'static str,
    step: Step<K>,
}

fn checked<K: Managed>(resources: &[K], view: &View) -> anyhow::Result<Vec<Checked<K>>> {
    let rules = Rules::compile();
    let mut known: HashMap<_, _> = stored::<K>(view).map(|old| (old.name_any(), Some(old))).collect();
    // A resource that these manifests leave out still exists.
    let unseen = Unseen { namespaces: vec!["*"], ..Unseen::default() };
    let steps = plan(&Vec::from_iter(resources), &unseen, view);
    let changes = resources.iter().zip(steps).map(|(resource, step)| {
        let name = format!("{}/{}", K::QUALIFIED, resource.name_any());
        let old = known.insert(resource.name_any(), None);
        ensure!(!matches!(old, Some(None)), "{name} is given twice; keep one");
        rules.check(resource, old.flatten().as_ref())?;
        let outcome = match &step {
            Step::Wait(problem) => bail!("{name}: {problem}"),
            Step::Nothing => "unchanged",
            _ if K::stored(view, resource.broker_name()).is_empty() => "created",
            _ => "configured",
        };
        Ok(Checked { name, outcome, step })
    });
    changes.collect()
}

async fn take<K: Managed>(shards: &Shards, changes: Vec<Checked<K>>) -> anyhow::Result<Vec<String>> {
    let taken = stream::iter(changes).map(|Checked { name, outcome, step }| async move {
        shards.take(&step).await.with_context(|| name.clone())?;
        Ok(format!("{name} {outcome}"))
    });
    taken.buffered(CONCURRENT_REQUESTS).try_collect().await
}

/// Deletes a topic or group with all its data.
pub async fn delete<K: Managed>(shards: &Shards, resource: &K) -> anyhow::Result<()> {
    let observed = shards.observed();
    let view = View::new(&observed);
    if let Some((shard, why)) = view.outage(view.numbers()) {
        return Err(CallError::Unreachable(format!("shard {shard}: {why}")).into());
    }
    let (name, mut requests) = (resource.broker_name(), Vec::new());
    for (shard, config) in K::stored(&view, name) {
        let owner = K::owner_of(config);
        // A group that was made on first use has no resource, so this is the only way to be rid of it.
        if is_managed(&view) && owner.is_some() {
            bail!(
                "an operator runs this broker; give {}/{} in namespace {} the deletionPolicy Delete (apply it again \
                 if it is gone), then use `kubectl delete`",
                K::QUALIFIED,
                resource.name_any(),
                resource.namespace().unwrap_or_default()
            );
        }
        requests.push((shard, K::delete(name.into(), owner.map(Into::into))));
    }
    Ok(shards.take(&Step::<K>::Delete(requests)).await?)
}
