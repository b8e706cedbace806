//! Looking into a data folder that no broker is using, and mending what can be mended there.

use std::{ops::Range, sync::Arc};

use super::{
    Checkpoint, Damage, Disk, Error, Liveness, Result, Store, checkpoint, disk,
    pack::Extent,
    record::{self, Record},
    recovery::{self, Leftover},
    segments,
};
use crate::model::{IndexEntry, Message, Offset, Position, Properties, QueueId, Stamp};

/// Marks the stand-in for a message that was lost to damage.
const LOST: &str = "ORDERLY_LOST";

#[derive(Debug)]
pub enum Finding {
    /// The last write was cut short. It was never acknowledged, and the next start sets it aside.
    TornTail,
    /// The log can rebuild it.
    Index(QueueId, Range<Offset>),
    /// A message that is still needed cannot be read.
    Message { queue: QueueId, offset: Offset, entry: IndexEntry, error: Error },
    /// Entries after the checkpoint cannot be read, and so neither can any after them.
    Tail(Error),
}

impl Finding {
    pub fn loses_data(&self) -> bool {
        matches!(self, Self::Message { .. } | Self::Tail(_))
    }
}

impl Store {
    /// Opens a folder without recovering it. Only the methods of this module may be used then.
    pub fn inspect(disk: Arc<dyn Disk>) -> Result<(Self, Checkpoint)> {
        let store = Self::unloaded(disk, u64::MAX);
        segments::list(&*store.disk)?.into_iter().for_each(|part| store.segments.add(part));
        let (checkpoint, level) = Checkpoint::load(&*store.disk)?;
        *store.level.lock() = level;
        Ok((store, checkpoint))
    }

    /// Checks the log's tail, and reads every message that is still needed. Changes nothing.
    /// `progress` is called with the bytes of each stretch that was read.
    pub fn verify<L: Liveness>(
        &self,
        checkpoint: &Checkpoint,
        pins: impl FnOnce() -> L,
        progress: impl Fn(u64),
    ) -> Result<Vec<Finding>> {
        let survey = recovery::survey(&*self.disk, &self.segments.parts(), checkpoint)?;
        let mut findings = Vec::from_iter(match survey.leftover {
            Leftover::Nothing => None,
            Leftover::Torn => Some(Finding::TornTail),
            Leftover::Damage => Some(Finding::Tail(survey.damage())),
        });
        let missing = self.index.load(&checkpoint.queues, &[])?;
        let pins = pins();
        for extent in &checkpoint.queues {
            let mut end = missing
                .iter()
                .find(|(queue, _)| *queue == extent.queue)
                .map_or(extent.end, |(_, offsets)| offsets.start);
            for first in (extent.floor..end).step_by(256) {
                let entries = match self.entries(extent.queue, first..end.min(first + 256), extent.start) {
                    Err(Error::Damaged { what: Some(Damage::Index(..)), .. }) => {
                        end = first;
                        break;
                    }
                    entries => entries?,
                };
                progress(entries.iter().map(|entry| u64::from(entry.size)).sum());
                let is_needed = |(offset, entry): &(Offset, IndexEntry)| {
                    !entry.is_gap() && super::reclaim::is_live(extent, &pins, *offset, entry)
                };
                for (offset, entry) in (first..).zip(entries).filter(is_needed) {
                    let error = self.messages(extent.queue, &[(offset, entry)]).err();
                    findings.extend(error.map(|error| Finding::Message { queue: extent.queue, offset, entry, error }));
                }
            }
            findings.extend((end < extent.end).then_some(Finding::Index(extent.queue, end..extent.end)));
        }
        Ok(findings)
    }

    /// Visits every sound record in the log, also those that retention has let go. Returns the stretches that are not sound.
    pub fn dump(&self, visit: impl FnMut(Position, &Record<'_>, &[u8]) -> Result<()>) -> Result<Vec<Range<Position>>> {
        Ok(self.segments.scan_records(0..Position::MAX, usize::MAX, visit)?.damaged)
    }

    /// Writes a stand-in over a damaged message, so that its queue can go on and the loss stays visible.
    /// The stand-in has the property `ORDERLY_LOST` and a body of zeros.
    pub fn replace_lost(&self, queue: QueueId, offset: Offset, entry: &IndexEntry) -> Result<()> {
        let room = entry.size as usize - record::MESSAGE_HEADER_BYTES;
        let properties = Some(Properties::default().with(&[(LOST, "1")]))
            .filter(|mark| mark.encoded().len() <= room)
            .unwrap_or_default();
        let message =
            Message { body: vec![0; room - properties.encoded().len()].into(), properties, ..Message::default() };
        let mut records = Vec::new();
        record::put_message(&mut records, &Stamp { queue, offset, traits: entry.traits }, &message);
        self.heal(&[Extent { position: entry.position, records: records.into() }])
    }

    /// Removes a checkpoint that cannot be read, if the whole log is still there to rebuild it from.
    pub fn discard_checkpoint(disk: &dyn Disk) -> Result<()> {
        let parts = segments::list(disk)?;
        let whole = recovery::survey(disk, &parts, &Checkpoint::default())
            .is_ok_and(|survey| survey.leftover != Leftover::Damage);
        if !whole {
            return Err(Error::damaged(
                checkpoint::FILE,
                "it cannot be read, and the log no longer reaches back far enough to rebuild it",
            ));
        }
        disk::remove(disk, checkpoint::FILE)?;
        disk::sync_folder(disk, ".")
    }
}
