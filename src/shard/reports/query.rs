//! What has become of a message in each group, for `orderly query`.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::{
    model::{IndexEntry, KeyId, Message, MessageModel, Offset, QueueId, limits, lone_key, names},
    shard::{
        Result, Turn, Wanted,
        progress::{Allowance, unit_of},
        sending::delay,
        state::{
            group::GroupId,
            history::Fate,
            lane::{Hold, LaneId},
        },
    },
    wire::admin::{Found, Passed, Standing},
};

/// How much of its dead letters, and of its retries, one query reads for a group.
const COPIES_READ: Allowance = Allowance { messages: 10_000, bytes: 32 * limits::MIB as u64 };

/// What some copies say of the messages of one queue.
#[derive(Default)]
struct Copied {
    offsets: FxHashSet<Offset>,
    /// The keys of the copies that were too many to read.
    unread: FxHashSet<KeyId>,
}

/// The key that a dead letter or retry of this message has. It has none if the message keeps no order with any other.
fn key_of_copy((offset, entry): &(Offset, IndexEntry)) -> KeyId {
    if entry.traits.key == lone_key(*offset) { KeyId::NONE } else { entry.traits.key.without_slot() }
}

/// What has become of some messages in one group.
#[derive(Default)]
pub struct Standings {
    group: String,
    each: Vec<(Standing, Option<Passed>)>,
}

impl Standings {
    pub fn add_to(self, found: &mut [Found]) {
        for ((standing, passed), found) in self.each.into_iter().zip(found) {
            found.passed.extend(passed.map(|passed| (self.group.clone(), passed)));
            found.groups.push((self.group.clone(), standing));
        }
    }
}

