//! Reading and moving a group's progress in a queue. Every kind of consumer goes through the steps in this file.
//!
//! The folder also has what moves progress without a consumer (a reset, and retention), and the budget of memory.

pub(super) mod memory;
mod reset;
pub(super) mod retention;

use rustc_hash::FxHashMap;

use super::{
    Change, Result, SCAN_BUDGET, Skew, Turn,
    state::{
        footprint::lane_bytes,
        group::GroupId,
        history::{Fate, Mark},
        lane::{Hold, LaneId, OpenKey},
    },
};
use crate::model::{
    IndexEntry, KeyId, MessageModel, Millis, Offset, Ordering, QueueId, Refusal, Start, TagFilter, TopicId,
};

/// How much one pick may take. It always takes one message if there is one.
#[derive(Debug, Clone, Copy)]
pub(super) struct Allowance {
    pub messages: usize,
    pub bytes: u64,
}

impl Allowance {
    pub const ONE: Self = Self { messages: 1, bytes: 1 };

    pub fn is_spent(&self) -> bool {
        self.messages == 0 || self.bytes == 0
    }

    pub fn spend(&mut self, entry: &IndexEntry) {
        (self.messages, self.bytes) = (self.messages.saturating_sub(1), self.bytes.saturating_sub(entry.size.into()));
    }
}

pub(super) struct Picked {
    pub messages: Vec<(Offset, IndexEntry)>,
    /// The first offset that was not looked at.
    pub next: Offset,
}

/// The unit of order that a message belongs to. Without ordering, each message is its own.
pub(super) fn unit_of(ordering: Ordering, offset: Offset, entry: &IndexEntry) -> KeyId {
    if ordering == Ordering::None { KeyId::of_offset(offset) } else { entry.traits.key }
}

