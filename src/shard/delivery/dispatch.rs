//! Serving a session or pop consumer's request: which queues it may draw on, and whether by lease or by key.

use std::net::SocketAddr;

use super::waiting::Waiting;
use crate::{
    model::{
        IndexEntry, Millis, Offset, QueueId, Refusal,
        RefusalKind::{Full, Stale},
        TagFilter, Token, TopicId, limits, names,
    },
    shard::{
        Change, Result, Sabotage, TURN_BUDGET, Turn,
        progress::Allowance,
        state::{
            group::{GroupId, MemberId, Obstacle},
            lane::{Hold, LaneId, Lease, OpenKey, Out, Phase, Run},
        },
    },
    wire::native::{Receive, Take},
};

/// Messages from one queue under one token, still to be read from the log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Handout {
    pub topic: String,
    pub queue: QueueId,
    pub token: Token,
    pub run: bool,
    pub messages: Vec<(Offset, IndexEntry)>,
    pub attempts: Vec<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dispatched {
    pub handouts: Vec<Handout>,
    pub recalled: Vec<Token>,
    pub revoked: Vec<(Token, Offset)>,
    pub group: GroupId,
    /// Filled in if there is nothing to deliver.
    pub waiting: Waiting,
}

impl Dispatched {
    pub fn is_empty(&self) -> bool {
        self.handouts.is_empty() && self.recalled.is_empty() && self.revoked.is_empty()
    }
}

/// One request on its way through the member's queues.
pub(in crate::shard) struct Round {
    pub member: MemberId,
    /// What the whole reply may still take.
    pub reply: Allowance,
    /// How many more messages may go out by key.
    pub keys: usize,
    /// A session consumer's limit for each run. Pop consumers get none.
    pub prefetch: Option<Allowance>,
    pub pop: Option<(Millis, u64)>,
    /// A change of ordering is waiting for the begun messages to be settled, so no new one is begun.
    pub draining: bool,
    /// The topics that the request is for.
    pub topics: Vec<TopicId>,
    /// The group's retry topic, unless it is one of them.
    pub retries: Option<TopicId>,
    pub handouts: Vec<Handout>,
}

impl Round {
    fn new(member: MemberId, keys: usize) -> Self {
        let reply = Allowance { messages: limits::BATCH_MESSAGES, bytes: limits::REPLY_BYTES as u64 / 4 };
        let (topics, handouts) = (Vec::new(), Vec::new());
        Self { member, reply, keys, prefetch: None, pop: None, draining: false, topics, retries: None, handouts }
    }

    /// Whether another message may go out by key.
    pub fn wants_keys(&self) -> bool {
        self.keys > 0 && !self.reply.is_spent()
    }
}

