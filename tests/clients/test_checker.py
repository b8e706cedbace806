"""The checker that the other tests rely on must catch each way of breaking order."""

import pytest
from orders import orders, violations
from stock import Handling, Message

SENT = orders([1])


def history(*steps: str, length: float = 0.5) -> list[Handling]:
    """One handling a second. A step that ends in ! fails."""
    return [
        Handling("a", "t", Message(None, f"order-1:{step.rstrip('!')}".encode()), "", 1, 0, 0, at, at + length, ok)
        for at, step in enumerate(steps)
        for ok in [not step.endswith("!")]
    ]


def test_retries_in_place_are_in_order():
    assert violations(SENT, history("create", "pay!", "pay", "ship"), repeats=False) == []


def test_a_replay_passes_only_where_repeats_are_allowed():
    replay = history("create", "pay", "create", "pay", "ship")
    assert violations(SENT, replay, repeats=True) == []
    assert "handled again" in violations(SENT, replay, repeats=False)[0]


@pytest.mark.parametrize(
    ("handlings", "finding"),
    [
        (history("create", "ship", "pay"), "overtook"),
        (history("create", "pay!", "ship", "pay"), "overtook"),
        (history("create", "pay"), "unfinished"),
        (history("create", "pay", "ship", "refund"), "never sent"),
        (history("create", "pay", "ship", length=1.5), "another handler"),
    ],
)
def test_a_broken_history_is_caught(handlings, finding):
    assert finding in violations(SENT, handlings, repeats=True)[0]
