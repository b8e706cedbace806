//! Dead letters: copies in `%DLQ%<group>` that stay pending until someone redrives or discards them.

use std::ops::Range;

use crate::{
    model::{
        IndexEntry, KeyId, Message, MessageModel, Offset, Ordering, QueueId, Refusal,
        RefusalKind::{Busy, Conflict, NoGroup},
        Stored, TagFilter, TopicId, key_id, limits, names,
        properties::{self, ORIGIN_OFFSET, ORIGIN_QUEUE, ORIGIN_SLOT, ORIGIN_TOPIC, ORIGIN_TOPIC_ID},
    },
    shard::{
        Change, Result, State, Turn, Wanted,
        progress::{Allowance, unit_of},
        state::{
            group::{GroupId, owner_of},
            history::Fate,
            lane::{Failure, Hold, LaneId, OpenKey},
        },
    },
    wire::admin::{DeadLetter, ListDeadLetters, Page, Resolution, ResolveDeadLetters, Resolved},
};

/// On a dead letter from a broadcasting group: the member that failed on it.
const MEMBER: &str = "ORDERLY_MEMBER";
/// On a dead letter whose original is kept for a redrive: the original's topic, by number.
const KEPT_IN: &str = "ORDERLY_KEPT_IN";
/// The most dead letters that one request lists.
const LIST_PAGE: usize = 1_000;
/// The most that one request resolves. Each costs every replica several microseconds, which a send behind it waits for.
const RESOLVE_PAGE: usize = 256;

/// The lane, offset and key of a dead letter's original.
type Original = (LaneId, Offset, KeyId);

/// Some of a group's pending dead letters. The caller reads them, and comes back with their copies in a later turn.
#[derive(Debug, Clone)]
pub struct LetterPage {
    group: GroupId,
    /// `None` if the group has never had a dead letter.
    pub queue: Option<QueueId>,
    pub letters: Vec<(Offset, IndexEntry)>,
    /// The offsets that are left for later pages.
    rest: Range<Offset>,
}

/// The original that a pending dead letter keeps from retention.
pub fn pending_origin(copy: &Message) -> Option<(QueueId, Offset)> {
    let found = &copy.properties;
    let queue = QueueId { topic: TopicId(found.parsed(KEPT_IN)?), number: found.parsed(ORIGIN_QUEUE)? };
    Some((queue, found.parsed(ORIGIN_OFFSET)?))
}

/// The key or slot that a request is for.
fn selected(request: &ResolveDeadLetters) -> Result<Option<KeyId>> {
    let key = request.key.as_ref().map(|key| key_id(key.as_bytes()));
    match request.slot {
        None => Ok(key),
        Some(slot) if key == Some(KeyId::NONE) && u64::from(slot) < limits::SLOTS_PER_TOPIC as u64 => {
            Ok(Some(KeyId::NONE.in_slot(slot)))
        }
        Some(_) => Err(Refusal::invalid(format!(
            "a slot is a number below {}, and selects only among messages without a key",
            limits::SLOTS_PER_TOPIC
        ))),
    }
}

impl State {
    /// Where the original of a dead letter or a retry was stored, unless its topic has been deleted.
    pub(in crate::shard) fn place_of_original(&self, copy: &Message) -> Option<(QueueId, Offset)> {
        let found = &copy.properties;
        let queue = self.queue_id(found.get(ORIGIN_TOPIC)?, found.parsed(ORIGIN_QUEUE)?).ok()?;
        let is_same = found.parsed(ORIGIN_TOPIC_ID).is_none_or(|id| TopicId(id) == queue.topic);
        Some((queue, found.parsed(ORIGIN_OFFSET).filter(|_| is_same)?))
    }

    pub(in crate::shard) fn letter_queue(&self, group: GroupId) -> Option<QueueId> {
        self.queues_of(&names::dead_letter_topic(&self.groups[&group].config.name)).next()
    }

