//! Making a stock client drop its queues, with their caches and offsets.
//!
//! A list of members that lacks its own id makes a client drop one topic's queues. It asks once for each topic and for
//! its retry topic, in any order, and does not say for which. The broker cannot tell where such a round of requests
//! begins, so it leaves the client out of one list fewer than two rounds have. That many always include one whole
//! round, and are called a *cycle*. The drop has worked when the client asks for a queue's progress again.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Reader, members::Link};
use crate::{
    model::{Millis, QueueId},
    shard::{
        Steady, Turn,
        state::{
            group::{GroupId, MemberId},
            lane::LaneId,
        },
    },
};

/// A client that can drop one queue when its pull is answered gets this long to do so.
const MOVE_GRACE: Millis = 1_000;
/// Stock clients commit each queue that they have every 5 s.
const COMMIT_SILENCE: Millis = 6_500;
/// Each cycle also disturbs the client's other queues, and a listener may hang for ever.
const REPEATED_DROPS: u32 = 6;

#[derive(Debug, Clone, Default)]
pub(super) struct Drops {
    cycle: Cycle,
    /// For each queue, how many cycles were run because of it since the client last started over on it.
    tries: FxHashMap<QueueId, u32>,
}

#[derive(Debug, Clone, Default)]
enum Cycle {
    #[default]
    None,
    /// The cycle begins with the first list after `at`, unless the client has started over on all these queues by then.
    Due {
        at: Steady,
        queues: FxHashSet<QueueId>,
    },
    Running {
        lists: usize,
        until: Steady,
    },
}

impl Drops {
    fn tries(&self, queue: QueueId) -> u32 {
        self.tries.get(&queue).copied().unwrap_or(0)
    }

    /// Whether the client seems to keep a queue whatever the list says.
    pub fn are_ignored(&self, queue: QueueId) -> bool {
        self.tries(queue) >= 3 && !matches!(self.cycle, Cycle::Running { .. })
    }

    /// Cancels the drop of a queue, because the client has nothing left of it.
    pub fn excuse(&mut self, queue: QueueId) {
        self.tries.remove(&queue);
        if let Cycle::Due { queues, .. } = &mut self.cycle
            && queues.remove(&queue)
            && queues.is_empty()
        {
            self.cycle = Cycle::None;
        }
    }

    /// Restarts the count of a running cycle, since the lists so far came before the newest reason to drop.
    pub fn start_over(&mut self) {
        if let Cycle::Running { lists, .. } = &mut self.cycle {
            *lists = 0;
        }
    }
}

