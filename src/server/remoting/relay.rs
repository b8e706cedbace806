//! Passing one client's requests to the leader, and its answers back.

use std::{io, sync::Arc, time::Duration};

use tokio::{io::AsyncRead, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    BACKLOG_BYTES, Caller,
    pending::{Pending, Responder},
};
use crate::{
    broker::{Introduce, Purpose},
    server::Context,
    wire::{
        Encoding, Frame, FrameReader, Outbox, Request,
        native::{Generation, Hello},
        stock::status,
    },
};

const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection can stop carrying anything without closing, and the client cannot tell, since this replica still answers
/// it. So a leader that has been silent for this long is asked for a sign of life, and given as long again.
const SILENCE: Duration = Duration::from_secs(4);

pub struct Relay {
    outbox: Outbox,
    task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Requests can be forwarded at once. They leave when the connection is there.
    pub fn open(context: &Context, leader: u8, caller: &Caller, generation: Generation, pending: Arc<Pending>) -> Self {
        let peers = context.broker.config().peers.clone().expect("only a broker with peers has a leader elsewhere");
        let purpose = Purpose::Relay {
            client: caller.address,
            dialled: caller.dialled,
            user: caller.principal.for_relay(),
            generation: Some(generation),
        };
        let outbox = Outbox::default();
        outbox.write(|out| Introduce { caller: context.broker.identity(), purpose }.encode(0, out));
        let sending = outbox.clone();
        let relay = async move {
            let address = peers.address(leader, peers.port);
            let (reader, writer) = tokio::io::split(timeout(DIAL_TIMEOUT, peers.dialer.dial(&address)).await??);
            tokio::select! {
                written = sending.run(writer) => written,
                read = pass_back(FrameReader::new(reader), &sending, &pending) => read,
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

    /// Passes on a one-way request of this replica's own.
    pub fn tell(&self, frame: Frame) {
        self.outbox.send(&Frame { encoding: Encoding::Binary, ..frame });
    }

    /// Must not be awaited again once it has ended.
    pub async fn failed(&mut self) {
        let _ = (&mut self.task).await;
    }
}

async fn pass_back(
    mut reader: FrameReader<impl AsyncRead + Unpin>,
    to_leader: &Outbox,
    pending: &Arc<Pending>,
) -> io::Result<()> {
    let mut admitted = false;
    loop {
        let next = match timeout(SILENCE, reader.next()).await {
            Ok(next) => next,
            Err(_) if pending.count() == 0 => continue,
            Err(_) => {
                to_leader.write(|out| Hello::default().encode(pending.spare_number() as i32, out));
                timeout(SILENCE, reader.next()).await?
            }
        };
        let Some(frame) = next.map_err(io::Error::other)? else { return Ok(()) };
        if !std::mem::replace(&mut admitted, true) {
            Introduce::decode_reply(&frame).map_err(io::Error::other)?;
        } else if frame.is_reply() {
            let Frame { code, remark, fields, body, opaque, .. } = frame;
            let responder = pending.responder(opaque);
            if code != status::SUCCESS {
                responder.note_refusal();
            }
            responder.write(|to, out| Frame { remark, ..to.frame(code, fields, body) }.encode(out));
        } else {
            pending.outbox.send(&frame);
        }
        pending.outbox.drained_to(BACKLOG_BYTES).await;
    }
}