    /// For each group with pending dead letters: their queue, their offsets, and a test for each key and offset.
    pub fn pending_letters(&self) -> impl Iterator<Item = (QueueId, Range<Offset>, impl Fn(KeyId, Offset) -> bool)> {
        self.groups.iter().filter(|(_, group)| group.letters.pending > 0).filter_map(|(id, group)| {
            let queue = self.letter_queue(*id)?;
            Some((queue, group.letters.resolved_below..self.queue(queue).end, |key, offset| {
                group.letters.is_pending(key, offset)
            }))
        })
    }
}

impl Turn<'_> {
    /// A copy of a failed message that says where the original is and what went wrong.
    pub(in crate::shard) fn failed_copy(&self, queue: QueueId, failure: &Failure) -> Result<Message> {
        let (stamp, Stored { message, .. }) = self.log.read(queue, failure.offset)?;
        let slot = stamp.traits.key.whole_slot().map(|slot| slot.to_string()).unwrap_or_default();
        let (number, offset) = (queue.number.to_string(), failure.offset.to_string());
        let topic_id = queue.topic.0.to_string();
        let mut notes =
            vec![(properties::ERROR, failure.error.as_str()), (properties::DUE, ""), (KEPT_IN, ""), (MEMBER, "")];
        if !self.is_retry_queue(queue) {
            let topic = &self.state.topics[&queue.topic].config.name;
            notes.extend([(ORIGIN_TOPIC, topic.as_str()), (ORIGIN_QUEUE, &number), (ORIGIN_OFFSET, &offset)]);
            notes.extend([(ORIGIN_TOPIC_ID, topic_id.as_str()), (ORIGIN_SLOT, &slot)]);
        }
        Ok(Message { properties: message.properties.with(&notes), failures: failure.attempts, ..message.clone() })
    }

    /// Copies a message of `lane` to the dead-letter topic. The caller settles or parks it.
    pub(in crate::shard) fn dead_letter(&mut self, lane: LaneId, failure: &Failure) -> Result<Offset> {
        let copy = self.failed_copy(lane.queue, failure)?;
        let origin = (self.ordering_of(lane) != Ordering::None).then_some((lane.queue, failure.offset));
        Ok(self.store_letter(lane.group, copy, origin, 0).expect("a copy without a fingerprint is always stored"))
    }

    /// With an `origin`, a redrive delivers the original again in its place. Without, it goes through the retry topic.
    pub(in crate::shard) fn store_letter(
        &mut self,
        group: GroupId,
        mut copy: Message,
        origin: Option<(QueueId, Offset)>,
        fingerprint: u64,
    ) -> Option<Offset> {
        let kept_in = origin.map(|(queue, _)| queue.topic.0.to_string()).unwrap_or_default();
        let member = owner_of(&self.state.groups[&group].config.name).unwrap_or_default();
        let slot = copy.properties.get(ORIGIN_SLOT).filter(|_| origin.is_some()).unwrap_or_default();
        copy.properties = copy.properties.with(&[(KEPT_IN, &kept_in), (MEMBER, member), (ORIGIN_SLOT, slot)]);
        let queue =
            self.system_queue(&names::dead_letter_topic(&self.state.groups[&self.state.head_of(group)].config.name));
        let offset = self.store(queue, &copy, fingerprint)?;
        self.emit(Change::DeadLettered { group, origin });
        Some(offset)
    }

    /// The first pending dead letters in `offsets`, as many as fit.
    fn pending(&self, group: &str, key: Option<KeyId>, offsets: Range<Offset>, most: usize) -> Result<LetterPage> {
        let group = self.state.group_id(group)?;
        let mut page = LetterPage { group, queue: self.state.letter_queue(group), letters: Vec::new(), rest: 0..0 };
        let Some(queue) = page.queue else { return Ok(page) };
        let (letters, end) = (&self.state.groups[&group].letters, offsets.end.min(self.log.end(queue)));
        let mut allowance = Allowance { messages: most, bytes: limits::REPLY_BYTES as u64 };
        let next = self.scan(queue, offsets.start.max(letters.resolved_below)..end, most, |offset, entry| {
            if allowance.is_spent() {
                return false;
            }
            if key.is_none_or(|key| key.covers(entry.traits.key)) && letters.is_pending(entry.traits.key, offset) {
                page.letters.push((offset, *entry));
                allowance.spend(entry);
            }
            true
        })?;
        Ok(LetterPage { rest: next..end, ..page })
    }

    /// Leaves out the copies whose letters were resolved while they were being read. It also names the index entries of
    /// the originals, which the caller goes on to read.
    fn still_pending<'c>(&self, page: &LetterPage, copies: &'c [Stored]) -> Result<Vec<&'c Stored>> {
        let group =
            self.state.groups.get(&page.group).ok_or_else(|| NoGroup.because("the group has just been deleted"))?;
        let is_pending = |(_, (offset, entry)): &(&Stored, &(Offset, IndexEntry))| {
            group.letters.is_pending(entry.traits.key, *offset)
        };
        let copies: Vec<_> = copies.iter().zip(&page.letters).filter(is_pending).map(|(copy, _)| copy).collect();
        let place =
            |copy: &&Stored| pending_origin(&copy.message).or_else(|| self.state.place_of_original(&copy.message));
        self.log.need(copies.iter().filter_map(place).map(|(queue, offset)| Wanted::entry(queue, offset)))?;
        self.log.no_postponing();
        Ok(copies)
    }

    /// Finds a dead letter's original. `None` if that is no longer stored, or its group keeps no order.
    fn original(&self, head: GroupId, copy: &Message) -> Option<Original> {
        let (queue, offset) = pending_origin(copy)?;
        let name = &self.state.groups[&head].config.name;
        let group = copy.properties.get(MEMBER).map_or(Some(head), |member| self.progress_group(name, member))?;
        let lane = LaneId { group, queue };
        let usable = self.is_begun(lane) && self.ordering_of(lane) != Ordering::None;
        let entry = usable.then(|| self.entry(queue, offset).ok().flatten())??;
        Some((lane, offset, entry.traits.key))
    }

    pub(super) fn letter_at(&self, head: GroupId, offset: Offset) -> Result<DeadLetter> {
        let queue = self.state.letter_queue(head).expect("the group has a dead letter");
        Ok(self.describe_letter(head, self.log.read(queue, offset)?.1))
    }

    fn describe_letter(&self, head: GroupId, copy: Stored) -> DeadLetter {
        let found = &copy.message.properties;
        DeadLetter {
            topic: found.get(ORIGIN_TOPIC).unwrap_or_default().into(),
            queue: found.parsed(ORIGIN_QUEUE).unwrap_or_default(),
            offset: found.parsed(ORIGIN_OFFSET).unwrap_or_default(),
            attempts: copy.message.failures,
            error: found.get(properties::ERROR).unwrap_or_default().into(),
            parked: self
                .original(head, &copy.message)
                .is_some_and(|(lane, offset, key)| self.state.lane(lane).is_parked_at(key, offset)),
            copy,
        }
    }

    pub fn letters_to_list(&self, request: &ListDeadLetters) -> Result<LetterPage> {
        let key = request.key.as_ref().map(|key| key_id(key.as_bytes()));
        self.pending(&request.group, key, request.from..Offset::MAX, LIST_PAGE)
    }

    pub fn list_dead_letters(&self, page: &LetterPage, copies: &[Stored]) -> Result<Page<DeadLetter>> {
        let copies = self.still_pending(page, copies)?;
        Ok(Page {
            items: copies.into_iter().map(|copy| self.describe_letter(page.group, copy.clone())).collect(),
            next: (!page.rest.is_empty()).then_some(page.rest.start),
        })
    }

    pub fn letters_to_resolve(&self, request: &ResolveDeadLetters) -> Result<LetterPage> {
        let offsets = request.rest.clone().unwrap_or(0..Offset::MAX);
        self.pending(&request.group, selected(request)?, offsets, RESOLVE_PAGE)
    }

    pub fn resolve_dead_letters(
        &mut self,
        request: &ResolveDeadLetters,
        page: &LetterPage,
        copies: &[Stored],
    ) -> Result<Resolved> {
        let (head, key) = (page.group, selected(request)?);
        let copies = self.still_pending(page, copies)?;
        let redrive = request.resolution == Resolution::Redrive;
        let mut count = copies.len() as u64;
        // After a reset, a key that is still out is removed when its handler ends, and a redrive of it would be lost
        // with it.
        let is_draining = |(lane, ..): &Original| {
            self.state.lane(*lane).is_rewound() && !self.state.lane(*lane).by_hold.out.is_empty()
        };
        let letters: Vec<_> = copies.iter().map(|copy| (&copy.message, self.original(head, &copy.message))).collect();
        if letters.iter().filter_map(|(_, original)| original.as_ref()).any(is_draining) {
            return Err(Busy.because("the group was reset, and its running handlers have not ended yet"));
        }
        for (copy, original) in letters.iter().filter(|_| redrive) {
            self.check_redrive(head, copy, *original)?;
        }
        let mut changed = Vec::new();
        for (copy, original) in letters {
            match original {
                Some((lane, offset, key)) => {
                    let freed = self.resolve_in_place(lane, key, offset, redrive);
                    changed.extend(Some(lane).filter(|lane| freed && !changed.contains(lane)));
                }
                None if redrive => {
                    let queue = self.system_queue(&names::retry_topic(&request.group));
                    self.store(queue, &Message { failures: 0, ..copy.clone() }, 0);
                }
                None => {}
            }
            self.mark_resolved(head, copy, original, redrive);
        }
        changed.into_iter().for_each(|lane| self.fetch_freed_keys(lane));
        if count > 0 {
            self.emit(Change::Resolved { group: head, key, below: page.rest.start, count });
        }
        if redrive && request.rest.is_none() {
            count += self.revive_exhausted(head, key)?;
        }
        Ok(Resolved { count, rest: Some(page.rest.clone()).filter(|rest| !rest.is_empty()) })
    }

    /// Refuses the redrive of a message that no consumer would get.
    fn check_redrive(&self, head: GroupId, copy: &Message, original: Option<Original>) -> Result<()> {
        const EXCLUDED: &str = "the group's filter no longer takes its tag";
        let group = &self.state.groups[&head];
        let topic = copy.properties.get(ORIGIN_TOPIC);
        let why = match original {
            _ if topic.is_some_and(|topic| !group.config.topics.iter().any(|listed| listed == topic)) => {
                "the group no longer reads that topic"
            }
            Some((lane, ..)) if !self.is_read(lane) => "the group's messageModel has changed since",
            Some((lane, ..)) if !self.state.filter_of(lane).wants(copy.tag()) => EXCLUDED,
            // A parked key is exempt: it takes memory already, and a redrive is the way to free that.
            Some((lane, offset, key))
                if self.keys_that_fit(lane.group) == 0 && !self.state.lane(lane).is_parked_at(key, offset) =>
            {
                return Err(Busy.because(
                    "the group's unfinished keys fill its share of the broker's memory; let its consumers catch up, and \
                     then redrive the rest",
                ));
            }
            Some(_) => return Ok(()),
            None if copy.properties.get(MEMBER).is_some() => "the member that it was for, or its topic, is gone",
            None if group.model == MessageModel::Broadcasting => "each member of the group keeps its own progress",
            None if topic.is_some_and(|topic| !self.state.filter(&group.config.name, topic).wants(copy.tag())) => {
                EXCLUDED
            }
            None => return self.check_room_for_copies(),
        };
        let [topic, key] = [topic, copy.key()].map(|text| names::quoted(text.unwrap_or_default()));
        Err(Conflict.because(format!(
            "a dead letter of key {key} from topic {topic} would not be delivered, since {why}; undo that change, discard \
             the letter, or redrive other keys with --key"
        )))
    }

    /// Updates the lane's history for `query`: a discard is noted, and a redrive overrules any earlier note.
    fn mark_resolved(&mut self, head: GroupId, copy: &Message, original: Option<Original>, redrive: bool) {
        let found = &copy.properties;
        let place = || {
            let (queue, offset) = self.state.place_of_original(copy)?;
            let id = LaneId { group: head, queue };
            let entry = self.entry(queue, offset).ok()?.filter(|_| self.is_begun(id) && found.get(MEMBER).is_none())?;
            Some((id, offset, unit_of(self.ordering_of(id), offset, &entry)))
        };
        let Some((id, offset, key)) = original.filter(|(id, ..)| id.group == head).or_else(place) else { return };
        let lane = self.state.lane(id);
        let fate = match lane.history.fate(key, offset) {
            // An original that is unsettled will be delivered again, as after a reset, so it is not marked as
            // discarded. Letters of concurrent listeners are marked anyway, since their originals may only be
            // uncommitted.
            _ if !redrive && lane.is_unsettled(key, offset) && pending_origin(copy).is_some() => return,
            _ if !redrive => Fate::Discarded,
            None => return,
            Some(Fate::Offered(filter)) if filter.wants(copy.tag()) => return,
            Some(_) => Fate::Offered(TagFilter::default()),
        };
        self.mark(id, offset..offset + 1, fate);
    }

    /// Returns whether it has freed a key.
    fn resolve_in_place(&mut self, id: LaneId, key: KeyId, offset: Offset, redrive: bool) -> bool {
        let lane = self.state.lane(id);
        // The holder of a lease has been given later messages, and must not acknowledge these along with them.
        let freed = if lane.lease.is_some() { Hold::Redriven } else { Hold::Ready };
        let changed = match lane.open.get(&key).cloned() {
            Some(open) if lane.is_parked_at(key, offset) => {
                if redrive {
                    self.emit(Change::Again(id, key, offset, true));
                } else {
                    self.settle_one(id, key, offset);
                }
                // Even with nothing pending the key must wait: the holder's run has passed over its later messages.
                let rest =
                    self.state.lane(id).open.get(&key).cloned().unwrap_or(OpenKey::ready(open.from.max(offset + 1), 0));
                OpenKey { hold: freed, failure: None, ..rest }
            }
            // A discard needs no change here. Nor does a redrive if a reset has made the message unsettled already.
            _ if !redrive || lane.is_unsettled(key, offset) => return false,
            open => {
                let open = open.unwrap_or(OpenKey::ready(lane.cursor, 0));
                let is_behind_failure = open.failure.as_ref().is_some_and(|failure| failure.offset < offset);
                let hold = match open.hold {
                    Hold::Out(_) | Hold::Parked => open.hold,
                    Hold::Backoff(_) if is_behind_failure && lane.lease.is_none() => open.hold,
                    _ => freed,
                };
                self.emit(Change::Again(id, key, offset, true));
                OpenKey { hold, pending: open.pending + 1, ..open }
            }
        };
        self.emit(Change::Key(id, key, Some(changed)));
        true
    }

    /// Gives blocked messages fresh attempts.
    fn revive_exhausted(&mut self, head: GroupId, wanted: Option<KeyId>) -> Result<u64> {
        let mut count = 0;
        let lanes = self.state.family(head).into_iter().flat_map(|group| self.state.busy_lanes_of(group));
        for id in lanes.filter(|id| self.state.lane(*id).by_hold.exhausted > 0).collect::<Vec<_>>() {
            for key in self.state.lane(id).keys_where(|hold| *hold == Hold::Exhausted) {
                let open = &self.state.lane(id).open[&key];
                let offset = open.failure.as_ref().map_or(open.from, |failure| failure.offset);
                let is_wanted = |IndexEntry { traits, .. }| {
                    wanted.is_some_and(|wanted| match wanted.whole_slot() {
                        Some(_) => wanted == traits.key,
                        None => wanted.without_slot() == traits.key.without_slot(),
                    })
                };
                if wanted.is_none() || self.entry(id.queue, offset)?.is_some_and(is_wanted) {
                    self.emit(Change::Key(id, key, Some(OpenKey::ready(open.from, open.pending))));
                    self.log.boundary();
                    count += 1;
                }
            }
        }
        Ok(count)
    }
}
