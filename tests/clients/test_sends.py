"""Which sends are stored, dropped as retries or refused."""

import json
import os
import signal
import socket
import time
import zlib

import pytest
from frames import Code
from rpc import proto
from stock import GRPC, ClientError, Message, wait_for

SAME_ID = {"UNIQ_KEY": "0123456789ABCDEF"}
"""What a Java or Go message object has from its first send on."""
SEND = {"a": "p", "b": "orders", "e": 0, "f": 0, "g": 0, "h": 0}
ILLEGAL, BUSY = 13, 2


def offset(connection, body: bytes = b"x", **fields) -> int:
    return int(connection.send(body, i="UNIQ_KEY\1same\2", **fields).fields["queueOffset"])


def hang_up(connection):
    """Returns once the broker has closed its end too."""
    connection.socket.shutdown(socket.SHUT_WR)
    while connection.socket.recv(4096):
        pass


def test_a_repeat_is_dropped_only_after_a_broken_connection_or_a_crash(broker):
    first, second, third = (broker.connect() for _ in range(3))
    assert [offset(first, body) for body in (b"x", b"y", b"x", b"x")] == [0, 1, 2, 3]
    hang_up(first)
    assert [offset(second), offset(second)] == [3, 4]
    second.call(Code.UNREGISTER, clientID="c", producerGroup="p")
    hang_up(second)
    assert offset(third) == 5
    broker.restart()
    after = broker.connect()
    assert [offset(after), offset(after)] == [5, 6]


@pytest.mark.parametrize("client", ["java4", "java5", "go"])
def test_a_reused_message_object_is_stored_each_time(broker, client):
    producer, consumer = broker.producer(client), broker.consumer(client)
    # A first send can be slow enough to count as late.
    producer.send(Message("door", b"new"))
    bodies = [b"open", b"closed", b"open", b"closed", b"open", b"open", b"open"]
    for body in bodies:
        producer.send(Message("door", body, properties=SAME_ID))
    assert sum(broker.stored()) == 8
    wait_for("the messages", lambda: len(consumer.handlings) == 8)
    assert consumer.bodies()[1:] == bodies


def test_a_send_that_java_repeats_after_a_timeout_is_stored_once(broker):
    producer = broker.producer("java5", settings={"sendMsgTimeout": 3_000})
    producer.send_all([Message("k", b"first")])
    before, message = sum(broker.stored()), Message("k", b"x", properties=SAME_ID)
    broker.process.send_signal(signal.SIGSTOP)
    for _ in range(2):
        with pytest.raises(ClientError):
            producer.send(message)
    broker.process.send_signal(signal.SIGCONT)
    wait_for("the first attempt", lambda: sum(broker.stored()) > before)
    producer.send_all([message])
    assert sum(broker.stored()) == before + 1


def test_a_send_that_waited_for_a_majority_is_stored_once_though_its_sender_repeats_it(replicas):
    leader, *followers = replicas
    connection = leader.connect()
    assert offset(connection, b"first") == 0
    for follower in followers:
        follower.process.send_signal(signal.SIGSTOP)
    attempts = []
    for born in 0, 3_000:
        attempts.append(connection.start(Code.SEND, b"x", **SEND | {"g": born, "i": "UNIQ_KEY\1same\2"}))
        time.sleep(3)
    for follower in followers:
        follower.process.send_signal(signal.SIGCONT)
    assert [connection.reply(attempt).fields["queueOffset"] for attempt in attempts] == ["1", "1"]


def test_a_new_leader_knows_a_retry_and_a_relay_s_next_send(replicas):
    leader, follower, _ = replicas
    relayed = follower.connect()
    assert [offset(relayed, a="other", g=1), offset(leader.connect())] == [0, 1]
    leader.kill()
    assert [offset(follower.connect()), offset(relayed, a="other", g=2)] == [1, 2]


def test_a_one_way_send_is_never_late_through_a_relay_either(replicas):
    connection = replicas[1].connect()
    for born in 0, 5_000:
        connection.start(Code.SEND, b"x", one_way=True, **SEND | {"g": born, "i": "UNIQ_KEY\1same\2"})
    assert offset(connection, b"last") == 2


