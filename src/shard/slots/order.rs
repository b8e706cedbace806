//! What a message of an elastic topic must wait for, beside the earlier messages of its key in its own queue.
//!
//! Its slot may have been in other queues before, and a message without a key is ordered against all of its slot. So it
//! can wait in two ways. Until the group's cursor in an earlier queue has reached the cut, nobody knows which keys are
//! left there, and the message stops its own queue. After that only open keys are left. If one of those comes before it,
//! its own key is set aside as [`Hold::Behind`], and the queue goes on.
//!
//! Every wait is for an earlier message, and is worked out from the present progress. So it holds after a reset too.

use std::collections::BTreeSet;

use crate::{
    model::{KeyId, Offset, Ordering, QueueId, QueueNumber, SlotId, SlotNumber, Token, lone_key},
    shard::{
        Change, Result, Turn,
        progress::Picked,
        state::{
            Topic,
            group::{Group, GroupId, Recheck},
            lane::{Hold, Lane, LaneId, OpenKey, Phase},
            slots::{SlotTable, Stay},
        },
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::shard) enum Wait {
    /// For the group's progress in this queue.
    Queue(QueueId),
    /// For an open key.
    Key,
    /// For a new lease, since its slot's earlier messages may have gone out under a higher token than the present one.
    Token,
}

/// A message that must wait.
#[derive(Debug, Clone, Copy)]
pub(in crate::shard) struct Held {
    pub key: KeyId,
    pub offset: Offset,
    pub wait: Wait,
}

/// Whether a lane's messages go out one after another, or side by side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::shard) enum Delivery {
    InTurn,
    ByKey,
}

/// Works out what the messages of one lane wait for.
pub(in crate::shard) struct Gate<'a> {
    topic: &'a Topic,
    table: &'a SlotTable,
    group: &'a Group,
    queue: QueueId,
    lane: &'a Lane,
    inherited_token: Token,
}

/// The open keys of a lane that are ordered with `key`, and may have a message below `offset`.
fn keys_before(lane: &Lane, key: KeyId, slot: SlotNumber, offset: Offset) -> impl Iterator<Item = (KeyId, &OpenKey)> {
    let own = key.whole_slot().is_none().then_some([key, KeyId::NONE.in_slot(slot)]);
    let all = own.is_none().then(|| lane.by_hold.keys.range(KeyId::all_in_slot(slot)).copied());
    let open =
        own.into_iter().flatten().chain(all.into_iter().flatten()).filter_map(|key| Some((key, lane.open.get(&key)?)));
    open.filter(move |(key, open)| lane.lowest_of(*key, open) < offset && *key != lone_key(lane.lowest_of(*key, open)))
}

