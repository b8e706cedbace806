//! What must happen before Helm installs, upgrades or rolls back a release. A failure here stops it.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::try_join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use tokio::time::{sleep, timeout};

use super::{Release, Secrets};
use crate::{
    model::{FEATURE_LEVEL, RefusalKind, ShardAddress},
    resources::{ConsumerGroup, Kind, Topic},
    wire::{
        CallError, Link,
        admin::{CheckLevel, Describe, Resize, SetShards},
        report::Report,
    },
};

const PATIENCE: Duration = Duration::from_secs(8);
const SETTLE_PATIENCE: Duration = Duration::from_secs(120);
const POLL_PAUSE: Duration = Duration::from_millis(100);

/// Creates or updates the CRDs. Helm would do only the first, or else delete them with the release.
pub async fn define_resources(client: &Client) -> anyhow::Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    for definition in [Topic::definition(), ConsumerGroup::definition()] {
        let name = definition.name_any();
        api.patch(&name, &PatchParams::apply("orderlymq").force(), &Patch::Apply(&definition)).await?;
        let established = async || {
            let conditions = api.get(&name).await?.status.and_then(|status| status.conditions).unwrap_or_default();
            Ok(conditions.iter().any(|condition| condition.type_ == "Established" && condition.status == "True"))
        };
        until(established).await.with_context(|| format!("the API server does not serve {name}"))?;
    }
    Ok(())
}

/// Has the running brokers agree to this version and to the new numbers of shards and replicas, before any pod goes.
pub async fn resize(client: &Client, release: &Release, shards: Vec<ShardAddress>, replicas: u8) -> anyhow::Result<()> {
    let installed = release.stateful_sets(client).await?;
    let Some((_, first)) = installed.first() else { return Ok(()) };
    let (dialer, credentials) = match Secrets::new(client, release).access(first).await {
        Ok(access) => access,
        // The upgrade may be the one that corrects a Secret's name. Below, a step that needs the brokers fails.
        Err(error) => {
            tracing::warn!(error = format!("{error:#}"), "going on without credentials");
            Default::default()
        }
    };
    let link = |shard| Link::new(&release.shard_address(shard), Arc::new(dialer.clone()), credentials.clone());
    let (kept, removed): (Vec<_>, Vec<_>) =
        installed.into_iter().partition(|(shard, _)| usize::from(*shard) < shards.len());
    try_join_all(kept.iter().map(|(shard, _)| check_level(link(*shard)))).await?;
    if !removed.is_empty() {
        let count = shards.len();
        let answer = link(0).request(&SetShards { shards }, PATIENCE).await;
        answer.with_context(|| format!("broker.shards cannot be lowered to {count}"))?;
    }
    for (shard, set) in kept {
        let pods = set.spec.and_then(|spec| spec.replicas).unwrap_or_default();
        let resized = resize_shard(&link(shard), pods, replicas).await;
        resized.with_context(|| format!("shard {shard} cannot go from {pods} replicas to {replicas}"))?;
    }
    Ok(())
}

/// Fails if the shard is at a feature level that this version cannot read.
async fn check_level(link: Link) -> anyhow::Result<()> {
    match link.request(&CheckLevel { supported: FEATURE_LEVEL }, PATIENCE).await {
        Err(CallError::Refused(refusal)) if refusal.kind == RefusalKind::Conflict => return Err(refusal.into()),
        // Brokers of level 1 do not know the request.
        Err(CallError::Refused(refusal)) if refusal.kind == RefusalKind::Unsupported => {}
        // The upgrade may be what repairs the shard, and a broker refuses a folder that is too new for it.
        Err(error) => tracing::warn!(%error, "going on without knowing the shard's feature level"),
        Ok(()) => {}
    }
    Ok(())
}

async fn resize_shard(link: &Link, pods: i32, replicas: u8) -> anyhow::Result<()> {
    let report = async || -> Result<Report, CallError> {
        link.request(&Describe { topics: Some(vec![]), groups: Some(vec![]) }, PATIENCE).await
    };
    match report().await {
        // An upgrade that takes no pod away may be just what repairs the shard.
        Err(error) if pods <= replicas.into() => {
            tracing::warn!(%error, "going on without the shard; to add replicas, upgrade again once it answers");
            return Ok(());
        }
        Ok(report) if report.wanted_replicas == replicas => {}
        answer => {
            answer?;
            link.request(&Resize { replicas }, PATIENCE).await?;
        }
    }
    let shrunk = async || Ok(report().await?.replicas.iter().all(|replica| replica.ordinal < replicas));
    until(shrunk).await.context("the replicas that would go are still members")
}

async fn until(holds: impl AsyncFn() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let polls = async {
        while !holds().await? {
            sleep(POLL_PAUSE).await;
        }
        Ok(())
    };
    timeout(SETTLE_PATIENCE, polls).await?
}
