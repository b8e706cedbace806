//! Saying how topics and groups are doing.

use rustc_hash::FxHashSet;

use super::{
    Result, Turn,
    group::{GroupId, Member, MemberId, Role},
    lane::{Failure, Hold, LaneId, Phase},
    members::owner_of,
    progress::Allowance,
};
use crate::{
    model::{GroupConfig, IndexEntry, Millis, Offset, Ordering, QueueId, TagFilter, TopicId, WhenFull, limits, names},
    wire::{
        admin::Describe,
        native::Subscription,
        report::{
            GroupReport, MemberKind, MemberReport, ProgressReport, QueueReport, Report, Stuck, StuckBecause,
            TopicReport,
        },
    },
};

const STALLED_AFTER: Millis = 20_000;
const IDLE_AFTER: Millis = 10_000;
const STUCK_LISTED: usize = 64;

pub(super) struct StuckAt {
    pub why: StuckBecause,
    pub offset: Offset,
    lane: LaneId,
    member: Option<MemberId>,
    failure: Option<Failure>,
    since: Millis,
}

impl Turn<'_> {
    /// The part of a report that the rules know. What cannot be read is left out, so that a report is always there.
    pub fn describe(&self, request: &Describe) -> Report {
        let state = &*self.state;
        let topics: Vec<_> = match &request.topics {
            Some(names) => names.iter().filter_map(|name| state.topic_id(name).ok()).collect(),
            None => {
                state.topic_ids.iter().filter(|(name, _)| !names::is_system_topic(name)).map(|(_, id)| *id).collect()
            }
        };
        let groups: Vec<_> = match &request.groups {
            Some(names) => names.iter().filter_map(|name| state.group_id(name).ok()).collect(),
            None => state.group_ids.values().copied().filter(|id| state.groups[id].parent.is_none()).collect(),
        };
        Report {
            shard: state.shard,
            version: self.live.version,
            now: self.now.skew.to_wall(self.now.time),
            clock_jump: self.live.clock.doubted().0,
            wanted_replicas: state.replicas,
            feature_level: state.level(),
            shards: state.shards.clone(),
            topics: topics.into_iter().map(|id| self.topic_report(id)).collect(),
            groups: groups.into_iter().map(|id| self.group_report(id)).collect(),
            ..Report::default()
        }
    }

    fn topic_report(&self, id: TopicId) -> TopicReport {
        let topic = &self.state.topics[&id];
        let expired = self.now.time.saturating_sub(topic.config.retention);
        let may_be_old = |queue: &QueueId| self.state.queue(*queue).oldest.is_some_and(|oldest| oldest < expired);
        let holds_old = |group: &&GroupId| {
            topic.queue_ids(id).any(|queue| {
                let lane = LaneId { group: **group, queue };
                let pins = self.is_begun(lane) && !self.state.lane(lane).open.is_empty();
                (pins || may_be_old(&queue))
                    && self.progress_report(lane).oldest.is_some_and(|oldest| oldest < self.now.skew.to_wall(expired))
            })
        };
        let mut retained_by: Vec<_> = self
            .state
            .keepers(id)
            .iter()
            .flatten()
            .filter(holds_old)
            .map(|id| self.state.groups[id].config.name.clone())
            .collect();
        retained_by.sort_unstable();
        let queue = |(local, id): (usize, QueueId)| {
            let (queue, recent) = (self.state.queue(id), topic.live.recent(local));
            QueueReport { queue: id.number, start: queue.start, end: queue.end, recent }
        };
        TopicReport {
            config: topic.config.clone(),
            created_at: topic.created_at,
            queues: topic.queue_ids(id).enumerate().map(queue).collect(),
            bytes: topic.bytes,
            over_quota: topic.quota_share(WhenFull::Refuse).is_some_and(|share| {
                topic.bytes >= share || (topic.live.over_quota > 0 && topic.bytes + limits::FRAME_BYTES as u64 > share)
            }),
            dropped: topic.dropped,
            retained_by,
            hot_keys: topic.live.hot_keys(),
            split_keys: topic.live.split_keys(),
        }
    }

    fn group_report(&self, head: GroupId) -> GroupReport {
        let (group, family) = (&self.state.groups[&head], self.state.family(head));
        let mut lanes = self.named_lanes(&group.config.name, None, None).unwrap_or_default();
        // Members that are away would only add lag that nobody can act on.
        lanes.retain(|lane| lane.group == head || !self.state.groups[&lane.group].members.is_empty());
        let retries = self
            .state
            .queues_of(&names::retry_topic(&group.config.name))
            .filter(|queue| self.state.queue(*queue).end > 0);
        lanes.extend(retries.map(|queue| LaneId { group: head, queue }));
        let mut stuck: Vec<_> = lanes
            .iter()
            .filter(|lane| self.is_begun(**lane))
            .flat_map(|lane| self.stuck_in(*lane).unwrap_or_default())
            .collect();
        stuck.sort_unstable_by_key(|stuck| (stuck.since, stuck.lane.queue, stuck.offset));
        // Old parked keys, each of which holds up only itself, must not hide what may hold up a whole queue.
        if let Some(at @ STUCK_LISTED..) = stuck.iter().position(|stuck| stuck.why != StuckBecause::Parked) {
            stuck.swap(STUCK_LISTED - 1, at);
        }
        let is_concurrent = |member: &Member| member.stock().is_some_and(|stock| stock.present && !stock.orderly);
        let keeps_none = !group.config.declared && !group.keeps_order() && group.members.values().any(is_concurrent);
        GroupReport {
            config: GroupConfig {
                ordering: if keeps_none { Ordering::None } else { group.config.ordering },
                ..group.config.clone()
            },
            created_at: group.created_at,
            waiting: self.switch_obstacle(head).filter(|_| group.is_switching()).map(|obstacle| obstacle.text().into()),
            members: family.iter().flat_map(|id| self.member_reports(*id)).collect(),
            queues: lanes.into_iter().map(|lane| self.progress_report(lane)).collect(),
            dead_letters: group.letters.pending,
            stuck: stuck.into_iter().take(STUCK_LISTED).map(|stuck| self.describe_stuck(stuck)).collect(),
            totals: group.totals,
            refused: self.live.refusals.latest(&group.config.name).map(Into::into),
        }
    }

    fn member_reports(&self, group_id: GroupId) -> Vec<MemberReport> {
        let group = &self.state.groups[&group_id];
        let holders: FxHashSet<_> = group
            .lanes
            .iter()
            .filter(|(queue, _)| !self.is_retry_queue(**queue))
            .filter_map(|(_, lane)| Some(lane.lease?.member))
            .collect();
        let report = |(id, member): (&MemberId, &Member)| {
            let subscription = |(topic, filter): (&String, &TagFilter)| Subscription {
                topic: topic.clone(),
                filter: filter.to_string(),
            };
            let served = group.live.members.get(id).is_some_and(|live| live.served_at + IDLE_AFTER > self.now.steady);
            let unfenced = member.stock().is_some_and(|stock| !stock.orderly || stock.broadcasting);
            MemberReport {
                name: member.name.clone(),
                kind: match member.role {
                    Role::Resident { .. } => MemberKind::Resident,
                    Role::Visitor { .. } => MemberKind::Visitor,
                    Role::Stock(_) => MemberKind::Stock,
                },
                address: member.address.to_string(),
                subscriptions: member.subscriptions.iter().map(subscription).collect(),
                idle: !(holders.contains(id)
                    || served
                    || unfenced
                    || group.keys_out.get(id).is_some_and(|out| *out > 0)),
            }
        };
        let is_refused = |id| self.stock_obstacle(group_id, id).is_some() || self.is_shut_out(group_id, id);
        group.members.iter().filter(|(id, member)| member.is_present() && !is_refused(**id)).map(report).collect()
    }

    fn progress_report(&self, id: LaneId) -> ProgressReport {
        let group = &self.state.groups[&id.group];
        let name = |member: MemberId| group.members.get(&member).map(|member| member.name.clone());
        let (lane, cursor) = (group.lanes.get(&id.queue), self.cursor_or_start(id, None).unwrap_or_default());
        let lease = lane.and_then(|lane| lane.lease);
        let offset = lane.map_or(cursor, |lane| lane.lowest_unsettled());
        let lag = self.log.end(id.queue).saturating_sub(cursor) + lane.map_or(0, |lane| lane.by_hold.pending);
        let mut oldest = None;
        let _ = self.scan(id.queue, offset..if lag > 0 { Offset::MAX } else { 0 }, 1, |_, entry| {
            oldest.replace(self.now.skew.to_wall(entry.traits.stored_at)).is_some()
        });
        ProgressReport {
            topic: self.state.topics[&id.queue.topic].config.name.clone(),
            queue: id.queue.number,
            assignee: group.assignees.get(&id.queue).copied().and_then(name),
            holder: owner_of(&group.config.name).map(Into::into).or_else(|| name(lease?.member)),
            token: lease.map(|lease| lease.token),
            offset,
            lag,
            oldest,
            retrying: lane.map_or(0, |lane| {
                lane.open
                    .values()
                    .filter(|open| open.failure.is_some() && !matches!(open.hold, Hold::Parked | Hold::Exhausted))
                    .count() as u64
            }),
            parked_keys: lane.map_or(0, |lane| lane.by_hold.parked as u64),
        }
    }

    pub(super) fn stuck_in(&self, id: LaneId) -> Result<Vec<StuckAt>> {
        let (group, lane) = (&self.state.groups[&id.group], self.state.lane(id));
        let wall_of =
            |steady: Millis| self.now.time.saturating_sub(self.now.steady.saturating_sub(steady)) / 1000 * 1000;
        let mut stuck = Vec::new();
        for (key, open) in &lane.open {
            let stalled = open.out().filter(|_| lane.by_hold.out[key] + STALLED_AFTER <= self.now.steady);
            let (member, failure) = (open.out().map(|out| out.member), open.failure.as_deref().cloned());
            let (why, offset, since) = match (&open.hold, stalled, &failure) {
                (_, Some(out), _) => (StuckBecause::Stalled, out.offset, wall_of(lane.by_hold.out[key])),
                (Hold::Out(_), ..) if lane.is_rewound() => continue,
                (Hold::Parked, _, Some(failure)) => (StuckBecause::Parked, failure.offset, failure.since),
                (Hold::Exhausted, _, Some(failure)) => (StuckBecause::Exhausted, failure.offset, failure.since),
                // Only a key's first unsettled message can hold it up.
                (_, _, Some(failure))
                    if lane.first_again(*key).is_none_or(|first| first == failure.offset)
                        && open.out().is_none_or(|out| out.offset == failure.offset) =>
                {
                    (StuckBecause::Retrying, failure.offset, failure.since)
                }
                _ => continue,
            };
            stuck.push(StuckAt { why, offset, lane: id, member, failure, since });
        }
        let quiet = lane.live.moved_at + STALLED_AFTER <= self.now.steady && !group.config.paused;
        if let Some(lease) = lane.lease.filter(|_| quiet)
            && let Some((offset, entry)) =
                self.with_holder(id)?.filter(|(_, entry)| entry.traits.stored_at + STALLED_AFTER <= self.now.time)
        {
            let failure = stuck.extract_if(.., |stuck| stuck.offset == offset).last().and_then(|stuck| stuck.failure);
            let since = wall_of(lane.live.moved_at).max(entry.traits.stored_at);
            stuck.push(StuckAt {
                why: StuckBecause::Stalled,
                offset,
                lane: id,
                member: Some(lease.member),
                failure,
                since,
            });
        }
        Ok(stuck)
    }

    /// The message that the holder of a queue should be handling.
    fn with_holder(&self, id: LaneId) -> Result<Option<(Offset, IndexEntry)>> {
        let lane = self.state.lane(id);
        // A reset waits for a resident's running handler. A stock holder is made to drop its queue instead.
        if let (Phase::Rewound { from }, None) = (lane.phase, self.stock_holder(id)) {
            let running = lane.live.run.as_ref().map_or(Some(from), |run| Some(run.unsettled.front()?.0));
            let Some(offset) = running else { return Ok(None) };
            return Ok(self.entry(id.queue, offset)?.map(|entry| (offset, entry)));
        }
        // Nothing has gone out under a filter that the lane has yet to follow.
        if lane.history.filter() != self.state.filter_of(id) {
            return Ok(None);
        }
        Ok(self.pick_deliverable(id, self.resume_at(id), self.state.filter_of(id), Allowance::ONE)?.messages.pop())
    }

    fn describe_stuck(&self, StuckAt { why, offset, lane, member, failure, since }: StuckAt) -> Stuck {
        let message = self.log.read(lane.queue, offset).ok().map(|(_, stored)| stored.message);
        let short = |text: &str| text[..text.floor_char_boundary(limits::KEY_BYTES)].to_owned();
        Stuck {
            why,
            topic: self.state.topics[&lane.queue.topic].config.name.clone(),
            queue: lane.queue.number,
            offset,
            key: message.as_ref().and_then(|message| message.key()).map(short),
            message_id: message.as_ref().and_then(|message| message.id()).map(short),
            member: member.and_then(|member| Some(self.state.groups[&lane.group].members.get(&member)?.name.clone())),
            attempts: failure.as_ref().map_or(0, |failure| failure.attempts),
            last_error: failure.map(|failure| failure.error),
            since: self.now.skew.to_wall(since),
        }
    }
}
