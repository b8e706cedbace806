//! `orderly serve`: a lone broker and its controller in one process.

use std::path::PathBuf;

use super::broker::{ServerArgs, run_server};
use crate::{controller::standalone, resources::manifest::Manifests};

#[derive(clap::Args)]
pub struct Args {
    /// A manifest, or a folder of them, to apply before the first client is served
    #[arg(long, value_name = "PATH")]
    manifests: Vec<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        let manifests = Manifests::read(&self.manifests)?;
        let apply = async |cluster| {
            for line in standalone::apply(&standalone::observe(&cluster).await?, &manifests).await? {
                tracing::info!("{line}");
            }
            Ok(())
        };
        run_server(self.server.options()?, apply, async |server| Ok(standalone::assign(&server.local()).await?))
    }
}
