//! How stock members share queues out. Each works its share out from a list of client ids, which is the same for all its
//! topics. So only members with the same topics, a *cohort*, are listed together.

use std::net::SocketAddr;

use super::admission::would_break_order;
use crate::{
    model::{Millis, Refusal, RefusalKind::Conflict},
    shard::{
        Turn,
        state::group::{GroupId, Member, MemberId},
    },
};

/// Stands in a list of members that must not be empty: stock clients ignore an empty one.
const NOBODY: &str = "~nobody";
/// How long a consumer that would break the order gets no share of the queues.
const SHUT_OUT: Millis = 60_000;
/// A group with more members than this hears of all changes together, once a second. Otherwise each of many that join at
/// the same time would make all the others ask for the list.
const TOLD_AT_ONCE: usize = 64;

fn same_topics(one: &Member, other: &Member) -> bool {
    one.subscriptions.keys().eq(other.subscriptions.keys())
}

impl Turn<'_> {
    /// The client ids among which the asker should share its topics' queues out.
    pub fn stock_peers(&mut self, group: &str, address: SocketAddr) -> Vec<String> {
        // A refusal is stored with the applicant, where `check_admitted` finds it.
        let _ = self.stock_reconsider(group, address);
        if let Some(client_id) = self.lone_puller(group, address) {
            return vec![client_id];
        }
        let admitted = self.check_admitted(group, address).and_then(|()| self.state.group_id(group));
        let ids = admitted.map(|id| self.peers(id, address)).unwrap_or_default();
        if ids.is_empty() { vec![NOBODY.into()] } else { ids }
    }

    fn peers(&mut self, id: GroupId, address: SocketAddr) -> Vec<String> {
        let group = &self.state.groups[&id];
        let asker = group.stock_ids.get(&address).copied();
        let stands_alone = asker.is_some_and(|asker| self.may_differ_in_routes(id, asker));
        let takes_part = |&(&member, found): &(&MemberId, &Member)| {
            self.is_listed(id, member)
                // A member that is shut out is still in its own list, so that it can show by a lock that it is orderly
                // after all.
                && (Some(member) == asker || !(stands_alone || self.is_shut_out(id, member)))
                && asker.is_none_or(|asker| same_topics(&group.members[&asker], found))
        };
        let listed = group.members.iter().filter(takes_part);
        let mut ids: Vec<_> = listed.map(|(member, _)| self.stock_of(id, *member).client_id.clone()).collect();
        ids.sort_unstable();
        ids.dedup();
        if let Some(asker) = asker
            && (self.leaves_out(id, asker) || !self.is_listed(id, asker))
        {
            ids.retain(|listed| *listed != self.stock_of(id, asker).client_id);
        }
        ids
    }

    /// Members that share out different numbers of queues would leave some to nobody. So until all have a new route, each
    /// orderly one is told that it is alone. It then keeps what it holds, and the locks keep it from the rest.
    fn may_differ_in_routes(&self, id: GroupId, member: MemberId) -> bool {
        let mut topics = self.state.groups[&id].members[&member].subscriptions.keys();
        self.stock_of(id, member).orderly
            && topics.any(|topic| self.state.topic_ids.get(topic).is_some_and(|topic| self.is_route_new(*topic)))
    }

    fn is_listed(&self, id: GroupId, member: MemberId) -> bool {
        let group = &self.state.groups[&id];
        let found = &group.members[&member];
        found.stock().is_some_and(|stock| stock.present && !stock.broadcasting && !stock.client_id.is_empty())
            && self.stock_obstacle(id, member).is_none()
            && self
                .check_filters(&group.config.name, &found.name, &found.subscriptions)
                .err()
                .is_none_or(|refusal| refusal.kind != Conflict)
    }

    /// Whether a member without a lock gets a topic's messages. Two cohorts would each take all its queues, and no lock
    /// would keep them apart, so the topic goes to the cohort of its oldest subscriber.
    pub(super) fn is_served(&self, id: GroupId, member: MemberId, topic: &str) -> bool {
        let group = &self.state.groups[&id];
        let found = &group.members[&member];
        let earlier = group.members.range(..member).filter(|(_, other)| other.subscriptions.contains_key(topic));
        let oldest = earlier.into_iter().find(|(other, _)| self.is_listed(id, **other));
        found.subscriptions.contains_key(topic)
            && (self.stock_of(id, member).client_id.is_empty()
                || oldest.is_none_or(|(_, oldest)| same_topics(oldest, found)))
    }

    /// The topics whose retries a member gets.
    pub(super) fn served_topics(&self, id: GroupId, member: MemberId) -> Vec<String> {
        let topics = self.state.groups[&id].members[&member].subscriptions.keys();
        topics.filter(|topic| self.stock_of(id, member).orderly || self.is_served(id, member, topic)).cloned().collect()
    }

    /// Call this before `member` joins, leaves or changes its topics. With several cohorts that can change which member
    /// a retry is for, so readers of the retry queue must start over.
    pub(super) fn reshare(&mut self, id: GroupId, member: &Member) {
        let mut others = self.state.groups[&id].members.values().filter(|other| other.stock().is_some());
        if others.any(|other| !same_topics(other, member)) {
            self.distrust_retry_readers(id);
        }
    }

    pub(in crate::shard) fn distrust_retry_readers(&mut self, id: GroupId) {
        if let Some(lane) = self.retry_lane(id).filter(|lane| self.is_begun(*lane)) {
            self.distrust_readers(lane);
        }
    }

    pub(in crate::shard) fn rebalance(&mut self, group: GroupId) {
        if self.state.groups[&group].stock_ids.len() > TOLD_AT_ONCE {
            self.state.group_mut(group).live.owes_rebalance = true;
        } else {
            self.prompt_all(group);
        }
    }

    pub(in crate::shard) fn rebalance_if_owed(&mut self, group: GroupId) {
        if self.state.groups[&group].live.owes_rebalance {
            self.state.group_mut(group).live.owes_rebalance = false;
            self.prompt_all(group);
        }
    }

    fn prompt_all(&mut self, group: GroupId) {
        let group = &self.state.groups[&group];
        self.effects.rebalance.extend(group.stock_ids.keys().map(|address| (*address, group.config.name.clone())));
    }

    pub(in crate::shard) fn is_shut_out(&self, group: GroupId, member: MemberId) -> bool {
        let group = &self.state.groups[&group];
        group.live.members.get(&member).is_some_and(|live| live.stock.shut_out_until > self.now.steady)
            && group.keeps_order()
    }

    /// Refuses a member that pulls without a lock where order is kept.
    pub(super) fn shut_out(&mut self, group: GroupId, member: MemberId) -> Refusal {
        let now = self.now.steady;
        if std::mem::replace(&mut self.live_stock(group, member).shut_out_until, now + SHUT_OUT) <= now {
            self.rebalance(group);
        }
        let group = &self.state.groups[&group];
        let (group, member) = (group.config.name.clone(), group.members[&member].name.clone());
        self.note_refusal(&group, &member, would_break_order(&group, &member))
    }
}
