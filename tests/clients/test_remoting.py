"""What applications do with the Java and Go Remoting clients."""

import time
from datetime import datetime

import pytest
from frames import Code
from orders import assert_in_order, failing, orders, wait_until_handled
from servers import Apache
from stock import ClientError, Message, wait_for

CLIENTS = ["java4", "java5", "go"]
BINARY_HEADERS = ["-Drocketmq.serialize.type=ROCKETMQ"]


@pytest.mark.apache
@pytest.mark.parametrize(
    ("client", "java_options"),
    [("java4", []), ("java4", BINARY_HEADERS), ("java5", []), ("java5", BINARY_HEADERS), ("go", [])],
    ids=["java4-json", "java4-binary", "java5-json", "java5-binary", "go"],
)
def test_every_way_of_sending_arrives_whole(broker, client, java_options):
    producer, consumer = (make(client, java_options=java_options) for make in (broker.producer, broker.consumer))
    sent = [Message("sync", b"sync"), Message("sync", b"compressed" * 10_000), Message("oneway", b"1", mode="oneway")]
    producer.send_all(sent)
    batch = [Message("batch", b"batch %d" % number) for number in range(5)]
    producer.send(Message("batch", b"-", mode="batch", batch=[message.body for message in batch]))
    assert_in_order(sent + batch, consumer)


