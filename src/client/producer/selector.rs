use std::sync::Arc;

use super::Message;
use crate::{
    model::{KeyHash, QueueNumber, Refusal, random_id},
    wire::native::Route,
};

type Choose = dyn Fn(&Message, QueueNumber) -> QueueNumber + Send + Sync;

/// How a producer chooses a message's queue. The choice never depends on which brokers are up.
///
/// A key's order holds only within one queue, so all producers of a key must choose alike.
#[derive(Clone, Default)]
pub enum Selector {
    /// By the topic's hash of the key. A producer's messages without a key all go to one queue, and so stay in order.
    #[default]
    KeyHash,
    /// Any queue, whatever the key.
    Random,
    /// Like [`Self::KeyHash`], among the queues whose shards are in these zones: RocketMQ's machine-room selector.
    Zones(Vec<String>),
    /// By a closure; see [`Self::custom`].
    Custom(Arc<Choose>),
}

impl Selector {
    /// `choose` gets a message and the topic's number of queues, and returns a number below that.
    ///
    /// ```
    /// use orderlymq::client::Selector;
    ///
    /// let urgent_apart = Selector::custom(|message, queues| if message.tag() == Some("urgent") { queues - 1 } else { 0 });
    /// ```
    pub fn custom(choose: impl Fn(&Message, QueueNumber) -> QueueNumber + Send + Sync + 'static) -> Self {
        Self::Custom(Arc::new(choose))
    }
}

/// A selector, fitted to one topic.
pub(super) struct Chooser {
    selector: Selector,
    key_hash: KeyHash,
    candidates: Vec<QueueNumber>,
    /// The candidate for messages without a key.
    keyless: QueueNumber,
}

impl Chooser {
    pub fn new(selector: Selector, route: &Route) -> Result<Self, Refusal> {
        let zone_of = |shard| route.shards.get(usize::from(shard)).and_then(|shard| shard.zone.as_ref());
        let candidates: Vec<_> = match &selector {
            Selector::Zones(zones) => {
                // An unknown zone is refused. If a misspelt one were ignored, keys would move on the day that someone
                // corrects it.
                let used: Vec<_> = route.placement.ranges().filter_map(|(shard, _)| zone_of(shard)).collect();
                if zones.is_empty() || !zones.iter().all(|zone| used.contains(&zone)) {
                    return Err(Refusal::invalid(format!(
                        "the selector names the zones {zones:?}, and the topic has queues in {used:?}; choose among those"
                    )));
                }
                let chosen = |shard| zone_of(shard).is_some_and(|zone| zones.contains(zone));
                route.placement.ranges().filter(|(shard, _)| chosen(*shard)).flat_map(|(_, queues)| queues).collect()
            }
            _ => (0..route.placement.slots()).collect(),
        };
        let keyless = (random_id() % candidates.len() as u64) as QueueNumber;
        Ok(Self { selector, key_hash: route.key_hash, candidates, keyless })
    }

    pub fn queue(&self, message: &Message) -> Result<QueueNumber, Refusal> {
        let count = self.candidates.len() as QueueNumber;
        let index = match (&self.selector, message.key()) {
            (Selector::Custom(choose), _) => choose(message, count),
            (Selector::Random, _) => fastrand::u16(..count),
            (_, None) => self.keyless,
            (_, Some(key)) => self.key_hash.queue(key, count)?,
        };
        let missing =
            || Refusal::invalid(format!("the topic has no queue or slot {index}; choose from 0 to {}", count - 1));
        self.candidates.get(usize::from(index)).copied().ok_or_else(missing)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::model::{Placement, ShardAddress, Span};

    /// Queues 0 and 1 are in the east, 2 and 3 in the west, 4 and 5 in the east again.
    fn chooser(selector: Selector) -> Result<Chooser, Refusal> {
        let shards =
            ["east", "west", "east"].map(|zone| ShardAddress { zone: Some(zone.into()), ..Default::default() });
        let placement = Placement((0..3).map(|shard| Span { shard, slots: 2 }).collect());
        Chooser::new(selector, &Route { placement, listed: None, key_hash: KeyHash::Md5, shards: shards.into() })
    }

    fn queues_of(selector: Selector, key: impl Fn(u32) -> u32) -> Vec<QueueNumber> {
        let chooser = chooser(selector).unwrap();
        let queues = (0..500).map(|n| chooser.queue(&Message::new("").with_key(key(n).to_string())).unwrap());
        queues.collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn a_key_has_one_queue_unless_the_selector_is_random() {
        assert_eq!(queues_of(Selector::KeyHash, |_| 7), [KeyHash::Md5.queue("7", 6).unwrap()]);
        assert_eq!(queues_of(Selector::Zones(vec!["east".into()]), |_| 7).len(), 1);
        assert_eq!(queues_of(Selector::Random, |_| 7), [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn zones_narrow_the_choice_and_an_unknown_one_is_refused() {
        assert_eq!(queues_of(Selector::Zones(vec!["east".into()]), |n| n), [0, 1, 4, 5]);
        assert!(chooser(Selector::Zones(vec!["east".into(), "wset".into()])).is_err());
        assert!(chooser(Selector::Zones(Vec::new())).is_err());
    }

    #[test]
    fn a_closure_cannot_choose_a_queue_that_is_not_there() {
        assert_eq!(queues_of(Selector::custom(|_, queues| queues - 1), |n| n), [5]);
        assert!(chooser(Selector::custom(|_, queues| queues)).unwrap().queue(&Message::new("")).is_err());
    }
}
