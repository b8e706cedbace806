"""The HTTP front end, as curl would use it."""

import base64
import contextlib
import http.client
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from stock import HERE, wait_for

SEND, RECEIVE = "/v1/topics/orders/send", "/v1/groups/billing/receive"
SETTLE, EXTEND = "/v1/groups/billing/settle", "/v1/groups/billing/extend"


def steps(key: str, *bodies: str) -> list[dict]:
    return [{"key": key, "body": body} for body in bodies]


def bodies(messages: list[dict]) -> list[str]:
    return sorted(message["body"] for message in messages)


def test_the_manual_s_first_example_works(broker):
    example = re.search(r"```sh\n(.*?)```", (HERE.parents[1] / "docs" / "http.md").read_text(), re.DOTALL)[1]
    output = subprocess.check_output(["bash", "-euc", example], text=True, env={"PATH": "/usr/bin:/bin"})
    assert '"body":"create"' in output
    assert bodies(broker.receive()) == ["pay"]


def test_a_new_group_hands_out_one_message_per_key_whoever_asks(broker):
    """F7."""
    broker.send(*steps("a", "a1", "a2"), *steps("b", "b1", "b2"))
    a1, b1 = sorted(broker.receive_all(2, member="one"), key=lambda message: message["body"])
    assert broker.receive(member="one", waitMs=200) == broker.receive(member="two", waitMs=200) == []
    broker.settle(b1)
    [b2] = broker.receive(member="two")
    assert (a1["body"], b2["body"]) == ("a1", "b2")
    assert b2["token"] > b1["token"]


def test_a_long_poll_ends_when_a_message_comes(broker):
    with ThreadPoolExecutor(1) as pool:
        poll = pool.submit(broker.receive)
        wait_for("the poll", lambda: broker.report().get("members"))
        broker.send({"body": "late"})
        assert bodies(poll.result()) == ["late"]


def test_retries_come_first_and_giving_up_parks_the_key(broker):
    broker.group(ordering="Key")
    broker.send(*steps("k", "pay", "ship"))
    seen = []
    for outcome in (
        {"outcome": "release"},
        {"outcome": "retry", "afterMs": 10},
        {"outcome": "giveUp", "error": "no card"},
    ):
        [message] = broker.receive()
        seen.append((message["body"], message["attempt"]))
        broker.settle(message, **outcome)
    assert seen == [("pay", 1), ("pay", 1), ("pay", 2)]
    assert broker.receive(waitMs=300) == []
    [letter] = broker.receive("auditors", topic="%DLQ%billing")
    assert (letter["body"], letter["properties"]["ORDERLY_ERROR"]) == ("pay", "no card")
    broker.orderly("dlq", "discard", "billing", "--key=k")
    assert bodies(broker.receive()) == ["ship"]


def test_an_extended_hold_outlasts_the_first_and_an_ended_one_cannot_settle(broker):
    broker.send(*steps("k", "pay", "ship"))
    [first] = broker.receive(holdMs=5000)
    broker.post(EXTEND, receipt=first["receipt"], holdMs=600_000)
    assert broker.receive(waitMs=6000) == []

    broker.post(EXTEND, receipt=first["receipt"], holdMs=1)
    [second] = broker.receive()
    assert (second["body"], second["attempt"]) == ("pay", 2)
    status, reply = broker.http(SETTLE, {"outcomes": [{"receipt": first["receipt"], "outcome": "done"}]})
    assert (status, reply["error"], reply["stale"]) == (409, "Stale", [first["receipt"]])
    assert broker.http(EXTEND, {"receipt": first["receipt"], "holdMs": 1000})[0] == 409
    assert broker.receive(waitMs=200) == []


def test_ids_and_receipts_outlive_the_broker(broker):
    messages = [{"id": "1", "key": "k", "body": "pay"}, {"id": "2", "body": "keyless"}]
    sent, received = broker.send(*messages), broker.receive_all(len(messages))
    broker.restart()
    assert broker.send(*messages) == sent
    broker.settle(*received)
    assert (sum(broker.stored()), broker.lag()) == (2, 0)


def test_keys_follow_a_topic_that_is_made_anew(broker):
    """The key's Java hash is 107."""
    assert broker.send(*steps("k", "old"))[0]["queue"] == 107 % 4
    broker.orderly("delete", "topic", "orders", "--force")
    assert broker.http(RECEIVE, {"topic": "orders"})[0] == 404
    broker.topic(queues=7)
    assert broker.send(*steps("k", "new"))[0]["queue"] == 107 % 7
    assert bodies(broker.receive()) == ["new"]


