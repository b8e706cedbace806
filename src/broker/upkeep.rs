//! A replica's own chores: checkpoints, watching the disk, freeing space and mending damage.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Broker, Error, Flush, Thread,
    peer::{AskGoodCopies, PeerLink},
    reclaim::Reclaimer,
};
use crate::{
    model::limits::MIB,
    shard::DiskRoom,
    store::{self, Damage, Space},
};

/// A checkpoint follows this many segments of log, or this time, which bounds the work of recovery.
const CHECKPOINT_SEGMENTS: u64 = 4;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// With peers, this much log stays above the purge point, so that a short absence needs no copy.
const TRAILING_SEGMENTS: u64 = 2;
const TRAILING_ENTRIES: u64 = 500_000;

/// Sends are refused when less than this is free. The broker's own copies may take half of the rest, and the other
/// half is for progress, checkpoints and compaction.
fn watermark(space: Space, segment_bytes: u64) -> u64 {
    (space.total / 20).min(4096 * MIB as u64).max(6 * segment_bytes)
}

impl Broker {
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        let mut marked_at = 0;
        self.every(Duration::from_millis(200), move |broker| {
            if broker.config.flush == Flush::Async {
                broker.store.log.sync()?;
            }
            let end = broker.store.log.end();
            if std::mem::replace(&mut marked_at, end) == end { broker.store.log.mark() } else { Ok(()) }
        });
        self.every(Duration::from_millis(200), |broker| broker.node.save_win());
        self.every(Duration::from_millis(50), |broker| {
            let roomy = broker.measure_room()?.sends > 2 * broker.store.log.segment_bytes();
            if roomy {
                broker.store.keep_reserve().and_then(|()| broker.store.log.prepare_spare())
            } else {
                broker.store.log.drop_spare()
            }
        });
        self.every(Duration::from_millis(100), |broker| {
            if broker.store.index.is_heavy() { broker.store.index.write_out() } else { Ok(()) }
        });
        self.spawn(self.clone().take_checkpoints());
        let mut reclaimer = Reclaimer::default();
        self.every(Duration::from_secs(1), move |broker| {
            reclaimer.step(&broker.machine, broker.last_room().sends == 0, &|| !broker.stopping.is_cancelled())
        });
        self.every(Duration::from_secs(10), |broker| {
            broker.store.close_idle();
            Ok(())
        });
        self.spawn(self.clone().purge_raft_log());
        self.spawn(self.clone().repair_damage());
    }

    /// Runs a blocking chore again and again.
    fn every(self: &Arc<Self>, pause: Duration, mut chore: impl FnMut(&Self) -> store::Result<()> + Send + 'static) {
        let broker = self.clone();
        self.spawn(async move {
            let mut failures = Failures::default();
            loop {
                tokio::time::sleep(pause).await;
                let result;
                (result, chore) = broker.blocking(move |broker| (chore(broker), chore)).await;
                failures.note(result)?;
            }
        });
    }

    /// The work is tracked, so that a stop waits for it once it has begun.
    async fn blocking<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let (broker, done) = (self.clone(), self.tasks.token());
        let work = move || {
            let result = work(&broker);
            drop((broker, done));
            result
        };
        self.host.blocking(work).await
    }

    async fn take_checkpoints(self: Arc<Self>) -> Result<(), Error> {
        let (mut ended, mut took, mut failures) = (Instant::now(), Duration::ZERO, Failures::default());
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let behind = self.machine.applied().position.saturating_sub(self.machine.published().position);
            let segments = behind / self.store.log.segment_bytes();
            // With thousands of queues a checkpoint is slow, and then it must not take up most of the time.
            let rested = ended.elapsed() > took * 8;
            let due = segments >= CHECKPOINT_SEGMENTS || (behind > 0 && ended.elapsed() > CHECKPOINT_INTERVAL);
            if ((due && rested) || segments >= 4 * CHECKPOINT_SEGMENTS)
                && let Some(applied) = self.machine.unpublished()
            {
                let began = Instant::now();
                let draft = self.host.run_on(Thread::LowPriority, || applied.into_draft()).await;
                failures.note(self.blocking(|broker| broker.machine.publish(draft)).await)?;
                (ended, took) = (Instant::now(), began.elapsed());
            }
        }
    }

    pub(super) fn measure_room(&self) -> store::Result<DiskRoom> {
        let (space, segment) = (self.store.space()?, self.store.log.segment_bytes());
        let (watermark, mut room) = (watermark(space, segment), self.room.lock());
        let (sends, was_full) = (space.free.saturating_sub(watermark), room.sends == 0);
        // Once refused, sends resume only with some room to spare, so that they do not flap.
        let sends = if sends < if was_full { segment } else { segment / 2 } { 0 } else { sends };
        if (sends == 0) != was_full {
            tracing::warn!(
                free_bytes = space.free,
                "{}",
                if was_full { "the disk has room again" } else { "the disk is nearly full; refusing sends" }
            );
        }
        *room = DiskRoom { sends, copies: space.free.saturating_sub(watermark / 2) };
        Ok(*room)
    }

    /// The room by a new measurement, or else by the last.
    pub(super) fn room_now(&self) -> DiskRoom {
        self.measure_room().unwrap_or_else(|_| self.last_room())
    }

    /// Returns a copy, so that a long compaction does not hold the lock that every tick needs.
    fn last_room(&self) -> DiskRoom {
        *self.room.lock()
    }

    /// Tells Raft of new checkpoints, and lets it forget the entries that no follower is likely to need.
    async fn purge_raft_log(self: Arc<Self>) -> Result<(), Error> {
        let (mut told, mut wanted, log) = (self.machine.published().last, None, &self.store.log);
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let alone = self.raft.voter_ids().chain(self.raft.learner_ids()).eq([self.identity().id]);
            self.alone.store(alone, Relaxed);
            let Some(last) = self.machine.published().last else { continue };
            let stopped = |fatal: openraft::errors::Fatal<_>| Error::Raft(fatal.to_string());
            if told.replace(last) != Some(last) {
                self.raft.trigger().snapshot().await.map_err(stopped)?;
            }

            let kept_from = log.index_before_end(TRAILING_SEGMENTS * log.segment_bytes(), TRAILING_ENTRIES);
            let through =
                if alone { Some(last.index) } else { kept_from.checked_sub(1).map(|index| index.min(last.index)) };
            // Raft purges nothing while a follower is short of the goal, so a goal that kept moving would never be met.
            let purged = log.bounds().0.map(|id| id.index);
            wanted = if wanted > purged { wanted } else { through };
            if let Some(through) = wanted.filter(|_| wanted > purged && !self.transfers.is_sending()) {
                self.raft.trigger().purge_log(through).await.map_err(stopped)?;
            }
        }
    }

    async fn repair_damage(self: Arc<Self>) -> Result<(), Error> {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            for damage in self.store.take_damage() {
                let store = self.store.clone();
                let mended = match damage.clone() {
                    Damage::Index(queue, offset) => {
                        self.host
                            .blocking(move || {
                                store
                                    .rebuild_index(&[(queue, offset..store.index.end(queue))])
                                    .map(|()| store.index.get(queue, offset).is_some())
                            })
                            .await
                    }
                    Damage::Log(range) => {
                        let copies = self.good_copies(range).await;
                        self.host.blocking(move || store.heal(&copies).map(|()| !copies.is_empty())).await
                    }
                };
                match mended {
                    Ok(true) => tracing::warn!(?damage, "mended damaged data"),
                    Err(error @ store::Error::SyncFailed(_)) => return Err(error.into()),
                    failed => {
                        tracing::error!(
                            ?damage,
                            ?failed,
                            "stored data is damaged, and no good copy was found; run `orderly store verify`"
                        );
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        }
    }

    async fn good_copies(&self, range: std::ops::Range<u64>) -> Vec<store::Extent> {
        let (mut copies, Some(peers)) = (Vec::new(), &self.config.peers) else { return Vec::new() };

        for ordinal in (0..self.applied(|state| state.replicas)).filter(|ordinal| *ordinal != peers.ordinal) {
            let mut link = PeerLink::new(peers.clone(), self.node.clone(), ordinal, None);
            copies
                .extend(link.request(&AskGoodCopies(range.clone()), Duration::from_secs(5)).await.unwrap_or_default());
        }
        copies
    }
}

/// A chore's last failure, so that one that lasts is logged once.
#[derive(Default)]
struct Failures(String);

impl Failures {
    /// Only a failed sync is fatal.
    fn note(&mut self, result: store::Result<()>) -> Result<(), Error> {
        match result {
            Err(error @ store::Error::SyncFailed(_)) => return Err(error.into()),
            Err(error) if error.to_string() != self.0 => {
                tracing::warn!(%error, "upkeep must wait");
                self.0 = error.to_string();
            }
            _ => {}
        }
        Ok(())
    }
}
