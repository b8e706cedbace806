//! Pulls, commits and send-backs of stock Remoting consumers, fenced by the lease.

use std::net::SocketAddr;

use super::{
    Change, Result, SCAN_BUDGET, StockQueue, Turn,
    group::{GroupId, MemberId, Tenure},
    lane::{Failure, LaneId},
    progress::Allowance,
    send::Facts,
};
use crate::model::{
    IndexEntry, Message, MessageModel, Millis, Offset, OnExhausted, QueueId, Refusal,
    RefusalKind::{Conflict, Stale},
    Start, TagFilter, limits, names, properties,
};

/// How far past a lane's progress to look for the original of a message that its holder gives up.
const GIVEN_UP_WITHIN: usize = 2048;
/// Java 4 delays an unlock by 20 s.
const LATE_UNLOCK_WITHIN: Millis = 25_000;
/// How long a consumer that would break the order gets no share of the queues.
const SHUT_OUT: u64 = 60_000;
/// The error on a dead letter whose consumer kept the real one to itself.
const UNTOLD: &str = "the consumer gave it up; see its log";

#[derive(Debug, Clone)]
pub struct Pull {
    pub group: String,
    pub from: StockQueue,
    pub offset: Offset,
    pub max_messages: usize,
    pub max_bytes: u64,
    /// `None` if the client leaves it to its heartbeat.
    pub filter: Option<TagFilter>,
}

#[derive(Debug, Clone)]
pub struct Pulled {
    pub queue: QueueId,
    pub group: GroupId,
    pub messages: Vec<(Offset, IndexEntry)>,
    pub next: Offset,
    /// The client must drop what it has fetched, and go on from `next`.
    pub moved: bool,
    pub bounds: std::ops::Range<Offset>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// It leases the queue.
    Holder,
    /// A concurrent or pulling consumer in a group that keeps no order.
    Unfenced,
    /// It keeps its own progress.
    Broadcast,
}

