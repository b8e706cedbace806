//! What the parties to a run write down, all by one clock.

use std::time::Duration;

/// Since the run began.
pub type Time = Duration;

#[derive(Debug, Clone, Default)]
pub struct History {
    /// Whether the unit of order is the key and not the queue.
    pub by_key: bool,
    /// Whether a key may move to another queue.
    pub is_elastic: bool,
    /// The least that is left of a lease when a handler starts.
    pub lease_margin: Duration,
    /// When an operator first asked to move the group back.
    pub reset_at: Option<Time>,
    pub sends: Vec<Send>,
    pub handlings: Vec<Handling>,
    /// In the order seen.
    pub progress: Vec<Progress>,
    /// What each queue held at the end, from offset 0.
    pub queues: Vec<Vec<Id>>,
}

/// Names a message. A producer's numbers rise in the order of its sends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub producer: u32,
    pub number: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub queue: usize,
    pub offset: usize,
}

#[derive(Debug, Clone)]
pub struct Send {
    pub id: Id,
    pub key: String,
    /// The producer's sends of one chain went to one queue, without the application knowing of any failure between.
    pub chain: u64,
    pub answer: Answer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Stored(Place),
    Refused,
    InDoubt,
}

/// One call of a handler.
#[derive(Debug, Clone)]
pub struct Handling {
    pub id: Id,
    pub place: Place,
    pub member: u32,
    pub token: u64,
    pub started: Time,
    /// When it returned, or its consumer died.
    pub ended: Time,
    pub done: bool,
}

/// The first unsettled message of a queue, as the leader of `term` reported it.
#[derive(Debug, Clone)]
pub struct Progress {
    pub place: Place,
    pub term: u64,
    pub at: Time,
}
