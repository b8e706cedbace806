//! One client's connection to the Remoting port.
//!
//! Each request stays in [`Pending`] until it is answered. It goes to the leader: a [`Session`] if that is this
//! replica, or else a [`Relay`]. When the leader changes, whatever is unanswered goes to the next one, in its first
//! order. So clients sit out an election, and never need a new route.

mod generations;
mod go_away;
mod load;
mod native;
mod pending;
mod refused_keys;
mod relay;
mod session;
mod stock;

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
pub use generations::Generations;
pub use load::Load;
use tokio::{
    io::AsyncRead,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::{
    pending::{Pending, Responder},
    relay::Relay,
    session::Session,
};
use super::{
    Context,
    access::{Principal, Rights},
    listen::IDLE_TIMEOUT,
};
use crate::{
    broker::Role,
    model::{
        Refusal,
        RefusalKind::{Busy, Stale, Unauthenticated},
        limits::{KIB, MIB},
        random_id,
    },
    wire::{
        Frame, FrameReader, Outbox, Request, SILENCE_LIMIT, Stream,
        native::{Generation, Greeting, Hello},
        stock::code,
    },
};

/// Requests are held through an election, but a connection is closed once it has had no leader for this long.
const HOLD_LIMIT: Duration = Duration::from_secs(15);
/// No more is read from a client that has this much waiting for it to read.
const BACKLOG_BYTES: usize = 2 * MIB;
/// After this much of a burst, others get a turn. What was taken can then be synced while the rest is being taken.
const SLICE_BYTES: usize = 32 * KIB;
const RELAY_PAUSE: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub struct Caller {
    pub address: SocketAddr,
    /// The address at which the client reached its replica.
    pub dialled: SocketAddr,
    pub principal: Principal,
    pub way: Way,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Direct,
    /// Through another replica, so it is not relayed again.
    Relayed,
    /// From within this process.
    Inside,
    /// In plain text, where TLS is required.
    Barred,
    /// On a connection that the client or its relay has replaced with another.
    Outdated,
}

enum Upstream {
    /// Since when there has been none.
    None(Instant),
    Here(Box<Session>),
    Relay(Relay),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No request has needed the leader, so no relay is opened.
    Unused,
    Used,
    /// It has had a [`Session`] on this replica.
    Served,
}

struct Front<'a> {
    context: &'a Arc<Context>,
    caller: Caller,
    pending: Arc<Pending>,
    role: Role,
    upstream: Upstream,
    stage: Stage,
    /// Whether the client moves to another replica when told to.
    movable: bool,
    /// As the client has named it, or else made up for its relays.
    generation: Option<Generation>,
    heard_at: Instant,
}

pub async fn serve_stream(context: Arc<Context>, caller: Caller, stream: impl Stream) -> io::Result<()> {
    let ((reader, writer), outbox) = (tokio::io::split(stream), Outbox::default());
    outbox.run_beside(writer, pin!(serve(&context, caller, None, FrameReader::new(reader), &outbox))).await
}

