//! What the reference model leaves out: filters, other orderings, time limits and skipping.

use super::*;
use crate::{
    model::{MessageModel, OnExhausted, Ordering, RefusalKind, Start},
    wire::{
        admin::{ListDeadLetters, Reset, Resolution, ResolveDeadLetters, Skip},
        native::{Extend, Renew},
        report::StuckBecause,
    },
};

impl Shard {
    fn redrive(&mut self) -> u64 {
        let request = ResolveDeadLetters {
            group: GROUP.into(),
            key: None,
            slot: None,
            resolution: Resolution::Redrive,
            rest: None,
        };
        self.turn().resolve_at_once(&request).unwrap().count
    }

    /// Each message's tag is the last letter of its body.
    fn send_tagged(&mut self, bodies: &str) {
        for body in bodies.split(' ') {
            let plain = message(&body[..1], body);
            let properties = plain.properties.with(&[(properties::TAG, &body[body.len() - 1..])]);
            self.turn().send(TOPIC, None, &[(0, Message { properties, ..plain })]).unwrap();
        }
    }

    fn skip(&mut self, offset: Offset) -> Result<bool> {
        Ok(self.turn().skip(&Skip { group: GROUP.into(), topic: TOPIC.into(), queue: 0, offset })?.parked)
    }
}

#[test]
fn a_filter_passes_over_other_tags_and_leaves_no_lag() {
    for ordering in [Ordering::Queue, Ordering::Key, Ordering::None] {
        let mut shard = Shard::with_group(|group| group.ordering = ordering);
        shard.send_tagged(&format!("a1x {}a2x b3y", "a0y ".repeat(40)));
        let (session, mut seen) = (shard.try_join("ann", "x || z", Vec::new()).unwrap(), Vec::new());
        for _ in 0..4 {
            for got in shard.receive("ann", session) {
                assert!(shard.settle("ann", &got, Outcome::Done));
                seen.push(got.body);
            }
        }
        assert_eq!((seen, shard.group().queues[0].lag), (vec!["a1x".into(), "a2x".into()], 0), "{ordering:?}");
    }
}

#[test]
fn a_member_with_another_filter_is_refused_until_the_others_have_gone() {
    let mut shard = Shard::with_group(|_| ());
    shard.try_join("ann", "x || y", Vec::new()).unwrap();
    shard.try_join("bob", "y||x", Vec::new()).unwrap();
    assert_eq!(shard.try_join("eve", "x", Vec::new()).unwrap_err().kind, RefusalKind::Conflict);
    assert!(shard.group().refused.unwrap().contains("eve"));
    shard.wait(5_000);
    shard.try_join("eve", "x", Vec::new()).unwrap();
}

#[test]
fn without_ordering_a_retry_goes_through_the_retry_topic_and_blocks_nothing() {
    let mut shard = Shard::with_group(|group| (group.ordering, group.retry.max_retries) = (Ordering::None, 2));
    shard.send("a1 a2");
    let session = shard.join("ann");
    let first = shard.receive("ann", session);
    assert_eq!(bodies(&first), ["a1", "a2"]);
    assert!(shard.settle("ann", &first[0], retry()) && shard.settle("ann", &first[1], Outcome::Done));
    assert_eq!((shard.receive("ann", session), shard.group().queues[0].lag), (vec![], 0));
    for (attempt, backoff) in [(2, 1_000), (3, 2_000)] {
        shard.wait(backoff - 1);
        assert_eq!(shard.receive("ann", session), []);
        shard.wait(1);
        let again = shard.receive("ann", session).remove(0);
        assert_eq!((&*again.body, again.attempt, &*again.receipt.topic), ("a1", attempt, "%RETRY%billing"));
        assert!(shard.settle("ann", &again, retry()));
    }
    let letters =
        shard.turn().list_at_once(&ListDeadLetters { group: GROUP.into(), key: None, from: 0 }).unwrap().items;
    assert_eq!(
        letters.iter().map(|letter| (&*letter.topic, letter.offset, letter.attempts)).collect::<Vec<_>>(),
        [(TOPIC, 0, 3)]
    );
    assert_eq!(shard.redrive(), 1);
    assert_eq!(
        shard.receive("ann", session).iter().map(|got| (&*got.body, got.attempt)).collect::<Vec<_>>(),
        [("a1", 1)]
    );
}

