//! Residents and visitors: joining, renewing, leaving and expiring.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Change, Result, Turn,
    catalog::{implicit_group, own_config},
    group::{GroupId, Member, MemberId, Role},
    lane::LaneId,
    settle::Failed,
};
use crate::{
    model::{
        MessageModel, Millis, Offset, Ordering, Outcome, Refusal,
        RefusalKind::{Busy, Conflict, Stale},
        TagFilter, Token, limits, names,
    },
    wire::native::{Join, Joined, Leave, Renew, Subscription, Take},
};

/// Stock gRPC clients send a heartbeat every 10 s.
const VISITOR_LEASE: Millis = 30_000;
/// A visitor can change its filter this long after its last poll with the old one has ended.
const FILTER_GRACE: Millis = 5_000;
/// How long a broadcasting group keeps the progress of a member that is away, and for how many.
const AWAY_LIMIT: Millis = 24 * 3_600_000;
const AWAY_MEMBERS: usize = 100;
/// More than anyone skips by hand while a member reconnects.
const REVOCATIONS_KEPT: usize = 256;

/// No group's name has a space, so this cannot be one.
fn own_group_name(group: &str, member: &str) -> String {
    format!("{group} {member}")
}

pub(super) fn owner_of(own_group: &str) -> Option<&str> {
    own_group.split_once(' ').map(|(_, member)| member)
}

