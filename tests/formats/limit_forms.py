"""The steps that the fixture of limits on steps holds."""

from tests.integration.fairness.tenant import PATIENT, reach

APP = "tests.formats.limit_app:app"


def leave_steps_at_a_limit(fleet, tenant):
    worker = fleet.start(APP, **PATIENT)
    tenant.start("limited", run_id="holder")
    fleet.ledger.wait("called")
    tenant.client.step_limits.set("gateway", rate="50/min")
    for run_id in ("first", "second"):
        reach(tenant.start("limited", run_id=run_id), "WAITING")
    worker.kill()
