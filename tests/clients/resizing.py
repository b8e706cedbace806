"""Takes a topic from 4 queues to 64 to 16 under load. Its keys live through every change."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import history
from history import Event, Kind, Sent
from orders import assert_in_order, handlings_of, wait_until_handled
from stock import Handling, Message, wait_for

ACCOUNTS = 96
HANDOVERS = 5
"""The start, two changes, and a leader's death, which can repeat both a send and a delivery."""


def history_violations(sent: list[Message], handlings: list[Handling]) -> list[str]:
    """Shows each key to the history checker as a queue of its own, which holds its messages as they were sent."""
    queue_of, stored = {}, {}
    for offset, message in enumerate(sent):
        queue = queue_of.setdefault(message.key, len(queue_of))
        stored[message.body] = Sent("", queue, offset, message.key, message.body)

    def placed(handling: Handling) -> Handling:
        message = stored[handling.message.body]
        return replace(handling, topic="", queue=message.queue, offset=message.offset)

    end = max(handling.started for handling in handlings) + 1
    events = [Event(Kind.HANDOVER, 0, math.inf) for _ in range(HANDOVERS)]
    events += [Event(Kind.COMMIT, end, end, "", queue, len(sent)) for queue in queue_of.values()]
    return history.violations(list(stored.values()), list(map(placed, handlings)), events)


class Payments(ExitStack):
    """One application. `connect(handler)` starts its producer and its consumers, and returns them."""

    def __init__(self, connect: Callable):
        super().__init__()
        self.sent: list[Message] = []
        self.delay = 0
        self.producer, *self.consumers = connect(lambda _: time.sleep(self.delay) or True)
        self._ended = threading.Event()
        self._sending = self.enter_context(ThreadPoolExecutor(1)).submit(self._send)
        self.callback(self._ended.set)

    def _send(self):
        for first in itertools.count(0, 8):
            keys = [(f"account-{number % ACCOUNTS}", number // ACCOUNTS) for number in range(first, first + 8)]
            self.producer.send_all(burst := [Message(key, f"{key}:{step}".encode()) for key, step in keys])
            self.sent += burst
            if self._ended.wait(0.3):
                return

    def wait_for_every_key(self):
        enough = len(self.sent) + ACCOUNTS + 8
        wait_for("sends", lambda: self._sending.result() if self._sending.done() else len(self.sent) >= enough)

    def catch_up(self):
        self.delay = 0
        wait_until_handled(list(self.sent), *self.consumers)

    def check(self):
        self._ended.set()
        self._sending.result()
        assert_in_order(self.sent, *self.consumers, repeats=True)
        # A key that has gone back may still be on its way forward again.
        with suppress(AssertionError):
            wait_for("repeats to end", lambda: not self.findings(), 60)
        assert self.findings()[:5] == []

    def findings(self) -> list[str]:
        return history_violations(self.sent, handlings_of(*self.consumers))


def grow_and_shrink(applications: list[Payments], resize: Callable[[int], None], kill_leader: Callable[[], None]):
    """`resize` returns once the cut is made. Handlers are slow meanwhile, so that later messages could overtake."""

    def each(step):
        with ThreadPoolExecutor() as pool:
            list(pool.map(step, applications))

    each(Payments.wait_for_every_key)
    each(Payments.catch_up)
    for queues in [64, 16]:
        for application in applications:
            application.delay = 1
        each(Payments.wait_for_every_key)
        resize(queues)
        each(Payments.wait_for_every_key)
        if queues == 64:
            kill_leader()
            each(Payments.wait_for_every_key)
        each(Payments.catch_up)
    each(Payments.check)
