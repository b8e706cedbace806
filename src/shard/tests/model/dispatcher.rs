//! The dispatcher against a plain reference: a list of messages, each settled or not.
//!
//! A seed drives session consumers, a pop consumer, failures, crashes, redrives, resets, retention and leader changes.
//! Every delivery must be one that the reference allows, and a member that gets nothing must have had nothing to get.

use std::collections::VecDeque;

use super::super::*;
use crate::{
    model::{OnExhausted, Ordering, RetryPolicy, Start},
    wire::{
        admin::{Assign, Assignment, Reset, Resolution, ResolveDeadLetters},
        native::{Leave, Renew},
    },
};

const KEYS: usize = 6;
const MEMBERS: [&str; 3] = ["ann", "bob", "pop"];
const POP: usize = 2;
const LEASE: Millis = 5_000;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Wait {
    #[default]
    No,
    Out,
    Until(Millis),
    Exhausted,
    Parked,
    /// Redriven while the queue was leased.
    LeaseEnd,
}

#[derive(Debug, Clone, Copy, Default)]
struct Key {
    wait: Wait,
    /// The offset that failed, its attempts, and how many of the last ones were crashes.
    failed: Option<(usize, u32, u32)>,
}

#[derive(Default)]
struct Member {
    session: u64,
    /// In order of delivery.
    held: VecDeque<Got>,
    recalled: Vec<Token>,
}

