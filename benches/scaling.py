"""Suites for topics with slots."""

import asyncio
import json
import random
import subprocess
import time
from collections import Counter

from brokers import ROCKETMQ_JARS, Orderly, RocketMQ
from callers import Caller
from results import Results


def declare(broker: Orderly | RocketMQ, queues: int):
    if isinstance(broker, Orderly):
        broker.apply([("Topic", "orders", {"slots": 256, "queues": queues})])
        broker.topics.add("orders")
    else:
        broker.mqadmin(f"updateTopic -c DefaultCluster -t orders -r {queues} -w {queues}")


def grow(results: Results):
    """4 queues become 64 under a Java application, here and on RocketMQ"""
    for _ in range(results.rounds):
        for start in Orderly, RocketMQ:
            with start() as broker:
                declare(broker, 4)
                load = broker.converse(ROCKETMQ_JARS, "GrowingLoad", broker.address, "orders")

                def after(seconds, load=load):
                    time.sleep(seconds)
                    return load("figures")

                load("started")
                after(results.warm_up)
                before, _, _ = after(5)
                edited = time.monotonic()
                declare(broker, 64)
                _, pause, _ = after(edited + 55 - time.monotonic())
                rate, last_pause, overtaken = after(5)
                figures = {"factor": rate / before, "seconds": max(pause, last_pause), "overtaken": overtaken}
                results.add(f"grow/{broker.name}", rate=rate, **figures)


def grow_rust(results: Results):
    """the same edit under the Rust client"""
    for _ in range(results.rounds):
        with Orderly() as broker:
            declare(broker, 4)
            command = broker.bench_command("live", "orders", 3000, "--rate 400 --handler-wait 5ms", stock=False)
            with subprocess.Popen(command, stdout=subprocess.PIPE) as bench:
                time.sleep(4)
                declare(broker, 64)
                latency = json.loads(bench.stdout.readlines()[-1])["latencyMillis"]
            results.add("grow-rust/ours", seconds=latency["max"] / 1000)


def java_hash(key: str) -> int:
    return abs((sum(ord(letter) * 31**at for at, letter in enumerate(reversed(key))) + 2**31) % 2**32 - 2**31)


def balance(results: Results):
    """skewed keys, with balancing on"""

    async def skew(keys: list[str], weights: list[float], seconds: float) -> float:
        """The busiest queue's sends, as a multiple of the mean."""
        caller, counts, end = Caller(), Counter(), time.monotonic() + seconds
        while time.monotonic() < end:
            messages = [{"key": key, "body": "x"} for key in random.choices(keys, weights, k=100)]
            stored = await caller.post("topics/orders/send", messages=messages)
            counts.update(message["queue"] for message in stored["messages"])
            await asyncio.sleep(0.05)
        return max(counts.values()) * 8 / counts.total()

    for _ in range(results.rounds):
        keys = [f"customer-{random.getrandbits(32)}" for _ in range(400)]
        shares = [(java_hash(key) % 8 == 0, random.expovariate()) for key in keys]
        totals = {side: sum(share for is_hot, share in shares if is_hot == side) for side in (True, False)}
        weights = [share / totals[is_hot] for is_hot, share in shares]
        with Orderly() as broker:
            broker.apply([("Topic", "orders", {"slots": 256, "queues": 8, "balance": True})])
            before, _, after = (asyncio.run(skew(keys, weights, seconds)) for seconds in (10, 35, 10))
        results.add("unbalanced/ours", skew=before)
        results.add("balanced/ours", skew=after)


def slots(results: Results):
    """what slots cost a Java selector send"""
    specs = {"no-slots": {}, "256-slots": {"slots": 256}, "1024-slots": {"slots": 1024}}
    with Orderly() as broker:
        broker.apply(("Topic", name, {"queues": 8, **spec}) for name, spec in (specs | {"idle": {}}).items())
        ask = broker.java(ROCKETMQ_JARS, "StockLoad", broker.address, "idle")
        trials = {f"{name}/ours": lambda count, name=name: ask("send", name, count) for name in specs}
        for trial in trials.values():
            results.size(trial, results.warm_up / 2, 600_000)
        results.alternate(trials)


SUITES = [grow, grow_rust, balance, slots]
