//! Moving a group's progress by hand.

use std::collections::BTreeMap;

use super::unit_of;
use crate::{
    model::{KeyId, Offset, Refusal, RefusalKind::Busy, Start, limits},
    shard::{
        Change, Result, Turn,
        state::{
            footprint::lane_bytes,
            history::{Fate, Mark},
            lane::{LaneId, OpenKey},
        },
    },
    wire::admin::{Moved, Reset},
};

/// Where a reset puts a lane.
pub(in crate::shard) struct Target {
    cursor: Offset,
    /// Unsettled messages that retention has kept from before the queue's start, and that the reset does not pass.
    keys: BTreeMap<KeyId, OpenKey>,
    again: Vec<(KeyId, Offset)>,
    /// The first message that is delivered.
    first: Offset,
}

impl Turn<'_> {
    pub fn reset(&mut self, request: Reset) -> Result<Vec<Moved>> {
        if matches!(request.to, Start::Offset(_)) && (request.topic.is_none() || request.queue.is_none()) {
            return Err(Refusal::invalid("an offset is a place in one queue; name the topic and the queue"));
        }
        let plan = |lane: LaneId| {
            let from = if self.is_begun(lane) {
                self.state.lane(lane).lowest_unsettled()
            } else {
                self.cursor_or_start(lane, None)?
            };
            let (target, topic) = (self.target(lane, request.to)?, self.state.topic_of(lane.queue).into());
            Ok((Moved { topic, queue: lane.queue.number, from, to: target.first }, (lane, target)))
        };
        // Every lane is tried before any failure counts, so that what they need from the disk is fetched together.
        let lanes = self.lanes_to_reset(&request)?;
        let new = lanes.iter().filter(|lane| !self.is_begun(**lane));
        let bytes = new.map(|lane| lane_bytes(self.state.filter_of(*lane))).sum();
        self.check_memory("the group's progress in these queues", bytes)?;
        let plans: Vec<_> = lanes.into_iter().map(plan).collect();
        let (moves, targets): (Vec<_>, Vec<_>) = plans.into_iter().collect::<Result<_>>()?;
        self.log.no_postponing();
        for (lane, target) in targets {
            self.begin_admitted(lane, None)?;
            self.move_to(lane, target);
            self.restart_stock_holder(lane);
        }
        Ok(moves)
    }

    fn lanes_to_reset(&self, request: &Reset) -> Result<Vec<LaneId>> {
        let lanes =
            self.named_topics(&request.group, request.topic.as_deref())?.flat_map(|pair| self.lanes_in_topic(pair));
        let mut lanes = lanes.filter(|lane| request.queue.is_none_or(|queue| queue == lane.queue.number));
        let most = if request.topic.is_some() { usize::MAX } else { limits::RESET_QUEUES };
        let named = lanes.by_ref().take(most).collect();
        if lanes.next().is_some() {
            return Err(Refusal::invalid(format!(
                "group {} has progress in more than {most} queues of shard {}; reset it one topic at a time",
                request.group, self.state.shard
            )));
        }
        Ok(named)
    }

    pub(in crate::shard) fn target(&self, id: LaneId, to: Start) -> Result<Target> {
        let cursor = self.offset_at(id.queue, to)?;
        let mut target = Target { cursor, keys: BTreeMap::new(), again: Vec::new(), first: cursor };
        if !self.is_begun(id) || cursor > self.state.queue(id.queue).start {
            return Ok(target);
        }
        let (lane, ordering) = (self.state.lane(id), self.ordering_of(id));
        let mut next = lane.lowest_unsettled();
        while next < cursor {
            next = self.scan(id.queue, next..cursor, 4096, |offset, entry| {
                let key = unit_of(ordering, offset, entry);
                let wanted = match to {
                    Start::Earliest => true,
                    Start::Latest => false,
                    Start::Time(wall) => entry.traits.stored_at >= self.start_time(wall),
                    Start::Offset(first) => offset >= first,
                };
                if let Some(open) = lane.open.get(&key).filter(|_| wanted && lane.is_unsettled(key, offset)) {
                    let from = open.from.clamp(offset, cursor);
                    target.keys.entry(key).or_insert(OpenKey::ready(from, 0)).pending += 1;
                    target.again.extend((offset < open.from).then_some((key, offset)));
                    target.first = target.first.min(offset);
                }
                true
            })?;
        }
        if lane.keys_out().any(|(key, _)| target.keys.contains_key(&key)) {
            return Err(Busy.because(format!(
                "a handler is working on messages of queue {} that are past their retention; pause the group, and reset it then",
                id.queue.number
            )));
        }
        Ok(target)
    }

    pub(in crate::shard) fn move_to(&mut self, id: LaneId, target: Target) {
        let passed = self.state.lane(id).cursor..target.cursor;
        self.mark_filter(id, target.cursor);
        self.mark_open_keys(id, target.first, &Fate::Reset);
        self.mark(id, passed, Fate::Reset);
        self.emit(Change::Reset(id, target.cursor));
        target.keys.into_iter().for_each(|(key, open)| self.emit(Change::Key(id, key, Some(open))));
        target.again.into_iter().for_each(|(key, offset)| self.emit(Change::Again(id, key, offset, true)));
    }

    /// Marks the unsettled messages of open keys, as far as they are below the cursor and `below`.
    pub(in crate::shard) fn mark_open_keys(&mut self, id: LaneId, below: Offset, fate: &Fate) {
        let lane = self.state.lane(id);
        let backlogs = lane.open.iter().map(|(key, open)| (*key, open.from..lane.cursor));
        let unsettled = backlogs.chain(lane.again.iter().map(|&(key, offset)| (key, offset..offset + 1)));
        let mut marks: Vec<_> = unsettled.map(|(key, offsets)| (offsets.end.min(below), offsets.start, key)).collect();
        marks.sort_unstable();
        for (end, start, key) in marks.into_iter().filter(|(end, start, _)| start < end) {
            self.add_mark(id, Mark { offsets: start..end, key: Some(key), fate: fate.clone() });
        }
    }
}
