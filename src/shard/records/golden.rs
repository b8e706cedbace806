//! Freezes the stored form of every change and of a checkpoint. `UPDATE=1` adds the lines of new samples, and never
//! changes one that is there.

use std::{collections::BTreeMap, fs, io::Write};

use crate::{
    model::*,
    shard::{
        Change, Library, State,
        state::{
            filter::GroupFilter,
            group::{GroupId, Member, MemberId, Role},
            history::{Fate, Mark},
            lane::{Failure, Hold, LaneId, Lease, OpenKey, Out},
        },
        stock::{Lapse, Stock},
    },
    wire::native::SendNumber,
};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/records.txt");
const GROUP: GroupId = GroupId(2);
const QUEUE: QueueId = QueueId { topic: TopicId(1), number: 0 };
const LANE: LaneId = LaneId { group: GROUP, queue: QUEUE };
const OTHER_LANE: LaneId = LaneId { group: GROUP, queue: QueueId { number: 1, ..QUEUE } };

fn filter() -> TagFilter {
    TagFilter::parse("pay || ship").unwrap()
}

fn topic(id: u32, key_hash: KeyHash, when_full: Option<WhenFull>) -> Change {
    let (name, placement) =
        (format!("topic-{id}"), Placement(vec![Span { shard: 0, slots: 2 }, Span { shard: 1, slots: 3 }]));
    let (quota, owner) =
        (when_full.map(|when_full| Quota { bytes: 1 << 33, when_full }), when_full.map(|_| "shop/orders".into()));
    Change::Topic {
        id: TopicId(id),
        config: TopicConfig { name, placement, elastic: None, key_hash, retention: 3_600_000, quota, owner },
        at: 1_000,
    }
}

fn group(id: u32, start_from: Option<Start>, change: impl FnOnce(&mut GroupConfig)) -> Change {
    let mut config = GroupConfig {
        name: format!("group-{id}"),
        declared: true,
        topics: vec!["topic-1".into()],
        ordering: Ordering::Queue,
        message_model: MessageModel::Clustering,
        start_from,
        strategy: Strategy::Sticky,
        lease: 5_000,
        handler_timeout: None,
        retry: RetryPolicy {
            max_retries: 16,
            initial_backoff: 1_000,
            max_backoff: 60_000,
            on_exhausted: OnExhausted::ParkKey,
        },
        paused: false,
        owner: None,
    };
    change(&mut config);
    Change::Group { id: GroupId(id), config, parent: (id == 8).then_some(GroupId(7)), at: 2_000 }
}

fn member(id: u64, role: Role) -> Change {
    let (address, subscriptions) = ("192.0.2.1:4000".parse().unwrap(), BTreeMap::from([("topic-1".into(), filter())]));
    Change::Member {
        group: GROUP,
        id: MemberId(id),
        member: Member { name: format!("member-{id}"), role, address, subscriptions, lease: 31_500 },
    }
}

fn stock(id: u64, language: Language) -> Change {
    let library = Library { language, version: 479, pulls: true };
    member(
        id,
        Role::Stock(Stock {
            client_id: "a@1".into(),
            present: true,
            orderly: true,
            broadcasting: false,
            start: Some(Start::Latest),
            library,
        }),
    )
}

fn key(key: u64, hold: Hold) -> Change {
    let failure = Failure { offset: 3, attempts: 2, crashes: 1, error: "no".into(), since: 4_000 };
    Change::Key(
        LANE,
        KeyId(key),
        Some(OpenKey { from: 3, pending: 2, hold, failure: (key > 1).then(|| failure.into()) }),
    )
}

fn mark(key: Option<u64>, fate: Fate) -> Change {
    Change::Marked(LANE, Mark { offsets: 1..4, key: key.map(KeyId), fate })
}

