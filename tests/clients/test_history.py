"""The checker of the random schedule must pass what events explain, and nothing else."""

import math

import pytest
from history import Event, Kind, Sent, violations
from orders import STEPS
from schedule import EVENTS, plan
from stock import Handling, Message

BODIES = [*STEPS, "other"]
SENT = [Sent("t", 0, offset, "b" if body == "other" else "a", body.encode()) for offset, body in enumerate(BODIES)]


def check(story: str, length: float = 0.5) -> list[str]:
    """Each word takes a second. `pay` is a call in member a, `pay@b` one in member b, and `pay!` one that fails.

    `RESET:1` begins an event at an offset. `.` ends the events, and `COMMIT:4` does so too. `FREEZE` is member a's.
    """
    handlings, events = [], []
    for now, word in enumerate(story.split()):
        name, _, offset = word.partition(":")
        if name in (".", "COMMIT"):
            for event in events:
                event.ended = min(event.ended, now)
        if name in Kind.__members__:
            place = ("t", 0, int(offset)) if offset else ()
            events.append(Event(Kind[name], now, now if name == "COMMIT" else math.inf, *place, member="a"))
        elif name != ".":
            body, _, member = word.rstrip("!").partition("@")
            message, offset = Message(None, body.encode()), BODIES.index(body) if body in BODIES else 0
            handlings.append(
                Handling(member or "a", "t", message, "", 1, 0, offset, now, now + length, word[-1] != "!")
            )
    return violations(SENT, handlings, events)


@pytest.mark.parametrize(
    "story",
    [
        "create pay! pay! pay ship other COMMIT:4",
        "create COMMIT:1 pay ship HANDOVER pay@b ship@b other@b COMMIT:4",
        "create pay HANDOVER HANDOVER create pay pay ship other COMMIT:4",
        "create PARK:1 pay! pay! other COMMIT:4 REDRIVE:1 pay ship COMMIT:4",
        "create pay! PARK:1 other COMMIT:4 DISCARD:1 ship COMMIT:4",
        "create pay! PARK:1 other COMMIT:4 RESET:2 ship other COMMIT:4",
        "create pay COMMIT:2 RESET:0 ship create pay ship other COMMIT:4",
        "create RESET:3 pay other COMMIT:4",
        "create FREEZE HANDOVER pay@b ship@b other@b COMMIT:4 pay",
    ],
)
def test_what_events_explain_passes(story):
    assert check(story) == []


@pytest.mark.parametrize(
    ("story", "finding"),
    [
        ("create pay other COMMIT:4", "lost"),
        ("create pay ship HANDOVER COMMIT:4", "lost"),
        ("create pay ship! other COMMIT:4", "lost"),
        ("create pay ship other COMMIT:4 RESET:1 other COMMIT:4", "lost"),
        ("create pay! PARK:1 other COMMIT:4 REDRIVE:1 COMMIT:4", "lost"),
        ("create pay! PARK:1 other COMMIT:4 DISCARD:1 COMMIT:4", "lost"),
        ("create pay! PARK:1 COMMIT:4", "lost"),
        ("create HANDOVER ship", "overtook"),
        ("create pay ship HANDOVER create ship", "overtook"),
        ("create RESET:1 ship", "overtook"),
        ("create pay! PARK:1 pay! ship", "parked"),
        ("create pay! PARK:1 . ship", "parked"),
        ("create pay! PARK:1 . pay", "parked"),
        ("create pay! PARK:1 . REDRIVE:1 . ship", "overtook"),
        ("create pay! PARK:1 . DISCARD:1 HANDOVER pay", "behind"),
        ("create pay create", "no event explains"),
        ("create pay HANDOVER . create", "no event explains"),
        ("create pay COMMIT:2 HANDOVER pay", "behind"),
        ("create pay ship COMMIT:3 RESET:1 HANDOVER create", "behind"),
        ("HANDOVER create create pay pay ship ship", "no event explains"),
        ("create FREEZE HANDOVER pay@b ship@b other@b COMMIT:4 pay ship", "behind"),
        ("create refund", "never sent"),
    ],
)
def test_what_no_event_explains_is_caught(story, finding):
    assert finding in "".join(check(story))


def test_calls_on_one_queue_may_overlap_only_between_two_members_in_a_handover():
    assert check("HANDOVER create other@b", length=1.5) == []
    assert "two loops" in check("HANDOVER create other", length=1.5)[0]
    assert "two loops" in check("create other@b", length=1.5)[0]


def test_a_member_that_froze_inside_a_call_has_no_excuse_for_the_next():
    assert "behind" in "".join(check("create FREEZE HANDOVER pay@b . ship@b . COMMIT:3 pay", length=1.5))


def test_a_seed_fixes_the_events_and_the_shortest_schedule_has_every_kind():
    assert plan(7, 300) == plan(7, 300) != plan(8, 300)
    assert sum(map(len, plan(7, 300))) == 300
    assert sorted(event for share in plan(7, len(EVENTS)) for event in share) == sorted(EVENTS)
