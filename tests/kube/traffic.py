"""Steady ordered traffic from one client, for as long as a test disturbs the brokers."""

import contextlib
import itertools
import re
import threading
from pathlib import Path

from kube import INSIDE, Release
from native import RustConsumer, RustProducer
from orders import assert_in_order, longest_pause, orders
from stock import PATIENCE, Consumer, Handling, Message, Producer, wait_for

PAUSE = 0.02
"""Seconds between two bursts of sends."""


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
