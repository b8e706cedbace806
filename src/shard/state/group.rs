//! A consumer group's state: its members, and a lane for each queue that it has begun to read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    ops::Add,
};

use rustc_hash::FxHashMap;

use super::{
    filter::FilterUse,
    footprint::{Footprint, config_bytes},
    lane::{Lane, Lease, OpenKey, Out},
    shared::Shared,
};
use crate::{
    model::{
        GroupConfig, KeyId, MessageModel, Millis, Offset, Ordering, QueueId, QueueNumber, SlotId, TagFilter, Token,
    },
    shard::{
        Steady,
        stock::{LiveStock, SILENCE_LIMIT, Stock},
    },
    wire::report::Totals,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub(in crate::shard) u32);

/// Later members have higher numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(pub(in crate::shard) u64);

#[derive(Debug, Clone)]
pub(in crate::shard) struct Group {
    pub config: GroupConfig,
    /// The ordering and model in effect, which follow `config` when that is safe.
    pub ordering: Ordering,
    pub model: MessageModel,
    pub created_at: Millis,
    pub parent: Option<GroupId>,
    pub children: BTreeSet<GroupId>,
    pub members: BTreeMap<MemberId, Member>,
    pub last_left_at: Millis,
    pub assignees: FxHashMap<QueueId, MemberId>,
    pub lanes: FxHashMap<QueueId, Shared<Lane>>,
    pub letters: Letters,
    pub totals: Totals,
    /// A topic in which it had progress was deleted, so its stock clients may remember offsets that mean nothing.
    pub lost_a_topic: bool,
    /// For each delay level, the offset of the last retry that a stock member put there.
    pub delayed_retries: BTreeMap<QueueNumber, Offset>,
    pub member_ids: BTreeMap<String, MemberId>,
    /// Stock members by their connection's address.
    pub stock_ids: FxHashMap<SocketAddr, MemberId>,
    /// How many keys are out with each member.
    pub keys_out: FxHashMap<MemberId, u32>,
    /// How many are out from each request of a pop consumer.
    pub taken: FxHashMap<u64, u32>,
    /// How many queues are assigned to each member.
    pub assigned: FxHashMap<MemberId, u32>,
    /// Each member's leases, with their queues.
    pub leases: BTreeMap<(MemberId, Token), QueueId>,
    /// The lanes that have open keys or a stock holder. Time alone changes no other.
    pub busy: BTreeSet<QueueId>,
    /// The memory that its settings, members and lanes take.
    pub parts: Footprint,
    pub live: LiveGroup,
}

#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct LiveGroup {
    pub members: FxHashMap<MemberId, LiveMember>,
    /// Since when all members of an undeclared group have been broadcasting.
    pub broadcasting_since: Option<Steady>,
    /// Until when a declared group that has gone over to broadcasting starts new members at its shared progress.
    pub shared_until: Steady,
    /// Until when one of its lanes rests after a failed read.
    pub resting_until: Option<Steady>,
    /// What its change of ordering or message model waited for at the last look.
    pub obstacle: Option<Obstacle>,
    /// A key could not begin for lack of memory.
    pub awaits_memory: bool,
    /// Its stock members are yet to be told of a change.
    pub owes_rebalance: bool,
    /// How many records the leader had written by the last change to the group's grants, members or settings.
    pub changed_by_record: u64,
    /// The hosts from which a client that is no member has asked for a member's queue, and until when that counts.
    pub unknown_callers: FxHashMap<IpAddr, Steady>,
    pub recheck: Recheck,
}

/// Which of a group's keys that are behind others may have become free since the last look.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::shard) enum Recheck {
    #[default]
    All,
    Slots(BTreeSet<SlotId>),
    /// It has no such key.
    Nothing,
}

/// Why a group's ordering or message model is not yet as its settings say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::shard) enum Obstacle {
    Members,
    Parked,
    /// Some messages are begun and not settled. No new one is begun meanwhile.
    Unsettled,
    /// Some messages wait in the retry queue. A retry can be hours away, so messages go on meanwhile. Those that fail
    /// wait in place.
    Retries,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    pub(in crate::shard) name: String,
    pub(in crate::shard) role: Role,
    pub(in crate::shard) address: SocketAddr,
    pub(in crate::shard) subscriptions: BTreeMap<String, TagFilter>,
    /// How long its leases last after a renewal.
    pub(in crate::shard) lease: Millis,
}

#[derive(Debug, Clone, PartialEq)]
pub(in crate::shard) enum Role {
    Session {
        instance: u64,
        attempt: u64,
        /// Its latest deliveries that were skipped by hand. It may lose its connection before it hears of them.
        revoked: Vec<(Token, Offset)>,
    },
    Pop {
        renews: bool,
    },
    Stock(Stock),
}

