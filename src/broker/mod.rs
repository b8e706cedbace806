//! One replica of a shard: the rules of [`crate::shard`] on a [`crate::store`], under Raft.
//!
//! ```text
//! front ends ─► Leadership (sequencer) ─► openraft ─► log, synced ─► peers
//!                  ▲ committed                           │
//!                  └──────────── Machine ◄───────────────┘ applies entries to state and index
//! ```
//!
//! While this replica leads, [`Role::Leading`] holds a [`Leadership`], which takes requests. Once that ends it answers
//! nothing more, and the front ends repeat the unanswered requests to the next leader.

mod backlog;
mod batch;
mod config;
mod election;
mod fetch;
mod host;
mod leadership;
mod letters;
mod level;
mod lost_time;
mod machine;
mod mark;
mod membership;
mod network;
mod node;
pub mod offline;
mod pace;
mod peer;
mod peer_service;
mod poll;
#[cfg(test)]
mod power_cuts;
mod pre_vote;
mod query;
mod raft;
mod raft_log;
mod reads;
mod reclaim;
mod report;
mod rollback;
mod saved;
mod sequencer;
mod stall;
#[cfg(test)]
mod tests;
mod transfer;
mod upkeep;
mod waiters;
mod writer;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub use config::{Config, Flush, LevelPolicy, Peers};
pub use election::Role;
pub use fetch::Fetch;
pub use host::{Host, Job, OsHost, Thread};
pub use leadership::Leadership;
pub use machine::state_of;
pub use node::Identity;
pub use peer::{Introduce, Purpose};
use poll::Attempt;
pub use rollback::Sender;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{machine::Machine, mark::LevelMark, node::Node, pre_vote::PreVotes, writer::Writer};
use crate::{
    model::{FEATURE_LEVEL, Millis, Position, limits::MIB},
    shard::State,
    store::{self, Store},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("{0}")]
    Setup(String),
    #[error("replication has stopped: {0}")]
    Raft(String),
}

pub struct Broker {
    config: Config,
    host: Arc<dyn Host>,
    node: Arc<Node>,
    store: Arc<Store>,
    machine: Arc<Machine>,
    mark: Arc<LevelMark>,
    raft: raft::Raft,
    role: watch::Sender<Role>,
    ready: AtomicBool,
    /// Whether the shard had no other replica when upkeep last looked.
    alone: Arc<AtomicBool>,
    writer: Arc<Writer>,
    stalled: stall::Stalled,
    pre_votes: Arc<parking_lot::Mutex<PreVotes>>,
    /// What this replica's disk could take when it was last measured.
    room: parking_lot::Mutex<crate::shard::DiskRoom>,
    transfers: Arc<transfer::Transfers>,
    started_at: tokio::time::Instant,
    /// When the delay before a higher feature level began: at the start, or when a rollback was last announced.
    trial_began: parking_lot::Mutex<tokio::time::Instant>,
    /// When the chart's hook from a version of level 1 last asked about this shard and could not have read it. See
    /// `rollback`.
    old_hook_seen: parking_lot::Mutex<Option<tokio::time::Instant>>,
    /// Asks a leader to hand over, and not to lead again if another can.
    retiring: CancellationToken,
    stopping: CancellationToken,
    failure: watch::Sender<Option<String>>,
    tasks: TaskTracker,
}

impl Broker {
    /// Recovers the host's disk and joins the shard. A lone replica leads soon after.
    pub async fn start(config: Config, host: Arc<dyn Host>) -> Result<Arc<Self>, Error> {
        config.check().map_err(Error::Setup)?;
        let opening = (config.clone(), host.clone());
        let (node, machine) = host.blocking(move || open(&opening.0, opening.1)).await?;
        let marking = (node.clone(), machine.clone());
        let mark = Arc::new(host.blocking(move || LevelMark::open(marking.0, marking.1)).await?);
        let (level, held_at) = (mark.level(), config.level.hold);
        tracing::info!(level, supported = FEATURE_LEVEL, held_at, "the data folder's feature level");
        if held_at.is_some_and(|hold| hold < level) {
            tracing::warn!("the feature level is already above the one to hold, and it never falls");
        }
        let store = machine.store.clone();
        let transfers = Arc::new(transfer::Transfers::default());
        let pre_votes = Arc::new(parking_lot::Mutex::new(PreVotes::new(tokio::time::Instant::now())));
        let (alone, stalled) = (Arc::new(AtomicBool::new(false)), stall::Stalled::default());
        let network = network::Clients::new(network::Network {
            peers: config.peers.clone(),
            node: node.clone(),
            machine: machine.clone(),
            transfers: transfers.clone(),
            pre_votes: pre_votes.clone(),
            stalled: stalled.clone(),
        });
        let writer = Arc::new(Writer::new(&machine, node.clone(), mark.clone(), transfers.clone(), config.flush));
        let log = raft_log::RaftLog {
            host: host.clone(),
            store: store.clone(),
            backlog: machine.backlog.clone(),
            writer: writer.clone(),
            node: node.clone(),
            pre_votes: pre_votes.clone(),
            alone: alone.clone(),
        };
        let raft = raft::Raft::new(node.identity().id, raft::config(), network, log, machine.clone()).await;
        let broker = Arc::new(Self {
            raft: raft.map_err(|error| Error::Raft(error.to_string()))?,
            config,
            host,
            node,
            store,
            machine,
            mark,
            role: watch::Sender::new(Role::Unknown),
            ready: AtomicBool::new(false),
            alone,
            writer,
            stalled,
            pre_votes,
            room: crate::shard::DiskRoom::ENDLESS.into(),
            transfers,
            started_at: tokio::time::Instant::now(),
            trial_began: tokio::time::Instant::now().into(),
            old_hook_seen: None.into(),
            retiring: CancellationToken::new(),
            stopping: CancellationToken::new(),
            failure: watch::Sender::new(None),
            tasks: TaskTracker::new(),
        });
        // This comes first, because Raft may already be waiting for room to save a vote.
        broker.spawn(broker.clone().watch_disk());
        if let Err(error) = broker.check_membership().await {
            broker.stop().await?;
            return Err(error);
        }
        broker.measure_room()?;
        broker.spawn(broker.clone().found());
        broker.spawn(broker.clone().follow_elections());
        broker.start_upkeep();
        Ok(broker)
    }

