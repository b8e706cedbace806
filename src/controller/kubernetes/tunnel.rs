//! Reaches a release's brokers from outside the cluster, through the API server's port forwarding.

use std::{io, sync::Arc};

use anyhow::{Context, bail};
use futures_util::future::BoxFuture;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Pod, Service},
};
use kube::{Api, Client, ResourceExt, api::ListParams};
use tokio::io::DuplexStream;

use super::{
    Release, Secrets,
    release::{REMOTING_PORT, SHARD_LABEL},
};
use crate::{
    resources::RELEASE_LABEL,
    wire::{Cluster, Credentials, Dialer, Stream, TcpDialer},
};

/// On a shard's Service: the address that clients are given for it.
const ADVERTISED_ANNOTATION: &str = "orderlymq.io/advertised";

/// The brokers of the one release that fits, as `user` or else as its administrator.
///
/// Without a `namespace` it looks in the context's own, and then in all.
pub async fn open(
    client: Client,
    namespace: Option<&str>,
    name: Option<&str>,
    user: Option<Credentials>,
) -> anyhow::Result<Cluster> {
    let (release, set) = find_release(&client, namespace, name).await?;
    let (tls, credentials) = Secrets::new(&client, &release).access(&set).await?;
    Ok(Cluster::new(&release.shard_address(0), Arc::new(Tunnel { client, release, tls }), user.or(credentials)))
}

async fn find_release(
    client: &Client,
    namespace: Option<&str>,
    name: Option<&str>,
) -> anyhow::Result<(Release, StatefulSet)> {
    let release = name.map_or_else(|| RELEASE_LABEL.into(), |name| format!("{RELEASE_LABEL}={name}"));
    let first_shards = ListParams::default().labels(&format!("{release},{SHARD_LABEL}=0"));
    let nearest = namespace.unwrap_or(client.default_namespace());
    let mut sets = Api::<StatefulSet>::namespaced(client.clone(), nearest).list(&first_shards).await?.items;
    if sets.is_empty() && namespace.is_none() {
        let everywhere = Api::<StatefulSet>::all(client.clone()).list(&first_shards).await;
        sets = everywhere.with_context(|| format!("no release in namespace {nearest}; name another with -n"))?.items;
    }
    let release = |set: &StatefulSet| {
        Some(Release { name: set.labels().get(RELEASE_LABEL)?.clone(), namespace: set.namespace()? })
    };
    let mut releases: Vec<_> = sets.iter().filter_map(release).collect();
    if releases.len() > 1 {
        let choices: Vec<_> =
            releases.iter().map(|found| format!("-n {} --release {}", found.namespace, found.name)).collect();
        bail!("there are several releases; choose one: {}", choices.join(", or "));
    }
    releases.pop().zip(sets.pop()).context("found no such OrderlyMQ release; check the context, -n and --release")
}

struct Tunnel {
    client: Client,
    release: Release,
    tls: TcpDialer,
}

impl Tunnel {
    /// `address` is a pod's own, or a shard's, inside the cluster or as advertised.
    async fn forward(&self, address: &str) -> anyhow::Result<DuplexStream> {
        let (namespace, ours) = (&self.release.namespace, ListParams::default().labels(&self.release.selector()));
        let (pods, services) = (
            Api::<Pod>::namespaced(self.client.clone(), namespace),
            Api::<Service>::namespaced(self.client.clone(), namespace),
        );
        let (running, services) = tokio::try_join!(pods.list(&ours), services.list(&ours))?;
        let host = address.split(['.', ':']).next().unwrap_or_default();
        let advertises =
            |service: &&Service| service.annotations().get(ADVERTISED_ANNOTATION).is_some_and(|found| found == address);
        let service =
            services.iter().find(advertises).or_else(|| services.iter().find(|service| service.name_any() == host));
        let shard = service.and_then(|service| service.labels().get(SHARD_LABEL));
        let serves = |pod: &&Pod| {
            pod.name_any() == host || (shard.is_some() && pod.labels().get(SHARD_LABEL) == shard && is_ready(pod))
        };
        let pod = running.iter().find(serves).context("no pod of the shard is ready")?.name_any();
        pods.portforward(&pod, &[REMOTING_PORT]).await?.take_stream(REMOTING_PORT).context("the port was not forwarded")
    }
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

impl Dialer for Tunnel {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move { self.tls.secure(self.forward(address).await.map_err(io::Error::other)?, address).await })
    }

    /// A dial is several calls to an API server that may be far away.
    fn patience(&self) -> std::time::Duration {
        std::time::Duration::from_secs(4)
    }
}
