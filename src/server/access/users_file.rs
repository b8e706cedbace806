//! Reads the users file, and explains its mistakes.
//!
//! No message quotes the file. After a slip of punctuation, a secret can stand wherever a name or a value should.

use std::collections::HashMap;

use anyhow::{anyhow, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_path_to_error::Segment;

use super::{User, Users};
use crate::resources::{syntax, text};

const FIELDS: [&str; 8] = ["users", "accessKey", "secretKey", "admin", "send", "consume", "groups", "topics"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UsersFile {
    users: Vec<User>,
}

pub fn parse(files: &[Vec<u8>]) -> anyhow::Result<Users> {
    let text = text::decode(&files[0])?;
    // This pass accepts any content, so its errors are about syntax alone, in fixed phrases that quote nothing.
    serde_yaml::from_str::<IgnoredAny>(&text).map_err(|error| syntax::explain(&error, &text))?;
    let file: UsersFile =
        serde_path_to_error::deserialize(serde_yaml::Deserializer::from_str(&text)).map_err(explain_content)?;
    let mut numbers = HashMap::new();
    for (number, user) in (1..).zip(&file.users) {
        for (field, value) in [("accessKey", &user.access_key), ("secretKey", &user.secret_key)] {
            ensure!(
                !value.is_empty(),
                "the {field} of user {number} is empty; give it a value, in quotes if it begins with #, ! or &"
            );
        }
        if let Some(first) = numbers.insert(&user.access_key, number) {
            bail!("users {first} and {number} have the same accessKey; merge them, or give each its own");
        }
    }
    Ok(file.users.into_iter().map(|user| (user.access_key.clone(), user.into())).collect())
}

/// The parser's words quote the content here, so they only choose among messages of our own.
fn explain_content(error: serde_path_to_error::Error<serde_yaml::Error>) -> anyhow::Error {
    // The path ends early at an unknown field, whose name is the file's own text.
    let (mut subject, mut field, mut is_entry) = ("the file".to_owned(), "", false);
    for segment in error.path() {
        match segment {
            Segment::Map { key } if fields_of(field).contains(&key.as_str()) => {
                subject = if field.is_empty() { key.clone() } else { format!("{key} of {subject}") };
                (field, is_entry) = (key, false);
            }
            Segment::Seq { index } => {
                let number = index + 1;
                subject =
                    if field == "users" { format!("user {number}") } else { format!("entry {number} in {subject}") };
                is_entry = true;
            }
            _ => break,
        }
    }
    let words = error.inner().to_string();
    // The parser puts the path and a colon before the cause, unless the mistake is at the top.
    let cause = words.split_once(": ").filter(|_| !field.is_empty()).map_or(words.as_str(), |(_, cause)| cause);
    let named = |fault| FIELDS.into_iter().find(|name| cause.starts_with(&format!("{fault} field `{name}`")));
    let form = form_of(field, is_entry);
    let explanation = if let Some(name) = named("missing") {
        format!("{subject} lacks the field {name}; add it, as {}", form_of(name, false))
    } else if let Some(name) = named("duplicate") {
        format!("{subject} has the field {name} twice; remove one, or begin a new entry with a dash")
    } else if cause.starts_with("unknown field") {
        let known = fields_of(field).join(", ");
        format!(
            "{subject} has an unknown field; check its spelling, indentation and the space after its colon. \
             The fields here are: {known}"
        )
    } else {
        format!("{subject} has the wrong kind of value; write it as {form}")
    };
    match error.inner().location() {
        Some(place) => anyhow!("line {}, column {}: {explanation}", place.line(), place.column()),
        None => anyhow!(explanation),
    }
}

/// The fields of an entry in the list `field`, or of the file itself if `field` is empty.
fn fields_of(field: &str) -> &'static [&'static str] {
    match field {
        "" => &["users"],
        "users" => &["accessKey", "secretKey", "admin", "send", "consume"],
        "consume" => &["groups", "topics"],
        _ => &[],
    }
}

/// How to write `field`, or one entry of it.
fn form_of(field: &str, is_entry: bool) -> &'static str {
    match (field, is_entry) {
        ("", _) => "users: [{accessKey: NAME, secretKey: SECRET}]",
        ("users", false) => "a list with a dash before each user, such as - {accessKey: NAME, secretKey: SECRET}",
        ("users", true) => "{accessKey: NAME, secretKey: SECRET}, with a space after each colon",
        ("admin", _) => "true or false, without quotes",
        ("consume", false) => "a list such as [{groups: [billing], topics: [orders]}]",
        ("consume", true) => "{groups: [billing], topics: [orders]}",
        ("send" | "groups" | "topics", false) => r#"a list of names such as [orders, "audit-*"]"#,
        _ => "text, in quotes if it holds punctuation",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USER: &str = "users:\n- accessKey: shop\n  secretKey: hunter2\n";

    #[test]
    fn each_mistake_is_named_with_its_place_and_remedy_and_no_secret() {
        let after_user = |line: &str| format!("{USER}{line}\n");
        let with_secret = |secret| USER.replace("hunter2", secret);
        for (text, expected) in [
            (String::new(), &["the file lacks the field users"][..]),
            ("hunter2".into(), &["the file has the wrong kind", "users: ["]),
            (USER.replace("users:\n", ""), &["line 1", "the file has the wrong kind"]),
            (USER.replace("users", "user"), &["line 1", "the file has an unknown field", "are: users"]),
            (USER.replace('-', " "), &["line 2", "users has the wrong kind", "dash"]),
            (USER.replace("secretKey", "secret_key"), &["line 3", "user 1 has an unknown field", "secretKey"]),
            ("users: [{accessKey: a, secretKey:hunter2}]".into(), &["user 1 has an unknown field", "space"]),
            ("users: [{accessKey: a, secretKey: x,hunter2}]".into(), &["column 37", "unknown field"]),
            (after_user("- accessKey: b"), &["line 4", "user 2 lacks the field secretKey"]),
            (after_user("- b:hunter2"), &["line 4", "user 2 has the wrong kind"]),
            (after_user("  secretKey: hunter2"), &["user 1 has the field secretKey twice"]),
            (after_user("  admin: hunter2"), &["line 4", "admin of user 1", "true or false"]),
            (after_user("  send: hunter2"), &["line 4", "send of user 1", "a list of names"]),
            (after_user("  send: [{hunter2: a}]"), &["line 4", "entry 1 in send of user 1", "as text"]),
            (after_user("  consume: [hunter2]"), &["line 4", "entry 1 in consume of user 1", "{groups"]),
            (after_user("  consume: [{groups: [a]}]"), &["line 4", "lacks the field topics"]),
            (after_user("  consume: [{group: [a]}]"), &["line 4", "unknown field", "are: groups, topics"]),
            (after_user("  send: [*]"), &["line 4", "begins with *"]),
            (after_user("  send: [a"), &["line 4", "close each ["]),
            (after_user("\tadmin: true"), &["line 4", "tab"]),
            (after_user("    admin: true"), &["line 4", "line up"]),
            (after_user("---\nusers: []"), &["several YAML documents"]),
            (after_user("- {accessKey: shop, secretKey: b}"), &["users 1 and 2 have the same accessKey"]),
            (with_secret("#hunter2"), &["secretKey of user 1 is empty", "quotes"]),
            (with_secret("*hunter2"), &["line 3", "begins with *"]),
            (with_secret("@hunter2"), &["line 3", "begins with punctuation"]),
            (with_secret("\"hunter2"), &["line 3", "close the quote"]),
            (with_secret(r#""\hunter2""#), &["line 3", "single quotes"]),
            (with_secret("{hunter2}"), &["line 3", "secretKey of user 1", "in quotes"]),
        ] {
            let error = format!("{:#}", parse(&[text.clone().into()]).err().expect(&text));
            assert!(expected.iter().all(|part| error.contains(part)) && !error.contains("hunter"), "{text}\n{error}");
        }
    }

    #[test]
    fn a_file_that_powershell_wrote_gives_the_same_users() {
        let text = format!("\u{feff}{}", USER.replace('\n', "\r\n"));
        let users = parse(&[text.encode_utf16().flat_map(u16::to_le_bytes).collect()]).unwrap();
        assert_eq!(users["shop"].secret_key, "hunter2");
    }
}
