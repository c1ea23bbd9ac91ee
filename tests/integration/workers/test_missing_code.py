"""A deploy in which not every worker has the code that a run needs."""

from tests.integration.workers.rig import NO_DEATHS, PATIENCE
from tests.support import wait_for

APP = "tests.apps.releases:app"


def parked(run):
    wait_for(lambda: run.describe().status == "WAITING" and "signal" not in run.describe().waiting_for)
    return run.describe()


def test_runs_are_parked_at_no_cost_until_a_worker_with_the_code_starts(rig):
    old = rig.worker(app=APP, **NO_DEATHS)
    edited = rig.client.start("edited")
    wait_for(lambda: edited.describe().status == "WAITING")
    assert old.terminate() == 0

    broken = rig.worker(app=APP, env={"RELEASE": "broken"}, **NO_DEATHS)
    added = rig.client.start("added")
    edited.signal("go")
    assert "workflow added" in parked(added).waiting_for
    assert "does not fit" in parked(edited).waiting_for
    assert (added.describe().attempt, edited.describe().attempt) == (1, 1)
    rig.wait_drained()

    rig.worker(app=APP, env={"RELEASE": "new"}, ready=False, **NO_DEATHS)
    assert added.result(PATIENCE) == "new"
    edited.result(PATIENCE)
    steps = [(entry["event"], entry["release"]) for entry in rig.ledger.entries()]
    assert steps == [("first", "old"), ("last", "new"), ("last", "new")]
    assert broken.metric("headrace_runs_parked_total") == 2
    assert not rig.dead_letters()
