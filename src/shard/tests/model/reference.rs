//! The plain reference: for each message, whether it was handled or why it need not be.
//!
//! It hears from the handlers and from the operator, and compares that with the committed progress after each entry.

use std::rc::Rc;

use super::{
    super::*,
    log::{Entry, Record},
    tasks::*,
};
use crate::{
    model::{KeyId, OnExhausted, Ordering, TagFilter, names},
    shard::state::{filter::GroupFilter, group::Group},
    wire::admin::{Found, Passed, Resolution, Standing},
};

/// A property that says which slot a message was sent to.
pub const SLOT: &str = "slot";

pub enum Command {
    /// Each queue, with its start and the first offset that is to be delivered.
    Reset(Vec<(QueueId, Offset, Offset)>),
    Skip(u64),
    Resolve(Resolution),
}

/// A message as a client has it.
#[derive(Clone)]
pub struct Delivery {
    pub queue: QueueId,
    pub offset: Offset,
    pub message: Message,
    /// The turn that gave it out.
    pub turn: u64,
    pub token: Option<Token>,
}

/// Who runs a handler.
pub struct Reader<'a> {
    pub name: &'a str,
    pub process: &'a Rc<Process>,
    pub topics: &'a [&'static str],
    pub filter: &'a TagFilter,
}

#[derive(Debug, Default)]
struct Fate {
    /// The turn of the last reset, redrive or deletion that has asked for it anew. Earlier deliveries do not count.
    due_since: u64,
    /// The turn of the latest delivery on which a handler has succeeded.
    handled: u64,
    /// The token under which a handler last started on it.
    token: Token,
    successes: u32,
    failed: bool,
    redriven: bool,
    /// A dead letter or a retry stands in for it, and its key's later messages may go on.
    replaced: bool,
    excuses: Vec<Passed>,
    /// As the committed progress has it.
    settled: bool,
    parked: bool,
}

#[derive(Debug)]
struct Sent {
    shard: usize,
    topic: String,
    queue: QueueId,
    offset: Offset,
    key: KeyId,
    /// As its producer gave them.
    slot: u16,
    key_text: Option<String>,
    /// How many queues the topic had, unless slots were in use when it was stored.
    fixed_queues: Option<u16>,
    tag: String,
    /// By the group's filter as it was before the latest entry.
    excluded: bool,
    fate: Fate,
}

#[derive(Default)]
pub struct Reference {
    pub keeps_order: bool,
    /// Whether the group has members whose silence costs a message an attempt.
    pub counts_crashes: bool,
    /// Whether a handler has hung, so that a stock listener may be stuck on any message.
    pub has_hung: bool,
    messages: BTreeMap<u64, Sent>,
    /// The pending dead letters: shard, offset, key and message.
    letters: Vec<(usize, Offset, KeyId, u64)>,
    /// The highest token under which a handler has started on each key.
    tokens: FxHashMap<(usize, QueueId, KeyId), Token>,
    /// For each shard, the last turn that has asked for messages anew.
    rewound: [u64; 2],
    /// For each shard, the last turn that took work from its holder without waiting for it.
    seized: [u64; 2],
    /// For each shard, the last turn that deleted a topic or the group.
    deleted: [u64; 2],
    accepted: BTreeMap<(String, usize), TagFilter>,
    /// Who has consumed a topic on a shard, and with which filter.
    users: Vec<(usize, String, TagFilter, Rc<Process>)>,
}

pub fn number_of(message: &Message) -> u64 {
    str::from_utf8(&message.body).unwrap().parse().unwrap()
}

impl Fate {
    fn is_handled(&self) -> bool {
        self.handled > self.due_since
    }

    fn ask_anew(&mut self, turn: u64, redriven: bool) {
        (self.due_since, self.redriven) = (turn, redriven);
        self.excuses.clear();
    }
}

impl Sent {
    /// Whether `later` must wait for it.
    fn precedes(&self, later: &Self) -> bool {
        let is_same_key = self.key_text == later.key_text;
        (self.shard, self.queue.topic) == (later.shard, later.queue.topic)
            && match self.fixed_queues {
                Some(queues) => self.slot % queues == later.slot % queues && is_same_key,
                None => self.slot == later.slot && (is_same_key || self.key_text.is_none() || later.key_text.is_none()),
            }
    }