impl Gate<'_> {
    fn id_of(&self, local: QueueNumber) -> QueueId {
        QueueId { number: self.topic.first + local, ..self.queue }
    }

    fn lane_in(&self, local: QueueNumber) -> Option<&Lane> {
        self.group.lanes.get(&self.id_of(local)).map(|lane| &**lane)
    }

    fn has_passed(&self, stay: Stay) -> bool {
        let Some(lane) = self.lane_in(stay.queue) else {
            return stay.until <= self.topic.queues[usize::from(stay.queue)].start;
        };
        let is_overtaken = lane.is_draining() && matches!(lane.phase, Phase::Rewound { from } if from < stay.until);
        stay.until <= if stay.is_unslotted { lane.live.finished_below } else { lane.cursor } && !is_overtaken
    }

    /// The queue whose progress a message waits for.
    pub fn awaited_queue(&self, key: KeyId, offset: Offset) -> Option<QueueId> {
        if self.table.cuts.is_empty() {
            return None;
        }
        let slot = self.topic.slot_of(key, (self.queue.number, offset))? - self.topic.first;
        let own = self.queue.number - self.topic.first;
        // After a reset to before a cut, a handler may still be running on one of the slot's later messages.
        let is_draining = |queue| queue != own && self.lane_in(queue).is_some_and(Lane::is_draining);
        let mut stays = self.table.stays(slot, (own, offset)).filter(|(stay, is_over)| match is_over {
            true => (stay.queue != own || stay.is_unslotted) && !self.has_passed(*stay),
            false => is_draining(stay.queue),
        });
        let present = self.table.slots[usize::from(slot)].queue;
        let awaited = stays.next().map(|(stay, _)| stay.queue).or(Some(present).filter(|queue| is_draining(*queue)));
        awaited.map(|queue| self.id_of(queue))
    }

    pub fn wait(&self, key: KeyId, offset: Offset, delivery: Delivery) -> Option<Wait> {
        if let Some(queue) = self.awaited_queue(key, offset) {
            return Some(Wait::Queue(queue));
        } else if self.group.busy.is_empty() {
            return None;
        }
        let (slot, own) = (self.topic.slot_of(key, (self.queue.number, offset))?, self.queue.number - self.topic.first);
        let is_left_behind = |(stay, is_over): (Stay, bool)| {
            let lane = self.lane_in(stay.queue).filter(|_| is_over && stay.queue != own && !stay.is_unslotted);
            lane.is_some_and(|lane| keys_before(lane, key, slot, stay.until).next().is_some())
        };
        if self.table.stays(slot - self.topic.first, (own, offset)).any(is_left_behind) {
            return Some(Wait::Key);
        }
        let mut wait = None;
        for (_, open) in keys_before(self.lane, key, slot, offset).filter(|(other, _)| *other != key) {
            match (delivery, &open.hold) {
                (Delivery::ByKey, _) | (_, Hold::Parked | Hold::Behind) => return Some(Wait::Key),
                // The holder is about to start over, and then gets both in their order.
                (Delivery::InTurn, Hold::Redriven) => wait = Some(Wait::Queue(self.queue)),
                (Delivery::InTurn, _) => {}
            }
        }
        wait
    }

    fn needs_new_token(&self, key: KeyId, offset: Offset) -> bool {
        let (own, Some(lease)) = (self.queue.number - self.topic.first, self.lane.lease) else { return false };
        if self.table.forgotten > 0 && self.table.live.forgotten_token.max(self.inherited_token) > lease.token {
            return true;
        }
        let at_cut = self.table.live.cut_token.max(self.inherited_token);
        let is_higher = |(stay, is_over): (Stay, bool)| {
            let lane = self.lane_in(stay.queue).filter(|_| is_over && stay.queue != own);
            lane.is_some_and(|lane| lane.live.cut_token.max(at_cut) > lease.token)
        };
        !self.table.cuts.is_empty()
            && self
                .topic
                .slot_of(key, (self.queue.number, offset))
                .is_some_and(|slot| self.table.stays(slot - self.topic.first, (own, offset)).any(is_higher))
    }
}

