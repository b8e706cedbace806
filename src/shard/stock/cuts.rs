//! Stock consumers at a cut. The broker learns of their progress only by commits, so it asks for those.

use std::net::SocketAddr;

use super::commits::CommitWanted;
use crate::{
    model::{Language, Millis, Offset, QueueId},
    shard::{
        Result, Turn,
        progress::Allowance,
        slots::order::{Held, Wait},
        state::{group::MemberId, lane::LaneId, slots::SlotTable},
    },
};

/// A client that is new to a topic has looked up all its queues this long after its first pull.
const LOOKS_UP_WITHIN: Millis = 10_000;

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

    fn first_queue_of(&self, queue: QueueId) -> QueueId {
        QueueId { number: self.state.topics[&queue.topic].first, ..queue }
    }

    /// Whether a broadcasting client that is not new to a topic asks for the end of a queue that is new to it. It would
    /// miss what the queue has got since its cut.
    ///
    /// A client that is new to the topic looks up the end of every queue, the first too. Java does so before any pull.
    pub(super) fn begins_added_queue(
        &mut self,
        id: LaneId,
        member: MemberId,
        from: SocketAddr,
        offset: Offset,
    ) -> bool {
        let (now, is_java) = (self.now.steady, self.stock_of(id.group, member).library.language == Language::Java);
        let since = self.live_stock(id.group, member).broadcasts_since.get(&id.queue.topic);
        let may_be_old = is_java || since.is_some_and(|since| *since + LOOKS_UP_WITHIN <= now);
        let Some(looked_up) = self.live.connections.get(&from).map(|found| &found.looked_up) else { return false };
        may_be_old
            && self.state.topics[&id.queue.topic].table.as_ref().is_some_and(SlotTable::names_slots)
            && looked_up.get(&id.queue) == Some(&offset)
            && !looked_up.contains_key(&self.first_queue_of(id.queue))
    }

    pub(super) fn note_broadcast_pull(&mut self, id: LaneId, member: MemberId, from: SocketAddr) {
        let (now, first) = (self.now.steady, self.first_queue_of(id.queue));
        self.live_stock(id.group, member).broadcasts_since.entry(id.queue.topic).or_insert(now);
        let Some(connection) = self.live.connections.get_mut(&from) else { return };
        if connection.looked_up.contains_key(&first) {
            connection.looked_up.retain(|queue, _| queue.topic != first.topic);
        }
        connection.looked_up.remove(&id.queue);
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
