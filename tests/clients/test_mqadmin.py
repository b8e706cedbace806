"""RocketMQ's own admin tool."""

import json
import re
import time

import pytest
from orders import assert_in_order, orders
from stock import Message, wait_for


def rows(output: str, first_column: str) -> list[list[str]]:
    assert "Exception" not in output, output
    return [line.split() for line in output.splitlines() if re.match(first_column, line)]


@pytest.mark.apache
def test_mqadmin_shows_topics_and_finds_messages(broker):
    producer = broker.producer("java5")
    sends = [producer.send(Message("k", b"x", search_keys=[word, "all"])) for word in ("one", "two", "three")]

    assert "orders" in broker.mqadmin("topicList").split()
    route = broker.mqadmin("topicRoute", "-t", "orders")
    [queues] = json.loads(re.sub(r"(\d+):\"", r'"\1":"', route[route.index("{") :]))["queueDatas"]
    assert (queues["readQueueNums"], queues["writeQueueNums"], queues["perm"]) == (4, 4, 6)
    status = rows(broker.mqadmin("topicStatus", "-t", "orders"), queues["brokerName"])
    assert [row[1:4] for row in status] == [[str(at), "0", str(3 * (at == sends[0].queue))] for at in range(4)]
    [cluster] = rows(broker.mqadmin("clusterList"), "DefaultCluster")
    assert (cluster[1], cluster[2], cluster[-1]) == (queues["brokerName"], "0", "true")

    found = rows(broker.mqadmin("queryMsgByKey", "-t", "orders", "-k", "two"), "[0-9A-F]{32}")
    assert [row[:3] for row in found] == [[sends[1].id, str(sends[1].queue), "1"]]
    assert len(rows(broker.mqadmin("queryMsgByKey", "-t", "orders", "-k", "all"), "[0-9A-F]{32}")) == 3


@pytest.mark.apache
def test_mqadmin_shows_a_group_and_resets_it_while_it_runs(broker):
    producer, consumer = broker.producer("java5"), broker.consumer("java5", settings={"instanceName": "one"})
    producer.send_all(early := orders(range(8)))
    time.sleep(0.1)
    between = str(int(time.time() * 1000))
    time.sleep(0.1)
    producer.send_all(late := orders(range(8, 16)))
    assert_in_order(early + late, consumer)

    def offsets(sends):
        return [str(sum(send.queue == queue for send in sends)) for queue in range(4)]

    def caught_up():
        time.sleep(5)  # Progress comes in every 5 s, and each look costs a JVM.
        progress = rows(broker.mqadmin("consumerProgress", "-g", "billing"), "orders")
        return [row[3:5] for row in progress] == [[end, end] for end in offsets(producer.sends)]

    wait_for("progress", caught_up)
    [group] = rows(broker.mqadmin("consumerProgress"), "billing")
    assert (group[1], group[3], group[4], group[-1]) == ("1", "PUSH", "CLUSTERING", "0")
    connection = broker.mqadmin("consumerConnection", "-g", "billing")
    assert rows(connection, r"\S+@one")[0][2] == "JAVA"
    assert ["orders", "*"] in rows(connection, "orders")

    reset = broker.mqadmin("resetOffsetByTime", "-g", "billing", "-t", "orders", "-s", between)
    assert [row[2] for row in sorted(rows(reset, r"\S+ +\d +\d"))] == offsets(producer.sends[: len(early)])
    wait_for("the replay", lambda: len(consumer.handlings) >= len(early) + 2 * len(late))
    assert sorted(consumer.bodies()[len(early + late) :]) == sorted(message.body for message in late)


def test_update_topic_creates_a_topic_and_never_changes_its_queue_count(broker):
    """F11."""

    def update(queues, *more):
        return broker.mqadmin("updateTopic", "-c", "DefaultCluster", "-t", "ledger", "-r", queues, "-w", queues, *more)

    assert "Exception" not in (output := update("1", "-o", "true")), output
    consumer, sent = broker.consumer("java5", "ledger"), orders(range(20))
    producer = broker.producer("java5", "ledger")
    producer.send_all(sent[:30])
    assert "break their order" in update("5")
    producer.send_all(sent[30:])
    assert_in_order(sent, consumer)
    assert broker.stored("ledger") == [60]


def test_on_kubernetes_update_topic_answers_with_the_manifest(start_broker):
    broker = start_broker("--managed")
    output = broker.mqadmin("updateTopic", "-b", broker.remoting, "-t", "Order_Log", "-r", "3", "-w", "3")
    assert all(part in output for part in ["kubectl apply", "kind: Topic", "Order_Log", "queues: 3"]), output
