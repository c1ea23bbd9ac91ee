"""An async def step that blocks the event loop."""

from tests.integration.workers.rig import PATIENCE
from tests.support import wait_for


def test_it_is_logged_and_stops_no_heartbeat(rig):
    worker = rig.worker()
    run = rig.client.start("blocking", "g", run_id="culprit")
    rig.ledger.wait("holding")
    beat = rig.database.workers.find_one()
    two_windows = beat["expires"] + 2000 * rig.settings.delivery.dead_after_seconds
    wait_for(lambda: rig.database.workers.find_one({"_id": beat["_id"], "expires": {"$gt": two_windows}}))
    assert worker.metric("headrace_loop_blocked_total") >= 1
    assert ("culprit", "block_loop") in [(e.get("run"), e.get("step")) for e in worker.events("loop.blocked")]

    rig.ledger.open_gate("g")
    assert run.result(PATIENCE) == worker.pid
    assert rig.ledger.count("holding") == 1
    wait_for(lambda: worker.get("/healthz")[0] == 200)
