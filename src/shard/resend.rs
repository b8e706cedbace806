//! Finds the earlier copy of a stock client's resend, in fixed memory.
//!
//! A hit is only a hint, which the caller confirms against the stored message. So the table may hold
//! entries that were never committed, and needs no care when the leader changes.

use crate::model::{Millis, Offset};

/// A resend is matched while its first copy is this young, and among the last [`GENERATION`] sends of the shard.
pub const RESEND_WINDOW: Millis = 600_000;
pub(super) const GENERATION: usize = if cfg!(test) { 1 << 10 } else { 1 << 20 };
const SLOTS: usize = 2 * GENERATION;

/// Two open-addressed tables, each at most half full. When the newer one is, the older one is emptied.
/// A slot holds the high half of a fingerprint and the low half of an offset.
pub struct Resends {
    /// The tables are interleaved, so that one miss of the processor's cache serves both.
    slots: Vec<[u64; 2]>,
    newer: usize,
    in_newer: usize,
}

impl Default for Resends {
    fn default() -> Self {
        Self { slots: vec![[0; 2]; SLOTS], newer: 0, in_newer: 0 }
    }
}

fn slots(fingerprint: u64) -> impl Iterator<Item = usize> {
    (0..SLOTS).map(move |step| (fingerprint as usize).wrapping_add(step) % SLOTS)
}

/// Never 0, which marks a free slot.
fn label(fingerprint: u64) -> u64 {
    (fingerprint >> 32).max(1)
}

impl Resends {
    pub fn insert(&mut self, fingerprint: u64, offset: Offset) {
        if self.in_newer == GENERATION {
            (self.newer, self.in_newer) = (1 - self.newer, 0);
            self.slots.iter_mut().for_each(|pair| pair[self.newer] = 0);
        }
        let value = label(fingerprint) << 32 | offset & 0xffff_ffff;
        let slot = slots(fingerprint).find(|&slot| [0, value].contains(&self.slots[slot][self.newer]));
        let slot = &mut self.slots[slot.expect("the table is half empty")][self.newer];
        self.in_newer += usize::from(*slot == 0);
        *slot = value;
    }

    /// Offsets below `end` at which a message with this fingerprint may be.
    pub(super) fn candidates(&self, fingerprint: u64, end: Offset) -> impl Iterator<Item = Offset> {
        (0..2)
            .flat_map(move |table| {
                slots(fingerprint).map(move |slot| self.slots[slot][table]).take_while(|&value| value != 0)
            })
            .filter(move |value| value >> 32 == label(fingerprint))
            .filter_map(move |value| end.checked_sub(u64::from((end as u32).wrapping_sub(value as u32))))
            .filter(move |&offset| offset < end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_generation_of_sends_is_always_found_also_past_four_billion() {
        let fingerprint = |offset: u64| xxhash_rust::xxh3::xxh3_64(&offset.to_le_bytes());
        let (mut resends, first) = (Resends::default(), u64::from(u32::MAX) - 2000);
        for offset in first..first + 5 * GENERATION as u64 {
            resends.insert(fingerprint(offset), offset);
            let oldest = (offset + 1 - GENERATION as u64).max(first);
            assert_eq!(resends.candidates(fingerprint(oldest), offset + 1).collect::<Vec<_>>(), [oldest]);
        }
        assert_eq!(resends.candidates(fingerprint(first), u64::MAX).count(), 0);
    }
}
