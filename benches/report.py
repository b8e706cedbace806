"""Turns saved figures into the tables of docs/performance.md, between its markers, and into its chart."""

import itertools
import math
import re
from pathlib import Path
from statistics import median

DOCS = Path(__file__).resolve().parents[1] / "docs"
UNITS = {
    "rate": "/s",
    "cpu": " µs",
    "p99": " ms",
    "seconds": " s",
    "heap": " MiB",
    "resident": " MiB",
    "elections": "",
    "sync": " ms",
    "factor": "x",
    "skew": "x",
    "overtaken": "",
}

# Title, `work/broker/measure`, what it is set beside, and the factor by which ours should be better.
COMPARISONS = [
    ("Single sends, 64 in flight", "send-64/ours/rate", "rocketmq", "RocketMQ SYNC_FLUSH", 4),
    ("Single sends, 64 in flight", "send-64/ours/rate", "disk", "the disk's limit", 0.25),
    ("Single sends, 1,024 in flight", "send-1024/ours/rate", "rocketmq", "RocketMQ ASYNC_FLUSH", 2),
    ("One send at a time", "send-1/ours/rate", "rocketmq", "RocketMQ SYNC_FLUSH", 2),
    ("Three replicas, 64 in flight", "three/ours/rate", "rocketmq", "RocketMQ, three synced", 3),
    ("Batched sends, 64 queues", "batched/ours/rate", "kafka", "Kafka, flush per write", 2),
    ("Batched sends, 64 queues", "batched/ours/rate", "kafka-unsynced", "Kafka, unsynced", None),
    ("Batched sends, 64 queues", "batched/ours/rate", "disk", "the disk's limit", 0.5),
    ("Backlog from the page cache", "cached/ours/rate", "rocketmq", "RocketMQ", 3),
    ("Backlog from disk", "uncached/ours/rate", "rocketmq", "RocketMQ", 3),
    ("Send to handler, p99", "latency/ours/p99", "rocketmq", "RocketMQ SYNC_FLUSH", 3),
    ("Java client, broker CPU a message", "java/ours/cpu", "rocketmq", "RocketMQ SYNC_FLUSH", 4),
    ("Resident memory, 64 in flight", "send-64/ours/resident", "rocketmq", "RocketMQ, 2 GiB heap", None),
    ("Start", "start/ours/seconds", "rocketmq", "RocketMQ's broker", 20),
]

# Title, figure, and its target: a number, or a share of another figure.
OWN = [
    ("Queue order, 8 queues, 5 ms handler", "queue-order/ours/rate", None),
    ("Key order, the same", "key-order/ours/rate", 40_000),
    ("Key order, all keys in one queue", "key-order-one-queue/ours/rate", 32_000),
    ("Key order, behind a stuck key with a million messages", "stuck/ours/rate", (0.9, "key-order/ours/rate")),
    ("Hand-over from a leaving member", "leave/ours/seconds", 0.2),
    ("Hand-over from a killed member, 5 s lease", "kill/ours/seconds", 6),
    ("A new replica copies 5 GiB, in MB", "catch-up/ours/rate", 200),
    ("Recovery after a kill, 10 GiB stored", "recovery/ours/seconds", 2),
    ("Ten producers, 80 queues", "80-queues/ours/rate", None),
    ("Ten producers, 10,000 queues", "10000-queues/ours/rate", (0.7, "80-queues/ours/rate")),
    ("Rust producer, 64 in flight", "no-reader/ours/rate", None),
    ("The same, beside a reader from disk", "lagging-reader/ours/rate", (0.7, "no-reader/ours/rate")),
    ("Peak heap: 64 in flight", "send-64/ours/heap", 128),
    ("Peak heap: batched sends and their consumption", "batched/ours/heap", 128),
    ("Peak heap: the Key order runs, with the stuck key", "stuck/ours/heap", 128),
    ("Peak heap: 10,000 queues", "10000-queues/ours/heap", 128),
]

