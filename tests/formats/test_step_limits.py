"""The stored forms of limits on steps: as the fixture has them, and beside the first release."""

import pytest

from tests.formats import fixture
from tests.formats.limit_forms import APP
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for


def test_steps_that_waited_behind_a_killed_worker_get_their_turn(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-step-limits.jsonl"))
    limit = tenant.client.step_limits.show("gateway")
    assert (limit.rate, limit.declared_rate, limit.in_use) == ("50/min", "100/min", 1)
    assert tenant.database.step_tickets.count_documents({}) == 2
    fleet.ledger.open_gate("upgraded")
    fleet.start(APP, **SETTINGS)
    assert [tenant.run(run_id).result(90) for run_id in ("holder", "first", "second")] == [1, 1, 1]


@pytest.mark.slow
def test_limited_steps_wait_with_a_reason_until_the_last_old_worker_has_gone(fleet, tenant, released):  # noqa: F811
    old = fleet.start(fixture.APP, "--role", "router", env=released, **PATIENT)
    fleet.ledger.open_gate("upgraded")
    fleet.start(APP, "--role", "consumer", **PATIENT)
    run = tenant.start("limited")
    wait_for(lambda: "`step-limits`" in (run.describe().waiting_for or ""))
    assert not tenant.database.step_divisions.find_one()
    assert old.terminate() == 0
    assert run.result(90) == 1
