//! The end of a run: everything must drain, the history must keep every promise, and the replicas must agree.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
};

use futures_util::TryStreamExt;
use orderlymq::{broker::offline, store::Store, wire::admin::Query};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    checker::{self, Answer, History, Id, Place},
    clients::persist,
    clock::{self, seconds},
    cluster::{Cluster, PRODUCERS},
    notebook::id_in,
    plan::{ORDERS, PARCELS},
    replica::Replica,
};

/// Each queue's messages, by offset.
type Queues = Vec<BTreeMap<usize, Id>>;

fn hash(value: &impl Debug) -> u64 {
    xxh3_64(format!("{value:?}").as_bytes())
}

impl Cluster {
    pub fn judge(&mut self) {
        let world = self.world.clone();
        self.until_healthy();
        world.stop_sending.cancel();
        self.until("the producers to end", seconds(30), |cluster| !cluster.sim.is_host_running(PRODUCERS));
        self.drain();
        for (topic, notebook) in [(ORDERS, &world.orders), (PARCELS, &world.parcels)] {
            let stored = self.stored(topic);
            let mut history = notebook.history.lock().clone();
            history.queues = with_expired(stored, &history);
            excuse_copies(&mut history, &world.resends.lock().unsure);
            let (sends, handlings) = (history.sends.len(), history.handlings.len());
            trace!("{topic}: {sends} sends, {handlings} handler calls, history {:x}", hash(&history));
            let mut violations = checker::check(&history);
            violations.dedup_by_key(|(fault, _)| *fault);
            assert!(violations.is_empty(), "in {topic}: {:?}", &violations[..violations.len().min(4)]);
        }
        (0..world.shards.len()).for_each(|shard| self.compare_replicas(shard));
    }

    /// A stock listener starts over after each give-up and redrive, so the limit is on each step of progress.
    fn drain(&mut self) {
        let (world, began) = (self.world.clone(), clock::now());
        let lag = || -> Option<u64> {
            let of_shard = world.shards.iter().map(|shard| {
                let (asked_at, report) = &*shard.report.lock();
                let lags = report.groups.iter().flat_map(|group| &group.queues).map(|queue| queue.lag);
                (*asked_at > began && report.groups.len() == 2).then(|| lags.sum::<u64>())
            });
            of_shard.sum()
        };
        let mut least = u64::MAX;
        while least > 0 {
            // A stock consumer that has lost its connection can take a lock's life and two heartbeats to be back.
            self.until("the groups to make progress", seconds(150), |_| lag().is_some_and(|lag| lag < least));
            least = lag().expect("it has just fallen");
        }
    }

    fn stored(&mut self, topic: &'static str) -> Queues {
        let slots = self.world.plan.slots();
        self.errand("a query", async move |client| {
            let mut stored = vec![BTreeMap::new(); slots.into()];
            for queue in persist(async || client.admin().queues(topic).await).await {
                let query = Query { topic: topic.into(), queue, ..Query::default() };
                let found: Vec<_> = persist(async || client.admin().query(query.clone()).try_collect().await).await;
                let messages =
                    found.iter().map(|found| (found.stored.offset as usize, id_in(&found.stored.message.body)));
                stored[usize::from(queue)].extend(messages);
            }
            stored
        })
    }

    fn compare_replicas(&mut self, shard: usize) {
        let world = self.world.clone();
        let replicas = world.shards[shard].wanted();
        let brokers: Vec<_> = replicas.iter().map(|replica| replica.broker().expect("it runs")).collect();
        self.until("the replicas to apply the whole log", seconds(30), |_| {
            brokers.iter().all(|broker| broker.applied_position() == brokers[0].applied_position())
        });
        for (replica, broker) in replicas.iter().zip(brokers) {
            trace!("{} has the state {:x}", replica.name, replica.check_state(&world, &broker));
            self.ask_to_stop(replica);
        }
        self.until("the replicas to stop", seconds(15), |_| replicas.iter().all(|replica| replica.is_down()));
        let mut first_copies = BTreeMap::new();
        for replica in replicas {
            for (place, copy) in read_volume(replica) {
                let first = *first_copies.entry(place).or_insert(copy);
                assert!(first == copy, "{} has another message at {place:?} than its peers", replica.name);
            }
        }
    }
}

/// Checks a stopped replica's volume as `orderly store verify` does, and gives a hash of each message that it keeps.
fn read_volume(replica: &Replica) -> Vec<((orderlymq::model::QueueId, u64), u64)> {
    let findings = offline::verify(replica.volume(), |_, _| ()).unwrap().findings;
    assert!(findings.is_empty(), "the volume of {} has {findings:?}", replica.name);
    let (store, checkpoint) = Store::open(replica.volume(), u64::MAX, &|_| Ok(false)).unwrap();
    let mut hashes = Vec::new();
    for extent in &checkpoint.queues {
        let entries = store.entries(extent.queue, extent.start..extent.end, extent.start).unwrap();
        let messages = store.messages(extent.queue, &Vec::from_iter((extent.start..).zip(entries))).unwrap();
        let hash = |stored| xxh3_64(&rmp_serde::to_vec(stored).unwrap());
        hashes.extend(messages.iter().map(|stored| ((extent.queue, stored.offset), hash(stored))));
    }
    hashes
}

/// Adds the messages that retention has taken. A handler must have seen each of them.
fn with_expired(mut queues: Queues, history: &History) -> Vec<Vec<Id>> {
    let starts: Vec<_> = queues.iter().map(|queue| queue.keys().next().copied().unwrap_or(usize::MAX)).collect();
    for handling in &history.handlings {
        let Place { queue, offset } = handling.place;
        if offset < starts[queue] {
            queues[queue].entry(offset).or_insert(handling.id);
        }
    }
    for (number, queue) in queues.iter().enumerate() {
        let missing = (0..queue.len()).find(|offset| !queue.contains_key(offset));
        assert!(missing.is_none(), "Skipped: offset {missing:?} of queue {number} is gone, and was never handled");
    }
    queues.into_iter().map(|queue| queue.into_values().collect()).collect()
}

/// Takes each further copy of an `unsure` stock send for a message of its own, from a producer of its own.
fn excuse_copies(history: &mut History, unsure: &BTreeSet<Id>) {
    let mut seen = BTreeSet::new();
    for (queue, ids) in history.queues.iter_mut().enumerate() {
        for (offset, id) in ids.iter_mut().enumerate().filter(|(_, id)| unsure.contains(id) && !seen.insert(**id)) {
            let (place, copy) = (Place { queue, offset }, Id { producer: 100 + history.sends.len() as u32, ..*id });
            let send = history.sends.iter_mut().find(|send| send.id == *id).expect("an unsure send is noted");
            let was_answered = send.answer == Answer::Stored(place);
            let answer =
                if was_answered { std::mem::replace(&mut send.answer, Answer::InDoubt) } else { Answer::InDoubt };
            let send = checker::Send { id: copy, answer, ..send.clone() };
            history.sends.push(send);
            history
                .handlings
                .iter_mut()
                .filter(|handling| handling.place == place)
                .for_each(|handling| handling.id = copy);
            *id = copy;
        }
    }
}
