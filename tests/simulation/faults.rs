//! The faults, and their repair.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use crate::{
    chance::{any, one_in},
    checker::Time,
    clock::seconds,
    cluster::{CONTROLLER, Cluster, PRODUCERS},
    machine::FOR_EVER,
    network::{PEER_PORT, REMOTING_PORT},
    replica::{Process, Replica},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Kill,
    /// It is killed, and starts again at once.
    Bounce,
    /// It is asked to stop. It may come back without its hold on the feature level.
    Stop,
    /// The power goes, most often in the middle of some work on the disk.
    PowerCut,
    PowerCutEverywhere,
    /// It and the other replicas lose each other. Clients still reach it.
    Isolate,
    Deafen,
    Mute,
    /// Two replicas lose each other, and both keep the rest.
    CutOneLink,
    /// The connections between replicas, or those of clients, are reset just as an answer arrives, which is then lost.
    ResetPeers,
    ResetClients,
    SlowDisk,
    SlowDisksEverywhere,
    HangDisk,
    FillDisk,
    FailSync,
    /// Every replica's page cache is emptied.
    DropCaches,
    JumpClock,
    KillMember,
    StopMember,
    CutOffClient,
    /// A client's requests arrive, and their answers do not.
    LoseAnswers,
    KillController,
}

pub struct Cut {
    from: String,
    to: String,
    kind: CutKind,
}

#[derive(Clone, Copy)]
enum CutKind {
    /// Packets arrive once the link is back, as they do when TCP sends them again.
    Delayed,
    /// They never do, and their connections hang, as when a firewall has forgotten them.
    Lost,
    LostOneWay,
}

impl Cut {
    pub fn make(&self, sim: &turmoil::Sim<'_>) {
        let (from, to) = (&*self.from, &*self.to);
        match self.kind {
            CutKind::Delayed => sim.hold(from, to),
            CutKind::Lost => sim.partition(from, to),
            CutKind::LostOneWay => sim.partition_oneway(from, to),
        }
    }
}

impl Fault {
    pub const ALL: [Self; 23] = [
        Self::Kill,
        Self::Bounce,
        Self::Stop,
        Self::PowerCut,
        Self::PowerCutEverywhere,
        Self::Isolate,
        Self::Deafen,
        Self::Mute,
        Self::CutOneLink,
        Self::ResetPeers,
        Self::ResetClients,
        Self::SlowDisk,
        Self::SlowDisksEverywhere,
        Self::HangDisk,
        Self::FillDisk,
        Self::FailSync,
        Self::DropCaches,
        Self::JumpClock,
        Self::KillMember,
        Self::StopMember,
        Self::CutOffClient,
        Self::LoseAnswers,
        Self::KillController,
    ];
}

