//! Real replicas in one process, on disks and a network whose delays pass on tokio's paused clock.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::machine::{Machine, TICK, advance_clock};
use crate::{
    broker::{Broker, Config, Leadership, Peers, Role},
    model::{Message, TopicConfig},
    shard::Turn,
    store::{Store, simulated::SimulatedDisk},
    wire::{Dialer, FrameReader, Outbox, Stream, admin::DeclareTopic},
};

pub const SEGMENT_BYTES: usize = 4096;
/// As the time of a sync, one that ends only when that time is changed.
pub const FOR_EVER: Duration = Duration::from_secs(86_400);
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Cluster {
    pub replicas: Vec<Replica>,
    network: Arc<Network>,
    _clock: AbortOnDropHandle<()>,
}

pub struct Replica {
    pub broker: Arc<Broker>,
    pub disk: SimulatedDisk,
    pub sync_time: watch::Sender<Duration>,
}

struct Network {
    round_trip: Duration,
    /// By address, each replica that can be reached, and what ends its connections.
    hosts: Mutex<BTreeMap<String, (Arc<Broker>, CancellationToken)>>,
}

fn address(ordinal: usize) -> String {
    format!("{ordinal}:1")
}

impl Cluster {
    /// Returns once every replica has opened its folder.
    pub async fn start(replicas: u8, sync_time: Duration, round_trip: Duration) -> Self {
        let parts = |ordinal: u8| {
            let (disk, sync_time) = (SimulatedDisk::new(ordinal.into()), watch::Sender::new(sync_time));
            (ordinal, Machine::new(&disk, &sync_time), disk, sync_time)
        };
        let parts: Vec<_> = (0..replicas).map(parts).collect();
        let machines = parts.iter().map(|(_, machine, ..)| machine.clone()).collect();
        let _clock = AbortOnDropHandle::new(tokio::spawn(advance_clock(machines)));
        let network = Arc::new(Network { round_trip, hosts: Mutex::default() });
        let start = async |(ordinal, machine, disk, sync_time): (u8, Arc<Machine>, _, _)| {
            let dialer = Arc::new(Port { network: network.clone(), from: address(ordinal.into()) });
            let peers = Some(Peers { hosts: "{}".into(), port: 1, ordinal, replicas, dialer });
            let config = Config { peers, segment_bytes: Some(SEGMENT_BYTES as u64), ..Config::default() };
            let broker = Broker::start(config, machine).await.unwrap();
            Replica { broker, disk, sync_time }
        };
        let cluster = Self { replicas: join_all(parts.into_iter().map(start)).await, network, _clock };
        (0..replicas.into()).for_each(|ordinal| cluster.reconnect(ordinal));
        cluster
    }

    /// Replicas that were founded on fast disks, and that replica 0 leads.
    pub async fn founded(replicas: u8, round_trip: Duration) -> Self {
        let cluster = Self::start(replicas, Duration::ZERO, round_trip).await;
        cluster.send(1).await;
        sleep(Duration::from_secs(1)).await;
        cluster
    }

    pub fn set_sync_time(&self, time: Duration) {
        self.replicas.iter().for_each(|replica| _ = replica.sync_time.send_replace(time));
    }

    /// To the others, this is the death of its process.
    pub fn disconnect(&self, ordinal: usize) {
        self.network.hosts.lock().remove(&address(ordinal)).inspect(|(_, connections)| connections.cancel());
    }

    pub fn reconnect(&self, ordinal: usize) {
        let broker = self.replicas[ordinal].broker.clone();
        self.network.hosts.lock().insert(address(ordinal), (broker, CancellationToken::new()));
    }

    /// The highest term that any replica has saved a vote in, so each campaign adds one.
    pub fn term(&self) -> u64 {
        let votes = self.replicas.iter().filter_map(|replica| replica.broker.node.vote());
        votes.map(|vote| vote.leader_id.term).max().unwrap_or(0)
    }

    /// Waits until a replica that can be reached takes requests.
    pub async fn leader(&self) -> Arc<Leadership> {
        let leading = |(broker, _): &(Arc<Broker>, _)| match &*broker.role.borrow() {
            Role::Leading(leadership) => Some(leadership.clone()),
            _ => None,
        };
        until("a leader", || self.network.hosts.lock().values().find_map(leading)).await
    }