/// In an order in which they can be applied. Add new ones at the end.
fn samples() -> Vec<Change> {
    let out = Out { member: MemberId(11), token: 21, offset: 3, pop: Some((30_000, 77)) };
    let lapse = Lapse { host: "192.0.2.1".parse().unwrap(), at: 7_000 };
    let elastic = Elastic { queues: 3, balance: true, ignored_groups: vec!["group-7".into()] };
    let elastic = TopicConfig { elastic: Some(elastic), ..TopicConfig::new("topic-9", 4) };
    vec![
        Change::Replicas(3),
        Change::Shards(vec![
            ShardAddress { address: "shard-0:9876".into(), zone: Some("a".into()) },
            ShardAddress::default(),
        ]),
        topic(1, KeyHash::JavaString, None),
        topic(3, KeyHash::JavaLong, Some(WhenFull::Refuse)),
        topic(4, KeyHash::Fnv1a, Some(WhenFull::DropOldest)),
        topic(5, KeyHash::Md5, None),
        Change::TopicDeleted(TopicId(5)),
        Change::Trimmed { queue: QUEUE, start: 1, bytes: 0, dropped: 1 },
        Change::Numbered {
            number: SendNumber { producer: 9, epoch: 1, sequence: 5, confirmed: 4 },
            firsts: vec![(0, 6)],
            at: 3_000,
        },
        Change::ProducersForgotten { idle_before: 2_500 },
        group(2, None, |_| ()),
        group(6, Some(Start::Earliest), |config| {
            (config.ordering, config.strategy, config.retry.on_exhausted) =
                (Ordering::Key, Strategy::Average, OnExhausted::DeadLetter);
        }),
        group(7, Some(Start::Time(1_500)), |config| {
            (config.ordering, config.strategy, config.retry.on_exhausted) =
                (Ordering::None, Strategy::Circle, OnExhausted::Block);
            (config.message_model, config.handler_timeout, config.owner) =
                (MessageModel::Broadcasting, Some(9_000), Some("shop/billing".into()));
        }),
        group(8, Some(Start::Offset(2)), |config| (config.declared, config.paused) = (false, true)),
        Change::GroupDeleted(GroupId(6)),
        Change::Mode { group: GROUP, ordering: Ordering::Key, model: MessageModel::Clustering },
        member(10, Role::Session { instance: 5, attempt: 2, revoked: vec![(20, 3)] }),
        member(11, Role::Pop { renews: true }),
        stock(12, Language::Java),
        stock(13, Language::Go),
        stock(14, Language::Cpp),
        stock(15, Language::Other),
        Change::MemberGone { group: GROUP, id: MemberId(15), at: 5_000 },
        Change::Assigned(LANE, MemberId(10)),
        Change::Counted { group: GROUP, failed_attempts: 2, expired_leases: 1 },
        Change::Cursor(LANE, 9),
        Change::Provisional(LANE, true),
        Change::Reset(OTHER_LANE, 2),
        Change::Rewound(OTHER_LANE, true),
        Change::Released(OTHER_LANE, true),
        Change::Granted(OTHER_LANE, Lease { member: MemberId(12), token: 20 }),
        key(1, Hold::Ready),
        key(2, Hold::Out(out)),
        key(3, Hold::Backoff(6_000)),
        key(4, Hold::Exhausted),
        key(5, Hold::Parked),
        key(6, Hold::Redriven),
        Change::Key(LANE, KeyId(7), None),
        Change::Again(LANE, KeyId(1), 2, true),
        Change::DeadLettered { group: GROUP, origin: Some((QUEUE, 3)) },
        Change::DeadLettered { group: GROUP, origin: None },
        Change::Resolved { group: GROUP, key: Some(KeyId(5)), below: 1, count: 1 },
        Change::Level(2),
        Change::Filter { group: "group-2".into(), topic: "topic-1".into(), filter: GroupFilter::Accepted(filter()) },
        Change::Filter { group: "group-2".into(), topic: "topic-3".into(), filter: GroupFilter::Proposed(filter()) },
        mark(None, Fate::Offered(filter())),
        mark(None, Fate::BeforeStart),
        mark(Some(1), Fate::Reset),
        mark(None, Fate::Seek),
        mark(None, Fate::Discarded),
        mark(None, Fate::Unrecorded),
        Change::InStep(OTHER_LANE, MemberId(12), true),
        Change::Lapsed { group: "group-2".into(), client_id: "b@2".into(), lapse: Some(lapse) },
        Change::RetryDelayed { group: GROUP, level: 2, offset: 8 },
        Change::Time(1),
        Change::Topic { id: TopicId(9), config: TopicConfig::new("topic-9", 2), at: 8_000 },
        Change::Topic { id: TopicId(9), config: elastic, at: 8_100 },
        Change::Cut { topic: TopicId(9), moves: vec![(2, 2)], at: 8_200 },
        Change::Cut { topic: TopicId(9), moves: vec![(2, 1)], at: 8_300 },
        Change::CutForgotten(TopicId(9)),
        Change::Listed { topic: TopicId(9), queues: 4, at: 8_400 },
        key(8, Hold::Behind),
    ]
}

/// The bytes that the file has under `name`.
fn frozen(name: &str, bytes: &[u8]) -> Vec<u8> {
    let lines = fs::read_to_string(FILE).unwrap();
    if let Some(line) = lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')) {
        return hex::decode(line).unwrap();
    }
    assert!(std::env::var_os("UPDATE").is_some(), "{name} is not frozen yet; run this test with UPDATE=1");
    writeln!(fs::File::options().append(true).open(FILE).unwrap(), "{name} {}", hex::encode(bytes)).unwrap();
    bytes.into()
}

fn check_checkpoint(state: &State) {
    let bytes = rmp_serde::to_vec_named(state).unwrap();
    let frozen = frozen(&format!("level-{}-checkpoint", state.level()), &bytes);
    assert_eq!(hex::encode(&bytes), hex::encode(&frozen), "the checkpoint of level {}", state.level());
    let read: State = rmp_serde::from_slice(&frozen).unwrap();
    assert_eq!(rmp_serde::to_vec_named(&read).unwrap(), frozen);
}

#[test]
fn every_change_and_checkpoint_is_stored_as_it_was_when_its_level_came_out() {
    let mut state = State::default();
    for (number, change) in samples().into_iter().enumerate() {
        if let Change::Level(_) = change {
            check_checkpoint(&state);
        } else {
            assert!(change.level() <= state.level(), "{change:?} comes before its level");
        }
        let mut bytes = Vec::new();
        change.encode(&mut bytes);
        let frozen = frozen(&format!("level-{}-change-{number}", change.level()), &bytes);
        assert_eq!(hex::encode(&bytes), hex::encode(&frozen), "{change:?}");
        assert_eq!(Change::decode(&frozen).unwrap(), change);
        state.apply(change);
    }
    check_checkpoint(&state);
}
