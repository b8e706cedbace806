//! Deciding which messages may go. The store then frees their space when it can.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::{Bound, Range},
};

use rustc_hash::FxHashMap;

use crate::{
    model::{IndexEntry, KeyId, MessageModel, Millis, Offset, QueueId, QueueNumber, TopicId, WhenFull, names},
    shard::{
        Change, Result, State, Turn, Wanted,
        state::{
            Topic,
            group::{Group, GroupId},
            lane::{Lane, LaneId},
        },
    },
};

/// What one tick may spend on retention. A unit is a look at an index entry.
const STEP_BUDGET: Offset = 4 * 65_536;
/// A look at a topic, a queue or a lane in memory.
const VISIT_COST: Offset = 32;
/// A look into a queue's index, whose file may have to be opened first.
const INDEX_COST: Offset = STEP_BUDGET / 32;

/// How far retention has got on its way through all queues. It takes as many ticks as that needs.
#[derive(Debug, Clone, Default)]
pub(in crate::shard) enum Sweep {
    #[default]
    Resting,
    /// It goes on with this queue of the first topic whose name is this one or a later one.
    At(String, QueueNumber),
}

impl Topic {
    /// This shard's part of the topic's quota, if it has one with this policy.
    pub fn quota_share(&self, when_full: WhenFull) -> Option<u64> {
        let quota = self.config.quota.filter(|quota| quota.when_full == when_full)?;
        Some((u128::from(quota.bytes) * self.slot_count() as u128 / u128::from(self.config.placement.slots())) as u64)
    }
}

fn floor<'a>(start: Offset, lanes: impl Iterator<Item = &'a Lane>) -> Offset {
    lanes.flat_map(|lane| [Some(lane.lowest_unsettled()), lane.lowest_dead]).flatten().fold(start, Offset::min)
}

impl State {
    /// The lowest offset of a queue that anything pins.
    pub fn floor(&self, queue: QueueId) -> Offset {
        floor(self.queue(queue).start, self.lanes_in(queue).map(|(_, lane)| lane))
    }

    fn lanes_by_queue(&self) -> FxHashMap<QueueId, Vec<&Lane>> {
        let mut lanes = FxHashMap::<_, Vec<_>>::default();
        for (queue, lane) in self.groups.values().flat_map(|group| &group.lanes) {
            lanes.entry(*queue).or_default().push(&**lane);
        }
        lanes
    }

    /// Every queue with the lowest offset that anything pins, and the offsets that it holds in full.
    pub fn extents(&self) -> Vec<(QueueId, Offset, Range<Offset>)> {
        let lanes = self.lanes_by_queue();
        let extent = |id| {
            let queue = self.queue(id);
            (id, floor(queue.start, lanes.get(&id).into_iter().flatten().copied()), queue.start..queue.end)
        };
        self.topics.iter().flat_map(|(id, topic)| topic.queue_ids(*id)).map(extent).collect()
    }

    /// An upper bound on the messages that open keys and dead letters keep from retention.
    pub fn pinned_at_most(&self) -> u64 {
        let of_group = |group: &Group| {
            group.letters.pending + group.busy_lanes().map(|(_, lane)| lane.by_hold.pending).sum::<u64>()
        };
        self.groups.values().map(|group| of_group(group)).sum()
    }

    /// A test for whether some group has yet to settle a message.
    pub fn unsettled(&self) -> impl Fn(QueueId, Offset, &IndexEntry) -> bool {
        let lanes = self.lanes_by_queue();
        move |queue, offset, entry| {
            // Without ordering a message is open under its offset, and not under its key. Testing both can only keep
            // too much.
            let holds = |lane: &&Lane| {
                lane.is_unsettled(entry.traits.key, offset) || lane.open.contains_key(&KeyId::of_offset(offset))
            };
            lanes.get(&queue).is_some_and(|lanes| lanes.iter().any(holds))
        }
    }

