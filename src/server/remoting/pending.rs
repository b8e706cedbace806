//! The requests of one connection that are not answered yet.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, Semaphore};

use super::{
    BACKLOG_BYTES,
    load::{SMALL_FRAME, SendPermit},
    refused_keys::RefusedKeys,
    stock,
};
use crate::{
    model::{
        Refusal,
        RefusalKind::Busy,
        Stored,
        limits::{self, MIB},
    },
    wire::{
        Frame, Outbox, ReplyTo, Request,
        admin::Watch,
        native::{Hello, Receive, Send, Take},
        stock::code,
    },
};

/// One connection's share of unanswered requests. Polls wait for long, so they have a share of their own.
const REQUEST_BYTES: usize = 4 * MIB;
const POLL_BYTES: usize = 16 * MIB;
/// Answers with messages that are read at one time for one connection.
const READS: usize = 4;

fn is_send(frame: &Frame) -> bool {
    stock::is_send(frame.code) || matches!(frame.code, code::REVIEW_SEND | Send::CODE)
}

fn is_poll(frame: &Frame) -> bool {
    stock::is_pull(frame) || matches!(frame.code, Receive::CODE | Take::CODE | Watch::CODE)
}

/// Whether a request must wait while the broker as a whole is overloaded.
pub fn is_bulk(frame: &Frame) -> bool {
    is_send(frame) || frame.size() > SMALL_FRAME
}

/// A buffer that an answer with these messages is unlikely to outgrow.
pub fn buffer_for<'a>(messages: impl IntoIterator<Item = &'a Stored>) -> Vec<u8> {
    Vec::with_capacity(messages.into_iter().map(|stored| stored.message.size() + 160).sum::<usize>() + 256)
}

pub struct Pending {
    pub outbox: Outbox,
    table: Mutex<RequestTable>,
    not_full: Notify,
    reads: Semaphore,
}

#[derive(Default)]
struct RequestTable {
    /// Requests are numbered as they arrive, since a client's own numbers may repeat.
    last: u64,
    requests: FxHashMap<u64, (Frame, Option<SendPermit>)>,
    request_bytes: usize,
    poll_bytes: usize,
    refused: RefusedKeys,
}

/// The right to answer one request. A request may be put to two leaders in turn, and the first answer counts.
#[derive(Clone)]
pub struct Responder {
    pending: Arc<Pending>,
    pub number: u64,
}

impl Pending {
    pub fn new(outbox: Outbox) -> Arc<Self> {
        Arc::new(Self { outbox, table: Mutex::default(), not_full: Notify::new(), reads: Semaphore::new(READS) })
    }

    /// Also says whether the request is a poll too many, which the caller refuses.
    pub fn enter(self: &Arc<Self>, frame: &Frame, permit: Option<SendPermit>) -> (Responder, Result<(), Refusal>) {
        let table = &mut *self.table.lock();
        table.last += 1;
        let responder = Responder { pending: self.clone(), number: table.last };
        if !is_poll(frame) {
            table.request_bytes += frame.size();
            table.requests.insert(table.last, (frame.clone(), permit));
            return (responder, Ok(()));
        }
        table.poll_bytes += frame.size();
        table.requests.insert(table.last, (frame.detached(), None));
        let fits = table.poll_bytes <= POLL_BYTES && table.requests.len() <= limits::POLLS_PER_CONNECTION;
        (responder, if fits { Ok(()) } else { Err(Busy.because("too many requests are waiting on this connection")) })
    }

    /// A number that no request has or will get.
    pub fn spare_number(&self) -> u64 {
        let table = &mut *self.table.lock();
        table.last += 1;
        table.last
    }

    /// For a request of the replica's own, whose answer goes nowhere.
    pub fn spare_responder(self: &Arc<Self>) -> Responder {
        Responder { pending: self.clone(), number: self.spare_number() }
    }

    pub fn is_full(&self) -> bool {
        self.table.lock().request_bytes >= REQUEST_BYTES
    }

    pub async fn wait_until_not_full(&self) {
        while self.is_full() {
            self.not_full.notified().await;
        }
    }

    fn remove(&self, number: u64) -> Option<Frame> {
        let table = &mut *self.table.lock();
        let (frame, _) = table.requests.remove(&number)?;
        if is_poll(&frame) {
            table.poll_bytes -= frame.size();
        } else {
            if table.request_bytes >= REQUEST_BYTES {
                self.not_full.notify_one();
            }
            table.request_bytes -= frame.size();
        }
        Some(frame)
    }