    /// Whether the group's progress has passed it, and whether it is parked.
    fn progress(&self, group: Option<&Group>) -> Option<(bool, bool)> {
        let (group, lane) = (group?, group?.lanes.get(&self.queue)?);
        let key = if group.ordering == Ordering::None { KeyId::of_offset(self.offset) } else { self.key };
        // After a reset, a key that is still out has no say.
        if lane.is_rewound() && lane.by_hold.out.contains_key(&key) {
            return Some((self.offset < lane.cursor, false));
        }
        Some((!lane.is_unsettled(key, self.offset), lane.is_parked_at(key, self.offset)))
    }
}

impl Reference {
    pub fn started(&mut self, reader: &Reader<'_>, delivery: &Delivery) {
        let (number, name) = (number_of(&delivery.message), reader.name);
        let Some(sent) = self.messages.get(&number) else { return };
        assert!(reader.topics.contains(&&*sent.topic), "{name} got #{number}, of a topic that it does not read");
        if delivery.queue != sent.queue || delivery.turn < self.deleted[sent.shard] {
            return;
        }
        assert!(reader.filter.wants(Some(&sent.tag)), "{name} got #{number}, which its filter excludes");
        let is_known = |user: &(_, String, _, _)| {
            (user.0, &user.1) == (sent.shard, &sent.topic) && Rc::ptr_eq(&user.3, reader.process)
        };
        if !self.users.iter().any(is_known) {
            self.users.push((sent.shard, sent.topic.clone(), reader.filter.clone(), reader.process.clone()));
        }
        if !self.keeps_order {
            return;
        }
        let token = delivery.token.unwrap_or_else(|| panic!("{name} got #{number} without a lease"));
        let highest = self.tokens.entry((sent.shard, sent.queue, sent.key)).or_default();
        assert!(
            token >= *highest || delivery.turn < self.seized[sent.shard],
            "{name} starts #{number} after a later holder has started on its key"
        );
        *highest = token.max(*highest);
        for (earlier, other) in self.messages.range(..number).filter(|(_, other)| other.precedes(sent)) {
            // What is handled and not settled can come again, and in another queue nothing would then follow it.
            let may_pass = other.fate.settled
                || (other.fate.is_handled() && other.queue == sent.queue)
                || other.fate.due_since > delivery.turn
                || !reader.filter.wants(Some(&other.tag));
            assert!(may_pass, "{name} starts #{number} before #{earlier}, which precedes it: {other:?}");
            let is_stale = delivery.turn < self.seized[sent.shard].max(self.rewound[sent.shard]);
            assert!(
                other.queue == sent.queue || other.fate.token <= token || is_stale,
                "{name} starts #{number} under a lower token than #{earlier} had: {other:?}"
            );
        }
        self.messages.get_mut(&number).unwrap().fate.token = token;
    }

    pub fn ended(&mut self, delivery: &Delivery, succeeded: bool) {
        let Some(Sent { fate, .. }) = self.messages.get_mut(&number_of(&delivery.message)) else { return };
        if succeeded {
            (fate.handled, fate.successes) = (fate.handled.max(delivery.turn), fate.successes + 1);
        } else {
            fate.failed = true;
        }
    }

    /// Takes in an entry that `log` has just committed.
    pub(super) fn follow(&mut self, shard: usize, entry: &Entry, log: &MemoryLog) {
        let state = &log.follower;
        let mut moved = false;
        for record in &entry.records {
            match record {
                Record::Message(stamp, message) => self.stored(shard, (stamp, message), entry, state),
                Record::Change(change) => {
                    moved |= !matches!(change, Change::InStep(..) | Change::Member { .. } | Change::Granted(..));
                    self.changed(shard, change, entry, state);
                }
            }
        }
        if let Some(Command::Reset(_) | Command::Resolve(_)) = entry.command {
            self.rewound[shard] = entry.turn;
        }
        if let Some(Command::Reset(queues)) = &entry.command {
            queues.iter().for_each(|queue| self.reset(shard, *queue, entry.turn, state));
        }
        if moved {
            self.compare(shard, entry.turn, log);
        }
    }

