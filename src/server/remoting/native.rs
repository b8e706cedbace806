//! Requests of our own, from frames to typed calls and back.

use super::{
    BACKLOG_BYTES,
    pending::{Responder, buffer_for},
    session::Session,
};
use crate::{
    broker::{Leadership, Sender},
    model::RefusalKind::Unsupported,
    server::{
        access::Rights,
        calls::{Answer, Call, FRONT_END, Reply, Served, Site},
    },
    shard::Dispatched,
    wire::{Frame, ReplyTo, Request, admin::*, native::*},
};

struct InFrame(Responder, ReplyTo);

impl<R: Request> Reply<R> for InFrame {
    fn give(self, answer: Answer<R>) {
        self.0.reply::<R>(&answer)
    }

    fn room(&self) -> impl Future<Output = ()> + std::marker::Send + use<R> {
        let connection = self.0.connection();
        async move { connection.outbox.drained_to(BACKLOG_BYTES).await }
    }

    async fn deliver(self, leadership: &Leadership, dispatched: Dispatched)
    where
        R: Request<Reply = Received>,
    {
        let Self(responder, to) = self;
        let encode = move |received: Received| {
            let deliveries = received.batches.iter().flat_map(|batch| &batch.deliveries);
            let mut out = buffer_for(deliveries.map(|delivery| &delivery.stored));
            R::encode_reply(to, &Ok(received), &mut out);
            out
        };
        responder.with_messages(R::CODE, leadership.read_dispatched(dispatched, encode)).await
    }
}

fn serve<R: Call>(frame: &Frame, site: &Site, responder: Responder) -> Served {
    let allowed = if R::FOR_ADMINS { site.rights.admin() } else { Ok(()) };
    match allowed.and_then(|()| R::decode(frame)) {
        Ok(request) => request.serve(site, InFrame(responder, frame.reply_to())),
        Err(refusal) => {
            responder.refuse(frame.code, &refusal);
            Served::Taken
        }
    }
}

macro_rules! by_code {
    ($code:expr, $($request:ty),* $(,)?) => {
        match $code {
            $(<$request>::CODE => Some(serve::<$request> as fn(&Frame, &Site, Responder) -> Served),)*
            _ => None,
        }
    };
}

pub fn handle(session: &mut Session, frame: &Frame, rights: &Rights, responder: Responder) {
    let serve = by_code! {
        frame.code,
        Send, Receive, Take, Settle, Extend, Join, Renew, Leave, AgreeFilter, GiveUp, FindGroup, FindTopic, ListShards,
        SetShards, DeclareTopic, DeleteTopic, DeclareGroup, DeleteGroup, Assign, Reset, Skip, ListDeadLetters,
        ResolveDeadLetters, Watch, DescribePage, Query, Resize, Balance, ListQueues, CheckLevel,
    };
    let Some(serve) = serve else {
        let why = format!("this broker does not know request {}; upgrade it", frame.code);
        return responder.refuse(frame.code, &Unsupported.because(why));
    };
    let site = Site {
        context: session.context.clone(),
        leadership: session.leadership.clone(),
        address: session.caller.address,
        connection: session.id,
        rights: rights.clone(),
        sender: if matches!(frame.code, DescribePage::CODE | Resize::CODE) { Sender::of(frame) } else { Sender::Later },
    };
    match serve(frame, &site, responder.clone()) {
        Served::Taken => {}
        Served::Task(task) => session.spawn(task),
        // All callers of a follower's front ends share this connection, so one that waits must not hold up the rest.
        postponed if site.address == FRONT_END => {
            let frame = frame.clone();
            session.spawn(postponed.finish(move || serve(&frame, &site, responder.clone())))
        }
        Served::Postponed(fetch) => session.fetch = Some(fetch),
    }
}
