//! The stored values that changes and checkpoints share.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    ops::Range,
};

use serde::{Deserialize, Serialize};

use super::Mirror;
use crate::{
    model,
    shard::{
        state::{filter, group, history, lane},
        stock,
    },
};

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueId {
    topic: u32,
    number: u16,
}

impl Mirror<model::QueueId> for QueueId {
    fn of(id: &model::QueueId) -> Self {
        Self { topic: id.topic.0, number: id.number }
    }

    fn restore(self) -> model::QueueId {
        model::QueueId { topic: model::TopicId(self.topic), number: self.number }
    }
}

impl Mirror<model::Placement> for Vec<Span> {
    fn of(placement: &model::Placement) -> Self {
        Mirror::of(&placement.0)
    }

    fn restore(self) -> model::Placement {
        model::Placement(self.restore())
    }
}

/// Each tag with its hash.
#[derive(Serialize, Deserialize)]
pub struct TagFilter {
    tags: Vec<(u32, String)>,
}

impl Mirror<model::TagFilter> for TagFilter {
    fn of(filter: &model::TagFilter) -> Self {
        Self { tags: filter.tags().map(|tag| (model::tag_hash(tag.as_bytes()), tag.into())).collect() }
    }

    fn restore(self) -> model::TagFilter {
        self.tags.iter().map(|(_, tag)| tag.as_str()).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Stock {
    client_id: String,
    present: bool,
    orderly: bool,
    broadcasting: bool,
    start: Option<Start>,
    /// Level 1 requires this field. It is written as false and not read.
    must_drop: bool,
    #[serde(default = "unknown_library")]
    library: Library,
}

fn unknown_library() -> Library {
    Mirror::of(&stock::Library::default())
}

impl Mirror<stock::Stock> for Stock {
    fn of(stock: &stock::Stock) -> Self {
        let stock::Stock { ref client_id, present, orderly, broadcasting, ref start, ref library } = *stock;
        let (client_id, start, library) = (client_id.clone(), Mirror::of(start), Mirror::of(library));
        Self { client_id, present, orderly, broadcasting, start, must_drop: false, library }
    }

    fn restore(self) -> stock::Stock {
        let Self { client_id, present, orderly, broadcasting, start, library, .. } = self;
        stock::Stock { client_id, present, orderly, broadcasting, start: start.restore(), library: library.restore() }
    }
}

// Level 1.
mirrors! {
    struct ShardAddress for model::ShardAddress { address: String, zone: Option<String> };
    struct Span for model::Span { shard: u16, #[serde(rename = "queues")] slots: u16 };
    enum KeyHash for model::KeyHash { JavaString, JavaLong, Fnv1a, Md5 };
    enum WhenFull for model::WhenFull { Refuse, DropOldest };
    struct Quota for model::Quota { bytes: u64, when_full: WhenFull };
    struct TopicConfig for model::TopicConfig {
        name: String,
        placement: Vec<Span>,
        key_hash: KeyHash,
        retention: u64,
        quota: Option<Quota>,
        owner: Option<String>,
        // Level 2.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        elastic: Option<Elastic>,
    };

    enum Ordering for model::Ordering { Queue, Key, None };
    enum MessageModel for model::MessageModel { Clustering, Broadcasting };
    enum Strategy for model::Strategy { Sticky, Average, Circle };
    enum OnExhausted for model::OnExhausted { ParkKey, DeadLetter, Block };
    enum Start for model::Start { Earliest, Latest, Time(time: u64), Offset(offset: u64) };
    struct RetryPolicy for model::RetryPolicy {
        max_retries: u32,
        initial_backoff: u64,
        max_backoff: u64,
        on_exhausted: OnExhausted,
    };
    struct GroupConfig for model::GroupConfig {
        name: String,
        declared: bool,
        topics: Vec<String>,
        ordering: Ordering,
        message_model: MessageModel,
        start_from: Option<Start>,
        strategy: Strategy,
        lease: u64,
        handler_timeout: Option<u64>,
        retry: RetryPolicy,
        paused: bool,
        owner: Option<String>,
    };

    enum Language for model::Language {
        #[serde(rename = "JAVA")] Java,
        #[serde(rename = "CPP")] Cpp,
        #[serde(rename = "GO")] Go,
        #[serde(rename = "OTHER")] Other,
    };
    struct Library for stock::Library { language: Language, version: i32, pulls: bool };
    enum Role for group::Role {
        #[serde(rename = "Resident")]
        Session { instance: u64, attempt: u64, #[serde(default)] revoked: Vec<(u64, u64)> },
        #[serde(rename = "Visitor")]
        Pop { renews: bool },
        Stock(stock: Stock),
    };
    struct Member for group::Member {
        name: String,
        role: Role,
        address: SocketAddr,
        subscriptions: BTreeMap<String, TagFilter>,
        lease: u64,
    };

    struct Lease for lane::Lease { member: u64, token: u64 };
    struct Out for lane::Out {
        member: u64,
        token: u64,
        offset: u64,
        #[serde(rename = "visit")]
        pop: Option<(u64, u64)>,
    };
    // `Behind` occurs only in an elastic topic, and so from level 2.
    enum Hold for lane::Hold { Ready, Out(out: Out), Backoff(until: u64), Exhausted, Parked, Redriven, Behind };
    struct Failure for lane::Failure { offset: u64, attempts: u32, crashes: u32, error: String, since: u64 };
    struct OpenKey for lane::OpenKey { from: u64, pending: u64, hold: Hold, failure: Option<Box<Failure>> };
}

// Level 2.
mirrors! {
    enum GroupFilter for filter::GroupFilter { Proposed(filter: TagFilter), Accepted(filter: TagFilter) };
    enum Fate for history::Fate { Offered(filter: TagFilter), BeforeStart, Reset, Seek, Discarded, Unrecorded };
    struct Mark for history::Mark { offsets: Range<u64>, key: Option<u64>, fate: Fate };
    struct Lapse for stock::Lapse { host: IpAddr, at: u64 };
    struct Elastic for model::Elastic { queues: u16, balance: bool, ignored_groups: Vec<String> };
}