#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct LiveMember {
    pub expires_at: Steady,
    pub session: u64,
    /// The connection to the leader that the session's polls come over, once one has.
    pub connection: Option<u64>,
    /// When it was last given a key.
    pub served_at: Steady,
    /// Which part of its topics its next turn looks at.
    pub part: usize,
    /// For each part, the queue at which the next look begins, so that each queue comes first in turn.
    pub rotations: Vec<usize>,
    /// Tokens to name in its next `Received`.
    pub recalled: Vec<Token>,
    pub revoked: Vec<(Token, Offset)>,
    /// For a pop consumer, by topic: how long its filter counts as in use.
    pub filter_uses: BTreeMap<String, FilterUse>,
    /// The queue and key of the last message that it was given and that is suspected of crashing consumers.
    pub suspect: Option<(QueueId, KeyId)>,
    pub stock: LiveStock,
}

/// Which copies in the group's dead-letter topic are dealt with.
#[derive(Debug, Clone, Default)]
pub(in crate::shard) struct Letters {
    pub pending: u64,
    pub resolved_below: Offset,
    pub by_key: FxHashMap<KeyId, Offset>,
}

impl Letters {
    pub fn is_pending(&self, key: KeyId, offset: Offset) -> bool {
        let is_past = |key| self.by_key.get(&key).is_none_or(|&below| offset >= below);
        offset >= self.resolved_below && is_past(key) && (key.whole_slot().is_none() || is_past(KeyId::NONE))
    }

    /// Returns how many are still pending.
    pub fn resolve(&mut self, key: Option<KeyId>, below: Offset, count: u64) -> u64 {
        self.pending -= count;
        let mark = key.map_or(&mut self.resolved_below, |key| self.by_key.entry(key).or_default());
        *mark = below.max(*mark);
        if self.pending == 0 {
            self.resolved_below = self.by_key.values().fold(self.resolved_below, |highest, &below| highest.max(below));
        }
        self.by_key.retain(|_, below| *below > self.resolved_below);
        self.pending
    }
}

impl LiveMember {
    pub fn filter_use(&mut self, topic: &str) -> &mut FilterUse {
        self.filter_uses.entry(topic.into()).or_insert(FilterUse::at(Steady::START))
    }
}

impl Member {
    /// How long it stays a member after a renewal.
    fn patience(&self) -> Millis {
        if self.stock().is_some() { SILENCE_LIMIT } else { self.lease }
    }

    pub(in crate::shard) fn stock(&self) -> Option<&Stock> {
        if let Role::Stock(stock) = &self.role { Some(stock) } else { None }
    }

    /// Whether it is a stock consumer that keeps its own progress.
    pub(in crate::shard) fn broadcasts(&self) -> bool {
        self.stock().is_some_and(|stock| stock.broadcasting)
    }

    pub(in crate::shard) fn is_present(&self) -> bool {
        self.stock().is_none_or(|stock| stock.present)
    }
}

impl Group {
    pub fn new(config: &GroupConfig, parent: Option<GroupId>, at: Millis) -> Self {
        Self {
            config: config.clone(),
            ordering: config.ordering,
            model: config.message_model,
            created_at: at,
            parent,
            children: BTreeSet::new(),
            members: BTreeMap::new(),
            last_left_at: at,
            assignees: FxHashMap::default(),
            lanes: FxHashMap::default(),
            letters: Letters::default(),
            totals: Totals::default(),
            lost_a_topic: false,
            delayed_retries: BTreeMap::new(),
            member_ids: BTreeMap::new(),
            stock_ids: FxHashMap::default(),
            keys_out: FxHashMap::default(),
            taken: FxHashMap::default(),
            assigned: FxHashMap::default(),
            leases: BTreeMap::new(),
            busy: BTreeSet::new(),
            parts: Footprint::of(config_bytes(config)),
            live: LiveGroup::default(),
        }
    }

    pub fn restore(&mut self) {
        for (id, member) in std::mem::take(&mut self.members) {
            self.index_member(id, &member);
            self.members.insert(id, member);
        }
        let parts =
            self.members.values().map(Member::footprint).chain(self.lanes.values().map(|lane| lane.footprint()));
        self.parts = parts.fold(Footprint::of(config_bytes(&self.config)), Add::add);
        self.busy =
            self.lanes.iter().filter(|(_, lane)| is_busy(lane, &self.members)).map(|(queue, _)| *queue).collect();
        self.leases = self.lanes.iter().filter_map(|(queue, lane)| Some((lease_key(lane.lease?), *queue))).collect();
        self.assigned.clear();
        self.assignees.values().for_each(|member| *self.assigned.entry(*member).or_default() += 1);
        (self.keys_out, self.taken) = Default::default();
        let out: Vec<_> = self.lanes.values().flat_map(|lane| lane.keys_out()).map(|(_, out)| *out).collect();
        out.iter().for_each(|out| self.count_out(out));
    }

