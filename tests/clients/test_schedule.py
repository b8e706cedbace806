"""Stock orderly consumers through a seeded random schedule of commands and failures, under the history checker."""

import pytest
from schedule import Schedule


@pytest.mark.long
@pytest.mark.parametrize("client", ["java4", "java5", "go"])
def test_order_holds_through_a_random_schedule(start_broker, client, pytestconfig):
    schedule = Schedule(start_broker(), client, pytestconfig.getoption("--seed"), pytestconfig.getoption("--events"))
    schedule.run()
    print(schedule.summary())
