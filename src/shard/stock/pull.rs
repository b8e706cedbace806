//! Pulls of stock Remoting consumers, fenced by the lease and by each member's [`Reader`].

use std::{net::SocketAddr, ops::Range};

use super::{
    Reader, StockCaller, StockQueue, admission::would_break_order, commits::CommitWanted, locks::HasPulled,
    members::Link, reader::Window,
};
use crate::{
    model::{
        IndexEntry, Language, MessageModel, Millis, Offset, QueueId, Refusal,
        RefusalKind::{NoTopic, Stale},
        TagFilter, Token, limits, names,
    },
    shard::{
        Change, Interest, Result, SCAN_BUDGET, Turn,
        failures::retries::Addressee,
        progress::{Allowance, unit_of},
        state::{
            group::{GroupId, MemberId},
            lane::{Hold, LaneId},
        },
    },
};

/// Go's loop can make one more pull 3 s after it has dropped its queue.
const STRAYS_WITHIN: Millis = 4_000;

/// The tenure in which a pull arrived, and whether it may have come from the pull loop of an earlier one.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    tenure: u32,
    may_be_stray: bool,
}

#[derive(Debug, Clone)]
pub struct Pull {
    pub group: String,
    pub from: StockQueue,
    pub offset: Offset,
    pub max_messages: usize,
    pub max_bytes: u64,
    /// `None` if the client leaves it to its heartbeat.
    pub filter: Option<TagFilter>,
    /// Whether it comes from Java's lite pull consumer.
    pub lite: bool,
    /// The first try fills this in, for the later ones.
    pub arrival: Option<Arrival>,
}

#[derive(Debug, Clone)]
pub struct Pulled {
    pub queue: QueueId,
    /// `None` if the caller is only looking.
    pub group: Option<GroupId>,
    pub messages: Vec<(Offset, IndexEntry)>,
    pub next: Offset,
    /// The client must drop what it has fetched, and go on from `next`.
    pub moved: bool,
    pub bounds: Range<Offset>,
    /// The lease under which a holder gets the messages.
    pub token: Option<Token>,
    /// The answer has no messages, and `next` is past unsettled ones. A pull loop that has dropped the queue would
    /// commit `next`, so the pull is refused instead.
    misleads: bool,
    /// The broker is waiting for the commit that the next pull will bring.
    is_urgent: bool,
}

impl Pulled {
    /// Whether it has nothing that the client must hear now.
    pub fn can_wait(&self) -> bool {
        self.messages.is_empty() && !self.moved && !self.is_urgent
    }

    pub fn interests(&self) -> Vec<Interest> {
        self.group.map(Interest::Pulls).into_iter().chain([Interest::Queue(self.queue)]).collect()
    }

    /// The answer to give once the pull can wait no longer.
    pub fn into_answer(self) -> Result<Self> {
        if self.misleads {
            Err(Stale.because("nothing is new, and earlier messages are unfinished; pull again"))
        } else {
            Ok(self)
        }
    }

    fn moved_to(self, next: Offset) -> Self {
        Self { next, moved: true, ..self }
    }
}

fn must_start_over(id: LaneId) -> Refusal {
    Stale.because(format!(
        "this consumer must drop queue {} and take it again from the group's progress",
        id.queue.number
    ))
}

fn holds_no_lock(group: &str, queue: &StockQueue) -> Refusal {
    Stale.because(format!(
        "group {group} keeps order, and this consumer does not hold the lock on queue {}",
        queue.queue
    ))
}

