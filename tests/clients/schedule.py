"""A seeded random schedule of operators' commands and failures, for stock orderly consumers under steady sends.

Most of an event is a wait for a lease or a client's timer. So several groups read the same two topics, and each goes
through its own share of the events. A group's next event begins once it has caught up after the last.
"""

import contextlib
import itertools
import math
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from frames import Code, Connection
from history import Event, Kind, Sent, violations
from orders import STEPS, handlings_of
from servers import Orderly
from stock import PATIENCE, ClientError, Consumer, Handling

TOPICS, QUEUES = ["orders", "refunds"], 2
KEYS = [f"customer-{number}" for number in range(6)]
EVENTS = {
    "give_up": (5, 10),
    "skip": (2, 30),
    "redrive": (4, 10),
    "discard": (3, 10),
    "reset_back": (4, 10),
    "reset_forward": (3, 10),
    "lapse": (1, 50),
    "kill": (2, 40),
    "restart_broker": (1, 20),
    "deploy": (2, 30),
    "deploy_other_topics": (2, 30),
}
"""The methods of `Group` that are events, each with its weight and roughly its length in seconds."""
MAX_GROUPS = 8
AFTER_RESTART = 60
"""Seconds in which a client notices that the broker has restarted. Go waits 30 s for a pull that was cut off."""


def plan(seed: int, count: int) -> list[list[str]]:
    """Each group's events. Every kind comes once before any comes by its weight."""
    chance = random.Random(seed)
    weights = [weight for weight, _ in EVENTS.values()]
    events = [*EVENTS, *chance.choices(list(EVENTS), weights, k=max(0, count - len(EVENTS)))][:count]
    chance.shuffle(events)
    shares = [[] for _ in range(min(MAX_GROUPS, math.ceil(count / 3)))]
    for event in events:
        min(shares, key=lambda share: sum(EVENTS[each][1] for each in share)).append(event)
    return shares


class Abandoned(Exception):
    """Another part of the schedule has failed."""


class Schedule:
    """What the groups share: the broker, and the sends. An order is create, pay and ship under a customer's key."""

    def __init__(self, broker: Orderly, client: str, seed: int, count: int):
        self.broker, self.client = broker, client
        self.up = threading.RLock()
        """Held for every call to the broker and for its restart, so that no call's outcome is in doubt."""
        self.ended = threading.Event()
        self.sent: list[Sent] = []
        self.restarts: list[Event] = []
        self.numbers = itertools.count()
        self.groups = [Group(self, number, seed, share) for number, share in enumerate(plan(seed, count))]

    def run(self):
        for topic in TOPICS:
            self.broker.topic(topic, QUEUES)
        for group in self.groups:
            self.broker.group(group.name, topics=TOPICS, start_from="Earliest")
        for topic, key in itertools.product(TOPICS, KEYS):
            self.order(topic, key)
        with ThreadPoolExecutor(len(self.groups) + 1) as pool:
            sending = pool.submit(self._send_steadily)
            running = [pool.submit(group.run) for group in self.groups]
            try:
                wait(running, return_when=FIRST_EXCEPTION)
            finally:
                self.ended.set()
        for group in self.groups:
            group.write_history()
        found = [f"{group.name}: {each}" for group in self.groups for each in group.violations()]
        assert not found, f"{len(found)} violations; the histories are in {self.broker.home}\n" + "\n".join(found[:10])
        for part in sending, *running:
            with contextlib.suppress(Abandoned):
                part.result()

    def summary(self) -> str:
        events = Counter(event for group in self.groups for event in group.share)
        calls = sum(len(handlings_of(*group.started)) for group in self.groups)
        return f"{events.total()} events, {len(self.sent)} messages, {calls} calls of a listener: {dict(events)}"

    def order(self, topic: str, key: str, number: int | None = None) -> list[Sent]:
        number = next(self.numbers) if number is None else number
        bodies = [f"{number}:{step}" for step in STEPS]
        with self.up:
            places = self.broker.send(*({"key": key, "body": body} for body in bodies), topic=topic)
            sent = [
                Sent(topic, place["queue"], place["offset"], key, body.encode())
                for body, place in zip(bodies, places, strict=True)
            ]
            self.sent += sent
        return sent

    def _send_steadily(self):
        for key, topic in itertools.cycle(itertools.product(KEYS, TOPICS)):
            if self.ended.wait(0.5):
                return
            self.order(topic, key)


