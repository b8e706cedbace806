//! A consumer group's state: its members, and a lane for each queue that it has begun to read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{
    lane::{Lane, OpenKey},
    stock_members::SILENCE_LIMIT,
};
use crate::{
    model::{
        GroupConfig, KeyId, Language, MessageModel, Millis, Offset, Ordering, QueueId, Start, TagFilter, Token, TopicId,
    },
    wire::report::Totals,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub(super) u32);

/// Later members have higher numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub(super) u64);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Group {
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
    pub lanes: FxHashMap<QueueId, Lane>,
    pub letters: Letters,
    pub totals: Totals,
    /// A topic in which it had progress was deleted, so its stock clients may remember offsets that mean nothing.
    #[serde(default)]
    pub lost_a_topic: bool,
    #[serde(skip)]
    pub member_ids: BTreeMap<String, MemberId>,
    /// Stock members by their connection's address.
    #[serde(skip)]
    pub stock_ids: FxHashMap<SocketAddr, MemberId>,
    /// For each topic, the filter of the oldest member that subscribes to it. Progress is shared, so all must use it.
    #[serde(skip)]
    pub filters: BTreeMap<String, TagFilter>,
    /// How many keys are out with each member.
    #[serde(skip)]
    pub keys_out: FxHashMap<MemberId, u32>,
    #[serde(skip)]
    pub live: LiveGroup,
}

#[derive(Debug, Clone, Default)]
pub(super) struct LiveGroup {
    pub members: FxHashMap<MemberId, LiveMember>,
    /// Why a consumer was last turned away, and when.
    pub refused: Option<(String, Millis)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub(super) name: String,
    pub(super) role: Role,
    pub(super) address: SocketAddr,
    pub(super) subscriptions: BTreeMap<String, TagFilter>,
    /// How long its leases last after a renewal.
    pub(super) lease: Millis,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Role {
    Resident {
        instance: u64,
        attempt: u64,
        /// Its latest deliveries that were skipped by hand. It may lose its connection before it hears of them.
        #[serde(default)]
        revoked: Vec<(Token, Offset)>,
    },
    Visitor {
        renews: bool,
    },
    Stock(Stock),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Stock {
    /// The member's name too, unless an earlier member has the same id.
    pub client_id: String,
    /// False once it has left or fallen silent. It stays on record until its leases end.
    pub present: bool,
    /// It has asked for a lock, which is the only sign of an orderly listener.
    pub orderly: bool,
    pub broadcasting: bool,
    pub start: Option<Start>,
    /// It may have messages in its cache that it must not handle, so it has to drop its queues before it goes on.
    pub must_drop: bool,
    #[serde(default)]
    pub library: Library,
}

/// What a stock client's heartbeat says of the client itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    pub language: Language,
    /// An ordinal in RocketMQ's list of releases.
    pub version: i32,
    /// Whether the application pulls, instead of having a listener.
    pub pulls: bool,
}

impl Library {
    /// Java before 5.0 sends its unlock 20 s after it drops a busy queue, even if it has taken the queue again.
    pub(super) fn unlocks_late(self) -> bool {
        self.language == Language::Java && self.version < 413
    }
}

/// Where a client that [unlocks late](Library::unlocks_late) stands with one queue.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tenure {
    /// It has pulled since it last took or unlocked the queue.
    pub pulled: bool,
    /// Unlocks that concern earlier tenures, and until when they are expected.
    pub late_unlocks: u32,
    pub late_unlocks_until: Millis,
}

#[derive(Debug, Clone, Default)]
pub(super) struct LiveMember {
    pub expires_at: Millis,
    pub session: u64,
    /// When it was last given a key.
    pub served_at: Millis,
    /// Turns the order in which its queues are served.
    pub rotation: usize,
    /// Tokens to name in its next `Received`.
    pub recalled: Vec<Token>,
    pub revoked: Vec<(Token, Offset)>,
    /// For each topic, until when a visitor's filter counts as in use.
    pub polling_until: BTreeMap<String, Millis>,
    /// The last message that it was given on suspicion of crashing consumers.
    pub suspect: Option<(QueueId, KeyId)>,
    /// A stock member has spoken on its connection since this leader took over, and has not closed it.
    pub connected: bool,
    /// A stock member was refused for being concurrent, so until this time the others must not leave it a share.
    /// Without a share it asks for nothing, so only time can let it try again.
    pub shut_out_until: Millis,
    /// The lists of members that a stock member was left out of, to make it drop its queues.
    pub left_out: usize,
    pub tenures: FxHashMap<QueueId, Tenure>,
}

