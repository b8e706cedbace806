//! Session and pop consumers: joining, renewing, leaving and expiring.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    model::{
        KeyId, MessageModel, Millis, Offset, Ordering, Outcome, Refusal,
        RefusalKind::{Busy, Stale},
        TagFilter, Token, limits, names,
    },
    shard::{
        Change, Result, TURN_BUDGET, Turn,
        catalog::{implicit_group, own_config},
        failures::attempts::Failed,
        state::{
            footprint::{GROUP_BYTES, MEMBER_BYTES, subscription_bytes},
            group::{GroupId, Member, MemberId, Role, own_group_name},
            lane::{LaneId, Out},
        },
    },
    wire::native::{Join, Joined, Leave, Renew, Subscription, Take},
};

/// Stock gRPC clients send a heartbeat every 10 s.
pub(in crate::shard) const POP_LEASE: Millis = 30_000;
/// How long a broadcasting group keeps the progress of a member that is away, and for how many.
const AWAY_LIMIT: Millis = 24 * 3_600_000;
const AWAY_MEMBERS: usize = 100;
const LEAST_MEMBERS: usize = 4;
/// How many skipped deliveries a member's record keeps. That is more than anyone skips by hand while the member
/// reconnects.
const REVOCATIONS_KEPT: usize = 256;

