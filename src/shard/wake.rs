//! What a long poll waits for, and which of those things a change concerns.

use super::{
    Change, Turn,
    state::{
        group::{GroupId, MemberId},
        lane::LaneId,
    },
};
use crate::model::{QueueId, TopicId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Interest {
    /// A message is committed to the queue.
    Queue(QueueId),
    Topic(TopicId),
    /// Any change in the group.
    Group(GroupId),
    /// A change in the group other than progress, or progress that a cut makes other queues wait for.
    Pulls(GroupId),
    /// A change to the member, to a queue that it holds, or to a key that is out with it.
    Member(MemberId),
    /// A change that a controller should hear of at once.
    Shape,
}

impl Turn<'_> {
    /// Call it before the change is applied.
    pub(super) fn wake_for(&mut self, change: &Change, wakes_pulls: bool) {
        let Some(group) = change.group() else { return };
        let lane = |id: &LaneId| self.state.groups[&group].lanes.get(&id.queue);
        let member = match change {
            Change::Cursor(id, _) => lane(id).and_then(|lane| lane.holder()),
            Change::Key(id, key, _) => {
                lane(id).and_then(|lane| lane.holder().or_else(|| Some(lane.open.get(key)?.out()?.member)))
            }
            Change::Member { id, .. } | Change::MemberGone { id, .. } | Change::Assigned(_, id) => Some(*id),
            _ => None,
        };
        member.into_iter().for_each(|member| self.wake_member(member));
        if wakes_pulls { self.wake_pulls(group) } else { self.wake(group) }
    }

    pub(super) fn wake_pulls(&mut self, group: GroupId) {
        self.wake(group);
        self.note_woken(Interest::Pulls(group));
    }

    pub(super) fn wake(&mut self, group: GroupId) {
        self.note_woken(Interest::Group(group));
    }

    pub(super) fn wake_member(&mut self, member: MemberId) {
        self.note_woken(Interest::Member(member));
    }

    fn note_woken(&mut self, interest: Interest) {
        if !self.effects.woken.iter().rev().take(3).any(|woken| *woken == interest) {
            self.effects.woken.push(interest);
        }
    }
}
