//! Sends of stock Remoting producers, whose ids do not tell a retry from a new message.

use std::net::{IpAddr, SocketAddr};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    model::{Message, Millis, Offset, QueueId, SlotNumber, Stamp, TopicId},
    shard::{
        Result, Turn,
        sending::{
            delay,
            resend::{port_of, with_port},
            send::{Checked, Places},
            senders::{Answer, Attempt, Disconnect, Producer},
        },
    },
};

/// Makes fingerprints that cover a message's topic, id and producer, and name the connection that it came on.
#[derive(Clone, Copy)]
struct Identity {
    seed: u64,
    port: u16,
}

impl Identity {
    fn new(topic: TopicId, producer: &Producer<'_>) -> Self {
        let ip = match producer.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let seed = xxh3_64_with_seed(producer.group, xxh3_64_with_seed(&ip.octets(), topic.0.into()));
        Self { seed, port: producer.address.port() }
    }

    fn fingerprint(self, checked: &Checked<'_>) -> u64 {
        match checked.facts.id {
            [] => 0,
            id => with_port(xxh3_64_with_seed(id, self.seed) | 1, self.port),
        }
    }
}

/// For each message of a retry: where its copy is, and the attempt to remember for that.
type Copies = Vec<((QueueId, Offset), Attempt)>;

fn is_copy(copy: &Message, checked: &Checked<'_>) -> bool {
    let Checked { message, slot, due, .. } = checked;
    (copy.flag, copy.system_flag, &copy.body) == (message.flag, message.system_flag, &message.body)
        && if due.is_some() { delay::waits_as(copy, *slot, message) } else { copy.properties == message.properties }
}

impl Turn<'_> {
    /// Like [`Self::send`]. The messages are dropped only if all of them can be retries. Any other send is refused
    /// unless it is `allowed`.
    pub fn stock_send(
        &mut self,
        topic: &str,
        producer: &Producer<'_>,
        messages: &[(SlotNumber, Message)],
        allowed: Result<()>,
    ) -> Result<Places> {
        let topic = self.check_send(topic, messages)?;
        let (mut checked, identity) = (self.check_each(topic, messages)?, Identity::new(topic, producer));
        // Retries are looked up before room is asked for, so that a full disk does not refuse what it has stored.
        if let Some(copies) = self.find_copies(producer, identity, &checked) {
            copies.iter().for_each(|(place, repeat)| self.live.senders.note_retry(*place, *repeat));
            let places = copies.into_iter().zip(&checked);
            return Ok(places.map(|((place, _), checked)| checked.due.is_none().then_some(place)).collect());
        }
        self.log.check_postponed().and(allowed)?;
        self.check_room(topic, &checked)?;
        let accept = |checked: &mut Checked<'_>| {
            // A Remoting producer chooses its queue, and so expects order. The property that says otherwise can only
            // have been copied from a gRPC message that it forwards.
            checked.facts.unordered = false;
            self.accept(checked, identity.fingerprint(checked))
        };
        Ok(checked.iter_mut().map(accept).collect())
    }

    /// Whether a send would be dropped as a retry.
    pub(super) fn is_stored(&self, topic: &str, producer: &Producer<'_>, messages: &[(SlotNumber, Message)]) -> bool {
        let Ok(topic) = self.check_send(topic, messages) else { return false };
        let identity = Identity::new(topic, producer);
        self.check_each(topic, messages).is_ok_and(|checked| self.find_copies(producer, identity, &checked).is_some())
    }

    /// Call it before the first send of a session, and [`Self::producer_disconnected`] when that session ends.
    pub fn producer_connected(&mut self, address: SocketAddr) {
        self.live.senders.connected(address);
    }

    pub fn producer_disconnected(&mut self, address: SocketAddr, how: Disconnect) {
        let at = self.store_time();
        self.live.senders.disconnected(address, how, at);
    }

    /// Notes that a stock send, which was taken at this [`Self::store_time`], is answered only now.
    pub fn answered_slowly(&mut self, taken_at: Millis) {
        self.live.senders.answered_slowly(taken_at, self.now.time);
    }

    fn find_copies(&self, producer: &Producer<'_>, identity: Identity, all: &[Checked<'_>]) -> Option<Copies> {
        let mut found = Copies::new();
        for checked in all {
            let (stamp, copy) = self.latest_for(checked, identity.fingerprint(checked))?;
            let (place, born_at) = ((stamp.queue, stamp.offset), checked.message.born_at);
            let repeat = Attempt { port: identity.port, born_at, taken_at: self.now.time, answer: Answer::Given };
            // A batch can hold one message object twice, and one copy must not stand in for both.
            let before = found.iter().rfind(|((queue, _), _)| *queue == stamp.queue);
            let last = self.last_attempt(&stamp, &copy);
            let topic = &self.state.topics[&stamp.queue.topic];
            let slot = topic.slot_of(stamp.traits.key, (stamp.queue.number, stamp.offset));
            if before.is_some_and(|(before, _)| *before >= place)
                || slot.is_some_and(|slot| slot != checked.slot.number)
                || !is_copy(&copy, checked)
                || !self.live.senders.can_be_retry(producer, &last, &repeat)
                || !self.live.senders.can_note_retries()
            {
                return None;
            }
            // An older attempt that arrives late says nothing about the answer that the sender is waiting for.
            found.push((place, if repeat.born_at < last.born_at { last } else { repeat }));
        }
        Some(found)
    }

    fn last_attempt(&self, stamp: &Stamp, copy: &Message) -> Attempt {
        let topic = &self.state.topics[&stamp.queue.topic];
        let own = topic.live.total(usize::from(stamp.queue.number - topic.first));
        let answer =
            if stamp.offset + own < self.state.queue(stamp.queue).end { Answer::Unknown } else { Answer::Given };
        let (port, taken_at) = (port_of(stamp.traits.fingerprint), stamp.traits.stored_at);
        let first = Attempt { port, born_at: copy.born_at, taken_at, answer };
        let last = self.live.senders.last_retry((stamp.queue, stamp.offset)).unwrap_or(first);
        if stamp.offset < self.log.end(stamp.queue) { last } else { Attempt { answer: Answer::Waiting, ..last } }
    }
}