impl Turn<'_> {
    /// `None` where no message waits for more than its own key.
    pub(in crate::shard) fn gate(&self, id: LaneId) -> Option<Gate<'_>> {
        let (topic, group) = (&*self.state.topics[&id.queue.topic], &*self.state.groups[&id.group]);
        let table = topic.table.as_ref().filter(|_| group.ordering != Ordering::None)?;
        Some(Gate {
            topic,
            table,
            group,
            queue: id.queue,
            lane: &group.lanes[&id.queue],
            inherited_token: self.live.inherited_token,
        })
    }

    /// Ends a pick before its first message that must wait, and returns that.
    pub(in crate::shard) fn hold_back(&mut self, id: LaneId, picked: &mut Picked) -> Option<Held> {
        let gate = self.gate(id)?;
        let found = picked.messages.iter().enumerate().find_map(|(at, &(offset, entry))| {
            let key = entry.traits.key;
            let wait = gate.wait(key, offset, Delivery::InTurn);
            Some((
                at,
                Held { key, offset, wait: wait.or_else(|| gate.needs_new_token(key, offset).then_some(Wait::Token))? },
            ))
        });
        if let Some((at, held)) = found {
            picked.messages.truncate(at);
            picked.next = held.offset;
        }
        if !picked.messages.is_empty() {
            self.end_wait(id);
        }
        found.map(|(_, held)| held)
    }

    pub(in crate::shard) fn end_wait(&mut self, id: LaneId) {
        if self.state.lane(id).live.is_waiting {
            let live = self.state.live_lane(id);
            (live.is_waiting, live.moved_at) = (false, self.now.steady);
        }
    }

    /// Acts on a message that must wait, in a lane whose messages go out in turn. Its key can be set aside only if it
    /// `is_first`, with all before it settled. A new lease is left to the caller.
    pub(in crate::shard) fn wait_in_turn(&mut self, id: LaneId, held: Held, is_first: bool) -> Result<()> {
        match held.wait {
            Wait::Queue(queue) => self.wait_for_queue(id, queue, is_first)?,
            Wait::Token => {}
            Wait::Key if !is_first => {}
            Wait::Key if held.offset >= self.state.lane(id).cursor && self.openable_keys(id) == 0 => {
                self.state.live_lane(id).is_waiting = true
            }
            Wait::Key => {
                self.open_head(id, held.offset, held.key)?;
                self.put_behind(id, held.key, self.state.lane(id).open[&held.key].clone(), held.offset);
                self.log.boundary();
            }
        }
        Ok(())
    }

    /// Makes sure that the progress in `queue` is known. The request is made again if it was not.
    pub(in crate::shard) fn wait_for_queue(&mut self, id: LaneId, queue: QueueId, is_first: bool) -> Result<()> {
        let awaited = LaneId { queue, ..id };
        self.state.live_lane(id).is_waiting |= is_first;
        if !self.is_begun(awaited) {
            self.begin(awaited, None)?;
            self.effects.unfinished = true;
        }
        if self.table(queue.topic).has_unslotted() {
            let lowest = self.state.lane(awaited).lowest_unsettled();
            self.effects.unfinished |=
                lowest > std::mem::replace(&mut self.state.live_lane(awaited).finished_below, lowest);
        }
        Ok(())
    }

    /// Sets a key aside at its next message. Its `from` becomes exact, or two keys could each seem to come first.
    pub(in crate::shard) fn put_behind(&mut self, id: LaneId, key: KeyId, open: OpenKey, offset: Offset) {
        if let recheck @ Recheck::Nothing = &mut self.state.group_mut(id.group).live.recheck {
            *recheck = Recheck::Slots(BTreeSet::new());
        }
        self.emit(Change::Key(id, key, Some(OpenKey { from: open.from.max(offset), hold: Hold::Behind, ..open })));
        self.effects.unfinished = true;
    }

    /// Notes which keys a change may free, before it is applied. Returns whether it is progress that a cut makes other
    /// queues wait for.
    pub(in crate::shard) fn note_for_slots(&mut self, change: &Change) -> bool {
        let is_awaited = self.note_recheck(change);
        if let (Change::Cursor(id, _) | Change::Key(id, ..) | Change::Reset(id, _), true) = (change, is_awaited)
            && self.is_begun(*id)
        {
            self.state.live_lane(*id).cut_token = self.state.last_token;
        }
        is_awaited
    }

    fn note_recheck(&mut self, change: &Change) -> bool {
        let (Change::Cursor(id, _)
        | Change::Key(id, ..)
        | Change::Again(id, ..)
        | Change::Reset(id, _)
        | Change::Released(id, _)) = change
        else {
            return false;
        };
        let topic = &self.state.topics[&id.queue.topic];
        let Some(table) = &topic.table else { return false };
        let (lane, local) = (self.state.groups[&id.group].lanes.get(&id.queue), id.queue.number - topic.first);
        let (key, is_awaited) = match (change, lane) {
            (Change::Cursor(_, to), _) => {
                return table.cuts_before(local, lane.map_or(0, |lane| lane.cursor)) != table.cuts_before(local, *to);
            }
            (Change::Key(_, key, new), Some(lane)) => {
                let Some(old) = lane.open.get(key) else { return false };
                let stays = |new: &OpenKey| {
                    new.from == old.from && new.pending > 0 && (!old.hold.is_set_aside() || new.hold == old.hold)
                };
                if new.as_ref().is_some_and(stays) {
                    return false;
                }
                (Some(*key), lane.lowest_of(*key, old) < table.last_end(local))
            }
            (Change::Again(_, key, ..), _) => (Some(*key), false),
            (Change::Released(..), Some(lane)) if lane.by_hold.redriven == 0 => return false,
            _ => (None, matches!(change, Change::Reset(..))),
        };
        let slot = key.map(|key| key.slot().filter(|slot| topic.has_slot(*slot)));
        match (&mut self.state.group_mut(id.group).live.recheck, slot) {
            (Recheck::Slots(slots), Some(slot)) => slots.extend(slot.map(|number| SlotId { number, ..id.queue })),
            (recheck @ Recheck::Slots(_), None) => *recheck = Recheck::All,
            (Recheck::All | Recheck::Nothing, _) => {}
        }
        is_awaited
    }

    /// Frees the keys that are no longer behind any other.
    pub(in crate::shard) fn free_keys(&mut self, group: GroupId) {
        loop {
            let found = &self.state.groups[&group];
            let has_behind = |queue: &QueueId| found.lanes.get(queue).is_some_and(|lane| lane.by_hold.behind > 0);
            let everything = KeyId::NONE..=KeyId(u64::MAX);
            let parts: Vec<_> = match &found.live.recheck {
                Recheck::Nothing => return,
                Recheck::Slots(slots) if slots.is_empty() => return,
                _ if !found.busy.iter().any(has_behind) => {
                    return self.state.group_mut(group).live.recheck = Recheck::Nothing;
                }
                Recheck::All => {
                    found.busy.iter().copied().filter(has_behind).map(|queue| (queue, everything.clone())).collect()
                }
                Recheck::Slots(slots) => {
                    let slots = slots.iter().filter(|slot| self.state.topics.contains_key(&slot.topic));
                    let queues =
                        |slot: &SlotId| self.state.queues_of_slot(*slot).filter(has_behind).collect::<BTreeSet<_>>();
                    let part = |slot: &SlotId| {
                        let keys = KeyId::all_in_slot(slot.number);
                        queues(slot).into_iter().map(move |queue| (queue, keys.clone()))
                    };
                    slots.flat_map(part).collect()
                }
            };
            self.state.group_mut(group).live.recheck = Recheck::Slots(BTreeSet::new());
            parts.into_iter().for_each(|(queue, keys)| self.free_keys_in(LaneId { group, queue }, keys));
        }
    }

    fn free_keys_in(&mut self, id: LaneId, keys: std::ops::RangeInclusive<KeyId>) {
        let lane = self.state.lane(id);
        let behind = lane.by_hold.keys.range(keys).filter(|key| lane.open[key].hold == Hold::Behind);
        let mut behind: Vec<_> = behind.map(|key| (lane.lowest_of(*key, &lane.open[key]), *key)).collect();
        behind.sort_unstable();
        // As after a redrive, a holder has been given later messages, and must not acknowledge these along with them.
        let (freed, delivery) = match (lane.lease, self.ordering_of(id)) {
            (Some(_), _) => (Hold::Redriven, Delivery::InTurn),
            (None, Ordering::Queue) => (Hold::Ready, Delivery::InTurn),
            (None, _) => (Hold::Ready, Delivery::ByKey),
        };
        let changes = self.changes;
        for (offset, key) in behind {
            if self.gate(id).and_then(|gate| gate.wait(key, offset, delivery)) != Some(Wait::Key) {
                self.emit(Change::Key(id, key, Some(self.state.lane(id).open[&key].with(freed.clone()))));
                // A stock reader that has passed the key must stop counting as in step in the same entry.
                if freed == Hold::Ready {
                    self.distrust_readers(id);
                }
                self.log.boundary();
            }
        }
        if self.changes > changes {
            self.fetch_freed_keys(id);
            self.wake_pulls(id.group);
        }
    }
}
