//! `orderly consume`: prints a group's messages. Each counts as done only once it has been written out.

use std::{
    fs::File,
    io::{self, IsTerminal, Seek, Write},
    os::fd::AsFd,
    time::Duration,
};

use serde_json::json;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    net::unix::pipe,
    sync::{mpsc, oneshot},
};

use super::{
    Target, connect, interrupted, printable,
    record::{Format, Record},
};
use crate::client::{Delivery, Failure};

const CONCURRENCY: u32 = 256;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "TOPIC")]
    topics: Vec<String>,
    /// The group to join. Its progress moves; to look without consuming, use `orderly query`
    #[arg(long, short)]
    group: String,
    /// Take only these tags, such as 'pay || ship'
    #[arg(long, short, default_value = "*")]
    tags: String,
    /// The member's name, under which a broadcasting group keeps its progress
    #[arg(long)]
    name: Option<String>,
    /// Stop after this many messages
    #[arg(long, short)]
    count: Option<u64>,
    /// Stop when no message has come for this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    until_idle: Option<Duration>,
    /// With `text`, each body is followed by a newline
    #[arg(long, short, default_value = "text", value_name = "FORMAT")]
    output: Format,
    #[command(flatten)]
    target: Target,
}

/// A delivery, and the way to tell its handler that it has been written.
type Printing = (Delivery, oneshot::Sender<()>);

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let member = connect(&self.target).await?.consumer(&self.group).concurrency(CONCURRENCY);
        let member = self.topics.iter().fold(member, |member, topic| member.subscribe_tags(topic, &self.tags));
        let member = self.name.iter().fold(member, |member, name| member.name(name));
        let (to_print, deliveries) = mpsc::channel(CONCURRENCY as usize);
        let handler = move |delivery| {
            let (to_print, (printed, written)) = (to_print.clone(), oneshot::channel());
            async move {
                // Once printing has ended, the message goes back unharmed.
                let _ = to_print.send((delivery, printed)).await;
                written.await.map_err(|_| Failure::untouched())
            }
        };
        let consumer = member.start(handler).await?;
        let (interrupt, out) = (interrupted()?, Output::open()?);
        // Handlers wake a task far more cheaply than they wake the runtime's main future.
        let printed = tokio::spawn(async move {
            tokio::select! {
                printed = self.print(deliveries, out) => printed,
                () = interrupt => Ok(()),
            }
        });
        let printed = printed.await?;
        consumer.shutdown().await?;
        Ok(printed?)
    }

    /// Each write holds whatever the handlers of all queues have brought.
    async fn print(&self, mut deliveries: mpsc::Receiver<Printing>, mut out: Output) -> io::Result<()> {
        let terminal = io::stdout().is_terminal();
        let (mut batch, mut text) = (Vec::new(), Vec::new());
        let mut left = self.count.unwrap_or(u64::MAX);
        while left > 0 {
            let next = deliveries.recv_many(&mut batch, left.min(CONCURRENCY.into()) as usize);
            let count = match self.until_idle {
                Some(idle) => tokio::time::timeout(idle, next).await.unwrap_or(0),
                None => next.await,
            };
            if count == 0 {
                break;
            }
            // A handler that has timed out no longer listens, and its message comes again.
            batch.retain(|(_, printed)| !printed.is_closed());
            text.clear();
            batch.iter().try_for_each(|(delivery, _)| self.render(delivery, terminal, &mut text))?;
            out.write(&text).await?;
            left -= batch.len() as u64;
            batch.drain(..).for_each(|(_, printed)| _ = printed.send(()));
        }
        Ok(())
    }

    fn render(&self, delivery: &Delivery, terminal: bool, out: &mut Vec<u8>) -> io::Result<()> {
        match self.output {
            Format::Text if terminal => writeln!(out, "{}", printable(&String::from_utf8_lossy(delivery.body()))),
            Format::Text => Write::write_all(out, delivery.body()).and_then(|()| writeln!(out)),
            Format::Json => Record {
                topic: delivery.topic().into(),
                queue: delivery.queue(),
                offset: delivery.offset(),
                state: json!({"attempt": delivery.attempt(), "token": delivery.token()}),
                ..Record::new(delivery.body(), delivery.properties(), delivery.stored_at())
            }
            .write(out),
        }
    }
}

/// Standard output. A reader that is slow must stop neither the lease's renewals nor Ctrl-C.
enum Output {
    /// It waits for no reader.
    File(File),
    Stream(Box<dyn AsyncWrite + Send + Unpin>),
}

impl Output {
    fn open() -> io::Result<Self> {
        let mut file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        if !file.is_terminal() && file.stream_position().is_ok() {
            return Ok(Self::File(file));
        }
        // Linux opens a pipe anew here, so it stays blocking for others who write to it. Tokio's own standard output
        // serves anything, at the cost of a trip to another thread for each write.
        Ok(Self::Stream(match pipe::OpenOptions::new().open_sender("/proc/self/fd/1") {
            Ok(pipe) => Box::new(pipe),
            Err(_) => Box::new(tokio::io::stdout()),
        }))
    }

    async fn write(&mut self, text: &[u8]) -> io::Result<()> {
        match self {
            Self::File(file) => file.write_all(text),
            Self::Stream(stream) => {
                stream.write_all(text).await?;
                stream.flush().await
            }
        }
    }
}
