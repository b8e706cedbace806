//! Messages that stock consumers hand back: a concurrent listener's for a retry, an orderly listener's for good.
//!
//! An orderly client goes on with its cache once the broker has taken the message, and tries the message again if it has
//! not. So where the cache holds later messages of a key that is now parked, the client is refused until it has dropped it.

use std::net::SocketAddr;

use crate::{
    model::{
        Message, MessageModel, Offset, OnExhausted, Ordering, QueueId, Refusal,
        RefusalKind::{Conflict, Stale},
        TagFilter, key_id, limits, names, properties,
    },
    shard::{
        Change, Result, Turn,
        failures::disposition::Disposition,
        progress::{Allowance, unit_of},
        sending::send::Facts,
        state::{
            group::GroupId,
            lane::{Failure, LaneId},
        },
    },
    wire::native::GiveUp,
};

/// More than a client caches of one queue.
const CACHED_AT_MOST: usize = 2048;
/// The error on a stock consumer's dead letter. The client does not send the real one.
const UNTOLD: &str = "the consumer gave it up; see its log";

fn not_the_holder(group: &str) -> Refusal {
    Stale.because(format!("only the consumer of group {group} that holds the message's queue can give it up"))
}

fn blocked(group: &str) -> Refusal {
    Conflict.because(format!(
        "group {group} has onExhausted: Block or too many parked keys, so nothing is skipped; fix the handler, or use `orderly group skip`"
    ))
}

