//! A stock consumer's requests, as frames.

use bytes::Bytes;
use orderlymq::{
    fields,
    model::{Offset, Start, properties},
    wire::{
        Fields, Frame,
        stock::{code, decode_record, status},
    },
};
use serde_json::{Value, json};

use super::{Delivery, Kind, Queue, RETRIES, StockClient, endpoint::PATIENCE};
use crate::plan::{PARCELS, SHIPPING, SLOTS_PER_SHARD};

pub struct Fetched {
    pub deliveries: Vec<Delivery>,
    pub next: Offset,
    pub moved: bool,
}

impl Queue {
    fn fields(self) -> Fields {
        fields!["consumerGroup" => SHIPPING, "topic" => self.topic, "queueId" => self.number % SLOTS_PER_SHARD]
    }

    fn json(self) -> Value {
        json!({"brokerName": format!("shard-{:03}", self.shard), "topic": self.topic, "queueId": self.number % SLOTS_PER_SHARD})
    }
}

fn body(reply: &Frame) -> Value {
    serde_json::from_slice(&reply.body).unwrap()
}

impl StockClient {
    fn frame(&self, code: i16, fields: Fields, body: impl Into<Bytes>) -> Frame {
        Frame {
            language: self.library.language,
            version: self.library.version,
            ..Frame::request(code, fields, body.into())
        }
    }

    async fn succeed(&self, shard: usize, patience: u64, frame: Frame) -> Option<Frame> {
        self.net.request(shard, patience, frame).await.filter(|reply| reply.code == status::SUCCESS)
    }

    pub async fn route(&self, topic: &'static str) -> Option<Vec<Queue>> {
        let request = self.frame(code::ROUTE, fields!["topic" => topic], "");
        let route = body(&self.succeed(fastrand::usize(..self.net.world.plan.shards), PATIENCE, request).await?);
        // The route lists the last shard first.
        let counts = route["queueDatas"].as_array()?.iter().rev().map(|shard| shard["readQueueNums"].as_u64().unwrap());
        let queues = |(shard, count): (usize, u64)| {
            (0..count as u16).map(move |local| Queue { topic, shard, number: shard as u16 * SLOTS_PER_SHARD + local })
        };
        Some(counts.enumerate().flat_map(queues).collect())
    }

    pub async fn heartbeat(&self) {
        let from = match self.start {
            Some(Start::Earliest) => "CONSUME_FROM_FIRST_OFFSET",
            Some(_) => "CONSUME_FROM_LAST_OFFSET",
            None => "CONSUME_FROM_TIMESTAMP",
        };
        let subscriptions = [PARCELS, RETRIES].map(|topic| json!({"topic": topic, "subString": "*"}));
        let consumer = json!({"groupName": SHIPPING, "consumeFromWhere": from, "subscriptionDataSet": subscriptions});
        let heartbeat = json!({"clientID": self.name, "consumerDataSet": [consumer]}).to_string();
        for shard in 0..self.net.world.plan.shards {
            self.succeed(shard, PATIENCE, self.frame(code::HEARTBEAT, fields![], heartbeat.clone())).await;
        }
    }

    pub async fn peers(&self, shard: usize) -> Option<Vec<String>> {
        let request = self.frame(code::LIST_MEMBERS, fields!["consumerGroup" => SHIPPING], "");
        serde_json::from_value(body(&self.succeed(shard, PATIENCE, request).await?)["consumerIdList"].take()).ok()
    }

    fn about_locks(&self, code: i16, queues: &[Queue]) -> Frame {
        let queues: Value = queues.iter().map(|queue| queue.json()).collect();
        self.frame(
            code,
            fields![],
            json!({"consumerGroup": SHIPPING, "clientId": self.name, "mqSet": queues}).to_string(),
        )
    }

    /// The queues are on one shard.
    pub async fn lock(&self, queues: &[Queue]) -> Option<Vec<bool>> {
        let granted = body(&self.succeed(queues[0].shard, 1_000, self.about_locks(code::LOCK, queues)).await?);
        let granted =
            queues.iter().map(|queue| granted["lockOKMQSet"].as_array().unwrap().contains(&queue.json())).collect();
        tracing::debug!("{} locks {queues:?}: {granted:?}", self.name);
        Some(granted)
    }

    pub fn unlock(&self, queue: Queue, one_way: bool) {
        let frame = self.about_locks(code::UNLOCK, &[queue]);
        self.net.tell(queue.shard, if one_way { frame.one_way() } else { frame });
    }

