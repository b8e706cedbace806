//! How many queues a route names for reading.
//!
//! Stock consumers share out all of them, in blocks. If retired queues stayed in the route, some consumers would get
//! nothing else. So those are named only while a group has something left to read there, and again after a reset.

use super::cuts::hides_progress;
use crate::{
    model::{MessageModel, Millis, QueueId, QueueNumber, Refusal, TopicId},
    shard::{
        Change, Result, TURN_BUDGET, Turn,
        state::{group::GroupId, lane::LaneId},
    },
    wire::admin::ListQueues,
};

/// Stock clients ask for routes every 30 s.
const ROUTES_SPREAD_WITHIN: Millis = 32_000;
/// A group that has had no member for this long keeps no retired queue in the route.
const AWAY_AFTER: Millis = 600_000;

impl Turn<'_> {
    /// Whether some stock clients may still go by the topic's previous route.
    pub(in crate::shard) fn is_route_new(&self, topic: TopicId) -> bool {
        let listed_at = self.state.topics[&topic].table.as_ref().map_or(0, |table| table.listed_at);
        listed_at > 0 && self.now.time < listed_at + ROUTES_SPREAD_WITHIN
    }

    /// Whether a queue is about to get its first slots, and not all stock consumers know of it yet.
    pub(in crate::shard) fn is_unannounced(&self, queue: QueueId) -> bool {
        let local = queue.number - self.state.topics[&queue.topic].first;
        self.is_route_new(queue.topic)
            && (self.table(queue.topic).in_use..self.wanted_queues(queue.topic)).contains(&local)
    }

    fn has_left_to_read(&self, group: GroupId, queue: QueueId) -> bool {
        let (found, bounds) = (&self.state.groups[&group], self.state.queue(queue));
        if found.members.is_empty() && found.last_left_at + AWAY_AFTER <= self.now.time {
            return false;
        } else if hides_progress(found, self.state.topic_of(queue)) && bounds.start < bounds.end {
            return true;
        }
        match found.lanes.get(&queue) {
            _ if found.model == MessageModel::Broadcasting => false,
            Some(lane) => lane.cursor < bounds.end || lane.open.len() > lane.by_hold.parked + lane.by_hold.behind,
            None => !self.cursor_or_start(LaneId { group, queue }, None).is_ok_and(|start| start >= bounds.end),
        }
    }

    /// Goes on looking for the highest queue that is still needed. Returns the work done.
    fn look_for_needed(&mut self, id: TopicId) -> usize {
        let (topic, table) = (&self.state.topics[&id], self.table(id));
        let readers: Vec<_> = self.state.readers_of(&topic.config.name).collect();
        let is_needed = |local: usize| {
            let queue = QueueId { topic: id, number: topic.first + local as QueueNumber };
            let is_unread = readers.is_empty() && topic.queues[local].start < topic.queues[local].end;
            local < table.in_use.into() || is_unread || readers.iter().any(|group| self.has_left_to_read(*group, queue))
        };
        let (top, most) = (topic.queues.len() - table.live.found_finished, (TURN_BUDGET / readers.len().max(1)).max(1));
        let needed = (0..top).rev().take(most).find(|local| is_needed(*local)).map(|local| local as QueueNumber + 1);
        let work = needed.map_or(most, |needed| top + 1 - usize::from(needed)) * readers.len();
        if self.log.check_postponed().is_ok()
            && (needed != table.live.needed || needed.is_none() || top < topic.queues.len())
        {
            let live = self.live_table(id);
            (live.found_finished, live.needed) =
                if needed.is_some() { (0, needed) } else { (live.found_finished + most, live.needed) };
        }
        self.log.end_of_work();
        work
    }

    /// How many queues this shard needs the route to name. It lets go of retired queues all at once, since each change of
    /// the route makes stock consumers share them out anew.
    pub(super) fn queues_to_list(&self, id: TopicId) -> QueueNumber {
        let (config, table) = (&self.state.topics[&id].config, self.table(id));
        match table.live.needed {
            _ if table.slots.is_empty() => config.queues(),
            Some(needed) if needed > self.wanted_queues(id) => {
                table.listed.max(config.placement.total_for(self.state.shard, needed))
            }
            Some(_) if !self.is_route_new(id) => config.queues(),
            _ => table.listed,
        }
    }

    /// Keeps the route in step with what is needed. Returns the work done.
    pub(in crate::shard) fn follow_listing(&mut self, id: TopicId) -> usize {
        let table = self.table(id);
        if table.listed_at != table.live.shared_out && !self.is_route_new(id) {
            self.live_table(id).shared_out = self.table(id).listed_at;
            self.groups_of(id).collect::<Vec<_>>().into_iter().for_each(|group| self.rebalance(group));
        }
        if self.table(id).slots.is_empty() {
            return 0;
        }
        let work = self.look_for_needed(id);
        // Every shard gives out routes, and all must agree. So among several, the controller takes queues out.
        let (wanted, listed) = (self.queues_to_list(id), self.table(id).listed);
        if wanted > listed || (wanted < listed && self.state.shards.len() <= 1) {
            self.list(id, wanted);
        }
        work
    }

    fn list(&mut self, topic: TopicId, queues: QueueNumber) {
        self.emit(Change::Listed { topic, queues, at: self.now.time });
        self.wake_readers(topic);
    }

    /// The controller's view may be out of date, so this shard keeps what it needs itself.
    pub fn list_queues(&mut self, ListQueues { topic, queues }: &ListQueues) -> Result<()> {
        let id = self.state.topic_id(topic)?;
        let found = &self.state.topics[&id];
        if found.table.is_none() || *queues > found.config.placement.slots() {
            return Err(Refusal::invalid(format!("topic {topic} cannot have {queues} queues")));
        }
        let queues = self.queues_to_list(id).max(*queues);
        if queues != self.table(id).listed {
            self.list(id, queues);
        }
        Ok(())
    }
}
