//! Builds the CEL rules of the schemas. The API server and `orderly apply` evaluate the same ones.

use serde_json::{Value, json};

use super::Duration;
use crate::model::Millis;

pub fn rule(rule: impl AsRef<str>, message: impl AsRef<str>) -> Value {
    json!({ "rule": rule.as_ref(), "message": message.as_ref() })
}

pub fn between(least: usize, most: usize) -> Value {
    rule(format!("self >= {least} && self <= {most}"), format!("must be between {least} and {most}"))
}

/// A setting that decides which queue a key goes to.
pub fn fixed_for_order() -> Value {
    rule(
        "self == oldSelf",
        "cannot be changed, because keys would move to other queues and lose their order; \
         create a new Topic and move producers to it once this one is consumed",
    )
}

/// Keeps `spec.<field>`, which defaults to the resource's name, from changing.
pub fn fixed_name(field: &str) -> Value {
    let name = |root| format!("(has({root}.spec.{field}) ? {root}.spec.{field} : {root}.metadata.name)");
    rule(
        format!("{} == {}", name("self"), name("oldSelf")),
        format!("spec.{field} cannot be changed; create another resource for the new name"),
    )
}

/// Lets the resource's name stand in for `spec.<field>` only if it is short enough.
pub fn short_default_name(field: &str, longest: usize) -> Value {
    rule(
        format!("has(self.spec.{field}) || size(self.metadata.name) <= {longest}"),
        format!("a name of more than {longest} characters needs a shorter spec.{field}"),
    )
}

pub fn name() -> Value {
    rule(
        "self.matches('^[A-Za-z0-9_|-][A-Za-z0-9_|.%-]*$')",
        "use letters, digits or _-.%| and begin with neither % nor .",
    )
}

/// A duration that CEL can compare, which rules out days.
pub fn duration_between(least: Millis, most: Millis) -> Value {
    let (least, most) = (Duration::from_millis(least), Duration::from_millis(most));
    rule(
        format!(
            "{} && duration(self) >= duration('{least}') && duration(self) <= duration('{most}')",
            comparable("self")
        ),
        format!("must be a duration between {least} and {most}, in whole ms, s, m or h"),
    )
}

pub fn comparable(duration: &str) -> String {
    format!("{duration}.matches('^([0-9]{{1,6}}(ms|s|m|h))+$')")
}
