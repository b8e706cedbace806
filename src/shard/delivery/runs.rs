//! Handing out runs: a session consumer that leases a queue gets its messages ahead of its handler.

use super::dispatch::Round;
use crate::{
    model::{IndexEntry, TagFilter},
    shard::{
        Change, Result, SCAN_BUDGET, Turn,
        progress::Allowance,
        slots::order::Wait,
        state::lane::{LaneId, Lease},
    },
};

impl Turn<'_> {
    pub(super) fn extend_run(&mut self, id: LaneId, filter: &TagFilter, round: &mut Round) -> Result<()> {
        let lane = self.state.lane(id);
        let (Some(run), Some(lease), Some(prefetch)) = (&lane.live.run, lane.lease, round.prefetch) else {
            return Ok(());
        };
        let mut allowance = Allowance {
            messages: prefetch.messages.saturating_sub(run.unsettled.len()).min(round.reply.messages),
            bytes: prefetch.bytes.saturating_sub(run.bytes).min(round.reply.bytes),
        };
        if run.unsettled.front().map_or(run.next, |(first, _)| *first) < lane.live.alone_until {
            allowance.messages = allowance.messages.min(usize::from(run.unsettled.is_empty()));
        }
        let (mut next, mut idle, mut held) = (run.next, run.unsettled.is_empty(), None);
        if next < self.state.queue(id.queue).end && !allowance.is_spent() {
            let mut picked = self.pick_deliverable(id, next, filter, allowance)?;
            held = self.hold_back(id, &mut picked);
            let lane = self.state.lane(id);
            let failed_before = |offset, entry: &IndexEntry| {
                lane.open.get(&entry.traits.key).is_some_and(|open| open.failure_at(offset).is_some())
            };
            // A message that has failed goes out alone: it is likely to fail again, and a crash then points to it.
            let alone = picked.messages.iter().position(|(offset, entry)| failed_before(*offset, entry));
            let keep = alone.map_or(picked.messages.len(), |at| at.max(usize::from(idle)));
            picked.next = picked.messages.get(keep).map_or(picked.next, |(offset, _)| *offset);
            picked.messages.truncate(keep);
            for message in &picked.messages {
                round.reply.spend(&message.1);
                self.add(
                    &mut round.handouts,
                    id.queue,
                    (lease.token, true),
                    *message,
                    lane.open.get(&message.1.traits.key),
                );
            }
            self.effects.unfinished |= picked.next - next >= SCAN_BUDGET;
            let live = self.state.live_lane(id);
            if alone == Some(0) && idle {
                live.alone_until = live.alone_until.max(picked.messages[0].0 + 1);
            }
            let run = live.run.as_mut().expect("the run was there a moment ago");
            run.bytes += picked.messages.iter().map(|(_, entry)| u64::from(entry.size)).sum::<u64>();
            run.unsettled.extend(picked.messages.iter().map(|(offset, entry)| (*offset, entry.size)));
            (run.next, next, idle) = (picked.next, picked.next, run.unsettled.is_empty());
        }
        // What the filter or a parked key passes over needs no acknowledgement.
        if idle {
            self.settle_through(id, next)?;
        }
        if idle && held.is_some_and(|held| held.wait == Wait::Token) {
            self.recall(id, lease);
        }
        held.map_or(Ok(()), |held| self.wait_in_turn(id, held, idle))
    }

    /// Asks the holder for its lease. Returns true if the lease could end at once, because nothing is unsettled.
    pub(super) fn recall(&mut self, id: LaneId, lease: Lease) -> bool {
        let live = self.state.live_lane(id);
        let idle = live.run.as_ref().is_some_and(|run| run.unsettled.is_empty());
        if !std::mem::replace(&mut live.recalled, true) {
            self.state.group_mut(id.group).live_member(lease.member).recalled.push(lease.token);
        }
        if idle {
            self.emit(Change::Released(id, true));
        }
        idle
    }
}
