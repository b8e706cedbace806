//! The queue locks of stock Remoting consumers, which are leases like any other.

use std::net::{IpAddr, SocketAddr};

use super::{LiveStock, Reader, SILENCE_LIMIT, Stock, StockQueue, commits::CommitWanted, members::Link, stalls::Stall};
use crate::{
    model::{Millis, QueueId, Token},
    shard::{
        Change, Result, Steady, Turn,
        state::{
            group::{GroupId, Member, MemberId},
            lane::{Hold, LaneId, Lease},
        },
    },
};

/// Java 4 delays an unlock by 20 s.
const LATE_UNLOCK_WITHIN: Millis = 26_000;
/// Stock clients commit every 5 s.
const FROZEN_AFTER: Millis = 5_500;

/// A client may still have a queue that the broker does not count as its own, because it lost its lock or was forgotten.
/// Were it granted that queue again, it would go on with its cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lapse {
    pub(in crate::shard) host: IpAddr,
    pub(in crate::shard) at: Millis,
}

/// One period in which a client has a queue, from taking it to dropping it. The next begins when it asks for the
/// queue's progress again.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tenure {
    pub number: u32,
    pub pulled: HasPulled,
    /// It has pulled in an earlier tenure, whose listener may still be running.
    pub retaken: bool,
    /// It began after the client's lapse, so the client has nothing of the queue from before.
    pub follows_lapse: bool,
    /// Until this time a pull may come from the loop of an earlier tenure.
    pub strays_until: Steady,
    pub commit_wanted: CommitWanted,
    pub stall: Option<Stall>,
    /// Unlocks that concern earlier tenures, and until when they are expected.
    late_unlocks: u32,
    late_unlocks_until: Steady,
}

/// Whether a client has pulled since it last took or unlocked a queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum HasPulled {
    #[default]
    No,
    /// It had the queue under an earlier leader or relay, and has not pulled since.
    Perhaps,
    Yes,
}

impl Tenure {
    /// Returns whether the client may have had messages in the tenure.
    fn end(&mut self) -> bool {
        let pulled = std::mem::take(&mut self.pulled) != HasPulled::No;
        (self.retaken, self.stall) = (self.retaken || pulled, None);
        pulled
    }
}

impl LiveStock {
    /// Takes on a tenure that began under an earlier leader.
    pub(in crate::shard) fn inherit_tenure(&mut self, queue: QueueId) {
        self.tenures.entry(queue).or_default().pulled = HasPulled::Perhaps;
    }

    /// Makes the leader expect late unlocks and leftover listeners from tenures that it has not seen.
    pub(in crate::shard) fn assume_unseen_tenures(&mut self, now: Steady) {
        (self.unlocks_doubted_until, self.spoke_at) = (now + LATE_UNLOCK_WITHIN, now);
        self.has_unseen_past = true;
    }

    /// Makes the leader expect repeats of unlocks and pulls that belong to earlier tenures.
    pub(super) fn doubt_tenures(&mut self, now: Steady) {
        self.assume_unseen_tenures(now);
        let pulled = self.tenures.values_mut().filter(|tenure| tenure.pulled == HasPulled::Yes);
        pulled.for_each(|tenure| tenure.pulled = HasPulled::Perhaps);
    }
}

