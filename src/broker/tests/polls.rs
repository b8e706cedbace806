//! Which waiting polls are woken, and how a burst of them shares the leader with other work.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::task::JoinSet;

use super::lone_leader;
use crate::{
    broker::{Attempt, Leadership},
    model::{GroupConfig, Message, Ordering, TopicConfig, limits},
    shard::Turn,
    store::simulated::SimulatedDisk,
    wire::{
        admin::{DeclareGroup, DeclareTopic},
        native::{Join, Receive, Subscription, Take},
    },
};

const WORKERS: u64 = 200;

/// Workers that each wait for one message, and count their tries.
struct Workers {
    leadership: Arc<Leadership>,
    polls: JoinSet<Result<usize, crate::model::Refusal>>,
    tries: Arc<AtomicU64>,
}

impl Workers {
    async fn start() -> Self {
        let leadership = lone_leader(&SimulatedDisk::new(1)).await;
        let topic = DeclareTopic { config: TopicConfig::new("jobs", 1), replacing: None };
        leadership.ask(|turn| turn.declare_topic(topic)).await.unwrap();
        let mut workers = Self { leadership, polls: JoinSet::new(), tries: Arc::default() };
        workers.declare("jobs").await;
        (0..WORKERS).for_each(|number| workers.add(number));
        while workers.tries.load(Relaxed) < WORKERS {
            tokio::task::yield_now().await;
        }
        workers
    }

    async fn declare(&self, topic: &str) {
        let config = GroupConfig { ordering: Ordering::None, ..GroupConfig::new("workers", [topic]) };
        self.leadership.ask(|turn| turn.declare_group(DeclareGroup { config, replacing: None })).await.unwrap();
    }

    fn add(&mut self, number: u64) {
        let (leadership, tries) = (self.leadership.clone(), self.tries.clone());
        let take = Take {
            group: "workers".into(),
            member: number.to_string(),
            subscription: Subscription { topic: "jobs".into(), filter: "*".into() },
            max_messages: 1,
            hold: limits::HOLD_MAX,
            renews: false,
            request_id: number,
            wait: limits::POLL_WAIT,
        };
        self.polls.spawn(async move {
            let hand = |turn: &mut Turn<'_>| {
                tries.fetch_add(1, Relaxed);
                turn.take(&take, ([127, 0, 0, 1], 1).into())
            };
            Ok(leadership.hand_out(take.wait, hand).await?.handouts.len())
        });
    }

    async fn send(&self, count: usize) {
        let messages = vec![(0, Message { body: "job".into(), ..Message::default() }); count];
        self.leadership.ask(|turn| turn.send("jobs", None, &messages)).await.unwrap();
    }

    /// Polls try again by themselves only after 20 s, so within this time they must have been woken.
    async fn next(&mut self) -> Result<usize, crate::model::Refusal> {
        let next = tokio::time::timeout(Duration::from_secs(15), self.polls.join_next());
        next.await.expect("a poll was woken").unwrap().unwrap()
    }
}

#[tokio::test]
async fn joining_and_each_message_cost_a_few_tries_however_many_workers_wait() {
    let mut workers = Workers::start().await;
    for _ in 0..10 {
        workers.send(1).await;
        assert_eq!(workers.next().await, Ok(1));
    }
    let tries = workers.tries.load(Relaxed);
    assert!(tries <= 2 * WORKERS + 10 * 4, "{tries}");
    workers.leadership.broker().stop().await.unwrap();
}

#[tokio::test]
async fn one_commit_of_many_messages_reaches_as_many_workers_and_a_refusal_reaches_the_rest() {
    let mut workers = Workers::start().await;
    workers.send(WORKERS as usize / 2).await;
    for _ in 0..WORKERS / 2 {
        assert_eq!(workers.next().await, Ok(1));
    }
    workers.declare("other").await;
    for _ in 0..WORKERS / 2 {
        assert!(workers.next().await.is_err());
    }
    workers.leadership.broker().stop().await.unwrap();
}

#[tokio::test]
async fn other_work_runs_between_the_turns_of_slow_polls_that_arrive_together() {
    let workers = Workers::start().await;
    let (tries, mut polls) = (Arc::new(AtomicU64::new(0)), JoinSet::new());
    for _ in 0..WORKERS {
        let (leadership, tries) = (workers.leadership.clone(), tries.clone());
        let slow = move |_: &mut Turn<'_>| {
            std::thread::sleep(Duration::from_millis(2));
            Attempt::Done(tries.fetch_add(1, Relaxed))
        };
        polls.spawn(async move { leadership.poll(Duration::ZERO, slow).await });
    }
    let mut seen = vec![0];
    while seen[seen.len() - 1] < WORKERS {
        tokio::task::yield_now().await;
        seen.push(tries.load(Relaxed));
    }
    seen.dedup();
    assert!(seen.len() > 10, "{seen:?}");
    workers.leadership.broker().stop().await.unwrap();
}

