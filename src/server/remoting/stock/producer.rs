//! What a session remembers of a stock client's sends.

use crate::shard::{Disconnect, RefusedKeys};

#[derive(Default)]
pub struct Sending {
    /// How the connection would count if it ended now. `None` before the first send.
    disconnect: Option<Disconnect>,
    pub refused: RefusedKeys,
}

impl Sending {
    /// Notes a send, and says whether it is the session's first.
    pub fn begin(&mut self) -> bool {
        self.disconnect.replace(Disconnect::Broken).is_none()
    }

    pub fn unregistered(&mut self) {
        self.disconnect = self.disconnect.and(Some(Disconnect::Unregistered));
    }

    pub fn disconnect(&self) -> Option<Disconnect> {
        self.disconnect
    }

    pub fn forget_refusals(&mut self) {
        self.refused = RefusedKeys::default();
    }
}