    pub fn configure(&mut self, config: GroupConfig) {
        self.parts += Footprint::of(config_bytes(&config));
        self.parts -= Footprint::of(config_bytes(&self.config));
        self.config = config;
    }

    pub fn busy_lanes(&self) -> impl Iterator<Item = (QueueId, &Lane)> + Clone {
        self.busy.iter().map(|queue| (*queue, &*self.lanes[queue]))
    }

    pub fn renew_all(&mut self, now: Steady) {
        for (id, member) in &self.members {
            let filter_uses = member.subscriptions.keys().map(|topic| (topic.clone(), FilterUse::at(now))).collect();
            let mut live = LiveMember {
                expires_at: now + member.patience(),
                served_at: now,
                filter_uses,
                ..LiveMember::default()
            };
            live.stock.assume_unseen_tenures(now);
            self.live.members.insert(*id, live);
        }
        for &queue in &self.busy {
            let lane = self.lanes.get_mut(&queue).expect("a busy lane is begun");
            lane.renewals().for_each(|at| *at = now);
            if let Some(holder) = lane.holder().filter(|holder| self.members[holder].stock().is_some()) {
                self.live.members.entry(holder).or_default().stock.inherit_tenure(queue);
            }
        }
    }

    pub fn extend_leases(&mut self, time: Millis, now: Steady) {
        let later = |at: &mut Steady| *at = now.min(*at + time);
        for (id, member) in &self.members {
            if let Some(live) = self.live.members.get_mut(id).filter(|live| live.expires_at != Steady::START) {
                live.expires_at = live.expires_at.max((now + member.patience()).min(live.expires_at + time));
            }
        }
        for queue in &self.busy {
            self.lanes.get_mut(queue).expect("a busy lane is begun").renewals().for_each(later);
        }
    }

    pub fn needs_ticks(&self) -> bool {
        !self.members.is_empty() || self.is_switching()
    }

    /// Whether the group must refuse concurrent listeners. An undeclared group does so only while it has a member that
    /// consumes in order.
    pub fn keeps_order(&self) -> bool {
        let orderly = |(id, member): (&MemberId, &Member)| {
            member.stock().is_none_or(|stock| stock.orderly && !stock.broadcasting && self.is_active(*id))
        };
        self.ordering != Ordering::None && (self.config.declared || self.members.iter().any(orderly))
    }

    /// The queues that a member leases, with their tokens.
    pub fn leases_of(&self, member: MemberId) -> impl Iterator<Item = (Token, QueueId)> + Clone {
        self.leases.range((member, 0)..=(member, Token::MAX)).map(|((_, token), queue)| (*token, *queue))
    }

    pub fn holds_a_lease(&self, member: MemberId) -> bool {
        self.leases_of(member).next().is_some()
    }

    /// Whether a member is there, or may still be working on something.
    pub fn is_active(&self, member: MemberId) -> bool {
        self.members[&member].is_present() || self.holds_a_lease(member)
    }

    pub fn is_switching(&self) -> bool {
        (self.ordering, self.model) != (self.config.ordering, self.config.message_model)
    }

    pub fn live_member(&mut self, id: MemberId) -> &mut LiveMember {
        self.live.members.entry(id).or_default()
    }

    pub fn put_member(&mut self, id: MemberId, member: Member) {
        self.unindex_member(id);
        self.index_member(id, &member);
        if self.members.get(&id).is_some_and(|old| old.subscriptions != member.subscriptions) {
            self.unassign_all(id);
        }
        self.parts += member.footprint();
        if let Some(old) = self.members.insert(id, member) {
            self.parts -= old.footprint();
        }
    }

    pub fn remove_member(&mut self, id: MemberId, at: Millis) {
        self.unindex_member(id);
        let Some(member) = self.members.remove(&id) else { return };
        self.parts -= member.footprint();
        self.live.members.remove(&id);
        self.keys_out.remove(&id);
        self.unassign_all(id);
        self.last_left_at = at;
        let is_read = |lane: &Lane| lane.in_step.contains(&id) || lane.live.readers.contains_key(&id);
        let lanes = member.stock().into_iter().flat_map(|_| &self.lanes);
        for queue in lanes.filter(|(_, lane)| is_read(lane)).map(|(queue, _)| *queue).collect::<Vec<_>>() {
            self.edit_lane(queue, |lane| {
                lane.in_step.remove(&id);
                lane.live.if_set().and_then(|live| live.readers.remove(&id));
            });
        }
    }

