use std::fmt;

/// Names a message to handlers and to `orderly query`. It displays as 32 hex digits, as RocketMQ's ids do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageId(pub(crate) u128);

impl MessageId {
    pub(crate) fn hex(self, digits: &mut [u8; 32]) -> &str {
        hex::encode_to_slice(self.0.to_be_bytes(), digits).expect("16 bytes make 32 digits");
        digits.make_ascii_uppercase();
        str::from_utf8(digits).expect("hex digits are text")
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.hex(&mut [0; 32]))
    }
}
