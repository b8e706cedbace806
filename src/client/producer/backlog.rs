//! One shard's messages that are not sent yet, and the rule that none follows a failed one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, oneshot},
    time::Instant,
};

use super::SendError;
use crate::model::{Message, Offset, QueueNumber, limits::KIB};

/// A batch ends with the message that takes it to this size. That keeps it within the broker's count of messages too.
const BATCH_BYTES: usize = 512 * KIB;

type Messages = Vec<(QueueNumber, Message)>;

pub struct Waiting {
    pub message: Message,
    pub caller: Caller,
}

pub struct Caller {
    pub queue: QueueNumber,
    pub deadline: Instant,
    /// Whether the application goes on without waiting for the answer.
    pub pipelined: bool,
    pub answer: oneshot::Sender<Result<(QueueNumber, Offset), SendError>>,
}

impl Caller {
    pub fn tell(self, outcome: Result<(QueueNumber, Offset), SendError>) {
        // A caller need not listen.
        let _ = self.answer.send(outcome);
    }
}

pub struct Backlog {
    state: Mutex<State>,
    /// Bytes that may yet be submitted. A message keeps its share until it is answered.
    room: Semaphore,
    capacity: u32,
    changed: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Waiting>,
    bytes: usize,
    halted: BTreeMap<QueueNumber, SendError>,
    closed: bool,
}

impl Backlog {
    pub fn new(capacity: u32) -> Self {
        Self { state: Mutex::default(), room: Semaphore::new(capacity as usize), capacity, changed: Notify::new() }
    }

    fn share(&self, message: &Message) -> u32 {
        (message.size() as u32).min(self.capacity)
    }

    pub async fn push(&self, waiting: Waiting) -> Result<(), SendError> {
        let room = self.room.acquire_many(self.share(&waiting.message)).await.expect("the semaphore stays open");
        let mut state = self.state.lock();
        if let Some(halt) = state.halted.get(&waiting.caller.queue) {
            return Err(halt.clone());
        }
        room.forget();
        let before = state.bytes;
        state.bytes += waiting.message.size();
        state.waiting.push_back(waiting);
        if before == 0 || (before < BATCH_BYTES && state.bytes >= BATCH_BYTES) {
            self.changed.notify_one();
        }
        Ok(())
    }

    /// Takes the oldest messages: a full batch, or, unless `only_full`, whatever there is.
    pub fn take_batch(&self, only_full: bool) -> Option<(Messages, Vec<Caller>)> {
        let mut state = self.state.lock();
        if state.bytes == 0 || (only_full && state.bytes < BATCH_BYTES) {
            return None;
        }
        let mut bytes = 0;
        let fits = |waiting: &&Waiting| {
            let before = bytes;
            bytes += waiting.message.size();
            before < BATCH_BYTES
        };
        let count = state.waiting.iter().take_while(fits).count();
        let taken = state.waiting.drain(..count).map(|Waiting { message, caller }| ((caller.queue, message), caller));
        let (messages, callers): (Vec<_>, _) = taken.unzip();
        state.bytes -= messages.iter().map(|(_, message)| message.size()).sum::<usize>();
        Some((messages, callers))
    }

    /// Gives back the room of messages that have been answered.
    pub fn free(&self, messages: &[(QueueNumber, Message)]) {
        self.room.add_permits(messages.iter().map(|(_, message)| self.share(message) as usize).sum());
    }

