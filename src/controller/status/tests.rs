use std::process::Command;

use super::{text::shell_word, *};
use crate::{
    controller::{
        events::{self, Noteworthy},
        fixtures::*,
    },
    model::OnExhausted,
    resources::{ConsumerGroup, Topic},
    wire::report::{CutWait, CutWaitsFor, DiskReport, HotKey, MemberKind, SlotsReport, SplitKey, Stuck, StuckBecause},
};

fn status<K: Describe>(resource: &K, world: &World, now: Millis) -> K::Status {
    resource.describe(None, &View::new(&world.observed()), &Context { now, command: "orderly {}" })
}

fn shop(queues: u16) -> (World, Topic, ConsumerGroup) {
    let (mut world, orders, billing) = (World::new(2), topic("orders", queues), group("billing", &["orders"]));
    world.declare(&orders, &[(0, queues)]).declare_group(&billing);
    (world, orders, billing)
}

fn stuck(why: StuckBecause, key: &str) -> Stuck {
    Stuck {
        why,
        topic: "orders".into(),
        queue: 3,
        offset: 17,
        key: Some(key.into()),
        slot: None,
        message_id: None,
        member: None,
        attempts: 2,
        last_error: Some("card declined".into()),
        since: 10_000,
    }
}

#[test]
fn time_alone_changes_no_status() {
    let (world, mut orders, mut billing) = shop(8);
    (orders.status, billing.status) = (Some(status(&orders, &world, 5_000)), Some(status(&billing, &world, 5_000)));
    assert_eq!(Some(status(&orders, &world, 99_000)), orders.status);
    assert_eq!(Some(status(&billing, &world, 99_000)), billing.status);
}

#[test]
fn figures_are_left_out_only_while_a_shard_that_they_need_is_unreachable() {
    let (mut world, mut orders, billing) = shop(8);
    world.down = Some(1);
    assert_eq!((status(&orders, &world, 0).messages, status(&billing, &world, 0).lag), (Some(0), Some(0)));
    orders.status = Some(status(&orders, &world, 0));
    world.down = Some(0);
    let (orders, billing) = (status(&orders, &world, 0), status(&billing, &world, 0));
    assert_eq!((orders.messages, &orders.placement[0].leader, billing.lag), (None, &None, None));
    assert_eq!(orders.common.conditions[0].reason, "ShardUnreachable");
    assert_eq!(billing.common.condition("Blocked").unwrap().status, "Unknown");
}

#[test]
fn a_lease_that_runs_out_during_an_outage_is_told_afterwards() {
    let (mut world, _, mut billing) = shop(8);
    billing.status = Some(status(&billing, &world, 0));
    world.down = Some(0);
    let during = status(&billing, &world, 0);
    (world.down, world.reports[0].groups[0].totals.expired_leases) = (None, 1);
    let notices = ConsumerGroup::notices(&during, &status(&billing, &world, 0));
    assert!(notices.iter().any(|notice| notice.reason == "LeaseExpired"), "{notices:?}");
}

#[test]
fn status_stays_small_at_1024_queues_and_lists_the_worst_first() {
    let (mut world, _, billing) = shop(1024);
    let group = &mut world.reports[0].groups[0];
    for queue in &mut group.queues {
        (queue.lag, queue.holder) = (queue.queue.into(), Some(format!("billing-7d9f8c6b5-{}", queue.queue)));
    }
    group.stuck = vec![stuck(StuckBecause::Parked, &"k".repeat(1024)); 64];
    let status = status(&billing, &world, 20_000);
    assert_eq!(
        (status.assignments[0].queue, status.more_assignments, status.more_blocked),
        (1023, Some(992), Some(56))
    );
    assert!(serde_json::to_string(&status).unwrap().len() < 12_000);
}

#[test]
fn a_retry_that_lasts_blocks_the_group_and_names_the_remedy() {
    let (mut world, _, billing) = shop(8);
    world.reports[0].groups[0].stuck = vec![stuck(StuckBecause::Retrying, "order-7")];
    let (before, after) = (status(&billing, &world, 11_000), status(&billing, &world, 14_000));
    assert!(before.common.holding("Blocked").is_none());
    let message = &after.common.holding("Blocked").unwrap().message;
    assert!(message.contains("2 attempts with \"card declined\""), "{message}");
    assert!(message.ends_with("orderly group skip billing --topic=orders --queue=3 --offset=17"), "{message}");
    let reasons =
        |old, new| ConsumerGroup::notices(old, new).into_iter().map(|notice| notice.reason).collect::<Vec<_>>();
    assert_eq!(
        (reasons(&before, &after), reasons(&after, &before)),
        (vec!["Blocked".into()], vec!["Unblocked".into()])
    );
    assert!(reasons(&after, &after).is_empty());
}