def test_a_message_for_a_caller_who_has_hung_up_goes_to_the_next(broker):
    with contextlib.closing(http.client.HTTPConnection(broker.host, 8080)) as connection:
        request = {"topic": "orders", "waitMs": 60_000, "holdMs": 3_600_000}
        connection.request("POST", RECEIVE, json.dumps(request), {"Content-Type": "application/json"})
        wait_for("the poll", lambda: broker.report().get("members"))
    time.sleep(2)
    broker.send({"body": "x"})
    assert [message["attempt"] for message in broker.receive()] == [1]


def test_a_web_page_cannot_drive_the_broker(broker):
    send = {"messages": [{"body": "x"}]}
    # A page on another site, in a sandbox, and on a name that was made to resolve to loopback.
    for origin in "https://shop.example", "null", "http://rebound.example:8080":
        assert broker.http(SEND, send, {"Origin": origin})[0] == 403
    for kind in "text/plain", "application/x-www-form-urlencoded", "text/plain; x=application/json":
        assert broker.http(SEND, send, {"Content-Type": kind})[0] == 415
    with contextlib.closing(http.client.HTTPConnection(broker.host, 8080)) as connection:
        connection.request("OPTIONS", SEND, headers={"Origin": "null", "Access-Control-Request-Method": "POST"})
        assert connection.getresponse().getheader("Access-Control-Allow-Origin") is None
    assert sum(broker.stored()) == 0


def test_json_reads_the_same_with_a_byte_order_mark_and_crlf(broker):
    saved = "\ufeff" + json.dumps({"messages": [{"body": "größe"}]}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert broker.http(SEND, saved.encode(), {"Content-Type": "application/json; charset=utf-8"})[0] == 200
    assert bodies(broker.receive()) == ["größe"]


def test_the_largest_body_passes(broker):
    body = base64.b64encode(b"\xff" * (4 << 20)).decode()
    broker.send({"bodyBase64": body})
    assert broker.receive()[0]["bodyBase64"] == body


def test_bad_requests_name_their_cause_and_store_nothing(broker):
    good = {"key": "k", "body": "x"}
    cases = [
        (SEND, b"{", 400, "EOF"),
        (SEND, b"[" * 100_000, 400, "invalid type"),
        (SEND, {"messages": [good, {"kye": "k"}]}, 400, "messages[1].kye"),
        (SEND, {"messages": [good, {"key": "k"}]}, 400, "either body or bodyBase64"),
        (SEND, {"messages": [good, {"bodyBase64": "*"}]}, 400, "Base64"),
        (SEND, {"messages": [good, {"body": "x" * ((4 << 20) + 1)}]}, 400, "bytes in a body"),
        (SEND, {"messages": [good, good | {"key": "k" * 2000}]}, 400, "bytes in a key"),
        (SEND, {"messages": [good | {"properties": {"TAGS": "x"}}]}, 400, "reserved"),
        (SEND, {"messages": [good | {"properties": {"__STARTDELIVERTIME": "1"}}]}, 400, "reserved"),
        (SEND, {"messages": [good] * 1025}, 400, "limit is 1024"),
        (SEND, b" " * ((8 << 20) + 1), 400, "bytes in one request"),
        ("/v1/topics/undeclared/send", {"messages": [good]}, 404, "kind: Topic"),
        ("/v1/topics/%25DLQ%25billing/send", {"messages": [good]}, 400, "only the broker"),
        ("/v1/groups/a%0Ab/receive", {"topic": "orders"}, 400, "not a group name"),
        (RECEIVE, {"topic": "orders", "waitMs": 2**64 - 1}, 400, "limit is 60000"),
        (RECEIVE, {"topic": "orders", "maxMessages": 0}, 400, "maxMessages"),
        (RECEIVE, {"topic": "orders", "holdMs": 2**64 - 1}, 400, "24 hours"),
        (SETTLE, {"outcomes": [{"receipt": "x", "outcome": "done"}]}, 400, "not a receipt"),
        (SETTLE, {"outcomes": [{"receipt": "9:orders:0:0:1:http", "outcome": "done"}]}, 400, "no shard 9"),
        (SEND, None, 405, "openapi.json"),
        ("/v2", None, 404, "openapi.json"),
    ]
    for path, body, status, cause in cases:
        found, reply = broker.http(path, body)
        assert (found, cause in reply["message"]) == (status, True), (path, cause, reply)
    assert sum(broker.stored()) == 0


@pytest.mark.parametrize("path", ["/v1/topics/{topic}/send", "/v1/groups/{group}/receive"])
def test_replies_are_as_the_openapi_description_says(broker, path):
    description = broker.http("/openapi.json")[1]

    def resolve(schema):
        return description["components"]["schemas"][schema["$ref"].removeprefix("#/components/schemas/")]

    sent = broker.send({"body": "x"})
    [message] = sent if path.endswith("send") else broker.receive()
    reply = resolve(description["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"])
    schema = resolve(reply["properties"]["messages"]["items"])
    assert set(schema["required"]) <= message.keys() <= schema["properties"].keys()