impl Turn<'_> {
    pub fn stock_pull(&mut self, pull: &mut Pull, caller: StockCaller) -> Result<Pulled> {
        let pulled = self.answer_pull(pull, caller)?;
        // The client will commit the offset that it is moved to. So the changes that put the progress there must be in
        // the committed log first, or they could be lost with this leader.
        self.effects.awaits_commit |= pulled.moved;
        pulled.group.into_iter().for_each(|group| self.rest_on(group));
        Ok(pulled)
    }

    fn answer_pull(&mut self, pull: &mut Pull, caller: StockCaller) -> Result<Pulled> {
        let known = self.puller(pull, caller)?;
        known.into_iter().for_each(|(group, _)| self.free_keys(group));
        self.check_admitted(&pull.group, caller.address)?;
        let Some((group, member)) = known else { return self.peek(pull, caller) };
        if self.link(group, member) == Link::Left {
            return Err(Stale.because("this consumer has unregistered"));
        }
        let id = self.member_lane(group, member, &pull.from)?;
        let (found, stock) = (&self.state.groups[&group], self.stock_of(group, member));
        let lease = found.lanes.get(&id.queue).and_then(|lane| lane.lease);
        let token = lease.filter(|lease| lease.member == member).map(|lease| lease.token);
        let pulled = Pulled { group: Some(group), token, ..self.nothing(id.queue, pull) };
        if stock.broadcasting {
            return self.broadcast(id, member, pull, pulled, caller.address);
        }
        // A lapse outlives the member's record, and so may be the only sign that the client is orderly.
        let lapsed = token.is_none() && self.has_lapsed(group, member);
        if token.is_none() && (lease.is_some() || stock.orderly || lapsed || found.keeps_order()) {
            if lapsed {
                self.insist_on_drop(id, member);
            } else if !stock.orderly {
                return Err(self.shut_out(group, member));
            }
            return Err(holds_no_lock(&pull.group, &pull.from));
        }
        if pull.filter.as_ref().is_some_and(|filter| !filter.is_everything() && filter != self.state.filter_of(id)) {
            return Err(Stale.because("the pull has another filter than the consumer's last heartbeat"));
        }
        let waits =
            token.is_none() && !self.is_retry_queue(id.queue) && !self.is_served(group, member, &pull.from.topic);
        match (self.seeks(id, member), waits) {
            (true, true) => {
                // Other members move the progress while this one waits, so it must be told where to go on before it is
                // served.
                self.begin_for(id, member)?;
                self.set_reader(id, member, Reader::Stale);
                Ok(pulled)
            }
            (true, false) => match self.seek(id, member, pull.offset, caller.address)? {
                Ok(window) => self.give(id, member, window, pull, pulled),
                Err(next) => Ok(pulled.moved_to(next)),
            },
            (false, _) => {
                let arrival = self.arrive(id, member, pull)?;
                let wanted = std::mem::take(&mut self.tenure(id, member).commit_wanted);
                let pulled = Pulled { is_urgent: matches!(wanted, CommitWanted::Now { .. }), ..pulled };
                let answer = self.follow(id, member, (pull, arrival, caller.address), waits, pulled);
                if self.is_postponed() {
                    self.tenure(id, member).commit_wanted = wanted;
                }
                answer
            }
        }
    }

    fn nothing(&self, queue: QueueId, pull: &Pull) -> Pulled {
        let (messages, bounds) = (Vec::new(), self.bounds(queue));
        Pulled {
            queue,
            group: None,
            messages,
            next: pull.offset,
            moved: false,
            bounds,
            token: None,
            misleads: false,
            is_urgent: false,
        }
    }

    /// A pull that brings its own filter needs no membership, and changes nothing. That is how tools look at messages.
    fn peek(&mut self, pull: &Pull, caller: StockCaller) -> Result<Pulled> {
        self.state.route(&pull.from.topic)?;
        let group = self.state.group_id(&pull.group).ok().map(|id| &self.state.groups[&id]);
        let broadcasts = group.is_some_and(|group| group.model == MessageModel::Broadcasting);
        let keeps_order = !broadcasts && group.is_some_and(|group| group.keeps_order());
        let may_be_listener = !pull.lite && !caller.library.pulls;
        if keeps_order && pull.lite {
            let name = caller.address.to_string();
            return Err(self.note_refusal(&pull.group, &name, would_break_order(&pull.group, &name)));
        } else if keeps_order || (may_be_listener && self.lapsed_on_host(&pull.group, caller.address).next().is_some())
        {
            return Err(holds_no_lock(&pull.group, &pull.from));
        } else if !broadcasts && pull.filter.is_none() {
            return Err(
                Stale.because(format!("group {} has had no heartbeat from this consumer", names::quoted(&pull.group)))
            );
        } else if group.is_some() {
            self.check_topics(&pull.group, [pull.from.topic.as_str()])?;
        }
        let queue =
            self.existing_queue(&pull.from)?.ok_or_else(|| NoTopic.because("the topic has had no message yet"))?;
        let pulled = self.nothing(queue, pull);
        if group.is_some_and(|group| group.config.paused) {
            return Ok(pulled);
        }
        let pulled =
            self.read_freely(pull, pull.offset, pull.filter.as_ref().unwrap_or(TagFilter::everything()), pulled)?;
        self.note_fetch(pull, caller.address, &pulled);
        Ok(pulled)
    }

    fn broadcast(
        &mut self,
        id: LaneId,
        member: MemberId,
        pull: &Pull,
        pulled: Pulled,
        address: SocketAddr,
    ) -> Result<Pulled> {
        let first = self.tenure(id, member).pulled != HasPulled::Yes;
        let group = &self.state.groups[&id.group];
        if group.config.paused {
            return Ok(pulled);
        }
        // A new client starts at the queue's end. While the group goes over to broadcasting, that would leave a gap.
        let shares = group.model == MessageModel::Clustering || self.now.steady < group.live.shared_until;
        let shared = (first && shares && self.is_begun(id)).then(|| self.stock_resume_at(id).max(pulled.bounds.start));
        let own = group.members[&member].subscriptions.get(&pull.from.topic);
        let filter = pull.filter.as_ref().or(own).unwrap_or(TagFilter::everything()).clone();
        let added = self.begins_added_queue(id, member, address, pull.offset).then_some(pulled.bounds.start);
        let from = shared.into_iter().chain(added).fold(pull.offset, Offset::min);
        let pulled = self.read_freely(pull, from, &filter, pulled)?;
        self.tenure(id, member).pulled = HasPulled::Yes;
        self.note_broadcast_pull(id, member, address);
        Ok(pulled)
    }

    /// Answers a pull from any offset, for a caller that keeps its own progress.
    fn read_freely(&mut self, pull: &Pull, from: Offset, filter: &TagFilter, pulled: Pulled) -> Result<Pulled> {
        let possible = from.clamp(pulled.bounds.start, pulled.bounds.end);
        if possible != from {
            return Ok(pulled.moved_to(possible));
        }
        let picked = self.pick(pulled.queue, from, allowance(pull), |_, entry| filter.wants_hash(entry.traits.tag))?;
        self.effects.unfinished |= picked.next - from >= SCAN_BUDGET;
        Ok(Pulled { messages: picked.messages, next: picked.next, ..pulled })
    }

    /// Notes in a listener's pull when it arrived.
    fn arrive(&mut self, id: LaneId, member: MemberId, pull: &mut Pull) -> Result<Arrival> {
        let now = self.now.steady;
        let tenure = self.tenure(id, member);
        // The client has dropped the queue since it made this pull, and would take any answer's offset for handled.
        if pull.arrival.is_some_and(|arrival| arrival.tenure != tenure.number) {
            return Err(must_start_over(id));
        }
        if std::mem::replace(&mut tenure.pulled, HasPulled::Yes) != HasPulled::Yes {
            tenure.strays_until = now + STRAYS_WITHIN;
        }
        Ok(*pull.arrival.get_or_insert(Arrival { tenure: tenure.number, may_be_stray: now < tenure.strays_until }))
    }

    /// Answers the pull of a listener, which must follow the group's progress. One that `waits` is given nothing for
    /// now.
    fn follow(
        &mut self,
        id: LaneId,
        member: MemberId,
        (pull, arrival, address): (&Pull, Arrival, SocketAddr),
        waits: bool,
        mut pulled: Pulled,
    ) -> Result<Pulled> {
        let is_likely_stray = arrival.may_be_stray
            && self.tenure(id, member).retaken
            && self.stock_of(id.group, member).library.language == Language::Go;
        self.begin_for(id, member)?;
        let looked_up = self.take_look_up(address, id.queue);
        self.fix_start(id, pull.offset, looked_up)?;
        self.follow_filter(id)?;
        let progress = self.stock_resume_at(id);
        let reader = self.reader(id, member);
        let window = match reader {
            Reader::Reading(window) if pull.offset <= window.next.max(progress) => {
                if window.exact {
                    window
                } else {
                    Window::at(pull.offset.max(progress))
                }
            }
            Reader::Starting if pull.offset <= progress => Window::at(progress),
            Reader::Moved { to, address: told } if (to, told) == (pull.offset, address) && to <= progress => {
                Window::at(progress)
            }
            Reader::Recalled { .. } => {
                self.insist_on_drop(id, member);
                return Err(must_start_over(id));
            }
            Reader::Starting | Reader::Reading(_) if is_likely_stray => return Err(must_start_over(id)),
            _ => return self.correct(id, member, address, pulled.moved_to(progress)),
        };
        if pulled.token.is_some() && reader.window().is_none() {
            // A new token fences off a listener that may still be running from before the client started over, so that
            // it can give nothing up.
            pulled.token = Some(self.grant(id, member));
        }
        let mut pulled = if waits { pulled } else { self.give(id, member, window, pull, pulled)? };
        let may_be_stray = arrival.may_be_stray && !(pulled.is_urgent && self.is_first_tenure(id, member));
        if may_be_stray && pulled.messages.is_empty() && pulled.next > progress {
            let first = self.pick_deliverable(id, progress, self.state.filter_of(id), Allowance::ONE)?;
            pulled.misleads = first.messages.first().map_or(first.next, |(offset, _)| *offset) < pulled.next;
        }
        Ok(pulled)
    }

    /// Answers the pull of a listener that is out of step.
    fn correct(&mut self, id: LaneId, member: MemberId, address: SocketAddr, moved: Pulled) -> Result<Pulled> {
        let library = self.stock_of(id.group, member).library;
        let was_stale = self.reader(id, member) == Reader::Stale;
        let drops = &mut self.live_stock(id.group, member).drops;
        let last_resort = drops.are_ignored(id.queue);
        if !library.can_be_moved() && !last_resort {
            self.set_reader(id, member, Reader::Stale);
            self.insist_on_drop(id, member);
            return Err(must_start_over(id));
        }
        if library.drops_when_moved() || last_resort {
            drops.excuse(id.queue);
        } else if was_stale {
            self.insist_on_drop(id, member);
        }
        self.set_reader(id, member, Reader::Moved { to: moved.next, address });
        Ok(moved)
    }

    /// Picks the messages for a pull, and extends the member's window over them.
    fn give(&mut self, id: LaneId, member: MemberId, window: Window, pull: &Pull, pulled: Pulled) -> Result<Pulled> {
        let lane = self.state.lane(id);
        if lane.is_rewound() && !lane.by_hold.out.is_empty() {
            return Ok(pulled);
        } else if lane.is_rewound() {
            self.emit(Change::Rewound(id, false));
        }
        if self.state.lane(id).is_held_up() {
            self.make_ready(id, |hold| matches!(hold, Hold::Backoff(_) | Hold::Exhausted));
        }
        self.set_reader(id, member, Reader::Reading(window));
        self.log.boundary();
        if self.state.groups[&id.group].config.paused {
            return Ok(pulled);
        }
        let mut allowance = allowance(pull);
        if pulled.token.is_some() {
            allowance.messages = allowance.messages.min(self.pace(id, member, pull)?);
        }
        let (lane, ordering, filter) = (self.state.lane(id), self.ordering_of(id), self.state.filter_of(id));
        let seeks = self.seeks(id, member);
        let topics = self.is_retry_queue(id.queue).then(|| self.served_topics(id.group, member));
        let from = if seeks { pull.offset } else { pull.offset.max(self.stock_resume_at(id)) };
        let mut picked = self.pick(id.queue, from, allowance, |offset, entry| {
            let key = unit_of(ordering, offset, entry);
            let is_due =
                || lane.is_unsettled(key, offset) && lane.open.get(&key).is_none_or(|open| !open.hold.is_set_aside());
            let is_ours = |topics: &Vec<String>| {
                self.addressee(id, offset, |origin| topics.iter().any(|topic| topic == origin)) == Addressee::This
            };
            filter.wants_hash(entry.traits.tag)
                && ((seeks && offset >= pulled.bounds.start) || is_due())
                && topics.as_ref().is_none_or(is_ours)
        })?;
        self.log.check_postponed()?;
        if let Some(held) = pulled.token.and_then(|_| self.hold_back(id, &mut picked)) {
            self.keep_waiting(id, member, held)?;
        }
        let lane = self.state.lane(id);
        // This answer leaves out parked or settled messages. If those changes were lost with this leader, the member's
        // commits would settle messages that it never got, so the answer waits for the log.
        self.effects.awaits_commit |= lane.by_hold.parked + lane.by_hold.behind > 0 || from > pull.offset;
        self.effects.unfinished |= picked.next - from >= SCAN_BUDGET;
        self.set_reader(id, member, Reader::Reading(Window { next: window.next.max(picked.next), ..window }));
        Ok(Pulled { messages: picked.messages, next: picked.next, ..pulled })
    }
}

fn allowance(pull: &Pull) -> Allowance {
    Allowance {
        messages: pull.max_messages.clamp(1, limits::BATCH_MESSAGES),
        bytes: pull.max_bytes.clamp(1, limits::REPLY_BYTES as u64),
    }
}
