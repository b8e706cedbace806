use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    Conditions, Context, Describe, Problem,
    text::{list, shell_word, shown},
};
use crate::{
    controller::View,
    model::{Placement, ShardNumber, Span},
    resources::{HotKey, HotQueue, Kind, QueueChange, ShardPlacement, SplitKey, Topic, TopicStatus},
    wire::report::{CutWait, TopicReport},
};

const HOT_LISTED: usize = 5;
const RETAINERS_LISTED: usize = 16;
/// With fewer recent sends than this for each queue, chance alone makes some queue look hot.
const HOT_SAMPLE_PER_QUEUE: u64 = 25;
const HOT_KEY_PERCENT: i32 = 5;

impl Describe for Topic {
    fn describe(&self, problem: Option<Problem>, view: &View, context: &Context) -> TopicStatus {
        let foreign = problem.as_ref().is_some_and(|problem| problem.foreign);
        let parts = if foreign { &[] } else { view.topic(self.broker_name()) };
        let placement = parts.first().map(|(_, topic)| &topic.config.placement);
        let outage =
            placement.and_then(|placed| Problem::reachable(view, placed.0.iter().map(|span| span.shard)).err());
        let waits = parts.iter().filter_map(|(_, topic)| topic.slots.as_ref()?.wait.as_ref());
        let wait = waits.min_by_key(|wait| wait.reason.is_routine());
        let held_up = wait.filter(|wait| !wait.reason.is_routine()).map(Problem::cut_waits);
        let mut conditions = Conditions::new(self, problem.as_ref().or(outage.as_ref()).or(held_up.as_ref()), context);

        let mut status = TopicStatus::default();
        status.placement = match placement {
            Some(placement) => placement.0.iter().map(|span| shard_placement(span, parts, view)).collect(),
            None => {
                let former = self.status.iter().flat_map(|status| &status.placement).cloned();
                former
                    .map(|part| ShardPlacement { leader: None, replicas_in_sync: None, feature_level: None, ..part })
                    .collect()
            }
        };
        status.queues = placement.map(|_| status.placement.iter().map(|part| part.queues).sum());
        let mut created_at = None;
        if let (Some(placement), None) = (placement, outage) {
            let holders: Vec<_> =
                parts.iter().map(|(_, topic)| *topic).filter(|topic| !topic.queues.is_empty()).collect();
            // A shard that is told late must not pass for one that lost the topic.
            created_at =
                holders.iter().map(|topic| topic.created_at).max().filter(|_| holders.len() == placement.0.len());
            count(&mut status, &holders);
            warn_of_shards(&mut conditions, placement, &holders, view);
            report_change(&mut conditions, &mut status, &holders, wait);
            warn_of_skew(&mut conditions, &status, &holders, context);
            warn_of_use(&mut conditions, &status, context);
        }
        TopicStatus { common: conditions.finish(created_at, "its earlier messages"), ..status }
    }
}

fn shard_placement(span: &Span, parts: &[(ShardNumber, &TopicReport)], view: &View) -> ShardPlacement {
    let (report, config) = (view.report(span.shard), &parts[0].1.config);
    let own = parts.iter().find(|(shard, _)| *shard == span.shard);
    let in_use = own.map(|(_, topic)| topic.queues.iter().filter(|queue| queue.is_in_use()).count() as i32);
    ShardPlacement {
        shard: span.shard.into(),
        queues: in_use.unwrap_or(config.queues_on(span.shard).into()),
        slots: config.elastic.as_ref().map(|_| span.slots.into()),
        zone: view.reachable().find_map(|(_, report)| report.shards.get(usize::from(span.shard))?.zone.clone()),
        leader: report.and_then(|report| Some(report.leader()?.name.clone())),
        replicas_in_sync: report.map(|report| format!("{}/{}", report.replicas_in_sync(), report.wanted_replicas)),
        feature_level: report.map(|report| report.feature_level.into()),
    }
}

fn count(status: &mut TopicStatus, holders: &[&TopicReport]) {
    let mut queues: Vec<_> = holders.iter().flat_map(|topic| &topic.queues).collect();
    status.messages = Some(queues.iter().map(|queue| queue.end - queue.start).sum::<u64>() as i64);
    status.bytes = Some(holders.iter().map(|topic| topic.bytes).sum::<u64>() as i64);
    status.dropped = Some(holders.iter().map(|topic| topic.dropped).sum::<u64>() as i64).filter(|dropped| *dropped > 0);
    let retainers: BTreeSet<_> = holders.iter().flat_map(|topic| &topic.retained_by).collect();
    status.retained_by = retainers.into_iter().take(RETAINERS_LISTED).cloned().collect();
    let split = holders.iter().flat_map(|topic| &topic.split_keys).take(HOT_LISTED);
    status.split_keys =
        split.map(|split| SplitKey { key: shown(&split.key), queues: split.queues.map(Into::into).into() }).collect();

    queues.retain(|queue| queue.is_in_use());
    let recent: u64 = queues.iter().map(|queue| queue.recent).sum();
    if recent < (HOT_SAMPLE_PER_QUEUE * queues.len() as u64).max(100) {
        return;
    }
    let percent = |part: u64| (part * 100 / recent).min(100) as i32;
    let others = queues.len() as u64 - 1;
    queues.retain(|queue| queue.recent * others > 2 * (recent - queue.recent));
    queues.sort_by_key(|queue| Reverse(queue.recent));
    let hot = queues.iter().take(HOT_LISTED);
    status.hot_queues =
        hot.map(|queue| HotQueue { queue: queue.queue.into(), percent: percent(queue.recent) }).collect();

    let mut keys: Vec<_> = holders.iter().flat_map(|topic| &topic.hot_keys).collect();
    keys.sort_by_key(|key| Reverse(key.recent));
    let keys = keys.iter().take(HOT_LISTED);
    let keys = keys.map(|hot| HotKey { key: shown(&hot.key), queue: hot.queue.into(), percent: percent(hot.recent) });
    status.hot_keys = keys.filter(|hot| hot.percent >= HOT_KEY_PERCENT).collect();
}