impl Turn<'_> {
    /// Makes a member drop a queue, because something has happened that its cache does not reflect.
    pub(super) fn order_drop(&mut self, id: LaneId, member: MemberId) {
        self.live_stock(id.group, member).drops.tries.remove(&id.queue);
        self.schedule_drop(id, member);
    }

    /// Repeats or prolongs a drop, because the member has shown that it still has its old cache of the queue.
    pub(super) fn insist_on_drop(&mut self, id: LaneId, member: MemberId) {
        // A concurrent listener takes the queue again whenever another shard lists it, and so would never fall silent.
        let silence =
            if self.tenure(id, member).follows_lapse { 0 } else { self.silence_to_wait_for(id.group, member) };
        let silent_at = self.now.steady + silence;
        if let Cycle::Running { until, .. } = &mut self.live_stock(id.group, member).drops.cycle {
            *until = silent_at.max(*until);
        }
        self.schedule_drop(id, member);
    }

    /// Call it when a holder renews its lock. If Java 4's listener is running during a cycle, the client keeps the queue,
    /// and neither pulls nor commits it for two minutes. A client that is taking the queue again cancels this drop.
    pub(super) fn repeat_failed_drop(&mut self, id: LaneId, member: MemberId) {
        let is_out_of_step = matches!(self.reader(id, member), Reader::Stale | Reader::Recalled { .. });
        if is_out_of_step
            && self.stock_of(id.group, member).library.unlocks_late()
            && (1..REPEATED_DROPS).contains(&self.live_stock(id.group, member).drops.tries(id.queue))
        {
            self.schedule_drop(id, member);
        }
    }

    /// Begins a running cycle anew, because neither its lists nor the member's commits may have got through.
    pub(super) fn restart_drop(&mut self, group: GroupId, member: MemberId) {
        let silent_at = self.now.steady + self.silence_to_wait_for(group, member);
        if let Cycle::Running { lists, until } = &mut self.live_stock(group, member).drops.cycle {
            (*lists, *until) = (0, silent_at.max(*until));
        }
    }

    /// A listener that is running can keep a client from dropping a queue, so each further cycle comes later and lasts longer.
    fn schedule_drop(&mut self, id: LaneId, member: MemberId) {
        let can_move = self.stock_of(id.group, member).library.drops_when_moved() && !self.has_lapsed(id.group, member);
        let can_move = can_move && self.is_begun(id) && self.reader(id, member) == Reader::Stale;
        let now = self.now.steady;
        let drops = &mut self.live_stock(id.group, member).drops;
        let pause = match drops.tries(id.queue) {
            0 if can_move => MOVE_GRACE,
            0 => 0,
            tries => 500 << tries.min(6),
        };
        match &mut drops.cycle {
            Cycle::None => drops.cycle = Cycle::Due { at: now + pause, queues: FxHashSet::from_iter([id.queue]) },
            Cycle::Due { at, queues } => {
                *at = (now + pause).min(*at);
                queues.insert(id.queue);
            }
            Cycle::Running { .. } => return,
        }
        if pause == 0 {
            self.prompt(id.group, member);
        }
    }

    fn prompt(&mut self, group: GroupId, member: MemberId) {
        let group = &self.state.groups[&group];
        self.effects.rebalance.push((group.members[&member].address, group.config.name.clone()));
    }

    /// For a topic on several shards, a client asks one of them at random for the list.
    fn is_spread(&self, topic: &str) -> bool {
        self.state.route(topic).is_ok_and(|route| route.placement.0.len() > 1)
    }

    fn reads_spread_topic(&self, group: GroupId, member: MemberId) -> bool {
        self.state.groups[&group].members[&member].subscriptions.keys().any(|topic| self.is_spread(topic))
    }

    /// How long a member's commits must have ceased before its drop counts as done. A client that lost a lock gets no
    /// new one until it has surely dropped that queue. It may have missed our lists or asked other shards for them, so
    /// only the end of its commits proves that.
    fn silence_to_wait_for(&self, group: GroupId, member: MemberId) -> Millis {
        if self.has_lapsed(group, member) { COMMIT_SILENCE } else { 0 }
    }

    /// Counts one list that the member asks for, and says whether to leave it out.
    pub(super) fn leaves_out(&mut self, group: GroupId, member: MemberId) -> bool {
        let (now, silence) = (self.now.steady, self.silence_to_wait_for(group, member));
        let drops = &mut self.live_stock(group, member).drops;
        if let Cycle::Due { at, queues } = &drops.cycle
            && *at <= now
        {
            let earlier = queues.iter().map(|queue| drops.tries(*queue)).max().unwrap_or(0);
            queues.iter().for_each(|queue| *drops.tries.entry(*queue).or_default() += 1);
            drops.cycle = Cycle::Running { lists: 0, until: now + silence.max(Millis::from(earlier.min(3)) * 1_000) };
            self.expect_restarts(group, member);
        }
        let topics = self.state.groups[&group].members[&member].subscriptions.len();
        let enough = (2 * topics.max(1) + 1) * if self.reads_spread_topic(group, member) { 3 } else { 1 };
        let drops = &mut self.live_stock(group, member).drops;
        let Cycle::Running { lists, until } = &mut drops.cycle else { return false };
        *lists += 1;
        if *lists < enough {
            self.prompt(group, member);
        } else if *until <= now {
            drops.cycle = Cycle::None;
            self.forget_lapse(group, member);
            self.prompt(group, member);
        }
        true
    }

    /// Recalls all queues that the member holds, since a cycle makes it drop them all. Java fails to take a queue again
    /// if its listener is running just then, and only a recalled queue gets a further cycle.
    fn expect_restarts(&mut self, group: GroupId, member: MemberId) {
        for id in self.state.busy_lanes_of(group) {
            if self.state.lane(id).holder() == Some(member) && !self.is_spread(self.state.topic_of(id.queue)) {
                self.recall_reader(id, member);
            }
        }
    }

    /// Prompts the clients that must drop their queues to ask for the list again, since their last round may have asked
    /// only other shards.
    pub(in crate::shard) fn remind_to_drop(&mut self, group: GroupId) {
        let group = &self.state.groups[&group];
        for (member, live) in &group.live.members {
            let due = match live.stock.drops.cycle {
                Cycle::None => false,
                Cycle::Due { at, .. } => at <= self.now.steady,
                Cycle::Running { .. } => true,
            };
            if due && live.stock.link == Link::Open {
                self.effects.rebalance.push((group.members[member].address, group.config.name.clone()));
            }
        }
    }
}
