"""Stock clients learn of a new leader too late, so the replica that they dialled has to hide the change."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from frames import Code
from orders import Traffic, assert_in_order
from stock import wait_for


@pytest.mark.parametrize("client", ["java4", "go", "go-grpc", "python-grpc"])
def test_order_holds_through_the_leader_s_death(replicas, client):
    leader, follower, _ = replicas
    producer, consumer = follower.producer(client), follower.consumer(client)
    with Traffic(producer) as traffic:
        wait_for("the first orders", lambda: consumer.ready().handlings)
        leader.kill()
        traffic.wait_for_more()
    assert_in_order(traffic.sent, consumer, repeats=True)


def test_a_long_poll_at_a_follower_is_answered_by_the_next_leader(replicas):
    leader, follower, other = replicas
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(follower.receive)
        wait_for("the poll", lambda: follower.report().get("members"))
        leader.kill()
        send = {"messages": [{"id": "1", "body": "late"}]}
        wait_for("a leader", lambda: other.http("/v1/topics/orders/send", send)[0] == 200)
        assert [(message["body"], message["attempt"]) for message in poll.result()] == [("late", 1)]


def test_a_call_at_a_follower_is_answered_after_the_leader_has_read_from_its_disk(replicas):
    leader, follower, _ = replicas
    leader.group(ordering="Key")
    follower.send({"key": "k", "body": "old"}, {"key": "other", "body": "x" * 1_000_000})
    [old] = [message for message in follower.receive_all(2) if message["body"] == "old"]
    leader.evict()
    follower.settle(old, outcome="giveUp")
    assert [letter["body"] for letter in follower.letters()] == ["old"]


def test_a_route_keeps_its_shape_while_there_is_no_leader(replicas):
    leader, other, survivor = replicas
    before = survivor.connect().call(Code.ROUTE, topic="orders")
    other.kill()
    # Only the survivor can confirm this entry, which also tells it that the topic before is committed.
    leader.topic("later")
    leader.kill()
    assert survivor.http("/v1/topics/orders/send", {"messages": [{"body": "x"}]})[0] == 503
    after = survivor.connect().call(Code.ROUTE, topic="orders")
    assert (after.code, after.body) == (0, before.body)
