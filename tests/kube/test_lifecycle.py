"""Topics and groups through their lives, on a release that serves several namespaces."""

import json
import re

import pytest
from kube import (
    BINARY,
    CLUSTER,
    GROUP,
    INSIDE,
    ROOT,
    TOPIC,
    WAIT,
    Failed,
    Namespace,
    Release,
    as_list,
    fetch,
    group,
    kubectl,
    run,
    topic,
)
from native import RustConsumer
from stock import wait_for


@pytest.fixture(scope="module")
def team(cluster):
    return Namespace("team")


@pytest.fixture(scope="module")
def release(team):
    with Release("infra", "mq", broker__replicas=1, watchNamespaces=["*"]) as release:
        yield release


def on_broker(release: Release, kind: str = "topics") -> dict[str, dict]:
    return {each["metadata"]["name"]: each for each in json.loads(release.exec("get", kind, "-ojson"))["items"]}


def operator_metric(release: Release, name: str) -> float:
    [pod] = release.pods("operator")
    text = fetch(f"http://{pod['status']['podIP']}:9090/metrics")
    return float(re.search(rf"^orderlymq_operator_{re.escape(name)} (\S+)", text, re.M)[1])


def test_o1_o2_deleting_a_resource_keeps_its_data_for_one_that_fits(release):
    release.declare(topic("pruned"), group("pruned", "pruned"))
    release.send("pruned", ["create", "pay"])
    assert release.consume("pruned", "pruned", 1) == ["create"]
    release.kubectl("delete", f"{TOPIC}/pruned", f"{GROUP}/pruned")
    release.wait_event("mq-0", "Orphaned", "topic pruned")
    assert operator_metric(release, 'orphans{kind="topic"}') >= 1

    release.apply(topic("pruned", 8, deletionPolicy="Delete"))
    assert "exists with 4 queues" in release.wait_condition(TOPIC, "pruned", "Ready", "Mismatch")["message"]
    release.kubectl("delete", TOPIC, "pruned", WAIT)
    release.declare(topic("heir", topicName="pruned"), group("heir", "pruned", groupName="pruned"))
    assert release.consume("pruned", "pruned", 1) == ["pay"]


def test_o3_a_namespace_goes_without_hanging_and_takes_only_what_asks_for_it(release):
    doomed = Namespace("doomed")
    doomed.declare(
        topic("stays"), topic("goes", deletionPolicy="Delete"), group("goes", "goes", deletionPolicy="Delete")
    )
    assert "finalizers" not in doomed.get(TOPIC, "stays")["metadata"]
    release.send("stays", ["create"])
    kubectl("delete", "namespace", "doomed", WAIT)
    assert on_broker(release)["stays"]["status"]["messages"] == 1
    assert "goes" not in on_broker(release) | on_broker(release, "groups")


def test_o4_o9_a_name_has_one_owner_across_namespaces_and_a_hand_over_keeps_the_data(release, team):
    release.declare(topic("shared", deletionPolicy="Delete"))
    release.send("shared", ["create"])
    for _ in range(2):
        team.kubectl("delete", TOPIC, "shared", "--ignore-not-found", WAIT)
        team.apply(topic("shared", deletionPolicy="Delete"))
        refusal = team.wait_condition(TOPIC, "shared", "Ready", "OwnedByAnother")["message"]
        assert "topic.orderlymq.io/shared in namespace infra" in refusal
    release.kubectl("delete", TOPIC, "shared", WAIT)
    team.wait_condition(TOPIC, "shared", "Ready", "Declared")
    team.wait_status(TOPIC, "shared", messages=1)


@pytest.mark.parametrize(
    ("resource", "reason"),
    [
        (topic("bad", 0), "between 1 and 1024"),
        (topic("bad", retention="3 days"), "such as 90s"),
        (topic("bad", topicName="a/b"), "use letters"),
        (topic("bad", retension="1h"), "unknown field"),
        (group("bad"), "at least one topic"),
        (group("bad", "t", leaseDuration="1d"), "between 1s and 10m"),
        (group("bad", "t", startFrom="yesterday"), "Earliest, Latest or a time"),
        (group("bad", "t", retry={"initialBackoff": "2m"}), "longer than maxBackoff"),
    ],
)
def test_o5_an_impossible_spec_is_refused_at_apply(release, resource, reason):
    with pytest.raises(Failed, match=reason):
        release.apply(resource)


