//! The state of one stock member in one queue, which decides whether its pulls are served and its commits count.

use std::net::SocketAddr;

use super::commits::CommitWanted;
use crate::{
    model::{Millis, Offset, QueueId},
    shard::{
        Change, Result, SCAN_BUDGET, Steady, Turn,
        progress::Allowance,
        state::{
            group::MemberId,
            lane::{Hold, LaneId, Phase},
        },
    },
};

/// A recalled holder's commits count for this long. After that the lane is rewound, and they are ignored until it
/// starts over.
const RECALL_LIMIT: Millis = 5_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// It has nothing of the queue. It is in step if its first pull is not past the group's progress.
    Starting,
    Reading(Window),
    /// It must drop the queue and gets no more of it, but its commits still count.
    Recalled {
        window: Window,
        since: Steady,
    },
    /// Its pull on this connection was answered with where to go on.
    Moved {
        to: Offset,
        address: SocketAddr,
    },
    /// Its cache and its offset may be wrong, so nothing that it reports counts until it starts over.
    Stale,
}

/// The member has been given every message in `from..next` that was unsettled, wanted and not parked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub from: Offset,
    pub next: Offset,
    /// False if an earlier leader served the member. Until its next pull, `next` is then only the most it can have got.
    pub exact: bool,
}

impl Window {
    pub fn at(offset: Offset) -> Self {
        Self { from: offset, next: offset, exact: true }
    }

    /// Whether a pull from `offset` would leave no gap in it.
    pub fn reaches(self, offset: Offset) -> bool {
        (self.from..=self.next).contains(&offset)
    }
}

impl Reader {
    pub(super) fn window(self) -> Option<Window> {
        match self {
            Self::Reading(window) | Self::Recalled { window, .. } => Some(window),
            Self::Starting | Self::Moved { .. } | Self::Stale => None,
        }
    }
}

