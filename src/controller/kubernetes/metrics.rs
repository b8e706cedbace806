//! The operator's own metrics. Those of topics and groups come from the brokers, which outlive it.

use std::sync::Arc;

use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::controller::view::Observed;

type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Default)]
pub struct Metrics {
    pub leader: Gauge,
    pub passes: Counter,
    pub status_writes: Counter,
    pub write_failures: Counter,
    resources: Family<Labels, Gauge>,
    orphans: Family<Labels, Gauge>,
    reachable: Family<Labels, Gauge>,
}

impl Metrics {
    pub fn count(&self, kind: &str, ready: usize, unready: usize, orphans: usize) {
        for (state, count) in [("true", ready), ("false", unready)] {
            self.resources.get_or_create(&vec![("kind", kind.into()), ("ready", state.into())]).set(count as i64);
        }
        self.orphans.get_or_create(&vec![("kind", kind.into())]).set(orphans as i64);
    }

    pub fn observe(&self, shards: &[Observed]) {
        for (shard, seen) in shards.iter().enumerate() {
            self.reachable.get_or_create(&vec![("shard", shard.to_string())]).set(seen.failure.is_none().into());
        }
    }

    /// Forgets what only a leader can know.
    pub fn stand_by(&self) {
        self.leader.set(0);
        [&self.resources, &self.orphans, &self.reachable].iter().for_each(|family| family.clear());
    }

    /// Serves `/metrics` and `/healthz`.
    pub fn router(&self) -> Router {
        let Self { leader, passes, status_writes, write_failures, resources, orphans, reachable } = self.clone();
        let mut registry = Registry::with_prefix("orderlymq_operator");
        registry.register("leader", "Whether this pod holds the Lease", leader);
        registry.register("passes", "Passes over all resources", passes);
        registry.register("status_writes", "Statuses written", status_writes);
        registry.register("write_failures", "Writes that the API server failed or refused", write_failures);
        registry.register("resources", "Resources that this release serves", resources);
        registry.register("orphans", "Topics and groups whose resource is gone", orphans);
        registry.register("shard_reachable", "Whether the shard's leader answers", reachable);
        let registry = Arc::new(registry);
        let metrics = async move || {
            let mut text = String::new();
            encode(&mut text, &registry).expect("a String grows");
            ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        };
        Router::new().route("/metrics", get(metrics)).route("/healthz", get(async || "ok"))
    }
}
