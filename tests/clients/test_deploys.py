"""Groups whose members differ in their topics, filters or message model, as they do in the middle of a deploy."""

import itertools
import json
import subprocess

import pytest
from bare import Member, bodies
from orders import assert_in_order, orders, post, wait_until_handled
from servers import BINARY
from stock import Message, wait_for


def wait_until_shared(broker, *consumers):
    """Sends a message to each queue of `orders`, until the consumers split such a round between them."""
    rounds = itertools.count()

    def is_shared():
        number = next(rounds)
        probes = post(broker, [Message(str(key), b"probe %d of round %d" % (key, number)) for key in range(4)])
        wait_until_handled(probes, *consumers)
        wait_for("the commits", lambda: broker.lag() == 0)
        shares = [sum(consumer.bodies().count(probe.body) for probe in probes) for consumer in consumers]
        return all(shares) and sum(shares) == len(probes)

    wait_for("the consumers to share the queues", is_shared)


def test_concurrent_listeners_handle_each_message_once_while_a_deploy_adds_a_topic(broker):
    broker.topic("refunds")
    sent = []

    def send_and_wait(numbers, topic, *consumers):
        sent.extend(post(broker, orders(numbers), topic))
        wait_until_handled(sent, *consumers)
        wait_for("the commits", lambda: broker.lag() == 0)

    old = broker.consumer("java5", role="concurrent")
    send_and_wait(range(10), "orders", old)
    new = broker.consumer("java5", role="concurrent", moreTopics=["refunds"])
    send_and_wait(range(10, 20), "refunds", old, new)
    send_and_wait(range(20, 30), "orders", old, new)
    old.stop()
    send_and_wait(range(30, 40), "orders", old, new)
    assert sorted(old.bodies() + new.bodies()) == sorted(message.body for message in sent)


def test_a_retry_reaches_only_a_listener_of_its_own_topic(broker):
    broker.topic("refunds")
    listeners = {
        topic: broker.consumer("java5", topic, role="concurrent", handler=lambda handling: handling.attempt > 1)
        for topic in ("orders", "refunds")
    }
    wait_for("both members", lambda: len(broker.report().get("members", [])) == 2)
    sent = [message for at, topic in enumerate(listeners) for message in post(broker, orders([at, at + 2]), topic)]
    wait_until_handled(sent, *listeners.values())
    for topic, listener in listeners.items():
        assert {handling.topic for handling in listener.handlings} == {topic}


def test_the_queues_of_a_member_that_unsubscribes_go_to_the_others(broker):
    broker.group()
    leaving, staying = broker.consumer("java5"), broker.consumer("java5")
    wait_until_shared(broker, leaving, staying)
    leaving.unsubscribe()
    for consumer in leaving, staying:
        consumer.handlings.clear()
    sent = post(broker, orders(range(20)))

    def has_one_holder():
        holders = {queue["holder"] for queue in broker.report()["queues"] if queue["topic"] == "orders"}
        return len(holders) == 1 and None not in holders

    wait_for("the queues to move", has_one_holder)
    assert_in_order(sent + post(broker, orders(range(20, 40))), leaving, staying, repeats=True)


@pytest.mark.parametrize("old_has_left", [False, True])
def test_a_group_that_is_rolled_from_broadcasting_to_clustering_has_one_holder_and_loses_nothing(
    start_broker, old_has_left
):
    broker = start_broker()
    broker.topic(queues=1, retention=1000)
    old = Member(broker, "old", model="BROADCASTING")
    first, second = Member(broker, "a"), Member(broker, "b")
    if old_has_left:
        old.leave()
    broker.send({"body": "create"}, {"body": "pay"})
    broker.let_retention_pass()
    assert [first.lock(), second.lock()] == [True, False]
    assert bodies(first.pull(first.progress())) == ["create", "pay"]


