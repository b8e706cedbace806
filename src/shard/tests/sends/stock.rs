//! Which sends of a stock producer count as retries.

use super::*;

/// One arrival. By default it is born as it arrives.
#[derive(Clone, Copy)]
struct Sent {
    address: SocketAddr,
    group: &'static str,
    one_way: bool,
    queue: u16,
    born_at: Option<Millis>,
    extra: (&'static str, &'static str),
}

const FIRST: Sent = Sent { address: ADDRESS, group: "shop", one_way: false, queue: 0, born_at: None, extra: ("", "") };
const SECOND: Sent = Sent { address: SocketAddr::new(ADDRESS.ip(), 2), ..FIRST };

impl Shard {
    fn with_producers() -> Self {
        let mut shard = Self::new(|topic| *topic = TopicConfig::new(TOPIC, 2));
        [FIRST, SECOND].iter().for_each(|sent| shard.turn().producer_connected(sent.address));
        shard
    }

    /// Each message's id is the first letter of its body. Says whether the send was stored.
    fn stores(&mut self, sent: Sent, bodies: &str) -> bool {
        let (before, born_at) = (self.log.position, sent.born_at.unwrap_or(self.now.wall));
        let message = |body: &str| {
            let properties = Properties::default().with(&[(properties::ID, &body[..1]), sent.extra]);
            (sent.queue, Message { properties, born_at, ..message("", body) })
        };
        let producer = Producer { address: sent.address, group: sent.group.as_bytes(), one_way: sent.one_way };
        let messages: Vec<_> = bodies.split(' ').map(message).collect();
        let places = self.turn().stock_send(TOPIC, &producer, &messages, Ok(())).unwrap();
        for ((queue, offset), (_, message)) in places.into_iter().flatten().zip(&messages) {
            assert_eq!(self.log.read(queue, offset).unwrap().1.message.body, message.body);
        }
        assert!([0, messages.len() as u64].contains(&(self.log.position - before)), "all or nothing");
        self.log.position > before
    }

    fn after_a_break(bodies: &str) -> Self {
        let mut shard = Self::with_producers();
        assert!(shard.stores(FIRST, bodies));
        shard.turn().producer_disconnected(FIRST.address, Disconnect::Broken);
        shard
    }
}

#[test]
fn a_reused_message_is_stored_each_time_on_a_healthy_connection() {
    for pause in [0, 1_000, 5_000, 60_000] {
        let mut shard = Shard::with_producers();
        for body in ["a-open", "a-closed", "a-open", "a-open", "a-open"] {
            assert!(shard.stores(FIRST, body));
            shard.wait(pause);
        }
    }
}

#[test]
fn a_retry_after_a_broken_connection_is_dropped_once_even_on_a_full_disk() {
    let mut shard = Shard::after_a_break("a");
    shard.leader.set_room(DiskRoom::NONE);
    assert!(!shard.stores(SECOND, "a"));
    shard.leader.set_room(DiskRoom::ENDLESS);
    assert!(shard.stores(SECOND, "a"), "that answer has arrived");
}

#[test]
fn a_retry_whose_own_connection_breaks_can_be_retried() {
    let mut shard = Shard::after_a_break("a");
    shard.wait(60_000);
    assert!(!shard.stores(SECOND, "a"));
    shard.turn().producer_disconnected(SECOND.address, Disconnect::Broken);
    assert!(!shard.stores(Sent { address: SocketAddr::new(ADDRESS.ip(), 3), ..FIRST }, "a"));
}

#[test]
fn another_sender_queue_or_content_is_no_retry_and_nor_is_a_one_way_send() {
    for (sent, body) in [
        (Sent { address: "127.0.0.2:2".parse().unwrap(), ..SECOND }, "a"),
        (Sent { group: "other", ..SECOND }, "a"),
        (Sent { queue: 1, ..SECOND }, "a"),
        (Sent { extra: (properties::TAG, "eu"), ..SECOND }, "a"),
        (Sent { extra: (properties::DELAY_LEVEL, "1"), ..SECOND }, "a"),
        (Sent { one_way: true, ..SECOND }, "a"),
        (SECOND, "a2"),
    ] {
        assert!(Shard::after_a_break("a").stores(sent, body));
    }
}

#[test]
fn only_the_latest_message_of_an_id_can_be_retried() {
    for (between, body) in [(FIRST, "a2"), (Sent { queue: 1, ..FIRST }, "a")] {
        let mut shard = Shard::with_producers();
        assert!(shard.stores(FIRST, "a") && shard.stores(between, body));
        shard.turn().producer_disconnected(FIRST.address, Disconnect::Broken);
        assert!(shard.stores(SECOND, "a"));
    }
}

#[test]
fn a_connection_that_ends_cleanly_or_much_later_has_had_its_answers() {
    for (pause, how) in [(3_000, Disconnect::Unregistered), (31_000, Disconnect::Broken)] {
        let mut shard = Shard::with_producers();
        shard.stores(FIRST, "a");
        shard.wait(pause);
        shard.turn().producer_disconnected(FIRST.address, how);
        assert!(shard.stores(SECOND, "a"));
    }
}

#[test]
fn a_connection_that_seems_open_was_given_up_if_the_repeat_comes_on_another_after_a_timeout() {
    for (pause, stored) in [(100, true), (3_000, false), (31_000, true)] {
        let mut shard = Shard::with_producers();
        shard.stores(FIRST, "a");
        shard.wait(pause);
        assert_eq!(shard.stores(SECOND, "a"), stored);
    }
}