    pub fn assign(&mut self, queue: QueueId, member: Option<MemberId>) {
        if let Some(old) = self.assignees.remove(&queue) {
            self.assigned.entry(old).and_modify(|count| *count -= 1);
        }
        if let Some(member) = member {
            self.assignees.insert(queue, member);
            *self.assigned.entry(member).or_default() += 1;
        }
    }

    fn unassign_all(&mut self, member: MemberId) {
        if self.assigned.remove(&member).is_some_and(|count| count > 0) {
            self.assignees.retain(|_, assignee| *assignee != member);
        }
    }

    /// Whether a member leases a queue, or is assigned one.
    pub fn has_queues(&self, member: MemberId) -> bool {
        self.holds_a_lease(member) || self.assigned.get(&member).is_some_and(|count| *count > 0)
    }

    fn index_member(&mut self, id: MemberId, member: &Member) {
        self.member_ids.insert(member.name.clone(), id);
        // An absent member must not take its address back from a later member that has connected from there.
        if member.stock().is_some_and(|stock| stock.present || !self.stock_ids.contains_key(&member.address)) {
            self.stock_ids.insert(member.address, id);
        }
    }

    fn unindex_member(&mut self, id: MemberId) {
        if let Some(old) = self.members.get(&id) {
            self.member_ids.remove(&old.name);
            self.stock_ids.retain(|_, found| *found != id);
        }
    }

    /// Edits a lane, which it begins if need be. Every logged change to a lane must go through here.
    pub fn edit_lane<T>(&mut self, queue: QueueId, edit: impl FnOnce(&mut Lane) -> T) -> T {
        let lane = &mut **self.lanes.entry(queue).and_modify(|lane| self.parts -= lane.footprint()).or_default();
        let (had_no_keys, lease) = (lane.open.is_empty(), lane.lease);
        let edited = edit(lane);
        lane.free_unused();
        self.parts += lane.footprint();
        if lease != lane.lease {
            lease.and_then(|lease| self.leases.remove(&lease_key(lease)));
            self.leases.extend(lane.lease.map(|lease| (lease_key(lease), queue)));
        }
        if (had_no_keys, lease) != (lane.open.is_empty(), lane.lease) {
            _ = if is_busy(lane, &self.members) { self.busy.insert(queue) } else { self.busy.remove(&queue) };
        }
        edited
    }

    pub fn put_key(&mut self, queue: QueueId, key: KeyId, open: Option<OpenKey>) {
        open.iter().filter_map(OpenKey::out).for_each(|out| self.count_out(out));
        let old = self.edit_lane(queue, |lane| lane.put_key(key, open));
        old.iter().filter_map(OpenKey::out).for_each(|out| self.count_back(out));
    }

    fn count_out(&mut self, out: &Out) {
        *self.keys_out.entry(out.member).or_default() += 1;
        if let Some((_, request)) = out.pop {
            *self.taken.entry(request).or_default() += 1;
        }
    }

    fn count_back(&mut self, out: &Out) {
        self.keys_out.entry(out.member).and_modify(|count| *count -= 1);
        if let Some((_, request)) = out.pop {
            self.taken.entry(request).and_modify(|count| *count -= 1);
            if self.taken[&request] == 0 {
                self.taken.remove(&request);
            }
        }
    }

    /// Drops what it has of a deleted topic's queue.
    pub fn forget_queue(&mut self, queue: QueueId) {
        self.assign(queue, None);
        let Some(lane) = self.lanes.remove(&queue) else { return };
        self.lost_a_topic = true;
        self.parts -= lane.footprint();
        self.busy.remove(&queue);
        lane.lease.and_then(|lease| self.leases.remove(&lease_key(lease)));
        lane.keys_out().for_each(|(_, out)| self.count_back(out));
    }
}

fn lease_key(lease: Lease) -> (MemberId, Token) {
    (lease.member, lease.token)
}

fn is_busy(lane: &Lane, members: &BTreeMap<MemberId, Member>) -> bool {
    !lane.open.is_empty() || lane.holder().and_then(|holder| members.get(&holder)?.stock()).is_some()
}

/// The name of the group that holds one broadcasting member's progress. It has a space, so no user's group can clash
/// with it.
pub(in crate::shard) fn own_group_name(group: &str, member: &str) -> String {
    format!("{group} {member}")
}

pub(in crate::shard) fn owner_of(own_group: &str) -> Option<&str> {
    own_group.split_once(' ').map(|(_, member)| member)
}
