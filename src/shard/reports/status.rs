//! Saying how topics and groups are doing.

use super::steps::Budget;
use crate::{
    model::{
        GroupConfig, IndexEntry, KeyId, Millis, Offset, Ordering, QueueId, QueueNumber, TagFilter, TopicId, WhenFull,
        limits, names,
    },
    shard::{
        Result, Steady, Turn,
        progress::Allowance,
        state::{
            group::{GroupId, Member, MemberId, Role, owner_of},
            lane::{Failure, Hold, LaneId, OpenKey, Phase},
        },
    },
    wire::{
        native::Subscription,
        report::{
            GroupCursor, GroupReport, MemberKind, MemberReport, ProgressReport, QueueReport, RETRY_GRACE, Report,
            Stuck, StuckBecause, TopicReport, keep_longest_stuck,
        },
    },
};

const STALLED_AFTER: Millis = 20_000;
const IDLE_AFTER: Millis = 10_000;
/// To find who keeps a topic's messages past their retention, this many lanes are looked at, in its oldest queues.
const RETAINING_LANES: usize = 8_192;

pub(in crate::shard) struct StuckAt {
    pub why: StuckBecause,
    pub offset: Offset,
    lane: LaneId,
    member: Option<MemberId>,
    failure: Option<Failure>,
    since: Millis,
}

