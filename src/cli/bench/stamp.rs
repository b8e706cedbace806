//! What each benchmark message says of itself, and the check of count and order that rests on it.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use rustc_hash::FxHashMap;

const MAGIC: u32 = u32::from_be_bytes(*b"omqb");

#[derive(Clone, Copy)]
pub struct Stamp {
    /// Tells one run's keys from another's.
    pub run: u32,
    pub key: u32,
    /// From 0 within the key.
    pub sequence: u32,
    /// When the message was due to be sent, since the run began.
    pub due: Duration,
}

impl Stamp {
    pub const BYTES: usize = 24;

    pub fn body(self, filler: &[u8]) -> Bytes {
        let mut body = Vec::with_capacity(Self::BYTES + filler.len());
        [MAGIC, self.run, self.key, self.sequence].into_iter().for_each(|number| body.put_u32(number));
        body.put_u64(self.due.as_nanos() as u64);
        body.put_slice(filler);
        body.into()
    }

    pub fn read(mut body: &[u8]) -> Option<Self> {
        (body.len() >= Self::BYTES && body.get_u32() == MAGIC).then(|| Self {
            run: body.get_u32(),
            key: body.get_u32(),
            sequence: body.get_u32(),
            due: Duration::from_nanos(body.get_u64()),
        })
    }
}

#[derive(Default)]
pub struct OrderCheck {
    next: FxHashMap<(u32, u32), u32>,
    pub repeats: u64,
    /// An earlier run may have consumed the first messages of each key.
    resumes: bool,
}

impl OrderCheck {
    pub fn new(resumes: bool) -> Self {
        Self { resumes, ..Self::default() }
    }

    /// Whether the message is new. An error if it has overtaken an earlier one of its key.
    pub fn admit(&mut self, Stamp { run, key, sequence, .. }: Stamp) -> anyhow::Result<bool> {
        let next = self.next.entry((run, key)).or_insert(if self.resumes { sequence } else { 0 });
        anyhow::ensure!(
            sequence <= *next,
            "order is broken: message {sequence} of key {key} came before message {next}"
        );
        let new = sequence == *next;
        *next += u32::from(new);
        self.repeats += u64::from(!new);
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_does_not_score_and_a_gap_fails_the_run() {
        let mut check = OrderCheck::default();
        let mut admit = |key, sequence| {
            let body = Stamp { run: 1, key, sequence, due: Duration::ZERO }.body(b"filler");
            check.admit(Stamp::read(&body).unwrap()).ok()
        };
        assert_eq!([admit(0, 0), admit(1, 0), admit(0, 0), admit(0, 2)], [Some(true), Some(true), Some(false), None]);
    }
}
