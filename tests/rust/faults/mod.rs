//! Three replicas under load and a schedule of faults, judged by the history checker.
//!
//! For a long run: `FAULTS=500 SEED=7 cargo test --test rust every_promise_holds -- --nocapture`.

pub mod load;
mod schedule;

use load::{Load, QUEUES, group_for_load};
use orderlymq::model::Ordering;
use schedule::{Kind, Schedule};

use crate::{
    checker::{Answer, Fault, Violation},
    harness::*,
};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

async fn run(
    ordering: Ordering,
    sabotage: Option<&'static str>,
    kinds: &[Kind],
    count: u64,
    seed: u64,
) -> Vec<Violation> {
    // Small segments make the log roll, and a wiped replica copy several.
    let setup = Setup { replicas: 3, sabotage, arguments: vec!["--segment-size", "1048576"], ..Setup::default() };
    let mut shard = Shard::launch(setup).await.with(QUEUES, group_for_load(ordering)).await;
    let mut load = Load::start(&shard, ordering).await;
    load.flowing().await;
    let random = fastrand::Rng::with_seed(seed);
    Schedule { shard: &mut shard, load: &mut load, random }.run(kinds, count as usize).await;
    shard.healthy().await;
    let (history, violations) = load.finish(&shard).await;
    let totals = shard.group().await.totals;
    let in_doubt = history.sends.iter().filter(|send| send.answer == Answer::InDoubt).count();
    let (sends, handlings, found) = (history.sends.len(), history.handlings.len(), violations.len());
    println!(
        "{ordering:?} order, seed {seed}: {count} faults, {sends} sends ({in_doubt} in doubt), {handlings} handler calls, \
         {totals:?}, {found} violations"
    );
    if sabotage.is_none() {
        assert!(violations.is_empty(), "{:#?}", &violations[..found.min(10)]);
        assert!(totals.failed_attempts > 0 && (ordering != Ordering::Key || totals.dead_letters > 0), "{totals:?}");
    }
    violations
}

async fn every_promise_holds(ordering: Ordering) {
    run(ordering, None, &Kind::ALL, setting("FAULTS", Kind::ALL.len() as u64), setting("SEED", 1)).await;
}

#[tokio::test]
async fn every_promise_holds_under_faults_in_queue_order() {
    every_promise_holds(Ordering::Queue).await;
}

#[tokio::test]
async fn every_promise_holds_under_faults_in_key_order() {
    every_promise_holds(Ordering::Key).await;
}

/// Only a debug build can be told to break a promise.
#[cfg(debug_assertions)]
mod broken_brokers {
    use super::*;

    async fn is_caught(sabotage: &'static str, kind: Kind, expected: Fault) {
        // A fault need not strike at the telling moment, so there are further runs if one finds nothing.
        for seed in 0..8 {
            let violations = run(Ordering::Key, Some(sabotage), &[kind], 3, seed).await;
            if violations.iter().any(|(fault, _)| *fault == expected) {
                return;
            }
        }
        panic!("the checker missed {sabotage}");
    }

    #[tokio::test]
    async fn the_checker_catches_an_early_acknowledgement() {
        is_caught("early-ack", Kind::Isolate, Fault::Lost).await;
    }

    #[tokio::test]
    async fn the_checker_catches_missing_fencing() {
        is_caught("no-fencing", Kind::FreezeConsumer, Fault::TwoHolders).await;
    }

    #[tokio::test]
    async fn the_checker_catches_a_resend_that_is_stored_twice() {
        is_caught("no-dedupe", Kind::LoseAnswers, Fault::StoredTwice).await;
    }
}
