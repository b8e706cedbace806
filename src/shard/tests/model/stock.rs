//! A push consumer of Java 4, Java 5 or Go: its timers, its store of offsets, and how it takes and drops queues.
//!
//! The cluster's simulation runs this file and `feed.rs` too, so they take their tasks and requests from the parent module.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::{Rc, Weak},
};

use super::{Consumer, Endpoint, Kind, RETRIES, any, feed::Feed, now, one_in, sleep};
use crate::{
    model::{Language, Millis, Offset, QueueNumber, Start},
    shard::Library,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue {
    pub topic: &'static str,
    pub shard: usize,
    pub number: QueueNumber,
}

impl std::fmt::Debug for Queue {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.topic, self.number)
    }
}

pub struct StockClient {
    consumer: Rc<Consumer>,
    pub library: Library,
    /// `None` for a start by timestamp.
    pub start: Option<Start>,
    pub retry_limit: Option<u32>,
    pub batch: usize,
    /// Go hands messages back on connections of their own.
    pub side_door: Option<Endpoint>,
    pub feeds: RefCell<BTreeMap<Queue, Rc<Feed>>>,
    routes: RefCell<BTreeMap<&'static str, Vec<Queue>>>,
    pub offsets: RefCell<BTreeMap<Queue, Offset>>,
    /// The queues on which an orderly listener is running.
    pub busy: RefCell<BTreeSet<Queue>>,
    /// The feed that it made last for each queue, whether or not it still knows of it.
    latest: RefCell<BTreeMap<Queue, Weak<Feed>>>,
}

impl std::ops::Deref for StockClient {
    type Target = Consumer;

    fn deref(&self) -> &Consumer {
        &self.consumer
    }
}

impl StockClient {
    pub fn start(consumer: &Rc<Consumer>) {
        let (language, version) = match consumer.kind {
            Kind::Java4 => (Language::Java, 409),
            Kind::Java5 => (Language::Java, 479),
            _ => (Language::Go, 317),
        };
        let net = &consumer.net;
        let (feeds, routes, offsets, busy, latest) = Default::default();
        let client = Rc::new(Self {
            consumer: consumer.clone(),
            library: Library { language, version, pulls: false },
            start: any(&[Some(Start::Latest), Some(Start::Latest), Some(Start::Earliest), None]),
            retry_limit: net.world.plan.retry_limit,
            batch: any(&[2, 32]),
            side_door: (consumer.kind == Kind::Go).then(|| net.another()),
            feeds,
            routes,
            offsets,
            busy,
            latest,
        });
        net.spawn(client.clone().keep_routes());
        net.spawn(client.clone().keep_beating());
        net.spawn(client.clone().keep_balancing());
        net.spawn(client.clone().keep_committing());
        net.spawn(client.clone().leave_when_stopped());
        if client.orderly {
            net.spawn(client.clone().keep_locking());
        }
        if client.kind == Kind::Java5 {
            net.spawn(client.greet_new_connections());
        }
    }

    async fn keep_routes(self: Rc<Self>) {
        loop {
            for topic in self.release.topics.iter().copied().chain([RETRIES]) {
                self.update_route(topic).await;
            }
            sleep(30_000).await;
        }
    }

    async fn update_route(&self, topic: &'static str) {
        if let Some(queues) = self.route(topic).await {
            self.routes.borrow_mut().insert(topic, queues);
        }
    }

    async fn keep_beating(self: Rc<Self>) {
        // The first rebalance can come before the first heartbeat.
        sleep(fastrand::u64(..50)).await;
        self.heartbeat().await;
        self.net.prompted.ring();
        sleep(1_000).await;
        while !self.stopping.get() {
            self.heartbeat().await;
            sleep(30_000).await;
        }
    }

    async fn greet_new_connections(self: Rc<Self>) {
        loop {
            self.net.reconnected.wait(Millis::MAX / 2).await;
            if !self.stopping.get() {
                self.heartbeat().await;
                self.net.prompted.ring();
            }
        }
    }

    async fn keep_committing(self: Rc<Self>) {
        sleep(10_000).await;
        loop {
            self.commit_all();
            sleep(5_000).await;
        }
    }

    fn commit_all(&self) {
        self.offsets.borrow_mut().retain(|queue, _| self.feeds.borrow().contains_key(queue));
        self.offsets.borrow().iter().for_each(|(queue, offset)| self.commit(*queue, *offset));
    }

    pub fn commit_one(&self, queue: Queue) {
        if self.kind == Kind::Go {
            self.offsets.borrow_mut().retain(|other, _| *other == queue);
        }
        self.offsets.borrow().get(&queue).into_iter().for_each(|offset| self.commit(queue, *offset));
    }

    pub fn raise_offset(&self, queue: Queue, to: Offset) {
        self.offsets.borrow_mut().entry(queue).and_modify(|offset| *offset = to.max(*offset)).or_insert(to);
    }

    async fn keep_locking(self: Rc<Self>) {
        sleep(1_000).await;
        loop {
            for shard in 0..self.net.world.plan.shards {
                let queues: Vec<_> = self.feeds.borrow().keys().copied().filter(|queue| queue.shard == shard).collect();
                if queues.is_empty() || self.stopping.get() {
                    continue;
                }
                let granted = self.lock(&queues).await.unwrap_or_default();
                for (queue, granted) in queues.iter().zip(granted) {
                    match self.feeds.borrow().get(queue) {
                        // Go neither moves its clock here nor notices a refusal.
                        Some(feed) if self.kind == Kind::Go => feed.locked.set(feed.locked.get() || granted),
                        Some(feed) if granted => feed.note_lock(),
                        Some(feed) => feed.locked.set(false),
                        None => {}
                    }
                }
            }
            sleep(20_000).await;
        }
    }

