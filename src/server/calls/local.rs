//! Calls that a front end makes on its own replica, for as long as that leads.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Answer, Call, Reply, Site};
use crate::{
    broker::{Broker, Leadership, Role, Sender},
    model::{ShardNumber, limits::MIB},
    server::{Context, access::Rights},
    shard::Dispatched,
    wire::{Request, native::Received},
};

/// The address of all callers that come through a front end. Their calls keep no order among each other.
pub const FRONT_END: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// Past this backlog, calls take turns with those of all connections. Otherwise callers that give up and try again could
/// add to it without end.
const BACKLOG_BYTES: usize = 8 * MIB;

/// This replica, for one caller. The reference is weak so that polls that outlast it do not keep its data folder locked.
#[derive(Clone)]
pub struct LocalShard {
    context: Weak<Context>,
    rights: Rights,
}

/// Holds the sender while a postponed call is served again.
struct Slot<R: Request>(Arc<Mutex<Option<oneshot::Sender<Answer<R>>>>>);

impl<R: Request> Reply<R> for Slot<R> {
    fn give(self, answer: Answer<R>) {
        self.0.lock().take().map(|sender| sender.send(answer));
    }

    fn room(&self) -> impl Future<Output = ()> + Send + use<R> {
        std::future::ready(())
    }

    async fn deliver(self, leadership: &Leadership, dispatched: Dispatched)
    where
        R: Request<Reply = Received>,
    {
        self.give(leadership.read_dispatched(dispatched, |received| received).await)
    }
}

impl LocalShard {
    pub(in crate::server) fn new(context: &Arc<Context>, rights: Rights) -> Self {
        Self { context: Arc::downgrade(context), rights }
    }

    pub fn broker(&self) -> Option<Arc<Broker>> {
        Some(self.context.upgrade()?.broker.clone())
    }

    /// `None` if this replica does not lead that shard, is overloaded, or ceases to lead before it answers. The call must
    /// then be made over a link, which is safe for the same reasons as a relay's repeat to a new leader.
    pub async fn call<R: Call + Clone>(&self, shard: ShardNumber, request: &R) -> Option<Answer<R>> {
        let context = self.context.upgrade().filter(|context| context.broker.identity().shard == shard)?;
        let mut roles = context.broker.role();
        let Role::Leading(leadership) = roles.borrow_and_update().clone() else { return None };
        if leadership.backlog() > BACKLOG_BYTES {
            return None;
        }
        // A stream can make calls for longer than its user's rights last.
        let rights = match context.access.renew(&self.rights) {
            Ok(rights) => rights,
            Err(refusal) => return Some(Err(refusal)),
        };
        let site = Site { context, leadership, address: FRONT_END, connection: 0, rights, sender: Sender::Later };
        let (sender, answer) = oneshot::channel();
        let slot = Arc::new(Mutex::new(Some(sender)));
        let serve = || request.clone().serve(&site, Slot(slot.clone()));
        let answered = async {
            serve().finish(serve).await;
            answer.await.ok()
        };
        tokio::select! {
            biased;
            answer = answered => answer,
            _ = roles.changed() => None,
        }
    }
}
