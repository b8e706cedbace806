//! Producers, consumers and an observer that keep a shard busy and write down all that they see.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use orderlymq::{
    client::{Client, Delivery, Failure, Message, Producer, SendError, Sent},
    model::{GroupConfig, Ordering, QueueNumber, RetryPolicy},
    wire::admin::{Describe, Resolution},
};
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    checker::{self, Answer, Handling, History, Id, Place, Progress, Violation},
    harness::*,
};

pub const QUEUES: QueueNumber = 4;
pub const PRODUCERS: [&str; 2] = ["awaiting", "pipelining"];
pub const MEMBERS: [&str; 3] = ["a", "b", "c"];
pub const LEASE: Duration = Duration::from_secs(1);
const KEYS: u64 = 12;
/// Producers wait at this lag, or on a slow machine the group would never catch up.
const BACKLOG_LIMIT: u64 = 600;
/// Short enough that some sends fail for good.
const SEND_TIMEOUT: Duration = Duration::from_millis(2500);

/// By key, a message soon runs out of attempts and is parked. By queue none does, so that the queue's order is whole.
pub fn group_for_load(ordering: Ordering) -> GroupConfig {
    let max_retries = if ordering == Ordering::Key { 2 } else { 1_000_000 };
    GroupConfig {
        ordering,
        lease: LEASE.as_millis() as u64,
        retry: RetryPolicy { max_retries, ..group().retry },
        ..group()
    }
}

struct Notebook {
    began: Instant,
    history: Mutex<History>,
    calls: Mutex<HashMap<Id, u32>>,
    /// The group's lag, as last reported.
    backlog: AtomicU64,
}

pub struct Load {
    notebook: Arc<Notebook>,
    /// By index into [`MEMBERS`].
    pub members: [Option<Member>; MEMBERS.len()],
    members_started: u32,
    stop_sending: CancellationToken,
    producers: JoinSet<()>,
    _background: JoinSet<()>,
}

impl Load {
    pub async fn start(shard: &Shard, ordering: Ordering) -> Self {
        let history = History { by_key: ordering == Ordering::Key, lease_margin: LEASE / 10, ..History::default() };
        let notebook = Arc::new(Notebook {
            began: Instant::now(),
            history: history.into(),
            calls: Mutex::default(),
            backlog: 0.into(),
        });
        let (stop_sending, mut producers, mut background) = (CancellationToken::new(), JoinSet::new(), JoinSet::new());
        for (number, name) in (0..).zip(PRODUCERS) {
            let client = shard.client(name).with_timeout(SEND_TIMEOUT);
            let producer = eventually("a producer", async || client.producer(TOPIC).start().await.ok()).await;
            producers.spawn(notebook.clone().produce(producer, number, stop_sending.clone()));
        }
        background.spawn(notebook.clone().observe(shard.client("observer").with_timeout(SEND_TIMEOUT)));
        background.spawn(redrive(shard.client("redriver")));
        let members = Default::default();
        let mut load = Self { notebook, members, members_started: 0, stop_sending, producers, _background: background };
        load.revive_members(shard);
        load
    }

    /// Thaws the frozen members and replaces the dead ones.
    pub fn revive_members(&mut self, shard: &Shard) {
        for (slot, name) in self.members.iter_mut().zip(MEMBERS) {
            let member = slot.get_or_insert_with(|| {
                self.members_started += 1;
                let (notebook, number) = (self.notebook.clone(), self.members_started);
                Member::spawn(shard.consumer(name), move |delivery| notebook.clone().handle(number, delivery)).0
            });
            member.thaw();
        }
    }

    /// Waits for one more acknowledged send and one more finished message, so that the shard is known to work.
    pub async fn flowing(&self) {
        let counts = || {
            let history = self.notebook.history.lock();
            (history.sends.len(), history.handlings.len())
        };
        let (sends, handlings) = counts();
        until("messages to flow", async || {
            let history = self.notebook.history.lock();
            history.sends[sends..].iter().any(|send| matches!(send.answer, Answer::Stored(_)))
                && history.handlings[handlings..].iter().any(|handling| handling.done)
        })
        .await;
    }