impl Turn<'_> {
    /// The group that holds a member's progress: the named one or, if that broadcasts, the member's own.
    pub(super) fn progress_group(&self, group: &str, member: &str) -> Option<GroupId> {
        let head = self.state.group_id(group).ok()?;
        match self.state.groups[&head].model {
            MessageModel::Clustering => Some(head),
            MessageModel::Broadcasting => self.state.group_ids.get(&own_group_name(group, member)).copied(),
        }
    }

    pub(super) fn find_member(&self, group: &str, member: &str) -> Option<(GroupId, MemberId)> {
        let group = self.progress_group(group, member)?;
        let id = *self.state.groups[&group].member_ids.get(member)?;
        self.state.groups[&group].members[&id].stock().is_none().then_some((group, id))
    }

    /// The topics that a resident or visitor has subscribed to.
    pub fn subscribed_topics(&self, group: &str, member: &str) -> impl Iterator<Item = &str> {
        let found = self.find_member(group, member).map(|(group, id)| &self.state.groups[&group].members[&id]);
        found.into_iter().flat_map(|member| member.subscriptions.keys().map(String::as_str))
    }

    pub(super) fn in_session(&mut self, group: &str, member: &str, session: u64) -> Result<(GroupId, MemberId)> {
        let found = self.find_member(group, member);
        let found =
            found.filter(|&(group, id)| session != 0 && self.state.group_mut(group).live_member(id).session == session);
        found.ok_or_else(|| Stale.because("the member's session has ended; join again"))
    }

    /// Remembers a refusal for the group's status.
    pub(super) fn turn_away(&mut self, group: GroupId, refusal: Refusal) -> Refusal {
        self.state.group_mut(self.state.head_of(group)).live.refused = Some((refusal.text.clone(), self.now.steady));
        refusal
    }

    /// Checks a newcomer's name and subscriptions, and makes the group if need be.
    fn admit(
        &mut self,
        group: &str,
        member: &str,
        subscriptions: &[Subscription],
        ordering: Ordering,
    ) -> Result<(GroupId, BTreeMap<String, TagFilter>)> {
        names::check_member(member)?;
        Refusal::past_limit("topics in a group", subscriptions.len(), limits::TOPICS_PER_GROUP)?;
        let mut filters = BTreeMap::new();
        for Subscription { topic, filter } in subscriptions {
            self.state.route(topic)?;
            filters.insert(topic.clone(), TagFilter::parse(filter)?);
        }
        let head = self.group_on_first_use(group, || implicit_group(group, ordering))?;
        filters.keys().try_for_each(|topic| self.admit_topic(head, topic).map(drop))?;
        let id = match self.progress_group(group, member) {
            Some(id) => id,
            None => self.create_group(
                own_config(&self.state.groups[&head].config, own_group_name(group, member)),
                Some(head),
            )?,
        };
        filters.keys().try_for_each(|topic| self.admit_topic(id, topic).map(drop))?;
        let others = self.state.groups[&id].members.values().filter(|other| other.name != member && other.is_present());
        let clash = others
            .flat_map(|other| &other.subscriptions)
            .find(|(topic, theirs)| filters.get(*topic).is_some_and(|ours| ours != *theirs));
        match clash.map(|(topic, theirs)| filter_clash(member, topic, &filters[topic], theirs)) {
            Some(refusal) => Err(self.turn_away(id, refusal)),
            None => Ok((id, filters)),
        }
    }

    /// Adds or updates a member.
    pub(super) fn put_member(&mut self, group: GroupId, member: Member) -> Result<MemberId> {
        let found = &self.state.groups[&group];
        let known = found.member_ids.get(&member.name).copied();
        Refusal::past_limit(
            "members in a group",
            found.members.len() + usize::from(known.is_none()),
            limits::MEMBERS_PER_GROUP,
        )?;
        let id = known.unwrap_or(MemberId(self.state.last_token + 1));
        if found.members.get(&id) != Some(&member) {
            self.emit(Change::Member { group, id, member });
        }
        Ok(id)
    }

    fn holder_of_name(&self, group: GroupId, name: &str) -> Option<&Member> {
        let group = &self.state.groups[&group];
        group.member_ids.get(name).map(|id| &group.members[id])
    }

    pub fn join(&mut self, request: Join, address: SocketAddr) -> Result<Joined> {
        let (group, subscriptions) =
            self.admit(&request.group, &request.member, &request.subscriptions, Ordering::Queue)?;
        let holding: BTreeSet<Token> = request.holding.into_iter().collect();
        let revoked = match self.holder_of_name(group, &request.member).map(|other| &other.role) {
            Some(&Role::Resident { instance, attempt, .. })
                if instance == request.instance && attempt > request.attempt =>
            {
                return Err(Stale.because("the member has joined again since it made this request"));
            }
            Some(Role::Resident { instance, revoked, .. }) if *instance == request.instance => {
                revoked.iter().filter(|(token, _)| holding.contains(token)).copied().collect()
            }
            Some(_) => return Err(name_taken(&request.member)),
            None => Vec::new(),
        };
        let role = Role::Resident { instance: request.instance, attempt: request.attempt, revoked: revoked.clone() };
        let config = self.state.groups[&self.state.head_of(group)].config.clone();
        let id =
            self.put_member(group, Member { name: request.member, role, address, subscriptions, lease: config.lease })?;
        let kept = self.free_grants(group, id, |token| !holding.contains(&token));
        self.live.last_session += 1;
        // Only the member knows its instance, so another cannot guess its session.
        let session = xxh3_64_with_seed(&self.live.last_session.to_le_bytes(), request.instance).max(1);
        let live = self.state.group_mut(group).live_member(id);
        // The member may still be acting on an earlier, longer lease if this reply is lost.
        live.expires_at = live.expires_at.max(self.now.steady + config.lease);
        (live.session, live.served_at) = (session, self.now.steady);
        (live.recalled, live.revoked) = (Vec::new(), Vec::new());
        self.wake(group);
        Ok(Joined { session, config, lost: holding.difference(&kept).copied().collect(), revoked })
    }

    /// Tells a resident to cancel the handler of a delivery. Other members have no way to hear it.
    pub(super) fn revoke(&mut self, group: GroupId, id: MemberId, delivery: (Token, Offset)) {
        let mut member = self.state.groups[&group].members[&id].clone();
        let Role::Resident { revoked, .. } = &mut member.role else { return };
        revoked.drain(..revoked.len().saturating_sub(REVOCATIONS_KEPT - 1));
        revoked.push(delivery);
        self.emit(Change::Member { group, id, member });
        self.state.group_mut(group).live_member(id).revoked.push(delivery);
    }

    /// Frees a member's grants at no cost in attempts. Returns the tokens of the rest, whose runs end here.
    fn free_grants(&mut self, group: GroupId, member: MemberId, free: impl Fn(Token) -> bool) -> BTreeSet<Token> {
        let mut kept = BTreeSet::new();
        for id in self.state.lanes_of(group) {
            let lane = self.state.lane_mut(id);
            let keys: Vec<_> =
                lane.keys_out().filter(|(_, out)| out.member == member).map(|(key, out)| (key, *out)).collect();
            match lane.lease.filter(|lease| lease.member == member) {
                Some(lease) if free(lease.token) => self.emit(Change::Released(id, true)),
                Some(lease) => {
                    (lane.live.run, lane.live.recalled) = (None, false);
                    kept.insert(lease.token);
                }
                None => {}
            }
            for (key, out) in keys {
                if free(out.token) {
                    self.take_back(id, key);
                } else {
                    kept.insert(out.token);
                }
            }
        }
        kept
    }

    /// Finds or adds the visitor that makes `request`, and renews it.
    pub(super) fn visit(&mut self, request: &Take, address: SocketAddr) -> Result<(GroupId, MemberId)> {
        let (role, filter) =
            (Role::Visitor { renews: request.renews }, TagFilter::parse(&request.subscription.filter)?);
        let known = self.find_member(&request.group, &request.member).filter(|(group, id)| {
            let group = &self.state.groups[group];
            group.members[id].role == role
                && group.members[id].subscriptions.get(&request.subscription.topic) == Some(&filter)
                && group.config.topics.contains(&request.subscription.topic)
        });
        let (group, id) = match known {
            Some(known) => known,
            None => {
                let subscription = std::slice::from_ref(&request.subscription);
                let (group, mut subscriptions) =
                    self.admit(&request.group, &request.member, subscription, Ordering::Key)?;
                match self.holder_of_name(group, &request.member) {
                    Some(Member { role: Role::Visitor { .. }, subscriptions: earlier, .. }) => {
                        // Two clients with one name would otherwise take turns to pass over each other's messages.
                        let (found, topic) = (&self.state.groups[&group], &request.subscription.topic);
                        let in_use = found
                            .live
                            .members
                            .get(&found.member_ids[&request.member])
                            .and_then(|live| live.polling_until.get(topic));
                        if let Some(theirs) =
                            earlier.get(topic).filter(|theirs| **theirs != filter && in_use > Some(&self.now.steady))
                        {
                            let refusal = filter_clash(&request.member, topic, &filter, theirs);
                            return Err(self.turn_away(group, refusal));
                        }
                        subscriptions = earlier.clone().into_iter().chain(subscriptions).collect();
                    }
                    Some(_) => return Err(name_taken(&request.member)),
                    None => {}
                }
                let member =
                    Member { name: request.member.clone(), role, address, subscriptions, lease: VISITOR_LEASE };
                (group, self.put_member(group, member)?)
            }
        };
        self.prolong(group, id);
        let until = self.now.steady + request.wait.min(limits::POLL_WAIT) + FILTER_GRACE;
        self.state.group_mut(group).live_member(id).polling_until.insert(request.subscription.topic.clone(), until);
        Ok((group, id))
    }

    pub(super) fn prolong(&mut self, group: GroupId, id: MemberId) {
        let group = self.state.group_mut(group);
        let until = self.now.steady + group.members[&id].lease;
        let live = group.live_member(id);
        live.expires_at = live.expires_at.max(until);
    }

    pub fn renew(&mut self, request: &Renew) -> Result<()> {
        let (group, id) = match request.session {
            Some(session) => self.in_session(&request.group, &request.member, session)?,
            None => self
                .find_visitor(&request.group, &request.member)
                .ok_or_else(|| Stale.because("the visitor is not known"))?,
        };
        self.prolong(group, id);
        Ok(())
    }

    pub(super) fn find_visitor(&self, group: &str, member: &str) -> Option<(GroupId, MemberId)> {
        self.find_member(group, member)
            .filter(|(group, id)| matches!(self.state.groups[group].members[id].role, Role::Visitor { .. }))
    }

    pub fn leave(&mut self, request: &Leave) -> Result<()> {
        let Some((group, id)) = self.find_member(&request.group, &request.member) else { return Ok(()) };
        let found = &self.state.groups[&group];
        let leaves = match found.members[&id].role {
            Role::Resident { instance, .. } => request.instance == Some(instance),
            Role::Visitor { renews } => {
                request.instance.is_none() && (renews || found.keys_out.get(&id).is_none_or(|out| *out == 0))
            }
            Role::Stock(_) => false,
        };
        if leaves {
            self.free_grants(group, id, |_| true);
            self.emit(Change::MemberGone { group, id, at: self.now.wall });
        }
        Ok(())
    }

    /// Ends the leases, holds and memberships whose time is up, and wakes those who wait for a retry.
    pub(super) fn expire(&mut self, id: GroupId) -> Result<()> {
        let (now, group) = (self.now, &self.state.groups[&id]);
        let (mut overdue, mut lapsed, mut due) = (Vec::new(), Vec::new(), false);
        for (&queue, lane) in &group.lanes {
            let late = |key, hold| lane.by_hold.out[&key] + hold <= now.steady;
            let keys = lane.keys_out().filter(|(key, out)| out.visit.is_some_and(|(hold, _)| late(*key, hold)));
            overdue.extend(keys.map(|(key, out)| (LaneId { group: id, queue }, key, out.offset)));
            let holder = lane.lease.map(|lease| &group.members[&lease.member]);
            if holder
                .is_some_and(|holder| holder.stock().is_some() && lane.live.renewed_at + holder.lease <= now.steady)
            {
                lapsed.push(LaneId { group: id, queue });
            }
            due |= lane.by_hold.backoff.first().is_some_and(|(until, _)| *until <= now.wall)
                || lane.live.resting_until > now.steady.saturating_sub(200);
        }
        let is_silent =
            |member: &&MemberId| group.live.members.get(member).is_none_or(|live| live.expires_at <= now.steady);
        let silent: Vec<_> = group.members.keys().filter(is_silent).copied().collect();
        if due {
            self.wake(id);
        }
        for (lane, key, offset) in overdue {
            let error = "the delivery was neither settled nor extended in time".into();
            self.conclude(lane, key, offset, Outcome::Retry { after: Some(0), error })?;
        }
        lapsed.into_iter().for_each(|lane| self.lapse_stock_lease(lane));
        silent.into_iter().try_for_each(|member| self.expire_member(id, member))
    }

    fn expire_member(&mut self, group: GroupId, member: MemberId) -> Result<()> {
        let found = &self.state.groups[&group];
        let keys_out = found.keys_out.get(&member).copied().unwrap_or(0);
        match found.members[&member].role {
            Role::Stock(_) => {
                self.stock_absent(group, member);
                return Ok(());
            }
            // Its deliveries have time limits of their own.
            Role::Visitor { renews: false } if keys_out > 0 => return Ok(()),
            Role::Visitor { .. } | Role::Resident { .. } => {}
        }
        let mut expired_leases = u64::from(keys_out > 0);
        for id in self.state.lanes_of(group) {
            let lane = self.state.lane(id);
            let keys: Vec<_> =
                lane.keys_out().filter(|(_, out)| out.member == member).map(|(key, out)| (key, out.offset)).collect();
            if lane.lease.is_some_and(|lease| lease.member == member) {
                expired_leases += 1;
                self.abandon_run(id)?;
            }
            for (key, offset) in keys {
                self.fail(id, key, offset, Failed::Crash { alone: keys_out == 1 })?;
            }
        }
        if expired_leases > 0 {
            self.emit(Change::Counted { group, failed_attempts: 0, expired_leases });
        }
        self.emit(Change::MemberGone { group, id: member, at: self.now.wall });
        Ok(())
    }

    pub(super) fn forget_broadcast_members(&mut self) {
        let mut gone = Vec::new();
        for head in self.state.groups.values().filter(|group| !group.children.is_empty()) {
            let own = head.children.iter().map(|id| (&self.state.groups[id], *id));
            let mut away: Vec<_> =
                own.filter(|(own, _)| own.members.is_empty()).map(|(own, id)| (own.last_left_at, id)).collect();
            away.sort_unstable_by(|left, right| right.cmp(left));
            let stale = |(rank, (since, _)): &(usize, (Millis, GroupId))| {
                *rank >= AWAY_MEMBERS || since + AWAY_LIMIT < self.now.wall
            };
            gone.extend(away.into_iter().enumerate().filter(stale).map(|(_, (_, id))| id));
        }
        gone.into_iter().for_each(|id| self.emit(Change::GroupDeleted(id)));
    }
}

fn name_taken(name: &str) -> Refusal {
    Busy.because(format!(
        "another consumer is using the member name {}; give each its own, or wait for its lease to end",
        names::quoted(name)
    ))
}

pub(super) fn filter_clash(member: &str, topic: &str, ours: &TagFilter, theirs: &TagFilter) -> Refusal {
    let [member, ours, theirs] = [member, &ours.to_string(), &theirs.to_string()].map(names::quoted);
    Conflict.because(format!(
        "member {member} filters topic {topic} by {ours}, but the group's other members by {theirs}. They share their \
         progress, so each would lose the other's messages; use one filter, or two groups"
    ))
}
