//! Judges a run from what its producers, handlers and observer wrote down. It uses nothing of the product.

mod history;

use std::collections::{BTreeMap, HashMap};

pub use history::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Acknowledged, and not at the place that the acknowledgement named.
    Lost,
    /// Stored or delivered, though never sent, refused, or not in the log.
    Invented,
    StoredTwice,
    /// Stored out of its producer's order, past a gap, or in another queue than its key's.
    Misplaced,
    /// A handler started before an earlier message of its key or queue was done.
    Overtaken,
    /// Never done, or passed by progress before it was.
    Skipped,
    TwoHolders,
    MovedBack,
}

pub type Violation = (Fault, String);

pub fn check(history: &History) -> Vec<Violation> {
    let mut first_done = HashMap::new();
    for handling in history.handlings.iter().filter(|handling| handling.done) {
        let first = first_done.entry(handling.id).or_insert(handling.ended);
        *first = handling.ended.min(*first);
    }
    let sends = history.sends.iter().map(|send| (send.id, send)).collect();
    let mut judge = Judge { history, sends, first_done, violations: Vec::new() };
    judge.storage();
    judge.gaps();
    judge.deliveries();
    judge.moved_keys();
    judge.holders();
    judge.progress();
    judge.violations
}

struct Judge<'a> {
    history: &'a History,
    sends: HashMap<Id, &'a Send>,
    first_done: HashMap<Id, Time>,
    violations: Vec<Violation>,
}

impl<'a> Judge<'a> {
    fn find(&mut self, fault: Fault, evidence: String) {
        self.violations.push((fault, evidence));
    }

    fn at(&self, Place { queue, offset }: Place) -> Option<Id> {
        self.history.queues.get(queue)?.get(offset).copied()
    }

