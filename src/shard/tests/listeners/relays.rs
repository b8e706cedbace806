//! Requests that have run, and that a new relay repeats to the same leader because their answers were lost.

use super::*;

/// A listener that has fetched all three messages, and handled none.
fn fetched(library: Library) -> (Shard, Listener) {
    let (mut shard, mut listener) = (Shard::with_group(|_| ()), Listener::new("a", library.language, 2));
    listener.caller.library = library;
    shard.send("a1 a2 a3");
    listener.take_queue(&mut shard);
    assert_eq!(listener.pull(&mut shard, 0), Ok(3));
    (shard, listener)
}

fn java(version: i32) -> Library {
    Library { language: Language::Java, version, pulls: false }
}

#[test]
fn a_late_unlock_frees_nothing_the_second_time_either() {
    let (mut shard, java4) = fetched(java(409));
    java4.take_queue(&mut shard);
    assert_eq!(java4.pull(&mut shard, 0), Ok(3));
    for _ in 0..2 {
        shard.turn().stock_unlock(GROUP, java4.name, java4.caller.address, true, &[first_queue()]);
        shard.turn().stock_relayed(GROUP, java4.caller.address);
    }
    let other = Listener::new("b", Language::Java, 3);
    other.heartbeat(&mut shard, "*").unwrap();
    assert!(!other.lock(&mut shard));
}

#[test]
fn a_listener_is_told_again_to_drop_its_cache() {
    let (mut shard, java5) = fetched(java(500));
    shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Latest }).unwrap();
    for _ in 0..2 {
        assert!(java5.try_pull(&mut shard, 3, None).unwrap().moved);
        shard.turn().stock_relayed(GROUP, java5.caller.address);
    }
}

#[test]
fn the_pull_of_a_dropped_go_loop_gets_no_offset_to_commit() {
    let (mut shard, go) = fetched(Library { language: Language::Go, ..Library::default() });
    go.take_queue(&mut shard);
    assert_eq!(go.pull(&mut shard, 0), Ok(3));
    shard.wait(5_000);
    shard.turn().stock_relayed(GROUP, go.caller.address);
    assert!(go.pull(&mut shard, 3).is_err());
}

#[test]
fn a_listener_whose_lock_ran_out_gets_no_new_one_while_it_has_the_queue_whatever_lists_it_has_missed() {
    let (mut shard, java4) = fetched(java(409));
    shard.wait(32_000);
    java4.heartbeat(&mut shard, "*").unwrap();
    assert!(!java4.lock(&mut shard));
    let miss_lists =
        |shard: &mut Shard| (0..3).for_each(|_| drop(shard.turn().stock_peers(GROUP, java4.caller.address)));
    miss_lists(&mut shard);
    assert!(!java4.lock(&mut shard));
    shard.wait(8_000);
    shard.turn().stock_relayed(GROUP, java4.caller.address);
    for _ in 0..3 {
        miss_lists(&mut shard);
        assert!(!java4.lock(&mut shard));
        java4.commit(&mut shard, 0);
        shard.wait(5_000);
    }
    shard.wait(2_000);
    miss_lists(&mut shard);
    assert!(java4.lock(&mut shard));
}

#[test]
fn a_repeated_pull_waits_for_the_grant_that_its_first_run_made_and_not_for_progress() {
    let (mut shard, java5) = (Shard::with_group(|_| ()), Listener::new("a", Language::Java, 2));
    let waits = |shard: &mut Shard, offset| {
        let mut turn = shard.turn();
        turn.stock_pull(&mut pull_from(offset, None), java5.caller).unwrap();
        turn.effects.awaits_commit
    };
    shard.send("a1 a2 a3");
    java5.take_queue(&mut shard);
    shard.log.stuck_at = Some(shard.log.changes);
    assert_eq!(java5.pull(&mut shard, 0), Ok(3));
    assert!(waits(&mut shard, 0));
    shard.log.stuck_at = Some(shard.log.changes);
    java5.commit(&mut shard, 2);
    assert!(!waits(&mut shard, 3));
}
