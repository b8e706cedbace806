use std::{fmt, str::FromStr};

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

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shard, queue: QueueId { topic: TopicId(topic), number }, offset, token } = self;
        write!(out, "{shard}/{topic}/{number}/{token}/{offset}")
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