    fn stored(&self) -> impl Iterator<Item = (Place, Id)> + use<'a> {
        let queues = self.history.queues.iter().enumerate();
        queues.flat_map(|(queue, ids)| ids.iter().enumerate().map(move |(offset, id)| (Place { queue, offset }, *id)))
    }

    /// The messages that must be handled one at a time share this.
    fn unit(&self, place: Place, id: Id) -> (usize, Option<&'a str>) {
        let key = self.sends.get(&id).map(|send| send.key.as_str());
        (place.queue, key.filter(|_| self.history.by_key))
    }

    fn done_by(&self, id: Id, time: Time) -> bool {
        self.first_done.get(&id).is_some_and(|done| *done <= time)
    }

    fn storage(&mut self) {
        for send in &self.history.sends {
            if matches!(send.answer, Answer::Stored(place) if self.at(place) != Some(send.id)) {
                self.find(Fault::Lost, format!("{send:?}"));
            }
        }
        let (mut places, mut latest, mut homes) = (HashMap::new(), HashMap::new(), HashMap::new());
        for (place, id) in self.stored() {
            let Some(&send) = self.sends.get(&id).filter(|send| send.answer != Answer::Refused) else {
                self.find(Fault::Invented, format!("{id:?} at {place:?} was refused or never sent"));
                continue;
            };
            if let Some(first) = places.insert(id, place) {
                self.find(Fault::StoredTwice, format!("{id:?} at {first:?} and {place:?}"));
            } else if let Some(later) = latest.insert((id.producer, place.queue), id).filter(|later| *later > id) {
                self.find(Fault::Misplaced, format!("{id:?} at {place:?} is behind {later:?}"));
            } else if *homes.entry(&send.key).or_insert(place.queue) != place.queue && !self.history.is_elastic {
                self.find(Fault::Misplaced, format!("key {} is in two queues", send.key));
            }
        }
    }

    fn gaps(&mut self) {
        let places: HashMap<_, _> = self.stored().map(|(place, id)| (id, place)).collect();
        let mut gaps = HashMap::new();
        for send in BTreeMap::from_iter(self.sends.clone()).into_values() {
            let chain = (send.id.producer, send.chain);
            if !places.contains_key(&send.id) {
                gaps.entry(chain).or_insert(send.id);
            } else if let Some(missing) = gaps.remove(&chain) {
                self.find(Fault::Misplaced, format!("{:?} is stored past the gap that {missing:?} left", send.id));
            }
        }
    }

    fn deliveries(&mut self) {
        let (mut latest, mut predecessors) = (HashMap::new(), HashMap::new());
        for (place, id) in self.stored() {
            predecessors.insert(place, latest.insert(self.unit(place, id), id));
            if !self.first_done.contains_key(&id) {
                self.find(Fault::Skipped, format!("{id:?} at {place:?} was never done"));
            }
        }
        for handling in &self.history.handlings {
            if self.at(handling.place) != Some(handling.id) {
                self.find(Fault::Invented, format!("{handling:?} is not in the log"));
            } else if let Some(earlier) =
                predecessors[&handling.place].filter(|id| !self.done_by(*id, handling.started))
            {
                self.find(Fault::Overtaken, format!("{handling:?} started before {earlier:?} was done"));
            }
        }
    }

    /// Across queues, only a producer's own order says which of a key's messages comes first.
    fn moved_keys(&mut self) {
        let places: BTreeMap<_, _> = self.stored().map(|(place, id)| (id, place)).collect();
        let (mut latest, mut predecessors, mut first_tokens) = (HashMap::new(), HashMap::new(), HashMap::new());
        for (id, place) in places.iter().filter(|(id, _)| self.sends.contains_key(id)) {
            let earlier = latest.insert((id.producer, &self.sends[id].key), *id);
            predecessors
                .extend(earlier.filter(|earlier| places[earlier].queue != place.queue).map(|earlier| (*id, earlier)));
        }
        for handling in
            self.history.handlings.iter().filter(|handling| self.first_done.get(&handling.id) == Some(&handling.ended))
        {
            first_tokens.insert(handling.id, handling.token);
        }
        for handling in &self.history.handlings {
            let Some(&earlier) = predecessors.get(&handling.id) else { continue };
            let is_replayed = |other: &Handling| other.id == earlier && other.started > handling.started;
            if !self.done_by(earlier, handling.started) {
                self.find(Fault::Overtaken, format!("{handling:?} started before {earlier:?} was done in its queue"));
            } else if handling.token < first_tokens[&earlier] {
                self.find(Fault::TwoHolders, format!("{handling:?} has a lower token than {earlier:?} had"));
            } else if self.history.reset_at.is_none() && self.history.handlings.iter().any(is_replayed) {
                self.find(Fault::Overtaken, format!("{earlier:?} came again in its queue after {handling:?}"));
            }
        }
    }

    fn holders(&mut self) {
        let mut handlings: Vec<_> = self.history.handlings.iter().collect();
        handlings.sort_by_key(|handling| handling.started);
        let mut latest: HashMap<_, &Handling> = HashMap::new();
        for next in handlings {
            let Some(last) = latest.insert(self.unit(next.place, next.id), next) else { continue };
            let same_member = next.member == last.member;
            let token_is_fresh = next.token > last.token || (next.token == last.token && same_member);
            // A handler may outlive its lease, which nothing can prevent. It had the margin left when it started.
            let may_have_expired = !same_member && next.started >= last.started + self.history.lease_margin;
            if !token_is_fresh || (next.started < last.ended && !may_have_expired) {
                self.find(Fault::TwoHolders, format!("{last:?} and then {next:?}"));
            }
        }
    }

    fn progress(&mut self) {
        let reset_at = self.history.reset_at;
        let may_move_back = |at: Time| reset_at.is_some_and(|reset_at| at >= reset_at);
        for queue in 0..self.history.queues.len() {
            // Each is further than the one before.
            let mut highs: Vec<&Progress> = Vec::new();
            for seen in self.history.progress.iter().filter(|seen| seen.place.queue == queue) {
                let reached = highs.last().map_or(0, |high| high.place.offset);
                // A deposed leader may still answer for a moment, with what it knew.
                let moved_back = |high: &&&Progress| seen.place.offset < reached && seen.term >= high.term;
                if let Some(high) = highs.last().filter(moved_back).filter(|_| !may_move_back(seen.at)) {
                    self.find(Fault::MovedBack, format!("{high:?} and then {seen:?}"));
                }
                let mut passed = (reached..seen.place.offset).map(|offset| self.at(Place { queue, offset }));
                if let Some(id) = passed.find(|id| !id.is_some_and(|id| self.done_by(id, seen.at))) {
                    self.find(Fault::Skipped, format!("{seen:?} passed {id:?} before it was done"));
                }
                highs.extend(Some(seen).filter(|seen| seen.place.offset > reached));
            }
            for handling in self.history.handlings.iter().filter(|handling| handling.place.queue == queue) {
                let known = highs[..highs.partition_point(|high| high.at < handling.started)].last();
                if let Some(high) =
                    known.filter(|high| handling.place.offset < high.place.offset && !may_move_back(handling.started))
                {
                    self.find(Fault::MovedBack, format!("{high:?} and then {handling:?}"));
                }
            }
        }
    }
}
