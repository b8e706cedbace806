//! `orderly topic`: acts on a topic by hand.

use std::io::{Write, stdout};

use super::{Target, connect, say};
use crate::wire::admin::MovedSlot;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move slots off the queues that lately got far more sends than the others
    Balance {
        topic: String,
        #[command(flatten)]
        target: Target,
    },
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let Self::Balance { topic, target } = self;
        let moves = connect(&target).await?.admin().balance(&topic).await?;
        if moves.is_empty() {
            say("no slot was moved, since no move would even out the last 10 to 20 seconds of sends");
            return Ok(());
        }
        let mut out = stdout().lock();
        writeln!(out, "SLOT  FROM    TO     RECENT")?;
        for MovedSlot { slot, from, to, recent } in moves {
            writeln!(out, "{slot:>4} {from:>5} {to:>5} {recent:>10}")?;
        }
        Ok(())
    }
}
