//! What a shard's log adds up to: its topics, its groups with their members, and each group's progress in each queue.
//!
//! A fact that must outlive a leader is a field here, and a [`super::Change`] that sets it. [`State::apply`] carries changes
//! out and decides nothing, so the rules that choose them belong in the other folders.

mod apply;
pub(super) mod change;
pub(super) mod filter;
pub(super) mod footprint;
pub(super) mod group;
pub(super) mod history;
pub(super) mod lane;
pub(super) mod shared;
pub(super) mod slots;
pub(super) mod sparse;
pub(super) mod traffic;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Add,
};

use rustc_hash::FxHashMap;

use self::{
    filter::GroupFilter,
    footprint::Footprint,
    group::{Group, GroupId},
    lane::{Lane, LaneId, LiveLane},
    shared::Shared,
    slots::SlotTable,
    traffic::Traffic,
};
use super::stock::Lapse;
use crate::{
    model::{
        FeatureLevel, KeyId, Millis, Offset, QueueId, QueueNumber, ShardAddress, ShardNumber, Stamp, Token,
        TopicConfig, TopicId,
    },
    shard::Steady,
};

/// How many fingerprints each of the two tables of resends holds.
pub(super) const GENERATION: usize = if cfg!(test) { 1 << 10 } else { 1 << 20 };

#[derive(Debug, Clone, Default)]
pub struct State {
    pub shard: ShardNumber,
    /// How many replicas the shard should have. 0 until its founder says.
    pub replicas: u8,
    pub(super) shards: Vec<ShardAddress>,
    pub(super) topics: FxHashMap<TopicId, Shared<Topic>>,
    pub(super) groups: FxHashMap<GroupId, Shared<Group>>,
    pub(super) producers: FxHashMap<u64, Shared<Producer>>,
    /// The last number given to a topic or a group.
    pub(super) last_id: u32,
    /// The last number given to a grant or a member.
    pub(super) last_token: Token,
    /// The latest time in the log. Stored times never fall below it.
    pub(super) clock: Millis,
    pub(super) fingerprinted: u64,
    pub(super) last_fingerprint_at: Millis,
    /// When the two newest generations of fingerprints began.
    pub(super) generations: [Millis; 2],
    /// 0 until a level is logged.
    pub(super) logged_level: FeatureLevel,
    /// By the names of group and topic. A pair that is not here takes every message.
    pub(super) filters: Shared<BTreeMap<String, Shared<BTreeMap<String, GroupFilter>>>>,
    /// By the group's name and the client's id, since a client can outlive its membership and its group.
    pub(super) lapses: Shared<BTreeMap<(String, String), Lapse>>,
    pub(super) topic_ids: Shared<BTreeMap<String, TopicId>>,
    pub(super) group_ids: Shared<BTreeMap<String, GroupId>>,
    /// The topics that have a table of slots.
    pub(super) elastic: Shared<BTreeSet<TopicId>>,
    /// For each topic's name, the groups that list it. A broadcasting member's own group is left out.
    pub(super) readers: Shared<FxHashMap<String, Shared<BTreeSet<GroupId>>>>,
    /// For each topic, the groups that have had a lane or an assignment in it. Some may have been deleted since.
    pub(super) users: Shared<FxHashMap<TopicId, Shared<BTreeSet<GroupId>>>>,
    /// Of the topics, groups and filters.
    pub(super) footprint: Footprint,
}

