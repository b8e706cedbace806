"""Topics with slots, under unmodified clients."""

import json
import subprocess
import threading
import time

import pytest
from frames import Code
from native import HttpConsumer, HttpProducer, RustConsumer, RustProducer
from orders import assert_in_order, handlings_of, orders, post, wait_until_handled
from resizing import Payments, grow_and_shrink, history_violations
from servers import BINARY
from stock import PATIENCE, Handling, Message, wait_for

PATIENT = {"max_backoff": 60_000}
"""A retry policy under which no stock listener is taken to be stuck."""


def declare(broker, queues: int, slots: int = 256, ignoring=(), **config):
    broker.topic(queues=slots, elastic={"queues": queues, "balance": False, "ignored_groups": ignoring}, **config)


def report(broker) -> dict:
    return broker.native(Code.DESCRIBE, topics=["orders"], groups=[])["topics"][0]


def wait_for_queues(broker, queues: int):
    wait_for(f"{queues} queues", lambda: sum(each["slots"] > 0 for each in report(broker)["queues"]) == queues)


def route(broker) -> list[tuple[int, int]]:
    shards = json.loads(broker.connect().call(Code.ROUTE, topic="orders").body)["queueDatas"]
    return [(each["writeQueueNums"], each["readQueueNums"]) for each in shards]


def application(broker, client: str) -> Payments:
    def connect(handler):
        if client == "http":
            return HttpProducer(broker), broker.cleanup.enter_context(HttpConsumer(broker, handler))
        if client == "rust":
            command = ["env", f"ORDERLY_SERVER={broker.remoting}", BINARY]
            broker.cleanup.callback((producer := RustProducer(command, "orders")).kill)
            return producer, broker.cleanup.enter_context(RustConsumer(command, "orders", "billing"))
        clients = [broker.producer(client), *(broker.consumer(client, handler=handler) for _ in range(2))]
        return [each.ready() for each in clients]

    return Payments(connect)


@pytest.mark.long
@pytest.mark.parametrize("client", ["java4", "go", "java-grpc", "http", "rust"])
def test_order_holds_from_4_queues_to_64_to_16_through_a_leader_s_death(start_replicas, client):
    leader, broker, _ = start_replicas()
    declare(broker, 4)
    broker.group(retry=PATIENT, start_from="Earliest", lease=15_000)

    def resize(queues):
        # `orderly consume` has no handler that could be slow.
        broker.group(retry=PATIENT, start_from="Earliest", lease=15_000, paused=client == "rust")
        wait_for("a backlog", broker.lag)
        declare(broker, queues)
        wait_for_queues(broker, queues)
        if client == "rust":
            payments.wait_for_every_key()
            broker.group(retry=PATIENT, start_from="Earliest", lease=15_000)

    with application(broker, client) as payments:
        grow_and_shrink([payments], resize, leader.kill)
    assert sum(map(bool, broker.stored())) > 32
    wait_for("the retired queues to leave the route", lambda: route(broker) == [(256, 16)])


@pytest.mark.parametrize(("story", "finding"), [("0 2 1", "overtook"), ("0 1 2 1", "lost"), ("0 1", "lost")])
def test_the_history_of_a_key_is_checked_across_queues(story, finding):
    def check(steps):
        handled = [sent[int(step)] for step in steps.split()]
        calls = [Handling("a", "t", each, "", 1, at, 0, at, at + 0.5, True) for at, each in enumerate(handled)]
        return history_violations(sent, calls)

    sent = orders([1])
    assert check("0 1 0 1 2") == []
    assert finding in check(story)[0]


@pytest.mark.long
@pytest.mark.parametrize("client", ["java4", "spring", "go"])
def test_a_keyless_poison_message_is_parked_unattended_and_holds_only_its_slot(start_broker, client):
    broker, poison, cured = start_broker(), b"order-7:pay", []
    declare(broker, 4)
    broker.group(start_from="Earliest")
    broker.producer("java4").send_all(sent := orders(range(600)), lanes=8)
    consumer = broker.consumer(client, handler=lambda handling: handling.message.body != poison or cured)

    def finished():
        return sum(each.ok is True and each.message.body.endswith(b":ship") for each in consumer.handlings)

    wait_for("99% of the other orders", lambda: finished() >= 0.99 * 599)
    [letter] = broker.letters()
    assert letter["body"] == poison.decode()
    assert b"order-7:ship" not in consumer.bodies()
    cured.append(True)
    broker.orderly("dlq", "redrive", "billing", "--slot", letter["properties"]["ORDERLY_SLOT"])
    assert_in_order(sent, consumer, repeats=True)