    /// Runs `task` until the broker stops. Its failure is the broker's.
    fn spawn(self: &Arc<Self>, task: impl Future<Output = Result<(), Error>> + Send + 'static) {
        let broker = self.clone();
        self.tasks.spawn(async move {
            if let Some(Err(error)) = broker.stopping.run_until_cancelled(task).await {
                broker.failure.send_modify(|failure| *failure = failure.take().or(Some(error.to_string())));
            }
        });
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn identity(&self) -> Identity {
        self.node.identity()
    }

    pub fn role(&self) -> watch::Receiver<Role> {
        self.role.subscribe()
    }

    /// Whether this replica votes, has caught up and knows its leader.
    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed) && !self.retiring.is_cancelled()
    }

    /// Looks at what this replica has applied, which may be behind.
    pub fn applied<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.machine.applied().state)
    }

    /// How much of the log this replica has applied.
    pub fn applied_position(&self) -> Position {
        self.machine.applied().position
    }

    pub fn wall_clock(&self) -> Millis {
        self.host.wall_clock()
    }

    /// Ends with the cause once the broker cannot go on.
    pub async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        let failure = failure.wait_for(Option::is_some).await.expect("the broker holds the sender");
        failure.clone().unwrap_or_default()
    }

    /// Whether other replicas vote in this shard.
    pub fn has_peers(&self) -> bool {
        self.raft.voter_ids().any(|id| id != self.identity().id)
    }

    /// Passes leadership on if another replica can take it, and stops standing for election.
    pub async fn retire(&self) {
        self.retiring.cancel();
        if self.has_peers() {
            self.raft.runtime_config().elect(false);
            let mut role = self.role();
            let _ =
                tokio::time::timeout(Duration::from_secs(3), role.wait_for(|role| matches!(role, Role::Following(_))))
                    .await;
        }
    }

    /// Stops, leaving a checkpoint so that the next start is quick.
    pub async fn stop(&self) -> Result<(), Error> {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.role.send_replace(Role::Unknown);
        self.writer.stop_waiting_for_room();
        let ended = self.raft.shutdown().await;
        self.writer.finished().await;
        ended.map_err(|error| Error::Raft(error.to_string()))?;
        if self.failure.borrow().is_some() {
            return Ok(());
        }
        let (machine, node) = (self.machine.clone(), self.node.clone());
        let save = move || {
            machine.checkpoint()?;
            machine.store.log.mark()?;
            node.save_win()
        };
        match self.host.blocking(save).await {
            Err(error) if !error.is_disk_full() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn open(config: &Config, host: Arc<dyn Host>) -> Result<(Arc<Node>, Arc<Machine>), Error> {
    let disk = host.disk();
    let node = Arc::new(Node::open(disk.clone(), config.shard)?);
    let total =
        disk.space().map_err(|error| Error::Setup(format!("cannot measure the data folder's disk: {error}")))?.total;
    let segment_bytes = config.segment_bytes.unwrap_or((total / 128).clamp(MIB as u64 / 4, 64 * MIB as u64));
    // A replica that has lost entries must not vote as though it had them, so it comes back as a new one.
    let rejoin = |damage: &store::Error| {
        let voters = machine::voters_in(&Store::inspect(disk.clone())?.1)?.unwrap_or(config.founding_replicas().into());
        // With fewer than three voters, the others have no majority to elect a leader that could take this replica back
        // in.
        if voters < 3 || config.peers.is_none() {
            return Ok(false);
        }
        tracing::error!(%damage, "this replica will copy the rest of the log from its peers");
        node.replace_id().map(|()| true)
    };
    let (store, checkpoint) = Store::open(disk.clone(), segment_bytes, &rejoin)?;
    let machine = Arc::new(Machine::new(host, store.into(), checkpoint, config.shard)?);
    Ok((node, machine))
}
