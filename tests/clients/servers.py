"""The brokers that tests run against. A test has its worker's loopback to itself, so they use the usual ports."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from frames import Code, Connection
from rpc import Rpc
from stock import GRPC, HERE, PATIENCE, Consumer, Producer, java, wait_for

BINARY = os.environ.get("ORDERLY_BIN", HERE.parents[1] / "target" / "debug" / "orderly")
ROOT = "root", "root-secret"
"""Who the harness is, on a broker that has users."""
PATIENT = {"mqClientApiTimeout": 30_000}
"""On a busy machine, a Java client uses its default of 3 s up loading its own classes."""
DELAY_LEVELS = ["1s", "2s"]


class Broker:
    """What both brokers have in common. Closing one ends every client that it started."""

    def __init__(self, home: Path, host: str = "127.0.0.1"):
        self.home, self.host = home, host
        self.remoting, self.grpc = f"{host}:9876", f"{host}:8081"
        self.cleanup = contextlib.ExitStack()
        home.mkdir(exist_ok=True)

    def close(self):
        self.cleanup.close()

    def address(self, client: str) -> str:
        return self.grpc if client in GRPC else self.remoting

    def producer(self, client: str, topic: str = "orders", **options) -> Producer:
        options["settings"] = PATIENT | {"sendMsgTimeout": 30_000} | options.get("settings", {})
        return self.cleanup.enter_context(Producer(client, self.address(client), topic, home=self.home, **options))

    def consumer(self, client: str, topic: str = "orders", group: str = "billing", **options) -> Consumer:
        """Unless its settings say otherwise, a Remoting consumer in a new group starts from the first message."""
        options["settings"] = PATIENT | {"consumeFromWhere": "CONSUME_FROM_FIRST_OFFSET"} | options.get("settings", {})
        consumer = Consumer(client, self.address(client), topic, group, home=self.home, **options)
        return self.cleanup.enter_context(consumer)

    def connect(self, **sender) -> Connection:
        return self.cleanup.enter_context(Connection(self.remoting, **sender))

    def mqadmin(self, *arguments: str, java_options=()) -> str:
        """All that it printed. Its exit status is 0 even when it fails."""
        main = "org.apache.rocketmq.tools.command.MQAdminStartup"
        command = [*java("mqadmin", self.home, java_options), main, *arguments, "-n", self.remoting]

        def run():
            output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE)
            # Its timeouts are fixed, and on a busy machine it uses them up loading its own classes.
            return not re.search("Remoting(Timeout|Connect)Exception", output) and [output]

        return wait_for("mqadmin", run)[0]


class Orderly(Broker):
    def __init__(self, home: Path, *flags: str, host: str = "127.0.0.1"):
        super().__init__(home, host)
        self.flags = flags
        self.cleanup.callback(self.kill)
        self.start()

    def start(self):
        with (self.home / "broker.log").open("ab") as log:
            command = [BINARY, "broker", "--data", self.home / "data", "--listen", self.host, *self.flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

        def listens():
            assert self.process.poll() is None, (self.home / "broker.log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex((self.host, 9876)) == 0

        wait_for("the broker to listen", listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def evict(self):
        """Drops the broker's files from the page cache, and waits until it has forgotten what was there."""
        for path in filter(Path.is_file, (self.home / "data").rglob("*")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(1.2)

    def native(self, code: Code, **request):
        with Connection(self.remoting, user=ROOT) as connection:
            return connection.native(code, **request)

    def rpc(self, **headers) -> Rpc:
        return self.cleanup.enter_context(contextlib.closing(Rpc(self.grpc, **headers)))

    def topic(self, name: str = "orders", queues: int = 4, **config):
        placement = [{"shard": 0, "queues": queues}]
        config = {"name": name, "placement": placement, "key_hash": "JavaString", "retention": 10**9} | config
        self.native(Code.DECLARE_TOPIC, config=config)

    def group(self, name: str = "billing", retry: dict | None = None, **config):
        policy = {"max_retries": 16, "initial_backoff": 200, "max_backoff": 1000, "on_exhausted": "ParkKey"}
        defaults = {
            "name": name,
            "declared": True,
            "topics": ["orders"],
            "ordering": "Queue",
            "message_model": "Clustering",
            "strategy": "Sticky",
            "lease": 5000,
            "retry": policy | (retry or {}),
            "paused": False,
        }
        self.native(Code.DECLARE_GROUP, config=defaults | config)

    def report(self, group: str = "billing") -> dict:
        """What the group's status is made from, or nothing while the group does not exist."""
        return next(iter(self.native(Code.DESCRIBE, topics=[], groups=[group])["groups"]), {})

    def lag(self, group: str = "billing") -> int:
        return sum(queue["lag"] for queue in self.report(group)["queues"])

    def stored(self, topic: str = "orders") -> list[int]:
        """How many messages each queue has taken."""
        return [queue["end"] for queue in self._queues(topic)]

    def oldest(self, topic: str = "orders") -> list[int]:
        """The first offset that each queue still keeps."""
        return [queue["start"] for queue in self._queues(topic)]

    def _queues(self, topic: str) -> list[dict]:
        return self.native(Code.DESCRIBE, topics=[topic], groups=[])["topics"][0]["queues"]

    def let_retention_pass(self):
        """Returns once a retention of 1 s has deleted a message that is younger than all others."""
        self.topic("hourglass", queues=1, retention=1000)
        self.send({"body": "sand"}, topic="hourglass")
        self.drain("hourglass", count=1, topic="hourglass")
        wait_for("retention", lambda: self.oldest("hourglass") == self.stored("hourglass"))

    def standings(self, group: str = "billing") -> dict[str, str]:
        """What `orderly query` says of each message of `orders`, by its body."""
        found = map(json.loads, self.orderly("query", "orders", "--output=json").splitlines())
        return {message["body"]: message["state"]["groups"].get(group) for message in found}

    def letters(self, group: str = "billing") -> list[dict]:
        """The pending dead letters, or none while the group does not exist."""
        if not self.report(group).get("dead_letters"):
            return []
        return [json.loads(line) for line in self.orderly("dlq", "list", group, "--output=json").splitlines()]

    def orderly(self, *arguments: str, stdin: str = "") -> str:
        command = [BINARY, *arguments, "--server", self.remoting]
        return subprocess.check_output(command, input=stdin, text=True, timeout=PATIENCE)

    def http(self, path: str, body: dict | bytes | None = None, headers: dict | None = None) -> tuple[int, dict]:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | (headers or {})
        request = urllib.request.Request(f"http://{self.host}:8080{path}", body, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as failure:
            return failure.code, json.load(failure)

    def post(self, path: str, **body) -> dict:
        status, reply = self.http(path, body)
        assert status == 200, reply
        return reply

    def send(self, *messages: dict, topic: str = "orders") -> list[dict]:
        return self.post(f"/v1/topics/{topic}/send", messages=messages)["messages"]

    def receive(self, group: str = "billing", **request) -> list[dict]:
        request = {"topic": "orders", "maxMessages": 100, "waitMs": 60_000, "holdMs": 600_000} | request
        return self.post(f"/v1/groups/{group}/receive", **request)["messages"]

    def receive_all(self, count: int, group: str = "billing", **request) -> list[dict]:
        """One receive leaves out a queue whose index it would have to fetch, if it finds messages in another."""
        messages = []
        while len(messages) < count:
            more = self.receive(group, **request)
            assert more, f"only {len(messages)} of {count} messages came"
            messages += more
        return messages

    def settle(self, *messages: dict, group: str = "billing", outcome: str = "done", **details):
        outcomes = [{"receipt": message["receipt"], "outcome": outcome, **details} for message in messages]
        self.post(f"/v1/groups/{group}/settle", outcomes=outcomes)

    def drain(self, group: str = "billing", count: int = 0, **request) -> list[str]:
        """Handles messages over HTTP until it has had `count` and no more are ready. Returns their bodies."""
        handled = []

        def is_drained():
            while messages := self.receive(group, **request, waitMs=0):
                self.settle(*messages, group=group)
                handled.extend(message["body"] for message in messages)
            return len(handled) >= count

        wait_for("messages", is_drained)
        return handled


class Apache(Broker):
    def __init__(self, home: Path, *, grpc: bool):
        super().__init__(home)
        self.fifo = grpc
        self.flags = ["--heap", "512m", "--set", f"messageDelayLevel={' '.join(DELAY_LEVELS)}", *["--grpc"] * grpc]
        self.cleanup.callback(self.kill)
        self.start()

    def start(self):
        command = [HERE / "apache-rocketmq", "run", self.home / "apache", *self.flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"ready\n"

    def kill(self):
        """The script ends its JVMs with SIGKILL."""
        self.process.terminate()
        self.process.communicate()

    def restart(self):
        self.kill()
        self.start()

    def topic(self, name: str = "orders", queues: int = 4):
        kind = ["-a", "+message.type=FIFO"] * self.fifo
        self._declare("updateTopic", "-t", name, "-r", str(queues), "-w", str(queues), *kind)
        if self.fifo:
            # Without this flag, which is off by default, gRPC consumers get no order.
            self._declare("updateSubGroup", "-g", "billing", "-o", "true")

    def group(self, start_from: str):
        """Apache starts every new group of a young topic from its first message."""
        assert start_from == "Earliest"

    def _declare(self, *arguments):
        output = self.mqadmin(*arguments, "-c", "DefaultCluster")
        assert "success" in output, output
