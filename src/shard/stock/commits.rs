//! Getting a prompt commit from an orderly listener that gives a message up.
//!
//! Giving a message up does not show that the ones before it were handled. They may be in the same batch, and the client
//! goes on with a batch after it has failed to give one of them up. So they must be committed first. A client commits every
//! 5 s and with each pull, so the broker answers its waiting pull, and keeps it from filling its cache and ceasing to pull.

use crate::{
    model::{Offset, RefusalKind::Busy},
    shard::{Result, Turn, group::MemberId, lane::LaneId, progress::Allowance},
};

/// Stock clients stop pulling a queue when they have 1,000 of its messages.
const UNCOMMITTED: Allowance = Allowance { messages: if cfg!(test) { 8 } else { 900 }, bytes: u64::MAX };

/// Whether the broker is after a holder's next commit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CommitWanted {
    #[default]
    No,
    /// It gets no more messages until it commits, and the next tick asks it to.
    Soon,
    /// Its pull is answered without a wait, since the pull after that will bring a commit.
    Now,
}

impl Turn<'_> {
    /// Refuses to give up the message at `offset` while an earlier one is not committed, and asks the holder for a commit.
    pub(super) fn check_predecessors(&mut self, id: LaneId, holder: MemberId, offset: Offset) -> Result<()> {
        self.live_stock(id.group, holder).gives_up = true;
        let picked = self.pick_deliverable(id, self.resume_at(id), self.state.filter_of(id), Allowance::ONE)?;
        if picked.messages.first().map_or(picked.next, |(first, _)| *first) >= offset {
            return Ok(());
        }
        self.ask_for_commit(id, holder);
        self.effects.awaits_progress = Some(id.group);
        Err(Busy.because("this consumer must first commit the messages before the one that it gives up"))
    }

    /// Whether a holder that is known to give messages up must commit before it gets more. Its own offset shows what it
    /// has fetched, since it may not have received all that it was given.
    pub(super) fn is_paced(&mut self, id: LaneId, holder: MemberId, fetched_to: Offset) -> Result<bool> {
        let progress = self.resume_at(id);
        if fetched_to < progress + UNCOMMITTED.messages as Offset || !self.live_stock(id.group, holder).gives_up {
            return Ok(false);
        }
        let picked = self.pick_deliverable(id, progress, self.state.filter_of(id), UNCOMMITTED)?;
        let is_paced = picked.messages.len() == UNCOMMITTED.messages && picked.next <= fetched_to;
        if is_paced {
            self.tenure(id, holder).commit_wanted = CommitWanted::Soon;
        }
        Ok(is_paced)
    }

    pub(super) fn ask_for_commit(&mut self, id: LaneId, holder: MemberId) {
        if std::mem::replace(&mut self.tenure(id, holder).commit_wanted, CommitWanted::Now) != CommitWanted::Now {
            self.change_terms(id.group);
        }
    }
}
