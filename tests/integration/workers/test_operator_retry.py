"""`headrace runs retry`."""

import pytest

import headrace
from tests.integration.workers.rig import PATIENCE, failure_of


def test_a_run_goes_on_from_its_failed_step_with_the_same_key(shared, module_cli):
    run = shared.client.start("fragile", "a", run_id="plain")
    assert failure_of(run).code == "STEP_FAILED"
    shared.ledger.open_gate("a")
    module_cli("runs", "retry", "plain")
    assert run.result(PATIENCE) == "through"
    first, second = shared.ledger.entries("tried", run="plain")
    assert first["key"] == second["key"]
    assert shared.ledger.count("before", run="plain") == 1
    with pytest.raises(headrace.Refused, match="COMPLETED"):
        run.retry()


def test_a_failed_child_is_retried_through_its_parent_as_often_as_it_takes(shared):
    parent = shared.client.start("fragile_parent", "b", run_id="parent")
    failure_of(parent)
    with pytest.raises(headrace.Refused, match="retry its parent"):
        shared.client.run("parent-child").retry()
    parent.retry()
    assert "gate b is shut" in failure_of(parent).message
    shared.ledger.open_gate("b")
    parent.retry()
    assert parent.result(PATIENCE) == "through"
    assert len({entry["key"] for entry in shared.ledger.entries("tried", run="parent-child")}) == 1
    assert shared.executions("tried")["parent-child"] == 3
    assert [shared.executions("before")[name] for name in ("parent", "parent-child")] == [1, 1]


def test_it_is_refused_once_clean_up_has_run(shared, module_cli):
    run = shared.client.start("tidy", "c", run_id="tidy")
    failure_of(run)
    refusal = module_cli("runs", "retry", "tidy", check=False)
    assert refusal.returncode == 1
    assert "clean" in refusal.stderr and "Traceback" not in refusal.stderr
    assert (run.describe().status, run.describe().retries) == ("FAILED", 0)
    assert [entry["event"] for entry in shared.ledger.entries(run="tidy")] == ["tried", "cleaned"]
