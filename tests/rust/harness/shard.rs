//! One shard's replicas, as real `orderly broker` processes on loopback addresses of their own.

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::{Child, Command},
    time::Duration,
};

use futures_util::TryStreamExt;
use orderlymq::{
    client::{Admin, Client, Producer},
    model::{FeatureLevel, GroupConfig, Offset, QueueNumber, ShardNumber, TopicConfig, limits},
    wire::{
        Cluster, Link,
        admin::{Assign, Assignment, DeadLetter, Describe, Query},
        report::{GroupReport, ReplicaReport, Report},
    },
};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpListener;

use super::{GROUP, Network, Node, PATIENCE, TOPIC, Version, eventually, until};

const REMOTING_PORT: u16 = 19_876;
const PEER_PORT: u16 = 19_877;
const GRPC_PORT: u16 = 18_081;
const HTTP_PORT: u16 = 18_080;
const METRICS_PORT: u16 = 19_090;
const PROXY_PORT: u16 = 19_878;
const LOG_LINES_SHOWN: usize = 60;

#[derive(Clone, Default)]
pub struct Setup {
    /// 0 is a lone broker that is told of no peers.
    pub replicas: usize,
    pub number: ShardNumber,
    pub arguments: Vec<&'static str>,
    pub version: Version,
    /// A fault for a debug build to commit on purpose.
    pub sabotage: Option<&'static str>,
    /// A hard limit on each replica's open files.
    pub open_files: Option<usize>,
}

pub struct Shard {
    pub network: Network,
    setup: Setup,
    /// Replica `n` listens on 127.x.y.1n.
    subnet: [u8; 2],
    /// Keeps other tests off the subnet.
    _claim: std::net::TcpListener,
    folder: TempDir,
    processes: Vec<Option<Child>>,
    proxies: tokio::task::JoinSet<()>,
}

impl Shard {
    /// A lone broker with [`TOPIC`] and `group`.
    pub async fn lone(queues: QueueNumber, group: GroupConfig) -> Self {
        Self::launch(Setup::default()).await.with(queues, group).await
    }

    /// Three replicas with [`TOPIC`] and `group`.
    pub async fn of_three(queues: QueueNumber, group: GroupConfig) -> Self {
        Self::launch(Setup { replicas: 3, ..Setup::default() }).await.with(queues, group).await
    }

    pub async fn launch(setup: Setup) -> Self {
        let claim = |[x, y]: [u8; 2]| std::net::TcpListener::bind((Ipv4Addr::new(127, x, y, 1), PROXY_PORT)).ok();
        let mut subnets = std::iter::repeat_with(|| [fastrand::u8(1..=250), fastrand::u8(..)]).take(100);
        let (subnet, _claim) = subnets.find_map(|subnet| Some((subnet, claim(subnet)?))).expect("a free subnet");
        let folder = tempfile::Builder::new().prefix("orderly-test-").tempdir().unwrap();
        let (network, proxies) = Default::default();
        let mut shard = Self { network, setup, subnet, _claim, folder, processes: Vec::new(), proxies };
        for replica in 0..limits::REPLICAS {
            let listener = TcpListener::bind((shard.ip(replica), PROXY_PORT)).await.unwrap();
            shard.proxies.spawn(shard.network.clone().proxy(listener, (shard.ip(replica), PEER_PORT).into()));
        }
        (0..shard.setup.replicas.max(1)).for_each(|replica| shard.start(replica));
        until("the shard to be founded", async || {
            shard.assert_none_crashed();
            shard.try_report().await.is_some()
        })
        .await;
        shard.healthy().await;
        shard
    }

    pub async fn with(self, queues: QueueNumber, group: GroupConfig) -> Self {
        self.admin().declare_topic(TopicConfig::new(TOPIC, queues)).await.unwrap();
        self.admin().declare_group(group).await.unwrap();
        self
    }

    fn ip(&self, replica: usize) -> IpAddr {
        Ipv4Addr::new(127, self.subnet[0], self.subnet[1], 10 + replica as u8).into()
    }

    pub fn node(&self, replica: usize) -> Node {
        Node::Replica(self.ip(replica))
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        (0..self.processes.len()).map(|replica| self.node(replica))
    }

    pub fn address(&self, replica: usize) -> String {
        SocketAddr::new(self.ip(replica), REMOTING_PORT).to_string()
    }

    pub fn peer_address(&self, replica: usize) -> String {
        SocketAddr::new(self.ip(replica), PEER_PORT).to_string()
    }

    /// The addresses of a replica's Remoting, gRPC, HTTP, peer and metrics ports.
    pub fn ports(&self, replica: usize) -> [SocketAddr; 5] {
        [REMOTING_PORT, GRPC_PORT, HTTP_PORT, PEER_PORT, METRICS_PORT].map(|port| (self.ip(replica), port).into())
    }

    /// Every replica's address, in place of a Service.
    pub fn addresses(&self) -> String {
        (0..self.processes.len()).map(|replica| self.address(replica)).collect::<Vec<_>>().join(";")
    }

    pub fn data(&self, replica: usize) -> PathBuf {
        self.folder.path().join(format!("data-{replica}"))
    }