pub async fn serve(
    context: &Arc<Context>,
    caller: Caller,
    relayed_as: Option<Generation>,
    mut reader: FrameReader<impl AsyncRead + Unpin>,
    outbox: &Outbox,
) -> io::Result<()> {
    // The claim is declared before the front, so that it is dropped after it.
    let (replaced, mut claim) = (CancellationToken::new(), None);
    let mut roles = context.broker.role();
    let (pending, role) = (Pending::new(outbox.clone()), roles.borrow_and_update().clone());
    let mut front = Front {
        context,
        caller,
        pending,
        role,
        upstream: Upstream::None(Instant::now()),
        stage: Stage::Unused,
        movable: false,
        generation: relayed_as,
        heard_at: Instant::now(),
    };
    let (mut intake, mut draining) = (context.load.intake(), pin!(context.draining.cancelled()));
    let mut is_replaced = pin!(replaced.cancelled());
    let mut held = None;
    let mut patrol = tokio::time::interval_at(Instant::now() + HOLD_LIMIT / 3, HOLD_LIMIT / 3);
    loop {
        let mut slice = 0;
        while let Some(frame) =
            held.take().map_or_else(|| reader.buffered().map_err(io::Error::other), |frame| Ok(Some(frame)))?
        {
            let permit = pending::is_bulk(&frame).then(|| intake.permit_for(&frame));
            if front.pending.is_full() || matches!(permit, Some(None)) {
                held = Some(frame);
                break;
            }
            slice += frame.size();
            if claim.is_none()
                && let Some(generation) = front.generation_to_claim(&frame)
            {
                claim = Box::pin(context.generations.claim(generation, replaced.clone())).await;
                if claim.is_none() {
                    front.caller.way = Way::Outdated;
                }
            }
            front.admit(frame, permit.flatten());
            if slice >= SLICE_BYTES {
                slice = 0;
                tokio::task::yield_now().await;
            }
        }
        intake.end_turn();
        if let (None, Upstream::Here(session)) = (&held, &mut front.upstream) {
            session.caught_up();
        }
        let pending = front.pending.clone();
        let input = async {
            outbox.drained_to(BACKLOG_BYTES).await;
            pending.wait_until_not_full().await;
            match &held {
                Some(frame) if pending::is_bulk(frame) => intake.wait_for_turn(frame, reader.held()).await,
                Some(_) => Ok(true),
                None => intake.fill(&mut reader).await,
            }
        };
        tokio::select! {
            biased;
            () = &mut is_replaced => {
                if let Upstream::Here(session) = &mut front.upstream {
                    session.hand_over();
                }
                return Ok(());
            }
            () = &mut draining => break,
            Ok(()) = roles.changed() => {
                front.role = roles.borrow_and_update().clone();
                front.reconnect()?;
            }
            more = input => {
                front.heard_at = Instant::now();
                if !more.inspect_err(|error| tracing::debug!(%error, "cannot read from a client")).unwrap_or(false) {
                    break;
                }
            }
            progress = front.upstream.run() => if progress == Progress::RelayFailed {
                sleep(RELAY_PAUSE).await;
                front.reconnect()?;
            },
            _ = patrol.tick() => {
                let stranded = matches!(front.upstream, Upstream::None(since) if since.elapsed() > HOLD_LIMIT) && front.pending.count() > 0;
                if stranded || front.heard_at.elapsed() > IDLE_TIMEOUT {
                    return Err(io::ErrorKind::TimedOut.into());
                }
            }
        }
    }
    // One-way sends and commits must not be lost with a connection that closes right after them. A client that has
    // closed waits for no answer, and may be on its next connection already.
    tokio::select! {
        biased;
        _ = timeout(Duration::from_secs(2), front.pending.finished(context.draining.is_cancelled())) => {}
        () = async { while front.upstream.run().await == Progress::HandledHeld {} } => {}
    }
    if !context.draining.is_cancelled() || front.caller.way == Way::Relayed {
        return Ok(());
    }
    // The leader must see this connection end before the next begins, or it takes the client for a second one.
    front.upstream = Upstream::None(Instant::now());
    if front.movable && context.broker.has_peers() {
        Box::pin(go_away::send_away(&front.pending, held, reader)).await;
    } else {
        // The Go client does not notice a closed connection until its pulls time out.
        front.pending.unanswered().into_iter().filter(|(frame, _)| stock::is_pull(frame)).for_each(
            |(frame, responder)| {
                responder.refuse(frame.code, &Busy.because("the broker is stopping"));
            },
        );
    }
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Progress {
    HandledHeld,
    /// The upstream must be replaced before it is run again.
    RelayFailed,
}

impl Upstream {
    async fn run(&mut self) -> Progress {
        match self {
            Self::Relay(relay) => relay.failed().map(|()| Progress::RelayFailed).await,
            Self::Here(session) => session.handle_held().map(|()| Progress::HandledHeld).await,
            Self::None(_) => std::future::pending().await,
        }
    }
}

impl Front<'_> {
    fn rights(&self, frame: &Frame) -> Result<Rights, Refusal> {
        match self.caller.way {
            Way::Barred => Err(Unauthenticated.because("this broker requires TLS; turn it on in the client")),
            Way::Outdated => Err(Stale.because("the client has replaced this connection with another")),
            Way::Direct | Way::Inside if frame.code == code::REVIEW_SEND => Err(stock::unknown_request(frame.code)),
            Way::Direct | Way::Relayed | Way::Inside => self.context.access.authenticate(&self.caller.principal, frame),
        }
    }

    /// A relay brings its generation with it, and a client of our own names one in its first request.
    fn generation_to_claim(&mut self, frame: &Frame) -> Option<Generation> {
        match self.caller.way {
            Way::Relayed => self.generation,
            _ if frame.code == Hello::CODE && self.generation.is_none() && self.rights(frame).is_ok() => {
                self.generation = Hello::decode(frame).ok()?.generation;
                self.generation
            }
            _ => None,
        }
    }

    fn admit(&mut self, frame: Frame, permit: Option<load::SendPermit>) {
        if frame.is_reply() {
            return;
        }
        self.movable = go_away::is_understood(&frame);
        let (responder, fits) = self.pending.enter(&frame, permit);
        match fits.and_then(|()| self.rights(&frame)) {
            Err(refusal) => responder.refuse(frame.code, &refusal),
            Ok(rights) if frame.code == Hello::CODE => {
                if let (Principal::Unknown, Some(signer), Stage::Unused) =
                    (&self.caller.principal, rights.signer(), self.stage)
                {
                    self.caller.principal = Principal::Signed(signer);
                }
                responder.reply::<Hello>(&Ok(self.greeting()));
            }
            Ok(_) if self.stage == Stage::Unused => {
                self.stage = Stage::Used;
                // Sends this request along with any others.
                if self.reconnect().is_err() {
                    self.pending.outbox.close();
                }
            }
            Ok(rights) => self.forward(frame, &rights, responder),
        }
    }

    fn forward(&mut self, frame: Frame, rights: &Rights, responder: Responder) {
        match &mut self.upstream {
            Upstream::Here(session) => session.handle(&frame, rights, responder),
            Upstream::Relay(relay) => relay.forward(frame, &responder),
            // A route is the same whoever leads, so one that is known need not wait.
            Upstream::None(_) => stock::route_without_leader(self.context, &self.caller, &frame, responder),
        }
    }

    fn greeting(&self) -> Greeting {
        let (identity, peers) = (self.context.broker.identity(), self.context.broker.config().peers.as_ref());
        let leader_elsewhere = match self.role {
            Role::Following(leader) if self.caller.way == Way::Direct => {
                peers.map(|peers| peers.address(leader, self.context.remoting_address.port()))
            }
            _ => None,
        };
        let leaderless = matches!(self.role, Role::Unknown);
        Greeting { shard: identity.shard, founding: identity.founding, leader_elsewhere, leaderless }
    }

    /// A client of our own probes its connection all the time, and repeats its requests on another once it falls silent.
    /// The next leader may never hear of that other one.
    fn may_be_given_up(&self) -> bool {
        let is_our_own = self.caller.way == Way::Direct && self.generation.is_some_and(|named| named.dial > 0);
        is_our_own && self.heard_at.elapsed() > SILENCE_LIMIT
    }

    /// Turns to the present leader, and asks it for all that is unanswered.
    fn reconnect(&mut self) -> io::Result<()> {
        if self.stage == Stage::Unused {
            return Ok(());
        } else if self.may_be_given_up() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.upstream = match &self.role {
            // Only the client's own replica knows all that is unanswered, so it must open a new relay.
            Role::Leading(_) if self.caller.way == Way::Relayed && self.stage == Stage::Served => {
                return Err(io::Error::other("the leadership that served this relay has ended"));
            }
            Role::Leading(leadership) => {
                self.stage = Stage::Served;
                let (caller, outbox) = (self.caller.clone(), self.pending.outbox.clone());
                Upstream::Here(Box::new(Session::new(self.context.clone(), leadership.clone(), caller, outbox)))
            }
            Role::Following(_) if self.caller.way == Way::Relayed => {
                return Err(io::Error::other("this replica does not lead"));
            }
            Role::Following(leader) => {
                let generation =
                    self.generation.get_or_insert_with(|| Generation { client: random_id(), dial: 0, relay: 0 });
                generation.relay = generation.relay.saturating_add(1);
                Upstream::Relay(Relay::open(self.context, *leader, &self.caller, *generation, self.pending.clone()))
            }
            Role::Unknown => Upstream::None(Instant::now()),
        };
        let unanswered = self.pending.unanswered();
        if self.caller.way != Way::Relayed {
            self.review_sends(&unanswered);
        }
        for (frame, responder) in unanswered {
            match self.rights(&frame) {
                Ok(rights) => self.forward(frame, &rights, responder),
                Err(refusal) => responder.refuse(frame.code, &refusal),
            }
        }
        Ok(())
    }

    /// The answer that a stock send has missed may have been a refusal, and a later send may have been stored since. So
    /// the leader first sees them all, the last one first, and learns which must stay refused.
    fn review_sends(&mut self, unanswered: &[(Frame, Responder)]) {
        for (send, responder) in unanswered.iter().rev().filter(|(frame, _)| stock::is_send(frame.code)) {
            let is_behind_refusal = responder.is_behind_refusal(send);
            // A lone send cannot have been overtaken.
            if unanswered.len() == 1 && !is_behind_refusal {
                return;
            }
            let review = stock::review_of(send, responder.number, is_behind_refusal);
            match (self.rights(send), &mut self.upstream) {
                (Ok(rights), Upstream::Here(session)) => {
                    session.handle(&review, &rights, self.pending.spare_responder())
                }
                (Ok(_), Upstream::Relay(relay)) => relay.tell(review),
                (Err(_), _) | (_, Upstream::None(_)) => {}
            }
        }
    }
}

impl Drop for Front<'_> {
    fn drop(&mut self) {
        self.pending.clear();
    }
}
