//! Producers and handlers that write down all that they see, for the checker. The simulation uses them too.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use orderlymq::{
    client::{Delivery, Failure, Message, Producer, SendError, Sent},
    model::QueueNumber,
    wire::report::GroupReport,
};
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::checker::{self, Answer, Handling, History, Id, Place, Progress, Time};

pub const KEYS: u64 = 12;
/// Producers wait at this lag, or on a slow machine the group would never catch up.
const BACKLOG_LIMIT: u64 = 600;

/// The record of one topic and its one group.
pub struct Notebook {
    pub history: Mutex<History>,
    clock: Box<dyn Fn() -> Time + Send + Sync>,
    calls: Mutex<HashMap<Id, u32>>,
    /// Each queue's lag, as last reported.
    lags: Mutex<BTreeMap<QueueNumber, u64>>,
}

pub fn body(Id { producer, number }: Id) -> String {
    format!("{producer} {number}")
}

pub fn id_in(body: &[u8]) -> Id {
    let (producer, number) = str::from_utf8(body).unwrap().split_once(' ').unwrap();
    Id { producer: producer.parse().unwrap(), number: number.parse().unwrap() }
}

impl Notebook {
    pub fn new(history: History, clock: impl Fn() -> Time + Send + Sync + 'static) -> Arc<Self> {
        let (calls, lags) = Default::default();
        Arc::new(Self { history: history.into(), clock: Box::new(clock), calls, lags })
    }

    /// Producer 0 awaits each send. Producer 1 pipelines, and resumes a queue when it finds it halted.
    pub async fn produce(
        self: Arc<Self>,
        producer: Producer,
        index: u32,
        pause: fn() -> Duration,
        stop: CancellationToken,
    ) {
        // For each queue, the number of the send that last found it halted.
        let (mut halts, mut answers) = (BTreeMap::new(), JoinSet::new());
        for number in 1.. {
            if stop.run_until_cancelled(sleep(pause())).await.is_none() {
                break;
            }
            if self.lags.lock().values().sum::<u64>() > BACKLOG_LIMIT {
                continue;
            }
            let (id, key) = (Id { producer: index, number }, format!("{index}-{}", fastrand::u64(..KEYS)));
            let message = Message::new(body(id)).with_key(&key);
            if index == 0 {
                self.note_send(id, key, number, producer.send(message).await);
                continue;
            }
            match producer.submit(message).await {
                Ok(pending) => {
                    let halted_at = halts.get(&pending.queue()).unwrap_or(&0);
                    let (notebook, chain) = (self.clone(), (u64::from(pending.queue()) + 1) << 40 | halted_at);
                    answers.spawn(async move { notebook.note_send(id, key, chain, pending.await) });
                }
                Err(SendError::Halted { queue, source }) => {
                    self.note_send(id, key, number, Err(SendError::Halted { queue, source }));
                    halts.insert(queue, number);
                    producer.resume(queue);
                }
                Err(error) => panic!("a valid message was refused: {error}"),
            }
            while answers.try_join_next().is_some() {}
        }
        answers.join_all().await;
        // An acknowledged send shuts out those in doubt, so that none lands after the run is judged.
        for number in 1 << 33.. {
            let (id, key) = (Id { producer: index, number }, format!("{index}-0"));
            let result = producer.send(Message::new(body(id)).with_key(&key)).await;
            self.note_send(id, key, number, result.clone());
            match result {
                Ok(_) => break,
                Err(SendError::Halted { queue, .. }) => producer.resume(queue),
                Err(_) => sleep(pause()).await,
            }
        }
    }

    fn note_send(&self, id: Id, key: String, chain: u64, result: Result<Sent, SendError>) {
        let answer = match result {
            Ok(sent) => Answer::Stored(Place { queue: sent.queue.into(), offset: sent.offset as usize }),
            Err(SendError::InDoubt(_)) => Answer::InDoubt,
            Err(SendError::Refused(_) | SendError::Halted { .. }) => Answer::Refused,
        };
        self.history.lock().sends.push(checker::Send { id, key, chain, answer });
    }

    pub async fn handle(self: Arc<Self>, member: u32, delivery: Delivery) -> Result<(), Failure> {
        let place = Place { queue: delivery.queue().into(), offset: delivery.offset() as usize };
        self.work_on(id_in(delivery.body()), place, member, delivery.token()).await
    }

    /// Most messages succeed at once. Some are slow, some fail once, and some fail until they are parked.
    pub async fn work_on(&self, id: Id, place: Place, member: u32, token: u64) -> Result<(), Failure> {
        let started = (self.clock)();
        let mut running = Running(self, Handling { id, place, member, token, started, ended: started, done: false });
        let calls = *self.calls.lock().entry(id).and_modify(|calls| *calls += 1).or_insert(1);
        let by_key = self.history.lock().by_key;
        match id.number % 200 {
            0 => sleep(Duration::from_millis(150)).await,
            1..=20 => sleep(Duration::from_millis(3)).await,
            30 | 80 | 130 | 180 if calls == 1 => return Err(Failure::retry("once")),
            50 if calls <= 4 => return Err(Failure::retry("until it is parked")),
            150 if calls == 1 && by_key => return Err(Failure::give_up("at once")),
            _ => {}
        }
        running.1.done = true;
        Ok(())
    }

    /// Notes what the leader of `term` has just reported of the group.
    pub fn note_report(&self, term: u64, group: &GroupReport) {
        let at = (self.clock)();
        for queue in &group.queues {
            let place = Place { queue: queue.queue.into(), offset: queue.offset as usize };
            self.history.lock().progress.push(Progress { place, term, at });
            self.lags.lock().insert(queue.queue, queue.lag);
        }
    }
}

/// Writes a handling down however it ends.
struct Running<'a>(&'a Notebook, Handling);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Self(notebook, handling) = self;
        tracing::debug!("{handling:?}");
        notebook.history.lock().handlings.push(Handling { ended: (notebook.clock)(), ..*handling });
    }
}
