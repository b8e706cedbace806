//! Stock Remoting consumers, as an adapter over the general rules.
//!
//! These clients share queues out among themselves, keep a cache and an offset for each, and report progress as a bare
//! number. None of that is taken on trust. The broker keeps a [`Reader`] for each member and queue, which says what it
//! has given that member, and a commit can settle only that. A client that is out of step is made to drop its queues.

mod admission;
mod commits;
mod cuts;
mod dropping;
mod gaps;
mod give_up;
mod library;
mod locks;
mod members;
mod offsets;
mod pull;
mod pull_consumers;
mod reader;
mod seeks;
mod send;
mod shares;
mod stalls;

use std::{collections::BTreeMap, net::SocketAddr};

pub use admission::StockConsumer;
pub use gaps::{Gaps, StockSend, gap_keys};
pub use library::Library;
pub use locks::Lapse;
pub(super) use members::SILENCE_LIMIT;
pub use pull::{Pull, Pulled};
pub(super) use reader::Reader;
use rustc_hash::FxHashMap;

use crate::{
    model::{Offset, QueueId, QueueNumber, Start, TopicId},
    shard::Steady,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Stock {
    /// The member's name too, unless an earlier member has the same id. Empty for a pull consumer that assigns itself
    /// its queues, and so takes no part in the sharing.
    pub client_id: String,
    /// False once it has left, fallen silent or unsubscribed. It stays on record until its leases end.
    pub present: bool,
    /// It has asked for a lock, which is the only sign of an orderly listener.
    pub orderly: bool,
    pub broadcasting: bool,
    pub start: Option<Start>,
    pub library: Library,
}

#[derive(Debug, Clone, Default)]
pub(super) struct LiveStock {
    link: members::Link,
    /// The member was refused for pulling without a lock, so until this time the others' lists leave it out and they
    /// take its queues. It may then ask for nothing more, so the exclusion has to end by time.
    shut_out_until: Steady,
    /// The client may have had its queues before in tenures that this record has not seen, such as under an earlier
    /// leader.
    has_unseen_past: bool,
    /// Until this time an unlock may be a delayed one from a tenure that this record has not seen.
    unlocks_doubted_until: Steady,
    spoke_at: Steady,
    /// Once its orderly listener has given a message up: how many uncommitted messages of a queue it may have.
    pace: Option<usize>,
    drops: dropping::Drops,
    tenures: FxHashMap<QueueId, locks::Tenure>,
    seeks: FxHashMap<QueueId, seeks::Seeks>,
    /// For a broadcasting member: when it first pulled each topic.
    broadcasts_since: FxHashMap<TopicId, Steady>,
}

/// What the leader remembers of a connection, apart from its members.
#[derive(Default)]
pub(super) struct Connection {
    /// By group: the consumers that were refused, and are let in as soon as they can be.
    applicants: BTreeMap<String, admission::Applicant>,
    pulls: pull_consumers::Pulls,
    /// The last answer about an offset, for each queue that it has not pulled from since.
    looked_up: FxHashMap<QueueId, Offset>,
}

/// Who makes a request, as far as the request itself shows.
#[derive(Debug, Clone, Copy)]
pub struct StockCaller {
    pub address: SocketAddr,
    pub library: Library,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StockQueue {
    pub topic: String,
    pub queue: QueueNumber,
}