def test_a_group_may_come_before_its_topic_and_changes_take_effect_live(release):
    release.apply(group("early", "Late_V1", paused=True))
    assert "Late_V1" in release.wait_condition(GROUP, "early", "Ready", "TopicMissing")["message"]
    release.declare(topic("late", topicName="Late_V1", retention="7d"), group("early", "Late_V1", paused=True))
    release.send("Late_V1", ["create"])
    with RustConsumer(release.command(), "Late_V1", "early") as consumer:
        release.wait_status(GROUP, "early", members=1, lag=1)
        assert not consumer.handlings
        release.apply(
            topic("late", topicName="Late_V1", retention="1h"), group("early", "Late_V1", retry={"maxRetries": 2})
        )
        release.wait_status(GROUP, "early", observedGeneration=2, lag=0)
    release.wait_status(TOPIC, "late", observedGeneration=2)
    assert on_broker(release)["late"]["spec"]["retention"] == "1h"
    assert on_broker(release, "groups")["early"]["spec"]["retry"]["maxRetries"] == 2


def test_a_change_of_ordering_waits_for_the_running_handler(release):
    release.declare(topic("switch"), group("switch", "switch", ordering="Key"))
    release.send("switch", ["create"])
    [held] = release.post("/v1/groups/switch/receive", {"topic": "switch", "holdMs": 600_000})["messages"]
    release.apply(group("switch", "switch", ordering="None"))
    release.wait_condition(GROUP, "switch", "Ready", "ChangeWaiting")
    release.post("/v1/groups/switch/settle", {"outcomes": [{"receipt": held["receipt"], "outcome": "done"}]})
    release.wait_condition(GROUP, "switch", "Ready", "Declared")


def test_an_annotation_pauses_reconciling(release):
    release.declare(topic("held"))
    release.kubectl("annotate", TOPIC, "held", "orderlymq.io/reconcile=paused")
    release.apply(topic("held", retention="1h"))
    release.wait_status(TOPIC, "held", observedGeneration=2)
    message = release.wait_condition(TOPIC, "held", "Ready", "ReconcilePaused")["message"]
    assert on_broker(release)["held"]["spec"]["retention"] == "72h"
    run(*INSIDE, *message[message.index("kubectl") :].split())
    release.wait_condition(TOPIC, "held", "Ready", "Declared")
    assert on_broker(release)["held"]["spec"]["retention"] == "1h"


def test_hot_queues_hot_keys_and_split_keys_show_in_status(release):
    release.declare(topic("hot"))

    def shown():
        release.send("hot", range(500), key="celebrity")
        for queue in "01":
            release.orderly("send", "hot", "x", "--key=torn", "--queue", queue)
        status = release.status(TOPIC, "hot")
        return {"hotQueues", "hotKeys", "splitKeys"} <= status.keys() and status

    status = wait_for("the hot spots", shown)
    assert (status["hotKeys"][0]["key"], status["hotKeys"][0]["queue"]) == (
        "celebrity",
        status["hotQueues"][0]["queue"],
    )
    assert status["splitKeys"][0]["key"] == "torn"
    release.wait_event("hot", "Skewed")
    release.kubectl("delete", TOPIC, "hot")


def test_o10_one_unreadable_resource_stops_no_other_and_an_upgrade_repairs_the_crds(release):
    retention = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/retention"
    loosen = [{"op": "remove", "path": f"{retention}/x-kubernetes-validations"}]
    kubectl("patch", "crd", "topics.orderlymq.io", "--type=json", "--patch", json.dumps(loosen))

    def accepted(resource):
        try:
            release.kubectl("apply", "-f-", stdin=json.dumps(resource))
        except Failed:
            return False
        return True

    wait_for("the loose CRD", lambda: accepted(topic("unreadable", retention="soon")))
    assert "soon" in release.wait_event("unreadable", "Unreadable")
    release.declare(topic("readable"))
    release.kubectl("delete", TOPIC, "unreadable")
    release.deploy()
    assert "such as 90s" in kubectl("get", "crd/topics.orderlymq.io", "-ojson")


def test_o7_o8_a_killed_operator_finishes_its_work_and_then_writes_nothing(release, team):
    many = [each for n in range(40) for each in [topic(f"many-{n}"), group(f"many-{n}", f"many-{n}")]]
    [pod] = release.pods("operator")
    team.apply(*many)
    run(CLUSTER, "kill", pod["status"]["containerStatuses"][0]["containerID"])
    release.send("readable", ["so that a status is written after the kill"])
    release.wait_status(TOPIC, "readable", messages=1)
    wait_for("all to be Ready", lambda: team.kubectl("get", "-f-", stdin=as_list(many)).count(" True ") == len(many))

    def versions():
        return [each["metadata"]["resourceVersion"] for each in team.get("orderlymq")["items"]]

    before, passes = versions(), operator_metric(release, "passes_total")
    wait_for("two idle passes", lambda: operator_metric(release, "passes_total") >= passes + 2)
    assert versions() == before
    assert operator_metric(release, "write_failures_total") == 0


