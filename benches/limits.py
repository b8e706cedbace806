"""Suites that take three replicas of 1 GiB each to one of the stated limits. They need root, for the cgroups."""

import json
import os
import statistics
import time
from collections.abc import Callable
from contextlib import contextmanager

import callers
import machine
from brokers import Orderly, wait_for
from callers import Caller
from machine import GIB
from results import Results

NATIVE = {"stock": False}
DONE = {"outcome": "done"}
LETTERS = 20_000
EXPIRING = 200_000


@contextmanager
def shard():
    """Has what every load is tried with: a topic for the probe, dead letters, and messages for retention to take."""
    with Orderly(replicas=3, memory=GIB) as ours:
        retry = {"maxRetries": 0, "onExhausted": "DeadLetter"}
        ours.apply(
            [
                *(("Topic", name, {"queues": 8}) for name in ["probe", "letters", "expiring"]),
                ("ConsumerGroup", "letters", {"topics": ["letters"], "ordering": "Key", "retry": retry}),
            ]
        )
        ours.topics.add("expiring")
        ours.bench("backlog", "expiring", EXPIRING, "--size 100 --batch 64", **NATIVE)
        send_keys(ours, "letters", LETTERS)
        fail_all("letters", {"outcome": "retry"})
        yield ours


def send_keys(ours: Orderly, topic: str, count: int):
    ours.run(f"send {topic} --key-separator :", b"".join(b"order-%d:x\n" % number for number in range(count)))


def fail_all(group: str, outcome: dict):
    async def fail(caller: Caller, _):
        while await caller.handle(group, outcome, topic=group, maxMessages=1024, waitMs=1000):
            pass

    callers.for_each([None], fail)


def status(ours: Orderly, resource: str) -> dict:
    return json.loads(ours.run(f"get {resource} --output json")[1])["status"]


def trials(ours: Orderly, leader: int) -> dict[str, Callable]:
    def expire():
        ours.apply([("Topic", "expiring", {"queues": 8, "retention": "1s"})])
        wait_for("retention", lambda: status(ours, "topic expiring")["messages"] == 0, 0.5)

    return {
        # This is long enough for a checkpoint, and for the chores that come every ten seconds.
        "rest": lambda: time.sleep(12),
        "scrape": lambda: ours.get(leader, "metrics"),
        "describe": lambda: [ours.run(line) for line in ["get topics", "get groups", "describe topic probe"]],
        "redrive": lambda: ours.run("dlq redrive letters --all"),
        "retention": expire,
    }


def put_through_trials(results: Results, name: str, ours: Orderly):
    """The probe's waits are taken apart for each trial, and the worst trial counts."""
    os.sync()
    leader, worst = ours.leader(), (0.0, 0.0)
    ours.address = ";".join(f"127.0.0.1{n}:19876" for n in ours.processes)
    with (
        callers.probe((leader + 1) % 3) as waits,
        ours.watching_memory(ours.processes[leader].pid) as peaks,
        machine.watching_syncs(ours.folder) as syncs,
    ):
        for trial, work in trials(ours, leader).items():
            if trial == "redrive":
                for replica, process in ours.processes.items():
                    machine.evict(process.pid, ours.folder / str(replica))
            waits()
            syncs.clear()
            began = time.monotonic()
            work()
            seconds = time.monotonic() - began
            time.sleep(max(0, 3 - seconds))
            taken = waits()
            p99 = statistics.quantiles(taken, n=100, method="inclusive")[98] * 1000
            print(f"{name}: {trial} took {seconds:.1f} s, with a p99 of {p99:.0f} ms and {max(taken):.3f} s at worst")
            worst = max(worst, (p99, max(syncs) * 1000))
    with callers.probe((leader + 1) % 3) as waits:
        waits()
        ours.kill(leader)
        time.sleep(8)
        pause = max(waits())
    if any(process.poll() is not None for process in ours.processes.values()):
        raise RuntimeError((ours.folder / "output.log").read_text()[-3000:])
    # This counts from the founding, and so covers the loading too.
    elections = ours.leaderships() - 1
    results.add(f"{name}/ours", p99=worst[0], sync=worst[1], seconds=pause, elections=elections, heap=peaks["RssAnon"])
    results.add(f"{name}-restart/ours", seconds=ours.start(leader))


def topics(results: Results):
    """20,000 topics of 4 queues, with a message in each queue"""
    with shard() as ours:
        # The shard has three topics already, and one of dead letters.
        names = [f"t{number}" for number in range(20_000 - 4)]
        ours.apply(("Topic", name, {"queues": 4}) for name in names)
        messages = [{"key": key, "body": "x"} for key in "abcd"]
        callers.for_each(names, lambda caller, name: caller.post(f"topics/{name}/send", messages=messages))
        indexes = [ours.folder / str(replica) / "index" for replica in ours.processes]
        wait_for("the index files", lambda: all(len(os.listdir(index)) >= 4 * len(names) for index in indexes), 1)
        put_through_trials(results, "topics", ours)


