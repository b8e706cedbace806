//! Everything that the log holds apart from messages. [`crate::shard::records`] says how it is stored.

use super::{
    filter::GroupFilter,
    group::{GroupId, Member, MemberId},
    history::Mark,
    lane::{LaneId, Lease, OpenKey},
};
use crate::{
    model::{
        FeatureLevel, GroupConfig, KeyId, MessageModel, Millis, Offset, Ordering, QueueId, QueueNumber, SLOTS_LEVEL,
        ShardAddress, SlotNumber, TopicConfig, TopicId,
    },
    shard::stock::Lapse,
    wire::native::SendNumber,
};

#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Replicas(u8),
    Shards(Vec<ShardAddress>),
    Topic {
        id: TopicId,
        config: TopicConfig,
        at: Millis,
    },
    TopicDeleted(TopicId),
    /// Retention or a quota has moved a queue's start. `dropped` counts the messages that the quota took.
    Trimmed {
        queue: QueueId,
        start: Offset,
        bytes: u64,
        dropped: u64,
    },

    /// A numbered send was stored. `firsts` has its first offset in each queue.
    Numbered {
        number: SendNumber,
        firsts: Vec<(QueueNumber, Offset)>,
        at: Millis,
    },
    ProducersForgotten {
        idle_before: Millis,
    },

    /// With a `parent`, the group is one member's own progress in that broadcasting group.
    Group {
        id: GroupId,
        config: GroupConfig,
        parent: Option<GroupId>,
        at: Millis,
    },
    GroupDeleted(GroupId),
    /// A declared ordering and message model take effect.
    Mode {
        group: GroupId,
        ordering: Ordering,
        model: MessageModel,
    },
    Member {
        group: GroupId,
        id: MemberId,
        member: Member,
    },
    MemberGone {
        group: GroupId,
        id: MemberId,
        at: Millis,
    },
    Assigned(LaneId, MemberId),
    Counted {
        group: GroupId,
        failed_attempts: u64,
        expired_leases: u64,
    },

    Granted(LaneId, Lease),
    /// Ends a queue's lease. The flag says that the holder gave it up itself.
    Released(LaneId, bool),
    /// Moves a lane's cursor, and creates the lane if need be.
    Cursor(LaneId, Offset),
    Key(LaneId, KeyId, Option<OpenKey>),
    /// A settled message must be delivered again, or (false) has been.
    Again(LaneId, KeyId, Offset, bool),
    /// Forgets all open keys but those that are out, and marks the lane as rewound.
    Reset(LaneId, Offset),
    Rewound(LaneId, bool),
    Provisional(LaneId, bool),

    /// A copy went to the group's dead-letter topic. An `origin` is kept for a redrive.
    DeadLettered {
        group: GroupId,
        origin: Option<(QueueId, Offset)>,
    },
    /// The `count` pending dead letters below `below`, of one key or of all, are redriven or discarded.
    Resolved {
        group: GroupId,
        key: Option<KeyId>,
        below: Offset,
        count: u64,
    },

    Level(FeatureLevel),
    /// Sets a group's filter for a topic. Both are given by name, since they may not exist on this shard yet.
    Filter {
        group: String,
        topic: String,
        filter: GroupFilter,
    },
    Marked(LaneId, Mark),
    /// A stock member has begun at the lane's progress, so its offsets can be believed, or (false) they no longer can.
    InStep(LaneId, MemberId, bool),
    /// A stock client has lost a lock and may still have that queue's messages, or (`None`) has dropped them.
    Lapsed {
        group: String,
        client_id: String,
        lapse: Option<Lapse>,
    },
    /// A stock consumer's retry waits at this place among the delayed messages.
    RetryDelayed {
        group: GroupId,
        level: QueueNumber,
        offset: Offset,
    },
    /// The shard's present time. It is logged only while the wall clock is behind, since the next leader would
    /// otherwise go back in time.
    Time(Millis),

    /// Slots of an elastic topic go to other queues from here on. Both are counted from this shard's first.
    Cut {
        topic: TopicId,
        moves: Vec<(SlotNumber, QueueNumber)>,
        at: Millis,
    },
    /// No message from before the topic's oldest cut is left.
    CutForgotten(TopicId),
    /// The topic's route names this many queues for reading.
    Listed {
        topic: TopicId,
        queues: QueueNumber,
        at: Millis,
    },
}

