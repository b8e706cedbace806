//! A shard's state, as a checkpoint holds it. The fields of level 2 are left out while they are empty, so the state of
//! a shard at level 1 is stored exactly as level 1 defines it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Mirror, mirror::Lazy, values::*};
use crate::{
    shard::{
        state::{
            self, filter, group, history,
            lane::{self, Phase},
            shared::Shared,
            slots,
        },
        stock,
    },
    wire::report,
};

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

type Filters = BTreeMap<String, filter::GroupFilter>;
type StoredFilters = Lazy<BTreeMap<String, GroupFilter>, Filters>;
type ByClient<T> = BTreeMap<(String, String), T>;

mirrors! {
    struct State for state::State {
        shard: u16,
        replicas: u8,
        shards: Vec<ShardAddress>,
        topics: BTreeMap<u32, Lazy<Topic, state::Topic>>,
        groups: BTreeMap<u32, Lazy<Group, group::Group>>,
        producers: BTreeMap<u64, Lazy<Producer, state::Producer>>,
        last_id: u32,
        last_token: u64,
        clock: u64,
        fingerprinted: u64,
        last_fingerprint_at: u64,
        generations: [u64; 2],

        #[serde(default, skip_serializing_if = "is_zero")]
        logged_level: u32,
        #[serde(default, skip_serializing_if = "Lazy::is_empty")]
        filters: Lazy<BTreeMap<String, StoredFilters>, BTreeMap<String, Shared<Filters>>>,
        #[serde(default, skip_serializing_if = "Lazy::is_empty")]
        lapses: Lazy<ByClient<Lapse>, ByClient<stock::Lapse>>,
    } else Default::default();

    struct Topic for state::Topic {
        config: TopicConfig,
        created_at: u64,
        first: u16,
        queues: Vec<Queue>,
        bytes: u64,
        dropped: u64,

        #[serde(default, skip_serializing_if = "Option::is_none")]
        table: Option<SlotTable>,
    } else state::Topic::new(crate::model::TopicConfig::new("", 0), 0, 0);

    struct SlotTable for slots::SlotTable {
        slots: Vec<Slot>,
        cuts: Vec<Cut>,
        forgotten: u64,
        in_use: u16,
        added_at: Vec<u64>,
        listed: u16,
        listed_at: u64,
        widened: Option<(u16, u64)>,
    } else Default::default();
    struct Slot for slots::Slot { queue: u16, earlier: Vec<(u64, u16)> };
    struct Cut for slots::Cut { at: u64, ends: Vec<u64> };

    struct Queue for state::Queue { start: u64, end: u64 } else Default::default();
    struct Producer for state::Producer { epoch: u32, next: u64, answers: Vec<Vec<(u16, u64)>>, at: u64 };

    struct Group for group::Group {
        config: GroupConfig,
        ordering: Ordering,
        model: MessageModel,
        created_at: u64,
        parent: Option<u32>,
        children: Vec<u32>,
        members: BTreeMap<u64, Member>,
        last_left_at: u64,
        assignees: BTreeMap<QueueId, u64>,
        lanes: BTreeMap<QueueId, Lazy<Lane, lane::Lane>>,
        letters: Letters,
        totals: Totals,
        #[serde(default)]
        lost_a_topic: bool,

        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        delayed_retries: BTreeMap<u16, u64>,
    } else group::Group::new(&crate::model::GroupConfig::new("", [""; 0]), None, 0);

    struct Letters for group::Letters { pending: u64, resolved_below: u64, by_key: BTreeMap<u64, u64> };
    struct Totals for report::Totals { failed_attempts: u64, dead_letters: u64, expired_leases: u64 };
}

#[derive(Serialize, Deserialize)]
pub struct Lane {
    cursor: u64,
    open: BTreeMap<u64, OpenKey>,
    again: Vec<(u64, u64)>,
    lease: Option<Lease>,
    /// These two belong to level 1. They are written empty and not read.
    released_by: Option<u64>,
    lapsed_on: Option<u64>,
    rewound: bool,
    #[serde(default)]
    rewound_from: u64,
    provisional: bool,
    lowest_dead: Option<u64>,

    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    in_step: Vec<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    marks: Vec<Mark>,
    #[serde(default, skip_serializing_if = "is_zero")]
    unrecorded_below: u64,
}

impl Mirror<lane::Lane> for Lane {
    fn of(lane: &lane::Lane) -> Self {
        Self {
            cursor: lane.cursor,
            open: Mirror::of(&*lane.open),
            again: Mirror::of(&*lane.again),
            lease: Mirror::of(&lane.lease),
            released_by: None,
            lapsed_on: None,
            rewound: lane.is_rewound(),
            rewound_from: if let Phase::Rewound { from } = lane.phase { from } else { 0 },
            provisional: lane.phase == Phase::Provisional,
            lowest_dead: lane.lowest_dead,
            in_step: Mirror::of(&*lane.in_step),
            marks: Mirror::of(lane.history.marks()),
            unrecorded_below: lane.history.unrecorded_below,
        }
    }

    fn restore(self) -> lane::Lane {
        let mut lane = lane::Lane {
            cursor: self.cursor,
            again: Mirror::<BTreeSet<_>>::restore(self.again).into(),
            lease: self.lease.restore(),
            phase: match (self.rewound, self.provisional) {
                (true, _) => Phase::Rewound { from: self.rewound_from },
                (false, true) => Phase::Provisional,
                (false, false) => Phase::Open,
            },
            lowest_dead: self.lowest_dead,
            in_step: Mirror::<BTreeSet<_>>::restore(self.in_step).into(),
            ..lane::Lane::default()
        };
        if !self.marks.is_empty() || self.unrecorded_below > 0 {
            lane.history = history::History::new(self.marks.restore(), self.unrecorded_below).into();
        }
        self.open.into_iter().for_each(|(key, open)| drop(lane.put_key(key.restore(), Some(open.restore()))));
        lane.free_unused();
        lane
    }
}