    /// The groups that hold a topic's messages back. `None` if no group reads it.
    pub(in crate::shard) fn retaining_groups(&self, topic: TopicId) -> Option<Vec<GroupId>> {
        let name = &self.topics[&topic].config.name;
        let owner = names::retry_group(name).and_then(|group| self.group_id(group).ok());
        let mut readers = self.readers_of(name).chain(owner).peekable();
        readers.peek()?;
        let shares = |group: &Group| [group.model, group.config.message_model].contains(&MessageModel::Clustering);
        Some(readers.filter(|id| shares(&self.groups[id])).collect())
    }
}

impl Turn<'_> {
    /// When the message at the start of a queue was stored.
    pub(in crate::shard) fn oldest(&mut self, id: QueueId) -> Result<Option<Millis>> {
        let queue = *self.state.queue(id);
        if queue.oldest.is_some() || queue.start == queue.end {
            return Ok(queue.oldest);
        }
        let oldest = self.entry(id, queue.start)?.map(|entry| entry.traits.stored_at);
        self.state.topic_mut(id.topic).queue_mut(id.number).oldest = oldest;
        Ok(oldest)
    }

    /// Goes on with the sweep, or begins the next if `may_begin`. The next step goes back to the first queue whose work
    /// was postponed.
    pub(in crate::shard) fn apply_retention(&mut self, may_begin: bool) {
        let (mut from, mut first) = match std::mem::take(&mut self.live.retention) {
            Sweep::At(topic, queue) => (Bound::Included(topic), queue),
            Sweep::Resting if may_begin => (Bound::Unbounded, 0),
            Sweep::Resting => return,
        };
        let mut budget = STEP_BUDGET;
        while let Some((_, &id)) = self.state.topic_ids.range((from, Bound::Unbounded)).next() {
            if let Some(queue) = self.sweep_topic(id, std::mem::take(&mut first), &mut budget) {
                return self.resume_sweep_at(id, queue);
            }
            from = Bound::Excluded(self.state.topics[&id].config.name.clone());
        }
    }

    fn resume_sweep_at(&mut self, topic: TopicId, queue: QueueNumber) {
        if matches!(self.live.retention, Sweep::Resting) {
            self.live.retention = Sweep::At(self.state.topics[&topic].config.name.clone(), queue);
        }
    }

    /// Returns the queue with which to go on, if the budget has run out.
    fn sweep_topic(&mut self, id: TopicId, first: QueueNumber, budget: &mut Offset) -> Option<QueueNumber> {
        let topic = &self.state.topics[&id];
        if *budget == 0 {
            return Some(first);
        }
        *budget = budget.saturating_sub(VISIT_COST);
        if topic.bytes == 0 || topic.config.name == names::DELAY_TOPIC {
            return None;
        }
        let (before, mut retaining) = (self.now.time.saturating_sub(topic.config.retention), None);
        let may_have_expired = topic.created_at < before;
        for queue in topic.queue_ids(id).filter(|queue| may_have_expired && queue.number >= first) {
            if *budget == 0 {
                return Some(queue.number);
            }
            // One unreadable queue must not keep the others' messages.
            let start = self.state.queue(queue).start;
            if self.timed_work(|turn| turn.sweep_queue(queue, before, &mut retaining, budget)) {
                self.resume_sweep_at(id, queue.number);
            }
            if self.state.queue(queue).start == start + STEP_BUDGET {
                return Some(queue.number);
            }
        }
        if self.timed_work(|turn| turn.drop_oldest(id, budget)) {
            self.resume_sweep_at(id, QueueNumber::MAX);
        }
        None
    }

    /// `retaining` is filled in when the first of the topic's queues needs it.
    fn sweep_queue(
        &mut self,
        id: QueueId,
        before: Millis,
        retaining: &mut Option<Option<Vec<GroupId>>>,
        budget: &mut Offset,
    ) -> Result<()> {
        let queue = *self.state.queue(id);
        let must_look = queue.oldest.is_none() && queue.start < queue.end;
        *budget = budget.saturating_sub(if must_look { INDEX_COST } else { VISIT_COST });
        if self.oldest(id)?.is_none_or(|oldest| oldest >= before) {
            return Ok(());
        }
        let retaining = retaining.get_or_insert_with(|| self.state.retaining_groups(id.topic));
        *budget = budget.saturating_sub(retaining.as_ref().map_or(0, Vec::len) as Offset * VISIT_COST);
        let consumed = self.consumed_below(id, retaining.as_ref())?.min(queue.start + STEP_BUDGET);
        let (mut start, mut bytes, mut oldest) = (queue.start, 0, None);
        while start < consumed.min(self.log.end(id)) && oldest.is_none() {
            start = self.scan(id, start..consumed, 256, |_, entry| {
                oldest = Some(entry.traits.stored_at).filter(|stored_at| *stored_at >= before);
                bytes += if oldest.is_none() { u64::from(entry.size) } else { 0 };
                oldest.is_none()
            })?;
        }
        if start > queue.start {
            let lanes = self.state.users_of(id.topic).count() as Offset;
            let cost = (start - queue.start).max(INDEX_COST / 8) + lanes * VISIT_COST;
            *budget = budget.saturating_sub(cost);
            self.trim(id, start, bytes, 0)?;
            self.state.topic_mut(id.topic).queue_mut(id.number).oldest = oldest;
        }
        Ok(())
    }

    /// Every group's cursor has passed the messages below this. A topic that no group reads keeps everything.
    fn consumed_below(&self, queue: QueueId, retaining: Option<&Vec<GroupId>>) -> Result<Offset> {
        let letters = names::dead_letter_group(&self.state.topics[&queue.topic].config.name)
            .and_then(|group| self.state.group_id(group).ok());
        let mut below = match letters {
            Some(group) => self.state.groups[&group].letters.resolved_below,
            None => retaining.map_or(0, |_| Offset::MAX),
        };
        for &group in retaining.into_iter().flatten() {
            below = below.min(self.cursor_or_start(LaneId { group, queue }, None)?);
        }
        Ok(below)
    }

    fn trim(&mut self, queue: QueueId, start: Offset, bytes: u64, dropped: u64) -> Result<()> {
        for id in self.state.lanes_in(queue).map(|(id, _)| id).collect::<Vec<_>>() {
            let lane = self.state.lane(id);
            if !lane.open.is_empty() && lane.cursor <= start && !self.is_read(id) {
                // Nobody will settle its open keys, which would pin their later messages for ever.
                self.emit(Change::Reset(id, start));
            }
            self.pass(id, start, false)?;
        }
        self.emit(Change::Trimmed { queue, start, bytes, dropped });
        Ok(())
    }

    /// Brings a topic back under a quota that drops messages, oldest first across its queues.
    fn drop_oldest(&mut self, id: TopicId, budget: &mut Offset) -> Result<()> {
        let topic = &self.state.topics[&id];
        let mut excess = topic.quota_share(WhenFull::DropOldest).map_or(0, |share| topic.bytes.saturating_sub(share));
        let (mut heads, mut cuts) = (BinaryHeap::new(), FxHashMap::<QueueId, (Offset, u64)>::default());
        let head = |queue, offset| {
            self.entry(queue, offset)
                .map(|found| found.map(|entry| Reverse((entry.position, queue, offset, entry.size))))
        };
        let queues = topic.queue_ids(id).filter(|_| excess > 0);
        self.log.need(queues.clone().map(|queue| Wanted::entry(queue, self.state.queue(queue).start)))?;
        for queue in queues {
            heads.extend(head(queue, self.state.queue(queue).start)?);
        }
        for _ in 0..STEP_BUDGET {
            let Some(Reverse((_, queue, offset, size))) = heads.pop().filter(|_| excess > 0) else { break };
            *budget = budget.saturating_sub(4);
            let (start, bytes) = cuts.entry(queue).or_default();
            (*start, *bytes, excess) = (offset + 1, *bytes + u64::from(size), excess.saturating_sub(size.into()));
            // The messages that were found so far are the oldest, even if the next cannot be read yet.
            let Ok(next) = head(queue, offset + 1) else { break };
            heads.extend(next);
        }
        self.log.boundary();
        cuts.into_iter().try_for_each(|(queue, (start, bytes))| {
            self.trim(queue, start, bytes, start - self.state.queue(queue).start)
        })
    }
}
