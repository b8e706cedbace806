//! Stock Remoting consumers as members: who they are, and whom they share queues with.
//!
//! They work out their own share from the list of members, and the lease arbitrates. Most of their
//! requests carry no client id, so a member is known by the address of its connection.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{
    Change, Result, Turn,
    catalog::implicit_group,
    group::{GroupId, Library, Member, MemberId, Role, Stock, Tenure},
    lane::LaneId,
    members::filter_clash,
};
use crate::model::{
    GroupConfig, Language, MessageModel, Millis, Ordering, QueueNumber, Refusal, RefusalKind::Conflict, Start,
    TagFilter, limits, names,
};

/// Stock clients send a heartbeat every 30 s.
pub(super) const SILENCE_LIMIT: Millis = 45_000;
/// A member whose connection closed stays listed this long, in case it is only reconnecting.
const RECONNECT_GRACE: Millis = 3_000;
/// Stands in a list of members that must not be empty: stock clients ignore an empty one.
const NOBODY: &str = "~nobody";

/// A little longer than each client goes on consuming after its last renewal.
fn lease_for(language: Language) -> Millis {
    match language {
        Language::Java => 31_500,
        Language::Go => 36_500,
        Language::Cpp | Language::Other => 91_500,
    }
}

/// One group's part of a heartbeat.
#[derive(Debug, Clone)]
pub struct StockConsumer {
    pub group: String,
    pub broadcasting: bool,
    /// `None` if the client works its start out by itself, from a timestamp.
    pub start: Option<Start>,
    pub library: Library,
    pub subscriptions: BTreeMap<String, TagFilter>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StockQueue {
    pub topic: String,
    pub queue: QueueNumber,
}

impl Turn<'_> {
    pub(super) fn stock_group(&mut self, name: &str, broadcasting: bool) -> Result<GroupId> {
        let message_model = if broadcasting { MessageModel::Broadcasting } else { MessageModel::Clustering };
        self.group_on_first_use(name, || GroupConfig { message_model, ..implicit_group(name, Ordering::Queue) })
    }

    /// The member that a named client is. Two live connections with one client id are two members.
    pub(super) fn identify(
        &mut self,
        id: GroupId,
        client_id: &str,
        address: SocketAddr,
        language: Language,
    ) -> Result<Member> {
        names::check_member(client_id)?;
        let group = &self.state.groups[&id];
        let has_id = |member: &Member| member.stock().is_some_and(|stock| stock.client_id == client_id);
        if let Some(known) = group.stock_ids.get(&address).map(|id| &group.members[id]).filter(|member| has_id(member))
        {
            return Ok(known.clone());
        }
        let mut namesakes: Vec<_> = group.members.iter().filter(|(_, member)| has_id(member)).collect();
        if namesakes.iter().any(|(_, member)| member.is_present()) {
            namesakes.retain(|(_, member)| member.is_present());
        }
        if let [(only, member)] = namesakes[..]
            && member.address.ip() == address.ip()
            && !group.live.members.get(only).is_some_and(|live| live.connected)
        {
            return Ok(Member { address, ..member.clone() });
        }
        let names = std::iter::once(client_id.to_owned()).chain((2..).map(|count| format!("{client_id} #{count}")));
        let name =
            names.into_iter().find(|name| !group.member_ids.contains_key(name)).expect("there are names without end");
        let role = Role::Stock(Stock { client_id: client_id.into(), ..Stock::default() });
        Ok(Member { name, role, address, subscriptions: BTreeMap::new(), lease: lease_for(language) })
    }

    /// Records a member as present, changed by `change`, and tells the others if that alters their shares.
    pub(super) fn put_stock(
        &mut self,
        group: GroupId,
        mut member: Member,
        change: impl FnOnce(&mut Stock),
    ) -> Result<MemberId> {
        if let Role::Stock(stock) = &mut member.role {
            stock.present = true;
            change(stock);
        }
        let found = &self.state.groups[&group];
        let before = found.member_ids.get(&member.name).map(|id| &found.members[id]);
        let alters_shares =
            before.is_none_or(|before| !before.is_present() || before.subscriptions != member.subscriptions);
        let id = self.put_member(group, member)?;
        self.heard(group, id);
        if alters_shares {
            self.rebalance(group);
        }
        Ok(id)
    }

    fn edit_stock(&mut self, group: GroupId, id: MemberId, change: impl FnOnce(&mut Stock)) {
        let mut member = self.state.groups[&group].members[&id].clone();
        if let Role::Stock(stock) = &mut member.role {
            change(stock);
        }
        if member != self.state.groups[&group].members[&id] {
            self.emit(Change::Member { group, id, member });
        }
    }

