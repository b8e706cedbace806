//! What a session remembers of a stock client's sends.

use std::net::SocketAddr;

use crate::shard::{Disconnect, Gaps, Turn};

#[derive(Default)]
pub struct Sending {
    /// How the connection would count if it ended now. `None` before the first send.
    disconnect: Option<Disconnect>,
    pub gaps: Gaps,
}

impl Sending {
    /// Notes a send, and tells the rules of the session's first.
    pub fn begin(&mut self, turn: &mut Turn<'_>, address: SocketAddr) {
        if self.disconnect.replace(Disconnect::Broken).is_none() {
            turn.producer_connected(address);
        }
    }

    pub fn unregistered(&mut self) {
        self.disconnect = self.disconnect.and(Some(Disconnect::Unregistered));
    }

    pub fn disconnect(&self) -> Option<Disconnect> {
        self.disconnect
    }

    /// All that the client had sent has been handled.
    pub fn caught_up(&mut self) {
        self.gaps.forget_refusals();
    }
}
