//! A stock client's requests, each with what the front end makes of it.

use super::{
    super::*,
    broker::Session,
    consumer::Kind,
    reference::Delivery,
    stock::{Queue, StockClient},
    tasks::*,
};
use crate::{
    model::{Place, RefusalKind::Busy, Start},
    wire::native::GiveUp,
};

const PATIENCE: Millis = 3_000;
const LOCK_PATIENCE: Millis = 1_000;
const PULL_PATIENCE: Millis = 30_000;

pub struct Fetched {
    pub deliveries: Vec<Delivery>,
    pub next: Offset,
    pub moved: bool,
}

impl Queue {
    pub fn named(self) -> StockQueue {
        StockQueue { topic: self.topic.into(), queue: self.number }
    }
}

async fn agree(session: &Session) -> Option<bool> {
    match session.ask(|turn| turn.stock_unagreed(GROUP, session.connection.address)).await? {
        Some((member, subscriptions)) => session.agree(&member, &subscriptions).await,
        None => Some(false),
    }
}

impl StockClient {
    pub async fn route(&self, topic: &'static str) -> Option<Vec<Queue>> {
        let world = &self.net.world;
        let route =
            world.shards[fastrand::usize(..world.shards.len())].borrow().log.committed.follower.route(topic).ok()?;
        let listed = |(shard, slots): (u16, Range<u16>)| {
            slots.take(route.listed_on(shard).into()).map(move |number| Queue { topic, shard: shard.into(), number })
        };
        Some(route.placement.ranges().flat_map(listed).collect())
    }

    pub async fn heartbeat(&self) {
        for shard in 0..self.net.world.shards.len() {
            let (client_id, library, start) = (self.name.clone(), self.library, self.start);
            let subscriptions: BTreeMap<_, _> =
                self.release.topics.iter().map(|topic| ((*topic).to_owned(), self.filter.clone())).collect();
            let process = self.net.process.clone();
            let serve = async move |session: &Session| {
                let address = session.connection.address;
                let consumer = StockConsumer {
                    group: GROUP.into(),
                    client_id: client_id.clone(),
                    broadcasting: false,
                    start,
                    caller: StockCaller { address, library },
                    subscriptions: subscriptions.clone(),
                };
                let ((joined, is_member), taken) = session.turn(|turn| {
                    (turn.stock_heartbeat(consumer.clone()), turn.stock_library(GROUP, &client_id).is_some())
                })?;
                assert!(is_member || !taken.wrote, "a refused heartbeat was logged");
                process.troubled.set(process.troubled.get() || (is_member && joined.is_err()));
                trace!("{client_id} sends a heartbeat from {address}: {joined:?}");
                session.ask(|_| ()).await?;
                if matches!(joined, Err(Refusal { kind: Busy, .. })) && agree(session).await? {
                    session.ask(|turn| drop(turn.stock_reconsider(GROUP, address))).await?;
                }
                Some(())
            };
            self.net.request(shard, PATIENCE, serve).await;
        }
    }

    pub async fn peers(&self, shard: usize) -> Option<Vec<String>> {
        let serve = async |session: &Session| {
            let address = session.connection.address;
            let list =
                |turn: &mut Turn<'_>| (turn.stock_peers(GROUP, address), turn.stock_unagreed(GROUP, address).is_some());
            let (ids, unagreed) = session.ask(list).await?;
            Some(if unagreed && agree(session).await? { session.ask(list).await?.0 } else { ids })
        };
        self.net.request(shard, PATIENCE, serve).await
    }

    /// The queues are on one shard.
    pub async fn lock(&self, queues: &[Queue]) -> Option<Vec<bool>> {
        let (name, named) = (self.name.clone(), queues.iter().map(|queue| queue.named()).collect::<Vec<_>>());
        let serve = async move |session: &Session| {
            session.ask(|turn| turn.stock_lock(GROUP, &name, session.connection.address, &named)).await
        };
        let granted = self.net.request(queues[0].shard, LOCK_PATIENCE, serve).await;
        trace!("{} locks {queues:?}: {granted:?}", self.name);
        granted
    }

    pub fn unlock(&self, queue: Queue, one_way: bool) {
        trace!("{} unlocks {queue:?}", self.name);
        let name = self.name.clone();
        self.net.tell(queue.shard, async move |session: &Session| {
            session
                .ask(|turn| turn.stock_unlock(GROUP, &name, session.connection.address, one_way, &[queue.named()]))
                .await
        });
    }

    pub fn unregister(&self, shard: usize) {
        self.net.tell(shard, async |session: &Session| {
            session.ask(|turn| turn.stock_unregister(GROUP, session.connection.address)).await
        });
    }

    /// The outer `None` is a request that failed, and the inner one a group without progress.
    pub async fn progress(&self, queue: Queue) -> Option<Option<Offset>> {
        let serve = async move |session: &Session| {
            let address = session.connection.address;
            session.ask(|turn| turn.stock_progress(GROUP, &queue.named(), address).unwrap_or(Some(0))).await
        };
        let progress = self.net.request(queue.shard, PATIENCE, serve).await;
        trace!("{} asks for the progress of {queue:?}: {progress:?}", self.name);
        progress
    }

