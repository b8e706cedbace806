//! Sends each admin request to the shards that it concerns, and joins their answers.

use futures_util::{Stream, TryStreamExt, future::join_all, stream};

use super::{CallError, Client};
use crate::{
    model::{
        GroupConfig, Offset, QueueNumber, Refusal, RefusalKind, ShardNumber, SlotNumber, Start, TopicConfig,
        names::quoted,
    },
    wire::{
        Request,
        admin::{
            Balance, DeadLetter, DeclareGroup, DeclareTopic, DeleteGroup, DeleteTopic, Describe, Found,
            ListDeadLetters, Moved, MovedSlot, Page, Query, Reset, Resize, Resolution, ResolveDeadLetters, Skip,
        },
        native::{FindGroup, Route},
        report::Report,
    },
};

/// Inspects and changes topics and groups, on all shards. A call that fails part of the way is safe to repeat.
///
/// A topic or group that a resource declared belongs to that resource, and is changed through it.
///
/// ```no_run
/// use orderlymq::{client::Client, model::TopicConfig, wire::admin::Resolution};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let admin = Client::new("127.0.0.1:9876").admin();
/// admin.declare_topic(TopicConfig::new("orders", 8)).await?;
/// admin.resolve_dead_letters("billing", Some("order-1"), Resolution::Redrive).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin {
    client: Client,
}

impl Admin {
    pub(super) fn new(client: Client) -> Self {
        Self { client }
    }

    /// Creates a topic, or changes what may change of one.
    pub async fn declare_topic(&self, config: TopicConfig) -> Result<(), CallError> {
        config.check()?;
        // A shard that tells clients of a route must not be ahead of those that hold its queues.
        let mut shards: Vec<_> = config.placement.ranges().map(|(shard, _)| shard).collect();
        shards.extend(self.shards().await?.filter(|shard| config.placement.on(*shard).is_empty()));
        let request = DeclareTopic { config, replacing: None };
        for shard in shards {
            self.ask(shard, &request).await?;
        }
        Ok(())
    }

    /// Moves slots off the queues that lately got far more sends than the others, within each of the topic's shards.
    pub async fn balance(&self, topic: &str) -> Result<Vec<MovedSlot>, CallError> {
        let mut moved = Vec::new();
        for (shard, _) in self.route(topic).await?.placement.ranges() {
            moved.extend(self.ask(shard, &Balance { topic: topic.into() }).await?);
        }
        Ok(moved)
    }

    /// The numbers of all queues that a topic has had, retired ones included.
    pub async fn queues(&self, topic: &str) -> Result<Vec<QueueNumber>, CallError> {
        let Route { placement, listed, .. } = self.route(topic).await?;
        if listed.is_none() {
            return Ok((0..placement.slots()).collect());
        }
        let (request, mut queues) =
            (Describe { topics: Some(vec![topic.into()]), groups: Some(Vec::new()) }, Vec::new());
        for (shard, _) in placement.ranges() {
            let topics = self.ask(shard, &request).await?.topics;
            queues.extend(topics.into_iter().flat_map(|topic| topic.queues).map(|queue| queue.queue));
        }
        Ok(queues)
    }

    /// Deletes a topic and its messages.
    pub async fn delete_topic(&self, name: &str) -> Result<(), CallError> {
        self.ask_all(&DeleteTopic { name: name.into(), owner: None }).await?.into_iter().collect()
    }

    /// Creates or changes a group.
    pub async fn declare_group(&self, config: GroupConfig) -> Result<(), CallError> {
        self.ask_all(&DeclareGroup { config, replacing: None }).await?.into_iter().collect()
    }

    /// Deletes a group with its progress and dead letters.
    pub async fn delete_group(&self, name: &str) -> Result<(), CallError> {
        self.ask_all(&DeleteGroup { name: name.into(), owner: None }).await?.into_iter().collect()
    }

    /// Where a topic's queues are.
    pub async fn route(&self, topic: &str) -> Result<Route, CallError> {
        self.client.cluster.route(topic, self.client.timeout).await
    }

    /// Each shard's report, in order of shard.
    pub async fn describe(&self, request: &Describe) -> Result<Vec<Report>, CallError> {
        let Client { cluster, timeout } = &self.client;
        let describe = async |shard| cluster.link(shard, *timeout).await?.describe(request, *timeout).await;
        join_all(self.shards().await?.map(describe)).await.into_iter().collect()
    }

    /// Moves a group's progress, also while its members run.
    pub async fn reset(&self, request: &Reset) -> Result<Vec<Moved>, CallError> {
        if let (Some(topic), Some(queue)) = (&request.topic, request.queue) {
            return self.ask(self.shard_of(topic, queue).await?, request).await;
        }
        let answers = join_all(self.shards().await?.map(|shard| self.reset_on(shard, request))).await;
        Ok(of_group(answers)?.into_iter().flat_map(|(_, moved)| moved).collect())
    }

    /// A shard refuses to reset very many queues at once, and is then asked for one topic after another.
    async fn reset_on(&self, shard: ShardNumber, request: &Reset) -> Result<Vec<Moved>, CallError> {
        let is_whole = request.topic.is_none() && !matches!(request.to, Start::Offset(_));
        match self.ask(shard, request).await {
            Err(CallError::Refused(refusal)) if is_whole && refusal.kind == RefusalKind::Invalid => {}
            answer => return answer,
        }
        let mut moves = Vec::new();
        for topic in self.ask(shard, &FindGroup { group: request.group.clone() }).await?.topics {
            let moved = self.ask(shard, &Reset { topic: Some(topic.clone()), ..request.clone() }).await;
            moves.extend(moved.map_err(|mut error| {
                let (CallError::Refused(Refusal { text, .. }) | CallError::Unreachable(text)) = &mut error;
                *text = format!(
                    "on shard {shard} the reset stopped at topic {topic}, so the topics that the group lists before \
                     it are reset, and those after it are not: {text}"
                );
                error
            })?);
        }
        Ok(moves)
    }