    fn stored(&mut self, shard: usize, (stamp, message): (&Stamp, &Message), entry: &Entry, state: &State) {
        let (number, topic) = (number_of(message), state.topic_of(stamp.queue));
        let Stamp { queue, offset, traits } = *stamp;
        if !names::is_system_topic(topic) {
            let excluded = !state.filter(GROUP, topic).wants(message.tag());
            let (topic, tag) = (topic.into(), message.tag().unwrap().into());
            let (slot, key_text) = (message.properties.parsed(SLOT).unwrap(), message.key().map(Into::into));
            let found = &state.topics[&queue.topic];
            let widened = found.table.as_ref().and_then(|table| table.widened);
            let fixed_queues = (!found.table.as_ref().is_some_and(|table| table.names_slots()))
                .then(|| widened.map_or(found.config.queues(), |(queues, _)| queues));
            let (key, fate) = (traits.key, Fate::default());
            self.messages.insert(
                number,
                Sent { shard, topic, queue, offset, key, slot, key_text, fixed_queues, tag, excluded, fate },
            );
            return;
        }
        let is_letter = names::dead_letter_group(topic).is_some();
        if is_letter {
            self.letters.push((shard, offset, traits.key, number));
        }
        let skipped = matches!(entry.command, Some(Command::Skip(_)));
        if let Some(Command::Skip(meant)) = entry.command {
            assert_eq!(number, meant, "a skip took another message");
            self.seized[shard] = entry.turn;
        }
        let Some(sent) = self.messages.get_mut(&number) else { return };
        if !is_letter {
            sent.fate.replaced |= !self.keeps_order;
            return;
        }
        let config = &state.groups[&state.group_ids[GROUP]].config;
        let policy = config.retry.on_exhausted;
        let is_orphan = !self.keeps_order && !config.topics.contains(&sent.topic);
        let excluded = is_orphan || !state.filter(GROUP, &sent.topic).wants(Some(&sent.tag));
        assert!(
            skipped
                || excluded
                || (policy != OnExhausted::Block && (sent.fate.failed || self.counts_crashes || self.has_hung)),
            "#{number} became a dead letter for no reason: {sent:?}"
        );
        sent.fate.replaced |=
            !self.keeps_order || policy != OnExhausted::ParkKey || excluded || (skipped && sent.key == KeyId::NONE);
    }

    fn changed(&mut self, shard: usize, change: &Change, entry: &Entry, state: &State) {
        match change {
            Change::TopicDeleted(topic) => {
                self.messages.retain(|_, sent| (sent.shard, sent.queue.topic) != (shard, *topic));
                self.note_deletion(shard, entry.turn);
            }
            Change::GroupDeleted(_) => {
                for sent in self.messages.values_mut().filter(|sent| sent.shard == shard) {
                    let settled = sent.offset < state.queue(sent.queue).start;
                    let excuses = settled.then_some(Passed::BeforeStart).into_iter().collect();
                    sent.fate =
                        Fate { due_since: entry.turn, settled, excuses, failed: sent.fate.failed, ..Fate::default() };
                }
                self.letters.retain(|letter| letter.0 != shard);
                self.note_deletion(shard, entry.turn);
            }
            Change::Resolved { key, below, .. } => {
                let Some(Command::Resolve(resolution)) = entry.command else { panic!("nobody resolved these letters") };
                let chosen = |letter: &mut (usize, Offset, KeyId, u64)| {
                    letter.0 == shard
                        && letter.1 < *below
                        && key.is_none_or(|key| key.without_slot() == letter.2.without_slot())
                };
                for (.., number) in self.letters.extract_if(.., chosen) {
                    // After a reset it is on its way already.
                    let Some(Sent { fate, .. }) = self.messages.get_mut(&number) else { continue };
                    match resolution {
                        _ if self.keeps_order && !fate.settled && !fate.parked => {}
                        Resolution::Redrive if !fate.settled && !fate.parked => {}
                        Resolution::Redrive => {
                            fate.ask_anew(entry.turn, true);
                            fate.replaced &= !self.keeps_order;
                        }
                        Resolution::Discard => fate.excuses.push(Passed::Discarded),
                    }
                }
            }
            // Its members are refused a topic that it no longer lists.
            Change::Group { config, .. } => {
                self.users.retain(|user| user.0 != shard || config.topics.contains(&user.1))
            }
            // That is how a shard forgets the filter of a group that it never had.
            Change::Filter { filter, .. } if filter.tags().is_everything() && !state.group_ids.contains_key(GROUP) => {
                self.note_deletion(shard, entry.turn)
            }
            Change::Filter { topic, filter, .. } => self.filter_changed(shard, topic, filter),
            _ => {}
        }
    }

    fn note_deletion(&mut self, shard: usize, turn: u64) {
        self.deleted[shard] = turn;
        self.users.retain(|user| user.0 != shard);
        self.accepted.retain(|(_, found), _| *found != shard);
    }

