//! How one Raft entry lies in a segment: a header of [`HEADER_BYTES`], then its payload.

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use crate::model::Position;

pub const HEADER_BYTES: usize = 52;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EntryId {
    pub term: u64,
    pub index: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EntryKind {
    /// The payload is records. A new leader's first entry has none.
    Records = 1,
    Membership = 2,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub id: EntryId,
    pub kind: EntryKind,
    pub payload: Bytes,
}

impl Entry {
    /// How far the entry moves the log's end. Equal logs therefore give equal positions on every replica.
    pub fn size(&self) -> u64 {
        (HEADER_BYTES + self.payload.len()) as u64
    }

    /// Where the payload is, given where the entry is.
    pub fn payload_position(position: Position) -> Position {
        position + HEADER_BYTES as u64
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Entry(EntryKind),
    /// No entry, only a record of `synced`. The next entry overwrites it.
    Mark,
    /// No entry: the log goes on in the next segment.
    Continued,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub content: Content,
    pub position: Position,
    pub id: EntryId,
    pub payload_bytes: u32,
    /// The log was synced up to here when the frame was written. A bad frame below it is damage, not a torn write.
    pub synced: Position,
    /// The `chain` of the entry before, or 0 in the first entry after a checkpoint that the broker started from.
    pub previous: u32,
    /// The payload's checksum, continued from `previous`.
    pub chain: u32,
}

fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize()
}

impl Header {
    pub fn of(entry: &Entry, position: Position, synced: Position, previous: u32) -> Self {
        let (payload_bytes, chain) = (entry.payload.len() as u32, checksum(previous, &entry.payload));
        Self { content: Content::Entry(entry.kind), position, id: entry.id, payload_bytes, synced, previous, chain }
    }

    pub fn without_entry(content: Content, position: Position, synced: Position) -> Self {
        Self { content, position, id: EntryId::default(), payload_bytes: 0, synced, previous: 0, chain: 0 }
    }

    pub fn end(&self) -> Position {
        Entry::payload_position(self.position) + u64::from(self.payload_bytes)
    }

    pub fn covers(&self, payload: &[u8]) -> bool {
        payload.len() == self.payload_bytes as usize && checksum(self.previous, payload) == self.chain
    }

    pub fn encode(&self, salt: u32) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_BYTES);
        bytes.put_u64_le(self.position);
        bytes.put_u32_le(match self.content {
            Content::Entry(kind) => kind as u32,
            Content::Mark => 3,
            Content::Continued => 4,
        });
        bytes.put_u32_le(self.payload_bytes);
        bytes.put_u64_le(self.id.term);
        bytes.put_u64_le(self.id.index);
        bytes.put_u64_le(self.synced);
        bytes.put_u32_le(self.previous);
        bytes.put_u32_le(self.chain);
        bytes.put_u32_le(checksum(salt, &bytes));
        bytes
    }

    /// `None` unless `bytes` begin with a whole header that was written for this place.
    pub fn decode(bytes: &[u8], position: Position, salt: u32) -> Option<Self> {
        let (mut fields, sum) = bytes.get(..HEADER_BYTES)?.split_at(HEADER_BYTES - 4);
        if !fields.starts_with(&position.to_le_bytes()) || checksum(salt, fields).to_le_bytes() != sum {
            return None;
        }
        fields.advance(8);
        let content = match fields.get_u32_le() {
            1 => Content::Entry(EntryKind::Records),
            2 => Content::Entry(EntryKind::Membership),
            3 => Content::Mark,
            4 => Content::Continued,
            _ => return None,
        };
        Some(Self {
            content,
            position,
            payload_bytes: fields.get_u32_le(),
            id: EntryId { term: fields.get_u64_le(), index: fields.get_u64_le() },
            synced: fields.get_u64_le(),
            previous: fields.get_u32_le(),
            chain: fields.get_u32_le(),
        })
    }
}