/// Which copies in the group's dead-letter topic are dealt with.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Letters {
    pub pending: u64,
    pub resolved_below: Offset,
    by_key: FxHashMap<KeyId, Offset>,
}

impl Letters {
    pub fn is_pending(&self, key: KeyId, offset: Offset) -> bool {
        offset >= self.resolved_below && self.by_key.get(&key).is_none_or(|&below| offset >= below)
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

impl Member {
    pub(super) fn stock(&self) -> Option<&Stock> {
        if let Role::Stock(stock) = &self.role { Some(stock) } else { None }
    }

    pub(super) fn is_present(&self) -> bool {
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
            member_ids: BTreeMap::new(),
            stock_ids: FxHashMap::default(),
            filters: BTreeMap::new(),
            keys_out: FxHashMap::default(),
            live: LiveGroup::default(),
        }
    }

    pub fn restore(&mut self) {
        for (id, member) in std::mem::take(&mut self.members) {
            self.index_member(id, &member);
            self.members.insert(id, member);
        }
        self.choose_filters();
        self.lanes.values_mut().for_each(Lane::restore);
        self.count_keys_out();
    }

    fn count_keys_out(&mut self) {
        self.keys_out.clear();
        for (_, out) in self.lanes.values().flat_map(Lane::keys_out) {
            *self.keys_out.entry(out.member).or_default() += 1;
        }
    }

    pub fn renew_all(&mut self, now: Millis) {
        for (id, member) in &self.members {
            let patience = if member.stock().is_some() { SILENCE_LIMIT } else { member.lease };
            self.live
                .members
                .insert(*id, LiveMember { expires_at: now + patience, served_at: now, ..LiveMember::default() });
        }
        self.lanes.values_mut().for_each(|lane| lane.renew_all(now));
    }

    pub fn stand_still(&mut self, time: Millis, now: Millis) {
        let later = |at: &mut Millis| *at = now.min(*at + time);
        self.live.members.values_mut().filter(|live| live.expires_at != 0).for_each(|live| live.expires_at += time);
        for lane in self.lanes.values_mut() {
            lane.by_hold.out.values_mut().chain([&mut lane.live.renewed_at]).for_each(later);
        }
    }

    pub fn needs_ticks(&self) -> bool {
        !self.members.is_empty() || self.is_switching()
    }

    /// Whether a consumer that does not keep the order is out of place. An undeclared group goes by its members.
    pub fn keeps_order(&self) -> bool {
        let orderly = |member: &Member| member.stock().is_none_or(|stock| stock.orderly && stock.present);
        self.ordering != Ordering::None && (self.config.declared || self.members.values().any(orderly))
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
            self.assignees.retain(|_, assignee| *assignee != id);
        }
        self.members.insert(id, member);
        self.choose_filters();
    }

    pub fn remove_member(&mut self, id: MemberId, at: Millis) {
        self.unindex_member(id);
        self.members.remove(&id);
        self.live.members.remove(&id);
        self.keys_out.remove(&id);
        self.assignees.retain(|_, assignee| *assignee != id);
        self.last_left_at = at;
        self.choose_filters();
    }

    fn index_member(&mut self, id: MemberId, member: &Member) {
        self.member_ids.insert(member.name.clone(), id);
        if member.stock().is_some() {
            self.stock_ids.insert(member.address, id);
        }
    }

    fn unindex_member(&mut self, id: MemberId) {
        if let Some(old) = self.members.get(&id) {
            self.member_ids.remove(&old.name);
            self.stock_ids.retain(|_, found| *found != id);
        }
    }

    fn choose_filters(&mut self) {
        self.filters.clear();
        for (topic, filter) in
            self.members.values().filter(|member| member.is_present()).flat_map(|member| &member.subscriptions)
        {
            if !self.filters.contains_key(topic) {
                self.filters.insert(topic.clone(), filter.clone());
            }
        }
    }

    pub fn put_key(&mut self, queue: QueueId, key: KeyId, open: Option<OpenKey>) {
        if let Some(out) = open.as_ref().and_then(OpenKey::out) {
            *self.keys_out.entry(out.member).or_default() += 1;
        }
        let old = self.lanes.entry(queue).or_default().put_key(key, open);
        if let Some(count) = old.as_ref().and_then(OpenKey::out).and_then(|out| self.keys_out.get_mut(&out.member)) {
            *count -= 1;
        }
    }

    pub fn forget_topic(&mut self, topic: TopicId) {
        self.lost_a_topic |= self.lanes.keys().any(|queue| queue.topic == topic);
        self.lanes.retain(|queue, _| queue.topic != topic);
        self.assignees.retain(|queue, _| queue.topic != topic);
        self.count_keys_out();
    }
}
