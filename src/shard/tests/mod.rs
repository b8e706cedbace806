//! The rules on a log in memory, with a clock that the test turns.

mod budgets;
mod clocks;
mod groups;
mod listeners;
mod memory;
mod model;
mod pop_consumers;
mod sends;
mod slots;
mod wide_groups;

use std::{cell::Cell, collections::BTreeMap, net::SocketAddr, ops::Range};

use super::*;
use crate::{
    model::{FEATURE_LEVEL, GroupConfig, Message, Outcome, Properties, Stamp, Stored, Token, TopicConfig, properties},
    wire::{
        admin::{
            DeadLetter, DeclareGroup, DeclareTopic, Describe, Found, ListDeadLetters, Page, ResolveDeadLetters,
            Resolved,
        },
        native::{Join, Receipt, Receive, Settle, Subscription, Take},
        report::{GroupReport, Report},
    },
};

const TOPIC: &str = "orders";
const GROUP: &str = "billing";
const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

/// `ORDERLY_SEEDS=FIRST..END` runs other seeds, or replays one.
pub fn seeds(default: Range<u64>) -> Range<u64> {
    let parse = |text: String| text.split_once("..").map(|(first, end)| first.parse().unwrap()..end.parse().unwrap());
    std::env::var("ORDERLY_SEEDS").ok().and_then(parse).unwrap_or(default)
}

/// Commits everything at once, and applies it to a follower by way of its encoding.
#[derive(Default)]
struct MemoryLog {
    queues: BTreeMap<QueueId, Vec<(Stamp, Stored)>>,
    follower: State,
    position: u64,
    /// How many messages there were at each point where an entry could end.
    boundaries: Vec<u64>,
    /// How often an index was looked into, and a message read.
    lookups: Cell<u64>,
    reads: Cell<u64>,
    messages_are_cold: bool,
    changes: u64,
    /// Makes the changes from this one on count as uncommitted.
    stuck_at: Option<u64>,
}

impl Log for MemoryLog {
    fn append(&mut self, stamp: &Stamp, message: &Message) -> u32 {
        self.position += 1;
        let stored = Stored {
            offset: stamp.offset,
            position: self.position,
            stored_at: stamp.traits.stored_at,
            message: message.clone(),
        };
        self.queues.entry(stamp.queue).or_default().push((*stamp, stored));
        self.follower.stored(stamp, message.size() as u32);
        message.size() as u32
    }

    fn record(&mut self, change: &Change) {
        self.changes += 1;
        let mut bytes = Vec::new();
        change.encode(&mut bytes);
        self.follower.apply(Change::decode(&bytes).unwrap());
    }

    fn boundary(&mut self) {
        self.boundaries.push(self.position);
    }

    fn uncommitted(&self) -> Range<u64> {
        self.stuck_at.unwrap_or(self.changes)..self.changes
    }

    fn end(&self, queue: QueueId) -> Offset {
        self.queues.get(&queue).map_or(0, |messages| messages.len() as Offset)
    }

    fn entries(&self, queue: QueueId, offsets: Range<Offset>, _: Offset) -> Result<Vec<IndexEntry>> {
        self.lookups.update(|count| count + 1);
        let entry = |offset| {
            let (stamp, stored) = &self.queues[&queue][offset as usize];
            let entry =
                IndexEntry { position: stored.position, size: stored.message.size() as u32, traits: stamp.traits };
            if stored.position == 0 { IndexEntry::default() } else { entry }
        };
        Ok((offsets.start..offsets.end.min(self.end(queue))).map(entry).collect())
    }

    fn read(&self, queue: QueueId, offset: Offset) -> Result<(Stamp, Stored)> {
        self.reads.update(|count| count + 1);
        let found = self.queues.get(&queue).and_then(|messages| messages.get(offset as usize));
        found.filter(|(_, stored)| stored.position != 0).cloned().ok_or_else(|| Refusal::invalid("not stored"))
    }

    fn is_in_memory(&self, wanted: &Wanted) -> bool {
        !(self.messages_are_cold && matches!(wanted, Wanted::Message(..) | Wanted::Messages(..)))
    }
}

