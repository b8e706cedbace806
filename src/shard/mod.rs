//! The rules of one shard: sends, leases, progress, retries and retention. No I/O and no clock.
//!
//! Every replica has a [`State`], which is the sum of the messages and [`Change`]s in its log. The
//! leader has a second copy, a [`Leader`], that runs ahead of the log. For each request it takes a
//! [`Turn`]: it decides, writes its decisions to the [`Log`] and applies them to its own copy at
//! once. The caller answers only when they are committed. Applying decides nothing.
//!
//! Fields named `live` are the leader's own. A new leader starts them afresh.
//!
//! A message comes in through [`sending`] and goes out through [`delivery`] or [`stock`]. It then moves its group's
//! [`progress`], or ends up in [`failures`]. Each folder adds its own methods to [`Turn`].

mod catalog;
mod clock;
mod delivery;
mod failures;
mod level;
mod log;
mod membership;
mod progress;
mod records;
mod reports;
mod sending;
mod slots;
mod state;
mod stock;
#[cfg(test)]
pub mod tests;
mod tick;
mod wake;

use std::{net::SocketAddr, ops::Range};

pub use catalog::undeclared;
pub use clock::{Now, Skew, Steady};
pub use delivery::{
    dispatch::{Dispatched, Handout},
    waiting::{Pool, Waiting},
};
pub use failures::dead_letters::{LetterPage, pending_origin};
pub use log::{Log, Wanted};
pub use progress::memory::state_memory;
use rustc_hash::FxHashMap;
pub use sending::delay::DEFAULT_DELAY_LEVELS;
pub use sending::resend::{RESEND_WINDOW, Resends};
pub use sending::room::DiskRoom;
pub use sending::senders::{Disconnect, Producer, SLOW_ANSWER};
pub use state::{State, change::Change, group::GroupId};
pub use stock::{Gaps, Library, Pull, Pulled, StockCaller, StockConsumer, StockQueue, StockSend, gap_keys};
pub use wake::Interest;

use self::{
    membership::refusals,
    progress::retention,
    sending::senders,
    state::{Topic, shared::Shared, traffic},
};
use crate::{
    model::{FIRST_FEATURE_LEVEL, IndexEntry, Millis, Offset, QueueId, Refusal, Token, TopicId},
    wire::report::Version,
};

type Result<T> = std::result::Result<T, Refusal>;

/// The most index entries that one step looks at, so that no request holds up the others for long.
const SCAN_BUDGET: Offset = if cfg!(test) { 16 } else { 65_536 };
/// The most queues, leases or keys that one turn of longer work deals with. The tests' value is low enough that the
/// reference model often meets it.
const TURN_BUDGET: usize = if cfg!(test) { 3 } else { 2_048 };

#[derive(Debug, Clone)]
pub struct Settings {
    /// What RocketMQ's delay levels stand for, from level 1. Rising, and at least one.
    pub delay_levels: Vec<Millis>,
    /// The bytes that the state may take. [`state_memory`] works them out.
    pub memory: u64,
    pub sabotage: Option<Sabotage>,
}

impl Default for Settings {
    fn default() -> Self {
        let millis = |level| humantime::parse_duration(level).expect("the default levels parse").as_millis() as Millis;
        Self { delay_levels: DEFAULT_DELAY_LEVELS.split(',').map(millis).collect(), memory: u64::MAX, sabotage: None }
    }
}

/// A promise broken on purpose, to show that the tests notice. Release builds ignore it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sabotage {
    EarlyAck,
    NoFencing,
    NoDedupe,
}

impl Settings {
    pub fn is_sabotaged(&self, how: Sabotage) -> bool {
        cfg!(debug_assertions) && self.sabotage == Some(how)
    }
}

/// What the caller must do after a turn, beside committing it.
#[derive(Debug, Default)]
pub struct Effects {
    /// The polls that wait for these should look again.
    pub woken: Vec<Interest>,
    /// Stock consumers that should share their group's queues out again, once the turn is committed.
    pub rebalance: Vec<(SocketAddr, String)>,
    /// A scan ran out of budget. The same request will get further if it is made again.
    pub unfinished: bool,
    /// The answer rests on an earlier turn that may not be committed yet.
    pub awaits_commit: bool,
    /// The request was refused, and may succeed once this group has made progress.
    pub awaits_progress: Option<GroupId>,
}

pub struct Leader {
    state: State,
    live: Live,
}

struct Live {
    settings: Settings,
    clock: clock::Clock,
    retention: retention::Sweep,
    delay_steps: usize,
    rounds: tick::Rounds,
    /// Session numbers are hashed from this counter. Its high bits are the Raft term, so a new leader repeats none.
    last_session: u64,
    version: Version,
    room: DiskRoom,
    routes_seen: traffic::KeyRoutes,
    senders: senders::Senders,
    ticked_at: Steady,
    /// Members and grants up to this number are from earlier leaders.
    inherited_token: Token,
    /// The topics as they were when this leader took over.
    inherited_topics: FxHashMap<TopicId, Shared<Topic>>,
    took_over_at: Steady,
    refusals: refusals::Refusals,
    /// By group and topic: until when a filter that the shards have agreed on counts as in use.
    agreed: FxHashMap<(String, String), Steady>,
    connections: FxHashMap<SocketAddr, stock::Connection>,
}

