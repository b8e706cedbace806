//! What a shard's leader says of itself. Status, metrics and the command line are all derived from this.

use serde::{Deserialize, Serialize};

use super::native::Subscription;
use crate::model::{
    GroupConfig, Millis, Offset, QueueNumber, ShardAddress, ShardNumber, SlotNumber, Token, TopicConfig,
};

/// A retry that ends sooner than this is routine, and does not count as blocking anything.
pub const RETRY_GRACE: Millis = 3_000;

/// Two reports with equal versions say the same, but for `now` and the disk's figures.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Changes with the leader, replicas, topics, groups, members and assignments.
    pub shape: u64,
    /// Changes with anything else, such as a message sent or settled.
    pub flow: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub shard: ShardNumber,
    pub version: Version,
    pub now: Millis,
    /// How many milliseconds the leader's wall clock is ahead of the shard's time, for 10 minutes after it has jumped.
    #[serde(default)]
    pub clock_jump: i64,
    /// Whether an operator runs this shard, so that topics and groups are changed with `kubectl`.
    pub managed: bool,
    pub term: u64,
    #[serde(default = "crate::model::first_feature_level")]
    pub feature_level: crate::model::FeatureLevel,
    pub wanted_replicas: u8,
    pub replicas: Vec<ReplicaReport>,
    /// The fullest disk among the replicas.
    pub disk: DiskReport,
    pub shards: Vec<ShardAddress>,
    /// Declared topics, also those with no queue on this shard.
    pub topics: Vec<TopicReport>,
    pub groups: Vec<GroupReport>,
    /// Where the next page begins, unless this is the last.
    #[serde(default)]
    pub next: Option<ReportCursor>,
}

/// A place in a report. Names are in order, and one that has gone since stands for the next.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReportCursor {
    Topic { name: String },
    Group { name: String, part: GroupCursor },
}

/// A place in a group's report, in the leader's own numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupCursor {
    Member(u32, u64),
    Queue(usize),
}

impl Default for GroupCursor {
    fn default() -> Self {
        Self::Member(0, 0)
    }
}

impl Default for ReportCursor {
    fn default() -> Self {
        Self::Topic { name: String::new() }
    }
}

/// Keeps the messages that a group's report lists, oldest first. `facts` says since when each is stuck, and why.
pub fn keep_longest_stuck<T>(stuck: &mut Vec<T>, facts: impl Fn(&T) -> (Millis, StuckBecause)) {
    const LISTED: usize = 64;
    stuck.sort_by_key(|stuck| facts(stuck).0);
    // Old parked keys, each of which holds up only itself, must not hide what may hold up a whole queue.
    if let Some(at @ LISTED..) = stuck.iter().position(|stuck| facts(stuck).1 != StuckBecause::Parked) {
        stuck.swap(LISTED - 1, at);
    }
    stuck.truncate(LISTED);
}

impl Report {
    /// Adds the next page. The version stays the first page's, so a change between pages shows as a change since.
    pub fn append(&mut self, page: Self) {
        self.topics.extend(page.topics);
        for group in page.groups {
            match self.groups.last_mut().filter(|last| last.config.name == group.config.name) {
                Some(last) => {
                    last.members.extend(group.members);
                    last.queues.extend(group.queues);
                    last.stuck.extend(group.stuck);
                    keep_longest_stuck(&mut last.stuck, |stuck| (stuck.since, stuck.why));
                }
                None => self.groups.push(group),
            }
        }
        self.next = page.next;
    }

    pub fn leader(&self) -> Option<&ReplicaReport> {
        self.replicas.iter().find(|replica| replica.leader)
    }

