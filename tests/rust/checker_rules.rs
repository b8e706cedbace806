//! Each rule of the checker finds the fault that it is for, in a history that is otherwise sound.

use std::collections::BTreeSet;

use crate::checker::*;

fn id(number: u64) -> Id {
    Id { producer: 0, number }
}

fn place(offset: usize) -> Place {
    Place { queue: 0, offset }
}

/// Message `n` of three is at offset `n`, and is handled from second `10n` to `10n + 5`.
fn sound() -> History {
    let send = |n| Send { id: id(n), key: "k".into(), chain: 0, answer: Answer::Stored(place(n as usize)) };
    let handling = |n| {
        let (started, ended) = (Time::from_secs(10 * n), Time::from_secs(10 * n + 5));
        Handling { id: id(n), place: place(n as usize), member: 0, token: 1, started, ended, done: true }
    };
    History {
        by_key: true,
        is_elastic: false,
        reset_at: None,
        lease_margin: Time::from_secs(2),
        sends: (0..3).map(send).collect(),
        handlings: (0..3).map(handling).collect(),
        progress: vec![seen(2, 1, 16)],
        queues: vec![(0..3).map(id).collect()],
    }
}

fn seen(offset: usize, term: u64, second: u64) -> Progress {
    Progress { place: place(offset), term, at: Time::from_secs(second) }
}

fn faults(change: impl FnOnce(&mut History)) -> Vec<Fault> {
    let mut history = sound();
    change(&mut history);
    check(&history).into_iter().map(|(fault, _)| fault).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Another member handles message `n` again.
fn again(history: &mut History, n: usize, token: u64, second: u64) {
    let (started, ended) = (Time::from_secs(second), Time::from_secs(second + 1));
    history.handlings.push(Handling { member: 1, token, started, ended, ..history.handlings[n] });
}

fn unstore_last(history: &mut History) {
    history.queues[0].pop();
    history.handlings.pop();
}

#[test]
fn what_the_promises_allow_is_no_violation() {
    assert_eq!(faults(|_| {}), []);
    assert_eq!(faults(|history| again(history, 2, 2, 23)), [], "a handler outlives its lease");
    assert_eq!(faults(|history| history.progress.push(seen(1, 0, 17))), [], "a deposed leader reports");
    let in_doubt = |history: &mut History| history.sends[2].answer = Answer::InDoubt;
    assert_eq!(faults(in_doubt), []);
    assert_eq!(faults(|history| [in_doubt, unstore_last].iter().for_each(|change| change(history))), []);
}

#[test]
fn faults_of_storage_are_found() {
    assert_eq!(faults(unstore_last), [Fault::Lost]);
    assert_eq!(faults(|history| history.queues[0].push(id(2))), [Fault::StoredTwice]);
    assert_eq!(faults(|history| history.sends[1].answer = Answer::Refused), [Fault::Invented]);
    assert_eq!(faults(|history| history.handlings[2].place = place(3)), [Fault::Invented]);
    assert!(faults(|history| history.queues[0].swap(0, 1)).contains(&Fault::Misplaced));
    assert!(faults(|history| history.queues = vec![vec![id(0), id(1)], vec![id(2)]]).contains(&Fault::Misplaced));
    assert!(faults(|history| _ = history.queues[0].remove(1)).contains(&Fault::Misplaced));
}

#[test]
fn faults_of_delivery_are_found() {
    assert_eq!(faults(|history| history.handlings[2].done = false), [Fault::Skipped]);
    assert_eq!(faults(|history| history.progress.push(seen(3, 1, 22))), [Fault::Skipped]);
    assert!(faults(|history| history.handlings[2].started = Time::from_secs(6)).contains(&Fault::Overtaken));
    assert_eq!(faults(|history| history.progress.push(seen(1, 2, 17))), [Fault::MovedBack]);
    assert_eq!(faults(|history| again(history, 0, 2, 30)), [Fault::MovedBack]);
}

#[test]
fn two_holders_are_found() {
    assert_eq!(faults(|history| again(history, 2, 0, 30)), [Fault::TwoHolders], "an older token starts a handler");
    assert_eq!(faults(|history| again(history, 2, 1, 30)), [Fault::TwoHolders], "two members share a token");
    assert_eq!(faults(|history| again(history, 2, 2, 21)), [Fault::TwoHolders], "a lease is cut short");
}

#[test]
fn faults_across_a_move_to_another_queue_are_found() {
    let after_a_move = |change: fn(&mut History)| {
        faults(|history| {
            let place = Place { queue: 1, offset: 0 };
            (history.is_elastic, history.queues) = (true, vec![vec![id(0), id(1)], vec![id(2)]]);
            (history.sends[2].answer, history.handlings[2].place) = (Answer::Stored(place), place);
            history.progress.clear();
            change(history);
        })
    };
    assert_eq!(after_a_move(|_| {}), []);
    assert_eq!(after_a_move(|history| history.handlings[2].started = Time::from_secs(14)), [Fault::Overtaken]);
    assert_eq!(after_a_move(|history| again(history, 1, 2, 30)), [Fault::Overtaken]);
    assert_eq!(after_a_move(|history| history.handlings[2].token = 0), [Fault::TwoHolders]);
}