    pub async fn lock_one(&self, queue: Queue) -> bool {
        let granted = !self.stopping.get() && self.lock(&[queue]).await == Some(vec![true]);
        self.feeds.borrow().get(&queue).filter(|_| granted).into_iter().for_each(|feed| feed.note_lock());
        granted
    }

    async fn leave_when_stopped(self: Rc<Self>) {
        self.stop.wait(Millis::MAX / 2).await;
        for (queue, feed) in &*self.feeds.borrow() {
            feed.dropped.set(true);
            if self.orderly {
                self.unlock(*queue, false);
            }
        }
        self.commit_all();
        (0..self.net.world.plan.shards).filter(|_| self.kind != Kind::Go).for_each(|shard| self.unregister(shard));
    }

    async fn keep_balancing(self: Rc<Self>) {
        let mut topics: Vec<_> = self.release.topics.iter().copied().chain([RETRIES]).collect();
        fastrand::shuffle(&mut topics);
        let mut balanced = !one_in(4);
        loop {
            self.net.prompted.wait(if balanced { 20_000 } else { 1_000 }).await;
            balanced = true;
            if self.kind == Kind::Go {
                fastrand::shuffle(&mut topics);
            }
            for topic in &topics {
                balanced &= self.stopping.get() || self.balance(topic).await || self.kind != Kind::Java5;
            }
        }
    }

    /// Returns whether it has exactly its share of the topic.
    async fn balance(self: &Rc<Self>, topic: &'static str) -> bool {
        let plan = &self.net.world.plan;
        let Some(mut peers) = self.peers(any(&plan.shards_of(topic))).await else { return true };
        peers.sort_unstable();
        if !self.routes.borrow().contains_key(topic) {
            self.update_route(topic).await;
        }
        let queues = self.routes.borrow().get(topic).cloned().unwrap_or_default();
        let share = peers.iter().position(|peer| *peer == self.name).map_or(&[][..], |rank| {
            let edge = |rank: usize| rank * (queues.len() / peers.len()) + rank.min(queues.len() % peers.len());
            &queues[edge(rank)..edge(rank + 1)]
        });
        trace!("{} has the share {share:?} of {topic} among {peers:?}", self.name);
        let is_lost = |feed: &&Rc<Feed>| {
            feed.queue.topic == topic && (!share.contains(&feed.queue) || feed.pulled_at.get() + 120_000 < now())
        };
        let lost: Vec<_> = self.feeds.borrow().values().filter(is_lost).cloned().collect();
        let mut changed = false;
        for feed in lost {
            feed.dropped.set(true);
            if self.let_go(&feed).await {
                changed |= self.feeds.borrow_mut().remove(&feed.queue).is_some();
            }
        }
        for queue in share {
            if !self.feeds.borrow().contains_key(queue) {
                changed |= self.take(*queue).await.is_some();
            }
        }
        if changed && !self.stopping.get() {
            self.heartbeat().await;
        }
        let feeds = self.feeds.borrow();
        feeds.values().filter(|feed| feed.queue.topic == topic && !feed.dropped.get()).map(|feed| &feed.queue).eq(share)
    }

    /// Returns false if a running listener has kept it from doing so.
    pub async fn let_go(self: &Rc<Self>, feed: &Feed) -> bool {
        let queue = feed.queue;
        trace!("{} drops {queue:?}", self.name);
        self.commit_one(queue);
        let unlocks = self.orderly && self.kind != Kind::Go;
        if !unlocks || self.kind == Kind::Java4 {
            self.offsets.borrow_mut().remove(&queue);
        }
        if !unlocks {
            return true;
        }
        let forces = self.kind == Kind::Java5 && feed.locked_at.get() + 20_000 < now();
        let deadline = now() + if self.kind == Kind::Java5 { 500 } else { 1_000 };
        while feed.listening.get() && !forces {
            if now() >= deadline {
                return false;
            }
            sleep(100).await;
        }
        if self.kind == Kind::Java5 {
            self.commit_one(queue);
            self.offsets.borrow_mut().remove(&queue);
            feed.locked.set(false);
        }
        if self.kind == Kind::Java4 && !feed.cache.borrow().is_empty() {
            let client = self.clone();
            self.net.spawn(async move {
                sleep(20_000).await;
                client.unlock(queue, true);
            });
        } else {
            self.unlock(queue, true);
        }
        true
    }

    async fn take(self: &Rc<Self>, queue: Queue) -> Option<()> {
        if self.orderly && !self.lock_one(queue).await {
            return None;
        }
        self.offsets.borrow_mut().remove(&queue);
        let feed = Rc::new(Feed::new(queue, self.kind != Kind::Go));
        let offset = self.starting_offset(queue).await.filter(|_| !self.stopping.get())?;
        let earlier = self.latest.borrow_mut().insert(queue, Rc::downgrade(&feed)).and_then(|feed| feed.upgrade());
        assert!(earlier.is_none_or(|feed| feed.dropped.get()), "{} runs two loops on {queue:?}", self.name);
        self.feeds.borrow_mut().insert(queue, feed.clone());
        feed.start(self, offset);
        Some(())
    }

    pub async fn starting_offset(&self, queue: Queue) -> Option<Offset> {
        match (self.progress(queue).await?, self.start) {
            (Some(offset), _) => {
                if self.kind != Kind::Go {
                    self.offsets.borrow_mut().remove(&queue);
                }
                self.raise_offset(queue, offset);
                Some(offset)
            }
            (None, Some(Start::Earliest)) => Some(0),
            // The timestamp is from before the first send.
            (None, start) => self.look_up(queue, start.unwrap_or(Start::Time(0))).await,
        }
    }
}
