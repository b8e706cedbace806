//! Saying how far a change of queues has got.

use crate::{
    model::{Offset, Ordering, SlotNumber, TopicId},
    shard::{
        Turn,
        state::{group::GroupId, lane::LaneId},
    },
    wire::report::SlotsReport,
};

/// The most lanes that are looked at to find the groups that have yet to reach a cut.
const LANES_LOOKED_AT: usize = 8_192;

impl Turn<'_> {
    /// The ordered groups that have yet to begin messages from before a cut, each with how many.
    pub(super) fn groups_before_cut(&self, id: TopicId) -> Vec<(GroupId, Offset)> {
        let topic = &self.state.topics[&id];
        let left = topic.queue_ids(id).zip(self.table(id).left_below());
        let left: Vec<_> = left.filter(|(queue, below)| self.state.queue(*queue).start < *below).collect();
        let has_unslotted = self.table(id).has_unslotted();
        let behind = |group| {
            let unread = |&(queue, below): &(_, Offset)| {
                let open = self.state.groups[&group].lanes.get(&queue).map(|lane| lane.lowest_unsettled());
                // A message from before the first cut holds back all slots of its queue until it is settled.
                let holds_all = has_unslotted && open.is_some_and(|lowest| lowest < below);
                let cursor = self.cursor_or_start(LaneId { group, queue }, None).unwrap_or(below);
                below.saturating_sub(cursor).max(holds_all.into())
            };
            (group, left.iter().map(unread).sum())
        };
        let groups = self.state.retaining_groups(id).unwrap_or_default().into_iter();
        let ordered = groups.filter(|group| self.state.groups[group].ordering != Ordering::None);
        ordered.take(LANES_LOOKED_AT / left.len().max(1)).map(behind).filter(|(_, messages)| *messages > 0).collect()
    }

    pub(in crate::shard) fn slots_report(&self, id: TopicId) -> Option<SlotsReport> {
        let topic = &self.state.topics[&id];
        let (table, wanted) = (topic.table.as_ref()?, self.wanted_queues(id));
        let slowest = self.groups_before_cut(id).into_iter().max_by_key(|(_, messages)| *messages);
        let sends =
            (0..table.slots.len()).map(|slot| (topic.first + slot as SlotNumber, topic.live.recent_in_slot(slot)));
        let busiest = sends.max_by_key(|(_, recent)| *recent);
        Some(SlotsReport {
            listed: table.listed,
            to_list: self.queues_to_list(id),
            wait: (table.in_use != wanted).then(|| self.cut_wait(id, wanted)).flatten(),
            slowest: slowest.map(|(group, messages)| (self.state.groups[&group].config.name.clone(), messages)),
            busiest: busiest.map(|(slot, recent)| (slot, topic.queue_for(slot), recent)),
        })
    }
}
