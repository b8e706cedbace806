"""The order lifecycle as a workload, and a check of what consumers did with it."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

from stock import PATIENCE, Consumer, Handling, Message, Producer, wait_for

STEPS = ["create", "pay", "ship"]


def orders(numbers: Iterable[int], **fields) -> list[Message]:
    """Create, pay and ship for each order, with bodies like `order-7:pay`. Eight orders at a time are interleaved."""
    keys = [f"order-{number}" for number in numbers]
    return [
        Message(key, f"{key}:{step}".encode(), **fields)
        for first in range(0, len(keys), 8)
        for step in STEPS
        for key in keys[first : first + 8]
    ]


def post(broker, messages: list[Message], topic: str = "orders") -> list[Message]:
    """Sends over HTTP, where a test has no need of a stock producer."""
    broker.send(*({"key": each.key, "body": each.body.decode(), "tag": each.tag} for each in messages), topic=topic)
    return messages


def handlings_of(*consumers: Consumer) -> list[Handling]:
    return [handling for consumer in consumers for handling in consumer.handlings]


def wait_until_handled(sent: list[Message], *consumers: Consumer, patience: float = PATIENCE):
    def missing():
        return {message.body for message in sent} - {each.message.body for each in handlings_of(*consumers) if each.ok}

    for consumer in consumers:
        consumer.ready()
    try:
        wait_for("messages", lambda: not missing(), patience)
    except AssertionError:
        raise AssertionError(f"{len(missing())} messages were never handled: {sorted(missing())[:10]}") from None


def violations(sent: list[Message], handlings: list[Handling], *, repeats: bool) -> list[str]:
    """Finds lost, invented, overtaken and overlapping messages. Bodies must differ from each other.

    With `repeats`, a key may go back and run again from an earlier message, as it does after a consumer's death.
    """
    place, length = {}, defaultdict(int)
    for message in sent:
        place[message.body] = message.key, length[message.key]
        length[message.key] += 1

    found, busy_until, done = [], defaultdict(float), defaultdict(int)
    for handling in sorted(handlings, key=lambda handling: handling.started):
        body = handling.message.body
        if body not in place:
            found.append(f"{body} was never sent")
            continue
        key, index = place[body]
        if handling.started < busy_until[key]:
            found.append(f"{body} began while its key was in another handler")
        if index > done[key]:
            found.append(f"{body} overtook an earlier message")
        elif index < done[key] and not repeats:
            found.append(f"{body} was handled again")
        busy_until[key] = handling.ended or math.inf
        if handling.ok and index == done[key]:
            done[key] += 1
    return found + [f"{key} is unfinished" for key in length if done[key] < length[key]]


def assert_in_order(sent: list[Message], *consumers: Consumer, repeats: bool = False):
    """Waits until the consumers have handled all of `sent` between them, then checks how."""
    wait_until_handled(sent, *consumers)
    found = violations(sent, handlings_of(*consumers), repeats=repeats)
    assert not found, f"{len(found)} violations: {found[:10]}"


def longest_pause(times: Iterable[float]) -> float:
    """The longest gap between consecutive times, such as the ends of successful sends."""
    times = sorted(times)
    return max(later - earlier for earlier, later in pairwise(times))


class Traffic:
    """Sends new orders at an easy pace for the length of a `with` block. `sent` lists them."""

    def __init__(self, producer: Producer):
        self.sent: list[Message] = []
        self._ended = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self._running = self._pool.submit(self._run, producer)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._ended.set()
        self._pool.shutdown(wait=False)
        if not failure:
            self._running.result()

    def wait_for_more(self):
        """Returns once orders that began after this call are sent."""
        enough = len(self.sent) + 24
        wait_for("sends to go on", lambda: self._running.done() or len(self.sent) >= enough)

    def _run(self, producer):
        for first in count(0, 4):
            producer.send_all(batch := orders(range(first, first + 4)))
            self.sent += batch
            if self._ended.wait(1):
                return


def failing(body: bytes, times: float = math.inf):
    """A handler that fails the first `times` handlings of one message, across all consumers that share it."""
    tries = count()
    return lambda handling: handling.message.body != body or next(tries) >= times
