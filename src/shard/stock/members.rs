//! Who a stock member is, and whether it is still there.
//!
//! Most of its requests carry no client id, so a member is known by the address of its connection.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{LiveStock, Reader, Stock, StockCaller, StockQueue, seeks::Seeks};
use crate::{
    model::{Millis, Start, names},
    shard::{
        Change, Library, Steady, Turn,
        state::{
            group::{GroupId, Member, MemberId, Role},
            lane::LaneId,
        },
    },
};

/// How often stock clients send a heartbeat.
const HEARTBEAT: Millis = 30_000;
pub const SILENCE_LIMIT: Millis = HEARTBEAT * 3 / 2;
/// A member whose connection closed stays listed this long, in case it is only reconnecting.
const RECONNECT_GRACE: Millis = 3_000;
/// A silent member stays on record this long, so that it can go on without waiting for its next heartbeat.
const ABSENCE_LIMIT: Millis = 2 * SILENCE_LIMIT;

/// A member's connection, as far as this leader knows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Link {
    /// It has not spoken to this leader, has closed its connection, or has fallen silent.
    #[default]
    Lost,
    Open,
    /// It has unregistered. Its last commits may still be on their way.
    Left,
}

impl Turn<'_> {
    pub(super) fn stock_of(&self, group: GroupId, member: MemberId) -> &Stock {
        self.state.groups[&group].members[&member].stock().expect("it is a stock member")
    }

    pub(super) fn live_stock(&mut self, group: GroupId, member: MemberId) -> &mut LiveStock {
        &mut self.state.group_mut(group).live_member(member).stock
    }

    pub(super) fn stock_member(&self, group: &str, address: SocketAddr) -> Option<(GroupId, MemberId)> {
        let group = self.state.group_id(group).ok()?;
        Some((group, *self.state.groups[&group].stock_ids.get(&address)?))
    }

    pub(super) fn link(&self, group: GroupId, member: MemberId) -> Link {
        self.state.groups[&group].live.members.get(&member).map_or(Link::Lost, |live| live.stock.link)
    }

    fn is_connected(&self, group: GroupId, member: MemberId) -> bool {
        self.link(group, member) == Link::Open
    }

    /// Whether a member is active, or has been away for less than the time to its next heartbeat.
    pub(in crate::shard) fn may_be_consuming(&self, group: GroupId, member: MemberId) -> bool {
        let found = &self.state.groups[&group];
        let is_due_back =
            found.live.members.get(&member).is_some_and(|live| self.now.steady < live.expires_at + HEARTBEAT);
        found.is_active(member) || (is_due_back && self.link(group, member) != Link::Left)
    }

    /// The member that a named client is, if it is on record. Two live connections with one client id are two members.
    pub(super) fn identify(&self, group: &str, client_id: &str, address: SocketAddr) -> Option<(GroupId, MemberId)> {
        let id = self.state.group_id(group).ok()?;
        let group = &self.state.groups[&id];
        let has_id = |member: &Member| member.stock().is_some_and(|stock| stock.client_id == client_id);
        if let Some(&known) = group.stock_ids.get(&address).filter(|known| has_id(&group.members[known])) {
            return Some((id, known));
        }
        let mut namesakes: Vec<_> = group.members.iter().filter(|(_, member)| has_id(member)).collect();
        if client_id.is_empty() {
            namesakes
                .retain(|(other, member)| member.address.ip() == address.ip() && self.link(id, **other) == Link::Lost);
            namesakes.truncate(1);
        }
        if namesakes.iter().any(|(_, member)| member.is_present()) {
            namesakes.retain(|(_, member)| member.is_present());
        }
        let [(&only, member)] = namesakes[..] else { return None };
        (member.address.ip() == address.ip() && !self.is_connected(id, only)).then_some((id, only))
    }

    /// The record of a client, or a new one under a name that is free.
    pub(super) fn record_for(&self, group: &str, client_id: &str, caller: StockCaller) -> Member {
        let StockCaller { address, library } = caller;
        if let Some((group, known)) = self.identify(group, client_id, address) {
            return Member { address, ..self.state.groups[&group].members[&known].clone() };
        }
        let first = if client_id.is_empty() { address.to_string() } else { client_id.into() };
        let taken = |name: &String| {
            self.state.group_id(group).is_ok_and(|id| self.state.groups[&id].member_ids.contains_key(name))
        };
        let mut names = std::iter::once(first.clone()).chain((2..).map(|count| format!("{first} #{count}")));
        let name = names.find(|name| !taken(name)).expect("there are names without end");
        let role = Role::Stock(Stock { client_id: client_id.into(), library, ..Stock::default() });
        Member { name, role, address, subscriptions: BTreeMap::new(), lease: library.lease() }
    }

    /// The member behind a request about one queue. Some clients reconnect and do not name themselves for 20 s, so an
    /// unknown connection is taken for a disconnected reader on its host, unless a stale client could be behind it.
    pub(super) fn caller(
        &mut self,
        group: &str,
        queue: &StockQueue,
        address: SocketAddr,
    ) -> Option<(GroupId, MemberId)> {
        if let Some((id, member)) = self.stock_member(group, address) {
            if self.stock_of(id, member).present {
                self.heard(id, member);
            }
            return Some((id, member));
        }
        let id = self.state.group_id(group).ok()?;
        let found = &self.state.groups[&id];
        let lane = found.lanes.get(&self.existing_queue(queue).ok()??)?;
        let (host, now) = (address.ip(), self.now.steady);
        // A reader without a lock is a candidate only outside retry queues, and while the group has refused nobody.
        // Otherwise the caller could be a client with other topics, or one whose filter was refused.
        let is_plain = names::retry_group(&queue.topic).is_none() && self.live.refusals.latest(group).is_none();
        let readers = lane.holder().into_iter().chain(lane.in_step.iter().rev().copied().filter(|_| is_plain));
        let is_local =
            |member: &MemberId| found.members[member].stock().is_some() && found.members[member].address.ip() == host;
        let local: Vec<_> = readers.filter(is_local).collect();
        let Some(member) = local.iter().copied().find(|member| !self.is_connected(id, *member)) else {
            if !local.is_empty() {
                let unknown_callers = &mut self.state.group_mut(id).live.unknown_callers;
                unknown_callers.retain(|_, until| *until > now);
                unknown_callers.insert(host, now + SILENCE_LIMIT);
            }
            return None;
        };
        let pulls_unlocked = |other: MemberId| !self.stock_of(id, other).orderly && !self.is_connected(id, other);
        if found.live.unknown_callers.get(&host).is_some_and(|until| *until > now)
            || self.shares_host(id, member, |other| lane.lease.is_some() && pulls_unlocked(other))
        {
            return None;
        }
        let until = self.now.steady + SILENCE_LIMIT / 2;
        let live = self.state.group_mut(id).live_member(member);
        live.expires_at = live.expires_at.max(until);
        Some((id, member))
    }

    /// The clients on a connection's host that have a lapse in `group`.
    pub(super) fn lapsed_on_host(&self, group: &str, address: SocketAddr) -> impl Iterator<Item = &String> {
        let lapses = self.state.lapses.range((group.to_owned(), String::new())..);
        let lapses = lapses.take_while(move |((lapsed_in, _), _)| lapsed_in == group);
        lapses.filter(move |(_, lapse)| lapse.host == address.ip()).map(|((_, client_id), _)| client_id)
    }

    /// Whether a member's host also has a client with a lapse, or another stock member that `counts`.
    pub(super) fn shares_host(&self, id: GroupId, member: MemberId, counts: impl Fn(MemberId) -> bool) -> bool {
        let (group, client_id) = (&self.state.groups[&id], &self.stock_of(id, member).client_id);
        let address = group.members[&member].address;
        self.lapsed_on_host(&group.config.name, address).any(|other| other != client_id)
            || group.members.iter().any(|(&other, found)| {
                other != member && found.stock().is_some() && found.address.ip() == address.ip() && counts(other)
            })
    }

    /// Records a member as present, changed by `change`, and tells the others if that alters their shares.
    pub(super) fn put_stock(
        &mut self,
        group: GroupId,
        mut member: Member,
        change: impl FnOnce(&mut Stock),
    ) -> MemberId {
        if let Role::Stock(stock) = &mut member.role {
            stock.present = true;
            change(stock);
        }
        let found = &self.state.groups[&group];
        let before = found.member_ids.get(&member.name).map(|id| &found.members[id]);
        let alters_shares =
            before.is_none_or(|before| !before.is_present() || before.subscriptions != member.subscriptions);
        if alters_shares {
            self.reshare(group, &member);
        }
        let id = self.put_member(group, member);
        self.heard(group, id);
        if alters_shares {
            self.rebalance(group);
        }
        id
    }

    pub(super) fn edit_stock(&mut self, group: GroupId, id: MemberId, change: impl FnOnce(&mut Stock)) {
        let mut member = self.state.groups[&group].members[&id].clone();
        if let Role::Stock(stock) = &mut member.role {
            change(stock);
        }
        self.put_member(group, member);
    }

    fn heard(&mut self, group: GroupId, id: MemberId) {
        self.note_activity(group, id);
        let live = self.state.group_mut(group).live_member(id);
        (live.expires_at, live.stock.link) = (self.now.steady + SILENCE_LIMIT, Link::Open);
    }

    /// A stock member's client, and where that asks to start.
    pub fn stock_library(&self, group: &str, member: &str) -> Option<(Library, Option<Start>)> {
        let group = &self.state.groups[&self.state.group_id(group).ok()?];
        group.members[group.member_ids.get(member)?].stock().map(|stock| (stock.library, stock.start))
    }

    pub fn stock_unregister(&mut self, group: &str, address: SocketAddr) {
        self.forget_applicant(group, address);
        if let Some((group, id)) = self.stock_member(group, address) {
            self.forget_lapse(group, id);
            self.withdraw_member(group, id, |_| ());
            let live = self.state.group_mut(group).live_member(id);
            (live.expires_at, live.stock.link) = (self.now.steady, Link::Left);
        }
    }

    /// Call it before a relay's first request for a group. A relay that replaces a broken one keeps the client's address,
    /// and repeats requests that have run here already. So the member may have missed any of the latest answers.
    pub fn stock_relayed(&mut self, group: &str, address: SocketAddr) {
        let known = self.stock_member(group, address);
        let Some((group, member)) = known.filter(|(group, id)| !self.stock_of(*group, *id).broadcasting) else {
            return;
        };
        self.restart_drop(group, member);
        let (now, live) = (self.now.steady, self.live_stock(group, member));
        live.doubt_tenures(now);
        live.seeks.values_mut().for_each(Seeks::doubt_last_commit);
        for queue in live.tenures.keys().chain(live.seeks.keys()).copied().collect::<Vec<_>>() {
            let id = LaneId { group, queue };
            if self.is_begun(id) && matches!(self.reader(id, member), Reader::Moved { .. }) {
                self.set_reader(id, member, Reader::Stale);
            }
        }
    }

    /// A closed connection does not prove that its consumers have stopped, so their leases run on.
    pub fn stock_disconnected<'g>(&mut self, groups: impl IntoIterator<Item = &'g str>, address: SocketAddr) {
        self.live.connections.remove(&address);
        for group in groups {
            if let Some((group, id)) = self.stock_member(group, address) {
                let live = self.state.group_mut(group).live_member(id);
                live.expires_at = live.expires_at.min(self.now.steady + RECONNECT_GRACE);
                if live.stock.link == Link::Open {
                    live.stock.link = Link::Lost;
                }
            }
        }
    }

    /// Takes a member off the list. Its record goes once no lease depends on it, and it is unlikely to return.
    pub(in crate::shard) fn stock_absent(&mut self, group: GroupId, id: MemberId) {
        let found = &self.state.groups[&group];
        let expires_at = found.live.members.get(&id).map_or(Steady::START, |live| live.expires_at);
        let limit = if self.link(group, id) == Link::Left { RECONNECT_GRACE } else { ABSENCE_LIMIT };
        let stays = self.now.steady < expires_at + limit || found.holds_a_lease(id);
        if found.members[&id].is_present() {
            self.withdraw_member(group, id, |_| ());
        }
        if !stays {
            if self.state.groups[&group].keeps_order() {
                self.note_forgotten(group, id);
            }
            self.emit(Change::MemberGone { group, id, at: self.now.time });
        }
    }

    /// Records a member as absent, changed by `change`.
    pub(super) fn withdraw_member(&mut self, group: GroupId, id: MemberId, change: impl FnOnce(&mut Member)) {
        let before = self.state.groups[&group].members[&id].clone();
        let mut member = before.clone();
        if let Role::Stock(stock) = &mut member.role {
            stock.present = false;
        }
        change(&mut member);
        if member != before {
            self.reshare(group, &before);
            self.emit(Change::Member { group, id, member });
            self.live_stock(group, id).link = Link::Lost;
            self.rebalance(group);
        }
    }
}
