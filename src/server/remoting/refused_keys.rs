//! The keys for which a stock client has been refused a send while it had later ones on their way. The leader refuses
//! those too, but if they are repeated, only the client's own replica still knows why.

use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct RefusedKeys {
    /// For each key, the last request that had arrived by its latest refusal.
    last_behind: FxHashMap<u64, u64>,
}

impl RefusedKeys {
    /// `oldest` gives the number of the oldest send that is still unanswered.
    pub fn note(&mut self, keys: &[u64], last: u64, oldest: impl FnOnce() -> u64) {
        if self.last_behind.len() + keys.len() > self.last_behind.capacity() {
            let oldest = oldest();
            self.last_behind.retain(|_, last| *last >= oldest);
            self.last_behind.reserve(self.last_behind.len());
        }
        self.last_behind.extend(keys.iter().map(|key| (*key, last)));
    }

    pub fn bars(&self, number: u64, keys: &[u64]) -> bool {
        keys.iter().any(|key| self.last_behind.get(key).is_some_and(|last| number <= *last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_bars_only_what_had_arrived_by_its_refusal() {
        let mut refused = RefusedKeys::default();
        refused.note(&[7], 3, || 1);
        assert_eq!([refused.bars(3, &[8, 7]), refused.bars(4, &[7]), refused.bars(3, &[8])], [true, false, false]);
    }

    #[test]
    fn endless_refusals_take_memory_only_for_the_sends_that_are_unanswered() {
        let mut refused = RefusedKeys::default();
        for number in 0..100_000 {
            refused.note(&[number], number + 10, || number);
            assert!(refused.bars(number, &[number.saturating_sub(10)]));
        }
        assert!(refused.last_behind.capacity() < 200);
    }
}
