"""Measures the chart on the test cluster, for the figures in docs/kubernetes.md. Needs root and a release build.

ORDERLY_BIN=target/release/orderly PYTHONPATH=tests/clients python3 tests/kube/bench.py kill roll operator blocked
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from kube import GROUP, INSIDE, TOPIC, Release, as_list, group, running_cluster, topic
from orders import longest_pause, orders
from stock import Consumer, Producer, wait_for
from traffic import Traffic, stock_clients


def report(what: str, seconds: list[float]):
    print(
        f"{what}: median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s of {len(seconds)}", flush=True
    )


def pauses(release: Release, name: str, rounds: int, home: Path, disturb):
    """Disturbs the shard while the Rust and the Java client each send and consume."""
    rust_name, java_name = f"{name}-rust", f"{name}-java"
    release.declare(topic(rust_name), group(rust_name, rust_name), topic(java_name), group(java_name, java_name))
    found = defaultdict(list)
    with Traffic(release, "rust", rust_name, home) as rust, Traffic(release, "java5", java_name, home) as java:
        for _ in range(rounds):
            leader = release.wait_in_sync(rust_name)
            rust.wait_flowing()
            java.wait_flowing()
            began = time.time()
            disturb(leader)
            release.wait_in_sync(rust_name)
            rust.wait_flowing()
            java.wait_flowing()
            found["Rust, send to handler"].append(rust.longest_pause(began))
            found["Java, send to handler"].append(java.longest_pause(began))
            sends = [send.ended for send in java.producer.sends if not send.error and send.ended > began]
            found["Java, sends"].append(longest_pause([began, *sends]))
            print(name, {what: round(seconds[-1], 3) for what, seconds in found.items()}, flush=True)
        rust.check()
        java.check()
    for what, seconds in found.items():
        report(f"{name}, {what}", seconds)
    failed = sum(bool(send.error) for send in java.producer.sends)
    print(f"{name}: {failed} of {len(java.producer.sends)} Java sends failed")


def kill(release: Release, rounds: int, home: Path):
    pauses(release, "kill", rounds, home, release.crash)


def roll(release: Release, rounds: int, home: Path):
    pauses(release, "roll", rounds, home, lambda _: release.roll())


def rates(release: Release, rounds: int, _: Path):
    """`orderly bench` through the Service, with credentials. Each round sends 1 KiB messages and consumes them."""
    for name, flags in {"single": [], "batched": ["--batch=64"]}.items():
        release.declare(topic(name, 8))
        found = defaultdict(list)
        for _ in range(rounds):
            lines = release.orderly("bench", "--topic", name, "--group", name, "--output=json", *flags).splitlines()
            for figures in map(json.loads, lines):
                found[figures["work"]].append(figures["perSecond"])
        for work, each in found.items():
            print(f"{name}, {work}: {statistics.median(each):,.0f}/s ({min(each):,.0f} to {max(each):,.0f})")


def operator(release: Release, rounds: int, _: Path):
    """Times run from when the API server shows a resource, as a watch sees it, to when it shows it Ready."""
    release.declare(topic("first"), group("first", "first"))
    columns = '-ojsonpath={.metadata.name} {.status.conditions[?(@.type=="Ready")].status}{"\\n"}'

    def until_ready(kind: str, resources: list[dict]) -> float:
        watch = [*INSIDE, "kubectl", "-n", release.namespace, "get", kind, "--watch", columns]
        create = [*INSIDE, "kubectl", "-n", release.namespace, "create", "-f-"]
        waiting, began = {each["metadata"]["name"] for each in resources}, None
        with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
            watcher.stdout.readline()
            with subprocess.Popen(create, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as creator:
                creator.stdin.write(as_list(resources))
                creator.stdin.close()
                while waiting:
                    name, *ready = watcher.stdout.readline().split()
                    began = began or (name in waiting and time.time())
                    waiting -= {name} if ready == ["True"] else set()
                elapsed = time.time() - began
            watcher.kill()
        return elapsed

    report("one Topic", [until_ready(TOPIC, [topic(f"single-{n}", 8)]) for n in range(rounds)])
    topics = until_ready(TOPIC, [topic(f"many-{n}", 8) for n in range(1_000)])
    groups = until_ready(GROUP, [group(f"many-{n}", f"many-{n}") for n in range(200)])
    print(f"1,000 Topics: {topics:.1f} s; then 200 groups: {groups:.1f} s", flush=True)

    [pod] = release.pods("operator")
    container = pod["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    [process] = [each.parent for each in Path("/proc").glob("[0-9]*/cgroup") if container in read(each)]

    def cpu_seconds() -> float:
        return sum(map(int, read(process / "stat").split()[13:15])) / os.sysconf("SC_CLK_TCK")

    def versions() -> set[str]:
        return {each["metadata"]["resourceVersion"] for each in release.get("orderlymq")["items"]}

    time.sleep(5)
    before, cpu = versions(), cpu_seconds()
    time.sleep(30)
    cpu = cpu_seconds() - cpu
    memory = {name: int(kib) // 1024 for name, kib in re.findall(r"(VmRSS|VmHWM):\s+(\d+)", read(process / "status"))}
    print(f"idle for 30 s: {len(versions() - before)} writes, {cpu / 30:.2%} of a core, MiB {json.dumps(memory)}")


def read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""  # The process has ended.


def blocked(release: Release, _: int, home: Path):
    """Times run from a message's first failure to the condition Blocked."""
    for client, reason in [("java-grpc", "Retrying"), ("java5", "Stalled")]:
        release.declare(topic(client, 1), group(client, client))
        address, options = stock_clients(release, client, home)
        with (
            Producer(client, address, client, **options) as producer,
            Consumer(client, address, client, client, handler=lambda _: False, **options) as consumer,
        ):
            producer.send_all(orders([1]))
            first = wait_for("a failure", lambda: consumer.handlings)[0]
            release.wait_condition(GROUP, client, "Blocked", reason)
            print(f"blocked, {client}: {time.time() - first.started:.1f} s", flush=True)


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in [kill, roll, rates, operator, blocked]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    with running_cluster(), Release("bench") as installed, tempfile.TemporaryDirectory() as scratch:
        for chosen in arguments.names:
            benchmarks[chosen](installed, arguments.rounds, Path(scratch))
