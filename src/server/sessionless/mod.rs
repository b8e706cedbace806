//! What the gRPC and HTTP front ends share.
//!
//! Their callers keep no session, know nothing of shards, and may call any replica. A [`ShardClient`] turns their calls
//! into typed calls on the right shards' leaders.

mod envelope;
pub mod gate;
mod take;
mod ticket;
pub mod unread;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use envelope::Envelope;
use futures_util::future::{join_all, try_join_all};
pub use take::Popped;
pub use ticket::Ticket;
use tokio::time::{Instant, timeout_at};

use super::calls::{Call, LocalShard};
use crate::{
    broker::{Broker, Role},
    model::{
        GroupConfig, KeyHash, Message, Millis, Offset, Outcome, QueueNumber, Refusal, RefusalKind, ShardNumber,
        SlotNumber, limits,
    },
    wire::{
        CallError, Cluster,
        native::{Extend, FindGroup, Leave, Renew, Route, Send, Settle},
    },
};

/// How long a request waits for a shard to have a leader.
const PATIENCE: Duration = Duration::from_secs(10);

/// A client of all shards, with one caller's rights.
#[derive(Clone)]
pub struct ShardClient {
    pub cluster: Cluster,
    /// The replica that was called.
    pub local: LocalShard,
    pub answer: unread::Answer,
}

impl ShardClient {
    /// Looked up anew for each call, at a leader: a topic that was deleted and made again may place keys differently.
    pub async fn route(&self, topic: &str) -> Result<Route, CallError> {
        self.route_from(|replica| matches!(*replica.role().borrow(), Role::Leading(_)), topic).await
    }

    /// Uses this replica's own route if it is `trusted` and knows the topic, since asking the leader costs a request
    /// and waits for a commit.
    async fn route_from(&self, trusted: fn(&Broker) -> bool, topic: &str) -> Result<Route, CallError> {
        let known = |replica: Arc<Broker>| replica.applied(|state| state.route(topic).ok());
        let route = self.local.broker().filter(|replica| trusted(replica)).and_then(known);
        match route {
            Some(route) => Ok(route),
            None => self.cluster.route(topic, PATIENCE).await,
        }
    }

    pub async fn group(&self, shard: ShardNumber, group: String) -> Result<GroupConfig, CallError> {
        self.request(shard, &FindGroup { group }).await
    }

    async fn request<R: Call + Clone>(&self, shard: ShardNumber, request: &R) -> Result<R::Reply, CallError> {
        self.request_within(shard, request, PATIENCE).await
    }

    /// A link repeats the request after whatever has kept this replica from serving it.
    async fn request_within<R: Call + Clone>(
        &self,
        shard: ShardNumber,
        request: &R,
        patience: Duration,
    ) -> Result<R::Reply, CallError> {
        let deadline = Instant::now() + patience;
        match timeout_at(deadline, self.local.call(shard, request)).await {
            Ok(None | Some(Err(Refusal { kind: RefusalKind::Busy, .. }))) => {}
            Ok(Some(answer)) => return Ok(answer?),
            Err(_) => return Err(CallError::Unreachable(format!("shard {shard} has not answered in time"))),
        }
        let remote =
            async { self.cluster.link(shard, PATIENCE).await?.request(request, deadline - Instant::now()).await };
        Box::pin(remote).await
    }

    /// Stores each message in the queue of its key, and returns where. Each shard stores its share whole or not at
    /// all. After an error, a repeat with the same ids stores what is missing.
    pub async fn send(&self, topic: &str, messages: Vec<Message>) -> Result<Vec<(QueueNumber, Offset)>, CallError> {
        let route = self.route(topic).await?;
        let (slots, placed_by) = (place(&route, &messages)?, route.placed_by());
        let shard_of = |slot| route.placement.shard_of(slot).unwrap_or_default();
        let shares = share(slots.iter().zip(messages).map(|(&slot, message)| (shard_of(slot), (slot, message))));
        let sends = shares.into_iter().map(|(shard, (indexes, messages))| async move {
            let send = Send { topic: topic.into(), placed_by, number: None, messages };
            let reply = self.request(shard, &send).await?;
            Ok::<_, CallError>(indexes.into_iter().zip(send.places(&reply)).collect::<Vec<_>>())
        });
        let mut places = vec![(0, 0); slots.len()];
        for (index, place) in try_join_all(sends).await?.into_iter().flatten() {
            places[index] = place;
        }
        Ok(places)
    }