SIZES = {64: "64 B", 1 << 10: "1 KiB", 1 << 16: "64 KiB", 1 << 22: "4 MiB"}
PROTOCOLS = {"remoting": "Remoting", "grpc": "gRPC", "http": "HTTP"}
LINES = 1_000, 50_000, 500_000
COMMANDS = {
    "send": "send",
    "consume": "consume",
    "filter": "consume --tags RARE",
    "query": "query --key",
    "reset": "group reset",
    "redrive": "dlq redrive --all",
}
WIDE = [
    *((f"Rust producer, bodies of {name}", f"size-{size}/ours/rate", None) for size, name in SIZES.items()),
    *((f"1,000 in flight, connections: {n:,}", f"connections-{n}/ours/rate", None) for n in (1, 30, 1000)),
    ("Rust producer, 64 in flight, plain", "plain/ours/rate", None),
    ("The same with TLS and credentials", "tls/ours/rate", None),
    ("Three replicas, 64 stock sends in flight, relayed by a follower", "relayed/ours/rate", None),
    ("Rust consumer, backlog of 500,000", "native-consume/ours/rate", None),
    ("Rust consumer, backlog of ten million", "ten-million/ours/rate", None),
]

SCALING = [
    ("Java, 4 queues become 64: rate within 60 s", "grow/ours/rate", None),
    ("The same, as a multiple of the rate before", "grow/ours/factor", 12),
    ("The longest pause of a key", "grow/ours/seconds", 6),
    ("Overtaken messages", "grow/ours/overtaken", None),
    ("RocketMQ SYNC_FLUSH, the same edit: rate within 60 s", "grow/rocketmq/rate", None),
    ("The longest pause of a key there", "grow/rocketmq/seconds", None),
    ("Overtaken messages there", "grow/rocketmq/overtaken", None),
    ("Rust, the same edit: longest time from send to handler", "grow-rust/ours/seconds", 0.2),
    ("The busiest of 8 queues over their mean, before balancing", "unbalanced/ours/skew", None),
    ("The same, 45 s after the load began", "balanced/ours/skew", 1.5),
    ("Java selector sends, 8 queues without slots", "no-slots/ours/rate", None),
    ("The same with 256 slots", "256-slots/ours/rate", (0.9, "no-slots/ours/rate")),
    ("The same with 1,024 slots", "1024-slots/ours/rate", (0.9, "no-slots/ours/rate")),
]

LOADS = {
    "topics": "20,000 topics of 4 queues",
    "groups": "10,000 groups, each with a worker",
    "pairs": "A million pairs of group and queue",
    "failing-keys": "Five million failing keys",
    "delays": "Ten million pending delays",
    "idle-workers": "5,000 idle workers",
}
WORKERS = {
    "http-workers": "HTTP workers",
    "key-members": "Rust consumers in key order",
    "queue-members": "Rust consumers in queue order",
}
AT_LIMITS = [
    ("100,000 delays a second on one replica: lateness at the handler, p99", "due-1/ours/p99", None),
    ("The same on three replicas", "due-3/ours/p99", None),
    ("Elections meanwhile", "due-3/ours/elections", None),
    ("From a leader's death to the next, with syncs of 250 ms", "slow-election/ours/seconds", 5),
]


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def unit(name: str) -> str:
    return UNITS[name.rsplit("/", 1)[1]]


def cell(saved: dict, name: str) -> str:
    values = saved[name]
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + unit(name) + spread


def cpu(saved: dict, name: str) -> str:
    name = name.rsplit("/", 1)[0] + "/cpu" if name.endswith("/rate") else ""
    return number(median(saved[name])) if name in saved else "–"  # noqa: RUF001


def advantage(name: str, ours: float, theirs: float) -> float:
    return ours / theirs if name.endswith(("/rate", "/factor")) else theirs / ours


