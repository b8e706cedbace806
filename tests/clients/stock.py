"""Runs RocketMQ's own clients in driver processes, and lets a test send and handle messages through them."""

import base64
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILT = HERE.parents[1] / "target" / "clients"
PATIENCE = 150
"""Seconds after which anything that a test waits for counts as never."""

REMOTING = ["java4", "java5", "spring", "go"]
GRPC = ["java-grpc", "python-grpc", "node-grpc", "go-grpc"]
JAVA_MAINS = {
    "java4": "RemotingDriver",
    "java5": "RemotingDriver",
    "spring": "SpringDriver",
    "stream": "StreamDriver",
    "java-grpc": "GrpcDriver",
}


class ClientError(Exception):
    """What a stock client raised."""


def wait_for(what: str, condition: Callable, patience: float = PATIENCE):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


def class_archive(name: str) -> Path:
    """Holds the classes that an earlier run loaded, which halves the cost of starting a JVM."""
    return BUILT / f"{name}.jsa"


def java(name: str, home: Path, options: Sequence[str] = ()) -> list[str]:
    """A small, quickly starting JVM with the jars of one profile in drivers/java/pom.xml."""
    classpath = (BUILT / f"{name}.classpath").read_text() + f":{BUILT / name}.jar" * (name in JAVA_MAINS)
    quick = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
    if class_archive(name).exists():
        quick.append(f"-XX:SharedArchiveFile={class_archive(name)}")
    return ["java", *quick, f"-Duser.home={home}", *options, "-cp", classpath]


def command(client: str, home: Path, java_options: Sequence[str]) -> list[str]:
    if client in JAVA_MAINS:
        return [*java(client, home, java_options), JAVA_MAINS[client]]
    return {
        "go": [str(BUILT / "go" / "remoting")],
        "go-grpc": [str(BUILT / "go" / "grpc")],
        "node-grpc": ["node", str(BUILT / "node" / "driver.js")],
        "python-grpc": [sys.executable, str(HERE / "drivers" / "python" / "driver.py")],
    }[client]


@dataclass
class Message:
    """`key` is the selector's argument or the message group. `mode` and what follows it are for Remoting clients."""

    key: str | None
    body: bytes
    tag: str | None = None
    search_keys: list[str] = field(default_factory=list)
    properties: dict[str, str] = field(default_factory=dict)
    deliver_at: int = 0
    mode: str = "sync"
    selector: str = "hash"
    batch: list[bytes] = field(default_factory=list)
    delay_level: int = 0


@dataclass
class Send:
    """One call of a producer. Times are seconds since the epoch."""

    message: Message
    started: float
    ended: float
    error: str | None = None
    id: str | None = None
    queue: int | None = None
    offset: int | None = None


@dataclass
class Handling:
    """One call of a listener. `ended` and `ok` are None while it runs."""

    member: str
    topic: str
    message: Message
    id: str
    attempt: int
    queue: int | None
    offset: int | None
    started: float
    ended: float | None = None
    ok: bool | None = None


def encoded(body: bytes) -> str:
    return base64.b64encode(body).decode()


class Driver:
    """One process with one started client. Use it in a `with` block, or call `kill`.

    `prefix` is a command to run it under, such as one that enters a cluster's network. Its logs go in `home`.
    `options` may hold `filter`, `accessKey`, `secretKey`, `namespace`, `trace`, `moreTopics` for a Remoting push
    consumer, and `settings`, which names setters of the Java Remoting client.
    """

    def __init__(self, client, role, address, topic, group, *, home=None, prefix=(), java_options=(), **options):
        self.home = Path(tempfile.mkdtemp(prefix=f"{client}-{role}-", dir=home))
        self.topic = topic
        self.complaints: list[str] = []
        self._ready = Future()
        self._writing = threading.Lock()
        defaults = {"role": role, "address": address, "topic": topic, "group": group, "filter": "*", "settings": {}}
        defaults["moreTopics"] = []
        with (self.home / "stderr").open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, *command(client, self.home, java_options), json.dumps(defaults | options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.home,
                env=os.environ | {"HOME": str(self.home)} if not prefix else None,
            )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def ready(self):
        """Waits until the client has started, or raises what its start raised."""
        self._ready.result(PATIENCE)
        return self

    def stop(self):
        """Shuts the client down as an application would."""
        self.ready()._say({"stop": True})
        assert self.process.wait(PATIENCE) == 0, f"the driver failed; see {self.home}"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def _say(self, line):
        with self._writing:
            try:
                self.process.stdin.write(json.dumps(line).encode() + b"\n")
                self.process.stdin.flush()
            except BrokenPipeError:
                pass  # The reader reports a driver's end.

    def _read(self):
        for text in self.process.stdout:
            if not (text.startswith(b'{"') and text.endswith(b"\n")):
                continue  # Some clients log here.
            line = json.loads(text)
            if "ready" in line:
                self._ready.set_result(None)
            elif "complaint" in line:
                self.complaints.append(line["complaint"])
            elif line["n"] == 0:
                self._ready.set_exception(ClientError(line["error"]))
            else:
                self._heard(line)
        ended = ClientError(f"the driver ended: {(self.home / 'stderr').read_text(errors='replace')[-3000:]}")
        if not self._ready.done():
            self._ready.set_exception(ended)
        self._ended(ended)

    def _heard(self, line):
        raise NotImplementedError

    def _ended(self, error):
        raise NotImplementedError


