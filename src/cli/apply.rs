use std::path::PathBuf;

use super::{Target, say};
use crate::{controller::standalone, resources::manifest::Manifests};

#[derive(clap::Args)]
pub struct Args {
    /// A manifest, a folder of them, or `-` for standard input
    #[arg(long, short, required = true, value_name = "PATH")]
    filename: Vec<PathBuf>,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let manifests = Manifests::read(&self.filename)?;
        anyhow::ensure!(
            !manifests.topics.is_empty() || !manifests.groups.is_empty(),
            "found no Topic or ConsumerGroup to apply"
        );
        let shards = standalone::observe(&self.target.cluster().await?).await?;
        standalone::apply(&shards, &manifests).await?.iter().for_each(say);
        Ok(())
    }
}
