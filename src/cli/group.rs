//! `orderly group`: moves a group's progress by hand.

use std::io::{Write, stdout};

use super::{Target, connect, printable, say, time::parse_time_or_age};
use crate::{
    model::{Millis, Offset, QueueNumber, Start},
    wire::admin::{self, Moved},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move progress back or forward, also while consumers run
    Reset(Reset),
    /// Dead-letter the message that holds up a queue or key
    Skip(Skip),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("to").required(true))]
pub struct Reset {
    group: String,
    /// To the oldest message that is still stored
    #[arg(long, group = "to")]
    to_earliest: bool,
    /// To the end, passing over all that is not yet handled
    #[arg(long, group = "to")]
    to_latest: bool,
    /// To the first message stored at or after this time (UTC unless it has an offset), or this long ago
    #[arg(long, group = "to", value_name = "TIME", value_parser = parse_time_or_age)]
    to_time: Option<Millis>,
    /// To this offset of one queue
    #[arg(long, group = "to", value_name = "OFFSET", requires = "queue")]
    to_offset: Option<Offset>,
    /// Only in this topic
    #[arg(long, short)]
    topic: Option<String>,
    /// Only in this queue of the topic
    #[arg(long, short, requires = "topic")]
    queue: Option<QueueNumber>,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Skip {
    group: String,
    /// The message's topic
    #[arg(long, short)]
    topic: String,
    /// Its queue
    #[arg(long, short)]
    queue: QueueNumber,
    /// Its offset, as the group's status gives it, so that no other message can be skipped by mistake
    #[arg(long)]
    offset: Offset,
    #[command(flatten)]
    target: Target,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Reset(reset) => reset.run().await,
            Self::Skip(skip) => skip.run().await,
        }
    }
}

impl Reset {
    async fn run(self) -> anyhow::Result<()> {
        let end = if self.to_latest { Start::Latest } else { Start::Earliest };
        let to = self.to_time.map(Start::Time).or(self.to_offset.map(Start::Offset)).unwrap_or(end);
        let request = admin::Reset { group: self.group, topic: self.topic, queue: self.queue, to };
        let moves = connect(&self.target).await?.admin().reset(&request).await?;
        let mut out = stdout().lock();
        writeln!(out, "{:<16} QUEUE       FROM         TO", "TOPIC")?;
        for Moved { topic, queue, from, to } in moves {
            writeln!(out, "{topic:<16} {queue:>5} {from:>10} {to:>10}")?;
        }
        Ok(())
    }
}

impl Skip {
    async fn run(self) -> anyhow::Result<()> {
        let Self { group, topic, queue, offset, target } = self;
        let letter = connect(&target).await?.admin().skip(&admin::Skip { group, topic, queue, offset }).await?;
        say(format_args!("offset {offset} of queue {queue} is now a dead letter"));
        if letter.parked {
            let key = letter.copy.message.key().map(|key| format!("key \"{}\"", printable(key)));
            let owner = key.as_deref().unwrap_or("its slot");
            say(format_args!("later messages of {owner} wait until it is redriven or discarded; see `orderly dlq`"));
        }
        Ok(())
    }
}
