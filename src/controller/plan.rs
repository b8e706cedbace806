//! Compares resources with what the brokers hold, and decides what to ask of them.
//!
//! Data goes only when its owner is deleted with `deletionPolicy: Delete`. The absence of a resource deletes nothing.

use std::collections::{HashMap, HashSet};

use kube::ResourceExt;

use super::{
    View,
    placement::Placer,
    status::{Describe, Problem},
    view::Parts,
};
use crate::{
    model::{GroupConfig, Placement, SLOTS_LEVEL, ShardNumber, Span, TopicConfig},
    resources::{ConsumerGroup, DeletionPolicy, Kind, RECONCILE_ANNOTATION, Topic},
    wire::{
        Request,
        admin::{DeclareGroup, DeclareTopic, DeleteGroup, DeleteTopic},
        report::Report,
    },
};

/// What one resource needs next. Requests go to their shards in the order given.
pub enum Step<K: Managed> {
    Nothing,
    Declare(Vec<(ShardNumber, K::Declare)>),
    Delete(Vec<(ShardNumber, K::Delete)>),
    Wait(Problem),
}

/// Resources that a plan must reckon with, though it cannot act for them.
#[derive(Default)]
pub struct Unseen<'a> {
    /// Namespaces that may hold any resource, since they have not been listed. `*` stands for all.
    pub namespaces: Vec<&'a str>,
    /// By owner, the resources that are unreadable or not claimed yet. The latter have the name that they want.
    pub resources: HashMap<String, Option<&'a str>>,
}

impl Unseen<'_> {
    fn may_hold(&self, owner: &str) -> bool {
        let namespace = owner.split_once('/').map(|(namespace, _)| namespace);
        self.resources.contains_key(owner)
            || self.namespaces.iter().any(|&found| found == "*" || Some(found) == namespace)
    }

    /// Fails if one of them may turn out to be waiting for `name`.
    fn rules_out_heir(&self, name: &str) -> Result<(), Problem> {
        match self.namespaces.first() {
            Some(namespace) => Err(Problem::deletion_waits(namespace)),
            None if self.resources.values().any(|wanted| *wanted == Some(name)) => Err(Problem::pending()),
            None => Ok(()),
        }
    }
}

/// How one kind maps to the brokers' records.
pub trait Managed: Kind + Describe + for<'a> From<&'a Self::Config> {
    /// What the brokers call it.
    const NOUN: &str;
    type Config: Clone + PartialEq;
    type Declare: Request<Reply = ()>;
    type Delete: Request<Reply = ()>;

    fn names<'a>(view: &View<'a>) -> Vec<&'a str>;
    fn stored<'a>(view: &View<'a>, name: &str) -> Parts<'a, Self::Config>;
    fn owner_of(config: &Self::Config) -> Option<&str>;

    /// Fails if the resource contradicts what is fixed in `stored`.
    fn fits(&self, _stored: &Self::Config) -> Result<(), Problem> {
        Ok(())
    }

    fn wanted(&self, stored: Option<&Self::Config>, view: &View, placer: &mut Placer) -> Result<Self::Config, Problem>;

    /// Whether `shard` must be told before the others.
    fn first_on(_config: &Self::Config, _shard: ShardNumber) -> bool {
        false
    }

    fn declare(config: Self::Config, replacing: Option<String>) -> Self::Declare;
    fn delete(name: String, owner: Option<String>) -> Self::Delete;
}

fn is_paused(resource: &impl Kind) -> bool {
    resource.annotations().get(RECONCILE_ANNOTATION).is_some_and(|value| value == "paused")
}

/// One step for each of `resources`. Where two want the same new name, the earlier one gets it.
pub fn plan<K: Managed>(resources: &[&K], unseen: &Unseen, view: &View) -> Vec<Step<K>> {
    let mut claimants: HashMap<&str, Vec<(String, &K)>> = HashMap::new();
    for resource in resources {
        claimants.entry(resource.broker_name()).or_default().push((resource.owner(), resource));
    }
    let mut placer = Placer::new(view);
    let mut taken: HashMap<&str, String> = HashMap::new();
    let steps = resources.iter().map(|&resource| {
        let (name, me) = (resource.broker_name(), resource.owner());
        let stored = K::stored(view, name);
        let mut others = claimants[name].iter().filter(|(owner, _)| *owner != me);
        if is_paused(resource) {
            return Err(Problem::paused(resource));
        }
        if resource.meta().deletion_timestamp.is_some() {
            let has_heir = others.any(|(_, other)| other.meta().deletion_timestamp.is_none());
            let destroys = resource.deletion_policy() == DeletionPolicy::Delete && !has_heir;
            return if destroys { delete(resource, &stored, unseen, view) } else { Ok(Step::Nothing) };
        }
        let exists =
            |owner: &&str| *owner != me && (unseen.may_hold(owner) || others.clone().any(|(other, _)| other == owner));
        let rival = stored.iter().filter_map(|(_, config)| K::owner_of(config)).find(exists);
        if let Some(owner) = rival.or(taken.get(name).map(String::as_str)) {
            return Err(Problem::owned_by::<K>(name, owner));
        }
        let step = declare(resource, &stored, view, &mut placer)?;
        taken.insert(name, me);
        Ok(step)
    });
    steps.map(|step| step.unwrap_or_else(Step::Wait)).collect()
}

