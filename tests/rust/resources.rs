//! Topics and groups from manifests, without Kubernetes: `serve`, `apply`, `get`, `describe` and `delete`.

use std::process::Stdio;

use orderlymq::client::{Client, Consumer, Failure, Producer};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use crate::harness::*;

const EXAMPLES: &str = "manifests/examples";

fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!("---\napiVersion: orderlymq.io/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {spec}\n")
}

/// `orderly serve` on free ports.
struct Served {
    process: Child,
    address: String,
    metrics: String,
}

impl Served {
    async fn start(data: &std::path::Path, manifests: &[&str]) -> Self {
        let mut command = Command::new(binary());
        command.args(["serve", "--log-format=json", "--data"]).arg(data);
        command.args(["remoting", "grpc", "http", "metrics"].map(|port| format!("--{port}-port=0")));
        command.args(manifests.iter().map(|path| format!("--manifests={path}")));
        let mut process = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        let listening = eventually("serve to listen", async || {
            let line = log.next_line().await.unwrap().expect("serve ended");
            serde_json::from_str::<Value>(&line).ok().filter(|line| line["message"] == "listening")
        });
        let listening = listening.await;
        tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
        let [address, metrics] = ["remoting", "metrics"].map(|port| listening[port].as_str().unwrap().into());
        Self { process, address, metrics }
    }

    async fn orderly(&self, line: &str, input: &str) -> Result<String, String> {
        let ran = run(line, &self.address, input.as_bytes()).await;
        if ran.code == Some(0) { Ok(ran.stdout) } else { Err(ran.stderr) }
    }

    async fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.orderly(&format!("get {what} -o json"), "").await.unwrap()).unwrap()
    }

    /// A producer, and a consumer in the group `shipping` that gives every message up for `reason`.
    async fn with_every_message_refused(&self, reason: &'static str) -> (Producer, Consumer) {
        let client = Client::new(&self.address).with_timeout(PATIENCE);
        let refuse = move |_| async move { Err(Failure::give_up(reason)) };
        let consumer = client.consumer("shipping").subscribe(TOPIC).start(refuse).await.unwrap();
        (client.producer(TOPIC).start().await.unwrap(), consumer)
    }

    async fn metrics(&self) -> String {
        let (mut stream, mut page) = (TcpStream::connect(&self.metrics).await.unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        stream.read_to_string(&mut page).await.unwrap();
        page
    }
}

#[tokio::test]
async fn serve_has_applied_its_manifests_when_it_answers() {
    let data = tempfile::tempdir().unwrap();
    let many = data.path().join("many.yaml");
    let topics = (0..300).map(|number| manifest("Topic", &format!("topic-{number}"), "{queues: 1}"));
    std::fs::write(&many, String::from_iter(topics)).unwrap();
    let served = Served::start(&data.path().join("data"), &[many.to_str().unwrap()]).await;
    Client::new(&served.address).with_timeout(PATIENCE).admin().route("topic-299").await.unwrap();
}

#[tokio::test]
async fn serve_shares_queues_among_members_as_they_come_and_go() {
    let data = tempfile::tempdir().unwrap();
    let served = Served::start(data.path(), &[EXAMPLES]).await;
    let shares_become = async |expected: &str| {
        let shares = async || served.get("group/billing").await["status"]["holders"].to_string();
        until(expected, async || shares().await.matches(char::is_numeric).eq(expected.split('+'))).await;
    };
    let client = Client::new(&served.address).with_timeout(PATIENCE);
    let join = async |name: &str| {
        client.consumer(GROUP).subscribe(TOPIC).name(name).start(async |_| Ok::<_, Failure>(())).await.unwrap()
    };
    let first = join("a").await;
    shares_become("8").await;
    let _second = join("b").await;
    shares_become("4+4").await;
    let _third = join("c").await;
    shares_become("3+3+2").await;
    first.shutdown().await.unwrap();
    shares_become("4+4").await;
}

#[tokio::test]
async fn apply_checks_everything_before_it_changes_anything() {
    let data = tempfile::tempdir().unwrap();
    let served = Served::start(data.path(), &[EXAMPLES]).await;
    let fine = manifest("Topic", "fine", "{queues: 2}");
    for (bad, reason) in [
        (manifest("Topic", "orders", "{queues: 16}"), "slots cannot be changed or removed"),
        (manifest("Topic", "orders", "{slots: 256, queues: 8, topicName: other}"), "spec.topicName cannot be changed"),
        (manifest("Topic", "rival", "{queues: 8, topicName: orders}"), "belongs to topic.orderlymq.io/orders"),
        (manifest("Topic", "wide", "{queues: 8, shards: 2}"), "asks for 2 shards"),
        (manifest("ConsumerGroup", "slow", "{topics: [fine], leaseDuration: 1h}"), "between 1s and 10m"),
        (manifest("ConsumerGroup", "odd", "{topics: [a/b]}"), "not a topic name"),
        (fine.clone(), "given twice"),
    ] {
        let error = served.orderly("apply -f -", &format!("{fine}{bad}")).await.unwrap_err();
        assert!(error.contains(reason), "{error}");
        assert!(served.orderly("get topic fine", "").await.is_err());
    }
    let changed = format!("{fine}{}", manifest("Topic", "orders", "{slots: 256, queues: 8, retention: 1h}"));
    let said = served.orderly("apply -f -", &changed).await.unwrap();
    assert_eq!(said, "topic.orderlymq.io/fine created\ntopic.orderlymq.io/orders configured\n");

    let everything = served.orderly("get -o yaml", "").await.unwrap();
    let said = served.orderly("apply -f -", &everything).await.unwrap();
    assert_eq!(said.matches(" unchanged\n").count(), 6, "{said}");
}

