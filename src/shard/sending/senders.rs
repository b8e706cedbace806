//! Whether a stock producer may have missed the answer to a send.
//!
//! A reused message object keeps its id, so a send that equals an earlier one may be a retry or a new message. It
//! counts as a retry only if the leader knows of a cause: a broken connection, a slow answer or a change of leader. If
//! the leader has forgotten the cause, the message is stored again.

use std::{collections::VecDeque, net::SocketAddr, ops::RangeInclusive};

use rustc_hash::FxHashMap;

use crate::{
    model::{Millis, Offset, QueueId},
    shard::{RESEND_WINDOW, Steady, clock::Moment},
};

/// Stock clients give a send up after 3 s.
const LATE: Millis = 2_500;
/// An answer that takes this long is noted as slow, since the network may have used up the rest of the client's
/// timeout.
pub const SLOW_ANSWER: Millis = 500;
/// Slow answers that are given this close together are noted as one.
const SLOW_GRAIN: Millis = 100;
/// When a connection breaks or the leader changes, the producer may have missed the answers to sends this recent.
const IN_DOUBT: Millis = 30_000;
const CONNECTIONS: usize = 100_000;
const RETRIES: usize = 200_000;

/// Where a stock send comes from.
#[derive(Debug, Clone, Copy)]
pub struct Producer<'a> {
    /// The client's own end of its connection, also behind a relay.
    pub address: SocketAddr,
    pub group: &'a [u8],
    pub one_way: bool,
}

/// How a producer's connection ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disconnect {
    Unregistered,
    Broken,
}

/// One arrival of a message.
#[derive(Debug, Clone, Copy)]
pub(in crate::shard) struct Attempt {
    pub port: u16,
    /// By the producer's clock. A client stamps each attempt anew, and a relay does not.
    pub born_at: Millis,
    pub taken_at: Millis,
    pub answer: Answer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::shard) enum Answer {
    /// An earlier leader took the send, so this one cannot know whether it was answered.
    Unknown,
    Waiting,
    Given,
}

#[derive(Default)]
struct Connection {
    /// More than one while a relay has come back and its old session has not ended yet.
    sessions: u32,
    ended: Option<(Disconnect, Millis)>,
}

struct SlowAnswers {
    taken: RangeInclusive<Millis>,
    given_at: Millis,
}

pub(in crate::shard) struct Senders {
    took_over: Moment,
    /// The latest time in the log when this leader took over.
    inherited_clock: Millis,
    connections: FxHashMap<SocketAddr, Connection>,
    /// Oldest first.
    slow: VecDeque<SlowAnswers>,
    /// For each stored message, the last retry of it that was dropped.
    retries: FxHashMap<(QueueId, Offset), Attempt>,
}

fn shortly_before(taken_at: Millis, event: Millis) -> bool {
    event.saturating_sub(taken_at) <= IN_DOUBT
}

impl Senders {
    pub fn new(took_over: Moment, inherited_clock: Millis) -> Self {
        let (connections, slow, retries) = Default::default();
        Self { took_over, inherited_clock, connections, slow, retries }
    }

    /// How long this leader has led, by a clock that does not jump.
    pub fn time_as_leader(&self, now: Moment) -> Millis {
        now.steady.since(self.took_over.steady)
    }

    pub fn connected(&mut self, address: SocketAddr) {
        self.connections.entry(address).or_default().sessions += 1;
    }

    pub fn disconnected(&mut self, address: SocketAddr, how: Disconnect, at: Millis) {
        let crowded = self.connections.len() > CONNECTIONS;
        let Some(connection) = self.connections.get_mut(&address) else { return };
        *connection = Connection { sessions: connection.sessions.saturating_sub(1), ended: Some((how, at)) };
        if crowded && connection.sessions == 0 {
            self.connections.remove(&address);
        }
    }

    /// Answers are given in the order in which their sends were taken.
    pub fn answered_slowly(&mut self, taken_at: Millis, given_at: Millis) {
        match self.slow.back_mut().filter(|last| given_at < last.given_at + SLOW_GRAIN) {
            Some(last) => last.taken = *last.taken.start()..=taken_at.max(*last.taken.end()),
            None => self.slow.push_back(SlowAnswers { taken: taken_at..=taken_at, given_at }),
        }
    }

