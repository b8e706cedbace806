//! A broker's metrics. All but its own role come from its [`Report`], so only a shard's leader has them.
//!
//! Labels are a shard, a topic or a group: never a queue, key or member, of which there may be any number.

use std::{collections::BTreeMap, fmt};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType::{self, Counter, Gauge},
    registry::Registry,
};

use crate::{
    model::{Millis, ShardNumber},
    wire::report::{GroupReport, Report, TopicReport},
};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `report` is `None` on a replica that does not lead.
pub fn encode(shard: ShardNumber, report: Option<Report>) -> String {
    let mut registry =
        Registry::with_prefix_and_labels("orderlymq", [("shard".into(), shard.to_string().into())].into_iter());
    registry.register_collector(Box::new(Metrics(report)));
    let mut text = String::new();
    text::encode(&mut text, &registry).expect("a String grows");
    text
}

/// Sums up each group's queues of one topic, so that a scrape's memory does not grow with their number.
pub fn by_topic(mut report: Report) -> Report {
    for group in &mut report.groups {
        group.queues.dedup_by(|queue, sum| {
            let is_same = queue.topic == sum.topic;
            if is_same {
                sum.lag += queue.lag;
                sum.workable += queue.workable;
                sum.retrying += queue.retrying;
                sum.parked_keys += queue.parked_keys;
                sum.oldest = sum.oldest.into_iter().chain(queue.oldest).min();
            }
            is_same
        });
        group.queues.shrink_to_fit();
    }
    report
}

/// A name, a type, a help text, and how to get the value.
type Metric<Value> = (&'static str, MetricType, &'static str, Value);
type Of<Subject> = fn(&Subject) -> f64;
type OfGroup = fn(&GroupReport, Millis) -> f64;

const OF_SHARD: [Metric<Of<Report>>; 8] = [
    ("shard_term", Gauge, "The Raft term, which rises with each election", |shard| shard.term as f64),
    ("shard_feature_level", Gauge, "The level that a version must support to read the shard", |shard| {
        shard.feature_level.into()
    }),
    ("shard_clock_jump_seconds", Gauge, "How far the leader's wall clock has lately jumped", |shard| {
        shard.clock_jump as f64 / 1000.0
    }),
    ("shard_replicas_wanted", Gauge, "Replicas that the shard should have", |shard| shard.wanted_replicas.into()),
    ("shard_replicas_in_sync", Gauge, "Voting replicas that are up to date", |shard| shard.replicas_in_sync() as f64),
    ("disk_size_bytes", Gauge, "The size of the fullest replica's disk", |shard| shard.disk.total_bytes as f64),
    ("disk_free_bytes", Gauge, "Free space on that disk", |shard| shard.disk.free_bytes as f64),
    ("disk_full", Gauge, "Whether sends are refused for lack of space", |shard| shard.disk.full.into()),
];

const OF_TOPIC: [Metric<Of<TopicReport>>; 9] = [
    ("topic_queues", Gauge, "Queues that sends go to", queues_in_use),
    ("topic_messages", Counter, "Messages ever stored", |topic| sum(&topic.queues, |queue| queue.end)),
    ("topic_stored_messages", Gauge, "Messages stored now", |topic| {
        sum(&topic.queues, |queue| queue.end - queue.start)
    }),
    ("topic_stored_bytes", Gauge, "Their size on one replica", |topic| topic.bytes as f64),
    ("topic_over_quota", Gauge, "Whether the quota refuses sends", |topic| topic.over_quota.into()),
    ("topic_dropped_messages", Counter, "Messages that the quota dropped", |topic| topic.dropped as f64),
    ("topic_queue_skew", Gauge, "The busiest queue's recent sends over the average queue's", |topic| {
        share_of_recent(topic, topic.queues.iter().map(|queue| queue.recent).max()) * queues_in_use(topic)
    }),
    ("topic_hottest_key_ratio", Gauge, "The busiest key's share of recent sends", |topic| {
        share_of_recent(topic, topic.hot_keys.first().map(|key| key.recent))
    }),
    ("topic_split_keys", Gauge, "Keys lately sent to two queues", |topic| topic.split_keys.len() as f64),
];

