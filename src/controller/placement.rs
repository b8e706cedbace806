//! Chooses the shards of a new topic.

use super::View;
use crate::model::{Placement, QueueNumber, ShardNumber, SlotNumber, Span};

/// One queue weighs as much as this many messages in a report's recent window,
const MESSAGES_PER_QUEUE: u64 = 1_000;
/// or as this many stored bytes.
const BYTES_PER_QUEUE: u64 = 1 << 30;

/// The shards' loads, with the topics placed since the reports were made.
pub struct Placer(Vec<Load>);

/// Ordered from the best home for a topic to the worst.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Load {
    full: bool,
    weight: u64,
    shard: ShardNumber,
}

impl Placer {
    pub fn new(view: &View) -> Self {
        let loads = view.reachable().map(|(shard, report)| {
            let queues = || report.topics.iter().flat_map(|topic| &topic.queues);
            let recent: u64 = queues().map(|queue| queue.recent).sum();
            let bytes: u64 = report.topics.iter().map(|topic| topic.bytes).sum();
            let weight = queues().filter(|queue| queue.is_in_use()).count() as u64
                + recent / MESSAGES_PER_QUEUE
                + bytes / BYTES_PER_QUEUE;
            Load { full: report.disk.full, weight, shard }
        });
        Self(loads.collect())
    }

    /// Spreads `slots` evenly over the `shards` least loaded shards. `None` if there are too few.
    pub fn place(&mut self, slots: SlotNumber, queues: QueueNumber, shards: ShardNumber) -> Option<Placement> {
        self.0.sort_unstable();
        let chosen = (0..).zip(self.0.get_mut(..shards.into())?);
        let mut spans: Vec<_> = chosen
            .map(|(rank, load): (ShardNumber, _)| {
                let share = |count| count / shards + u16::from(rank < count % shards);
                load.weight += u64::from(share(queues));
                Span { shard: load.shard, slots: share(slots) }
            })
            .collect();
        spans.sort_unstable_by_key(|span| span.shard);
        Some(Placement(spans))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};

    fn spans(placement: Option<Placement>) -> Vec<(ShardNumber, QueueNumber)> {
        placement.unwrap().0.iter().map(|span| (span.shard, span.slots)).collect()
    }

    #[test]
    fn topics_placed_together_spread_over_the_shards() {
        let shards = World::new(3).observed();
        let mut placer = Placer::new(&View::new(&shards));
        assert_eq!(spans(placer.place(8, 8, 1)), [(0, 8)]);
        assert_eq!(spans(placer.place(5, 5, 2)), [(1, 3), (2, 2)]);
        assert_eq!(spans(placer.place(1, 1, 1)), [(2, 1)]);
        assert_eq!(placer.place(8, 8, 4), None);
    }

    #[test]
    fn a_busy_or_full_shard_is_chosen_last() {
        let mut world = World::new(3);
        world.declare(&topic("busy", 1), &[(0, 1)]).declare(&topic("quiet", 8), &[(1, 8)]);
        world.reports[0].topics[0].queues[0].recent = 50_000;
        world.reports[2].disk.full = true;
        assert_eq!(spans(Placer::new(&View::new(&world.observed())).place(4, 4, 1)), [(1, 4)]);
    }
}
