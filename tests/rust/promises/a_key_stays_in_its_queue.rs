use std::time::Duration;

use orderlymq::{
    client::{Client, Selector, SendError},
    model::{KeyHash, Placement, ShardAddress, Span, TopicConfig},
    wire::admin::SetShards,
};

use crate::harness::*;

/// Two shards of one replica: queues 0 and 1 are in the east, and 2 and 3 in the west.
async fn two_shards() -> [Shard; 2] {
    let launch = |number| Shard::launch(Setup { number, ..Setup::default() });
    let shards: [Shard; 2] = tokio::join!(launch(0), launch(1)).into();
    let address = |(shard, zone): (&Shard, &str)| ShardAddress { address: shard.address(0), zone: Some(zone.into()) };
    let request = SetShards { shards: shards.iter().zip(["east", "west"]).map(address).collect() };
    for shard in &shards {
        shard.link().request(&request, PATIENCE).await.unwrap();
    }
    let placement = Placement(vec![Span { shard: 0, slots: 2 }, Span { shard: 1, slots: 2 }]);
    let admin = shards[0].admin();
    admin.declare_topic(TopicConfig { placement, ..TopicConfig::new(TOPIC, 4) }).await.unwrap();
    admin.declare_group(group()).await.unwrap();
    shards
}

#[tokio::test]
async fn a_send_fails_rather_than_move_while_its_shard_is_down() {
    let [east, mut west] = two_shards().await;
    assert_eq!(["d", "k"].map(|key| KeyHash::JavaString.queue(key, 4).unwrap()), [0, 3]);
    east.producer().await.send(message("k1")).await.unwrap();
    west.kill(0);

    // This producer learns the route during the outage.
    let hasty = Client::from(east.cluster("hasty")).with_timeout(Duration::from_secs(2));
    let hasty = eventually("a route", async || hasty.producer(TOPIC).start().await.ok()).await;
    assert!(matches!(hasty.send(message("k2")).await, Err(SendError::InDoubt(_))));
    let patient = east.producer().await;
    let waiting = patient.submit(message("k3")).await.unwrap();
    assert_eq!(patient.send(message("d1")).await.unwrap().queue, 0);
    let mut a = east.puppet("a").await;
    a.finish(["d1"]).await;

    west.start(0);
    assert_eq!(waiting.await.map(|sent| (sent.queue, sent.offset)), Ok((3, 1)));
    a.finish(["k1", "k3"]).await;
}

#[tokio::test]
async fn every_shard_gives_the_same_route_and_a_zone_narrows_it() {
    let shards = two_shards().await;
    let keys = ["d", "e", "f", "g"];
    for (round, shard) in shards.iter().enumerate() {
        send_all(&shard.producer().await, keys.map(|key| format!("{key}{round}"))).await;
    }
    for (queue, key) in (0..).zip(keys) {
        assert_eq!(shards[1].stored(queue).await, numbered(key, 0..2));
    }
    let zoned = shards[0].client("zoned").producer(TOPIC).selector(Selector::Zones(vec!["west".into()]));
    let zoned = zoned.start().await.unwrap();
    for (key, queue) in keys.into_iter().zip([2, 3, 2, 3]) {
        assert_eq!(zoned.send(message(key)).await.unwrap().queue, queue);
    }
}

#[tokio::test]
async fn a_topic_keeps_its_number_of_queues() {
    let shard = Shard::lone(2, group()).await;
    let refusal = shard.admin().declare_topic(TopicConfig::new(TOPIC, 5)).await.unwrap_err();
    assert!(refusal.to_string().contains("queues"), "{refusal}");
    assert_eq!(shard.admin().route(TOPIC).await.unwrap().placement.slots(), 2);
}

#[tokio::test]
async fn a_producer_that_outlives_its_topic_cannot_place_keys_by_the_old_queue_count() {
    let shard = Shard::lone(2, group()).await;
    let old = shard.producer().await;
    shard.admin().delete_topic(TOPIC).await.unwrap();
    shard.admin().declare_topic(TopicConfig::new(TOPIC, 4)).await.unwrap();
    let refusal = old.send(message("k1")).await.unwrap_err();
    assert!(refusal.to_string().contains("start a new producer"), "{refusal}");
    assert_eq!(shard.producer().await.send(message("k1")).await.unwrap().queue, 3);
}

#[tokio::test]
async fn a_consumer_follows_a_topic_that_is_made_again_on_another_shard() {
    let [east, _west] = &two_shards().await;
    let remake = async |shard| {
        east.admin().delete_topic(TOPIC).await.unwrap();
        let placement = Placement(vec![Span { shard, slots: 1 }]);
        east.admin().declare_topic(TopicConfig { placement, ..TopicConfig::new(TOPIC, 1) }).await.unwrap();
    };
    remake(0).await;
    let mut a = east.puppet("a").await;
    for (shard, body) in [(1, "k1"), (0, "k2")] {
        remake(shard).await;
        send_all(&east.producer().await, [body]).await;
        a.finish([body]).await;
    }
    a.leave().await;
}
