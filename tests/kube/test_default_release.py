"""The chart with its defaults: three replicas, credentials and certificates."""

import contextlib
import json
import subprocess
import urllib.parse
from functools import partial

import pytest
import yaml
from kube import (
    BINARY,
    CHART,
    CLUSTER,
    GROUP,
    INSIDE,
    ROOT,
    TOPIC,
    WAIT,
    Failed,
    Release,
    dropping,
    fetch,
    group,
    load_image,
    run,
    topic,
)
from manual import sample
from native import RustConsumer
from orders import assert_in_order, orders
from resizing import Payments, grow_and_shrink
from stock import Consumer, Producer, wait_for
from traffic import Traffic, stock_clients

REGISTRY = "registry.test"


@pytest.fixture(scope="module")
def release(cluster):
    """Installed by the README's commands, with a packed image in place of the one that Docker would build."""
    build, install = sample("README.md", "helm install").replace("REGISTRY", REGISTRY).split("\n", 1)
    load_image(build.split()[-1])
    release = Release("shop")
    with contextlib.ExitStack() as installed:
        installed.push(release)
        assert "consumergroup.orderlymq.io/billing" in release.shell(install)
        release.kubectl("apply", "-f", ROOT / "manifests/examples")
        release.kubectl("wait", "--for=condition=Ready", WAIT, "-f", ROOT / "manifests/examples")
        yield release


def upgrade(release: Release):
    load_image(f"{REGISTRY}/orderlymq:next")
    release.shell(sample("docs/kubernetes.md", "image.tag=TAG").replace("TAG", "next"))
    assert [pod["spec"]["containers"][0]["image"] for pod in release.pods()] == [f"{REGISTRY}/orderlymq:next"] * 3


def follow_advice(release: Release, name: str, reason: str):
    """Runs the command with which `kubectl describe` ends the condition Blocked."""
    message = release.wait_condition(GROUP, name, "Blocked", reason)["message"]
    command = message[message.rindex(": kubectl") + 2 :]
    assert command in release.kubectl("describe", GROUP, name)
    run(*INSIDE, "bash", "-c", command)


def test_the_java_client_carries_ten_thousand_orders_in_order(release, tmp_path):
    address, options = stock_clients(release, "java5", tmp_path)
    sent = orders(range(10_000))
    with Producer("java5", address, "orders", **options) as producer:
        producer.send_all(sent[:3_000], lanes=8)
        wait_for("the backlog to show", lambda: release.status(GROUP, "billing")["lag"] >= 3_000)
        with (
            Consumer("java5", address, "orders", "billing", **options) as first,
            Consumer("java5", address, "orders", "billing", **options) as second,
        ):
            producer.send_all(sent[3_000:], lanes=16)
            wait_for("two holders", lambda: release.status(GROUP, "billing").get("holders", "").count("(4)") == 2)
            # The stock client does not commit what it handled while it gave a queue up.
            assert_in_order(sent, first, second, repeats=True)
            status = release.wait_status(GROUP, "billing", lag=0, members=2)
            row = release.kubectl("get", "consumergroup", "billing", "--no-headers").split()
    assert row[:7] == ["billing", "True", "Queue", "2", "0", "False", "0"]
    assert " ".join(row[7:-1]) == status["holders"]
    assert len({each["leaseToken"] for each in status["assignments"]}) == 8
    release.wait_event("billing", "Reassigned")


def test_f11_o5_growing_a_topic_is_refused_at_apply_and_every_message_is_delivered(release):
    release.declare(topic("fixed", 2), group("from-latest", "fixed", startFrom="Latest"))
    release.send("fixed", ["k1", "k2"])
    with pytest.raises(Failed, match=r"keys would move to other queues.*slots"):
        release.apply(topic("fixed", 5))
    release.send("fixed", ["k3"])
    assert release.consume("fixed", "from-latest", 3) == ["k1", "k2", "k3"]
    assert release.status(TOPIC, "fixed")["queues"] == 2


def test_spring_services_go_from_4_queues_to_64_to_16_by_kubectl_apply_through_a_leaders_death(release, tmp_path):
    clients = ["spring", "stream"]
    release.declare(*(each for name in clients for each in [topic(name, slots=256), group(name, name)]))

    def connect(client, handler):
        address, options = stock_clients(release, client, tmp_path)
        producer = running.enter_context(Producer(client, address, client, **options)).ready()
        consumer = running.enter_context(Consumer(client, address, client, client, handler=handler, **options))
        return producer, consumer.ready()

    def resize(queues):
        release.apply(*(topic(name, queues, slots=256) for name in clients))
        for name in clients:
            release.wait_status(TOPIC, name, queues=queues)

    def kill_leader():
        for name in clients:
            change = release.status(TOPIC, name)["change"]
            assert (change["phase"], change["group"]) == ("Draining", name)
        release.crash(release.wait_in_sync("spring"))

    with contextlib.ExitStack() as running:
        services = [running.enter_context(Payments(partial(connect, client))) for client in clients]
        grow_and_shrink(services, resize, kill_leader)
    for name, service in zip(clients, services, strict=True):
        assert len({handling.queue for handling in service.consumers[0].handlings}) > 32
        release.wait_event(name, "Resized")
    release.wait_in_sync("spring")


