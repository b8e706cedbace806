//! The Rust client's own features.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use orderlymq::{
    client::{CallError, Client, Message, SendError},
    model::{GroupConfig, MessageModel, RefusalKind, TopicConfig, limits},
    wire::{Cluster, Dialer, Stream, admin::Describe},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

#[tokio::test]
async fn a_message_reaches_the_handler_whole_with_its_trace_context() {
    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let shard = Shard::lone(4, group()).await;
    let body: Vec<_> = (0..limits::BODY_BYTES).map(|n| n as u8).collect();
    let message = Message::new(body.clone()).with_key("订单 1").with_tag("pay").with_property("shop", "a=b\n\"c\"");
    let sent = shard.producer().await.send(message.with_trace_context(PARENT, Some("shop=1"))).await.unwrap();
    let got = shard.puppet("a").await.next().await.done();
    assert!(got.body() == &body);
    assert_eq!((got.key(), got.tag(), got.property("shop")), (Some("订单 1"), Some("pay"), Some("a=b\n\"c\"")));
    assert_eq!((got.topic(), got.queue(), got.offset()), (TOPIC, sent.queue, sent.offset));
    assert_eq!((got.id(), got.trace_context()), (Some(&*sent.id.to_string()), Some((PARENT, Some("shop=1")))));
}

#[tokio::test]
async fn an_invalid_message_is_refused_at_once_and_harms_no_other() {
    let shard = Shard::lone(1, group()).await;
    let producer = shard.producer().await;
    producer.submit(message("k1")).await.unwrap();
    let huge = Message::new(vec![0; limits::BODY_BYTES + 1]).with_key("k");
    assert!(matches!(producer.submit(huge).await, Err(SendError::Refused(_))));
    send_all(&producer, ["k2"]).await;
    assert_eq!(shard.stored(0).await, ["k1", "k2"]);
}

#[tokio::test]
async fn a_producer_that_outruns_the_broker_is_made_to_wait() {
    let shard = Shard::lone(1, group()).await;
    let producer = shard.client("producer").producer(TOPIC).buffer_bytes(100_000).start().await.unwrap();
    shard.freeze(0);
    let mut taken = 0;
    while tokio::time::timeout(A_WHILE, producer.submit(Message::new(vec![b'x'; 10_000]))).await.is_ok() {
        taken += 1;
        assert!(taken <= 10);
    }
    shard.thaw(0);
    producer.flush().await.unwrap();
    assert_eq!((taken, shard.stored(0).await.len()), (9, 9));
}

#[tokio::test]
async fn an_undeclared_topic_is_refused_with_its_manifest() {
    let shard = Shard::lone(1, group()).await;
    let Err(CallError::Refused(refusal)) = shard.client("a").producer("odrers").start().await else {
        panic!("started")
    };
    assert!(refusal.kind == RefusalKind::NoTopic && refusal.text.contains("kind: Topic"), "{refusal:?}");
}

#[tokio::test]
async fn a_report_that_is_larger_than_a_frame_arrives_whole() {
    let (shard, name) = (Shard::lone(1, group()).await, "t".repeat(limits::TOPIC_NAME_BYTES));
    let admin = shard.admin();
    admin.declare_topic(TopicConfig::new(&name, 1024)).await.unwrap();
    for number in 0..80 {
        admin.declare_group(GroupConfig::new(number.to_string(), [&name])).await.unwrap();
    }
    let report = admin.describe(&Describe::default()).await.unwrap().remove(0);
    assert_eq!(report.groups.iter().map(|group| group.queues.len()).sum::<usize>(), 80 * 1024 + 1);
    assert!(rmp_serde::to_vec_named(&report).unwrap().len() > limits::FRAME_BYTES);
}