    pub(super) fn heard(&mut self, group: GroupId, id: MemberId) {
        let live = self.state.group_mut(group).live_member(id);
        (live.expires_at, live.connected) = (self.now.steady + SILENCE_LIMIT, true);
    }

    pub(super) fn rebalance(&mut self, group: GroupId) {
        let group = &self.state.groups[&group];
        for address in group.stock_ids.keys() {
            self.effects.rebalance.push((*address, group.config.name.clone()));
        }
    }

    pub fn stock_heartbeat(&mut self, client_id: &str, address: SocketAddr, consumer: StockConsumer) -> Result<()> {
        Refusal::past_limit("topics in a group", consumer.subscriptions.len(), limits::TOPICS_PER_GROUP)?;
        let group = self.stock_group(&consumer.group, consumer.broadcasting)?;
        let config = &self.state.groups[&group].config;
        let wanted = if consumer.broadcasting { MessageModel::Broadcasting } else { MessageModel::Clustering };
        if !config.declared && config.message_model != wanted {
            self.reconfigure(group, GroupConfig { message_model: wanted, ..config.clone() });
        }
        let mut subscriptions = consumer.subscriptions;
        subscriptions.retain(|topic, _| names::retry_group(topic).is_none() && topic.len() <= limits::TOPIC_NAME_BYTES);
        for topic in subscriptions.keys() {
            // One heartbeat speaks for all of a client's groups, so a refusal waits for the pull that it concerns.
            let _ = self.admit_topic(group, topic);
        }
        let member = Member { subscriptions, ..self.identify(group, client_id, address, consumer.library.language)? };
        self.put_stock(group, member, |stock| {
            (stock.broadcasting, stock.start, stock.library) = (consumer.broadcasting, consumer.start, consumer.library)
        })
        .map(drop)
    }

    /// A stock member's client, and where that asks to start.
    pub fn stock_library(&self, group: &str, member: &str) -> Option<(Library, Option<Start>)> {
        let group = &self.state.groups[&self.state.group_id(group).ok()?];
        group.members[group.member_ids.get(member)?].stock().map(|stock| (stock.library, stock.start))
    }

    /// `None` for a client whose unlocks mean what they say.
    pub(super) fn tenure(&mut self, id: LaneId, member: MemberId) -> Option<&mut Tenure> {
        let group = self.state.group_mut(id.group);
        let unlocks_late = group.members[&member].stock()?.library.unlocks_late();
        unlocks_late.then(|| group.live_member(member).tenures.entry(id.queue).or_default())
    }

    pub fn stock_unregister(&mut self, group: &str, address: SocketAddr) {
        if let Some((group, id)) = self.stock_member(group, address) {
            self.state.group_mut(group).live_member(id).expires_at = 0;
            self.stock_absent(group, id);
        }
    }

    /// A closed connection does not prove that the consumer has stopped, so its leases run on.
    pub fn stock_disconnected(&mut self, group: &str, address: SocketAddr) {
        if let Some((group, id)) = self.stock_member(group, address) {
            let live = self.state.group_mut(group).live_member(id);
            (live.connected, live.expires_at) = (false, live.expires_at.min(self.now.steady + RECONNECT_GRACE));
        }
    }

    fn stock_member(&self, group: &str, address: SocketAddr) -> Option<(GroupId, MemberId)> {
        let group = self.state.group_id(group).ok()?;
        Some((group, *self.state.groups[&group].stock_ids.get(&address)?))
    }

    /// Takes a member off the list. Its record goes once no lease, and no stale cache, depends on it.
    pub(super) fn stock_absent(&mut self, group: GroupId, id: MemberId) {
        let found = &self.state.groups[&group];
        let (member, live) = (&found.members[&id], found.live.members.get(&id).cloned().unwrap_or_default());
        let was_present = member.is_present();
        let holds = found.lanes.values().any(|lane| lane.lease.is_some_and(|lease| lease.member == id));
        let may_return = live.expires_at != 0 && self.now.steady < live.expires_at + 20 * SILENCE_LIMIT;
        if holds || (may_return && member.stock().is_some_and(|stock| stock.orderly)) {
            self.edit_stock(group, id, |stock| stock.present = false);
        } else {
            self.emit(Change::MemberGone { group, id, at: self.now.wall });
        }
        if was_present {
            self.state.group_mut(group).live.members.entry(id).and_modify(|live| live.connected = false);
            self.rebalance(group);
        }
    }

