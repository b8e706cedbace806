//! The queue locks of stock Remoting consumers, which are leases like any other.

use std::net::SocketAddr;

use super::{
    Change, Result, StockQueue, Turn,
    group::{GroupId, MemberId},
    lane::{Hold, LaneId, Lease},
    stock_members::SILENCE_LIMIT,
};
use crate::model::{Language, MessageModel};

impl Turn<'_> {
    /// Grants or renews what it can, and says for each queue whether it did.
    pub fn stock_lock(
        &mut self,
        group: &str,
        client_id: &str,
        address: SocketAddr,
        language: Language,
        queues: &[StockQueue],
    ) -> Result<Vec<bool>> {
        let group = self.stock_group(group, false)?;
        let member = self.identify(group, client_id, address, language)?;
        let member = self.put_stock(group, member, |stock| stock.orderly = true)?;
        if std::mem::take(&mut self.state.group_mut(group).live_member(member).shut_out_until) > self.now.steady {
            self.rebalance(group);
        }
        if let Some(refusal) = self.stock_obstacle(group, member) {
            self.turn_away(group, refusal);
            return Ok(vec![false; queues.len()]);
        }
        Ok(queues.iter().map(|queue| self.lock_one(group, member, queue).unwrap_or(false)).collect())
    }

    /// A client may have an offset from a deleted topic of the same name, so its word on where to begin is not taken.
    pub(super) fn begin_if_made_anew(&mut self, id: LaneId) -> Result<()> {
        let group = &self.state.groups[&id.group];
        if group.lost_a_topic && !self.is_begun(id) && self.state.topics[&id.queue.topic].created_at > group.created_at
        {
            self.begin(id, None)?;
            self.emit(Change::Rewound(id, true));
        }
        Ok(())
    }

    fn lock_one(&mut self, group: GroupId, member: MemberId, queue: &StockQueue) -> Result<bool> {
        let topic = self.admit_topic(group, &queue.topic)?;
        let id = LaneId { group, queue: self.state.queue_in(topic, queue.queue)? };
        let found = &self.state.groups[&group];
        let stock = found.members[&member].stock().cloned().unwrap_or_default();
        if stock.broadcasting || found.model == MessageModel::Broadcasting {
            return Ok(true);
        }
        self.begin_if_made_anew(id)?;
        if !self.is_begun(id) {
            let found = &self.state.groups[&group];
            // A member on a new connection may lock before its heartbeat has said where it starts.
            let start = stock.start.or_else(|| found.members.values().find_map(|other| other.stock()?.start));
            let open_start = start.or(found.config.start_from).is_none() && !self.is_retry_queue(id.queue);
            let topic_is_newer = self.state.topics[&topic].created_at > found.created_at;
            self.begin(id, start)?;
            if open_start {
                self.emit(Change::Provisional(id, true));
            } else if topic_is_newer {
                // The group may have been deleted and made again along with the topic.
                self.emit(Change::Rewound(id, true));
            }
        }
        let lane = self.state.lane(id);
        match lane.lease {
            Some(lease) if lease.member != member => return Ok(false),
            Some(_) => {}
            None if stock.must_drop => {
                self.effects.rebalance.push((
                    self.state.groups[&group].members[&member].address,
                    self.state.groups[&group].config.name.clone(),
                ));
                return Ok(false);
            }
            None if !lane.by_hold.out.is_empty() => return Ok(false),
            None => {
                if let Some(earlier) = lane
                    .lapsed_on
                    .filter(|earlier| *earlier != member && self.state.groups[&group].members.contains_key(earlier))
                {
                    // Were it granted the queue again, it would go on with the messages in its cache.
                    self.make_drop(group, earlier);
                }
                // It retries in its own memory.
                self.make_ready(id, |hold| matches!(hold, Hold::Backoff(_) | Hold::Exhausted));
                self.emit(Change::Granted(id, Lease { member, token: self.state.last_token + 1 }));
                self.state.lane_mut(id).live.moved_at = self.now.steady;
            }
        }
        self.state.lane_mut(id).live.renewed_at = self.now.steady;
        Ok(true)
    }

    pub fn stock_unlock(
        &mut self,
        group: &str,
        client_id: &str,
        address: SocketAddr,
        language: Language,
        one_way: bool,
        queues: &[StockQueue],
    ) -> Result<()> {
        let group = self.state.group_id(group)?;
        let name = self.identify(group, client_id, address, language)?.name;
        let member = self.state.groups[&group].member_ids.get(&name).copied();
        let mut released = false;
        for queue in queues {
            let id = LaneId { group, queue: self.state.queue_id(&queue.topic, queue.queue)? };
            let now = self.now.steady;
            if let Some(tenure) = member.and_then(|member| self.tenure(id, member)) {
                if one_way && now < tenure.late_unlocks_until && tenure.late_unlocks > 0 {
                    tenure.late_unlocks -= 1;
                    continue;
                }
                tenure.pulled = false;
            }
            if self.is_begun(id) && self.state.lane(id).lease.is_some_and(|lease| Some(lease.member) == member) {
                self.emit(Change::Released(id, true));
                released = true;
            }
        }
        if released {
            self.rebalance(group);
        }
        Ok(())
    }

    pub(super) fn lapse_stock_lease(&mut self, id: LaneId) {
        let Some(Lease { member, .. }) = self.state.lane(id).lease else { return };
        self.emit(Change::Released(id, false));
        self.emit(Change::Counted { group: id.group, failed_attempts: 0, expired_leases: 1 });
        let found = self.state.group_mut(id.group);
        let lease = found.members[&member].lease;
        // A holder that has been silent for as long is frozen or dead, and the others must not wait for it.
        let live = found.live_member(member);
        if live.expires_at + lease.min(SILENCE_LIMIT) / 3 * 2 <= self.now.steady + SILENCE_LIMIT && live.expires_at != 0
        {
            live.expires_at = live.expires_at.min(self.now.steady);
            self.stock_absent(id.group, member);
        }
        self.rebalance(id.group);
    }

    /// Makes a stock holder drop its cache and start again from the lane's progress. False if there is none.
    pub(super) fn restart_stock_holder(&mut self, id: LaneId) -> bool {
        let group = &self.state.groups[&id.group];
        let Some(holder) = self
            .state
            .lane(id)
            .lease
            .map(|lease| lease.member)
            .filter(|holder| group.members[holder].stock().is_some())
        else {
            return false;
        };
        let notice = (group.members[&holder].address, group.config.name.clone());
        if !self.state.lane(id).rewound {
            self.emit(Change::Rewound(id, true));
        }
        self.make_drop(id.group, holder);
        // Not by `make_ready`, which could part these keys from the record that their dead letters are resolved.
        for key in self.state.lane(id).keys_where(|hold| *hold == Hold::Redriven) {
            self.emit(Change::Key(id, key, Some(self.state.lane(id).open[&key].with(Hold::Ready))));
        }
        self.effects.rebalance.push(notice);
        true
    }
}
