//! A broker's ports. The front ends only translate: every rule is in [`crate::shard`].
//!
//! Remoting requests go to the shard's leader, in this process or by relay. gRPC and HTTP are
//! clients of that, through the [`Gateway`].

mod access;
mod gateway;
mod grpc;
mod health;
mod http;
mod listen;
mod metrics;
mod peer_port;
mod reloading;
mod remoting;
mod slots;
mod tls;
mod visitor;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, bail};
pub use gateway::Gateway;
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{access::Access, slots::Budget, tls::Tls};
use crate::{
    broker::{self, Broker, Flush, LevelPolicy, Role},
    model::ShardNumber,
    shard::Settings,
    store::OsDisk,
    wire::Cluster,
};

/// After a stop is asked for, Services take a moment to stop sending new connections.
const ENDPOINT_LAG: Duration = Duration::from_millis(1500);

/// Port 0 means any free one.
#[derive(Clone)]
pub struct Options {
    pub data: PathBuf,
    pub listen: IpAddr,
    pub remoting_port: u16,
    pub grpc_port: u16,
    pub http_port: u16,
    pub metrics_port: u16,
    /// The address in this shard's routes, if the controller gives none. Left out, it is the one that a client dialled.
    pub advertise: Option<String>,
    pub shard: ShardNumber,
    pub name: String,
    pub flush: Flush,
    pub segment_bytes: Option<u64>,
    pub managed: bool,
    pub rules: Settings,
    pub level: LevelPolicy,
    pub replication: Option<Replication>,
    pub security: Security,
}

#[derive(Clone)]
pub struct Replication {
    /// Every replica's host, with `{}` for its ordinal.
    pub hosts: String,
    pub ordinal: u8,
    pub replicas: u8,
    pub port: u16,
    /// The port to dial peers on, if something stands between them.
    pub dial_port: Option<u16>,
}

#[derive(Clone, Default)]
pub struct Security {
    pub users: Option<PathBuf>,
    pub allow_anonymous: bool,
    pub tls_dir: Option<PathBuf>,
    pub require_tls: bool,
    pub peer_tls_dir: Option<PathBuf>,
}

impl Options {
    /// A lone broker on free loopback ports.
    pub fn standalone(data: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            listen: Ipv4Addr::LOCALHOST.into(),
            remoting_port: 0,
            grpc_port: 0,
            http_port: 0,
            metrics_port: 0,
            advertise: None,
            shard: 0,
            name: "broker".into(),
            flush: Flush::default(),
            segment_bytes: None,
            managed: false,
            rules: Settings::default(),
            level: LevelPolicy::default(),
            replication: None,
            security: Security::default(),
        }
    }

    fn check(&self) -> anyhow::Result<()> {
        let security = &self.security;
        if !self.listen.is_loopback() && security.users.is_none() && !security.allow_anonymous {
            bail!(
                "anyone who reaches {} could read and send messages; give --users FILE, or say --allow-anonymous",
                self.listen
            );
        }
        if security.users.is_some() && self.replication.is_some() && security.peer_tls_dir.is_none() {
            bail!("with --users the peer port must be guarded too, since it gives full access; add --peer-tls-dir");
        }
        Ok(())
    }
}

/// What every port shares.
struct Context {
    broker: Arc<Broker>,
    options: Options,
    remoting_address: SocketAddr,
    access: Access,
    tls: Tls,
    budget: Budget,
    load: remoting::Load,
    clusters: gateway::Clusters,
    /// Tells connections to answer what they have taken, and close.
    draining: CancellationToken,
    /// Ends whatever is left.
    stopped: CancellationToken,
    connections: TaskTracker,
}

impl Context {
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }
}

pub struct Server {
    context: Arc<Context>,
    gateway: Gateway,
    grpc_address: SocketAddr,
    http_address: SocketAddr,
    metrics_address: SocketAddr,
}

impl Server {
    /// Recovers the data folder and opens the ports. A lone broker takes requests once this returns.
    pub async fn start(options: Options) -> anyhow::Result<Self> {
        Self::start_with(options, async |_| Ok(())).await
    }

