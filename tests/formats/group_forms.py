"""The starts that the fixture of merged starts holds."""

from datetime import UTC, datetime, timedelta

from headrace.model.groups import Closing, Merge
from headrace.store.schema import to_document
from tests.integration.fairness.tenant import PATIENT, reach

APP = "tests.formats.group_app:app"


def leave_starts_in_groups(fleet, tenant):
    worker = fleet.start(APP, **PATIENT)
    for run_id in ("merged-1", "merged-2", "closing"):
        last = tenant.start("batched", run_id, run_id=run_id, key="one")
    tenant.run("merged-1").result(60)
    reach(last, "NOT_STARTED")
    for run_id in ("first", "later"):
        reach(tenant.start("debounced", run_id, run_id=run_id), "NOT_STARTED")
    reach(tenant.start("debounced", "x", run_id="delayed", at=datetime.now(UTC) + timedelta(hours=1)), "NOT_STARTED")
    worker.kill()
    head = tenant.database.runs.find_one({"run_id": "closing"})
    at, merges = int(head["arrived"]), [Merge("merged-abandoned", ["closing"])]
    tenant.database.closings.insert_one(to_document(Closing(head["group"], 1, head["order"], at, at, merges, b"[ ]")))
