//! A seed's story: sends, faults and deploys for a while, and then calm.

use std::rc::Rc;

use super::{
    super::*,
    TOPICS, World,
    consumer::{Consumer, Kind, Release},
    plan::Slots,
    tasks::*,
};
use Fault::*;

const FAULTS_FOR: Range<Millis> = 30_000..120_000;
/// Once the last fault is over, everything is delivered within this time.
const RECOVERY: Millis = 240_000;
const FILTERS: [&str; 4] = ["*", "*", "pay||ship", "ship||note"];

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Reset,
    Skip,
    Resolve,
    Freeze,
    CutOff,
    Disconnect,
    BreakRelay,
    LoseLeader,
    Restart,
    Deploy,
    RemakeTopic,
    Redeclare,
    Intrude,
    Assign,
    FixHandler,
    Look,
    Resize,
    MoveSlot,
}

const FAULTS: [Fault; 17] = [
    Reset,
    Skip,
    Resolve,
    Resolve,
    Freeze,
    CutOff,
    Disconnect,
    BreakRelay,
    LoseLeader,
    Restart,
    Deploy,
    RemakeTopic,
    Redeclare,
    Intrude,
    Assign,
    FixHandler,
    Look,
];

fn any_topics() -> Vec<&'static str> {
    any::<&[_]>(&[&TOPICS[..1], &TOPICS, &TOPICS, &TOPICS[1..]]).to_vec()
}

impl World {
    pub async fn play(self: Rc<Self>) {
        spawn(self.clone().keep_ticking());
        self.set_up().await;
        (0..fastrand::usize(..3)).for_each(|_| self.send(4));
        let release = Release { topics: any_topics(), filter: any(&FILTERS) };
        for _ in 0..fastrand::usize(1..=3) {
            let topics = if one_in(6) { any_topics() } else { release.topics.clone() };
            self.consumers.borrow_mut().push(self.start(Release { topics, ..release }));
        }
        // Each seed leaves some faults out, so that the others come close together.
        let mut faults: Vec<_> = FAULTS.into_iter().filter(|fault| *fault == Look || !one_in(3)).collect();
        if self.plan.slots != Slots::None {
            faults.extend([Resize, Resize, MoveSlot, MoveSlot, MoveSlot, MoveSlot]);
        }
        if self.plan.slots != Slots::None && self.shards.len() > 1 {
            spawn(self.clone().keep_listing());
        }
        let (until, pace) = (fastrand::u64(FAULTS_FOR), any(&[3_000, 8_000, 15_000]));
        spawn(self.clone().keep_sending());
        while now() < until {
            sleep(fastrand::u64(..if one_in(4) { 100 } else { pace })).await;
            self.fault(any(&faults)).await;
        }
        trace!("calm");
        self.calm.set(true);
        self.shards.iter().for_each(|replicas| replicas.borrow_mut().doomed = false);
        self.declare_group(false).await;
        while self.unfinished.get() > 0 {
            sleep(1_000).await;
        }
        self.drain().await;
        // Nothing keeps concurrent stock members from the messages that other kinds of member hold.
        let has = |stock| self.consumers.borrow().iter().any(|consumer| consumer.kind.is_stock() == stock);
        let mixed = has(true) && has(false) && !self.plan.keeps_order;
        let differ = self.consumers.borrow().windows(2).any(|pair| pair[0].release != pair[1].release);
        if (differ || one_in(8)) && !mixed {
            sleep(120_000).await;
            let first = self.next_number();
            (0..6).for_each(|_| self.send(1));
            self.drain().await;
            self.reference.borrow().check_handled_once(first);
        }
    }

    fn start(self: &Rc<Self>, release: Release) -> Rc<Consumer> {
        Consumer::start(self, any(&self.plan.kinds), self.plan.keeps_order, release)
    }

    async fn keep_sending(self: Rc<Self>) {
        while !self.calm.get() {
            self.send(fastrand::usize(1..6));
            sleep(fastrand::u64(..10_000)).await;
        }
    }

    /// Runs a fault that takes its time.
    fn meanwhile(self: &Rc<Self>, fault: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let world = self.clone();
        self.unfinished.set(self.unfinished.get() + 1);
        spawn(async move {
            fault(&world).await;
            world.unfinished.set(world.unfinished.get() - 1);
        });
    }

