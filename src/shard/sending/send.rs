//! Accepting messages: limits, resends, and each message's offset.

use std::borrow::Cow;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::resend::with_port;
use crate::{
    model::{
        Message, Millis, Offset, QueueId, QueueNumber, Refusal,
        RefusalKind::{Busy, Conflict, Full, OutOfSequence, Stale, Unsupported},
        SlotId, SlotNumber, Stamp, TopicId, Traits, WhenFull, key_id, limits, lone_key, names, properties, tag_hash,
    },
    shard::{Change, RESEND_WINDOW, Result, Sabotage, Turn, state::Topic},
    wire::native::{Send, SendNumber},
};

/// RocketMQ's `sysFlag` bits for transactions and for batches inside one message.
const TRANSACTION_FLAGS: i32 = 0xC;
const INNER_BATCH_FLAGS: i32 = 0xC0;

/// Where each message of a send is. A delayed one has no place yet.
pub(in crate::shard) type Places = Vec<Option<(QueueId, Offset)>>;

/// The properties that sending depends on, from one pass over them.
#[derive(Default, Clone, Copy)]
pub(in crate::shard) struct Facts<'a> {
    pub key: &'a [u8],
    tag: &'a [u8],
    pub id: &'a [u8],
    pub unordered: bool,
    asks_delay: bool,
    unsupported: Option<&'static str>,
}

impl<'a> Facts<'a> {
    pub fn of(message: &'a Message) -> Self {
        let (mut facts, mut go_key) = (Self::default(), None);
        for (name, value) in message.properties.raw_pairs().filter(|(_, value)| !value.is_empty()) {
            match name {
                _ if name == properties::KEY.as_bytes() && facts.key.is_empty() => facts.key = value,
                _ if name == properties::GO_KEY.as_bytes() => go_key = go_key.or(Some(value)),
                _ if name == properties::TAG.as_bytes() && facts.tag.is_empty() => facts.tag = value,
                _ if name == properties::ID.as_bytes() && facts.id.is_empty() => facts.id = value,
                _ if name == properties::UNORDERED.as_bytes() => facts.unordered = true,
                _ if name == properties::TRANSACTION.as_bytes() && value == b"true" => {
                    facts.unsupported = Some("transactional messages")
                }
                _ if name == properties::REPLY_TO.as_bytes() => facts.unsupported = Some("request-reply messages"),
                _ => facts.asks_delay |= properties::DELAYS.iter().any(|delay| delay.as_bytes() == name),
            }
        }
        if facts.key.is_empty() {
            facts.key = go_key.unwrap_or_default();
        }
        if message.system_flag & TRANSACTION_FLAGS != 0 {
            facts.unsupported = Some("transactional messages");
        } else if message.system_flag & INNER_BATCH_FLAGS != 0 {
            facts.unsupported = Some("batches inside one message");
        }
        facts
    }

    /// A hash of the slot, the id and the content, by which a resend is found. 0 for a message without an id.
    pub fn fingerprint(&self, slot: SlotId, message: &Message) -> u64 {
        if self.id.is_empty() {
            return 0;
        }
        let seed = xxh3_64(&message.body) ^ (u64::from(slot.topic.0) << 16 | u64::from(slot.number));
        xxh3_64_with_seed(message.properties.encoded(), seed).max(1)
    }
}

pub(in crate::shard) struct Checked<'a> {
    pub slot: SlotId,
    pub message: &'a Message,
    pub facts: Facts<'a>,
    pub due: Option<Millis>,
}

/// Confirms a match of two fingerprints that cover the content.
fn is_same(copy: &Message, message: &Message) -> bool {
    (&copy.body, copy.id()) == (&message.body, message.id())
}

/// A send's messages, each with its slot. A producer that began before the topic was widened still hashes over the old
/// queues, so its keys are hashed again.
fn in_present_slots<'s>(topic: &Topic, send: &'s Send) -> Result<Cow<'s, [(SlotNumber, Message)]>> {
    let (slots, key_hash) = (topic.config.placement.slots(), topic.config.key_hash);
    if send.placed_by == (slots, key_hash) {
        return Ok((&send.messages).into());
    }
    let former = topic.table.as_ref().and_then(|table| table.widened).map(|(queues, _)| queues);
    let Some(former) = former.filter(|former| send.placed_by == (*former, key_hash)) else {
        return Err(Conflict.because(format!(
            "topic {} was made anew with other queues or another keyHash, so its keys have moved; start a new producer",
            topic.config.name
        )));
    };
    let hashed_again = |(chosen, message): &(SlotNumber, Message)| {
        let slot = message.key().and_then(|key| key_hash.queue(key, slots).ok());
        (slot.filter(|slot| slot % former == *chosen).unwrap_or(*chosen), message.clone())
    };
    Ok(send.messages.iter().map(hashed_again).collect())
}

