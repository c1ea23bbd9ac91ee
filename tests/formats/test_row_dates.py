"""The stored form of row dates: as the fixture has it, and beside the first release."""

import json

import pytest

from tests.formats import fixture
from tests.formats.date_forms import APP, FAR
from tests.formats.test_formats import SETTINGS, dead_letters, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for


def test_stored_dates_follow_their_rows_and_fire_once(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-dates.jsonl"))
    fleet.start(APP, **SETTINGS)
    dates, runs = tenant.database.dates, tenant.database.runs
    tenant.client.rows.changed("deals", "fired", "updated", {"name": "again", "due": "2020-01-01"}, workspace="acme")
    tenant.client.rows.changed("deals", "moved", "deleted", workspace="acme")
    wait_for(lambda: dates.count_documents({"seen.1": {"$exists": True}}) == 2)
    # As when the day has come.
    assert dates.update_many({"due": {"$exists": True}}, {"$set": {"due": 1}}).matched_count == 1
    wait_for(lambda: runs.count_documents({"workflow": "remind", "status": "COMPLETED"}) == 2)
    results = [tenant.run(head["run_id"]).result() for head in runs.find({"workflow": "remind"})]
    assert sorted(results) == ["fired", "pending"]


@pytest.mark.slow
def test_the_first_release_fires_nothing_for_a_backfill_and_no_date_is_set_beside_it(fleet, tenant, released):  # noqa: F811
    old = fleet.start(APP, env=released, **PATIENT)
    found = [{"row_id": "found", "event": "created", "row": {"due": FAR}}]
    messages = [{"rows": [], "existing": found}, {"row_id": "edited", "event": "created"}]
    values = [json.dumps({"workspace": tenant.name, "worksheet": "deals", **each}) for each in messages]
    fixture.restore(
        fleet.settings, [{"lane": "WorkSheet-Batch", "key": "k", "value": v, "headers": {}} for v in values]
    )
    wait_for(lambda: tenant.count("COMPLETED"))
    assert [tenant.run(head["run_id"]).result() for head in tenant.database.runs.find()] == ["edited"]
    assert not dead_letters(fleet.settings)
    router = fleet.start(APP, "--role", "router", env=released, **PATIENT)
    assert old.terminate() == 0
    fleet.start(APP, "--role", "consumer", **PATIENT)

    def edit():
        tenant.client.rows.changed("deals", "1", "updated", {"due": FAR}, workspace=tenant.name)
        return tenant.database.dates.find_one()

    edit()
    wait_for(lambda: tenant.count("COMPLETED") == 2)
    assert not tenant.database.dates.find_one()
    assert router.terminate() == 0
    wait_for(edit, interval=1)
