use std::ops::RangeInclusive;

use super::{Millis, Offset, Position, QueueId, SlotNumber};

/// In an elastic topic, the bits above these hold a message's slot, counted from 1.
const HASH_BITS: u32 = 53;
const HASH_MASK: u64 = (1 << HASH_BITS) - 1;

/// The hash by which a key is indexed and leased.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

impl KeyId {
    /// The id of every message without a key, unless its topic is elastic. It is also the lowest id.
    pub const NONE: Self = Self(0);

    /// Where a group keeps no order, each message is tracked under an id of its own, whatever its key.
    pub fn of_offset(offset: Offset) -> Self {
        Self(offset + 1)
    }

    /// The inverse of [`Self::of_offset`].
    pub fn offset(self) -> Offset {
        self.0 - 1
    }

    /// The id that this key has in a slot of an elastic topic. That of [`Self::NONE`] stands for the whole slot.
    pub fn in_slot(self, slot: SlotNumber) -> Self {
        Self((u64::from(slot) + 1) << HASH_BITS | self.without_slot().0)
    }

    /// What a key's ids have in common, in any topic and slot.
    pub fn without_slot(self) -> Self {
        Self(self.0 & HASH_MASK)
    }

    /// It means something only for an id from [`Self::in_slot`].
    pub fn slot(self) -> Option<SlotNumber> {
        ((self.0 >> HASH_BITS) as SlotNumber).checked_sub(1)
    }

    /// The slot that this id stands for, if it is that of a slot's messages without a key.
    pub fn whole_slot(self) -> Option<SlotNumber> {
        self.slot().filter(|_| self.without_slot() == Self::NONE)
    }

    /// Whether it selects `other`. [`Self::NONE`] selects the messages without a key in every slot.
    pub fn covers(self, other: Self) -> bool {
        self == other || (self == Self::NONE && other.whole_slot().is_some())
    }

    pub fn all_in_slot(slot: SlotNumber) -> RangeInclusive<Self> {
        Self::NONE.in_slot(slot)..=Self(HASH_MASK).in_slot(slot)
    }

    /// Whether messages with these ids must keep their order.
    pub fn is_ordered_with(self, other: Self) -> bool {
        self == other || (self.slot() == other.slot() && self.whole_slot().or(other.whole_slot()).is_some())
    }
}

pub fn key_id(key: &[u8]) -> KeyId {
    if key.is_empty() { KeyId::NONE } else { KeyId(xxhash_rust::xxh3::xxh3_64(key).max(1)) }
}

/// The key of a message that is ordered against no other. It follows from the offset, so it can be recognised.
pub fn lone_key(offset: Offset) -> KeyId {
    KeyId(xxhash_rust::xxh3::xxh3_64_with_seed(&offset.to_le_bytes(), 1).max(1))
}

/// What the leader decides about a message before it logs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub queue: QueueId,
    pub offset: Offset,
    pub traits: Traits,
}

/// All that the rules need to know of a message without reading it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traits {
    pub stored_at: Millis,
    pub key: KeyId,
    pub tag: u32,
    /// Recognises a resend. 0 for a message that is not matched that way.
    pub fingerprint: u64,
}

/// One message in its queue's index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct IndexEntry {
    pub position: Position,
    /// The record's bytes in the log. 0 marks a gap that retention left.
    pub size: u32,
    pub traits: Traits,
}

impl IndexEntry {
    pub fn is_gap(&self) -> bool {
        self.size == 0
    }
}
