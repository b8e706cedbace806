//! Handing out single messages, each under a grant of its key.

use rustc_hash::FxHashMap;

use super::dispatch::Round;
use crate::{
    model::{IndexEntry, KeyId, Offset, Ordering, TagFilter, lone_key},
    shard::{
        Change, Result, SCAN_BUDGET, Turn, Wanted,
        failures::{attempts::SUSPECT_AFTER_CRASHES, retries::Addressee},
        progress::{Allowance, unit_of},
        slots::order::{Delivery, Wait},
        state::{
            group::MemberId,
            lane::{Failure, Hold, LaneId, OpenKey, Out},
        },
    },
};

impl Turn<'_> {
    /// Gives a pop consumer the first message of a queue that keeps its order. Messages that keep no order with any
    /// other do not wait for each other, so it can get several of those.
    pub(super) fn hand_out_heads(&mut self, id: LaneId, filter: &TagFilter, round: &mut Round) -> Result<()> {
        if !round.wants_keys() || self.state.lane(id).is_held_up_in_order() {
            return Ok(());
        }
        while round.wants_keys() {
            self.log.boundary();
            let (lane, from) = (self.state.lane(id), self.resume_at(id));
            let mut picked = self.pick_deliverable(id, from, filter, Allowance::ONE)?;
            while picked.messages.is_empty() && picked.next < lane.cursor {
                picked = self.pick_deliverable(id, picked.next, filter, Allowance::ONE)?;
            }
            if let Some(held) = self.hold_back(id, &mut picked) {
                return self.wait_in_turn(id, held, !self.state.lane(id).is_held_up());
            }
            let Some((offset, entry)) = picked.messages.pop() else {
                self.effects.unfinished |= picked.next - from >= SCAN_BUDGET;
                return self.settle_through(id, picked.next);
            };
            let lane = self.state.lane(id);
            let (key, is_lone) = (entry.traits.key, entry.traits.key == lone_key(offset));
            if lane.is_held_up() && (!is_lone || (offset >= lane.cursor && self.openable_keys(id) == 0)) {
                break;
            }
            self.open_head(id, offset, key)?;
            let open = self.state.lane(id).open[&key].clone();
            if is_lone && !self.may_try(id, key, open.failure_at(offset), round.member) {
                break;
            }
            self.hand_out(id, key, open, (offset, entry), round);
            if !is_lone {
                break;
            }
        }
        Ok(())
    }

    fn hand_out(&mut self, id: LaneId, key: KeyId, open: OpenKey, message: (Offset, IndexEntry), round: &mut Round) {
        let shared = round
            .handouts
            .last()
            .filter(|last| last.queue == id.queue && last.token == self.state.last_token && !last.run);
        let token = shared.map_or(self.state.last_token + 1, |last| last.token);
        self.add(&mut round.handouts, id.queue, (token, false), message, Some(&open));
        round.keys -= 1;
        round.reply.spend(&message.1);
        let out = Out { member: round.member, token, offset: message.0, pop: round.pop };
        self.emit(Change::Key(id, key, Some(OpenKey { hold: Hold::Out(out), ..open })));
        self.state.time_grant(id, key, self.now.steady);
    }

    pub(super) fn hand_out_keys(
        &mut self,
        id: LaneId,
        ordering: Ordering,
        filter: &TagFilter,
        round: &mut Round,
    ) -> Result<()> {
        let (mut after, mut budget) = ((0, KeyId::NONE), SCAN_BUDGET);
        while round.wants_keys() {
            self.log.boundary();
            let lane = self.state.lane(id);
            let Some(&(lowest, key)) = lane.by_hold.ready.range(after..).next() else {
                return if round.draining && !self.is_retry_queue(id.queue) {
                    Ok(())
                } else {
                    self.open_keys(id, ordering, filter, round)
                };
            };
            if budget == 0 {
                self.effects.unfinished = true;
                break;
            }
            after = (lowest, key);
            let past = key.0.checked_add(1).map_or((lowest + 1, KeyId::NONE), |next| (lowest, KeyId(next)));
            if !self.is_for_round(id, key, round)? {
                after = past;
                continue;
            }
            let Some((offset, entry)) = self.next_of(id, ordering, key, &mut budget)? else { continue };
            let open = self.state.lane(id).open[&key].clone();
            if !filter.wants_hash(entry.traits.tag) {
                self.settle_one(id, key, offset);
            } else if let Some(wait) = self.gate(id).and_then(|gate| gate.wait(key, offset, Delivery::ByKey)) {
                match wait {
                    Wait::Queue(queue) => self.wait_for_queue(id, queue, false)?,
                    Wait::Key | Wait::Token => self.put_behind(id, key, open, offset),
                }
                after = past;
            } else if self.may_try(id, key, open.failure_at(offset), round.member) {
                self.hand_out(id, key, open, (offset, entry), round);
            } else {
                after = past;
            }
        }
        Ok(())
    }

    /// False for an open copy in a retry queue that came from a topic which the request is not for.
    fn is_for_round(&mut self, id: LaneId, key: KeyId, round: &Round) -> Result<bool> {
        if round.retries != Some(id.queue.topic) {
            return Ok(true);
        }
        let addressee = self.addressee(id, key.offset(), |origin| {
            self.state.topic_ids.get(origin).is_some_and(|id| round.topics.contains(id))
        });
        self.log.check_postponed()?;
        if addressee != Addressee::This {
            self.leave_copy(id, key.offset(), addressee)?;
        }
        Ok(addressee == Addressee::This)
    }

    /// Whether a member may have this message. It gets one suspect of crashes at a time, so that an innocent message is
    /// not blamed along with the guilty one.
    fn may_try(&mut self, id: LaneId, key: KeyId, failure: Option<&Failure>, member: MemberId) -> bool {
        if failure.is_none_or(|failure| failure.crashes < SUSPECT_AFTER_CRASHES) {
            return true;
        }
        let group = self.state.group_mut(id.group);
        let last = group.live_member(member).suspect.and_then(|(queue, key)| group.lanes.get(&queue)?.open.get(&key));
        let free = last.is_none_or(|open| open.failure.is_none() || open.out().is_none_or(|out| out.member != member));
        if free {
            group.live_member(member).suspect = Some((id.queue, key));
        }
        free
    }

    /// The first unsettled message of a ready key. `None` if the search has only moved the key's `from`.
    fn next_of(
        &mut self,
        id: LaneId,
        ordering: Ordering,
        key: KeyId,
        budget: &mut Offset,
    ) -> Result<Option<(Offset, IndexEntry)>> {
        let lane = self.state.lane(id);
        let open = &lane.open[&key];
        let from = lane.first_again(key).or(lane.live.next_of.get(&key).copied()).unwrap_or(open.from);
        let (mut found, mut seen) = (None, FxHashMap::default());
        let next = self.scan(id.queue, from..lane.cursor, 1, |offset, entry| {
            let other = unit_of(ordering, offset, entry);
            if other == key {
                found = Some((offset, *entry));
            } else if lane
                .open
                .get(&other)
                .is_some_and(|open| open.hold == Hold::Ready && (from..=offset).contains(&open.from))
            {
                // With many keys behind the cursor, one search finds the next message of most of them.
                seen.entry(other).or_insert(offset);
            }
            found.is_none()
        })?;
        *budget = budget.saturating_sub(next - from + 1);
        let rest = (next < lane.cursor).then(|| OpenKey { from: open.from.max(next), ..open.clone() });
        self.state.live_lane(id).next_of.extend(seen);
        if found.is_none() {
            assert!(rest.is_some(), "an open key has a message below the cursor");
            self.emit(Change::Key(id, key, rest));
        }
        Ok(found)
    }

    /// Moves the cursor on, handing out the first message of each key that is not open yet.
    fn open_keys(&mut self, id: LaneId, ordering: Ordering, filter: &TagFilter, round: &mut Round) -> Result<()> {
        let from = self.state.lane(id).cursor;
        if from >= self.state.queue(id.queue).end {
            return Ok(());
        }
        let (room, lane) = (self.openable_keys(id), self.state.lane(id));
        let mut allowance = Allowance { messages: round.keys.min(round.reply.messages).min(room), ..round.reply };
        let (mut firsts, mut passed) = (Vec::new(), FxHashMap::<KeyId, u64>::default());
        let (gate, mut awaited) = (self.gate(id), None);
        let next = self.scan(id.queue, from..Offset::MAX, allowance.messages, |offset, entry| {
            let key = unit_of(ordering, offset, entry);
            awaited = gate.as_ref().and_then(|gate| gate.awaited_queue(key, offset));
            if allowance.is_spent() || awaited.is_some() {
                return false;
            } else if let Some(count) = passed.get_mut(&key) {
                *count += 1;
            } else if lane.open.contains_key(&key) {
                passed.insert(key, 1);
            } else if filter.wants_hash(entry.traits.tag) {
                allowance.spend(entry);
                passed.insert(key, 1);
                firsts.push((key, (offset, *entry)));
            }
            true
        })?;
        let retries = self.is_retry_queue(id.queue);
        self.log.need(firsts.iter().filter(|_| retries).map(|(_, (offset, _))| Wanted::Message(id.queue, *offset)))?;
        let opened = |(key, message): (KeyId, (Offset, IndexEntry))| {
            let ready = OpenKey::ready(message.0, passed.remove(&key).unwrap_or(1));
            Ok((key, message, if retries { self.retried_copy(id.queue, ready)? } else { ready }))
        };
        for (key, message, open) in firsts.into_iter().map(opened).collect::<Result<Vec<_>>>()? {
            if self.gate(id).is_some_and(|gate| gate.wait(key, message.0, Delivery::ByKey).is_some()) {
                self.put_behind(id, key, open, message.0);
                continue;
            } else if !retries {
                self.hand_out(id, key, open, message, round);
                continue;
            }
            self.emit(Change::Key(id, key, Some(open.clone())));
            self.move_cursor(id, message.0 + 1);
            if open.hold == Hold::Ready && self.is_for_round(id, key, round)? {
                self.hand_out(id, key, open, message, round);
            } else {
                self.effects.unfinished = true;
            }
        }
        for (key, count) in passed {
            let open = &self.state.lane(id).open[&key];
            self.emit(Change::Key(id, key, Some(OpenKey { pending: open.pending + count, ..open.clone() })));
        }
        self.effects.unfinished |= next - from >= SCAN_BUDGET;
        self.move_cursor(id, next);
        self.end_wait(id);
        awaited.map_or(Ok(()), |queue| self.wait_for_queue(id, queue, true))
    }
}