def judged(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def compared(saved: dict):
    for title, ours, peer, label, target in COMPARISONS:
        theirs = ours.replace("/ours/", f"/{peer}/")
        if ours in saved and theirs in saved:
            yield title, ours, theirs, label, advantage(ours, median(saved[ours]), median(saved[theirs])), target


def peers_table(saved: dict) -> str:
    rows = []
    for title, ours, theirs, label, factor, target in compared(saved):
        verdict = judged(f"{target}x", factor >= target) if target else ""
        cpus = f"{cpu(saved, ours)} / {cpu(saved, theirs)}"
        rows.append([title, cell(saved, ours), label, cell(saved, theirs), f"{number(factor)}x", verdict, cpus])
    return table(["Work", "OrderlyMQ", "Beside", "Theirs", "Advantage", "Target", "CPU µs, ours / theirs"], rows)


def own_table(saved: dict, lines: list) -> str:
    rows = []
    for title, name, target in (line for line in lines if line[1] in saved):
        goal, verdict = target, ""
        if isinstance(target, tuple):
            goal = target[0] * median(saved[target[1]])
        if goal:
            verdict = judged(number(goal) + unit(name), advantage(name, median(saved[name]), goal) >= 1)
        rows.append([title, cell(saved, name), cpu(saved, name), verdict])
    columns = 4 if any(row[3] for row in rows) else 3
    return table(["Work", "Result", "CPU µs", "Target"][:columns], [row[:columns] for row in rows])


def protocols_table(saved: dict) -> str:
    rows = []
    for batch, (protocol, name) in itertools.product((1, 32), PROTOCOLS.items()):
        row = [str(batch), name]
        for work in "send", "consume":
            ours, remoting = (f"{each}-{work}-{batch}/ours/cpu" for each in (protocol, "remoting"))
            if ours in saved:
                row += [cell(saved, ours), f"{median(saved[ours]) / median(saved[remoting]):.1f}x"]
        rows.append(row)
    return table(["Messages a request", "Protocol", "Send", "Of Remoting", "Consume", "Of Remoting"], rows)


def commands_table(saved: dict) -> str:
    rows = []
    for step, command in COMMANDS.items():
        names = (f"{step}-{lines}-lines/ours/seconds" for lines in LINES)
        rows.append([f"`orderly {command}`", *(cell(saved, name) for name in names if name in saved)])
    return table(["Messages of 100 B", *(f"{lines:,}" for lines in LINES)], rows)


def limits_table(saved: dict) -> str:
    rows = []
    for load, title in ((load, title) for load, title in LOADS.items() if f"{load}/ours/p99" in saved):
        p99, pause, elections, heap = (f"{load}/ours/{figure}" for figure in ["p99", "seconds", "elections", "heap"])
        met = max(saved[p99]) < 50 and max(saved[pause]) < 2 and set(saved[elections]) == {1}
        names = [p99, f"{load}/ours/sync", pause, elections, heap, f"{load}-restart/ours/seconds"]
        rows.append([title, *(cell(saved, name) for name in names), "met" if met else "**missed**"])
    return table(["Load", "Worst p99", "Slowest sync", "Pause", "Elections", "Peak heap", "Restart", "Target"], rows)


def workers_table(saved: dict) -> str:
    rows = []
    for kind, title in WORKERS.items():
        few, many = (f"{count}-{kind}/ours/cpu" for count in (10, 5000))
        if many in saved:
            factor = median(saved[many]) / median(saved[few])
            rows.append([title, cell(saved, few), cell(saved, many), f"{factor:.1f}x", judged("2x", factor <= 2)])
    return table(["Idle consumers", "With 10", "With 5,000", "Factor", "Target"], rows)


def chart(saved: dict) -> str:
    """One bar for each advantage over a peer, on a logarithmic scale from the line of parity."""
    rows = [row for row in compared(saved) if "/disk/" not in row[2]]
    height = 26 * len(rows) + 50

    def x(factor):
        return round(500 + 36 * math.log2(max(factor, 0.25)))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="900" height="{height}" style="font: 13px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Times better than the peer. A black mark is the target.</text>',
        f'<path d="M{x(1)} 32V{height - 8}" stroke="#888"/>',
    ]
    for row, (title, _, _, label, factor, target) in enumerate(rows):
        y, colour = 38 + 26 * row, "#3a7ca5" if factor >= (target or 1) else "#d1803a"
        parts += [
            f'<text x="10" y="{y + 14}">{title} <tspan fill="#666">({label})</tspan></text>',
            f'<rect x="{min(x(1), x(factor))}" y="{y}" width="{abs(x(factor) - x(1))}" height="18" fill="{colour}"/>',
            f'<text x="{x(max(factor, target or 1)) + 8}" y="{y + 14}">{number(factor)}x</text>',
        ]
        if target:
            parts.append(f'<path d="M{x(target)} {y - 2}v22" stroke="black" stroke-width="2"/>')
    return "\n".join([*parts, "</svg>\n"])


def write(saved: dict):
    page = DOCS / "performance.md"
    blocks = {
        "hardware": f"Measured on {saved['hardware']}.",
        "peers": peers_table(saved),
        "alone": own_table(saved, OWN),
        "wide": own_table(saved, WIDE),
        "scaling": own_table(saved, SCALING),
        "protocols": protocols_table(saved),
        "commands": commands_table(saved),
        "limits": limits_table(saved),
        "workers": workers_table(saved),
        "timing": own_table(saved, AT_LIMITS),
    }
    text = re.sub(
        r"<!-- (\w+) -->.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n{blocks[m[1]]}\n<!-- end -->",
        page.read_text(),
        flags=re.S,
    )
    page.write_text(text)
    (DOCS / "performance.svg").write_text(chart(saved))
