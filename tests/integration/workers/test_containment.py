"""Mistakes that only a real process can show: code that never yields, blocked threads and slow tenants."""

import signal

import pytest

from headrace.fleet.runs.thread_calls import THREADS_PER_WORKSPACE
from headrace.fleet.runs.threads import MAX_BLOCKED
from headrace.model.topics import MAIN
from tests.integration.fairness.tenant import UNLIMITED
from tests.integration.workers.rig import NO_DEATHS, PATIENCE, failure_of
from tests.support import wait_for

APP = "tests.apps.awkward:app"


def labels(rig, run):
    return [entry["label"] for entry in rig.ledger.entries(run_id=run.id)]


def test_a_workflow_that_never_yields_is_named_and_fails_alone(rig):
    worker = rig.worker(app=APP)
    # After this, the worker must still log, and find the app for its quarantine processes.
    assert failure_of(rig.client.start("untidy")).code == "STEP_FAILED"
    culprits = [rig.client.start("spins", how, workspace=how) for how in ("plainly", "catching")]
    healthy = rig.client.start_many("healthy", [None] * 6)
    assert [run.result(PATIENCE) for run in healthy] == ["healthy"] * 6
    for run in culprits:
        failed = failure_of(run)
        assert failed.code == "WORKFLOW_ERROR"
        assert "without awaiting a ctx call" in failed.message and "awkward.py" in failed.message
        assert labels(rig, run) == ["before"]
    assert {entry["run"] for entry in worker.events("loop.interrupted")} == {run.id for run in culprits}
    assert {run.describe().attempt for run in healthy} == {1}

    assert failure_of(rig.client.start("exits")).code == "STEP_FAILED"
    assert worker.alive and worker.get("/healthz")[0] == 200


@pytest.mark.slow
def test_an_async_step_that_never_yields_fails_and_its_next_calls_go_to_quarantine(rig):
    worker = rig.worker(app=APP)
    for _ in range(2):
        assert "declare it with def" in failure_of(rig.client.start("spins_in_a_step", workspace="acme")).message
    assert worker.metric("headrace_runs_isolated_total") == 1
    assert rig.client.start("healthy").result(PATIENCE) == "healthy"
    assert worker.alive


def test_a_worker_whose_threads_never_return_asks_for_a_restart_and_says_why(rig, cli):
    worker = rig.worker(app=APP, threads=40, **NO_DEATHS)
    runs = rig.client.start_many("pays_on_a_thread", ["g"] * (MAX_BLOCKED + 10))
    wait_for(lambda: worker.get("/healthz")[0] == 503, PATIENCE)
    why = f"lane {MAIN} has {MAX_BLOCKED} threads blocked in steps that never returned: hangs"
    assert why in worker.get("/healthz")[1]
    assert wait_for(lambda: worker.events("worker.unhealthy"))[0]["why"] == why

    def findings():
        report = cli("doctor", "--json", check=False).json()
        return {each["check"]: each["message"] for each in report["findings"] if each["level"] != "ok"}

    found = wait_for(lambda: "blocked_threads" in (found := findings()) and found, PATIENCE)
    assert why in found["workers"] and "step hangs" in found["blocked_threads"]
    assert not rig.ledger.count(label="refunded")

    rig.ledger.open_gate("g")
    assert {failure_of(run).code for run in runs} == {"STEP_TIMEOUT"}
    assert labels(rig, runs[0]) == ["began", "ended", "refunded"]
    wait_for(lambda: worker.get("/healthz")[0] == 200)


def test_a_quiet_workspace_does_not_wait_for_any_of_several_slow_ones(rig):
    rig.worker(app=APP, threads=10, **UNLIMITED, **NO_DEATHS)
    rig.client.start("healthy", workspace="quiet").result(PATIENCE)
    slow = []
    for tenant in "abcde":
        slow += rig.client.start_many("slow", ["g"] * 30, workspace=tenant)
        wait_for(lambda tenant=tenant: rig.count(workspace=tenant) == 30)
        assert rig.client.start("healthy", workspace="quiet").result(PATIENCE) == "healthy"
    assert not rig.ledger.count(label="ended")
    rig.ledger.open_gate("g")
    rig.wait_completed(len(slow), workflow="slow")


def test_calls_that_hang_in_to_thread_hold_up_their_own_clean_up_and_no_other_workspace(rig):
    worker = rig.worker(app=APP, **UNLIMITED, **NO_DEATHS)
    hung = rig.client.start_many("pays_through_to_thread", ["g"] * THREADS_PER_WORKSPACE, workspace="bad")
    wait_for(lambda: len(worker.events("step.timed_out")) == len(hung), PATIENCE)
    rig.client.start("pays_through_to_thread", None, workspace="good").result(PATIENCE)
    first = rig.client.run(rig.ledger.entries(label="began")[0]["run_id"], workspace="bad")
    wait_for(lambda: "step hangs_in_to_thread to return" in (first.describe().waiting_for or ""))
    rig.ledger.open_gate("g")
    assert {failure_of(run).code for run in hung} == {"STEP_TIMEOUT"}
    assert labels(rig, first) == ["began", "ended", "refunded"]


def test_steps_that_tidy_the_loop_or_end_a_forked_child_leave_the_worker_alone(rig):
    worker = rig.worker(app=APP, **NO_DEATHS)
    for how in ("await", "cancel", "stop"):
        assert rig.client.start("tidies", how).result(PATIENCE) is True
    assert rig.client.start("forks").result(PATIENCE) == -signal.SIGTERM
    assert worker.alive and not worker.events("worker.draining")


def test_doctor_names_steps_with_no_timeout_that_hold_a_lanes_threads(rig, cli):
    rig.worker(app=APP, threads=2, delivery__dead_after_seconds=3)
    runs = rig.client.start_many("slow", ["g"] * 2)

    def long_steps():
        findings = cli("doctor", "--json", check=False).json()["findings"]
        return next((each["message"] for each in findings if each["check"] == "long_steps"), None)

    assert "step blocks of run" in wait_for(long_steps, PATIENCE)
    rig.ledger.open_gate("g")
    rig.wait_completed(len(runs), workflow="slow")


def test_doctor_says_so_when_a_step_holds_pythons_lock_in_the_only_worker(rig, cli):
    # With a beat a second, the worker nearly always freezes before one has told of its lanes.
    worker = rig.worker(app=APP, delivery__dead_after_seconds=10)
    rig.client.start("backtracks")

    def errors():
        findings = cli("doctor", "--json", check=False).json()["findings"]
        return [each["message"] for each in findings if each["check"] == "workers"]

    assert "No worker is sending its heartbeat" in wait_for(errors, PATIENCE)[0]
    worker.kill()


@pytest.mark.slow
def test_a_forced_cancel_catches_up_with_children_that_multiply(rig):
    rig.worker(app=APP, **NO_DEATHS)
    root = rig.client.start("multiplies")
    wait_for(lambda: rig.count(workflow="multiplies") > 2000, PATIENCE)
    root.cancel(force=True)
    wait_for(lambda: rig.count(workflow="multiplies") == rig.count(status="CANCELLED"), 600, interval=1)
