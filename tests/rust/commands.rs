//! The commands that send, consume and inspect messages.

use std::process::Stdio;

use orderlymq::{
    client::{Failure, Message},
    model::{GroupConfig, Ordering, TopicConfig},
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::harness::*;

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn start(shard: &Shard, line: &str, stdout: impl Into<Stdio>) -> Child {
    let mut command = Command::new(binary());
    command.args(line.split(' ')).env("ORDERLY_SERVER", shard.addresses()).kill_on_drop(true);
    command.stdout(stdout).spawn().unwrap()
}

#[tokio::test]
async fn lines_read_the_same_with_crlf_and_a_byte_order_mark() {
    let shard = Shard::lone(1, group()).await;
    for input in ["k:one\nk:t:wo\n", "\u{feff}k:one\r\n\r\n  \r\nk:t:wo"] {
        let sent = shard.orderly_fed("send orders --key-separator :", input.as_bytes()).await;
        assert_eq!(sent.stdout, "stored 2 messages\n", "{sent:?}");
        let got = objects(&shard.orderly("consume orders --group billing --count 2 --output json").await);
        let got: Vec<_> = got.iter().map(|record| json!([record["key"], record["body"]])).collect();
        assert_eq!(got, [json!(["k", "one"]), json!(["k", "t:wo"])]);
    }
}

#[tokio::test]
async fn a_bad_line_is_named_and_nothing_after_it_is_sent() {
    let shard = Shard::lone(1, group()).await;
    let ran = shard
        .orderly_fed("send orders --json", b"{\"body\":\"one\"}\n{\"bdoy\":\"two\"}\n{\"body\":\"three\"}\n")
        .await;
    assert!(ran.code == Some(1) && ran.stderr.contains("line 2") && ran.stderr.contains("bdoy"), "{ran:?}");
    assert!(!ran.stderr.contains("line 1"), "{ran:?}");
    assert_eq!(shard.stored(0).await, ["one"]);
}

#[tokio::test]
async fn consume_takes_exactly_its_count_and_leaves_the_rest_untouched() {
    let shard = Shard::lone(4, group()).await;
    let mut bodies: Vec<_> = ["d", "e", "f", "g"].iter().flat_map(|key| numbered(key, 0..10)).collect();
    send_all(&shard.producer().await, &bodies).await;
    let first = shard.orderly("consume orders --group billing --count 7").await;
    assert_eq!(first.lines().count(), 7);
    let both = first + &shard.orderly("consume orders --group billing --count 33").await;
    let mut lines: Vec<_> = both.lines().collect();
    lines.sort_by_key(|line| &line[..1]);
    bodies.sort();
    assert_eq!(lines, bodies);
    assert_eq!(shard.orderly("consume orders --group billing --until-idle 200ms").await, "");
    assert_eq!(shard.group().await.totals.failed_attempts, 0);
}

#[tokio::test]
async fn a_message_that_consume_could_not_write_whole_comes_again_at_no_cost() {
    let shard = Shard::lone(1, group()).await;
    let (producer, more_than_a_pipe_holds) = (shard.producer().await, "x".repeat(2 << 20));
    for body in ["first", &more_than_a_pipe_holds] {
        producer.send(Message::new(body.to_owned())).await.unwrap();
    }
    for reader_leaves in [false, true] {
        let mut child = start(&shard, "consume orders --group billing", Stdio::piped());
        let mut pipe = child.stdout.take().unwrap();
        soon("the long line to begin", pipe.read_exact(&mut [0; 10])).await.unwrap();
        if reader_leaves {
            drop(pipe);
        } else {
            kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
        }
        assert!(soon("consume to end", child.wait()).await.unwrap().success());
        assert_eq!(shard.progress().await, 1);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut child = start(&shard, "consume orders --group billing --count 1", file.reopen().unwrap());
    assert!(soon("consume to end", child.wait()).await.unwrap().success());
    assert!(std::fs::read_to_string(file).unwrap() == more_than_a_pipe_holds + "\n");
    assert_eq!((shard.progress().await, shard.group().await.totals.failed_attempts), (2, 0));
}

#[tokio::test]
async fn a_command_does_all_its_work_though_nobody_reads_its_output() {
    let shard = Shard::lone(1, group()).await;
    shard.admin().declare_topic(TopicConfig::new("other", 1)).await.unwrap();
    for line in ["send orders body", "delete group billing --force", "delete topic other orders --force"] {
        let (_, unread) = std::io::pipe().unwrap();
        assert!(soon(line, start(&shard, line, unread).wait()).await.unwrap().success(), "{line}");
    }
    assert!(shard.report().await.topics.is_empty());
}

#[tokio::test]
async fn what_query_prints_send_takes_back() {
    let shard = Shard::lone(4, group()).await;
    shard.admin().declare_topic(TopicConfig::new("copy", 1)).await.unwrap();
    shard.orderly_fed("send orders --raw --key k --tag pay --property shop=eu", b"\xff\x00binary\n").await;
    shard.orderly("send orders other --key j").await;
    let found = shard.orderly("query orders --key k --since 1h --output json").await;
    shard.orderly_fed("send copy --json", found.as_bytes()).await;
    for lines in [&found, &shard.orderly("query copy --output json").await] {
        let [record] = &objects(lines)[..] else { panic!("{lines}") };
        let parts = ["key", "tag", "properties", "bodyBase64"].map(|name| &record[name]);
        assert_eq!(json!(parts), json!(["k", "pay", {"shop": "eu"}, "/wBiaW5hcnk="]));
    }
    let id = objects(&found)[0]["id"].as_str().unwrap().to_owned();
    assert!(shard.orderly(&format!("query orders --id {id}")).await.contains("billing=Waiting"));
    assert_eq!(shard.orderly("query orders --until 1h").await, "");
}

#[tokio::test]
async fn dead_letters_are_listed_harmlessly_and_resolved_by_key_or_all() {
    let shard = Shard::lone(1, group()).await;
    let mut a = shard.puppet("a").await;
    send_all(&shard.producer().await, ["j1", "k1", "j2", "k2"]).await;
    for body in ["j1", "k1"] {
        a.expect(body).await.end(Err(Failure::give_up("bad\n\u{1b}[2Jinput")));
    }
    until("dead letters", async || shard.dead_letters().await.len() == 2).await;
    let listing = shard.orderly("dlq list billing").await;
    assert!(listing.lines().count() == 3 && listing.contains(r"bad\n\u{1b}[2Jinput"), "{listing}");
    assert_eq!(shard.orderly_fed("dlq discard billing", b"").await.code, Some(2));
    assert_eq!(shard.orderly("dlq discard billing --key=k").await, "1 dead letter discarded\n");
    a.finish(["k2"]).await;
    assert_eq!(shard.orderly("dlq redrive billing --all").await, "1 dead letter redriven\n");
    a.finish(["j1", "j2"]).await;
}

#[tokio::test]
async fn a_group_is_reset_to_either_end_a_time_or_an_offset() {
    let shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, numbered("k", 0..5)).await;
    for (to, offset) in [("latest", 5), ("earliest", 0), ("offset 3 --topic orders --queue 0", 3), ("time 1h", 0)] {
        shard.orderly(&format!("group reset billing --to-{to}")).await;
        assert_eq!(shard.progress().await, offset);
    }
}

#[tokio::test]
async fn a_time_with_an_offset_means_that_instant_in_every_flag() {
    let shard = Shard::lone(1, group()).await;
    send_all(&shard.producer().await, ["k1", "k2"]).await;
    // Read as UTC, each of these would fall on the other side of the messages.
    let [before, after] = [(-1, 8), (1, -8)].map(|(hours, zone)| {
        let time = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(hours);
        format!("{:.3}", time.display_with_offset(jiff::tz::offset(zone)))
    });
    for (time, earlier) in [(after, 2), (before, 0)] {
        shard.orderly(&format!("group reset billing --to-time {time}")).await;
        assert_eq!(shard.progress().await, earlier);
        for (flag, expected) in [("until", earlier), ("since", 2 - earlier)] {
            let found = shard.orderly(&format!("query orders --{flag} {time} --output json")).await;
            assert_eq!(found.lines().count() as u64, expected, "--{flag} {time}");
        }
    }
    let ran = shard.orderly_fed("group reset billing --to-time 2027-01-04T10:00[Asia/Shanghai]", b"").await;
    assert!(ran.code == Some(2) && ran.stderr.contains("no offset") && ran.stderr.contains("+08:00"), "{ran:?}");
}

#[tokio::test]
async fn exit_codes_tell_a_missing_topic_from_a_missing_broker() {
    let mut shard = Shard::lone(1, group()).await;
    assert_eq!(shard.orderly_fed("send odrers body", b"").await.code, Some(4));
    shard.kill(0);
    assert_eq!(shard.orderly_fed("send orders body", b"").await.code, Some(3));
}

#[tokio::test]
async fn bench_counts_every_message_over_both_kinds_of_request() {
    let shard = Shard::lone(1, group()).await;
    let stock = format!("--stock {}", shard.address(0));
    let runs = [
        "backlog --key-order --consumers 3",
        "live --rate 5000",
        &format!("backlog --batch 7 {stock}"),
        &format!("live {stock}"),
    ];
    for (n, run) in runs.iter().enumerate() {
        let line = format!("bench {run} --topic t{n} --group g{n} --queues 4 --keys 100 --messages 1000 --output json");
        let figures = objects(&shard.orderly(&line).await);
        let counts: Vec<_> = figures.iter().map(|figures| json!([figures["work"], figures["messages"]])).collect();
        assert_eq!(counts, [json!(["send", 1000]), json!(["consume", 1000])]);
    }
}

#[tokio::test]
async fn bench_can_have_the_broker_delay_its_messages() {
    let shard = Shard::lone(4, GroupConfig { ordering: Ordering::None, ..group() }).await;
    let run = format!("send --topic {TOPIC} --messages 100 --delay 1h --stock {}", shard.address(0));
    assert_eq!(objects(&shard.orderly(&format!("bench {run} --output json")).await)[0]["messages"], 100);
    assert!(shard.group().await.queues.iter().all(|queue| queue.lag == 0));
}

#[tokio::test]
async fn the_demo_finds_every_order_in_order() {
    let ran = run("demo --orders 1000", "unused", b"").await;
    assert!(ran.code == Some(0) && ran.stdout.contains("1000 of 1000 orders"), "{ran:?}");
}

#[tokio::test]
async fn a_group_with_more_queues_than_one_turn_takes_is_served_and_reset_whole() {
    let (shard, topics) = (Shard::lone(1, group()).await, numbered("wide", 0..9));
    for topic in &topics {
        shard.admin().declare_topic(TopicConfig::new(topic, 1024)).await.unwrap();
        shard.orderly_fed(&format!("send {topic}"), topic.as_bytes()).await;
    }
    shard.admin().declare_group(GroupConfig::new("wide", &topics)).await.unwrap();
    let (handled, mut bodies) = tokio::sync::mpsc::unbounded_channel();
    let consumer =
        topics.iter().fold(shard.client("ann").consumer("wide"), |consumer, topic| consumer.subscribe(topic));
    let handler = move |delivery| {
        handled.send(text(&delivery).to_owned()).unwrap();
        std::future::ready(Ok(()))
    };
    let consumer = consumer.start(handler).await.unwrap();
    let mut one_of_each = async || {
        let mut missing = topics.clone();
        while !missing.is_empty() {
            let body = soon("a message of each topic", bodies.recv()).await.unwrap();
            missing.retain(|topic| *topic != body);
        }
    };
    one_of_each().await;
    assert_eq!(shard.orderly("group reset wide --to-earliest").await.lines().count(), 1 + 9 * 1024);
    one_of_each().await;
    consumer.shutdown().await.unwrap();
}
