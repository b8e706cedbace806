//! Whole clusters on one thread, with simulated time, network and disks. `README.md` beside this file explains it.

#[macro_use]
mod trace;

mod chance;
#[path = "../rust/checker/mod.rs"]
mod checker;
mod clients;
mod clock;
mod cluster;
#[path = "../../src/store/simulated.rs"]
#[expect(dead_code, reason = "the store's own tests use the rest")]
mod disk;
mod faults;
mod machine;
mod network;
#[path = "../rust/notebook.rs"]
mod notebook;
mod operator;
mod plan;
mod replica;
mod schedule;
mod seeds;
mod stock;
mod verdict;
mod world;

// The files that are shared with the crate's own tests find these names here.
use orderlymq::{
    model, shard,
    store::{Disk, File, Read, Space},
};
use seeds::Flaw;

#[test]
fn every_promise_holds_and_nothing_stalls() {
    let seeds = seeds::chosen(0..12);
    let outcomes = seeds::run_all(seeds.clone());
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    let hours = outcomes.iter().flatten().sum::<std::time::Duration>().as_secs_f64() / 3600.0;
    println!("seeds {seeds:?}: {} passed in {hours:.1} simulated hours", outcomes.len() - failures.len());
    assert!(failures.is_empty(), "{} seeds failed", failures.len());
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let [first, second, other] = [1, 1, 2].map(|seed| seeds::run(seed, None).trace);
    assert!(first.contains("calls, history") && first.contains("has the state"), "the trace lacks its hashes: {first}");
    first.lines().zip(second.lines()).for_each(|(first, second)| assert_eq!(first, second));
    assert!(first == second && first != other);
}

fn is_caught(flaw: Flaw, expected: &str) {
    let shows = |seed| seeds::run(seed, Some(flaw)).failure.is_some_and(|failure| failure.contains(expected));
    assert!((0..40).any(shows), "no seed shows {expected} with {flaw:?}");
}

#[test]
#[cfg(debug_assertions)]
fn an_early_acknowledgement_is_caught() {
    is_caught(Flaw::EarlyAck, "Lost");
}

#[test]
#[cfg(debug_assertions)]
fn a_resend_that_is_stored_twice_is_caught() {
    is_caught(Flaw::NoDedupe, "StoredTwice");
}

#[test]
fn a_log_that_is_never_synced_is_caught() {
    is_caught(Flaw::NoLogSync, "in the data folder is damaged");
}

/// The other tests start a process that runs this one.
#[test]
#[ignore = "needs ORDERLY_SEED"]
fn one_seed() {
    seeds::run_here();
}
