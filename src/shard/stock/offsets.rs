//! Where a stock consumer starts, and what its commits settle.

use std::net::SocketAddr;

use super::{Reader, StockCaller, StockQueue, admission::TOOLS_GROUP};
use crate::{
    model::{Offset, QueueId, RefusalKind::Stale, Start, limits::MIB, names},
    shard::{
        Change, Result, Turn,
        state::{
            group::{GroupId, MemberId},
            history::Fate,
            lane::{LaneId, Phase},
        },
    },
};

/// RocketMQ starts a new group at a queue's first message for as long as that message is in memory. A topic of up to
/// this size counts as being in memory.
const YOUNG_BYTES: u64 = 1024 * MIB as u64;

impl Turn<'_> {
    /// `None` for a retry or dead-letter topic that has not been needed yet.
    pub fn existing_queue(&self, queue: &StockQueue) -> Result<Option<QueueId>> {
        self.state.topic_id(&queue.topic).ok().map(|topic| self.state.queue_in(topic, queue.queue)).transpose()
    }

    /// Notes an answer about an offset. A client that asks is choosing its own start, or is about to seek.
    pub fn stock_looked_up(&mut self, address: SocketAddr, queue: QueueId, offset: Offset) {
        self.live.connections.entry(address).or_default().looked_up.insert(queue, offset);
    }

    pub(super) fn take_look_up(&mut self, address: SocketAddr, queue: QueueId) -> Option<Offset> {
        self.live.connections.get_mut(&address)?.looked_up.remove(&queue)
    }

    /// Whether a new group gets all of a queue, though its client asks for the last offset.
    fn is_young(&self, group: &str, queue: QueueId) -> bool {
        let topic = &self.state.topics[&queue.topic];
        let mut readers = self.state.readers_of(&topic.config.name);
        (self.state.queue(queue).start == 0 && topic.bytes <= YOUNG_BYTES)
            || readers.all(|reader| self.state.groups[&reader].config.name == group)
    }

    /// Whether a queue was added to its topic in the group's lifetime, so that the group must miss none of it.
    fn is_added_later(&self, group: GroupId, queue: QueueId) -> bool {
        let topic = &self.state.topics[&queue.topic];
        let added_at = topic.table.as_ref().map(|table| table.added_at[usize::from(queue.number - topic.first)]);
        added_at.is_some_and(|at| at >= self.state.groups[&group].created_at)
    }

    /// Where a lane that is not begun begins. `None` leaves it to the client.
    fn stock_start(&self, group: &str, queue: QueueId, member: Option<MemberId>) -> Option<Start> {
        let id = self.state.group_id(group).ok();
        let stock = id.zip(member).map(|(id, member)| self.stock_of(id, member));
        let declared = id.and_then(|id| self.state.groups[&id].config.start_from);
        match stock.map(|stock| (stock.start, stock.library.pulls)) {
            _ if self.is_retry_queue(queue) => Some(Start::Earliest),
            _ if declared.is_some() => declared,
            _ if id.is_some_and(|id| self.is_added_later(id, queue)) => Some(Start::Earliest),
            Some((None, false)) => None,
            _ if self.is_young(group, queue) => Some(Start::Earliest),
            _ => stock?.start,
        }
    }

    pub(super) fn begin_for(&mut self, id: LaneId, member: MemberId) -> Result<()> {
        if self.is_begun(id) {
            return Ok(());
        }
        let start = self.stock_start(&self.state.groups[&id.group].config.name, id.queue, Some(member));
        self.begin(id, start)?;
        if start.is_none() {
            self.emit(Change::Provisional(id, true));
        }
        Ok(())
    }

    /// The first pull fixes a start that was left to the client, so that a successor does not choose a later one. Only an
    /// offset that the client has just `looked_up` counts, since any other may be left from a deleted topic or group.
    pub(super) fn fix_start(&mut self, id: LaneId, offset: Offset, looked_up: Option<Offset>) -> Result<()> {
        if self.state.lane(id).phase == Phase::Provisional {
            if looked_up == Some(offset) {
                self.mark(id, self.state.lane(id).cursor..offset, Fate::BeforeStart);
                self.settle_through(id, offset)?;
            }
            self.emit(Change::Provisional(id, false));
        }
        Ok(())
    }

    /// Where a consumer should go on. `None` leaves it to the client's own setting. Anyone may ask. When a member does,
    /// it has dropped what it had of the queue, and is taking it anew.
    pub fn stock_progress(&mut self, name: &str, queue: &StockQueue, address: SocketAddr) -> Result<Option<Offset>> {
        self.state.route(&queue.topic)?;
        let asker = self.stock_member(name, address);
        let Some(queue) = self.existing_queue(queue)? else { return Ok(Some(0)) };
        let lane = self.state.group_id(name).ok().map(|group| LaneId { group, queue });
        let start = || self.stock_start(name, queue, asker.map(|(_, member)| member));
        let answer = match lane {
            Some(id) if self.is_begun(id) => {
                let left_open = self.state.lane(id).phase == Phase::Provisional && start().is_none();
                (!left_open).then(|| self.stock_resume_at(id))
            }
            Some(id) => start().map(|start| self.cursor_or_start(id, Some(start))).transpose()?,
            None => start().map(|start| self.offset_at(queue, start)).transpose()?,
        };
        let Some((id, (_, member))) = lane.zip(asker) else {
            self.pulls_of(address).asked.insert(queue, answer);
            return Ok(answer);
        };
        if self.seeks(id, member) {
            self.note_answer(id, member, answer);
        } else {
            self.begin_tenure(id, member);
        }
        if !self.is_begun(id) {
            return Ok(answer);
        }
        self.start_over(id, member);
        Ok(answer.map(|_| self.stock_resume_at(id)))
    }

    fn start_over(&mut self, id: LaneId, member: MemberId) {
        let reader = self.reader(id, member);
        self.live_stock(id.group, member).drops.excuse(id.queue);
        if !matches!(reader, Reader::Reading(_)) {
            self.set_reader(id, member, Reader::Starting);
            if self.state.lane(id).holder() == Some(member) {
                self.ready_redriven(id);
            }
        }
    }

    /// Settles what the member was given below `offset`. Only a pull consumer's commit can also move the progress past
    /// that, or back.
    pub fn stock_commit(&mut self, name: &str, queue: &StockQueue, offset: Offset, caller: StockCaller) -> Result<()> {
        if name == TOOLS_GROUP {
            return Ok(());
        }
        let Some((group, member)) = self.committer(name, queue, caller)? else {
            self.check_admitted(name, caller.address)?;
            return Err(Stale.because(format!("this consumer is not a member of group {}", names::quoted(name))));
        };
        let Some(id) = self.existing_queue(queue)?.map(|queue| LaneId { group, queue }) else { return Ok(()) };
        if self.stock_of(group, member).broadcasting {
            return Ok(());
        } else if self.seeks(id, member) {
            self.member_lane(group, member, queue)?;
            return self.commit_seek(id, member, offset, caller.address);
        } else if !self.is_begun(id) {
            return Ok(());
        }
        if self.is_ahead(id, member, offset) {
            self.make_stale(id, member);
        }
        let reader = self.reader(id, member);
        if let Some(window) = reader.window() {
            self.settle_given(id, member, offset.min(window.next))?;
            self.log.boundary();
            self.watch_for_stall(id, member)?;
        }
        let is_out_of_step = match self.has_queue(id, member) {
            true => matches!(reader, Reader::Stale | Reader::Recalled { .. }),
            false => self.has_lapsed(group, member),
        };
        if is_out_of_step {
            self.insist_on_drop(id, member);
        }
        Ok(())
    }
}