struct World {
    shard: Shard,
    random: fastrand::Rng,
    ordering: Ordering,
    retry: RetryPolicy,
    /// Each message's key, and whether it is settled.
    messages: Vec<(usize, bool)>,
    keys: [Key; KEYS],
    dead_letters: Vec<usize>,
    members: [Member; 3],
    requests: u64,
    last_token: Token,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let on_exhausted = [OnExhausted::ParkKey, OnExhausted::DeadLetter, OnExhausted::Block][random.usize(..3)];
        let retry = RetryPolicy { max_retries: random.u32(..3), initial_backoff: 400, max_backoff: 800, on_exhausted };
        let (shard, ordering) =
            (Shard::new(|topic| topic.retention = 1_000), [Ordering::Queue, Ordering::Key][random.usize(..2)]);
        let (messages, keys, dead_letters, members) = Default::default();
        let mut world =
            Self { shard, random, ordering, retry, messages, keys, dead_letters, members, requests: 0, last_token: 0 };
        world.declare();
        (0..POP).for_each(|member| world.rejoin(member));
        world
    }

    fn declare(&mut self) {
        self.shard.declare(|group| (group.ordering, group.retry, group.lease) = (self.ordering, self.retry, LEASE));
    }

    fn holder(&mut self) -> Option<String> {
        self.shard.group().queues.remove(0).holder
    }

    fn key_of(&self, got: &Got) -> usize {
        self.messages[got.receipt.offset as usize].0
    }

    fn is_free(&self, key: usize) -> bool {
        match self.keys[key].wait {
            Wait::Until(due) => due <= self.shard.now.wall,
            wait => wait == Wait::No,
        }
    }

    /// What may go out next, in order, leaving leases aside.
    fn deliverable(&self) -> Vec<usize> {
        let unsettled = (0..self.messages.len()).filter(|&offset| !self.messages[offset].1);
        let free = unsettled.filter(|&offset| self.is_free(self.messages[offset].0));
        let holds_queue_up = |key| !self.is_free(key) && !matches!(self.keys[key].wait, Wait::Parked | Wait::LeaseEnd);
        match self.ordering {
            Ordering::Queue if (0..KEYS).any(holds_queue_up) => Vec::new(),
            Ordering::Queue => free.collect(),
            _ => free
                .filter(|&offset| {
                    self.messages[..offset].iter().all(|earlier| earlier.1 || earlier.0 != self.messages[offset].0)
                })
                .collect(),
        }
    }

    fn receive(&mut self, member: usize) {
        let (name, holder, lease) = (MEMBERS[member], self.holder(), self.shard.group().queues[0].token);
        self.requests += 1;
        let most = self.random.u32(1..8);
        let (got, recalled) = match member {
            POP => (self.shard.take(name, "*", 3_600_000, self.requests), Vec::new()),
            _ => self.shard.try_receive(name, self.members[member].session, most).unwrap(),
        };
        // One request can end an idle lease and begin the next.
        if self.shard.group().queues[0].token != lease {
            self.lease_ended();
        }
        let mut allowed = self.deliverable();
        allowed.retain(|offset| self.members[member].held.iter().all(|held| held.receipt.offset != *offset as u64));
        if got.is_empty()
            && recalled.is_empty()
            && self.members[member].held.is_empty()
            && holder.as_ref().is_none_or(|holder| holder == name)
        {
            let elsewhere = self.ordering == Ordering::Queue
                && member != POP
                && self.shard.group().queues[0].assignee.as_ref().is_some_and(|to| to != name);
            assert!(allowed.is_empty() || elsewhere, "{name} got nothing, but {allowed:?} could go out");
        }
        let offsets: Vec<_> = got.iter().map(|got| got.receipt.offset as usize).collect();
        assert!(got.is_empty() || holder.is_none_or(|holder| holder == name), "the queue has another holder");
        match self.ordering {
            Ordering::Queue => assert!(allowed.starts_with(&offsets), "{offsets:?} is not the start of {allowed:?}"),
            _ => {
                assert!(offsets.iter().all(|offset| allowed.contains(offset)), "{offsets:?} is not within {allowed:?}")
            }
        }
        for got in got {
            let key = self.key_of(&got);
            let attempts = self.keys[key]
                .failed
                .filter(|failed| failed.0 == got.receipt.offset as usize)
                .map_or(0, |failed| failed.1);
            assert_eq!(got.attempt, attempts + 1);
            assert!(got.receipt.token >= self.last_token, "tokens rise");
            self.last_token = got.receipt.token;
            self.keys[key].wait = if got.run { Wait::No } else { Wait::Out };
            self.members[member].held.push_back(got);
        }
        self.members[member].recalled.extend(recalled);
    }

    fn lease_ended(&mut self) {
        self.keys.iter_mut().filter(|key| key.wait == Wait::LeaseEnd).for_each(|key| key.wait = Wait::No);
    }

    fn succeed(&mut self, offset: usize) {
        self.messages[offset].1 = true;
        self.keys[self.messages[offset].0] = Key::default();
    }

    /// `crashed_alone` is set for a crash, and says whether the member held nothing else.
    fn fail(&mut self, offset: usize, give_up: bool, crashed_alone: Option<bool>) {
        let key = &mut self.keys[self.messages[offset].0];
        let (_, before, crashes) = key.failed.filter(|failed| failed.0 == offset).unwrap_or_default();
        key.failed = Some((offset, before + 1, crashed_alone.map_or(0, |_| crashes + 1)));
        let exhausted =
            give_up || (before >= self.retry.max_retries && crashed_alone.is_none_or(|alone| alone || crashes >= 2));
        key.wait = match self.retry.on_exhausted {
            _ if !exhausted => {
                crashed_alone.map_or(Wait::Until(self.shard.now.wall + self.retry.backoff(before + 1)), |_| Wait::No)
            }
            OnExhausted::Block => Wait::Exhausted,
            OnExhausted::ParkKey | OnExhausted::DeadLetter => Wait::Parked,
        };
        if key.wait == Wait::Parked {
            self.dead_letters.push(offset);
            if self.retry.on_exhausted == OnExhausted::DeadLetter {
                self.succeed(offset);
            }
        }
    }

    fn settle(&mut self, member: usize, outcome: Outcome) {
        let held = &mut self.members[member].held;
        let at = if held.front().is_none_or(|first| first.run) {
            0
        } else {
            self.random.usize(..held.iter().take_while(|held| !held.run).count())
        };
        let Some(got) = held.remove(at) else { return };
        assert!(self.shard.settle(MEMBERS[member], &got, outcome.clone()));
        let (offset, key) = (got.receipt.offset as usize, self.key_of(&got));
        match outcome {
            // Its key's redriven messages come first, so this one comes again after them.
            _ if self.keys[key].wait == Wait::LeaseEnd => {}
            Outcome::Done => self.succeed(offset),
            Outcome::Untouched => self.keys[key].wait = Wait::No,
            ref failed => self.fail(offset, matches!(failed, Outcome::GiveUp { .. }), None),
        }
        if got.run && outcome != Outcome::Done {
            self.members[member].held.retain(|held| !held.run);
            self.lease_ended();
            assert!(!self.shard.settle(MEMBERS[member], &got, outcome), "the lease has ended");
        }
    }

    fn release(&mut self, member: usize) {
        let release = std::mem::take(&mut self.members[member].recalled);
        self.members[member].held.retain(|held| !release.contains(&held.receipt.token));
        let request = Settle { group: GROUP.into(), member: MEMBERS[member].into(), outcomes: Vec::new(), release };
        self.shard.turn().settle(request).unwrap();
    }

    /// Keeps the keys that it holds, and gives up its run.
    fn rejoin(&mut self, member: usize) {
        self.members[member].held.retain(|held| !held.run);
        let holding = self.members[member].held.iter().map(|held| held.receipt.token).collect();
        self.members[member].session = self.shard.try_join(MEMBERS[member], "*", holding).unwrap();
    }

    fn leave(&mut self, member: usize) {
        self.shard
            .turn()
            .leave(&Leave { group: GROUP.into(), member: MEMBERS[member].into(), instance: Some(1) })
            .unwrap();
        for got in std::mem::take(&mut self.members[member].held).iter().filter(|got| !got.run) {
            self.keys[self.key_of(got)].wait = Wait::No;
        }
        self.rejoin(member);
    }

    /// Lets time pass while every session consumer but `dead` renews.
    fn wait(&mut self, millis: Millis, dead: Option<usize>) {
        for member in (0..POP).filter(|member| Some(*member) != dead) {
            let renew = Renew {
                group: GROUP.into(),
                member: MEMBERS[member].into(),
                session: Some(self.members[member].session),
            };
            self.shard.turn().renew(&renew).unwrap();
        }
        self.shard.wait(millis);
    }

    fn crash(&mut self, member: usize) {
        (0..2).for_each(|_| self.wait(LEASE / 2, Some(member)));
        let held = std::mem::take(&mut self.members[member].held);
        for run in [true, false] {
            let lost: Vec<_> = held.iter().filter(|got| got.run == run).collect();
            for got in lost.iter().take(if run { 1 } else { usize::MAX }) {
                if self.keys[self.key_of(got)].wait != Wait::LeaseEnd {
                    self.fail(got.receipt.offset as usize, false, Some(lost.len() == 1));
                }
            }
        }
        assert!(
            held.iter().all(|got| !self.shard.settle(MEMBERS[member], got, Outcome::Done)),
            "a stale holder cannot commit"
        );
        assert!(
            self.shard.try_receive(MEMBERS[member], self.members[member].session, 1).is_err(),
            "a stale holder cannot read"
        );
        self.rejoin(member);
    }

    fn resolve(&mut self, key: Option<usize>, resolution: Resolution) {
        let freed = if self.holder().is_some() { Wait::LeaseEnd } else { Wait::No };
        let mut request = ResolveDeadLetters {
            group: GROUP.into(),
            key: key.map(|key| key.to_string()),
            slot: None,
            resolution,
            rest: None,
        };
        while let Some(rest) = self.shard.turn().resolve_at_once(&request).unwrap().rest {
            request.rest = Some(rest);
        }
        let chosen = |found: usize| key.is_none_or(|key| key == found);
        let resolved: Vec<_> = self.dead_letters.extract_if(.., |offset| chosen(self.messages[*offset].0)).collect();
        for offset in resolved {
            let (key, settled) = &mut self.messages[offset];
            let key = &mut self.keys[*key];
            if key.wait == Wait::Parked && key.failed.is_some_and(|failed| failed.0 == offset) {
                (*settled, *key) = (resolution == Resolution::Discard, Key { wait: freed, failed: None });
            } else if resolution == Resolution::Redrive
                && std::mem::take(settled)
                && !matches!(key.wait, Wait::Out | Wait::Parked)
            {
                key.wait = freed;
            }
        }
        for key in (0..KEYS).filter(|key| chosen(*key) && resolution == Resolution::Redrive) {
            if self.keys[key].wait == Wait::Exhausted {
                self.keys[key] = Key::default();
            }
        }
    }

    fn reset(&mut self) {
        let to = self.random.usize(..=self.messages.len());
        let start = self.shard.report().topics[0].queues[0].start as usize;
        // Before the queue's start, only what is unsettled is still there.
        let comes = |offset: usize| offset >= to && (offset >= start || !self.messages[offset].1);
        let comes: Vec<_> = (0..self.messages.len()).map(comes).collect();
        let is_busy = (0..start).any(|offset| comes[offset] && self.keys[self.messages[offset].0].wait == Wait::Out);
        let to = Start::Offset(to as Offset);
        let moved =
            self.shard.turn().reset(Reset { group: GROUP.into(), topic: Some(TOPIC.into()), queue: Some(0), to });
        assert_eq!(moved.is_err(), is_busy);
        let Ok(moved) = moved else { return };
        assert_eq!(moved[0].to as usize, comes.iter().position(|comes| *comes).unwrap_or(comes.len()));
        self.messages.iter_mut().zip(comes).for_each(|(message, comes)| message.1 = !comes);
        self.keys = Default::default();
        for (name, member) in MEMBERS.iter().zip(&mut self.members) {
            for got in std::mem::take(&mut member.held) {
                self.shard.settle(name, &got, if got.run { retry() } else { Outcome::Done });
            }
        }
    }

    fn step(&mut self) {
        let (member, in_session) = (self.random.usize(..MEMBERS.len()), self.random.usize(..POP));
        match self.random.u32(..100) {
            0..15 => {
                // Key 0 is hot, so that long stretches of the queue belong to it.
                let key = self.random.usize(..KEYS);
                for _ in 0..if key == 0 { self.random.usize(1..30) } else { 1 } {
                    self.shard.send(&key.to_string());
                    self.messages.push((key, false));
                }
            }
            15..40 => self.receive(member),
            40..65 => (0..self.random.usize(1..5)).for_each(|_| self.settle(member, Outcome::Done)),
            65..71 => self.settle(member, retry()),
            71..75 => self.settle(member, give_up()),
            75 => self.settle(member, Outcome::Untouched),
            76..83 => self.wait(500, None),
            83..86 => self.release(in_session),
            86 => self.leave(in_session),
            87..89 => self.crash(in_session),
            89..91 => {
                self.shard.fail_over();
                (0..POP).for_each(|member| self.rejoin(member));
            }
            91..96 => {
                let key = self.random.bool().then(|| self.random.usize(..KEYS));
                self.resolve(
                    key,
                    if self.requests.is_multiple_of(3) { Resolution::Discard } else { Resolution::Redrive },
                );
            }
            96..98 => {
                let assignments =
                    vec![Assignment { topic: TOPIC.into(), queue: 0, member: MEMBERS[in_session].into() }];
                self.shard.turn().assign(Assign { group: GROUP.into(), assignments }).unwrap();
            }
            98 => {
                self.ordering = if self.ordering == Ordering::Key { Ordering::Queue } else { Ordering::Key };
                self.declare();
            }
            _ => self.reset(),
        }
        self.check();
    }

    fn check(&mut self) {
        let group = self.shard.group();
        if group.queues[0].holder.is_none() {
            self.lease_ended();
        }
        assert_eq!(group.queues[0].lag as usize, self.messages.iter().filter(|message| !message.1).count());
        assert_eq!(
            group.queues[0].parked_keys as usize,
            self.keys.iter().filter(|key| key.wait == Wait::Parked).count()
        );
        assert_eq!(group.dead_letters as usize, self.dead_letters.len());
    }

    fn drain(&mut self) {
        for _ in 0..self.messages.len() + 10 {
            self.resolve(None, Resolution::Redrive);
            for member in 0..MEMBERS.len() {
                self.receive(member);
                (0..self.members[member].held.len()).for_each(|_| self.settle(member, Outcome::Done));
                self.release(member);
                self.check();
            }
            self.wait(500, None);
            if self.messages.iter().all(|message| message.1) {
                return;
            }
        }
        panic!("the backlog does not drain");
    }
}

#[test]
fn the_dispatcher_agrees_with_a_plain_reference() {
    for seed in seeds(0..200) {
        let _name_the_seed = scopeguard::guard_on_unwind((), |()| eprintln!("failed at seed {seed}"));
        let mut world = World::new(seed);
        (0..300).for_each(|_| world.step());
        world.drain();
    }
}
