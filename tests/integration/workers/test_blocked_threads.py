"""Steps that outlast their timeout and keep their threads."""

from headrace.model.topics import MAIN
from tests.integration.workers.rig import NO_DEATHS, PATIENCE
from tests.support import wait_for


def test_the_lane_gets_new_threads_and_each_retry_waits_for_its_old_one(rig):
    ledger, worker = rig.ledger, rig.worker(threads=2, **NO_DEATHS)
    runs = rig.client.start_many("hanging", ["g"] * 2)
    wait_for(lambda: worker.metric("headrace_lane_blocked_threads", lane=MAIN) == 2)
    assert worker.metric("headrace_threads_abandoned_total", lane=MAIN) == 2

    for run in rig.client.start_many("echo", range(5)):
        run.result(PATIENCE)
    assert ledger.count("hanging") == 2

    ledger.open_gate("g")
    assert [run.result(PATIENCE) for run in runs] == [2, 2]
    for run in runs:
        entries = ledger.entries(run=run.run_id)
        assert [(e["event"], e["attempt"]) for e in entries] == [("hanging", 1), ("returned", 1), ("hanging", 2)]
        assert entries[1]["cancelled"]
    assert worker.metric("headrace_lane_blocked_threads") == 0
