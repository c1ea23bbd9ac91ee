"""Which workers may share a fleet that has flows."""

import pytest

import headrace
from tests.formats.test_formats import tenant  # noqa: F401
from tests.formats.test_mixed_fleet import released  # noqa: F401
from tests.integration.fairness.tenant import PATIENT

APP = "tests.formats.app:app"
FLOW = {"name": "mine", "steps": [{"id": "a", "set": "${{ input + 1 }}"}], "result": "${{ steps.a }}"}

pytestmark = pytest.mark.slow


def test_publishing_is_refused_until_the_last_old_worker_has_gone(fleet, tenant, released):  # noqa: F811
    old = fleet.start(APP, env=released, **PATIENT)
    with pytest.raises(headrace.Refused, match="cannot run flows"):
        tenant.client.flows.publish(FLOW, workspace=tenant.name)
    assert old.terminate() == 0
    fleet.start(APP, **PATIENT)
    with headrace.Client(fleet.settings) as client:
        client.flows.publish(FLOW, workspace=tenant.name)
    assert tenant.start("mine", 1).result(60) == 2


def test_a_worker_with_no_app_runs_flows_and_does_not_join_a_fleet_that_has_one(fleet, tenant):  # noqa: F811
    alone = fleet.start("--flows-only", **PATIENT)
    tenant.client.flows.publish(FLOW, workspace=tenant.name)
    assert tenant.start("mine", 1).result(60) == 2
    assert alone.terminate() == fleet.start(APP, **PATIENT).terminate() == 0
    refused = fleet.start("--flows-only", ready=False)
    assert refused.wait() != 0
    assert "This fleet has a Python app" in refused.log


def test_a_worker_without_the_extra_does_not_start_once_a_flow_exists(fleet, tenant, tmp_path):  # noqa: F811
    tenant.client.flows.publish(FLOW, workspace=tenant.name)
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['cel_expr_python'] = None")
    refused = fleet.start(APP, ready=False, env={"PYTHONPATH": tmp_path})
    assert refused.wait() != 0
    assert "headrace[flows]" in refused.log
