//! The one typed call into a shard. For each request of our own, a [`Call`] says which right it needs and how the leader
//! serves it, whichever way it has come: in a frame, or from a front end in the leader's own process.

mod admin;
mod clients;
mod local;
mod other_shards;

use std::{net::SocketAddr, sync::Arc};

use futures_util::future::BoxFuture;
pub use local::{FRONT_END, LocalShard};
pub use other_shards::OtherShards;

use super::{Context, access::Rights};
use crate::{
    broker::{Fetch, Leadership, Sender},
    model::Refusal,
    shard::{Dispatched, Turn},
    wire::{Request, native::Received},
};

pub type Answer<R> = Result<<R as Request>::Reply, Refusal>;

/// Who calls, and which leader.
#[derive(Clone)]
pub struct Site {
    pub(super) context: Arc<Context>,
    pub leadership: Arc<Leadership>,
    pub address: SocketAddr,
    /// Tells apart the connections to the leader. A relayed client keeps its address when its relay is opened again.
    pub connection: u64,
    pub rights: Rights,
    pub sender: Sender,
}

pub trait Call: Request {
    /// Such a request is refused to others before it is even read.
    const FOR_ADMINS: bool;

    /// Whatever must happen in order of arrival has happened when this returns, unless the call is postponed.
    fn serve(self, site: &Site, reply: impl Reply<Self>) -> Served;
}

/// Where a call's answer goes. It is dropped unused if the call is postponed, or if the leadership ends.
pub trait Reply<R: Request>: Send + 'static {
    fn give(self, answer: Answer<R>);

    /// Ends when the caller can take another large answer.
    fn room(&self) -> impl Future<Output = ()> + Send + use<Self, R>;

    /// Reads the messages that were handed out, and answers with them.
    fn deliver(self, leadership: &Leadership, dispatched: Dispatched) -> impl Future<Output = ()> + Send
    where
        R: Request<Reply = Received>;
}

#[must_use]
pub enum Served {
    /// The answer is given, or will be once the turn is committed.
    Taken,
    /// The call must be served again after the fetch.
    Postponed(Fetch),
    /// The rest of the work, which the caller runs.
    Task(BoxFuture<'static, ()>),
}

impl Served {
    /// Sees a call through that keeps no order with any other. `again` serves it anew.
    pub async fn finish(mut self, mut again: impl FnMut() -> Self) {
        loop {
            match self {
                Self::Taken => return,
                Self::Task(task) => return task.await,
                Self::Postponed(fetch) => fetch.await,
            }
            self = again();
        }
    }
}

fn refuse<R: Request>(reply: impl Reply<R>, refusal: Refusal) -> Served {
    reply.give(Err(refusal));
    Served::Taken
}

impl Site {
    /// One turn, answered when it is committed.
    fn turn<R: Request>(
        &self,
        allowed: Result<(), Refusal>,
        reply: impl Reply<R>,
        decide: impl FnOnce(&mut Turn<'_>) -> Answer<R>,
    ) -> Served {
        match allowed {
            Ok(()) => {
                self.leadership.decide(decide, |answer| reply.give(answer)).map_or(Served::Taken, Served::Postponed)
            }
            Err(refusal) => refuse(reply, refusal),
        }
    }

    /// One turn that starts or renews a lease, answered once a majority has also confirmed that we still lead.
    fn lease<R: Request>(
        &self,
        allowed: Result<(), Refusal>,
        reply: impl Reply<R>,
        decide: impl FnOnce(&mut Turn<'_>) -> Answer<R>,
    ) -> Served {
        match allowed.map(|()| self.leadership.try_ask(decide)) {
            Ok(Ok(answer)) => {
                let confirmed = self.leadership.confirmed(answer);
                Served::Task(Box::pin(async move { reply.give(confirmed.await) }))
            }
            Ok(Err(fetch)) => Served::Postponed(fetch),
            Err(refusal) => refuse(reply, refusal),
        }
    }

    /// Work that may take its time.
    fn task<R: Request, F: Future<Output = Answer<R>> + Send + 'static>(
        &self,
        allowed: Result<(), Refusal>,
        reply: impl Reply<R>,
        serve: impl FnOnce(Self) -> F,
    ) -> Served {
        if let Err(refusal) = allowed {
            return refuse(reply, refusal);
        }
        let (room, serving) = (reply.room(), serve(self.clone()));
        Served::Task(Box::pin(async move {
            room.await;
            reply.give(serving.await)
        }))
    }

    /// A long poll for messages.
    fn delivery<R: Request<Reply = Received>, F: Future<Output = Result<Dispatched, Refusal>> + Send + 'static>(
        &self,
        reply: impl Reply<R>,
        poll: impl FnOnce(Self) -> F,
    ) -> Served {
        let (leadership, polling) = (self.leadership.clone(), poll(self.clone()));
        Served::Task(Box::pin(async move {
            match polling.await {
                Ok(dispatched) => reply.deliver(&leadership, dispatched).await,
                Err(refusal) => reply.give(Err(refusal)),
            }
        }))
    }

    fn other_shards(&self) -> OtherShards {
        OtherShards::new(&self.context, &self.leadership, &self.rights)
    }
}

/// Implements [`Call`] for each request, with the expression that serves it.
macro_rules! calls {
    (for_admins: $for_admins:literal; $($request:ty => |$it:pat_param, $site:ident, $reply:ident| $serve:expr;)*) => {
        $(impl super::Call for $request {
            const FOR_ADMINS: bool = $for_admins;

            fn serve(self, $site: &super::Site, $reply: impl super::Reply<Self>) -> super::Served {
                let $it = self;
                $serve
            }
        })*
    };
}
use calls;