    pub fn replicas_in_sync(&self) -> usize {
        self.replicas.iter().filter(|replica| replica.voter && replica.in_sync).count()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub ordinal: u8,
    /// Its pod's name.
    pub name: String,
    pub leader: bool,
    pub voter: bool,
    pub in_sync: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskReport {
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Whether sends are refused for lack of space.
    pub full: bool,
}

impl DiskReport {
    /// Whether less than 15% is free, so that it is time to act.
    pub fn is_low(&self) -> bool {
        self.free_bytes < self.total_bytes / 100 * 15
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TopicReport {
    pub config: TopicConfig,
    pub created_at: Millis,
    /// The queues on this shard.
    pub queues: Vec<QueueReport>,
    pub bytes: u64,
    /// Whether the quota refuses sends.
    pub over_quota: bool,
    /// Messages that the quota has dropped.
    pub dropped: u64,
    /// Groups that hold back messages older than the retention.
    pub retained_by: Vec<String>,
    /// The busiest keys of late, busiest first.
    pub hot_keys: Vec<HotKey>,
    /// Keys that were lately sent to two queues of this shard, so that their order is not kept.
    pub split_keys: Vec<SplitKey>,
    /// `None` unless the topic is elastic.
    #[serde(default)]
    pub slots: Option<SlotsReport>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotsReport {
    /// How many queues this shard's routes name for reading, and how many it needs them to name.
    pub listed: QueueNumber,
    pub to_list: QueueNumber,
    /// Why the topic does not have its new number of queues yet.
    pub wait: Option<CutWait>,
    /// The ordered group that has most messages from before a cut still to begin, and how many.
    pub slowest: Option<(String, u64)>,
    /// The slot with most recent sends, its queue, and how many.
    pub busiest: Option<(SlotNumber, QueueNumber, u64)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutWait {
    pub reason: CutWaitsFor,
    pub group: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CutWaitsFor {
    UnorderedGroup,
    Room,
    ParkedKeys,
    Producers,
    Routes,
    Locks,
}

impl CutWaitsFor {
    /// Whether the wait ends without anyone's help.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Producers | Self::Routes | Self::Locks)
    }
}

impl std::fmt::Display for CutWait {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let group = self.group.as_deref().unwrap_or_default();
        match self.reason {
            CutWaitsFor::UnorderedGroup => write!(
                out,
                "Group {group} has stock consumers that broadcast or pull, so the broker cannot keep their order when \
                 keys move to other queues. To go on without that order, add the group to spec.ignoreGroups."
            ),
            CutWaitsFor::Room => write!(
                out,
                "The shard is short of memory, or still stores messages from before {} earlier moves of slots. Raise \
                 its memory limit, shorten spec.retention, or deal with the groups in status.retainedBy.",
                crate::model::limits::CUTS
            ),
            CutWaitsFor::ParkedKeys => write!(
                out,
                "Group {group} has keys that were parked before slots were in use, and each would hold up all slots of \
                 its queue. Redrive or discard them with `orderly dlq`, or add the group to spec.ignoreGroups."
            ),
            CutWaitsFor::Producers => write!(out, "Producers get about a minute to learn of the topic's new slots."),
            CutWaitsFor::Routes => {
                write!(out, "The stock consumers of group {group} get about 30 s to learn of the new queues.")
            }
            CutWaitsFor::Locks => write!(
                out,
                "The stock consumers of group {group} have yet to take the new queues. If this lasts, restart them, or \
                 add the group to spec.ignoreGroups."
            ),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueReport {
    pub queue: QueueNumber,
    /// The oldest offset still retained.
    pub start: Offset,
    /// The offset that the next message gets.
    pub end: Offset,
    /// Messages sent in the last 10 to 20 seconds.
    pub recent: u64,
    /// How many slots go to it, if the topic is elastic.
    #[serde(default)]
    pub slots: Option<SlotNumber>,
}

impl QueueReport {
    /// Whether sends go to it.
    pub fn is_in_use(&self) -> bool {
        self.slots != Some(0)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HotKey {
    pub key: String,
    pub queue: QueueNumber,
    /// An estimate, over the same time as [`QueueReport::recent`].
    pub recent: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SplitKey {
    pub key: String,
    pub queues: [QueueNumber; 2],
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GroupReport {
    /// As last declared. An undeclared group has the ordering that its members keep.
    pub config: GroupConfig,
    pub created_at: Millis,
    /// Why a change of ordering or message model has not taken effect yet.
    pub waiting: Option<String>,
    pub members: Vec<MemberReport>,
    /// One for each queue on this shard, but for retired ones that it has finished. In a broadcasting group, one for each queue and member.
    pub queues: Vec<ProgressReport>,
    /// Dead letters that are neither redriven nor discarded.
    pub dead_letters: u64,
    /// The messages that are longest stuck, oldest first: at most 64.
    pub stuck: Vec<Stuck>,
    /// Counts since the group was made.
    pub totals: Totals,
    /// The last consumer that was turned away in the past minute, and why.
    pub refused: Option<String>,
    /// Whether its unfinished keys fill its share of the leader's memory, so that no further key begins.
    #[serde(default)]
    pub memory_full: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub failed_attempts: u64,
    pub dead_letters: u64,
    pub expired_leases: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberReport {
    pub name: String,
    pub kind: MemberKind,
    pub address: String,
    pub subscriptions: Vec<Subscription>,
    /// Whether it holds no queue, and has been given no key for 10 seconds.
    pub idle: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberKind {
    /// A session consumer, which is the Rust client. Only these members follow assignments.
    Resident,
    /// A pop consumer, over gRPC or HTTP.
    Visitor,
    /// A stock Remoting consumer, which follows neither `assignment` nor `leaseDuration`, and counts its own attempts.
    Stock,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgressReport {
    pub topic: String,
    pub queue: QueueNumber,
    /// The member that the controller last named, if it is still there.
    pub assignee: Option<String>,
    /// The member that leases the queue, or whose progress this is in a broadcasting group.
    pub holder: Option<String>,
    pub token: Option<Token>,
    /// The first offset that is not settled.
    pub offset: Offset,
    /// Unsettled messages. Those beyond the cursor count even if the group's filter will pass over them.
    pub lag: u64,
    /// The part of the lag that more consumers could work off, which leaves out what is parked or blocked.
    #[serde(default)]
    pub workable: u64,
    /// When the oldest of them was stored.
    pub oldest: Option<Millis>,
    /// Messages that wait for a retry.
    pub retrying: u64,
    pub parked_keys: u64,
}

/// A message that holds up its key or queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stuck {
    pub why: StuckBecause,
    pub topic: String,
    pub queue: QueueNumber,
    pub offset: Offset,
    pub key: Option<String>,
    /// The slot that stands in for its key, if it has none and its topic is elastic.
    #[serde(default)]
    pub slot: Option<SlotNumber>,
    pub message_id: Option<String>,
    pub member: Option<String>,
    /// Failed attempts that the broker knows of.
    pub attempts: u32,
    pub last_error: Option<String>,
    pub since: Millis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StuckBecause {
    /// It has failed and has attempts left.
    Retrying,
    /// It was delivered 20 seconds ago or more, and its holder is alive but has reported nothing: a hung handler, or
    /// a stock consumer that retries by itself.
    Stalled,
    /// It is out of attempts, under `Block` or at the limit of parked keys.
    Exhausted,
    /// It is dead-lettered and its key is parked.
    Parked,
}