    /// Why a stock member may not consume in its group.
    pub(super) fn stock_obstacle(&self, id: GroupId, member: MemberId) -> Option<Refusal> {
        let group = &self.state.groups[&id];
        let (found, name) = (&group.members[&member], &group.config.name);
        let stock = found.stock()?;
        if group.config.declared
            && stock.broadcasting != (group.model == MessageModel::Broadcasting)
            && !found.subscriptions.is_empty()
        {
            let (member, model) = (names::quoted(&found.name), group.model);
            return Some(Conflict.because(format!(
                "group {name} has messageModel {model:?}, but member {member} does not; change one of them"
            )));
        }
        if stock.broadcasting {
            return None;
        }
        let is_namesake =
            |other: &Member| other.stock().is_some_and(|other| other.present && other.client_id == stock.client_id);
        if found.name != stock.client_id && group.members.range(..member).any(|(_, other)| is_namesake(other)) {
            return Some(Conflict.because(format!(
                "two consumers of group {name} have the client id {}, so the later one stands by; give each its own instanceName",
                names::quoted(&stock.client_id)
            )));
        }
        found.subscriptions.iter().find_map(|(topic, ours)| {
            group
                .filters
                .get(topic)
                .filter(|theirs| *theirs != ours)
                .map(|theirs| filter_clash(&found.name, topic, ours, theirs))
        })
    }

    /// The client ids among which the asker should share its topics' queues out.
    pub fn stock_peers(&mut self, group: &str, address: SocketAddr) -> Result<Vec<String>> {
        let id = self.state.group_id(group)?;
        let asker = self.stock_member(group, address).map(|(_, asker)| asker);
        let group = &self.state.groups[&id];
        let topics = asker.map(|asker| &group.members[&asker].subscriptions).filter(|topics| !topics.is_empty());
        let takes_part = |member: MemberId, found: &Member| {
            self.stock_obstacle(id, member).is_none()
                // It still gets a share itself, so that it can show by a lock that it is orderly after all.
                && (Some(member) == asker || !(group.keeps_order() && group.live.members.get(&member).is_some_and(|live| live.shut_out_until > self.now.steady)))
                // Members with other topics would be left a share of queues that they never read.
                && topics.is_none_or(|topics| topics.keys().eq(found.subscriptions.keys()) || found.subscriptions.is_empty())
        };
        let listed = group.members.iter().filter(|(member, found)| found.is_present() && takes_part(**member, found));
        let mut ids: Vec<_> = listed.filter_map(|(_, found)| Some(found.stock()?.client_id.clone())).collect();
        if let Some(asker) = asker {
            let stock = group.members[&asker].stock().cloned().unwrap_or_default();
            if let Some(refusal) = self.stock_obstacle(id, asker) {
                self.turn_away(id, refusal);
                ids.retain(|listed| *listed != stock.client_id);
            }
            if stock.must_drop {
                // A list without its own id makes a client drop one topic's queues, with its cache. It then asks again.
                ids.retain(|listed| *listed != stock.client_id);
                self.state.group_mut(id).live_member(asker).left_out += 1;
                if self.state.groups[&id].live.members[&asker].left_out >= self.lists_to_drop_all(id, asker) {
                    self.edit_stock(id, asker, |stock| stock.must_drop = false);
                }
                self.effects.rebalance.push((address, self.state.groups[&id].config.name.clone()));
            }
        }
        Ok(if ids.is_empty() { vec![NOBODY.into()] } else { ids })
    }

    /// A client asks once for each topic and for its retry topic, in any order, and does not say for which. So only
    /// nearly two rounds surely hold a whole one. For a topic on several shards it asks one of them at random.
    fn lists_to_drop_all(&self, group: GroupId, member: MemberId) -> usize {
        let topics = &self.state.groups[&group].members[&member].subscriptions;
        let is_spread = |topic: &String| self.state.route(topic).is_ok_and(|route| route.placement.0.len() > 1);
        (2 * topics.len().max(1) + 1) * if topics.keys().any(is_spread) { 3 } else { 1 }
    }

    /// Keeps a client asking that must drop its queues, since its last round may have asked only other shards.
    pub(super) fn remind_to_drop(&mut self) {
        for group in self.state.groups.values() {
            let must_drop = |member: &&Member| member.stock().is_some_and(|stock| stock.present && stock.must_drop);
            let notices =
                group.members.values().filter(must_drop).map(|member| (member.address, group.config.name.clone()));
            self.effects.rebalance.extend(notices);
        }
    }

    pub(super) fn make_drop(&mut self, group: GroupId, member: MemberId) {
        self.edit_stock(group, member, |stock| stock.must_drop = true);
        self.state.group_mut(group).live_member(member).left_out = 0;
    }
}