    pub fn count(&self) -> usize {
        self.table.lock().requests.len()
    }

    /// In order of arrival.
    pub fn unanswered(self: &Arc<Self>) -> Vec<(Frame, Responder)> {
        let entry =
            |(&number, (frame, _)): (&u64, &(Frame, _))| (frame.clone(), Responder { pending: self.clone(), number });
        let mut unanswered: Vec<_> = self.table.lock().requests.iter().map(entry).collect();
        unanswered.sort_unstable_by_key(|(_, responder)| responder.number);
        unanswered
    }

    /// The responder for the latest request whose number ends in these 32 bits.
    pub fn responder(self: &Arc<Self>, low_bits: i32) -> Responder {
        let last = self.table.lock().last;
        Responder {
            pending: self.clone(),
            number: last.wrapping_sub((last as u32).wrapping_sub(low_bits as u32).into()),
        }
    }

    /// Waits for the one-way requests, and with `answers_too` for all but polls.
    pub async fn finished(&self, answers_too: bool) {
        let awaited = |(frame, _): &(Frame, _)| frame.reply_to().one_way || (answers_too && !is_poll(frame));
        while self.table.lock().requests.values().any(awaited) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub fn clear(&self) {
        *self.table.lock() = RequestTable::default();
    }
}

impl Responder {
    pub fn connection(&self) -> Arc<Pending> {
        self.pending.clone()
    }

    /// Takes the request out of the table. `None` if it is one-way or has had its answer.
    fn close(&self) -> Option<ReplyTo> {
        self.pending.remove(self.number).map(|request| request.reply_to()).filter(|to| !to.one_way)
    }

    /// Call it before the request is answered with anything but success.
    pub fn note_refusal(&self) {
        let send = {
            let table = self.pending.table.lock();
            let request = table.requests.get(&self.number).filter(|_| self.number < table.last);
            request.map(|(frame, _)| frame).filter(|frame| stock::is_send(frame.code)).cloned()
        };
        let Some(keys) = send.map(|send| stock::keys_of(&send)) else { return };
        let RequestTable { last, requests, refused, .. } = &mut *self.pending.table.lock();
        let sends = requests.iter().filter(|(_, (frame, _))| stock::is_send(frame.code));
        refused.note(&keys, *last, || sends.map(|(number, _)| *number).min().unwrap_or(*last));
    }

    /// Whether this send had arrived when an earlier one with one of its keys was refused.
    pub fn is_behind_refusal(&self, send: &Frame) -> bool {
        let keys = stock::keys_of(send);
        self.pending.table.lock().refused.bars(self.number, &keys)
    }

    /// Lets `encode` append the answer, if one is wanted.
    pub fn write(self, encode: impl FnOnce(ReplyTo, &mut Vec<u8>)) {
        if let Some(to) = self.close() {
            self.pending.outbox.write(|out| encode(to, out));
        }
    }

    /// Answers with the frame that `read` makes, which begins only once the client has taken enough of earlier ones.
    pub async fn with_messages(self, request_code: i16, read: impl Future<Output = Result<Vec<u8>, Refusal>>) {
        let pending = self.connection();
        let _reading = pending.reads.acquire().await;
        pending.outbox.drained_to(BACKLOG_BYTES).await;
        match read.await {
            Ok(frame) if self.close().is_some() => pending.outbox.append(frame),
            Ok(_) => {}
            Err(refusal) => self.refuse(request_code, &refusal),
        }
    }

    pub fn reply<R: Request>(self, reply: &Result<R::Reply, Refusal>) {
        self.write(|to, out| R::encode_reply(to, reply, out));
    }

    /// Refuses a request of any kind, in the form that its sender understands.
    pub fn refuse(self, request_code: i16, refusal: &Refusal) {
        if request_code >= Hello::CODE {
            self.reply::<Hello>(&Err(refusal.clone()));
        } else if self
            .pending
            .table
            .lock()
            .requests
            .get(&self.number)
            .is_some_and(|(frame, _)| stock::cannot_be_refused(frame))
        {
            self.write(|_, _| {});
        } else {
            self.note_refusal();
            self.write(|to, out| stock::refusal(to, request_code, refusal).encode(out));
        }
    }
}
