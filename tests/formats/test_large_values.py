"""Values that are stored apart: as the fixture has them, and beside the first release."""

from contextlib import suppress

import pytest

from headrace import Refused, RunFailed
from tests.apps.documents import digest
from tests.formats import fixture
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT, failure_of
from tests.support import wait_for


def test_a_large_value_opens(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-large.jsonl"))
    fleet.start(fixture.APP, **SETTINGS)
    assert tenant.run("large").result(90) == ["first", fixture.LARGE_VALUE, "last"]


@pytest.mark.slow
def test_large_values_are_refused_until_the_last_old_worker_has_gone(fleet, tenant, released):  # noqa: F811
    old = fleet.start(fixture.APP, "--role", "router", env=released, **PATIENT)
    fleet.start("tests.apps.documents:app", "--role", "consumer", **PATIENT)
    with pytest.raises(Refused, match="earlier release"):
        tenant.start("echo", fixture.LARGE_VALUE)
    by_step, by_workflow = tenant.start("produce", 1_000_000), tenant.start("twice", "x" * 500_000)
    for run in (by_step, by_workflow):
        assert "until every worker has been upgraded" in failure_of(run).message
    assert not tenant.database["values"].find_one()
    assert old.terminate() == 0

    def succeeds(run):
        run.retry()
        with suppress(RunFailed):
            return digest(run.result(60))

    assert wait_for(lambda: succeeds(by_step)) == digest("p" * 1_000_000)
    assert wait_for(lambda: succeeds(by_workflow)) == digest("x" * 1_000_000)