def test_slots_cannot_be_changed_or_taken_away(release):
    release.declare(topic("slotted", 4, slots=16))
    for spec in [{}, {"slots": 32}, {"queues": 17, "slots": 16}]:
        with pytest.raises(Failed, match="slots"):
            release.apply(topic("slotted", **spec))
    release.declare(topic("slotted", 16, slots=16))


def test_a_poison_message_shows_as_blocked_and_describe_says_how_to_clear_it(release):
    release.declare(topic("poison"), group("poison", "poison", ordering="Key", retry={"initialBackoff": "1m"}))
    release.send("poison", ["pay", "ship"], key="it's order 7")
    [message] = release.post("/v1/groups/poison/receive", {"topic": "poison"})["messages"]
    failure = {"receipt": message["receipt"], "outcome": "retry", "error": "card declined"}
    release.post("/v1/groups/poison/settle", {"outcomes": [failure]})

    release.wait_condition(GROUP, "poison", "Blocked", "Retrying")
    [stuck] = release.status(GROUP, "poison")["blocked"]
    assert (stuck["queue"], stuck["offset"], stuck["attempts"]) == (message["queue"], 0, 1)
    assert (stuck["key"], stuck["lastError"]) == ("it's order 7", "card declined")
    follow_advice(release, "poison", "Retrying")
    follow_advice(release, "poison", "Parked")
    release.wait_condition(GROUP, "poison", "Blocked", "Flowing")
    assert release.consume("poison", "poison", 2) == ["pay", "ship"]
    for reason in ["Blocked", "DeadLettered", "Unblocked"]:
        release.wait_event("poison", reason)


def test_a_stock_consumers_poison_message_shows_and_clears_too(release, tmp_path):
    release.declare(topic("stock", 1), group("stock", "stock"))
    address, options = stock_clients(release, "java5", tmp_path)
    with (
        Producer("java5", address, "stock", **options) as producer,
        Consumer("java5", address, "stock", "stock", handler=lambda each: each.offset != 1, **options) as consumer,
    ):
        producer.send_all(orders([7]))
        release.wait_condition(GROUP, "stock", "Blocked", "Stalled")
        assert [(each["queue"], each["offset"]) for each in release.status(GROUP, "stock")["blocked"]] == [(0, 1)]
        follow_advice(release, "stock", "Stalled")
        wait_for("the next message", lambda: b"order-7:ship" in consumer.bodies())
        release.wait_condition(GROUP, "stock", "Blocked", "Flowing")


def test_every_client_keeps_order_through_a_leaders_death_and_an_upgrade(release, tmp_path):
    release.declare(*(each for name in ["rust", "java5", "java-grpc"] for each in [topic(name), group(name, name)]))

    def kill_leader():
        release.crash(release.wait_in_sync("rust"))
        # The upgrade replaces the operator, and a new one does not know who led before it started.
        release.wait_event("orderlymq-0", "LeaderChanged")

    with (
        Traffic(release, "rust", "rust", tmp_path) as rust,
        Traffic(release, "java5", "java5", tmp_path) as remoting,
        Traffic(release, "java-grpc", "java-grpc", tmp_path) as grpc,
    ):
        for disturb in [kill_leader, lambda: upgrade(release)]:
            for traffic in [rust, remoting, grpc]:
                traffic.wait_flowing()
            disturb()
            release.wait_in_sync("rust")
        for traffic in [rust, remoting, grpc]:
            traffic.check()
    assert release.wait_status(TOPIC, "rust", messages=len(rust.sent))
    assert release.get("pdb", "orderlymq-0")["status"]["desiredHealthy"] == 2


def test_messages_flow_without_the_operator_and_the_api_server(release, tmp_path):
    release.declare(topic("alone"), group("alone", "alone"))
    command = release.command("app")
    with (
        Traffic(release, "rust", "alone", tmp_path) as traffic,
        RustConsumer(command, "alone", "alone", "doomed") as doomed,
    ):
        release.wait_status(GROUP, "alone", holders="doomed(2), rust(2)")
        traffic.wait_flowing()
        leader = release.container(release.wait_in_sync("alone"))
        release.scale("deployment/orderlymq-operator", 0)
        with dropping("input", "tcp dport 6443"):
            doomed.kill()
            run(CLUSTER, "kill", leader)
            traffic.wait_flowing()
            traffic.consumer.handlings[:0] = doomed.handlings
            traffic.check()
        # An operator that first finds the shard unreachable drops the figures that the event compares with.
        release.wait_in_sync("alone")
        release.scale("deployment/orderlymq-operator", 1)
    release.wait_event("alone", "LeaseExpired")


