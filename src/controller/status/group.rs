use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    Conditions, Context, Describe, Problem,
    text::{list, shell_word, shown},
};
use crate::{
    controller::View,
    model::{GroupConfig, OnExhausted, Ordering, names},
    resources::{BlockedMessage, ConsumerGroup, GroupStatus, Kind, QueueAssignment, time},
    wire::report::{GroupReport, MemberKind, RETRY_GRACE, Stuck, StuckBecause},
};

const ASSIGNMENTS_LISTED: usize = 32;
const BLOCKED_LISTED: usize = 8;

impl Describe for ConsumerGroup {
    fn describe(&self, problem: Option<Problem>, view: &View, context: &Context) -> GroupStatus {
        let foreign = problem.as_ref().is_some_and(|problem| problem.foreign);
        let by_shard = if foreign { &[] } else { view.group(self.broker_name()) };
        let parts: Vec<_> = by_shard.iter().map(|(_, group)| *group).collect();

        let mut topics: BTreeSet<_> = self.spec.topics.iter().map(String::as_str).collect();
        topics.extend(parts.iter().flat_map(|group| &group.queues).map(|queue| queue.topic.as_str()));
        let (mut shards, mut missing) = (BTreeSet::new(), Vec::new());
        for topic in topics {
            match view.topic(topic).first() {
                Some((_, found)) => shards.extend(found.config.placement.0.iter().map(|span| span.shard)),
                None => {
                    shards.extend(view.numbers());
                    missing.extend(Some(topic).filter(|topic| !names::is_system_topic(topic)));
                }
            }
        }
        let outage = Problem::reachable(view, shards).err();
        let known = outage.is_none() && !parts.is_empty();
        let problem = problem
            .or(outage)
            .or_else(|| (!missing.is_empty()).then(|| Problem::missing_topics(&missing)))
            .or_else(|| parts.iter().find_map(|group| group.waiting.as_deref()).map(Problem::change_waits))
            .or_else(|| parts.iter().find_map(|group| group.refused.as_deref()).map(Problem::consumer_refused));

        let mut conditions = Conditions::new(self, problem.as_ref(), context);
        let mut status = GroupStatus::default();
        if known {
            count(&mut status, &parts);
            report_blocked(&mut conditions, &mut status, &parts, context);
            warn(&mut conditions, &status, &parts, context);
        } else {
            // A total stays true through an outage, and its rise afterwards is what makes the event.
            status.expired_leases = self.status.as_ref().filter(|_| !foreign).and_then(|former| former.expired_leases);
            conditions.set("Blocked", "Unknown", "NoReport", "See the condition Ready.".into());
        }
        // Shard 0 is the one that every group has been on from its start.
        let created_at = by_shard.first().filter(|(shard, _)| *shard == 0).map(|(_, group)| group.created_at);
        GroupStatus { common: conditions.finish(created_at, "its progress and dead letters"), ..status }
    }
}

