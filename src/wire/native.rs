//! Requests of our own for sending and consuming. The Rust client and the gRPC and HTTP front ends use them.
//!
//! Each is safe to repeat after a connection is lost. Only [`Receive`] is tied to one, and its repeat is refused.
//!
//! There are two ways to get messages. A *session consumer* ([`Join`], [`Renew`], [`Receive`]) keeps a session, and in
//! a group ordered by queue it leases whole queues and gets runs of messages ahead of its handlers. A *pop consumer*
//! ([`Take`]) has no session and gets one message per unit of order. Both report with [`Settle`].

use serde::{Deserialize, Serialize};

use super::request::requests;
use crate::model::{
    GroupConfig, KeyHash, Message, Millis, Offset, Outcome, Place, Placement, QueueNumber, ShardAddress, ShardNumber,
    SlotNumber, Stored, Token,
};

requests! {
    compact: false;
    20_001 Hello => Greeting,
    20_002 ListShards => Vec<ShardAddress>,
    20_003 FindTopic => Route,
    20_004 Join => Joined,
    20_005 Renew => (),
    20_006 Leave => (),
    20_007 Extend => (),
    20_008 FindGroup => GroupConfig,
    20_020 AgreeFilter => (),
    20_021 GiveUp => (),
}

requests! {
    compact: true;
    20_010 Send => Vec<Offset>,
    20_011 Receive => Received,
    20_012 Take => Received,
    20_013 Settle => Settled,
}

/// Opens a connection and probes it later. Any replica answers for itself, at once. A signature on the first
/// one identifies the user for the whole connection.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hello {
    /// The first one on a connection has this.
    #[serde(default)]
    pub generation: Option<Generation>,
}

/// Tells a client's latest way to a replica from those that it has given up, which may still deliver requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    /// A random number.
    pub client: u64,
    /// Counts the client's connections from 1. It is 0 if a relay has made the generation up for a stock client.
    pub dial: u64,
    /// Counts the relays that a replica has opened for that connection.
    pub relay: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub shard: ShardNumber,
    /// A random number from the shard's founding, the same on all its replicas.
    pub founding: u64,
    /// The leader's own Remoting address, if another replica is known to lead.
    pub leader_elsewhere: Option<String>,
    /// The replica knows of no leader, and holds requests until it does.
    pub leaderless: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ListShards {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FindTopic {
    pub topic: String,
}

/// A declared topic's slots never move to another shard. `%RETRY%` and `%DLQ%` topics have queue `n` on shard `n`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub placement: Placement,
    /// How many queues stock consumers should read, if the topic is elastic.
    #[serde(default)]
    pub listed: Option<QueueNumber>,
    pub key_hash: KeyHash,
    /// Every shard of the cluster, by number.
    pub shards: Vec<ShardAddress>,
}

impl Route {
    /// How many queues stock consumers should read on `shard`.
    pub fn listed_on(&self, shard: ShardNumber) -> QueueNumber {
        self.placement.queues_on(shard, self.listed.unwrap_or(QueueNumber::MAX))
    }

    /// For [`Send::placed_by`].
    pub fn placed_by(&self) -> (SlotNumber, KeyHash) {
        (self.placement.slots(), self.key_hash)
    }
}

/// A group's settings, or those that it would get on first use by a pop consumer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FindGroup {
    pub group: String,
}

/// Stores messages for slots of one shard, all or none. The reply has the offset of each, and then, if the topic is
/// elastic, the queue of each.
///
/// Without a `number`, a message that repeats a recent one's slot, id and content is stored once. One that has
/// a delay level gets the offset [`Send::DELAYED`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Send {
    pub topic: String,
    /// The number of slots and the hash that the sender goes by. A topic that has others refuses with `Conflict`.
    pub placed_by: (SlotNumber, KeyHash),
    pub number: Option<SendNumber>,
    pub messages: Vec<(SlotNumber, Message)>,
}

impl Send {
    pub const DELAYED: Offset = 0;

    /// The queue and offset of each message, from the reply.
    pub fn places<'a>(&'a self, reply: &'a [Offset]) -> impl Iterator<Item = (QueueNumber, Offset)> {
        let mut queues = reply.iter().skip(self.messages.len());
        let place = move |((slot, _), offset): (&(SlotNumber, _), &Offset)| {
            (queues.next().map_or(*slot, |queue| *queue as QueueNumber), *offset)
        };
        self.messages.iter().zip(reply).map(place)
    }
}

/// Puts one producer's sends to one shard in sequence. A repeat gets its first answer. A send past a gap is refused
/// with `OutOfSequence`, and one from an earlier epoch with `Stale`. A refused send does not use its number up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendNumber {
    /// Random, and used for one topic only.
    pub producer: u64,
    /// Raised when the producer gives sends up, so that they cannot land behind later ones.
    pub epoch: u32,
    /// From 0 in each epoch.
    pub sequence: u64,
    /// The producer has the answer to every send below this. At most `limits::UNCONFIRMED_SENDS` behind.
    pub confirmed: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    pub topic: String,
    /// `*`, or tags separated by `||`.
    pub filter: String,
}

