//! Carrying a change out, and keeping the state's indexes and its footprint in step.

use super::{
    State, Topic,
    filter::{self, GroupFilter},
    group::{Group, GroupId},
    lane::{Hold, Lane, LaneId, Phase},
};
use crate::{
    model::{GroupConfig, Millis, ShardNumber, TopicConfig, TopicId, limits},
    shard::{Change, stock::Lapse},
};

impl State {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Replicas(replicas) => self.replicas = replicas,
            Change::Shards(shards) => self.shards = shards,
            Change::Topic { id, config, at } => self.put_topic(id, config, at),
            Change::TopicDeleted(id) => self.remove_topic(id),
            Change::Trimmed { queue, start, bytes, dropped } => {
                let topic = self.topic_mut(queue.topic);
                (topic.bytes, topic.dropped) = (topic.bytes - bytes, topic.dropped + dropped);
                let queue = topic.queue_mut(queue.number);
                (queue.start, queue.oldest) = (start, None);
            }
            Change::Numbered { number, firsts, at } => {
                let producer = &mut **self.producers.entry(number.producer).or_default();
                producer.answers.push_back(firsts);
                let unconfirmed = (number.sequence + 1 - number.confirmed) as usize;
                producer.answers.drain(..producer.answers.len().saturating_sub(unconfirmed));
                (producer.epoch, producer.next, producer.at) = (number.epoch, number.sequence + 1, at);
            }
            Change::ProducersForgotten { idle_before } => {
                self.producers.retain(|_, producer| producer.at >= idle_before)
            }
            Change::Group { id, config, parent, at } => self.put_group(id, config, parent, at),
            Change::GroupDeleted(id) => self.remove_group(id),
            Change::Mode { group, ordering, model } => {
                let group = self.group_mut(group);
                (group.ordering, group.model) = (ordering, model);
            }
            Change::Member { group, id, member } => {
                self.last_token = self.last_token.max(id.0);
                self.edit_group(group, |group| group.put_member(id, member));
            }
            Change::MemberGone { group, id, at } => self.edit_group(group, |group| group.remove_member(id, at)),
            Change::Assigned(lane, member) => {
                self.index_user(lane);
                self.edit_group(lane.group, |group| group.assign(lane.queue, Some(member)));
            }
            Change::Counted { group, failed_attempts, expired_leases } => {
                let totals = &mut self.group_mut(group).totals;
                totals.failed_attempts += failed_attempts;
                totals.expired_leases += expired_leases;
            }
            Change::Granted(id, lease) => {
                self.last_token = self.last_token.max(lease.token);
                self.edit_lane(id, |lane| lane.grant(lease));
            }
            Change::Released(id, freely) => self.edit_lane(id, |lane| lane.release(freely)),
            Change::Cursor(id, cursor) => self.edit_lane(id, |lane| lane.cursor = cursor),
            Change::Key(id, key, open) => {
                if let Some(Hold::Out(out)) = open.as_ref().map(|open| &open.hold) {
                    self.last_token = self.last_token.max(out.token);
                }
                self.edit_group(id.group, |group| group.put_key(id.queue, key, open));
            }
            Change::Again(id, key, offset, wanted) => self.edit_lane(id, |lane| lane.put_again(key, offset, wanted)),
            Change::Reset(id, cursor) => self.edit_lane(id, |lane| lane.reset(cursor)),
            Change::Rewound(id, true) => self.edit_lane(id, Lane::rewind),
            Change::Provisional(id, true) => self.edit_lane(id, |lane| lane.phase = Phase::Provisional),
            Change::Rewound(id, false) => self.edit_lane(id, |lane| lane.phase = Phase::Open),
            Change::Provisional(id, false) => {
                self.edit_lane(id, |lane| lane.phase = if lane.is_rewound() { lane.phase } else { Phase::Open })
            }
            Change::DeadLettered { group, origin } => {
                if let Some((queue, offset)) = origin {
                    self.edit_lane(LaneId { group, queue }, |lane| {
                        lane.lowest_dead = Some(lane.lowest_dead.map_or(offset, |lowest| lowest.min(offset)))
                    });
                }
                let head = self.group_mut(self.head_of(group));
                head.letters.pending += 1;
                head.totals.dead_letters += 1;
            }
            Change::Resolved { group, key, below, count } => {
                if self.edit_group(group, |group| group.letters.resolve(key, below, count)) == 0 {
                    for group in self.family(group) {
                        let pinning =
                            self.group_mut(group).lanes.values_mut().filter(|lane| lane.lowest_dead.is_some());
                        pinning.for_each(|lane| lane.lowest_dead = None);
                    }
                }
            }
            Change::Time(time) => self.clock = self.clock.max(time),
            Change::Level(level) => self.logged_level = level,
            Change::Filter { group, topic, filter } => self.put_filter(group, topic, filter),
            Change::Marked(id, mark) => self.edit_lane(id, |lane| lane.history.add(mark)),
            Change::InStep(id, member, true) => drop(self.edit_lane(id, |lane| lane.in_step.insert(member))),
            Change::InStep(id, member, false) => drop(self.edit_lane(id, |lane| lane.in_step.remove(&member))),
            Change::Lapsed { group, client_id, lapse } => self.put_lapse((group, client_id), lapse),
            Change::RetryDelayed { group, level, offset } => {
                self.group_mut(group).delayed_retries.insert(level, offset);
            }
            Change::Cut { topic, moves, at } => self.edit_topic(topic, |topic, _| topic.cut(&moves, at)),
            Change::CutForgotten(topic) => {
                self.edit_topic(topic, |topic, _| topic.table.iter_mut().for_each(|table| table.forget_cut()))
            }
            Change::Listed { topic, queues, at } => {
                self.edit_topic(topic, |topic, shard| topic.list(queues, shard, at))
            }
        }
    }

    fn edit_topic(&mut self, id: TopicId, edit: impl FnOnce(&mut Topic, ShardNumber)) {
        let topic = &mut **self.topics.get_mut(&id).expect("changes name topics that exist");
        self.footprint -= topic.footprint();
        edit(topic, self.shard);
        self.footprint += topic.footprint();
    }

    fn edit_group<T>(&mut self, id: GroupId, edit: impl FnOnce(&mut Group) -> T) -> T {
        let group = &mut **self.groups.get_mut(&id).expect("changes name groups that exist");
        self.footprint -= group.footprint();
        let edited = edit(group);
        self.footprint += group.footprint();
        edited
    }

    pub(in crate::shard) fn edit_lane<T>(&mut self, id: LaneId, edit: impl FnOnce(&mut Lane) -> T) -> T {
        let (before, edited, after) =
            self.edit_group(id.group, |group| (group.lanes.len(), group.edit_lane(id.queue, edit), group.lanes.len()));
        if after > before {
            self.index_user(id);
        }
        edited
    }

    fn put_topic(&mut self, id: TopicId, config: TopicConfig, at: Millis) {
        self.last_id = self.last_id.max(id.0);
        if config.elastic.is_some() {
            self.elastic.insert(id);
        }
        if self.topics.contains_key(&id) {
            return self.edit_topic(id, |topic, shard| topic.configure(config, shard, at));
        }
        self.topic_ids.insert(config.name.clone(), id);
        let topic = Topic::new(config, self.shard, at);
        self.footprint += topic.footprint();
        self.topics.insert(id, topic.into());
    }

    fn remove_topic(&mut self, id: TopicId) {
        let Some(topic) = self.topics.remove(&id) else { return };
        let name = &topic.config.name;
        self.footprint -= topic.footprint();
        self.topic_ids.remove(name);
        self.elastic.remove(&id);
        // A new topic of this name may lie on other shards, which have yet to agree.
        for filters in self.filters.values_mut().filter(|filters| filters.contains_key(name)) {
            filters.entry(name.clone()).and_modify(|filter| *filter = GroupFilter::Proposed(filter.tags().clone()));
        }
        for group in self.users_of(id).collect::<Vec<_>>() {
            self.edit_group(group, |group| topic.queue_ids(id).for_each(|queue| group.forget_queue(queue)));
        }
        self.users.remove(&id);
    }

    fn put_group(&mut self, id: GroupId, config: GroupConfig, parent: Option<GroupId>, at: Millis) {
        (self.last_id, self.clock) = (self.last_id.max(id.0), self.clock.max(at));
        if self.groups.contains_key(&id) {
            self.unindex_reader(id);
            self.edit_group(id, |group| group.configure(config));
        } else {
            let group = Group::new(&config, parent, at);
            self.footprint += group.footprint();
            self.groups.insert(id, group.into());
            self.group_ids.insert(config.name, id);
        }
        self.index_reader(id);
        if let Some(parent) = parent {
            self.group_mut(parent).children.insert(id);
        }
    }

    fn remove_group(&mut self, id: GroupId) {
        self.unindex_reader(id);
        let group = self.groups.remove(&id).expect("changes name groups that exist");
        self.footprint -= group.footprint();
        self.group_ids.remove(&group.config.name);
        for queue in group.lanes.keys().chain(group.assignees.keys()) {
            self.users.get_mut(&queue.topic).map(|users| users.remove(&id));
        }
        if let Some(filters) = self.filters.remove(&group.config.name) {
            self.footprint -= filter::footprint(&filters);
        }
        if let Some(parent) = group.parent {
            self.group_mut(parent).children.remove(&id);
        }
    }

    pub(super) fn index_user(&mut self, id: LaneId) {
        if !self.users.get(&id.queue.topic).is_some_and(|users| users.contains(&id.group)) {
            self.users.entry(id.queue.topic).or_default().insert(id.group);
        }
    }

    pub(super) fn index_reader(&mut self, id: GroupId) {
        let group = &self.groups[&id];
        for topic in group.config.topics.iter().filter(|_| group.parent.is_none()) {
            self.readers.entry(topic.clone()).or_default().insert(id);
        }
    }

    fn unindex_reader(&mut self, id: GroupId) {
        for topic in &self.groups[&id].config.topics {
            if self.readers.get_mut(topic).is_some_and(|readers| readers.remove(&id) && readers.is_empty()) {
                self.readers.remove(topic);
            }
        }
    }

    fn put_lapse(&mut self, client: (String, String), lapse: Option<Lapse>) {
        self.lapses.remove(&client);
        self.lapses.extend(lapse.map(|lapse| (client, lapse)));
        if self.lapses.len() > limits::LAPSES {
            let oldest = self.lapses.iter().min_by_key(|(_, lapse)| lapse.at).map(|(client, _)| client.clone());
            self.lapses.remove(&oldest.expect("there are many"));
        }
    }
}