def test_a_refused_send_bars_only_its_own_key_s_sends_that_were_already_behind_it(broker):
    connection, key = broker.connect(), "__SHARDINGKEY\1{}\2".format
    sends = [
        (b"", {"i": key("a")}, ILLEGAL),
        (b"", {}, ILLEGAL),
        (b"", {"i": key("b"), "one_way": True}, None),
        (b"x", {"i": key("a")}, BUSY),
        (b"x", {"i": key("a"), "a": "other"}, 0),
        (b"x", {"i": key("a"), "one_way": True}, None),
        (b"x", {"i": key("b")}, 0),
        (zlib.compress(bytes(9_000))[:-6], {"i": key("c"), "f": 1}, ILLEGAL),
        (b"x", {"i": key("c")}, BUSY),
        (b"x", {}, 0),
    ]
    connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    started = [(connection.start(Code.SEND, body, **SEND | fields), code) for body, fields, code in sends]
    connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
    for opaque, code in started:
        assert code is None or connection.reply(opaque).code == code
    assert connection.send(b"x", i=key("a")).fields["queueOffset"] == "4"


def test_a_body_that_is_too_large_takes_no_other_send_with_it(broker):
    broker.topic("shared", queues=1)
    producer = broker.producer("java5", "shared")
    producer.send(Message("k", b"first"))
    for _ in range(3):
        # It passes the client's check, and grows when it is compressed.
        sends = [Message("big", os.urandom(4 << 20), mode="oneway")]
        sends += [Message(f"order-{number}", b"small", mode="oneway") for number in range(10)]
        assert not any(future.result().error for future in [producer.submit(message) for message in sends])
    # One-way sends leave through a thread of their own, so a later send could pass them.
    wait_for("the small messages", lambda: broker.stored("shared") == [31])


def test_an_empty_body_is_refused_by_every_protocol(broker):
    with pytest.raises(ClientError, match="empty"):
        broker.producer("go").send(Message("k", b""))
    assert broker.connect().send(b"").code == ILLEGAL
    status = broker.rpc().send("k", b"").status
    assert status.code != proto.CODE_OK
    assert "empty" in status.text
    status, reply = broker.http("/v1/topics/orders/send", {"messages": [{"body": "x"}, {"body": ""}]})
    assert (status, "empty" in str(reply)) == (400, True)
    assert sum(broker.stored()) == 0


@pytest.mark.parametrize("client", ["java4", "java5", "go"])
def test_a_compressed_body_that_is_empty_or_broken_stops_and_hides_nothing(broker, client):
    """The first is also the form in which an empty body from an older version is delivered."""
    connection, cut = broker.connect(), zlib.compress(bytes(9_000))[:-6]
    for body, compressed in (zlib.compress(b""), 1), (b"plain", 1), (b"after", 0):
        assert connection.send(body, f=compressed).code == 0
        assert "cut short" in connection.send(cut, f=1).remark
    consumer = broker.consumer(client)
    wait_for("the last message", lambda: b"after" in consumer.bodies())
    assert consumer.bodies() == [b"", b"plain", b"after"]


@pytest.mark.parametrize("ordering", ["Key", "Queue"])
@pytest.mark.parametrize("client", GRPC)
def test_grpc_messages_without_a_message_group_do_not_wait_for_each_other(broker, client, ordering):
    broker.topic("jobs", queues=1)
    broker.group(topics=["jobs"], ordering=ordering)
    producer = broker.producer(client, "jobs")
    for _ in range(3):
        producer.send(Message(None, b"job"))
    held = broker.receive(topic="jobs")
    assert [(message["offset"], message.get("key")) for message in held] == [(0, None), (1, None), (2, None)]
    found = broker.orderly("query", "jobs", "--key=", "-o", "json")
    assert len(found.splitlines()) == 3
    assert "UNORDERED" not in json.dumps(held) + found
