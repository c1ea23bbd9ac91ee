"""Today's workers beside those of the first release, as in a rollout."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from itertools import groupby

import pytest
from pydantic import SecretStr

import headrace
from tests.formats import fixture
from tests.formats.signal_forms import NOISE, signal_forms, use_the_signal_forms
from tests.integration.fairness.tenant import PATIENT, failure_of, finish, reach, tenants
from tests.support import wait_for
from tests.support.processes import ROOT, environment

FIRST_RELEASE = "10cdeea"
WAITS = "tests.apps.waits:app"
pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    """The environment of a worker of the first release. It needs this repository's history."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "consumers"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "consumers"), str(ROOT)])}


@pytest.fixture
def tenant(fleet):
    with tenants(fleet) as new_tenant:
        yield new_tenant()


def test_new_forms_wait_for_the_last_old_worker_and_runs_pass_both_ways(fleet, tenant, released):
    old = fleet.start(fixture.APP, "--role", "router", env=released, **PATIENT)
    assert "features" not in tenant.database.workers.find_one()
    new = fleet.start(fixture.APP, "--role", "consumer", **PATIENT)
    choosing, flooded = use_the_signal_forms(fleet, tenant, "-mixed")
    basket = tenant.start("Basket")
    assert [basket.update("add", item) for item in "ab"] == [1, 2]
    reach(undoing := tenant.start("undoing"), "WAITING")
    assert signal_forms(tenant.database) == (False, False)
    assert new.terminate() == 0

    other_old = fleet.start(fixture.APP, "--role", "consumer", env=released, **PATIENT)
    flooded.signal("go")
    undoing.cancel()
    assert flooded.result(90) == list(range(NOISE))
    assert failure_of(undoing).code == "CANCELLED"
    assert basket.update("add", "c", timeout=90) == 3
    left_by_old, _ = use_the_signal_forms(fleet, tenant, "-old")
    assert (old.terminate(), other_old.terminate()) == (0, 0)

    wait_for(lambda: not tenant.database.workers.count_documents({}))
    fleet.start(fixture.APP, **PATIENT)
    assert basket.update("add", "d", timeout=90) == 4
    # They replay as they first ran, when the losing branch's signal was dropped.
    for run in (choosing, left_by_old):
        run.signal("go")
        assert "no signal named b" in failure_of(run).message
    use_the_signal_forms(fleet, tenant, "-new")
    assert signal_forms(tenant.database) == (True, True)
    assert fleet.ledger.count("undone") == 1


def test_a_loaded_fleet_is_upgraded_one_replica_at_a_time_and_loses_nothing(fleet, tenant, released):
    replicas = [fleet.start(WAITS, env=released, **PATIENT) for _ in range(2)]
    tenant.limit(soft="1000000/h", hard="1000000/h")
    counter, runs, counts, stop = tenant.start("Counter"), [], [], threading.Event()

    def load():
        while not stop.is_set():
            for workflow, inputs in (("keyed", ["a", "b", "a"]), ("nap", [0.2]), ("parent", [[None, None]])):
                runs.extend(tenant.client.start_many(workflow, inputs, workspace=tenant.name))
            counts.append(counter.update("add", timeout=120))

    def some_more_have_completed():
        before = tenant.count("COMPLETED")
        wait_for(lambda: loading.done() or tenant.count("COMPLETED") >= before + 100, 120)

    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load)
        try:
            for old, leave in zip(replicas, ("kill", "terminate"), strict=True):
                fleet.start(WAITS, **PATIENT)
                some_more_have_completed()
                assert fixture.shortcut_forms(tenant.database) == (False, False)
                getattr(old, leave)()
                some_more_have_completed()
            wait_for(lambda: fixture.shortcut_forms(tenant.database)[1], 120)
            some_more_have_completed()
        finally:
            stop.set()
        loading.result()

    finish(runs)
    assert counts == list(range(1, len(counts) + 1))
    for key in "ab":
        # A step that the kill cut short is done again, so a run may come twice in a row.
        turns = [run for run, _ in groupby(e["run"] for e in fleet.ledger.entries() if e["event"].endswith(f" {key}"))]
        assert len(turns) == len(set(turns)) == len(counts) * (2 if key == "a" else 1)
    tenant.wait_unlocked()


def test_the_first_release_reads_typed_values_as_the_json_that_they_are(fleet, tenant, released):
    new = fleet.start(fixture.APP, **PATIENT)
    run = tenant.start("listening", signal=("other", Decimal("1.5")))
    reach(run, "WAITING")
    assert new.terminate() == 0
    fleet.start(fixture.APP, env=released, **PATIENT)
    run.signal("go", Decimal("2.5"))
    assert run.result(90) == ["first", "2.5", "last"]
    assert tenant.start("plain", SecretStr("a")).result(90) == ["**********", "last"]


READ_AS_RELEASED = """
import sys, headrace
with headrace.Client() as client:
    origin, fork = (client.run(run_id, workspace=sys.argv[1]) for run_id in ("origin", "fork"))
    print(origin.describe().error.code, fork.result(30), fork.state(), hasattr(fork, "fork"))
"""


def test_reruns_wait_for_the_last_old_worker_and_the_first_release_reads_the_new_notes(fleet, tenant, released):
    new = fleet.start(fixture.APP, **PATIENT)
    origin, retried = tenant.start("explained", run_id="origin"), tenant.start("failing")
    for run in (origin, retried):
        failure_of(run)
    reach(waiting := tenant.start("listening"), "WAITING")
    assert new.terminate() == 0

    tenant.database.runs.drop_index("origin")
    old = fleet.start(fixture.APP, env=released, **PATIENT)
    for request in (lambda: origin.fork("broken#1"), origin.restart):
        with pytest.raises(headrace.Refused, match="earlier release"):
            request()
    fleet.ledger.open_gate("upgraded")
    retried.retry()
    assert waiting.describe().awaits_signals == ("go",)
    waiting.signal("go")
    assert [run.result(90)[1] for run in (retried, waiting)] == ["mended", None]
    assert waiting.describe().awaits_signals == ()
    assert old.terminate() == 0

    fleet.start(fixture.APP, **PATIENT)

    def forked():
        with suppress(headrace.Refused):
            return origin.fork("broken#1", run_id="fork")

    wait_for(forked).signal("go")
    command, variables = [sys.executable, "-c", READ_AS_RELEASED, tenant.name], environment(fleet.settings) | released
    said = subprocess.check_output(command, env=variables, text=True)
    assert said == "STEP_FAILED ['first', 'mended', None] None False\n"