fn count(status: &mut GroupStatus, parts: &[&GroupReport]) {
    let mut idle = BTreeMap::new();
    for member in parts.iter().flat_map(|group| &group.members) {
        *idle.entry(&member.name).or_insert(true) &= member.idle;
    }
    status.members = Some(idle.len() as i64);
    status.idle_members = Some(idle.values().filter(|idle| **idle).count() as i64);
    status.dead_letters = Some(parts.iter().map(|group| group.dead_letters as i64).sum());
    status.expired_leases = Some(parts.iter().map(|group| group.totals.expired_leases as i64).sum());

    let mut queues: Vec<_> = parts.iter().flat_map(|group| &group.queues).collect();
    status.lag = Some(queues.iter().map(|queue| queue.lag as i64).sum());
    status.retrying = Some(queues.iter().map(|queue| queue.retrying as i64).sum());
    status.parked_keys = Some(queues.iter().map(|queue| queue.parked_keys as i64).sum());
    status.oldest_unconsumed_time = queues.iter().filter_map(|queue| queue.oldest).min().map(time);

    let mut held: BTreeMap<&str, usize> = BTreeMap::new();
    queues.iter().filter_map(|queue| queue.holder.as_deref()).for_each(|holder| *held.entry(holder).or_default() += 1);
    let mut held = Vec::from_iter(held);
    held.sort_by_key(|(_, queues)| Reverse(*queues));
    let holders = list(held.iter().map(|(holder, queues)| format!("{}({queues})", shown(holder))));
    status.holders = Some(holders).filter(|holders| !holders.is_empty());

    queues.retain(|queue| queue.lag > 0 || names::retry_group(&queue.topic).is_none());
    queues.sort_by_key(|queue| (Reverse(queue.lag), &queue.topic, queue.queue));
    status.more_assignments = beyond(queues.len(), ASSIGNMENTS_LISTED);
    let listed = queues.iter().take(ASSIGNMENTS_LISTED).map(|queue| QueueAssignment {
        topic: queue.topic.clone(),
        queue: queue.queue.into(),
        member: queue.holder.as_deref().map(shown),
        lease_token: queue.token.map(|token| token as i64),
        lag: queue.lag as i64,
    });
    status.assignments = listed.collect();
}

fn beyond(count: usize, listed: usize) -> Option<i64> {
    (count > listed).then(|| (count - listed) as i64)
}

fn report_blocked(conditions: &mut Conditions, status: &mut GroupStatus, parts: &[&GroupReport], context: &Context) {
    let routine = |stuck: &Stuck| stuck.why == StuckBecause::Retrying && context.now < stuck.since + RETRY_GRACE;
    let mut stuck: Vec<_> = parts.iter().flat_map(|group| &group.stuck).filter(|stuck| !routine(stuck)).collect();
    stuck.sort_by_key(|stuck| stuck.since);
    status.more_blocked = beyond(stuck.len(), BLOCKED_LISTED);
    let listed = stuck.iter().take(BLOCKED_LISTED).map(|stuck| BlockedMessage {
        reason: format!("{:?}", stuck.why),
        topic: stuck.topic.clone(),
        queue: stuck.queue.into(),
        offset: stuck.offset as i64,
        key: stuck.key.as_deref().map(shown),
        slot: stuck.slot.map(Into::into),
        message_id: stuck.message_id.as_deref().map(shown),
        member: stuck.member.as_deref().map(shown),
        attempts: stuck.attempts.into(),
        last_error: stuck.last_error.as_deref().map(shown),
        since: time(stuck.since),
    });
    status.blocked = listed.collect();
    // A parked key holds up only itself, so whatever holds up a whole queue is explained first.
    match stuck.iter().min_by_key(|stuck| stuck.why == StuckBecause::Parked) {
        None => conditions.set("Blocked", "False", "Flowing", "No message is stuck.".into()),
        Some(worst) => {
            conditions.raise("Blocked", &format!("{:?}", worst.why), explain(worst, &parts[0].config, context))
        }
    }
}

