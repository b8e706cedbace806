//! Keys, names and errors come from clients. In status they stay short, harmless text.

use std::fmt::{Display, Write};

use crate::model::names::printable;

const SHOWN_BYTES: usize = 256;
const LISTED: usize = 5;

pub fn shown(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(SHOWN_BYTES)];
    format!("{}{}", printable(kept), if kept.len() < text.len() { "..." } else { "" })
}

/// The first few items, and a count of the rest.
pub fn list(items: impl ExactSizeIterator<Item = impl Display>) -> String {
    let rest = items.len().saturating_sub(LISTED);
    let listed = items.take(LISTED).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if rest > 0 { format!("{listed} and {rest} more") } else { listed }
}

/// `text` as one word of a shell command, whatever it holds.
pub fn shell_word(text: &str) -> String {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/@%".contains(&byte)) {
        return text.into();
    }
    if !text.contains(char::is_control) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let mut word = String::from("$'");
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() {
            word.push(byte.into())
        } else {
            write!(word, "\\{byte:03o}").expect("a String grows")
        }
    }
    word + "'"
}