impl Change {
    /// The feature level from which it may be logged.
    pub fn level(&self) -> FeatureLevel {
        match self {
            Self::Topic { config, .. } if config.elastic.is_some() => SLOTS_LEVEL,
            Self::Cut { .. } | Self::CutForgotten(_) | Self::Listed { .. } => SLOTS_LEVEL,
            Self::Replicas(_)
            | Self::Shards(_)
            | Self::Topic { .. }
            | Self::TopicDeleted(_)
            | Self::Trimmed { .. }
            | Self::Numbered { .. }
            | Self::ProducersForgotten { .. }
            | Self::Group { .. }
            | Self::GroupDeleted(_)
            | Self::Mode { .. }
            | Self::Member { .. }
            | Self::MemberGone { .. }
            | Self::Assigned(..)
            | Self::Counted { .. }
            | Self::Granted(..)
            | Self::Released(..)
            | Self::Cursor(..)
            | Self::Key(..)
            | Self::Again(..)
            | Self::Reset(..)
            | Self::Rewound(..)
            | Self::Provisional(..)
            | Self::DeadLettered { .. }
            | Self::Resolved { .. } => 1,
            Self::Filter { .. }
            | Self::Marked(..)
            | Self::InStep(..)
            | Self::Lapsed { .. }
            | Self::RetryDelayed { .. }
            | Self::Time(_) => 2,
            Self::Level(level) => *level,
        }
    }

    /// Whether a controller should hear of it at once.
    pub(in crate::shard) fn changes_shape(&self) -> bool {
        matches!(
            self,
            Self::Replicas(_)
                | Self::Shards(_)
                | Self::Topic { .. }
                | Self::TopicDeleted(_)
                | Self::Group { .. }
                | Self::GroupDeleted(_)
                | Self::Mode { .. }
                | Self::Member { .. }
                | Self::MemberGone { .. }
                | Self::Assigned(..)
                | Self::Level(_)
                | Self::Cut { .. }
                | Self::Listed { .. }
        )
    }

    /// Whether it is one of the changes that a group makes as its messages are handled.
    pub(in crate::shard) fn is_progress(&self) -> bool {
        matches!(self, Self::Cursor(..) | Self::Key(..) | Self::Counted { .. })
    }

    /// The group whose waiting consumers it concerns.
    pub(in crate::shard) fn group(&self) -> Option<GroupId> {
        match self {
            Self::Replicas(_)
            | Self::Shards(_)
            | Self::Topic { .. }
            | Self::TopicDeleted(_)
            | Self::Trimmed { .. }
            | Self::Numbered { .. }
            | Self::ProducersForgotten { .. }
            | Self::Level(_)
            | Self::Filter { .. }
            | Self::Marked(..)
            | Self::InStep(..)
            | Self::Lapsed { .. }
            | Self::RetryDelayed { .. }
            | Self::Time(_)
            | Self::Cut { .. }
            | Self::CutForgotten(_)
            | Self::Listed { .. } => None,
            Self::Group { id: group, .. }
            | Self::GroupDeleted(group)
            | Self::Mode { group, .. }
            | Self::Member { group, .. }
            | Self::MemberGone { group, .. }
            | Self::Counted { group, .. }
            | Self::DeadLettered { group, .. }
            | Self::Resolved { group, .. } => Some(*group),
            Self::Assigned(lane, _)
            | Self::Granted(lane, _)
            | Self::Released(lane, _)
            | Self::Cursor(lane, _)
            | Self::Key(lane, ..)
            | Self::Again(lane, ..)
            | Self::Reset(lane, _)
            | Self::Provisional(lane, _)
            | Self::Rewound(lane, _) => Some(lane.group),
        }
    }
}
