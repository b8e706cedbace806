"""What applications do with the gRPC clients, and what the broker does when their calls go astray."""

import threading
import time

import grpc
import pytest
from orders import assert_in_order, failing, orders, wait_until_handled
from rpc import GROUP, TOPIC, proto
from stock import GRPC, ClientError, Message, wait_for


@pytest.mark.parametrize("client", GRPC)
def test_a_push_consumer_follows_the_group_s_retry_policy_and_a_redrive_keeps_order(broker, client):
    broker.topic("shop%orders", queues=1)
    broker.group("shop%billing", topics=["shop%orders"], ordering="Key", retry={"max_retries": 2})
    producer = broker.producer(client, namespace="shop")
    consumer = broker.consumer(client, namespace="shop", handler=failing(b"order-0:pay", times=3))
    producer.send_all(sent := orders(range(10)))

    wait_for("the dead letter", lambda: broker.report("shop%billing")["dead_letters"])
    wait_until_handled([message for message in sent if message.key != "order-0"], consumer)
    tries = [(each.message.body, each.attempt) for each in consumer.handlings if each.message.key == "order-0"]
    assert tries == [(b"order-0:create", 1), (b"order-0:pay", 1), (b"order-0:pay", 2), (b"order-0:pay", 3)]

    broker.orderly("dlq", "redrive", "shop%billing", "--all")
    assert_in_order(sent, consumer)


@pytest.mark.parametrize("client", GRPC)
def test_a_slow_handler_keeps_its_key_past_the_lease_and_holds_up_no_other(broker, client):
    """F7 too: the group is new, and nothing asks for order."""
    broker.topic("hot", queues=1)
    release, sent = threading.Event(), orders(range(40))
    broker.send(*({"key": message.key, "body": message.body.decode()} for message in sent), topic="hot")
    slow = broker.consumer(client, "hot", handler=lambda each: each.message.key != "order-0" or release.wait(300))
    broker.cleanup.callback(release.set)
    wait_until_handled([message for message in sent if message.key != "order-0"], slow)

    assert broker.receive(topic="hot", waitMs=40_000) == []
    release.set()
    assert_in_order(sent, slow)


def test_transactions_sql_filters_and_undeclared_topics_are_refused_by_name(broker):
    transactional, filtering = (
        broker.producer("java-grpc", role="transactional"),
        broker.consumer("java-grpc", role="sql"),
    )
    with pytest.raises(ClientError, match="transactional"):
        transactional.send(Message(None, b"x"))
    assert "SQL92" in wait_for("the refusal", lambda: filtering.ready().complaints)[0]
    with pytest.raises(ClientError, match="kind: Topic"):
        broker.producer("go-grpc", "undeclared").ready()
    assert sum(broker.stored()) == 0


def test_a_delayed_message_comes_when_it_is_due_unless_it_would_break_order(broker):
    broker.group(ordering="None")
    producer, due = broker.producer("java-grpc").ready(), int(time.time()) + 5
    producer.send(Message(None, b"later", deliver_at=due * 1000))
    assert broker.receive()[0]["storedAt"] >= due * 1000
    broker.group("shipping")
    with pytest.raises(ClientError, match="shipping"):
        producer.send(Message(None, b"later", deliver_at=(due + 600) * 1000))