def test_a_second_operator_takes_over_the_lease(release):
    def holder():
        return release.get("lease", "mq-operator")["spec"].get("holderIdentity")

    first = holder()
    release.scale("deployment/mq-operator", 2)
    release.kubectl("rollout", "status", "deployment/mq-operator", WAIT)
    assert holder() == first
    release.kubectl("delete", "pod", first)
    release.declare(topic("after-election"))
    assert holder() not in [first, None]
    release.scale("deployment/mq-operator", 1)


def test_the_operator_has_no_right_that_it_does_not_use(release):
    rights = release.kubectl("auth", "can-i", "--list", "--as=system:serviceaccount:infra:mq-operator")
    assert "topics.orderlymq.io/status" in rights
    assert not re.search(r"secrets|pods|customresource|delete|^\*", rights, re.M)


@pytest.fixture(scope="module")
def other(release, team):
    """A second release, which brings its own credentials and certificate and requires TLS."""
    team.declare(topic("first"))
    for name in ["auth", "tls"]:
        literals = [f"--from-literal={key}={value}" for key, value in release.secret(name).items()]
        team.kubectl("create", "secret", "generic", f"own-{name}", *literals)
    own = {"auth__existingSecret": "own-auth", "tls__existingSecret": "own-tls", "tls__serverName": release.host}
    watched = ["team", Namespace("annex").namespace]
    with Release("team", "other", broker__replicas=1, tls__required=True, watchNamespaces=watched, **own) as other:
        yield other


def test_a_release_can_bring_its_own_secrets_and_require_tls(release, other):
    assert other.kubectl("get", "secrets", "-l", "orderlymq.io/release=other", "-oname") == "secret/other-peer-tls\n"
    with pytest.raises(Failed, match="requires TLS"):
        release.orderly("get", "--server", other.address)
    run(*INSIDE, BINARY, "get", "--namespace=team", "--release=other")


def test_a_release_serves_each_namespace_on_its_list(other):
    annex, mine = Namespace("annex"), topic("annexed")
    mine["metadata"]["labels"] = {"orderlymq.io/release": "other"}
    annex.declare(mine)
    assert annex.status(TOPIC, "annexed")["release"] == "other.team"


def test_two_releases_never_claim_each_others_resources(release, team, other):
    labelled, contested = topic("labelled"), [topic(f"contested-{n}") for n in range(10)]
    labelled["metadata"]["labels"] = {"orderlymq.io/release": "other"}
    team.declare(labelled, *contested)
    held = {"mq.infra": on_broker(release), "other.team": on_broker(other)}
    served = {each["metadata"]["name"]: each["status"]["release"] for each in team.get(TOPIC)["items"]}
    assert (served["first"], served["labelled"]) == ("mq.infra", "other.team")
    assert all([id for id in held if name in held[id]] == [served[name]] for name in served)


def test_o6_an_outage_hides_figures_and_a_topic_that_was_lost_is_made_again_and_flagged(release):
    release.declare(topic("lost"), group("lost", "lost"))
    release.send("lost", ["create"])
    release.wait_status(GROUP, "lost", lag=1)
    release.scale("statefulset/mq-0", 0)
    for kind in [TOPIC, GROUP]:
        release.wait_condition(kind, "lost", "Ready", "ShardUnreachable")
        assert not {"lag", "messages"} & release.status(kind, "lost").keys()
    release.kubectl("delete", "pvc", "data-mq-0-0")
    release.scale("statefulset/mq-0", 1)
    for kind in [TOPIC, GROUP]:
        release.wait_condition(kind, "lost", "Recreated", "MissingOnBroker")
    release.wait_status(TOPIC, "lost", messages=0)


def test_the_plain_manifests_install(cluster):
    plain = Release("orderlymq")
    kubectl("apply", "--server-side", "--force-conflicts", "-f", ROOT / "crds")
    install = (ROOT / "manifests/install.yaml").read_text()
    plain.kubectl("apply", "-f-", stdin=re.sub(r'image: "orderlymq:.*"', "image: orderlymq:test", install))
    mine = topic("plain")
    mine["metadata"]["labels"] = {"orderlymq.io/release": "orderlymq"}
    plain.declare(mine)
    plain.send("plain", ["create"])
    assert plain.consume("plain", "plain", 1) == ["create"]
    plain.kubectl("delete", "-f", ROOT / "manifests/install.yaml", "--ignore-not-found", "--wait=false")
