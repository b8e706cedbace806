//! Declaring, finding and deleting topics and groups.

use super::{
    Change, Result, State, Turn,
    state::{
        Topic,
        footprint::{config_bytes, topic_bytes},
        group::{Group, GroupId, Role},
        lane::{Hold, LaneId},
    },
};
use crate::{
    model::{
        GroupConfig, KeyHash, MessageModel, Ordering, Placement, QueueId, QueueNumber, Refusal,
        RefusalKind::{Conflict, NoGroup, NoTopic},
        SLOTS_LEVEL, ShardAddress, SlotId, SlotNumber, Span, TopicConfig, TopicId, limits,
        names::{self, quoted},
    },
    wire::{
        admin::{Assign, DeclareGroup, DeclareTopic, DeleteGroup, DeleteTopic},
        native::Route,
    },
};

impl State {
    pub fn shards(&self) -> Vec<ShardAddress> {
        let mut shards = self.shards.clone();
        shards.resize(shards.len().max(usize::from(self.shard) + 1), ShardAddress::default());
        shards
    }

    /// The names of the declared topics, and of every group's retry topic.
    pub fn topic_names(&self) -> Vec<String> {
        let listed = |name: &&String| names::retry_group(name).is_none() && *name != names::DELAY_TOPIC;
        let heads = self.groups.values().filter(|group| group.parent.is_none());
        self.topic_ids
            .keys()
            .filter(listed)
            .cloned()
            .chain(heads.map(|group| names::retry_topic(&group.config.name)))
            .collect()
    }

    /// Retry and dead-letter topics always have a route, and are made when they are first needed.
    pub fn route(&self, topic: &str) -> Result<Route> {
        let shards = self.shards();
        if let Some(group) = names::retry_group(topic).or_else(|| names::dead_letter_group(topic)) {
            names::check_group(group)?;
            return Ok(Route {
                placement: one_per_shard(shards.len()),
                listed: None,
                key_hash: KeyHash::default(),
                shards,
            });
        }
        let Topic { config, table, .. } = &*self.topics[&self.topic_id(topic)?];
        let listed = table.as_ref().map(|table| table.listed);
        Ok(Route { placement: config.placement.clone(), listed, key_hash: config.key_hash, shards })
    }

    pub(super) fn topic_id(&self, name: &str) -> Result<TopicId> {
        self.topic_ids.get(name).copied().filter(|_| name != names::DELAY_TOPIC).ok_or_else(|| undeclared(name, 8))
    }

    pub fn topic_name(&self, id: TopicId) -> Option<&str> {
        self.topics.get(&id).map(|topic| topic.config.name.as_str())
    }

    /// The number of a topic's first queue on this shard. Stock clients count from it.
    pub fn first_queue(&self, topic: &str) -> Result<QueueNumber> {
        match self.topic_id(topic) {
            Ok(id) => Ok(self.topics[&id].first),
            Err(_) => self.route(topic).map(|_| self.shard),
        }
    }

    pub fn queue_id(&self, topic: &str, number: QueueNumber) -> Result<QueueId> {
        self.queue_in(self.topic_id(topic)?, number)
    }

    pub(super) fn queue_in(&self, topic: TopicId, number: QueueNumber) -> Result<QueueId> {
        let found = &self.topics[&topic];
        if !found.has(number) {
            return Err(Refusal::invalid(format!(
                "topic {} has no queue {number} on shard {}; it has {} queues, so fetch its route again",
                found.config.name,
                self.shard,
                found.config.queues()
            )));
        }
        Ok(QueueId { topic, number })
    }

    pub(super) fn slot_in(&self, topic: TopicId, number: SlotNumber) -> Result<SlotId> {
        let found = &self.topics[&topic];
        match found.table {
            _ if found.has_slot(number) => Ok(SlotId { topic, number }),
            None => self.queue_in(topic, number),
            Some(_) => Err(Refusal::invalid(format!(
                "topic {} has no slot {number} on shard {}; it has {} slots, so fetch its route again",
                found.config.name,
                self.shard,
                found.config.placement.slots()
            ))),
        }
    }

