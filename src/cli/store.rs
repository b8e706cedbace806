//! `orderly store`: a stopped broker's data folder.

use std::{
    collections::HashMap,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::say;
use crate::{
    broker::{offline, state_of},
    shard::{Change, State},
    store::{
        self, OsDisk, Store,
        inspect::Finding,
        record::{self, Record},
    },
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Read everything that is still needed and report damage, changing nothing
    Verify { data: PathBuf },
    /// Print each message and change in the log as a line of JSON
    Dump { data: PathBuf },
    /// Rebuild the index or the checkpoint from the log
    Repair {
        data: PathBuf,
        /// Also give up what cannot be read: put a marked stand-in for each damaged message, and cut a damaged tail off
        #[arg(long)]
        accept_loss: bool,
        /// Make this replica the only one of its shard, after a restore or when the others are lost for good
        #[arg(long)]
        alone: bool,
    },
}

fn lock(data: &Path) -> anyhow::Result<Arc<OsDisk>> {
    ensure!(
        data.join("log").is_dir(),
        "{} is not a data folder; give the one that the broker has as --data",
        data.display()
    );
    Ok(OsDisk::lock(data)?)
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Verify { data } => verify(&data),
            Self::Dump { data } => dump(&data),
            Self::Repair { data, accept_loss, alone } => {
                let before = offline::verify(lock(&data)?, |_, _| ());
                if let Ok(before) = &before {
                    print(&before.state, &before.findings);
                    let loses_data = before.findings.iter().any(Finding::loses_data);
                    ensure!(
                        accept_loss || !loses_data,
                        "a repair would lose data; restore a backup, or say --accept-loss"
                    );
                }
                let left = offline::repair(lock(&data)?, accept_loss, alone)?;
                ensure!(left.is_empty(), "{} finding(s) cannot be repaired; restore a backup", left.len());
                say("the data folder is sound now");
                Ok(())
            }
        }
    }
}

fn print(state: &State, findings: &[Finding]) {
    let place = |queue: &crate::model::QueueId| {
        format!("topic {} queue {}", state.topic_name(queue.topic).unwrap_or("?"), queue.number)
    };
    for finding in findings {
        match finding {
            Finding::TornTail => {
                say("note: the last write was cut short; it was not acknowledged, and the next start sets it aside")
            }
            Finding::Index(queue, offsets) => say(format_args!(
                "index: {} lacks entries from offset {}; the log can rebuild them",
                place(queue),
                offsets.start
            )),
            Finding::Message { queue, offset, error, .. } => {
                say(format_args!("lost: {} offset {offset}: {}", place(queue), error.cause()))
            }
            Finding::Tail(error) => say(format_args!("lost: the end of the log: {}", error.cause())),
        }
    }
}

fn verify(data: &Path) -> anyhow::Result<()> {
    let bar =
        ProgressBar::no_length().with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?);
    let verdict = offline::verify(lock(data)?, |total, bytes| {
        bar.set_length(total);
        bar.inc(bytes);
    })?;
    bar.finish_and_clear();
    print(&verdict.state, &verdict.findings);
    match verdict.findings.iter().filter(|finding| !matches!(finding, Finding::TornTail)).count() {
        0 => say("the data folder is sound"),
        count => bail!(
            "{count} finding(s); on a replica with healthy peers delete the volume, else restore a backup or run `orderly store repair`"
        ),
    }
    Ok(())
}

fn dump(data: &Path) -> anyhow::Result<()> {
    let (store, checkpoint) = Store::inspect(lock(data)?)?;
    let (state, mut later_topics) = (state_of(&checkpoint)?, HashMap::new());
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    let dumped = store.dump(|position, found, bytes| {
        let line = match found {
            Record::Change(change) => {
                let change = Change::decode(change).ok();
                if let Some(Change::Topic { id, config, .. }) = &change {
                    later_topics.insert(*id, config.name.clone());
                }
                json!({"position": position, "change": change})
            }
            Record::Message(stamp) => {
                let message = record::read_message(&Bytes::copy_from_slice(bytes), position).map(|(_, stored)| stored.message).unwrap_or_default();
                json!({
                    "position": position,
                    "topic": state.topic_name(stamp.queue.topic).or(later_topics.get(&stamp.queue.topic).map(String::as_str)),
                    "queue": stamp.queue.number,
                    "offset": stamp.offset,
                    "storedAt": stamp.traits.stored_at,
                    "properties": message.properties.iter().collect::<serde_json::Value>(),
                    "bodyBase64": BASE64_STANDARD.encode(message.plain_body().unwrap_or_else(|_| message.body.clone())),
                })
            }
        };
        super::record::write_json_line(&mut out, &line).map_err(|cause| store::Error::Io { step: "write to", file: "standard output".into(), cause })
    });
    let damaged = match dumped {
        Err(store::Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => bail!(cause),
        dumped => dumped?,
    };
    out.flush().context("cannot write to standard output")?;
    ensure!(damaged.is_empty(), "the log cannot be read at positions {damaged:?}; run `orderly store verify`");
    Ok(())
}
