//! The orderly consumer.
//!
//! ```text
//! broker ◄── Join, Renew, Receive, Settle ── Session (one per shard) ── deliveries ──► workers ──► handler
//!                                               └─ Holdings ◄────────── outcomes ────────┘
//! ```
//!
//! The broker decides what may run beside what, so one consumer serves every kind of ordering.

mod delivery;
mod holdings;
mod ledger;
mod routes;
mod session;
mod worker;

use std::{collections::BTreeMap, sync::Arc};

pub use delivery::{Delivery, Failure};
use futures_util::{FutureExt, future::BoxFuture};
use rustc_hash::FxHashMap;

use tokio::sync::{Semaphore, mpsc};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{CallError, Client};
use crate::model::{Refusal, TagFilter, limits, names, random_id};

type Handler = dyn Fn(Delivery) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync;

/// Sets up a [`Consumer`]. Made by [`Client::consumer`].
#[must_use]
pub struct ConsumerBuilder {
    client: Client,
    group: String,
    name: Option<String>,
    /// Each topic's filter.
    topics: BTreeMap<String, String>,
    concurrency: u32,
    prefetch: Prefetch,
}

#[derive(Clone, Copy)]
struct Prefetch {
    messages: u32,
    bytes: u32,
}

impl ConsumerBuilder {
    pub(super) fn new(client: Client, group: String) -> Self {
        let prefetch = Prefetch { messages: 1024, bytes: limits::MIB as u32 };
        Self { client, group, name: None, topics: BTreeMap::new(), concurrency: 64, prefetch }
    }

    /// Takes every message of `topic`.
    pub fn subscribe(self, topic: impl Into<String>) -> Self {
        self.subscribe_tags(topic, "*")
    }

    /// Takes the messages of `topic` that have one of `tags`, such as `pay || ship`. A group's members must agree.
    pub fn subscribe_tags(mut self, topic: impl Into<String>, tags: impl Into<String>) -> Self {
        self.topics.insert(topic.into(), tags.into());
        self
    }

    /// The member's name in status, which no other member may have. By default it is `$HOSTNAME` and a random part.
    ///
    /// A broadcasting group keeps progress by name, so there a member needs one that outlasts its process.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// The most handlers that run at once: 64 by default, and from 1 to 16,384.
    pub fn concurrency(self, handlers: u32) -> Self {
        Self { concurrency: handlers, ..self }
    }

    /// The most that is fetched ahead for each queue of a group ordered by queue: 1,024 messages and 1 MiB by default.
    /// One message always fits.
    pub fn prefetch(self, messages: u32, bytes: u32) -> Self {
        Self { prefetch: Prefetch { messages, bytes }, ..self }
    }

    /// Joins the group and calls `handler` for each message, until the consumer is shut down or dropped.
    ///
    /// A handler that panics, or runs past the group's `handlerTimeout`, fails its attempt. Once this has returned,
    /// the consumer rides out every outage and refusal, and warns of those that last.
    pub async fn start<F>(self, handler: impl Fn(Delivery) -> F + Send + Sync + 'static) -> Result<Consumer, CallError>
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let Self { client, group, name, topics, concurrency, prefetch } = self;
        if topics.is_empty() || concurrency == 0 {
            return Err(Refusal::invalid("a consumer needs a topic to subscribe to and a concurrency above 0").into());
        }
        Refusal::past_limit("concurrent handlers", concurrency as usize, limits::BATCH_MESSAGES)?;
        let instance = random_id();
        let host = || std::env::var("HOSTNAME").unwrap_or_else(|_| "consumer".into());
        let name = name.unwrap_or_else(|| format!("{}-{:08x}", host(), instance as u32));
        names::check_group(&group)?;
        names::check_member(&name)?;

        let filter = |(topic, filter): (String, String)| Ok((topic, TagFilter::parse(&filter)?));
        let filters = topics.into_iter().map(filter).collect::<Result<_, Refusal>>()?;
        let member = Arc::new(Member {
            client,
            group,
            name,
            instance,
            filters,
            concurrency,
            prefetch,
            handler: Box::new(move |delivery| handler(delivery).boxed()),
            slots: Semaphore::new(concurrency as usize),
            stopping: CancellationToken::new(),
        });
        Consumer::join(member).await
    }
}

/// What all sessions and workers of a consumer share.
struct Member {
    client: Client,
    group: String,
    name: String,
    instance: u64,
    filters: FxHashMap<String, TagFilter>,
    concurrency: u32,
    prefetch: Prefetch,
    handler: Box<Handler>,
    /// One for each handler that may run.
    slots: Semaphore,
    stopping: CancellationToken,
}

/// A running member of a group.
///
/// Handlers of one queue, or of one key under `ordering: Key`, run one at a time and in order. Each starts only while
/// the member's lease is known to hold. Delivery is at least once.
///
/// End it with [`Self::shutdown`]. Dropping it is like a crash: handlers are cancelled, and other members get their
/// messages when the lease has run out.
#[must_use = "dropping a consumer stops it"]
pub struct Consumer {
    member: Arc<Member>,
    sessions: AbortOnDropHandle<Result<(), CallError>>,
}

impl Consumer {
    /// Returns with the first shard's answer, so that one shard's outage does not keep the others' messages waiting.
    async fn join(member: Arc<Member>) -> Result<Self, CallError> {
        let (first_answer, mut answers) = mpsc::unbounded_channel();
        let mut found = routes::Routes::new();
        for topic in member.filters.keys() {
            found.insert(topic.clone(), routes::look_up(&member, topic).await?);
        }
        let sessions = tokio::spawn(routes::follow(member.clone(), found, first_answer));
        let consumer = Self { sessions: AbortOnDropHandle::new(sessions), member };
        answers.recv().await.expect("each session answers")?;
        Ok(consumer)
    }

    /// The member's name in the group's status.
    pub fn name(&self) -> &str {
        &self.member.name
    }

    /// Starts no more handlers, waits for the running ones, reports their outcomes and leaves the group. Other members
    /// take over at once.
    ///
    /// Fails if the broker cannot be told within 5 seconds of the last handler's end. What was not reported is then
    /// delivered again.
    pub async fn shutdown(self) -> Result<(), CallError> {
        self.member.stopping.cancel();
        self.sessions.await.expect("only a drop cancels the sessions")
    }
}