const OF_GROUP: [Metric<OfGroup>; 14] = [
    ("group_members", Gauge, "Consumers in the group", |group, _| group.members.len() as f64),
    ("group_idle_members", Gauge, "Members with nothing to do", |group, _| {
        sum(&group.members, |member| member.idle.into())
    }),
    ("group_workable_lag", Gauge, "The lag that more consumers could work off", |group, _| {
        sum(&group.queues, |queue| queue.workable)
    }),
    ("group_paused", Gauge, "Whether the group is paused", |group, _| group.config.paused.into()),
    ("group_oldest_seconds", Gauge, "The age of the oldest unsettled message", |group, now| {
        seconds_since(group.queues.iter().filter_map(|queue| queue.oldest).min(), now)
    }),
    ("group_blocked_seconds", Gauge, "For how long a message has held up its key or queue", |group, now| {
        seconds_since(group.stuck.iter().map(|stuck| stuck.since).min(), now)
    }),
    ("group_blocked_messages", Gauge, "Such messages, up to 64", |group, _| group.stuck.len() as f64),
    ("group_retrying", Gauge, "Messages that wait for a retry", |group, _| sum(&group.queues, |queue| queue.retrying)),
    ("group_parked_keys", Gauge, "Keys behind a dead letter", |group, _| sum(&group.queues, |queue| queue.parked_keys)),
    ("group_memory_full", Gauge, "Whether unfinished keys fill the group's share of memory", |group, _| {
        group.memory_full.into()
    }),
    ("group_dead_letters", Gauge, "Dead letters neither redriven nor discarded", |group, _| group.dead_letters as f64),
    ("group_dead_lettered", Counter, "Messages ever dead-lettered", |group, _| group.totals.dead_letters as f64),
    ("group_failed_attempts", Counter, "Attempts that failed", |group, _| group.totals.failed_attempts as f64),
    ("group_expired_leases", Counter, "Leases that ran out", |group, _| group.totals.expired_leases as f64),
];

fn sum<T>(items: &[T], value: impl Fn(&T) -> u64) -> f64 {
    items.iter().map(value).sum::<u64>() as f64
}

fn queues_in_use(topic: &TopicReport) -> f64 {
    sum(&topic.queues, |queue| queue.is_in_use().into())
}

fn share_of_recent(topic: &TopicReport, part: Option<u64>) -> f64 {
    part.unwrap_or(0) as f64 / sum(&topic.queues, |queue| queue.recent).max(1.0)
}

fn seconds_since(time: Option<Millis>, now: Millis) -> f64 {
    time.map_or(0.0, |time| now.saturating_sub(time) as f64 / 1000.0)
}

#[derive(Debug)]
struct Metrics(Option<Report>);

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let out = &mut encoder;
        family(out, "shard_leader", Gauge, "Whether this replica leads", [([], self.0.is_some().into())])?;
        let Some(report) = &self.0 else { return Ok(()) };
        for (name, kind, help, value) in OF_SHARD {
            family(out, name, kind, help, [([], value(report))])?;
        }
        let topics = || report.topics.iter().filter(|topic| !topic.queues.is_empty());
        for (name, kind, help, value) in OF_TOPIC {
            family(out, name, kind, help, topics().map(|topic| ([("topic", &*topic.config.name)], value(topic))))?;
        }
        for (name, kind, help, value) in OF_GROUP {
            let values = report.groups.iter().map(|group| ([("group", &*group.config.name)], value(group, report.now)));
            family(out, name, kind, help, values)?;
        }
        let retained = topics().flat_map(|topic| {
            topic.retained_by.iter().map(|group| ([("topic", &*topic.config.name), ("group", &**group)], 1.0))
        });
        family(out, "topic_retained", Gauge, "Whether the group keeps messages past their retention", retained)?;
        let mut lags = BTreeMap::new();
        for group in &report.groups {
            for queue in &group.queues {
                *lags.entry([("group", &*group.config.name), ("topic", &*queue.topic)]).or_default() +=
                    queue.lag as f64;
            }
        }
        family(out, "group_lag", Gauge, "Messages that are not settled yet", lags)
    }
}

fn family<'a, const LABELS: usize>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    kind: MetricType,
    help: &str,
    values: impl IntoIterator<Item = ([(&'static str, &'a str); LABELS], f64)>,
) -> fmt::Result {
    let mut encoder = encoder.encode_descriptor(name, help, None, kind)?;
    values.into_iter().try_for_each(|(labels, value)| match (kind, LABELS) {
        (Counter, _) => encoder.encode_family(&labels)?.encode_counter::<[(&str, &str); 0], _, f64>(&value, None),
        (_, 0) => encoder.encode_gauge(&value),
        _ => encoder.encode_family(&labels)?.encode_gauge(&value),
    })
}