    /// Stops sending, lets the group finish, and judges the run.
    pub async fn finish(mut self, shard: &Shard) -> (History, Vec<Violation>) {
        self.stop_sending.cancel();
        soon("the producers to end", std::mem::take(&mut self.producers).join_all()).await;
        // Under a broker without fencing, several members would keep taking messages from each other.
        let [last, others @ ..] = &mut self.members;
        others.fill_with(|| None);
        shard.drained().await;
        drop(soon("the last member to leave", last.as_mut().expect("members are revived").shut_down()).await);
        let mut history = self.notebook.history.lock().clone();
        for queue in 0..QUEUES {
            history.queues.push(shard.stored(queue).await.iter().map(|body| parse(body)).collect());
        }
        let violations = checker::check(&history);
        (history, violations)
    }
}

fn parse(body: &str) -> Id {
    let (producer, number) = body.split_once(' ').unwrap();
    Id { producer: producer.parse().unwrap(), number: number.parse().unwrap() }
}

impl Notebook {
    /// Producer 0 awaits each send. Producer 1 pipelines, and resumes a queue when it finds it halted.
    async fn produce(self: Arc<Self>, producer: Producer, index: u32, stop: CancellationToken) {
        let (mut chains, mut answers) = ((0..QUEUES.into()).collect::<Vec<u64>>(), JoinSet::new());
        for number in QUEUES.into().. {
            if stop.run_until_cancelled(sleep(Duration::from_millis(fastrand::u64(..16)))).await.is_none() {
                break;
            }
            if self.backlog.load(Relaxed) > BACKLOG_LIMIT {
                continue;
            }
            let (id, key) = (Id { producer: index, number }, format!("{index}-{}", fastrand::u64(..KEYS)));
            let message = Message::new(format!("{index} {number}")).with_key(&key);
            if index == 0 {
                self.note_send(id, key, number, producer.send(message).await);
                continue;
            }
            match producer.submit(message).await {
                Ok(pending) => {
                    let (notebook, chain) = (self.clone(), chains[usize::from(pending.queue())]);
                    answers.spawn(async move { notebook.note_send(id, key, chain, pending.await) });
                }
                Err(SendError::Halted { queue, source }) => {
                    self.note_send(id, key, number, Err(SendError::Halted { queue, source }));
                    chains[usize::from(queue)] = number + (1 << 32);
                    producer.resume(queue);
                }
                Err(error) => panic!("a valid message was refused: {error}"),
            }
            while answers.try_join_next().is_some() {}
        }
        answers.join_all().await;
        // An acknowledged send shuts out those in doubt, so that none lands after the run is judged.
        for number in 1 << 33.. {
            (0..QUEUES).for_each(|queue| producer.resume(queue));
            let result = producer.send(Message::new(format!("{index} {number}")).with_key(format!("{index}-0"))).await;
            self.note_send(Id { producer: index, number }, format!("{index}-0"), number, result.clone());
            if result.is_ok() {
                break;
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

    /// Most messages succeed at once. Some are slow, some fail once, and some fail until they are parked.
    async fn handle(self: Arc<Self>, member: u32, delivery: Delivery) -> Result<(), Failure> {
        let (id, started) = (parse(text(&delivery)), self.began.elapsed());
        let place = Place { queue: delivery.queue().into(), offset: delivery.offset() as usize };
        let handling = Handling { id, place, member, token: delivery.token(), started, ended: started, done: false };
        let mut running = Running(self.clone(), handling);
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

    async fn observe(self: Arc<Self>, client: Client) {
        loop {
            for report in client.admin().describe(&Describe::default()).await.unwrap_or_default() {
                let (term, at) = (report.term, self.began.elapsed());
                let queues = report.groups.iter().flat_map(|group| &group.queues);
                self.backlog.store(queues.clone().map(|queue| queue.lag).sum(), Relaxed);
                for queue in queues {
                    let place = Place { queue: queue.queue.into(), offset: queue.offset as usize };
                    self.history.lock().progress.push(Progress { place, term, at });
                }
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Writes a handling down however it ends.
struct Running(Arc<Notebook>, Handling);

impl Drop for Running {
    fn drop(&mut self) {
        let Self(notebook, handling) = self;
        notebook.history.lock().handlings.push(Handling { ended: notebook.began.elapsed(), ..*handling });
    }
}

async fn redrive(client: Client) {
    loop {
        sleep(Duration::from_millis(300)).await;
        // A failure is made good by the next round.
        drop(client.admin().resolve_dead_letters(GROUP, None, Resolution::Redrive).await);
    }
}
