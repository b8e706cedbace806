//! `orderly send`: one message from the arguments, or one for each line of standard input.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncReadExt, BufReader},
    sync::mpsc,
};
use tokio_util::sync::CancellationToken;

use super::{
    Target, connect,
    lines::{Lines, check_single},
    record::Outgoing,
    say,
};
use crate::{
    client::{Message, Pending, Producer, Selector},
    model::{QueueNumber, limits},
};

const EMPTY_BODY: &str = "the body is empty, and a message needs at least one byte";

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// The body. Without it, each line of standard input that is not blank is a message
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
    /// Keep every byte of a line but its LF. Without this, lines must be UTF-8, or UTF-16 with a byte order mark
    #[arg(long, conflicts_with_all = ["body", "file", "json"])]
    raw: bool,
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

/// How far the input has been read.
#[derive(Default)]
struct Progress {
    last_sent_line: u64,
    blank_lines: u64,
    /// Lines that `consume`, `query` or `dlq list` printed.
    copies: u64,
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
        ensure!(!body.is_empty(), "{EMPTY_BODY}; give it some content");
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
        let mut progress = Progress::default();
        let feeding = failed.run_until_cancelled(self.feed(producer, submitted, &mut progress));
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
        let Progress { last_sent_line, blank_lines, copies } = progress;
        if let Some(error) = first_error {
            let lines: Vec<_> = missing.iter().map(|lines| format!("{}-{}", lines.start(), lines.end())).collect();
            let account = format!("lines {} failed, and none after line {last_sent_line} was sent", lines.join(", "));
            return Err(anyhow::Error::new(error).context(account));
        }
        fed.transpose().with_context(|| format!("stopped after storing {}", count(stored, "message")))?;
        say(format_args!("stored {}", count(stored, "message")));
        if blank_lines > 0 {
            eprintln!("left out {}", count(blank_lines, "blank line"));
        }
        if copies > 0 {
            eprintln!("copied {} without the original id, queue, offset and time", count(copies, "message"));
        }
        Ok(())
    }

    async fn feed(
        &self,
        producer: &Producer,
        submitted: mpsc::UnboundedSender<(u64, Pending)>,
        progress: &mut Progress,
    ) -> anyhow::Result<()> {
        let input = BufReader::with_capacity(256 * limits::KIB, tokio::io::stdin());
        let mut lines = if self.raw { Lines::raw(input) } else { Lines::text(input) };
        for number in 1.. {
            let place = || format!("line {number}");
            let Some(line) = lines.next().await.with_context(place)? else { break };
            if line.is_empty() {
                progress.blank_lines += 1;
                continue;
            }
            let message = self.parse(line, progress).with_context(place)?;
            ensure!(!message.body().is_empty(), "line {number}: {EMPTY_BODY}; give the line a body, or remove it");
            submitted.send((number, producer.submit(self.dress(message)).await.with_context(place)?))?;
            progress.last_sent_line = number;
        }
        Ok(())
    }

    fn parse(&self, line: &[u8], progress: &mut Progress) -> anyhow::Result<Message> {
        if self.json {
            let outgoing = Outgoing::read(line)?;
            progress.copies += u64::from(outgoing.is_copy());
            return outgoing.into_message();
        }
        if !self.raw {
            check_single(line)?;
        }
        let Some(separator) = &self.key_separator else { return Ok(Message::new(line.to_vec())) };
        let at = memchr::memmem::find(line, separator.as_bytes());
        let at = at.with_context(|| format!("there is no {separator:?} to end the key"))?;
        let key = str::from_utf8(&line[..at]).context("the key is not UTF-8")?;
        Ok(Message::new(line[at + separator.len()..].to_vec()).with_key(key))
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

async fn read_body(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    tokio::fs::File::open(path).await?.take(limits::BODY_BYTES as u64 + 1).read_to_end(&mut body).await?;
    ensure!(body.len() <= limits::BODY_BYTES, "it is larger than a body's limit of {} bytes", limits::BODY_BYTES);
    Ok(body)
}
