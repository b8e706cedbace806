//! A stock send whose refusal is lost is repeated by its replica, and must not end up behind a later send to its queue.

use std::time::Duration;

use orderlymq::{
    fields,
    model::{Properties, TopicConfig, properties},
    wire::{
        Connection, Frame,
        admin::DeclareTopic,
        native::Hello,
        stock::{code, status},
    },
};
use tokio::{net::TcpStream, time::sleep};

use crate::harness::*;

/// Sends to this topic are refused until it is declared.
const LATE: &str = "late";
const A_MOMENT: Duration = Duration::from_millis(60);

/// `named` is how many it has of an id and a key.
fn send(topic: &str, body: &'static str, named: usize) -> Frame {
    let properties =
        Properties::from_pairs([(properties::ID, body), (properties::KEY, "k")].into_iter().take(named)).unwrap();
    let properties = str::from_utf8(properties.encoded()).unwrap();
    Frame::request(code::SEND_SHORT, fields!["a" => "senders", "b" => topic, "e" => 0, "i" => properties], body.into())
}

async fn offset_of(reply: impl Future<Output = Result<Frame, orderlymq::client::CallError>>) -> Option<u64> {
    let reply = soon("an answer", reply).await.unwrap();
    (reply.code == status::SUCCESS).then(|| reply.fields.number("queueOffset").unwrap())
}

fn late_topic() -> DeclareTopic {
    DeclareTopic { config: TopicConfig::new(LATE, 1), replacing: None }
}

async fn connect(shard: &Shard, replica: usize) -> Connection {
    Connection::over(TcpStream::connect(shard.address(replica)).await.unwrap())
}

#[tokio::test]
async fn sends_whose_answers_are_lost_with_a_relay_or_a_leader_keep_their_order() {
    for (leader_dies, named) in [(false, 0), (false, 1), (false, 2), (true, 1), (true, 2)] {
        let mut shard = Shard::of_three(1, group()).await;
        let leader = shard.leader().await;
        let follower = (leader + 1) % 3;
        let connection = connect(&shard, follower).await;
        assert_eq!(offset_of(connection.call(send(TOPIC, "opens the relay", named))).await, Some(0));

        shard.network.block(shard.node(leader), shard.node(follower));
        let first = connection.call(send(LATE, "first", named));
        sleep(A_MOMENT).await;
        shard.link().request(&late_topic(), PATIENCE).await.unwrap();
        let [second, third] = ["second", "third"].map(|body| connection.call(send(LATE, body, named)));
        sleep(A_MOMENT).await;
        if leader_dies {
            shard.kill(leader);
        }
        shard.network.sever(shard.node(follower));
        shard.network.heal();
        let mut offsets = Vec::new();
        for reply in [first, second, third] {
            offsets.extend(offset_of(reply).await);
        }
        offsets.push(offset_of(connection.call(send(LATE, "again", named))).await.unwrap());
        assert!(offsets.len() > 1 && offsets.iter().copied().eq(0..offsets.len() as u64), "{offsets:?}");
    }
}

#[tokio::test]
async fn a_send_that_was_on_its_way_when_its_key_was_refused_is_not_stored_on_its_repeat() {
    for leader_dies in [false, true] {
        let mut shard = Shard::of_three(1, group()).await;
        let leader = shard.leader().await;
        let follower = (leader + 1) % 3;
        let (down, up) = ((shard.node(leader), shard.node(follower)), (shard.node(follower), shard.node(leader)));
        let (connection, direct) = (connect(&shard, follower).await, connect(&shard, leader).await);
        assert_eq!(offset_of(connection.call(send(TOPIC, "opens the relay", 2))).await, Some(0));

        shard.network.block(down.0, down.1);
        let first = connection.call(send(LATE, "first", 2));
        let _follows_first = connection.call(send(TOPIC, "marker", 2));
        let end = || Frame::request(code::MAX_OFFSET, fields!["topic" => TOPIC, "queueId" => 0], "".into());
        until("the marker", async || direct.call(end()).await.unwrap().fields.get("offset") == Some("2")).await;
        shard.network.block(up.0, up.1);
        let second = connection.call(send(LATE, "second", 2));
        // The follower answers this by itself, once it has read the send.
        connection.request(&Hello::default()).await.unwrap();
        shard.network.heal();
        shard.network.block(up.0, up.1);
        assert_eq!(offset_of(first).await, None);

        direct.request(&late_topic()).await.unwrap();
        if leader_dies {
            shard.kill(leader);
        }
        shard.network.sever(shard.node(follower));
        shard.network.heal();
        assert_eq!(offset_of(second).await, None);
        for (offset, body) in (0..).zip(["first", "second"]) {
            assert_eq!(offset_of(connection.call(send(LATE, body, 2))).await, Some(offset));
        }
    }
}

#[tokio::test]
async fn a_refusal_on_a_repeat_takes_the_key_s_later_repeats_with_it_however_large() {
    let shard = Shard::of_three(1, group()).await;
    let leader = shard.leader().await;
    let follower = (leader + 1) % 3;
    let connection = connect(&shard, follower).await;
    assert_eq!(offset_of(connection.call(send(TOPIC, "opens the relay", 2))).await, Some(0));

    shard.network.block(shard.node(follower), shard.node(leader));
    let empty = connection.call(Frame { body: "".into(), ..send(TOPIC, "empty", 2) });
    let large = connection.call(Frame { body: vec![7; 1 << 20].into(), ..send(TOPIC, "large", 2) });
    connection.request(&Hello::default()).await.unwrap();
    shard.network.sever(shard.node(follower));
    shard.network.heal();
    assert_eq!([offset_of(empty).await, offset_of(large).await], [None, None]);
    assert_eq!(offset_of(connection.call(send(TOPIC, "again", 2))).await, Some(1));
}

#[tokio::test]
async fn a_client_cannot_ask_for_the_review_of_a_send() {
    let shard = Shard::lone(1, group()).await;
    let connection = connect(&shard, 0).await;
    let reply = connection.call(Frame { code: code::REVIEW_SEND, ..send(TOPIC, "x", 1) }).await.unwrap();
    assert_eq!(reply.code, status::UNSUPPORTED);
}
