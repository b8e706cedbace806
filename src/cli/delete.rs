use std::path::PathBuf;

use anyhow::ensure;
use kube::ResourceExt;

use super::{Target, say, selection::Selection};
use crate::{
    controller::{Managed, View, standalone},
    resources::{DeletionPolicy, Kind, manifest::Manifests},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Delete the resources of a manifest, a folder of them, or `-` for standard input
    #[arg(long, short, value_name = "PATH", conflicts_with = "kind", required_unless_present = "kind")]
    filename: Vec<PathBuf>,
    /// Destroy messages, progress and dead letters too, as `deletionPolicy: Delete` in a manifest does
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        ensure!(!self.filename.is_empty() || !self.selection.names().is_empty(), "name the resources to delete");
        let manifests = Manifests::read(&self.filename)?;
        let shards = standalone::observe(&self.target.cluster().await?).await?;
        let observed = shards.observed();
        let view = View::new(&observed);
        let doomed = if self.filename.is_empty() {
            self.selection.find(&view, "")?
        } else {
            Manifests { topics: existing(manifests.topics, &view)?, groups: existing(manifests.groups, &view)? }
        };
        for topic in &doomed.topics {
            let mut queues = view.topic(topic.broker_name()).iter().flat_map(|(_, report)| &report.queues);
            // A parked or failing key keeps its messages below the queue's start.
            let mut progress = view.groups.values().flatten().flat_map(|(_, report)| &report.queues);
            let unsettled = progress.any(|queue| queue.topic == topic.broker_name() && queue.lag > 0);
            self.guard(topic, unsettled || queues.any(|queue| queue.end > queue.start), "messages")?;
        }
        for group in &doomed.groups {
            let mut parts = view.group(group.broker_name()).iter().map(|(_, report)| report);
            let used = parts
                .any(|part| part.dead_letters > 0 || part.queues.iter().any(|queue| queue.offset > 0 || queue.lag > 0));
            self.guard(group, used, "progress or a backlog")?;
        }
        for group in &doomed.groups {
            standalone::delete(&shards, group).await?;
            say(format_args!("{} deleted", name(group)));
        }
        for topic in &doomed.topics {
            standalone::delete(&shards, topic).await?;
            say(format_args!("{} deleted", name(topic)));
        }
        Ok(())
    }

    fn guard(&self, resource: &impl Kind, has_data: bool, data: &str) -> anyhow::Result<()> {
        let meant = self.force || resource.deletion_policy() == DeletionPolicy::Delete;
        ensure!(
            meant || !has_data,
            "{} has {data}, so nothing was deleted; add --force to destroy that too",
            name(resource)
        );
        Ok(())
    }
}

fn name<K: Kind>(resource: &K) -> String {
    format!("{}/{}", K::QUALIFIED, resource.name_any())
}

/// Fails unless each resource is on the brokers just as it is named.
fn existing<K: Managed>(resources: Vec<K>, view: &View) -> anyhow::Result<Vec<K>> {
    let stored = standalone::list::<K>(view, "");
    for resource in &resources {
        let found = standalone::find(&stored, &resource.name_any())?;
        let same = found.name_any() == resource.name_any() && found.broker_name() == resource.broker_name();
        ensure!(same, "{} is not what declared the {} {}", name(resource), K::NOUN, resource.broker_name());
    }
    Ok(resources)
}
