//! Time in which consumers could not renew their leases through no fault of theirs. It must not count against them.

use std::time::Duration;

use tokio::time::Instant;

use super::raft::LEADER_LEASE;

/// Leases are extended in steps of at least this, since each step goes through all members.
const STEP: Duration = Duration::from_millis(200);
/// Waits for a round extend leases by up to this, and then by a quarter of the time that passes. So a dead consumer's lease
/// ends however many bursts there are.
const MOST_CREDIT: Duration = Duration::from_secs(15);

pub(super) struct LostTime {
    ticked_at: Instant,
    extended_at: Instant,
    /// The wait for a round that leases allow for already.
    allowed_wait: Duration,
    credit: Duration,
}

impl LostTime {
    pub fn new(now: Instant) -> Self {
        Self { ticked_at: now, extended_at: now, allowed_wait: Duration::ZERO, credit: MOST_CREDIT }
    }

    /// By how much to extend the leases: for a stall of the leader, or because the `wait` for a round has grown. Joins and
    /// polls renew leases too, and they go in rounds.
    pub fn at_tick(&mut self, now: Instant, wait: Duration) -> Option<Duration> {
        let gap = now - std::mem::replace(&mut self.ticked_at, now);
        self.allowed_wait = self.allowed_wait.min(wait);
        self.credit = MOST_CREDIT.min(self.credit + gap / 4);
        let grown = (wait - self.allowed_wait).min(now - self.extended_at).min(self.credit);
        let lost = if gap > LEADER_LEASE { gap } else { grown };
        (lost >= STEP).then(|| {
            (self.extended_at, self.allowed_wait) = (now, self.allowed_wait + lost);
            self.credit -= grown.min(lost);
            lost
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sum of the extensions, for a tick every 50 ms with each of these waits.
    fn extended(waits: impl IntoIterator<Item = u64>) -> u128 {
        let mut now = Instant::now();
        let mut lost_time = LostTime::new(now);
        let tick = |wait| {
            now += Duration::from_millis(50);
            lost_time.at_tick(now, Duration::from_millis(wait))
        };
        waits.into_iter().filter_map(tick).sum::<Duration>().as_millis()
    }

    #[test]
    fn leases_are_extended_as_the_wait_grows_and_never_by_more_than_the_time_that_passes() {
        assert_eq!(extended([150; 100]), 0);
        assert_eq!(extended([1_000; 100]), 1_000);
        assert_eq!(extended((1..=100).map(|tick| 50 * tick)), 5_000);
        assert_eq!(extended((0..100).map(|tick| tick % 2 * 9_000)), 5_000);
    }

    #[test]
    fn endless_bursts_do_not_keep_a_lease_for_ever() {
        let ten_minutes = extended((0..12_000).map(|tick| tick % 2 * 9_000));
        assert!((160_000..=165_000).contains(&ten_minutes), "{ten_minutes}");
    }
}
