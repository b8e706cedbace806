"""Sequences of Remoting requests that stock clients make at bad moments, replayed frame by frame."""

import time

import pytest
from bare import JAVA_4, PLACE, Member, bodies, first_offset, moved_to, records
from frames import Code
from stock import wait_for


@pytest.fixture(params=["alone", "follower"])
def broker(request, start_broker, start_replicas):
    """Its topic has one queue, with ten messages."""
    broker = start_broker() if request.param == "alone" else start_replicas()[1]
    broker.topic(queues=1)
    broker.send(*({"body": str(number)} for number in range(10)))
    return broker


def test_locks_members_and_progress_outlive_the_broker(broker):
    holder, other = Member(broker, "a"), Member(broker, "b")
    assert holder.lock()
    holder.handle_up_to(4)
    broker.restart()
    holder.reconnect()
    other.reconnect()
    # Neither has named itself on its new connection yet.
    assert other.peers() == ["a", "b"]
    assert not other.lock()
    assert holder.progress() == 4
    assert first_offset(holder.pull(4)) == 4


@pytest.mark.parametrize(("language", "safe_after"), [("JAVA", 31), ("GO", 36), ("CPP", 91)])
def test_a_lock_outlasts_its_connection_for_as_long_as_that_client_may_go_on(broker, language, safe_after):
    holder, other = Member(broker, "a", language=language), Member(broker, "b")
    started = time.monotonic()
    assert holder.lock()
    holder.connection.call(Code.UNREGISTER, clientID="a", consumerGroup="billing")
    holder.connection.close()
    wait_for("the lock", other.lock)
    assert time.monotonic() - started > safe_after


def test_a_former_holder_can_neither_read_nor_commit_and_must_drop_its_cache(broker):
    """F1."""
    frozen, successor = Member(broker, "a"), Member(broker, "b")
    assert frozen.lock()
    assert first_offset(frozen.pull(0)) == 0
    parked = frozen.start_pull(10, wait=60_000)
    wait_for("the lock", successor.lock)
    broker.send({"body": "10"})
    assert first_offset(frozen.connection.reply(parked)) is None

    successor.handle_up_to(3)
    frozen.commit(8)
    assert first_offset(frozen.pull(8, commit=8)) is None
    assert successor.progress() == 3


def test_a_former_holder_gets_its_queue_back_only_after_dropping_it(broker):
    frozen, successor = Member(broker, "a"), Member(broker, "b")
    assert frozen.lock()
    wait_for("the lock", successor.lock)
    successor.unlock()
    assert not frozen.lock()
    # It asks for its topic and for its retry topic, in any order.
    began = time.monotonic()
    assert [frozen.peers() for _ in range(3)] == [["b"]] * 3
    # It may have missed those answers, so it stays out for longer than it takes between two commits.
    wait_for("its return", lambda: frozen.peers() == ["a", "b"])
    assert time.monotonic() - began > 5
    assert frozen.lock()


def test_a_commit_just_after_the_unlock_counts_until_another_holds_the_queue(broker):
    leaving, successor = Member(broker, "a"), Member(broker, "b")
    assert leaving.lock()
    assert first_offset(leaving.pull(0)) == 0
    assert not successor.lock()
    successor.connection.requests.clear()
    leaving.unlock()
    leaving.commit(5)
    assert successor.lock()
    assert Code.MEMBERS_CHANGED in [request.code for request in successor.connection.requests]
    leaving.commit(7)
    assert successor.progress() == 5


@pytest.mark.parametrize("orderly", [True, False], ids=["orderly", "concurrent"])
def test_a_commit_just_after_the_member_has_left_counts(broker, orderly):
    """At shutdown, Java 5's request to leave overtakes its last commits."""
    leaving = Member(broker, "a")
    assert first_offset(leaving.take() if orderly else leaving.pull(0)) == 0
    if orderly:
        leaving.unlock()
    leaving.connection.call(Code.UNREGISTER, clientID="a", consumerGroup="billing")
    leaving.commit(5)
    assert Member(broker, "b").progress() == 5


def test_java_4_s_late_unlock_does_not_free_a_queue_that_it_has_taken_again(broker):
    holder, other = Member(broker, "a", version=JAVA_4), Member(broker, "b")
    for _ in range(3):
        assert holder.lock()
        assert holder.progress() == holder.progress() == 0
        holder.pull(0)
    for _ in range(2):
        holder.unlock()
        assert not other.lock()
    holder.unlock()
    assert other.lock()


def test_a_holder_that_read_its_offset_before_its_lock_is_moved_forward(broker):
    earlier, late = Member(broker, "a"), Member(broker, "b", language="CPP")
    assert earlier.lock()
    earlier.handle_up_to(2)
    stale = late.progress()
    earlier.commit(6)
    earlier.unlock()
    assert late.lock()
    assert first_offset(late.pull(stale, commit=stale)) == 6
    assert late.progress() == 6


