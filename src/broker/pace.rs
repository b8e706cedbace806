//! Keeping a burst of requests from crowding out Raft and the sends, which run on the same threads.
//!
//! A new leader gets every waiting poll at once, and a rebalance makes every member of a group ask for the list of all.
//! Such requests queue up and go in rounds, and whatever else is ready runs between two rounds.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, SemaphorePermit},
    time::Instant,
};

/// A round has as many turns as would have taken this long in the one before.
const ROUND: Duration = Duration::from_millis(4);
/// A round whose turns are suddenly slow is cut short after this time.
const OVERRUN: Duration = Duration::from_millis(20);
const MOST_TURNS: u32 = 512;

pub(super) struct Pace {
    /// A permit for each turn that is left in this round.
    turns: Semaphore,
    used_up: Notify,
    round: Mutex<Round>,
}

#[derive(Default)]
struct Round {
    turns: u32,
    took: Duration,
    /// How long the latest turn had waited. It is carried into the next round.
    waited: Duration,
}

impl Round {
    fn turns_in_next(&self) -> u32 {
        let fitting = (ROUND * self.turns).as_nanos() / self.took.as_nanos().max(1);
        fitting.min((2 * self.turns).min(MOST_TURNS).into()).max(1) as u32
    }
}

impl Pace {
    pub fn new() -> Self {
        Self { turns: Semaphore::new(1), used_up: Notify::new(), round: Mutex::default() }
    }

    /// Takes `turn` in the first round that has room for it.
    pub async fn take<T>(&self, turn: impl FnOnce() -> T) -> T {
        let arrived = Instant::now();
        self.ask_for_round();
        while self.turns.acquire().await.is_ok_and(|permit| !self.spend(permit)) {}
        let (began, result) = (Instant::now(), turn());
        let mut round = self.round.lock();
        *round = Round { turns: round.turns + 1, took: round.took + began.elapsed(), waited: began - arrived };
        result
    }

    pub fn latest_wait(&self) -> Duration {
        self.round.lock().waited
    }

    /// Uses the permit up. False if the round has overrun, and the turn must queue again.
    fn spend(&self, permit: SemaphorePermit<'_>) -> bool {
        permit.forget();
        self.ask_for_round();
        self.round.lock().took < OVERRUN
    }

    fn ask_for_round(&self) {
        if self.turns.available_permits() == 0 {
            self.used_up.notify_one();
        }
    }

    /// Begins the rounds. Once this is dropped, no turn waits any more.
    pub async fn run(&self) -> ! {
        let _closing = scopeguard::guard(&self.turns, Semaphore::close);
        loop {
            self.used_up.notified().await;
            tokio::task::yield_now().await;
            if self.turns.available_permits() == 0 {
                let round = &mut *self.round.lock();
                self.turns.add_permits(round.turns_in_next() as usize);
                *round = Round { waited: round.waited, ..Round::default() };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn a_round_shrinks_to_fit_its_time_at_once_and_grows_by_doubling() {
        let next =
            |turns, micros| Round { turns, took: Duration::from_micros(micros), ..Round::default() }.turns_in_next();
        assert_eq!([next(64, 64_000), next(64, 640_000), next(0, 0)], [4, 1, 1]);
        assert_eq!([next(1, 0), next(8, 80), next(512, 512)], [2, 16, 512]);
    }

    #[tokio::test]
    async fn a_large_round_whose_turns_are_suddenly_slow_is_cut_short() {
        let (pace, taken) = (Pace::new(), Cell::new(0));
        pace.turns.add_permits(100);
        let slow = || {
            std::thread::sleep(OVERRUN / 4);
            taken.set(taken.get() + 1);
        };
        let mut all = join_all((0..20).map(|_| pace.take(slow)));
        assert!(futures_util::poll!(&mut all).is_pending() && taken.get() <= 4);
        tokio::select! {
            never = pace.run() => never,
            _ = all => assert_eq!(taken.get(), 20),
        }
    }
}
