//! The `orderly` command, with one file per subcommand.

mod apply;
mod bench;
mod broker;
mod completions;
mod consume;
mod delete;
mod demo;
mod describe;
mod dlq;
mod exit;
mod get;
mod group;
mod lines;
mod logging;
mod memory;
mod operator;
mod query;
mod record;
mod selection;
mod send;
mod serve;
mod store;
mod table;
mod target;
mod time;
mod top;
mod topic;

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use clap::{Parser, Subcommand};
pub use target::Target;

use crate::client::Client;
use crate::model::names::printable;

/// A broker for strictly ordered messages.
#[derive(Parser)]
#[command(name = "orderly", version, after_long_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker and its controller on this machine, without Kubernetes
    Serve(serve::Args),
    /// Run the order lifecycle on an embedded broker, while consumers join, die and fail
    Demo(demo::Args),
    /// Run one replica of a shard, as a broker pod does
    Broker(broker::Args),
    /// Create or change topics and groups from manifests, on a broker that has no operator
    Apply(apply::Args),
    /// List topics and groups
    Get(get::Args),
    /// Show a topic or group in full, with what is stuck and what to do about it
    Describe(describe::Args),
    /// Delete topics or groups
    Delete(delete::Args),
    /// Watch rates, lag and holders live
    Top(top::Args),
    /// Send a message, or one for each line of standard input
    Send(send::Args),
    /// Join a group and print its messages
    Consume(consume::Args),
    /// Find messages by key, id or time, and show how far each group has got with them
    Query(query::Args),
    /// List, redrive or discard a group's dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Reset a group's progress, or skip a message that blocks it
    #[command(subcommand)]
    Group(group::Command),
    /// Even out a topic's queues
    #[command(subcommand)]
    Topic(topic::Command),
    /// Measure sending and consuming, checking count and order
    Bench(bench::Args),
    /// Run the Kubernetes operator, as the chart's pod does
    Operator(operator::Args),
    /// Get a release ready for an install or upgrade, as the chart's hook does
    Prepare(operator::PrepareArgs),
    /// Verify, dump or repair a stopped broker's data folder
    #[command(subcommand)]
    Store(store::Command),
    /// Print a shell's completion script
    Completions(completions::Args),
}

impl Command {
    /// A command that needs a runtime of its own kind, or none, does without [`block_on`].
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => args.run(),
            Self::Demo(args) => block_on(args.run()),
            Self::Broker(args) => args.run(),
            Self::Apply(args) => block_on(args.run()),
            Self::Get(args) => block_on(args.run()),
            Self::Describe(args) => block_on(args.run()),
            Self::Delete(args) => block_on(args.run()),
            Self::Top(args) => block_on(args.run()),
            Self::Operator(args) => block_on(args.run()),
            Self::Prepare(args) => block_on(args.run()),
            Self::Send(args) => block_on(args.run()),
            Self::Consume(args) => block_on(args.run()),
            Self::Query(args) => block_on(args.run()),
            Self::Dlq(command) => block_on(command.run()),
            Self::Group(command) => block_on(command.run()),
            Self::Topic(command) => block_on(command.run()),
            Self::Bench(args) => block_on(args.run()),
            Self::Store(command) => command.run(),
            Self::Completions(args) => args.run(),
        }
    }
}

/// Runs the command line and returns its exit code.
pub fn main() -> ExitCode {
    let Cli { command, logging } = Cli::parse();
    logging.install();
    command.run().map_or_else(|error| exit::report(&error), |()| ExitCode::SUCCESS)
}

/// Runs an asynchronous command on the calling thread.
pub fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime")?;
    let result = runtime.block_on(command);
    // A read of standard input cannot be cancelled, so waiting for it could take for ever.
    runtime.shutdown_background();
    result
}

/// A client of `target`. A wrong address fails soon, and later requests have time to ride out an election.
async fn connect(target: &Target) -> anyhow::Result<Client> {
    let cluster = target.cluster().await?;
    cluster.shards(Duration::from_secs(if target.uses_kubeconfig() { 20 } else { 5 })).await?;
    Ok(cluster.into())
}

/// Listens for SIGINT and SIGTERM from now on, and ends at the first.
pub fn interrupted() -> anyhow::Result<impl Future<Output = ()> + Send> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Prints a line about the command's work. Whether anyone reads it changes neither that work nor the exit code.
fn say(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stdout(), "{line}");
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_flag_clashes_with_another() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