class Producer(Driver):
    """`sends` records every call, failed ones too."""

    def __init__(self, client, address, topic, *, role="producer", **options):
        self.sends: list[Send] = []
        self._numbers = itertools.count(1)
        self._waiting: dict[int, tuple[Future, Message, float]] = {}
        super().__init__(client, role, address, topic, "producers", **options)

    def submit(self, message: Message, topic: str | None = None) -> Future:
        """Starts one send. The future's result is a `Send`."""
        number, future = next(self._numbers), Future()
        self.ready()._waiting[number] = future, message, time.time()
        outgoing = {
            "topic": topic or self.topic,
            "key": message.key,
            "body": encoded(message.body),
            "tag": message.tag,
            "searchKeys": message.search_keys,
            "properties": message.properties,
            "deliverAt": message.deliver_at,
            "mode": message.mode,
            "selector": message.selector,
            "batch": [encoded(body) for body in message.batch],
            "delayLevel": message.delay_level,
        }
        self._say({"n": number, "send": outgoing})
        return future

    def send(self, message: Message, topic: str | None = None) -> Send:
        """Sends once, and raises what the client raised."""
        send = self.submit(message, topic).result(PATIENCE)
        if send.error:
            raise ClientError(send.error)
        return send

    def send_all(self, messages: Iterable[Message], lanes: int = 1):
        """Repeats each send until it succeeds, as an application must to keep order. A key stays in one lane."""
        shares, lane_of = defaultdict(list), {}
        for message in messages:
            shares[lane_of.setdefault(message.key, len(lane_of) % lanes)].append(message)

        def run(share):
            for message in share:
                deadline = time.monotonic() + PATIENCE
                while error := self.submit(message).result(PATIENCE).error:
                    assert time.monotonic() < deadline, error
                    time.sleep(0.1)

        with ThreadPoolExecutor(lanes) as pool:
            list(pool.map(run, shares.values()))

    def _heard(self, line):
        future, message, started = self._waiting.pop(line["n"])
        self.sends.append(Send(message, started, time.time(), line.get("error"), **line.get("sent", {})))
        future.set_result(self.sends[-1])

    def _ended(self, error):
        for future, _, _ in self._waiting.values():
            future.set_exception(error)


class Consumer(Driver):
    """Calls `handler(handling)` for each message, on as many threads as the client uses. It returns whether it
    succeeded, and may block. `handlings` records every call; one that the process did not outlive has failed.
    """

    def __init__(self, client, address, topic, group, *, role="orderly", handler=lambda _: True, **options):
        self.handlings: list[Handling] = []
        self._handler = handler
        self._threads = ThreadPoolExecutor(128)
        self._called = Future()
        super().__init__(client, role, address, topic, group, **options)

    def bodies(self) -> list[bytes]:
        """Of all handlings so far, in the order that they began."""
        return [handling.message.body for handling in self.handlings]

    def unsubscribe(self):
        """Has a Java push consumer give up its first topic, and stay connected."""
        self._call(name="unsubscribe")

    def seek(self, queue: int, offset: int):
        """Has a lite pull consumer stop polling, seek and commit."""
        self._call(name="seek", queue=queue, offset=offset)

    def _call(self, **call):
        self._called = Future()
        self.ready()._say({"n": 1, "call": call})
        if error := self._called.result(PATIENCE):
            raise ClientError(error)

    def _heard(self, line):
        if "handle" not in line:
            self._called.set_result(line.get("error"))
            return
        got = line["handle"]
        body = base64.b64decode(got["body"])
        key, tag = got.get("key") or None, got.get("tag") or None
        message = Message(key, body, tag, got["searchKeys"] or [], got["properties"] or {})
        place = got.get("queue"), got.get("offset")
        handling = Handling(self.home.name, got["topic"], message, got["id"], got["attempt"], *place, time.time())
        self.handlings.append(handling)
        self._threads.submit(self._handle, line["n"], handling)

    def _handle(self, number, handling):
        ok = bool(self._handler(handling))
        if handling.ended is None:
            handling.ended, handling.ok = time.time(), ok
            self._say({"n": number, "ok": ok})

    def _ended(self, error):
        self._threads.shutdown(wait=False)
        for handling in self.handlings:
            if handling.ended is None:
                handling.ended, handling.ok = time.time(), False