fn disk_is_full() -> Refusal {
    Full.because(
        "a broker's disk is nearly full, so messages are refused until there is room; grow the volume, shorten a \
         topic's retention, or deal with the groups in a topic's status.retainedBy",
    )
}

impl Turn<'_> {
    /// Stores all of `messages` or none. Without a `number`, a message's id and content recognise a resend.
    pub fn send(
        &mut self,
        topic: &str,
        number: Option<SendNumber>,
        messages: &[(SlotNumber, Message)],
    ) -> Result<Places> {
        let topic = self.check_send(topic, messages)?;
        let number = number.filter(|_| !self.live.settings.is_sabotaged(Sabotage::NoDedupe));
        if let Some(number) = number
            && let Some(firsts) = self.check_number(number)?
        {
            return Ok(self.places_again(topic, firsts, messages));
        }
        let all = self.check_each(topic, messages)?;
        let mut places = Vec::with_capacity(all.len());
        let mut room_checked = false;
        // Resends are looked up before room is asked for, so that a full disk does not refuse what it has stored.
        for (at, checked @ Checked { slot, message, facts, due }) in all.iter().enumerate() {
            let fingerprint = if number.is_some() { 0 } else { facts.fingerprint(self.first_slot(*slot), message) };
            if let Some((stamp, _)) = self.latest_for(checked, fingerprint).filter(|(_, copy)| is_same(copy, message)) {
                places.push(due.is_none().then_some((stamp.queue, stamp.offset)));
                continue;
            }
            self.log.check_postponed()?;
            if !std::mem::replace(&mut room_checked, true) {
                self.check_room(topic, &all[at..])?;
            }
            places.push(self.accept(checked, fingerprint));
        }
        if let Some(number) = number {
            let mut firsts: Vec<_> = places.iter().flatten().map(|(queue, offset)| (queue.number, *offset)).collect();
            firsts.sort_unstable();
            firsts.dedup_by_key(|(queue, _)| *queue);
            firsts.shrink_to_fit();
            self.emit(Change::Numbered { number, firsts, at: self.now.time });
        }
        Ok(places)
    }

    pub fn send_request(&mut self, request: &Send) -> Result<Vec<Offset>> {
        let topic = self.state.topic_id(&request.topic).ok().filter(|_| !names::is_system_topic(&request.topic));
        let topic = topic.map(|id| &*self.state.topics[&id]);
        let is_elastic = topic.is_some_and(|topic| topic.table.is_some());
        let messages = topic.map_or(Ok((&request.messages).into()), |topic| in_present_slots(topic, request))?;
        let places = self.send(&request.topic, request.number, &messages)?;
        let offsets = places.iter().map(|place| place.map_or(Send::DELAYED, |(_, offset)| offset));
        let queues = places.iter().zip(&*messages).map(|(place, (slot, _))| match place {
            Some((queue, _)) => queue.number.into(),
            None => self.state.topics[&self.state.topic_ids[&request.topic]].queue_for(*slot).into(),
        });
        Ok(if is_elastic { offsets.chain(queues).collect() } else { offsets.collect() })
    }

    /// The number that a slot had before its topic was widened, so that a resend is matched across that step.
    fn first_slot(&self, slot: SlotId) -> SlotId {
        let widened = self.state.topics[&slot.topic].table.as_ref().and_then(|table| table.widened);
        SlotId { number: widened.map_or(slot.number, |(queues, _)| slot.number % queues), ..slot }
    }

    pub(in crate::shard) fn check_send(&self, topic: &str, messages: &[(SlotNumber, Message)]) -> Result<TopicId> {
        Refusal::past_limit("messages in a send", messages.len(), limits::BATCH_MESSAGES)?;
        Refusal::past_limit(
            "bytes in a send",
            messages.iter().map(|(_, message)| message.size()).sum(),
            limits::SEND_BYTES,
        )?;
        if names::is_system_topic(topic) {
            return Err(Refusal::invalid(format!("only the broker sends to topic {}", names::quoted(topic))));
        }
        self.state.topic_id(topic)
    }

    pub(in crate::shard) fn check_each<'m>(
        &self,
        topic: TopicId,
        messages: &'m [(SlotNumber, Message)],
    ) -> Result<Vec<Checked<'m>>> {
        messages.iter().map(|(slot, message)| self.check(topic, *slot, message)).collect()
    }

    fn check<'m>(&self, topic: TopicId, slot: SlotNumber, message: &'m Message) -> Result<Checked<'m>> {
        message.check()?;
        let (slot, facts) = (self.state.slot_in(topic, slot)?, Facts::of(message));
        if let Some(what) = facts.unsupported {
            return Err(Unsupported.because(format!("OrderlyMQ does not support {what}; send a plain message")));
        }
        let due = if facts.asks_delay { self.due_time(message)? } else { None };
        if due.is_some() {
            self.check_delay_keeps_order(topic, &facts)?;
        }
        Ok(Checked { slot, message, facts, due })
    }

    /// The first offsets that this send got before, if it is a repeat.
    fn check_number(&self, number: SendNumber) -> Result<Option<Vec<(QueueNumber, Offset)>>> {
        let behind = number.sequence.checked_sub(number.confirmed).filter(|_| number.sequence < u64::MAX);
        let behind = behind.ok_or_else(|| Refusal::invalid("a send cannot be confirmed before it is made"))?;
        Refusal::past_limit("unconfirmed sends", behind as usize, limits::UNCONFIRMED_SENDS)?;
        let given_up = || Stale.because("the producer has given this send up, or has had its answer");
        let next = match self.state.producers.get(&number.producer) {
            Some(known) if known.epoch > number.epoch => return Err(given_up()),
            Some(known) if known.epoch == number.epoch && number.sequence < known.next => {
                let at = (known.answers.len() as u64).checked_sub(known.next - number.sequence).ok_or_else(given_up)?;
                return Ok(Some(known.answers[at as usize].clone()));
            }
            Some(known) if known.epoch == number.epoch => known.next,
            None if self.state.producers.len() >= limits::PRODUCERS => {
                let limit = limits::PRODUCERS;
                return Err(
                    Busy.because(format!("{limit} producers have sent in the last 30 minutes; reuse producers"))
                );
            }
            // A new epoch, or a producer that has been idle for longer than any of its sends can last.
            _ => number.confirmed,
        };
        if number.sequence != next {
            return Err(
                OutOfSequence.because(format!("send {} came before send {next}; resend from there", number.sequence))
            );
        }
        Ok(None)
    }

    fn places_again(
        &self,
        topic: TopicId,
        mut nexts: Vec<(QueueNumber, Offset)>,
        messages: &[(SlotNumber, Message)],
    ) -> Places {
        let (found, first) = (&self.state.topics[&topic], nexts.first().copied());
        let place = |(slot, message): &(SlotNumber, Message)| {
            let delayed = Facts::of(message).asks_delay && !matches!(self.due_time(message), Ok(None));
            let first = first.filter(|(queue, _)| found.has(*queue) && found.has_slot(*slot) && !delayed)?;
            let number = found.queue_then(*slot, first);
            let at = nexts.binary_search_by_key(&number, |(queue, _)| *queue).ok()?;
            nexts[at].1 += 1;
            Some((QueueId { topic, number }, nexts[at].1 - 1))
        };
        messages.iter().map(place).collect()
    }

    pub(in crate::shard) fn forget_producers(&mut self) {
        self.live.senders.forget_old(self.now.time);
        let idle_before = self.now.time.saturating_sub(2 * limits::SEND_TIMEOUT_MAX);
        // A new leader's clock may be ahead, and a producer that seems idle may then still resend.
        let is_sure = self.live.senders.time_as_leader(self.now) >= limits::SEND_TIMEOUT_MAX;
        let is_crowded = self.state.producers.len() > limits::PRODUCERS / 2;
        if (is_sure || is_crowded) && self.state.producers.values().any(|producer| producer.at < idle_before) {
            self.emit(Change::ProducersForgotten { idle_before });
        }
    }

    /// The latest message with this fingerprint, if it is within the window and in one of `queues`.
    fn latest(&self, queues: impl IntoIterator<Item = QueueId>, fingerprint: u64) -> Option<(Stamp, Message)> {
        if fingerprint == 0 || self.live.settings.is_sabotaged(Sabotage::NoDedupe) {
            return None;
        }
        let hint = self.resends.latest(fingerprint)?;
        queues.into_iter().find_map(|queue| {
            let (stamp, stored) = self.log.read(queue, hint.offset_in(queue, self.state.queue(queue).end)?).ok()?;
            let is_it = with_port(stamp.traits.fingerprint, 0) == with_port(fingerprint, 0);
            (is_it && stored.stored_at + RESEND_WINDOW >= self.now.time).then_some((stamp, stored.message))
        })
    }

    /// The latest message with this fingerprint, if it is where `checked` would go, or would have gone before a cut.
    pub(in crate::shard) fn latest_for(&self, checked: &Checked<'_>, fingerprint: u64) -> Option<(Stamp, Message)> {
        match checked.due {
            // A resend that names a time has less of its delay left, and so may belong to another level.
            Some(_) => self.latest(self.state.queues_of(names::DELAY_TOPIC), fingerprint),
            None => self.latest(self.state.queues_of_slot(checked.slot), fingerprint),
        }
    }

    /// Where `queue` still holds this copy, which the broker has made before.
    pub(super) fn first_copy(&self, queue: QueueId, fingerprint: u64, message: &Message) -> Option<Offset> {
        let (stamp, copy) = self.latest([queue], fingerprint)?;
        (stamp.offset >= self.state.queue(queue).start && is_same(&copy, message)).then_some(stamp.offset)
    }

    pub(in crate::shard) fn check_room(&mut self, id: TopicId, messages: &[Checked<'_>]) -> Result<()> {
        let bytes: u64 = messages.iter().map(|checked| checked.message.size() as u64).sum();
        let delays = messages.iter().any(|checked| checked.due.is_some());
        if bytes > self.live.room.sends {
            self.live.room.sends = 0;
            return Err(disk_is_full());
        }
        // Delayed messages are not counted by topic, so all of them count against a delayed send.
        let waiting = delays
            .then(|| self.state.topic_ids.get(names::DELAY_TOPIC))
            .flatten()
            .map_or(0, |id| self.state.topics[id].bytes);
        let topic = self.state.topic_mut(id);
        if topic.quota_share(WhenFull::Refuse).is_some_and(|share| topic.bytes + waiting + bytes > share) {
            topic.live.over_quota = 2;
            return Err(Full.because(format!(
                "topic {} has reached its quota, so sends are refused until messages expire; raise spec.quota, \
                 shorten spec.retention, or deal with the groups in status.retainedBy",
                topic.config.name
            )));
        }
        Ok(())
    }

    pub(in crate::shard) fn check_room_for_copies(&self) -> Result<()> {
        if self.live.room.copies > 0 { Ok(()) } else { Err(disk_is_full()) }
    }

    /// Stores a message that the broker itself has made, unless `fingerprint` shows that it has done so before.
    pub(in crate::shard) fn store(&mut self, queue: QueueId, message: &Message, fingerprint: u64) -> Option<Offset> {
        let is_new = self.first_copy(queue, fingerprint, message).is_none();
        is_new.then(|| self.store_with(queue, message, &Facts::of(message), fingerprint).1)
    }

    /// Stores a message that a producer has sent.
    pub(in crate::shard) fn accept(&mut self, checked: &Checked<'_>, fingerprint: u64) -> Option<(QueueId, Offset)> {
        let Checked { slot, message, facts, due } = checked;
        let Some(due) = due else { return Some(self.store_with(*slot, message, facts, fingerprint)) };
        self.store_delayed(*slot, message, *due, fingerprint);
        None
    }

    /// The time that a message gets if it is stored in this turn.
    pub fn store_time(&self) -> Millis {
        self.now.time.max(self.state.clock)
    }

    pub(super) fn store_with(
        &mut self,
        slot: SlotId,
        message: &Message,
        facts: &Facts<'_>,
        fingerprint: u64,
    ) -> (QueueId, Offset) {
        let stored_at = self.store_time();
        self.changes += 1;
        self.live.version.flow += 1;
        let topic = self.state.topic_mut(slot.topic);
        let queue = QueueId { number: topic.queue_for(slot.number), ..slot };
        let (offset, id) = (topic.queue_mut(queue.number).end, key_id(facts.key));
        let is_lone = facts.unordered && facts.key.is_empty() && !names::is_system_topic(&topic.config.name);
        let names_slots = topic.table.as_ref().is_some_and(|table| table.names_slots());
        let key = match () {
            () if is_lone => lone_key(offset),
            () if names_slots => id.in_slot(slot.number),
            // So that the dead letters of one slot can be found, and resolved, by the index alone.
            () if facts.key.is_empty()
                && names::dead_letter_group(&topic.config.name).is_some()
                && let Some(origin) = message.properties.parsed(properties::ORIGIN_SLOT) =>
            {
                id.in_slot(origin)
            }
            () => id,
        };
        let stamp = Stamp { queue, offset, traits: Traits { stored_at, key, tag: tag_hash(facts.tag), fingerprint } };
        topic.live.count(usize::from(queue.number - topic.first));
        if topic.table.is_some() {
            topic.live.count_slot(usize::from(slot.number - topic.first));
        }
        if !facts.key.is_empty() {
            let home = if names_slots { slot } else { queue };
            topic.live.count_key(id, facts.key, queue.number, self.live.version.flow);
            if let Some(other) = self.live.routes_seen.swap(id, home) {
                topic.live.note_split(id, facts.key, [other, home.number]);
            }
        }
        let size = self.log.append(&stamp, message);
        self.state.stored(&stamp, size);
        self.live.room = self.live.room.less(size.into());
        if fingerprint != 0 {
            self.resends.insert(fingerprint, queue, offset);
        }
        (queue, offset)
    }
}