#[test]
fn an_attempt_that_arrives_after_its_own_retry_is_dropped() {
    for earlier in [200, 3_000] {
        let mut shard = Shard::with_producers();
        shard.stores(SECOND, "a");
        assert!(!shard.stores(Sent { born_at: Some(shard.now.wall - earlier), ..FIRST }, "a"));
    }
}

#[test]
fn a_new_leader_doubts_the_answers_of_the_last_half_minute_but_not_its_own() {
    for (pause, stored) in [(0, false), (29_000, false), (31_000, true)] {
        let mut shard = Shard::with_producers();
        shard.stores(FIRST, "a");
        shard.wait(pause);
        shard.fail_over();
        assert_eq!([shard.stores(SECOND, "a"), shard.stores(SECOND, "a")], [stored, true]);
        assert!(shard.stores(SECOND, "a"));
    }
}

#[test]
fn after_a_long_outage_the_last_sends_before_the_crash_can_be_retried() {
    let mut shard = Shard::with_producers();
    shard.stores(FIRST, "a");
    shard.wait(31_000);
    shard.stores(FIRST, "b");
    shard.now = Now { wall: shard.now.wall + 300_000, steady: Steady(100) };
    shard.fail_over();
    assert_eq!([shard.stores(SECOND, "a"), shard.stores(SECOND, "b")], [true, false]);
}

#[test]
fn what_a_relay_asks_again_is_dropped_but_not_its_clients_next_send() {
    let interruptions: [fn(&mut Shard); 3] =
        [Shard::fail_over, |shard| shard.turn().producer_disconnected(ADDRESS, Disconnect::Broken), |_| ()];
    for interrupt in interruptions {
        for one_way in [false, true] {
            let mut shard = Shard::with_producers();
            let first = Sent { born_at: Some(shard.now.wall), one_way, ..FIRST };
            shard.stores(first, "a");
            shard.stores(first, "b");
            shard.wait(1_000);
            interrupt(&mut shard);
            shard.turn().producer_connected(ADDRESS);
            assert_eq!([shard.stores(first, "a"), shard.stores(Sent { one_way, ..FIRST }, "b")], [false, true]);
        }
    }
}

#[test]
fn an_answer_is_late_by_its_way_to_the_broker_and_its_wait_there_together() {
    for (way, wait, late) in [(0, 2_600, true), (2_600, 0, true), (1_500, 1_500, true), (1_000, 1_000, false)] {
        for one_way in [false, true] {
            let mut shard = Shard::with_producers();
            // The producer's clock is a minute behind.
            let born = |shard: &Shard, ago| Sent { born_at: Some(shard.now.wall - 60_000 - ago), one_way, ..FIRST };
            let taken_at = shard.now.wall;
            shard.stores(born(&shard, way), "a");
            shard.wait(wait);
            shard.turn().answered_slowly(taken_at);
            shard.wait(500);
            assert_eq!(shard.stores(born(&shard, 0), "a"), one_way || !late);
            assert!(shard.stores(born(&shard, 0), "a"));
        }
    }
}

#[test]
fn a_batch_is_a_retry_only_as_a_whole() {
    for (first, second, stored) in
        [("a b c", "a b c", false), ("a b c", "a b d", true), ("a b", "b a", true), ("a", "a a", true)]
    {
        assert_eq!(Shard::after_a_break(first).stores(SECOND, second), stored);
    }
}

#[test]
fn a_delayed_message_is_retried_only_for_its_own_queue() {
    for (queue, stored) in [(0, false), (1, true)] {
        let (mut shard, extra) = (Shard::with_producers(), (properties::DELIVER_AT, "1011000"));
        shard.stores(Sent { extra, ..FIRST }, "a");
        shard.wait(3_000);
        assert_eq!(shard.stores(Sent { extra, queue, ..SECOND }, "a"), stored);
    }
}

#[test]
fn a_forwarded_unordered_message_keeps_its_place_in_the_queue() {
    let mut shard = Shard::with_producers();
    shard.stores(Sent { extra: (properties::UNORDERED, "1"), ..FIRST }, "a");
    assert!(shard.log.queues.values().flatten().all(|(stamp, _)| stamp.traits.key == crate::model::KeyId::NONE));
}

#[test]
fn a_late_attempt_does_not_make_the_next_send_look_like_a_retry() {
    let mut shard = Shard::with_producers();
    assert!(shard.stores(SECOND, "a"));
    assert!(!shard.stores(Sent { born_at: Some(shard.now.wall - 3_000), ..FIRST }, "a"));
    shard.turn().producer_disconnected(FIRST.address, Disconnect::Broken);
    shard.wait(1_000);
    assert!(shard.stores(SECOND, "a"));
}

#[test]
fn a_relay_s_repeat_is_a_retry_even_if_a_producer_on_its_connection_has_unregistered() {
    let mut shard = Shard::with_producers();
    let sent = Sent { born_at: Some(shard.now.wall), ..FIRST };
    assert!(shard.stores(sent, "a1"));
    shard.turn().producer_disconnected(sent.address, Disconnect::Unregistered);
    shard.turn().producer_connected(sent.address);
    assert!(!shard.stores(sent, "a1"));
}