    pub fn last_retry(&self, place: (QueueId, Offset)) -> Option<Attempt> {
        self.retries.get(&place).copied()
    }

    pub fn can_note_retries(&self) -> bool {
        self.retries.len() < RETRIES
    }

    pub fn note_retry(&mut self, place: (QueueId, Offset), retry: Attempt) {
        self.retries.insert(place, retry);
    }

    pub fn forget_old(&mut self, now: Millis) {
        let recent = |at: Millis| at + RESEND_WINDOW >= now;
        self.connections.retain(|_, known| known.sessions > 0 || known.ended.is_some_and(|(_, at)| recent(at)));
        self.slow.retain(|slow| recent(slow.given_at));
        self.retries.retain(|_, retry| recent(retry.taken_at));
        self.retries.shrink_to(2 * self.retries.len());
    }

    /// Whether `repeat`, which has the same content as `last`, can be a retry of it.
    pub fn can_be_retry(&self, producer: &Producer<'_>, last: &Attempt, repeat: &Attempt) -> bool {
        let same_connection = last.port == repeat.port;
        let resubmitted = same_connection && last.born_at == repeat.born_at;
        if producer.one_way && !resubmitted {
            return false;
        }
        // The gap counts in either direction, since an attempt that was given up can arrive after its retry.
        let timed_out = last.born_at.abs_diff(repeat.born_at) >= LATE;
        if last.answer == Answer::Unknown {
            // A connection that has outlived the leader is a relayed one. The relay has either passed the answer on, or
            // resubmits the same request itself.
            return self.shortly_before_takeover(last.taken_at) && (!same_connection || resubmitted || timed_out);
        }
        // This is an older attempt that arrives late, on a connection that the client left before it sent the stored
        // one.
        if !same_connection && repeat.born_at < last.born_at && shortly_before(last.taken_at, repeat.taken_at) {
            return true;
        }
        let mut address = producer.address;
        address.set_port(last.port);
        let cut_off = self.connections.get(&address).is_some_and(|connection| {
            let ended = connection.ended.filter(|&(_, at)| last.taken_at <= at && shortly_before(last.taken_at, at));
            let broke = matches!(ended, Some((Disconnect::Broken, _)));
            // A client that times out opens a new connection, and the end of its old one may never reach us.
            let abandoned = connection.sessions > 0 && timed_out && shortly_before(last.taken_at, repeat.taken_at);
            if same_connection {
                resubmitted && (ended.is_some() || connection.sessions > 1)
            } else {
                broke || abandoned
            }
        });
        cut_off || (!producer.one_way && self.was_late(last, repeat))
    }

    /// Whether a send was taken shortly before the last leader ended. A replica that was not running then goes by the
    /// latest time in the log.
    fn shortly_before_takeover(&self, taken_at: Millis) -> bool {
        let started_at = self.took_over.time.saturating_sub(self.took_over.steady.since(Steady::START));
        shortly_before(
            taken_at,
            if started_at > self.inherited_clock { self.inherited_clock } else { self.took_over.time },
        )
    }

    fn was_late(&self, last: &Attempt, repeat: &Attempt) -> bool {
        let slow = self.slow.get(self.slow.partition_point(|slow| *slow.taken.end() < last.taken_at));
        let given_at = match slow.filter(|slow| slow.taken.contains(&last.taken_at)) {
            Some(slow) => slow.given_at,
            None if last.answer == Answer::Waiting => repeat.taken_at,
            None => last.taken_at,
        };
        // Each difference is taken on one clock, so the two clocks need not agree.
        let (between_births, since_answer) =
            (repeat.born_at.saturating_sub(last.born_at), repeat.taken_at.checked_sub(given_at));
        given_at.saturating_sub(last.taken_at) >= LATE
            || since_answer.is_some_and(|since| between_births.saturating_sub(since) >= LATE)
    }
}
