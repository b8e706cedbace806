//! Dead letters: copies in `%DLQ%<group>` that stay pending until someone redrives or discards them.

use std::ops::Range;

use super::{
    Change, Result, State, Turn,
    group::GroupId,
    lane::{Failure, Hold, LaneId, OpenKey},
    members::owner_of,
    progress::unit_of,
};
use crate::{
    model::{
        KeyId, Message, Offset, OnExhausted, Ordering, QueueId,
        RefusalKind::{Busy, Conflict},
        Stored, TopicId, key_id, limits, names,
        properties::{self, ORIGIN_OFFSET, ORIGIN_QUEUE, ORIGIN_TOPIC},
    },
    wire::{
        admin::{DeadLetter, ListDeadLetters, Page, Resolution, ResolveDeadLetters, Resolved, Skip},
        report::StuckBecause,
    },
};

/// On a dead letter from a broadcasting group: whose it is.
const MEMBER: &str = "ORDERLY_MEMBER";
/// On a dead letter whose original is kept for a redrive: the original's topic, by number.
const KEPT_IN: &str = "ORDERLY_KEPT_IN";
/// The most dead letters that one request lists or resolves.
const LIST_PAGE: usize = 1_000;
const RESOLVE_PAGE: usize = 10_000;

/// The original that a pending dead letter keeps from retention.
pub fn pending_origin(copy: &Message) -> Option<(QueueId, Offset)> {
    let found = &copy.properties;
    let queue = QueueId { topic: TopicId(found.parsed(KEPT_IN)?), number: found.parsed(ORIGIN_QUEUE)? };
    Some((queue, found.parsed(ORIGIN_OFFSET)?))
}

impl State {
    fn letter_queue(&self, group: GroupId) -> Option<QueueId> {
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
    pub(super) fn failed_copy(&self, queue: QueueId, failure: &Failure) -> Result<Message> {
        let (_, Stored { message, .. }) = self.log.read(queue, failure.offset)?;
        let (number, offset) = (queue.number.to_string(), failure.offset.to_string());
        let mut notes =
            vec![(properties::ERROR, failure.error.as_str()), (properties::DUE, ""), (KEPT_IN, ""), (MEMBER, "")];
        if !self.is_retry_queue(queue) {
            let topic = &self.state.topics[&queue.topic].config.name;
            notes.extend([(ORIGIN_TOPIC, topic.as_str()), (ORIGIN_QUEUE, &number), (ORIGIN_OFFSET, &offset)]);
        }
        Ok(Message { properties: message.properties.with(&notes), failures: failure.attempts, ..message.clone() })
    }

    /// Copies a message of `lane` to the dead-letter topic. The caller settles or parks it.
    pub(super) fn dead_letter(&mut self, lane: LaneId, failure: &Failure) -> Result<Offset> {
        let copy = self.failed_copy(lane.queue, failure)?;
        let origin = (self.ordering_of(lane) != Ordering::None).then_some((lane.queue, failure.offset));
        Ok(self.store_letter(lane.group, copy, origin, 0).expect("a copy without a fingerprint is always stored"))
    }

    /// With an `origin`, a redrive delivers the original again in its place. Without, it goes through the retry topic.
    pub(super) fn store_letter(
        &mut self,
        group: GroupId,
        mut copy: Message,
        origin: Option<(QueueId, Offset)>,
        fingerprint: u64,
    ) -> Option<Offset> {
        let kept_in = origin.map(|(queue, _)| queue.topic.0.to_string()).unwrap_or_default();
        let member = owner_of(&self.state.groups[&group].config.name).unwrap_or_default();
        copy.properties = copy.properties.with(&[(KEPT_IN, &kept_in), (MEMBER, member)]);
        let queue =
            self.system_queue(&names::dead_letter_topic(&self.state.groups[&self.state.head_of(group)].config.name));
        let offset = self.store(queue, &copy, fingerprint)?;
        self.emit(Change::DeadLettered { group, origin });
        Some(offset)
    }

    /// The pending dead letters in `offsets`, as many as fit, and the first offset that was not looked at.
    pub(super) fn pending(
        &self,
        head: GroupId,
        key: Option<KeyId>,
        offsets: Range<Offset>,
        most: usize,
        bytes: usize,
    ) -> Result<(Vec<Stored>, Offset)> {
        let letters = &self.state.groups[&head].letters;
        let Some(queue) = self.state.letter_queue(head) else { return Ok((Vec::new(), offsets.end)) };
        let (mut wanted, mut size) = (Vec::new(), 0);
        let next =
            self.scan(queue, offsets.start.max(letters.resolved_below)..offsets.end, most, |offset, entry| {
                if wanted.len() == most || size > bytes {
                    return false;
                }
                if key.is_none_or(|key| key == entry.traits.key) && letters.is_pending(entry.traits.key, offset) {
                    wanted.push(offset);
                    size += entry.size as usize;
                }
                true
            })?;
        Ok((wanted.into_iter().map(|offset| Ok(self.log.read(queue, offset)?.1)).collect::<Result<_>>()?, next))
    }

    pub(super) fn letters_end(&self, head: GroupId) -> Offset {
        self.state.letter_queue(head).map_or(0, |queue| self.log.end(queue))
    }

    /// The lane, offset and key of a dead letter's original, if it is still there.
    fn original(&self, head: GroupId, copy: &Message) -> Option<(LaneId, Offset, KeyId)> {
        let (queue, offset) = pending_origin(copy)?;
        let name = &self.state.groups[&head].config.name;
        let group = copy.properties.get(MEMBER).map_or(Some(head), |member| self.progress_group(name, member))?;
        let lane = LaneId { group, queue };
        let usable = self.is_begun(lane) && self.ordering_of(lane) != Ordering::None;
        let entry = usable.then(|| self.entry(queue, offset).ok().flatten())??;
        Some((lane, offset, entry.traits.key))
    }

    fn is_parked_at(&self, lane: LaneId, key: KeyId, offset: Offset) -> bool {
        self.state
            .lane(lane)
            .open
            .get(&key)
            .is_some_and(|open| open.hold == Hold::Parked && open.failure_at(offset).is_some())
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
                .is_some_and(|(lane, offset, key)| self.is_parked_at(lane, key, offset)),
            copy,
        }
    }