    /// Fails `sent` and the messages that are out of time with `error`, and then all that wait behind those.
    pub fn fail(&self, sent: Vec<Caller>, error: &SendError, now: Instant) {
        // The lock is held throughout, so that no caller can resume a queue before all its waiting messages have
        // failed.
        let state = &mut *self.state.lock();
        let halt = |queue| SendError::Halted { queue, source: Box::new(error.clone()) };
        let mut gaps: BTreeSet<_> = sent.iter().map(|caller| caller.queue).collect();
        let mut failed: Vec<_> = sent.into_iter().map(|caller| (caller, error.clone())).collect();
        let mut room = 0;
        for waiting in std::mem::take(&mut state.waiting) {
            let Caller { queue, deadline, .. } = waiting.caller;
            if deadline > now && !gaps.contains(&queue) {
                state.waiting.push_back(waiting);
                continue;
            }
            state.bytes -= waiting.message.size();
            room += self.share(&waiting.message) as usize;
            failed.push((waiting.caller, if gaps.insert(queue) { error.clone() } else { halt(queue) }));
        }
        for (caller, outcome) in failed {
            if caller.pipelined {
                state.halted.entry(caller.queue).or_insert_with(|| halt(caller.queue));
            }
            caller.tell(Err(outcome));
        }
        self.room.add_permits(room);
    }

    pub fn resume(&self, queue: QueueNumber) {
        self.state.lock().halted.remove(&queue);
    }

    pub async fn flush(&self) -> Result<(), SendError> {
        // The semaphore is fair, so all the room is ours once every earlier message has given its share back.
        let _room = self.room.acquire_many(self.capacity).await;
        self.state.lock().halted.values().next().cloned().map_or(Ok(()), Err)
    }

    pub fn oldest_deadline(&self) -> Option<Instant> {
        self.state.lock().waiting.front().map(|waiting| waiting.caller.deadline)
    }

    /// Ends when there may be a new batch to take.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_one();
    }

    /// Whether no message is here and none will come.
    pub fn is_finished(&self) -> bool {
        let state = self.state.lock();
        state.closed && state.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;

    type Answer = oneshot::Receiver<Result<(QueueNumber, Offset), SendError>>;

    /// `None` if the caller would have to wait for room.
    fn push(backlog: &Backlog, queue: QueueNumber, pipelined: bool) -> Option<Result<Answer, SendError>> {
        let (answer, outcome) = oneshot::channel();
        let caller = Caller { queue, deadline: Instant::now() + Duration::from_secs(3600), pipelined, answer };
        let message = Message { body: vec![0; 1000].into(), ..Message::default() };
        Some(backlog.push(Waiting { message, caller }).now_or_never()?.map(|()| outcome))
    }

    fn lost() -> SendError {
        SendError::InDoubt("lost".into())
    }

    #[test]
    fn a_failed_pipelined_send_halts_its_queue_alone_until_it_is_resumed() {
        let backlog = Backlog::new(10_000);
        let mut first = push(&backlog, 0, true).unwrap().unwrap();
        let (_, sent) = backlog.take_batch(false).unwrap();
        let [mut behind, mut elsewhere] = [0, 1].map(|queue| push(&backlog, queue, true).unwrap().unwrap());
        backlog.fail(sent, &lost(), Instant::now());

        let halted = SendError::Halted { queue: 0, source: Box::new(lost()) };
        assert_eq!(first.try_recv(), Ok(Err(lost())));
        assert_eq!(behind.try_recv(), Ok(Err(halted.clone())));
        assert_eq!(elsewhere.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        assert_eq!(push(&backlog, 0, false).unwrap().err(), Some(halted));
        backlog.resume(0);
        assert!(push(&backlog, 0, true).unwrap().is_ok());
    }

    #[test]
    fn a_failed_awaited_send_halts_nothing() {
        let backlog = Backlog::new(10_000);
        push(&backlog, 0, false).unwrap().unwrap();
        backlog.fail(backlog.take_batch(false).unwrap().1, &lost(), Instant::now());
        assert!(push(&backlog, 0, false).unwrap().is_ok());
    }

    #[test]
    fn a_full_buffer_makes_callers_wait_until_messages_are_answered() {
        // Smaller than one message, which must still fit.
        let backlog = Backlog::new(10);
        assert!(push(&backlog, 0, true).is_some());
        let (messages, _) = backlog.take_batch(false).unwrap();
        assert!(push(&backlog, 0, true).is_none());
        assert!(backlog.flush().now_or_never().is_none());
        backlog.free(&messages);
        assert_eq!(backlog.flush().now_or_never(), Some(Ok(())));
        assert!(push(&backlog, 0, true).is_some());
    }
}