#[tokio::test]
async fn only_a_delete_that_means_it_destroys_messages() {
    let data = tempfile::tempdir().unwrap();
    let mut served = Served::start(data.path(), &[EXAMPLES]).await;
    served.orderly("send Ledger_V1 --key k one", "").await.unwrap();
    served.process.kill().await.unwrap();

    let served = Served::start(data.path(), &[]).await;
    assert!(served.orderly(&format!("delete -f {EXAMPLES}"), "").await.unwrap_err().contains("--force"));
    assert!(served.orderly("delete topics", "").await.is_err());
    assert_eq!(served.get("topic Ledger_V1").await["status"]["messages"], 1);
    assert_eq!(served.get("groups").await["items"].as_array().unwrap().len(), 3);

    let doomed = manifest("Topic", "ledger", "{queues: 1, topicName: Ledger_V1, deletionPolicy: Delete}");
    assert_eq!(served.orderly("delete -f -", &doomed).await.unwrap(), "topic.orderlymq.io/ledger deleted\n");
    assert_eq!(run("get topic ledger", &served.address, b"").await.code, Some(4));
}

#[tokio::test]
async fn a_parked_message_past_its_retention_still_guards_its_topic() {
    let data = tempfile::tempdir().unwrap();
    let served = Served::start(data.path(), &[EXAMPLES]).await;
    served.orderly("delete group billing --force", "").await.unwrap();
    served.orderly("apply -f -", &manifest("Topic", TOPIC, "{slots: 256, queues: 8, retention: 1s}")).await.unwrap();
    let (producer, _consumer) = served.with_every_message_refused("declined").await;
    send_all(&producer, ["k1", "k2"]).await;
    until("retention to pass the key", async || served.get("topic orders").await["status"]["messages"] == 0).await;
    assert!(served.orderly("delete topic orders", "").await.unwrap_err().contains("--force"));
}

#[tokio::test]
async fn describe_and_metrics_show_a_hot_key_and_a_parked_one_as_harmless_text() {
    let data = tempfile::tempdir().unwrap();
    let served = Served::start(data.path(), &[EXAMPLES]).await;
    let (producer, _consumer) = served.with_every_message_refused("card\u{1b}[2J declined").await;
    let text = eventually("both to show", async || {
        send_all(&producer, numbered("big\u{1b}[2J", 0..400)).await;
        let text = served.orderly("describe", "").await.unwrap();
        (text.contains("Skewed=True") && text.contains("Blocked=True (Parked)")).then_some(text)
    });
    let text = text.await;
    assert!(
        text.contains("Hot keys:") && text.contains("card\\u{1b}[2J declined") && !text.contains('\u{1b}'),
        "{text}"
    );

    let metrics = served.metrics().await;
    assert!(metrics.contains("orderlymq_group_parked_keys{shard=\"0\",group=\"shipping\"} 1"), "{metrics}");
    assert!(metrics.contains("orderlymq_topic_queue_skew{shard=\"0\",topic=\"orders\"}") && !metrics.contains("big"));

    let blocked = text.lines().find(|line| line.contains("Blocked=True")).unwrap();
    let advice = blocked.split_once("run `orderly").unwrap().1.split_once('`').unwrap().0;
    let mut shell = Command::new("bash");
    shell.args(["-c", &format!("\"$0\" {advice}")]).arg(binary());
    assert!(shell.output().await.unwrap().status.success());
    until("the key's next message to be tried", async || {
        served.get("group shipping").await["status"]["blocked"][0]["offset"] == 1
    })
    .await;
}

#[tokio::test]
async fn many_parked_keys_do_not_hide_a_newer_message_that_blocks() {
    let data = tempfile::tempdir().unwrap();
    let served = Served::start(data.path(), &[EXAMPLES]).await;
    let (producer, _consumer) = served.with_every_message_refused("declined").await;
    send_all(&producer, (0..100).map(|number| format!("{number}-key"))).await;
    until("the keys to be parked", async || served.get("group shipping").await["status"]["parkedKeys"] == 100).await;

    let blocking =
        manifest("ConsumerGroup", "shipping", "{topics: [orders], ordering: Key, retry: {onExhausted: Block}}");
    served.orderly("apply -f -", &blocking).await.unwrap();
    send_all(&producer, numbered("last", 0..1)).await;
    until("the exhausted message to show", async || {
        served.orderly("describe group shipping", "").await.unwrap().contains("Blocked=True (Exhausted)")
    })
    .await;
}
