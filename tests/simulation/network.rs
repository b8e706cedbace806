//! Dialling over the simulated network.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::future::BoxFuture;
use orderlymq::wire::{Cluster, Dialer, Stream};
use tokio::io::{AsyncRead, ReadBuf};
use turmoil::net::{TcpStream, tcp::OwnedReadHalf};

use crate::{chance::one_in, world::World};

pub const REMOTING_PORT: u16 = 9876;
pub const PEER_PORT: u16 = 9877;

/// A shard's stable address. Like a Service, it leads to any replica that is ready.
pub fn service(shard: usize) -> String {
    format!("shard-{shard}:{REMOTING_PORT}")
}

pub struct Network(pub Arc<World>);

impl Network {
    pub fn cluster(world: &Arc<World>) -> Cluster {
        Cluster::new(&service(0), Arc::new(Self(world.clone())), None)
    }

    fn resolve(&self, address: &str) -> Option<String> {
        let Some(shard) = (0..self.0.shards.len()).find(|shard| service(*shard) == address) else {
            return self.0.replicas().any(|replica| address.starts_with(&replica.name)).then(|| address.into());
        };
        // A Service learns late that a replica is no longer ready.
        let (replicas, is_outdated) = (self.0.shards[shard].replicas.iter(), one_in(20));
        let listed: Vec<_> = replicas.filter(|replica| is_outdated || replica.is_ready()).collect();
        fastrand::choice(listed).map(|replica| format!("{}:{REMOTING_PORT}", replica.name))
    }
}

impl Dialer for Network {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async {
            let address = self.resolve(address).ok_or(io::ErrorKind::ConnectionRefused)?;
            let stream = TcpStream::connect(address).await?;
            let (port, (reader, writer)) = (stream.peer_addr()?.port(), stream.into_split());
            Ok(Box::new(tokio::io::join(Answers { reader, port, world: self.0.clone() }, writer)) as Box<dyn Stream>)
        })
    }
}

/// What comes back over a connection. While its port is flaky, a reset can take the place of the next bytes.
struct Answers {
    reader: OwnedReadHalf,
    port: u16,
    world: Arc<World>,
}

impl AsyncRead for Answers {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.reader).poll_read(context, buffer))?;
        let is_reset = *self.world.flaky_port.lock() == Some(self.port) && one_in(8);
        Poll::Ready(if is_reset { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(()) })
    }
}

/// The network as the Rust producers and consumers see it.
pub struct ClientNetwork(Network);

impl ClientNetwork {
    pub fn cluster(world: &Arc<World>) -> Cluster {
        Cluster::new(&service(0), Arc::new(Self(Network(world.clone()))), None)
    }
}

impl Dialer for ClientNetwork {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        let Self(network @ Network(world)) = self;
        if world.plan.is_outside && world.replicas().any(|replica| address.starts_with(&replica.name)) {
            return Box::pin(async { Err(io::ErrorKind::HostUnreachable.into()) });
        }
        network.dial(address)
    }
}