    async fn fault(self: &Rc<Self>, which: Fault) {
        let (victim, shard) = (any(&self.consumers.borrow()), fastrand::usize(..self.shards.len()));
        let length = any(&[2_000, 10_000, 33_000, 40_000, 50_000, 50_000, 150_000]);
        match which {
            Reset => self.reset().await,
            Skip => self.skip().await,
            Resolve => self.resolve().await,
            Freeze => {
                trace!("{} freezes for {length}", victim.name);
                victim.net.process.troubled.set(true);
                victim.net.process.frozen_until.set(victim.net.process.frozen_until.get().max(now() + length));
                self.meanwhile(async move |_| sleep(length).await);
            }
            CutOff if !victim.net.process.cut_off.replace(true) => self.meanwhile(async move |_| {
                trace!("{} is cut off for {length}", victim.name);
                victim.net.process.troubled.set(true);
                sleep(length).await;
                victim.net.disconnect();
                victim.net.process.cut_off.set(false);
            }),
            Disconnect => victim.net.disconnect(),
            BreakRelay => {
                // It tells most in the wake of a command.
                if one_in(2) {
                    self.meanwhile(async |world| if one_in(2) { world.reset().await } else { world.skip().await });
                }
                victim.net.break_relay(shard, fastrand::u64(..2_000)).await
            }
            LoseLeader if one_in(2) => self.shards[shard].borrow_mut().doomed = true,
            LoseLeader => self.fail_over(shard),
            Restart | Deploy if !self.deploying.replace(true) => self.meanwhile(async move |world| {
                let filter = if one_in(2) { any(&FILTERS) } else { victim.release.filter };
                match which {
                    Restart => world.replace(&victim, victim.release.clone()).await,
                    _ => world.deploy(Release { topics: any_topics(), filter }).await,
                }
                world.deploying.set(false);
            }),
            RemakeTopic if one_in(2) => self.remake_topic().await,
            Redeclare => self.declare_group(one_in(2)).await,
            Intrude if self.plan.declared && self.plan.keeps_order && one_in(2) => self.meanwhile(async move |world| {
                let intruder =
                    Consumer::start(world, any(&[Kind::Java4, Kind::Java5, Kind::Go]), false, victim.release.clone());
                sleep(length.min(40_000)).await;
                intruder.shut_down().await;
            }),
            Resize => self.resize().await,
            MoveSlot => self.move_slot(shard).await,
            Assign => self.assign(&victim.name).await,
            FixHandler => self.poisoned.borrow_mut().retain(|_| one_in(2)),
            _ => self.look_everywhere(),
        }
    }

    /// One that keeps the filter may stop halfway for good.
    async fn deploy(self: &Rc<Self>, release: Release) {
        let old = self.consumers.borrow().clone();
        let may_stall = old[0].release.filter == release.filter;
        for consumer in old {
            self.replace(&consumer, release.clone()).await;
            if may_stall && one_in(3) {
                return;
            }
        }
    }

    async fn replace(self: &Rc<Self>, old: &Rc<Consumer>, release: Release) {
        let surges = one_in(2);
        if surges {
            self.consumers.borrow_mut().push(self.start(release.clone()));
            sleep(fastrand::u64(..10_000)).await;
        }
        if one_in(3) {
            old.kill();
        } else {
            old.shut_down().await;
        }
        if !surges {
            sleep(fastrand::u64(..5_000)).await;
            self.consumers.borrow_mut().push(self.start(release));
        }
        self.consumers.borrow_mut().retain(|consumer| !Rc::ptr_eq(consumer, old));
    }

    async fn drain(self: &Rc<Self>) {
        let topics: Vec<_> = self.consumers.borrow().iter().flat_map(|it| it.release.topics.clone()).collect();
        let deadline = now() + RECOVERY;
        loop {
            self.clear_dead_letters().await;
            sleep(3_000).await;
            let Some(outstanding) = self.reference.borrow().outstanding(&topics) else { break };
            assert!(now() < deadline, "the group never gets {outstanding}");
        }
        self.look_everywhere();
    }
}
