//! Every size and count past which a request is refused. `docs/limits.md` lists them for users.

use super::Millis;

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// One Remoting frame. Stock Java clients refuse larger ones too.
pub const FRAME_BYTES: usize = 16 * MIB;
/// A frame's header, which may hold a message's properties with JSON escapes.
pub const HEADER_BYTES: usize = 256 * KIB;
/// The body of a stock request that is not a send.
pub const JSON_BYTES: usize = 2 * MIB;
pub const BODY_BYTES: usize = 4 * MIB;
/// All properties of a message. Stock clients read at most 32,767 bytes, and a dead letter gains some.
pub const PROPERTIES_BYTES: usize = 30_000;
pub const KEY_BYTES: usize = KIB;
/// Messages in one send, one receive or one settle.
pub const BATCH_MESSAGES: usize = 16_384;
/// All messages of one send.
pub const SEND_BYTES: usize = 8 * MIB;
/// Message bytes in one reply, unless its first message alone is larger.
pub const REPLY_BYTES: usize = 4 * MIB;
/// Messages in one gRPC or HTTP send, receive or settle.
pub const CALL_MESSAGES: usize = 1024;
/// One HTTP request, or one gRPC send.
pub const CALL_BYTES: usize = 8 * MIB;
/// Any other gRPC request. A request up to this size is never refused for lack of memory.
pub const SMALL_CALL_BYTES: usize = 64 * KIB;
/// All larger requests that are under way on the gRPC port, and likewise on the HTTP port.
pub const CALL_BYTES_IN_FLIGHT: usize = 32 * MIB;
/// Messages that one gRPC or HTTP/2 connection has been answered with and has not read. Past it, a receive is refused.
pub const UNREAD_BYTES: usize = 16 * MIB;
/// A handler's error text is cut to this length.
pub const ERROR_BYTES: usize = 256;

/// Stock clients read a topic's length as one signed byte.
pub const TOPIC_NAME_BYTES: usize = 127;
/// Leaves room for the `%RETRY%` prefix.
pub const GROUP_NAME_BYTES: usize = 120;
pub const MEMBER_NAME_BYTES: usize = 255;
pub const FILTER_TAGS: usize = 256;
pub const FILTER_BYTES: usize = 32 * KIB;

pub const SHARDS: usize = 256;
pub const REPLICAS: usize = 7;
pub const TOPICS: usize = 20_000;
pub const QUEUES_PER_TOPIC: usize = 1024;
pub const SLOTS_PER_TOPIC: usize = 1024;
/// Moves of a topic's slots on one shard whose earlier messages are still stored. At the limit the next one waits.
pub const CUTS: usize = 256;
pub const IGNORED_GROUPS: usize = 64;
pub const GROUPS: usize = 10_000;
pub const MEMBERS_PER_GROUP: usize = 5_000;
pub const TOPICS_PER_GROUP: usize = 1024;
/// The queues that one request resets, unless it names a topic.
pub const RESET_QUEUES: usize = 8_192;
/// Pairs of group and topic that have had a tag filter, per shard.
pub const FILTERS: usize = 100_000;
/// Stock clients that a shard remembers as having lost a lock. Past it the oldest is forgotten.
pub const LAPSES: usize = 10_000;
/// Keys of one queue that one group has begun and not finished. At the limit no further key begins.
pub const OPEN_KEYS: usize = 32_768;
/// Parked keys of one queue in one group. At the limit the next exhausted message blocks the queue.
pub const PARKED_KEYS: usize = 10_000;
/// Producers that number their sends, per shard and topic in use.
pub const PRODUCERS: usize = 100_000;
/// Numbered sends that one producer may have unconfirmed.
pub const UNCONFIRMED_SENDS: usize = 8;

pub const CONNECTIONS: usize = 20_000;
/// Long polls waiting on one connection.
pub const POLLS_PER_CONNECTION: usize = 20_000;
pub const POLL_WAIT: Millis = 60_000;
pub const LEASE_MIN: Millis = 1_000;
pub const LEASE_MAX: Millis = 600_000;
/// The longest that one delivery can be held, or one retry put off.
pub const HOLD_MAX: Millis = 24 * 3_600_000;
/// The longest that a producer may go on resending. The broker remembers its numbering for twice as long.
pub const SEND_TIMEOUT_MAX: Millis = 900_000;
pub const DELAY_MAX: Millis = 72 * 3_600_000;
pub const DELAY_LEVELS: usize = 32;
