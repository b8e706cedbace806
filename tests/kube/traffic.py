"""Steady ordered traffic from one client, for as long as a test disturbs the brokers."""

import contextlib
import itertools
import json
import re
import subprocess
import threading
import time
from pathlib import Path

from kube import INSIDE, Release
from orders import assert_in_order, longest_pause, orders
from stock import PATIENCE, Consumer, Handling, Message, Producer, wait_for

PAUSE = 0.02
"""Seconds between two bursts of sends."""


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


def stock_clients(release: Release, client: str, home: Path):
    """The address and options with which a stock client reaches the release."""
    address = f"{release.host}:{8081 if client.endswith('grpc') else 9876}"
    # A JVM that starts on a busy machine can take longer than the default 3 s over its first request.
    settings = {} if client.endswith("grpc") else {"mqClientApiTimeout": 30_000}
    return address, {"prefix": INSIDE, "home": home, "settings": settings, **release.credentials()}


class Traffic(contextlib.ExitStack):
    """Sends orders to the topic `name` and consumes them in the group `name`. `client` is "rust" or a stock one."""

    def __init__(self, release: Release, client: str, name: str, home: Path):
        super().__init__()
        self.sent: list[Message] = []
        if client == "rust":
            command = release.command("app")
            self.producer = RustProducer(command, name)
            self.callback(self.producer.kill)
            self.consumer = self.enter_context(RustConsumer(command, name, name))
        else:
            address, options = stock_clients(release, client, home)
            self.producer = self.enter_context(Producer(client, address, name, **options)).ready()
            self.consumer = self.enter_context(Consumer(client, address, name, name, **options)).ready()
        self._stopping = threading.Event()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self.callback(self._stopping.set)

    def _send(self):
        for number in itertools.count():
            if self._stopping.wait(PAUSE):
                return
            burst = orders([number])
            self.sent += burst
            self.producer.send_all(burst)

    def wait_flowing(self):
        """Waits until a message that is sent from now on has been handled. The first call starts the sending."""
        if self._sender.ident is None:
            self._sender.start()
        later = len(self.sent) // 3

        def number(handling: Handling) -> int:
            return int(re.search(rb"\d+", handling.message.body)[0])

        wait_for("traffic", lambda: any(number(each) > later for each in self.consumer.handlings[-50:]))

    def longest_pause(self, since: float) -> float:
        """The longest time without a handling, which needs both sends and deliveries to work."""
        return longest_pause([since, *(each.started for each in self.consumer.handlings if each.started > since)])

    def check(self):
        """Stops sending. Every message must have been handled, in order."""
        self.wait_flowing()
        self._stopping.set()
        self._sender.join(PATIENCE)
        self.producer.stop()
        # Delivery is at least once, and a stock application that sends again after an error makes a new message.
        assert_in_order(self.sent, self.consumer, repeats=True)
