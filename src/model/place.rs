use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Offset, QueueId, ShardNumber, Token, TopicId};

/// Where a delivered message is stored, and the lease under which it went out. As text it is the value of
/// [`properties::PLACE`](super::properties::PLACE).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub shard: ShardNumber,
    pub queue: QueueId,
    pub offset: Offset,
    pub token: Token,
}

impl Place {
    /// The text of a place, up to its offset. All the messages of a pull share it.
    pub fn prefix(shard: ShardNumber, QueueId { topic: TopicId(topic), number }: QueueId, token: Token) -> String {
        format!("{shard}/{topic}/{number}/{token}/")
    }
}

impl FromStr for Place {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.splitn(5, '/');
        let [shard, topic, number, token, offset] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        let queue = QueueId { topic: TopicId(topic.parse()?), number: number.parse()? };
        Ok(Self { shard: shard.parse()?, queue, offset: offset.parse()?, token: token.parse()? })
    }
}
