//! The controller's dealings with the brokers: one link to each shard, and its latest report.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};

pub use super::view::Observed;
use super::{
    assignment, listing,
    plan::{Managed, Step},
};
use crate::{
    model::ShardNumber,
    wire::{
        CallError, Link, Request,
        admin::{Describe, Watch},
        report::{RETRY_GRACE, Report, StuckBecause},
    },
};

/// A shard that takes longer counts as unreachable. An election is quicker.
const PATIENCE: Duration = Duration::from_secs(4);
/// How often figures are fetched while messages flow.
const FLOW_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Requests in flight at once. A shard syncs those that arrive together in one write.
pub const CONCURRENT_REQUESTS: usize = 256;

/// What reports are needed for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    /// Members and assignments alone.
    Assignments,
    Everything,
}

pub struct Shards {
    /// The lock keeps an older report from replacing a newer one.
    links: Vec<(Link, Mutex<()>)>,
    interest: Interest,
    observed: watch::Sender<Vec<Observed>>,
}

impl Shards {
    /// Asks each shard for its first report. `links` is in order of shard.
    pub async fn observe(links: Vec<Link>, interest: Interest) -> Self {
        let unknown = Observed { report: Arc::default(), failure: None };
        let observed = watch::Sender::new(vec![unknown; links.len()]);
        let shards = Self { links: links.into_iter().map(|link| (link, Mutex::new(()))).collect(), interest, observed };
        shards.refresh_all().await;
        shards
    }

    pub fn observed(&self) -> Vec<Observed> {
        self.observed.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<Observed>> {
        self.observed.subscribe()
    }

    fn numbers(&self) -> std::ops::Range<ShardNumber> {
        0..self.links.len() as ShardNumber
    }

    fn seen(&self, shard: ShardNumber) -> Observed {
        self.observed.borrow()[usize::from(shard)].clone()
    }

    pub async fn request<R: Request>(&self, shard: ShardNumber, request: &R) -> Result<R::Reply, CallError> {
        self.links[usize::from(shard)].0.request(request, PATIENCE).await
    }

    /// Makes a step's requests in turn, and stops at the first that fails.
    pub async fn take<K: Managed>(&self, step: &Step<K>) -> Result<(), CallError> {
        match step {
            Step::Declare(requests) => self.in_turn(requests).await,
            Step::Delete(requests) => self.in_turn(requests).await,
            Step::Nothing | Step::Wait(_) => Ok(()),
        }
    }

    async fn in_turn(&self, requests: &[(ShardNumber, impl Request<Reply = ()>)]) -> Result<(), CallError> {
        for (shard, request) in requests {
            self.request(*shard, request).await?;
        }
        Ok(())
    }

    pub async fn refresh_all(&self) {
        join_all(self.numbers().map(|shard| self.refresh_one(shard))).await;
    }

    /// Fetches new reports from the shards that were reachable.
    pub async fn refresh(&self) {
        let reachable = self.numbers().filter(|shard| self.seen(*shard).failure.is_none());
        join_all(reachable.map(|shard| self.refresh_one(shard))).await;
    }

    async fn refresh_one(&self, shard: ShardNumber) {
        let (link, turn) = &self.links[usize::from(shard)];
        let _turn = turn.lock().await;
        let topics = (self.interest == Interest::Assignments).then(Vec::new);
        let report = link.describe(&Describe { topics, groups: None }, PATIENCE).await;
        self.record(shard, report);
    }

    fn record(&self, shard: ShardNumber, report: Result<Report, CallError>) {
        self.observed.send_if_modified(|observed| {
            let seen = &mut observed[usize::from(shard)];
            match report {
                Ok(report) => *seen = Observed { report: Arc::new(report), failure: None },
                // The first cause stands, so that an outage does not rewrite every status over and over.
                Err(_) if seen.failure.is_some() => return false,
                Err(error) => seen.failure = Some(error.to_string()),
            }
            true
        });
    }

    /// Keeps the reports fresh, the queues assigned and the routes alike, for ever.
    pub async fn follow(&self) {
        tokio::join!(
            join_all(self.numbers().map(|shard| self.follow_one(shard))),
            self.keep(assignment::changes, "assign queues"),
            self.keep(listing::changes, "change a route")
        );
    }

    async fn follow_one(&self, shard: ShardNumber) {
        let figures = self.interest == Interest::Everything;
        loop {
            let Observed { report, failure } = self.seen(shard);
            if let Some(failure) = failure {
                tracing::debug!(shard, failure, "the shard is unreachable");
                sleep(RETRY_PAUSE).await;
            } else {
                let watch = Watch { seen: Some(report.version), wait: FLOW_INTERVAL.as_millis() as u64 };
                let link = &self.links[usize::from(shard)].0;
                let version = match link.request(&watch, FLOW_INTERVAL + PATIENCE).await {
                    Ok(version) => version,
                    Err(error) => {
                        tracing::warn!(shard, %error, "the shard is unreachable");
                        self.record(shard, Err(error));
                        continue;
                    }
                };
                let known = self.seen(shard).report;
                let flowing = figures && (version.flow != known.version.flow || has_young_retry(&known));
                if version.shape == known.version.shape && !flowing {
                    continue;
                }
            }
            let began = Instant::now();
            self.refresh_one(shard).await;
            // However fast members come and go, the shard spends at most half its time on our reports.
            sleep(began.elapsed().min(RETRY_PAUSE)).await;
        }
    }

    /// Makes the requests that `decide` finds to be needed, whenever a report changes.
    async fn keep<R: Request>(&self, decide: fn(&[Observed]) -> Vec<(ShardNumber, R)>, task: &str) {
        let mut observed = self.subscribe();
        loop {
            let changes = decide(&observed.borrow_and_update());
            let requests = stream::iter(changes).map(|(shard, request)| async move {
                let failure = self.request(shard, &request).await.err();
                failure.inspect(|error| tracing::warn!(shard, %error, "cannot {task}")).is_some()
            });
            if requests.buffer_unordered(CONCURRENT_REQUESTS).collect::<Vec<_>>().await.contains(&true) {
                sleep(RETRY_PAUSE).await;
            } else {
                observed.changed().await.expect("the sender is ours");
            }
        }
    }
}

/// Such a retry will come to count as blocked with no change on the shard.
fn has_young_retry(report: &Report) -> bool {
    let mut stuck = report.groups.iter().flat_map(|group| &group.stuck);
    stuck.any(|stuck| stuck.why == StuckBecause::Retrying && report.now < stuck.since + RETRY_GRACE)
}
