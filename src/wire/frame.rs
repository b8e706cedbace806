//! One Remoting frame: `i32 length, u8 encoding, u24 header length, header, body`, big-endian.

use std::borrow::Cow;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Fields;
use crate::model::{
    Language,
    limits::{FRAME_BYTES, HEADER_BYTES, KIB},
};

const REPLY_FLAG: i32 = 1;
const ONE_WAY_FLAG: i32 = 2;
/// Our own, between replicas: the relay wants an answer, though its client does not.
const RELAYED_ONE_WAY_FLAG: i32 = 1 << 16;
/// The RocketMQ release whose protocol we speak: 5.3.3.
const VERSION: i32 = 479;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Encoding {
    Json = 0,
    #[default]
    Binary = 1,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Frame {
    pub encoding: Encoding,
    /// What a request asks for, or how it went.
    pub code: i16,
    pub language: Language,
    pub version: i32,
    /// Pairs a reply with its request.
    pub opaque: i32,
    pub flag: i32,
    pub remark: String,
    pub fields: Fields,
    pub body: Bytes,
}

/// All that a reply needs from its request.
#[derive(Debug, Clone, Copy)]
pub struct ReplyTo {
    encoding: Encoding,
    pub opaque: i32,
    pub one_way: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {0} bytes is past the limit of {FRAME_BYTES}; is this a Remoting client?")]
    TooLarge(usize),
    #[error("malformed frame header: {0}")]
    Header(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonHeader<'a> {
    code: i16,
    #[serde(default)]
    language: Language,
    #[serde(default)]
    version: i32,
    #[serde(default)]
    opaque: i32,
    #[serde(default)]
    flag: i32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remark: Option<Cow<'a, str>>,
    #[serde(default)]
    ext_fields: Cow<'a, Fields>,
}

impl ReplyTo {
    pub fn frame(self, code: i16, fields: Fields, body: Bytes) -> Frame {
        Frame { encoding: self.encoding, opaque: self.opaque, flag: REPLY_FLAG, ..Frame::request(code, fields, body) }
    }
}

impl Frame {
    pub fn request(code: i16, fields: Fields, body: Bytes) -> Self {
        Self { code, version: VERSION, fields, body, ..Self::default() }
    }

    /// The same request, asking for no reply.
    pub fn one_way(self) -> Self {
        Self { flag: self.flag | ONE_WAY_FLAG, ..self }
    }

    /// The same request, asking for a reply even if its client does not.
    pub fn relayed(self) -> Self {
        Self { flag: if self.is_one_way_for_client() { RELAYED_ONE_WAY_FLAG } else { 0 }, ..self }
    }

    pub fn is_one_way_for_client(&self) -> bool {
        self.flag & (ONE_WAY_FLAG | RELAYED_ONE_WAY_FLAG) != 0
    }

    pub fn is_reply(&self) -> bool {
        self.flag & REPLY_FLAG != 0
    }

    pub fn reply_to(&self) -> ReplyTo {
        ReplyTo { encoding: self.encoding, opaque: self.opaque, one_way: self.flag & ONE_WAY_FLAG != 0 }
    }

    /// A copy that does not keep the buffer alive that this frame was read into.
    pub fn detached(&self) -> Self {
        let copy = Bytes::copy_from_slice;
        Self { fields: Fields(copy(&self.fields.0)), body: copy(&self.body), remark: self.remark.clone(), ..*self }
    }

    /// The memory that this frame holds, roughly.
    pub fn size(&self) -> usize {
        self.body.len() + self.fields.0.len() + self.remark.len() + 256
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        self.encode_with(out, |out| out.put_slice(&self.body));
    }

    /// Encodes the header, then lets `body` write the body in place.
    pub fn encode_with(&self, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
        let start = out.len();
        out.put_u64(0);
        match self.encoding {
            Encoding::Json => {
                let Self { code, language, version, opaque, flag, .. } = *self;
                let remark = (!self.remark.is_empty()).then_some(Cow::from(&self.remark));
                let ext_fields = Cow::Borrowed(&self.fields);
                let header = JsonHeader { code, language, version, opaque, flag, remark, ext_fields };
                serde_json::to_writer(&mut *out, &header).expect("a header is plain data");
            }
            Encoding::Binary => {
                out.put_i16(self.code);
                out.put_u8(self.language as u8);
                out.put_i16(self.version as i16);
                out.put_i32(self.opaque);
                out.put_i32(self.flag);
                for part in [self.remark.as_bytes(), &self.fields.0] {
                    out.put_u32(part.len() as u32);
                    out.put_slice(part);
                }
            }
        }
        let header = (self.encoding as u32) << 24 | (out.len() - start - 8) as u32;
        body(out);
        let length = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&length.to_be_bytes());
        out[start + 4..start + 8].copy_from_slice(&header.to_be_bytes());
    }

    /// Takes one frame off the front of `buffer`, if a whole one is there.
    pub fn decode(buffer: &mut BytesMut) -> Result<Option<Self>, FrameError> {
        match announced(buffer)? {
            Some(size) if buffer.len() >= size => Self::parse(buffer.split_to(size).freeze()).map(Some),
            _ => Ok(None),
        }
    }

    fn parse(mut body: Bytes) -> Result<Self, FrameError> {
        let malformed = |why: &str| FrameError::Header(why.into());
        body.advance(4);
        let word = body.try_get_u32().map_err(|_| malformed("it is missing"))?;
        let length = (word & 0x00ff_ffff) as usize;
        if length > body.len().min(HEADER_BYTES) {
            return Err(malformed("it is longer than its frame, or than 256 KiB"));
        }
        let header = body.split_to(length);
        match word >> 24 {
            0 => {
                let JsonHeader { code, language, version, opaque, flag, remark, ext_fields } =
                    serde_json::from_slice(&header).map_err(|error| malformed(&format!("{:?}", error.classify())))?;
                let (remark, fields) = (remark.unwrap_or_default().into_owned(), ext_fields.into_owned());
                Ok(Self { encoding: Encoding::Json, code, language, version, opaque, flag, remark, fields, body })
            }
            1 => Self::parse_binary(header, body).ok_or_else(|| malformed("it is cut short")),
            _ => Err(malformed("its encoding is unknown")),
        }
    }

    fn parse_binary(mut header: Bytes, body: Bytes) -> Option<Self> {
        let code = header.try_get_i16().ok()?;
        let language = header.try_get_u8().ok()?;
        let language = [Language::Java, Language::Cpp, Language::Go].into_iter().find(|known| *known as u8 == language);
        let version = header.try_get_i16().ok()?.into();
        let (opaque, flag) = (header.try_get_i32().ok()?, header.try_get_i32().ok()?);
        let mut part = || {
            let length = header.try_get_u32().ok()? as usize;
            (length <= header.len()).then(|| header.split_to(length))
        };
        let remark = String::from_utf8_lossy(&part()?).into_owned();
        let fields = Some(Fields(part()?)).filter(Fields::is_whole)?;
        let language = language.unwrap_or_default();
        Some(Self { encoding: Encoding::Binary, code, language, version, opaque, flag, remark, fields, body })
    }
}

/// The size of the frame that `buffer` begins with.
fn announced(buffer: &[u8]) -> Result<Option<usize>, FrameError> {
    match buffer.first_chunk().map(|length| u32::from_be_bytes(*length) as usize + 4) {
        Some(size) if size > FRAME_BYTES => Err(FrameError::TooLarge(size)),
        size => Ok(size),
    }
}

/// Reads frames from a stream, with a buffer that follows the traffic: small when quiet, large when busy.
pub struct FrameReader<R> {
    stream: R,
    buffer: BytesMut,
    chunk: usize,
    chunk_limit: usize,
}

impl<R: AsyncRead + Unpin> FrameReader<R> {
    const CHUNK_MIN: usize = 2 * KIB;
    const CHUNK_MAX: usize = 256 * KIB;

    pub fn new(stream: R) -> Self {
        Self { stream, buffer: BytesMut::new(), chunk: Self::CHUNK_MIN, chunk_limit: Self::CHUNK_MAX }
    }

    /// Reads at most about this far ahead.
    pub fn limit_chunk(&mut self, bytes: usize) {
        self.chunk_limit = bytes.clamp(Self::CHUNK_MIN, Self::CHUNK_MAX);
    }

    /// The bytes that have arrived and are not taken yet.
    pub fn held(&self) -> usize {
        self.buffer.len()
    }

    /// The next frame that has already arrived.
    pub fn buffered(&mut self) -> Result<Option<Frame>, FrameError> {
        Frame::decode(&mut self.buffer)
    }

    /// The size of the frame that has begun to arrive.
    pub fn arriving(&self) -> Result<Option<usize>, FrameError> {
        announced(&self.buffer)
    }

    /// Reads once. False at the end of the stream. Cancel-safe.
    pub async fn fill(&mut self) -> Result<bool, FrameError> {
        // Memory follows what has arrived, not what was announced.
        let missing =
            self.arriving()?.map_or(0, |size| size.saturating_sub(self.buffer.len()).min(4 * self.buffer.len()));
        if self.buffer.capacity() - self.buffer.len() < missing.min(self.chunk).max(self.chunk / 4) {
            // A fresh buffer, because a grown one would keep its largest size for ever.
            let mut fresh = BytesMut::with_capacity(self.buffer.len() + missing + self.chunk);
            fresh.extend_from_slice(&self.buffer);
            self.buffer = fresh;
        }
        let read = self.stream.read_buf(&mut (&mut self.buffer).limit(self.chunk_limit.max(8 * KIB))).await?;
        self.chunk = (read * 4).max(self.chunk - self.chunk / 8).clamp(Self::CHUNK_MIN, self.chunk_limit);
        Ok(read > 0)
    }

    /// The next frame, or `None` at the end of the stream. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Frame>, FrameError> {
        loop {
            let frame = self.buffered()?;
            if frame.is_some() || !self.fill().await? {
                return Ok(frame);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fields;

    proptest! {
        #[test]
        fn a_frame_survives_both_encodings(json: bool, code: i16, opaque: i32, text: String, body: Vec<u8>) {
            let frame = Frame {
                encoding: if json { Encoding::Json } else { Encoding::Binary },
                opaque,
                remark: text.clone(),
                ..Frame::request(code, fields!["a" => text, "n" => code], body.into())
            };
            let mut bytes = Vec::new();
            frame.encode(&mut bytes);
            prop_assert_eq!(Frame::decode(&mut BytesMut::from(&bytes[..bytes.len() - 1])).unwrap(), None);
            prop_assert_eq!(Frame::decode(&mut BytesMut::from(&bytes[..])).unwrap(), Some(frame));
        }

        #[test]
        fn a_damaged_frame_is_refused_or_stays_within_its_bytes(json: bool, at in 0usize..60, byte: u8) {
            let encoding = if json { Encoding::Json } else { Encoding::Binary };
            let mut bytes = Vec::new();
            Frame { encoding, ..Frame::request(1, fields!["topic" => "orders"], vec![0; 20].into()) }.encode(&mut bytes);
            bytes[at] = byte;
            if let Ok(Some(frame)) = Frame::decode(&mut BytesMut::from(&bytes[..])) {
                prop_assert!(frame.fields.is_whole() && frame.body.len() < bytes.len());
            }
        }
    }

    #[test]
    fn unquoted_numbers_and_a_closing_newline_are_read() {
        let header = b"{\"code\":11,\"language\":\"CPP\",\"extFields\":{\"queueId\":3,\"x\":null}}\n";
        let mut bytes = BytesMut::new();
        bytes.put_u32(header.len() as u32 + 4);
        bytes.put_u32(header.len() as u32);
        bytes.put_slice(header);
        let frame = Frame::decode(&mut bytes).unwrap().unwrap();
        assert_eq!((frame.language, frame.fields.number("queueId")), (Language::Cpp, Ok(3)));
    }
}