impl Turn<'_> {
    /// Each answer goes on from the one before, and that may have been lost with its `connection`. So a session's polls
    /// must all come over one, although a follower repeats them on its next relay.
    pub fn receive(&mut self, request: &Receive, connection: u64) -> Result<Dispatched> {
        let (group, member) = self.in_session(&request.group, &request.member, request.session)?;
        if *self.state.group_mut(group).live_member(member).connection.get_or_insert(connection) != connection {
            return Err(Stale.because("the session's connection to the leader has broken; join again"));
        }
        self.rest_on(group);
        let found = &self.state.groups[&group];
        let keys = request.capacity.saturating_sub(found.keys_out.get(&member).copied().unwrap_or(0)) as usize;
        let messages = (request.prefetch_messages as usize).clamp(1, limits::BATCH_MESSAGES);
        let prefetch = Some(Allowance { messages, bytes: request.prefetch_bytes.max(1).into() });
        self.serve(group, None, Round { prefetch, ..Round::new(member, keys) })
    }

    pub fn take(&mut self, request: &Take, address: SocketAddr) -> Result<Dispatched> {
        if !(1..=limits::HOLD_MAX).contains(&request.hold) {
            return Err(Refusal::invalid("a delivery can be held for between 1 ms and 24 hours"));
        }
        let (group, member) = self.admit_pop_consumer(request, address)?;
        let hold =
            self.state.groups[&group].config.handler_timeout.map_or(request.hold, |timeout| timeout.min(request.hold));
        let (keys, pop) = (request.max_messages as usize, Some((hold, request.request_id)));
        let handouts = self.handed_before(group, member, request.request_id)?;
        self.effects.awaits_commit |= !handouts.is_empty();
        let keys = if handouts.is_empty() { keys } else { 0 };
        let round = Round { pop, handouts, ..Round::new(member, keys) };
        self.serve(group, Some(&request.subscription.topic), round)
    }

    /// What an earlier copy of a pop consumer's request was given. Each hold begins again, since the consumer counts it
    /// from the answer that it gets.
    fn handed_before(&mut self, group: GroupId, member: MemberId, request_id: u64) -> Result<Vec<Handout>> {
        let mut handouts = Vec::new();
        if !self.state.groups[&group].taken.contains_key(&request_id) {
            return Ok(handouts);
        }
        for (lane, key, out) in self.keys_of(group, member) {
            if out.pop.is_some_and(|(_, id)| id == request_id)
                && let Some(entry) = self.entry(lane.queue, out.offset)?
            {
                self.state.time_grant(lane, key, self.now.steady);
                let open = &self.state.lane(lane).open[&key];
                self.add(&mut handouts, lane.queue, (out.token, false), (out.offset, entry), Some(open));
            }
        }
        Ok(handouts)
    }

    pub(in crate::shard) fn add(
        &self,
        handouts: &mut Vec<Handout>,
        queue: QueueId,
        (token, run): (Token, bool),
        message: (Offset, IndexEntry),
        open: Option<&OpenKey>,
    ) {
        if handouts.last().is_none_or(|last| last.token != token) {
            let topic = self.state.topics[&queue.topic].config.name.clone();
            handouts.push(Handout { topic, queue, token, run, messages: Vec::new(), attempts: Vec::new() });
        }
        let handout = handouts.last_mut().expect("one was just added");
        handout
            .attempts
            .push(open.and_then(|open| open.failure_at(message.0)).map_or(0, |failure| failure.attempts) + 1);
        handout.messages.push(message);
    }

    fn serve(&mut self, id: GroupId, only: Option<&str>, mut round: Round) -> Result<Dispatched> {
        self.free_keys(id);
        let group = &self.state.groups[&id];
        round.draining = group.is_switching() && self.switch_obstacle(id) == Some(Obstacle::Unsettled);
        let wanted = group.members[&round.member]
            .subscriptions
            .iter()
            .filter(|(topic, _)| only.is_none_or(|only| only == *topic));
        if !wanted.clone().all(|(topic, filter)| self.state.accepts(&group.config.name, topic, filter)) {
            return Err(Stale.because("the group's filter must be agreed anew; join again"));
        }
        let mut topics: Vec<_> =
            wanted.filter_map(|(topic, filter)| Some((*self.state.topic_ids.get(topic)?, filter))).collect();
        round.topics = topics.iter().map(|(id, _)| *id).collect();
        let retries = self.state.topic_ids.get(&names::retry_topic(&group.config.name)).copied();
        round.retries = retries.filter(|id| !topics.is_empty() && !round.topics.contains(id));
        topics.extend(round.retries.map(|id| (id, TagFilter::everything())));
        let parts = self.parts_of(&topics, round.pop.is_some());
        let (part_count, part) = (parts.len(), group.live.members[&round.member].part % parts.len());
        let topics: Vec<_> = parts[part].iter().map(|(id, filter)| (*id, (*filter).clone())).collect();
        let queues = |(id, filter)| self.state.topics[id].queue_ids(*id).map(move |queue| (queue, filter));
        let mut queues: Vec<(QueueId, &TagFilter)> =
            topics.iter().map(|(id, filter)| (id, filter)).flat_map(queues).collect();
        let live = self.state.group_mut(id).live_member(round.member);
        live.rotations.resize(part_count, 0);
        let first = live.rotations[part] % queues.len().max(1);
        queues.rotate_left(first);
        let (mut failure, mut rotation) = (None, first + 1);
        self.log.boundary();
        for (at, (queue, filter)) in queues.into_iter().enumerate() {
            let wanted_keys = round.wants_keys();
            // A session consumer's round goes on even so, since a later queue may have a lease to recall.
            if !wanted_keys && round.pop.is_some() {
                break;
            }
            // One unreadable queue must not stop the others. One that has no memory shows in the group's status.
            let refusal = self.serve_lane(LaneId { group: id, queue }, filter, &mut round).err();
            failure = refusal.filter(|refusal| refusal.kind != Full).or(failure);
            self.log.boundary();
            if wanted_keys && !round.wants_keys() {
                rotation = first + at + 1;
            }
        }
        // A request that waits for a fetch comes back to the same part.
        let is_postponed = self.is_postponed() && round.handouts.is_empty();
        let live = self.state.group_mut(id).live_member(round.member);
        (live.rotations[part], live.part) = (rotation, part + usize::from(!is_postponed));
        if !round.handouts.is_empty() {
            live.served_at = self.now.steady;
        }
        let mut dispatched = Dispatched {
            handouts: std::mem::take(&mut round.handouts),
            recalled: std::mem::take(&mut live.recalled),
            revoked: std::mem::take(&mut live.revoked),
            group: id,
            waiting: Waiting::default(),
        };
        if dispatched.is_empty() {
            let topics: Vec<_> = topics.iter().map(|(id, _)| *id).collect();
            dispatched.waiting = Waiting { other_parts: part_count - 1, ..self.waiting(id, &round, &topics) };
        }
        // An error would end the request before it has looked at its other parts. The store reports the damage.
        failure.filter(|_| dispatched.is_empty() && (part_count == 1 || is_postponed)).map_or(Ok(dispatched), Err)
    }

    /// Splits a request's topics into parts that each fit in a turn. There is always one, and a pop consumer has no more,
    /// since it reads one topic and its retries.
    fn parts_of<'t, T>(&self, topics: &'t [(TopicId, T)], is_pop: bool) -> Vec<&'t [(TopicId, T)]> {
        let (mut parts, mut first, mut queues) = (Vec::new(), 0, 0);
        for (at, (topic, _)) in topics.iter().enumerate() {
            if queues >= TURN_BUDGET && !is_pop {
                parts.push(&topics[first..at]);
                (first, queues) = (at, 0);
            }
            queues += self.state.topics[topic].queues.len();
        }
        parts.push(&topics[first..]);
        parts
    }

    fn serve_lane(&mut self, id: LaneId, filter: &TagFilter, round: &mut Round) -> Result<()> {
        self.begin(id, None)?;
        self.follow_filter(id)?;
        let by_queue = self.goes_by_queue(id, round);
        if self.live.settings.is_sabotaged(Sabotage::NoFencing) {
            self.seize(id, round.member);
        }
        let group = &self.state.groups[&id.group];
        let (lane, paused) = (&group.lanes[&id.queue], group.config.paused);
        let ours = group.assignees.get(&id.queue).is_none_or(|assignee| *assignee == round.member);
        let lease = lane.lease;
        match lease {
            Some(lease) if lease.member != round.member => return Ok(()),
            Some(_)
                if by_queue
                    && ours
                    && !paused
                    && !lane.is_rewound()
                    && lane.by_hold.redriven == 0
                    && lane.live.run.is_some()
                    && !lane.live.recalled =>
            {
                return self.extend_run(id, filter, round);
            }
            _ => {}
        }
        if lease.is_some_and(|lease| !self.recall(id, lease)) || paused || !self.make_due(id) {
            return Ok(());
        }
        self.log.boundary();
        let lane = self.state.lane(id);
        match round.prefetch {
            _ if !by_queue => self.hand_out_keys(id, self.ordering_of(id), filter, round),
            None => self.hand_out_heads(id, filter, round),
            Some(_) if lane.is_held_up() => Ok(()),
            Some(_) if ours => {
                self.emit(Change::Granted(id, Lease { member: round.member, token: self.state.last_token + 1 }));
                let (next, live) = (self.resume_at(id), self.state.live_lane(id));
                (live.moved_at, live.run) = (self.now.steady, Some(Run { next, ..Run::default() }));
                self.log.boundary();
                self.extend_run(id, filter, round)
            }
            Some(_) => Ok(()),
        }
    }

    /// For [`Sabotage::NoFencing`]: takes what other members hold without waiting for them. It pauses for half of each
    /// second, or no message might ever be finished.
    fn seize(&mut self, id: LaneId, member: MemberId) {
        if self.now.steady.0 % 1_000 >= 500 {
            return;
        }
        let lane = self.state.lane(id);
        let keys: Vec<_> = lane.keys_out().filter(|(_, out)| out.member != member).map(|(key, _)| key).collect();
        let assigned = self.state.groups[&id.group].assignees.get(&id.queue) == Some(&member);
        if assigned && lane.lease.is_some_and(|lease| lease.member != member) {
            self.emit(Change::Released(id, false));
        }
        keys.into_iter().for_each(|key| self.take_back(id, key));
    }

    /// Readies the keys whose retry is due. False while an unleased lane can hand out nothing.
    fn make_due(&mut self, id: LaneId) -> bool {
        let lane = self.state.lane(id);
        if lane.live.resting_until > self.now.steady || (lane.is_rewound() && !lane.by_hold.out.is_empty()) {
            return false;
        }
        let due: Vec<_> =
            lane.by_hold.backoff.iter().take_while(|(until, _)| *until <= self.now.time).map(|(_, key)| *key).collect();
        match lane.phase {
            Phase::Rewound { .. } => self.emit(Change::Rewound(id, false)),
            Phase::Provisional => self.emit(Change::Provisional(id, false)),
            Phase::Open => {}
        }
        due.into_iter().for_each(|key| self.set_hold(id, key, Hold::Ready));
        true
    }

    /// Takes back a handout whose messages could not be read, and pauses its lane for a second.
    pub fn withdraw(&mut self, group: GroupId, handout: &Handout) {
        let id = LaneId { group, queue: handout.queue };
        if !self.state.groups.get(&group).is_some_and(|group| group.lanes.contains_key(&id.queue)) {
            return;
        }
        let until = self.now.steady + 1_000;
        self.state.live_lane(id).resting_until = until;
        self.state.group_mut(group).live.resting_until = Some(until);
        if self.state.lane(id).lease.is_some_and(|lease| lease.token == handout.token) {
            self.state.live_lane(id).run = None;
        }
        let lane = self.state.lane(id);
        let lost =
            |out: &Out| out.token == handout.token && handout.messages.iter().any(|(offset, _)| *offset == out.offset);
        for key in lane.keys_out().filter(|(_, out)| lost(out)).map(|(key, _)| key).collect::<Vec<_>>() {
            self.take_back(id, key);
        }
        self.wake_pulls(group);
    }
}
