//! When a topic's slots move: for a new number of queues, or to even out its sends.

use super::moves::{Moves, balanced, resized};
use crate::{
    model::{
        MessageModel, Millis, Ordering, QueueId, QueueNumber,
        RefusalKind::{Conflict, Unsupported},
        TopicId, limits,
    },
    shard::{
        Change, Result, Turn,
        state::{
            footprint::cut_bytes,
            group::{Group, GroupId},
            traffic::KeyRoutes,
        },
    },
    wire::{
        admin::{Balance, MovedSlot},
        report::{CutWait, CutWaitsFor},
    },
};

/// Stock producers ask for routes every 30 s, and one request may fail.
const PRODUCERS_LEARN_WITHIN: Millis = 65_000;
/// A queue is evened out by itself once it has been hot at the end of this many windows in a row. One burst is seen twice.
const HOT_WINDOWS: u8 = 3;
const BALANCE_PAUSE: Millis = 60_000;

/// Whether a group's consumers keep their progress to themselves, so that the broker cannot tell when one has finished a
/// queue. That is assumed of a broadcasting group that has only ever had stock members, or none, since they may be
/// restarting.
pub(super) fn hides_progress(group: &Group, topic: &str) -> bool {
    let readers = group.members.values().filter(|member| member.subscriptions.contains_key(topic));
    let mut stock = readers.filter_map(|member| member.stock());
    (group.model == MessageModel::Broadcasting && (!group.config.declared || group.children.is_empty()))
        || stock.any(|stock| stock.broadcasting || (stock.library.pulls && !stock.orderly))
}