impl Turn<'_> {
    pub(super) fn reader(&self, id: LaneId, member: MemberId) -> Reader {
        let lane = self.state.lane(id);
        lane.live.readers.get(&member).copied().unwrap_or_else(|| {
            if lane.in_step.contains(&member) {
                Reader::Reading(Window { from: 0, next: self.inherited_end(id.queue), exact: false })
            } else if lane.is_rewound() {
                Reader::Stale
            } else {
                Reader::Starting
            }
        })
    }

    /// A queue's end when this leader took over. Earlier leaders can have delivered only the messages below it.
    fn inherited_end(&self, queue: QueueId) -> Offset {
        let topic = self.live.inherited_topics.get(&queue.topic);
        topic.and_then(|topic| topic.queues.get(usize::from(queue.number - topic.first))).map_or(0, |queue| queue.end)
    }

    pub(super) fn set_reader(&mut self, id: LaneId, member: MemberId, reader: Reader) {
        let in_step = reader.window().is_some();
        if in_step != self.state.lane(id).in_step.contains(&member) {
            self.emit(Change::InStep(id, member, in_step));
        }
        self.state.live_lane(id).readers.insert(member, reader);
    }

    /// Where a stock consumer goes on. It retries in its own memory, so only parked keys are kept from it.
    pub(super) fn stock_resume_at(&self, id: LaneId) -> Offset {
        let lane = self.state.lane(id);
        let held_up = lane.is_held_up().then(|| lane.open.iter().filter(|(_, open)| !open.hold.is_set_aside()));
        held_up
            .into_iter()
            .flatten()
            .map(|(key, open)| lane.lowest_of(*key, open))
            .fold(self.resume_at(id), Offset::min)
    }

    /// Settles what a member was given below `through`.
    pub(super) fn settle_given(&mut self, id: LaneId, member: MemberId, through: Offset) -> Result<()> {
        if self.is_retry_queue(id.queue) {
            self.settle_copies(id, through, &self.served_topics(id.group, member))
        } else {
            self.settle_through(id, through)
        }
    }

    pub(in crate::shard) fn stock_holder(&self, id: LaneId) -> Option<MemberId> {
        self.state.lane(id).holder().filter(|holder| self.state.groups[&id.group].members[holder].stock().is_some())
    }

    /// Makes a member start over if its next commit could cover an unsettled message that it was not given.
    pub(super) fn distrust_reader(&mut self, id: LaneId, member: MemberId) {
        if self.reader(id, member).window().is_none_or(|window| window.next <= self.stock_resume_at(id)) {
            return;
        }
        self.make_stale(id, member);
    }

    /// Whether a member commits an offset that it cannot have reached. It will commit that again once it has been given
    /// the messages below, whether or not it has handled them. Go never lowers its offset when it asks for the progress.
    pub(super) fn is_ahead(&self, id: LaneId, member: MemberId, offset: Offset) -> bool {
        let given = match self.reader(id, member) {
            Reader::Reading(window) | Reader::Recalled { window, .. } => window.next,
            Reader::Starting => 0,
            Reader::Moved { .. } | Reader::Stale => return false,
        };
        let is_provisional = self.state.lane(id).phase == Phase::Provisional;
        offset > given && self.has_queue(id, member) && !is_provisional && offset > self.stock_resume_at(id)
    }

    /// Whether a member holds the queue's lock, or reads it without one.
    pub(super) fn has_queue(&self, id: LaneId, member: MemberId) -> bool {
        self.state.lane(id).holder().map_or(!self.stock_of(id.group, member).orderly, |holder| holder == member)
    }

    pub(super) fn make_stale(&mut self, id: LaneId, member: MemberId) {
        if self.state.lane(id).holder() == Some(member) {
            self.restart_stock_holder(id);
        } else {
            self.set_reader(id, member, Reader::Stale);
            self.wake_pulls(id.group);
        }
    }

    pub(in crate::shard) fn distrust_readers(&mut self, id: LaneId) {
        self.state.lane(id).in_step.clone().iter().for_each(|member| self.distrust_reader(id, *member));
    }

    /// Makes a stock holder, if there is one, drop its cache and start again from the lane's progress.
    pub(in crate::shard) fn restart_stock_holder(&mut self, id: LaneId) {
        let Some(holder) = self.stock_holder(id) else { return };
        self.emit(Change::Rewound(id, true));
        self.ready_redriven(id);
        self.state.live_lane(id).moved_at = self.now.steady;
        self.order_drop(id, holder);
    }

    pub(super) fn ready_redriven(&mut self, id: LaneId) {
        // `make_ready` lets an entry end after each key. These changes must be in the same entry as the one that
        // resolves their dead letters.
        if self.state.lane(id).by_hold.redriven > 0 {
            for key in self.state.lane(id).keys_where(|hold| *hold == Hold::Redriven) {
                self.emit(Change::Key(id, key, Some(self.state.lane(id).open[&key].with(Hold::Ready))));
            }
        }
    }

    pub(super) fn recall_reader(&mut self, id: LaneId, member: MemberId) {
        if let Reader::Reading(window) = self.reader(id, member) {
            self.set_reader(id, member, Reader::Recalled { window, since: self.now.steady });
            self.wake_pulls(id.group);
        }
    }

    /// Lets stock members go back for the keys that a redrive or a discard has freed. A holder first reports what it has
    /// handled, so that nothing else comes twice.
    pub(in crate::shard) fn fetch_freed_keys(&mut self, id: LaneId) {
        let Some(holder) = self.stock_holder(id) else { return self.distrust_readers(id) };
        match self.reader(id, holder) {
            Reader::Reading(_) => {
                self.recall_reader(id, holder);
                self.order_drop(id, holder);
            }
            Reader::Recalled { .. } => {}
            Reader::Starting | Reader::Moved { .. } | Reader::Stale => self.ready_redriven(id),
        }
    }

    /// Ends a stock holder's lease or recall when its time is up, and takes up a recall that an earlier leader began.
    pub(in crate::shard) fn watch_stock_holder(&mut self, id: LaneId) {
        let Some(holder) = self.stock_holder(id) else { return };
        let (lane, now) = (self.state.lane(id), self.now.steady);
        if lane.live.renewed_at + self.state.groups[&id.group].members[&holder].lease <= now {
            self.lapse_stock_lease(id, holder);
        } else if matches!(self.reader(id, holder), Reader::Recalled { since, .. } if since + RECALL_LIMIT <= now) {
            self.emit(Change::Rewound(id, true));
            self.ready_redriven(id);
        } else if lane.by_hold.redriven > 0 {
            self.fetch_freed_keys(id);
        } else if self.tenure(id, holder).commit_wanted == CommitWanted::Soon || self.owes_commit_at_cut(id, holder) {
            self.ask_for_commit(id, holder);
        } else {
            self.timed_work(|turn| turn.pass_long_gap(id, holder));
        }
    }

    /// Settles a long stretch of messages that are not for the holder. A client with messages in its cache commits no
    /// further than the last one that it has handled. If the stretch after that is longer than one scan, reports and
    /// give-ups could not find the message that it is working on.
    fn pass_long_gap(&mut self, id: LaneId, holder: MemberId) -> Result<()> {
        let (progress, window) = (self.resume_at(id), self.reader(id, holder).window());
        if window.is_some_and(|window| window.exact && window.next > progress + SCAN_BUDGET) {
            let picked = self.pick_deliverable(id, progress, self.state.filter_of(id), Allowance::ONE)?;
            if picked.messages.is_empty() {
                self.settle_given(id, holder, picked.next)?;
            }
        }
        Ok(())
    }
}
