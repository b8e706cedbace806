"""The Rust client and the HTTP API, with the methods of the stock producers and consumers."""

import contextlib
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from stock import PATIENCE, Handling, Message, wait_for


class RustProducer:
    """`orderly send` on a pipe. It ends with an error if any send fails."""

    def __init__(self, command: list[str], topic: str):
        self.process = subprocess.Popen([*command, "send", topic, "--key-separator=|"], stdin=subprocess.PIPE)

    def send_all(self, messages: list[Message]):
        self.process.stdin.write(b"".join(b"%s|%s\n" % (each.key.encode(), each.body) for each in messages))
        self.process.stdin.flush()

    def stop(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, "a send of the Rust client failed"

    def kill(self):
        self.process.kill()
        self.process.wait()


class RustConsumer:
    """`orderly consume`, with each line that it prints recorded as a handling."""

    def __init__(self, command: list[str], topic: str, group: str, name: str = "rust"):
        self.handlings: list[Handling] = []
        arguments = ["consume", topic, "--group", group, "--name", name, "--output=json"]
        self.process = subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE)
        threading.Thread(target=self._read, args=[name], daemon=True).start()

    def _read(self, name: str):
        for line in self.process.stdout:
            got, now = json.loads(line), time.time()
            message, place = Message(got["key"], got["body"].encode()), (got["queue"], got["offset"])
            self.handlings.append(Handling(name, got["topic"], message, got["id"], 1, *place, now, now, True))

    def __enter__(self):
        return self

    def ready(self):
        assert self.process.poll() is None, "the Rust consumer has ended"

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()


class HttpProducer:
    """Repeats a call until it succeeds, with the same message IDs."""

    def __init__(self, broker):
        self.broker = broker

    def send_all(self, messages: list[Message]):
        bodies = [(each.key, each.body.decode()) for each in messages]
        call = {"messages": [{"id": body, "key": key, "body": body} for key, body in bodies]}
        wait_for("a send", lambda: self.broker.http("/v1/topics/orders/send", call)[0] == 200)


class HttpConsumer(contextlib.ExitStack):
    """Handles each message that it receives on a thread of its own."""

    def __init__(self, broker, handler):
        super().__init__()
        self.broker, self.handler = broker, handler
        self.handlings: list[Handling] = []
        self._ended = threading.Event()
        self._threads = self.enter_context(ThreadPoolExecutor(65))
        self._receiving = self._threads.submit(self._receive)
        self.callback(self._ended.set)

    def ready(self):
        assert not self._receiving.done(), self._receiving.exception()

    def _receive(self):
        request = {"topic": "orders", "maxMessages": 64, "waitMs": 1000, "holdMs": 20_000}
        while not self._ended.is_set():
            for got in self.broker.http("/v1/groups/billing/receive", request)[1].get("messages", []):
                self._threads.submit(self._handle, got)

    def _handle(self, got: dict):
        message, place = Message(got["key"], got["body"].encode()), (got["queue"], got["offset"])
        self.handlings.append(handling := Handling("http", "orders", message, got["id"], 1, *place, time.time()))
        handling.ok, handling.ended = self.handler(handling), time.time()
        self.broker.http("/v1/groups/billing/settle", {"outcomes": [{"receipt": got["receipt"], "outcome": "done"}]})
