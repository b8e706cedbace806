//! The leader's rough picture of recent sends: busy queues, hot keys, and keys sent to two queues.

use crate::{
    model::{KeyId, Millis, QueueNumber, SlotId, SlotNumber},
    wire::report::{HotKey, SplitKey},
};

/// Counts cover the present window and the one before.
pub const WINDOW: Millis = 10_000;
/// One send in this many is looked at for hot keys.
const SAMPLE: u64 = 8;
const COUNTERS: usize = 24;
const REPORTED: usize = 5;
/// A split key is reported for this many windows after it was last seen.
const SPLIT_WINDOWS: u8 = 30;

#[derive(Debug, Clone, Default)]
pub struct Traffic {
    /// By queue on this shard.
    sends: Vec<Sends>,
    /// By slot on this shard, if the topic is elastic. Newer window first.
    slots: Vec<[u64; 2]>,
    /// Misra-Gries counters: any key with more than one send in `COUNTERS` is among them.
    keys: Vec<Counter>,
    splits: Vec<(KeyId, SplitKey, u8)>,
    /// For how many more windows to report that a send was refused for the quota.
    pub over_quota: u8,
}

#[derive(Debug, Clone, Default)]
struct Sends {
    /// Newer window first.
    counts: [u64; 2],
    total: u64,
}

#[derive(Debug, Clone)]
struct Counter {
    id: KeyId,
    key: String,
    queue: QueueNumber,
    counts: [u64; 2],
}

fn text(key: &[u8]) -> String {
    String::from_utf8_lossy(&key[..key.len().min(128)]).into()
}

impl Traffic {
    pub fn count(&mut self, local_queue: usize) {
        if self.sends.len() <= local_queue {
            self.sends.resize(local_queue + 1, Sends::default());
        }
        let sends = &mut self.sends[local_queue];
        sends.counts[0] += 1;
        sends.total += 1;
    }

    pub fn count_slot(&mut self, local_slot: usize) {
        if self.slots.len() <= local_slot {
            self.slots.resize(local_slot + 1, [0; 2]);
        }
        self.slots[local_slot][0] += 1;
    }

    pub fn recent_in_slot(&self, local_slot: usize) -> u64 {
        self.slots.get(local_slot).map_or(0, |counts| counts[0] + counts[1])
    }

    /// How many of a queue's messages this leader has stored.
    pub fn total(&self, local_queue: usize) -> u64 {
        self.sends.get(local_queue).map_or(0, |sends| sends.total)
    }

    /// `nonce` differs from one send to the next.
    pub fn count_key(&mut self, id: KeyId, key: &[u8], queue: QueueNumber, nonce: u64) {
        if !(nonce.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40).is_multiple_of(SAMPLE) {
            return;
        }
        if let Some(counter) = self.keys.iter_mut().find(|counter| counter.id == id) {
            (counter.queue, counter.counts[0]) = (queue, counter.counts[0] + 1);
        } else if self.keys.len() < COUNTERS {
            self.keys.push(Counter { id, key: text(key), queue, counts: [1, 0] });
        } else {
            self.keys.retain_mut(|Counter { counts, .. }| {
                counts[usize::from(counts[1] > 0)] -= 1;
                *counts != [0; 2]
            });
        }
    }

    pub fn note_split(&mut self, id: KeyId, key: &[u8], queues: [QueueNumber; 2]) {
        if let Some((_, _, left)) = self.splits.iter_mut().find(|(found, ..)| *found == id) {
            *left = SPLIT_WINDOWS;
        } else if self.splits.len() < REPORTED {
            self.splits.push((id, SplitKey { key: text(key), queues }, SPLIT_WINDOWS));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.over_quota == 0
    }

    pub fn rotate(&mut self) {
        let counts = self.sends.iter_mut().map(|sends| &mut sends.counts);
        let counts = counts.chain(&mut self.slots).chain(self.keys.iter_mut().map(|counter| &mut counter.counts));
        counts.for_each(|counts| *counts = [0, counts[0]]);
        self.keys.retain(|counter| counter.counts != [0; 2]);
        self.splits.retain_mut(|(_, _, left)| {
            *left -= 1;
            *left > 0
        });
        self.over_quota = self.over_quota.saturating_sub(1);
    }

    pub fn recent(&self, local_queue: usize) -> u64 {
        self.sends.get(local_queue).map_or(0, |sends| sends.counts[0] + sends.counts[1])
    }

    pub fn hot_keys(&self) -> Vec<HotKey> {
        let hot = |Counter { key, queue, counts, .. }: &Counter| {
            let count = counts[0] + counts[1];
            // A few samples can hit one key by chance, so they do not make it hot.
            (count > 3).then(|| HotKey { key: key.clone(), queue: *queue, recent: count * SAMPLE })
        };
        let mut keys: Vec<_> = self.keys.iter().filter_map(hot).collect();
        keys.sort_by_key(|key| std::cmp::Reverse(key.recent));
        keys.truncate(REPORTED);
        keys
    }

    pub fn split_keys(&self) -> Vec<SplitKey> {
        self.splits.iter().map(|(_, split, _)| split.clone()).collect()
    }
}

/// The last slot of recently seen keys. An entry holds 48 bits of hash and a slot's number.
pub struct KeyRoutes(Vec<u64>);

impl Default for KeyRoutes {
    fn default() -> Self {
        Self(vec![0; 1 << 15])
    }
}

impl KeyRoutes {
    /// The other slot that this key was last sent to, if any.
    pub fn swap(&mut self, key: KeyId, slot: SlotId) -> Option<SlotNumber> {
        let hash = key.0 ^ u64::from(slot.topic.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (at, new) = (hash as usize % self.0.len(), hash & !0xffff | u64::from(slot.number));
        let old = std::mem::replace(&mut self.0[at], new);
        (old != new && old >> 16 == new >> 16).then_some(old as SlotNumber)
    }
}
