//! Both ends of the port on which replicas replicate, and relay clients to their leader.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::timeout,
};

use super::{
    Context,
    access::Principal,
    listen::{self, HANDSHAKE_TIMEOUT},
    remoting::{self, Caller, Way},
    tls::Tls,
};
use crate::{
    broker::{Introduce, Purpose},
    wire::{Dialer, FrameReader, Outbox, Request, Stream},
};

pub struct PeerDialer {
    /// The address that we listen on, so that peers see us by it.
    pub from: IpAddr,
    pub tls: Tls,
}

impl Dialer for PeerDialer {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let usable = |to: &SocketAddr| self.from.is_unspecified() || to.is_ipv4() == self.from.is_ipv4();
            let to = tokio::net::lookup_host(address).await?.find(usable).ok_or(io::ErrorKind::AddrNotAvailable)?;
            let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            if !self.from.is_unspecified() {
                socket.bind(SocketAddr::new(self.from, 0))?;
            }
            let stream = socket.connect(to).await?;
            stream.set_nodelay(true)?;
            self.tls.connect_to_peer(stream).await
        })
    }
}

pub async fn serve(listener: TcpListener, context: Arc<Context>) {
    listen::accept(listener, |stream, _| {
        context.stopped.clone().run_until_cancelled_owned(serve_one(context.clone(), stream))
    })
    .await;
}

async fn serve_one(context: Arc<Context>, stream: TcpStream) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(timeout(HANDSHAKE_TIMEOUT, context.tls.accept_peer(stream)).await??);
    let (mut reader, outbox) = (FrameReader::new(reader), Outbox::default());
    let serving = async {
        let first = timeout(HANDSHAKE_TIMEOUT, reader.next())
            .await?
            .map_err(io::Error::other)?
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let introduce = Introduce::decode(&first).map_err(io::Error::other)?;
        let admitted = context.broker.admit_peer(&introduce).await;
        outbox.write(|out| Introduce::encode_reply(first.reply_to(), &admitted, out));
        admitted.map_err(io::Error::other)?;
        match introduce.purpose {
            Purpose::Replication { .. } => context.broker.serve_peer(reader, &outbox).await.map_err(io::Error::other),
            Purpose::Relay { client, dialled, user } => {
                let caller =
                    Caller { address: client, dialled, principal: Principal::relayed(user), way: Way::Relayed };
                remoting::serve(&context, caller, reader, &outbox).await
            }
        }
    };
    outbox.run_beside(writer, serving).await
}
