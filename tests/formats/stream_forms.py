"""The run that the fixture of streams holds: retried, suspended once, and then killed in mid-stream."""

from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for

APP = "tests.formats.stream_app:app"


def leave_streams_and_a_checkpoint(fleet, tenant):
    first = fleet.start(APP, **PATIENT)
    run = tenant.start("streaming", run_id="streaming")
    fleet.ledger.wait("telling")
    assert first.terminate() == 0
    second = fleet.start(APP, **PATIENT)
    next(chunk for chunk in run.stream("open", timeout=90) if chunk.value == 2)
    wait_for(lambda: run.describe().progress)
    second.kill()
