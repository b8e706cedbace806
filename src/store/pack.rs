//! A file of live messages that keep their log positions: `header, records, table, u64 end, u32 count, u32 checksum`.
//! The table has `u64 position, u32 size` for each stretch of adjacent records.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::{
    Disk, Error, Result,
    disk::Named,
    file_header::{self, FileHeader, Kind},
};
use crate::model::{Position, limits::MIB};

const ROW_BYTES: u64 = 12;
const FOOTER_BYTES: u64 = 16;

/// Records that are adjacent in the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub position: Position,
    pub records: Bytes,
}

/// Gathers records into extents.
#[derive(Default)]
pub struct Extents {
    stretches: Vec<Range<Position>>,
    records: Vec<u8>,
}

impl Extents {
    pub fn push(&mut self, position: Position, records: &[u8]) {
        let end = position + records.len() as u64;
        match self.stretches.last_mut() {
            Some(last) if last.end == position => last.end = end,
            _ => self.stretches.push(position..end),
        }
        self.records.extend_from_slice(records);
    }

    pub fn finish(self) -> Vec<Extent> {
        let mut records = Bytes::from(self.records);
        let extent = |range: Range<Position>| Extent {
            position: range.start,
            records: records.split_to((range.end - range.start) as usize),
        };
        self.stretches.into_iter().map(extent).collect()
    }
}

pub struct Pack {
    pub file: Named,
    /// The position at which the stretch that this pack stands in for ends.
    pub end: Position,
    /// Each stretch, and its first byte in the file.
    table: Vec<(Range<Position>, u64)>,
}

impl Pack {
    pub fn open(disk: &dyn Disk, name: &str) -> Result<Self> {
        let file = Named::open(disk, name)?;
        FileHeader::decode(name, Kind::Pack, &file.read(0, file_header::BYTES)?)?;
        let bad = || Error::damaged(name, "its table fails its checksum");
        let size = file.size()?;
        let mut footer = &file.read(size - FOOTER_BYTES, FOOTER_BYTES as usize)?[..];
        let (end, rows, checksum) = (footer.get_u64_le(), u64::from(footer.get_u32_le()), footer.get_u32_le());
        let from = size.checked_sub(FOOTER_BYTES + rows * ROW_BYTES).ok_or_else(bad)?;
        let mut bytes = &file.read(from, (size - from - 4) as usize)?[..];
        if crc32fast::hash(bytes) != checksum {
            return Err(bad());
        }
        let mut next = file_header::BYTES as u64;
        let row = |_| {
            let (position, size) = (bytes.get_u64_le(), u64::from(bytes.get_u32_le()));
            next += size;
            (position..position + size, next - size)
        };
        Ok(Self { table: (0..rows).map(row).collect(), file, end })
    }

    /// The byte of the file at which `range` begins, if all of it is here.
    pub fn find(&self, range: &Range<Position>) -> Option<u64> {
        self.stretches(range.clone()).next().filter(|(found, _)| found == range).map(|(_, at)| at)
    }

    /// What is here of `range`, and where in the file.
    pub fn stretches(&self, range: Range<Position>) -> impl Iterator<Item = (Range<Position>, u64)> {
        let first = self.table.partition_point(|(stretch, _)| stretch.end <= range.start);
        self.table[first..].iter().take_while(move |(stretch, _)| stretch.start < range.end).map(
            move |(stretch, at)| {
                let start = stretch.start.max(range.start);
                (start..stretch.end.min(range.end), at + start - stretch.start)
            },
        )
    }
}

pub struct PackWriter {
    file: Named,
    pub base: Position,
    written: u64,
    buffer: Vec<u8>,
    table: Vec<Range<Position>>,
}

impl PackWriter {
    pub fn create(disk: &dyn Disk, temporary: &str, base: Position) -> Result<Self> {
        let buffer = FileHeader::new(Kind::Pack, base).encode();
        Ok(Self { file: Named::create(disk, temporary)?, base, written: 0, buffer, table: Vec::new() })
    }

    pub fn size(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    pub fn push(&mut self, position: Position, records: &[u8]) -> Result<()> {
        let end = position + records.len() as u64;
        match self.table.last_mut() {
            // A scan reads one stretch at a time, so stretches stay small.
            Some(last) if last.end == position && last.end - last.start < MIB as u64 => last.end = end,
            _ => self.table.push(position..end),
        }
        self.buffer.extend_from_slice(records);
        if self.buffer.len() >= MIB { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write(self.written, &[&self.buffer])?;
        self.written = self.size();
        self.buffer.clear();
        Ok(())
    }

    pub fn finish(mut self, disk: &dyn Disk, name: &str, end: Position) -> Result<()> {
        self.flush()?;
        for stretch in &self.table {
            self.buffer.put_u64_le(stretch.start);
            self.buffer.put_u32_le((stretch.end - stretch.start) as u32);
        }
        self.buffer.put_u64_le(end);
        self.buffer.put_u32_le(self.table.len() as u32);
        self.buffer.put_u32_le(crc32fast::hash(&self.buffer));
        self.flush()?;
        self.file.publish(disk, name).map(drop)
    }
}