#[tokio::test]
async fn a_lease_outlasts_a_burst_that_its_holder_s_requests_would_wait_behind() {
    let workers = Workers::start().await;
    let leadership = &workers.leadership;
    let config = GroupConfig { lease: limits::LEASE_MIN, ..GroupConfig::new("brief", ["jobs"]) };
    leadership.ask(|turn| turn.declare_group(DeclareGroup { config, replacing: None })).await.unwrap();
    let (group, member) = ("brief".to_owned(), "ann".to_owned());
    let subscriptions = vec![Subscription { topic: "jobs".into(), filter: "*".into() }];
    let join = Join { group, member, instance: 1, attempt: 1, subscriptions, holding: Vec::new() };
    let joined = leadership.ask(|turn| turn.join(join, ([127, 0, 0, 1], 1).into()));
    let slow = |_: &mut Turn<'_>| std::thread::sleep(Duration::from_millis(limits::LEASE_MIN / 100));
    let is_member = |turn: &mut Turn<'_>| turn.subscribed_topics("brief", "ann").count() == 1;
    let mut burst = JoinSet::new();
    for _ in 0..200 {
        let leadership = leadership.clone();
        burst.spawn(async move { leadership.ask_fetching(slow).await });
    }
    let last = leadership.clone();
    assert!(tokio::spawn(async move { last.ask_fetching(is_member).await }).await.unwrap());
    joined.await.unwrap();
    leadership.broker().stop().await.unwrap();
}

/// In queue order the member waits by itself, and in key order in a pool.
#[tokio::test]
async fn a_poll_whose_topics_take_several_turns_is_woken_by_a_message_in_any_of_them() {
    let workers = Workers::start().await;
    let leadership = &workers.leadership;
    for (group, ordering) in [("by-queue", Ordering::Queue), ("by-key", Ordering::Key)] {
        let topics = ["a", "b", "c"].map(|name| format!("{group}-{name}"));
        for topic in &topics {
            let config = TopicConfig::new(topic, 4);
            leadership.ask(|turn| turn.declare_topic(DeclareTopic { config, replacing: None })).await.unwrap();
        }
        let config = GroupConfig { ordering, lease: limits::LEASE_MAX, ..GroupConfig::new(group, &topics) };
        leadership.ask(|turn| turn.declare_group(DeclareGroup { config, replacing: None })).await.unwrap();
        let subscriptions =
            topics.iter().map(|topic| Subscription { topic: topic.clone(), filter: "*".into() }).collect();
        let (group, member) = (group.to_owned(), "ann".to_owned());
        let join = Join {
            group: group.clone(),
            member: member.clone(),
            instance: 1,
            attempt: 1,
            subscriptions,
            holding: Vec::new(),
        };
        let session = leadership.ask(|turn| turn.join(join, ([127, 0, 0, 1], 1).into())).await.unwrap().session;
        let receive = Receive {
            group,
            member,
            session,
            capacity: 9,
            prefetch_messages: 9,
            prefetch_bytes: 999,
            wait: limits::POLL_WAIT,
        };
        for (at, topic) in [0, 0, 2, 1].map(|at| &topics[at]).into_iter().enumerate() {
            let tries = AtomicU64::new(0);
            let polling = leadership.hand_out(receive.wait, |turn| {
                tries.fetch_add(1, Relaxed);
                turn.receive(&receive, 0)
            });
            let sending = async {
                while tries.load(Relaxed) < 3 {
                    tokio::task::yield_now().await;
                }
                let messages = [(at as u16, Message { body: "job".into(), ..Message::default() })];
                leadership.ask(|turn| turn.send(topic, None, &messages)).await.unwrap();
            };
            let both = tokio::time::timeout(Duration::from_secs(15), async { tokio::join!(polling, sending) });
            assert_eq!(both.await.expect("the poll was woken").0.unwrap().handouts[0].topic, *topic);
            assert!(tries.load(Relaxed) <= 18);
        }
    }
    leadership.broker().stop().await.unwrap();
}
