use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Disk, EntryId, Result, sealed};
use crate::model::{FIRST_FEATURE_LEVEL, FeatureLevel, Offset, Position, QueueId};

pub(super) const FILE: &str = "checkpoint";

/// Everything that the log up to one entry has produced. The default stands before the first entry.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub last: Option<EntryId>,
    /// Where the next entry begins.
    pub position: Position,
    pub queues: Vec<QueueExtent>,
    /// The shard's state, which the store does not look into.
    pub state: Bytes,
}

/// The offsets that a queue holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueExtent {
    pub queue: QueueId,
    /// Nothing below is kept. From here to `start` only dead letters and parked keys are.
    pub floor: Offset,
    pub start: Offset,
    pub end: Offset,
}

impl Checkpoint {
    /// Also returns the feature level that the file is marked with.
    pub(super) fn load(disk: &dyn Disk) -> Result<(Self, FeatureLevel)> {
        Ok(sealed::load_marked(disk, FILE)?.unwrap_or((Self::default(), FIRST_FEATURE_LEVEL)))
    }

    pub(super) fn save(&self, disk: &dyn Disk, level: FeatureLevel) -> Result<()> {
        sealed::save_marked(disk, FILE, self, level)
    }
}
