//! Resources and reports for the tests of the controller's decisions.

use std::sync::Arc;

use super::view::Observed;
use crate::{
    model::{GroupConfig, Placement, QueueNumber, ShardNumber, Span, TopicConfig},
    resources::{ConsumerGroup, Topic},
    wire::{native::Subscription, report::*},
};

pub fn topic(name: &str, queues: QueueNumber) -> Topic {
    Topic::from(&TopicConfig { owner: Some(format!("shop/{name}")), ..TopicConfig::new(name, queues) })
}

pub fn group(name: &str, topics: &[&str]) -> ConsumerGroup {
    ConsumerGroup::from(&GroupConfig { owner: Some(format!("shop/{name}")), ..GroupConfig::new(name, topics.to_vec()) })
}

pub fn member(name: &str, kind: MemberKind) -> MemberReport {
    let subscriptions = vec![Subscription { topic: "orders".into(), filter: "*".into() }];
    MemberReport { name: name.into(), kind, address: String::new(), subscriptions, idle: false }
}

pub struct World {
    pub reports: Vec<Report>,
    pub down: Option<ShardNumber>,
}

impl World {
    pub fn new(shards: ShardNumber) -> Self {
        let report = |shard| {
            let leader =
                ReplicaReport { ordinal: 0, name: format!("mq-{shard}-0"), leader: true, voter: true, in_sync: true };
            Report {
                shard,
                feature_level: crate::model::FEATURE_LEVEL,
                wanted_replicas: 1,
                replicas: vec![leader],
                ..Report::default()
            }
        };
        Self { reports: (0..shards).map(report).collect(), down: None }
    }

    pub fn declare(&mut self, topic: &Topic, spans: &[(ShardNumber, QueueNumber)]) -> &mut Self {
        let config =
            topic.config(Placement(spans.iter().map(|&(shard, queues)| Span { shard, slots: queues }).collect()));
        for report in &mut self.reports {
            report.topics.push(TopicReport {
                config: config.clone(),
                created_at: 1_000,
                queues: config
                    .placement
                    .on(report.shard)
                    .map(|queue| QueueReport { queue, ..Default::default() })
                    .collect(),
                bytes: 0,
                over_quota: false,
                dropped: 0,
                retained_by: vec![],
                hot_keys: vec![],
                split_keys: vec![],
                slots: None,
            });
        }
        self
    }

    /// Declares a group that consumes every topic declared so far.
    pub fn declare_group(&mut self, group: &ConsumerGroup) -> &mut Self {
        for report in &mut self.reports {
            let queues = report.topics.iter().flat_map(|topic| {
                let progress = ProgressReport { topic: topic.config.name.clone(), ..Default::default() };
                topic.queues.iter().map(move |queue| ProgressReport { queue: queue.queue, ..progress.clone() })
            });
            report.groups.push(GroupReport {
                config: group.config(),
                created_at: 1_000,
                waiting: None,
                members: vec![],
                queues: queues.collect(),
                dead_letters: 0,
                stuck: vec![],
                totals: Totals::default(),
                refused: None,
                memory_full: false,
            });
        }
        self
    }

    pub fn observed(&self) -> Vec<Observed> {
        let observe = |report: &Report| Observed {
            report: Arc::new(report.clone()),
            failure: (self.down == Some(report.shard)).then(|| "no answer".into()),
        };
        self.reports.iter().map(observe).collect()
    }
}