impl Turn<'_> {
    /// The group that holds a member's progress: the named one or, if that broadcasts, the member's own.
    pub(in crate::shard) fn progress_group(&self, group: &str, member: &str) -> Option<GroupId> {
        let head = self.state.group_id(group).ok()?;
        match self.state.groups[&head].model {
            MessageModel::Clustering => Some(head),
            MessageModel::Broadcasting => self.state.group_ids.get(&own_group_name(group, member)).copied(),
        }
    }

    pub(in crate::shard) fn find_member(&self, group: &str, member: &str) -> Option<(GroupId, MemberId)> {
        let group = self.progress_group(group, member)?;
        let id = *self.state.groups[&group].member_ids.get(member)?;
        self.state.groups[&group].members[&id].stock().is_none().then_some((group, id))
    }

    /// The topics that a session or pop consumer has subscribed to.
    pub fn subscribed_topics(&self, group: &str, member: &str) -> impl Iterator<Item = &str> {
        let found = self.find_member(group, member).map(|(group, id)| &self.state.groups[&group].members[&id]);
        found.into_iter().flat_map(|member| member.subscriptions.keys().map(String::as_str))
    }

    pub(in crate::shard) fn in_session(
        &mut self,
        group: &str,
        member: &str,
        session: u64,
    ) -> Result<(GroupId, MemberId)> {
        let found = self.find_member(group, member);
        let found =
            found.filter(|&(group, id)| session != 0 && self.state.group_mut(group).live_member(id).session == session);
        found.ok_or_else(|| Stale.because("the member's session has ended; join again"))
    }

    /// The name of the group that holds a newcomer's progress, and that group if it exists.
    fn group_to_join(&self, group: &str, member: &str) -> (String, Option<GroupId>) {
        let name = if self.state.has_own_groups(group) { own_group_name(group, member) } else { group.into() };
        let id = self.state.group_ids.get(&name).copied();
        (name, id)
    }

    fn holder_of_name(&self, group: &str, member: &str) -> Option<&Member> {
        let group = &self.state.groups[&self.group_to_join(group, member).1?];
        group.member_ids.get(member).map(|id| &group.members[id])
    }

    /// Checks that there is room for a member with these subscriptions, and for its group if that is new.
    pub(in crate::shard) fn check_member_limit(
        &self,
        group: Option<GroupId>,
        member: &str,
        subscriptions: &BTreeMap<String, TagFilter>,
    ) -> Result<()> {
        let (id, group) = (group, group.map(|id| &self.state.groups[&id]));
        let known = group.and_then(|group| group.members.get(group.member_ids.get(member)?));
        let is_new = |(topic, filter): &(&String, &TagFilter)| {
            known.is_none_or(|known| known.subscriptions.get(*topic) != Some(filter))
        };
        let new = subscriptions.iter().filter(is_new);
        let mut bytes: u64 = new.clone().map(subscription_bytes).sum();
        match (group, known) {
            (None, _) => {
                Refusal::past_limit("groups", self.state.groups.len() + 1, limits::GROUPS)?;
                bytes += GROUP_BYTES + MEMBER_BYTES;
            }
            (Some(group), None) => {
                Refusal::past_limit("members in a group", group.members.len() + 1, limits::MEMBERS_PER_GROUP)?;
                // A group's first members take none of the budget, so that it can settle the keys that fill the memory.
                bytes = if group.members.len() < LEAST_MEMBERS { 0 } else { bytes + MEMBER_BYTES };
            }
            (Some(_), Some(_)) => {}
        }
        self.check_memory(
            "this consumer",
            bytes + new.map(|(topic, filter)| self.bytes_to_read(id, topic, filter)).sum::<u64>(),
        )
    }

    /// Checks a newcomer's subscriptions. Only if all are in order does it make the group, and give it topics and filters.
    fn admit(
        &mut self,
        group: &str,
        member: &str,
        subscriptions: &[Subscription],
        ordering: Ordering,
    ) -> Result<(GroupId, BTreeMap<String, TagFilter>)> {
        names::check_group(group)?;
        names::check_member(member)?;
        Refusal::past_limit("topics in a group", subscriptions.len(), limits::TOPICS_PER_GROUP)?;
        let parse = |Subscription { topic, filter }: &Subscription| Ok((topic.clone(), TagFilter::parse(filter)?));
        let filters = subscriptions.iter().map(parse).collect::<Result<BTreeMap<_, _>>>()?;
        let (name, known) = self.group_to_join(group, member);
        let checked = self.check_member_limit(known, member, &filters);
        let checked = checked.and_then(|()| self.check_topics(group, filters.keys().map(String::as_str)));
        let checked = checked.and_then(|()| self.check_filters(&name, member, &filters));
        checked.map_err(|refusal| self.note_refusal(group, member, refusal))?;

        let head = self.group_on_first_use(group, || implicit_group(group, ordering))?;
        self.adopt_model(head, MessageModel::Clustering);
        let id = match known {
            _ if name == group => head,
            Some(id) => id,
            None => self.create_group(own_config(&self.state.groups[&head].config, name.clone()), Some(head))?,
        };
        for (topic, filter) in &filters {
            self.admit_topic(id, topic)?;
            self.accept_filter(&name, topic, filter);
        }
        self.withdraw_refusal(group, member);
        Ok((id, filters))
    }

    /// Adds or updates a member. The caller has checked that there is room for it.
    pub(in crate::shard) fn put_member(&mut self, group: GroupId, member: Member) -> MemberId {
        let found = &self.state.groups[&group];
        let id = found.member_ids.get(&member.name).copied().unwrap_or(MemberId(self.state.last_token + 1));
        if found.members.get(&id) != Some(&member) {
            self.emit(Change::Member { group, id, member });
        }
        id
    }

    pub fn join(&mut self, request: Join, address: SocketAddr) -> Result<Joined> {
        let holding: BTreeSet<Token> = request.holding.into_iter().collect();
        let revoked = match self.holder_of_name(&request.group, &request.member).map(|other| &other.role) {
            Some(&Role::Session { instance, attempt, .. })
                if instance == request.instance && attempt > request.attempt =>
            {
                return Err(Stale.because("the member has joined again since it made this request"));
            }
            Some(Role::Session { instance, revoked, .. }) if *instance == request.instance => {
                revoked.iter().filter(|(token, _)| holding.contains(token)).copied().collect()
            }
            Some(_) => return Err(self.show_refusal(&request.group, &request.member, name_taken(&request.member))),
            None => Vec::new(),
        };
        let (group, subscriptions) =
            self.admit(&request.group, &request.member, &request.subscriptions, Ordering::Queue)?;
        let role = Role::Session { instance: request.instance, attempt: request.attempt, revoked: revoked.clone() };
        let config = self.state.groups[&self.state.head_of(group)].config.clone();
        let id =
            self.put_member(group, Member { name: request.member, role, address, subscriptions, lease: config.lease });
        self.prolong(group, id);
        let kept = self.free_grants(group, id, &holding)?;
        self.live.last_session += 1;
        // Only the member knows its instance, so another cannot guess its session.
        let session = xxh3_64_with_seed(&self.live.last_session.to_le_bytes(), request.instance).max(1);
        let live = self.state.group_mut(group).live_member(id);
        (live.session, live.connection, live.served_at) = (session, None, self.now.steady);
        (live.recalled, live.revoked) = (Vec::new(), Vec::new());
        self.wake(group);
        Ok(Joined { session, config, lost: holding.difference(&kept).copied().collect(), revoked })
    }

    /// Tells a session consumer to cancel the handler of a delivery. Other members have no way to hear it.
    pub(in crate::shard) fn revoke(&mut self, group: GroupId, id: MemberId, delivery: (Token, Offset)) {
        let mut member = self.state.groups[&group].members[&id].clone();
        let Role::Session { revoked, .. } = &mut member.role else { return };
        revoked.drain(..revoked.len().saturating_sub(REVOCATIONS_KEPT - 1));
        revoked.push(delivery);
        self.emit(Change::Member { group, id, member });
        self.state.group_mut(group).live_member(id).revoked.push(delivery);
    }

    /// The keys that are out with a session or pop consumer.
    pub(in crate::shard) fn keys_of(&self, group: GroupId, member: MemberId) -> Vec<(LaneId, KeyId, Out)> {
        let found = &self.state.groups[&group];
        let lanes = found.busy_lanes().take_while(|_| found.keys_out.get(&member).is_some_and(|out| *out > 0));
        let keys =
            lanes.flat_map(|(queue, lane)| lane.keys_out().map(move |(key, out)| (LaneId { group, queue }, key, *out)));
        keys.filter(|(.., out)| out.member == member).collect()
    }

    /// Ends a member's session, and frees its grants at no cost in attempts, except those that it is `holding`. Returns the
    /// tokens of the rest, whose runs end here.
    fn free_grants(&mut self, group: GroupId, member: MemberId, holding: &BTreeSet<Token>) -> Result<BTreeSet<Token>> {
        // This may take several turns, and the member must neither renew nor be granted anything between them.
        self.state.group_mut(group).live_member(member).session = 0;
        loop {
            let leases = self.state.groups[&group].leases_of(member).filter(|(token, _)| !holding.contains(token));
            let freed: Vec<_> = leases.map(|(_, queue)| LaneId { group, queue }).take(TURN_BUDGET).collect();
            freed.iter().for_each(|id| self.emit(Change::Released(*id, true)));
            if freed.len() < TURN_BUDGET {
                break;
            }
            self.log.give_way()?;
        }
        let mut kept = BTreeSet::new();
        for (token, queue) in self.state.groups[&group].leases_of(member).collect::<Vec<_>>() {
            let live = self.state.live_lane(LaneId { group, queue });
            (live.run, live.recalled) = (None, false);
            kept.insert(token);
        }
        for (id, key, out) in self.keys_of(group, member) {
            if holding.contains(&out.token) {
                kept.insert(out.token);
            } else {
                self.take_back(id, key);
            }
        }
        Ok(kept)
    }

    /// Finds or adds the pop consumer that makes `request`, and renews it.
    pub(in crate::shard) fn admit_pop_consumer(
        &mut self,
        request: &Take,
        address: SocketAddr,
    ) -> Result<(GroupId, MemberId)> {
        let (role, filter) = (Role::Pop { renews: request.renews }, TagFilter::parse(&request.subscription.filter)?);
        let topic = &request.subscription.topic;
        let known = self.find_member(&request.group, &request.member).filter(|(group, id)| {
            let group = &self.state.groups[group];
            group.members[id].role == role
                && group.members[id].subscriptions.get(topic) == Some(&filter)
                && group.config.topics.contains(topic)
                && self.state.accepts(&group.config.name, topic, &filter)
        });
        let (group, id) = match known {
            Some(known) => known,
            None => {
                let mut subscriptions = match self.holder_of_name(&request.group, &request.member) {
                    Some(Member { role: Role::Pop { .. }, subscriptions, .. }) => subscriptions.clone(),
                    Some(_) => {
                        return Err(self.show_refusal(&request.group, &request.member, name_taken(&request.member)));
                    }
                    None => BTreeMap::new(),
                };
                let subscription = std::slice::from_ref(&request.subscription);
                let (group, admitted) = self.admit(&request.group, &request.member, subscription, Ordering::Key)?;
                let refilters = subscriptions.get(topic).is_some_and(|old| *old != filter);
                subscriptions.extend(admitted);
                let member = Member { name: request.member.clone(), role, address, subscriptions, lease: POP_LEASE };
                let id = self.put_member(group, member);
                if refilters {
                    // Two workers that share a name must not alternate between two filters, so the next change has to
                    // wait for a whole lease.
                    self.state.group_mut(group).live_member(id).filter_use(topic).grace = POP_LEASE;
                }
                (group, id)
            }
        };
        self.prolong(group, id);
        let until = self.now.steady + request.wait.min(limits::POLL_WAIT);
        self.state.group_mut(group).live_member(id).filter_use(topic).polled_until = until;
        Ok((group, id))
    }

    /// It never shortens a lease, since the member may still be acting on an earlier and longer one.
    pub(in crate::shard) fn prolong(&mut self, group: GroupId, id: MemberId) {
        let group = self.state.group_mut(group);
        let until = self.now.steady + group.members[&id].lease;
        let live = group.live_member(id);
        live.expires_at = live.expires_at.max(until);
    }

    pub fn renew(&mut self, request: &Renew) -> Result<()> {
        let (group, id) = match request.session {
            Some(session) => self.in_session(&request.group, &request.member, session)?,
            None => self
                .find_pop_consumer(&request.group, &request.member)
                .ok_or_else(|| Stale.because("the visitor is not known"))?,
        };
        self.prolong(group, id);
        Ok(())
    }

    pub(in crate::shard) fn find_pop_consumer(&self, group: &str, member: &str) -> Option<(GroupId, MemberId)> {
        self.find_member(group, member)
            .filter(|(group, id)| matches!(self.state.groups[group].members[id].role, Role::Pop { .. }))
    }

    pub fn leave(&mut self, request: &Leave) -> Result<()> {
        let Some((group, id)) = self.find_member(&request.group, &request.member) else { return Ok(()) };
        let found = &self.state.groups[&group];
        let leaves = match found.members[&id].role {
            Role::Session { instance, .. } => request.instance == Some(instance),
            Role::Pop { renews } => {
                request.instance.is_none() && (renews || found.keys_out.get(&id).is_none_or(|out| *out == 0))
            }
            Role::Stock(_) => false,
        };
        if leaves {
            self.free_grants(group, id, &BTreeSet::new())?;
            self.emit(Change::MemberGone { group, id, at: self.now.time });
        }
        Ok(())
    }

    /// Ends the leases, holds and memberships whose time is up, and wakes those who wait for a retry. It begins no
    /// further one of them once it has made `most` changes.
    pub(in crate::shard) fn expire(&mut self, id: GroupId, most: usize) {
        let stop_at = self.changes + most;
        let (now, group) = (self.now, &self.state.groups[&id]);
        let (mut overdue, mut leased, mut due) = (Vec::new(), Vec::new(), false);
        for (queue, lane) in group.busy_lanes() {
            let late = |key, hold| lane.by_hold.out[&key] + hold <= now.steady;
            let keys = lane.keys_out().filter(|(key, out)| out.pop.is_some_and(|(hold, _)| late(*key, hold)));
            overdue.extend(keys.map(|(key, out)| (LaneId { group: id, queue }, key, out.offset)));
            if lane.holder().is_some_and(|holder| group.members[&holder].stock().is_some()) {
                leased.push(LaneId { group: id, queue });
            }
            due |= lane.by_hold.backoff.first().is_some_and(|(until, _)| *until <= now.time);
        }
        let is_silent =
            |member: &&MemberId| group.live.members.get(member).is_none_or(|live| live.expires_at <= now.steady);
        let silent: Vec<_> = group.members.keys().filter(is_silent).copied().collect();
        if group.live.resting_until.is_some() {
            self.state.group_mut(id).live.resting_until.take_if(|until| *until <= now.steady);
            due = true;
        }
        if due {
            self.wake(id);
        }
        for (lane, key, offset) in overdue {
            if self.changes >= stop_at {
                break;
            }
            let error = "the delivery was neither settled nor extended in time".into();
            self.timed_work(|turn| turn.conclude(lane, key, offset, Outcome::Retry { after: Some(0), error }));
        }
        leased.into_iter().for_each(|lane| self.watch_stock_holder(lane));
        for member in silent {
            if self.changes >= stop_at {
                break;
            }
            self.timed_work(|turn| turn.expire_member(id, member));
        }
    }

    /// A member with very many leases loses them over several ticks.
    fn expire_member(&mut self, group: GroupId, member: MemberId) -> Result<()> {
        let found = &self.state.groups[&group];
        let keys_out = found.keys_out.get(&member).copied().unwrap_or(0);
        let Some(role) = found.members.get(&member).map(|member| &member.role) else { return Ok(()) };
        match role {
            Role::Stock(_) => {
                self.stock_absent(group, member);
                return Ok(());
            }
            // A pop consumer that does not renew stays while it has deliveries, since each has a time limit of its own.
            Role::Pop { renews: false } if keys_out > 0 => return Ok(()),
            Role::Pop { .. } | Role::Session { .. } => {}
        }
        // Blame depends on how many messages the member had, so its keys are all charged in one go.
        let keys = self.keys_of(group, member);
        let leased: Vec<_> =
            found.leases_of(member).map(|(_, queue)| LaneId { group, queue }).take(TURN_BUDGET).collect();
        let running = |id: &LaneId| Some((*id, self.state.lane(*id).live.run.as_ref()?.unsettled.front()?.0, false));
        let failing = keys.iter().map(|(id, _, out)| (*id, out.offset, false)).chain(leased.iter().filter_map(running));
        self.need_for_failures(&failing.collect::<Vec<_>>())?;
        self.log.no_postponing();
        // If it comes back before it has lost them all, it must join again to learn which.
        self.state.group_mut(group).live_member(member).session = 0;
        let expired_leases = u64::from(keys_out > 0) + leased.len() as u64;
        leased.into_iter().try_for_each(|id| self.abandon_run(id))?;
        for (id, key, out) in keys {
            self.fail(id, key, out.offset, Failed::Crash { alone: keys_out == 1 })?;
        }
        if expired_leases > 0 {
            self.emit(Change::Counted { group, failed_attempts: 0, expired_leases });
        }
        let found = &self.state.groups[&group];
        if found.holds_a_lease(member) {
            // Without subscriptions it has no assignments, so others can take each queue as soon as it is free.
            self.put_member(group, Member { subscriptions: BTreeMap::new(), ..found.members[&member].clone() });
        } else {
            self.emit(Change::MemberGone { group, id: member, at: self.now.time });
        }
        Ok(())
    }

    pub(in crate::shard) fn forget_broadcast_members(&mut self, head: GroupId) {
        let own = self.state.groups[&head].children.iter().map(|id| (&self.state.groups[id], *id));
        let mut away: Vec<_> =
            own.filter(|(own, _)| own.members.is_empty()).map(|(own, id)| (own.last_left_at, id)).collect();
        away.sort_unstable_by(|left, right| right.cmp(left));
        for (rank, (since, id)) in away.into_iter().enumerate() {
            if rank >= AWAY_MEMBERS || since + AWAY_LIMIT < self.now.time {
                self.emit(Change::GroupDeleted(id));
            }
        }
    }
}

fn name_taken(name: &str) -> Refusal {
    Busy.because(format!(
        "another consumer is using the member name {}; give each its own, or wait for its lease to end",
        names::quoted(name)
    ))
}
