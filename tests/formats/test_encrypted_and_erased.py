"""The stored forms of encryption and of erasing: as the fixtures have them, and beside the first release."""

import time

import pytest

from headrace import Client, Refused
from tests.formats import fixture
from tests.formats.test_formats import SETTINGS, tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT, failure_of
from tests.support import wait_for
from tests.support.processes import changed


def test_encrypted_runs_messages_and_tombstones_open(fleet, tenant):  # noqa: F811
    """The two fixtures have different runs, so they share a worker."""
    encrypted, erased = (fixture.read(fixture.DIRECTORY / f"format-1-{name}.jsonl") for name in ("encrypted", "erased"))
    [tombstone] = (line["document"] for line in erased if line.get("document", {}).get("deleted"))
    tombstone["ended"] = time.time_ns() // 1_000_000
    ids = {(line.get("collection"), line.get("document", {}).get("_id")) for line in encrypted}
    fixture.restore(
        fleet.settings, encrypted + [e for e in erased if (e["collection"], e["document"]["_id"]) not in ids]
    )
    fleet.start(fixture.APP, encryption=fixture.KEYS, **SETTINGS)
    with Client(changed(fleet.settings, encryption=fixture.KEYS)) as client:
        tenant.client, here = client, {"workspace": tenant.name}
        scheduled = client.schedules.trigger("plain", **here)
        runs = [
            *map(tenant.run, ("completed", "queued", "listening")),
            tenant.start("listening", run_id="unborn"),
            scheduled,
        ]
        results = [
            ["stored", "last"],
            ["queued", "last"],
            ["first", "queued", "last"],
            ["first", "unread", "last"],
            ["scheduled", "last"],
        ]
        assert [run.result(90) for run in runs] == results
        assert failure_of(tenant.run("cancelled")).message == "The run was cancelled"
        assert [tenant.run("entity").update("add", "x", id=each) for each in ("answered", "new")] == [1, 2]
        assert client.locks.get("outside", **here).value == "its value"

        assert failure_of(tenant.start("plain", run_id="deleted")).code == "RUN_NOT_FOUND"
        assert [(rule.workspace, rule.workflow) for rule in client.retention.show().rules] == [(tenant.name, "plain")]
        wait_for(lambda: [each.erased for each in client.workspaces.closed()] == [True, True])
        assert not tenant.database.runs.find_one({"workspace": "half erased"})


@pytest.mark.slow
def test_neither_is_used_until_the_last_old_worker_has_gone(fleet, released):  # noqa: F811
    old, with_keys = fleet.start(fixture.APP, env=released, **PATIENT), changed(fleet.settings, encryption=fixture.KEYS)
    with Client(fleet.settings) as client, Client(with_keys) as encrypting:
        (run := client.start("plain", "old", run_id="old")).result(90)
        for attempt in (
            lambda: encrypting.start("plain", 1),
            run.delete,
            lambda: client.workspaces.erase("default"),
            lambda: client.retention.set("1h", workspace="default"),
        ):
            with pytest.raises(Refused, match="earlier release"):
                attempt()
    refused = fleet.start(fixture.APP, ready=False, encryption=fixture.KEYS, **PATIENT)
    assert refused.wait() != 0
    assert "Upgrade every worker first" in refused.log
    assert old.terminate() == 0

    fleet.start(fixture.APP, encryption=fixture.KEYS, **PATIENT)
    with Client(with_keys) as client:
        assert client.start("plain", "new").result(90) == ["new", "last"]
        assert client.run("old").result(0) == ["old", "last"]
        assert client.run("old").delete() == 1
