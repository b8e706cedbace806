use std::{cmp::Reverse, ops::Range};

use serde::{Deserialize, Serialize};

use super::{QueueNumber, ShardNumber, SlotNumber};

/// A run of a topic's slots on one shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub shard: ShardNumber,
    #[serde(rename = "queues")]
    pub slots: SlotNumber,
}

/// Which shard holds which slots: spans in rising order of shard, which number the slots in turn.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement(pub Vec<Span>);

impl Placement {
    pub fn slots(&self) -> SlotNumber {
        self.0.iter().fold(0, |sum, span| sum.saturating_add(span.slots))
    }

    pub fn ranges(&self) -> impl Iterator<Item = (ShardNumber, Range<SlotNumber>)> {
        self.0.iter().scan(0, |next: &mut SlotNumber, span| {
            let first = std::mem::replace(next, next.saturating_add(span.slots));
            Some((span.shard, first..*next))
        })
    }

    /// The slots on `shard`, which may be none.
    pub fn on(&self, shard: ShardNumber) -> Range<SlotNumber> {
        self.ranges().find(|(found, _)| *found == shard).map_or(0..0, |(_, slots)| slots)
    }

    /// The shard of a slot, or of a queue.
    pub fn shard_of(&self, number: SlotNumber) -> Option<ShardNumber> {
        self.ranges().find(|(_, slots)| slots.contains(&number)).map(|(shard, _)| shard)
    }

    /// How many of the topic's `total` queues are on `shard`. They are dealt out in rounds, first to the shards with most
    /// slots, and no shard gets more queues than it has slots.
    pub fn queues_on(&self, shard: ShardNumber, total: QueueNumber) -> QueueNumber {
        let counts = 1..=self.on(shard).len() as QueueNumber;
        counts.take_while(|count| self.total_for(shard, *count) <= total).last().unwrap_or(0)
    }

    /// The fewest queues of which `count` are on `shard`.
    pub fn total_for(&self, shard: ShardNumber, count: QueueNumber) -> QueueNumber {
        let own = (Reverse(self.on(shard).len() as SlotNumber), shard);
        let dealt =
            |span: &Span| count.saturating_sub(((Reverse(span.slots), span.shard) > own).into()).min(span.slots);
        self.0.iter().map(dealt).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_further_queue_goes_to_one_shard_that_has_a_slot_for_it(slots in prop::collection::vec(1..9u16, 1..5)) {
            let placement = Placement((0..).zip(&slots).map(|(shard, &slots)| Span { shard, slots }).collect());
            let counts = |total| placement.0.iter().map(|span| placement.queues_on(span.shard, total)).collect::<Vec<_>>();
            for total in 1..=placement.slots() {
                prop_assert_eq!(counts(total).iter().sum::<u16>(), total);
                prop_assert!(counts(total).iter().zip(counts(total - 1)).all(|(now, before)| *now >= before));
            }
            prop_assert_eq!(counts(slots.len() as u16), vec![1; slots.len()]);
            prop_assert_eq!(counts(placement.slots()), slots);
        }
    }
}
