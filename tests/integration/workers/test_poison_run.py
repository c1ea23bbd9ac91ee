"""A step kills its process every time, with healthy runs beside it."""

import pytest

from tests.integration.workers.rig import PATIENCE, failure_of, once_each


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_it_starts_no_more_often_than_the_cap_and_its_neighbours_finish(rig, count):
    ledger, worker = rig.ledger, rig.worker(restart=True, delivery__max_attempts=3, partitions=1)
    neighbours = rig.client.start_many("gated_async", ["calm"] * count)
    poison = rig.client.start("killer", "strike", run_id="poison")
    ledger.wait("holding", count)
    ledger.open_gate("strike")
    ledger.wait("dying", 2, timeout=PATIENCE)
    ledger.open_gate("calm")

    assert failure_of(poison).code == "MAX_DELIVERIES_EXCEEDED"
    rig.wait_completed(count)
    assert ledger.count("dying") == 3
    assert worker.exit_codes == [-9, -9]
    assert {letter["run_id"] for letter in rig.dead_letters()} == {"poison"}
    assert rig.executions("before") == once_each(neighbours)
    assert rig.executions("after").keys() == once_each(neighbours).keys()
