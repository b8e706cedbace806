//! Shares a group's queues among its members. The brokers' leases then decide when each may begin.

use std::collections::{BTreeMap, HashMap};

use super::view::{Observed, Parts};
use crate::{
    model::{MessageModel, Ordering, ShardNumber, Strategy},
    wire::{
        admin::{Assign, Assignment},
        report::{GroupReport, MemberKind, ProgressReport},
    },
};

/// A request takes one turn of its shard's leader, and must fit in a frame.
const ASSIGNMENTS_PER_REQUEST: usize = 2_048;

type Queue<'a> = (ShardNumber, &'a ProgressReport);

/// The requests that bring every group's assignments up to date.
///
/// An unreachable shard counts with its last report, so that its outage moves nothing on the others.
pub fn changes(shards: &[Observed]) -> Vec<(ShardNumber, Assign)> {
    let mut groups: BTreeMap<&str, Parts<GroupReport>> = BTreeMap::new();
    for (shard, seen) in (0..).zip(shards) {
        for group in &seen.report.groups {
            let config = &group.config;
            if config.ordering == Ordering::Queue && config.message_model == MessageModel::Clustering {
                groups.entry(&config.name).or_default().push((shard, group));
            }
        }
    }
    let mut requests = Vec::new();
    for (group, parts) in groups {
        let mut moves: BTreeMap<ShardNumber, Vec<Assignment>> = BTreeMap::new();
        for ((shard, queue), member) in assign(&parts) {
            if queue.assignee.as_deref() != Some(member) && shards[usize::from(shard)].failure.is_none() {
                let assignment = Assignment { topic: queue.topic.clone(), queue: queue.queue, member: member.into() };
                moves.entry(shard).or_default().push(assignment);
            }
        }
        for (shard, assignments) in moves {
            let request = |some: &[Assignment]| (shard, Assign { group: group.into(), assignments: some.into() });
            requests.extend(assignments.chunks(ASSIGNMENTS_PER_REQUEST).map(request));
        }
    }
    requests
}

fn assign<'a>(parts: &Parts<'a, GroupReport>) -> Vec<(Queue<'a>, &'a str)> {
    let strategy = parts[0].1.config.strategy;
    let mut assigned = Vec::new();
    let mut loads = HashMap::new();
    for (members, mut queues) in pools(parts) {
        if strategy == Strategy::Sticky {
            // This order gives each member a part of every topic.
            queues.sort_by_key(|(_, queue)| (queue.queue, &queue.topic));
            assigned.extend(sticky(&queues, &members, &mut loads));
            continue;
        }
        queues.sort_by_key(|(_, queue)| (&queue.topic, queue.queue));
        for topic in queues.chunk_by(|left, right| left.1.topic == right.1.topic) {
            let member = |index| match strategy {
                Strategy::Circle => index % members.len(),
                _ => run_of(index, topic.len(), members.len()),
            };
            assigned.extend(topic.iter().enumerate().map(|(index, queue)| (*queue, members[member(index)])));
        }
    }
    assigned
}

/// Groups the queues by the members that could take them: those that subscribe to the topic on the queue's shard.
fn pools<'a>(parts: &Parts<'a, GroupReport>) -> BTreeMap<Vec<&'a str>, Vec<Queue<'a>>> {
    let mut pools: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &(shard, group) in parts {
        let mut topics: HashMap<&str, (Vec<&str>, Vec<Queue>)> = HashMap::new();
        for member in group.members.iter().filter(|member| member.kind == MemberKind::Resident) {
            for subscription in &member.subscriptions {
                topics.entry(&subscription.topic).or_default().0.push(&member.name);
            }
        }
        for queue in &group.queues {
            if let Some((_, queues)) = topics.get_mut(queue.topic.as_str()) {
                queues.push((shard, queue));
            }
        }
        for (mut members, queues) in topics.into_values() {
            members.sort_unstable();
            members.dedup();
            pools.entry(members).or_default().extend(queues);
        }
    }
    pools
}

/// Which of `members` runs `index` falls in, when the earlier runs are the longer ones.
fn run_of(index: usize, queues: usize, members: usize) -> usize {
    let (short, long_runs) = (queues / members, queues % members);
    if index < long_runs * (short + 1) { index / (short + 1) } else { (index - long_runs) / short }
}