@pytest.mark.parametrize("client", ["java4", "java5"])
def test_pipelined_sends_are_stored_in_the_order_that_they_left(broker, client):
    producer, consumer = broker.producer(client), broker.consumer(client)
    sent = [Message("k", b"%d" % number, mode=["async", "oneway"][number // 300]) for number in range(600)]
    producer.send_all(sent[:1])
    for part in sent[1:300], sent[300:]:
        assert not any(future.result().error for future in [producer.submit(message) for message in part])
    assert_in_order(sent, consumer)


def test_a_topic_of_one_queue_has_global_order(broker):
    broker.topic("ledger", queues=1)
    producer, consumers = broker.producer("java5", "ledger"), [broker.consumer("java5", "ledger") for _ in range(2)]
    sent = orders(range(100))
    producer.send_all(sent)
    assert_in_order([Message("all", message.body) for message in sent], *consumers, repeats=True)


@pytest.mark.parametrize(
    ("client", "selector", "key_hash"),
    [
        ("java5", "hash", "JavaString"),
        ("java4", "long", "JavaLong"),
        ("spring", "hash", "JavaString"),
        ("go", "hash", "Fnv1a"),
    ],
)
def test_a_stock_selector_agrees_with_the_key_hash_that_is_named_for_it(broker, client, selector, key_hash):
    broker.topic("keyed", queues=7, key_hash=key_hash)
    producer = broker.producer(client, "keyed")
    keys = [str(-(7**power)) if selector == "long" else f"größe-🙂-{7**power}" for power in range(20)]
    producer.send_all([Message(keys[0], b"first", selector=selector)])
    theirs = [producer.send(Message(key, b"x", selector=selector)).queue for key in keys]
    assert theirs == [
        sent["queue"] for sent in broker.send(*({"key": key, "body": "x"} for key in keys), topic="keyed")
    ]
    assert len(set(theirs)) > 2


@pytest.mark.apache
def test_the_random_selector_and_plain_sends_reach_every_queue(broker):
    producer = broker.producer("java5")
    assert {producer.send(Message("k", b"x", selector="random")).queue for _ in range(100)} == {0, 1, 2, 3}
    assert {producer.send(Message(None, b"x")).queue for _ in range(100)} == {0, 1, 2, 3}


@pytest.mark.apache
@pytest.mark.parametrize(
    ("client", "role"), [("java4", "lite"), ("java5", "lite"), ("java5", "orderly"), ("go", "orderly")]
)
def test_a_tag_filter_passes_its_tags_and_progress_outlives_the_consumer(broker, client, role):
    producer = broker.producer(client)
    for numbers in range(10), range(10, 20):
        wanted = orders(numbers[:3], tag="eu") + orders(numbers[3:6], tag="us")
        producer.send_all(orders(numbers[6:8], tag="asia") + wanted + orders(numbers[8:]))
        consumer = broker.consumer(client, role=role, filter="eu || us")
        assert_in_order(wanted, consumer)
        # A client records a success just after the listener returns.
        time.sleep(2)
        consumer.stop()


@pytest.mark.apache
@pytest.mark.parametrize("client", CLIENTS)
def test_each_broadcasting_member_gets_everything_in_order(broker, client):
    producer = broker.producer(client)
    members = [broker.consumer(client, settings={"messageModel": "BROADCASTING"}) for _ in range(2)]
    producer.send_all(sent := orders(range(20)))
    for member in members:
        assert_in_order(sent, member)


@pytest.mark.parametrize("client", ["java4", "java5"])
def test_a_new_group_starts_where_its_client_says_unless_the_group_says_otherwise(broker, client):
    broker.topic("log", queues=1)
    broker.send({"body": "old"}, topic="log")
    time.sleep(1)
    between = datetime.now().strftime("%Y%m%d%H%M%S")
    broker.send({"body": "recent"}, topic="log")
    time.sleep(0.01)
    broker.group("declared", topics=["log"], start_from="Latest")
    starts = {
        "last": {"consumeFromWhere": "CONSUME_FROM_LAST_OFFSET"},
        "declared": {"consumeFromWhere": "CONSUME_FROM_FIRST_OFFSET"},
        "time": {"consumeFromWhere": "CONSUME_FROM_TIMESTAMP", "consumeTimestamp": between},
    }
    consumers = {group: broker.consumer(client, "log", group, settings=start) for group, start in starts.items()}

    def all_have_started():
        broker.send({"body": "new"}, topic="log")
        return all(consumer.ready().handlings for consumer in consumers.values())

    wait_for("the consumers", all_have_started)
    firsts = {group: consumer.bodies()[0] for group, consumer in consumers.items()}
    assert firsts == {"last": b"old", "declared": b"new", "time": b"recent"}


@pytest.mark.apache
@pytest.mark.parametrize("role", ["concurrent", "orderly"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_message_that_runs_out_of_retries_is_dead_lettered_once(broker, client, role):
    """F4. Each client and kind of listener has its own way there."""
    if role == "orderly" and not isinstance(broker, Apache):
        # By default the key would be parked, where Apache always goes on.
        broker.group(retry={"on_exhausted": "DeadLetter"})
    producer = broker.producer(client)
    consumer = broker.consumer(client, role=role, handler=failing(b"poison"), settings={"maxReconsumeTimes": 2})
    sent = producer.send(Message("k", b"poison", tag="t", properties={"colour": "red"}))
    producer.send(after := Message("k", b"after"))
    wait_until_handled([after], consumer)

    with broker.connect() as routes:
        wait_for("the dead-letter topic", lambda: routes.call(Code.ROUTE, topic="%DLQ%billing").code == 0)
    reader = broker.consumer("java5", "%DLQ%billing", "auditors", role="concurrent")
    letter = wait_for("the dead letter", lambda: reader.handlings)[0]
    assert (letter.message.body, letter.message.tag, letter.id) == (b"poison", "t", sent.id)
    assert letter.message.properties.items() >= {"colour": "red", "RETRY_TOPIC": "orders"}.items()

    time.sleep(3)
    tries = [each for each in consumer.handlings if each.message.body == b"poison"]
    assert len(tries) == (4 if (client, role) == ("go", "orderly") else 3)
    assert {each.topic for each in tries} == {"orders"}
    assert len(reader.handlings) == 1
    if role == "orderly":
        assert consumer.bodies()[-1] == b"after"


@pytest.mark.parametrize("client", ["java5", "go"])
def test_block_overrules_a_retry_limit_set_in_the_client(broker, client):
    broker.group(retry={"on_exhausted": "Block"})
    broker.send({"key": "k", "body": "poison"}, {"key": "k", "body": "after"})
    consumer = broker.consumer(client, handler=failing(b"poison"), settings={"maxReconsumeTimes": 1})
    wait_for("tries past the limit", lambda: len(consumer.handlings) > 5)
    assert set(consumer.bodies()) == {b"poison"}
    assert broker.report()["dead_letters"] == 0


# Java rebalances "orders" before "%RETRY%billing", and after "%RETRY%shipping".
@pytest.mark.parametrize(
    ("client", "group"), [("java5", "billing"), ("java5", "shipping"), ("java4", "shipping"), ("go", "shipping")]
)
def test_a_queue_that_is_held_but_not_advancing_is_reported_and_can_be_skipped(start_broker, client, group):
    broker = start_broker()
    broker.topic(queues=1)
    [poison] = broker.send({"body": "poison"})
    consumer = broker.consumer(client, group=group, handler=failing(b"poison"))
    [stuck] = wait_for("the report", lambda: broker.report(group).get("stuck"))
    assert (stuck["why"], stuck["offset"], stuck["message_id"]) == ("Stalled", 0, poison["id"])

    broker.orderly("group", "skip", group, "--topic=orders", "--queue=0", "--offset=0")
    broker.send({"body": "after"})
    wait_for("the queue to move", lambda: b"after" in consumer.bodies())
    assert "poison" in broker.orderly("dlq", "list", group, "-o", "json")


@pytest.mark.apache
@pytest.mark.parametrize("client", CLIENTS)
def test_a_delayed_message_comes_when_it_is_due(broker, client):
    producer, consumer = broker.producer(client), broker.consumer(client, role="concurrent")
    producer.send_all(warm_up := orders(range(8)))
    wait_until_handled(warm_up, consumer)
    due = {b"level": producer.send(Message("k", b"level", delay_level=2)).started + 2}
    if client == "java5":
        due[b"time"] = int(time.time()) + 4
        producer.send(Message("k", b"time", deliver_at=due[b"time"] * 1000))
    wait_for("the delayed messages", lambda: due.keys() <= set(consumer.bodies()))
    for handling in consumer.handlings[len(warm_up) :]:
        assert handling.topic == "orders"
        assert handling.started >= due[handling.message.body] - 0.01


def test_a_delay_that_would_put_a_message_behind_its_key_is_refused(broker):
    broker.group()
    producer = broker.producer("java5")
    for delay in {"delay_level": 1}, {"deliver_at": int(time.time() + 60) * 1000}:
        with pytest.raises(ClientError, match="billing"):
            producer.send(Message("k", b"late", **delay))


@pytest.mark.apache
@pytest.mark.parametrize("client", CLIENTS)
def test_a_namespace_and_tracing_do_no_harm(broker, client):
    broker.topic("shop%orders")
    options = {"namespace": "shop", "trace": True}
    producer = broker.producer(client, **options)
    consumer = broker.consumer(client, handler=failing(b"order-1:pay", times=1), **options)
    sent = orders(range(10))
    producer.send_all(sent[:15])
    # Traces are sent in the background, within 5 s.
    time.sleep(6)
    producer.send_all(sent[15:])
    assert_in_order(sent, consumer)
    producer.stop()
    consumer.stop()


def test_what_is_not_offered_is_refused_by_name(broker):
    producer, transactional = broker.producer("java5"), broker.producer("java5", role="transactional")
    with pytest.raises(ClientError, match="SQL92"):
        # It asks only if it has found the route by then, and it waits just 3 s for that.
        wait_for("the refusal", lambda: broker.consumer("java5", role="sql", filter="amount > 5").ready().kill())
    with pytest.raises(ClientError, match="does not support transactional"):
        transactional.send(Message(None, b"x"))
    with pytest.raises(ClientError, match="does not support request-reply"):
        producer.send(Message(None, b"x", mode="request"))
    with pytest.raises(ClientError, match=r"No route info|kind: Topic"):
        producer.send(Message("k", b"x"), topic="undeclared")
    assert sum(broker.stored()) == 0
