use std::{io, ops::Range};

use crate::model::{FEATURE_LEVEL, Offset, Position, QueueId};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step} {file}: {cause}")]
    Io { step: &'static str, file: String, cause: io::Error },
    #[error(
        "{file} in the data folder is damaged: {why}. Run `orderly store verify`, \
         then restore a backup or run `orderly store repair`"
    )]
    Damaged { file: String, why: String, what: Option<Damage> },
    #[error(
        "{file} has format {found}, and this version reads only up to {FEATURE_LEVEL}: the shard's feature level has \
         risen past it. Run a newer version, or restore a backup from before the level rose"
    )]
    Format { file: String, found: u32 },
    #[error("another process is using the data folder {0}; stop it, or choose another folder")]
    InUse(String),
    /// After a failed sync the kernel may have dropped the pages, so a second sync would prove nothing.
    #[error("a sync failed ({0}); check the disk, then restart the broker")]
    SyncFailed(String),
}

/// Damage that a running replica can mend.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Damage {
    Log(Range<Position>),
    Index(QueueId, Offset),
}

impl Error {
    pub(super) fn at(step: &'static str, file: &str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { step, file: file.into(), cause }
    }

    pub fn damaged(file: &str, why: impl Into<String>) -> Self {
        Self::Damaged { file: file.into(), why: why.into(), what: None }
    }

    /// The error without the advice to run `orderly store`.
    pub fn cause(&self) -> String {
        if let Self::Damaged { file, why, .. } = self { format!("{file}: {why}") } else { self.to_string() }
    }

    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}
