"""A question, a look at a message and a refused join make no group, and neither hold nor free any message."""

import subprocess

import pytest
from bare import PLACE, Member
from frames import Code
from stock import wait_for


@pytest.fixture
def broker(start_broker):
    """Its topic has one queue, and keeps a message for a second once every group has consumed it."""
    broker = start_broker()
    broker.topic(queues=1, retention=1000)
    return broker


def assert_nothing_else_holds_retention(broker):
    broker.send({"body": "x"})
    assert broker.drain("readers", count=1) == ["x"]
    wait_for("the deletion", lambda: broker.oldest() == broker.stored())


def test_a_look_with_mqadmin_makes_no_group_and_lets_no_unread_message_expire(broker):
    sent = ["create", "pay", "ship"]
    broker.send(*({"key": "k", "body": body} for body in sent))
    # It needs a home folder of RocketMQ's only to print the body.
    options = [f"-Drocketmq.home.dir={broker.home}"]
    place = "-t", "orders", "-b", "shard-000", "-i", "0", "-o", "1"
    assert "Queue Offset:" in (output := broker.mqadmin("queryMsgByOffset", *place, java_options=options)), output
    broker.let_retention_pass()
    assert broker.report("TOOLS_CONSUMER") == {}
    assert broker.drain("readers", count=3) == sent
    assert_nothing_else_holds_retention(broker)


@pytest.mark.parametrize("question", [Code.QUERY_PROGRESS, Code.LIST_MEMBERS], ids=lambda code: code.name)
def test_a_question_about_a_group_that_does_not_exist_does_not_make_it(broker, question):
    broker.connect().call(question, consumerGroup="misspelt", topic="orders", queueId=0)
    assert broker.report("misspelt") == {}
    assert_nothing_else_holds_retention(broker)


def test_a_question_about_progress_adds_no_topic_to_a_group(broker):
    broker.topic("refunds")
    broker.receive(topic="refunds", waitMs=0)
    broker.connect().call(Code.QUERY_PROGRESS, consumerGroup="billing", topic="orders", queueId=0)
    assert broker.report()["config"]["topics"] == ["refunds"]
    assert_nothing_else_holds_retention(broker)


def test_questions_about_progress_from_a_dead_member_s_host_do_not_keep_it_in_the_group(broker):
    dead, survivor, monitor = Member(broker, "a"), Member(broker, "b"), broker.connect()
    dead.take()
    dead.connection.close()

    def has_left():
        monitor.call(Code.QUERY_PROGRESS, **PLACE)
        survivor.heartbeat()
        return survivor.peers() == ["b"]

    wait_for("the dead member to leave", has_left)


def test_a_refused_join_adds_no_topic_to_a_group(broker):
    broker.topic("refunds")
    broker.send({"tag": "eu", "body": "held"}, topic="refunds")
    assert broker.receive(topic="refunds", filter="eu")
    with pytest.raises(subprocess.CalledProcessError):
        broker.orderly("consume", "orders", "refunds", "--group=billing", "--tags=us", "--until-idle=1s")
    assert broker.report()["config"]["topics"] == ["refunds"]
    assert_nothing_else_holds_retention(broker)
