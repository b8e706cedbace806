//! A change, as the log holds it.

use super::{Mirror, values::*};
use crate::{shard, wire::native};

mirrors! {
    struct LaneId for shard::state::lane::LaneId { group: u32, queue: QueueId };
    struct SendNumber for native::SendNumber { producer: u64, epoch: u32, sequence: u64, confirmed: u64 };

    enum Change for shard::Change {
        // Level 1.
        Replicas(replicas: u8),
        Shards(shards: Vec<ShardAddress>),
        Topic { id: u32, config: TopicConfig, at: u64 },
        TopicDeleted(topic: u32),
        Trimmed { queue: QueueId, start: u64, bytes: u64, dropped: u64 },
        Numbered { number: SendNumber, firsts: Vec<(u16, u64)>, at: u64 },
        ProducersForgotten { idle_before: u64 },
        Group { id: u32, config: GroupConfig, parent: Option<u32>, at: u64 },
        GroupDeleted(group: u32),
        Mode { group: u32, ordering: Ordering, model: MessageModel },
        Member { group: u32, id: u64, member: Member },
        MemberGone { group: u32, id: u64, at: u64 },
        Assigned(lane: LaneId, member: u64),
        Counted { group: u32, failed_attempts: u64, expired_leases: u64 },
        Granted(lane: LaneId, lease: Lease),
        Released(lane: LaneId, freely: bool),
        Cursor(lane: LaneId, cursor: u64),
        Key(lane: LaneId, key: u64, open: Option<OpenKey>),
        Again(lane: LaneId, key: u64, offset: u64, wanted: bool),
        Reset(lane: LaneId, cursor: u64),
        Rewound(lane: LaneId, rewound: bool),
        Provisional(lane: LaneId, provisional: bool),
        DeadLettered { group: u32, origin: Option<(QueueId, u64)> },
        Resolved { group: u32, key: Option<u64>, below: u64, count: u64 },

        // Level 2.
        Level(level: u32),
        Filter { group: String, topic: String, filter: GroupFilter },
        Marked(lane: LaneId, mark: Mark),
        InStep(lane: LaneId, member: u64, in_step: bool),
        Lapsed { group: String, client_id: String, lapse: Option<Lapse> },
        RetryDelayed { group: u32, level: u16, offset: u64 },
        Time(time: u64),
        Cut { topic: u32, moves: Vec<(u16, u16)>, at: u64 },
        CutForgotten(topic: u32),
        Listed { topic: u32, queues: u16, at: u64 },
    };
}
