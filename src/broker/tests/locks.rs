//! No thread waits for the disk while it holds a lock that Raft or the requests need.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use super::{cluster::until, lone_leader};
use crate::{
    broker::Leadership,
    model::{Message, QueueId, TopicConfig, TopicId},
    store::{Disk, simulated::SimulatedDisk},
    wire::admin::{DeclareTopic, DeleteTopic},
};

fn take_each_lock(leadership: &Leadership) {
    let broker = &leadership.broker;
    let (store, machine) = (&broker.store, &broker.machine);
    drop(leadership.core.lock());
    drop(machine.resends.lock());
    drop(machine.applied());
    broker.room_now();
    _ = (machine.published(), broker.identity(), store.take_damage());
    _ = (store.log.end(), store.index.end(QueueId { topic: TopicId(1), number: 0 }));
}

#[tokio::test]
async fn appends_checkpoints_and_compactions_hold_none_during_a_write_or_a_sync() {
    let disk = SimulatedDisk::new(1);
    let leadership = lone_leader(&disk).await;

    let stalls = Arc::new(AtomicU64::new(0));
    let (watched, seen) = (leadership.clone(), stalls.clone());
    let check: Arc<dyn Fn() + Send + Sync> = Arc::new(move || {
        let (watched, (done, taken)) = (watched.clone(), mpsc::channel());
        std::thread::spawn(move || {
            take_each_lock(&watched);
            done.send(())
        });
        if seen.load(Relaxed) == 0 && taken.recv_timeout(Duration::from_secs(20)).is_err() {
            seen.fetch_add(1, Relaxed);
        }
    });
    disk.faults(|faults| (faults.before_sync, faults.before_write) = (Some(check.clone()), Some(check)));

    let sends = [("kept", 10), ("deleted", 10_000)];
    for (topic, _) in sends {
        let declare = DeclareTopic { config: TopicConfig::new(topic, 1), replacing: None };
        leadership.ask(|turn| turn.declare_topic(declare)).await.unwrap();
    }
    for (topic, size) in sends.into_iter().cycle().take(40) {
        let messages = [(0, Message { body: vec![7; size].into(), ..Message::default() })];
        leadership.ask(|turn| turn.send(topic, None, &messages)).await.unwrap();
    }
    leadership.ask(|turn| turn.delete_topic(DeleteTopic { name: "deleted".into(), owner: None })).await.unwrap();
    let has_pack = || disk.list("log").unwrap().iter().any(|name| name.ends_with(".pack")).then_some(());
    until("a compaction", has_pack).await;
    leadership.broker.stop().await.unwrap();
    disk.faults(|faults| (faults.before_sync, faults.before_write) = (None, None));
    assert_eq!(stalls.load(Relaxed), 0);
}
