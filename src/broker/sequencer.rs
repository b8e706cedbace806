//! Feeding the leader's decisions to Raft, in order, and releasing their answers as they commit.
//!
//! Each proposal names the entry that must come before it, so a decision is never appended without those that it
//! rests on. That holds only while nothing else appends, so membership changes pass through here too.

use std::time::Duration;

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesOrdered};
use openraft::{ChangeMembers, errors::ClientWriteError, impls::ProgressResponder, raft::WriteOption};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, MissedTickBehavior},
};

use super::{
    Leadership,
    lost_time::LostTime,
    raft::{LEADER_LEASE, LogId, NodeId, Ordinal, Records, Types},
};
use crate::{model::limits::KIB, shard::Interest};

const TICK: Duration = Duration::from_millis(50);
/// Entries with Raft at one time.
const IN_FLIGHT: usize = 8;
/// An entry is proposed once it has this many bytes for each entry in flight. So the first never waits, and further
/// ones are large enough to be worth a sync of their own.
const OVERLAP_BYTES: usize = 16 * KIB;
/// A membership change commits two entries, each after the syncs of a disk that may be slow.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(30);

/// Work that may begin only when no entry is in flight.
pub(super) enum Job {
    Change(ChangeMembers<NodeId, Ordinal>, oneshot::Sender<()>),
    HandOver(NodeId),
}

impl Leadership {
    /// Returns when the leadership must end, with the successor to hand over to or else the cause.
    pub(super) async fn sequence(&self, mut last: LogId, mut jobs: mpsc::Receiver<Job>) -> Result<NodeId, String> {
        let raft = &self.broker.raft;
        let (mut in_flight, mut job) = (FuturesOrdered::new(), None);
        loop {
            let wanted = in_flight.len() < IN_FLIGHT && !matches!(job, Some(Job::Change(..)));
            let payload = if wanted { self.core.lock().batches.propose(in_flight.len() * OVERLAP_BYTES) } else { None };
            if let Some(payload) = payload {
                let ((responder, applied), proposed_at) = (ProgressResponder::complete_only(), Instant::now());
                let chained = WriteOption::expect_last_log_id(last).with_leader(last.leader_id);
                raft.write(Records(payload)).with_option(chained).responder(responder).await.map_err(cause)?;
                last.index += 1;
                in_flight.push_back(async move { applied.await.map_err(cause)?.map(|_| proposed_at).map_err(refusal) });
                continue;
            }
            match job.take_if(|_| in_flight.is_empty()) {
                Some(Job::HandOver(successor)) => return Ok(successor),
                Some(Job::Change(change, done)) => {
                    self.core.lock().leader_lease_until = Instant::now();
                    let changed = tokio::time::timeout(CHANGE_TIMEOUT, raft.change_membership(change, false)).await;
                    let changed = changed.map_err(cause)?.map_err(cause)?.log_id;
                    last = Some(changed).filter(|id| id.leader_id == last.leader_id).ok_or("the term has changed")?;
                    done.send(()).unwrap_or_default();
                    continue;
                }
                None => {}
            }
            tokio::select! {
                biased;
                Some(applied) = in_flight.next() => self.committed(applied?),
                Some(next) = jobs.recv(), if job.is_none() => {
                    self.core.lock().ending = matches!(next, Job::HandOver(_));
                    job = Some(next);
                }
                () = self.decided.notified() => {}
            }
        }
    }

    fn committed(&self, proposed_at: Instant) {
        let mut core = self.core.lock();
        core.leader_lease_until = core.leader_lease_until.max(proposed_at + LEADER_LEASE);
        let on_commit = core.batches.committed();
        for queue in on_commit.queues {
            core.waiters.wake(Interest::Queue(queue));
            core.waiters.wake(Interest::Topic(queue.topic));
        }
        drop(core);
        on_commit.answers.into_iter().for_each(|answer| answer());
    }

    /// Tells the rules how much they may add. What was decided since a disk was measured has taken some of its room.
    pub(super) fn allot_room(&self) {
        let end = self.broker.store.log.end();
        let followers = self.replica_view.lock().room(end);
        let (room, core) = (followers.least(self.broker.room_now()), &mut *self.core.lock());
        core.leader.set_room(room.less(core.batches.bytes() as u64));
    }

    pub(super) async fn run_timers(&self) -> ! {
        tokio::select! {
            never = self.keep_ticking() => never,
            never = self.release_delays() => never,
            never = self.pace.run() => never,
        }
    }

    /// Each step is taken while the one before is being committed, so delays that fall due together go as fast as the
    /// replicas take them.
    async fn release_delays(&self) -> ! {
        let mut committing = None;
        loop {
            let mut has_more = false;
            if Instant::now() < self.core.lock().leader_lease_until {
                let step = self.decide_fetching(|turn| has_more = turn.release_delayed()).await;
                OptionFuture::from(committing.replace(step)).await;
            }
            if has_more { tokio::task::yield_now().await } else { tokio::time::sleep(TICK).await }
        }
    }

    async fn keep_ticking(&self) -> ! {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut lost_time = LostTime::new(Instant::now());
        for count in (0..20).cycle() {
            ticks.tick().await;
            let confirmed_at = self.broker.confirmed_at(self.term);
            self.allot_room();
            let sure = {
                let mut core = self.core.lock();
                core.leader_lease_until = confirmed_at
                    .map_or(core.leader_lease_until, |at: Instant| core.leader_lease_until.max(at + LEADER_LEASE));

                if count == 0 {
                    core.waiters.prune();
                    self.fetcher.forget();
                }
                Instant::now() < core.leader_lease_until
            };
            if sure {
                let lost = lost_time.at_tick(Instant::now(), self.pace.latest_wait());
                self.tick(|turn| {
                    if let Some(lost) = lost {
                        turn.extend_leases(lost.as_millis() as u64);
                    }
                    turn.tick();
                });
            }
        }
        unreachable!("the ticks never end")
    }
}

fn refusal(error: ClientWriteError<Types>) -> String {
    if matches!(error, ClientWriteError::ForwardToLeader(_)) { "an election has begun".into() } else { cause(error) }
}

fn cause(error: impl std::fmt::Display) -> String {
    error.to_string()
}
