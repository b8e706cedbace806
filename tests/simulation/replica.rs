//! One replica: the real service on a simulated machine, and the checks that run beside it.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use orderlymq::{
    broker::{Broker, LevelPolicy, Role},
    model::{FIRST_FEATURE_LEVEL, ShardNumber},
    server::{Budget, Environment, Options, Replication, Service},
    shard::{Sabotage, Settings},
    store::Disk,
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use turmoil::net::TcpListener;

use crate::{
    chance::millis,
    machine::Machine,
    network::{Network, PEER_PORT, REMOTING_PORT},
    plan::Plan,
    seeds::Flaw,
    world::World,
};

pub struct Replica {
    pub name: String,
    pub shard: usize,
    pub ordinal: u8,
    pub machine: Arc<Machine>,
    pub process: Mutex<Process>,
    pub holds_level: AtomicBool,
    /// Its disk has been told to fail, so that it may exit with an error.
    pub may_fail: AtomicBool,
}

#[derive(Clone)]
pub enum Process {
    Down,
    Starting,
    /// With what asks it to stop.
    Running(Arc<Broker>, Arc<Notify>),
    Stopping(Arc<Broker>),
    Exited,
}

impl Replica {
    pub fn new(plan: &Plan, shard: usize, ordinal: u8) -> Arc<Self> {
        Arc::new(Self {
            name: format!("broker-{shard}-{ordinal}"),
            shard,
            ordinal,
            machine: Machine::new(plan.sync_time),
            process: Mutex::new(Process::Down),
            holds_level: plan.holds_level.into(),
            may_fail: false.into(),
        })
    }

    pub fn broker(&self) -> Option<Arc<Broker>> {
        match &*self.process.lock() {
            Process::Running(broker, _) | Process::Stopping(broker) => Some(broker.clone()),
            Process::Down | Process::Starting | Process::Exited => None,
        }
    }

    pub fn is_stopping(&self) -> bool {
        matches!(*self.process.lock(), Process::Stopping(_))
    }

    pub fn is_down(&self) -> bool {
        matches!(*self.process.lock(), Process::Down)
    }

    pub fn is_ready(&self) -> bool {
        self.broker().is_some_and(|broker| broker.is_ready())
    }

    pub fn leads(&self) -> bool {
        self.broker().is_some_and(|broker| matches!(*broker.role().borrow(), Role::Leading(_)))
    }

    fn options(&self, plan: &Plan, replicas: u8) -> Options {
        let sabotage = match plan.flaw {
            Some(Flaw::EarlyAck) => Some(Sabotage::EarlyAck),
            Some(Flaw::NoDedupe) => Some(Sabotage::NoDedupe),
            Some(Flaw::NoLogSync) | None => None,
        };
        let (hosts, ordinal) = (format!("broker-{}-{{}}", self.shard), self.ordinal);
        Options {
            shard: self.shard as ShardNumber,
            name: self.name.clone(),
            segment_bytes: Some(plan.segment_bytes),
            managed: true,
            rules: Settings { memory: plan.memory, sabotage, ..Settings::default() },
            level: LevelPolicy {
                hold: self.holds_level.load(Relaxed).then_some(FIRST_FEATURE_LEVEL),
                ..LevelPolicy::default()
            },
            replication: Some(Replication { hosts, ordinal, replicas, port: PEER_PORT, dial_port: None }),
            ..Options::standalone("")
        }
    }

    /// The life of one process.
    pub async fn run(self: Arc<Self>, world: Arc<World>) {
        if world.plan.flaw == Some(Flaw::NoLogSync) {
            self.machine.disk().faults(|faults| faults.omit_syncs_of = Some(".log"));
        }
        match self.serve(&world).await {
            Ok(()) => trace!("has stopped"),
            Err(error) if self.may_fail.load(Relaxed) => trace!("exits: {error:#}"),
            Err(error) => panic!("{} exits: {error:#}", self.name),
        }
        *self.process.lock() = Process::Exited;
    }

    async fn serve(&self, world: &Arc<World>) -> anyhow::Result<()> {
        let environment = Environment {
            host: self.machine.start_process(),
            to_replicas: Arc::new(Network(world.clone())),
            to_shards: Arc::new(Network(world.clone())),
            remoting_address: SocketAddr::new(turmoil::lookup(&*self.name), REMOTING_PORT),
            budget: Budget::of_process(true)?,
        };
        let service = Service::start(self.options(&world.plan, world.shards[self.shard].size()), environment).await?;
        let (broker, stop) = (service.broker().clone(), Arc::new(Notify::new()));
        *self.process.lock() = Process::Running(broker.clone(), stop.clone());
        let clients = TcpListener::bind((Ipv4Addr::UNSPECIFIED, REMOTING_PORT)).await?;
        let replicas = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PEER_PORT)).await?;
        let serving = service.clone();
        let accept = async {
            loop {
                tokio::select! {
                    Ok((stream, address)) = clients.accept() => serving.serve_client(stream, address),
                    Ok((stream, _)) = replicas.accept() => serving.serve_replica(stream),
                }
            }
        };
        let live = async {
            tokio::select! {
                () = stop.notified() => service.stop().await,
                cause = broker.failed() => Err(anyhow::anyhow!(cause)),
            }
        };
        tokio::select! {
            ended = live => ended,
            never = accept => never,
            never = self.keep_checking(world, &broker) => never,
        }
    }

    async fn keep_checking(&self, world: &World, broker: &Broker) -> ! {
        let mut had_peers = false;
        loop {
            sleep(millis(600..1_000)).await;
            self.check_state(world, broker);
            // A shard's only replica may write and sync on the spot, and notices within 200 ms that it has company.
            let stalls = self.machine.stalls.swap(0, Relaxed);
            let was_alone = !std::mem::replace(&mut had_peers, broker.has_peers());
            assert!(
                stalls == 0 || was_alone || !had_peers,
                "a stall: {} writes or syncs on the thread that serves requests",
                self.name
            );
        }
    }

    /// Replicas that have applied as much of the log must have the same state.
    pub fn check_state(&self, world: &World, broker: &Broker) -> u64 {
        let hash = broker.applied(|state| xxhash_rust::xxh3::xxh3_64(&rmp_serde::to_vec(state).unwrap()));
        let position = broker.applied_position();
        let first = *world.shards[self.shard].states.lock().entry(position).or_insert(hash);
        assert!(hash == first, "at log position {position}, the state of {} differs from an earlier one", self.name);
        hash
    }

    pub fn volume(&self) -> Arc<dyn Disk> {
        Arc::new(self.machine.disk())
    }
}