    pub fn list_dead_letters(&self, request: &ListDeadLetters) -> Result<Page<DeadLetter>> {
        let (head, key) =
            (self.state.group_id(&request.group)?, request.key.as_ref().map(|key| key_id(key.as_bytes())));
        let end = self.letters_end(head);
        let (copies, next) = self.pending(head, key, request.from..end, LIST_PAGE, limits::REPLY_BYTES)?;
        Ok(Page {
            items: copies.into_iter().map(|copy| self.describe_letter(head, copy)).collect(),
            next: (next < end).then_some(next),
        })
    }

    pub fn resolve_dead_letters(&mut self, request: &ResolveDeadLetters) -> Result<Resolved> {
        let (head, key) =
            (self.state.group_id(&request.group)?, request.key.as_ref().map(|key| key_id(key.as_bytes())));
        let offsets = request.rest.clone().unwrap_or(0..Offset::MAX);
        let offsets = offsets.start..offsets.end.min(self.letters_end(head));
        let (copies, next) = self.pending(head, key, offsets.clone(), RESOLVE_PAGE, limits::REPLY_BYTES)?;
        let redrive = request.resolution == Resolution::Redrive;
        let mut count = copies.len() as u64;
        // After a reset, the keys that are still out have no place in the lane yet.
        let is_draining = |(lane, ..): (LaneId, Offset, KeyId)| {
            self.state.lane(lane).is_rewound() && !self.state.lane(lane).by_hold.out.is_empty()
        };
        if copies.iter().filter_map(|copy| self.original(head, &copy.message)).any(is_draining) {
            return Err(Busy.because("the group was reset, and its running handlers have not ended yet"));
        }
        if redrive && copies.iter().any(|copy| self.original(head, &copy.message).is_none()) {
            self.check_room_for_copies()?;
        }
        for copy in &copies {
            match self.original(head, &copy.message) {
                Some((lane, offset, key)) => self.resolve_in_place(lane, key, offset, redrive),
                None if redrive && copy.message.properties.get(MEMBER).is_none() => {
                    let queue = self.system_queue(&names::retry_topic(&request.group));
                    self.store(queue, &Message { failures: 0, ..copy.message.clone() }, 0);
                }
                None => {}
            }
        }
        if count > 0 {
            self.emit(Change::Resolved { group: head, key, below: next, count });
        }
        if redrive && request.rest.is_none() {
            count += self.revive_exhausted(head, key)?;
        }
        Ok(Resolved { count, rest: (next < offsets.end).then_some(next..offsets.end) })
    }