/// Evens the shares out with the fewest moves. `loads` counts each member's queues in earlier pools.
fn sticky<'a>(
    queues: &[Queue<'a>],
    members: &[&'a str],
    loads: &mut HashMap<&'a str, usize>,
) -> Vec<(Queue<'a>, &'a str)> {
    let current = |(_, queue): &Queue| {
        let find = |name: &Option<String>| members.binary_search(&name.as_deref()?).ok();
        find(&queue.assignee).or_else(|| find(&queue.holder))
    };
    let mut held = vec![0; members.len()];
    queues.iter().filter_map(current).for_each(|member| held[member] += 1);

    let even = queues.len() / members.len();
    let mut room = vec![even; members.len()];
    let mut by_claim: Vec<_> = (0..members.len()).collect();
    by_claim.sort_by_key(|&member| (held[member] <= even, loads.get(members[member]).copied()));
    by_claim[..queues.len() % members.len()].iter().for_each(|&member| room[member] += 1);
    members.iter().zip(&room).for_each(|(member, share)| *loads.entry(member).or_default() += share);

    let mut take = |member: &usize| room[*member].checked_sub(1).map(|left| room[*member] = left).is_some();
    let kept: Vec<_> = queues.iter().map(|queue| current(queue).filter(&mut take)).collect();
    let mut open: Vec<_> =
        (0..members.len()).flat_map(|member| (0..room[member]).map(move |turn| (turn, member))).collect();
    open.sort_unstable();
    let mut open = open.into_iter().map(|(_, member)| member);
    let members = kept.into_iter().filter_map(|kept| kept.or_else(|| open.next())).map(|member| members[member]);
    queues.iter().copied().zip(members).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::prop, prop_assert, prop_assert_eq, proptest};

    use super::{super::fixtures::*, *};

    fn world(strategy: Strategy, spans: &[(ShardNumber, u16)]) -> World {
        let mut world = World::new(2);
        let mut billing = group("billing", &["orders"]);
        billing.spec.assignment = strategy;
        world.declare(&topic("orders", spans.iter().map(|span| span.1).sum()), spans).declare_group(&billing);
        world
    }

    /// Lets `members` be the group, one per letter, and returns each queue's assignee.
    fn settle(world: &mut World, members: &str) -> String {
        for report in &mut world.reports {
            report.groups[0].members =
                members.chars().map(|name| member(&name.to_string(), MemberKind::Resident)).collect();
        }
        for (shard, request) in changes(&world.observed()) {
            for queue in &mut world.reports[usize::from(shard)].groups[0].queues {
                if let Some(found) = request.assignments.iter().find(|found| found.queue == queue.queue) {
                    queue.assignee = Some(found.member.clone());
                }
            }
        }
        assert!(changes(&world.observed()).is_empty(), "a second look must change nothing");
        let queues = world.reports.iter().flat_map(|report| &report.groups[0].queues);
        queues.map(|queue| queue.assignee.as_deref().unwrap_or("-")).collect()
    }

    #[test]
    fn average_gives_runs_and_circle_deals_in_turn() {
        assert_eq!(settle(&mut world(Strategy::Average, &[(0, 4), (1, 4)]), "cab"), "aaabbbcc");
        assert_eq!(settle(&mut world(Strategy::Circle, &[(0, 4), (1, 4)]), "cab"), "abcabcab");
        assert_eq!(settle(&mut world(Strategy::Average, &[(0, 2)]), "abc"), "ab");
    }

    #[test]
    fn stock_consumers_are_assigned_nothing() {
        let mut world = world(Strategy::Sticky, &[(0, 4)]);
        world.reports[0].groups[0].members = vec![member("java", MemberKind::Stock)];
        assert!(changes(&world.observed()).is_empty());
    }

    #[test]
    fn an_outage_of_one_shard_moves_nothing_on_another() {
        let mut world = world(Strategy::Average, &[(0, 4), (1, 4)]);
        assert_eq!(settle(&mut world, "ab"), "aaaabbbb");
        world.down = Some(1);
        assert_eq!(settle(&mut world, "ab"), "aaaabbbb");
    }

    proptest! {
        #[test]
        fn sticky_is_even_and_moves_only_what_it_must(
            queues in 1..20u16,
            groups in prop::collection::vec(prop::sample::subsequence(&['a', 'b', 'c', 'd', 'e', 'f'][..], 1..=6), 1..8),
        ) {
            let mut world = world(Strategy::Sticky, &[(0, queues), (1, 3)]);
            let mut before = "-".repeat(usize::from(queues) + 3);
            for members in groups {
                let after = settle(&mut world, &String::from_iter(&members));
                let shares = |of: &str| members.iter().map(|name| of.matches(*name).count()).collect::<Vec<_>>();
                let (even, spare) = (after.len() / members.len(), after.len() % members.len());
                prop_assert!(shares(&after).iter().all(|share| (even..=even + 1).contains(share)), "{after}");
                prop_assert_eq!(shares(&after).iter().sum::<usize>(), after.len());
                let could_stay = shares(&before).iter().map(|held| even.min(*held)).sum::<usize>()
                    + shares(&before).iter().filter(|held| **held > even).count().min(spare);
                prop_assert_eq!(before.chars().zip(after.chars()).filter(|(old, new)| old == new).count(), could_stay);
                before = after;
            }
        }
    }
}
