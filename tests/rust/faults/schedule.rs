//! A seeded series of faults. The seed fixes the faults, their targets and their lengths, but not the machine's timing.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::load::{Load, MEMBERS, PRODUCERS, QUEUES};
use crate::harness::*;

const REPLICAS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Kill,
    KillAll,
    Terminate,
    Freeze,
    Isolate,
    /// A replica hears no other, though they hear it.
    Deafen,
    /// No other replica hears this one, though it hears them.
    Mute,
    /// Two replicas lose each other, and both keep the third.
    CutOneLink,
    Wipe,
    KillConsumer,
    StopConsumer,
    FreezeConsumer,
    CutOffConsumer,
    /// A client's requests arrive and their answers do not, until its connections break.
    LoseAnswers,
    Reassign,
}

impl Kind {
    pub const ALL: [Self; 15] = [
        Self::Kill,
        Self::KillAll,
        Self::Terminate,
        Self::Freeze,
        Self::Isolate,
        Self::Deafen,
        Self::Mute,
        Self::CutOneLink,
        Self::Wipe,
        Self::KillConsumer,
        Self::StopConsumer,
        Self::FreezeConsumer,
        Self::CutOffConsumer,
        Self::LoseAnswers,
        Self::Reassign,
    ];

    /// These wait for the shard's answer, so they cannot follow a fault that may silence it.
    fn goes_first(self) -> bool {
        matches!(self, Self::Wipe | Self::Reassign | Self::Terminate)
    }
}

pub struct Schedule<'a> {
    pub shard: &'a mut Shard,
    pub load: &'a mut Load,
    pub random: Rng,
}

impl Schedule<'_> {
    /// Injects `count` faults, up to three at a time, using each of `kinds` equally often.
    pub async fn run(&mut self, kinds: &[Kind], count: usize) {
        let mut faults: Vec<_> = kinds.iter().copied().cycle().take(count).collect();
        self.random.shuffle(&mut faults);
        while let Some(first) = faults.pop() {
            let more = self.random.usize(..3);
            let others = std::iter::from_fn(|| faults.pop_if(|kind| !kind.goes_first())).take(more);
            let round: Vec<_> = [first].into_iter().chain(others).collect();
            self.round(&round).await;
        }
    }

    async fn round(&mut self, faults: &[Kind]) {
        let leader = self.shard.leader().await;
        let mut leaving = Vec::new();
        for kind in faults {
            // The leader is the most telling target.
            let replica = (leader + [0, 0, 0, 1, 2][self.random.usize(..5)]) % REPLICAS;
            let member = self.random.usize(..MEMBERS.len());
            let now = humantime::format_rfc3339_millis(std::time::SystemTime::now());
            println!("{now} {kind:?}: replica {replica} (leader {leader}), member {}", MEMBERS[member]);
            leaving.extend(self.inject(*kind, replica, member).await);
            sleep(Duration::from_millis(self.random.u64(..300))).await;
        }
        sleep(Duration::from_millis(self.random.u64(..2200))).await;
        if faults.contains(&Kind::LoseAnswers) {
            PRODUCERS.iter().chain(&MEMBERS).for_each(|client| self.shard.network.sever(Node::Client(client)));
        }
        self.shard.network.heal();
        for replica in 0..REPLICAS {
            self.shard.thaw(replica);
            self.shard.start(replica);
        }
        drop(leaving);
        self.load.revive_members(self.shard);
        self.load.flowing().await;
        self.shard.assert_none_crashed();
    }

    /// Returns a member that has begun to leave.
    async fn inject(&mut self, kind: Kind, replica: usize, member: usize) -> Option<Member> {
        let Self { shard, load, random } = self;
        let (node, network) = (shard.node(replica), shard.network.clone());
        match kind {
            Kind::Kill => shard.kill(replica),
            Kind::KillAll => (0..REPLICAS).for_each(|replica| shard.kill(replica)),
            Kind::Terminate => {
                // A process that has only just started has no signal handler yet.
                shard.healthy().await;
                shard.stop(replica).await;
            }
            Kind::Freeze => shard.freeze(replica),
            Kind::Isolate => shard.isolate(replica),
            Kind::Deafen => shard.nodes().for_each(|other| network.block(other, node)),
            Kind::Mute => shard.nodes().for_each(|other| network.block(node, other)),
            Kind::CutOneLink => network.separate(node, [shard.node((replica + 1) % REPLICAS)]),
            Kind::Wipe => {
                // Losing a second volume before the first is replaced is more than three replicas can bear.
                shard.healthy().await;
                shard.wipe(replica);
                shard.missed(replica).await;
                shard.start(replica);
            }
            Kind::KillConsumer => load.members[member] = None,
            Kind::StopConsumer => {
                let mut leaving = load.members[member].take()?;
                drop(leaving.shut_down());
                return Some(leaving);
            }
            Kind::FreezeConsumer => load.members[member].as_mut()?.freeze().await,
            Kind::CutOffConsumer => network.separate(Node::Client(MEMBERS[member]), shard.nodes()),
            Kind::LoseAnswers => {
                for client in PRODUCERS.into_iter().chain([MEMBERS[member]]) {
                    shard.nodes().for_each(|node| network.block(node, Node::Client(client)));
                }
            }
            Kind::Reassign => {
                for queue in 0..QUEUES {
                    shard.assign(queue, MEMBERS[random.usize(..MEMBERS.len())]).await;
                }
            }
        }
        None
    }
}