    /// Stores a message of this size, and tries again with each new leader.
    pub async fn send(&self, bytes: usize) {
        let message = [(0, Message { body: vec![7; bytes].into(), ..Message::default() })];
        let send = async {
            loop {
                let leadership = self.leader().await;
                let mut role = leadership.broker.role();
                let sent = leadership.ask(|turn| {
                    declare(turn, "orders");
                    turn.send("orders", None, &message)
                });
                tokio::select! {
                    sent = sent => break sent.unwrap(),
                    _ = role.wait_for(|role| !matches!(role, Role::Leading(now) if Arc::ptr_eq(now, &leadership))) => {}
                }
            }
        };
        timeout(PATIENCE, send).await.expect("a send is answered");
    }

    /// Cuts the power of all replicas at once, and returns the stores that they recover.
    pub async fn cut_power(self) -> Vec<Store> {
        self.replicas.iter().for_each(|replica| replica.disk.faults(|faults| faults.power_left = Some(0)));
        self.set_sync_time(Duration::ZERO);
        let recover = async |Replica { broker, disk, .. }: &Replica| {
            // Without power, its last checkpoint fails.
            let _ = broker.stop().await;
            disk.cut_power();
            Store::open(Arc::new(disk.clone()), SEGMENT_BYTES as u64, &|_| Ok(false)).unwrap().0
        };
        join_all(self.replicas.iter().map(recover)).await
    }

    pub async fn stop(self) {
        self.set_sync_time(Duration::ZERO);
        (0..self.replicas.len()).for_each(|ordinal| self.disconnect(ordinal));
        for replica in &self.replicas {
            assert_eq!(*replica.broker.failure.borrow(), None);
            timeout(PATIENCE, replica.broker.stop()).await.expect("a replica stops").unwrap();
        }
    }
}

pub fn declare(turn: &mut Turn<'_>, topic: &str) {
    turn.declare_topic(DeclareTopic { config: TopicConfig::new(topic, 1), replacing: None }).unwrap();
}

pub async fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match probe() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "timed out waiting for {what}"),
        }
        sleep(TICK).await;
    }
}

/// One replica's way into the network.
struct Port {
    network: Arc<Network>,
    from: String,
}

impl Dialer for Port {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            // One round trip for TCP, and one for TLS.
            sleep(2 * self.network.round_trip).await;
            let host = |address| self.network.hosts.lock().get(address).cloned();
            let ((_, caller_gone), (callee, callee_gone)) =
                host(&*self.from).zip(host(address)).ok_or(io::ErrorKind::ConnectionRefused)?;
            let ((ours, near), (far, theirs)) = (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
            let ((from_near, to_near), (from_far, to_far)) = (tokio::io::split(near), tokio::io::split(far));
            let delay = self.network.round_trip / 2;
            tokio::spawn(async move {
                tokio::select! {
                    () = caller_gone.cancelled() => {}
                    () = callee_gone.cancelled() => {}
                    () = carry(from_near, to_far, delay) => {}
                    () = carry(from_far, to_near, delay) => {}
                    _ = serve(callee, theirs) => {}
                }
            });
            Ok(Box::new(ours) as Box<dyn Stream>)
        })
    }
}

async fn carry(mut source: impl AsyncRead + Unpin, mut sink: impl AsyncWrite + Unpin, delay: Duration) {
    let (sent, mut under_way) = mpsc::unbounded_channel();
    let read = async move {
        let mut bytes = Vec::new();
        while source.read_buf(&mut bytes).await.is_ok_and(|count| count > 0) {
            sent.send((Instant::now() + delay, std::mem::take(&mut bytes))).unwrap();
        }
    };
    let write = async {
        while let Some((due, bytes)) = under_way.recv().await {
            sleep_until(due).await;
            let _ = sink.write_all(&bytes).await;
        }
    };
    tokio::join!(read, write);
}

async fn serve(broker: Arc<Broker>, stream: DuplexStream) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(stream);
    let (mut reader, outbox) = (FrameReader::new(reader), Outbox::default());
    let serving = async {
        broker.greet_peer(&mut reader, &outbox).await?;
        broker.serve_peer(reader, &outbox).await.map_err(io::Error::other)
    };
    outbox.run_beside(writer, serving).await
}
