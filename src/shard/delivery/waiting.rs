//! What a request that has found nothing waits for, so that a message wakes only those who can take it.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::dispatch::Round;
use crate::{
    model::{Millis, Ordering, TopicId},
    shard::{
        Interest, Turn,
        membership::members::POP_LEASE,
        state::{group::GroupId, lane::LaneId},
    },
};

/// The waiting requests of a group that can all take the same messages. If one finds nothing, the rest need not look.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pool(GroupId, u64);

impl Pool {
    /// A request that waits in a pool must be tried this often all the same, since that keeps its member in the group.
    pub const RENEW_AFTER: Millis = POP_LEASE * 2 / 3;
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Waiting {
    pub interests: Vec<Interest>,
    /// The request shares its interests with this pool, except for an [`Interest::Member`].
    pub pool: Option<Pool>,
    /// A request for very many queues looks at one part of them in each turn. It waits only when this many further turns
    /// have found nothing either, and then for the interests of them all.
    pub other_parts: usize,
}

impl From<Vec<Interest>> for Waiting {
    fn from(interests: Vec<Interest>) -> Self {
        Self { interests, ..Self::default() }
    }
}

/// What a session consumer can expect of a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stake {
    /// Nothing, until a lease or an assignment changes.
    None,
    /// It has the lease, and so gets the next message.
    Own,
    /// Whatever the queue's next message or any progress makes ready. Others may take that first.
    Open,
}

impl Turn<'_> {
    /// `topics` are those that this turn has looked at.
    pub(super) fn waiting(&self, id: GroupId, round: &Round, topics: &[TopicId]) -> Waiting {
        let group = &self.state.groups[&id];
        // A member that has had a suspect of crashes may be denied messages that others can take.
        let is_free = round.keys > 0 && group.live.members[&round.member].suspect.is_none();
        let pool = is_free.then(|| Pool(id, FxBuildHasher.hash_one((&round.topics, round.pop.is_some()))));
        let anything = || topics.iter().copied().map(Interest::Topic).chain([Interest::Group(id)]);
        if round.pop.is_some() {
            return Waiting { interests: anything().collect(), pool, other_parts: 0 };
        }
        let own = Interest::Member(round.member);
        // An assignment sets a member apart even while the group goes by key, since that can change.
        if pool.is_some() && !group.has_queues(round.member) {
            return Waiting { interests: anything().chain([own]).collect(), pool, other_parts: 0 };
        }
        let (mut interests, mut is_any_open) = (vec![own, Interest::Pulls(id)], false);
        for &topic in topics {
            let (before, found) = (interests.len(), &self.state.topics[&topic]);
            for lane in found.queue_ids(topic).map(|queue| LaneId { group: id, queue }) {
                let stake = self.stake(lane, round);
                is_any_open |= stake == Stake::Open;
                interests.extend((stake != Stake::None).then_some(Interest::Queue(lane.queue)));
            }
            if interests.len() - before == found.queues.len() {
                interests.splice(before.., [Interest::Topic(topic)]);
            }
        }
        interests.extend(is_any_open.then_some(Interest::Group(id)));
        interests.into()
    }

    pub(super) fn goes_by_queue(&self, id: LaneId, round: &Round) -> bool {
        self.ordering_of(id) == Ordering::Queue && !round.draining
    }

    fn stake(&self, id: LaneId, round: &Round) -> Stake {
        let group = &self.state.groups[&id.group];
        let is_anothers = || group.assignees.get(&id.queue).is_some_and(|assignee| *assignee != round.member);
        match group.lanes.get(&id.queue).and_then(|lane| lane.holder()) {
            Some(holder) if holder == round.member => Stake::Own,
            Some(_) => Stake::None,
            None if self.goes_by_queue(id, round) && is_anothers() => Stake::None,
            None if !self.goes_by_queue(id, round) && round.keys == 0 => Stake::None,
            None => Stake::Open,
        }
    }
}