    /// Dead-letters a message that holds up its queue or key.
    pub async fn skip(&self, request: &Skip) -> Result<DeadLetter, CallError> {
        self.ask(self.shard_of(&request.topic, request.queue).await?, request).await
    }

    /// A group's dead letters, oldest first within each shard. The key `""` selects messages without one.
    pub fn dead_letters(&self, group: &str, key: Option<&str>) -> impl Stream<Item = Result<DeadLetter, CallError>> {
        let request = ListDeadLetters { group: group.into(), key: key.map(Into::into), from: 0 };
        let listing = async move {
            let firsts = of_group(self.ask_all(&request).await?)?;
            let listings = firsts.into_iter().map(move |(shard, first)| {
                let request = request.clone();
                Ok::<_, CallError>(self.pages(shard, first, move |from| ListDeadLetters { from, ..request.clone() }))
            });
            Ok::<_, CallError>(stream::iter(listings).try_flatten())
        };
        stream::once(listing).try_flatten()
    }

    /// Redrives or discards the dead letters of one key, or all of them. Returns how many there were.
    pub async fn resolve_dead_letters(
        &self,
        group: &str,
        key: Option<&str>,
        resolution: Resolution,
    ) -> Result<u64, CallError> {
        self.resolve(ResolveDeadLetters {
            group: group.into(),
            key: key.map(Into::into),
            slot: None,
            resolution,
            rest: None,
        })
        .await
    }

    /// Redrives or discards the dead letters that have no key and came from one slot. Returns how many there were.
    pub async fn resolve_slot(&self, group: &str, slot: SlotNumber, resolution: Resolution) -> Result<u64, CallError> {
        let (key, slot) = (Some(String::new()), Some(slot));
        self.resolve(ResolveDeadLetters { group: group.into(), key, slot, resolution, rest: None }).await
    }

    async fn resolve(&self, mut request: ResolveDeadLetters) -> Result<u64, CallError> {
        let mut count = 0;
        for (shard, mut resolved) in of_group(self.ask_all(&request).await?)? {
            count += resolved.count;
            while resolved.rest.is_some() {
                request.rest = resolved.rest;
                resolved = self.ask(shard, &request).await?;
                count += resolved.count;
            }
        }
        Ok(count)
    }

    /// The messages of one queue that match, in order.
    pub fn query(&self, query: Query) -> impl Stream<Item = Result<Found, CallError>> {
        let search = async move {
            let shard = self.shard_of(&query.topic, query.queue).await?;
            let start = Page { items: Vec::new(), next: Some(query.from) };
            Ok::<_, CallError>(self.pages(shard, start, move |from| Query { from, ..query.clone() }))
        };
        stream::once(search).try_flatten()
    }

    /// Sets how many replicas a shard should have. [`Self::describe`] shows how far it has got.
    pub async fn resize(&self, shard: ShardNumber, replicas: u8) -> Result<(), CallError> {
        self.ask(shard, &Resize { replicas }).await
    }

    async fn shards(&self) -> Result<std::ops::Range<ShardNumber>, CallError> {
        Ok(0..self.client.cluster.shards(self.client.timeout).await?.len() as ShardNumber)
    }

    async fn shard_of(&self, topic: &str, queue: QueueNumber) -> Result<ShardNumber, CallError> {
        let placement = self.route(topic).await?.placement;
        let last = placement.slots().saturating_sub(1);
        let missing = || Refusal::invalid(format!("topic {} has no queue {queue}; use 0 to {last}", quoted(topic)));
        Ok(placement.shard_of(queue).ok_or_else(missing)?)
    }

    async fn ask<R: Request>(&self, shard: ShardNumber, request: &R) -> Result<R::Reply, CallError> {
        let Client { cluster, timeout } = &self.client;
        cluster.link(shard, *timeout).await?.request(request, *timeout).await
    }

    async fn ask_all<R: Request>(&self, request: &R) -> Result<Vec<Result<R::Reply, CallError>>, CallError> {
        Ok(join_all(self.shards().await?.map(|shard| self.ask(shard, request))).await)
    }

    /// The items of `first` and of every page after it.
    fn pages<T, R: Request<Reply = Page<T>>>(
        &self,
        shard: ShardNumber,
        first: Page<T>,
        request: impl Fn(Offset) -> R,
    ) -> impl Stream<Item = Result<T, CallError>> {
        stream::try_unfold((first.items.into_iter(), first.next, request), move |state| async move {
            let (mut items, mut next, request) = state;
            loop {
                if let Some(item) = items.next() {
                    return Ok(Some((item, (items, next, request))));
                }
                let Some(from) = next else { return Ok(None) };
                let page = self.ask(shard, &request(from)).await?;
                (items, next) = (page.items.into_iter(), page.next);
            }
        })
    }
}

/// The answers of the shards that know a group. One that was made on first use is only on those of its topics.
fn of_group<T>(answers: Vec<Result<T, CallError>>) -> Result<Vec<(ShardNumber, T)>, CallError> {
    let unknown = |answer: &Result<T, CallError>| match answer {
        Err(CallError::Refused(refusal)) => refusal.kind == RefusalKind::NoGroup,
        _ => false,
    };
    let known_nowhere = answers.iter().all(unknown);
    let kept = (0..).zip(answers).filter(|(_, answer)| known_nowhere || !unknown(answer));
    kept.map(|(shard, answer)| Ok((shard, answer?))).collect()
}