impl MemoryLog {
    /// Drops all that compaction may drop, so that a later need for it shows.
    fn compact(&mut self) {
        let mut originals = Vec::new();
        for (queue, offsets, is_pending) in self.follower.pending_letters() {
            let letters = offsets
                .map(|offset| &self.queues[&queue][offset as usize])
                .filter(|(stamp, _)| is_pending(stamp.traits.key, stamp.offset));
            originals.extend(letters.filter_map(|(_, copy)| pending_origin(&copy.message)));
        }
        let unsettled = self.follower.unsettled();
        for (queue, floor, held) in self.follower.extents() {
            for (stamp, stored) in self.queues.get_mut(&queue).into_iter().flatten().take(held.start as usize) {
                let entry = IndexEntry { traits: stamp.traits, ..IndexEntry::default() };
                if stamp.offset < floor
                    || !(unsettled(queue, stamp.offset, &entry) || originals.contains(&(queue, stamp.offset)))
                {
                    stored.position = 0;
                }
            }
        }
    }
}

/// Requests that the broker serves in several turns.
impl Turn<'_> {
    fn standings(&self, queue: QueueId, entries: &[(Offset, IndexEntry)], messages: &[Stored]) -> Result<Vec<Found>> {
        let mut found: Vec<_> = messages.iter().cloned().map(Found::from).collect();
        for group in self.groups_to_query(queue) {
            self.standings_in(group, queue, entries)?.add_to(&mut found);
        }
        Ok(found)
    }

    fn in_all_parts(&mut self, hand: impl Fn(&mut Self) -> Result<Dispatched>) -> Result<Dispatched> {
        let mut handed = hand(self)?;
        for _ in 0..handed.waiting.other_parts {
            if handed.is_empty() {
                let interests = handed.waiting.interests;
                handed = hand(self)?;
                handed.waiting.interests.extend(interests);
            }
        }
        Ok(handed)
    }

    fn read_letters(&self, page: &LetterPage) -> Result<Vec<Stored>> {
        let offsets = page.letters.iter().map(|(offset, _)| *offset);
        self.log.need(offsets.map(|offset| Wanted::Message(page.queue.unwrap(), offset)))?;
        page.letters.iter().map(|(offset, _)| Ok(self.log.read(page.queue.unwrap(), *offset)?.1)).collect()
    }

    fn list_at_once(&self, request: &ListDeadLetters) -> Result<Page<DeadLetter>> {
        let page = self.letters_to_list(request)?;
        self.list_dead_letters(&page, &self.read_letters(&page)?)
    }

    fn resolve_at_once(&mut self, request: &ResolveDeadLetters) -> Result<Resolved> {
        let page = self.letters_to_resolve(request)?;
        self.resolve_dead_letters(request, &page, &self.read_letters(&page)?)
    }
}

struct Shard {
    leader: Leader,
    log: MemoryLog,
    resends: Resends,
    now: Now,
    term: u64,
}

/// One delivery, as a test sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Got {
    receipt: Receipt,
    attempt: u32,
    run: bool,
    body: String,
}

fn message(key: &str, body: &str) -> Message {
    Message {
        body: body.to_owned().into(),
        properties: Properties::from_pairs([(properties::KEY, key)]).unwrap(),
        ..Message::default()
    }
}

fn bodies(got: &[Got]) -> Vec<&str> {
    got.iter().map(|got| got.body.as_str()).collect()
}

fn retry() -> Outcome {
    Outcome::Retry { after: None, error: "no".into() }
}

fn give_up() -> Outcome {
    Outcome::GiveUp { error: "never".into() }
}

impl Shard {
    /// With a topic of one queue.
    fn new(change: impl FnOnce(&mut TopicConfig)) -> Self {
        let now = Now { wall: 1_000_000, steady: Steady::START };
        let leader = Leader::new(State::default(), Settings::default(), 1, now);
        let (mut shard, mut config) = (
            Self { leader, log: MemoryLog::default(), resends: Resends::default(), now, term: 1 },
            TopicConfig::new(TOPIC, 1),
        );
        change(&mut config);
        shard.turn().raise_level(FEATURE_LEVEL);
        shard.turn().declare_topic(DeclareTopic { config, replacing: None }).unwrap();
        shard
    }

    fn with_group(change: impl FnOnce(&mut GroupConfig)) -> Self {
        let mut shard = Self::new(|_| ());
        shard.declare(change);
        shard
    }

    fn declare(&mut self, change: impl FnOnce(&mut GroupConfig)) {
        let mut config = GroupConfig::new(GROUP, [TOPIC]);
        change(&mut config);
        self.turn().declare_group(DeclareGroup { config, replacing: None }).unwrap();
    }

