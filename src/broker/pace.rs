//! Keeping the turns of many polls from crowding out Raft and the other requests, which run on the same threads.
//!
//! A new leader gets every waiting poll at once. They go in rounds, in order of arrival, and whatever else is ready runs
//! between two rounds.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};

/// A round has as many turns as would have taken this long in the one before.
const ROUND: Duration = Duration::from_millis(2);
/// This bounds a round whose turns are suddenly slow.
const MOST_TURNS: u32 = 64;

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
        self.ask_for_round();
        if let Ok(permit) = self.turns.acquire().await {
            permit.forget();
        }
        let (began, result) = (Instant::now(), turn());
        let mut round = self.round.lock();
        *round = Round { turns: round.turns + 1, took: round.took + began.elapsed() };
        self.ask_for_round();
        result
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
                let ended = std::mem::take(&mut *self.round.lock());
                self.turns.add_permits(ended.turns_in_next() as usize);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_shrinks_to_fit_its_time_at_once_and_grows_by_doubling() {
        let next = |turns, micros| Round { turns, took: Duration::from_micros(micros) }.turns_in_next();
        assert_eq!([next(64, 64_000), next(64, 640_000), next(0, 0)], [2, 1, 1]);
        assert_eq!([next(1, 0), next(8, 80), next(64, 640)], [2, 16, 64]);
    }
}