#[tokio::test]
async fn no_more_handlers_run_than_the_concurrency_allows() {
    let shard = Shard::lone(4, group()).await;
    send_all(&shard.producer().await, ["d1", "e1", "f1", "g1"]).await;
    let mut a = Puppet::start(shard.consumer("a").concurrency(3)).await;
    let [first, _second, _third] = [a.next().await, a.next().await, a.next().await];
    a.expect_nothing().await;
    first.done();
    a.next().await;
}

#[tokio::test]
async fn a_member_gets_only_its_tags_and_one_that_disagrees_is_refused() {
    let shard = Shard::lone(1, group()).await;
    let producer = shard.producer().await;
    for (body, tag) in [("k1", "create"), ("k2", "pay"), ("k3", "ship"), ("k4", "create")] {
        producer.send(message(body).with_tag(tag)).await.unwrap();
    }
    let mut a = Puppet::start(shard.consumer("a").subscribe_tags(TOPIC, "pay || ship")).await;
    a.finish(["k2", "k3"]).await;
    shard.progress_reaches(4).await;
    let other = shard.consumer("b").start(async |_| Ok(())).await.map(drop);
    assert!(matches!(&other, Err(CallError::Refused(refusal)) if refusal.kind == RefusalKind::Conflict), "{other:?}");
}

#[tokio::test]
async fn a_broadcasting_group_gives_each_member_everything_in_order() {
    let shard = Shard::lone(1, GroupConfig { message_model: MessageModel::Broadcasting, ..group() }).await;
    let (producer, mut a, mut b) = (shard.producer().await, shard.puppet("a").await, shard.puppet("b").await);
    send_all(&producer, numbered("k", 0..20)).await;
    let held = b.expect("k0").await;
    a.finish(numbered("k", 0..20)).await;
    held.done();
    b.finish(numbered("k", 1..20)).await;
    b.leave().await;
    send_all(&producer, ["k20"]).await;
    shard.puppet("b").await.finish(["k20"]).await;
}

#[tokio::test]
async fn clients_carry_on_when_their_topic_and_group_are_made_anew() {
    let shard = Shard::lone(1, group()).await;
    let (admin, producer, mut a) = (shard.admin(), shard.producer().await, shard.puppet("a").await);
    send_all(&producer, ["k1"]).await;
    a.finish(["k1"]).await;
    shard.progress_reaches(1).await;
    admin.delete_group(GROUP).await.unwrap();
    admin.delete_topic(TOPIC).await.unwrap();
    assert!(matches!(producer.send(message("k2")).await, Err(SendError::Refused(_))));
    admin.declare_topic(TopicConfig::new(TOPIC, 1)).await.unwrap();
    assert_eq!(producer.send(message("k3")).await.unwrap().offset, 0);
    eventually("the new message", async || (text(&a.next().await.done()) == "k3").then_some(())).await;
}

/// Sends about 300 KB a second.
struct SlowUplink;

impl Dialer for SlowUplink {
    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, std::io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let (ours, theirs) = tokio::io::duplex(15_000);
            let (mut from_client, mut to_client) = tokio::io::split(theirs);
            let (mut from_broker, mut to_broker) = tokio::net::TcpStream::connect(address).await?.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_broker, &mut to_client).await });
            tokio::spawn(async move {
                let mut piece = vec![0; 15_000];
                while let Ok(length @ 1..) = from_client.read(&mut piece).await
                    && to_broker.write_all(&piece[..length]).await.is_ok()
                {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                }
            });
            Ok(Box::new(ours) as Box<dyn Stream>)
        })
    }
}

#[tokio::test]
async fn a_large_message_gets_through_a_slow_uplink() {
    let shard = Shard::lone(1, group()).await;
    let client = Client::from(Cluster::new(&shard.addresses(), Arc::new(SlowUplink), None)).with_timeout(PATIENCE);
    client.producer(TOPIC).start().await.unwrap().send(Message::new(vec![b'x'; 900_000])).await.unwrap();
    assert_eq!(shard.stored(0).await.len(), 1);
}
