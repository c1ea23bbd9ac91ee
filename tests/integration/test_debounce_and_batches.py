"""Debounce and batches on real workers."""

import pytest

import headrace
from tests.integration.fairness.tenant import UNLIMITED, tenants
from tests.support import wait_for
from tests.support.processes import run_cli

APP = "tests.apps.bursts:app"


@pytest.fixture
def tenant(fleet):
    with tenants(fleet) as make:
        yield make()


def test_a_key_function_that_hangs_costs_only_its_own_start(fleet, tenant):
    fleet.start(APP, **UNLIMITED)
    assert tenant.start("reindex_soon", {"row": "warm", "value": 0}).result(60)["value"] == 0
    edits = [{"row": row, "value": value} for value, row in enumerate(["a", "hangs", "a", "b"])]
    first, hung, second, other = (tenant.start("reindex_soon", edit, key="one") for edit in edits)
    quiet = tenant.client.start("export_soon", 1, workspace="quiet")
    wait_for(lambda: hung.describe().waiting_for == "the key of its debounce")
    waiting = tenant.client.start("measure", "text", workspace="quiet")
    wait_for(lambda: "its batch" in (waiting.describe().waiting_for or ""))
    assert quiet.result(60) == [1]
    with pytest.raises(headrace.RunFailed, match=r"KEY_FAILED.*did not return within 5 s"):
        hung.result(60)
    assert [run.result(60)["value"] for run in (first, second, other)] == [2, 2, 3]
    assert "waiting: batch 1" in run_cli("lag", settings=fleet.settings).stdout
    assert first.describe().merged_into in tenant.cli("runs", "show", first.id, "--workspace", tenant.name).stdout


@pytest.mark.slow
def test_each_start_is_in_one_batch_though_workers_are_killed(fleet, tenant):
    workers = fleet.start_many(2, APP, restart=True, **UNLIMITED)
    runs = tenant.client.start_many("export_soon", range(20_000), workspace=tenant.name)
    for worker, count in zip(workers, (2000, 9000), strict=True):
        wait_for(lambda count=count: tenant.count("MERGED") > count, 120)
        worker.kill()
    tenant.wait_count(len(runs), "MERGED", timeout=180)
    takers = {}
    for head in tenant.database.runs.find({"status": "MERGED"}):
        takers.setdefault(head["merged_into"], []).append(int(head["input"]))
    for run_id, values in takers.items():
        assert sorted(tenant.run(run_id).result(120)) == sorted(values)
    assert tenant.count("COMPLETED") == len(takers)
