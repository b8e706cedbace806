//! Stock consumers at a cut. The broker learns of their progress only by commits, so it asks for those.

use super::commits::CommitWanted;
use crate::shard::{
    Result, Turn,
    progress::Allowance,
    slots::order::{Held, Wait},
    state::{group::MemberId, lane::LaneId, slots::SlotTable},
};

impl Turn<'_> {
    /// Acts on a message that is kept from the holder's pull.
    pub(super) fn keep_waiting(&mut self, id: LaneId, holder: MemberId, held: Held) -> Result<()> {
        let first = self.pick_deliverable(id, self.resume_at(id), self.state.filter_of(id), Allowance::ONE)?;
        let is_first = first.messages.first().is_some_and(|(offset, _)| *offset == held.offset);
        if is_first {
            self.settle_through(id, held.offset)?;
        }
        match held.wait {
            Wait::Queue(queue) if !self.is_begun(LaneId { queue, ..id }) => {
                self.begin_for(LaneId { queue, ..id }, holder)?;
                self.effects.unfinished = true;
            }
            Wait::Key | Wait::Token if !is_first => self.tenure(id, holder).commit_wanted = CommitWanted::Soon,
            // The client has nothing left that it could give up under the old token.
            Wait::Token => {
                self.grant(id, holder);
                self.effects.unfinished = true;
            }
            Wait::Queue(_) | Wait::Key => {}
        }
        self.wait_in_turn(id, held, is_first)
    }

    /// Whether a holder has been given all that comes before a cut, and has yet to commit it.
    pub(super) fn owes_commit_at_cut(&self, id: LaneId, holder: MemberId) -> bool {
        let (topic, cursor) = (&self.state.topics[&id.queue.topic], self.state.lane(id).cursor);
        let passes = |table: &SlotTable, given| {
            let local = id.queue.number - topic.first;
            table.cuts_before(local, cursor) < table.cuts_before(local, given)
        };
        topic.table.as_ref().is_some_and(|table| {
            self.reader(id, holder).window().is_some_and(|window| window.exact && passes(table, window.next))
        })
    }
}
