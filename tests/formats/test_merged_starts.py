"""The stored forms of debounce and batches: as the fixture has them, and beside the first release."""

import pytest

from tests.formats import fixture
from tests.formats.group_forms import APP
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for


def test_waiting_and_merged_starts_reach_their_runs(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-merged.jsonl"))
    # As when an hour has passed, even on the day that the fixture was made.
    for name in ("arrived", "look"):
        tenant.database.runs.update_many({name: {"$exists": True}}, {"$inc": {name: -3_600_000}})
    fleet.start(APP, **SETTINGS)
    results = [tenant.run(run_id).result(90) for run_id in ("merged-2", "closing", "first", "later")]
    assert results == [["merged-1", "merged-2"], ["closing"], "later", "later"]
    assert tenant.run("closing").describe().merged_into == "merged-abandoned"
    wait_for(lambda: tenant.run("delayed").describe().reason == "debounce")


@pytest.mark.slow
def test_starts_run_alone_until_the_last_old_worker_has_gone(fleet, tenant, released):  # noqa: F811
    old = fleet.start(APP, "--role", "router", env=released, **PATIENT)
    fleet.start(APP, "--role", "consumer", **PATIENT)
    assert [tenant.start(name, "x").result(90) for name in ("batched", "debounced")] == [["x"], "x"]
    assert not tenant.count("MERGED")
    assert old.terminate() == 0
    wait_for(lambda: tenant.start_many("batched", 2, "x")[0].result(90) == ["x", "x"], interval=1)
