//! Messages as the command line reads and prints them.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{
    client::Message,
    model::{Offset, QueueNumber, Stored, properties},
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One JSON object a line
    Json,
}

/// One message as a line of JSON. [`Outgoing`] reads it back.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub topic: String,
    pub queue: QueueNumber,
    pub offset: Offset,
    pub id: Option<String>,
    pub stored_at: String,
    pub key: Option<String>,
    pub tag: Option<String>,
    pub properties: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// In place of a body that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_base64: Option<String>,
    /// What the command that printed the message knows of it.
    #[serde(skip_serializing_if = "serde_json::Value::is_null")]
    pub state: serde_json::Value,
}

impl Record {
    pub fn new<'a>(body: &Bytes, pairs: impl Iterator<Item = (&'a str, &'a str)>, stored_at: SystemTime) -> Self {
        let mut properties: BTreeMap<_, _> = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let [key, go_key, tag, id] =
            [properties::KEY, properties::GO_KEY, properties::TAG, properties::ID].map(|name| properties.remove(name));
        properties.remove(properties::UNORDERED);
        let text = str::from_utf8(body).ok();
        Self {
            id,
            stored_at: humantime::format_rfc3339_millis(stored_at).to_string(),
            key: key.or(go_key),
            tag,
            properties,
            body: text.map(Into::into),
            body_base64: text.is_none().then(|| BASE64_STANDARD.encode(body)),
            ..Self::default()
        }
    }

    pub fn of_stored(topic: &str, queue: QueueNumber, offset: Offset, stored: &Stored) -> Self {
        // A body that cannot be inflated is shown as it is stored, since it may be the very one that is sought.
        let body = stored.message.plain_body().unwrap_or_else(|_| stored.message.body.clone());
        let stored_at = UNIX_EPOCH + Duration::from_millis(stored.stored_at);
        Self { topic: topic.into(), queue, offset, ..Self::new(&body, stored.message.properties.iter(), stored_at) }
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        write_json_line(out, self)
    }
}

/// A line for `orderly send --json`: a new message, or a [`Record`] to send a copy of.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Outgoing {
    body: Option<String>,
    body_base64: Option<String>,
    key: Option<String>,
    tag: Option<String>,
    properties: BTreeMap<String, String>,
    // The other fields describe the original of a copy.
    topic: Option<IgnoredAny>,
    queue: Option<IgnoredAny>,
    offset: Option<IgnoredAny>,
    id: Option<IgnoredAny>,
    stored_at: Option<IgnoredAny>,
    state: Option<IgnoredAny>,
}

impl Outgoing {
    pub fn read(line: &[u8]) -> anyhow::Result<Self> {
        const REMEDY: &str = r#"give one JSON object a line, such as {"key": "order-1", "body": "pay"}"#;
        // The parser would also take an array, as the fields in their order.
        ensure!(line.trim_ascii_start().starts_with(b"{"), "it does not begin with {{; {REMEDY}");
        serde_json::from_slice(line).map_err(|error| {
            if error.is_syntax() && line.contains(&b'\r') {
                return anyhow!("it holds a CR without an LF; end each line with LF or CRLF");
            }
            // The parser sees one line at a time, so its own count of lines would mislead.
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            anyhow!("{cause}; {REMEDY}")
        })
    }

    /// Whether a command printed this line for a stored message.
    pub fn is_copy(&self) -> bool {
        self.stored_at.is_some() && self.offset.is_some()
    }

    /// A copy goes where its key leads, since the original's queue may be another key's in this topic. In a new
    /// message, the fields that describe an original are requests that cannot be met, and are refused.
    pub fn into_message(self) -> anyhow::Result<Message> {
        for (name, value, remedy) in [
            ("id", self.id, "each message gets a new id, so put yours in properties"),
            ("queue", self.queue, "the key chooses the queue, or --queue does for all lines"),
            ("topic", self.topic, "the command's argument names the topic"),
            ("offset", self.offset, "the broker assigns it"),
            ("storedAt", self.stored_at, "the broker assigns it"),
            ("state", self.state, "put data of your own in properties"),
        ] {
            ensure!(value.is_none() || self.is_copy(), "remove the field {name}, which cannot be set: {remedy}");
        }
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => BASE64_STANDARD.decode(encoded).context("bodyBase64 is not Base64")?,
            _ => bail!("give either body or bodyBase64"),
        };
        let message = self.key.into_iter().fold(Message::new(body), Message::with_key);
        let message = self.tag.into_iter().fold(message, Message::with_tag);
        Ok(self.properties.into_iter().fold(message, |message, (name, value)| message.with_property(name, value)))
    }
}

/// Also escapes the control characters that JSON lets through, since some terminals obey them.
pub fn write_json_line(mut out: impl Write, value: &impl Serialize) -> io::Result<()> {
    struct Harmless;

    impl serde_json::ser::Formatter for Harmless {
        fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
            if memchr::memchr2(0x7f, 0xc2, text.as_bytes()).is_none() {
                return out.write_all(text.as_bytes());
            }
            text.chars()
                .try_for_each(|c| if c.is_control() { write!(out, "\\u{:04x}", c as u32) } else { write!(out, "{c}") })
        }
    }

    value.serialize(&mut serde_json::Serializer::with_formatter(&mut out, Harmless))?;
    out.write_all(b"\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_cannot_drive_a_terminal_and_reads_back_the_same() {
        let (text, mut line) = ("£\u{9b}2J\u{7f}\u{1b}ö", Vec::new());
        super::write_json_line(&mut line, &text).unwrap();
        assert!(!str::from_utf8(&line).unwrap().trim_end().contains(char::is_control));
        assert_eq!(serde_json::from_slice::<String>(&line).unwrap(), text);
    }
}
