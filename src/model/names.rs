//! Which names are allowed, and the names of the topics that the broker makes for itself.

use super::{Refusal, limits};

const RETRY_PREFIX: &str = "%RETRY%";
const DEAD_LETTER_PREFIX: &str = "%DLQ%";
/// Holds delayed messages until they are due.
pub const DELAY_TOPIC: &str = "%DELAY%";

pub fn retry_topic(group: &str) -> String {
    format!("{RETRY_PREFIX}{group}")
}

pub fn dead_letter_topic(group: &str) -> String {
    format!("{DEAD_LETTER_PREFIX}{group}")
}

/// The group whose retry topic this is.
pub fn retry_group(topic: &str) -> Option<&str> {
    topic.strip_prefix(RETRY_PREFIX)
}

/// The group whose dead-letter topic this is.
pub fn dead_letter_group(topic: &str) -> Option<&str> {
    topic.strip_prefix(DEAD_LETTER_PREFIX)
}

/// Whether the broker makes this topic itself, with one queue on every shard.
pub fn is_system_topic(topic: &str) -> bool {
    topic.starts_with('%')
}

/// Checks the name of a topic that a user declares.
pub fn check_topic(name: &str) -> Result<(), Refusal> {
    check("topic", name, limits::TOPIC_NAME_BYTES)
}

pub fn check_group(name: &str) -> Result<(), Refusal> {
    check("group", name, limits::GROUP_NAME_BYTES)
}

pub fn check_member(name: &str) -> Result<(), Refusal> {
    let longest = limits::MEMBER_NAME_BYTES;
    if name.is_empty() || name.len() > longest || name.contains(char::is_control) {
        return Err(Refusal::invalid(format!(
            "{} is not a member name; use 1 to {longest} bytes without control characters",
            quoted(name)
        )));
    }
    Ok(())
}

/// Whether `text` has only letters, digits and `_-.%|`.
pub fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.%|".contains(&byte))
}

fn check(kind: &str, name: &str, longest: usize) -> Result<(), Refusal> {
    if name.is_empty() || name.len() > longest || name.starts_with(['%', '.']) || !is_plain(name) {
        return Err(Refusal::invalid(format!(
            "{} is not a {kind} name; use 1 to {longest} letters, digits or _-.%| and begin with neither % nor .",
            quoted(name)
        )));
    }
    Ok(())
}

/// A user's text, shortened and escaped so that it stays one harmless phrase in a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(200)])
}

/// A user's text with its control characters escaped, so that it cannot drive a terminal or forge a line.
pub fn printable(text: &str) -> impl std::fmt::Display {
    use std::fmt::Write;
    std::fmt::from_fn(move |out| {
        text.chars()
            .try_for_each(|c| if c.is_control() { write!(out, "{}", c.escape_default()) } else { out.write_char(c) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_could_mislead_are_refused() {
        for name in ["", "../x", "a/b", "a b", "a\n", "%DLQ%x", ".", "é", &"x".repeat(128)] {
            assert!(check_topic(name).is_err(), "{name:?}");
        }
        for name in ["orders", "Orders_V2", "ns%orders", "a.b-c"] {
            assert_eq!(check_topic(name), Ok(()));
        }
    }
}
