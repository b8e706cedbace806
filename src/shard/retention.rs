//! Deciding which messages may go. The store then frees their space when it can.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use rustc_hash::FxHashMap;

use super::{
    Change, Result, SCAN_BUDGET, State, Turn,
    group::GroupId,
    lane::{Lane, LaneId},
    state::Topic,
};
use crate::model::{IndexEntry, MessageModel, Millis, Offset, QueueId, TopicId, WhenFull, names};

/// The most index entries that one round of retention looks at.
const ROUND_BUDGET: Offset = 16 * SCAN_BUDGET;

impl Topic {
    /// This shard's part of the topic's quota, if it has one with this policy.
    pub fn quota_share(&self, when_full: WhenFull) -> Option<u64> {
        let quota = self.config.quota.filter(|quota| quota.when_full == when_full)?;
        Some((u128::from(quota.bytes) * self.queues.len() as u128 / u128::from(self.config.placement.queues())) as u64)
    }
}

fn floor<'a>(start: Offset, lanes: impl Iterator<Item = &'a Lane>) -> Offset {
    lanes.flat_map(|lane| [Some(lane.lowest_unsettled()), lane.lowest_dead]).flatten().fold(start, Offset::min)
}

impl State {
    /// The lowest offset of a queue that anything pins.
    pub fn floor(&self, queue: QueueId) -> Offset {
        floor(self.queue(queue).start, self.groups.values().filter_map(|group| group.lanes.get(&queue)))
    }

    fn lanes_by_queue(&self) -> FxHashMap<QueueId, Vec<&Lane>> {
        let mut lanes = FxHashMap::<_, Vec<_>>::default();
        for (queue, lane) in self.groups.values().flat_map(|group| &group.lanes) {
            lanes.entry(*queue).or_default().push(lane);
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
        let of_group = |group: &super::group::Group| {
            group.letters.pending + group.lanes.values().map(|lane| lane.by_hold.pending).sum::<u64>()
        };
        self.groups.values().map(of_group).sum()
    }

    /// A test for whether some group has yet to settle a message.
    pub fn unsettled(&self) -> impl Fn(QueueId, Offset, &IndexEntry) -> bool {
        let lanes = self.lanes_by_queue();
        move |queue, offset, entry| {
            // Either may be its unit of order, and asking for both only errs towards keeping it.
            let holds =
                |lane: &&Lane| lane.is_unsettled(entry.traits.key, offset) || lane.open.contains_key(&(offset + 1));
            lanes.get(&queue).is_some_and(|lanes| lanes.iter().any(holds))
        }
    }

    /// For each topic that any group reads: those that hold its messages back.
    pub(super) fn keepers(&self) -> FxHashMap<TopicId, Vec<GroupId>> {
        let mut keepers = FxHashMap::<_, Vec<_>>::default();
        for (id, group) in self.groups.iter().filter(|(_, group)| group.parent.is_none()) {
            let retries = names::retry_topic(&group.config.name);
            for topic in group.config.topics.iter().chain([&retries]).filter_map(|topic| self.topic_ids.get(topic)) {
                let shares = [group.model, group.config.message_model].contains(&MessageModel::Clustering);
                keepers.entry(*topic).or_default().extend(shares.then_some(*id));
            }
        }
        keepers
    }
}

impl Turn<'_> {
    /// When the message at the start of a queue was stored.
    pub(super) fn oldest(&mut self, id: QueueId) -> Result<Option<Millis>> {
        let queue = *self.state.queue(id);
        if queue.live_oldest.is_some() || queue.start == queue.end {
            return Ok(queue.live_oldest);
        }
        let oldest = self.stored_at(id, queue.start)?;
        self.state.topic_mut(id.topic).queue_mut(id.number).live_oldest = oldest;
        Ok(oldest)
    }

    pub(super) fn apply_retention(&mut self) -> Result<()> {
        let mut keepers = None;
        let mut budget = ROUND_BUDGET;
        let filled = |(id, topic): (&TopicId, &Topic)| {
            (topic.bytes > 0 && topic.config.name != names::DELAY_TOPIC).then_some(*id)
        };
        for id in self.state.topics.iter().filter_map(filled).collect::<Vec<_>>() {
            let before = self.now.wall.saturating_sub(self.state.topics[&id].config.retention);
            for queue in self.state.topics[&id].queue_ids(id) {
                while budget > 0 && self.oldest(queue)?.is_some_and(|oldest| oldest < before) {
                    let keepers = keepers.get_or_insert_with(|| self.state.keepers());
                    let (start, mut bytes) = (self.state.queue(queue).start, 0);
                    let next =
                        self.scan(queue, start..self.consumed_below(queue, keepers.get(&id))?, 256, |_, entry| {
                            bytes += if entry.traits.stored_at < before { u64::from(entry.size) } else { 0 };
                            entry.traits.stored_at < before
                        })?;
                    if next == start {
                        break;
                    }
                    budget = budget.saturating_sub(next - start);
                    self.trim(queue, next, bytes, 0)?;
                }
            }
            self.drop_oldest(id)?;
        }
        Ok(())
    }

    /// Every group's cursor has passed the messages below this. A topic that no group reads keeps everything.
    fn consumed_below(&self, queue: QueueId, keepers: Option<&Vec<GroupId>>) -> Result<Offset> {
        let letters = names::dead_letter_group(&self.state.topics[&queue.topic].config.name)
            .and_then(|group| self.state.group_id(group).ok());
        let mut below = match letters {
            Some(group) => self.state.groups[&group].letters.resolved_below,
            None => keepers.map_or(0, |_| Offset::MAX),
        };
        for &group in keepers.into_iter().flatten() {
            below = below.min(self.cursor_or_start(LaneId { group, queue }, None)?);
        }
        Ok(below)
    }

    fn trim(&mut self, queue: QueueId, start: Offset, bytes: u64, dropped: u64) -> Result<()> {
        let lanes = self.state.groups.keys().map(|&group| LaneId { group, queue }).filter(|id| self.is_begun(*id));
        for id in lanes.collect::<Vec<_>>() {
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
    fn drop_oldest(&mut self, id: TopicId) -> Result<()> {
        let topic = &self.state.topics[&id];
        let mut excess = topic.quota_share(WhenFull::DropOldest).map_or(0, |share| topic.bytes.saturating_sub(share));
        let (mut heads, mut cuts) = (BinaryHeap::new(), FxHashMap::<QueueId, (Offset, u64)>::default());
        let head = |queue, offset| {
            self.entry(queue, offset)
                .map(|found| found.map(|entry| Reverse((entry.position, queue, offset, entry.size))))
        };
        for queue in topic.queue_ids(id).filter(|_| excess > 0) {
            heads.extend(head(queue, self.state.queue(queue).start)?);
        }
        for _ in 0..ROUND_BUDGET / 4 {
            let Some(Reverse((_, queue, offset, size))) = heads.pop().filter(|_| excess > 0) else { break };
            let (start, bytes) = cuts.entry(queue).or_default();
            (*start, *bytes, excess) = (offset + 1, *bytes + u64::from(size), excess.saturating_sub(size.into()));
            heads.extend(head(queue, offset + 1)?);
        }
        cuts.into_iter().try_for_each(|(queue, (start, bytes))| {
            self.trim(queue, start, bytes, start - self.state.queue(queue).start)
        })
    }
}