impl Turn<'_> {
    /// An orderly Java listener gives up the message at the place that came with it.
    pub fn stock_give_up(&mut self, GiveUp { group, place, attempts }: &GiveUp) -> Result<()> {
        let id = LaneId { group: self.state.group_id(group)?, queue: place.queue };
        let lease = self.state.groups[&id.group].lanes.get(&id.queue).and_then(|lane| lane.lease);
        if place.shard != self.state.shard || lease.is_none_or(|lease| lease.token != place.token) {
            return Err(not_the_holder(group));
        }
        self.give_up_in_order(id, place.offset, *attempts)
    }

    fn give_up_in_order(&mut self, id: LaneId, offset: Offset, attempts: u32) -> Result<()> {
        let name = self.state.groups[&id.group].config.name.clone();
        let holder = self.stock_holder(id).ok_or_else(|| not_the_holder(&name))?;
        let window = self.reader(id, holder).window().filter(|window| offset < window.next);
        let (Some(window), Some(entry)) = (window, self.entry(id.queue, offset)?) else {
            return Err(Conflict.because("this consumer must first drop the queue and take it again"));
        };
        let (lane, ordering) = (self.state.lane(id), self.ordering_of(id));
        let key = unit_of(ordering, offset, &entry);
        if !lane.is_unsettled(key, offset) || lane.is_parked_at(key, offset) {
            // The message was given up already, and the client repeats the request because it missed the answer.
            return Ok(());
        } else if !lane.is_deliverable(key, offset) {
            return Err(
                Conflict.because("an earlier message of this key comes first; this consumer must drop the queue")
            );
        }
        let disposition = self.disposition(id, (key, offset), self.exhaustion(id));
        if ordering == Ordering::None
            && self.state.groups[&id.group].config.ordering != Ordering::None
            && !self.is_retry_queue(id.queue)
        {
            return Err(
                Conflict.because(format!("group {name} can park no key until its new ordering has taken effect"))
            );
        } else if disposition == Disposition::Block {
            return Err(blocked(&name));
        }
        self.check_room_for_copies()?;
        self.log.read(id.queue, offset)?;
        let is_follower = |later, entry: &_| {
            let other = unit_of(ordering, later, entry);
            key.is_ordered_with(other) && lane.is_unsettled(other, later)
        };
        let caches_followers = disposition == Disposition::Park
            && self.scan(id.queue, offset + 1..window.next, 256, |later, entry| !is_follower(later, entry))?
                < window.next;
        self.check_predecessors(id, holder, offset, window.next)?;
        self.settle_given(id, holder, offset)?;
        self.log.no_postponing();
        self.open_key(id, offset, key);
        self.set_aside(
            id,
            key,
            Failure { offset, attempts, crashes: 0, error: UNTOLD.into(), since: self.now.time },
            disposition,
        )?;
        if caches_followers {
            self.restart_stock_holder(id);
            return Err(Conflict.because("the message is dead-lettered and its key parked; this consumer must drop the later messages that it has fetched"));
        }
        Ok(())
    }

    /// Takes back a message that a consumer failed on. A `level` below 0 gives it up. The Go client sends this on a
    /// connection of its own, so only its host can be checked against the lease.
    pub fn stock_send_back(
        &mut self,
        name: &str,
        (queue, offset): (QueueId, Offset),
        (level, max_retries): (i32, u32),
        address: SocketAddr,
    ) -> Result<()> {
        let topic =
            self.state.topic_name(queue.topic).ok_or_else(|| Refusal::invalid("the message's topic was deleted"))?;
        let id = LaneId { group: self.state.group_id(name)?, queue };
        self.check_topics(name, [topic])?;
        let (group, (_, stored)) = (&self.state.groups[&id.group], self.log.read(queue, offset)?);
        let (failures, holder) = (stored.message.failures, self.is_begun(id).then(|| self.stock_holder(id)).flatten());
        let attempts = failures.saturating_add(1);
        if let Some(holder) = holder {
            let asker = group.stock_ids.get(&address);
            let is_holder = asker.map_or(group.members[&holder].address.ip() == address.ip(), |asker| *asker == holder);
            return if is_holder { self.give_up_in_order(id, offset, attempts) } else { Err(not_the_holder(name)) };
        } else if group.keeps_order() && !self.broadcasts_at(id.group, address) {
            return Err(not_the_holder(name));
        }
        self.check_room_for_copies()?;
        let mut copy = self.failed_copy(
            queue,
            &Failure { offset, attempts, crashes: 0, error: UNTOLD.into(), since: self.now.time },
        )?;
        let origin_id = copy.properties.get(properties::ORIGIN_ID).or(copy.id()).unwrap_or_default();
        copy.properties = copy.properties.with(&[(properties::ORIGIN_ID, origin_id)]);
        // A repeat is recognised by its place, since two messages can have the same id and content.
        let repeat = Some((queue, offset));
        self.log.no_postponing();
        if self.broadcasts_at(id.group, address) {
            return self.give_up_broadcast(id.group, copy);
        } else if level < 0 || failures >= max_retries {
            return self.give_up_unordered(id.group, copy, repeat);
        }
        self.retry_later(id.group, &copy, if level == 0 { u64::from(failures) + 3 } else { level as u64 }, repeat);
        Ok(())
    }

    /// Takes a message that a consumer sends to its own retry topic, and that does not say where it is stored.
    pub fn stock_send_to_retry(
        &mut self,
        name: &str,
        message: &Message,
        max_retries: Option<u32>,
        address: SocketAddr,
    ) -> Result<()> {
        message.check()?;
        let group = self.state.group_id(name)?;
        let broadcasts = self.broadcasts_at(group, address);
        if !broadcasts && self.state.groups[&group].keeps_order() {
            let (id, offset) = self.find_original(group, message, address)?.ok_or_else(|| not_the_holder(name))?;
            return self.give_up_in_order(id, offset, message.failures);
        }
        self.check_room_for_copies()?;
        let properties = message.properties.with(&[(properties::DELAY_LEVEL, ""), (properties::ERROR, UNTOLD)]);
        let copy = Message { properties, ..message.clone() };
        if broadcasts {
            return self.give_up_broadcast(group, copy);
        } else if max_retries.is_some_and(|limit| message.failures > limit) {
            return self.give_up_unordered(group, copy, None);
        }
        self.retry_later(group, &copy, message.properties.parsed(properties::DELAY_LEVEL).unwrap_or(1), None);
        Ok(())
    }

    /// The one message with the copy's id and body among those that the caller holds.
    fn find_original(&self, group: GroupId, copy: &Message, address: SocketAddr) -> Result<Option<(LaneId, Offset)>> {
        let found = &self.state.groups[&group];
        let topic = copy.properties.get(properties::ORIGIN_TOPIC).unwrap_or_default();
        let (key, body, mut matches) = (key_id(Facts::of(copy).key), copy.plain_body().ok(), Vec::new());
        let is_held = |id: &LaneId| {
            self.is_begun(*id) && self.stock_holder(*id).is_some_and(|holder| found.members[&holder].address == address)
        };
        for id in self.state.queues_of(topic).map(|queue| LaneId { group, queue }).filter(is_held) {
            let allowance = Allowance { messages: CACHED_AT_MOST, bytes: limits::REPLY_BYTES as u64 };
            let picked = self.pick_deliverable(id, self.resume_at(id), TagFilter::everything(), allowance)?;
            for (offset, _) in
                picked.messages.into_iter().filter(|(_, entry)| entry.traits.key.without_slot() == key.without_slot())
            {
                let original = self.log.read(id.queue, offset)?.1.message;
                if original.id() == copy.id() && original.plain_body().ok() == body {
                    matches.push((id, offset));
                }
            }
        }
        Ok(matches.pop().filter(|_| matches.is_empty()))
    }

    /// The fingerprint by which a repeated hand-back of the message at `place` is recognised. 0 if the place is not
    /// known.
    fn repeat_mark(place: Option<(QueueId, Offset)>, group: GroupId, round: u64) -> u64 {
        place.map_or(0, |(queue, offset)| {
            let parts = [u64::from(group.0), u64::from(queue.topic.0), u64::from(queue.number), offset, round];
            xxhash_rust::xxh3::xxh3_64(parts.map(u64::to_le_bytes).as_flattened()).max(1)
        })
    }

    fn retry_later(&mut self, group: GroupId, copy: &Message, level: u64, place: Option<(QueueId, Offset)>) {
        let queue = self.system_queue(&names::retry_topic(&self.state.groups[&group].config.name));
        let due = self.now.time + self.level_delay(level);
        if let Some((level, offset)) = self.delay(queue, copy, due, Self::repeat_mark(place, group, 0)) {
            self.emit(Change::RetryDelayed { group, level, offset });
            self.emit(Change::Counted { group, failed_attempts: 1, expired_leases: 0 });
        }
    }

    fn broadcasts_at(&self, group: GroupId, address: SocketAddr) -> bool {
        let group = &self.state.groups[&group];
        group
            .stock_ids
            .get(&address)
            .map_or(group.model == MessageModel::Broadcasting, |member| group.members[member].broadcasts())
    }

    /// Gives up a message for a broadcasting consumer, which only an orderly listener asks for. It keeps its own
    /// progress, so the broker cannot park a key for it.
    fn give_up_broadcast(&mut self, id: GroupId, copy: Message) -> Result<()> {
        let config = &self.state.groups[&id].config;
        if config.retry.on_exhausted == OnExhausted::ParkKey && config.ordering != Ordering::None {
            let name = config.name.clone();
            let why = format!(
                "a broadcasting consumer is stuck on a message, and no key can be parked for it; fix the handler, or give \
                 group {name} onExhausted: DeadLetter"
            );
            return Err(self.note_refusal(&name, "", Conflict.because(why)));
        }
        self.give_up_unordered(id, copy, None)
    }

    fn give_up_unordered(&mut self, id: GroupId, copy: Message, place: Option<(QueueId, Offset)>) -> Result<()> {
        let group = &self.state.groups[&id];
        if group.config.retry.on_exhausted == OnExhausted::Block {
            return Err(blocked(&group.config.name));
        }
        // The fingerprint covers the count of resolved letters, so that a message that fails again after a redrive is
        // not taken for a repeat.
        let resolved = group.totals.dead_letters - group.letters.pending;
        self.store_letter(id, copy, None, Self::repeat_mark(place, id, resolved + 1));
        Ok(())
    }
}