impl Turn<'_> {
    /// The groups that share their progress in a queue, in order of name.
    pub fn groups_to_query(&self, queue: QueueId) -> Vec<GroupId> {
        let readers = self.state.topic_name(queue.topic).into_iter().flat_map(|topic| self.state.readers_of(topic));
        let mut groups: Vec<_> = readers.filter(|id| self.state.groups[id].model == MessageModel::Clustering).collect();
        groups.sort_by_cached_key(|id| &self.state.groups[id].config.name);
        groups
    }

    /// It is empty if the group or the topic has just been deleted.
    pub fn standings_in(&self, id: GroupId, queue: QueueId, entries: &[(Offset, IndexEntry)]) -> Result<Standings> {
        let Some(group) = self.state.groups.get(&id).filter(|_| self.state.topics.contains_key(&queue.topic)) else {
            return Ok(Standings::default());
        };
        let keys: FxHashSet<_> = entries.iter().map(key_of_copy).collect();
        let (dead, retrying) = (self.dead_lettered(id, queue, &keys)?, self.retried(id, queue, &keys)?);
        let (lane, mut each) = (LaneId { group: id, queue }, Vec::new());
        for message @ (offset, entry) in entries {
            let standing = match self.standing(lane, *offset, entry)? {
                Standing::Done if retrying.offsets.contains(offset) => Standing::Retrying,
                Standing::Done if dead.offsets.contains(offset) => Standing::DeadLettered,
                standing => standing,
            };
            let is_unsure = [&dead, &retrying].iter().any(|copied| copied.unread.contains(&key_of_copy(message)));
            let passed = self.passed(lane, *offset, entry).or(is_unsure.then_some(Passed::Unrecorded));
            each.push((standing, passed.filter(|_| standing == Standing::Done)));
        }
        Ok(Standings { group: group.config.name.clone(), each })
    }

    fn dead_lettered(&self, id: GroupId, of: QueueId, keys: &FxHashSet<KeyId>) -> Result<Copied> {
        let (letters, mut copied) = (&self.state.groups[&id].letters, Copied::default());
        if let Some(queue) = self.state.letter_queue(id).filter(|_| letters.pending > 0) {
            let pending = |offset, key: KeyId| keys.contains(&key.without_slot()) && letters.is_pending(key, offset);
            self.read_copies((queue, letters.resolved_below..Offset::MAX), pending, |_| true, of, &mut copied)?;
        }
        Ok(copied)
    }

    /// Finds the messages whose copies wait in the group's retry queue, or among the delayed messages on their way
    /// there.
    fn retried(&self, id: GroupId, of: QueueId, keys: &FxHashSet<KeyId>) -> Result<Copied> {
        let (group, mut copied) = (&self.state.groups[&id], Copied::default());
        let Some(LaneId { queue: retries, .. }) = self.retry_lane(id) else { return Ok(copied) };
        let lane = group.lanes.get(&retries);
        let first = lane.map_or(self.state.queue(retries).start, |lane| lane.lowest_unsettled());
        let waits = |offset, key: KeyId| {
            keys.contains(&key.without_slot())
                && lane.is_none_or(|lane| lane.is_unsettled(KeyId::of_offset(offset), offset))
        };
        self.read_copies((retries, first..Offset::MAX), waits, |_| true, of, &mut copied)?;
        for queue in self.state.queues_of(names::DELAY_TOPIC) {
            let offsets =
                self.state.queue(queue).start..group.delayed_retries.get(&queue.number).map_or(0, |last| last + 1);
            let is_ours = |copy: &Message| delay::target_of(copy) == Some(retries);
            self.read_copies((queue, offsets), |_, key| keys.contains(&key.without_slot()), is_ours, of, &mut copied)?;
        }
        Ok(copied)
    }

    fn read_copies(
        &self,
        (queue, offsets): (QueueId, Range<Offset>),
        may_count: impl Fn(Offset, KeyId) -> bool,
        counts: impl Fn(&Message) -> bool,
        of: QueueId,
        copied: &mut Copied,
    ) -> Result<()> {
        let (mut next, mut allowance, mut wanted) = (offsets.start, COPIES_READ, Vec::new());
        while next < offsets.end.min(self.log.end(queue)) {
            next = self.scan(queue, next..offsets.end, 256, |offset, entry| {
                if may_count(offset, entry.traits.key) && allowance.is_spent() {
                    copied.unread.insert(entry.traits.key.without_slot());
                } else if may_count(offset, entry.traits.key) {
                    allowance.spend(entry);
                    wanted.push(offset);
                }
                true
            })?;
        }
        self.log.need(wanted.iter().map(|offset| Wanted::Message(queue, *offset)))?;
        for offset in wanted {
            let copy = self.log.read(queue, offset)?.1.message;
            let original = self.state.place_of_original(&copy).filter(|(queue, _)| *queue == of && counts(&copy));
            copied.offsets.extend(original.map(|(_, offset)| offset));
        }
        Ok(())
    }

    fn standing(&self, id: LaneId, offset: Offset, entry: &IndexEntry) -> Result<Standing> {
        if !self.is_begun(id) {
            return Ok(if offset < self.cursor_or_start(id, None)? { Standing::Done } else { Standing::Waiting });
        }
        let (lane, key) = (self.state.lane(id), unit_of(self.ordering_of(id), offset, entry));
        let open = lane.open.get(&key);
        let in_run = lane.live.run.as_ref().is_some_and(|run| run.unsettled.iter().any(|(out, _)| *out == offset));
        Ok(match open.map(|open| &open.hold) {
            _ if !lane.is_unsettled(key, offset) => Standing::Done,
            Some(Hold::Parked) => Standing::Parked,
            Some(Hold::Out(out)) if out.offset == offset => Standing::Delivered,
            _ if in_run => Standing::Delivered,
            Some(Hold::Exhausted) if open.is_some_and(|open| open.failure_at(offset).is_some()) => Standing::Blocked,
            _ if open.is_some_and(|open| open.failure_at(offset).is_some()) => Standing::Retrying,
            _ => Standing::Waiting,
        })
    }

    /// Why a settled message was not handled, if it was not.
    fn passed(&self, id: LaneId, offset: Offset, entry: &IndexEntry) -> Option<Passed> {
        if !self.is_begun(id) {
            return Some(Passed::BeforeStart);
        }
        Some(match self.state.lane(id).history.fate(unit_of(self.ordering_of(id), offset, entry), offset)? {
            Fate::Offered(filter) if filter.wants_hash(entry.traits.tag) => return None,
            Fate::Offered(_) => Passed::Filtered,
            Fate::BeforeStart => Passed::BeforeStart,
            Fate::Reset => Passed::Reset,
            Fate::Seek => Passed::Seek,
            Fate::Discarded => Passed::Discarded,
            Fate::Unrecorded => Passed::Unrecorded,
        })
    }
}
