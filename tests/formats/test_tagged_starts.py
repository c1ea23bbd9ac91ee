"""A worker of the first release would drop a start's tags, so none is sent while it lives."""

import pytest

from headrace import Client, Refused
from tests.formats import fixture
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT
from tests.support.processes import run_cli
from tests.support.web import serving

pytestmark = pytest.mark.slow
AMY = {"customer": "amy"}


def test_a_tagged_start_is_refused_until_the_last_old_worker_has_gone(fleet, released):  # noqa: F811
    old = fleet.start(fixture.APP, env=released, **PATIENT)
    with Client(fleet.settings) as client, serving(fleet.settings, fleet.directory) as server, server.client() as api:
        with pytest.raises(Refused, match="earlier release"):
            client.start("plain", 1, tags=AMY)
        assert (
            "earlier release" in run_cli("start", "plain", "--tag", "a=b", settings=fleet.settings, check=False).stderr
        )
        assert api.post("/workspaces/acme/runs", json={"workflow": "plain", "tags": AMY}).status_code == 409
        assert client.start("plain", 1).result(90) == [1, "last"]
    assert old.terminate() == 0
    fleet.start(fixture.APP, **PATIENT)
    with Client(fleet.settings) as client:
        client.start("plain", 1, run_id="tagged", tags=AMY).result(90)
        assert [each.run_id for each in client.runs.list(tags=AMY)] == ["tagged"]
        assert client.runs.count() == 2