def groups(results: Results):
    """10,000 groups, each with a worker that waits"""
    with shard() as ours:
        places = [(f"g{number}", f"t{number % 100}") for number in range(10_000 - 2)]
        ours.apply(("Topic", f"t{number}", {"queues": 8}) for number in range(100))
        ours.apply(("ConsumerGroup", group, {"topics": [topic]}) for group, topic in places)
        with callers.workers(places):
            time.sleep(12)
            put_through_trials(results, "groups", ours)


def pairs(results: Results):
    """1,000 groups that each have progress in 1,000 queues, and a worker that waits"""
    with shard() as ours:
        places = [(f"g{number}", "wide") for number in range(1000)]
        ours.apply([("Topic", "wide", {"queues": 1000})])
        ours.apply(("ConsumerGroup", group, {"topics": [topic]}) for group, topic in places)
        callers.for_each(places, lambda caller, place: caller.handle(place[0], DONE, topic="wide", waitMs=0), 2)
        with callers.workers(places):
            time.sleep(3)
            put_through_trials(results, "pairs", ours)


def failing_keys(results: Results):
    """Five million keys, whose every handler fails with a long error"""
    with shard() as ours:
        group = {"topics": ["failing"], "ordering": "Key"}
        ours.apply([("Topic", "failing", {"queues": 32}), ("ConsumerGroup", "failing", group)])
        send_keys(ours, "failing", 5_000_000)
        fail_all("failing", {"outcome": "retry", "afterMs": 600_000, "error": "connection refused " * 20})
        with callers.workers([("failing", "failing")] * 8):
            put_through_trials(results, "failing-keys", ours)


def declare_unordered(ours: Orderly, name: str):
    ours.apply([("Topic", name, {"queues": 8}), ("ConsumerGroup", name, {"topics": [name], "ordering": "None"})])
    ours.topics.add(name)


def delays(results: Results):
    """Ten million pending delays"""
    with shard() as ours:
        declare_unordered(ours, "pending")
        ours.bench("send", "pending", 10_000_000, "--size 24 --batch 500 --in-flight 8 --delay 2h")
        put_through_trials(results, "delays", ours)


def due_delays(results: Results):
    """How late 100,000 delays a second reach their handler, on one replica and on three"""
    for replicas in 1, 3:
        with Orderly(replicas=replicas, memory=GIB) as ours:
            declare_unordered(ours, "due")
            due = ours.bench("live", "due", 1_500_000, "--size 100 --batch 100 --rate 100000 --delay 5s")
            results.add(f"due-{replicas}/ours", p99=due["p99"] - 5000, elections=ours.leaderships() - 1)


def idle_workers(results: Results):
    """A message's CPU with 10 and with 5,000 idle workers, over HTTP and in Rust"""

    def cpu_of_message(ours: Orderly, topic: str) -> float:
        """At 500 a second, and with all that the idle workers cost meanwhile."""
        return ours.bench("send", topic, 10_000, "--size 100 --rate 500", **NATIVE)["cpu"]

    for count in 10, 5_000:
        with shard() as ours:
            for name, ordering in [("http", "Key"), ("key", "Key"), ("queue", "Queue")]:
                group = {"topics": [name], "ordering": ordering}
                ours.apply([("Topic", name, {"queues": 64}), ("ConsumerGroup", name, group)])
                ours.topics.add(name)
            with callers.workers([("http", "http")] * count):
                time.sleep(1 + count / 1000)
                results.add(f"{count}-http-workers/ours", cpu=cpu_of_message(ours, "http"))
                if count > 10:
                    put_through_trials(results, "idle-workers", ours)
            for name in "key", "queue":
                members = ours.spawn(ours.bench_command("consume", name, 1 << 30, f"--consumers {count}", **NATIVE))
                wait_for("members", lambda: status(ours, f"group {name}").get("members") == count, 0.5)  # noqa: B023
                results.add(f"{count}-{name}-members/ours", cpu=cpu_of_message(ours, name))
                members.kill()


def slow_election(results: Results):
    """An election when every sync takes 250 ms longer. Needs strace"""
    syncs = "fsync,fdatasync"
    wrapper = f"strace -D -f -qq -o /dev/null --seccomp-bpf -e trace={syncs} -e inject={syncs}:delay_exit=250000"
    with Orderly(replicas=3, wrapper=wrapper) as ours:
        for _ in range(results.rounds):
            leader, before, began = ours.leader(), ours.leaderships(), time.monotonic()
            ours.kill(leader)
            wait_for("a leader", lambda: ours.leaderships() > before, 0.02)  # noqa: B023
            results.add("slow-election/ours", seconds=time.monotonic() - began)
            ours.start(leader)


SUITES = [topics, groups, pairs, failing_keys, delays, due_delays, idle_workers, slow_election]
