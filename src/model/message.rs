use std::io::{self, Error, Read};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Millis, Offset, Position, Properties, Refusal, limits, properties};

/// A message as it travels and is stored. Key, tag and id are among its properties.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub body: Bytes,
    pub properties: Properties,
    /// When the producer made it, by the producer's clock.
    pub born_at: Millis,
    /// A number that stock clients let applications set.
    pub flag: i32,
    /// RocketMQ's `sysFlag`, which says whether and how the body is compressed.
    pub system_flag: i32,
    /// Failed attempts before this copy was made. 0 for an original.
    pub failures: u32,
}

impl Message {
    pub const COMPRESSED: i32 = 0x1;

    /// The key that orders this message.
    pub fn key(&self) -> Option<&str> {
        self.properties.key()
    }

    pub fn tag(&self) -> Option<&str> {
        self.properties.get(properties::TAG)
    }

    pub fn id(&self) -> Option<&str> {
        self.properties.get(properties::ID)
    }

    /// The bytes that this message adds to a batch, roughly.
    pub fn size(&self) -> usize {
        self.body.len() + self.properties.encoded().len() + 64
    }

    /// Refuses a message that is empty or past a limit.
    pub fn check(&self) -> Result<(), Refusal> {
        if self.body.is_empty() {
            return Err(Refusal::invalid(
                "the body is empty, which Java consumers cannot handle; send at least one byte",
            ));
        }
        Refusal::past_limit("bytes in a body", self.body.len(), limits::BODY_BYTES)?;
        let properties = self.properties.encoded().len();
        Refusal::past_limit("bytes of properties", properties, limits::PROPERTIES_BYTES)?;
        if properties > limits::KEY_BYTES {
            Refusal::past_limit("bytes in a key", self.key().map_or(0, str::len), limits::KEY_BYTES)?;
        }
        Ok(())
    }

    /// The body as the application gave it. Stock producers compress bodies of 4 KiB and more.
    pub fn plain_body(&self) -> io::Result<Bytes> {
        if self.system_flag & Self::COMPRESSED == 0 {
            return Ok(self.body.clone());
        }
        let mut plain = Vec::new();
        self.inflater()?.read_to_end(&mut plain)?;
        Refusal::past_limit("bytes in an inflated body", plain.len(), limits::FRAME_BYTES).map_err(Error::other)?;
        Ok(plain.into())
    }

    /// Whether the body is marked as compressed and does not begin as its codec's output does.
    pub fn is_falsely_compressed(&self) -> bool {
        self.system_flag & Self::COMPRESSED != 0 && self.inflater().and_then(|mut plain| plain.read(&mut [0])).is_err()
    }

    /// The bytes that the body inflates to, up to one past the limit. It refuses a body that breaks off, since Java drops
    /// such a message and the rest of its pull without a word.
    pub fn inflated_size(&self) -> Result<usize, Refusal> {
        if self.system_flag & Self::COMPRESSED == 0 || self.is_falsely_compressed() {
            return Ok(self.body.len());
        }
        let size = self.inflater().and_then(|mut plain| io::copy(&mut plain, &mut io::sink()));
        size.map(|size| size as usize).map_err(|error| {
            Refusal::invalid(format!("the body is compressed, and is cut short or damaged ({error}); compress it anew"))
        })
    }

    /// Ends one byte past the limit.
    fn inflater(&self) -> io::Result<impl Read> {
        let packed = &self.body[..];
        let reader: Box<dyn Read> = match (self.system_flag >> 8) & 0x7 {
            0 | 3 => Box::new(flate2::read::ZlibDecoder::new(packed)),
            1 => Box::new(lz4_flex::frame::FrameDecoder::new(packed)),
            2 => Box::new(ruzstd::decoding::StreamingDecoder::new(packed).map_err(Error::other)?),
            codec => return Err(Error::other(format!("the body is compressed with unknown codec {codec}"))),
        };
        Ok(reader.take(limits::FRAME_BYTES as u64 + 1))
    }
}

/// A message and where it is in its queue.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stored {
    pub offset: Offset,
    pub position: Position,
    /// When the broker accepted it. This never falls within a queue.
    pub stored_at: Millis,
    pub message: Message,
}