pub struct Turn<'a> {
    state: &'a mut State,
    live: &'a mut Live,
    log: log::TurnLog<'a>,
    resends: &'a mut Resends,
    now: clock::Moment,
    /// How many it has made so far, stored messages included.
    changes: usize,
    pub effects: Effects,
}

impl Leader {
    /// Takes over from `state`, which must include the whole log. Every lease counts as just renewed.
    pub fn new(mut state: State, settings: Settings, term: u64, now: Now) -> Self {
        let mut clock = clock::Clock::new(now, state.clock);
        let now = clock.read(now);
        if state.level() == FIRST_FEATURE_LEVEL {
            state.assume_unlogged();
        }
        let groups = state.groups.values_mut().filter(|group| !group.members.is_empty());
        groups.for_each(|group| group.renew_all(now.steady));
        // Starting from the time keeps tokens rising even if the log has lost the latest ones, as after a restore from
        // a backup.
        state.last_token = state.last_token.max(now.time * 1000);
        let (inherited_token, inherited_topics) = (state.last_token, state.topics.clone());
        let first = term << 40 | now.steady.0 << 12 & ((1 << 40) - 1);
        let version = Version { shape: first, flow: first };
        let routes_seen = traffic::KeyRoutes::default();
        let senders = senders::Senders::new(now, state.clock);
        Self {
            state,
            live: Live {
                settings,
                clock,
                retention: retention::Sweep::default(),
                delay_steps: 0,
                rounds: tick::Rounds::default(),
                last_session: first,
                version,
                room: DiskRoom::ENDLESS,
                routes_seen,
                senders,
                ticked_at: now.steady,
                inherited_token,
                inherited_topics,
                took_over_at: now.steady,
                refusals: refusals::Refusals::default(),
                agreed: FxHashMap::default(),
                connections: FxHashMap::default(),
            },
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn version(&self) -> Version {
        self.live.version
    }

    pub fn set_room(&mut self, room: DiskRoom) {
        self.live.room = room;
    }

    pub fn turn<'a>(&'a mut self, log: &'a mut dyn Log, resends: &'a mut Resends, now: Now) -> Turn<'a> {
        let (now, log) = (self.live.clock.read(now), log::TurnLog::new(log));
        Turn {
            state: &mut self.state,
            live: &mut self.live,
            log,
            resends,
            now,
            changes: 0,
            effects: Effects::default(),
        }
    }
}

impl Turn<'_> {
    pub fn state(&self) -> &State {
        self.state
    }

    pub fn version(&self) -> Version {
        self.live.version
    }

    pub fn skew(&self) -> Skew {
        self.now.skew
    }

    /// Lets the rules fail where they would wait for the disk. The caller must then fetch [`Self::take_wanted`].
    pub fn allow_postponing(&mut self) {
        self.log.allow_postponing();
    }

    /// Whether some of the turn's work was left undone, for want of records that are not in memory.
    pub fn is_postponed(&self) -> bool {
        self.log.has_wants()
    }

    pub fn take_wanted(&mut self) -> Vec<Wanted> {
        self.log.take_wanted()
    }

    /// Wakes the controller's watch for a change that is not logged, such as one among the replicas.
    pub fn reshaped(&mut self) {
        self.live.version.shape += 1;
    }

    fn emit(&mut self, change: Change) {
        self.log.note_change();
        if change.level() <= self.state.level() || matches!(change, Change::Level(_)) {
            self.log.record(&change);
        }
        self.changes += 1;
        self.live.version.flow += 1;
        self.live.version.shape += u64::from(change.changes_shape());
        // Progress past a cut lets other queues go on. So it counts as a grant does: it wakes all the group's polls, and
        // their answers wait for its commit.
        let is_awaited = self.note_for_slots(&change) || !change.is_progress();
        self.wake_for(&change, is_awaited);
        let changed = change.group().filter(|_| is_awaited);
        self.state.apply(change);
        if let Some(group) = changed.and_then(|id| self.state.groups.get_mut(&id)) {
            group.live.changed_by_record = self.log.uncommitted().end;
        }
    }

    /// Makes a poll's answer wait for the group's grants, members and settings, which could otherwise be lost with this
    /// leader. An earlier try of the same poll may have made them.
    fn rest_on(&mut self, group: GroupId) {
        self.effects.awaits_commit |= self.state.groups[&group].live.changed_by_record > self.log.uncommitted().start;
    }

    /// The committed entries of `offsets`.
    fn entries(&self, queue: QueueId, offsets: Range<Offset>) -> Result<Vec<IndexEntry>> {
        self.log.entries(queue, offsets, self.state.queue(queue).start)
    }

    fn entry(&self, queue: QueueId, offset: Offset) -> Result<Option<IndexEntry>> {
        Ok(self.entries(queue, offset..offset.saturating_add(1))?.pop().filter(|entry| !entry.is_gap()))
    }
}