class Group:
    """One group's members and events. Groups differ in their size, their first topics and their retry limit."""

    def __init__(self, schedule: Schedule, number: int, seed: int, share: list[str]):
        self.schedule, self.broker, self.share = schedule, schedule.broker, share
        self.name, self.chance = f"group-{number}", random.Random(f"{seed}/{number}")
        self.size = 2 - number % 2
        self.topics = TOPICS[: 2 - number // 2 % 2]
        self.has_retry_limit = number % 4 != 3
        self.members: dict[str, Consumer] = {}
        self.started: list[Consumer] = []
        self.events: list[Event] = []
        self.begun: list[tuple[float, str]] = []
        self.parked: list[Sent] = []
        self.failing: set[bytes] = set()
        self.hanging: dict[bytes, threading.Event] = {}

    def run(self):
        self.start_members(self.size)
        self.catch_up()
        for event in self.share:
            self.begun.append((time.time(), event))
            getattr(self, event)()
            self.catch_up()
            assert not self.violations()
        self.begun.append((time.time(), "the end"))
        while self.parked:
            self.redrive()
        self.catch_up()
        with self.schedule.up:
            assert self.broker.letters(self.name) == []

    def violations(self) -> list[str]:
        handlings = handlings_of(*self.started)
        with self.schedule.up:
            sent, events = list(self.schedule.sent), self.events + self.schedule.restarts
        return violations(sent, handlings, events)

    def write_history(self):
        lines = self.begun + [(event.began, str(event)) for event in self.events + self.schedule.restarts]
        for each in handlings_of(*self.started):
            place = f"{each.topic}/{each.queue}/{each.offset}"
            lines.append((each.started, f"{each.member} {place} {each.message.key} {each.message.body} ok={each.ok}"))
        (self.broker.home / f"{self.name}.history").write_text(
            "".join(f"{at:.3f} {text}\n" for at, text in sorted(lines))
        )

    # The events.

    def give_up(self):
        """A "pay" fails until the listener's own retry limit. A listener without one needs a skip."""
        if not self.has_retry_limit:
            return self.skip()
        self.make_room()
        event = self.note(Kind.HANDOVER)
        pay = self.order(self.failing.add)
        self.wait_for("the dead letter", lambda: self.stuck(pay) == "Parked")
        self.note(Kind.PARK, pay).began = event.began
        self.parked.append(pay)

    def skip(self):
        """A "pay" hangs, or fails without end where there is no retry limit, until an operator skips it."""
        self.make_room()
        with self.hung_handler() if self.has_retry_limit else contextlib.nullcontext() as hung:
            pay = hung or self.order(self.failing.add)
            self.failing.add(pay.body)
            self.wait_for("the report", lambda: self.skip_if_stalled(pay))
        self.parked.append(pay)

    def redrive(self):
        self.resolve(Kind.REDRIVE, "redrive")

    def discard(self):
        self.resolve(Kind.DISCARD, "discard")

    def reset_back(self):
        """One queue goes back by up to 30 messages."""
        topic, queue = self.chance.choice(self.topics), self.chance.randrange(QUEUES)
        target = self.chance.choice(
            [each for each in self.schedule.sent if (each.topic, each.queue) == (topic, queue)][-30:]
        )
        self.reset(target, f"--to-offset={target.offset}")

    def reset_forward(self):
        """One queue goes to its end, past a handler that hangs and all that waits behind it."""
        with self.hung_handler() as pay, self.schedule.up:
            last = self.schedule.order(pay.topic, pay.key)[-1]
            self.reset(Sent(last.topic, last.queue, last.offset + 1, "", b""), "--to-latest")

    def lapse(self):
        """A member freezes with messages in its cache, and wakes when its leases have run out."""
        with self.hung_handler() as pay:
            name, member = self.member_with(pay)
            self.note(Kind.HANDOVER)
            freeze = Event(Kind.FREEZE, time.time(), member=member.home.name)
            self.events.append(freeze)
            member.process.send_signal(signal.SIGSTOP)
            self.wait_for("the leases to lapse", lambda: not any(name in holder for holder in self.holders()))
            if self.size > 1:
                self.wait_for("a successor", lambda: self.progress(pay.topic, pay.queue) > pay.offset)
            self.note(Kind.HANDOVER)
            freeze.ended = time.time()
            member.process.send_signal(signal.SIGCONT)
        self.wait_for("the woken member to hold a queue", lambda: any(name in holder for holder in self.holders()))

    def kill(self):
        """A member is killed in the middle of a handler, and another starts in its place."""
        with self.hung_handler() as pay:
            self.note(Kind.HANDOVER)
            self.members.pop(self.member_with(pay)[0]).kill()
        self.start_members(1)

    def restart_broker(self):
        with self.schedule.up:
            self.schedule.restarts.append(restart := Event(Kind.HANDOVER, time.time()))
            self.broker.restart()
            restart.ended = time.time() + AFTER_RESTART

    def deploy(self):
        """Each member in turn is shut down, once its replacement has joined."""
        for old in list(self.members):
            self.start_members(1)
            self.note(Kind.HANDOVER)
            self.members.pop(old).stop()

    def deploy_other_topics(self):
        """A deploy that adds the second topic, or drops it."""
        while any(pay.topic != TOPICS[0] for pay in self.parked):
            self.redrive()
            self.catch_up()
        self.topics = TOPICS[: 3 - len(self.topics)]
        self.deploy()

    # Their parts.

    def handle(self, handling: Handling) -> bool:
        if released := self.hanging.pop(handling.message.body, None):
            released.wait()
        # Long enough for a second loop on the queue to show.
        time.sleep(0.005)
        return handling.message.body not in self.failing

    def start_members(self, count: int):
        """A client's start fails if the broker is down just then. It is started again, as its supervisor would do."""
        with self.schedule.up:
            restarts = len(self.schedule.restarts)
        names = [self.launch() for _ in range(count)]
        for name in list(names):
            try:
                self.members[name].ready()
            except ClientError:
                if len(self.schedule.restarts) == restarts:
                    raise
                names.remove(name)
                self.members.pop(name).kill()
        if len(names) < count:
            self.start_members(count - len(names))
        self.wait_for("new members", lambda: all(name in str(self.report()["members"]) for name in names))

    def launch(self) -> str:
        name = f"member-{len(self.started):03}"
        # Without the wait, Java unlocks at shutdown while its listeners still run.
        settings = {"instanceName": f"{self.name}-{name}", "awaitTerminationMillisWhenShutdown": 10_000}
        settings |= {"maxReconsumeTimes": 1} if self.has_retry_limit else {}
        self.note(Kind.HANDOVER)
        first, *more = self.topics
        member = self.broker.consumer(
            self.schedule.client, first, self.name, handler=self.handle, moreTopics=more, settings=settings
        )
        self.started.append(member)
        self.members[name] = member
        return name

    def order(self, mark) -> Sent:
        """Sends an order for a key that is not parked, and returns its "pay". `mark` gets that body beforehand."""
        parked = {(pay.topic, pay.key) for pay in self.parked}
        topic, key = self.chance.choice([each for each in itertools.product(self.topics, KEYS) if each not in parked])
        number = next(self.schedule.numbers)
        mark(f"{number}:pay".encode())
        return self.schedule.order(topic, key, number)[1]

    @contextlib.contextmanager
    def hung_handler(self):
        """The first call for a new "pay" lasts as long as the block."""
        released = threading.Event()
        try:
            pay = self.order(lambda body: self.hanging.update({body: released}))
            self.wait_for("the handler", lambda: pay.body not in self.hanging)
            yield pay
        finally:
            released.set()

    def member_with(self, pay: Sent) -> tuple[str, Consumer]:
        return next((name, member) for name, member in self.members.items() if pay.body in member.bodies())

    def skip_if_stalled(self, pay: Sent) -> bool:
        """In one step, because a broker that restarts no longer knows that the message is stalled."""
        with self.schedule.up:
            if self.stuck(pay) != "Stalled":
                return False
            self.note(Kind.HANDOVER)
            self.note(Kind.PARK, pay)
            self.command("group", "skip", self.name, *self.flags_for(pay), f"--offset={pay.offset}")
        return True

    def make_room(self):
        """Leaves every queue a key that flows, also after one more is parked."""
        if len(self.parked) >= len(KEYS) // QUEUES - 1:
            self.redrive()
            self.catch_up()

    def resolve(self, kind: Kind, verb: str):
        if not self.parked:
            self.give_up()
            self.catch_up()
        key = self.chance.choice(self.parked).key
        self.note(Kind.HANDOVER)
        for pay in [pay for pay in self.parked if pay.key == key]:
            self.parked.remove(pay)
            self.failing.remove(pay.body)
            self.note(kind, pay)
        self.command("dlq", verb, self.name, f"--key={key}")

    def reset(self, target: Sent, flag: str):
        """A reset frees the queue's parked keys, and leaves their letters for the operator to discard."""
        freed = {pay.key for pay in self.parked if (pay.topic, pay.queue) == (target.topic, target.queue)}
        self.note(Kind.HANDOVER)
        self.note(Kind.RESET, target)
        # A key is in both topics, and a discard takes its letters of both.
        for pay in [pay for pay in self.parked if pay.key in freed]:
            self.parked.remove(pay)
            self.failing.remove(pay.body)
            if pay.topic != target.topic:
                self.note(Kind.HANDOVER)
                self.note(Kind.DISCARD, pay)
        moved = self.command("group", "reset", self.name, *self.flags_for(target), flag)
        assert int(moved.split()[-1]) == target.offset, moved
        for key in sorted(freed):
            self.command("dlq", "discard", self.name, f"--key={key}")

    def catch_up(self):
        """Waits until progress has passed a message that is yet to be sent, on each queue. That ends the events."""
        with self.schedule.up:
            ends = {(topic, queue): end for topic in self.topics for queue, end in enumerate(self.broker.stored(topic))}
        seen = {}

        def has_caught_up():
            for place, end in ends.items():
                if place not in seen and (progress := self.progress(*place)) > end:
                    seen[place] = progress
            return len(seen) == len(ends)

        self.wait_for("the group to catch up", has_caught_up)
        now = time.time()
        for event in self.events:
            event.ended = min(event.ended, now)
        self.events += [Event(Kind.COMMIT, now, now, *place, progress) for place, progress in seen.items()]

    def note(self, kind: Kind, at: Sent | None = None) -> Event:
        place = (at.topic, at.queue, at.offset) if at else ()
        self.events.append(Event(kind, time.time(), math.inf, *place))
        return self.events[-1]

    def wait_for(self, what: str, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"{self.name} timed out waiting for {what}: {self.report()}"
            if self.schedule.ended.wait(0.5):
                raise Abandoned

    # Calls to the broker.

    def command(self, *arguments: str) -> str:
        with self.schedule.up:
            return self.broker.orderly(*arguments)

    def flags_for(self, message: Sent) -> list[str]:
        return [f"--topic={message.topic}", f"--queue={message.queue}"]

    def report(self) -> dict:
        with self.schedule.up:
            return self.broker.report(self.name)

    def holders(self) -> list[str]:
        return [queue["holder"] or "" for queue in self.report()["queues"] if queue["topic"] in self.topics]

    def stuck(self, message: Sent) -> str | None:
        """Why the report lists this message as stuck, if it does."""
        place = message.topic, message.queue, message.offset
        listed = (each for each in self.report()["stuck"] if (each["topic"], each["queue"], each["offset"]) == place)
        return next((each["why"] for each in listed), None)

    def progress(self, topic: str, queue: int) -> int:
        """Where a new holder of the queue would begin. It is asked from another host than the members'."""
        with self.schedule.up, Connection(self.broker.remoting, source="127.0.0.2") as connection:
            answer = connection.call(Code.QUERY_PROGRESS, consumerGroup=self.name, topic=topic, queueId=queue)
        return int(answer.fields.get("offset", 0))
