//! One connection's state with one [`Leadership`]. It ends when either of them does.

use std::{collections::VecDeque, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{Caller, native, pending::Responder, stock};
use crate::{
    broker::{Fetch, Leadership},
    model::random_id,
    server::{Context, access::Rights},
    wire::{Frame, Outbox, Request, native::Hello},
};

pub struct Session {
    pub id: u64,
    pub context: Arc<Context>,
    pub leadership: Arc<Leadership>,
    pub caller: Caller,
    pub outbox: Outbox,
    pub stock: stock::Conversation,
    /// A handler sets this if its turn was postponed. The request is then handled again after the fetch.
    pub fetch: Option<Fetch>,
    /// That request, and those that have arrived since. They keep their order.
    held: VecDeque<(Frame, Rights, Responder)>,
    ended: CancellationToken,
}

impl Session {
    pub fn new(context: Arc<Context>, leadership: Arc<Leadership>, caller: Caller, outbox: Outbox) -> Self {
        Self {
            id: random_id(),
            context,
            leadership,
            caller,
            outbox,
            stock: stock::Conversation::default(),
            fetch: None,
            held: VecDeque::new(),
            ended: CancellationToken::new(),
        }
    }

    /// Whatever must happen in order of arrival has happened when this returns, unless the request is held. The answer
    /// may come later.
    pub fn handle(&mut self, frame: &Frame, rights: &Rights, responder: Responder) {
        if self.fetch.is_none() {
            self.dispatch(frame, rights, responder.clone());
        }
        if self.fetch.is_some() {
            self.held.push_back((frame.clone(), rights.clone(), responder));
        }
    }

    fn dispatch(&mut self, frame: &Frame, rights: &Rights, responder: Responder) {
        if frame.code >= Hello::CODE {
            native::handle(self, frame, rights, responder)
        } else {
            stock::handle(self, frame, rights, responder)
        }
    }

    /// Waits for a fetch to end, and handles the held requests up to the next that is postponed. It can be cancelled at
    /// any time.
    pub async fn handle_held(&mut self) {
        let Some(fetch) = &mut self.fetch else { return std::future::pending().await };
        fetch.await;
        self.fetch = None;
        while self.fetch.is_none()
            && let Some((frame, rights, responder)) = self.held.pop_front()
        {
            self.dispatch(&frame, &rights, responder.clone());
            if self.fetch.is_some() {
                self.held.push_front((frame, rights, responder));
            }
        }
    }

    /// All that the client had sent has reached [`Self::handle`].
    pub fn caught_up(&mut self) {
        if self.held.is_empty() {
            self.stock.sending.caught_up();
        }
    }

    /// The client goes on in another session, so its consumers have not left.
    pub fn hand_over(&mut self) {
        self.stock.is_known = false;
    }

    /// Runs `task` for as long as this session lasts.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // Unboxed, a poll's few kilobytes of state would be copied several times on their way into the runtime.
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(Box::pin(task)));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.ended.cancel();
        if let Some(how) = self.stock.sending.disconnect() {
            self.leadership.tell(|turn| turn.producer_disconnected(self.caller.address, how));
        }
        if self.stock.is_known {
            let groups = self.stock.groups.iter().map(String::as_str);
            self.leadership.tell(|turn| turn.stock_disconnected(groups, self.caller.address));
        }
    }
}