#[derive(Debug, Clone)]
pub(super) struct Topic {
    pub config: TopicConfig,
    pub created_at: Millis,
    /// The number of the first slot on this shard, and of the first queue.
    pub first: QueueNumber,
    /// Every queue that it has had here.
    pub queues: Vec<Queue>,
    pub table: Option<SlotTable>,
    pub bytes: u64,
    pub dropped: u64,
    pub live: Traffic,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Queue {
    /// Below this, only messages that a lane or a dead letter pins are kept.
    pub start: Offset,
    pub end: Offset,
    /// When the message at `start` was stored, if that is known. It is not saved.
    pub oldest: Option<Millis>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Producer {
    pub epoch: u32,
    pub next: u64,
    /// For each unconfirmed send, up to the one before `next`: its first offset in each queue.
    pub answers: VecDeque<Vec<(QueueNumber, Offset)>>,
    pub at: Millis,
}

impl Topic {
    pub fn new(config: TopicConfig, shard: ShardNumber, created_at: Millis) -> Self {
        let (first, live) = (config.placement.on(shard).start, Traffic::default());
        let queues = vec![Queue::default(); config.queues_on(shard).into()];
        let mut topic =
            Self { config: config.clone(), created_at, first, queues, table: None, bytes: 0, dropped: 0, live };
        topic.configure(config, shard, created_at);
        topic
    }

    pub fn queue_ids(&self, topic: TopicId) -> impl Iterator<Item = QueueId> + Clone + use<> {
        (self.first..self.first + self.queues.len() as QueueNumber).map(move |number| QueueId { topic, number })
    }

    pub fn has(&self, number: QueueNumber) -> bool {
        number.checked_sub(self.first).is_some_and(|local| usize::from(local) < self.queues.len())
    }

    pub fn queue_mut(&mut self, number: QueueNumber) -> &mut Queue {
        &mut self.queues[usize::from(number - self.first)]
    }
}

impl State {
    pub fn new(shard: ShardNumber) -> Self {
        Self { shard, ..Self::default() }
    }

    /// Restores what is derived, after the state was read from a checkpoint.
    pub fn restore(&mut self) {
        (*self.topic_ids, *self.group_ids) = (
            self.topics.iter().map(|(id, topic)| (topic.config.name.clone(), *id)).collect(),
            self.groups.iter().map(|(id, group)| (group.config.name.clone(), *id)).collect(),
        );
        *self.elastic = self.topics.iter().filter(|(_, topic)| topic.table.is_some()).map(|(id, _)| *id).collect();
        self.groups.values_mut().for_each(|group| group.restore());
        self.readers.clear();
        for (&id, group) in &self.groups.clone() {
            self.index_reader(id);
            group
                .lanes
                .keys()
                .chain(group.assignees.keys())
                .for_each(|&queue| self.index_user(LaneId { group: id, queue }));
        }
        self.footprint = self.count_footprint();
    }

    /// Fails unless the footprint and the indexes are what they would be after a restart.
    #[cfg(test)]
    pub fn check_derived(&self) {
        let mut restored = self.clone();
        restored.restore();
        assert_eq!((self.footprint, &*self.elastic), (restored.footprint, &*restored.elastic));
        for (id, group) in &self.groups {
            let restored = &restored.groups[id];
            assert_eq!((&group.busy, &group.leases, &group.taken), (&restored.busy, &restored.leases, &restored.taken));
            assert!(group.members.keys().all(|member| group.has_queues(*member) == restored.has_queues(*member)));
            assert!(group.lanes.keys().all(|queue| self.users[&queue.topic].contains(id)));
        }
    }

    fn count_footprint(&self) -> Footprint {
        let filters = self.filters.values().map(|filters| filter::footprint(filters));
        let parts = self.topics.values().map(|topic| topic.footprint()).chain(filters);
        parts.chain(self.groups.values().map(|group| group.footprint())).fold(Footprint::default(), Add::add)
    }

    /// When the messages that a resend can still match were stored, if there are any.
    pub fn resend_window(&self) -> Option<std::ops::RangeInclusive<Millis>> {
        (self.fingerprinted > 0).then_some(self.generations[0]..=self.last_fingerprint_at)
    }

    /// The bytes of all messages that retention has not let go.
    pub fn bytes(&self) -> u64 {
        self.topics.values().map(|topic| topic.bytes).sum()
    }

    pub(super) fn topic_mut(&mut self, id: TopicId) -> &mut Topic {
        self.topics.get_mut(&id).expect("changes name topics that exist")
    }

    pub(super) fn queue(&self, id: QueueId) -> &Queue {
        let topic = &self.topics[&id.topic];
        &topic.queues[usize::from(id.number - topic.first)]
    }

    pub(super) fn group_mut(&mut self, id: GroupId) -> &mut Group {
        self.groups.get_mut(&id).expect("changes name groups that exist")
    }

    pub(super) fn lane(&self, id: LaneId) -> &Lane {
        &self.groups[&id.group].lanes[&id.queue]
    }

    /// For the fields that are not logged.
    fn lane_mut(&mut self, id: LaneId) -> &mut Lane {
        self.group_mut(id.group).lanes.get_mut(&id.queue).expect("the lane is begun")
    }

    pub(super) fn live_lane(&mut self, id: LaneId) -> &mut LiveLane {
        &mut self.lane_mut(id).live
    }

    /// Starts the time limit of a key's grant anew at `now`.
    pub(super) fn time_grant(&mut self, id: LaneId, key: KeyId, now: Steady) {
        self.lane_mut(id).by_hold.out.insert(key, now);
    }

    pub(super) fn topic_of(&self, queue: QueueId) -> &str {
        &self.topics[&queue.topic].config.name
    }

    /// Updates a queue's end and its topic's size for a message that was appended.
    pub fn stored(&mut self, stamp: &Stamp, size: u32) {
        let topic = self.topic_mut(stamp.queue.topic);
        topic.bytes += u64::from(size);
        let queue = topic.queue_mut(stamp.queue.number);
        if queue.start == queue.end {
            queue.oldest = Some(stamp.traits.stored_at);
        }
        queue.end = stamp.offset + 1;
        self.clock = self.clock.max(stamp.traits.stored_at);
        if stamp.traits.fingerprint != 0 {
            if self.fingerprinted.is_multiple_of(GENERATION as u64) {
                self.generations = [self.generations[1], self.clock];
            }
            (self.fingerprinted, self.last_fingerprint_at) = (self.fingerprinted + 1, self.clock);
        }
    }

    pub(super) fn readers_of(&self, topic: &str) -> impl Iterator<Item = GroupId> {
        self.readers.get(topic).into_iter().flat_map(|readers| readers.iter().copied())
    }

    /// The lanes that groups have begun in a queue, whether or not they still read its topic.
    pub(super) fn lanes_in(&self, queue: QueueId) -> impl Iterator<Item = (LaneId, &Lane)> {
        let lane = move |group| Some((LaneId { group, queue }, &**self.groups[&group].lanes.get(&queue)?));
        self.users_of(queue.topic).filter_map(lane)
    }

    pub(super) fn users_of(&self, topic: TopicId) -> impl Iterator<Item = GroupId> {
        let users = self.users.get(&topic).into_iter().flat_map(|users| users.iter().copied());
        users.filter(|group| self.groups.contains_key(group))
    }

    /// The broadcasting group that `group` belongs to if it is one member's own, and otherwise `group` itself.
    pub(super) fn head_of(&self, group: GroupId) -> GroupId {
        self.groups[&group].parent.unwrap_or(group)
    }

    /// A group and, if it broadcasts, the own group of each member.
    pub(super) fn family(&self, group: GroupId) -> Vec<GroupId> {
        std::iter::once(group).chain(self.groups[&group].children.iter().copied()).collect()
    }

    /// Those that have open keys or a stock holder.
    pub(super) fn busy_lanes_of(&self, group: GroupId) -> Vec<LaneId> {
        self.groups[&group].busy.iter().map(|&queue| LaneId { group, queue }).collect()
    }

    pub(super) fn lanes_of(&self, group: GroupId) -> Vec<LaneId> {
        self.groups[&group].lanes.keys().map(|&queue| LaneId { group, queue }).collect()
    }
}
