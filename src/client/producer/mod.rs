//! The producer. Each message waits in its shard's [`Backlog`], and that shard's [`ShardSender`] sends whatever has
//! gathered there as one numbered batch.

mod backlog;
mod message;
mod selector;
mod sender;

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use backlog::{Backlog, Caller, Waiting};
pub use message::Message;
use selector::Chooser;
pub use selector::Selector;
use sender::ShardSender;
use tokio::{sync::oneshot, time::Instant};

use super::{CallError, Client};
use crate::model::{MessageId, Offset, QueueNumber, Refusal, limits::MIB, random_id};

/// Sets up a [`Producer`]. Made by [`Client::producer`].
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    topic: String,
    selector: Selector,
    buffer_bytes: u32,
}

impl ProducerBuilder {
    pub(super) fn new(client: Client, topic: String) -> Self {
        Self { client, topic, selector: Selector::default(), buffer_bytes: 8 * MIB as u32 }
    }

    /// How to choose queues. By default, by the topic's hash of the key.
    pub fn selector(self, selector: Selector) -> Self {
        Self { selector, ..self }
    }

    /// How much may be unacknowledged for each shard before callers wait: 8 MiB by default. One message always fits.
    pub fn buffer_bytes(self, bytes: u32) -> Self {
        Self { buffer_bytes: bytes.max(1), ..self }
    }

    /// Looks the topic up. Fails if it is not declared.
    pub async fn start(self) -> Result<Producer, CallError> {
        let Self { client, topic, selector, buffer_bytes } = self;
        let route = client.cluster.route(&topic, client.timeout).await?;
        let chooser = Chooser::new(selector, &route)?;
        let mut backlogs = Vec::new();
        for (shard, queues) in route.placement.ranges() {
            let backlog = Arc::new(Backlog::new(buffer_bytes));
            tokio::spawn(ShardSender::new(client.clone(), topic.clone(), &route, shard, backlog.clone()).run());
            backlogs.push((queues.end, backlog));
        }
        let (id_prefix, timeout) = (random_id(), client.timeout);
        Ok(Producer(Arc::new(Shared { chooser, backlogs, id_prefix, next_id: AtomicU64::new(0), timeout })))
    }
}

/// Sends messages to one topic. Clones share one buffer and one order.
///
/// A queue stores messages in the order they were given to the producer, each once. After a lost connection or a
/// change of leader the producer resends until the client's timeout ends, always to the same queue.
///
/// In a topic with slots, a producer chooses slots and knows nothing of queues. Selectors then choose among slots, and a
/// failure halts one slot. Only [`Sent`] names the queue.
///
/// Messages that gather while earlier ones are on their way leave as one batch, so many tasks that each await
/// [`Self::send`] are fast. So is one task that does not wait for each message:
///
/// ```no_run
/// use orderlymq::client::{Client, Message};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let producer = Client::new("127.0.0.1:9876").producer("orders").start().await?;
/// for order in 0..100_000 {
///     producer.submit(Message::new("create").with_key(format!("order-{order}"))).await?;
/// }
/// producer.flush().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Producer(Arc<Shared>);

struct Shared {
    chooser: Chooser,
    /// Each shard's backlog, with the end of its range of queues.
    backlogs: Vec<(QueueNumber, Arc<Backlog>)>,
    id_prefix: u64,
    next_id: AtomicU64,
    timeout: Duration,
}

impl Producer {
    /// Sends a message, and returns once it is durable.
    ///
    /// A failure halts nothing: the caller has seen it and decides what comes next. Dropping the future does not take
    /// the message back.
    pub async fn send(&self, message: Message) -> Result<Sent, SendError> {
        self.enqueue(message, false).await?.await
    }

    /// Gives a message its place in line, and waits only for room in the buffer.
    ///
    /// If the message later fails, its queue *halts*: later messages for it fail with [`SendError::Halted`] until
    /// [`Self::resume`] is called, so that none is stored past the gap.
    pub async fn submit(&self, message: Message) -> Result<Pending, SendError> {
        self.enqueue(message, true).await
    }

    /// Waits for every earlier message. Fails if a queue is halted.
    pub async fn flush(&self) -> Result<(), SendError> {
        let flushes = self.0.backlogs.iter().map(|(_, backlog)| backlog.flush());
        futures_util::future::join_all(flushes).await.into_iter().collect()
    }

    /// Lets a halted queue take messages again. Send the failed ones first, or decide to do without them.
    pub fn resume(&self, queue: QueueNumber) {
        self.0.backlogs.iter().for_each(|(_, backlog)| backlog.resume(queue));
    }

    async fn enqueue(&self, message: Message, pipelined: bool) -> Result<Pending, SendError> {
        let Shared { chooser, backlogs, id_prefix, next_id, timeout } = &*self.0;
        let deadline = Instant::now() + *timeout;
        let id = MessageId(u128::from(*id_prefix) << 64 | u128::from(next_id.fetch_add(1, Ordering::Relaxed)));
        let queue = chooser.queue(&message)?;
        let message = message.encode(id)?;
        let (answer, outcome) = oneshot::channel();
        let (_, backlog) = &backlogs[backlogs.partition_point(|(end, _)| *end <= queue)];
        backlog.push(Waiting { message, caller: Caller { queue, deadline, pipelined, answer } }).await?;
        Ok(Pending { queue, id, outcome })
    }
}

/// What was submitted is still sent, for as long as the runtime lives.
impl Drop for Shared {
    fn drop(&mut self) {
        self.backlogs.iter().for_each(|(_, backlog)| backlog.close());
    }
}

/// A submitted message. Await it for the outcome; it is sent whether you do or not.
pub struct Pending {
    queue: QueueNumber,
    id: MessageId,
    outcome: oneshot::Receiver<Result<(QueueNumber, Offset), SendError>>,
}

impl Pending {
    /// The queue that the message goes to, or its slot if the topic has slots. [`Producer::resume`] takes this.
    pub fn queue(&self) -> QueueNumber {
        self.queue
    }

    /// The message's id, by which a query can tell whether a message in doubt was stored.
    pub fn id(&self) -> MessageId {
        self.id
    }
}

impl Future for Pending {
    type Output = Result<Sent, SendError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.outcome).poll(context).map(|outcome| {
            let (queue, offset) =
                outcome.map_err(|_| SendError::InDoubt("the producer's runtime has stopped".into()))??;
            Ok(Sent { queue, offset, id: self.id })
        })
    }
}

/// Where a message is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sent {
    /// Its queue.
    pub queue: QueueNumber,
    /// Its place in that queue.
    pub offset: Offset,
    /// Its id.
    pub id: MessageId,
}

/// Why a message was not acknowledged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// The message is not stored.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No answer came in time. The message may be stored, but never behind a later one of this producer.
    #[error("the message may or may not be stored: {0}")]
    InDoubt(String),
    /// The message is not stored, because an earlier one for its queue failed.
    #[error("queue {queue} takes nothing past a send that failed")]
    Halted {
        /// What to pass to [`Producer::resume`].
        queue: QueueNumber,
        /// Why the earlier message failed.
        source: Box<SendError>,
    },
}