    /// The queues that may hold a slot's messages, the present one first.
    pub(super) fn queues_of_slot(&self, slot: SlotId) -> impl Iterator<Item = QueueId> {
        let Topic { table, first, .. } = &*self.topics[&slot.topic];
        let moved = table.iter().flat_map(move |table| table.queues_of(slot.number - first));
        moved.map(move |local| QueueId { number: first + local, ..slot }).chain(table.is_none().then_some(slot))
    }

    /// The numbers of all queues that a topic has had on this shard.
    pub fn queue_numbers(&self, topic: &str) -> Result<std::ops::Range<QueueNumber>> {
        match self.topic_id(topic).map(|id| &self.topics[&id]) {
            Ok(found) => Ok(found.first..found.first + found.queues.len() as QueueNumber),
            Err(_) => Ok(self.route(topic)?.placement.on(self.shard)),
        }
    }

    pub(super) fn group_id(&self, name: &str) -> Result<GroupId> {
        let found = self.group_ids.get(name).copied().filter(|id| self.groups[id].parent.is_none());
        found.ok_or_else(|| {
            NoGroup.because(format!("there is no group {}; `orderly get consumergroups` lists them", quoted(name)))
        })
    }

    /// A group's settings, or those that a pop consumer's first use would give it.
    pub fn group_config(&self, name: &str) -> Result<GroupConfig> {
        names::check_group(name)?;
        Ok(self
            .group_id(name)
            .map_or_else(|_| implicit_group(name, Ordering::Key), |id| self.groups[&id].config.clone()))
    }

    /// Whether the group is declared as broadcasting, so that each session or pop consumer in it has progress of its
    /// own.
    pub(super) fn has_own_groups(&self, group: &str) -> bool {
        let group = self.group_id(group).map(|id| &self.groups[&id]);
        group.is_ok_and(|group| group.config.declared && group.model == MessageModel::Broadcasting)
    }

    /// This shard's queues of a topic, if it exists.
    pub(super) fn queues_of(&self, topic: &str) -> impl Iterator<Item = QueueId> + use<> {
        self.topic_ids.get(topic).map(|id| self.topics[id].queue_ids(*id)).into_iter().flatten()
    }
}

pub(super) fn implicit_group(name: &str, ordering: Ordering) -> GroupConfig {
    GroupConfig { declared: false, ordering, ..GroupConfig::new(name, [""; 0]) }
}

fn one_per_shard(shards: usize) -> Placement {
    Placement((0..shards as u16).map(|shard| Span { shard, slots: 1 }).collect())
}

/// The refusal for a topic that nobody has declared, with the manifest that would.
pub fn undeclared(name: &str, queues: QueueNumber) -> Refusal {
    if let Err(refusal) = names::check_topic(name) {
        return NoTopic.because(refusal.text);
    }
    let words: Vec<_> =
        name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let resource = words.join("-").to_ascii_lowercase();
    // Whoever asks for one queue wants one order over all messages.
    let slots = if queues > 1 { format!("slots: {}, ", queues.max(256)) } else { String::new() };
    NoTopic.because(format!(
        "topic {name} is not declared; apply this manifest with `kubectl apply -f` or `orderly apply -f`: \
         {{apiVersion: orderlymq.io/v1alpha1, kind: Topic, metadata: {{name: \"{resource}\"}}, \
         spec: {{topicName: \"{name}\", {slots}queues: {queues}}}}}"
    ))
}

fn check_owner(what: &str, name: &str, owner: &Option<String>, claims: [&Option<String>; 2]) -> Result<()> {
    match owner {
        Some(current) if !claims.contains(&owner) => Err(Conflict
            .because(format!("{what} {name} belongs to {}; change it there, or use another name", quoted(current)))),
        _ => Ok(()),
    }
}

