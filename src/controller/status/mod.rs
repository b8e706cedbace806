//! Derives status from the reports: is it flowing, who holds what, what is stuck, and what to type next.

mod group;
mod problem;
#[cfg(test)]
mod tests;
mod text;
mod topic;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
pub use problem::Problem;

use super::View;
use crate::{
    model::Millis,
    resources::{CommonStatus, Kind, time},
};

pub struct Context<'a> {
    pub now: Millis,
    /// What a user types to run `orderly` against these brokers, with `{}` for the arguments.
    pub command: &'a str,
}

impl Context<'_> {
    fn orderly(&self, arguments: String) -> String {
        self.command.replacen("{}", &arguments, 1)
    }
}

pub trait Describe: Kind {
    /// The status that the resource should have, given what keeps its spec from taking effect.
    fn describe(&self, problem: Option<Problem>, view: &View, context: &Context) -> Self::Status;
}

/// Builds a [`CommonStatus`] that differs from the resource's present one only where something has changed.
struct Conditions<'a> {
    before: Option<&'a CommonStatus>,
    common: CommonStatus,
    now: Millis,
}

impl<'a> Conditions<'a> {
    /// Sets `Ready`, and `Stalled` if only the user can make it so. Flux gives up waiting on the latter.
    fn new(resource: &'a impl Kind, problem: Option<&Problem>, context: &Context) -> Self {
        let before = resource.common();
        let common = CommonStatus {
            observed_generation: resource.meta().generation,
            conditions: Vec::new(),
            ..before.cloned().unwrap_or_default()
        };
        let mut conditions = Self { before, common, now: context.now };
        match problem {
            None => conditions.set("Ready", "True", "Declared", "The brokers have this spec.".into()),
            Some(problem) => {
                conditions.set("Ready", problem.ready, problem.reason, problem.message.clone());
                if problem.stalled {
                    conditions.raise("Stalled", problem.reason, problem.message.clone());
                }
            }
        }
        conditions
    }

    fn set(&mut self, name: &str, status: &str, reason: &str, message: String) {
        let same = self.before.and_then(|before| before.condition(name)).filter(|before| before.status == status);
        self.common.conditions.push(Condition {
            type_: name.into(),
            status: status.into(),
            reason: reason.into(),
            message,
            observed_generation: self.common.observed_generation,
            last_transition_time: same.map_or_else(|| time(self.now), |same| same.last_transition_time.clone()),
        });
    }

    /// Adds a condition that is listed only while it holds.
    fn raise(&mut self, name: &str, reason: &str, message: String) {
        self.set(name, "True", reason, message);
    }

    /// Records when the brokers made it, and flags a second making until the spec next changes.
    fn finish(mut self, created_at: Option<Millis>, lost: &str) -> CommonStatus {
        let created = created_at.map(time).or(self.common.created_time.clone());
        let flagged = self.before.and_then(|before| before.holding("Recreated"));
        if self.common.created_time.as_ref().is_some_and(|known| Some(known) < created.as_ref())
            || flagged.is_some_and(|flag| flag.observed_generation == self.common.observed_generation)
        {
            let message = format!(
                "It was missing on the brokers and has been made again, without {lost}. \
                 Restore the volumes if they are needed. Any change to the spec clears this."
            );
            self.raise("Recreated", "MissingOnBroker", message);
        }
        CommonStatus { created_time: created, ..self.common }
    }
}
