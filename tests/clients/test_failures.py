"""What follows when a listener gives a message up, and when an operator skips, resets, redrives or discards."""

import subprocess
import threading
import time

import pytest
from orders import assert_in_order, failing, orders, post, wait_until_handled
from stock import Message, wait_for

ONE_RETRY = {"maxReconsumeTimes": 1}


def failing_until(mended: threading.Event, body: bytes):
    return lambda handling: mended.is_set() or handling.message.body != body


@pytest.mark.parametrize("client", ["java4", "java5", "go"])
def test_a_listener_s_own_retry_limit_parks_the_key_with_what_it_had_fetched_of_it(one_queue, client):
    sent, mended = post(one_queue, orders([1, 2])), threading.Event()
    consumer = one_queue.consumer(client, handler=failing_until(mended, b"order-1:pay"), settings=ONE_RETRY)
    wait_until_handled(orders([2]), consumer)
    assert b"order-1:ship" not in consumer.bodies()
    assert [(letter["body"], letter["state"]["parked"]) for letter in one_queue.letters()] == [("order-1:pay", True)]

    mended.set()
    one_queue.orderly("dlq", "redrive", "billing", "--key=order-1")
    assert_in_order(sent, consumer, repeats=True)


@pytest.mark.parametrize("client", ["java4", "java5", "go"])
def test_a_give_up_that_waits_for_a_commit_costs_the_listener_no_further_attempt(shards, client):
    shards[0].send(*({"key": "k", "body": body} for body in ["create", "pay"]))
    consumer = shards[0].consumer(client, handler=failing(b"pay"), settings=ONE_RETRY)
    wait_for("the dead letter", shards[0].letters)
    # Go counts from 1 where Java counts from 0.
    assert consumer.bodies() == [b"create"] + [b"pay"] * (3 if client == "go" else 2)
    assert shards[0].standings() == {"create": "Done", "pay": "Parked"}


def test_a_message_that_the_client_could_not_give_up_is_not_passed_with_the_rest_of_its_batch(one_queue):
    # Go compresses it to within the limit, and Java refuses to send it back.
    large, producer = b"x" * (5 << 20), one_queue.producer("go")
    for key, body in ("a", large), ("b", b"pay"), ("a", b"ship"):
        producer.send(Message(key, body))
    settings = ONE_RETRY | {"consumeMessageBatchMaxSize": 2}
    consumer = one_queue.consumer("java5", handler=failing(large), settings=settings)
    wait_for("further attempts", lambda: consumer.bodies().count(large) > 3)
    assert b"ship" not in consumer.bodies()
    assert one_queue.lag() == 3


def test_giving_up_a_message_without_a_key_parks_the_queue_s_other_keyless_messages(one_queue):
    one_queue.send({"body": "pay"}, {"body": "ship"}, {"key": "k", "body": "keyed"})
    consumer = one_queue.consumer("java5", handler=failing(b"pay"), settings=ONE_RETRY)
    wait_for("the keyed message", lambda: b"keyed" in consumer.bodies())
    assert b"ship" not in consumer.bodies()

    one_queue.orderly("dlq", "discard", "billing", "--key=")
    wait_for("the rest", lambda: one_queue.lag() == 0)
    assert b"ship" in consumer.bodies()
    assert one_queue.standings() == {"pay": "Discarded", "ship": "Done", "keyed": "Done"}


def test_a_redrive_delivers_the_message_that_failed_and_no_other_with_its_id(one_queue):
    sender, mended = one_queue.connect(), threading.Event()
    sent = [Message("k", b"step %d" % number) for number in range(5)]
    for message in sent:
        assert sender.send(message.body, i="UNIQ_KEY\1reused\2").code == 0
    consumer = one_queue.consumer("java5", handler=failing_until(mended, b"step 3"), settings=ONE_RETRY)
    [letter] = wait_for("the dead letter", one_queue.letters)
    assert (letter["offset"], letter["body"]) == (3, "step 3")

    mended.set()
    one_queue.orderly("dlq", "redrive", "billing", "--all")
    assert_in_order(sent, consumer, repeats=True)
    assert one_queue.letters() == []


@pytest.mark.parametrize("command", ["skip", "reset"])
def test_go_runs_one_loop_on_a_queue_after_an_operator_has_moved_it(one_queue, command):
    one_queue.send({"key": "a", "body": "poison" if command == "skip" else "first"}, {"key": "b", "body": "second"})
    consumer = one_queue.consumer("go", handler=failing(b"poison"))
    if command == "skip":
        wait_for("the report", lambda: one_queue.report().get("stuck"))
        one_queue.orderly("group", "skip", "billing", "--topic=orders", "--queue=0", "--offset=0")
    else:
        wait_for("both messages", lambda: b"second" in consumer.bodies())
        one_queue.orderly("group", "reset", "billing", "--to-earliest")

    # A second loop would begin after a pause of 10 s and the next rebalance, which comes every 20 s.
    sent = []
    for number in range(40):
        time.sleep(1)
        sent += post(one_queue, orders([number]))
    wait_until_handled(sent, consumer)
    assert [body for body in consumer.bodies() if body.startswith(b"order")] == [message.body for message in sent]


def test_a_reset_to_the_earliest_reaches_a_parked_key_s_messages_that_are_past_their_retention(start_broker):
    broker = start_broker()
    broker.topic(queues=1, retention=1000)
    broker.group()
    broker.send(*({"key": body[0], "body": body} for body in ["a:create", "a:pay", "b:create"]))
    broker.settle(*broker.receive(), outcome="giveUp")
    assert broker.drain(count=1) == ["b:create"]
    broker.let_retention_pass()
    broker.send({"key": "a", "body": "a:ship"})

    broker.orderly("group", "reset", "billing", "--to-earliest")
    assert [body for body in broker.drain() if body[0] == "a"] == ["a:create", "a:pay", "a:ship"]


def test_a_redrive_of_a_message_that_the_filter_now_excludes_is_refused_and_keeps_the_letter(one_queue):
    one_queue.group(lease=1000)
    one_queue.send({"key": "k", "tag": "old", "body": "create"})
    one_queue.settle(*one_queue.receive(filter="old"), outcome="giveUp")
    request = {"topic": "orders", "filter": "new", "waitMs": 0}
    wait_for("the new filter", lambda: one_queue.http("/v1/groups/billing/receive", request)[0] == 200)

    with pytest.raises(subprocess.CalledProcessError):
        one_queue.orderly("dlq", "redrive", "billing", "--all")
    assert [letter["body"] for letter in one_queue.letters()] == ["create"]


def test_query_says_done_only_of_what_was_handled(one_queue):
    one_queue.group()
    tags = {"handled": "eu", "unwanted": "us", "later": "eu"}
    one_queue.send(*({"key": "k", "tag": tag, "body": body} for body, tag in tags.items()))
    assert one_queue.drain(count=2, filter="eu") == ["handled", "later"]
    one_queue.send({"key": "k", "tag": "eu", "body": "passed"})
    one_queue.orderly("group", "reset", "billing", "--to-latest")
    assert one_queue.standings() == {"handled": "Done", "unwanted": "Filtered", "later": "Done", "passed": "Reset"}
