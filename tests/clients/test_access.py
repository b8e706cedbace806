"""With users, no request of any protocol gets through without credentials, or without the right."""

import json
import re
import ssl
import urllib.request

import grpc
import msgpack
import pytest
from orders import assert_in_order, failing, orders
from rpc import GROUP, TOPIC, proto
from servers import ROOT
from stock import GRPC, HERE, ClientError

SOURCE = HERE.parents[1] / "src" / "wire"
SHOP, OUTSIDER = ("shop", "s3cret:/+="), ("outsider", "other")
USERS = [
    {"accessKey": ROOT[0], "secretKey": ROOT[1], "admin": True},
    {
        "accessKey": SHOP[0],
        "secretKey": SHOP[1],
        "send": ["orders"],
        "consume": [{"groups": ["billing"], "topics": ["orders"]}],
    },
    {
        "accessKey": OUTSIDER[0],
        "secretKey": OUTSIDER[1],
        "send": ["other*"],
        "consume": [{"groups": ["other*"], "topics": ["other*"]}],
    },
]
STRANGERS = {None: "requires credentials", ("nobody", SHOP[1]): "unknown", (SHOP[0], OUTSIDER[1]): "wrong"}


@pytest.fixture
def broker(start_broker, tmp_path):
    (tmp_path / "users").write_text(json.dumps({"users": USERS}))
    broker = start_broker("--users", tmp_path / "users")
    broker.topic()
    return broker


def refusals(needs_right: bool = True) -> dict:
    """Each caller who must be refused, with words that the refusal must hold."""
    return STRANGERS | ({OUTSIDER: "may not"} if needs_right else {})


def assert_untouched(broker):
    assert (sum(broker.stored()), broker.report()) == (0, {})


@pytest.mark.parametrize("client", ["java4", "java5", "go", *GRPC])
def test_a_stock_client_works_with_credentials_and_not_with_a_wrong_secret(broker, client):
    right = {"accessKey": SHOP[0], "secretKey": SHOP[1]}
    producer, impostor = broker.producer(client, **right), broker.producer(client, **right | {"secretKey": "guess"})
    consumer = broker.consumer(client, handler=failing(b"order-1:pay", times=1), **right)
    producer.send_all(sent := orders(range(10), tag="größe"))
    with pytest.raises(ClientError):
        impostor.send(sent[0])
    assert_in_order(sent, consumer)
    assert sum(broker.stored()) == len(sent)


def test_every_stock_remoting_request_is_guarded(broker):
    source = (SOURCE / "stock.rs").read_text().partition("pub mod status")[0]
    codes = {name: int(code) for name, code in re.findall(r"const (\w+): i16 = ([\d_]+)", source)}
    # Only a replica may make this request.
    review = codes.pop("REVIEW_SEND")
    for user in SHOP, OUTSIDER, None:
        with broker.connect(user=user) as connection:
            assert f"does not support request code {review}" in connection.call(review, b"x", topic="orders").remark
    # Routes are open to every user. The last three are refused, whoever asks.
    open_to_users = {"ROUTE", "CLUSTER", "CHECK_FILTER", "END_TRANSACTION", "MEMBERS_CHANGED"}
    fields = {"topic": "orders", "consumerGroup": "billing", "group": "billing", "queueId": 0, "delayLevel": 0}
    queues = [{"topic": "orders", "brokerName": "shard-000", "queueId": 0}]
    body = {"clientID": "c", "consumerDataSet": [{"groupName": "billing"}]}
    body |= {"clientId": "c", "consumerGroup": "billing", "mqSet": queues}
    assert len(codes) > 30
    for name, code in codes.items():
        for user, words in refusals(name not in open_to_users).items():
            with broker.connect(user=user) as connection:
                reply = connection.call(code, body, **fields)
            assert (reply.code, words in reply.remark) == (16, True), (name, user, reply)
    with broker.connect(user=OUTSIDER) as connection:
        assert "may not" in connection.send(b"x", b="%RETRY%billing").remark
    assert_untouched(broker)


