//! A stock send whose refusal is lost is tried again, and must not end up behind a later send of its key.

use std::time::Duration;

use orderlymq::{
    fields,
    model::{Properties, TopicConfig, properties},
    wire::{
        Connection, Frame,
        admin::DeclareTopic,
        stock::{code, status},
    },
};
use tokio::{net::TcpStream, time::sleep};

use crate::harness::*;

/// Sends to this topic are refused until it is declared.
const LATE: &str = "late";
const A_MOMENT: Duration = Duration::from_millis(60);

fn send(topic: &str, body: &'static str) -> Frame {
    let properties = Properties::from_pairs([(properties::KEY, "k"), (properties::ID, body)]).unwrap();
    let properties = str::from_utf8(properties.encoded()).unwrap();
    Frame::request(code::SEND_SHORT, fields!["a" => "senders", "b" => topic, "e" => 0, "i" => properties], body.into())
}

async fn offset_of(reply: impl Future<Output = Result<Frame, orderlymq::client::CallError>>) -> Option<u64> {
    let reply = soon("an answer", reply).await.unwrap();
    (reply.code == status::SUCCESS).then(|| reply.fields.number("queueOffset").unwrap())
}

async fn declare(shard: &Shard) {
    let topic = DeclareTopic { config: TopicConfig::new(LATE, 1), replacing: None };
    shard.link().request(&topic, PATIENCE).await.unwrap();
}

#[tokio::test]
async fn sends_whose_answers_are_lost_with_a_relay_or_a_leader_keep_their_order() {
    for leader_dies in [false, true] {
        let mut shard = Shard::of_three(1, group()).await;
        let leader = shard.leader().await;
        let follower = (leader + 1) % 3;
        let connection = Connection::over(TcpStream::connect(shard.address(follower)).await.unwrap());
        assert_eq!(offset_of(connection.call(send(TOPIC, "opens the relay"))).await, Some(0));

        shard.network.block(shard.node(leader), shard.node(follower));
        let first = connection.call(send(LATE, "first"));
        sleep(A_MOMENT).await;
        declare(&shard).await;
        let second = connection.call(send(LATE, "second"));
        sleep(A_MOMENT).await;
        if leader_dies {
            shard.kill(leader);
        }
        shard.network.sever(shard.node(follower));
        shard.network.heal();
        assert_eq!([offset_of(first).await, offset_of(second).await], [Some(0), Some(1)]);
    }
}

#[tokio::test]
async fn a_key_goes_on_once_its_refusals_are_answered_on_every_replica() {
    let shard = Shard::of_three(1, group()).await;
    let mut connections = Vec::new();
    for replica in 0..3 {
        let connection = Connection::over(TcpStream::connect(shard.address(replica)).await.unwrap());
        assert_eq!(offset_of(connection.call(send(LATE, "refused"))).await, None);
        connections.push(connection);
    }
    declare(&shard).await;
    for ((connection, body), offset) in connections.iter().zip(["a", "b", "c"]).zip(0..) {
        assert_eq!(offset_of(connection.call(send(LATE, body))).await, Some(offset));
    }
}
