//! What stays the same throughout a seed.

use std::time::Duration;

use orderlymq::model::{
    Elastic, GroupConfig, Millis, Ordering, Placement, QueueNumber, RetryPolicy, ShardNumber, SlotNumber, Span,
    TopicConfig,
};

use crate::{
    chance::{any, one_in},
    seeds::Flaw,
    stock::Kind,
};

/// The topic of the Rust clients, and their group.
pub const ORDERS: &str = "orders";
pub const BILLING: &str = "billing";
/// The topic of the stock clients, and their group.
pub const PARCELS: &str = "parcels";
pub const SHIPPING: &str = "shipping";
pub const SLOTS_PER_SHARD: SlotNumber = 3;

#[derive(Debug)]
pub struct Plan {
    pub shards: usize,
    /// How many replicas found each shard, and how many it can grow to.
    pub replicas: u8,
    pub seats: u8,
    /// Hosts hear from each other only between steps, so this is also the least latency.
    pub step: Duration,
    pub max_latency: Duration,
    pub sync_time: Duration,
    pub segment_bytes: u64,
    /// Whether replicas begin held at the first feature level. A restart may let one go.
    pub holds_level: bool,
    /// Whether the checked topics have slots, and their queues change.
    pub is_elastic: bool,
    pub memory: u64,
    pub ordering: Ordering,
    pub lease: Millis,
    pub retention: Millis,
    /// Whether a consumer of the kind that gRPC and HTTP have shares the work with the Rust ones.
    pub has_worker: bool,
    /// Whether the Rust clients can dial only the shards' stable addresses, so that followers relay for them.
    pub is_outside: bool,
    /// Empty for a run without stock clients.
    pub stock_kinds: Vec<Kind>,
    /// The stock listeners' own.
    pub retry_limit: Option<u32>,
    pub flaw: Option<Flaw>,
}

impl Plan {
    pub fn draw(flaw: Option<Flaw>) -> Self {
        use Kind::*;
        let shards = if one_in(5) { 2 } else { 1 };
        let (replicas, seats) =
            any(&[(3, 3), (3, 3), (3, 3), (3, 3), (1, 3), (3, 5), (5, 5)][..if shards == 1 { 7 } else { 5 }]);
        let millis = |choices: &[u64]| Duration::from_millis(any(choices));
        let holds_level = one_in(5);
        Self {
            shards,
            replicas,
            seats,
            step: millis(&[4, 10, 20, 20, 20, 25]),
            max_latency: millis(&[2, 2, 20, 40]),
            sync_time: millis(&[0, 2, 2, 15]),
            segment_bytes: any(&[4 << 10, 16 << 10, 64 << 10]),
            holds_level,
            is_elastic: !holds_level && one_in(2),
            memory: any(&[0, u64::MAX, u64::MAX]),
            ordering: any(&[Ordering::Queue, Ordering::Key]),
            lease: any(&[2_000, 5_000]),
            retention: any(&[3_000, 20_000, TopicConfig::DEFAULT_RETENTION]),
            has_worker: one_in(3),
            is_outside: one_in(3),
            stock_kinds: any::<&[Kind]>(&[&[], &[], &[Java4], &[Java5], &[Go], &[Java4, Java5, Go]]).into(),
            retry_limit: any(&[None, Some(1)]),
            flaw,
        }
    }

    pub fn slots(&self) -> SlotNumber {
        self.shards as QueueNumber * SLOTS_PER_SHARD
    }

    /// A topic with queues on every shard.
    pub fn topic(&self, name: &str) -> TopicConfig {
        let spans = (0..self.shards as ShardNumber).map(|shard| Span { shard, slots: SLOTS_PER_SHARD });
        let config = TopicConfig { placement: Placement(spans.collect()), ..TopicConfig::new(name, 1) };
        if name == PARCELS { config } else { TopicConfig { retention: self.retention, ..config } }
    }

    pub fn resized(&self, name: &str, queues: QueueNumber) -> TopicConfig {
        TopicConfig { elastic: self.is_elastic.then(|| Elastic { queues, ..Elastic::default() }), ..self.topic(name) }
    }

    /// By key, a message soon runs out of attempts and is parked. By queue none does, so that the queue's order is whole.
    pub fn billing(&self) -> GroupConfig {
        let max_retries = if self.ordering == Ordering::Key { 2 } else { 1_000_000 };
        let retry = RetryPolicy { max_retries, initial_backoff: 200, max_backoff: 1_000, ..RetryPolicy::default() };
        GroupConfig { ordering: self.ordering, lease: self.lease, retry, ..GroupConfig::new(BILLING, [ORDERS]) }
    }
}
