//! `orderly query`: finds messages without consuming them, and shows how far each group has got with them.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write, stdout},
    pin::pin,
};

use futures_util::TryStreamExt;
use serde_json::json;

use super::{
    Target, connect, printable,
    record::{Format, Record},
    time::parse_time_or_age,
};
use crate::{
    model::{Millis, Offset, QueueNumber},
    wire::admin::{Found, Query},
};

const SHOWN_BODY_BYTES: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// With this key
    #[arg(long, short)]
    key: Option<String>,
    /// With this message id
    #[arg(long)]
    id: Option<String>,
    /// With this word in RocketMQ's KEYS property
    #[arg(long, value_name = "WORD")]
    search_key: Option<String>,
    /// Stored at or after this time (UTC unless it has an offset), or at most this long ago
    #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
    since: Option<Millis>,
    /// Stored before this time (UTC unless it has an offset), or longer ago than this
    #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
    until: Option<Millis>,
    /// In this queue alone
    #[arg(long, short)]
    queue: Option<QueueNumber>,
    /// From this offset of the queue on
    #[arg(long, requires = "queue")]
    offset: Option<Offset>,
    /// The most messages to show; 0 shows all
    #[arg(long, short, default_value_t = 100)]
    limit: u64,
    #[arg(long, short, default_value = "text", value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { topic, key, id, search_key, since, until, queue, offset, limit, output, target } = self;
        let admin = connect(&target).await?.admin();
        // Every queue, since a producer's own selector may have put a key anywhere.
        let queues = match queue {
            Some(queue) => vec![queue],
            None => admin.queues(&topic).await?,
        };
        let query = Query { topic, queue: 0, key, id, search_key, since, until, from: offset.unwrap_or(0) };
        let (mut out, mut shown) = (BufWriter::new(stdout()), 0);
        for queue in queues {
            let mut matches = pin!(admin.query(Query { queue, ..query.clone() }));
            while let Some(found) = matches.try_next().await? {
                if shown == limit && limit > 0 {
                    out.flush()?;
                    eprintln!("more messages match; raise --limit or narrow the query");
                    return Ok(());
                }
                if shown == 0 && output == Format::Text {
                    writeln!(
                        out,
                        "QUEUE     OFFSET {:<24} {:<32} {:<16} {:<8} {:<20} BODY",
                        "STORED", "ID", "KEY", "TAG", "GROUPS"
                    )?;
                }
                write(&mut out, output, &query.topic, queue, found)?;
                shown += 1;
            }
        }
        if shown == 0 {
            eprintln!("no message matches");
        }
        Ok(out.flush()?)
    }
}

fn write(out: &mut impl Write, format: Format, topic: &str, queue: QueueNumber, found: Found) -> io::Result<()> {
    let record = Record::of_stored(topic, queue, found.stored.offset, &found.stored);
    let standings = found.groups.iter().map(|(group, standing)| (group, format!("{standing:?}")));
    let groups: BTreeMap<_, _> =
        standings.chain(found.passed.iter().map(|(group, why)| (group, format!("{why:?}")))).collect();
    if format == Format::Json {
        return Record { state: json!({"groups": groups}), ..record }.write(out);
    }
    let groups: Vec<_> = groups.iter().map(|(group, standing)| format!("{group}={standing}")).collect();
    let Record { offset, stored_at, id, key, tag, body, .. } = record;
    let groups = Some(groups.join(",")).filter(|groups| !groups.is_empty());
    let [id, key, tag, groups] =
        [id, key, tag, groups].map(|text| printable(text.as_deref().unwrap_or("-")).to_string());
    let body = body.as_deref().unwrap_or("<binary>");
    let (start, rest) = body.split_at(body.floor_char_boundary(SHOWN_BODY_BYTES));
    let (start, more) = (printable(start), if rest.is_empty() { "" } else { "…" });
    writeln!(out, "{queue:>5} {offset:>10} {stored_at} {id:<32} {key:<16} {tag:<8} {groups:<20} {start}{more}")
}
