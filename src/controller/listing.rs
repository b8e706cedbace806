//! Keeps the shards agreed on how many queues of an elastic topic a route names, since each of them gives out routes.

use super::view::{Observed, View};
use crate::{model::ShardNumber, wire::admin::ListQueues};

/// The requests that give every shard the number that the neediest asks for. While one is unreachable, its need is not
/// known, and nothing changes.
pub fn changes(shards: &[Observed]) -> Vec<(ShardNumber, ListQueues)> {
    if shards.len() < 2 {
        return Vec::new();
    }
    let mut requests = Vec::new();
    for (name, parts) in View::new(shards).topics {
        let parts: Vec<_> = parts.iter().filter_map(|(shard, topic)| Some((*shard, topic.slots.as_ref()?))).collect();
        let wanted = parts.iter().map(|(_, slots)| slots.to_list).max().filter(|_| parts.len() == shards.len());
        for (shard, slots) in parts {
            let queues = wanted.filter(|queues| *queues != slots.listed);
            requests.extend(queues.map(|queues| (shard, ListQueues { topic: name.into(), queues })));
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::wire::report::SlotsReport;

    #[test]
    fn a_route_shrinks_only_once_no_shard_needs_more_and_all_are_heard() {
        let asked = |counts: [(u16, u16); 2], down| {
            let mut world = World::new(2);
            world.declare(&topic("orders", 8), &[(0, 4), (1, 4)]).down = down;
            for (report, (listed, to_list)) in world.reports.iter_mut().zip(counts) {
                report.topics[0].slots = Some(SlotsReport { listed, to_list, ..SlotsReport::default() });
            }
            changes(&world.observed()).into_iter().map(|(shard, request)| (shard, request.queues)).collect::<Vec<_>>()
        };
        assert_eq!(asked([(8, 2), (8, 8)], None), []);
        assert_eq!(asked([(8, 2), (8, 2)], None), [(0, 2), (1, 2)]);
        assert_eq!(asked([(8, 2), (8, 2)], Some(1)), []);
        assert_eq!(asked([(2, 2), (6, 6)], None), [(0, 6)]);
    }
}
