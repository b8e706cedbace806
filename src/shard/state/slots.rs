//! Which queue each slot of an elastic topic goes to, and where it went before.
//!
//! A *cut* moves some slots to other queues. It notes the end of every queue, so a message's offset says which cuts it
//! comes after. Cuts are kept for as long as any message from before them is, because a reset can go back there.

use std::collections::VecDeque;

use super::{Queue, Topic};
use crate::model::{KeyId, Millis, Offset, QueueNumber, ShardNumber, SlotNumber, Token, TopicConfig, lone_key};

/// Slots and queues are counted from this shard's first.
#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct SlotTable {
    pub slots: Vec<Slot>,
    /// Oldest first.
    pub cuts: VecDeque<Cut>,
    /// How many earlier cuts are forgotten.
    pub forgotten: u64,
    /// How many queues have slots. The others come after them.
    pub in_use: QueueNumber,
    /// When each queue was added. It is 0 for those that the topic began with.
    pub added_at: Vec<Millis>,
    /// How many queues a route names for reading, on all shards together, and since when.
    pub listed: QueueNumber,
    pub listed_at: Millis,
    /// If the topic was not elastic at first: how many queues it had, and when it gained its slots.
    pub widened: Option<(QueueNumber, Millis)>,
    pub live: LiveSlots,
}

#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct Slot {
    pub queue: QueueNumber,
    /// Each queue that it has left, with the number of the cut. Oldest first.
    pub earlier: Vec<(u64, QueueNumber)>,
}

#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct Cut {
    pub at: Millis,
    pub ends: Vec<Offset>,
}

#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct LiveSlots {
    /// How many of the highest queues the present look for unfinished ones has found finished.
    pub found_finished: usize,
    /// How many queues the last whole look has found to be needed.
    pub needed: Option<QueueNumber>,
    /// The `listed_at` after which the stock consumers were last told to share the queues out again.
    pub shared_out: Millis,
    /// No message from before a forgotten cut went out under a higher token.
    pub forgotten_token: Token,
    /// The last token at the latest cut, which a group that had no lag has passed without a change of its progress.
    pub cut_token: Token,
    /// For how many windows in a row a move of slots would have helped.
    pub hot_windows: u8,
}

/// A queue that a slot has left, and the offset below which that queue has the slot's messages.
#[derive(Debug, Clone, Copy)]
pub(in crate::shard) struct Stay {
    pub queue: QueueNumber,
    pub until: Offset,
    /// Whether those messages were stored before ids named their slots.
    pub is_unslotted: bool,
}

impl Cut {
    fn end(&self, queue: QueueNumber) -> Offset {
        self.ends.get(usize::from(queue)).copied().unwrap_or(0)
    }
}

impl SlotTable {
    fn new(slots: SlotNumber, queues: QueueNumber) -> Self {
        let slots = (0..slots).map(|slot| Slot { queue: slot % queues, earlier: Vec::new() }).collect();
        Self { slots, in_use: queues, added_at: vec![0; queues.into()], ..Self::default() }
    }

    /// Whether the ids of new messages name their slots. In a topic that has gained its slots, some producers may still
    /// hash over the old queues, so that begins only with the first cut.
    pub fn names_slots(&self) -> bool {
        self.widened.is_none() || self.forgotten > 0 || !self.cuts.is_empty()
    }

    /// Whether the cut is still kept before which ids named no slots.
    pub fn has_unslotted(&self) -> bool {
        self.widened.is_some() && self.forgotten == 0
    }

    /// How many of the kept cuts come before a message.
    pub fn cuts_before(&self, queue: QueueNumber, offset: Offset) -> usize {
        self.cuts.partition_point(|cut| cut.end(queue) <= offset)
    }

    /// The end that a queue had at the last cut.
    pub fn last_end(&self, queue: QueueNumber) -> Offset {
        self.cuts.back().map_or(0, |cut| cut.end(queue))
    }

    /// The queues that a slot has left, oldest first, each with whether it did so before the message at this place.
    pub fn stays(
        &self,
        slot: SlotNumber,
        (queue, offset): (QueueNumber, Offset),
    ) -> impl Iterator<Item = (Stay, bool)> {
        self.slots[usize::from(slot)].earlier.iter().map(move |&(number, left)| {
            let cut = &self.cuts[(number - self.forgotten) as usize];
            let stay = Stay { queue: left, until: cut.end(left), is_unslotted: number == 0 && self.widened.is_some() };
            (stay, cut.end(queue) <= offset)
        })
    }

    /// The queues that may hold a slot's messages, the present one first.
    pub fn queues_of(&self, slot: SlotNumber) -> impl Iterator<Item = QueueNumber> {
        let Slot { queue, earlier } = &self.slots[usize::from(slot)];
        std::iter::once(*queue).chain(earlier.iter().rev().map(|(_, queue)| *queue))
    }