impl Cluster {
    pub fn inject(&mut self, fault: Fault, target: &Arc<Replica>) {
        let world = self.world.clone();
        let (shard, machine) = (&world.shards[target.shard].replicas, &target.machine);
        let peers = || shard.iter().map(|replica| &*replica.name).filter(|name| *name != target.name);
        let brokers = || world.replicas().map(|replica| &*replica.name);
        let member = fastrand::usize(..self.members.len());
        let client = any(&[PRODUCERS, self.members[member].name]);
        let both_ways = any(&[CutKind::Delayed, CutKind::Lost]);
        match fault {
            Fault::KillMember | Fault::StopMember => trace!("{fault:?}: {}", self.members[member].name),
            Fault::CutOffClient | Fault::LoseAnswers => trace!("{fault:?}: {client}"),
            Fault::ResetPeers | Fault::ResetClients => trace!("{fault:?}"),
            _ => trace!("{fault:?}: {}{}", target.name, if target.leads() { ", which leads" } else { "" }),
        }
        match fault {
            Fault::Kill => self.kill(target),
            Fault::Bounce => {
                self.kill(target);
                self.start_replica(target);
            }
            Fault::Stop => self.ask_to_stop(target),
            Fault::PowerCut => doom(target),
            Fault::PowerCutEverywhere => shard.iter().for_each(|replica| self.cut_power(replica)),
            Fault::Isolate => peers().for_each(|peer| self.cut(&target.name, peer, both_ways)),
            Fault::Deafen => peers().for_each(|peer| self.cut(peer, &target.name, CutKind::LostOneWay)),
            Fault::Mute => peers().for_each(|peer| self.cut(&target.name, peer, CutKind::LostOneWay)),
            Fault::CutOneLink => self.cut(&target.name, any(&Vec::from_iter(peers())), both_ways),
            Fault::ResetPeers => *world.flaky_port.lock() = Some(PEER_PORT),
            Fault::ResetClients => *world.flaky_port.lock() = Some(REMOTING_PORT),
            Fault::SlowDisk => drop(machine.sync_time.send_replace(Duration::from_millis(any(&[250, 1_000])))),
            Fault::SlowDisksEverywhere => {
                shard.iter().for_each(|replica| _ = replica.machine.sync_time.send_replace(Duration::from_millis(250)));
            }
            Fault::HangDisk => drop(machine.sync_time.send_replace(FOR_EVER)),
            Fault::FillDisk => {
                let (disk, segments) = (machine.disk(), any(&[0, 0, 1, 4, 8]));
                let capacity = disk.used() + segments * world.plan.segment_bytes as usize;
                disk.faults(|faults| faults.capacity = Some(capacity));
            }
            Fault::DropCaches => shard.iter().for_each(|replica| replica.machine.disk().drop_cache()),
            Fault::FailSync => {
                target.may_fail.store(true, Relaxed);
                machine.disk().faults(|faults| faults.fail_next_sync = true);
            }
            Fault::JumpClock => {
                let error = any(&[-1, 1]) * any(&[5_000, 3_600_000, 40 * 86_400_000]);
                trace!("its clock is {error} ms ahead");
                machine.clock_error.store(error, Relaxed);
                world.resends.lock().unsure_until = Time::MAX;
            }
            Fault::KillMember => self.sim.crash(self.members[member].name),
            Fault::StopMember => self.members[member].stop.borrow().notify_one(),
            Fault::CutOffClient => brokers().for_each(|broker| self.cut(client, broker, both_ways)),
            Fault::LoseAnswers => brokers().for_each(|broker| self.cut(broker, client, CutKind::LostOneWay)),
            Fault::KillController => self.sim.crash(CONTROLLER),
        }
    }

    pub fn ask_to_stop(&self, replica: &Replica) {
        let process = &mut *replica.process.lock();
        if let Process::Running(broker, stop) = process {
            stop.notify_one();
            *process = Process::Stopping(broker.clone());
        }
        if !one_in(4) {
            replica.holds_level.store(false, Relaxed);
        }
    }

    fn cut(&mut self, from: &str, to: &str, kind: CutKind) {
        let cut = Cut { from: from.into(), to: to.into(), kind };
        cut.make(&self.sim);
        self.cuts.push(cut);
    }

    /// Ends every fault. The controller often stays down, since messages must flow without it.
    pub fn repair(&mut self) {
        trace!("repair");
        self.cuts.drain(..).for_each(|cut| self.sim.release(&*cut.from, &*cut.to));
        let world = self.world.clone();
        *world.flaky_port.lock() = None;
        for replica in world.replicas() {
            replica.machine.sync_time.send_if_modified(|time| std::mem::replace(time, world.plan.sync_time) != *time);
            replica.machine.clock_error.store(0, Relaxed);
            replica.machine.disk().faults(|faults| faults.capacity = None);
            if replica.may_fail.load(Relaxed) && !replica.is_down() {
                self.cut_power(replica);
            }
        }
        self.until("replicas to stop", seconds(15), |_| !world.replicas().any(|replica| replica.is_stopping()));
        for replica in world.replicas().filter(|replica| replica.may_fail.swap(false, Relaxed)) {
            replica.machine.disk().cut_power();
        }
        self.start_replicas();
        let hosts: Vec<_> =
            self.members.iter().map(|member| member.name).chain(one_in(2).then_some(CONTROLLER)).collect();
        for host in hosts {
            if !self.sim.is_host_running(host) {
                self.sim.bounce(host);
            }
        }
    }
}

fn doom(replica: &Replica) {
    replica.may_fail.store(true, Relaxed);
    replica.machine.disk().faults(|faults| faults.power_left = Some(fastrand::u32(..40)));
}