def test_a_connection_that_does_not_read_gets_no_more_messages_and_holds_up_nobody(broker):
    for key in "abcdefghij":
        broker.rpc().send(key, bytes(3 << 20))
    slow = broker.rpc(options=[("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)])
    calls, codes = [], []
    for _ in range(8):
        calls.append(slow.poll(batch_size=1))
        codes.append(next(calls[-1]).status.code)
    assert codes == [proto.CODE_OK] * 6 + [proto.CODE_BUSY] * 2
    assert len(broker.rpc(x_mq_client_id="other").receive(batch_size=1)) == 1

    assert all(any(part.HasField("message") for part in list(call)) for call in calls[:6])
    assert [message.header.attempt for message in slow.receive(batch_size=1)] == [1]


def test_a_resend_behind_a_later_message_is_stored_once_but_another_host_s_twin_is_kept(broker):
    rpc = broker.rpc()
    sends = [("1", b"a", "x"), ("2", b"b", "x"), ("1", b"a", "x"), ("1", b"a", "y")]
    replies = [
        rpc.send("k", body, id=id, born_host=host, born_at={"seconds": at}) for at, (id, body, host) in enumerate(sends)
    ]
    assert [reply.entries[0].offset for reply in replies] == [0, 1, 0, 2]


def test_a_receive_that_is_repeated_gets_its_lost_answer_again(broker):
    rpc = broker.rpc()
    rpc.send("k", b"first")
    rpc.send("k", b"second")
    [lost] = rpc.receive(attempt_id="one")
    assert rpc.receive(seconds=0) == []
    assert rpc.receive(attempt_id="one") == [lost]


def test_a_cancelled_receive_of_a_client_that_never_repeats_one_holds_nothing(broker):
    rpc = broker.rpc(x_mq_language="GO")
    poll = rpc.poll(wait={"seconds": 60})
    wait_for("the poll", lambda: broker.report().get("members"))
    poll.cancel()
    rpc.send("k", b"x")
    assert [message.header.attempt for message in rpc.receive()] == [1]


def test_a_delivery_that_was_lost_with_its_connection_comes_again_though_the_client_lives(broker):
    before = broker.rpc()
    before.send("k", b"x")
    started = time.monotonic()
    before.receive()
    before.close()
    after = broker.rpc()
    [again] = wait_for("the delivery", lambda: after.receive(seconds=5))
    assert again.header.attempt == 2
    assert time.monotonic() - started > 29


def test_a_consumer_that_says_goodbye_frees_its_messages_at_no_cost(broker):
    leaving, staying = broker.rpc(), broker.rpc(x_mq_client_id="other")
    leaving.send("k", b"x")
    leaving.receive()
    assert leaving.call("NotifyClientTermination", group=GROUP).status.code == proto.CODE_OK
    assert [message.header.attempt for message in staying.receive(seconds=0)] == [1]


def test_a_stale_receipt_frees_nothing_and_a_repeated_ack_is_harmless(broker):
    rpc = broker.rpc()
    rpc.send("k", b"first")
    rpc.send("k", b"second")
    [stale] = rpc.receive(renews=False, hold={"nanos": 1_000_000})
    [current] = rpc.receive(renews=False, hold={"seconds": 600})

    named = {"group": GROUP, "receipt": stale.header.receipt}
    assert rpc.ack(stale) == proto.CODE_STALE_RECEIPT
    extended = rpc.call("ChangeInvisibleDuration", hold={"seconds": 1}, **named)
    assert (extended.status.code, extended.receipt) == (proto.CODE_STALE_RECEIPT, stale.header.receipt)
    assert rpc.call("ForwardMessageToDeadLetterQueue", **named).status.code == proto.CODE_OK
    assert rpc.receive(seconds=2, renews=False, hold={"seconds": 600}) == []

    assert [rpc.ack(current), rpc.ack(current)] == [proto.CODE_OK] * 2
    assert [message.body for message in rpc.receive(renews=False, hold={"seconds": 600})] == [b"second"]


@pytest.mark.parametrize("wait", [{}, {"wait": {"seconds": 60}}], ids=["no-wait", "longer-wait"])
def test_a_poll_ends_before_its_deadline(broker, wait):
    rpc = broker.rpc()
    rpc.receive(seconds=0)

    def ends_in_time():
        try:
            return next(rpc.poll(timeout=4, **wait)).status.code == proto.CODE_NO_MESSAGE
        except grpc.RpcError:
            return False  # A stall of this machine can eat the margin.

    wait_for("an answer within the deadline", ends_in_time, 20)


def test_a_push_consumer_cannot_join_a_broadcasting_group(broker):
    broker.group(message_model="Broadcasting")
    assert "SimpleConsumer" in broker.rpc().call("QueryAssignment", topic=TOPIC, group=GROUP).status.text


def test_calls_past_a_limit_or_from_a_web_page_are_turned_away(broker):
    for rpc, method, fields, cause in [
        (broker.rpc(), "SendMessage", {"messages": [{}] * 1025}, "limit is 1024"),
        (broker.rpc(), "SendMessage", {"messages": [{"body": bytes(9 << 20)}]}, "bytes in one request"),
        (broker.rpc(), "QueryRoute", {"endpoints": bytes(1 << 20)}, "too large"),
        (broker.rpc(x_mq_client_id=""), "QueryRoute", {"topic": TOPIC}, "x-mq-client-id"),
        (broker.rpc(origin="null"), "QueryRoute", {"topic": TOPIC}, "web pages"),
    ]:
        with pytest.raises(grpc.RpcError, match=cause):
            rpc.call(method, **fields)
    assert broker.rpc().send("k", bytes(4 << 20)).status.code == proto.CODE_OK
