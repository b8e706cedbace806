//! The shards' reports, indexed by name.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::ShardNumber,
    wire::report::{GroupReport, Report, TopicReport},
};

/// What is known of one shard.
#[derive(Debug, Clone)]
pub struct Observed {
    /// The last report. It is out of date if there is a `failure`.
    pub report: Arc<Report>,
    /// Why the last request for a report failed.
    pub failure: Option<String>,
}

/// One entry for each shard that knows the topic or group, in order of shard.
pub type Parts<'a, T> = Vec<(ShardNumber, &'a T)>;

/// Holds only what reachable shards say, so nothing derived from it is stale.
pub struct View<'a> {
    pub shards: &'a [Observed],
    pub topics: BTreeMap<&'a str, Parts<'a, TopicReport>>,
    pub groups: BTreeMap<&'a str, Parts<'a, GroupReport>>,
}

impl<'a> View<'a> {
    pub fn new(shards: &'a [Observed]) -> Self {
        let mut view = Self { shards, topics: BTreeMap::new(), groups: BTreeMap::new() };
        for (shard, report) in view.reachable() {
            for topic in &report.topics {
                view.topics.entry(&topic.config.name).or_default().push((shard, topic));
            }
            for group in &report.groups {
                view.groups.entry(&group.config.name).or_default().push((shard, group));
            }
        }
        view
    }

    pub fn reachable(&self) -> impl Iterator<Item = (ShardNumber, &'a Report)> + use<'a> {
        (0..).zip(self.shards).filter(|(_, seen)| seen.failure.is_none()).map(|(shard, seen)| (shard, &*seen.report))
    }

    pub fn report(&self, shard: ShardNumber) -> Option<&'a Report> {
        self.shards.get(usize::from(shard)).filter(|seen| seen.failure.is_none()).map(|seen| &*seen.report)
    }

    pub fn numbers(&self) -> std::ops::Range<ShardNumber> {
        0..self.shards.len() as ShardNumber
    }

    /// The first of `shards` that is unreachable, and why.
    pub fn outage(&self, shards: impl IntoIterator<Item = ShardNumber>) -> Option<(ShardNumber, &'a str)> {
        shards.into_iter().find_map(|shard| match self.shards.get(usize::from(shard)) {
            Some(seen) => Some((shard, seen.failure.as_deref()?)),
            None => Some((shard, "it was removed; raise broker.shards again")),
        })
    }

    pub fn topic(&self, name: &str) -> &[(ShardNumber, &'a TopicReport)] {
        self.topics.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn group(&self, name: &str) -> &[(ShardNumber, &'a GroupReport)] {
        self.groups.get(name).map_or(&[], Vec::as_slice)
    }
}