#[test]
fn each_member_of_a_broadcasting_group_has_its_own_progress_and_dead_letters() {
    let mut shard = Shard::with_group(|group| group.message_model = MessageModel::Broadcasting);
    shard.send("a1 b2");
    let (ann, bob) = (shard.join("ann"), shard.join("bob"));
    let (of_ann, of_bob) = (shard.receive("ann", ann), shard.receive("bob", bob));
    assert_eq!([bodies(&of_ann), bodies(&of_bob)], [["a1", "b2"]; 2]);
    assert!(shard.settle("ann", &of_ann[1], Outcome::Done) && shard.settle("bob", &of_bob[0], give_up()));
    shard.fail_over();
    assert_eq!(shard.redrive(), 1);
    let (ann, bob) = (shard.join("ann"), shard.join("bob"));
    assert_eq!(shard.receive("ann", ann), []);
    assert_eq!(bodies(&shard.receive("bob", bob)), ["a1", "b2"]);
}

#[test]
fn a_popped_message_comes_again_when_its_hold_ends_unless_it_is_extended() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1 a2");
    let first = shard.take("ann", "*", 60_000, 1);
    assert_eq!(shard.take("ann", "*", 60_000, 1), first, "a repeated request gets the same answer");
    shard.wait(59_000);
    shard
        .turn()
        .extend(&Extend { group: GROUP.into(), member: "ann".into(), receipt: first[0].receipt.clone(), hold: 10_000 })
        .unwrap();
    shard.wait(9_999);
    assert_eq!(shard.take("bob", "*", 1_000, 2), []);
    shard.wait(1);
    let second = shard.take("bob", "*", 1_000, 3).remove(0);
    assert_eq!((&*second.body, second.attempt), ("a1", 2));
    assert!(second.receipt.token > first[0].receipt.token && !shard.settle("ann", &first[0], Outcome::Done));
}

#[test]
fn a_message_that_crashes_its_consumers_is_parked_alone() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let mut shard = Shard::with_group(|group| (group.ordering, group.retry.max_retries) = (ordering, 1));
        shard.send("a1 b2 poison c3");
        for _ in 0..20 {
            let session = shard.join("ann");
            let got = shard.receive("ann", session);
            // The crash also takes the acknowledgements of what came with it.
            if bodies(&got).contains(&"poison") {
                shard.wait(5_000);
            } else {
                got.iter().for_each(|got| assert!(shard.settle("ann", got, Outcome::Done)));
            }
        }
        let group = shard.group();
        assert_eq!(
            (group.dead_letters, group.queues[0].lag, group.stuck[0].key.as_deref()),
            (1, 1, Some("p")),
            "{ordering:?}"
        );
    }
}

#[test]
fn a_hung_handler_shows_as_stalled_and_can_be_skipped() {
    for ordering in [Ordering::Queue, Ordering::Key] {
        let mut shard = Shard::with_group(|group| group.ordering = ordering);
        shard.send("a1 a2");
        let session = shard.join("ann");
        let hung = shard.receive("ann", session).remove(0);
        assert_eq!(shard.skip(0).unwrap_err().kind, RefusalKind::Conflict);
        for _ in 0..5 {
            shard.turn().renew(&Renew { group: GROUP.into(), member: "ann".into(), session: Some(session) }).unwrap();
            shard.wait(4_000);
        }
        let stuck = shard.group().stuck.remove(0);
        assert_eq!((stuck.why, stuck.offset, stuck.member.as_deref()), (StuckBecause::Stalled, 0, Some("ann")));
        assert_eq!(shard.skip(0), Ok(true));
        shard.send("b3");
        assert_eq!(bodies(&shard.receive("ann", session)), ["b3"]);
        assert!(!shard.settle("ann", &hung, Outcome::Done));
    }
}

#[test]
fn block_skips_nothing_until_someone_says_so() {
    let mut shard = Shard::with_group(|group| group.retry.on_exhausted = OnExhausted::Block);
    shard.send("a1 b2");
    let session = shard.join("ann");
    let first = shard.receive("ann", session).remove(0);
    assert!(shard.settle("ann", &first, give_up()));
    assert_eq!((shard.receive("ann", session), shard.group().stuck[0].why), (vec![], StuckBecause::Exhausted));
    assert_eq!(shard.skip(0), Ok(false));
    assert_eq!(bodies(&shard.receive("ann", session)), ["b2"]);
}

#[test]
fn a_change_to_no_ordering_waits_for_what_was_begun() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1 a2");
    let session = shard.join("ann");
    let mut got = shard.receive("ann", session);
    shard.declare(|group| group.ordering = Ordering::None);
    shard.send("b3 b4");
    for next in [vec!["a2"], vec!["b3", "b4"]] {
        assert!(shard.group().waiting.is_some() && shard.receive("ann", session).is_empty());
        assert!(shard.settle("ann", &got[0], Outcome::Done));
        shard.wait(50);
        got = shard.receive("ann", session);
        assert_eq!(bodies(&got), next);
    }
    assert_eq!(shard.group().waiting, None);
}