fn declare<K: Managed>(
    resource: &K,
    stored: &Parts<K::Config>,
    view: &View,
    placer: &mut Placer,
) -> Result<Step<K>, Problem> {
    match stored.first() {
        Some((_, config)) => resource.fits(config)?,
        // An unreachable shard may already hold it, with another owner or placement.
        None => Problem::reachable(view, view.numbers())?,
    }
    let wanted = resource.wanted(stored.first().map(|(_, config)| *config), view, placer)?;
    let mut requests = Vec::new();
    for (shard, _) in view.reachable() {
        let held = stored.iter().find(|(found, _)| *found == shard).map(|(_, config)| *config);
        if held != Some(&wanted) {
            let replacing = held.and_then(K::owner_of).filter(|owner| Some(*owner) != K::owner_of(&wanted));
            requests.push((shard, K::declare(wanted.clone(), replacing.map(Into::into))));
        }
    }
    requests.sort_by_key(|(shard, _)| !K::first_on(&wanted, *shard));
    Ok(if requests.is_empty() { Step::Nothing } else { Step::Declare(requests) })
}

fn delete<K: Managed>(
    resource: &K,
    stored: &Parts<K::Config>,
    unseen: &Unseen,
    view: &View,
) -> Result<Step<K>, Problem> {
    Problem::reachable(view, view.numbers())?;
    let me = resource.owner();
    // A resource that does not fit was never in force, though it may have the name of one that was.
    let owns = |config| K::owner_of(config) == Some(&me) && resource.fits(config).is_ok();
    if stored.is_empty() || !stored.iter().all(|(_, config)| owns(config)) {
        return Ok(Step::Nothing);
    }
    unseen.rules_out_heir(resource.broker_name())?;
    let request = || K::delete(resource.broker_name().into(), Some(me.clone()));
    Ok(Step::Delete(stored.iter().map(|(shard, _)| (*shard, request())).collect()))
}

/// The names that a resource once declared and that none of `resources` wants now.
pub fn orphans<'a, K: Managed>(resources: &[&K], unseen: &Unseen, view: &View<'a>) -> Vec<&'a str> {
    let wanted: HashSet<_> = resources.iter().map(|resource| resource.broker_name()).collect();
    let abandoned = |name| K::owner_of(K::stored(view, name)[0].1).is_some_and(|owner| !unseen.may_hold(owner));
    K::names(view).into_iter().filter(|name| !wanted.contains(name) && abandoned(*name)).collect()
}

impl Managed for Topic {
    const NOUN: &str = "topic";
    type Config = TopicConfig;
    type Declare = DeclareTopic;
    type Delete = DeleteTopic;

    fn names<'a>(view: &View<'a>) -> Vec<&'a str> {
        view.topics.keys().copied().collect()
    }

    fn stored<'a>(view: &View<'a>, name: &str) -> Parts<'a, TopicConfig> {
        view.topic(name).iter().map(|&(shard, topic)| (shard, &topic.config)).collect()
    }

    fn owner_of(config: &TopicConfig) -> Option<&str> {
        config.owner.as_deref()
    }

    fn fits(&self, stored: &TopicConfig) -> Result<(), Problem> {
        self.config(placement_after(self, stored)).check_follows(stored).map_err(Problem::mismatch)
    }

    fn wanted(&self, stored: Option<&TopicConfig>, view: &View, placer: &mut Placer) -> Result<TopicConfig, Problem> {
        // A broker of an earlier level would take the slots for queues.
        let is_behind = |(_, report): &(_, &Report)| self.spec.slots.is_some() && report.feature_level < SLOTS_LEVEL;
        if let Some((shard, _)) = view.reachable().find(is_behind) {
            return Err(Problem::level_too_low(shard));
        }
        let placement = stored
            .map(|stored| placement_after(self, stored))
            .or_else(|| former_placement(self, view))
            .or_else(|| placer.place(self.slots(), self.spec.queues, self.spec.shards))
            .ok_or_else(|| Problem::too_few_shards(self.spec.shards, view.shards.len()))?;
        let config = self.config(placement);
        config.check().map_err(Problem::invalid)?;
        Ok(config)
    }

    fn first_on(config: &TopicConfig, shard: ShardNumber) -> bool {
        !config.placement.on(shard).is_empty()
    }

    fn declare(config: TopicConfig, replacing: Option<String>) -> DeclareTopic {
        DeclareTopic { config, replacing }
    }

    fn delete(name: String, owner: Option<String>) -> DeleteTopic {
        DeleteTopic { name, owner }
    }
}