    fn filter_changed(&mut self, shard: usize, topic: &str, filter: &GroupFilter) {
        for (_, _, own, process) in self.users.iter().filter(|user| (user.0, &*user.1) == (shard, topic)) {
            assert!(own == filter.tags() || process.troubled.get(), "a filter was replaced while a member used it");
        }
        self.accepted.remove(&(topic.into(), shard));
        if let GroupFilter::Accepted(filter) = filter {
            let other = self.accepted.get(&(topic.into(), 1 - shard));
            assert!(other.is_none_or(|other| other == filter), "two shards accept different filters for {topic}");
            self.accepted.insert((topic.into(), shard), filter.clone());
        }
    }

    fn reset(&mut self, shard: usize, (queue, start, first): (QueueId, Offset, Offset), turn: u64, state: &State) {
        let group = Some(&*state.groups[&state.group_ids[GROUP]]);
        for (number, sent) in self.messages.iter_mut().filter(|(_, sent)| (sent.shard, sent.queue) == (shard, queue)) {
            // Before the queue's start, only what is unsettled is still there.
            let comes = sent.offset >= first && (sent.offset >= start || !sent.fate.settled);
            if comes {
                sent.fate.ask_anew(turn, false);
                sent.fate.replaced &= !self.keeps_order;
            } else if !sent.fate.settled {
                sent.fate.excuses.push(Passed::Reset);
            }
            assert_eq!(
                sent.progress(group).unwrap().0,
                !comes,
                "a reset to {first} is wrong about #{number}: {sent:?}"
            );
        }
    }

    fn compare(&mut self, shard: usize, turn: u64, log: &MemoryLog) {
        let state = &log.follower;
        let group = state.group_ids.get(GROUP).map(|id| &*state.groups[id]);
        for (number, sent) in self.messages.iter_mut().filter(|(_, sent)| sent.shard == shard) {
            let (settled, parked) = sent.progress(group).unwrap_or((sent.fate.settled, false));
            let excluded = !state.filter(GROUP, &sent.topic).wants(Some(&sent.tag));
            let was_excluded = std::mem::replace(&mut sent.excluded, excluded);
            if settled && !sent.fate.settled {
                if (excluded || was_excluded) && !sent.fate.redriven {
                    sent.fate.excuses.push(Passed::Filtered);
                }
                let fate = &sent.fate;
                assert!(
                    fate.is_handled() || fate.replaced || !fate.excuses.is_empty(),
                    "progress passed #{number}, which was not handled: {sent:?}"
                );
            } else if !settled {
                assert!(!sent.fate.settled || sent.fate.due_since == turn, "progress went back to #{number}: {sent:?}");
                assert!(log.queues[&sent.queue][sent.offset as usize].1.position != 0, "#{number} was deleted unread");
            }
            (sent.fate.settled, sent.fate.parked) = (settled, parked);
        }
    }

    /// Checks what a query says. With `sees_copies`, it had the budget to read all dead letters and retries.
    pub fn check_standing(&self, found: &Found, sees_copies: bool) {
        let number = number_of(&found.stored.message);
        let (sent, Some((_, standing))) = (&self.messages[&number], found.groups.first()) else { return };
        let (fate, passed) = (&sent.fate, found.passed.first().map(|(_, passed)| *passed));
        let agrees = match (standing, passed) {
            (Standing::Done, _) if fate.replaced && !sees_copies => fate.settled,
            (Standing::Done, None) => fate.settled && fate.handled > 0,
            (Standing::Done, Some(passed)) => fate.settled && (fate.excuses.contains(&passed) || fate.handled > 0),
            (Standing::DeadLettered, _) => self.letters.iter().any(|letter| letter.3 == number),
            (Standing::Retrying, _) => !fate.settled || fate.replaced || fate.redriven,
            // A handler can outlast a reset, and even the redrive that follows.
            (Standing::Delivered, _) if fate.redriven => true,
            (Standing::Waiting | Standing::Delivered | Standing::Blocked | Standing::Parked, _) => {
                !fate.settled || fate.excuses.contains(&Passed::Reset)
            }
        };
        assert!(agrees, "a query calls #{number} {standing:?}, {passed:?}: {sent:?}");
    }

    /// A message of one of `topics` that the group still owes its handlers.
    pub fn outstanding(&self, topics: &[&str]) -> Option<String> {
        let is_done = |fate: &Fate| fate.settled && (fate.is_handled() || !fate.excuses.is_empty());
        let found = self.messages.iter().find(|(_, sent)| topics.contains(&&*sent.topic) && !is_done(&sent.fate));
        found.map(|(number, sent)| format!("#{number}: {sent:?}"))
    }

    pub fn check_handled_once(&self, from: u64) {
        for (number, sent) in self.messages.range(from..) {
            assert!(sent.fate.successes <= 1, "#{number} was handled twice in a healthy group");
        }
    }
}
