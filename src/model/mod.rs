//! The nouns that every other module shares: names, messages, settings and limits. No I/O.

mod config;
mod filter;
mod key_hash;
mod language;
pub mod limits;
mod message;
mod message_id;
pub mod names;
mod outcome;
mod place;
mod placement;
pub mod properties;
mod refusal;
mod stamp;

pub use config::*;
pub use filter::{TagFilter, tag_hash};
pub use key_hash::KeyHash;
pub use language::Language;
pub use message::{Message, Stored};
pub use message_id::MessageId;
pub use outcome::Outcome;
pub use place::Place;
pub use placement::{Placement, Span};
pub use properties::Properties;
pub use refusal::{Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
pub use stamp::{IndexEntry, KeyId, Stamp, Traits, key_id, lone_key};

/// A message's place in its queue, counted from 0.
pub type Offset = u64;
/// A byte's place in a shard's CommitLog. It is the same on every replica and never changes.
pub type Position = u64;
/// A queue's number within its topic. A shard counts its queues from the number of its first slot.
pub type QueueNumber = u16;
/// A slot's number within its topic, counted from 0 across all shards. Producers choose slots, and each slot's messages
/// go to one queue. In a topic that is not [`Elastic`], that is the queue of the same number.
pub type SlotNumber = u16;
/// A shard's number, counted from 0.
pub type ShardNumber = u16;
/// A fencing token. Every grant of a queue or key carries a higher one than the grant before.
pub type Token = u64;
/// A length of time, or a time since the Unix epoch, in milliseconds.
pub type Millis = u64;
/// Says which records a shard may write. It only rises, and only once every replica supports the new one.
pub type FeatureLevel = u32;

/// The highest level that this version supports.
pub const FEATURE_LEVEL: FeatureLevel = 2;
/// The level of a shard that has logged none, and of a version that names none.
pub const FIRST_FEATURE_LEVEL: FeatureLevel = 1;
/// The level from which a shard can hold an [`Elastic`] topic.
pub const SLOTS_LEVEL: FeatureLevel = 2;

/// For serde, where a version of level 1 leaves the field out.
pub(crate) fn first_feature_level() -> FeatureLevel {
    FIRST_FEATURE_LEVEL
}

/// A topic's number within one shard. A topic that is deleted and made again gets a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicId(pub u32);

/// A queue, as its shard knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId {
    pub topic: TopicId,
    pub number: QueueNumber,
}

/// A slot, as its shard knows it.
pub type SlotId = QueueId;

/// The wall clock.
pub fn unix_millis() -> Millis {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as Millis)
}

/// A number above 0 that no other process has. `fastrand` seeds itself from the clock, so two pods could agree.
pub fn random_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()).max(1)
}