/// Starts a member's session, and ends any earlier one. Send it to each shard of the topics, and again after a lost
/// connection or a `Stale` refusal.
///
/// Refused with `Busy` while another instance's lease on the name runs, and with `Conflict` while other members
/// filter a topic differently.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Join {
    pub group: String,
    pub member: String,
    /// Random for each consumer. It tells a reconnect from a second consumer with the same name.
    pub instance: u64,
    /// Rises with each `Join` of an instance. One that a later one has overtaken is refused with `Stale`.
    #[serde(default)]
    pub attempt: u64,
    pub subscriptions: Vec<Subscription>,
    /// The tokens under which the member still has work to finish or report. The broker frees its other grants at no
    /// cost in attempts. It recalls the queue leases named here: a new session delivers nothing more under them.
    pub holding: Vec<Token>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Joined {
    pub session: u64,
    /// The member may start handlers until `config.lease` after it *sent* its last successful `Join` or `Renew`.
    pub config: GroupConfig,
    /// The tokens of `holding` that are no longer the member's. It must start nothing under them.
    pub lost: Vec<Token>,
    /// As [`Received::revoked`], for the tokens of `holding`.
    pub revoked: Vec<(Token, Offset)>,
}

/// Renews all of a member's leases. `Stale` if they have run out, or if the group's lease or handler
/// timeout has changed since the session began.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Renew {
    pub group: String,
    pub member: String,
    /// `None` for a pop consumer.
    pub session: Option<u64>,
}

/// Ends membership, and frees all that the member holds at no cost in attempts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Leave {
    pub group: String,
    pub member: String,
    /// The `instance` that joined. `None` for a pop consumer, whose deliveries stay its own unless it `renews`.
    pub instance: Option<u64>,
}

/// Waits up to `wait` for messages or recalls. A session has at most one outstanding, and all use one connection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Receive {
    pub group: String,
    pub member: String,
    pub session: u64,
    /// The most messages outside runs that the member may hold unsettled: about as many as it has handlers.
    pub capacity: u32,
    /// The most that one leased queue may have delivered and unsettled. One message is always allowed.
    pub prefetch_messages: u32,
    pub prefetch_bytes: u32,
    pub wait: Millis,
}

/// Waits up to `wait` for messages, as a pop consumer. An undeclared group is made with `ordering: Key`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Take {
    pub group: String,
    pub member: String,
    pub subscription: Subscription,
    pub max_messages: u32,
    /// A delivery that is neither settled nor extended within this time fails its attempt, and is due again at once.
    pub hold: Millis,
    /// Whether deliveries also end when the member has made no request for 30 s.
    pub renews: bool,
    /// Random and not 0. A repeat gets the unsettled deliveries of the first request again.
    pub request_id: u64,
    pub wait: Millis,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Received {
    pub batches: Vec<Batch>,
    /// Queue leases to give up: let the running handler end, settle it, then list the token in [`Settle::release`].
    /// Each is named once a session.
    pub recalled: Vec<Token>,
    /// Deliveries that someone has skipped by hand. Their handlers may be hung, and are to be cancelled.
    #[serde(default)]
    pub revoked: Vec<(Token, Offset)>,
}

/// Deliveries from one queue under one token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    pub topic: String,
    pub queue: QueueNumber,
    pub token: Token,
    /// True: the token leases the queue, and these continue its run, to be handled one at a time. `Done` for one
    /// settles all before it. Any other outcome ends the lease: drop the rest, and whatever else comes under that token.
    ///
    /// False: the deliveries may be handled in parallel, and each is settled by itself.
    pub run: bool,
    pub deliveries: Vec<Delivery>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    /// From 1.
    pub attempt: u32,
    pub stored: Stored,
}

/// Names one delivery.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub topic: String,
    pub queue: QueueNumber,
    pub offset: Offset,
    pub token: Token,
}

/// Reports outcomes, in order, and then gives up queue leases. Answered once that is durable.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settle {
    pub group: String,
    pub member: String,
    pub outcomes: Vec<(Receipt, Outcome)>,
    pub release: Vec<Token>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settled {
    /// The indexes of outcomes that had no effect because the token is not the current one. A repeated `Done` for
    /// a message that is settled is not among them, except in a run.
    pub stale: Vec<u32>,
}

/// Sets a pop consumer's hold on a delivery to end `hold` from now. The receipt stays valid.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Extend {
    pub group: String,
    pub member: String,
    pub receipt: Receipt,
    pub hold: Millis,
}

/// From a shard to the others of a topic, on behalf of a member whose filter the group has not accepted.
/// `Conflict` while another filter is in use.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgreeFilter {
    pub group: String,
    pub member: String,
    pub subscription: Subscription,
    pub round: Agreement,
}

/// Each round goes to every shard before the next begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Agreement {
    /// Changes nothing.
    Check,
    /// Ends the old filter.
    Propose,
    Accept,
}

/// From the shard to which an orderly Java listener has sent a message that it gives up, to the shard that holds it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GiveUp {
    pub group: String,
    pub place: Place,
    pub attempts: u32,
}
