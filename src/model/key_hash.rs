use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};

use super::{QueueNumber, Refusal, names::quoted};

/// How a key chooses its queue.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub enum KeyHash {
    // Agrees with Java's and Spring's hash selector given a `String`.
    #[default]
    JavaString,
    // Agrees with Java's hash selector given a `Long`.
    JavaLong,
    // Agrees with the Go client's hash selector.
    Fnv1a,
    // The first eight bytes of the MD5 digest, big-endian: the most even spread.
    Md5,
}

impl KeyHash {
    /// The queue of `key` in a topic of `queues` queues.
    pub fn queue(self, key: &str, queues: QueueNumber) -> Result<QueueNumber, Refusal> {
        let hash = match self {
            Self::JavaString => {
                let hash = key.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
                u64::from(hash.unsigned_abs())
            }
            Self::JavaLong => {
                let number: i64 = key.parse().map_err(|_| {
                    Refusal::invalid(format!(
                        "key {} is not a whole number, which this topic's keyHash JavaLong needs",
                        quoted(key)
                    ))
                })?;
                u64::from(((number ^ (number >> 32)) as i32).unsigned_abs())
            }
            Self::Fnv1a => {
                key.bytes().fold(0x811c_9dc5u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)).into()
            }
            Self::Md5 => Md5::digest(key)[..8].iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte)),
        };
        Ok((hash % u64::from(queues.max(1))) as QueueNumber)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_match_their_published_values() {
        // "hello".hashCode() is 99162322, and "polygenelubricants".hashCode() is i32::MIN.
        assert_eq!(KeyHash::JavaString.queue("hello", 1000), Ok(322));
        assert_eq!(KeyHash::JavaString.queue("polygenelubricants", 1000), Ok(648));
        assert_eq!(KeyHash::JavaLong.queue("4294967298", 1000), Ok(3));
        assert_eq!(KeyHash::JavaLong.queue("-1", 1000), Ok(0));
        assert_eq!(KeyHash::Fnv1a.queue("a", 1000), Ok((0xe40c_292c_u32 % 1000) as u16));
        assert_eq!(KeyHash::Md5.queue("", 1000), Ok((0xd41d_8cd9_8f00_b204_u64 % 1000) as u16));
        assert!(KeyHash::JavaLong.queue("order-1", 8).is_err());
    }
}
