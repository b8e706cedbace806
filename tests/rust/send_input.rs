//! What `orderly send` makes of its input.

use serde_json::Value;

use crate::harness::*;

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[track_caller]
fn assert_refused(ran: &Ran, parts: &[&str]) {
    assert!(ran.code == Some(1) && parts.iter().all(|part| ran.stderr.contains(part)), "{parts:?}: {ran:?}");
}

#[tokio::test]
async fn joined_windows_files_give_clean_keys_and_bodies_in_every_mode() {
    let shard = Shard::lone(1, group()).await;
    for (mode, line) in
        [("--key k", "订单"), ("--key-separator :", "k:订单"), ("--json", r#"{"key": "k", "body": "订单"}"#)]
    {
        let joined = format!("\u{feff}{line}\r\n\u{feff}{line}\r\n\u{1a}");
        for input in [utf16(&joined), joined.into()] {
            let ran = shard.orderly_fed(&format!("send orders {mode}"), &input).await;
            assert_eq!(ran.stdout, "stored 2 messages\n", "{ran:?}");
        }
        assert_refused(&shard.orderly_fed(&format!("send orders {mode}"), &utf16(line)).await, &["line 1", "UTF-8"]);
    }
    assert_eq!(shard.stored(0).await, ["订单"; 12]);
    assert_eq!(shard.orderly("query orders --key k --output json").await.lines().count(), 12);
}

#[tokio::test]
async fn an_unclear_line_is_refused_unless_it_is_sent_raw() {
    let shard = Shard::lone(1, group()).await;
    let lines = [("a\rb\r", "CR"), ("a\u{feff}b", "byte order mark"), ("a\0b", "NUL")];
    for (line, cause) in lines {
        let input = format!("{line}\n");
        assert_refused(&shard.orderly_fed("send orders", input.as_bytes()).await, &["line 1", cause, "--raw"]);
        shard.orderly_fed("send orders --raw", input.as_bytes()).await;
    }
    let ran = shard.orderly_fed("send orders --json", b"{\"body\": \"a\"}\r{\"body\": \"b\"}\r").await;
    assert_refused(&ran, &["line 1", "CR without an LF"]);
    assert_eq!(shard.stored(0).await, lines.map(|(line, _)| line));
}

#[tokio::test]
async fn blank_lines_are_left_out_and_counted() {
    let shard = Shard::lone(1, group()).await;
    let ran = shard.orderly_fed("send orders", b"\n one \n \t\r\ntwo\n").await;
    assert_eq!((&*ran.stdout, &*ran.stderr), ("stored 2 messages\n", "left out 2 blank lines\n"));
    assert_eq!(shard.stored(0).await, [" one ", "two"]);
}

#[tokio::test]
async fn an_empty_body_stops_the_command_at_its_line() {
    let shard = Shard::lone(1, group()).await;
    for (mode, good, empty) in [
        ("--key-separator :", "k:one", "k:"),
        ("--json", r#"{"body": "one"}"#, r#"{"body": ""}"#),
        ("--json", r#"{"body": "one"}"#, r#"{"bodyBase64": ""}"#),
    ] {
        let input = format!("{good}\n\n{empty}\n{good}\n");
        let ran = shard.orderly_fed(&format!("send orders {mode}"), input.as_bytes()).await;
        assert_refused(&ran, &["after storing 1 message", "line 3: the body is empty"]);
    }
    for line in ["send orders ", "send orders --file /dev/null"] {
        assert_refused(&shard.orderly_fed(line, b"").await, &["the body is empty"]);
    }
    assert_eq!(shard.stored(0).await, ["one"; 3]);
}

#[tokio::test]
async fn a_json_field_that_cannot_be_honoured_is_refused() {
    let shard = Shard::lone(1, group()).await;
    for name in ["id", "queue", "topic", "offset", "storedAt", "state", "Key", "tags"] {
        let input = format!(r#"{{"body": "one", "{name}": 0}}"#);
        assert_refused(&shard.orderly_fed("send orders --json", input.as_bytes()).await, &["line 1", name]);
    }
    assert!(shard.stored(0).await.is_empty());
}

#[tokio::test]
async fn a_consumed_message_is_sent_again_as_a_new_one_and_the_command_says_so() {
    let shard = Shard::lone(1, group()).await;
    shard.orderly("send orders one --key k").await;
    let consume = async || shard.orderly("consume orders --group billing --count 1 --output json").await;
    let original = consume().await;
    let ran = shard.orderly_fed("send orders --json", original.as_bytes()).await;
    assert!(ran.code == Some(0) && ran.stderr.contains("without the original id, queue"), "{ran:?}");
    let [original, copy] = [original, consume().await].map(|line| serde_json::from_str::<Value>(&line).unwrap());
    assert!(copy["key"] == "k" && copy["body"] == "one" && copy["id"] != original["id"], "{copy}");
}
