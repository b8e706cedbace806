//! The work that time alone calls for, in steps that stay small however many groups and topics there are.

use super::{
    Change, Result, Steady, Turn,
    state::{group::GroupId, traffic},
};
use crate::model::{Millis, TopicId};

/// What one tick may spend on groups, and again on topics. A unit is a look at a group, a member, a busy lane, a key that
/// is out, or a topic, or it is a change. So a small shard sees to every group in each tick, and a large one within a few.
const TICK_BUDGET: usize = if cfg!(test) { 256 } else { 4_096 };

/// What is still to be visited.
#[derive(Default)]
pub(super) struct Rounds {
    groups: Vec<GroupId>,
    /// Those whose counts of recent sends have yet to begin a new window.
    topics: Vec<TopicId>,
    elastic: Vec<TopicId>,
    /// When each of the last two rounds of groups began, the earlier first.
    began: [Steady; 2],
}

/// Whether a period ends between two times.
fn spans(period: Millis, [before, now]: [Steady; 2]) -> bool {
    before.0 / period != now.0 / period
}

impl Turn<'_> {
    /// Extends every lease by `time`, during which the leader was frozen, cut off or too busy to take renewals. None ends
    /// later than if it were renewed now.
    pub fn extend_leases(&mut self, time: Millis) {
        let groups = self.state.groups.values_mut().filter(|group| !group.members.is_empty());
        groups.for_each(|group| group.extend_leases(time, self.now.steady));
    }

    /// Does what time alone calls for, except [`Self::release_delayed`]. Call it about 20 times a second.
    pub fn tick(&mut self) {
        let (before, now) = (std::mem::replace(&mut self.live.ticked_at, self.now.steady), self.now.steady);
        let every = |period| spans(period, [before, now]);
        self.visit_groups();
        self.apply_retention(every(500));
        if every(1_000) {
            self.reconsider_applicants();
            self.live.refusals.forget_old(now);
            self.live.agreed.retain(|_, until| *until > now);
        }
        if every(4_000) {
            // Reports also change as time passes: a delivery stalls, a member falls idle.
            self.live.version.flow += 1;
            if self.now.skew.0 < 0 {
                self.emit(Change::Time(self.now.time));
            }
        }
        if every(traffic::WINDOW) {
            self.live.rounds.topics = self.state.topics.keys().copied().collect();
            self.forget_producers();
        }
        self.visit_topics();
        self.visit_elastic_topics(every(250));
    }

    fn visit_groups(&mut self) {
        let rounds = &mut self.live.rounds;
        if rounds.groups.is_empty() {
            rounds.groups.extend(self.state.groups.keys());
            rounds.began = [rounds.began[1], self.now.steady];
        }
        let (mut spent, began) = (0, rounds.began);
        while spent < TICK_BUDGET
            && let Some(id) = self.live.rounds.groups.pop()
        {
            let Some(group) = self.state.groups.get(&id) else { continue };
            spent += 1 + group.members.len() + group.busy.len() + group.keys_out.values().sum::<u32>() as usize;
            let forgets = !group.children.is_empty() && spans(traffic::WINDOW, began);
            let changes = self.changes;
            if group.needs_ticks() {
                self.expire(id, TICK_BUDGET);
                self.wake_if_memory_is_free(id);
                self.free_keys(id);
                self.switch_mode(id);
                if spans(1_000, began) {
                    self.follow_broadcasters(id);
                    self.remind_to_drop(id);
                    self.rebalance_if_owed(id);
                }
            }
            if forgets {
                self.forget_broadcast_members(id);
            }
            spent += self.changes - changes;
        }
    }

    fn visit_topics(&mut self) {
        let mut spent = 0;
        while spent < TICK_BUDGET
            && let Some(id) = self.live.rounds.topics.pop()
        {
            let Some(topic) = self.state.topics.get(&id) else { continue };
            spent += 1;
            if !topic.live.is_empty() {
                spent += topic.slot_count() / 16;
                spent += self.balance_if_hot(id);
                self.state.topic_mut(id).live.rotate();
            }
        }
    }

    fn visit_elastic_topics(&mut self, may_begin: bool) {
        if may_begin && self.live.rounds.elastic.is_empty() {
            self.live.rounds.elastic.extend(self.state.elastic.iter());
        }
        let mut spent = 0;
        while spent < TICK_BUDGET
            && let Some(id) = self.live.rounds.elastic.pop()
        {
            spent += 1;
            if self.state.topics.contains_key(&id) {
                self.log.end_of_work();
                spent += self.resize(id) + self.follow_listing(id) + self.forget_cut(id);
            }
        }
    }

    /// Does one piece of the work that time calls for. A failure is only logged, since a later tick tries again and the
    /// store reports any damage behind it. Returns whether the work was postponed.
    pub(super) fn timed_work(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> bool {
        self.log.end_of_work();
        let (result, is_postponed) = (work(self), self.log.check_postponed().is_err());
        if let Some(refusal) = result.err().filter(|_| !is_postponed) {
            tracing::debug!(%refusal, "timed work must wait");
        }
        self.log.end_of_work();
        is_postponed
    }
}
