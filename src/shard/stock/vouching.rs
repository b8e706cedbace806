//! Whether giving a message up shows that the messages before it were handled.
//!
//! An orderly listener commits every few seconds, so it mostly gives a message up with earlier ones uncommitted. They have
//! been handled, unless they are in the same batch and the request to give one of them up has failed. So they count as
//! handled only if no such request can have failed. Otherwise the client must commit them first.

use std::net::SocketAddr;

use super::reader::Window;
use crate::{
    model::{Offset, RefusalKind::Busy},
    shard::{Result, Turn, group::MemberId, lane::LaneId, progress::Allowance},
};

/// How a request to give a message up has come.
#[derive(Debug, Clone, Copy)]
pub(super) struct Origin {
    pub address: SocketAddr,
    /// Whether it names the present lease. One that does not may come from a listener that has outlived its tenure.
    pub names_lease: bool,
}

impl Turn<'_> {
    /// Comes before a holder is given the messages past its `window`.
    pub(super) fn note_delivery_route(&mut self, id: LaneId, address: SocketAddr, window: Window) {
        self.live.connections.entry(address).or_default().unbroken_from.entry(id).or_insert(window.next);
    }

    /// After a refusal the client goes on to give up the rest of its batch.
    pub(super) fn noting_refusal(&mut self, address: SocketAddr, answer: Result<()>) -> Result<()> {
        if let (Err(_), Some(connection)) = (&answer, self.live.connections.get_mut(&address)) {
            connection.unbroken_from.clear();
        }
        answer
    }

    /// Refuses to give up the message at `offset` while an earlier one may have failed too, and asks the holder for a commit.
    pub(super) fn check_predecessors(
        &mut self,
        id: LaneId,
        holder: MemberId,
        offset: Offset,
        origin: Origin,
    ) -> Result<()> {
        let progress = self.resume_at(id);
        let picked = self.pick_deliverable(id, progress, self.state.filter_of(id), Allowance::ONE)?;
        let first = picked.messages.first().map_or(picked.next, |(first, _)| *first);
        // Once a commit shows that the present listener runs, an earlier one has ended.
        let is_present_listener = origin.names_lease
            || self.is_first_tenure(id, holder)
            || self.reader(id, holder).window().is_some_and(|window| window.from < progress);
        // Java sends the request to any shard, and this one does not hear of it if another fails to pass it on.
        let connection = self.live.connections.get(&origin.address).filter(|_| self.state.shards.len() <= 1);
        let unbroken_from = connection.and_then(|connection| connection.unbroken_from.get(&id));
        if first >= offset || (is_present_listener && unbroken_from.is_some_and(|from| *from <= first)) {
            return Ok(());
        }
        if !std::mem::replace(&mut self.tenure(id, holder).owes_commit, true) {
            self.change_terms(id.group);
        }
        self.effects.awaits_progress = Some(id.group);
        Err(Busy.because("this consumer must first commit the messages before the one that it gives up"))
    }
}
