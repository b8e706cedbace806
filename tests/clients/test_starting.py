"""Where a consumer begins in a queue: in a new group, after another member, and after its own absence."""

import signal
import threading
import time

import pytest
from bare import LAST, Member, bodies, first_offset, moved_to
from orders import assert_in_order, orders, post
from stock import Message, wait_for

DEFAULT_START = {"consumeFromWhere": LAST}


@pytest.mark.apache
@pytest.mark.parametrize("client", ["java5", "go"])
def test_a_topic_s_first_listener_gets_what_was_sent_before_it_started(broker, client):
    broker.producer(client).send_all(sent := orders(range(8)))
    assert_in_order(sent, broker.consumer(client, settings=DEFAULT_START))


def test_a_pull_consumer_that_assigns_its_own_queues_gets_what_waits_in_them(broker):
    broker.group(ordering="None")
    sent = post(broker, orders(range(8)))
    assert_in_order(sent, broker.consumer("java5", role="assigning", settings=DEFAULT_START))


def test_a_group_that_says_latest_starts_at_the_end(one_queue):
    one_queue.send({"body": "old"})
    time.sleep(0.01)
    one_queue.group(start_from="Latest")
    member = Member(one_queue, "a")
    assert bodies(member.take()) == []
    one_queue.send({"body": "new"})
    assert bodies(member.pull(member.progress())) == ["new"]
    assert one_queue.standings()["old"] == "BeforeStart"


def test_the_last_offset_means_the_end_once_the_queue_has_been_trimmed(start_broker):
    broker = start_broker()
    broker.topic(queues=1, retention=1000)
    broker.send({"body": "deleted"})
    assert broker.drain("audit", count=1) == ["deleted"]
    wait_for("the deletion", lambda: broker.oldest() == [1])
    broker.send({"body": "kept"})
    broker.let_retention_pass()
    member = Member(broker, "a", start=LAST)
    assert bodies(member.take()) == []
    assert member.progress() == 2


def test_a_lock_that_comes_before_the_heartbeat_is_refused_and_skips_nothing(one_queue):
    one_queue.group()
    one_queue.send({"body": "create"})
    member = Member(one_queue, "a", start=LAST, joins=False)
    granted = member.lock()
    assert bodies(member.take()) == ["create"]
    assert not granted


def test_a_listener_that_starts_while_a_shard_is_down_gets_that_shard_s_backlog(shards):
    for shard in shards:
        shard.group()
    sent = post(shards[0], orders(range(14)))
    shards[1].kill()
    consumer = shards[0].consumer("java5", settings=DEFAULT_START)
    wait_for("the first shard's messages", lambda: consumer.ready().handlings)
    shards[1].start()
    assert_in_order(sent, consumer, repeats=True)


def test_an_offset_that_was_read_before_the_lock_passes_no_message_that_waits_for_its_retry(one_queue):
    one_queue.group()
    one_queue.send({"key": "k", "body": "create"}, {"key": "k", "body": "pay"})
    one_queue.settle(*one_queue.receive(), outcome="retry", afterMs=600_000)
    member = Member(one_queue, "a", language="CPP")
    early = member.progress()
    assert member.lock()
    pulled = member.pull(early, commit=early)
    if moved_to(pulled) is not None:
        pulled = member.take()
    assert bodies(pulled) == ["create", "pay"]


def test_a_commit_passes_only_what_its_member_was_delivered(one_queue):
    one_queue.send(*({"body": str(number)} for number in range(10)))
    member = Member(one_queue, "a")
    assert member.lock()
    member.commit(8)
    assert member.progress() == 0
    assert bodies(member.pull(0, most=3)) == ["0", "1", "2"]
    member.commit(8)
    assert member.progress() <= 3
    assert one_queue.standings()["3"] != "Done"


def test_a_holder_that_pulls_from_beyond_the_progress_must_start_again(one_queue):
    one_queue.send(*({"body": str(number)} for number in range(10)))
    member = Member(one_queue, "a")
    assert member.lock()
    assert moved_to(member.pull(6)) == 0
    member.commit(6)
    assert first_offset(member.take()) == 0


def park_a_key_in_the_holder_s_absence(broker):
    """Waits for the lease to lapse, and then fails `a:create` for good over HTTP."""
    [first] = wait_for("the lease to lapse", broker.receive)
    assert first["body"] == "x:create"
    broker.settle(first)
    [second] = broker.receive()
    assert second["body"] == "a:create"
    broker.settle(second, outcome="giveUp")


@pytest.fixture
def backlog(one_queue):
    one_queue.group()
    one_queue.send(*({"key": body[0], "body": body} for body in ["x:create", "a:create", "a:pay", "b:create"]))
    return one_queue


def test_a_holder_whose_lease_lapsed_gets_no_lock_until_it_has_dropped_its_cache(backlog):
    member = Member(backlog, "a")
    assert "a:pay" in bodies(member.take())
    park_a_key_in_the_holder_s_absence(backlog)
    member.heartbeat()
    assert not member.lock()
    assert bodies(member.take()) == ["b:create"]


@pytest.mark.parametrize("client", ["java4", "java5", "go"])
def test_a_listener_that_wakes_after_its_lease_handles_nothing_of_a_key_that_was_parked_meanwhile(backlog, client):
    woken = threading.Event()
    backlog.cleanup.callback(woken.set)
    consumer = backlog.consumer(client, handler=lambda _: woken.wait())
    wait_for("the first handler", lambda: consumer.ready().handlings)
    consumer.process.send_signal(signal.SIGSTOP)
    park_a_key_in_the_holder_s_absence(backlog)
    consumer.process.send_signal(signal.SIGCONT)
    woken.set()
    wait_for("the other key", lambda: b"b:create" in consumer.bodies())
    assert consumer.bodies() == [b"x:create", b"b:create"]


def test_a_pull_consumer_s_seek_back_and_commit_outlives_it(one_queue):
    sent = post(one_queue, [Message("k", b"%d" % number) for number in range(10)])
    first = one_queue.consumer("java5", role="lite")
    assert_in_order(sent, first)
    wait_for("the commit", lambda: one_queue.lag() == 0)
    first.seek(queue=0, offset=3)
    first.stop()
    wait_for("the progress to go back", lambda: one_queue.lag() == 7)
    assert_in_order(sent[3:], one_queue.consumer("java5", role="lite"))


def test_query_tells_what_a_seek_has_passed_from_what_was_handled(one_queue):
    sent = post(one_queue, [Message("k", b"%d" % number) for number in range(3)])
    one_queue.group(ordering="None")
    member = Member(one_queue, "a", pushed=False)
    assert bodies(member.pull(0, most=1)) == ["0"]
    member.commit(1)
    assert bodies(member.pull(2)) == ["2"]
    member.commit(len(sent))
    assert one_queue.standings() == {"0": "Done", "1": "Seek", "2": "Done"}
