use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use indicatif::HumanBytes;
use kube::ResourceExt;

use super::{
    Target, printable,
    selection::Selection,
    table::{Table, age, or_dash},
};
use crate::{
    controller::{Managed, View, standalone},
    resources::{ConsumerGroup, Kind, Topic, manifest::to_yaml},
    wire::report::MemberKind,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub async fn run(self) -> anyhow::Result<()> {
        let observed = standalone::observe(&self.target.cluster().await?).await?.observed();
        let view = View::new(&observed);
        let found = self.selection.find(&view, &self.target.command())?;
        let mut out = io::BufWriter::new(io::stdout());
        found.topics.iter().try_for_each(|found| topic(&mut out, found, &view))?;
        found.groups.iter().try_for_each(|found| group(&mut out, found, &view))?;
        Ok(out.flush()?)
    }
}

/// Writes what both kinds have, then `sections`, and last the conditions, since they say what to do.
fn resource<K: Managed>(out: &mut impl Write, resource: &K, view: &View, sections: &[(&str, Table)]) -> io::Result<()> {
    writeln!(out, "Name:      {}\nKind:      {}", printable(&resource.name_any()), K::QUALIFIED)?;
    let owner = K::owner_of(K::stored(view, resource.broker_name())[0].1).unwrap_or("none; no manifest declared it");
    writeln!(
        out,
        "Resource:  {}\nAge:       {}\nSpec:",
        printable(owner),
        age(resource.creation_timestamp().as_ref())
    )?;
    to_yaml(&serde_json::json!(resource)["spec"]).lines().try_for_each(|line| writeln!(out, "  {line}"))?;
    for (title, table) in sections.iter().filter(|(_, table)| !table.is_empty()) {
        writeln!(out, "{title}:")?;
        table.write(out, "  ")?;
    }
    writeln!(out, "Conditions:")?;
    for condition in resource.common().iter().flat_map(|common| &common.conditions) {
        writeln!(out, "  {}={} ({}): {}", condition.type_, condition.status, condition.reason, condition.message)?;
    }
    writeln!(out)
}

fn topic(out: &mut impl Write, topic: &Topic, view: &View) -> io::Result<()> {
    let status = topic.status.clone().unwrap_or_default();
    let mut stored = Table::new("MESSAGES SIZE DROPPED");
    stored.row(&[
        &or_dash(status.messages),
        &or_dash(status.bytes.map(|bytes| HumanBytes(bytes as u64))),
        &status.dropped.unwrap_or(0),
    ]);

    let mut shards = Table::new("SHARD QUEUES ZONE LEADER IN-SYNC FEATURE-LEVEL");
    for part in status.placement {
        shards.row(&[
            &part.shard,
            &part.queues,
            &or_dash(part.zone),
            &or_dash(part.leader),
            &or_dash(part.replicas_in_sync),
            &or_dash(part.feature_level),
        ]);
    }
    let mut queues = Table::new("QUEUE SHARD START END RECENT SLOTS ");
    for (shard, report) in view.topic(topic.broker_name()) {
        for queue in &report.queues {
            let hot = status.hot_queues.iter().find(|hot| hot.queue == i32::from(queue.queue));
            let hot = hot.map(|hot| format!("hot: {}% of recent sends", hot.percent)).unwrap_or_default();
            queues.row(&[&queue.queue, shard, &queue.start, &queue.end, &queue.recent, &or_dash(queue.slots), &hot]);
        }
    }
    let mut hot_keys = Table::new("KEY QUEUE SHARE");
    status.hot_keys.iter().for_each(|hot| hot_keys.row(&[&hot.key, &hot.queue, &format!("{}%", hot.percent)]));
    let mut split_keys = Table::new("KEY QUEUES");
    status.split_keys.iter().for_each(|split| split_keys.row(&[&split.key, &format!("{:?}", split.queues)]));

    let sections = [
        ("Stored", stored),
        ("Placement", shards),
        ("Queues", queues),
        ("Hot keys", hot_keys),
        ("Keys in two queues", split_keys),
    ];
    resource(out, topic, view, &sections)
}

fn group(out: &mut impl Write, group: &ConsumerGroup, view: &View) -> io::Result<()> {
    let status = group.status.clone().unwrap_or_default();
    let parts = view.group(group.broker_name());
    let mut progress = Table::new("LAG OLDEST RETRYING DEAD-LETTERS PARKED-KEYS");
    progress.row(&[
        &or_dash(status.lag),
        &age(status.oldest_unconsumed_time.as_ref()),
        &or_dash(status.retrying),
        &or_dash(status.dead_letters),
        &or_dash(status.parked_keys),
    ]);

    let mut by_name = BTreeMap::new();
    for member in parts.iter().flat_map(|(_, report)| &report.members) {
        by_name.entry(&member.name).or_insert((member, true)).1 &= member.idle;
    }
    let mut members = Table::new("MEMBER CLIENT ADDRESS STATE");
    for (member, idle) in by_name.into_values() {
        let client = match member.kind {
            MemberKind::Resident => "Rust",
            MemberKind::Visitor => "gRPC or HTTP",
            MemberKind::Stock => "stock Remoting",
        };
        members.row(&[&member.name, &client, &member.address, &if idle { "idle" } else { "active" }]);
    }
    let mut queues = Table::new("TOPIC QUEUE HOLDER TOKEN OFFSET LAG");
    for queue in parts.iter().flat_map(|(_, report)| &report.queues) {
        queues.row(&[
            &queue.topic,
            &queue.queue,
            &or_dash(queue.holder.as_ref()),
            &or_dash(queue.token),
            &queue.offset,
            &queue.lag,
        ]);
    }
    let mut blocked = Table::new("WHY TOPIC QUEUE OFFSET KEY ATTEMPTS FOR ERROR");
    for stuck in status.blocked {
        let (key, since, error) = (or_dash(stuck.key), age(Some(&stuck.since)), or_dash(stuck.last_error));
        blocked.row(&[&stuck.reason, &stuck.topic, &stuck.queue, &stuck.offset, &key, &stuck.attempts, &since, &error]);
    }
    resource(
        out,
        group,
        view,
        &[("Progress", progress), ("Members", members), ("Queues", queues), ("Blocked", blocked)],
    )
}
