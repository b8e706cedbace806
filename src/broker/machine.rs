//! Applying committed entries to the shard's state and the index, and taking checkpoints of both.

use std::{io, sync::Arc};

use futures_util::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use parking_lot::{Mutex, MutexGuard};

use super::{
    backlog::Backlog,
    host::Host,
    level,
    raft::{self, LogId, Records, Roster, Types},
    saved,
};
use crate::{
    model::{Millis, Position, ShardNumber},
    shard::{Change, RESEND_WINDOW, Resends, State},
    store::{
        self, Checkpoint, EntryId, Incoming, QueueExtent, Store,
        record::{self, Record},
    },
};

pub struct Machine {
    pub host: Arc<dyn Host>,
    pub store: Arc<Store>,
    pub backlog: Arc<Backlog>,
    applied: Mutex<Applied>,
    pub resends: Mutex<Resends>,
    published: Mutex<(Arc<Checkpoint>, Needed)>,
    /// Held while a checkpoint is written or installed.
    publishing: Mutex<()>,
    /// Held while old files are removed or rewritten, and while a checkpoint is installed.
    pub reclaiming: Mutex<()>,
}

#[derive(Clone)]
pub struct Applied {
    pub state: State,
    pub last: Option<EntryId>,
    pub position: Position,
    roster: Option<(EntryId, Roster)>,
}

/// How much of the log a state still needs.
#[derive(Clone, Copy)]
pub struct Needed {
    /// The messages that retention has not let go.
    pub bytes: u64,
    /// An upper bound on the messages that are kept all the same.
    pub pinned: u64,
}

/// A checkpoint that is yet to be written.
pub struct Draft(Checkpoint, Needed);

/// What openraft calls a snapshot. One that was received comes with the log that leads up to it.
pub struct Copy {
    pub checkpoint: Arc<Checkpoint>,
    pub incoming: Option<Incoming>,
}

/// The shard's state as of a checkpoint.
pub fn state_of(checkpoint: &Checkpoint) -> store::Result<State> {
    Ok(Applied::from(checkpoint, 0)?.state)
}

/// How many replicas voted as of a checkpoint.
pub fn voters_in(checkpoint: &Checkpoint) -> store::Result<Option<usize>> {
    Ok(saved::roster(checkpoint)?.map(|(_, roster)| roster.fewest_voters()))
}

impl Applied {
    fn from(checkpoint: &Checkpoint, shard: ShardNumber) -> store::Result<Self> {
        let (roster, mut state) = saved::decode(checkpoint)?.unwrap_or((None, State::new(shard)));
        state.restore();
        Ok(Self { state, last: checkpoint.last, position: checkpoint.position, roster })
    }

    fn needed(&self) -> Needed {
        Needed { bytes: self.state.bytes(), pinned: self.state.pinned_at_most() }
    }

    /// Its work grows with the state, and it takes no lock.
    pub fn into_draft(self) -> Draft {
        let extents = self.state.extents().into_iter();
        let queues = extents
            .map(|(queue, floor, held)| QueueExtent { queue, floor, start: held.start, end: held.end })
            .collect();
        let (needed, state) = (self.needed(), saved::encode(self.roster, &self.state));
        Draft(Checkpoint { last: self.last, position: self.position, queues, state }, needed)
    }
}

fn stored_membership(roster: Option<(EntryId, Roster)>) -> io::Result<StoredMembershipOf<Types>> {
    let Some((id, roster)) = roster else { return Ok(StoredMembership::default()) };
    Ok(StoredMembership::new(Some(raft::log_id(id)), roster.membership()?))
}

impl Copy {
    pub fn into_snapshot(self) -> io::Result<SnapshotOf<Types, Self>> {
        let last_membership = stored_membership(saved::roster(&self.checkpoint).map_err(io::Error::other)?)?;
        Ok(Snapshot {
            meta: SnapshotMeta { last_log_id: self.checkpoint.last.map(raft::log_id), last_membership },
            snapshot: self,
        })
    }
}

impl Machine {
    pub fn new(
        host: Arc<dyn Host>,
        store: Arc<Store>,
        checkpoint: Checkpoint,
        shard: ShardNumber,
    ) -> store::Result<Self> {
        let applied = Applied::from(&checkpoint, shard)?;
        let resends = recall_resends(&store, &checkpoint, &applied.state, host.wall_clock())?;
        Ok(Self {
            host,
            store,
            backlog: Arc::default(),
            published: Mutex::new((checkpoint.into(), applied.needed())),
            applied: Mutex::new(applied),
            resends: Mutex::new(resends),
            publishing: Mutex::default(),
            reclaiming: Mutex::default(),
        })
    }