impl Turn<'_> {
    pub fn set_replicas(&mut self, replicas: u8) {
        if self.state.replicas != replicas {
            self.emit(Change::Replicas(replicas));
        }
    }

    pub fn set_shards(&mut self, shards: Vec<ShardAddress>) -> Result<()> {
        Refusal::past_limit("shards", shards.len(), limits::SHARDS)?;
        let declared = self
            .state
            .topics
            .values()
            .map(|topic| &topic.config)
            .filter(|config| !names::is_system_topic(&config.name));
        for config in declared {
            if let Some(span) = config.placement.0.iter().find(|span| usize::from(span.shard) >= shards.len()) {
                return Err(Conflict.because(format!(
                    "shard {} holds queues of topic {}; keep the shard, or first delete the topic with deletionPolicy: Delete",
                    span.shard, config.name
                )));
            }
        }
        if self.state.shards != shards {
            self.emit(Change::Shards(shards));
        }
        Ok(())
    }

    pub fn declare_topic(&mut self, DeclareTopic { config, replacing }: DeclareTopic) -> Result<()> {
        config.check()?;
        if config.elastic.is_some() && self.state.level() < SLOTS_LEVEL {
            return Err(Conflict.because(format!(
                "a topic with slots needs feature level {SLOTS_LEVEL}, and shard {} is at {}; finish its upgrade first",
                self.state.shard,
                self.state.level()
            )));
        }
        let bytes = topic_bytes(&config, self.state.shard);
        let Ok(id) = self.state.topic_id(&config.name) else {
            Refusal::past_limit("topics", self.state.topics.len() + 1, limits::TOPICS)?;
            self.check_memory("this topic", bytes)?;
            self.create_topic(config);
            return Ok(());
        };
        let old = &self.state.topics[&id].config;
        check_owner("topic", &old.name, &old.owner, [&config.owner, &replacing])?;
        config.check_follows(old)?;
        if *old != config {
            self.check_memory("the topic's further queues", bytes.saturating_sub(topic_bytes(old, self.state.shard)))?;
            self.emit(Change::Topic { id, config, at: self.now.time });
            self.wake_readers(id);
            self.resize(id);
        }
        Ok(())
    }

    /// The groups that read a topic, with each broadcasting member's own.
    pub(super) fn groups_of(&self, topic: TopicId) -> impl Iterator<Item = GroupId> {
        self.state.readers_of(&self.state.topics[&topic].config.name).flat_map(|head| self.state.family(head))
    }

    /// The polls that are waiting know nothing of a topic's new queues.
    pub(super) fn wake_readers(&mut self, topic: TopicId) {
        self.groups_of(topic).collect::<Vec<_>>().into_iter().for_each(|group| self.wake_pulls(group));
    }

    pub(super) fn create_topic(&mut self, config: TopicConfig) -> TopicId {
        let id = TopicId(self.state.last_id + 1);
        // The polls that are waiting know nothing of this topic, or wait for an earlier one of its name.
        let owner = names::retry_group(&config.name).and_then(|group| self.state.group_id(group).ok());
        let readers = self.state.readers_of(&config.name).chain(owner).flat_map(|head| self.state.family(head));
        readers.collect::<Vec<_>>().into_iter().for_each(|group| self.wake_pulls(group));
        self.emit(Change::Topic { id, config, at: self.now.time });
        id
    }

    /// This shard's queue of a retry or dead-letter topic.
    pub(super) fn system_queue(&mut self, name: &str) -> QueueId {
        let placement = one_per_shard(usize::from(self.state.shard) + 1);
        let known = self.state.topic_ids.get(name).copied();
        let topic = known.unwrap_or_else(|| self.create_topic(TopicConfig { placement, ..TopicConfig::new(name, 1) }));
        QueueId { topic, number: self.state.shard }
    }

    pub fn delete_topic(&mut self, DeleteTopic { name, owner }: DeleteTopic) -> Result<()> {
        names::check_topic(&name)?;
        if let Ok(id) = self.state.topic_id(&name) {
            check_owner("topic", &name, &self.state.topics[&id].config.owner, [&owner; 2])?;
            let busy = |group| self.state.groups[&group].busy.iter().map(move |&queue| LaneId { group, queue });
            let held = self.state.users_of(id).flat_map(busy).filter(|lane| lane.queue.topic == id);
            for lane in held.collect::<Vec<_>>() {
                self.note_lapse(lane);
            }
            self.state.users_of(id).collect::<Vec<_>>().into_iter().for_each(|group| self.wake_pulls(group));
            self.emit(Change::TopicDeleted(id));
        }
        Ok(())
    }

    pub fn declare_group(&mut self, DeclareGroup { config, replacing }: DeclareGroup) -> Result<()> {
        config.check()?;
        let Ok(id) = self.state.group_id(&config.name) else {
            self.check_memory("this group", config_bytes(&config))?;
            return self.create_group(config, None).map(drop);
        };
        let old = &self.state.groups[&id].config;
        check_owner("group", &old.name, &old.owner, [&config.owner, &replacing])?;
        self.check_memory("the group's further topics", config_bytes(&config).saturating_sub(config_bytes(old)))?;
        self.record_unordered_past(id);
        for id in self.state.family(id) {
            let group = &self.state.groups[&id];
            let new =
                if group.parent.is_some() { own_config(&config, group.config.name.clone()) } else { config.clone() };
            self.reconfigure(id, new);
        }
        Ok(())
    }

    pub(super) fn reconfigure(&mut self, id: GroupId, config: GroupConfig) {
        let Group { config: old, parent, created_at, .. } = &*self.state.groups[&id];
        if *old == config {
            return;
        }
        let new_retry = old.retry != config.retry;
        let must_rejoin = (old.lease, old.handler_timeout, old.declared)
            != (config.lease, config.handler_timeout, config.declared)
            || old.topics.iter().any(|topic| !config.topics.contains(topic));
        let new_topics = old.declared && old.topics != config.topics;
        let change = Change::Group { id, config, parent: *parent, at: *created_at };
        // These come before the new settings are logged. A request that is cut short between two entries then still
        // finds a difference when it is repeated, and does the rest.
        for lane in self.state.busy_lanes_of(id).into_iter().filter(|_| new_retry) {
            self.make_ready(lane, |hold| *hold == Hold::Exhausted);
        }
        if new_topics {
            self.distrust_retry_readers(id);
        }
        self.emit(change);
        if must_rejoin {
            // A session consumer learns the group's settings, and is checked against them, only when it joins. Ending
            // its session makes it join again.
            self.state.group_mut(id).live.members.values_mut().for_each(|member| member.session = 0);
        }
        self.switch_mode(id);
    }

    pub(super) fn create_group(&mut self, config: GroupConfig, parent: Option<GroupId>) -> Result<GroupId> {
        Refusal::past_limit("groups", self.state.groups.len() + 1, limits::GROUPS)?;
        let id = GroupId(self.state.last_id + 1);
        // Strictly after every stored message, so that "latest" can mean "since the group was made".
        self.emit(Change::Group { id, config, parent, at: self.now.time.max(self.state.clock + 1) });
        Ok(id)
    }

    /// The named group, made from `first_use` if it does not exist.
    pub(super) fn group_on_first_use(
        &mut self,
        name: &str,
        first_use: impl FnOnce() -> GroupConfig,
    ) -> Result<GroupId> {
        self.state
            .group_id(name)
            .or_else(|_| names::check_group(name).and_then(|()| self.create_group(first_use(), None)))
    }

    /// Says why a group, which need not exist, cannot read `topics`.
    pub(super) fn check_topics<'t>(&self, name: &str, topics: impl IntoIterator<Item = &'t str>) -> Result<()> {
        let config = self.state.group_id(name).ok().map(|id| &self.state.groups[&id].config);
        let listed = config.map_or(&[][..], |config| &config.topics);
        let (mut read, mut stored) = (listed.len(), self.state.topics.len());
        for topic in topics {
            if self.state.topic_id(topic).is_err() {
                self.state.route(topic)?;
                stored += 1;
                Refusal::past_limit("topics", stored, limits::TOPICS + 2 * limits::GROUPS)?;
            }
            if listed.iter().any(|listed| listed == topic) || names::retry_group(topic) == Some(name) {
                continue;
            }
            if config.is_some_and(|config| config.declared) || names::retry_group(topic).is_some() {
                let why =
                    format!("group {name} does not read topic {topic}; add it to the ConsumerGroup's spec.topics");
                return Err(Conflict.because(why));
            }
            read += 1;
            Refusal::past_limit("topics in a group", read, limits::TOPICS_PER_GROUP)?;
        }
        Ok(())
    }

    /// Lets a group read `topic`. From then on an undeclared group holds the topic's messages back. The retry or
    /// dead-letter topic of a group is made if need be.
    pub(super) fn admit_topic(&mut self, id: GroupId, topic: &str) -> Result<TopicId> {
        self.check_topics(&self.state.groups[&self.state.head_of(id)].config.name, [topic])?;
        Ok(self.add_topic(id, topic))
    }

    /// The caller has checked the topic.
    pub(super) fn add_topic(&mut self, id: GroupId, topic: &str) -> TopicId {
        let topic_id = self.state.topic_id(topic).unwrap_or_else(|_| self.system_queue(topic).topic);
        let config = &self.state.groups[&id].config;
        if !config.topics.iter().any(|listed| listed == topic) && names::retry_group(topic).is_none() {
            let mut config = config.clone();
            config.topics.push(topic.into());
            self.reconfigure(id, config);
        }
        topic_id
    }

    pub fn delete_group(&mut self, DeleteGroup { name, owner }: DeleteGroup) -> Result<()> {
        let Ok(id) = self.state.group_id(&name) else {
            if names::check_group(&name).is_ok() {
                self.forget_filters(&name);
            }
            return Ok(());
        };
        check_owner("group", &name, &self.state.groups[&id].config.owner, [&owner; 2])?;
        self.state.busy_lanes_of(id).into_iter().for_each(|lane| self.note_lapse(lane));
        for member in self.state.groups[&id].members.keys().copied().collect::<Vec<_>>() {
            self.note_forgotten(id, member);
        }
        self.live.refusals.forget_group(&name);
        for group in self.state.family(id).into_iter().rev() {
            self.emit(Change::GroupDeleted(group));
        }
        for topic in [names::retry_topic(&name), names::dead_letter_topic(&name)] {
            if let Ok(topic) = self.state.topic_id(&topic) {
                self.emit(Change::TopicDeleted(topic));
            }
        }
        Ok(())
    }

    /// Ignores members and queues that this shard does not have, since the controller's view may be out of date.
    pub fn assign(&mut self, request: Assign) -> Result<()> {
        let id = self.state.group_id(&request.group)?;
        for assignment in request.assignments {
            let group = &self.state.groups[&id];
            if let Ok(queue) = self.state.queue_id(&assignment.topic, assignment.queue)
                && let Some(&member) = group.member_ids.get(&assignment.member)
                && matches!(group.members[&member].role, Role::Session { .. })
                && group.members[&member].subscriptions.contains_key(&assignment.topic)
                && group.assignees.get(&queue) != Some(&member)
            {
                self.emit(Change::Assigned(LaneId { group: id, queue }, member));
            }
        }
        Ok(())
    }
}

/// The settings of one member's own progress in a broadcasting group.
pub(super) fn own_config(shared: &GroupConfig, name: String) -> GroupConfig {
    let ordering = if shared.ordering == Ordering::None { Ordering::Queue } else { shared.ordering };
    GroupConfig { name, ordering, message_model: MessageModel::Clustering, ..shared.clone() }
}
