use serde::{Deserialize, Serialize};

use super::Millis;

/// What became of one delivery.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// Costs one attempt. Without `after`, the group's backoff applies.
    Retry {
        after: Option<Millis>,
        error: String,
    },
    /// Ends the attempts at once, so that the group's `onExhausted` applies.
    GiveUp {
        error: String,
    },
    /// No handler ran. Costs no attempt.
    Untouched,
}
