//! Elections on slow, hung and full disks and on slow networks. All times are those of a simulated clock.

mod cluster;
mod cold_cache;
mod locks;
mod machine;
mod polls;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use self::cluster::{Cluster, FOR_EVER, SEGMENT_BYTES, declare, until};
use super::{Broker, Config, Leadership, OsHost, Role, stall::Stall};
use crate::store::{Disk, simulated::SimulatedDisk};

/// Starts a shard's only replica, with small segments.
async fn lone_leader(disk: &SimulatedDisk) -> Arc<Leadership> {
    let config = Config { segment_bytes: Some(SEGMENT_BYTES as u64), ..Config::default() };
    let broker = Broker::start(config, OsHost::with(Arc::new(disk.clone()))).await.unwrap();
    let role = broker.role().wait_for(|role| matches!(role, Role::Leading(_))).await.unwrap().clone();
    let Role::Leading(leadership) = role else { unreachable!() };
    leadership
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Kills the leader, and checks that one campaign brings another within `limit`.
async fn fails_over(cluster: Cluster, limit: Duration) {
    cluster.send(1).await;
    let (term, leader) = (cluster.term(), cluster.leader().await.broker.config.ordinal());
    cluster.disconnect(leader.into());
    let died_at = Instant::now();
    cluster.leader().await;
    assert!(died_at.elapsed() < limit, "no leader for {:?}", died_at.elapsed());
    cluster.send(1).await;
    sleep(millis(3_000)).await;
    assert_eq!(cluster.term(), term + 1);
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn on_fast_disks_a_dead_leader_is_replaced_within_two_seconds() {
    fails_over(Cluster::founded(3, millis(20)).await, millis(2_000)).await;
}

#[tokio::test(start_paused = true)]
async fn one_campaign_is_enough_on_disks_that_have_become_slow() {
    for (sync_time, limit) in [(250, 5_000), (1_000, 12_000)] {
        let cluster = Cluster::founded(3, millis(20)).await;
        cluster.set_sync_time(millis(sync_time));
        fails_over(cluster, millis(limit)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_network_keeps_its_leader_and_replaces_it_in_one_campaign() {
    for round_trip in [100, 280, 300] {
        let cluster = Cluster::founded(3, millis(round_trip)).await;
        let leadership = cluster.leader().await;
        // Between these sends, only heartbeats renew the lease.
        for step in 0..15 {
            sleep(millis(700 + 20 * step)).await;
            cluster.send(1).await;
        }
        assert!(Arc::ptr_eq(&leadership, &cluster.leader().await));
        fails_over(cluster, millis(8_000)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_shard_is_founded_on_slow_disks_in_its_first_term() {
    for sync_time in [250, 1_000] {
        let (began, cluster) = (Instant::now(), Cluster::start(3, millis(sync_time), millis(20)).await);
        until("a leader", || cluster.replicas[0].broker.raft.is_leader().then_some(())).await;
        assert!(began.elapsed() < 20 * millis(sync_time), "no leader for {:?}", began.elapsed());
        cluster.send(1).await;
        assert_eq!(cluster.term(), 1);
        cluster.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn new_segments_on_slow_disks_do_not_interrupt_the_leader() {
    let cluster = Cluster::founded(3, millis(20)).await;
    let leadership = cluster.leader().await;
    cluster.set_sync_time(millis(1_000));
    for _ in 0..4 {
        cluster.send(SEGMENT_BYTES).await;
    }
    assert!(Arc::ptr_eq(&leadership, &cluster.leader().await));
    assert_eq!(cluster.term(), 1);
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_disk_alone_is_slow_stays_and_can_read_what_it_acknowledges() {
    let cluster = Cluster::founded(3, millis(20)).await;
    let (leadership, leader) = (cluster.leader().await, &cluster.replicas[0]);
    leader.sync_time.send_replace(millis(1_000));
    for _ in 0..5 {
        cluster.send(SEGMENT_BYTES).await;
        assert!(leader.broker.machine.applied().position <= leader.broker.store.log.end());
    }
    assert!(Arc::ptr_eq(&leadership, &cluster.leader().await));
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn five_replicas_on_slow_disks_go_on_after_losing_two_leaders() {
    let cluster = Cluster::founded(5, millis(20)).await;
    cluster.set_sync_time(millis(250));
    for _ in 0..2 {
        cluster.disconnect(cluster.leader().await.broker.config.ordinal().into());
        let died_at = Instant::now();
        cluster.leader().await;
        // Among four candidates a vote can split, so this allows for further campaigns.
        assert!(died_at.elapsed() < millis(20_000), "no leader for {:?}", died_at.elapsed());
        cluster.send(1).await;
    }
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_send_that_waited_for_a_new_segment_is_durable_on_a_majority_when_it_is_answered() {
    let cluster = Cluster::founded(3, millis(20)).await;
    cluster.set_sync_time(millis(250));
    cluster.send(SEGMENT_BYTES).await;
    cluster.send(SEGMENT_BYTES).await;
    let answered = cluster.replicas[0].broker.machine.applied().position;
    let stores = cluster.cut_power().await;
    assert!(stores.iter().filter(|store| store.log.end() >= answered).count() >= 2);
}

#[tokio::test(start_paused = true)]
async fn a_deposed_leader_on_a_slow_disk_drops_what_it_never_committed() {
    let cluster = Cluster::founded(3, millis(20)).await;
    let (leadership, old) = (cluster.leader().await, &cluster.replicas[0]);
    cluster.disconnect(0);
    leadership.tell(|turn| declare(turn, "lost"));
    cluster.send(1).await;
    old.sync_time.send_replace(millis(1_000));
    cluster.reconnect(0);
    for _ in 0..3 {
        cluster.send(SEGMENT_BYTES / 2).await;
    }
    let new = cluster.leader().await.broker.clone();
    let progress = |broker: &super::Broker| (broker.store.log.end(), broker.machine.applied().last);
    until("it to catch up", || (progress(&old.broker) == progress(&new)).then_some(())).await;
    assert_eq!(cluster.term(), 2);
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_disk_hangs_gives_way_and_follows_once_the_disk_is_back() {
    // After a small message the leader could go on, and after a large one it needs a new segment.
    for bytes in [1, SEGMENT_BYTES] {
        let cluster = Cluster::founded(3, millis(20)).await;
        let old = &cluster.replicas[0];
        old.sync_time.send_replace(FOR_EVER);
        cluster.send(bytes).await;
        cluster.send(bytes).await;
        until("an election", || (cluster.term() > 1).then_some(())).await;
        cluster.send(1).await;
        assert_ne!(cluster.leader().await.broker.config.ordinal(), 0);
        assert_eq!(old.broker.stall(), Some(Stall::Hung));
        until("it to be unready", || (!old.broker.is_ready()).then_some(())).await;

        old.sync_time.send_replace(Duration::ZERO);
        let follows = || old.broker.is_ready() && matches!(*old.broker.role.borrow(), Role::Following(_));
        until("it to follow", || follows().then_some(())).await;
        assert_eq!(cluster.term(), 2);
        cluster.stop().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_stays_when_all_disks_hang_together() {
    let cluster = Cluster::founded(3, millis(20)).await;
    let leadership = cluster.leader().await;
    cluster.set_sync_time(FOR_EVER);
    let recover = async {
        until("the hang to be noticed", || leadership.broker.stall()).await;
        sleep(millis(3_000)).await;
        cluster.set_sync_time(Duration::ZERO);
    };
    tokio::join!(cluster.send(1), recover);
    assert!(Arc::ptr_eq(&leadership, &cluster.leader().await));
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_can_write_nothing_for_lack_of_room_gives_way() {
    let cluster = Cluster::founded(3, millis(20)).await;
    let (leadership, disk) = (cluster.leader().await, &cluster.replicas[0].disk);
    disk.faults(|faults| faults.capacity = Some(0));
    for number in 0..200 {
        leadership.tell(|turn| declare(turn, &format!("topic-{number}")));
        sleep(millis(10)).await;
    }
    until("an election", || (cluster.term() > 1).then_some(())).await;
    assert_ne!(cluster.leader().await.broker.config.ordinal(), 0);
    disk.faults(|faults| faults.capacity = None);
    cluster.send(1).await;
    cluster.stop().await;
}

#[tokio::test(start_paused = true)]
async fn a_replica_without_room_to_install_a_copy_waits_for_room() {
    let cluster = Cluster::founded(3, millis(20)).await;
    let (leader, behind) = (&cluster.replicas[0].broker, &cluster.replicas[2]);
    cluster.disconnect(2);
    for _ in 0..8 {
        cluster.send(SEGMENT_BYTES).await;
    }
    let stopped_at = behind.broker.store.log.end();
    until("the leader to forget its entries", || (leader.store.log.purge_point() > stopped_at).then_some(())).await;
    // The messages fit, and their index and the checkpoint do not.
    let capacity = behind.disk.used() + 8 * SEGMENT_BYTES + 2_000;
    behind.disk.faults(|faults| faults.capacity = Some(capacity));
    cluster.reconnect(2);
    sleep(millis(5_000)).await;
    assert_eq!(behind.broker.store.log.end(), stopped_at);
    behind.disk.faults(|faults| faults.capacity = None);
    until("it to catch up", || (behind.broker.applied_position() == leader.applied_position()).then_some(())).await;
    cluster.stop().await;
}

#[tokio::test]
async fn a_leader_that_restarts_on_a_full_disk_goes_on_once_there_is_room() {
    let disk = SimulatedDisk::new(1);
    let lead = async || lone_leader(&disk).await.broker.stop().await.unwrap();
    lead().await;
    drop(disk.remove("reserve"));
    disk.faults(|faults| faults.capacity = Some(0));
    let make_room = async {
        sleep(millis(1_000)).await;
        disk.faults(|faults| faults.capacity = None);
    };
    tokio::time::timeout(millis(60_000), async { tokio::join!(lead(), make_room) }).await.expect("it starts");
}
