//! A stock producer can have more sends on their way when one is refused. Storing a later one of the same key would put
//! it ahead of the refused one, so it is refused too.
//!
//! A replica repeats the sends whose answers it has missed. One that was refused must then not be stored behind a later one
//! of its queue that was not.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashSet;

use crate::{
    model::{Message, QueueNumber, RefusalKind::Busy, TopicId},
    shard::{Producer, Result, Turn, sending::send::Places},
};

/// What one session knows of its client's refused sends.
#[derive(Default)]
pub struct Gaps {
    /// The keys for which a send was refused, each with its topic and producer group.
    refused_keys: FxHashSet<u64>,
    /// The queues that hold a send which is about to be repeated.
    stored_in: FxHashSet<(TopicId, QueueNumber)>,
    /// The earlier requests for those queues that are not stored.
    overtaken: FxHashSet<i32>,
}

impl Gaps {
    /// Call it whenever all that the client had sent has been handled.
    pub fn forget_refusals(&mut self) {
        self.refused_keys = FxHashSet::default();
    }

    fn check(&self, send: &StockSend<'_>) -> Result<()> {
        if self.overtaken.contains(&send.request) {
            Err(Busy.because("this send's answer was lost, and a later send to its queue is stored; it was probably refused, so send it again"))
        } else if !self.refused_keys.is_empty() && send.keys().any(|key| self.refused_keys.contains(&key)) {
            Err(Busy
                .because("an earlier send with this key was refused, and this one would leave a gap; send both again"))
        } else {
            Ok(())
        }
    }
}

/// One request of a stock producer.
pub struct StockSend<'a> {
    pub topic: &'a str,
    pub producer: Producer<'a>,
    /// Its number on the connection.
    pub request: i32,
    /// Each with its queue, counted from this shard's first.
    pub messages: Vec<(QueueNumber, Message)>,
    /// The result of the checks that are too slow for a turn.
    pub checked: Result<()>,
}

impl StockSend<'_> {
    /// A sender that hears no answer cannot mend a gap, so one-way sends have no keys here.
    fn keys(&self) -> impl Iterator<Item = u64> {
        let keys = self.messages.iter().filter(|_| !self.producer.one_way).filter_map(|(_, message)| message.key());
        keys.map(|key| BuildHasherDefault::<DefaultHasher>::default().hash_one((self.topic, self.producer.group, key)))
    }
}

impl Turn<'_> {
    pub fn stock_send_without_gap(&mut self, mut send: StockSend<'_>, gaps: &mut Gaps) -> Result<Places> {
        let stored =
            send.checked.clone().and_then(|()| self.renumber(&mut send)).and_then(|()| match gaps.check(&send) {
                Ok(()) => self.stock_send(send.topic, &send.producer, &send.messages),
                Err(refusal) => self.stored_before(send.topic, &send.producer, &send.messages).ok_or(refusal),
            });
        if !self.is_postponed() {
            gaps.overtaken.remove(&send.request);
            if stored.is_err() {
                gaps.refused_keys.extend(send.keys());
            }
        }
        stored
    }

    /// Looks at a send that is about to be repeated. Call it for all of them, the last one first.
    pub fn stock_review_send(&mut self, mut send: StockSend<'_>, gaps: &mut Gaps) {
        let (Ok(topic), Ok(())) = (self.state.topic_id(send.topic), self.renumber(&mut send)) else { return };
        let queue = (topic, send.messages[0].0);
        if self.stored_before(send.topic, &send.producer, &send.messages).is_some() {
            gaps.stored_in.insert(queue);
        } else if !self.is_postponed() && gaps.stored_in.contains(&queue) {
            gaps.overtaken.insert(send.request);
        }
    }

    /// Counts the send's queues from the topic's first.
    fn renumber(&self, send: &mut StockSend<'_>) -> Result<()> {
        let first = self.state.first_queue(send.topic)?;
        send.messages.iter_mut().for_each(|(queue, _)| *queue = first.saturating_add(*queue));
        Ok(())
    }
}