    fn turn(&mut self) -> Turn<'_> {
        self.leader.turn(&mut self.log, &mut self.resends, self.now)
    }

    fn wait(&mut self, millis: Millis) {
        self.now = Now { wall: self.now.wall + millis, steady: self.now.steady + millis };
        while self.turn().release_delayed() {}
        self.turn().tick();
        self.log.compact();
    }

    /// The follower takes over, by way of a checkpoint.
    fn fail_over(&mut self) {
        let mut state: State = rmp_serde::from_slice(&rmp_serde::to_vec_named(&self.log.follower).unwrap()).unwrap();
        state.restore();
        self.term += 1;
        self.leader = Leader::new(state, self.leader.live.settings.clone(), self.term, self.now);
    }

    /// Each message's key is the first letter of its body.
    fn send(&mut self, bodies: &str) {
        for body in bodies.split(' ') {
            self.turn().send(TOPIC, None, &[(0, message(&body[..1], body))]).unwrap();
        }
    }

    fn try_join(&mut self, member: &str, filter: &str, holding: Vec<Token>) -> Result<u64> {
        let subscriptions = vec![Subscription { topic: TOPIC.into(), filter: filter.into() }];
        let join = Join { group: GROUP.into(), member: member.into(), instance: 1, attempt: 0, subscriptions, holding };
        Ok(self.turn().join(join, ADDRESS)?.session)
    }

    fn join(&mut self, member: &str) -> u64 {
        self.try_join(member, "*", Vec::new()).unwrap()
    }

    /// Repeats `hand` while it has more to look at, as a long poll does.
    fn poll(&mut self, hand: impl Fn(&mut Turn<'_>) -> Result<Dispatched>) -> Result<(Vec<Got>, Vec<Token>)> {
        loop {
            let mut turn = self.turn();
            let handed = turn.in_all_parts(&hand)?;
            if turn.effects.unfinished && handed.handouts.is_empty() && handed.recalled.is_empty() {
                continue;
            }
            let mut got = Vec::new();
            for Handout { topic, queue, token, run, messages, attempts } in handed.handouts {
                for ((offset, _), attempt) in messages.into_iter().zip(attempts) {
                    let body = String::from_utf8(self.log.read(queue, offset)?.1.message.body.into()).unwrap();
                    got.push(Got {
                        receipt: Receipt { topic: topic.clone(), queue: queue.number, offset, token },
                        attempt,
                        run,
                        body,
                    });
                }
            }
            return Ok((got, handed.recalled));
        }
    }

    fn try_receive(&mut self, member: &str, session: u64, most: u32) -> Result<(Vec<Got>, Vec<Token>)> {
        let (group, member) = (GROUP.into(), member.into());
        let request = Receive {
            group,
            member,
            session,
            capacity: most,
            prefetch_messages: most,
            prefetch_bytes: u32::MAX,
            wait: 0,
        };
        self.poll(|turn| turn.receive(&request, 0))
    }

    fn receive(&mut self, member: &str, session: u64) -> Vec<Got> {
        self.try_receive(member, session, 100).unwrap().0
    }

    fn take(&mut self, member: &str, filter: &str, hold: Millis, request_id: u64) -> Vec<Got> {
        self.try_take(member, filter, hold, request_id).unwrap()
    }

    fn try_take(&mut self, member: &str, filter: &str, hold: Millis, request_id: u64) -> Result<Vec<Got>> {
        let (group, member, subscription) =
            (GROUP.into(), member.into(), Subscription { topic: TOPIC.into(), filter: filter.into() });
        let request = Take { group, member, subscription, max_messages: 100, hold, renews: false, request_id, wait: 0 };
        self.poll(|turn| turn.take(&request, ADDRESS)).map(|(got, _)| got)
    }

    /// Whether the outcome counted.
    fn settle(&mut self, member: &str, got: &Got, outcome: Outcome) -> bool {
        let request = Settle {
            group: GROUP.into(),
            member: member.into(),
            outcomes: vec![(got.receipt.clone(), outcome)],
            release: Vec::new(),
        };
        self.turn().settle(request).unwrap().stale.is_empty()
    }

    fn report(&mut self) -> Report {
        self.turn().describe(&Describe::default())
    }

    fn group(&mut self) -> GroupReport {
        self.report().groups.remove(0)
    }
}