    fn log(&self, replica: usize) -> PathBuf {
        self.folder.path().join(format!("replica-{replica}.log"))
    }
}

/// Faults, and their repair.
impl Shard {
    /// Starts a replica, unless it runs.
    pub fn start(&mut self, replica: usize) {
        self.processes.resize_with(self.processes.len().max(replica + 1), || None);
        if self.processes[replica].is_some() {
            return;
        }
        let Setup { replicas, number, arguments, version, sabotage, open_files } = &self.setup;
        let (ip, [x, y]) = (self.ip(replica), self.subnet);
        let mut flags =
            format!("--listen {ip} --remoting-port {REMOTING_PORT} --shard {number} --name replica-{replica}");
        flags += &format!(" --grpc-port {GRPC_PORT} --http-port {HTTP_PORT} --metrics-port {METRICS_PORT}");
        if *replicas > 0 {
            flags += &format!(" --peers 127.{x}.{y}.1{{}} --ordinal {replica} --replicas {replicas}");
            flags += &format!(" --peer-port {PEER_PORT} --peer-dial-port {PROXY_PORT}");
        }
        let log = File::options().create(true).append(true).open(self.log(replica)).unwrap();
        let mut command = Command::new(if open_files.is_some() { "sh".into() } else { version.binary() });
        if let Some(limit) = open_files {
            command.args(["-c", &format!("ulimit -n {limit} && exec \"$@\""), "sh"]).arg(version.binary());
        }
        command.arg("broker").arg("--data").arg(self.data(replica)).args(flags.split(' ')).args(arguments);
        command.envs(sabotage.map(|fault| ("ORDERLY_SABOTAGE", fault))).stdout(log.try_clone().unwrap()).stderr(log);
        self.processes[replica] = Some(command.spawn().unwrap());
    }

