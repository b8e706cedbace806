//! Which changes are worth an event, and how many events are too many.

use std::collections::HashMap;

use crate::{
    model::Millis,
    resources::{CommonStatus, ConsumerGroup, Kind, Topic},
    wire::report::Report,
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    pub warning: bool,
    pub reason: String,
    pub note: String,
}

impl Notice {
    fn normal(reason: &str, note: String) -> Self {
        Self { warning: false, reason: reason.into(), note }
    }

    pub fn warning(reason: &str, note: String) -> Self {
        Self { warning: true, ..Self::normal(reason, note) }
    }
}

pub trait Noteworthy: Kind {
    fn notices(old: &Self::Status, new: &Self::Status) -> Vec<Notice>;
}

/// An outage or a full disk is told once, by [`of_shard`], and not again for each of the shard's resources.
fn of_conditions(old: &CommonStatus, new: &CommonStatus) -> Vec<Notice> {
    const RAISED: [&str; 8] =
        ["Blocked", "MemoryFull", "Recreated", "Skewed", "KeysSplit", "Retained", "ConsumerRefused", "Stalled"];
    let raised = RAISED.into_iter().filter_map(|name| {
        let condition = new.holding(name).filter(|now| old.holding(name).is_none_or(|was| was.reason != now.reason))?;
        Some(Notice::warning(if name == "Stalled" { &condition.reason } else { name }, condition.message.clone()))
    });
    let flowing = new.condition("Blocked").filter(|now| now.status == "False" && old.holding("Blocked").is_some());
    raised.chain(flowing.map(|now| Notice::normal("Unblocked", now.message.clone()))).collect()
}

impl Noteworthy for Topic {
    fn notices(old: &Self::Status, new: &Self::Status) -> Vec<Notice> {
        let mut notices = of_conditions(&old.common, &new.common);
        if let Some((before, now)) =
            old.queues.zip(new.queues).filter(|(before, now)| before != now && new.messages.is_some())
        {
            notices
                .push(Notice::normal("Resized", format!("Sends now go to {now} queues, and went to {before} before.")));
        }
        if let Some(count) = rise(old.messages.map(|_| old.dropped.unwrap_or(0)), new.dropped) {
            notices
                .push(Notice::warning("MessagesDropped", format!("The quota dropped {count} of the oldest messages.")));
        }
        notices
    }
}

impl Noteworthy for ConsumerGroup {
    fn notices(old: &Self::Status, new: &Self::Status) -> Vec<Notice> {
        let mut notices = of_conditions(&old.common, &new.common);
        if old.holders != new.holders && old.members.is_some() && new.members.is_some() {
            let holders = new.holders.as_deref().unwrap_or("nobody");
            notices.push(Notice::normal("Reassigned", format!("Queues are now held by {holders}.")));
        }
        if let Some(count) = rise(old.expired_leases, new.expired_leases) {
            notices.push(Notice::warning(
                "LeaseExpired",
                format!("Leases ran out because a member died or froze: {count}."),
            ));
        }
        if let (Some(count), Some(remedy)) =
            (rise(old.dead_letters, new.dead_letters), new.common.holding("DeadLetters"))
        {
            notices.push(Notice::warning("DeadLettered", format!("New dead letters: {count}. {}", remedy.message)));
        }
        notices
    }
}

fn rise(old: Option<i64>, new: Option<i64>) -> Option<i64> {
    Some(new? - old?).filter(|rise| *rise > 0)
}

/// What happened to a shard between two reports, the first of which may be empty.
pub fn of_shard(old: &Report, new: &Report) -> Vec<Notice> {
    let mut notices = Vec::new();
    // The term also shows an election that the same replica has won, and a leader that came and went between reports.
    if let (Some(was), Some(now)) = (old.leader(), new.leader())
        && old.term != new.term
    {
        let note = if was.name == now.name {
            format!("{} leads again after an election.", now.name)
        } else {
            format!("{} leads in place of {}.", now.name, was.name)
        };
        notices.push(Notice::normal("LeaderChanged", note));
    }
    if new.disk.full && !old.disk.full {
        notices
            .push(Notice::warning("DiskFull", "Sends are refused until the volumes grow or messages expire.".into()));
    } else if new.disk.is_low() && !old.disk.is_low() {
        let note = format!("Only {} MiB of the disk are free. Grow the volumes.", new.disk.free_bytes >> 20);
        notices.push(Notice::warning("DiskPressure", note));
    }
    notices
}

/// Lets a few events through for each object and reason, and then none for a while.
#[derive(Default)]
pub struct Throttle {
    since: Millis,
    counts: HashMap<(String, String), u8>,
}

impl Throttle {
    const WINDOW: Millis = 600_000;
    const PER_WINDOW: u8 = 5;

    pub fn allows(&mut self, object: &str, reason: &str, now: Millis) -> bool {
        if now >= self.since + Self::WINDOW {
            *self = Self { since: now, counts: HashMap::new() };
        }
        let count = self.counts.entry((object.into(), reason.into())).or_default();
        *count = count.saturating_add(1);
        *count <= Self::PER_WINDOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::report::ReplicaReport;

    #[test]
    fn every_election_is_told_whoever_wins_it() {
        let led = |name: &str, term| {
            let leader = ReplicaReport { name: name.into(), leader: true, ..ReplicaReport::default() };
            Report { term, replicas: vec![leader], ..Report::default() }
        };
        let notes = |old, new| of_shard(&old, &new).into_iter().map(|notice| notice.note).collect::<Vec<_>>();
        assert_eq!(notes(led("a", 1), led("b", 2)), ["b leads in place of a."]);
        assert_eq!(notes(led("a", 1), led("a", 3)), ["a leads again after an election."]);
        assert!(notes(led("a", 1), led("a", 1)).is_empty() && notes(Report::default(), led("a", 1)).is_empty());
    }

    #[test]
    fn a_flapping_object_cannot_flood_or_silence_others() {
        let mut throttle = Throttle::default();
        assert_eq!((0..1000).filter(|second| throttle.allows("billing", "Blocked", second * 1000)).count(), 10);
        assert!(throttle.allows("shipping", "Blocked", 999_000) && throttle.allows("billing", "Reassigned", 999_000));
    }
}