def test_every_native_request_is_guarded(broker):
    source = (SOURCE / "native.rs").read_text() + (SOURCE / "admin.rs").read_text()
    codes = {name: int(code) for code, name in re.findall(r"(20_\d+) (\w+) =>", source)}
    open_to_users = {"Hello", "ListShards", "FindTopic"}
    subscription, receipt = {"topic": "orders", "filter": "*"}, {"topic": "orders", "queue": 0, "offset": 0, "token": 1}
    numbers = "instance attempt session capacity prefetch_messages prefetch_bytes wait max_messages hold request_id"
    # A request ignores the fields that are meant for the others.
    body = dict.fromkeys(numbers.split(), 1) | {name: [] for name in ["messages", "holding", "outcomes", "release"]}
    body |= {"topic": "orders", "group": "billing", "member": "m", "renews": False, "receipt": receipt}
    body |= {"subscription": subscription, "subscriptions": [subscription], "placed_by": [4, "JavaString"]}
    place = {"shard": 0, "queue": {"topic": 1, "number": 0}, "offset": 0, "token": 1}
    body |= {"round": "Accept", "place": place, "attempts": 1}
    assert len(codes) > 25
    for name, code in codes.items():
        for user, words in refusals(name not in open_to_users).items():
            with broker.connect(user=user) as connection:
                reply = connection.call(code, msgpack.packb(body))
            assert reply.code != 0, (name, user)
            assert words in msgpack.unpackb(reply.body)["text"], (name, user, reply)
    assert_untouched(broker)


def test_every_grpc_method_is_guarded(broker):
    receipt = {"group": GROUP, "receipt": "0:orders:0:0:1:m"}
    calls = {
        "Telemetry": {},
        "QueryRoute": {"topic": TOPIC},
        "QueryAssignment": {"topic": TOPIC, "group": GROUP},
        "Heartbeat": {"group": GROUP},
        "NotifyClientTermination": {"group": GROUP},
        "SendMessage": {"messages": [{"topic": TOPIC, "header": {"id": "1"}, "body": b"x"}]},
        "ReceiveMessage": {"group": GROUP, "queue": {"topic": TOPIC}, "hold": {"seconds": 1}},
        "AckMessage": {"group": GROUP, "entries": [{"receipt": receipt["receipt"]}]},
        "ChangeInvisibleDuration": receipt,
        "ForwardMessageToDeadLetterQueue": receipt,
    }
    assert calls.keys() == set(proto.DESCRIPTOR.services_by_name["MessagingService"].methods_by_name)

    def call(method, **who):
        reply = broker.rpc(**who).call(method, **calls[method])
        return reply if hasattr(reply, "status") else next(reply)

    for method in calls:
        callers = [({"user": user}, words) for user, words in STRANGERS.items()]
        for who, words in [*callers, ({"user": SHOP, "x_mq_date_time": "20200101T000000Z"}, "another day")]:
            with pytest.raises(grpc.RpcError, match=words) as refusal:
                call(method, **who)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        if method not in ("Telemetry", "QueryRoute"):
            assert call(method, user=OUTSIDER).status.code == proto.CODE_FORBIDDEN, method
    assert_untouched(broker)


def test_every_http_call_is_guarded(broker):
    receipt = {"receipt": "0:orders:0:0:1:m"}
    calls = {
        "/v1/topics/{topic}/send": {"messages": [{"body": "x"}]},
        "/v1/groups/{group}/receive": {"topic": "orders"},
        "/v1/groups/{group}/settle": {"outcomes": [receipt | {"outcome": "done"}]},
        "/v1/groups/{group}/extend": receipt | {"holdMs": 1},
    }
    assert calls.keys() == broker.http("/openapi.json")[1]["paths"].keys()
    for path, body in calls.items():
        for user, words in refusals().items():
            token = {"Authorization": f"Bearer {':'.join(user)}"} if user else {}
            status, reply = broker.http(path.format(topic="orders", group="billing"), body, token)
            assert (status, words in reply["message"]) == (403 if user == OUTSIDER else 401, True), (path, reply)
    assert_untouched(broker)


def test_a_token_works_over_tls(broker):
    headers = {"Authorization": f"Bearer {':'.join(SHOP)}", "Content-Type": "application/json"}
    request = urllib.request.Request(
        "https://127.0.0.1:8080/v1/topics/orders/send", b'{"messages":[{"body":"x"}]}', headers
    )
    trusting = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting).open(request).close()
    assert sum(broker.stored()) == 1