    pub fn unregister(&self, shard: usize) {
        self.net.tell(
            shard,
            self.frame(code::UNREGISTER, fields!["clientID" => self.name, "consumerGroup" => SHIPPING], ""),
        );
    }

    /// The outer `None` is a request that failed, and the inner one a group without progress.
    pub async fn progress(&self, queue: Queue) -> Option<Option<Offset>> {
        let reply =
            self.net.request(queue.shard, PATIENCE, self.frame(code::QUERY_PROGRESS, queue.fields(), "")).await?;
        if reply.code == status::NOT_FOUND { Some(None) } else { reply.fields.number("offset").ok().map(Some) }
    }

    pub async fn look_up(&self, queue: Queue, start: Start) -> Option<Offset> {
        let code = if start == Start::Latest { code::MAX_OFFSET } else { code::OFFSET_AT_TIME };
        let request = self.frame(code, queue.fields().with("timestamp", "0"), "");
        self.succeed(queue.shard, PATIENCE, request).await?.fields.number("offset").ok()
    }

    pub fn commit(&self, queue: Queue, offset: Offset) {
        tracing::debug!("{} commits {offset} in {queue:?}", self.name);
        let fields = queue.fields().with("commitOffset", &offset.to_string());
        self.net.tell(queue.shard, self.frame(code::COMMIT, fields, "").one_way());
    }

    pub async fn pull(&self, queue: Queue, offset: Offset, commit: Option<Offset>) -> Option<Fetched> {
        let fields = fields![
            "consumerGroup" => SHIPPING, "topic" => queue.topic, "queueId" => queue.number % SLOTS_PER_SHARD,
            "queueOffset" => offset, "maxMsgNums" => self.batch, "sysFlag" => 2 | u8::from(commit.is_some()),
            "commitOffset" => commit.unwrap_or(0), "suspendTimeoutMillis" => if self.kind == Kind::Go { 20_000 } else { 15_000 },
        ];
        let reply = self.net.request(queue.shard, 30_000, self.frame(code::PULL, fields, "")).await;
        let outcome = reply.as_ref().map(|reply| (reply.code, reply.fields.get("nextBeginOffset"), &reply.remark));
        tracing::debug!("{} has pulled {queue:?} from {offset} and committed {commit:?}: {outcome:?}", self.name);
        let mut reply = reply?;
        let records = std::iter::from_fn(|| decode_record(&mut reply.body));
        let deliveries = records
            .map(|stored| Delivery {
                queue: queue.number,
                offset: stored.offset,
                position: stored.position,
                message: stored.message,
            })
            .collect();
        Some(Fetched {
            deliveries,
            next: reply.fields.number("nextBeginOffset").ok()?,
            moved: reply.code == status::PULL_MOVED,
        })
    }

    /// How an orderly Go listener gives a message up. It takes any answer for success.
    pub async fn send_back(&self, shard: usize, delivery: &Delivery, level: i32) -> bool {
        trace!("{} sends back {} of queue {}", self.name, delivery.offset, delivery.queue);
        let limit = self.retry_limit.unwrap_or(16);
        let fields = fields!["group" => SHIPPING, "offset" => delivery.position, "delayLevel" => level, "maxReconsumeTimes" => limit];
        let request = self.frame(code::SEND_BACK, fields, "");
        self.side_door.as_ref().unwrap_or(&self.net).request(shard, PATIENCE, request).await.is_some()
    }

    /// How an orderly Java listener gives a message up. It sends the copy to any shard.
    pub async fn send_to_retry(&self, queue: Queue, delivery: &Delivery, attempts: u32) -> bool {
        trace!("{} gives up {} of {queue:?}", self.name, delivery.offset);
        let properties = delivery.message.properties.with(&[(properties::ORIGIN_TOPIC, queue.topic)]);
        let fields = fields![
            "a" => "CLIENT_INNER_PRODUCER", "b" => RETRIES, "e" => 0, "i" => str::from_utf8(properties.encoded()).unwrap(),
            "j" => attempts, "l" => self.retry_limit.unwrap_or(16),
        ];
        let request = self.frame(code::SEND_SHORT, fields, delivery.message.body.clone());
        self.succeed(fastrand::usize(..self.net.world.plan.shards), PATIENCE, request).await.is_some()
    }
}