    /// For each queue, the offset below which it has messages of slots that have left it.
    pub fn left_below(&self) -> Vec<Offset> {
        let mut below = vec![0; self.added_at.len()];
        for (stay, _) in (0..self.slots.len()).flat_map(|slot| self.stays(slot as SlotNumber, (0, 0))) {
            below[usize::from(stay.queue)] = stay.until.max(below[usize::from(stay.queue)]);
        }
        below
    }

    pub fn forget_cut(&mut self) {
        self.cuts.pop_front();
        self.forgotten += 1;
        self.slots.iter_mut().for_each(|slot| slot.earlier.retain(|(number, _)| *number >= self.forgotten));
    }
}

impl Topic {
    pub fn slot_count(&self) -> usize {
        self.table.as_ref().map_or(self.queues.len(), |table| table.slots.len())
    }

    /// The queue that a slot's next message goes to.
    pub fn queue_for(&self, slot: SlotNumber) -> QueueNumber {
        self.table.as_ref().map_or(slot, |table| self.first + table.slots[usize::from(slot - self.first)].queue)
    }

    /// The queue that a slot went to when the message at this place was stored.
    pub fn queue_then(&self, slot: SlotNumber, (queue, offset): (QueueNumber, Offset)) -> QueueNumber {
        let stays = self.table.iter().flat_map(|table| table.stays(slot - self.first, (queue - self.first, offset)));
        let mut later = stays.filter(|(_, is_over)| !is_over);
        later.next().map_or_else(|| self.queue_for(slot), |(stay, _)| self.first + stay.queue)
    }

    /// The slot of a stored message, if its id names one.
    pub fn slot_of(&self, key: KeyId, (queue, offset): (QueueNumber, Offset)) -> Option<SlotNumber> {
        let table = self.table.as_ref()?;
        let is_slotted = !table.has_unslotted() || table.cuts_before(queue - self.first, offset) > 0;
        key.slot().filter(|slot| is_slotted && self.has_slot(*slot) && key != lone_key(offset))
    }

    pub fn has_slot(&self, slot: SlotNumber) -> bool {
        slot.checked_sub(self.first).is_some_and(|local| usize::from(local) < self.slot_count())
    }

    /// Whether a queue has no slot, and is not about to get one.
    pub fn is_retired(&self, queue: QueueNumber) -> bool {
        let (placement, local) = (&self.config.placement, queue - self.first);
        let is_unwanted = |shard| placement.total_for(shard, local + 1) > self.config.queues();
        self.table
            .as_ref()
            .is_some_and(|table| local >= table.in_use && placement.shard_of(queue).is_some_and(is_unwanted))
    }

    pub(super) fn configure(&mut self, config: TopicConfig, shard: ShardNumber, at: Millis) {
        if config.elastic.is_some() && self.table.is_none() {
            let (slots, listed) = (config.placement.on(shard).len() as SlotNumber, self.config.queues());
            let widened = self.config.elastic.is_none().then_some((listed, at));
            self.table = Some(SlotTable { listed, widened, ..SlotTable::new(slots, self.queues.len() as QueueNumber) });
        }
        self.config = config;
        if self.table.as_ref().is_some_and(|table| table.listed < self.config.queues()) {
            self.list(self.config.queues(), shard, at);
        }
    }

    pub(super) fn list(&mut self, listed: QueueNumber, shard: ShardNumber, at: Millis) {
        let table = self.table.as_mut().expect("the topic is elastic");
        let count = self.queues.len().max(self.config.placement.queues_on(shard, listed).into());
        (table.listed, table.listed_at) = (listed, at);
        table.added_at.resize(count, at);
        self.queues.resize(count, Queue::default());
    }

    pub(super) fn cut(&mut self, moves: &[(SlotNumber, QueueNumber)], at: Millis) {
        let table = self.table.as_mut().expect("the topic is elastic");
        let (number, is_first) = (table.forgotten + table.cuts.len() as u64, !table.names_slots());
        // The first cut of a widened topic changes every slot's ids, so all of them wait for their old queues.
        table.slots.iter_mut().filter(|_| is_first).for_each(|slot| slot.earlier.push((number, slot.queue)));
        for &(slot, queue) in moves {
            let slot = &mut table.slots[usize::from(slot)];
            let left = std::mem::replace(&mut slot.queue, queue);
            slot.earlier.extend((!is_first).then_some((number, left)));
        }
        table.in_use = table.slots.iter().map(|slot| slot.queue + 1).max().unwrap_or(0);
        table.cuts.push_back(Cut { at, ends: self.queues.iter().map(|queue| queue.end).collect() });
        table.live = LiveSlots { found_finished: 0, needed: None, hot_windows: 0, ..table.live };
    }
}
