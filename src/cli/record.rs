//! Messages and times as the command line reads and prints them.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    client::Message,
    model::{Millis, Offset, QueueNumber, Stored, properties},
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One JSON object a line
    Json,
}

/// One message as a line of JSON. What one command prints, `orderly send --json` takes.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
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

    pub fn read(line: &[u8]) -> anyhow::Result<Self> {
        serde_json::from_slice(line).map_err(|error| {
            // The parser sees one line at a time, so its own count of lines would mislead.
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            anyhow!(r#"{cause}; give one JSON object a line, such as {{"key": "order-1", "body": "pay"}}"#)
        })
    }

    pub fn write(&self, out: impl Write) -> io::Result<()> {
        write_json_line(out, self)
    }

    /// The message to send. Where it was stored before is left out.
    pub fn into_message(self) -> anyhow::Result<Message> {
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

/// Reads a UTC time, or how long ago it was.
pub fn parse_time(text: &str) -> Result<Millis, String> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let time = humantime::parse_rfc3339_weak(text).ok().or_else(ago);
    let time = time.ok_or("give a UTC time such as 2026-03-01T12:00:00Z, or an age such as 90m")?;
    Ok(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as Millis))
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
