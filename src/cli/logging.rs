//! Logs go to standard error, so that standard output carries results alone.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(clap::Args)]
#[group(id = "logging")]
#[command(next_help_heading = "Logging")]
pub struct Args {
    /// What to log: a level, or a list such as `warn,orderlymq::broker=debug`
    #[arg(long, global = true, env = "ORDERLY_LOG", default_value = "warn,orderlymq=info,openraft=off")]
    #[arg(value_name = "FILTER")]
    log: Targets,
    /// How to write logs
    #[arg(long, global = true, env = "ORDERLY_LOG_FORMAT", default_value = "plain", value_name = "FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Plain,
    Json,
}

impl Args {
    pub fn install(self) {
        let lines = fmt::layer().with_writer(stderr);
        let lines = match self.log_format {
            Format::Plain => lines.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(self.log).init();
    }
}