impl Turn<'_> {
    pub(super) fn ordering_of(&self, lane: LaneId) -> Ordering {
        if self.is_retry_queue(lane.queue) { Ordering::None } else { self.state.groups[&lane.group].ordering }
    }

    /// False for progress that is left from a topic that the group has given up, or from before it broadcast.
    pub(super) fn is_read(&self, lane: LaneId) -> bool {
        let (group, topic) = (&self.state.groups[&lane.group], &self.state.topics[&lane.queue.topic].config.name);
        group.model == MessageModel::Clustering
            && (group.config.topics.contains(topic) || self.is_retry_queue(lane.queue))
    }

    /// The offsets that consumers can read.
    pub fn bounds(&self, queue: QueueId) -> std::ops::Range<Offset> {
        self.state.queue(queue).start..self.log.end(queue)
    }

    pub fn offset_at(&self, queue: QueueId, start: Start) -> Result<Offset> {
        let bounds = self.bounds(queue);
        match start {
            Start::Earliest => Ok(bounds.start),
            Start::Latest => Ok(bounds.end),
            Start::Offset(offset) => Ok(offset.clamp(bounds.start, bounds.end)),
            Start::Time(wall) => self.first_since(queue, self.start_time(wall)),
        }
    }

    /// Converts the wall time at which someone asks to start to the shard's time. Soon after a jump of the wall clock,
    /// the asker's clock may not have jumped. Then the earlier of the two readings is used, which skips no message.
    pub(super) fn start_time(&self, wall: Millis) -> Millis {
        let time = self.now.skew.to_shard(wall);
        if self.live.clock.doubted() == Skew::default() { time } else { time.min(wall) }
    }

    /// The first message that was stored at or after this time of the shard's.
    pub fn first_since(&self, queue: QueueId, time: Millis) -> Result<Offset> {
        let std::ops::Range { start: mut low, end: mut high } = self.bounds(queue);
        while low < high {
            let middle = low.midpoint(high);
            if self.entry(queue, middle)?.is_some_and(|entry| entry.traits.stored_at < time) {
                low = middle + 1
            } else {
                high = middle
            }
        }
        Ok(low)
    }

    /// When a message was stored, by the wall clock.
    pub fn stored_at(&self, queue: QueueId, offset: Offset) -> Result<Option<Millis>> {
        Ok(self.entry(queue, offset)?.map(|entry| self.now.skew.to_wall(entry.traits.stored_at)))
    }

    /// Where a lane is, or would begin. "Latest" counts from the making of the group, so that nothing sent
    /// between then and a consumer's first request is skipped.
    pub(super) fn cursor_or_start(&self, lane: LaneId, own: Option<Start>) -> Result<Offset> {
        let group = &self.state.groups[&lane.group];
        if let Some(lane) = group.lanes.get(&lane.queue) {
            return Ok(lane.cursor);
        }
        match group.config.start_from.or(own).filter(|_| !self.is_retry_queue(lane.queue)) {
            Some(Start::Latest) => self.first_since(lane.queue, group.created_at),
            // The start may have been declared before the wall clock jumped, so take the earlier of its two readings.
            Some(Start::Time(wall)) => self.first_since(lane.queue, self.start_time(wall).min(wall)),
            start => self.offset_at(lane.queue, start.unwrap_or(Start::Earliest)),
        }
    }

    pub(super) fn is_begun(&self, lane: LaneId) -> bool {
        self.state.groups[&lane.group].lanes.contains_key(&lane.queue)
    }

    pub(super) fn begin(&mut self, lane: LaneId, own: Option<Start>) -> Result<()> {
        if !self.is_begun(lane) {
            self.admit_to_lane(lane, lane_bytes(self.state.filter_of(lane)))?;
            self.begin_admitted(lane, own)?;
        }
        Ok(())
    }

    fn begin_admitted(&mut self, lane: LaneId, own: Option<Start>) -> Result<()> {
        if !self.is_begun(lane) {
            let cursor = self.cursor_or_start(lane, own)?;
            self.emit(Change::Cursor(lane, cursor));
            self.mark_filter(lane, cursor);
            self.mark(lane, 0..cursor, Fate::BeforeStart);
        }
        Ok(())
    }

    /// Notes why progress passes messages that no handler has finished.
    pub(super) fn mark(&mut self, lane: LaneId, offsets: std::ops::Range<Offset>, fate: Fate) {
        if !offsets.is_empty() {
            self.add_mark(lane, Mark { offsets, key: None, fate });
        }
    }

    /// Without memory for another mark, the lane's marks give way to one that says that their messages are unrecorded.
    pub(super) fn add_mark(&mut self, lane: LaneId, mut mark: Mark) {
        let marks = self.state.lane(lane).history.marks();
        if marks.len() > 2 && !self.has_memory_for(mark.bytes()) {
            let ends = marks.iter().filter(|mark| !mark.is_endless()).map(|mark| mark.offsets.end);
            mark = Mark { offsets: 0..ends.fold(mark.offsets.end, Offset::max), key: None, fate: Fate::Unrecorded };
        }
        self.emit(Change::Marked(lane, mark));
    }

    /// Looks through a queue from `from`, in pages that grow, until `visit` returns false or the budget is spent.
    /// Returns the first offset that `visit` has not accepted.
    pub(super) fn scan(
        &self,
        queue: QueueId,
        offsets: std::ops::Range<Offset>,
        first_page: usize,
        mut visit: impl FnMut(Offset, &IndexEntry) -> bool,
    ) -> Result<Offset> {
        let (mut next, mut page) = (offsets.start, first_page.clamp(1, 4096) as Offset);
        let end = offsets.end.min(offsets.start.saturating_add(SCAN_BUDGET)).min(self.log.end(queue));
        while next < end {
            for entry in self.entries(queue, next..end.min(next + page))? {
                if !entry.is_gap() && !visit(next, &entry) {
                    return Ok(next);
                }
                next += 1;
            }
            page = (page * 4).min(4096);
        }
        Ok(next)
    }

    /// The next `wanted` messages, in queue order.
    pub(super) fn pick(
        &self,
        queue: QueueId,
        from: Offset,
        mut allowance: Allowance,
        wanted: impl Fn(Offset, &IndexEntry) -> bool,
    ) -> Result<Picked> {
        let mut messages = Vec::new();
        let next = self.scan(queue, from..Offset::MAX, allowance.messages, |offset, entry| {
            if allowance.is_spent() {
                return false;
            }
            if wanted(offset, entry) {
                allowance.spend(entry);
                messages.push((offset, *entry));
            }
            true
        })?;
        Ok(Picked { messages, next })
    }

    /// Passes over the messages that are settled, or whose key waits.
    pub(super) fn pick_deliverable(
        &self,
        id: LaneId,
        from: Offset,
        filter: &TagFilter,
        allowance: Allowance,
    ) -> Result<Picked> {
        let (ordering, lane) = (self.ordering_of(id), self.state.lane(id));
        self.pick(id.queue, from, allowance, |offset, entry| {
            filter.wants_hash(entry.traits.tag) && lane.is_deliverable(unit_of(ordering, offset, entry), offset)
        })
    }

    /// Where the holder of a whole queue goes on.
    pub(super) fn resume_at(&self, lane: LaneId) -> Offset {
        let lane = self.state.lane(lane);
        lane.resume_at().max(lane.live.settled_through)
    }

    /// Settles every message below `through` that the holder of the queue would be given.
    pub(super) fn settle_through(&mut self, id: LaneId, through: Offset) -> Result<()> {
        self.pass(id, through, true)
    }

    /// Moves the cursor to `through`. The messages of open keys on the way stay unsettled, unless
    /// `settling` and the key is ready.
    pub(super) fn pass(&mut self, id: LaneId, through: Offset, settling: bool) -> Result<()> {
        let ordering = self.ordering_of(id);
        let mut next = if settling { self.resume_at(id) } else { self.state.lane(id).cursor };
        if next >= through {
            return Ok(());
        }
        while next < through && !self.state.lane(id).open.is_empty() {
            let lane = self.state.lane(id);
            let mut changed = FxHashMap::<KeyId, OpenKey>::default();
            let mut redelivered = Vec::new();
            next = self.scan(id.queue, next..through, 4096, |offset, entry| {
                let key = unit_of(ordering, offset, entry);
                let Some(open) = lane.open.get(&key).filter(|_| lane.is_unsettled(key, offset)) else { return true };
                let settles = settling && open.hold == Hold::Ready;
                if settles == (offset < lane.cursor) {
                    let open = changed.entry(key).or_insert_with(|| open.clone());
                    if !settles {
                        open.pending += 1;
                    } else {
                        redelivered.extend(lane.is_again(key, offset).then_some((key, offset)));
                        *open = OpenKey::ready(open.from.max(offset + 1), open.pending - 1);
                    }
                }
                true
            })?;
            for (key, offset) in redelivered {
                self.emit(Change::Again(id, key, offset, false));
            }
            for (key, open) in changed {
                self.emit(Change::Key(id, key, Some(open)));
            }
            self.move_cursor(id, next);
            self.log.boundary();
        }
        self.move_cursor(id, through);
        let live = self.state.live_lane(id);
        if settling {
            (live.settled_through, live.moved_at) = (through, self.now.steady);
        }
        Ok(())
    }

    pub(super) fn move_cursor(&mut self, lane: LaneId, to: Offset) {
        if to > self.state.lane(lane).cursor {
            self.emit(Change::Cursor(lane, to));
        }
    }

    /// Opens the key of the first deliverable message, after settling what comes before it.
    pub(super) fn open_head(&mut self, id: LaneId, offset: Offset, key: KeyId) -> Result<()> {
        self.settle_through(id, offset)?;
        self.open_key(id, offset, key);
        Ok(())
    }

    /// Opens the key of the message at `offset`, unless the cursor has passed it. The cursor must have reached
    /// `offset`.
    pub(super) fn open_key(&mut self, id: LaneId, offset: Offset, key: KeyId) {
        let lane = self.state.lane(id);
        if offset >= lane.cursor {
            self.emit(Change::Key(id, key, Some(OpenKey::ready(offset, 1))));
            self.move_cursor(id, offset + 1);
        }
    }

    /// Settles one message of an open key, which is then ready for its next.
    pub(super) fn settle_one(&mut self, id: LaneId, key: KeyId, offset: Offset) {
        let lane = self.state.lane(id);
        let open = &lane.open[&key];
        let rest = OpenKey::ready(open.from.max(offset + 1), open.pending - 1);
        if lane.is_again(key, offset) {
            self.emit(Change::Again(id, key, offset, false));
        }
        self.emit(Change::Key(id, key, Some(rest).filter(|rest| rest.pending > 0)));
    }

    pub(super) fn set_hold(&mut self, id: LaneId, key: KeyId, hold: Hold) {
        self.emit(Change::Key(id, key, Some(self.state.lane(id).open[&key].with(hold))));
        // One request can change every key of many queues, which may be more than one entry can carry.
        self.log.boundary();
    }

    pub(super) fn make_ready(&mut self, id: LaneId, wanted: impl Fn(&Hold) -> bool) {
        for key in self.state.lane(id).keys_where(wanted) {
            self.set_hold(id, key, Hold::Ready);
        }
    }

    /// The topics that a request names, each with every group that has progress in it for `group`.
    pub(super) fn named_topics(
        &self,
        group: &str,
        topic: Option<&str>,
    ) -> Result<impl Iterator<Item = (GroupId, TopicId)> + use<'_>> {
        let head = self.state.group_id(group)?;
        let topics = &self.state.groups[&head].config.topics;
        if let Some(topic) = topic.filter(|topic| !topics.iter().any(|listed| listed == topic)) {
            self.state.topic_id(topic)?;
            return Err(Refusal::invalid(format!("group {group} does not read topic {topic}; it reads {topics:?}")));
        }
        let topics = topics.iter().filter(|listed| topic.is_none_or(|topic| topic == *listed));
        let topics: Vec<_> = topics.filter_map(|topic| self.state.topic_ids.get(topic).copied()).collect();
        let readers =
            self.state.family(head).into_iter().filter(|id| self.state.groups[id].model == MessageModel::Clustering);
        Ok(readers.flat_map(move |group| topics.clone().into_iter().map(move |topic| (group, topic))))
    }

    /// Begun or not.
    pub(super) fn lanes_in_topic(&self, (group, topic): (GroupId, TopicId)) -> impl Iterator<Item = LaneId> + use<> {
        self.state.topics[&topic].queue_ids(topic).map(move |queue| LaneId { group, queue })
    }
}
