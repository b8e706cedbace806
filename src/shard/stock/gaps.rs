//! A stock producer can have more sends on their way when one is refused. Storing a later one of the same key would put
//! it ahead of the refused one, so it is refused too.
//!
//! A replica repeats the sends whose answers it has missed. One that was refused must then not be stored behind a later one
//! of its slot that was not. Nor must one be stored whose key's earlier refusal did reach the client.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    model::{Message, RefusalKind::Busy, SlotNumber, TopicId},
    shard::{Producer, Result, Turn, sending::send::Places},
};

/// What one session knows of its client's refused sends.
#[derive(Default)]
pub struct Gaps {
    /// The keys for which a send was refused, each with its topic and producer group.
    refused_keys: FxHashSet<u64>,
    /// The slots that hold a send which is about to be repeated.
    stored_in: FxHashSet<(TopicId, SlotNumber)>,
    /// The requests that are about to be repeated, and must be refused unless they are stored already.
    barred: FxHashMap<i32, Bar>,
    /// The last of the sends that are being repeated, until it has been handled.
    last_repeat: Option<i32>,
}

#[derive(Clone, Copy)]
enum Bar {
    Overtaken,
    BehindRefusal,
}

impl Gaps {
    /// Call it whenever all that has arrived is handled.
    pub fn forget_refusals(&mut self) {
        if self.last_repeat.is_none() {
            self.refused_keys = FxHashSet::default();
        }
    }

    fn check(&self, send: &StockSend<'_>) -> Result<()> {
        let is_behind = || !self.refused_keys.is_empty() && send.keys().any(|key| self.refused_keys.contains(&key));
        match self.barred.get(&send.request).copied().or_else(|| is_behind().then_some(Bar::BehindRefusal)) {
            Some(Bar::Overtaken) => Err(Busy.because("this send's answer was lost, and a later send to its queue is stored; it was probably refused, so send it again")),
            Some(Bar::BehindRefusal) => Err(Busy.because("an earlier send with this key was refused, and this one would leave a gap; send both again")),
            None => Ok(()),
        }
    }
}

/// One request of a stock producer.
pub struct StockSend<'a> {
    pub topic: &'a str,
    pub producer: Producer<'a>,
    /// Its number on the connection.
    pub request: i32,
    /// Each with its slot, counted from this shard's first.
    pub messages: Vec<(SlotNumber, Message)>,
    /// The result of the checks that are too slow for a turn.
    pub checked: Result<()>,
}

impl StockSend<'_> {
    fn keys(&self) -> impl Iterator<Item = u64> {
        gap_keys((self.topic, self.producer.group), self.producer.one_way, &self.messages)
    }
}

/// The keys in which a send leaves a gap if it is refused, each hashed with its topic and producer group. A sender that
/// hears no answer cannot mend a gap, so one-way sends have none.
pub fn gap_keys(scope: (&str, &[u8]), one_way: bool, messages: &[(SlotNumber, Message)]) -> impl Iterator<Item = u64> {
    let keys = messages.iter().filter(move |_| !one_way).filter_map(|(_, message)| message.key());
    keys.map(move |key| BuildHasherDefault::<DefaultHasher>::default().hash_one((scope, key)))
}

impl Turn<'_> {
    pub fn stock_send_without_gap(&mut self, mut send: StockSend<'_>, gaps: &mut Gaps) -> Result<Places> {
        let checked = send.checked.clone().and_then(|()| self.renumber(&mut send));
        let stored =
            checked.and_then(|()| self.stock_send(send.topic, &send.producer, &send.messages, gaps.check(&send)));
        if !self.is_postponed() {
            gaps.barred.remove(&send.request);
            gaps.last_repeat.take_if(|last| send.request.wrapping_sub(*last) >= 0);
            if stored.is_err() {
                gaps.refused_keys.extend(send.keys());
            }
        }
        stored
    }

    /// Looks at a send that is about to be repeated. Call it for all of them, the last one first.
    pub fn stock_review_send(&mut self, mut send: StockSend<'_>, is_behind_refusal: bool, gaps: &mut Gaps) {
        gaps.last_repeat.get_or_insert(send.request);
        if is_behind_refusal {
            gaps.barred.insert(send.request, Bar::BehindRefusal);
        }
        let (Ok(topic), Ok(())) = (self.state.topic_id(send.topic), self.renumber(&mut send)) else { return };
        let slot = (topic, send.messages[0].0);
        if self.is_stored(send.topic, &send.producer, &send.messages) {
            gaps.stored_in.insert(slot);
        } else if !self.is_postponed() && gaps.stored_in.contains(&slot) {
            gaps.barred.entry(send.request).or_insert(Bar::Overtaken);
        }
    }

    /// Counts the send's slots from the topic's first.
    fn renumber(&self, send: &mut StockSend<'_>) -> Result<()> {
        let first = self.state.first_queue(send.topic)?;
        send.messages.iter_mut().for_each(|(slot, _)| *slot = first.saturating_add(*slot));
        Ok(())
    }
}
