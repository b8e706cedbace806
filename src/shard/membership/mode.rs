//! When a change of a group's ordering or message model takes effect.

use crate::{
    model::{GroupConfig, MessageModel, Millis, Ordering, QueueId, Token},
    shard::{
        Change, Turn,
        state::{
            group::{GroupId, MemberId, Obstacle},
            lane::{Lane, LaneId},
        },
    },
};

/// Long enough for a rolling deploy's next member to start. Until then the group's shared progress still counts.
const BROADCASTING_GRACE: Millis = 60_000;

impl Obstacle {
    pub fn text(self) -> &'static str {
        match self {
            Self::Members => "messageModel changes once the group has no members; stop its consumers",
            Self::Parked => {
                "ordering changes once no key is parked or blocked; redrive or discard them with `orderly dlq`"
            }
            Self::Unsettled => "ordering changes once the messages that were begun are settled",
            Self::Retries => "ordering changes once the messages that wait for a retry are settled",
        }
    }
}

impl Turn<'_> {
    pub(in crate::shard) fn switch_obstacle(&self, id: GroupId) -> Option<Obstacle> {
        let group = &self.state.groups[&id];
        let has_members = |id: &GroupId| {
            let group = &self.state.groups[id];
            group.members.keys().any(|member| group.is_active(*member))
        };
        if group.model != group.config.message_model
            && group.config.declared
            && self.state.family(id).iter().any(has_members)
        {
            return Some(Obstacle::Members);
        }
        // Queue and Key use the same open keys, and the lease keeps their deliveries apart, so a switch between them
        // need not wait. None tracks each message by itself, so a switch to or from it must.
        if (group.ordering == Ordering::None) == (group.config.ordering == Ordering::None) {
            return None;
        }
        let counts = |&(queue, lane): &(QueueId, &Lane)| {
            let in_use = lane.lease.is_some() || !lane.by_hold.out.is_empty();
            !self.is_retry_queue(queue) && (in_use || self.is_read(LaneId { group: id, queue }))
        };
        let mut lanes = group.busy_lanes().filter(counts).map(|(_, lane)| lane);
        if lanes.clone().any(|lane| lane.by_hold.parked + lane.by_hold.exhausted > 0) {
            return Some(Obstacle::Parked);
        }
        if group.ordering == Ordering::None && self.has_retries(id) {
            return Some(Obstacle::Retries);
        }
        let has_run = |((holder, _), queue): (&(MemberId, Token), &QueueId)| {
            group.members[holder].stock().is_none() && !self.is_retry_queue(*queue)
        };
        let is_busy = lanes.any(|lane| !lane.open.is_empty()) || group.leases.iter().any(has_run);
        is_busy.then_some(Obstacle::Unsettled)
    }

    pub(in crate::shard) fn switch_mode(&mut self, id: GroupId) {
        let obstacle = self.state.groups[&id].is_switching().then(|| self.switch_obstacle(id)).flatten();
        if obstacle != self.state.groups[&id].live.obstacle {
            // Whether leases are recalled, and whether new messages are begun, depends on it.
            self.state.group_mut(id).live.obstacle = obstacle;
            self.wake_pulls(id);
        }
        let group = &self.state.groups[&id];
        if !group.is_switching() || obstacle.is_some() {
            return;
        }
        let (ordering, model) = (group.config.ordering, group.config.message_model);
        let keys_change = (group.ordering == Ordering::None) != (ordering == Ordering::None);
        if group.config.declared && (group.model, model) == (MessageModel::Clustering, MessageModel::Broadcasting) {
            self.state.group_mut(id).live.shared_until = self.now.steady + BROADCASTING_GRACE;
        }
        for lane in self.state.busy_lanes_of(id) {
            if keys_change && !self.is_read(lane) && !self.state.lane(lane).open.is_empty() {
                self.emit(Change::Reset(lane, self.state.lane(lane).lowest_unsettled()));
            }
        }
        self.emit(Change::Mode { group: id, ordering, model });
    }

    /// Logs that an undeclared group with concurrent members has in effect had `ordering: None`. A declared ordering
    /// then waits for their pending retries.
    pub(in crate::shard) fn record_unordered_past(&mut self, id: GroupId) {
        let group = &self.state.groups[&id];
        let has_keys = group.busy_lanes().any(|(queue, lane)| !lane.open.is_empty() && !self.is_retry_queue(queue));
        if !group.config.declared && !group.keeps_order() && !has_keys && self.has_retries(id) {
            self.emit(Change::Mode { group: id, ordering: Ordering::None, model: group.model });
        }
    }

    /// Gives an undeclared group the message model that its members use.
    pub(in crate::shard) fn adopt_model(&mut self, id: GroupId, message_model: MessageModel) {
        let config = &self.state.groups[&id].config;
        if !config.declared && config.message_model != message_model {
            self.reconfigure(id, GroupConfig { message_model, ..config.clone() });
        }
    }

    /// Lets an undeclared group go over to broadcasting, once no member has shared its progress for a while.
    pub(in crate::shard) fn follow_broadcasters(&mut self, id: GroupId) {
        let group = &self.state.groups[&id];
        let mut active = group.members.iter().filter(|(member, _)| group.is_active(**member)).peekable();
        let all_broadcast = active.peek().is_some() && active.all(|(_, member)| member.broadcasts());
        let since = all_broadcast.then(|| group.live.broadcasting_since.unwrap_or(self.now.steady));
        if since != group.live.broadcasting_since {
            self.state.group_mut(id).live.broadcasting_since = since;
        }
        if since.is_some_and(|since| since + BROADCASTING_GRACE <= self.now.steady) {
            self.adopt_model(id, MessageModel::Broadcasting);
        }
    }
}
