"""Chunks and checkpoints: as the fixture has them, and beside the first release."""

import pytest

from tests.apps.streaming import kept
from tests.formats import fixture
from tests.formats.stream_forms import APP
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for


def test_a_step_that_was_killed_in_mid_stream_goes_on_from_its_checkpoint(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-streams.jsonl"))
    run = tenant.run("streaming")
    assert run.describe().progress == {"tell#1": "half"}
    fleet.start(APP, **SETTINGS)
    assert [chunk.value for chunk in run.stream("closed", timeout=90)] == [2, b"\xff"]
    fleet.ledger.open_gate("upgraded")
    assert run.result(90) == [3, "{'seen': {1}}"]
    assert [chunk.value for chunk in run.stream("open")] == ["kept", 3]
    # A reader that had the killed execution's chunk.
    assert [(c.reset, c.value) for c in run.stream("open", after="0000000006-00001")] == [(True, None), (False, 3)]


@pytest.mark.slow
def test_chunks_wait_with_a_reason_until_the_last_old_worker_has_gone(fleet, tenant, released):  # noqa: F811
    old = fleet.start(fixture.APP, "--role", "router", env=released, **PATIENT)
    fleet.ledger.open_gate("upgraded")
    fleet.start(APP, "--role", "consumer", **PATIENT)
    run = tenant.start("streaming")
    wait_for(lambda: "a release that has streams" in (run.describe().waiting_for or ""))
    assert not tenant.database.streams.find_one()
    assert old.terminate() == 0
    assert kept(run.stream("open", timeout=90)) == ["kept", 1]
    assert run.result(90) == [1, "None"]


@pytest.mark.slow
def test_the_first_release_finishes_a_run_whose_starts_were_counted(fleet, tenant, released):  # noqa: F811
    new = fleet.start(fixture.APP, drain_seconds=0.1, **PATIENT)
    run = tenant.start("working")
    fleet.ledger.wait("stuck")
    assert new.terminate() == 0
    assert any(b"@executions" in page.get("entries", b"") for page in tenant.database.journal.find())
    fleet.ledger.open_gate("upgraded")
    fleet.start(fixture.APP, env=released, **PATIENT)
    assert run.result(90) == ["first", "unstuck", "last"]
