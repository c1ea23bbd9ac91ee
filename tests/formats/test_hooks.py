"""The stored forms of hooks: as the fixture has them, and beside the first release."""

import pytest

from tests.formats import fixture
from tests.formats.hook_forms import APP, token_of
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT
from tests.support import wait_for


def test_a_stored_hook_and_its_callbacks_are_read(fleet, tenant):  # noqa: F811
    fixture.restore(fleet.settings, fixture.read(fixture.DIRECTORY / "format-1-hooks.jsonl"))
    token = token_of(tenant, run := tenant.run("hooked"))
    for id in ("read", "unread", "new"):
        tenant.client.hooks.send(token, {"n": 3}, id=id)
    fleet.start(APP, **SETTINGS)
    assert run.result(90) == [[1, '{"n":1}', None], [2, "n=2", "s"], [3, '{"n":3}', None]]


@pytest.mark.slow
def test_a_hook_is_opened_only_once_the_last_old_worker_has_gone(fleet, tenant, released):  # noqa: F811
    old = fleet.start(APP, "--role", "router", env=released, **PATIENT)
    fleet.start(APP, "--role", "consumer", **PATIENT)
    run = tenant.start("hooked")
    wait_for(lambda: "does not understand `hooks`" in (run.describe().waiting_for or ""))
    assert not any(b"hook" in page.get("entries", b"") for page in tenant.database.journal.find())
    assert tenant.start("unhooked", signal=("go", 1)).result(90) == 1
    assert old.terminate() == 0
    token = token_of(tenant, run)
    for number in range(3):
        tenant.client.hooks.send(token, {"n": number})
    assert [each[0] for each in run.result(90)] == [0, 1, 2]