def test_strangers_are_refused_and_applications_are_not_administrators(release):
    with pytest.raises(Failed, match="ended with 5"):
        run(*INSIDE, BINARY, "send", "orders", "hello", "--server", release.address)
    with pytest.raises(Failed, match="ended with 5"):
        run(*release.command("app"), "group", "reset", "billing", "--to-earliest")
    logs = "".join(
        release.kubectl("logs", pod["metadata"]["name"]) for pod in release.pods() + release.pods("operator")
    )
    told = logs + release.kubectl("get", "events,orderlymq,pods", "-oyaml")
    assert not any(release.secret("auth")[key] in told for key in ["secretKey", "adminSecretKey"])


def test_kubectl_orderly_finds_the_release_and_its_own_way_in(release, tmp_path):
    (tmp_path / "kubectl-orderly").symlink_to(BINARY)

    def plugin(*arguments, stdin=None):
        return run(
            *INSIDE, "sh", "-c", f'PATH={tmp_path}:$PATH exec kubectl orderly "$@"', "sh", *arguments, stdin=stdin
        )

    release.declare(topic("plugin"))
    plugin("send", "plugin", "--key=k", "hello")
    assert plugin("consume", "plugin", "--group=made-on-first-use", "--count=1", "-n", "shop") == "hello\n"
    assert json.loads(plugin("get", "topic/plugin", "-ojson"))["status"]["messages"] == 1
    with pytest.raises(Failed, match="kubectl apply"):
        plugin("apply", "-f-", stdin=json.dumps(topic("other")))
    with pytest.raises(Failed, match="kubectl delete"):
        plugin("delete", "topic", "plugin", "--force")
    assert "deleted" in plugin("delete", "group", "made-on-first-use", "--force")


def test_helm_test_and_the_commands_in_the_notes_work(release):
    release.helm("test", release.name, WAIT)
    commands = [line for line in release.helm("get", "notes", release.name).splitlines() if line.startswith("  ")]
    assert "\ncreate\n" in run(*INSIDE, "bash", "-euc", "\n".join(commands))


def test_the_dashboard_s_queries_and_the_autoscaler_s_work_on_prometheus(release, tmp_path):
    [trigger] = yaml.safe_load(sample("docs/scaling.md", "ScaledObject"))["spec"]["triggers"]
    workable = trigger["metadata"]["query"].replace("billing", "scaled")
    release.declare(topic("scaled", slots=16), group("scaled", "scaled"))
    release.send("scaled", ["pay", "ship"], key="parked")
    [message] = release.post("/v1/groups/scaled/receive", {"topic": "scaled"})["messages"]
    release.post("/v1/groups/scaled/settle", {"outcomes": [{"receipt": message["receipt"], "outcome": "giveUp"}]})
    assert release.post("/v1/groups/scaled/receive", {"topic": "scaled", "waitMs": 0})["messages"] == []
    release.send("scaled", ["create", "pay", "ship"], key="free")
    flags = ["--set=monitoring.dashboard=true", "--show-only=templates/dashboard.yaml"]
    dashboard = json.loads(*yaml.safe_load(release.helm("template", release.name, CHART, *flags))["data"].values())
    targets = [f"{pod['status']['podIP']}:9090" for pod in release.pods() + release.pods("operator")]
    job = {"targets": targets, "labels": {"namespace": release.namespace, "release": release.name}}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "pods", "static_configs": [job]}]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))

    def has_data(query: str) -> bool:
        url = "http://127.0.0.1:19090/api/v1/query?" + urllib.parse.urlencode({"query": query})
        try:
            return bool(json.loads(fetch(url))["data"]["result"])
        except Failed:
            return False

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:19090"]
    with subprocess.Popen([*INSIDE, "prometheus", *flags, "--log.level=warn"], cwd=tmp_path) as prometheus:
        try:
            queries = [panel["targets"][0]["expr"].replace("$__rate_interval", "1m") for panel in dashboard["panels"]]
            for query in ["sum(up) == 4", "sum(orderlymq_shard_leader) == 1", f"{workable} == 3", *queries]:
                wait_for(query, lambda query=query: has_data(query), 60)
        finally:
            prometheus.kill()


def test_o10_uninstalling_and_installing_again_loses_no_message_progress_or_credential(release):
    release.declare(topic("kept"), group("kept", "kept"))
    release.send("kept", ["create", "pay", "ship"])
    assert release.consume("kept", "kept", 1) == ["create"]
    secrets = [release.secret(name) for name in ["auth", "tls", "peer-tls"]]
    # Helm's own --wait can end within seconds, failing on an object that is still being deleted.
    release.helm("uninstall", release.name)
    selector = "--selector=app.kubernetes.io/component in (broker, operator)"
    wait_for("the pods to go", lambda: not release.get("pods", selector)["items"])
    release.deploy()
    assert [release.secret(name) for name in ["auth", "tls", "peer-tls"]] == secrets
    assert release.consume("kept", "kept", 2) == ["pay", "ship"]
    status = release.wait_status(TOPIC, "kept", messages=3)
    assert "Recreated" not in [condition["type"] for condition in status["conditions"]]
