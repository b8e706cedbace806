//! Where no order is kept, a pull consumer's seek with a commit moves the group's progress.
//!
//! Such a client also goes on repeating its last offsets after a reset, or after its topic was made anew. Those are no
//! seek, so an offset counts as one only where the application is likely to have chosen it.

use std::net::SocketAddr;

use super::{Reader, members::Link, reader::Window};
use crate::{
    model::{Offset, Refusal, Start},
    shard::{
        Change, Result, Turn,
        state::{
            group::{Member, MemberId},
            history::Fate,
            lane::LaneId,
        },
    },
};

/// What one pull consumer has done in one queue.
#[derive(Debug, Clone, Copy)]
pub(super) struct Seeks {
    last: LastCommit,
    /// Its offsets may be old ones. Until it shows that it seeks, it must follow the group's progress.
    doubted: bool,
    /// It was sent back from this offset, and keeps what it had fetched. A commit up to here may concern those messages.
    sent_back_from: Option<Offset>,
    /// It has looked an offset up, as a lite pull consumer does before a seek.
    may_seek: bool,
}

impl Seeks {
    fn new(last: LastCommit, doubted: bool) -> Self {
        Self { last, doubted, sent_back_from: None, may_seek: false }
    }

    pub(super) fn doubt_last_commit(&mut self) {
        self.last = match self.last {
            LastCommit::None => LastCommit::None,
            LastCommit::At(last) | LastCommit::Repeating(last) => LastCommit::Repeating(last),
            LastCommit::Unknown | LastCommit::Perhaps(_) => LastCommit::Unknown,
        };
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum LastCommit {
    None,
    /// The offset of its last commit. Before its first, this is the progress that it was told, since it commits that by
    /// itself.
    At(Offset),
    /// It may have committed to an earlier leader, or on an earlier connection.
    Unknown,
    /// Like `At`, and a new relay may repeat the lower commits that came before it.
    Repeating(Offset),
    /// The first commit that was seen after `Unknown` or `Repeating`, which may be a repeat of an old one.
    Perhaps(Offset),
}

impl LastCommit {
    fn offset(self) -> Option<Offset> {
        match self {
            Self::None | Self::Unknown => None,
            Self::At(last) | Self::Repeating(last) | Self::Perhaps(last) => Some(last),
        }
    }

    /// What a commit of `offset` is to be compared with.
    fn before(self, offset: Offset) -> Self {
        match self {
            Self::Repeating(last) if offset < last => Self::Unknown,
            Self::Repeating(last) => Self::At(last),
            other => other,
        }
    }
}

impl Turn<'_> {
    pub(super) fn seeks(&self, id: LaneId, member: MemberId) -> bool {
        let (group, stock) = (&self.state.groups[&id.group], self.stock_of(id.group, member));
        stock.library.pulls
            && !stock.orderly
            && !group.keeps_order()
            && group.lanes.get(&id.queue).is_none_or(|lane| lane.lease.is_none())
    }

    /// The member was told the progress. That is how it begins, but its application may also ask at any time.
    pub(super) fn note_answer(&mut self, id: LaneId, member: MemberId, answer: Option<Offset>) {
        let doubted = self.is_begun(id) && self.reader(id, member) == Reader::Stale;
        let seeks = self.live_stock(id.group, member).seeks.entry(id.queue);
        seeks.or_insert(Seeks::new(answer.map_or(LastCommit::None, LastCommit::At), doubted)).doubted |= doubted;
    }

    /// Moves what was noted of the member's connection, such as its pulls and look-ups, into its record for this queue.
    /// The lane is begun at `offset` if the start was left to the member.
    fn catch_up(&mut self, id: LaneId, member: MemberId, offset: Offset, address: SocketAddr) -> Result<Seeks> {
        self.begin_for(id, member)?;
        self.follow_filter(id)?;
        let (group, topic) = (&self.state.groups[&id.group], &self.state.topics[&id.queue.topic]);
        let (name, topic_name) = (group.config.name.clone(), topic.config.name.clone());
        let lost_topic = group.lost_a_topic && topic.created_at >= group.created_at;
        let (in_step, inherited) =
            (self.state.lane(id).in_step.contains(&member), member.0 <= self.live.inherited_token);
        let is_lost_here = |(&other, found): (&MemberId, &Member)| {
            found.stock().is_some() && found.address.ip() == address.ip() && self.link(id.group, other) == Link::Lost
        };
        let may_have_reconnected = group.members.iter().any(is_lost_here);
        let looked_up = self.take_look_up(address, id.queue).is_some();
        let pulls = self.pulls_of(address);
        let told = pulls.asked.remove(&id.queue);
        let chose = told.is_some() || looked_up;
        let fetched = pulls.fetched.remove(&(name, id.queue)).map(|(window, _)| window);
        // The member's offsets may be old ones if its topic was made anew. So may a lite pull consumer's: it always
        // asks for the progress before it begins, so without that it began on another connection.
        let is_old =
            pulls.lite || lost_topic || pulls.topics.get(&topic_name).is_some_and(|first| *first != id.queue.topic);
        let last = if inherited || may_have_reconnected || is_old { LastCommit::Unknown } else { LastCommit::None };
        let seeks =
            self.live_stock(id.group, member).seeks.entry(id.queue).or_insert(Seeks::new(last, is_old && !in_step));
        seeks.may_seek |= looked_up;
        if chose {
            seeks.doubted = false;
            seeks.last = match (told.flatten(), seeks.last) {
                // The look-up may be a repeat too.
                (None, repeating @ LastCommit::Repeating(_)) => repeating,
                (told, last) => told.or(last.offset()).map_or(LastCommit::None, LastCommit::At),
            };
        }
        let seeks = *seeks;
        let is_new = !self.state.lane(id).live.readers.contains_key(&member);
        if (chose && is_new)
            || (fetched.is_some() && !matches!(self.reader(id, member), Reader::Stale | Reader::Moved { .. }))
        {
            let joined = |window: Window| match self.reader(id, member).window() {
                Some(earlier) if earlier.reaches(window.from) => Window { from: earlier.from, ..window },
                _ => window,
            };
            self.set_reader(id, member, fetched.map(joined).map_or(Reader::Starting, Reader::Reading));
        }
        let start = fetched.map_or(offset, |window| window.from);
        self.fix_start(id, start, (!seeks.doubted && start <= self.log.end(id.queue)).then_some(start))?;
        Ok(seeks)
    }

    fn keep_seeks(&mut self, id: LaneId, member: MemberId, seeks: Seeks) {
        self.live_stock(id.group, member).seeks.insert(id.queue, seeks);
    }

    /// The window that a pull consumer's pull extends, or where it must go instead.
    pub(super) fn seek(
        &mut self,
        id: LaneId,
        member: MemberId,
        offset: Offset,
        address: SocketAddr,
    ) -> Result<std::result::Result<Window, Offset>> {
        let seeks = self.catch_up(id, member, offset, address)?;
        let (progress, bounds) = (self.stock_resume_at(id), self.bounds(id.queue));
        let window = match self.reader(id, member) {
            Reader::Stale => None,
            Reader::Moved { to, .. } => (!seeks.doubted || offset == to).then(|| Window::at(offset)),
            Reader::Starting => (!seeks.doubted || offset <= progress).then(|| Window::at(offset)),
            Reader::Reading(window) | Reader::Recalled { window, .. } => {
                if seeks.doubted && window.from > progress {
                    None
                } else if !window.reaches(offset) || (seeks.may_seek && window.exact && offset < window.next) {
                    // It jumps, and throws away what it had fetched ahead of its application.
                    self.keep_seeks(id, member, Seeks::new(seeks.last, false));
                    Some(Window::at(offset))
                } else {
                    Some(if window.exact { window } else { Window { next: offset, exact: true, ..window } })
                }
            }
        };
        let Some(window) = window else {
            let sent_back_from =
                seeks.sent_back_from.max((progress < offset && offset <= bounds.end).then_some(offset));
            self.keep_seeks(id, member, Seeks { doubted: true, sent_back_from, ..seeks });
            self.set_reader(id, member, Reader::Moved { to: progress, address });
            return Ok(Err(progress));
        };
        let possible = offset.clamp(bounds.start.min(progress), bounds.end);
        Ok(if possible == offset { Ok(window) } else { Err(possible) })
    }

    pub(super) fn commit_seek(
        &mut self,
        id: LaneId,
        member: MemberId,
        offset: Offset,
        address: SocketAddr,
    ) -> Result<()> {
        if offset > self.log.end(id.queue) {
            return Err(Refusal::invalid(format!("offset {offset} is past the end of queue {}", id.queue.number)));
        }
        let seeks = self.catch_up(id, member, offset, address)?;
        let (before, doubted) = (seeks.last.before(offset), seeks.doubted);
        // From here on the commit is remembered, and a repeat of it would be ignored.
        self.log.no_postponing();
        let may_repeat = before == LastCommit::Unknown || before == LastCommit::Perhaps(offset);
        let last = if may_repeat { LastCommit::Perhaps(offset) } else { LastCommit::At(offset) };
        let has_gone_back = before.offset().is_some_and(|before| offset < before);
        let sent_back_from = seeks.sent_back_from.filter(|from| offset <= *from && !has_gone_back);
        self.keep_seeks(id, member, Seeks { last, sent_back_from, ..seeks });
        let (reader, progress) = (self.reader(id, member), self.stock_resume_at(id));
        let given = reader.window().unwrap_or(Window::at(progress));
        // Clients repeat their last commit every few seconds.
        if before == last && !may_repeat
            || sent_back_from.is_some()
            || matches!(reader, Reader::Stale | Reader::Moved { .. })
        {
            return Ok(());
        }
        if doubted || may_repeat {
            let counts = given.from <= progress && given.exact && (!may_repeat || offset == given.next);
            return if counts { self.settle_through(id, offset.min(given.next)) } else { Ok(()) };
        }
        if offset >= progress {
            let cursor = self.state.lane(id).cursor;
            self.mark(id, cursor..given.from.min(offset), Fate::Seek);
            self.mark(id, cursor.max(given.next)..offset, Fate::Seek);
            return self.settle_through(id, offset);
        }
        // An offset below the progress moves the group back, unless the member's own commits are rising. Then it is
        // only behind the other members.
        if before.offset().is_none_or(|before| offset <= before) {
            self.move_to(id, self.target(id, Start::Offset(offset))?);
            if self.state.lane(id).by_hold.out.is_empty() {
                self.emit(Change::Rewound(id, false));
            }
            self.set_reader(id, member, if self.state.lane(id).is_rewound() { Reader::Starting } else { reader });
        }
        Ok(())
    }
}
