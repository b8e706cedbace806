//! `orderly dlq`: a group's dead letters.

use std::{
    io::{BufWriter, Write, stdout},
    pin::pin,
};

use futures_util::TryStreamExt;
use serde_json::json;

use super::{
    Target, connect, printable,
    record::{Format, Record},
    say,
};
use crate::{
    model::{SlotNumber, properties::ORIGIN_SLOT},
    wire::admin::{DeadLetter, Resolution},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, oldest first
    List(List),
    /// Deliver dead letters again, with fresh attempts and ahead of their keys' later messages
    Redrive(Resolve),
    /// Count dead letters as done, so that their keys' later messages go on
    Discard(Resolve),
}

#[derive(clap::Args)]
pub struct List {
    group: String,
    /// Only this key's. --key= selects messages without a key
    #[arg(long, short)]
    key: Option<String>,
    #[arg(long, short, default_value = "text", value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Resolve {
    group: String,
    /// This key's. --key= selects messages without a key
    #[arg(long, short, conflicts_with = "all", required_unless_present_any = ["all", "slot"])]
    key: Option<String>,
    /// Those without a key from this slot
    #[arg(long, conflicts_with_all = ["all", "key"])]
    slot: Option<SlotNumber>,
    /// Those of every key
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    target: Target,
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List(list) => list.run().await,
            Self::Redrive(resolve) => resolve.run(Resolution::Redrive, "redriven").await,
            Self::Discard(resolve) => resolve.run(Resolution::Discard, "discarded").await,
        }
    }
}

impl List {
    async fn run(self) -> anyhow::Result<()> {
        let admin = connect(&self.target).await?.admin();
        let mut letters = pin!(admin.dead_letters(&self.group, self.key.as_deref()));
        let (mut out, mut any) = (BufWriter::new(stdout()), false);
        while let Some(DeadLetter { topic, queue, offset, attempts, error, parked, copy }) = letters.try_next().await? {
            if self.output == Format::Json {
                let state = json!({"attempts": attempts, "error": error, "parked": parked});
                Record { state, ..Record::of_stored(&topic, queue, offset, &copy) }.write(&mut out)?;
                continue;
            }
            if !std::mem::replace(&mut any, true) {
                writeln!(out, "{:<16} QUEUE     OFFSET {:<20} PARKED ATTEMPTS ERROR", "TOPIC", "KEY")?;
            }
            let slot = copy.message.properties.get(ORIGIN_SLOT).map(|slot| format!("<slot {slot}>"));
            let key = printable(copy.message.key().or(slot.as_deref()).unwrap_or("<none>")).to_string();
            let (parked, error) = (if parked { "yes" } else { "no" }, printable(&error));
            writeln!(out, "{topic:<16} {queue:>5} {offset:>10} {key:<20} {parked:<6} {attempts:>8} {error}")?;
        }
        if self.output == Format::Text && !any {
            eprintln!("no dead letters");
        }
        Ok(out.flush()?)
    }
}

impl Resolve {
    async fn run(self, resolution: Resolution, done: &str) -> anyhow::Result<()> {
        let admin = connect(&self.target).await?.admin();
        let count = match self.slot {
            Some(slot) => admin.resolve_slot(&self.group, slot, resolution).await?,
            None => admin.resolve_dead_letters(&self.group, self.key.as_deref(), resolution).await?,
        };
        say(format_args!("{count} dead {} {done}", if count == 1 { "letter" } else { "letters" }));
        Ok(())
    }
}