#[test]
fn latest_means_since_the_group_was_made() {
    let mut shard = Shard::new(|_| ());
    shard.send("a1");
    shard.declare(|group| group.start_from = Some(Start::Latest));
    shard.send("a2");
    shard.wait(60_000);
    let session = shard.join("ann");
    assert_eq!(bodies(&shard.receive("ann", session)), ["a2"]);
}

#[test]
fn two_pop_consumers_with_one_name_cannot_take_turns_with_their_filters() {
    let mut shard = Shard::with_group(|_| ());
    shard.take("http", "x", 1_000, 1);
    let subscription = Subscription { topic: TOPIC.into(), filter: "y".into() };
    let take = Take {
        group: GROUP.into(),
        member: "http".into(),
        subscription,
        max_messages: 1,
        hold: 1,
        renews: false,
        request_id: 2,
        wait: 0,
    };
    assert_eq!(shard.turn().take(&take, ADDRESS).unwrap_err().kind, RefusalKind::Conflict);
    shard.wait(5_000);
    assert!(shard.turn().take(&take, ADDRESS).is_ok());
}

#[test]
fn a_delivery_waits_until_its_lease_s_grant_is_committed() {
    let mut shard = Shard::with_group(|_| ());
    let session = shard.join("ann");
    let before_grant = shard.log.changes;
    assert_eq!(shard.receive("ann", session), []);
    let request = Receive {
        group: GROUP.into(),
        member: "ann".into(),
        session,
        capacity: 9,
        prefetch_messages: 9,
        prefetch_bytes: 999,
        wait: 0,
    };
    for (stuck_at, waits) in [(Some(before_grant), true), (None, false)] {
        shard.log.stuck_at = stuck_at;
        shard.send("a1");
        let mut turn = shard.turn();
        assert_eq!((turn.receive(&request, 0).unwrap().handouts.len(), turn.effects.awaits_commit), (1, waits));
    }
}

#[test]
fn skipping_a_message_settles_no_redriven_one_before_it() {
    let mut shard = Shard::with_group(|_| ());
    shard.send("a1 b2");
    let session = shard.join("ann");
    for outcome in [give_up(), retry()] {
        let first = shard.receive("ann", session).remove(0);
        assert!(shard.settle("ann", &first, outcome));
    }
    shard.redrive();
    shard.wait(1_000);
    assert_eq!(bodies(&shard.receive("ann", session)), ["a1"]);
    assert_eq!(shard.skip(1), Ok(true));
    assert_eq!(bodies(&shard.receive("ann", session)), ["a1"]);
}

#[test]
fn tokens_rise_past_those_that_a_restored_backup_knows_nothing_of() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1 a2");
    let backup = shard.log.follower.clone();
    let lost = shard.take("ann", "*", 1_000, 1).remove(0);
    shard.wait(1);
    shard.log.follower = backup;
    shard.fail_over();
    assert!(shard.take("ann", "*", 1_000, 2)[0].receipt.token > lost.receipt.token);
}

#[test]
fn a_skip_parks_its_key_even_when_no_other_can_be_parked() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    let cap = crate::model::limits::PARKED_KEYS as u64;
    for key in (0..=cap).chain([cap]) {
        shard.turn().send(TOPIC, None, &[(0, message(&key.to_string(), "x"))]).unwrap();
    }
    for request in 1.. {
        let got = shard.take("ann", "*", 1_000, request);
        if got.iter().filter(|got| shard.settle("ann", got, give_up())).count() == 0 {
            break;
        }
    }
    let skip = Skip { group: GROUP.into(), topic: TOPIC.into(), queue: 0, offset: cap };
    assert!(shard.turn().skip(&skip).unwrap().parked);
    assert_eq!(shard.take("ann", "*", 1_000, u64::MAX), []);
}

#[test]
fn a_hung_handler_that_a_reset_waits_for_is_reported_and_can_be_skipped() {
    for (ordering, fails_over) in [(Ordering::Queue, false), (Ordering::Queue, true), (Ordering::Key, false)] {
        let mut shard = Shard::with_group(|group| (group.ordering, group.lease) = (ordering, 600_000));
        shard.send("a1 a2");
        let mut session = shard.join("ann");
        let hung = shard.receive("ann", session).remove(0);
        if fails_over {
            shard.fail_over();
            session = shard.try_join("ann", "*", vec![hung.receipt.token]).unwrap();
        }
        shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Latest }).unwrap();
        shard.send("a3");
        shard.wait(20_000);
        assert_eq!(shard.receive("ann", session), []);
        let stuck = shard.group().stuck.remove(0);
        assert_eq!((stuck.why, stuck.offset), (StuckBecause::Stalled, 0));
        shard.turn().skip(&Skip { group: GROUP.into(), topic: TOPIC.into(), queue: 0, offset: 0 }).unwrap();
        assert_eq!(bodies(&shard.receive("ann", session)), ["a3"]);
    }
}