impl Turn<'_> {
    /// `None` for a retry or dead-letter topic that has not been needed yet.
    pub fn existing_queue(&self, queue: &StockQueue) -> Result<Option<QueueId>> {
        self.state.topic_id(&queue.topic).ok().map(|topic| self.state.queue_in(topic, queue.queue)).transpose()
    }

    fn stock_lane(&mut self, group: &str, queue: &StockQueue) -> Result<LaneId> {
        self.state.route(&queue.topic)?;
        let group = self.stock_group(group, false)?;
        let topic = self.admit_topic(group, &queue.topic)?;
        Ok(LaneId { group, queue: self.state.queue_in(topic, queue.queue)? })
    }

    /// The member behind a connection. Some clients reconnect and do not name themselves for 20 s, so an unknown
    /// connection from the host of a disconnected holder is taken for it, unless another member could be behind it.
    fn caller(&mut self, id: LaneId, address: SocketAddr) -> Option<MemberId> {
        let group = &self.state.groups[&id.group];
        if let Some(&member) = group.stock_ids.get(&address) {
            if group.members[&member].is_present() {
                self.heard(id.group, member);
            }
            return Some(member);
        }
        let lane = group.lanes.get(&id.queue)?;
        let holder = lane.lease.map(|lease| lease.member).or(lane.released_by)?;
        let is_away = |member: &MemberId| {
            group.members.get(member).is_some_and(|found| found.stock().is_some() && found.address.ip() == address.ip())
                && !group.live.members.get(member).is_some_and(|live| live.connected)
        };
        let has_stale_cache = |member: &MemberId| group.members[member].stock().is_some_and(|stock| stock.must_drop);
        if !is_away(&holder)
            || group.members.keys().any(|other| *other != holder && is_away(other) && has_stale_cache(other))
        {
            return None;
        }
        let live = self.state.group_mut(id.group).live_member(holder);
        live.expires_at = live.expires_at.max(self.now.steady + super::stock_members::SILENCE_LIMIT / 2);
        Some(holder)
    }

    fn access(&mut self, id: LaneId, member: Option<MemberId>) -> Result<Access> {
        if let Some(refusal) = member.and_then(|member| self.stock_obstacle(id.group, member)) {
            return Err(self.turn_away(id.group, refusal));
        }
        let group = &self.state.groups[&id.group];
        let stock = member.and_then(|member| group.members[&member].stock());
        let lease = group.lanes.get(&id.queue).and_then(|lane| lane.lease);
        if stock.map_or(group.model == MessageModel::Broadcasting, |stock| stock.broadcasting) {
            return Ok(Access::Broadcast);
        } else if lease.is_some_and(|lease| Some(lease.member) == member) {
            return Ok(Access::Holder);
        } else if lease.is_none() && !stock.is_some_and(|stock| stock.orderly) && !group.keeps_order() {
            return Ok(Access::Unfenced);
        }
        let name = &group.config.name;
        let Some(member) = member.filter(|_| stock.is_some_and(|stock| !stock.orderly)) else {
            return Err(Stale.because(format!(
                "group {name} keeps order, and this consumer does not hold the lock on queue {}",
                id.queue.number
            )));
        };
        let refusal = Conflict.because(format!(
            "group {name} keeps order, and member {} would break it by consuming without a lock; use an orderly \
             listener, or declare the group with ordering: None",
            names::quoted(&group.members[&member].name)
        ));
        let shut_out_until = &mut self.state.group_mut(id.group).live_member(member).shut_out_until;
        if std::mem::replace(shut_out_until, self.now.steady + SHUT_OUT) <= self.now.steady {
            self.rebalance(id.group);
        }
        Err(self.turn_away(id.group, refusal))
    }

    /// Where a consumer should go on. `None` leaves it to the client's own setting.
    pub fn stock_progress(&mut self, group: &str, queue: &StockQueue, address: SocketAddr) -> Result<Option<Offset>> {
        let id = self.stock_lane(group, queue)?;
        let (now, asker) = (self.now.steady, self.state.groups[&id.group].stock_ids.get(&address).copied());
        // A client asks when it takes a queue. If it never unlocked this one, that unlock is still to come.
        if let Some(tenure) = asker.and_then(|asker| self.tenure(id, asker)).filter(|tenure| tenure.pulled) {
            let late_unlocks = if now < tenure.late_unlocks_until { tenure.late_unlocks + 1 } else { 1 };
            *tenure = Tenure { pulled: false, late_unlocks, late_unlocks_until: now + LATE_UNLOCK_WITHIN };
        }
        let group = &self.state.groups[&id.group];
        if let Some(lane) = group.lanes.get(&id.queue) {
            return Ok((!lane.provisional).then(|| self.resume_at(id)));
        }
        let asker = group.stock_ids.get(&address).or_else(|| group.stock_ids.values().next());
        let own = asker.and_then(|asker| group.members[asker].stock()?.start);
        own.or(group.config.start_from).map(|_| self.cursor_or_start(id, own)).transpose()
    }

    pub fn stock_pull(&mut self, pull: &Pull, address: SocketAddr) -> Result<Pulled> {
        let id = self.stock_lane(&pull.group, &pull.from)?;
        let member = self.caller(id, address);
        let (access, bounds) = (self.access(id, member)?, self.bounds(id.queue));
        let mut pulled =
            Pulled { queue: id.queue, group: id.group, messages: Vec::new(), next: pull.offset, moved: false, bounds };
        let moved = |pulled, next| Ok(Pulled { next, moved: true, ..pulled });
        let must_drop = member.is_some_and(|member| {
            self.state.groups[&id.group].members[&member].stock().is_some_and(|stock| stock.must_drop)
        });
        if let Some(tenure) = member.filter(|_| access == Access::Holder).and_then(|holder| self.tenure(id, holder)) {
            tenure.pulled = true;
        }
        if access != Access::Broadcast {
            self.begin_if_made_anew(id)?;
            // The first pull fixes the start, so that a successor does not choose a later one.
            let first = pull.offset.clamp(pulled.bounds.start, pulled.bounds.end);
            if !self.is_begun(id) && pull.offset > pulled.bounds.end {
                // The client's offset comes from a topic of this name that was deleted.
                self.begin(id, None)?;
                self.emit(Change::Rewound(id, true));
            } else if !self.is_begun(id) {
                self.begin(id, Some(Start::Offset(first)))?;
            } else if self.state.lane(id).provisional {
                self.settle_through(id, first)?;
                self.emit(Change::Provisional(id, false));
            }
            let lane = self.state.lane(id);
            if lane.rewound && (must_drop || !lane.by_hold.out.is_empty()) {
                return Ok(pulled);
            } else if lane.rewound && pull.offset != self.resume_at(id) {
                return moved(pulled, self.resume_at(id));
            } else if lane.rewound {
                self.emit(Change::Rewound(id, false));
            }
        }
        let lane = (access == Access::Holder).then(|| self.state.lane(id));
        if pull.offset > pulled.bounds.end || (lane.is_none() && pull.offset < pulled.bounds.start) {
            let next = if lane.is_some() {
                self.resume_at(id)
            } else {
                pull.offset.clamp(pulled.bounds.start, pulled.bounds.end)
            };
            return moved(pulled, next);
        }
        let group = &self.state.groups[&id.group];
        if group.config.paused {
            return Ok(pulled);
        }
        let own = member.and_then(|member| group.members[&member].subscriptions.get(&pull.from.topic));
        // The client filters by text again, so too wide a filter is harmless.
        let everything = TagFilter::default();
        let filter = pull.filter.as_ref().or(own).unwrap_or(&everything);
        let from = if lane.is_some() { pull.offset.max(self.resume_at(id)) } else { pull.offset };
        let messages = pull.max_messages.clamp(1, limits::BATCH_MESSAGES);
        let allowance = Allowance { messages, bytes: pull.max_bytes.clamp(1, limits::REPLY_BYTES as u64) };
        let picked = self.pick(id, lane.is_some(), from, filter, allowance)?;
        self.effects.unfinished |= picked.next - from >= SCAN_BUDGET;
        (pulled.messages, pulled.next) = (picked.messages, picked.next);
        Ok(pulled)
    }

    /// Progress only moves forward, and only for the holder if there must be one.
    pub fn stock_commit(&mut self, group: &str, queue: &StockQueue, offset: Offset, address: SocketAddr) -> Result<()> {
        let id = self.stock_lane(group, queue)?;
        let member = self.caller(id, address);
        let just_unlocked = member.is_some()
            && self.is_begun(id)
            && self.state.lane(id).released_by == member
            && self.state.lane(id).by_hold.out.is_empty();
        if !just_unlocked && self.access(id, member)? == Access::Broadcast {
            return Ok(());
        }
        if offset > self.log.end(id.queue) {
            return Err(Refusal::invalid(format!("offset {offset} is past the end of queue {}", queue.queue)));
        }
        self.begin_if_made_anew(id)?;
        self.begin(id, Some(Start::Offset(offset)))?;
        if self.state.lane(id).rewound { Ok(()) } else { self.settle_through(id, offset) }
    }

    /// Takes back a message that a consumer failed on. A `level` below 0 gives it up. This moves no progress, and the
    /// Go client sends it on a connection of its own, so it is not checked against the lease.
    pub fn stock_send_back(
        &mut self,
        group: &str,
        (queue, offset): (QueueId, Offset),
        level: i32,
        max_retries: u32,
    ) -> Result<()> {
        let topic =
            self.state.topic_name(queue.topic).ok_or_else(|| Refusal::invalid("the message's topic was deleted"))?;
        let id = self.stock_lane(group, &StockQueue { topic: topic.into(), queue: queue.number })?;
        self.check_room_for_copies()?;
        let (_, stored) = self.log.read(queue, offset)?;
        let failures = stored.message.failures;
        let failure = Failure {
            offset,
            attempts: failures.saturating_add(1),
            crashes: 0,
            error: UNTOLD.into(),
            since: self.now.wall,
        };
        let mut copy = self.failed_copy(queue, &failure)?;
        let origin_id = copy.properties.get(properties::ORIGIN_ID).or(copy.id()).unwrap_or_default();
        copy.properties = copy.properties.with(&[(properties::ORIGIN_ID, origin_id)]);
        let ordered = self.state.groups[&id.group].keeps_order();
        if ordered || level < 0 || failures >= max_retries {
            return self.give_up(
                id.group,
                copy,
                (ordered && self.is_begun(id) && !self.is_retry_queue(queue)).then_some((queue, offset)),
            );
        }
        self.retry_later(group, &copy, if level == 0 { u64::from(failures) + 3 } else { level as u64 });
        Ok(())
    }

    /// Takes a message that a consumer sends to its own retry topic. An orderly one does so to give it up.
    pub fn stock_send_to_retry(&mut self, group: &str, mut message: Message, max_retries: Option<u32>) -> Result<()> {
        message.check()?;
        self.check_room_for_copies()?;
        let id = self.state.group_id(group)?;
        let level = message.properties.parsed(properties::DELAY_LEVEL).unwrap_or(1);
        message.properties = message.properties.with(&[(properties::DELAY_LEVEL, ""), (properties::ERROR, UNTOLD)]);
        let ordered = self.state.groups[&id].keeps_order();
        if !ordered && max_retries.is_none_or(|limit| message.failures <= limit) {
            self.retry_later(group, &message, level);
            return Ok(());
        }
        let origin = if ordered { self.find_original(id, &message)? } else { None };
        if let Some((queue, offset)) = origin {
            let (number, offset) = (queue.number.to_string(), offset.to_string());
            message.properties =
                message.properties.with(&[(properties::ORIGIN_QUEUE, &number), (properties::ORIGIN_OFFSET, &offset)]);
        }
        self.give_up(id, message, origin)
    }

    /// The copy says only which topic it came from, so look for its id where the holders are.
    fn find_original(&self, group: GroupId, copy: &Message) -> Result<Option<(QueueId, Offset)>> {
        let topic = copy.properties.get(properties::ORIGIN_TOPIC).unwrap_or_default();
        let key = crate::model::key_id(Facts::of(copy).key);
        let mut candidates = Vec::new();
        for id in self.state.queues_of(topic).map(|queue| LaneId { group, queue }).filter(|id| self.is_begun(*id)) {
            let allowance = Allowance { messages: GIVEN_UP_WITHIN, bytes: 4 * limits::REPLY_BYTES as u64 };
            let picked = self.pick(id, true, self.resume_at(id), &TagFilter::default(), allowance)?;
            let same_key = picked.messages.into_iter().filter(|(_, entry)| entry.traits.key == key);
            candidates.extend(same_key.enumerate().map(|(rank, (offset, _))| (rank, id.queue, offset)));
        }
        // It is most likely at the head of its queue.
        candidates.sort_unstable();
        for (_, queue, offset) in candidates.into_iter().take(4 * GIVEN_UP_WITHIN).filter(|_| copy.id().is_some()) {
            if self.log.read(queue, offset)?.1.message.id() == copy.id() {
                return Ok(Some((queue, offset)));
            }
        }
        Ok(None)
    }

    fn retry_later(&mut self, group: &str, copy: &Message, level: u64) {
        let queue = self.system_queue(&names::retry_topic(group));
        // The count of failures tells one round's copy from the next.
        let fingerprint = Facts::of(copy).fingerprint(queue, copy).wrapping_mul(u64::from(copy.failures) * 2 + 1);
        if self.delay(queue, copy, self.now.wall + self.level_delay(level), fingerprint).is_some() {
            self.emit(Change::Counted { group: self.state.group_ids[group], failed_attempts: 1, expired_leases: 0 });
        }
    }

    fn give_up(&mut self, id: GroupId, copy: Message, origin: Option<(QueueId, Offset)>) -> Result<()> {
        let config = &self.state.groups[&id].config;
        if config.retry.on_exhausted == OnExhausted::Block {
            let why = format!(
                "group {} has onExhausted: Block, so nothing is skipped; fix the handler, or use `orderly group skip`",
                config.name
            );
            return Err(Conflict.because(why));
        }
        let (queue, resolved) =
            (self.system_queue(&names::dead_letter_topic(&config.name.clone())), self.letters_resolved(id));
        // A message that fails again after a redrive is not a resend of its first dead letter.
        let fingerprint = Facts::of(&copy).fingerprint(queue, &copy).wrapping_mul(resolved * 2 + 1);
        self.store_letter(id, copy, origin, fingerprint);
        Ok(())
    }

    fn letters_resolved(&self, group: GroupId) -> u64 {
        let group = &self.state.groups[&group];
        group.totals.dead_letters - group.letters.pending
    }
}