    /// Like [`start`](Self::start), but clients wait until `prepare` has ended. It is given [`local`](Self::local).
    pub async fn start_with(
        options: Options,
        prepare: impl AsyncFnOnce(Cluster) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        options.check()?;
        let (access, tls) = (Access::load(options.security.users.as_deref())?, Tls::load(&options.security)?);
        let budget = Budget::of_process(options.replication.is_some())?;
        let disk = OsDisk::lock(&options.data)?;
        let bind = |port| listen::bind(SocketAddr::new(options.listen, port));
        let metrics = bind(options.metrics_port)?;
        let peers = options.replication.as_ref().map(|replication| broker::Peers {
            hosts: replication.hosts.clone(),
            port: replication.dial_port.unwrap_or(replication.port),
            ordinal: replication.ordinal,
            replicas: replication.replicas,
            dialer: Arc::new(peer_port::PeerDialer { from: options.listen, tls: tls.clone() }),
        });
        let Options { shard, flush, segment_bytes, managed, level, .. } = options;
        let (name, rules) = (options.name.clone(), options.rules.clone());
        let (stopped, health) = (CancellationToken::new(), health::Health::default());
        let stop_unless_started = stopped.clone().drop_guard();
        // Probes are answered during a long recovery too.
        let metrics_address = metrics.local_addr()?;
        let probes = listen::plain_http(metrics, budget.clone(), health.router());
        tokio::spawn(stopped.clone().run_until_cancelled_owned(probes));
        let broker =
            Broker::start(broker::Config { shard, name, flush, segment_bytes, managed, peers, rules, level }, disk)
                .await?;
        let listeners = || {
            let peer = options.replication.as_ref().map(|replication| bind(replication.port)).transpose()?;
            anyhow::Ok((bind(options.remoting_port)?, bind(options.grpc_port)?, bind(options.http_port)?, peer))
        };
        let (remoting, grpc, http, peer): (TcpListener, _, _, _) = match listeners() {
            Ok(listeners) => listeners,
            Err(error) => return broker.stop().await.map_err(Into::into).and(Err(error)),
        };
        health.watch(&broker);
        let context = Arc::new(Context {
            broker,
            remoting_address: remoting.local_addr()?,
            options,
            access,
            tls,
            budget,
            load: remoting::Load::default(),
            clusters: gateway::Clusters::default(),
            draining: CancellationToken::new(),
            stopped: stop_unless_started.disarm(),
            connections: TaskTracker::new(),
        });
        let gateway = Gateway::new(context.clone());
        let server = Self {
            grpc_address: grpc.local_addr()?,
            http_address: http.local_addr()?,
            metrics_address,
            gateway,
            context,
        };
        let context = &server.context;
        context.spawn(reloading::keep_fresh(context.access.clone(), context.tls.clone()));
        if let Some(peer) = peer {
            context.spawn(peer_port::serve(peer, context.clone()));
        } else {
            let mut role = context.broker.role();
            tokio::select! {
                led = role.wait_for(|role| matches!(role, Role::Leading(_))) => drop(led.context("the broker stopped")?),
                cause = context.broker.failed() => bail!(cause),
            }
        }
        if let Err(error) = prepare(server.local()).await {
            return server.stop().await.and(Err(error));
        }
        context.spawn(listen::remoting(remoting, context.clone()));
        context.spawn(listen::http(grpc, context.clone(), grpc::router(server.gateway.clone())));
        context.spawn(listen::http(http, context.clone(), http::router(server.gateway.clone())));
        Ok(server)
    }

    pub fn remoting_address(&self) -> SocketAddr {
        self.context.remoting_address
    }

    pub fn grpc_address(&self) -> SocketAddr {
        self.grpc_address
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http_address
    }

    pub fn metrics_address(&self) -> SocketAddr {
        self.metrics_address
    }

    /// A way to this shard from within the process, with every right.
    pub fn local(&self) -> Cluster {
        self.gateway.own_cluster()
    }

    /// Ends with the cause if the broker cannot go on. It should then be stopped.
    pub async fn failed(&self) -> anyhow::Error {
        anyhow::anyhow!(self.context.broker.failed().await)
    }

    /// Hands leadership over, answers what clients have sent, and stops.
    pub async fn stop(self) -> anyhow::Result<()> {
        let context = &self.context;
        let lag = tokio::time::sleep(if context.broker.has_peers() && context.options.managed {
            ENDPOINT_LAG
        } else {
            Duration::ZERO
        });
        tokio::join!(context.broker.retire(), lag);
        context.draining.cancel();
        context.connections.close();
        let _ = tokio::time::timeout(Duration::from_secs(3), context.connections.wait()).await;
        context.stopped.cancel();
        context.broker.stop().await?;
        // The folder stays locked until the last task has let go of the broker.
        let broker = Arc::downgrade(&context.broker);
        drop(self);
        for _ in 0..200 {
            if broker.strong_count() == 0 {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}
