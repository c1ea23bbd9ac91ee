"""Limits on steps, on real workers."""

import json

import pytest

from tests.integration.fairness.tenant import UNLIMITED, failure_of, finish, reach, tenants
from tests.support import wait_for

APP = "tests.apps.limited:app"


@pytest.fixture
def tenant(fleet):
    with tenants(fleet) as make:
        yield make()


@pytest.mark.slow
def test_two_replicas_share_a_rate_and_an_operator_changes_a_limit(fleet, tenant):
    fleet.start_many(2, APP, **UNLIMITED)
    calls, reports = tenant.start_many("calling", 70), tenant.start_many("reporting", 3, "account")
    tenant.wait_count(2, "WAITING", workflow="reporting")
    assert "step-limit" in tenant.cli("lag").stdout
    shown = json.loads(tenant.cli("step-limits", "show", "daily", "--json").stdout)
    assert [(each["workspace"], each["started"], each["waiting"]) for each in shown["divisions"]] == [
        (tenant.name, 1, 2)
    ]
    assert "3/d (code: 1/d)" in tenant.cli("step-limits", "set", "daily", "--rate", "3/day").stdout
    finish([*reports, *calls])
    times = sorted(each["time"] for each in fleet.ledger.entries("called"))
    assert len(times) == 70 and min(later - at for at, later in zip(times, times[20:], strict=False)) >= 1


@pytest.mark.slow
def test_a_dead_workers_place_comes_back(fleet, tenant):
    fleet.start_many(2, APP, **UNLIMITED)
    runs = tenant.start_many("occupying", 3)
    (inside,) = fleet.ledger.wait("inside")
    tenant.wait_count(2, "WAITING")
    fleet.worker_of(inside["pid"]).kill()
    assert len(fleet.ledger.wait("inside", 2)) == 2
    fleet.ledger.open_gate("gate")
    finish(runs)
    wait_for(lambda: tenant.client.step_limits.show("one/place").in_use == 0)


@pytest.mark.slow
def test_a_key_function_that_hangs_costs_only_its_own_run(fleet, tenant):
    worker = fleet.start(APP, **UNLIMITED)
    hung, other = tenant.start("reporting", "hangs"), tenant.start("reporting", "other")
    assert other.result(60) == "other"
    reach(hung, "FAILED")
    assert worker.alive and other.describe().attempt == 1


@pytest.mark.slow
def test_a_limited_step_that_kills_its_worker_reaches_the_delivery_cap(fleet, tenant):
    fleet.start(APP, restart=True, delivery__max_attempts=3, delivery__retry_seconds=0.1, **UNLIMITED)
    assert failure_of(tenant.start("crashing")).code == "MAX_DELIVERIES_EXCEEDED"
    assert fleet.ledger.count("crashing") == 3
