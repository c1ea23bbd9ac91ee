"""How many step threads a lane has."""

import json

from headrace.model.topics import BATCH, BUTTON, MAIN, PROCESS, ROUTER
from tests.integration.workers.rig import NO_DEATHS
from tests.support import wait_for


def busy_at_once(rig, worker, lane, expected, gate):
    """Offer more blocking steps than there are threads, and return how many the ledger saw begin."""
    runs = [json.dumps({"workflow": "only_holds", "run_id": f"{gate}-{n}", "input": gate}) for n in range(expected + 5)]
    rig.produce(*runs, lane=lane)

    def holding():
        return sum(entry["run"].startswith(gate) for entry in rig.ledger.entries("holding"))

    wait_for(lambda: holding() >= expected, what=lambda: f"{expected} steps at once, not {holding()}")
    assert worker.metric("headrace_lane_threads", lane=lane) == expected
    seen = holding()
    rig.ledger.open_gate(gate)
    rig.wait_completed(len(runs), input=json.dumps(gate).encode())
    return seen


def test_threads_follow_partitions_as_they_grow_and_as_replicas_join(rig):
    worker = rig.worker(**NO_DEATHS)
    assert busy_at_once(rig, worker, MAIN, 10, "floor") == 10
    rig.grow(24, MAIN)
    rig.wait_shared([worker], 24)
    assert busy_at_once(rig, worker, MAIN, 24, "grown") == 24
    both = [worker, rig.worker(**NO_DEATHS)]
    rig.wait_shared(both, 24)
    assert [each.metric("headrace_lane_threads", lane=MAIN) for each in both] == [12, 12]


def test_the_two_variables_fix_the_counts_whatever_the_partitions(rig):
    variables = {"ENV_WORKFLOW_CONSUMER_THREADS": 15, "ENV_WORKFLOW_ROUTER_CONSUMER_THREADS": 3}
    worker = rig.worker(env=variables, **NO_DEATHS)
    assert busy_at_once(rig, worker, MAIN, 15, "main") == 15
    assert busy_at_once(rig, worker, ROUTER, 3, "router") == 3
    assert [worker.metric("headrace_lane_threads", lane=lane) for lane in (PROCESS, BUTTON, BATCH)] == [15] * 3
