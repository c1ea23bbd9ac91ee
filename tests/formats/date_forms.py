"""The dates that their fixture holds: pending, fired, and of a deleted row."""

from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for

APP = "tests.formats.date_app:app"
FAR = "2999-01-01"


def leave_dates(fleet, tenant):
    worker, rows = fleet.start(APP, **PATIENT), tenant.client.rows
    for name, due in (("pending", FAR), ("moved", FAR), ("fired", "2020-01-01")):
        rows.changed("deals", name, "created", {"name": name, "due": due}, workspace=tenant.name)
    rows.changed("deals", "deleted", "deleted", workspace=tenant.name)
    wait_for(lambda: tenant.count("COMPLETED") == 5 and tenant.database.dates.find_one({"fired": {"$exists": True}}))
    assert worker.terminate() == 0
