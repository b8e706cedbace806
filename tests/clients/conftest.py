import contextlib
import ctypes
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from frames import Code
from servers import DELAY_LEVELS, Apache, Orderly
from stock import GRPC, JAVA_MAINS, class_archive, wait_for

CLONE_NEWNET = 0x4000_0000


def pytest_addoption(parser):
    parser.addoption("--apache", action="store_true", help="run the Java tests against Apache RocketMQ instead")
    parser.addoption("--relayed", action="store_true", help="make the usual broker a follower of three replicas")
    parser.addoption("--events", type=int, default=11, help="how many events each client's random schedule has")
    parser.addoption("--seed", type=int, default=1, help="what chooses those events")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes minutes, so it starts before the others")


def client_of(test) -> str:
    return test.callspec.params.get("client", "java5") if hasattr(test, "callspec") else "java5"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--apache"):
        items[:] = [test for test in items if test.get_closest_marker("apache") and client_of(test) in JAVA_MAINS]
    # Each worker begins with an equal stretch of the tests. The longest go first in theirs, so that none ends the run.
    stretch = len(items) // getattr(config, "workerinput", {}).get("workercount", 1)
    longest = [test for test in items if test.get_closest_marker("long")]
    items[:] = [test for test in items if test not in longest]
    for worker, test in enumerate(longest):
        items.insert(worker * stretch, test)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Moves each worker to a network namespace of its own."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        pytest.exit(f"no network namespace ({os.strerror(ctypes.get_errno())}); use tests/run clients")
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    if not hasattr(session.config, "workerinput"):
        archive_classes()


def archive_classes():
    def run(name):
        options = [f"-XX:ArchiveClassesAtExit={class_archive(name)}"]
        if name == "mqadmin":
            return broker.mqadmin("topicStatus", "-t", "orders", java_options=options)
        broker.group(name, start_from="Earliest")
        consumer = broker.consumer(name, group=name, java_options=options)
        wait_for("a message", lambda: consumer.ready().handlings)
        consumer.stop()

    with tempfile.TemporaryDirectory() as home, contextlib.closing(Orderly(Path(home))) as broker:
        broker.topic()
        # Spring Cloud Stream reads bytes as Base64 in JSON.
        broker.send({"body": '"eA=="'})
        with ThreadPoolExecutor() as pool:
            list(pool.map(run, [name for name in [*JAVA_MAINS, "mqadmin"] if not class_archive(name).exists()]))


@pytest.fixture
def start_broker(tmp_path):
    """Starts brokers with flags of the test's choice."""
    with contextlib.ExitStack() as brokers:

        def start(*flags, host="127.0.0.1"):
            return brokers.enter_context(contextlib.closing(Orderly(tmp_path / host, *flags, host=host)))

        yield start


@pytest.fixture
def broker(request, tmp_path, start_broker, start_replicas):
    """A broker with the topic `orders`, of four queues."""
    if request.config.getoption("--apache"):
        broker = Apache(tmp_path, grpc=client_of(request.node) in GRPC)
        request.addfinalizer(broker.close)
    elif request.config.getoption("--relayed"):
        _, broker, _ = start_replicas("--delay-levels", ",".join(DELAY_LEVELS))
    else:
        broker = start_broker("--delay-levels", ",".join(DELAY_LEVELS))
    broker.topic()
    return broker


@pytest.fixture
def one_queue(start_broker):
    """A broker whose topic `orders` has one queue."""
    broker = start_broker()
    broker.topic(queues=1)
    return broker


@pytest.fixture
def shards(start_broker):
    """Two shards, with three and four of the topic's queues."""
    brokers = [start_broker("--shard", str(number), host=f"127.0.0.{number + 1}") for number in range(2)]
    for broker in brokers:
        broker.native(Code.SET_SHARDS, shards=[{"address": each.remoting} for each in brokers])
        broker.topic(placement=[{"shard": 0, "queues": 3}, {"shard": 1, "queues": 4}])
    return brokers


@pytest.fixture
def start_replicas(start_broker):
    """Starts three replicas, and gives the leader first."""

    def start(*flags):
        flags = *flags, "--peers", "127.0.0.1{}", "--replicas", "3", "--ordinal"
        brokers = [start_broker(*flags, str(ordinal), host=f"127.0.0.1{ordinal}") for ordinal in range(3)]

        def settled():
            try:
                found = brokers[0].native(Code.DESCRIBE, topics=[], groups=[])["replicas"]
            except ConnectionError:
                return None
            return sum(replica["voter"] and replica["in_sync"] for replica in found) == 3 and found

        leader = next(replica["ordinal"] for replica in wait_for("three replicas", settled) if replica["leader"])
        return [brokers.pop(leader), *brokers]

    return start


@pytest.fixture
def replicas(start_replicas):
    """The leader, then its two followers."""
    brokers = start_replicas()
    brokers[0].topic()
    return brokers
