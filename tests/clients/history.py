"""Checks what a group's orderly consumers handled, against what was sent and what happened to the group meanwhile.

A key's messages must be handled one after the other, each until it succeeds. Only an event allows anything else.
A command reaches a stock client some time after it was given, so each has a span of time in which it takes effect.
A history passes if there is any choice of moments within those spans that explains it.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from stock import Handling

WAKING = 10
"""Seconds within which a woken client may begin a call whose lock it had checked before it froze."""


class Kind(Enum):
    HANDOVER = auto()
    """A member starts again from the group's progress. Each key may go back once, but not behind a `COMMIT`."""
    FREEZE = auto()
    """`member` is stopped for the whole span. On each queue, it may then begin one call under its lapsed lease."""
    COMMIT = auto()
    """The queue's progress was seen at `offset`. All before it is settled, except for parked keys."""
    RESET = auto()
    """The queue goes on from `offset`, and none of its keys is parked."""
    PARK = auto()
    """The message at `offset` is skipped or given up, and nothing of its key is handled."""
    REDRIVE = auto()
    """The parked key goes on with the message at `offset`."""
    DISCARD = auto()
    """The parked key goes on after the message at `offset`."""


@dataclass(frozen=True)
class Sent:
    topic: str
    queue: int
    offset: int
    key: str
    body: bytes


@dataclass
class Event:
    kind: Kind
    began: float
    ended: float = math.inf
    topic: str | None = None
    queue: int | None = None
    offset: int | None = None
    member: str | None = None


@dataclass(frozen=True)
class State:
    """One way in which a key may have come this far. `due` and `floor` count the key's messages."""

    due: int = 0
    floor: int = 0
    parked: bool = False
    applied: int = 0
    """How many of the key's commands have taken effect."""
    spent: frozenset[int] = frozenset()
    """The handovers for which it has gone back."""


class Key:
    """Follows one key through its handlings."""

    def __init__(self, messages: list[Sent], events: list[Event]):
        self.messages = messages
        self.offsets = [message.offset for message in messages]
        self.handovers = sorted((each for each in events if each.kind == Kind.HANDOVER), key=lambda each: each.ended)
        place = messages[0].topic, messages[0].queue
        self.commands = [
            event
            for event in sorted(events, key=lambda event: event.began)
            if (event.topic, event.queue) == place
            and (event.kind in (Kind.COMMIT, Kind.RESET) or event.offset in self.offsets)
        ]

    def violation(self, handlings: list[Handling], excused: set[int]) -> str | None:
        """The first thing that nothing explains. `excused` has the ids of handlings that need not count."""
        states = {State()}
        for handling in handlings:
            if not (reached := self._at(states, handling.started)):
                return self._loss(states)
            states = {after for state in reached for after in self._handle(state, handling)}
            if id(handling) in excused:
                states |= reached
            if not states:
                return self._complaint(max(reached, key=lambda state: (state.applied, state.due)), handling)
        return None if self._at(states, math.inf) else self._loss(states)

    def _at(self, states: set[State], now: float) -> set[State]:
        """Lets the commands take effect that may have by `now`, and insists on those that must have."""
        reached = set()
        for state in states:
            while state:
                command = self.commands[state.applied] if state.applied < len(self.commands) else None
                if not command or now < command.ended:
                    reached.add(state)
                state = command and command.began <= now and self._apply(state, command)
        return reached

    def _apply(self, state: State, command: Event) -> State | None:
        index, state = bisect_left(self.offsets, command.offset), replace(state, applied=state.applied + 1)
        match command.kind:
            case Kind.COMMIT if state.parked:
                return state
            case Kind.COMMIT:
                return replace(state, floor=max(state.floor, index)) if state.due >= index else None
            case Kind.RESET:
                return replace(state, due=index, floor=index, parked=False)
            case Kind.PARK:
                return replace(state, parked=True) if state.due == index else None
            case Kind.REDRIVE:
                return replace(state, due=index, floor=index, parked=False)
            case Kind.DISCARD:
                return replace(state, due=index + 1, floor=index + 1, parked=False)

    def _handle(self, state: State, handling: Handling) -> Iterator[State]:
        index, now = bisect_left(self.offsets, handling.offset), handling.started
        if state.parked or not state.floor <= index <= state.due:
            return
        after = replace(state, due=index + bool(handling.ok))
        if index == state.due:
            yield after
            return
        current = {at for at, handover in enumerate(self.handovers) if handover.began <= now <= handover.ended}
        if unspent := current - state.spent:
            yield replace(after, spent=frozenset(state.spent & current | {min(unspent)}))

    def _loss(self, states: set[State]) -> str:
        due = min(max(state.due for state in states), len(self.messages) - 1)
        return f"{self.messages[due]} is lost: the group's progress passed it before it was handled"

    def _complaint(self, state: State, handling: Handling) -> str:
        index = bisect_left(self.offsets, handling.offset)
        if state.parked:
            what = "was handled while its key was parked"
        elif index > state.due:
            what = f"overtook {self.messages[state.due].body}"
        elif index < state.floor:
            what = "went back behind the group's progress"
        else:
            what = "went back, and no event explains that"
        return f"{self.messages[index]} {what}, in {handling.member} at {handling.started:.3f}"


def woken_calls(handlings: list[Handling], events: list[Event]) -> list[Handling]:
    """Those of one queue's handlings that a frozen member may have been about to begin."""
    found = []
    for freeze in (event for event in events if event.kind == Kind.FREEZE):
        own = [each for each in handlings if each.member == freeze.member and (each.ended or math.inf) > freeze.began]
        found += [each for each in own[:1] if freeze.began < each.started < freeze.ended + WAKING]
    return found


def overlaps(handlings: list[Handling], events: list[Event]) -> Iterator[str]:
    """One queue has one call at a time. Only a handover can leave a call running in the member that had the queue."""
    running: list[Handling] = []
    for handling in handlings:
        now = handling.started
        running = [other for other in running if now < (other.ended or math.inf)]
        for other in running:
            if other.member == handling.member or not any(
                event.kind == Kind.HANDOVER and event.began <= now and other.started <= event.ended for event in events
            ):
                yield (
                    f"two loops ran on queue {handling.queue} of {handling.topic} at {now:.3f}: "
                    f"{other.message.body} in {other.member} and {handling.message.body} in {handling.member}"
                )
        running.append(handling)


def violations(sent: list[Sent], handlings: list[Handling], events: list[Event]) -> list[str]:
    """At most one finding for each key. A message counts as lost once a `COMMIT` has passed it."""
    stored = {(message.topic, message.queue, message.offset): message for message in sent}
    found, of_queue, of_key, messages = [], defaultdict(list), defaultdict(list), defaultdict(list)
    for _, message in sorted(stored.items()):
        messages[message.topic, message.key].append(message)
    for handling in sorted(handlings, key=lambda handling: handling.started):
        message = stored.get((handling.topic, handling.queue, handling.offset))
        if not message or message.body != handling.message.body:
            found.append(f"{handling.message.body} was never sent to where {handling.member} found it")
            continue
        of_queue[message.topic, message.queue].append(handling)
        of_key[message.topic, message.key].append(handling)

    excused = {id(handling) for calls in of_queue.values() for handling in woken_calls(calls, events)}
    for calls in of_queue.values():
        found += overlaps([handling for handling in calls if id(handling) not in excused], events)
    found += filter(None, (Key(messages[key], events).violation(of_key[key], excused) for key in messages))
    return found