fn warn_of_shards(conditions: &mut Conditions, placement: &Placement, holders: &[&TopicReport], view: &View) {
    let reports = || placement.0.iter().filter_map(|span| view.report(span.shard));
    if let Some(report) = reports().find(|report| report.replicas_in_sync() < report.wanted_replicas.into()) {
        let (shard, in_sync, wanted) = (report.shard, report.replicas_in_sync(), report.wanted_replicas);
        let message = format!(
            "Shard {shard} has {in_sync} of {wanted} replicas in sync. Look at its pods: \
             kubectl get pods -A -l orderlymq.io/shard={shard}"
        );
        conditions.raise("Degraded", "ReplicasBehind", message);
    }
    let remedy = "Grow its volumes, shorten retention, or look at retainedBy.";
    if let Some(report) = reports().find(|report| report.disk.full) {
        conditions.raise(
            "Full",
            "DiskFull",
            format!("Sends are refused, since shard {}'s disk is full. {remedy}", report.shard),
        );
    } else if holders.iter().any(|topic| topic.over_quota) {
        let message = "Sends are refused. Raise spec.quota.size, shorten retention, or look at retainedBy.";
        conditions.raise("Full", "OverQuota", message.into());
    }
    if let Some(report) = reports().find(|report| report.disk.is_low()) {
        let message = format!("Shard {} is running out of disk. {remedy}", report.shard);
        conditions.raise("DiskPressure", "LowDisk", message);
    }
}

fn report_change(
    conditions: &mut Conditions,
    status: &mut TopicStatus,
    holders: &[&TopicReport],
    wait: Option<&CutWait>,
) {
    let slowest = || holders.iter().filter_map(|topic| topic.slots.as_ref()?.slowest.as_ref());
    if let Some(wait) = wait {
        conditions.raise("Resizing", &format!("WaitingFor{:?}", wait.reason), wait.to_string());
        status.change = Some(QueueChange { phase: "Waiting".into(), group: wait.group.clone(), messages_left: None });
    } else if let Some((group, _)) = slowest().max_by_key(|(_, left)| left) {
        let left: u64 = slowest().filter(|(found, _)| found == group).map(|(_, left)| left).sum();
        // The count is left out of the message, which would otherwise change with each report.
        let message = format!(
            "Slots have moved. Group {group} gets their new messages once it has worked off those from before the move. \
             If status.change.messagesLeft does not fall, see whether that group is blocked or has no consumers."
        );
        conditions.raise("Resizing", "Draining", message);
        status.change = Some(QueueChange {
            phase: "Draining".into(),
            group: Some(group.clone()),
            messages_left: Some(left as i64),
        });
    }
}

fn warn_of_skew(conditions: &mut Conditions, status: &TopicStatus, holders: &[&TopicReport], context: &Context) {
    let Some(hot) = status.hot_queues.first() else { return };
    let (config, queues) = (&holders[0].config, || holders.iter().flat_map(|topic| &topic.queues));
    let recent = queues().find(|queue| i32::from(queue.queue) == hot.queue).map_or(0, |queue| queue.recent);
    let mut busiest = holders.iter().filter_map(|topic| topic.slots.as_ref()?.busiest);
    let alone = busiest.find(|(_, queue, sends)| i32::from(*queue) == hot.queue && sends * 4 >= recent * 3);
    let key = status.hot_keys.iter().find(|key| key.queue == hot.queue && key.percent * 2 > hot.percent);
    let (reason, remedy) = match (&config.elastic, alone, key) {
        (None, ..) => ("HotQueue", "Groups with ordering: Key can work on its keys in parallel.".into()),
        (_, Some(_), Some(key)) => {
            ("HotKey", format!("Most have the key \"{}\", so no move of slots can help. Choose a finer key.", key.key))
        }
        (_, Some((slot, ..)), None) => {
            ("HotSlot", format!("Most go to slot {slot}, so no move of slots can help. Choose a finer key."))
        }
        (Some(_), None, _) => {
            let command = context.orderly(format!("topic balance {}", shell_word(&config.name)));
            ("HotQueue", format!("With spec.balance: true, slots move by themselves. To move them now, run: {command}"))
        }
    };
    conditions.raise("Skewed", reason, format!("Queue {} gets {}% of the sends. {remedy}", hot.queue, hot.percent));
}

fn warn_of_use(conditions: &mut Conditions, status: &TopicStatus, context: &Context) {
    if let Some(split) = status.split_keys.first() {
        let message = format!(
            "The key \"{}\" was sent to the {} {:?}, so its order is not kept. \
             Give all producers a selector that agrees with spec.keyHash.",
            split.key,
            if status.placement.iter().any(|part| part.slots.is_some()) { "slots" } else { "queues" },
            split.queues
        );
        conditions.raise("KeysSplit", "SelectorsDisagree", message);
    }
    if let Some(first) = status.retained_by.first() {
        let message = format!(
            "Messages past their retention are kept for {}. Let each consume them, or if it is no longer used, \
             see what owns it: {}",
            list(status.retained_by.iter()),
            context.orderly(format!("describe group {}", shell_word(first)))
        );
        conditions.raise("Retained", "UnconsumedMessages", message);
    }
}