def test_a_change_to_key_order_lets_no_message_pass_a_retry_from_before_it(one_queue):
    one_queue.group(ordering="None")
    one_queue.send({"key": "k", "body": "create"})
    one_queue.settle(*one_queue.receive(), outcome="retry", afterMs=3000)
    one_queue.group(ordering="Key")
    handled = []

    def is_in_effect():
        handled.extend(one_queue.drain())
        return not one_queue.report()["waiting"]

    wait_for("the change", is_in_effect)
    one_queue.send({"key": "k", "body": "pay"})
    assert handled + one_queue.drain(count=2 - len(handled)) == ["create", "pay"]


def test_a_filter_that_was_refused_does_not_win_after_a_restart(one_queue):
    one_queue.group(lease=20_000)
    output = one_queue.home / "handled"
    with output.open("w") as file:
        command = [BINARY, "consume", "orders", "--group=billing", "--tags=pay", "--server", one_queue.remoting]
        rightful = one_queue.cleanup.enter_context(subprocess.Popen(command, stdout=file))
    one_queue.cleanup.callback(rightful.kill)
    one_queue.send({"key": "k", "tag": "pay", "body": "before"})
    wait_for("the first message", lambda: output.read_text() and one_queue.lag() == 0)
    wrong = Member(one_queue, "wrong", tags="ship", joins=False)
    wrong.heartbeat()
    assert not wrong.lock()

    one_queue.restart()
    wrong.reconnect()
    one_queue.send({"key": "k", "tag": "pay", "body": "after"}, {"key": "k", "tag": "ship", "body": "unwanted"})

    def all_is_settled():
        wrong.heartbeat()
        assert not wrong.lock()
        assert rightful.poll() is None
        return one_queue.lag() == 0

    wait_for("the rightful member", all_is_settled)
    assert output.read_text().split() == ["before", "after"]


def test_a_second_filter_is_refused_by_every_shard(shards):
    for shard in shards:
        shard.group(lease=60_000)
    wanted = [f"pay {number}" for number in range(14)]
    shards[0].send(*({"key": body, "tag": "pay", "body": body} for body in wanted))
    [first] = shards[0].receive(member="payer", filter="pay", maxMessages=1)

    for shard in shards:
        request = {"topic": "orders", "member": "shipper", "filter": "ship", "waitMs": 1000}
        status, reply = shard.http("/v1/groups/billing/receive", request)
        assert (status, reply.get("error")) == (409, "Conflict")
    shards[0].settle(first)
    rest = shards[0].drain(count=len(wanted) - 1, member="payer", filter="pay")
    assert sorted([first["body"], *rest]) == sorted(wanted)


def group_as_shown(broker) -> dict:
    return json.loads(broker.orderly("get", "group", "billing", "--output=json"))


def test_a_refused_consumer_hears_why_and_shows_in_the_group_s_status_and_the_log(one_queue):
    one_queue.group()
    one_queue.send({"tag": "eu", "body": "x"})
    assert bodies(Member(one_queue, "rightful", tags="eu").take()) == ["x"]
    refused = Member(one_queue, "latecomer", tags="us", joins=False)
    for answer in refused.heartbeat(), refused.pull(0):
        assert answer.code != 0
        assert "filter" in answer.remark

    status = group_as_shown(one_queue)["status"]
    [ready] = (condition for condition in status["conditions"] if condition["type"] == "Ready")
    assert (status["members"], ready["status"], ready["reason"]) == (1, "False", "ConsumerRefused")
    assert "latecomer" in ready["message"]
    log = one_queue.home / "broker.log"
    wait_for("the warning", lambda: any("WARN" in line and "latecomer" in line for line in log.read_text().split("\n")))


@pytest.mark.parametrize(("role", "ordering"), [("concurrent", "None"), ("orderly", "Queue")])
def test_an_undeclared_group_shows_the_ordering_that_its_listener_keeps(broker, role, ordering):
    wait_until_handled(post(broker, orders([1])), broker.consumer("go", role=role))
    assert group_as_shown(broker)["spec"]["ordering"] == ordering
