//! Adds a cause and a remedy to what the YAML parser says about bad syntax.

use anyhow::anyhow;

/// Characters that pass for a space in text that was pasted from a page or typed with an input method.
const FALSE_SPACES: [char; 2] = ['\u{a0}', '\u{3000}'];

/// Adds nothing from `text` to the parser's words, since it may hold secrets.
pub fn explain(error: &serde_yaml::Error, text: &str) -> anyhow::Error {
    let words = error.to_string();
    let says = |phrase| words.contains(phrase);
    let number = error.location().map_or(1, |place| place.line());
    let line_at = |number: usize| number.checked_sub(1).and_then(|index| text.lines().nth(index)).unwrap_or_default();
    let line = line_at(number);
    // The parser may notice a missing space only on the next line.
    let false_space = [number.saturating_sub(1), number].into_iter().find(|&at| line_at(at).contains(FALSE_SPACES));
    let remedy = if says("more than one document") {
        return anyhow!("the file has several YAML documents; merge them into one, without ---");
    } else if says("duplicate entry") {
        "remove one of them, or put --- between two documents"
    } else if line.chars().take_while(|c| c.is_whitespace()).any(|c| c == '\t') {
        return anyhow!("line {number} is indented with a tab; indent with spaces");
    } else if line.starts_with("```") {
        return anyhow!("line {number} is a Markdown fence; remove it");
    } else if let Some(number) = false_space {
        &format!("line {number} holds a no-break or full-width space, so type a plain one in its place")
    } else if says("alias") || says("anchor") {
        "put a value that begins with * or & in quotes"
    } else if says("escape") || says("hexdecimal") {
        "put a value that holds a backslash in single quotes"
    } else if says("quoted scalar") {
        "close the quote"
    } else if says("flow") {
        "close each [ and {, put commas between the entries, and put a value with punctuation in quotes"
    } else if says("cannot start any token") || says("tag") {
        "put a value that begins with punctuation in quotes"
    } else if says("control characters") {
        "remove the control character"
    } else {
        "line up the fields of an entry, put a colon and a space after each name, \
         and put a value with punctuation in quotes"
    };
    anyhow!("not valid YAML: {words}; {remedy}")
}