impl Turn<'_> {
    /// A report without its topics and groups.
    pub(super) fn shard_report(&self) -> Report {
        let state = &*self.state;
        Report {
            shard: state.shard,
            version: self.live.version,
            now: self.now.skew.to_wall(self.now.time),
            clock_jump: self.live.clock.doubted().0,
            wanted_replicas: state.replicas,
            feature_level: state.level(),
            shards: state.shards.clone(),
            ..Report::default()
        }
    }

    pub(super) fn topic_report(&self, id: TopicId, budget: &mut Budget) -> TopicReport {
        let topic = &self.state.topics[&id];
        let expired = self.now.time.saturating_sub(topic.config.retention);
        let retaining = self.state.retaining_groups(id).unwrap_or_default();
        let stored_at = |queue| Some((self.state.queue(queue).oldest.filter(|oldest| *oldest < expired)?, queue));
        let mut old: Vec<_> = topic.queue_ids(id).filter_map(stored_at).collect();
        old.sort_unstable();
        old.truncate((RETAINING_LANES / retaining.len().max(1)).max(1));
        let holds_old = |group: &&GroupId| {
            let of_topic = QueueId { topic: id, number: 0 }..=QueueId { topic: id, number: QueueNumber::MAX };
            let pinning = self.state.groups[*group].busy.range(of_topic);
            // Open keys can keep messages from before a queue's start, and no message is older than its topic.
            let pinning = pinning.filter(|queue| topic.created_at < expired && self.state.queue(**queue).start > 0);
            old.iter().map(|(_, queue)| queue).chain(pinning).any(|&queue| {
                let oldest = self.progress_report(LaneId { group: **group, queue }).oldest;
                oldest.is_some_and(|oldest| oldest < self.now.skew.to_wall(expired))
            })
        };
        budget.spend(4 + topic.queues.len() / 2 + retaining.len() * (1 + 4 * old.len()) / 4);
        let mut retained_by: Vec<_> =
            retaining.iter().filter(holds_old).map(|id| self.state.groups[id].config.name.clone()).collect();
        retained_by.sort_unstable();
        budget.spend_on(&retained_by);
        let mut slots = vec![0; topic.queues.len()];
        for slot in topic.table.iter().flat_map(|table| &table.slots) {
            slots[usize::from(slot.queue)] += 1;
        }
        let has_cuts = topic.table.as_ref().is_some_and(|table| !table.cuts.is_empty());
        budget.spend(topic.slot_count() / 32 + usize::from(has_cuts) * retaining.len() * topic.queues.len() / 4);
        let queue = |(local, id): (usize, QueueId)| {
            let (queue, recent) = (self.state.queue(id), topic.live.recent(local));
            QueueReport {
                queue: id.number,
                start: queue.start,
                end: queue.end,
                recent,
                slots: topic.table.as_ref().map(|_| slots[local]),
            }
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
            slots: self.slots_report(id),
        }
    }

    /// Describes the group's members and then its queues, as far as the budget goes. Also returns where to go on.
    pub(super) fn group_report(
        &self,
        head: GroupId,
        from: GroupCursor,
        budget: &mut Budget,
    ) -> (GroupReport, Option<GroupCursor>) {
        let group = &self.state.groups[&head];
        let (members, mut next, first_lane) = match from {
            GroupCursor::Member(group, member) => {
                let (members, next) = self.member_reports(head, (GroupId(group), MemberId(member)), budget);
                (members, next, 0)
            }
            GroupCursor::Queue(lane) => (Vec::new(), None, lane),
        };
        let (mut queues, mut stuck) = (Vec::new(), Vec::new());
        for (at, lane) in (first_lane..).zip(self.reported_lanes(head, first_lane)) {
            if budget.is_spent() {
                next = next.or(Some(GroupCursor::Queue(at)));
                break;
            }
            let progress = self.progress_report(lane);
            budget.spend_on(progress.assignee.iter().chain(&progress.holder).chain([&progress.topic]));
            let stuck_here = self.is_begun(lane).then(|| {
                budget.spend(self.state.lane(lane).open.len() / 2);
                self.stuck_in(lane).unwrap_or_default()
            });
            if progress.lag > 0 || !self.state.topics[&lane.queue.topic].is_retired(lane.queue.number) {
                let workable =
                    stuck_here.as_ref().map_or(progress.lag, |stuck| self.workable(lane, progress.lag, stuck));
                queues.push(ProgressReport { workable: if group.config.paused { 0 } else { workable }, ..progress });
            }
            stuck.extend(stuck_here.into_iter().flatten());
        }
        stuck.sort_unstable_by_key(|stuck| (stuck.since, stuck.lane.queue, stuck.offset));
        keep_longest_stuck(&mut stuck, |stuck| (stuck.since, stuck.why));
        budget.spend(4 + stuck.len() * 16);
        budget.spend_on(&group.config.topics);
        let is_concurrent = |member: &Member| member.stock().is_some_and(|stock| stock.present && !stock.orderly);
        let keeps_none = !group.config.declared && !group.keeps_order() && group.members.values().any(is_concurrent);
        let report = GroupReport {
            config: GroupConfig {
                ordering: if keeps_none { Ordering::None } else { group.config.ordering },
                ..group.config.clone()
            },
            created_at: group.created_at,
            waiting: self.switch_obstacle(head).filter(|_| group.is_switching()).map(|obstacle| obstacle.text().into()),
            members,
            queues,
            dead_letters: group.letters.pending,
            stuck: stuck.into_iter().map(|stuck| self.describe_stuck(stuck)).collect(),
            totals: group.totals,
            memory_full: self.keys_that_fit(head) == 0,
            refused: self.live.refusals.latest(&group.config.name).map(Into::into),
        };
        (report, next)
    }

    /// A group's lanes, begun or not, without the first `skipped`.
    fn reported_lanes(&self, head: GroupId, mut skipped: usize) -> impl Iterator<Item = LaneId> {
        let name = &self.state.groups[&head].config.name;
        let pairs = self.named_topics(name, None).into_iter().flatten();
        // Members that are away would only add lag that nobody can act on.
        let pairs = pairs.filter(move |(group, _)| *group == head || !self.state.groups[group].members.is_empty());
        let retries = self.state.queues_of(&names::retry_topic(name)).filter(|queue| self.state.queue(*queue).end > 0);
        pairs.chain(retries.map(move |queue| (head, queue.topic))).flat_map(move |pair| {
            let here = skipped.min(self.state.topics[&pair.1].queues.len());
            skipped -= here;
            self.lanes_in_topic(pair).skip(here)
        })
    }

    fn member_reports(
        &self,
        head: GroupId,
        from: (GroupId, MemberId),
        budget: &mut Budget,
    ) -> (Vec<MemberReport>, Option<GroupCursor>) {
        let mut reports = Vec::new();
        for id in self.state.family(head).into_iter().filter(|id| *id >= from.0) {
            let group = &self.state.groups[&id];
            for &member in group.members.range(if id == from.0 { from.1 } else { MemberId(0) }..).map(|(id, _)| id) {
                if budget.is_spent() {
                    return (reports, Some(GroupCursor::Member(id.0, member.0)));
                }
                let Some(report) = self.member_report(id, member) else { continue };
                let subscriptions = report.subscriptions.iter().flat_map(|each| [&each.topic, &each.filter]);
                budget.spend_on(subscriptions.chain([&report.name]));
                reports.push(report);
            }
        }
        (reports, None)
    }

    /// `None` for a member that is absent or refused.
    fn member_report(&self, group_id: GroupId, id: MemberId) -> Option<MemberReport> {
        let group = &self.state.groups[&group_id];
        let member = &group.members[&id];
        if !member.is_present() || self.stock_obstacle(group_id, id).is_some() || self.is_shut_out(group_id, id) {
            return None;
        }
        let subscription =
            |(topic, filter): (&String, &TagFilter)| Subscription { topic: topic.clone(), filter: filter.to_string() };
        let served = group.live.members.get(&id).is_some_and(|live| live.served_at + IDLE_AFTER > self.now.steady);
        let unfenced = member.stock().is_some_and(|stock| !stock.orderly || stock.broadcasting);
        let holds = group.leases_of(id).any(|(_, queue)| !self.is_retry_queue(queue));
        Some(MemberReport {
            name: member.name.clone(),
            kind: match member.role {
                Role::Session { .. } => MemberKind::Resident,
                Role::Pop { .. } => MemberKind::Visitor,
                Role::Stock(_) => MemberKind::Stock,
            },
            address: member.address.to_string(),
            subscriptions: member.subscriptions.iter().map(subscription).collect(),
            idle: !(holds || served || unfenced || group.keys_out.get(&id).is_some_and(|out| *out > 0)),
        })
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
            workable: 0,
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

    /// The part of a lane's lag that waits only for a consumer to get to it.
    fn workable(&self, id: LaneId, lag: u64, stuck: &[StuckAt]) -> u64 {
        let lane = self.state.lane(id);
        let is_in_turn = lane.lease.is_some() || self.ordering_of(id) == Ordering::Queue;
        let is_failing =
            |stuck: &StuckAt| stuck.why == StuckBecause::Retrying && stuck.since + RETRY_GRACE <= self.now.time;
        let holds_up =
            |stuck: &StuckAt| matches!(stuck.why, StuckBecause::Stalled | StuckBecause::Exhausted) || is_failing(stuck);
        if is_in_turn && (lane.live.is_waiting || stuck.iter().any(holds_up)) {
            return 0;
        }
        let is_stuck = |(key, open): &(&KeyId, &OpenKey)| {
            let is_stalled = open.out().is_some_and(|_| lane.by_hold.out[key] + STALLED_AFTER <= self.now.steady);
            matches!(open.hold, Hold::Parked | Hold::Behind | Hold::Exhausted) || is_stalled || open.failure.is_some()
        };
        let can_begin = !lane.live.is_waiting && (is_in_turn || self.keys_that_fit(id.group) > 0);
        let known = if can_begin { lag } else { lane.by_hold.pending };
        known - lane.open.iter().filter(is_stuck).map(|(_, open)| open.pending).sum::<u64>()
    }

    pub(in crate::shard) fn stuck_in(&self, id: LaneId) -> Result<Vec<StuckAt>> {
        let (group, lane) = (&self.state.groups[&id.group], self.state.lane(id));
        let wall_of = |steady: Steady| self.now.time.saturating_sub(self.now.steady.since(steady)) / 1000 * 1000;
        let mut stuck = Vec::new();
        for (key, open) in lane.open.iter() {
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
        let moved_at = lane.live.moved_at.max(self.live.took_over_at);
        let quiet = moved_at + STALLED_AFTER <= self.now.steady && !group.config.paused && !lane.live.is_waiting;
        if let Some(lease) = lane.lease.filter(|_| quiet)
            && let Some((offset, entry)) =
                self.with_holder(id)?.filter(|(_, entry)| entry.traits.stored_at + STALLED_AFTER <= self.now.time)
        {
            let failure = stuck.extract_if(.., |stuck| stuck.offset == offset).last().and_then(|stuck| stuck.failure);
            let since = wall_of(moved_at).max(entry.traits.stored_at);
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
        // A reset waits for a session consumer's running handler. A stock holder is made to drop its queue instead.
        if let (Phase::Rewound { from }, None) = (lane.phase, self.stock_holder(id)) {
            let running = lane.live.run.as_ref().map_or(Some(from), |run| Some(run.unsettled.front()?.0));
            let Some(offset) = running else { return Ok(None) };
            return Ok(self.entry(id.queue, offset)?.map(|entry| (offset, entry)));
        }
        // The holder has been given nothing under the group's new filter yet, so no message can be stalled.
        if lane.history.filter() != self.state.filter_of(id) {
            return Ok(None);
        }
        Ok(self.pick_deliverable(id, self.resume_at(id), self.state.filter_of(id), Allowance::ONE)?.messages.pop())
    }

    fn describe_stuck(&self, StuckAt { why, offset, lane, member, failure, since }: StuckAt) -> Stuck {
        let stored = self.log.read(lane.queue, offset).ok();
        let message = stored.as_ref().map(|(_, stored)| &stored.message);
        let short = |text: &str| text[..text.floor_char_boundary(limits::KEY_BYTES)].to_owned();
        Stuck {
            why,
            topic: self.state.topics[&lane.queue.topic].config.name.clone(),
            queue: lane.queue.number,
            offset,
            key: message.and_then(|message| message.key()).map(short),
            slot: stored.as_ref().and_then(|(stamp, _)| stamp.traits.key.whole_slot()),
            message_id: message.and_then(|message| message.id()).map(short),
            member: member.and_then(|member| Some(self.state.groups[&lane.group].members.get(&member)?.name.clone())),
            attempts: failure.as_ref().map_or(0, |failure| failure.attempts),
            last_error: failure.map(|failure| failure.error),
            since: self.now.skew.to_wall(since),
        }
    }
}