def test_java_s_keyless_messages_go_side_by_side_to_a_group_that_is_ordered_by_key(start_broker):
    broker = start_broker()
    declare(broker, 1)
    broker.group(ordering="Key", start_from="Earliest")
    broker.producer("java5").send_all(orders(range(8)))
    for step in ["create", "pay", "ship"]:
        messages = broker.receive_all(8)
        assert sorted(each["body"] for each in messages) == [f"order-{number}:{step}" for number in range(8)]
        broker.settle(*messages)


@pytest.mark.long
def test_a_topic_gains_slots_and_grows_under_a_running_java_application(start_broker):
    broker = start_broker()
    broker.topic()
    broker.group(retry=PATIENT, start_from="Earliest")
    with application(broker, "java5") as payments:
        payments.wait_for_every_key()
        payments.delay = 0.5
        declare(broker, 16, slots=64)
        wait_for_queues(broker, 16)
        payments.wait_for_every_key()
        payments.catch_up()
        payments.check()
    assert len({handling.queue for handling in handlings_of(*payments.consumers)}) == 16


@pytest.mark.long
def test_each_shard_changes_within_its_own_slots(shards):
    def resize(queues):
        for shard in shards:
            declare(shard, queues, name="wide", placement=[{"shard": each, "queues": 32} for each in range(2)])

    def connect(handler):
        return shards[0].producer("java5", "wide"), shards[1].consumer("java5", "wide", handler=handler).ready()

    resize(2)
    for shard in shards:
        shard.group(topics=["wide"], retry=PATIENT, start_from="Earliest")
    with Payments(connect) as payments:
        payments.wait_for_every_key()
        payments.delay = 0.2
        resize(8)
        wait_for("new queues", lambda: all(len(list(filter(None, shard.stored("wide")))) == 4 for shard in shards))
        payments.wait_for_every_key()
        payments.catch_up()
        payments.check()


@pytest.mark.parametrize("client", ["java4", "go"])
def test_a_change_waits_for_a_broadcasting_group_which_misses_nothing_once_it_is_ignored(start_broker, client):
    broker = start_broker()
    declare(broker, 2)
    settings = {"consumeFromWhere": "CONSUME_FROM_LAST_OFFSET", "messageModel": "BROADCASTING"}
    consumer = broker.consumer(client, group="caches", role="concurrent", settings=settings).ready()
    wait_for(
        "both queues", lambda: post(broker, orders(range(2))) and len({each.queue for each in consumer.handlings}) == 2
    )
    declare(broker, 16)
    assert report(broker)["slots"]["wait"] == {"reason": "UnorderedGroup", "group": "caches"}
    assert "spec.ignoreGroups" in broker.orderly("get", "topic", "orders", "--output=json")
    declare(broker, 16, ignoring=["caches"])
    sent = []
    while sum(map(bool, broker.stored())) < 16:
        sent += post(broker, orders(range(len(sent) + 2, len(sent) + 10)))
        time.sleep(0.2)
    wait_until_handled(sent, consumer)


def test_java_4_goes_on_soon_after_a_message_is_parked_under_its_running_listener(start_broker):
    broker = start_broker()
    declare(broker, 1)
    broker.group(start_from="Earliest")
    broker.send({"key": "a", "body": "slow"}, {"key": "b", "body": "next"})
    released = threading.Event()
    consumer = broker.consumer(
        "java4", handler=lambda each: each.message.body == b"next" or not released.wait(PATIENCE)
    )
    wait_for("parking", broker.letters)
    time.sleep(8)
    released.set()
    # The client's own recovery takes 120 s from its last pull.
    wait_for("the next message", lambda: b"next" in consumer.bodies(), 90)


def test_the_balance_command_evens_out_a_hot_queue_and_keeps_order(start_broker):
    broker = start_broker()
    declare(broker, 4)
    broker.group(retry=PATIENT, start_from="Earliest")
    producer = broker.producer("java5")
    # The hash of a `Long` below 2^31 is the number itself, so that two thirds of these keys go to queue 0.
    keys = [*range(0, 128, 4), *range(1, 22, 4), *range(2, 22, 4), *range(3, 22, 4)]

    def send(steps):
        messages = [Message(str(key), f"{key}:{step}".encode(), selector="long") for step in steps for key in keys]
        producer.send_all(messages, lanes=8)
        return messages

    sent = send(range(20))
    assert broker.orderly("topic", "balance", "orders")
    before = broker.stored()
    sent += send(range(20, 30))
    added = [now - then for now, then in zip(broker.stored(), before, strict=True)]
    assert max(added) <= 1.5 * sum(added) / 4, added
    assert_in_order(sent, broker.consumer("java5"))

    broker.topic("fixed")
    with pytest.raises(subprocess.CalledProcessError):
        broker.orderly("topic", "balance", "fixed")
