"""Changing the numbers of replicas and shards with `helm upgrade` and `helm rollback`."""

import json
import sys

import pytest
from kube import BINARY, GROUP, INSIDE, TOPIC, WAIT, Failed, Release, dropping, group, kubectl, run, topic
from orders import assert_in_order, orders
from stock import HERE, Consumer, Producer, wait_for
from traffic import Traffic, stock_clients


@pytest.fixture(scope="module")
def release(cluster):
    with Release("scaling", broker__replicas=1) as release:
        yield release


def test_replicas_go_from_one_to_three_to_five_and_back_under_load(release, tmp_path):
    release.declare(topic("steady"), group("steady", "steady"))
    with Traffic(release, "rust", "steady", tmp_path) as traffic:
        for replicas in [3, 5]:
            traffic.wait_flowing()
            release.deploy(broker__replicas=replicas)
            release.wait_in_sync("steady", replicas)
        traffic.wait_flowing()
        release.helm("rollback", release.name, "--wait", WAIT)
        release.wait_in_sync("steady", 3)

        # The replica that would stay is cut off, so the two that would go hold messages that it lacks.
        lone = release.get("pod", "orderlymq-0-0")["status"]["podIP"]
        with dropping("forward", f"ip saddr {lone}", f"ip daddr {lone}"):
            release.wait_condition(TOPIC, "steady", "Degraded", "ReplicasBehind")
            traffic.wait_flowing()
            with pytest.raises(Failed, match=r"cannot go from 3 replicas to 1.*sync"):
                release.deploy(broker__replicas=1)
            assert len(release.pods()) == 3
        release.wait_in_sync("steady", 3)
        release.deploy(broker__replicas=1)
        release.wait_in_sync("steady", 1)
        traffic.check()
    release.wait_status(TOPIC, "steady", messages=len(traffic.sent))


def spans(release: Release, name: str) -> list[tuple[int, int]]:
    return [(part["shard"], part["queues"]) for part in release.status(TOPIC, name)["placement"]]


def route(release: Release, name: str) -> list[list[int]]:
    """How many queues of each shard a stock client is told to write to, and to read from."""
    script = (
        "import sys, frames; address, topic, *user = sys.argv[1:];"
        "print(frames.Connection(address, user=tuple(user)).call(frames.Code.ROUTE, topic=topic).body.decode())"
    )
    arguments = [release.address, name, *release.credentials().values()]
    shards = json.loads(run(*INSIDE, "env", "-C", HERE, sys.executable, "-c", script, *arguments))["queueDatas"]
    return [[each["writeQueueNums"], each["readQueueNums"]] for each in shards]


def test_shards_grow_take_new_topics_and_cannot_be_removed_with_queues(release):
    release.declare(topic("old", 16))
    release.apply(topic("wide", 5, shards=2))
    release.wait_condition(TOPIC, "wide", "Ready", "TooFewShards")
    kubectl("label", "node", "node", "topology.kubernetes.io/zone=east", "--overwrite")
    release.deploy(broker__shards=2, broker__zones=["", "east"])
    # Helm can be done while the old operator still leads, and only the new one makes this Ready.
    release.declare(topic("wide", 5, shards=2))
    release.declare(topic("new"))
    placed = {name: spans(release, name) for name in ["old", "wide", "new"]}
    assert placed == {"old": [(0, 16)], "wide": [(0, 2), (1, 3)], "new": [(1, 4)]}
    assert [part.get("zone") for part in release.placement("wide")] == [None, "east"]

    for name in placed:
        release.kubectl("patch", TOPIC, name, "--subresource=status", "--type=merge", "--patch", '{"status": null}')
        release.wait_condition(TOPIC, name, "Ready", "Declared")
    assert {name: spans(release, name) for name in placed} == placed

    for queues in [8, 2]:
        release.declare(topic("elastic", queues, shards=2, slots=16))
        wait_for("the route to follow", lambda queues=queues: route(release, "elastic") == [[8, queues // 2]] * 2)

    with pytest.raises(Failed, match="cannot be lowered to 1"):
        release.deploy(broker__shards=1)
    assert len(release.pods()) == 2


def test_o11_clients_outside_use_the_advertised_addresses(release, tmp_path):
    ports = [30900, 30901]
    node = kubectl("get", "node", "node", "-ojsonpath={.status.addresses[0].address}")
    addresses = [f"{node}:{port}" for port in ports]
    release.deploy(
        broker__shards=2, external__type="NodePort", external__nodePorts=ports, external__addresses=addresses
    )
    release.declare(topic("outside", 6, shards=2), group("outside", "outside"))

    # No name of the cluster resolves for these clients.
    blind = [*INSIDE, "unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /etc/resolv.conf && exec "$@"', "sh"]
    options = stock_clients(release, "java5", tmp_path)[1] | {"prefix": blind}
    patient = options | {"settings": options["settings"] | {"sendMsgTimeout": 30_000}}
    with (
        Producer("java5", addresses[0], "outside", **patient) as producer,
        Consumer("java5", addresses[1], "outside", "outside", **options) as consumer,
    ):
        sent = orders(range(50))
        producer.send_all(sent)
        assert_in_order(sent, consumer)
        release.wait_status(GROUP, "outside", lag=0)
    through_kubeconfig = run(*INSIDE, BINARY, "get", "topic/outside", "-ojson", "-n", release.namespace)
    assert json.loads(through_kubeconfig)["status"]["messages"] == len(sent)
