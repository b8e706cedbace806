"""Suites that set this broker beside Apache RocketMQ or Apache Kafka."""

import time

import machine
from brokers import KAFKA_JARS, ROCKETMQ_JARS, Broker, Kafka, Orderly, RocketMQ
from machine import KIB, MIB
from results import Results, Trial


def sending(broker: Broker, topic: str, flags: str = "", **options) -> Trial:
    """Times sends. They score only if they can then be consumed, all of them and in order."""

    def trial(messages):
        figures = broker.bench("send", topic, messages, flags, **options)
        broker.bench("consume", topic, messages, flags, **options)
        return figures

    return trial


def consuming(broker: Broker, topic: str, backlog: int, from_disk: bool = False, **options) -> Trial:
    """Times a new group's way through a backlog."""
    broker.bench("send", topic, backlog, "--batch 64", **options)

    def trial(_):
        if from_disk:
            machine.evict(broker.pids[0], broker.folder)
        before = machine.bytes_read(broker.pids[0])
        figures = broker.bench("consume", topic, backlog, f"--group g{time.time_ns()}", **options)
        if from_disk and machine.bytes_read(broker.pids[0]) - before < 0.8 * backlog * KIB:
            raise RuntimeError(f"{broker.name} read from the page cache; this suite needs root")
        return figures

    return trial


def disk(broker: Broker, size: int) -> Trial:
    """The KiB a second that synced writes of `size` reach."""
    return lambda _: {"rate": machine.synced_writes_per_second(broker.folder, size) * size / KIB}


def single(results: Results):
    """Single sends and latency, beside RocketMQ with SYNC_FLUSH"""
    with Orderly() as ours, RocketMQ() as theirs:
        both = ours, theirs
        with ours.watching_memory() as our_peaks, theirs.watching_memory() as their_peaks:
            results.alternate({f"send-64/{broker.name}": sending(broker, "many") for broker in both})
        for broker, peaks in (ours, our_peaks), (theirs, their_peaks):
            results.add(f"send-64/{broker.name}", heap=peaks["RssAnon"], resident=peaks["VmRSS"])
        results.alternate({"send-64/disk": disk(ours, 64 * KIB)}, cold=False)
        trials = {f"send-1/{broker.name}": sending(broker, "one", "--in-flight 1", queues=1) for broker in both}
        results.alternate(trials, cold=False)

        flags = f"--rate {int(results.median('send-64/rocketmq/rate') / 2)} --in-flight 1024"
        trials = {f"latency/{b.name}": lambda messages, b=b: b.bench("live", "live", messages, flags) for b in both}
        results.alternate(trials, cold=False)


def backlog(results: Results):
    """Orderly consumption from the page cache and from disk, beside RocketMQ (needs root)"""
    with Orderly() as ours, RocketMQ() as theirs:
        for work, from_disk in ("cached", False), ("uncached", True):
            trials = {f"{work}/{b.name}": consuming(b, work, 500_000, from_disk) for b in (ours, theirs)}
            results.alternate(trials, cold=not from_disk)


def java(results: Results):
    """RocketMQ's Java client, sending and consuming"""

    def carrying(broker: Broker) -> Trial:
        broker.bench("backlog", "java", 1)
        # That message would fail the client's own check, so the group of that name has passed it.
        ask = broker.java(ROCKETMQ_JARS, "StockLoad", broker.address, "java")

        def trial(messages):
            sent, consumed = ask("send", "java", messages), ask("consume", "java", messages)
            return {"rate": sent["rate"], "cpu": sent["cpu"] + consumed["cpu"]}

        return trial

    with Orderly() as ours, RocketMQ() as theirs:
        trials = {f"java/{broker.name}": carrying(broker) for broker in (ours, theirs)}
        results.size(trials["java/ours"], results.warm_up, 600_000)
        results.alternate(trials)


def unsynced(results: Results):
    """1,024 sends in flight, beside RocketMQ with ASYNC_FLUSH"""
    with Orderly() as ours, RocketMQ("ASYNC_FLUSH") as theirs:
        results.alternate({f"send-1024/{b.name}": sending(b, "many", "--in-flight 1024") for b in (ours, theirs)})


def replicated(results: Results):
    """Three synced replicas, beside three of RocketMQ"""
    with Orderly(replicas=3) as ours, RocketMQ(replicas=3) as theirs:
        results.alternate({f"three/{broker.name}": sending(broker, "many") for broker in (ours, theirs)})


def batched(results: Results):
    """Batched sends over 64 queues, beside Kafka"""
    with Orderly() as ours, Kafka() as kafka:
        ask = kafka.java(KAFKA_JARS, "KafkaLoad", kafka.address)

        def to(topic: str) -> Trial:
            return lambda messages: (ask("send", topic, messages), ask("consume", topic, messages))[0]

        trials = {"batched/ours": sending(ours, "wide", "--batch 64", queues=64, stock=False)}
        with ours.watching_memory() as peaks:
            results.alternate(trials | {"batched/kafka": to("synced"), "batched/kafka-unsynced": to("unsynced")})
        results.add("batched/ours", heap=peaks["RssAnon"])
        results.alternate({"batched/disk": disk(ours, MIB)}, cold=False)


def start(results: Results):
    """Time until an empty broker serves, beside RocketMQ"""
    for _ in range(results.rounds):
        for kind in Orderly, RocketMQ:
            with kind() as broker:
                results.add(f"start/{broker.name}", seconds=broker.start_seconds)


SUITES = [single, backlog, java, unsynced, replicated, batched, start]
