//! What follows a delivery: success, a retry, or the end of its attempts.

use crate::{
    model::{KeyId, Offset, Ordering, Outcome, Refusal, RefusalKind::Stale, limits},
    shard::{
        Change, Result, Turn, Wanted,
        failures::attempts::Failed,
        progress::unit_of,
        state::{
            group::{GroupId, MemberId},
            lane::{Hold, LaneId, Out},
        },
    },
    wire::native::{Extend, Receipt, Settle, Settled},
};

impl Turn<'_> {
    pub fn settle(&mut self, request: Settle) -> Result<Settled> {
        Refusal::past_limit("outcomes in one request", request.outcomes.len(), limits::BATCH_MESSAGES)?;
        let group = self.progress_group(&request.group, &request.member);
        let member = self.find_member(&request.group, &request.member).map(|(_, member)| member);
        if let Some((group, member)) = self.find_pop_consumer(&request.group, &request.member) {
            self.prolong(group, member);
        }
        let lanes: Vec<_> = request.outcomes.iter().map(|(receipt, _)| self.lane_of(group?, receipt)).collect();
        // A repeat would call the outcomes stale that had counted the first time.
        let known = lanes
            .iter()
            .zip(&request.outcomes)
            .filter_map(|(lane, (receipt, outcome))| Some(((*lane)?, receipt.offset, outcome)));
        self.log.need(known.clone().map(|(lane, offset, _)| Wanted::entry(lane.queue, offset)))?;
        let failing = known.filter_map(|(lane, offset, outcome)| match outcome {
            Outcome::Done | Outcome::Untouched => None,
            Outcome::Retry { .. } => Some((lane, offset, self.ordering_of(lane) == Ordering::None)),
            Outcome::GiveUp { .. } => Some((lane, offset, true)),
        });
        self.need_for_failures(&failing.collect::<Vec<_>>())?;
        self.log.no_postponing();
        let mut settled = Settled::default();
        for (at, (lane, (receipt, outcome))) in lanes.into_iter().zip(request.outcomes).enumerate() {
            let counted = match lane {
                Some(lane) => self.settle_receipt(lane, member, &receipt, outcome)?,
                None => false,
            };
            settled.stale.extend((!counted).then_some(at as u32));
        }
        if let Some((group, member)) = group.zip(member) {
            for token in request.release {
                if let Some(&queue) = self.state.groups[&group].leases.get(&(member, token)) {
                    self.emit(Change::Released(LaneId { group, queue }, true));
                }
            }
        }
        Ok(settled)
    }

    fn lane_of(&self, group: GroupId, receipt: &Receipt) -> Option<LaneId> {
        let lane = LaneId { group, queue: self.state.queue_id(&receipt.topic, receipt.queue).ok()? };
        self.is_begun(lane).then_some(lane)
    }

    pub(in crate::shard) fn key_at(&self, lane: LaneId, offset: Offset) -> Result<Option<KeyId>> {
        Ok(self.entry(lane.queue, offset)?.map(|entry| unit_of(self.ordering_of(lane), offset, &entry)))
    }

    /// The key that is out under `receipt`.
    fn held(&self, lane: LaneId, member: Option<MemberId>, receipt: &Receipt) -> Result<Option<(KeyId, Out)>> {
        let out = |key| Some((key, *self.state.lane(lane).open.get(&key)?.out()?));
        let found = self.key_at(lane, receipt.offset)?.and_then(out);
        Ok(found
            .filter(|(_, out)| (Some(out.member), out.token, out.offset) == (member, receipt.token, receipt.offset)))
    }

    /// Returns whether the outcome counts.
    fn settle_receipt(
        &mut self,
        id: LaneId,
        member: Option<MemberId>,
        receipt: &Receipt,
        outcome: Outcome,
    ) -> Result<bool> {
        let lane = self.state.lane(id);
        if lane.lease.is_some_and(|lease| (Some(lease.member), lease.token) == (member, receipt.token)) {
            return self.settle_in_run(id, receipt.offset, outcome);
        }
        if let Some((key, _)) = self.held(id, member, receipt)? {
            let counts = !lane.is_rewound();
            return self.conclude(id, key, receipt.offset, outcome).map(|()| counts);
        }
        // The member may be repeating a `Done` whose answer was lost. That counts if the message is settled.
        let repeated = outcome == Outcome::Done && lane.lease.is_none() && member.is_some();
        Ok(repeated && self.key_at(id, receipt.offset)?.is_some_and(|key| !lane.is_unsettled(key, receipt.offset)))
    }

    fn settle_in_run(&mut self, id: LaneId, offset: Offset, outcome: Outcome) -> Result<bool> {
        let lane = self.state.lane(id);
        let holder = lane.holder().expect("the lane is leased");
        let counts = !lane.is_rewound()
            && offset < lane.live.run.as_ref().map_or_else(|| self.log.end(id.queue), |run| run.next);
        if outcome == Outcome::Done {
            if counts {
                self.settle_through(id, offset + 1)?;
            }
            if let Some(run) = &mut self.state.live_lane(id).run {
                while let Some((_, size)) = run.unsettled.pop_front_if(|(first, _)| *first <= offset) {
                    run.bytes -= u64::from(size);
                }
                if run.unsettled.is_empty() {
                    run.unsettled.shrink_to_fit();
                }
            }
            self.wake_member(holder);
            return Ok(counts);
        }
        let key = self.key_at(id, offset)?.filter(|key| counts && lane.is_deliverable(*key, offset));
        if let Some(key) = key.filter(|_| outcome != Outcome::Untouched) {
            self.open_head(id, offset, key)?;
            self.conclude(id, key, offset, outcome)?;
        }
        self.emit(Change::Released(id, true));
        Ok(counts)
    }

    /// Ends the lease of a session consumer that has vanished, and charges the message that it was probably handling.
    pub(in crate::shard) fn abandon_run(&mut self, id: LaneId) -> Result<()> {
        let lane = self.state.lane(id);
        let run = lane.live.run.as_ref().filter(|_| !lane.is_rewound());
        if let Some((offset, next, alone)) =
            run.and_then(|run| Some((run.unsettled.front()?.0, run.next, run.unsettled.len() == 1)))
            && let Some(key) = self.key_at(id, offset)?.filter(|key| lane.is_deliverable(*key, offset))
        {
            self.open_head(id, offset, key)?;
            self.fail(id, key, offset, Failed::Crash { alone })?;
            // The member's last acknowledgements may have been lost, so any message of the run may have caused the
            // crash. They go out one at a time from here.
            let live = self.state.live_lane(id);
            live.alone_until = live.alone_until.max(next);
        }
        self.emit(Change::Released(id, false));
        Ok(())
    }

    /// Acts on the outcome for the first unsettled message of an open key.
    pub(in crate::shard) fn conclude(
        &mut self,
        id: LaneId,
        key: KeyId,
        offset: Offset,
        outcome: Outcome,
    ) -> Result<()> {
        match outcome {
            Outcome::Retry { after, error } => return self.fail(id, key, offset, Failed::Retry { after, error }),
            Outcome::GiveUp { error } => return self.fail(id, key, offset, Failed::GiveUp { error }),
            Outcome::Done if !self.state.lane(id).is_rewound() => self.settle_one(id, key, offset),
            Outcome::Done | Outcome::Untouched => self.take_back(id, key),
        }
        Ok(())
    }

    /// Ends a key's grant at no cost in attempts. After a reset the key was kept open only until its grant ended, so it
    /// closes.
    pub(in crate::shard) fn take_back(&mut self, id: LaneId, key: KeyId) {
        if self.state.lane(id).is_rewound() {
            self.emit(Change::Key(id, key, None))
        } else {
            self.set_hold(id, key, Hold::Ready)
        }
    }

    pub fn extend(&mut self, request: &Extend) -> Result<()> {
        let stale = || Stale.because("the delivery is no longer this member's: it was settled, or its time ran out");
        if request.hold > limits::HOLD_MAX {
            return Err(Refusal::invalid("a delivery can be held for at most 24 hours"));
        }
        let (group, member) = self.find_member(&request.group, &request.member).ok_or_else(stale)?;
        let lane = self.lane_of(group, &request.receipt).ok_or_else(stale)?;
        let (key, out) = self.held(lane, Some(member), &request.receipt)?.ok_or_else(stale)?;
        let (_, request_id) = out.pop.ok_or_else(stale)?;
        self.set_hold(lane, key, Hold::Out(Out { pop: Some((request.hold, request_id)), ..out }));
        self.state.time_grant(lane, key, self.now.steady);
        self.prolong(group, member);
        Ok(())
    }
}