    pub async fn look_up(&self, queue: Queue, start: Start) -> Option<Offset> {
        let serve = async move |session: &Session| {
            let look = |turn: &mut Turn<'_>| {
                let Some(queue) = turn.existing_queue(&queue.named())? else { return Ok(0) };
                let offset = turn.offset_at(queue, start)?;
                turn.stock_looked_up(session.connection.address, queue, offset);
                Ok(offset)
            };
            session.ask_whole(look).await
        };
        self.net.request(queue.shard, PATIENCE, serve).await?.ok()
    }

    pub fn commit(&self, queue: Queue, offset: Offset) {
        trace!("{} commits {offset} in {queue:?}", self.name);
        let library = self.library;
        self.net.tell(queue.shard, async move |session: &Session| {
            let caller = StockCaller { address: session.connection.address, library };
            session.ask(|turn| drop(turn.stock_commit(GROUP, &queue.named(), offset, caller))).await
        });
    }

    pub async fn pull(&self, queue: Queue, offset: Offset, commit: Option<Offset>) -> Option<Fetched> {
        trace!("{} pulls {queue:?} from {offset} and commits {commit:?}", self.name);
        let (library, max_messages, wait) =
            (self.library, self.batch, if self.kind == Kind::Go { 20_000 } else { 15_000 });
        let serve = async move |session: &Session| {
            let (caller, from) = (StockCaller { address: session.connection.address, library }, queue.named());
            if let Some(commit) = commit {
                session.turn(|turn| drop(turn.stock_commit(GROUP, &from, commit, caller)))?;
            }
            let (group, max_bytes) = (GROUP.into(), u64::MAX);
            let mut pull =
                Pull { group, from, offset, max_messages, max_bytes, filter: None, lite: false, arrival: None };
            let mut attempt = |turn: &mut Turn<'_>, _| match turn.stock_pull(&mut pull, caller) {
                Ok(pulled) => {
                    let Pulled { queue, messages, next, moved, token, .. } = pulled.clone();
                    let waits = pulled.can_wait() && next < offset + SCAN_BUDGET / 2;
                    let read = |(offset, _)| Delivery::read(turn, &session.world, (queue, offset), token);
                    let fetched = Fetched { deliveries: messages.into_iter().map(read).collect(), next, moved };
                    let interests = waits.then(|| pulled.interests());
                    (pulled.into_answer().map(|_| fetched), interests)
                }
                Err(refusal) => (Err(refusal), None),
            };
            let fetched = match session.poll(wait, &mut attempt).await? {
                Err(Refusal { kind: Busy, .. }) if agree(session).await? => session.poll(wait, &mut attempt).await?,
                fetched => fetched,
            };
            let committed = session.world.shards[queue.shard].borrow().log.committed.follower.last_token;
            let token = fetched.as_ref().ok().and_then(|fetched| fetched.deliveries.first()?.token);
            assert!(token <= Some(committed), "a pull was answered under {token:?}, which is not committed");
            Some(fetched)
        };
        let fetched = self.net.request(queue.shard, PULL_PATIENCE, serve).await;
        trace!(
            "{} has pulled {queue:?} from {offset}: {:?}",
            self.name,
            fetched.as_ref().map(|fetched| fetched.as_ref().map(|it| (it.deliveries.len(), it.next, it.moved)))
        );
        fetched?.ok()
    }

    /// A `level` below 0 gives the message up. Returns whether the broker took it.
    pub async fn send_back(&self, shard: usize, delivery: &Delivery, level: i32) -> bool {
        let (place, limit) = ((delivery.queue, delivery.offset), self.retry_limit.unwrap_or(16));
        let serve = async move |session: &Session| {
            session.ask(|turn| turn.stock_send_back(GROUP, place, (level, limit), session.connection.address)).await
        };
        let taken = self.side_door.as_ref().unwrap_or(&self.net).request(shard, PATIENCE, serve).await;
        trace!("{} sends back {place:?}: {taken:?}", self.name);
        taken == Some(Ok(()))
    }

    /// How an orderly Java listener gives a message up.
    pub async fn send_to_retry(&self, queue: Queue, delivery: &Delivery, attempts: u32) -> bool {
        let Delivery { offset, token, .. } = *delivery;
        // A listener may have cleared the property that says where the message is.
        let place = token.filter(|_| !one_in(4)).map(|token| Place {
            shard: queue.shard as u16,
            queue: delivery.queue,
            offset,
            token,
        });
        let properties = delivery.message.properties.with(&[(properties::ORIGIN_TOPIC, queue.topic)]);
        let (copy, limit) = (Message { properties, failures: attempts, ..delivery.message.clone() }, self.retry_limit);
        let serve = async move |session: &Session| {
            let address = session.connection.address;
            let give_up = |turn: &mut Turn<'_>| match place {
                Some(place) => turn.stock_give_up(&GiveUp { group: GROUP.into(), place, attempts }),
                None => turn.stock_send_to_retry(GROUP, &copy, limit, address),
            };
            session.ask(give_up).await
        };
        let taken = self.net.request(queue.shard, PATIENCE, serve).await;
        trace!("{} gives up {offset} in {queue:?} with {place:?}: {taken:?}", self.name);
        taken == Some(Ok(()))
    }
}
