"""A replica is stopped for longer than its heartbeat and its poll interval, and then goes on."""

import pytest

from tests.integration.workers.rig import NO_DEATHS, PATIENCE, SHORT_SESSION
from tests.support import wait_for


def test_a_thawed_replica_records_nothing_for_the_run_it_lost_and_then_rejoins(rig):
    options = {"kafka__options": {**SHORT_SESSION, "max.poll.interval.ms": 6000}}
    ledger, stale = rig.ledger, rig.worker(**options)
    run = rig.client.start("gated", "g")
    ledger.wait("holding")
    stale.freeze()
    heir = rig.worker(**options)
    ledger.wait("holding", pid=heir.pid, timeout=PATIENCE)

    # The stale step ends first, while the heir's is still at work.
    ledger.open_gate(f"g-{stale.pid}")
    stale.thaw()
    ledger.wait("let_go", pid=stale.pid)
    wait_for(lambda: stale.metric("headrace_runs_fenced_total") == 1)
    assert ledger.count("after") == 0
    ledger.open_gate("g")
    assert run.result(PATIENCE) == heir.pid
    assert [entry["pid"] for entry in ledger.entries("after")] == [heir.pid]
    assert ledger.count("before") == 1

    assert heir.terminate() == 0
    rig.client.start_many("quick", range(20))
    assert {entry["pid"] for entry in ledger.wait("quick", 20, timeout=PATIENCE)} == {stale.pid}
    assert stale.get("/healthz")[0] == 200


@pytest.mark.slow
def test_a_step_of_three_poll_intervals_runs_once_and_evicts_nobody(rig):
    worker = rig.worker(kafka__options={**SHORT_SESSION, "max.poll.interval.ms": 6000}, max_in_flight=1, **NO_DEATHS)
    run = rig.client.start("napping", {"seconds": 18})
    rig.ledger.wait("napped")
    behind = rig.client.start("quick")

    def finished():
        assert worker.get("/readyz")[0] == 200
        return run.describe().status.finished

    wait_for(finished, PATIENCE, interval=0.2)
    behind.result(PATIENCE)
    assert rig.ledger.count("napped") == 1
    assert not worker.events("kafka_rejoining") and not worker.events("kafka_consumer_error")