    /// Reports outcomes, and returns the indexes of those that had no effect because their delivery had ended.
    pub async fn settle(&self, group: &str, outcomes: Vec<(Ticket, Outcome)>) -> Result<Vec<usize>, CallError> {
        Refusal::past_limit("outcomes in one request", outcomes.len(), limits::CALL_MESSAGES)?;
        let by_holder = |(ticket, outcome): (Ticket, _)| ((ticket.shard, ticket.member), (ticket.receipt, outcome));
        let settles =
            share(outcomes.into_iter().map(by_holder)).into_iter().map(|((shard, member), share)| async move {
                let (indexes, outcomes) = share;
                let settle = Settle { group: group.into(), member, outcomes, release: Vec::new() };
                let stale = self.request(shard, &settle).await?.stale;
                Ok::<_, CallError>(stale.into_iter().map(move |index| indexes[index as usize]))
            });
        let mut stale: Vec<_> = try_join_all(settles).await?.into_iter().flatten().collect();
        stale.sort_unstable();
        Ok(stale)
    }

    pub async fn extend(&self, group: &str, ticket: Ticket, hold: Millis) -> Result<(), CallError> {
        let Ticket { shard, member, receipt } = ticket;
        self.request(shard, &Extend { group: group.into(), member, receipt, hold }).await
    }

    /// Tells every shard that the member is alive.
    pub async fn renew(&self, group: String, member: String) -> Result<(), CallError> {
        self.everywhere(&Renew { group, member, session: None }).await
    }

    pub async fn leave(&self, group: String, member: String) -> Result<(), CallError> {
        self.everywhere(&Leave { group, member, instance: None }).await
    }

    /// A shard that does not know the member, because it has taken nothing there, counts as told.
    async fn everywhere(&self, request: &(impl Call<Reply = ()> + Clone)) -> Result<(), CallError> {
        let shards = self.cluster.shards(PATIENCE).await?.len().max(1) as ShardNumber;
        let answers = join_all((0..shards).map(|shard| self.request(shard, request))).await;
        answers.into_iter().try_for_each(|answer| match answer {
            Err(CallError::Refused(Refusal { kind: RefusalKind::Stale | RefusalKind::NoGroup, .. })) => Ok(()),
            answer => answer,
        })
    }
}

/// The slot of each message. Those without a key stay together, in a slot that a resend finds again.
fn place(route: &Route, messages: &[Message]) -> Result<Vec<SlotNumber>, Refusal> {
    Refusal::past_limit("messages in one request", messages.len(), limits::CALL_MESSAGES)?;
    let slots = route.placement.slots();
    let first_id = messages.iter().find(|message| message.key().is_none()).and_then(Message::id);
    let keyless = first_id.map_or(Ok(0), |id| KeyHash::Md5.queue(id, slots))?;
    let slot = |message: &Message| {
        message.check()?;
        message.key().map_or(Ok(keyless), |key| route.key_hash.queue(key, slots))
    };
    messages.iter().map(slot).collect()
}

/// Groups items in their order, each with its index in the whole.
fn share<K: Ord, T>(items: impl Iterator<Item = (K, T)>) -> BTreeMap<K, (Vec<usize>, Vec<T>)> {
    let mut shares = BTreeMap::<K, (Vec<_>, Vec<_>)>::new();
    for (index, (key, item)) in items.enumerate() {
        shares.entry(key).or_default().extend([(index, item)]);
    }
    shares
}
