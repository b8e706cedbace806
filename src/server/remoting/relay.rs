//! Passing one client's requests to the leader, and its answers back.

use std::{io, sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;

use super::{
    BACKLOG_BYTES, Caller,
    pending::{Pending, Responder},
};
use crate::{
    broker::{Introduce, Purpose},
    server::Context,
    wire::{Encoding, Frame, FrameReader, Outbox, Request},
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Relay {
    outbox: Outbox,
    task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Requests can be forwarded at once. They leave when the connection is there.
    pub fn open(context: &Context, leader: u8, caller: &Caller, pending: Arc<Pending>) -> Self {
        let peers = context.broker.config().peers.clone().expect("only a broker with peers has a leader elsewhere");
        let purpose =
            Purpose::Relay { client: caller.address, dialled: caller.dialled, user: caller.principal.for_relay() };
        let outbox = Outbox::default();
        outbox.write(|out| Introduce { caller: context.broker.identity(), purpose }.encode(0, out));
        let sending = outbox.clone();
        let relay = async move {
            let address = peers.address(leader, peers.port);
            let (reader, writer) =
                tokio::io::split(tokio::time::timeout(DIAL_TIMEOUT, peers.dialer.dial(&address)).await??);
            tokio::select! {
                written = sending.run(writer) => written,
                read = pass_back(FrameReader::new(reader), &pending) => read,
            }
        };
        let task = tokio::spawn(async {
            let ended = relay.await;
            tracing::debug!(?ended, "relay closed");
        });
        Self { outbox, task: AbortOnDropHandle::new(task) }
    }

    /// Even a one-way request asks for an answer here, so that we know when to forget it.
    pub fn forward(&self, frame: Frame, responder: &Responder) {
        self.outbox.send(&Frame { encoding: Encoding::Binary, opaque: responder.number as i32, ..frame.relayed() });
    }

    /// Must not be awaited again once it has ended.
    pub async fn failed(&mut self) {
        let _ = (&mut self.task).await;
    }
}

async fn pass_back(
    mut reader: FrameReader<impl tokio::io::AsyncRead + Unpin>,
    pending: &Arc<Pending>,
) -> io::Result<()> {
    let mut admitted = false;
    while let Some(frame) = reader.next().await.map_err(io::Error::other)? {
        if !std::mem::replace(&mut admitted, true) {
            Introduce::decode_reply(&frame).map_err(io::Error::other)?;
        } else if frame.is_reply() {
            let Frame { code, remark, fields, body, opaque, .. } = frame;
            pending.responder(opaque).write(|to, out| Frame { remark, ..to.frame(code, fields, body) }.encode(out));
        } else {
            pending.outbox.send(&frame);
        }
        pending.outbox.drained_to(BACKLOG_BYTES).await;
    }
    Ok(())
}