impl Turn<'_> {
    fn layout(&self, topic: TopicId) -> Vec<QueueNumber> {
        self.table(topic).slots.iter().map(|slot| slot.queue).collect()
    }

    pub(super) fn wanted_queues(&self, topic: TopicId) -> QueueNumber {
        self.state.topics[&topic].config.queues_on(self.state.shard)
    }

    /// What keeps the topic's slots from moving now, to this number of queues.
    pub(super) fn cut_wait(&self, id: TopicId, queues: QueueNumber) -> Option<CutWait> {
        let (topic, table) = (&self.state.topics[&id], self.table(id));
        let (name, elastic) = (&topic.config.name, topic.config.elastic.as_ref()?);
        let readers = || self.state.readers_of(name).map(|id| &*self.state.groups[&id]);
        let heeded = || readers().filter(|group| !elastic.ignored_groups.contains(&group.config.name));
        let of_group = |reason, group: &Group| CutWait { reason, group: Some(group.config.name.clone()) };
        let stock_of = |group: &Group, orderly: bool| {
            let mut readers = group.members.values().filter(|member| member.subscriptions.contains_key(name));
            readers.any(|member| member.stock().is_some_and(|stock| stock.present && (stock.orderly || !orderly)))
        };
        let has_parked =
            |group: &&Group| group.busy_lanes().any(|(queue, lane)| queue.topic == id && lane.by_hold.parked > 0);
        let new_queues = (table.in_use..queues).map(|local| QueueId { topic: id, number: topic.first + local });
        let is_held = |group: &Group, queue| group.lanes.get(&queue).is_some_and(|lane| lane.lease.is_some());
        let is_widening =
            |(former, at)| former != topic.config.placement.slots() && self.now.time < at + PRODUCERS_LEARN_WITHIN;

        if let Some(group) =
            heeded().find(|group| group.config.ordering != Ordering::None && hides_progress(group, name))
        {
            return Some(of_group(CutWaitsFor::UnorderedGroup, group));
        } else if table.cuts.len() >= limits::CUTS
            || !self.has_memory_for(cut_bytes(topic.queues.len(), table.slots.len()))
        {
            return Some(CutWait { reason: CutWaitsFor::Room, group: None });
        } else if let Some(group) = heeded().filter(|_| !table.names_slots()).find(has_parked) {
            return Some(of_group(CutWaitsFor::ParkedKeys, group));
        } else if !table.names_slots() && table.widened.is_some_and(is_widening) {
            return Some(CutWait { reason: CutWaitsFor::Producers, group: None });
        } else if new_queues.len() == 0 {
            return None;
        } else if self.is_route_new(id)
            && let Some(group) = readers().find(|group| stock_of(group, false))
        {
            return Some(of_group(CutWaitsFor::Routes, group));
        }
        let is_unready =
            |group: &&Group| stock_of(group, true) && !new_queues.clone().all(|queue| is_held(group, queue));
        heeded().find(is_unready).map(|group| of_group(CutWaitsFor::Locks, group))
    }

    fn cut(&mut self, topic: TopicId, moves: Moves) {
        if !self.table(topic).names_slots() {
            // Keys were noted by their queues so far, and would all seem to have gone to a second slot.
            self.live.routes_seen = KeyRoutes::default();
        }
        self.emit(Change::Cut { topic, moves, at: self.now.time });
        self.live_table(topic).cut_token = self.state.last_token;
    }

    /// Gives a topic the number of queues that it should have, once nothing is in the way. Returns the work done.
    pub(in crate::shard) fn resize(&mut self, id: TopicId) -> usize {
        let wanted = self.wanted_queues(id);
        if self.state.topics[&id].table.as_ref().is_none_or(|table| table.in_use == wanted) {
            return 0;
        }
        if self.cut_wait(id, wanted).is_none() {
            self.cut(id, resized(&self.layout(id), wanted));
        }
        self.groups_of(id).count() + usize::from(wanted)
    }

    fn balancing_moves(&self, id: TopicId) -> Moves {
        let (topic, table) = (&self.state.topics[&id], self.table(id));
        let sends: Vec<_> = (0..table.slots.len()).map(|slot| topic.live.recent_in_slot(slot)).collect();
        if table.in_use > 1 { balanced(&self.layout(id), table.in_use, &sends) } else { Moves::new() }
    }

    pub fn balance(&mut self, Balance { topic: name }: &Balance) -> Result<Vec<MovedSlot>> {
        let id = self.state.topic_id(name)?;
        let topic = &self.state.topics[&id];
        let Some(table) = &topic.table else {
            return Err(
                Unsupported.because(format!("topic {name} has no slots that could move; set its spec.slots first"))
            );
        };
        if table.in_use != self.wanted_queues(id) {
            return Err(
                Conflict.because(format!("the number of queues of topic {name} is changing; balance it afterwards"))
            );
        }
        let moves = self.balancing_moves(id);
        if moves.is_empty() {
            return Ok(Vec::new());
        } else if let Some(wait) = self.cut_wait(id, table.in_use) {
            return Err(Conflict.because(format!("no slot of topic {name} can move now. {wait}")));
        }
        let describe = |&(slot, to): &(_, _)| MovedSlot {
            slot: topic.first + slot,
            from: topic.queue_for(topic.first + slot),
            to: topic.first + to,
            recent: topic.live.recent_in_slot(usize::from(slot)),
        };
        let moved = moves.iter().map(describe).collect();
        self.cut(id, moves);
        Ok(moved)
    }

    /// Call it at the end of each window of sends. Returns the work done.
    pub(in crate::shard) fn balance_if_hot(&mut self, id: TopicId) -> usize {
        if self.state.topics[&id].config.elastic.as_ref().is_none_or(|elastic| !elastic.balance) {
            return 0;
        }
        let moves = self.balancing_moves(id);
        let live = self.live_table(id);
        live.hot_windows = if moves.is_empty() { 0 } else { live.hot_windows.saturating_add(1) };
        let table = self.table(id);
        let work = table.slots.len() / 4;
        let is_running = |group: GroupId| !self.state.groups[&group].members.is_empty();
        // Half of the cuts are left for changes that someone asks for.
        if table.live.hot_windows >= HOT_WINDOWS
            && table.in_use == self.wanted_queues(id)
            && table.cuts.len() < limits::CUTS / 2
            && table.cuts.back().is_none_or(|cut| cut.at + BALANCE_PAUSE <= self.now.time)
            && self.cut_wait(id, table.in_use).is_none()
            && !self.groups_before_cut(id).into_iter().any(|(group, _)| is_running(group))
        {
            self.log.end_of_work();
            self.cut(id, moves);
        }
        work
    }

    /// Forgets a topic's oldest cut once retention has taken all that came before it. Returns the work done.
    pub(in crate::shard) fn forget_cut(&mut self, id: TopicId) -> usize {
        let (topic, Some(oldest)) = (&self.state.topics[&id], self.table(id).cuts.front()) else { return 0 };
        let mut ends = topic.queue_ids(id).zip(&oldest.ends);
        if !ends.clone().all(|(queue, end)| self.state.queue(queue).start >= *end) {
            return oldest.ends.len() / 16;
        }
        let work = oldest.ends.len() * (1 + self.state.users_of(id).count());
        if ends.all(|(queue, end)| self.state.floor(queue) >= *end) {
            self.emit(Change::CutForgotten(id));
            self.live_table(id).forgotten_token = self.state.last_token;
        }
        work
    }
}
