//! What a handler gets, and what it answers.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;

use crate::model::{Offset, Outcome, QueueNumber, Stored, Token, limits, names, properties};

/// One attempt at one message.
#[derive(Debug, Clone)]
pub struct Delivery {
    pub(super) topic: Arc<str>,
    pub(super) queue: QueueNumber,
    pub(super) token: Token,
    pub(super) attempt: u32,
    pub(super) stored: Stored,
}

impl Delivery {
    /// The body, inflated if its producer compressed it.
    pub fn body(&self) -> &Bytes {
        &self.stored.message.body
    }

    /// The key that orders the message.
    pub fn key(&self) -> Option<&str> {
        self.stored.message.key()
    }

    /// The tag.
    pub fn tag(&self) -> Option<&str> {
        self.stored.message.tag()
    }

    /// The id that the producer gave the message. It is the same in every attempt.
    pub fn id(&self) -> Option<&str> {
        self.stored.message.id()
    }

    /// A property's value.
    pub fn property(&self, name: &str) -> Option<&str> {
        self.stored.message.properties.get(name)
    }

    /// Every property, with those that hold the key, tag and id.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.stored.message.properties.iter().filter(|(name, _)| *name != properties::UNORDERED)
    }

    /// The producer's W3C `traceparent` and `tracestate`.
    pub fn trace_context(&self) -> Option<(&str, Option<&str>)> {
        Some((self.property(properties::TRACE_PARENT)?, self.property(properties::TRACE_STATE)))
    }

    /// The topic that the message was sent to.
    pub fn topic(&self) -> &str {
        self.original(properties::ORIGIN_TOPIC).unwrap_or(&self.topic)
    }

    /// The message's queue in that topic.
    pub fn queue(&self) -> QueueNumber {
        self.original(properties::ORIGIN_QUEUE).and_then(|queue| queue.parse().ok()).unwrap_or(self.queue)
    }

    /// The message's place in that queue.
    pub fn offset(&self) -> Offset {
        self.original(properties::ORIGIN_OFFSET).and_then(|offset| offset.parse().ok()).unwrap_or(self.stored.offset)
    }

    /// When the broker accepted the message.
    pub fn stored_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.stored.stored_at)
    }

    /// 1 at first, and one more after each failure, a consumer's death among them.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The fencing token. A later holder of this queue or key has a higher one.
    ///
    /// No broker can stop a handler that has outlived its lease. To shut such a handler out, keep the token beside
    /// what you write, and refuse a write that has a lower one.
    pub fn token(&self) -> Token {
        self.token
    }

    /// A group without order retries a copy, which says where its original is.
    fn original(&self, name: &str) -> Option<&str> {
        names::retry_group(&self.topic).and_then(|_| self.property(name))
    }
}

/// Why a handler did not finish its message, and what should happen next. `?` turns any error into a retry.
///
/// ```
/// use std::time::Duration;
/// use orderlymq::client::{Delivery, Failure};
///
/// async fn charge(delivery: Delivery) -> Result<(), Failure> {
///     let cents: u64 = str::from_utf8(delivery.body()).map_err(Failure::give_up)?.parse().map_err(Failure::give_up)?;
///     if cents > 100_000 {
///         return Err(Failure::retry_after(Duration::from_secs(60), "awaiting review"));
///     }
///     tokio::fs::write("charged", cents.to_string()).await?;
///     Ok(())
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure(pub(super) Outcome);

impl Failure {
    /// Try again after the group's backoff. Later messages of the key or queue wait.
    pub fn retry(reason: impl Display) -> Self {
        Self(Outcome::Retry { after: None, error: brief(reason) })
    }

    /// Try again after `delay`, which is a day at most. This costs an attempt too.
    pub fn retry_after(delay: Duration, reason: impl Display) -> Self {
        let after = delay.as_millis().min(limits::HOLD_MAX.into()) as u64;
        Self(Outcome::Retry { after: Some(after), error: brief(reason) })
    }

    /// No attempt will succeed, so the group's `onExhausted` applies at once.
    pub fn give_up(reason: impl Display) -> Self {
        Self(Outcome::GiveUp { error: brief(reason) })
    }

    /// Hands the message back at no cost in attempts, for a handler whose consumer is about to shut down.
    #[cfg(feature = "server")]
    pub(crate) fn untouched() -> Self {
        Self(Outcome::Untouched)
    }
}

impl<E: Display> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::retry(error)
    }
}

fn brief(reason: impl Display) -> String {
    let mut text = format!("{reason:#}");
    text.truncate(text.floor_char_boundary(limits::ERROR_BYTES));
    text
}