/// The placement that a resource asks of a stored topic. It is the stored one if the counts agree.
fn placement_after(topic: &Topic, stored: &TopicConfig) -> Placement {
    let (slots, shards) = (topic.slots(), topic.spec.shards);
    if (stored.placement.slots(), stored.placement.0.len()) == (slots, shards.into()) {
        return stored.placement.clone();
    }
    let first = stored.placement.0[0].shard;
    let span = |rank| Span { shard: first + rank, slots: slots / shards + u16::from(rank < slots % shards) };
    Placement((0..shards).map(span).collect())
}

/// Where status says the queues were. A topic that is made again goes there, since clients still hold its route.
fn former_placement(topic: &Topic, view: &View) -> Option<Placement> {
    let spans = topic.status.as_ref()?.placement.iter().map(|part| {
        let shard = part.shard.try_into().ok().filter(|shard| view.numbers().contains(shard))?;
        Some(Span { shard, slots: part.slots.unwrap_or(part.queues).try_into().ok()? })
    });
    let config = topic.config(Placement(spans.collect::<Option<_>>()?));
    (config.check().is_ok() && placement_after(topic, &config) == config.placement).then_some(config.placement)
}

impl Managed for ConsumerGroup {
    const NOUN: &str = "group";
    type Config = GroupConfig;
    type Declare = DeclareGroup;
    type Delete = DeleteGroup;