#[test]
fn a_key_in_a_remedy_stays_one_word_of_text() {
    for key in ["", "a b", "it's", "$(echo x); `y` \"z\" \\", "line\nbreak\u{1b}[2J'7", "订单"] {
        let word = shell_word(key);
        assert!(!word.contains(char::is_control));
        let echoed = Command::new("bash").args(["-c", &format!("printf %s. {word}")]).output().unwrap().stdout;
        assert_eq!(String::from_utf8(echoed).unwrap(), format!("{key}."));
    }
}

#[test]
fn hot_queues_hot_keys_split_keys_and_idle_members_show() {
    let (mut world, orders, billing) = shop(2);
    world.reports[0].topics[0].queues.iter_mut().for_each(|queue| queue.recent = 500);
    assert!(status(&orders, &world, 0).hot_queues.is_empty());

    let report = &mut world.reports[0];
    report.topics[0].queues[1].recent = 1_500;
    report.topics[0].hot_keys = vec![HotKey { key: "big\n".into(), queue: 1, recent: 1_000 }];
    report.topics[0].split_keys = vec![SplitKey { key: "torn".into(), queues: [0, 1] }];
    report.groups[0].members = ["a", "b", "c"].map(|name| member(name, MemberKind::Resident)).into();
    report.groups[0].members[2].idle = true;
    let (orders, billing) = (status(&orders, &world, 0), status(&billing, &world, 0));
    assert_eq!((orders.hot_queues[0].queue, orders.hot_queues[0].percent), (1, 75));
    assert_eq!((orders.hot_keys[0].key.as_str(), orders.hot_keys[0].percent), ("big\\n", 50));
    assert!(orders.common.holding("Skewed").is_some() && orders.common.holding("KeysSplit").is_some());
    assert!(billing.idle_members == Some(1) && billing.common.holding("MembersIdle").is_some());
}

#[test]
fn a_topic_that_was_made_again_is_flagged_until_its_spec_changes() {
    let (mut world, mut orders, _) = shop(8);
    orders.status = Some(status(&orders, &world, 0));
    world.reports[0].topics[0].created_at = 50_000;
    for _ in 0..2 {
        orders.status = Some(status(&orders, &world, 0));
        assert!(orders.common().unwrap().holding("Recreated").is_some());
    }
    orders.metadata.generation = Some(2);
    assert!(status(&orders, &world, 0).common.holding("Recreated").is_none());
}

#[test]
fn a_topic_that_one_shard_gets_late_was_not_made_again() {
    let (mut world, mut orders) = (World::new(2), topic("orders", 8));
    let mut late = world.declare(&orders, &[(0, 4), (1, 4)]).reports[1].topics.remove(0);
    orders.status = Some(status(&orders, &world, 0));
    late.created_at = 50_000;
    world.reports[1].topics.push(late);
    assert!(status(&orders, &world, 0).common.holding("Recreated").is_none());
}

#[test]
fn a_filling_disk_shows_on_its_own_topics_and_is_told_once_for_the_shard() {
    let (mut world, mut orders, _) = shop(8);
    let elsewhere = topic("elsewhere", 1);
    world.declare(&elsewhere, &[(1, 1)]);
    orders.status = Some(status(&orders, &world, 0));
    let (low, full) = (("DiskPressure", "LowDisk"), ("Full", "DiskFull"));
    for (free_mib, refuses, conditions, event) in [
        (150, false, &[][..], None),
        (149, false, &[low], Some(("DiskPressure", "Only 149 MiB"))),
        (100, false, &[low], None),
        (20, true, &[full, low], Some(("DiskFull", "Sends are refused"))),
        (10, true, &[full, low], None),
        (100, false, &[low], None),
        (900, false, &[], None),
        (20, true, &[full, low], Some(("DiskFull", "Sends are refused"))),
    ] {
        let before = world.reports[0].clone();
        world.reports[0].disk = DiskReport { total_bytes: 1000 << 20, free_bytes: free_mib << 20, full: refuses };
        let now = status(&orders, &world, 0);
        let (ready, raised) = now.common.conditions.split_first().unwrap();
        assert_eq!(ready.status, "True");
        assert_eq!(Vec::from_iter(raised.iter().map(|each| (&*each.type_, &*each.reason))), conditions, "{free_mib}");
        assert!(raised.iter().all(|each| each.message.contains("hard 0") && each.message.contains("Grow its volumes")));
        assert_eq!(status(&elsewhere, &world, 0).common.conditions.len(), 1);

        assert_eq!(Topic::notices(orders.status.as_ref().unwrap(), &now), []);
        match (&events::of_shard(&before, &world.reports[0])[..], event) {
            ([], None) => {}
            ([told], Some((reason, note))) if told.warning && told.reason == reason && told.note.starts_with(note) => {}
            (told, _) => panic!("at {free_mib} MiB, expected {event:?} and got {told:?}"),
        }
        orders.status = Some(now);
    }
}

