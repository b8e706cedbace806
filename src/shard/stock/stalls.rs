//! Parking the message on which an orderly listener is stuck. By default such a listener retries for ever, and tells the
//! broker nothing.
//!
//! The broker goes by the listener's commits. They show that it is alive, and that it has not got past the message.

use super::Reader;
use crate::{
    model::{GroupConfig, KeyId, Millis, Offset, lone_key},
    shard::{
        Result, Steady, Turn,
        failures::disposition::Disposition,
        progress::{Allowance, unit_of},
        state::{
            group::MemberId,
            lane::{Failure, LaneId},
        },
    },
};

const LEAST_PATIENCE: Millis = 20_000;
/// Stock clients commit every 5 s. After a longer silence the client may have been frozen, so its time begins again.
const COMMITS_WITHIN: Millis = 12_000;
const LOOK_EVERY: Millis = 1_000;

/// The first message that a holder has been given and has not committed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stall {
    offset: Offset,
    since: Steady,
    seen_at: Steady,
}

/// How long a listener may work on one message: the handler's timeout, or else as long as the group's retries would take.
fn patience(config: &GroupConfig) -> Millis {
    config.handler_timeout.unwrap_or_else(|| config.retry.total_backoff()).max(LEAST_PATIENCE)
}

impl Turn<'_> {
    /// Call it after a commit that has counted.
    pub(super) fn watch_for_stall(&mut self, id: LaneId, member: MemberId) -> Result<()> {
        let (now, lane, progress) = (self.now.steady, self.state.lane(id), self.resume_at(id));
        let Reader::Reading(window) = self.reader(id, member) else { return Ok(()) };
        if lane.holder() != Some(member) || lane.live.moved_at + LOOK_EVERY > now {
            return Ok(());
        }
        let last = self.tenure(id, member).stall.filter(|stall| now < stall.seen_at + COMMITS_WITHIN);
        if window.next <= progress || last.is_some_and(|stall| now < stall.seen_at + LOOK_EVERY) {
            return Ok(());
        }
        let first = self.pick_deliverable(id, progress, self.state.filter_of(id), Allowance::ONE)?.messages.pop();
        let Some((offset, entry)) = first.filter(|(offset, _)| *offset < window.next) else { return Ok(()) };
        let key = unit_of(self.ordering_of(id), offset, &entry);
        let config = &self.state.groups[&id.group].config;
        let is_withheld = self.state.lane(id).live.is_waiting || config.paused;
        let since = last.filter(|stall| stall.offset == offset && !is_withheld).map_or(now, |stall| stall.since);
        if since + patience(config) <= now {
            self.park_stalled(id, (key, offset), now.since(since))?;
        }
        self.tenure(id, member).stall = Some(Stall { offset, since, seen_at: now });
        Ok(())
    }

    fn park_stalled(&mut self, id: LaneId, (key, offset): (KeyId, Offset), stalled_for: Millis) -> Result<()> {
        let disposition = self.disposition(id, (key, offset), self.exhaustion(id));
        if disposition == Disposition::Block
            || self.state.groups[&id.group].is_switching()
            || self.check_room_for_copies().is_err()
            || !self.would_free_others(id, (key, offset), disposition)?
        {
            return Ok(());
        }
        self.log.read(id.queue, offset)?;
        self.log.no_postponing();
        self.open_head(id, offset, key)?;
        let error = format!("the consumer has not finished it in {} s; see its log", stalled_for / 1_000);
        let since = self.now.time.saturating_sub(stalled_for);
        self.set_aside(id, key, Failure { offset, attempts: 1, crashes: 0, error, since }, disposition)?;
        self.restart_stock_holder(id);
        Ok(())
    }

    /// Whether any message waits for this one that would go on once it is set aside.
    fn would_free_others(&self, id: LaneId, (key, offset): (KeyId, Offset), disposition: Disposition) -> Result<bool> {
        let (lane, filter, ordering) = (self.state.lane(id), self.state.filter_of(id), self.ordering_of(id));
        let topic = &self.state.topics[&id.queue.topic];
        let awaited_below =
            topic.table.as_ref().map_or(0, |table| table.left_below()[usize::from(id.queue.number - topic.first)]);
        let picked = self.pick(id.queue, offset + 1, Allowance::ONE, |later, entry| {
            let other = unit_of(ordering, later, entry);
            let follows = disposition == Disposition::Park && key.is_ordered_with(other) && other != lone_key(later);
            !follows && filter.wants_hash(entry.traits.tag) && lane.is_deliverable(other, later)
        })?;
        Ok(!picked.messages.is_empty() || lane.cursor < awaited_below)
    }
}
