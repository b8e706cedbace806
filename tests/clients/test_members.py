"""Stock Remoting consumers that die, or that would break each other's order."""

import contextlib
import json
import socket
import threading
import time

import pytest
from frames import Code, read_frame
from orders import assert_in_order, orders, post
from stock import wait_for


class Tap:
    """Passes connections on to the broker, and notes when each client last asked for its locks on `orders`."""

    def __init__(self, address: tuple[str, int], broker: tuple[str, int]):
        self.locked_at: dict[str, float] = {}
        self._listener = socket.create_server(address)
        threading.Thread(target=self._accept, args=[broker], daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, broker):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(broker)
                for pair in ends, ends[::-1]:
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()

    def _pass(self, source, sink):
        with contextlib.suppress(OSError), source.makefile("rb") as stream:
            while read := read_frame(stream):
                raw, frame = read
                if frame.code == Code.LOCK and not frame.is_reply and b'"orders"' in frame.body:
                    self.locked_at[json.loads(frame.body)["clientId"].partition("@")[2]] = time.time()
                sink.sendall(raw)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def test_a_killed_java_consumer_s_queue_moves_once_its_own_lease_has_surely_ended(start_broker):
    broker = start_broker("--advertise", "127.0.0.1:9000")
    broker.topic(queues=1)
    tap = broker.cleanup.enter_context(contextlib.closing(Tap(("127.0.0.1", 9000), (broker.host, 9876))))
    holder = broker.consumer("java5", settings={"instanceName": "a"})
    assert_in_order(post(broker, orders([1])), holder)
    successor = broker.consumer("java5", settings={"instanceName": "b"}).ready()
    wait_for("both members", lambda: len(broker.report()["members"]) == 2)

    holder.kill()
    post(broker, orders([2]))
    moved_after = wait_for("the successor", lambda: successor.handlings)[0].started - tap.locked_at["a"]
    print(f"the queue moved {moved_after:.1f} s after the last renewal")
    # The client trusts a lock for 30 s. Apache's broker keeps it for 60 s.
    assert 31 < moved_after < 60


@pytest.mark.parametrize("client", ["java5", "go"])
def test_members_that_share_a_client_id_cost_neither_order_nor_a_message(broker, client):
    twins = [broker.consumer(client, settings={"instanceName": "twin"}) for _ in range(2)]
    assert "client id" in wait_for("the report", lambda: broker.report().get("refused"))
    assert_in_order(sent := post(broker, orders(range(20))), *twins, repeats=True)

    max(twins, key=lambda twin: [handling.started for handling in twin.handlings[-1:]]).kill()
    assert_in_order(sent + post(broker, orders(range(20, 40))), *twins, repeats=True)


def test_members_that_disagree_on_their_filter_cost_no_message(broker):
    first = broker.consumer("java5", filter="eu")
    assert_in_order(sent := post(broker, orders(range(10), tag="eu")), first)
    second = broker.consumer("java5", filter="us")
    assert "filter" in wait_for("the report", lambda: broker.report().get("refused"))
    assert_in_order(sent + post(broker, orders(range(10, 30), tag="eu")), first)
    assert second.handlings == []


def test_members_with_different_topics_each_get_all_of_their_own(broker):
    broker.topic("refunds")
    members = [broker.consumer("java5", topic) for topic in ("orders", "refunds")]
    wait_for("both members", lambda: len(broker.report().get("members", [])) == 2)
    sent = orders(range(20))
    post(broker, sent, "refunds")
    post(broker, sent)
    for member in members:
        assert_in_order(sent, member)


@pytest.mark.parametrize("role", ["concurrent", "lite"])
def test_an_ordered_group_refuses_a_consumer_that_takes_no_lock_and_says_why(broker, role):
    """F7."""
    broker.group()
    sent = post(broker, orders(range(20)))
    unordered = broker.consumer("java5", role=role)
    assert "orderly listener" in wait_for("the refusal", lambda: broker.report()["refused"])
    assert_in_order(sent, broker.consumer("java5"))
    assert unordered.handlings == []