impl Turn<'_> {
    /// Notes a request of a member. A holder that has missed its commits was frozen, so an unlock that it had put off
    /// before may still come, however late.
    pub(super) fn note_activity(&mut self, group: GroupId, member: MemberId) {
        let now = self.now.steady;
        let live = self.live_stock(group, member);
        let since = std::mem::replace(&mut live.spoke_at, now);
        let owed = |tenure: &Tenure| tenure.late_unlocks > 0 && since < tenure.late_unlocks_until;
        if since + FROZEN_AFTER <= now
            && (since < live.unlocks_doubted_until || live.tenures.values().any(owed))
            && self.state.groups[&group].holds_a_lease(member)
        {
            self.live_stock(group, member).assume_unseen_tenures(now);
        }
    }

    pub(super) fn tenure(&mut self, id: LaneId, member: MemberId) -> &mut Tenure {
        self.live_stock(id.group, member).tenures.entry(id.queue).or_default()
    }

    /// Whether no loop or listener of an earlier tenure can still be running.
    pub(super) fn is_first_tenure(&mut self, id: LaneId, member: MemberId) -> bool {
        !self.tenure(id, member).retaken && !self.live_stock(id.group, member).has_unseen_past
    }

    pub(super) fn begin_tenure(&mut self, id: LaneId, member: MemberId) {
        let (now, stock) = (self.now.steady, self.stock_of(id.group, member));
        let unlocks_late = stock.orderly && stock.library.unlocks_late();
        let follows_lapse = self.has_lapsed(id.group, member);
        let tenure = self.tenure(id, member);
        (tenure.number, tenure.follows_lapse) = (tenure.number.wrapping_add(1), follows_lapse);
        // If the client pulled in the last tenure and has not unlocked the queue since, that unlock is still to come.
        if tenure.end() && unlocks_late {
            tenure.late_unlocks = if now < tenure.late_unlocks_until { tenure.late_unlocks + 1 } else { 1 };
            tenure.late_unlocks_until = now + LATE_UNLOCK_WITHIN;
        }
    }

    /// Grants or renews what it can, and says for each queue whether it did. Without a heartbeat nothing is known of the
    /// client's filter or start, so it gets nothing.
    pub fn stock_lock(
        &mut self,
        group: &str,
        client_id: &str,
        address: SocketAddr,
        queues: &[StockQueue],
    ) -> Vec<bool> {
        let known = self.identify(group, client_id, address);
        let Some((id, member)) =
            known.filter(|(id, member)| !self.state.groups[id].members[member].subscriptions.is_empty())
        else {
            return vec![false; queues.len()];
        };
        let (record, was_shut_out) = (self.state.groups[&id].members[&member].clone(), self.is_shut_out(id, member));
        if was_shut_out {
            self.withdraw_refusal(group, &record.name);
            self.rebalance(id);
        }
        self.put_stock(id, Member { address, ..record }, |stock| stock.orderly = true);
        self.live_stock(id, member).shut_out_until = Steady::START;
        let lock = |queue| {
            self.log.boundary();
            self.lock_one(id, member, queue).unwrap_or(false)
        };
        queues.iter().map(lock).collect()
    }

    fn lock_one(&mut self, group: GroupId, member: MemberId, queue: &StockQueue) -> Result<bool> {
        let id = self.member_lane(group, member, queue)?;
        if self.stock_of(group, member).broadcasting {
            return Ok(true);
        }
        let lane = self.state.groups[&group].lanes.get(&id.queue);
        match lane.and_then(|lane| lane.holder()) {
            Some(holder) if holder != member => return Ok(false),
            Some(_) => self.repeat_failed_drop(id, member),
            None if self.has_lapsed(group, member) => {
                self.order_drop(id, member);
                return Ok(false);
            }
            // Whoever learns of a new queue first would take it, only to give it up again, and Go never unlocks.
            None if self.is_unannounced(id.queue) => return Ok(false),
            None if lane.is_some_and(|lane| !lane.by_hold.out.is_empty()) => return Ok(false),
            None => {
                self.begin_for(id, member)?;
                // A stock consumer does its own retrying, so it gets the keys that wait for a retry or are out of
                // attempts too.
                self.make_ready(id, |hold| matches!(hold, Hold::Backoff(_) | Hold::Exhausted));
                self.grant(id, member);
                self.set_reader(id, member, Reader::Starting);
                self.state.live_lane(id).moved_at = self.now.steady;
            }
        }
        self.state.live_lane(id).renewed_at = self.now.steady;
        Ok(true)
    }

    pub(super) fn grant(&mut self, id: LaneId, member: MemberId) -> Token {
        let token = self.state.last_token + 1;
        self.emit(Change::Granted(id, Lease { member, token }));
        token
    }

    pub fn stock_unlock(
        &mut self,
        group: &str,
        client_id: &str,
        address: SocketAddr,
        one_way: bool,
        queues: &[StockQueue],
    ) {
        let Some((group, member)) = self.identify(group, client_id, address) else { return };
        let (mut released, now) = (false, self.now.steady);
        self.note_activity(group, member);
        let doubted = one_way
            && self.stock_of(group, member).library.unlocks_late()
            && now < self.live_stock(group, member).unlocks_doubted_until;
        for queue in queues {
            let Ok(Some(queue)) = self.existing_queue(queue) else { continue };
            let id = LaneId { group, queue };
            let tenure = self.tenure(id, member);
            if doubted {
                // This unlock may be from an unseen tenure. So it is ignored, and the count of expected late unlocks
                // stays as it is.
                continue;
            } else if one_way && now < tenure.late_unlocks_until && tenure.late_unlocks > 0 {
                tenure.late_unlocks -= 1;
                continue;
            }
            tenure.end();
            if self.is_begun(id) && self.state.lane(id).holder() == Some(member) {
                self.live_stock(group, member).drops.excuse(queue);
                self.emit(Change::Released(id, true));
                released = true;
            }
        }
        if released {
            self.rebalance(group);
        }
    }

    pub(super) fn lapse_stock_lease(&mut self, id: LaneId, member: MemberId) {
        self.note_lapse(id);
        self.emit(Change::Released(id, false));
        self.emit(Change::Counted { group: id.group, failed_attempts: 0, expired_leases: 1 });
        if !self.state.groups[&id.group].holds_a_lease(member) {
            // Another program may have taken the client id over, so the member has to show by a new lock that it is
            // orderly.
            self.edit_stock(id.group, member, |stock| stock.orderly = false);
        }
        let found = self.state.group_mut(id.group);
        let lease = found.members[&member].lease;
        // A holder that has made no request for two thirds of its lease, or of `SILENCE_LIMIT` if that is shorter, is
        // frozen or dead. It is taken off the list at once, so that the others take its queues.
        let live = found.live_member(member);
        if live.expires_at + lease.min(SILENCE_LIMIT) / 3 * 2 <= self.now.steady + SILENCE_LIMIT {
            live.expires_at = live.expires_at.min(self.now.steady);
            self.stock_absent(id.group, member);
        }
        self.rebalance(id.group);
    }

    /// Records that a stock holder is losing its lock without knowing it. Call it before the lease ends.
    pub(in crate::shard) fn note_lapse(&mut self, id: LaneId) {
        let Some(holder) = self.stock_holder(id) else { return };
        self.live_stock(id.group, holder).drops.start_over();
        self.tenure(id, holder).follows_lapse = false;
        self.record_lapse(id.group, holder);
    }

    /// Call this before a member's record goes. A listener that pulls without a lock may go on doing so, and any leader
    /// must know not to take it for a holder on the same host.
    pub(in crate::shard) fn note_forgotten(&mut self, group: GroupId, member: MemberId) {
        let is_unlocked_listener = |stock: &Stock| !stock.orderly && !stock.broadcasting && !stock.library.pulls;
        if self.state.groups[&group].members[&member].stock().is_some_and(is_unlocked_listener) {
            let live = self.live_stock(group, member);
            let may_have_queues =
                live.has_unseen_past || !live.tenures.is_empty() || live.shut_out_until != Steady::START;
            if may_have_queues && live.link != Link::Left {
                self.record_lapse(group, member);
            }
        }
    }

    fn record_lapse(&mut self, group: GroupId, member: MemberId) {
        if !self.has_lapsed(group, member) {
            let host = self.state.groups[&group].members[&member].address.ip();
            let (group, client_id) = self.lapse_key(group, member);
            self.emit(Change::Lapsed { group, client_id, lapse: Some(Lapse { host, at: self.now.time }) });
        }
    }

    fn lapse_key(&self, group: GroupId, member: MemberId) -> (String, String) {
        (self.state.groups[&group].config.name.clone(), self.stock_of(group, member).client_id.clone())
    }

    pub(super) fn has_lapsed(&self, group: GroupId, member: MemberId) -> bool {
        !self.state.lapses.is_empty() && self.state.lapses.contains_key(&self.lapse_key(group, member))
    }

    pub(super) fn forget_lapse(&mut self, group: GroupId, member: MemberId) {
        if self.has_lapsed(group, member) {
            let now = self.now.steady;
            self.live_stock(group, member).assume_unseen_tenures(now);
            let (group, client_id) = self.lapse_key(group, member);
            self.emit(Change::Lapsed { group, client_id, lapse: None });
        }
    }
}
