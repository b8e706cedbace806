//! What has become of a message in each group, for `orderly query`.

use rustc_hash::FxHashSet;

use super::{
    Result, Turn,
    group::GroupId,
    history::Fate,
    lane::{Hold, LaneId},
    progress::unit_of,
};
use crate::{
    model::{IndexEntry, KeyId, Message, MessageModel, Offset, QueueId, Stored, limits, names},
    wire::admin::{Found, Passed, Standing},
};

/// The most dead letters, and the most retries, that one query reads for a group.
const COPIES_READ: usize = 10_000;

impl Turn<'_> {
    /// Says how far each group of its topic has got with each message.
    pub fn standings(
        &self,
        queue: QueueId,
        entries: &[(Offset, IndexEntry)],
        messages: Vec<Stored>,
    ) -> Result<Vec<Found>> {
        let found = |stored| Found { stored, groups: Vec::new(), passed: Vec::new() };
        let mut found: Vec<_> = messages.into_iter().map(found).collect();
        let Some(topic) = self.state.topic_name(queue.topic).filter(|_| !entries.is_empty()) else { return Ok(found) };
        let one_key =
            Some(entries[0].1.traits.key).filter(|key| entries.iter().all(|(_, entry)| entry.traits.key == *key));
        // The copy of a message that is ordered against no other has no key.
        let one_key = one_key.filter(|key| *key != crate::model::lone_key(entries[0].0));
        let original = |copy: &Message| {
            self.state.place_of_original(copy).filter(|(found, _)| *found == queue).map(|(_, offset)| offset)
        };
        for (name, &id) in &self.state.group_ids {
            let group = &self.state.groups[&id];
            if group.parent.is_some()
                || group.model == MessageModel::Broadcasting
                || !group.config.topics.iter().any(|listed| listed == topic)
            {
                continue;
            }
            let (letters, _) = self.pending(id, one_key, 0..self.letters_end(id), COPIES_READ, limits::REPLY_BYTES)?;
            let dead: FxHashSet<Offset> = letters.iter().filter_map(|copy| original(&copy.message)).collect();
            let retrying: FxHashSet<Offset> = self.waiting_copies(id, one_key)?.iter().filter_map(original).collect();
            let lane = LaneId { group: id, queue };
            for ((offset, entry), found) in entries.iter().zip(&mut found) {
                let standing = match self.standing(lane, *offset, entry)? {
                    Standing::Done if retrying.contains(offset) => Standing::Retrying,
                    Standing::Done if dead.contains(offset) => Standing::DeadLettered,
                    standing => standing,
                };
                let passed = self.passed(lane, *offset, entry).filter(|_| standing == Standing::Done);
                found.passed.extend(passed.map(|passed| (name.clone(), passed)));
                found.groups.push((name.clone(), standing));
            }
        }
        Ok(found)
    }

    /// The copies, of one key or of all, that wait in the group's retry queue or are on their way there.
    fn waiting_copies(&self, id: GroupId, key: Option<KeyId>) -> Result<Vec<Message>> {
        let Some(retries) = self.retry_lane(id) else { return Ok(Vec::new()) };
        let (group, mut places, mut bytes) = (&self.state.groups[&id], Vec::new(), 0);
        let lane = group.lanes.get(&retries.queue);
        let first = lane.map_or(self.state.queue(retries.queue).start, |lane| lane.lowest_unsettled());
        let delayed = self.state.queues_of(names::DELAY_TOPIC).filter_map(|queue| {
            Some((queue, self.state.queue(queue).start..group.delayed_retries.get(&queue.number)? + 1))
        });
        for (queue, offsets) in std::iter::once((retries.queue, first..Offset::MAX)).chain(delayed) {
            self.scan(queue, offsets, 256, |offset, entry| {
                let waits = queue != retries.queue || lane.is_none_or(|lane| lane.is_unsettled(offset + 1, offset));
                if waits && key.is_none_or(|key| key == entry.traits.key) {
                    places.push((queue, offset));
                    bytes += entry.size as usize;
                }
                places.len() < COPIES_READ && bytes < limits::REPLY_BYTES
            })?;
        }
        let mut copies = Vec::new();
        for (queue, offset) in places {
            let copy = self.log.read(queue, offset)?.1.message;
            copies.extend(
                Some(copy)
                    .filter(|copy| queue == retries.queue || super::delay::target_of(copy) == Some(retries.queue)),
            );
        }
        Ok(copies)
    }

    fn standing(&self, id: LaneId, offset: Offset, entry: &IndexEntry) -> Result<Standing> {
        if !self.is_begun(id) {
            return Ok(if offset < self.cursor_or_start(id, None)? { Standing::Done } else { Standing::Waiting });
        }
        let (lane, key) = (self.state.lane(id), unit_of(self.ordering_of(id), offset, entry));
        let open = lane.open.get(&key);
        let in_run = lane.live.run.as_ref().is_some_and(|run| run.unsettled.iter().any(|(out, _)| *out == offset));
        Ok(match open.map(|open| &open.hold) {
            _ if !lane.is_unsettled(key, offset) => Standing::Done,
            Some(Hold::Parked) => Standing::Parked,
            Some(Hold::Out(out)) if out.offset == offset => Standing::Delivered,
            _ if in_run => Standing::Delivered,
            Some(Hold::Exhausted) if open.is_some_and(|open| open.failure_at(offset).is_some()) => Standing::Blocked,
            _ if open.is_some_and(|open| open.failure_at(offset).is_some()) => Standing::Retrying,
            _ => Standing::Waiting,
        })
    }

    /// Why a settled message was not handled, if it was not.
    fn passed(&self, id: LaneId, offset: Offset, entry: &IndexEntry) -> Option<Passed> {
        if !self.is_begun(id) {
            return Some(Passed::BeforeStart);
        }
        Some(match self.state.lane(id).history.fate(unit_of(self.ordering_of(id), offset, entry), offset)? {
            Fate::Offered(filter) if filter.wants_hash(entry.traits.tag) => return None,
            Fate::Offered(_) => Passed::Filtered,
            Fate::BeforeStart => Passed::BeforeStart,
            Fate::Reset => Passed::Reset,
            Fate::Seek => Passed::Seek,
            Fate::Discarded => Passed::Discarded,
            Fate::Unrecorded => Passed::Unrecorded,
        })
    }
}
