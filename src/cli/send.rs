//! `orderly send`: one message from the arguments, or one for each line of standard input.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    sync::mpsc,
};
use tokio_util::sync::CancellationToken;

use super::{Target, connect, record::Record, say};
use crate::{
    client::{Message, Pending, Producer, Selector},
    model::{QueueNumber, limits},
};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Room for the largest body with JSON's escapes.
const LINE_BYTES: usize = 8 * limits::BODY_BYTES;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// The body. Without it, each line of standard input that is not empty is a message
    #[arg(group = "source")]
    body: Option<String>,
    /// Send this file as one message, byte for byte
    #[arg(long, short, group = "source")]
    file: Option<PathBuf>,
    /// Read lines as KEY, this text, then BODY
    #[arg(long, group = "source", conflicts_with = "key", value_name = "TEXT")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Read lines as JSON objects with body or bodyBase64, and any of key, tag and properties
    #[arg(long, group = "source", conflicts_with_all = ["key", "tag"])]
    json: bool,
    /// The key that orders the messages
    #[arg(long, short)]
    key: Option<String>,
    /// The messages' tag
    #[arg(long, short)]
    tag: Option<String>,
    /// A property to set; may be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_property)]
    property: Vec<(String, String)>,
    /// Send to this queue, whatever the key
    #[arg(long, short)]
    queue: Option<QueueNumber>,
    #[command(flatten)]
    target: Target,
}

fn parse_property(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = connect(&self.target).await?;
        let selector = self.queue.map_or(Selector::KeyHash, |queue| Selector::custom(move |_, _| queue));
        let producer = client.producer(&self.topic).selector(selector).start().await?;
        let body = match (&self.body, &self.file) {
            (Some(body), _) => body.clone().into_bytes(),
            (_, Some(path)) => read_body(path).await.with_context(|| format!("cannot send {}", path.display()))?,
            _ => return self.send_lines(&producer).await,
        };
        let sent = producer.send(self.dress(Message::new(body))).await?;
        say(format_args!("stored {} in queue {} at offset {}", sent.id, sent.queue, sent.offset));
        Ok(())
    }

    fn dress(&self, message: Message) -> Message {
        let message = self.key.iter().fold(message, Message::with_key);
        let message = self.tag.iter().fold(message, Message::with_tag);
        self.property.iter().fold(message, |message, (name, value)| message.with_property(name, value))
    }

    /// Stops reading at the first failure, and says exactly which lines are stored.
    async fn send_lines(&self, producer: &Producer) -> anyhow::Result<()> {
        let (submitted, mut pending) = mpsc::unbounded_channel::<(u64, Pending)>();
        let failed = CancellationToken::new();
        let mut last_line = 0;
        let feeding = failed.run_until_cancelled(self.feed(producer, submitted, &mut last_line));
        let (mut stored, mut first_error, mut missing) = (0u64, None, Vec::<RangeInclusive<u64>>::new());
        let confirming = async {
            while let Some((line, outcome)) = pending.recv().await {
                let Err(error) = outcome.await else {
                    stored += 1;
                    continue;
                };
                failed.cancel();
                first_error.get_or_insert(error);
                let start = missing.pop_if(|lines| lines.end() + 1 == line).map_or(line, |lines| *lines.start());
                missing.push(start..=line);
            }
        };
        let (fed, ()) = tokio::join!(feeding, confirming);
        if let Some(error) = first_error {
            let lines: Vec<_> = missing.iter().map(|lines| format!("{}-{}", lines.start(), lines.end())).collect();
            let account = format!("lines {} failed, and none after line {last_line} was sent", lines.join(", "));
            return Err(anyhow::Error::new(error).context(account));
        }
        fed.transpose().with_context(|| format!("stopped after storing {stored} messages"))?;
        say(format_args!("stored {stored} {}", if stored == 1 { "message" } else { "messages" }));
        Ok(())
    }

    async fn feed(
        &self,
        producer: &Producer,
        submitted: mpsc::UnboundedSender<(u64, Pending)>,
        last_line: &mut u64,
    ) -> anyhow::Result<()> {
        let mut input = BufReader::with_capacity(256 * limits::KIB, tokio::io::stdin());
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            if (&mut input).take(LINE_BYTES as u64).read_until(b'\n', &mut line).await? == 0 {
                break;
            }
            ensure!(line.len() < LINE_BYTES, "line {number} is longer than {LINE_BYTES} bytes; send less in a message");
            let text = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| number == 1).unwrap_or(&line);
            let text = text.strip_suffix(b"\n").unwrap_or(text);
            let text = text.strip_suffix(b"\r").unwrap_or(text);
            // Spaces alone can be a body, but not a record.
            let is_record = self.json || self.key_separator.is_some();
            if text.is_empty() || (is_record && text.trim_ascii().is_empty()) {
                continue;
            }
            let submit = async { anyhow::Ok(producer.submit(self.dress(self.parse(text)?)).await?) };
            submitted.send((number, submit.await.with_context(|| format!("line {number}"))?))?;
            *last_line = number;
        }
        Ok(())
    }

    fn parse(&self, line: &[u8]) -> anyhow::Result<Message> {
        if self.json {
            return Record::read(line)?.into_message();
        }
        let Some(separator) = &self.key_separator else { return Ok(Message::new(line.to_vec())) };
        let at = memchr::memmem::find(line, separator.as_bytes());
        let at = at.with_context(|| format!("there is no {separator:?} to end the key"))?;
        let key = str::from_utf8(&line[..at]).context("the key is not UTF-8")?;
        Ok(Message::new(line[at + separator.len()..].to_vec()).with_key(key))
    }
}

async fn read_body(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    tokio::fs::File::open(path).await?.take(limits::BODY_BYTES as u64 + 1).read_to_end(&mut body).await?;
    ensure!(body.len() <= limits::BODY_BYTES, "it is larger than a body's limit of {} bytes", limits::BODY_BYTES);
    Ok(body)
}