    fn names<'a>(view: &View<'a>) -> Vec<&'a str> {
        view.groups.keys().copied().collect()
    }

    fn stored<'a>(view: &View<'a>, name: &str) -> Parts<'a, GroupConfig> {
        view.group(name).iter().map(|&(shard, group)| (shard, &group.config)).collect()
    }

    fn owner_of(config: &GroupConfig) -> Option<&str> {
        config.owner.as_deref()
    }

    fn wanted(&self, _: Option<&GroupConfig>, _: &View, _: &mut Placer) -> Result<GroupConfig, Problem> {
        let config = self.config();
        config.check().map_err(Problem::invalid)?;
        Ok(config)
    }

    fn declare(config: GroupConfig, replacing: Option<String>) -> DeclareGroup {
        DeclareGroup { config, replacing }
    }

    fn delete(name: String, owner: Option<String>) -> DeleteGroup {
        DeleteGroup { name, owner }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::fixtures::*, *};
    use crate::resources::time;

    fn steps(world: &World, topics: &[&Topic]) -> Vec<String> {
        steps_beside(&Unseen::default(), world, topics)
    }

    /// Each step in a word or two.
    fn steps_beside(unseen: &Unseen, world: &World, topics: &[&Topic]) -> Vec<String> {
        let observed = world.observed();
        let words = plan(topics, unseen, &View::new(&observed)).into_iter().map(|step| match step {
            Step::Nothing => "nothing".into(),
            Step::Wait(problem) => problem.reason.into(),
            Step::Delete(requests) => format!("delete on {}", requests.len()),
            Step::Declare(requests) => {
                let shards: Vec<_> = requests.iter().map(|(shard, _)| shard).collect();
                let replacing = requests[0].1.replacing.as_ref().map(|owner| format!(" replacing {owner}"));
                format!("declare {shards:?}{}", replacing.unwrap_or_default())
            }
        });
        words.collect()
    }

    fn elsewhere(topic: &Topic) -> Topic {
        let mut topic = topic.clone();
        topic.metadata.namespace = Some("other".into());
        topic
    }

    fn deleted(topic: &Topic, policy: DeletionPolicy) -> Topic {
        let mut topic = topic.clone();
        topic.metadata.deletion_timestamp = Some(time(0));
        topic.spec.deletion_policy = policy;
        topic
    }

    fn world_with(topic: &Topic) -> World {
        let mut world = World::new(2);
        world.declare(topic, &[(0, topic.spec.queues)]);
        world
    }

    #[test]
    fn a_new_topic_goes_first_to_the_shard_that_holds_it() {
        let (old, new) = (topic("old", 8), topic("new", 8));
        assert_eq!(steps(&world_with(&old), &[&old, &new]), ["nothing", "declare [1, 0]"]);
    }

    #[test]
    fn a_half_declared_topic_is_finished_where_it_was_begun() {
        let orders = topic("orders", 8);
        let mut world = world_with(&orders);
        world.reports[1].topics.clear();
        assert_eq!(steps(&world, &[&orders]), ["declare [1]"]);
        world.down = Some(0);
        assert_eq!(steps(&world, &[&orders]), ["ShardUnreachable"]);
    }

    #[test]
    fn slots_are_added_as_a_multiple_and_only_once_every_shard_can_store_them() {
        let with = |slots, queues| {
            let mut orders = topic("orders", queues);
            orders.spec.slots = Some(slots);
            orders
        };
        let mut world = world_with(&topic("orders", 8));
        assert_eq!(steps(&world, &[&with(256, 16)]), ["declare [0, 1]"]);
        assert_eq!(steps(&world, &[&with(100, 8)]), ["Mismatch"]);
        world.reports[1].feature_level = 1;
        assert_eq!(steps(&world, &[&with(256, 8)]), ["FeatureLevelTooLow"]);
    }

    #[test]
    fn a_name_has_one_owner() {
        let (first, second) = (topic("orders", 8), elsewhere(&topic("orders", 8)));
        assert_eq!(steps(&World::new(1), &[&first, &second]), ["declare [0]", "OwnedByAnother"]);
        assert_eq!(steps(&world_with(&second), &[&first, &second]), ["OwnedByAnother", "nothing"]);
    }

    #[test]
    fn an_orphan_is_reported_and_adopted_only_by_a_resource_that_fits() {
        let world = world_with(&elsewhere(&topic("orders", 8)));
        assert_eq!(orphans::<Topic>(&[], &Unseen::default(), &View::new(&world.observed())), ["orders"]);
        assert_eq!(steps(&world, &[&topic("orders", 4)]), ["Mismatch"]);
        assert_eq!(steps(&world, &[&topic("orders", 8)]), ["declare [0, 1] replacing other/orders"]);
    }

    #[test]
    fn data_goes_only_with_an_owner_that_asks_for_it_and_has_no_heir() {
        let orders = topic("orders", 8);
        let (mut world, doomed) = (world_with(&orders), deleted(&orders, DeletionPolicy::Delete));
        assert_eq!(steps(&world, &[&doomed]), ["delete on 2"]);
        assert_eq!(steps(&world, &[&deleted(&orders, DeletionPolicy::Retain)]), ["nothing"]);
        assert_eq!(steps(&world, &[&elsewhere(&doomed)]), ["nothing"]);
        assert_eq!(steps(&world, &[&deleted(&topic("orders", 4), DeletionPolicy::Delete)]), ["nothing"]);
        assert_eq!(steps(&world, &[&doomed, &elsewhere(&orders)]), ["nothing", "OwnedByAnother"]);
        world.down = Some(1);
        assert_eq!(steps(&world, &[&doomed]), ["ShardUnreachable"]);
    }

    #[test]
    fn what_is_out_of_sight_may_be_an_heir_or_the_owner() {
        let orders = topic("orders", 8);
        let (world, doomed) = (world_with(&orders), deleted(&orders, DeletionPolicy::Delete));
        let unlisted = |namespace| Unseen { namespaces: vec![namespace], ..Unseen::default() };
        let one = |owner: &str, name| Unseen { resources: [(owner.into(), name)].into(), ..Unseen::default() };
        for (unseen, expected) in [
            (unlisted("other"), "DeletionWaiting"),
            (one("other/heir", Some("orders")), "Pending"),
            (one("other/stranger", Some("ledger")), "delete on 2"),
            (one("other/unreadable", None), "delete on 2"),
        ] {
            assert_eq!(steps_beside(&unseen, &world, &[&doomed]), [expected]);
        }
        for unseen in [unlisted("shop"), unlisted("*"), one("shop/orders", None)] {
            assert_eq!(steps_beside(&unseen, &world, &[&elsewhere(&orders)]), ["OwnedByAnother"]);
            assert!(orphans::<Topic>(&[], &unseen, &View::new(&world.observed())).is_empty());
        }
    }
}