/// Says what is stuck and why, and ends with the command that moves it.
fn explain(stuck: &Stuck, config: &GroupConfig, context: &Context) -> String {
    let Stuck { topic, queue, offset, attempts, .. } = stuck;
    let key = stuck.key.as_deref().map(|key| format!(" (key \"{}\")", shown(key)));
    let key = key.or_else(|| stuck.slot.map(|slot| format!(" (slot {slot})"))).unwrap_or_default();
    let what = format!("Offset {offset} of queue {queue} of {topic}{key}");
    let error = shown(stuck.last_error.as_deref().unwrap_or("no error was given"));
    let failed =
        format!("{what} has failed {attempts} attempt{} with \"{error}\"", if *attempts == 1 { "" } else { "s" });
    let group = shell_word(&config.name);
    let skip =
        context.orderly(format!("group skip {group} --topic={} --queue={queue} --offset={offset}", shell_word(topic)));
    let parks = (stuck.key.is_some() || stuck.slot.is_some()) && config.retry.on_exhausted == OnExhausted::ParkKey;
    let passed = if parks { "" } else { ", which lets later messages pass it," };
    let skip = format!("dead-letter it{passed} with: {skip}");
    let letters = match (&stuck.key, stuck.slot) {
        (None, Some(slot)) => format!("--slot={slot}"),
        (key, _) => format!("--key={}", shell_word(key.as_deref().unwrap_or_default())),
    };
    let dlq = |verb| context.orderly(format!("dlq {verb} {group} {letters}"));
    match stuck.why {
        StuckBecause::Retrying => {
            format!("{failed} and is being retried. Fix the handler, or {skip}")
        }
        StuckBecause::Exhausted => {
            format!("{failed} and has none left. Try it again with `{}`, or {skip}", dlq("redrive"))
        }
        StuckBecause::Stalled => format!(
            "{what} is held by {}, which reports nothing: its handler hangs, or is a stock client's and retries by \
             itself. Read that consumer's log, or {skip}",
            shown(stuck.member.as_deref().unwrap_or("a member"))
        ),
        StuckBecause::Parked => format!(
            "{failed} and is dead-lettered; its {}'s later messages wait. To go on without it, run `{}`. Once the \
             handler is fixed, deliver it again with: {}",
            if stuck.slot.is_some() { "slot" } else { "key" },
            dlq("discard"),
            dlq("redrive")
        ),
    }
}

fn warn(conditions: &mut Conditions, status: &GroupStatus, parts: &[&GroupReport], context: &Context) {
    let config = &parts[0].config;
    if config.paused {
        conditions.raise("Paused", "SpecPaused", "No messages are delivered until spec.paused is false.".into());
    } else if status.members == Some(0) && status.lag > Some(0) {
        conditions.raise("Unattended", "NoMembers", "Messages wait, and no consumer is running.".into());
    } else if config.ordering == Ordering::Queue
        && status.idle_members > Some(0)
        && status.members > Some(queue_count(parts))
    {
        let message = "There are more members than queues. With ordering: Key, all of them could work.";
        conditions.raise("MembersIdle", "MoreMembersThanQueues", message.into());
    }
    if status.dead_letters > Some(0) {
        let message = format!("List them with: {}", context.orderly(format!("dlq list {}", shell_word(&config.name))));
        conditions.raise("DeadLetters", "Unresolved", message);
    }
    if let Some(why) = parts.iter().find_map(|group| group.refused.as_deref()) {
        conditions.raise("ConsumerRefused", "Refused", Problem::consumer_refused(why).message);
    }
    if parts.iter().any(|group| group.memory_full) {
        let message = "Keys that are failing, parked or redriven fill this group's share of a broker's memory, so no further \
                       key begins. Nothing is lost. Fix the handler and redrive or discard the dead letters, or raise \
                       broker.resources.limits.memory.";
        conditions.raise("MemoryFull", "TooManyUnfinishedKeys", message.into());
    }
    let ignored = ignored_by_stock_members(config);
    if !ignored.is_empty()
        && parts.iter().flat_map(|group| &group.members).any(|member| member.kind == MemberKind::Stock)
    {
        let message =
            format!("Stock Remoting consumers do not follow {}; set that in the client.", list(ignored.iter()));
        conditions.raise("SettingsIgnored", "StockMembers", message);
    }
}

fn queue_count(parts: &[&GroupReport]) -> i64 {
    parts.iter().flat_map(|group| &group.queues).filter(|queue| names::retry_group(&queue.topic).is_none()).count()
        as i64
}

/// The fields that are set to something other than their defaults, and that a stock Remoting consumer cannot know of.
fn ignored_by_stock_members(config: &GroupConfig) -> Vec<&'static str> {
    let defaults = GroupConfig::new("", [""; 0]);
    let fields = [
        ("assignment", config.strategy != defaults.strategy),
        ("leaseDuration", config.lease != defaults.lease),
        ("ordering: Key (they hold whole queues)", config.ordering == Ordering::Key),
    ];
    fields.into_iter().filter(|(_, set)| *set).map(|(field, _)| field).collect()
}
