"""Starts each broker in a folder of its own, drives it, and removes it again."""

import json
import os
import re
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterable
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import machine

ROOT = Path(__file__).resolve().parents[1]
BUILT = ROOT / "target" / "benches"
ORDERLY = os.environ["ORDERLY_BIN"]
KAFKA_JARS = (BUILT / "kafka.classpath").read_text()
ROCKETMQ_JARS = (ROOT / "target" / "clients" / "apache.classpath").read_text()


def wait_for(what: str, condition, pause: float = 0.002):
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(pause)


class Broker(ExitStack):
    name: str
    address: str
    pids: list[int]

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=BUILT)))
        self.topics: set[str] = set()

    def spawn(self, command: list, **options) -> subprocess.Popen:
        log = self.enter_context((self.folder / "output.log").open("a"))
        process = subprocess.Popen(list(map(str, command)), text=True, **{"stdout": log, "stderr": log} | options)
        self.callback(process.wait)
        self.callback(process.terminate)
        return process

    def cpu_seconds(self) -> float:
        return sum(map(machine.cpu_seconds, self.pids))

    @contextmanager
    def watching_memory(self, pid: int | None = None):
        """Yields the peaks of one process, or of the first, in MiB."""
        peaks, done = {"RssAnon": 0.0, "VmRSS": 0.0}, threading.Event()
        pid = pid or self.pids[0]

        def watch():
            while not done.wait(0.05):
                peaks.update({kind: max(peak, machine.memory_mib(pid, kind)) for kind, peak in peaks.items()})

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield peaks
        finally:
            done.set()
            watcher.join()

    def bench_command(self, work: str, topic: str, messages: int, flags: str = "", queues=8, stock=True) -> list[str]:
        """`orderly bench`, which fails unless every message that it should consume comes, and in order."""
        line = f"bench {work} --topic {topic} --messages {messages} --output json {flags}"
        line += f" --{'stock' if stock else 'server'} {self.address}"
        line += "" if "--group" in flags else f" --group {topic}"
        line += "" if topic in self.topics else f" --queues {queues}"
        self.topics.add(topic)
        return [ORDERLY, *line.split()]

    def bench(self, work: str, topic: str, messages: int, flags: str = "", **options) -> dict[str, float]:
        """The figures of the last phase: its rate, its p99 latency if it has one, and the broker's CPU a message."""
        before = self.cpu_seconds()
        output = subprocess.check_output(self.bench_command(work, topic, messages, flags, **options))
        cpu = (self.cpu_seconds() - before) / messages * 1e6
        figures = json.loads(output.splitlines()[-1])
        latency = {"p99": figures["latencyMillis"]["p99"]} if "latencyMillis" in figures else {}
        return {"rate": figures["perSecond"], "cpu": cpu, **latency}

    def converse(self, jars: str, *arguments: str):
        """Starts a Java program, and returns a function that gives it a line and reads the figures of its answer."""
        command = ["java", "-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", f"-Duser.home={self.folder}"]
        load = self.spawn(
            [*command, "-cp", f"{BUILT}:{jars}", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

        def ask(*words) -> list[float]:
            print(*words, file=load.stdin, flush=True)
            for line in load.stdout:
                if line.startswith("result "):
                    return list(map(float, line.split()[1:]))
            raise RuntimeError((self.folder / "output.log").read_text()[-3000:])

        return ask

    def java(self, jars: str, *arguments: str):
        """Starts a `Load`, and returns the function that asks it to send or consume."""
        load = self.converse(jars, *arguments)

        def ask(work: str, topic: str, messages: int) -> dict[str, float]:
            before = self.cpu_seconds()
            [rate] = load(work, topic, messages)
            return {"rate": rate, "cpu": (self.cpu_seconds() - before) / messages * 1e6}

        return ask


class Orderly(Broker):
    """With the defaults, so always synced. Replica `n` listens on 127.0.0.1n."""

    name = "ours"

    def __init__(self, replicas: int = 1, flags: str = "", memory: int | None = None, wrapper: str = ""):
        """Each replica gets a limit of `memory` bytes, and runs under the command `wrapper`."""
        super().__init__()
        self.replicas, self.flags, self.processes = replicas, flags.split(), {}
        limits = (self.enter_context(machine.memory_limit(memory)) if memory else [] for _ in range(replicas))
        self.prefixes = [[*limit, *wrapper.split()] for limit in limits]
        self.start_seconds = self.start(*range(replicas))

    @property
    def pids(self):
        return [process.pid for process in self.processes.values()]

    def start(self, *replicas: int) -> float:
        """Returns the seconds until all of them were ready."""
        began = time.monotonic()
        for n in replicas:
            flags = f"--listen 127.0.0.1{n} --remoting-port 19876"
            if self.replicas > 1:
                flags += f" --peers 127.0.0.1{{}} --peer-port 19877 --ordinal {n} --replicas {self.replicas}"
            command = [ORDERLY, "broker", "--data", self.folder / str(n), *flags.split(), *self.flags]
            self.processes[n] = self.spawn([*self.prefixes[n], *command])
        wait_for("the replicas to be ready", lambda: all(map(self.is_ready, replicas)))
        self.address = "127.0.0.10:19876"
        return time.monotonic() - began

    def is_ready(self, replica: int) -> bool:
        with suppress(OSError):
            self.get(replica, "readyz")
            return True
        return False

    def get(self, replica: int, path: str) -> bytes:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1{replica}:9090/{path}") as answer:
            return answer.read()

    def leaderships(self) -> int:
        """How often a replica has begun to lead."""
        return len(re.findall(r"(?<!longer) leading term=", (self.folder / "output.log").read_text()))

    def leader(self) -> int:
        return next(n for n in self.processes if re.search(rb"shard_leader\S* 1", self.get(n, "metrics")))

    def apply(self, resources: Iterable[tuple[str, str, dict]]):
        """Takes the kind, the name and the spec of each."""
        manifests = (
            {"apiVersion": "orderlymq.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            for kind, name, spec in resources
        )
        self.run("apply -f -", "\n---\n".join(map(json.dumps, manifests)).encode())

    def kill(self, replica: int):
        process = self.processes.pop(replica)
        process.kill()
        process.wait()

    def command(self, line: str) -> list[str]:
        return [ORDERLY, *line.split(), "--server", self.address]

    def run(self, line: str, stdin: bytes = b"") -> tuple[float, bytes]:
        """Returns the seconds that a command took, and its output."""
        began = time.perf_counter()
        output = subprocess.check_output(self.command(line), input=stdin)
        return time.perf_counter() - began, output


class RocketMQ(Broker):
    name = "rocketmq"
    address = "127.0.0.1:9876"

    def __init__(self, flush: str = "SYNC_FLUSH", replicas: int = 1):
        super().__init__()
        script = ROOT / "tests" / "clients" / "apache-rocketmq"
        process = self.spawn(
            [script, "run", self.folder, "--flush", flush, "--replicas", replicas], stdout=subprocess.PIPE
        )
        if process.stdout.readline() != "ready\n":
            raise RuntimeError((self.folder / "output.log").read_text())
        # From the broker's own start until it prints that it has booted, which leaves the name server out.
        began, booted = ((self.folder / name).stat().st_mtime for name in ("broker0.pid", "broker0.log"))
        self.start_seconds = booted - began
        self.pids = [int((self.folder / f"broker{n}.pid").read_text()) for n in range(replicas)]

    def mqadmin(self, line: str):
        java = ["java", f"-Duser.home={self.folder}", "-cp", ROCKETMQ_JARS]
        command = [*java, "org.apache.rocketmq.tools.command.MQAdminStartup", *line.split(), "-n", self.address]
        if "success" not in (output := subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)):
            raise RuntimeError(output)


class Kafka(Broker):
    name = "kafka"
    address = "127.0.0.1:9092"

    def __init__(self):
        super().__init__()
        settings = self.folder / "server.properties"
        settings.write_text(f"""
            process.roles=broker,controller
            node.id=1
            listeners=PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:9093
            controller.listener.names=CONTROLLER
            controller.quorum.voters=1@127.0.0.1:9093
            log.dirs={self.folder}/logs
            socket.send.buffer.bytes=-1
            socket.receive.buffer.bytes=-1
        """)
        java = ["java", "-cp", KAFKA_JARS]
        formatting = [
            "kafka.tools.StorageTool",
            "format",
            "--cluster-id",
            "b3JkZXJseW1xLWJlbmNoZQ",
            "--config",
            settings,
        ]
        self.spawn([*java, *formatting]).wait()
        broker = self.spawn([*java, "-Xms2g", "-Xmx2g", "-XX:+UseG1GC", "kafka.Kafka", settings])
        self.callback(broker.kill)
        self.pids = [broker.pid]
