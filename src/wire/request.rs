//! How requests of our own ride in Remoting frames: a request code, and a MessagePack body.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Fields, Frame, ReplyTo, stock::status};
use crate::model::{Refusal, RefusalKind};

/// The status of a reply whose body is a [`Refusal`].
const REFUSED: i16 = 20_000;

pub trait Request: Serialize + DeserializeOwned + Send + Sync + 'static {
    const CODE: i16;
    /// Requests that carry messages leave field names out. The rest keep them, so that either end can gain fields.
    const COMPACT: bool;
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    /// Appends this request's frame to `out`.
    fn encode(&self, opaque: i32, out: &mut Vec<u8>) {
        Frame { opaque, ..Frame::request(Self::CODE, Fields::default(), Bytes::new()) }
            .encode_with(out, |out| pack(out, self, Self::COMPACT));
    }

    fn frame(&self) -> Frame {
        let mut body = Vec::new();
        pack(&mut body, self, Self::COMPACT);
        Frame::request(Self::CODE, Fields::default(), body.into())
    }

    fn decode(frame: &Frame) -> Result<Self, Refusal> {
        unpack(&frame.body)
    }

    /// Appends the frame that answers this request to `out`.
    fn encode_reply(to: ReplyTo, reply: &Result<Self::Reply, Refusal>, out: &mut Vec<u8>) {
        let frame = |code| to.frame(code, Fields::default(), Bytes::new());
        match reply {
            Ok(reply) => frame(status::SUCCESS).encode_with(out, |out| pack(out, reply, Self::COMPACT)),
            Err(refusal) => frame(REFUSED).encode_with(out, |out| pack(out, refusal, false)),
        }
    }

    fn decode_reply(frame: &Frame) -> Result<Self::Reply, Refusal> {
        match frame.code {
            status::SUCCESS => unpack(&frame.body),
            REFUSED => Err(unpack(&frame.body)?),
            code => Err(RefusalKind::Unsupported.because(format!(
                "the server answered {code} {:?}; is it an OrderlyMQ broker, and as new as this client?",
                frame.remark
            ))),
        }
    }
}

fn pack(out: &mut Vec<u8>, value: &impl Serialize, compact: bool) {
    let write = if compact { rmp_serde::encode::write } else { rmp_serde::encode::write_named };
    write(out, value).expect("requests and replies are plain data");
}

fn unpack<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(body);
    reader.set_max_depth(32);
    T::deserialize(&mut reader).map_err(|error| Refusal::invalid(format!("malformed body: {error}")))
}

/// Ties request types to their codes and replies.
macro_rules! requests {
    (compact: $compact:literal; $($code:literal $request:ty => $reply:ty,)*) => {
        $(impl $crate::wire::Request for $request {
            const CODE: i16 = $code;
            const COMPACT: bool = $compact;
            type Reply = $reply;
        })*
    };
}
pub(crate) use requests;