def test_a_redrive_between_two_locks_is_not_undone_by_the_offset_that_the_client_remembers(broker):
    broker.group(retry={"on_exhausted": "DeadLetter"})
    member = Member(broker, "a")
    assert member.lock()
    position = records(member.pull(0))[0].position
    assert member.connection.call(Code.SEND_BACK, offset=position, group="billing", delayLevel=-1).code == 0
    member.commit(5)
    member.unlock()
    broker.orderly("dlq", "redrive", "billing", "--all")
    member.commit(6)
    assert member.lock()
    assert moved_to(member.pull(6, commit=6)) == 0
    assert first_offset(member.pull(0)) == 0


@pytest.mark.parametrize(("messages", "orderly"), [(3, True), (10, True), (10, False)])
def test_an_offset_from_a_deleted_topic_skips_nothing_in_the_new_one_of_its_name(broker, messages, orderly):
    member = Member(broker, "a")
    assert not orderly or member.lock()
    member.handle_up_to(6)
    broker.orderly("delete", "topic", "orders", "--force")
    broker.topic(queues=1)
    broker.send(*({"body": "new"} for _ in range(messages)))
    if orderly:
        assert not member.lock()
        assert first_offset(member.pull(6, commit=6)) is None
        assert first_offset(member.take()) == 0
    else:
        assert moved_to(member.pull(6, commit=6)) == 0
        assert first_offset(member.pull(0)) == 0


def test_a_client_that_starts_from_a_time_chooses_its_own_offset_in_a_topic_that_is_newer_than_its_group(start_broker):
    broker = start_broker()
    broker.group(ordering="None")
    time.sleep(0.01)
    broker.topic(queues=1)
    broker.send({"body": "early"})
    time.sleep(0.01)
    between = int(time.time() * 1000)
    broker.send({"body": "late"})
    member = Member(broker, "a", start="CONSUME_FROM_TIMESTAMP")
    found = member.connection.call(Code.SEARCH_OFFSET, topic="orders", queueId=0, timestamp=between)
    assert bodies(member.pull(int(found.fields["offset"]))) == ["late"]


def test_a_member_that_must_drop_its_queues_is_reminded_until_it_has(broker):
    member = Member(broker, "a")
    assert first_offset(member.take()) == 0
    broker.orderly("group", "reset", "billing", "--to-latest")
    member.connection.requests.clear()
    wait_for("reminders", lambda: member.sync() or len(member.connection.requests) >= 3)
    assert first_offset(member.take()) is None
    assert member.progress() == 10


def test_a_question_about_progress_is_never_answered_with_an_error_that_java_4_would_take_for_none(broker):
    member = Member(broker, "a", version=JAVA_4)
    for place in PLACE | {"queueId": 9}, PLACE | {"topic": "undeclared"}:
        assert member.connection.call(Code.QUERY_PROGRESS, **place).fields["offset"] == "0"


def test_a_group_s_retry_topic_has_a_route_and_pulls_stay_with_the_shard_s_address(broker):
    member = Member(broker, "a")
    route = member.connection.call(Code.ROUTE, topic="%RETRY%billing")
    assert f'"brokerAddrs":{{"0":"{broker.remoting}"}}'.encode() in route.body
    assert member.lock()
    assert member.pull(0).fields["suggestWhichBrokerId"] == "0"


def test_a_holder_that_could_not_read_its_offset_goes_on_from_the_progress(broker):
    member = Member(broker, "a", version=JAVA_4)
    assert member.lock()
    member.handle_up_to(4)
    assert first_offset(member.pull(-1)) == 4


@pytest.mark.parametrize("broker", ["alone"], indirect=True)
def test_a_stopping_broker_answers_parked_pulls(broker):
    member = Member(broker, "a")
    assert member.lock()
    assert first_offset(member.pull(0)) == 0
    parked = member.start_pull(10, wait=60_000)
    member.sync()
    broker.process.terminate()
    assert "stopping" in member.connection.reply(parked).remark


@pytest.mark.parametrize("fields", [{"timestamp": -1, "queueId": 70_000}, {"timestamp": "soon"}, {}, {"offset": 5}])
def test_a_reset_that_is_unclear_moves_nothing(broker, fields):
    broker.group()
    connection, reset = broker.connect(), {"group": "billing", "topic": "orders", "isForce": "true"}
    assert connection.call(Code.RESET, **reset, **fields).code != 0
    assert broker.lag() == 10
    assert connection.call(Code.RESET, **reset, timestamp=-1, queueId=-1).code == 0
    assert broker.lag() == 0


def test_a_request_that_is_not_offered_gets_a_refusal(broker):
    reply = broker.connect().call(999)
    assert (reply.code, "999" in reply.remark) == (3, True)


def test_a_paused_group_gets_nothing_until_it_is_resumed(broker):
    broker.group(paused=True)
    member = Member(broker, "a")
    assert member.lock()
    assert first_offset(member.pull(0)) is None
    parked = member.start_pull(0, wait=60_000)
    broker.group()
    assert first_offset(member.connection.reply(parked)) == 0


def test_an_orderly_member_that_pulled_before_it_locked_is_not_shut_out_for_good(broker):
    broker.group()
    early, other = Member(broker, "a"), Member(broker, "b")
    assert "without a lock" in early.pull(0).remark
    assert (early.peers(), other.peers()) == (["a", "b"], ["b"])
    assert early.lock()
    assert other.peers() == ["a", "b"]
