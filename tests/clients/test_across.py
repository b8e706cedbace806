"""A message is the same, and a key goes to the same queue, whichever protocols and languages are at the two ends."""

import base64
import json
from collections import defaultdict
from dataclasses import replace

import pytest
from orders import assert_in_order, orders
from stock import GRPC, Message, wait_for

CLIENTS = ["java4", "java5", "go", *GRPC]
KEYS = [f"größe-{number}" for number in range(12)]


def sample(sender: str) -> Message:
    """Not text, and large enough for Remoting clients to compress."""
    body = sender.encode() + b"\0" + bytes(range(256)) * 20
    return Message(
        f"键-{sender}", body, "étiquette", ["one", "two"], {"colour": 'grün & "blau"', "traceparent": "00-1"}
    )


def for_http(message: Message) -> dict:
    return {"key": message.key, "bodyBase64": base64.b64encode(message.body).decode(), "tag": message.tag}


def test_a_message_from_any_sender_reaches_every_reader_intact(broker):
    producers = {client: broker.producer(client) for client in CLIENTS}
    for codec in "LZ4", "ZSTD":
        producers[codec] = broker.producer("java5", java_options=[f"-Drocketmq.message.compressType={codec}"])
    sent = {name: sample(name) for name in [*producers, "http", "rust"]}
    for name, producer in producers.items():
        # A Java selector keeps its argument to itself, so the application repeats it in a property.
        keyed = {"__SHARDINGKEY": sent[name].key} if name not in [*GRPC, "go"] else {}
        producer.send_all([replace(sent[name], properties=sent[name].properties | keyed)])
        producer.kill()
    http, rust = sent["http"], sent["rust"]
    broker.send(for_http(http) | {"searchKeys": http.search_keys, "properties": http.properties})
    line = for_http(rust) | {"properties": rust.properties | {"KEYS": "one two"}}
    broker.orderly("send", "orders", "--json", stdin=json.dumps(line))

    def check(reader, received):
        by_sender = {message.body.partition(b"\0")[0].decode(errors="replace"): message for message in received}
        for name, original in sent.items():
            if reader == "go" and name in ("LZ4", "ZSTD"):
                continue  # That client inflates zlib alone, with any broker.
            got = by_sender[name]
            own = {name: got.properties.get(name) for name in original.properties}
            assert replace(got, search_keys=sorted(got.search_keys), properties=own) == original, (name, reader)

    def from_json(message):
        words = message.get("searchKeys") or message["properties"]["KEYS"].split()
        body = base64.b64decode(message["bodyBase64"])
        return Message(message["key"], body, message["tag"], words, message["properties"])

    consumers = {client: broker.consumer(client, group=client) for client in CLIENTS}
    check("http", map(from_json, broker.receive_all(len(sent), "http")))
    lines = broker.orderly("consume", "orders", "--group=rust", f"--count={len(sent)}", "--output=json").splitlines()
    check("rust", [from_json(json.loads(line)) for line in lines])
    for client, consumer in consumers.items():
        wait_for(client, lambda consumer=consumer: len(consumer.ready().handlings) >= len(sent))
        check(client, [handling.message for handling in consumer.handlings])


def test_a_body_that_cannot_be_inflated_is_dead_lettered_and_holds_up_no_other_key(broker):
    assert broker.connect().send(b"not zlib", f=1, i="__SHARDINGKEY\1bad\2").code == 0
    broker.send({"key": "good", "body": "x"})
    assert [message["key"] for message in broker.receive()] == ["good"]
    wait_for("the dead letter", lambda: broker.report()["dead_letters"] == 1)
    assert "cannot be inflated" in broker.orderly("dlq", "list", "billing")


def test_all_senders_agree_on_a_key_s_queue_across_shards(shards):
    producers = [shards[at % 2].producer(client) for at, client in enumerate(["java4", "java5", *GRPC])]
    for producer in producers:
        producer.send_all(Message(key, key.encode()) for key in KEYS)
    shards[1].send(*({"key": key, "body": key} for key in KEYS))
    shards[0].orderly("send", "orders", "--key-separator=,", stdin="".join(f"{key},{key}\n" for key in KEYS))

    queues = defaultdict(list)
    while sum(map(len, queues.values())) < len(KEYS) * (len(producers) + 2):
        messages = shards[1].receive()
        shards[0].settle(*messages)
        for message in messages:
            queues[message["body"]].append(message["queue"])
    assert all(len(set(found)) == 1 for found in queues.values()), queues
    assert {found[0] < 3 for found in queues.values()} == {True, False}


@pytest.mark.parametrize(("client", "role"), [("java5", "orderly"), ("go-grpc", "orderly"), ("node-grpc", "simple")])
def test_a_consumer_reads_all_shards_from_one_address(shards, client, role):
    consumer, sent = shards[1].consumer(client, role=role), orders(range(30))
    shards[0].send(*({"key": message.key, "body": message.body.decode()} for message in sent))
    assert_in_order(sent, consumer)


def test_a_shard_that_is_down_fails_its_own_keys_and_no_others(shards):
    sent = shards[0].send(*({"key": key, "body": key} for key in KEYS))
    here = [key for key, place in zip(KEYS, sent, strict=True) if place["queue"] < 3]
    shards[1].kill()
    assert sorted(message["key"] for message in shards[0].receive_all(len(here))) == sorted(here)
    elsewhere = next(key for key in KEYS if key not in here)
    status, reply = shards[0].http("/v1/topics/orders/send", {"messages": [{"key": elsewhere, "body": "x"}]})
    assert (status, reply["error"]) == (503, "Unavailable")
    assert sum(shards[0].stored()) == len(here)
