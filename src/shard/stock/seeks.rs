//! Pull consumers, which choose their own offsets. Where no order is kept, a seek with a commit moves the group's progress.

use std::net::SocketAddr;

use super::{Library, Pull, Reader, StockCaller, StockConsumer, StockQueue, admission::TOOLS_GROUP, reader::Window};
use crate::{
    model::{Language, MessageModel, Offset, Refusal, Start, TagFilter, names},
    shard::{
        Change, Result, Turn,
        group::{GroupId, MemberId},
        history::Fate,
        lane::LaneId,
    },
};

/// What one pull consumer has done in one queue.
#[derive(Debug, Clone, Copy)]
pub(super) struct Seeks {
    committed: Option<Offset>,
    /// Its offsets may be from before a reset, or from a deleted topic. They are no seek until it looks an offset up.
    doubted: bool,
}

impl Turn<'_> {
    pub(super) fn seeks(&self, id: LaneId, member: MemberId) -> bool {
        let (group, stock) = (&self.state.groups[&id.group], self.stock_of(id.group, member));
        stock.library.pulls
            && !stock.orderly
            && !group.keeps_order()
            && group.lanes.get(&id.queue).is_none_or(|lane| lane.lease.is_none())
    }

    fn seeks_in(&mut self, id: LaneId, member: MemberId) -> &mut Seeks {
        let group = &self.state.groups[&id.group];
        let doubted = group.lost_a_topic && self.state.topics[&id.queue.topic].created_at >= group.created_at;
        self.live_stock(id.group, member).seeks.entry(id.queue).or_insert(Seeks { committed: None, doubted })
    }

    pub(super) fn doubt_seeks(&mut self, id: LaneId, member: MemberId) {
        self.seeks_in(id, member).doubted = true;
    }

    /// The member that makes a pull. A lite pull consumer's pull is its subscription, and makes it a member.
    pub(super) fn puller(&mut self, pull: &Pull, caller: StockCaller) -> Result<Option<(GroupId, MemberId)>> {
        let known = self.caller(&pull.group, &pull.from, caller.address);
        let known = known.filter(|&known| !self.is_guess(known, caller) || self.could_pull(known, pull, caller));
        let subscribes = known.map_or(pull.lite, |(group, member)| self.stock_of(group, member).library.pulls);
        match &pull.filter {
            Some(filter) if subscribes => self.subscribe(known, &pull.group, &pull.from, Some(filter), caller),
            _ => Ok(known),
        }
    }

    /// Whether a listener is known only by the caller's host.
    fn is_guess(&self, (group, member): (GroupId, MemberId), caller: StockCaller) -> bool {
        self.state.groups[&group].members[&member].address != caller.address
            && !self.stock_of(group, member).library.pulls
    }

    /// Whether a pull is one with which a listener would go on.
    fn could_pull(&self, (group, member): (GroupId, MemberId), pull: &Pull, caller: StockCaller) -> bool {
        let Ok(Some(queue)) = self.existing_queue(&pull.from) else { return false };
        let (id, library) = (LaneId { group, queue }, self.stock_of(group, member).library);
        // Java's and Go's listeners leave the filter out.
        let is_tool = pull.filter.is_some() && matches!(library.language, Language::Java | Language::Go);
        (library.language, library.version) == (caller.library.language, caller.library.version)
            && !is_tool
            && self.reader(id, member).window().is_some()
            && pull.offset >= self.stock_resume_at(id)
    }

    /// The member that makes a commit. Any pull consumer becomes one by committing. A wrong guess would lose messages, so
    /// a listener's commits count only once it has named itself on its connection.
    pub(super) fn committer(
        &mut self,
        group: &str,
        queue: &StockQueue,
        caller: StockCaller,
    ) -> Result<Option<(GroupId, MemberId)>> {
        let known = self.caller(group, queue, caller.address).filter(|known| !self.is_guess(*known, caller));
        let said_so = || self.live.connections.get(&caller.address).is_some_and(|found| found.pulling.contains(group));
        if known.map_or_else(
            || caller.library.pulls || said_so(),
            |(group, member)| self.stock_of(group, member).library.pulls,
        ) {
            self.check_admitted(group, caller.address)?;
            return self.subscribe(known, group, queue, None, caller);
        }
        Ok(known)
    }

    fn subscribe(
        &mut self,
        known: Option<(GroupId, MemberId)>,
        name: &str,
        queue: &StockQueue,
        filter: Option<&TagFilter>,
        caller: StockCaller,
    ) -> Result<Option<(GroupId, MemberId)>> {
        let is_current = |&(group, member): &(GroupId, MemberId)| {
            let (found, stock) = (&self.state.groups[&group].members[&member], self.stock_of(group, member));
            (stock.present || !stock.client_id.is_empty())
                && found.subscriptions.get(&queue.topic).is_some_and(|own| filter.is_none_or(|filter| filter == own))
        };
        if name == TOOLS_GROUP || names::retry_group(&queue.topic).is_some() || known.as_ref().is_some_and(is_current) {
            return Ok(known);
        }
        names::check_group(name)?;
        self.state.route(&queue.topic)?;
        self.existing_queue(queue)?;
        let claimed = self.claim_at(name, caller.address).or(known.map(|(group, member)| self.claim_of(group, member)));
        let mut consumer = claimed.unwrap_or_else(|| StockConsumer {
            group: name.into(),
            client_id: String::new(),
            broadcasting: self
                .state
                .group_id(name)
                .is_ok_and(|id| self.state.groups[&id].model == MessageModel::Broadcasting),
            start: None,
            caller: StockCaller { library: Library { pulls: true, ..caller.library }, ..caller },
            subscriptions: Default::default(),
        });
        consumer.caller.address = caller.address;
        consumer
            .subscriptions
            .insert(queue.topic.clone(), filter.unwrap_or(self.state.filter(name, &queue.topic)).clone());
        Refusal::past_limit("topics in a group", consumer.subscriptions.len(), crate::model::limits::TOPICS_PER_GROUP)?;
        self.apply_for(consumer, self.now.steady)?;
        Ok(self.stock_member(name, caller.address))
    }

    /// Whether the member may go where it likes in a lane, which is begun at `offset` if the start was left to it.
    fn takes_its_word(&mut self, id: LaneId, member: MemberId, offset: Offset, address: SocketAddr) -> Result<bool> {
        let looked_up = self.take_look_up(address, id.queue).is_some();
        let seeks = self.seeks_in(id, member);
        seeks.doubted &= !looked_up;
        let trusted = !seeks.doubted;
        self.begin_for(id, member)?;
        self.fix_start(id, offset, Some(offset).filter(|_| trusted && offset <= self.log.end(id.queue)))?;
        Ok(trusted)
    }

    /// The window that a pull consumer's pull extends, or where it must go instead.
    pub(super) fn seek(
        &mut self,
        id: LaneId,
        member: MemberId,
        offset: Offset,
        address: SocketAddr,
    ) -> Result<std::result::Result<Window, Offset>> {
        let trusted = self.takes_its_word(id, member, offset, address)?;
        let (progress, bounds) = (self.stock_resume_at(id), self.bounds(id.queue));
        let window = match self.reader(id, member) {
            Reader::Stale => None,
            Reader::Moved { to, .. } => (trusted || offset == to).then(|| Window::at(offset)),
            Reader::Reading(window) if (window.from..=window.next).contains(&offset) => Some(window),
            Reader::Starting if !trusted && offset > progress => None,
            _ => Some(Window::at(offset)),
        };
        let Some(window) = window else {
            self.doubt_seeks(id, member);
            self.set_reader(id, member, Reader::Moved { to: progress, address });
            return Ok(Err(progress));
        };
        let possible = offset.clamp(bounds.start.min(progress), bounds.end);
        Ok(if possible == offset { Ok(window) } else { Err(possible) })
    }

    pub(super) fn commit_seek(
        &mut self,
        id: LaneId,
        member: MemberId,
        offset: Offset,
        address: SocketAddr,
    ) -> Result<()> {
        if offset > self.log.end(id.queue) {
            return Err(Refusal::invalid(format!("offset {offset} is past the end of queue {}", id.queue.number)));
        }
        let trusted = self.takes_its_word(id, member, offset, address)?;
        let (reader, progress) = (self.reader(id, member), self.stock_resume_at(id));
        let before = self.seeks_in(id, member).committed.replace(offset);
        // Clients repeat their last commit every few seconds.
        if before == Some(offset) || matches!(reader, Reader::Stale | Reader::Moved { .. }) {
            return Ok(());
        }
        if offset < progress {
            // A member that is only behind the others has not gone back.
            if trusted && before.is_none_or(|before| offset < before) {
                self.move_to(id, self.target(id, Start::Offset(offset))?);
                if self.state.lane(id).by_hold.out.is_empty() {
                    self.emit(Change::Rewound(id, false));
                }
                self.set_reader(id, member, if self.state.lane(id).is_rewound() { Reader::Starting } else { reader });
            }
            return Ok(());
        }
        let (given, cursor) = (reader.window().unwrap_or(Window::at(progress)), self.state.lane(id).cursor);
        if trusted {
            self.mark(id, cursor..given.from.min(offset), Fate::Seek);
            self.mark(id, cursor.max(given.next)..offset, Fate::Seek);
            self.settle_through(id, offset)
        } else if given.from <= progress {
            self.settle_through(id, offset.min(given.next))
        } else {
            Ok(())
        }
    }
}
