//! A stock producer can have more sends on their way when one is refused. Storing a later one of the same key would put
//! it ahead of the refused one, so it is refused too.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashSet;

use crate::{
    model::{Message, QueueNumber, RefusalKind::Busy},
    shard::{Producer, Result, Turn, sending::send::Places},
};

/// The keys for which a connection's send was refused, each with its topic and producer group. The connection begins
/// with an empty set again once its client has been given the answers to all its sends.
#[derive(Default)]
pub struct RefusedKeys(FxHashSet<u64>);

/// One request of a stock producer.
pub struct StockSend<'a> {
    pub topic: &'a str,
    pub producer: Producer<'a>,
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
    pub fn stock_send_without_gap(&mut self, mut send: StockSend<'_>, refused: &mut RefusedKeys) -> Result<Places> {
        let stored = send.checked.clone().and_then(|()| self.state.first_queue(send.topic)).and_then(|first| {
            if !refused.0.is_empty() && send.keys().any(|key| refused.0.contains(&key)) {
                let why = "an earlier send with this key was refused, and this one would leave a gap; send both again";
                return Err(Busy.because(why));
            }
            send.messages.iter_mut().for_each(|(queue, _)| *queue = first.saturating_add(*queue));
            self.stock_send(send.topic, &send.producer, &send.messages)
        });
        if stored.is_err() && !self.is_postponed() {
            refused.0.extend(send.keys());
        }
        stored
    }
}