/// A group that gave [`TOPIC`] up while `a1` was waiting for its retry.
fn with_a_key_left_behind(retention: Millis) -> Shard {
    let mut shard = Shard::new(|topic| topic.retention = retention);
    shard.turn().declare_topic(DeclareTopic { config: TopicConfig::new("other", 1), replacing: None }).unwrap();
    shard.declare(|_| ());
    shard.send("a1 a2");
    let failed = shard.take("ann", "*", 1_000, 1).remove(0);
    shard.settle("ann", &failed, retry());
    shard.declare(|group| group.topics = vec!["other".into()]);
    shard
}

#[test]
fn a_key_in_a_topic_that_its_group_gave_up_pins_nothing() {
    let mut shard = with_a_key_left_behind(1_000);
    let config = GroupConfig { start_from: Some(Start::Offset(2)), ..GroupConfig::new("reader", [TOPIC]) };
    shard.turn().declare_group(DeclareGroup { config, replacing: None }).unwrap();
    shard.wait(2_000);
    assert_eq!(shard.log.follower.floor(shard.log.follower.queue_id(TOPIC, 0).unwrap()), 2);
}

#[test]
fn a_key_in_a_topic_that_its_group_gave_up_holds_up_no_change_of_ordering_and_is_not_lost() {
    let mut shard = with_a_key_left_behind(1_000_000);
    shard.declare(|group| (group.topics, group.ordering) = (vec!["other".into()], Ordering::None));
    assert_eq!(shard.group().waiting, None);
    shard.declare(|group| group.ordering = Ordering::None);
    assert_eq!(bodies(&shard.take("ann", "*", 1_000, 2)), ["a1", "a2"]);
}

#[test]
fn many_retries_that_fall_due_together_need_not_share_one_entry() {
    let mut shard = Shard::with_group(|group| group.ordering = Ordering::Key);
    shard.send("a1 b1 c1 d1 e1 f1");
    shard.take("ann", "*", 1_000, 1).iter().for_each(|got| assert!(shard.settle("ann", got, retry())));
    shard.wait(2_000);
    shard.log.boundaries.clear();
    shard.take("ann", "*", 1_000, 2);
    assert!(shard.log.boundaries.len() >= 6);
}

#[test]
fn a_skip_during_a_reset_leaves_a_redrive_of_the_same_key_standing() {
    let mut shard =
        Shard::with_group(|group| (group.retry.on_exhausted, group.lease) = (OnExhausted::DeadLetter, 600_000));
    shard.send("a1 a2");
    let session = shard.join("ann");
    let first = shard.receive("ann", session).remove(0);
    shard.settle("ann", &first, give_up());
    assert_eq!(bodies(&shard.receive("ann", session)), ["a2"]);
    shard.turn().reset(Reset { group: GROUP.into(), topic: None, queue: None, to: Start::Latest }).unwrap();
    let redrive =
        ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution: Resolution::Redrive, rest: None };
    shard.turn().resolve_at_once(&redrive).unwrap();
    shard.wait(20_000);
    shard.turn().skip(&Skip { group: GROUP.into(), topic: TOPIC.into(), queue: 0, offset: 1 }).unwrap();
    assert_eq!(bodies(&shard.receive("ann", session)), ["a1"]);
}

#[test]
fn a_redrive_of_a_later_message_leaves_its_key_s_backoff_standing() {
    let mut shard = Shard::with_group(|config| {
        (config.ordering, config.retry.on_exhausted) = (Ordering::Key, crate::model::OnExhausted::DeadLetter)
    });
    shard.send("a1 a2");
    for request in 1..=2 {
        let got = shard.take("worker", "*", 10_000, request).remove(0);
        shard.settle("worker", &got, give_up());
    }
    let mut redrive_one = |offset| {
        let rest = Some(offset..offset + 1);
        let request =
            ResolveDeadLetters { group: GROUP.into(), key: None, slot: None, resolution: Resolution::Redrive, rest };
        shard.turn().resolve_at_once(&request).unwrap();
        let got = shard.take("worker", "*", 10_000, 3 + offset);
        got.iter().for_each(|got| {
            _ = shard.settle("worker", got, Outcome::Retry { after: Some(60_000), error: "no".into() })
        });
        got.len()
    };
    assert_eq!([redrive_one(0), redrive_one(1)], [1, 0]);
}