    fn resolve_in_place(&mut self, id: LaneId, key: KeyId, offset: Offset, redrive: bool) {
        let lane = self.state.lane(id);
        // The holder of a lease has been given later messages, and must not acknowledge these along with them.
        let freed = if lane.lease.is_some() { Hold::Redriven } else { Hold::Ready };
        let open = lane.open.get(&key).cloned();
        let changed = match open {
            Some(open) if self.is_parked_at(id, key, offset) => {
                if !redrive {
                    self.settle_one(id, key, offset);
                }
                // Even with nothing pending the key must wait: the holder's run has passed over its later messages.
                let rest =
                    self.state.lane(id).open.get(&key).cloned().unwrap_or(OpenKey::ready(open.from.max(offset + 1), 0));
                Some(OpenKey { hold: freed, failure: None, ..rest })
            }
            _ if !redrive => return,
            // A stock consumer has given it up, and its commit is still to come.
            _ if lane.is_unsettled(key, offset) => None,
            open => {
                let open = open.unwrap_or(OpenKey::ready(lane.cursor, 0));
                let hold = if matches!(open.hold, Hold::Out(_) | Hold::Parked) { open.hold } else { freed };
                self.emit(Change::Again(id, key, offset, true));
                Some(OpenKey { hold, pending: open.pending + 1, ..open })
            }
        };
        if changed.is_some() {
            self.emit(Change::Key(id, key, changed));
        }
        let (group, lane) = (&self.state.groups[&id.group], self.state.lane(id));
        if lane.lease.is_none() && lane.by_hold.out.is_empty() && !lane.is_rewound() && !group.stock_ids.is_empty() {
            // A stock consumer may be about to commit, or to lock the queue again, with an offset past the message.
            self.emit(Change::Rewound(id, true));
        }
        self.restart_stock_holder(id);
    }

    /// Gives blocked messages fresh attempts.
    fn revive_exhausted(&mut self, head: GroupId, wanted: Option<KeyId>) -> Result<u64> {
        let mut count = 0;
        for id in self.state.family(head).into_iter().flat_map(|group| self.state.lanes_of(group)).collect::<Vec<_>>() {
            for key in self.state.lane(id).keys_where(|hold| *hold == Hold::Exhausted) {
                let open = &self.state.lane(id).open[&key];
                let entry = self.entry(id.queue, open.failure.as_ref().map_or(open.from, |failure| failure.offset))?;
                if wanted.is_none() || wanted == entry.map(|entry| entry.traits.key) {
                    self.emit(Change::Key(id, key, Some(OpenKey::ready(open.from, open.pending))));
                    self.log.boundary();
                    count += 1;
                }
            }
        }
        Ok(count)
    }

    pub fn skip(&mut self, request: &Skip) -> Result<DeadLetter> {
        let (head, queue) = (self.state.group_id(&request.group)?, self.state.queue_id(&request.topic, request.queue)?);
        let mut found = None;
        for lane in
            self.state.family(head).into_iter().map(|group| LaneId { group, queue }).filter(|lane| self.is_begun(*lane))
        {
            let mut stuck = self.stuck_in(lane)?.into_iter();
            let here = stuck.find(|stuck| stuck.offset == request.offset && stuck.why != StuckBecause::Parked);
            found = found.or(here.map(|stuck| (lane, stuck.why)));
        }
        let (Some((id, why)), Some(entry)) = (found, self.entry(queue, request.offset)?) else {
            return Err(Conflict.because(format!(
                "offset {} of queue {} is not holding group {} up; see what is with `orderly describe consumergroup`",
                request.offset, request.queue, request.group
            )));
        };
        let (offset, ordering) = (request.offset, self.ordering_of(id));
        let (key, lease) = (unit_of(ordering, offset, &entry), self.state.lane(id).lease);
        // Under a lease, only the first message of the queue is ever stalled.
        let rewound = self.state.lane(id).is_rewound() && why == StuckBecause::Stalled;
        if lease.is_some() && why == StuckBecause::Stalled && !rewound {
            self.open_head(id, offset, key)?;
        }
        let open = self.state.lane(id).open.get(&key).cloned().unwrap_or(OpenKey::ready(offset, 0));
        let holder = lease.map(|lease| (lease.member, lease.token)).or(open.out().map(|out| (out.member, out.token)));
        if let Some((member, token)) = holder {
            self.revoke(id.group, member, (token, offset));
        }
        let skipped =
            Failure { offset, attempts: 0, crashes: 0, error: "skipped by hand".into(), since: self.now.wall };
        let failure = open.failure_at(offset).cloned().unwrap_or(skipped);
        let letter = self.dead_letter(id, &failure)?;
        // The cap on parked keys does not apply here, or a skip at the cap would let the key's later messages pass.
        let parks = self.state.groups[&id.group].config.retry.on_exhausted == OnExhausted::ParkKey
            && ordering != Ordering::None
            && key != 0;
        if rewound {
            // The reset has settled where the group goes on, and was only waiting for this handler.
            if lease.is_none() {
                self.take_back(id, key);
            }
        } else if parks {
            self.emit(Change::Key(
                id,
                key,
                Some(OpenKey { hold: Hold::Parked, failure: Some(failure.into()), ..open }),
            ));
        } else {
            self.settle_one(id, key, offset);
        }
        if let Some(lease) = lease.filter(|_| !self.restart_stock_holder(id)) {
            self.state.group_mut(id.group).live_member(lease.member).recalled.push(lease.token);
            self.emit(Change::Released(id, false));
        }
        let queue = self.state.letter_queue(head).expect("a dead letter was just stored");
        Ok(self.describe_letter(head, self.log.read(queue, letter)?.1))
    }
}
