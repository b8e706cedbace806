//! The first bytes of every file: `"OMQ", kind, u32 format, u64 base, u32 salt, u32 checksum`, little-endian.
//!
//! The format is the lowest feature level that a version must support to use the file.

use bytes::{Buf, BufMut};

use super::{Error, Result};
use crate::model::{FEATURE_LEVEL, FIRST_FEATURE_LEVEL, FeatureLevel};

pub const BYTES: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Segment = b'L',
    Pack = b'P',
    Index = b'I',
    Sealed = b'S',
    Aside = b'A',
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileHeader {
    pub kind: Kind,
    pub format: FeatureLevel,
    /// The first position or offset that the file covers, or a sealed file's length.
    pub base: u64,
    /// Seeds the checksums of a segment's frames, so that no message body can pose as one.
    pub salt: u32,
}

impl FileHeader {
    pub fn new(kind: Kind, base: u64) -> Self {
        Self { kind, format: FIRST_FEATURE_LEVEL, base, salt: 0 }
    }

    pub fn encode(self) -> Vec<u8> {
        let mut bytes = vec![b'O', b'M', b'Q', self.kind as u8];
        bytes.put_u32_le(self.format);
        bytes.put_u64_le(self.base);
        bytes.put_u32_le(self.salt);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    pub fn decode(file: &str, kind: Kind, bytes: &[u8]) -> Result<Self> {
        let bad = || Error::damaged(file, "its header fails its checksum");
        let (mut fields, checksum) = bytes.get(..BYTES).ok_or_else(bad)?.split_at(BYTES - 4);
        if crc32fast::hash(fields).to_le_bytes() != checksum
            || fields.get_u32().to_be_bytes() != [b'O', b'M', b'Q', kind as u8]
        {
            return Err(bad());
        }
        match fields.get_u32_le() {
            format @ FIRST_FEATURE_LEVEL..=FEATURE_LEVEL => {
                Ok(Self { kind, format, base: fields.get_u64_le(), salt: fields.get_u32_le() })
            }
            found => Err(Error::Format { file: file.into(), found }),
        }
    }
}
