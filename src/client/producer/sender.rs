//! Carries one shard's messages to its leader, as numbered batches that are safe to resend.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesOrdered};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    SendError,
    backlog::{Backlog, Caller},
};
use crate::{
    client::{CallError, Client},
    model::{KeyHash, Offset, QueueNumber, RefusalKind, ShardNumber, limits, random_id},
    wire::native::{Route, Send, SendNumber},
};

/// With this many batches unanswered, messages gather until one is answered or they fill a batch.
const EAGER_BATCHES: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub struct ShardSender {
    client: Client,
    topic: String,
    placed_by: (QueueNumber, KeyHash),
    shard: ShardNumber,
    backlog: Arc<Backlog>,
    /// The number of the next batch.
    number: SendNumber,
    unanswered: VecDeque<Batch>,
}

struct Batch {
    request: Send,
    callers: Vec<Caller>,
    /// Whether a copy went unanswered, so that a refusal of the next copy proves nothing.
    in_doubt: bool,
}

impl ShardSender {
    pub fn new(client: Client, topic: String, route: &Route, shard: ShardNumber, backlog: Arc<Backlog>) -> Self {
        let number = SendNumber { producer: random_id(), epoch: 0, sequence: 0, confirmed: 0 };
        Self { client, topic, placed_by: route.placed_by(), shard, backlog, number, unanswered: VecDeque::new() }
    }

    pub async fn run(mut self) {
        while !self.is_finished() {
            let Some(deadline) = self.deadline() else {
                self.backlog.changed().await;
                continue;
            };
            let Err(error) = self.converse(deadline).await else { return };
            let passing = match &error {
                CallError::Refused(refusal) => matches!(refusal.kind, RefusalKind::Busy | RefusalKind::OutOfSequence),
                CallError::Unreachable(_) => {
                    self.unanswered.iter_mut().for_each(|batch| batch.in_doubt = true);
                    true
                }
            };
            if passing && self.deadline().is_none_or(|deadline| Instant::now() + RETRY_PAUSE < deadline) {
                tracing::debug!(topic = self.topic, shard = self.shard, %error, "sending again");
                sleep(RETRY_PAUSE).await;
            } else {
                self.give_up(error);
            }
        }
    }

    fn is_finished(&self) -> bool {
        self.unanswered.is_empty() && self.backlog.is_finished()
    }

    /// When the oldest message is out of time.
    fn deadline(&self) -> Option<Instant> {
        self.unanswered.front().map(|batch| batch.callers[0].deadline).or_else(|| self.backlog.oldest_deadline())
    }

    /// Sends over one connection, beginning with what is unanswered, until something fails or all is done.
    async fn converse(&mut self, deadline: Instant) -> Result<(), CallError> {
        let link = self.client.cluster.link(self.shard, deadline.saturating_duration_since(Instant::now())).await?;
        let connection = link.connection(deadline).await?;
        let mut replies = FuturesOrdered::new();
        for Batch { request, .. } in &mut self.unanswered {
            request.number = request.number.map(|number| SendNumber { confirmed: self.number.confirmed, ..number });
            replies.push_back(connection.request(request));
        }
        // The timer is set again only when it fires, which is cheaper than resetting it for every batch.
        let mut alarm = pin!(sleep_until(deadline));
        while !self.is_finished() {
            if connection.is_closed() && replies.is_empty() {
                return Err(CallError::Unreachable("the connection closed".into()));
            }
            while let Some(request) = self.next_batch() {
                replies.push_back(connection.request(request));
            }
            tokio::select! {
                biased;
                Some(reply) = replies.next() => self.acknowledge(reply?),
                () = self.backlog.changed() => {}
                () = &mut alarm, if !replies.is_empty() => match self.deadline() {
                    Some(deadline) if deadline > Instant::now() => alarm.as_mut().reset(deadline),
                    _ => return Err(CallError::Unreachable("no answer in time; the shard may have no leader".into())),
                },
            }
        }
        Ok(())
    }

    fn next_batch(&mut self) -> Option<&Send> {
        if self.unanswered.len() >= limits::UNCONFIRMED_SENDS {
            return None;
        }
        let (messages, callers) = self.backlog.take_batch(self.unanswered.len() >= EAGER_BATCHES)?;
        let request =
            Send { topic: self.topic.clone(), placed_by: self.placed_by, number: Some(self.number), messages };
        self.number.sequence += 1;
        self.unanswered.push_back(Batch { request, callers, in_doubt: false });
        self.unanswered.back().map(|batch| &batch.request)
    }

    fn acknowledge(&mut self, reply: Vec<Offset>) {
        let batch = self.unanswered.pop_front().expect("each reply has its batch");
        self.number.confirmed += 1;
        batch.callers.into_iter().zip(batch.request.places(&reply)).for_each(|(caller, place)| caller.tell(Ok(place)));
        self.backlog.free(&batch.request.messages);
    }

    /// Fails every numbered batch, since the broker stores none past a gap, and begins a new numbering.
    fn give_up(&mut self, error: CallError) {
        let error = match error {
            CallError::Refused(refusal) if !self.unanswered.iter().any(|batch| batch.in_doubt) => refusal.into(),
            error => SendError::InDoubt(error.to_string()),
        };
        if self.unanswered.is_empty() && matches!(error, SendError::Refused(_)) {
            // The connection itself was refused. That is the answer to the oldest messages.
            self.next_batch();
        }
        let callers = self.unanswered.iter_mut().flat_map(|batch| batch.callers.drain(..)).collect();
        self.backlog.fail(callers, &error, Instant::now() + RETRY_PAUSE);
        self.unanswered.drain(..).for_each(|batch| self.backlog.free(&batch.request.messages));
        self.number = SendNumber { epoch: self.number.epoch + 1, sequence: 0, confirmed: 0, ..self.number };
    }
}