    /// Stops a replica if it runs, and starts it as `version` with `arguments`. Later starts of any replica are alike.
    pub async fn replace(&mut self, replica: usize, version: Version, arguments: &[&'static str]) {
        if self.processes[replica].is_some() {
            self.stop(replica).await;
        }
        (self.setup.version, self.setup.arguments) = (version, arguments.into());
        self.start(replica);
    }

    /// Replaces these replicas one at a time, as a StatefulSet does.
    pub async fn roll(&mut self, replicas: &[usize], version: Version, arguments: &[&'static str]) {
        for &replica in replicas {
            self.stop(replica).await;
            self.missed(replica).await;
            self.replace(replica, version, arguments).await;
            self.healthy().await;
        }
    }

    /// Sends SIGKILL to a replica, if it runs.
    pub fn kill(&mut self, replica: usize) {
        self.assert_none_crashed();
        if let Some(mut process) = self.processes[replica].take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Sends SIGTERM, and waits for a clean exit.
    pub async fn stop(&mut self, replica: usize) {
        self.signal(replica, Signal::TERM);
        let process = self.processes[replica].as_mut().unwrap();
        let status = eventually("a replica to exit", async || process.try_wait().unwrap()).await;
        assert!(status.success(), "replica {replica} ended with {status}");
        self.processes[replica] = None;
    }

    pub fn restart(&mut self, replica: usize) {
        self.kill(replica);
        self.start(replica);
    }

    /// Kills a replica and takes its volume away.
    pub fn wipe(&mut self, replica: usize) {
        self.kill(replica);
        fs::remove_dir_all(self.data(replica)).unwrap();
    }

    /// Wipes a replica, and waits until its successor has caught up and votes.
    pub async fn replace_volume(&mut self, replica: usize) {
        self.wipe(replica);
        self.missed(replica).await;
        self.start(replica);
        self.healthy().await;
    }

    /// Has `replica`, of three, elected. Its rival misses an entry, so that chance plays no part.
    pub async fn make_leader(&mut self, replica: usize) {
        until("the replica to lead", async || {
            self.healthy().await;
            let leader = self.leader().await;
            if leader != replica {
                let rival = 3 - leader - replica;
                self.kill(rival);
                self.admin().declare_topic(TopicConfig::new(format!("missed-{}", fastrand::u64(..)), 1)).await.unwrap();
                self.kill(leader);
                self.start(rival);
                self.missed(leader).await;
                self.start(leader);
            }
            leader == replica
        })
        .await;
    }

    pub fn freeze(&self, replica: usize) {
        self.signal(replica, Signal::STOP);
    }

    pub fn thaw(&self, replica: usize) {
        self.signal(replica, Signal::CONT);
    }

    /// Cuts a replica off from the others. Clients still reach it.
    pub fn isolate(&self, replica: usize) {
        self.network.separate(self.node(replica), self.nodes());
    }

    fn signal(&self, replica: usize, signal: Signal) {
        self.processes[replica].as_ref().inspect(|process| kill_process(Pid::from_child(process), signal).unwrap());
    }

    pub fn assert_none_crashed(&mut self) {
        for (replica, process) in self.processes.iter_mut().enumerate() {
            let status = process.as_mut().and_then(|process| process.try_wait().unwrap());
            assert_eq!(status, None, "replica {replica} ended by itself");
        }
    }
}

/// Clients, and what they see.
impl Shard {
    /// The way in for the client `name`, whose links are the network's `Node::Client(name)`.
    pub fn cluster(&self, name: &'static str) -> Cluster {
        Cluster::new(&self.addresses(), self.network.dialer(name), None)
    }

    pub fn client(&self, name: &'static str) -> Client {
        Client::from(self.cluster(name)).with_timeout(PATIENCE)
    }

    pub fn admin(&self) -> Admin {
        self.client("admin").admin()
    }

    /// For requests that the client does not offer.
    pub fn link(&self) -> Link {
        Link::new(&self.addresses(), self.network.dialer("admin"), None)
    }

    /// A producer for [`TOPIC`], as the client `producer`.
    pub async fn producer(&self) -> Producer {
        self.client("producer").producer(TOPIC).start().await.unwrap()
    }

    /// The report of whichever replica answers as leader, if one soon does.
    pub async fn try_report(&self) -> Option<Report> {
        self.link().request(&Describe::default(), Duration::from_secs(3)).await.ok()
    }

    pub async fn report(&self) -> Report {
        eventually("a report", async || self.try_report().await).await
    }

    pub async fn leader(&self) -> usize {
        let replicas = self.report().await.replicas;
        replicas.iter().find(|replica| replica.leader).expect("the reporter leads").ordinal.into()
    }

    /// Waits until the shard has the replicas that it wants, all voting and in sync.
    pub async fn healthy(&self) {
        until("every replica to be in sync", async || {
            self.try_report().await.is_some_and(|Report { replicas, wanted_replicas, .. }| {
                replicas.len() == usize::from(wanted_replicas)
                    && replicas.iter().all(|replica| replica.voter && replica.in_sync)
            })
        })
        .await;
    }

    /// Waits until the leader knows that `replica` is not in sync.
    pub async fn missed(&self, replica: usize) {
        let in_sync = |report: &ReplicaReport| usize::from(report.ordinal) == replica && report.in_sync;
        until("a replica to be missed", async || !self.report().await.replicas.iter().any(in_sync)).await;
    }

    pub async fn level_reaches(&self, level: FeatureLevel) {
        until(&format!("feature level {level}"), async || self.report().await.feature_level == level).await;
    }

    /// Gives the leader several chances to raise the feature level, which must stay at `level`.
    pub async fn level_stays(&self, level: FeatureLevel) {
        tokio::time::sleep(2 * super::A_WHILE).await;
        assert_eq!(self.report().await.feature_level, level);
    }

    /// Waits until the log of `replica` has `text`.
    pub async fn logs(&self, replica: usize, text: &str) {
        let has_it = async || fs::read_to_string(self.log(replica)).unwrap().contains(text);
        until(&format!("replica {replica} to log {text:?}"), has_it).await;
    }

    pub async fn group(&self) -> GroupReport {
        self.report().await.groups.into_iter().find(|group| group.config.name == GROUP).unwrap()
    }

    /// [`GROUP`]'s progress in queue 0.
    pub async fn progress(&self) -> Offset {
        self.group().await.queues[0].offset
    }

    pub async fn progress_reaches(&self, offset: Offset) {
        until(&format!("progress to reach {offset}"), async || self.progress().await == offset).await;
    }

    pub async fn drained(&self) {
        until("the lag to reach 0", async || self.group().await.queues.iter().all(|queue| queue.lag == 0)).await;
    }

    /// Says who should hold a queue of [`TOPIC`], as a controller would.
    pub async fn assign(&self, queue: QueueNumber, member: &str) {
        let assignments = vec![Assignment { topic: TOPIC.into(), queue, member: member.into() }];
        self.link().request(&Assign { group: GROUP.into(), assignments }, PATIENCE).await.unwrap();
    }

    /// The bodies in a queue of [`TOPIC`], whose offsets must count from 0 without a gap.
    pub async fn stored(&self, queue: QueueNumber) -> Vec<String> {
        let query = Query { topic: TOPIC.into(), queue, ..Query::default() };
        let found: Vec<_> = self.admin().query(query).try_collect().await.unwrap();
        assert!(found.iter().zip(0..).all(|(found, offset)| found.stored.offset == offset), "queue {queue} has a gap");
        found.iter().map(|found| String::from_utf8_lossy(&found.stored.message.body).into()).collect()
    }

    pub async fn dead_letters(&self) -> Vec<DeadLetter> {
        self.admin().dead_letters(GROUP, None).try_collect().await.unwrap()
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        for process in self.processes.iter_mut().flatten() {
            let _ = process.kill().and_then(|()| process.wait());
        }
        if std::thread::panicking() {
            for replica in 0..self.processes.len() {
                let log = fs::read_to_string(self.log(replica)).unwrap_or_default();
                let lines: Vec<_> = log.lines().collect();
                eprintln!("--- replica {replica}\n{}", lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n"));
            }
            eprintln!("--- data and logs are kept in {}", self.folder.path().display());
            self.folder.disable_cleanup(true);
        }
    }
}
