//! The operator's life: wait for the Lease, then reconcile whenever a resource or a report changes.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::future::join_all;
use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::{
    net::TcpListener,
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    Release,
    metrics::Metrics,
    publisher::Publisher,
    reconcile::{RETRY_PAUSE, Reconciler, Tools},
    watched::Watched,
};
use crate::{
    controller::{
        events,
        shards::{Interest, Shards},
        view::Observed,
    },
    model::ShardAddress,
    resources::{ConsumerGroup, Topic},
    wire::{Link, admin::SetShards},
};

const LEASE_SECONDS: u64 = 15;
/// The Lease is renewed this long before it ends.
const LEASE_GRACE_SECONDS: u64 = 8;
const REST_MAX: Duration = Duration::from_millis(100);

pub struct Operator {
    pub client: Client,
    pub release: Release,
    /// This pod's name.
    pub identity: String,
    pub namespaces: Vec<String>,
    /// The shards as clients are told of them, and our link to each.
    pub shards: Vec<(ShardAddress, Link)>,
}

impl Operator {
    /// Serves metrics on `listener` and does the work while it holds the Lease, until `stop` ends.
    pub async fn run(self, listener: TcpListener, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let metrics = Metrics::default();
        tokio::spawn(axum::serve(listener, metrics.router()).into_future());
        let lease = LeaseManagerBuilder::new(self.client.clone(), format!("{}-operator", self.release.name))
            .with_namespace(&self.release.namespace)
            .with_identity(&self.identity)
            .with_duration(LEASE_SECONDS)
            .with_grace(LEASE_GRACE_SECONDS);
        let (mut leading, election) = lease.build().await.context("cannot get the operator's Lease")?.watch().await;
        let terms = async {
            while leading.wait_for(|leading| *leading).await.is_ok() {
                tracing::info!("leading");
                metrics.leader.set(1);
                tokio::select! {
                    () = self.lead(&metrics) => {}
                    _ = leading.wait_for(|leading| !*leading) => tracing::warn!("another operator has taken the Lease"),
                }
                metrics.stand_by();
            }
        };
        tokio::select! {
            () = terms => anyhow::bail!("the election has ended: {:?}", election.await),
            () = stop => {}
        }
        // This gives the Lease up, so that a successor need not wait for it to end.
        drop(leading);
        timeout(Duration::from_secs(5), election).await.context("cannot give the Lease up")???;
        Ok(())
    }

    async fn lead(&self, metrics: &Metrics) {
        let changed = Arc::new(Notify::new());
        let mut topics = Reconciler::<Topic>::new(Watched::start(&self.client, &self.namespaces, &changed));
        let mut groups = Reconciler::<ConsumerGroup>::new(Watched::start(&self.client, &self.namespaces, &changed));
        let shards =
            Shards::observe(self.shards.iter().map(|(_, link)| link.clone()).collect(), Interest::Everything).await;
        let publisher = Publisher::start(self.client.clone(), self.release.clone());
        let tools =
            Tools { client: &self.client, release: &self.release, shards: &shards, publisher: &publisher, metrics };
        let passes = async {
            let mut reports = shards.subscribe();
            let mut before: Vec<Observed> = Vec::new();
            loop {
                let began = Instant::now();
                let observed = reports.borrow_and_update().clone();
                metrics.observe(&observed);
                for (shard, now) in (0..).zip(&observed) {
                    let was = before.get(usize::from(shard)).map(|was| was.report.clone()).unwrap_or_default();
                    events::of_shard(&was, &now.report)
                        .into_iter()
                        .for_each(|notice| publisher.of_shard(shard, notice));
                }
                let unfinished =
                    self.introduce(&shards, &observed).await | topics.pass(&tools).await | groups.pass(&tools).await;
                before = observed;
                metrics.passes.inc();
                // A pass costs time for every resource, so a burst of changes is taken in few of them.
                sleep(began.elapsed().min(REST_MAX)).await;
                tokio::select! {
                    () = changed.notified() => {}
                    _ = reports.changed() => {}
                    () = sleep(RETRY_PAUSE), if unfinished => {}
                }
            }
        };
        tokio::join!(shards.follow(), passes);
    }

    /// Tells each shard of all the others. Returns whether one is left to tell.
    async fn introduce(&self, shards: &Shards, observed: &[Observed]) -> bool {
        let request = &SetShards { shards: self.shards.iter().map(|(address, _)| address.clone()).collect() };
        let behind =
            (0..).zip(observed).filter(|(_, seen)| seen.failure.is_none() && seen.report.shards != request.shards);
        let told = behind.map(|(shard, _)| async move {
            let answer = shards.request(shard, request).await;
            answer.inspect_err(|error| tracing::warn!(shard, %error, "cannot set the list of shards")).is_err()
        });
        join_all(told).await.contains(&true)
    }
}
