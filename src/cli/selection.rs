//! The arguments that name resources, as `kubectl` spells them.

use clap::ValueEnum;

use crate::{
    controller::{Managed, View, standalone},
    model::{Refusal, names::quoted},
    resources::{ConsumerGroup, Topic, manifest::Manifests},
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum KindName {
    #[value(aliases = ["topics", "omqt", "topic.orderlymq.io", "topics.orderlymq.io"])]
    Topic,
    #[value(aliases = ["groups", "omqg", "consumergroup", "consumergroups", "consumergroup.orderlymq.io", "consumergroups.orderlymq.io"])]
    Group,
}

#[derive(clap::Args)]
pub struct Selection {
    /// `topic` or `group`, or one resource as `topic/NAME`
    #[arg(value_name = "KIND[/NAME]", value_parser = kind_and_name)]
    kind: Option<(KindName, Option<String>)>,
    /// The resources' names, or those that clients use
    names: Vec<String>,
}

fn kind_and_name(text: &str) -> Result<(KindName, Option<String>), String> {
    let (kind, name) = text.split_once('/').map_or((text, None), |(kind, name)| (kind, Some(name.into())));
    let kind =
        KindName::from_str(kind, true).map_err(|_| format!("{} is not a kind; use topic or group", quoted(kind)))?;
    Ok((kind, name))
}

impl Selection {
    pub fn names(&self) -> Vec<&str> {
        self.kind.iter().flat_map(|(_, name)| name).chain(&self.names).map(String::as_str).collect()
    }

    /// The selected resources with their status. No kind selects both, and no name selects all.
    pub fn find(&self, view: &View, command: &str) -> Result<Manifests, Refusal> {
        Ok(Manifests {
            topics: self.of_kind::<Topic>(KindName::Topic, view, command)?,
            groups: self.of_kind::<ConsumerGroup>(KindName::Group, view, command)?,
        })
    }

    fn of_kind<K: Managed>(&self, kind: KindName, view: &View, command: &str) -> Result<Vec<K>, Refusal> {
        if self.kind.as_ref().is_some_and(|(selected, _)| *selected != kind) {
            return Ok(Vec::new());
        }
        let (all, names) = (standalone::list::<K>(view, command), self.names());
        if names.is_empty() {
            Ok(all)
        } else {
            names.iter().map(|name| standalone::find(&all, name).cloned()).collect()
        }
    }
}
