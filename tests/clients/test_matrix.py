"""Every client keeps order through a failing handler, a rebalance and a broker's death."""

import pytest
from orders import Traffic, assert_in_order, failing, handlings_of, wait_until_handled
from servers import Apache
from stock import GRPC, REMOTING, wait_for

CONSUMERS = [(client, "orderly") for client in REMOTING + GRPC] + [(client, "simple") for client in GRPC]


@pytest.mark.apache
@pytest.mark.parametrize(("client", "role"), CONSUMERS)
def test_order_holds_through_a_failing_handler_a_rebalance_and_a_restart(broker, client, role, request):
    if isinstance(broker, Apache) and role == "simple":
        request.applymarker(
            pytest.mark.xfail(reason="Apache puts a key's later messages in the batch of one that fails")
        )
    if client == "spring":
        # Its listener cannot ask to start from the first message.
        broker.group(start_from="Earliest")
    handler = failing(b"order-2:pay", times=2)
    producer, first = broker.producer(client), broker.consumer(client, role=role, handler=handler)
    first.ready()

    with Traffic(producer) as traffic:
        wait_for("the retries", lambda: b"order-2:ship" in first.bodies())
        second = broker.consumer(client, role=role, handler=handler)
        wait_for("the second consumer to get a share", lambda: second.ready().handlings)

        broker.restart()
        traffic.wait_for_more()
        wait_until_handled(list(traffic.sent), first, second)
        first.stop()
        traffic.wait_for_more()

    assert_in_order(traffic.sent, first, second, repeats=True)
    tries = [each for each in handlings_of(first, second) if each.message.body == b"order-2:pay"]
    assert [each.ok for each in tries[:3]] == [False, False, True]