#[test]
fn a_topic_over_its_quota_is_full_and_a_full_disk_is_named_first() {
    let (mut world, orders, _) = shop(8);
    let reason = |world: &World| status(&orders, world, 0).common.holding("Full").unwrap().reason.clone();
    world.reports[0].topics[0].over_quota = true;
    assert_eq!(reason(&world), "OverQuota");
    world.reports[0].disk.full = true;
    assert_eq!(reason(&world), "DiskFull");
}

#[test]
fn stock_members_are_said_to_ignore_only_what_they_do_ignore() {
    let (mut world, _, billing) = shop(8);
    let ignored = |world: &World| status(&billing, world, 0).common.holding("SettingsIgnored").cloned();
    world.reports[0].groups[0].members = vec![member("java", MemberKind::Stock)];
    world.reports[0].groups[0].config.retry.on_exhausted = OnExhausted::Block;
    world.reports[0].groups[0].config.retry.max_retries = 3;
    assert_eq!(ignored(&world), None);
    world.reports[0].groups[0].config.lease = 3_000;
    assert!(ignored(&world).unwrap().message.contains("do not follow leaseDuration;"));
}

fn shop_with_slots() -> (World, Topic) {
    let (mut world, mut orders) = (World::new(1), topic("orders", 2));
    orders.spec.slots = Some(4);
    world.declare(&orders, &[(0, 4)]);
    let report = &mut world.reports[0].topics[0];
    report.queues.iter_mut().for_each(|queue| queue.slots = Some(if queue.queue < 2 { 2 } else { 0 }));
    report.slots = Some(SlotsReport::default());
    (world, orders)
}

#[test]
fn a_change_of_queues_shows_how_far_it_is_and_is_not_ready_only_while_it_needs_help() {
    let (mut world, orders) = shop_with_slots();
    let mut shown = |wait: Option<CutWaitsFor>, slowest: Option<u64>| {
        let wait = wait.map(|reason| CutWait { reason, group: Some("billing".into()) });
        let slowest = slowest.map(|left| ("audit".into(), left));
        world.reports[0].topics[0].slots = Some(SlotsReport { wait, slowest, ..SlotsReport::default() });
        let status = status(&orders, &world, 0);
        assert_eq!(status.queues, Some(2));
        let change = status.change.map(|change| (change.phase, change.group.unwrap(), change.messages_left));
        let reasons = status.common.conditions.iter().map(|condition| condition.reason.as_str());
        format!("{} {change:?}", reasons.collect::<Vec<_>>().join(","))
    };
    assert_eq!(shown(None, None), "Declared None");
    assert_eq!(
        shown(Some(CutWaitsFor::Locks), Some(7)),
        r#"Declared,WaitingForLocks Some(("Waiting", "billing", None))"#
    );
    assert_eq!(shown(None, Some(7)), r#"Declared,Draining Some(("Draining", "audit", Some(7)))"#);
    assert!(shown(Some(CutWaitsFor::UnorderedGroup), None).starts_with("ChangeWaiting,"));
}

#[test]
fn a_key_or_slot_that_is_too_hot_by_itself_is_named() {
    let (mut world, orders) = shop_with_slots();
    let mut advice = |slot_sends, key_sends| {
        let report = &mut world.reports[0].topics[0];
        (report.queues[0].recent, report.queues[1].recent) = (100, 900);
        report.slots = Some(SlotsReport { busiest: Some((3, 1, slot_sends)), ..SlotsReport::default() });
        report.hot_keys = vec![HotKey { key: "big".into(), queue: 1, recent: key_sends }];
        status(&orders, &world, 0).common.holding("Skewed").unwrap().message.clone()
    };
    assert!(advice(450, 0).ends_with("orderly topic balance orders"));
    assert!(advice(800, 0).contains("slot 3"));
    assert!(advice(800, 800).contains("the key \"big\""));
}