    pub fn applied(&self) -> MutexGuard<'_, Applied> {
        self.applied.lock()
    }

    /// The checkpoint that recovery would start from.
    pub fn published(&self) -> Arc<Checkpoint> {
        self.published.lock().0.clone()
    }

    pub fn published_with_needs(&self) -> (Arc<Checkpoint>, Needed) {
        self.published.lock().clone()
    }

    /// Publishes a checkpoint of all that is applied. Blocks.
    pub fn checkpoint(&self) -> store::Result<()> {
        self.unpublished().map_or(Ok(()), |applied| self.publish(applied.into_draft()))
    }

    /// A copy of what is applied, if that is past the last checkpoint.
    pub fn unpublished(&self) -> Option<Applied> {
        Some(self.applied()).filter(|applied| applied.last != self.published().last).map(|applied| applied.clone())
    }

    /// Does nothing if a later checkpoint has been published or installed meanwhile. Blocks.
    pub fn publish(&self, Draft(checkpoint, needed): Draft) -> store::Result<()> {
        let _publishing = self.publishing.lock();
        let index = |checkpoint: &Checkpoint| checkpoint.last.map(|last| last.index);
        if index(&checkpoint) > index(&self.published()) {
            self.store.publish(&checkpoint)?;
            *self.published.lock() = (checkpoint.into(), needed);
        }
        Ok(())
    }

    pub(super) fn install(&self, checkpoint: Arc<Checkpoint>, incoming: Incoming) -> store::Result<()> {
        let _alone = (self.reclaiming.lock(), self.publishing.lock());
        let applied = Applied::from(&checkpoint, 0)?;
        self.store.install(incoming, &checkpoint)?;
        *self.resends.lock() = recall_resends(&self.store, &checkpoint, &applied.state, self.host.wall_clock())?;
        *self.published.lock() = (checkpoint, applied.needed());
        *self.applied() = applied;
        Ok(())
    }

    /// `proposed_here` says that our own sequencer made the entry, and so has noted its fingerprints.
    pub(super) fn apply_entry(&self, entry: raft::Entry, proposed_here: bool) -> io::Result<()> {
        let (id, span) = (raft::entry_id(&entry.log_id), self.store.log.span(entry.log_id.index));
        let mut applied = self.applied();
        assert_eq!(span.start, applied.position, "entries are applied in order");
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(membership) => applied.roster = Some((id, Roster::of(&membership))),
            EntryPayload::Normal(Records(records)) => {
                let mut resends = (!proposed_here).then(|| self.resends.lock());
                let mut index = self.store.index.appender();
                for (at, bytes) in record::split(&records) {
                    match Record::parse(bytes).ok_or_else(|| newer(id, "a record"))? {
                        Record::Message(stamp) => {
                            applied.state.stored(&stamp, bytes.len() as u32);
                            index.push(&stamp, store::Entry::payload_position(span.start) + at as u64, bytes.len());
                            if let Some(resends) = resends.as_mut().filter(|_| stamp.traits.fingerprint != 0) {
                                resends.insert(stamp.traits.fingerprint, stamp.queue, stamp.offset);
                            }
                        }
                        Record::Change(change) => {
                            let change =
                                Change::decode(change).map_err(|error| newer(id, &format!("a change ({error})")))?;
                            if let Change::TopicDeleted(topic) = change {
                                index.forget(topic);
                            }
                            if let Change::Level(level) = change {
                                level::check_readable(level).map_err(io::Error::other)?;
                                tracing::info!(
                                    level,
                                    "the feature level has risen; older versions cannot read this shard"
                                );
                            }
                            tracing::trace!(?change, "applied");
                            applied.state.apply(change);
                        }
                    }
                }
            }
        }
        (applied.last, applied.position) = (Some(id), span.end);
        self.store.log.note_applied(id.index);
        Ok(())
    }
}

fn newer(id: EntryId, what: &str) -> io::Error {
    io::Error::other(format!("entry {} holds {what} that this version does not know; run a newer version", id.index))
}

/// Fills the table of resends from the newest end of each queue's index.
fn recall_resends(store: &Store, checkpoint: &Checkpoint, state: &State, now: Millis) -> store::Result<Resends> {
    let mut found = Vec::new();
    let since = state
        .resend_window()
        .map(|window| (*window.start()).max(now.saturating_sub(RESEND_WINDOW))..=*window.end())
        .filter(|window| !window.is_empty());
    for (extent, since) in checkpoint.queues.iter().filter_map(|extent| Some((extent, since.as_ref()?))) {
        let (mut end, mut page) = (extent.end, 16);
        while end > extent.start {
            let first = end.saturating_sub(page).max(extent.start);
            // A damaged stretch is mended later. It must not stop the start.
            let entries = store.entries(extent.queue, first..end, extent.start).unwrap_or_default();
            let recent = (first..)
                .zip(&entries)
                .filter(|(_, entry)| entry.traits.fingerprint != 0 && since.contains(&entry.traits.stored_at));
            found
                .extend(recent.map(|(offset, entry)| (entry.position, entry.traits.fingerprint, extent.queue, offset)));
            if entries.first().is_some_and(|entry| entry.traits.stored_at < *since.start()) {
                break;
            }
            (end, page) = (first, (page * 4).min(16_384));
        }
    }
    found.sort_unstable_by_key(|(position, ..)| *position);
    let mut resends = Resends::default();
    found.into_iter().for_each(|(_, fingerprint, queue, offset)| resends.insert(fingerprint, queue, offset));
    Ok(resends)
}

impl RaftSnapshotBuilder<Types> for Arc<Machine> {
    type SnapshotData = Copy;

    /// Returns the last checkpoint and writes nothing, so that a full disk cannot make it fail.
    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Copy>> {
        let checkpoint = self.published();
        self.host.blocking(|| Copy { checkpoint, incoming: None }.into_snapshot()).await
    }
}

impl RaftStateMachine<Types> for Arc<Machine> {
    type SnapshotData = Copy;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let applied = self.applied();
        Ok((applied.last.map(raft::log_id), stored_membership(applied.roster.clone())?))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.apply_entry(entry, responder.is_some())?;
            if let Some(responder) = responder {
                responder.send(());
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, copy: Copy) -> io::Result<()> {
        let (machine, incoming) =
            (self.clone(), copy.incoming.ok_or_else(|| io::Error::other("the copy came without its log"))?);
        // An older append or cut must not land in the log that replaces this one.
        self.backlog.drained().await;
        self.host.blocking(move || machine.install(copy.checkpoint, incoming)).await.map_err(io::Error::other)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Copy>>> {
        Ok(Some(self.build_snapshot().await?).filter(|snapshot| snapshot.meta.last_log_id.is_some()))
    }
}
