"""A replica is killed with runs in every state, and another takes them over."""

import pytest

from tests.integration.workers.rig import PATIENCE, Rig, once_each

BRANCHES = ("signal", "child", "timer", "step")


@pytest.fixture(scope="module")
def aftermath(module_fleet):
    with Rig(module_fleet) as rig:
        ledger, client = rig.ledger, rig.client
        rig.victim = rig.worker()
        # One key, so that the held run's offset lies just before those of the fifty that finish.
        client.start("gated", "slow", run_id="held", key="k")
        rig.followers = [client.start("quick", number, key="k") for number in range(50)]
        for branch in BRANCHES:
            client.start("contest", branch, run_id=branch)
        client.run("signal").signal("go")
        ledger.open_gate("first")
        rig.wait_completed(50, workflow="quick")
        ledger.wait("holding", run="held")
        ledger.wait("acted", len(BRANCHES))
        rig.heir = rig.worker()
        rig.victim.kill()
        ledger.open_gate("late")
        for branch in BRANCHES:
            client.run(branch).signal("go")
        ledger.wait("holding", 2, run="held", timeout=PATIENCE)
        rig.during = client.run("held").describe()
        ledger.open_gate("slow")
        ledger.open_gate("finish")
        yield rig


def test_only_the_step_in_flight_runs_again_and_with_the_same_key(aftermath):
    assert aftermath.client.run("held").result(PATIENCE) == aftermath.heir.pid
    first, second = aftermath.ledger.entries("holding", run="held")
    assert (first["pid"], second["pid"]) == (aftermath.victim.pid, aftermath.heir.pid)
    assert first["key"] == second["key"]
    assert aftermath.executions("before") == aftermath.executions("after") == {"held": 1}


def test_the_crash_costs_one_delivery_until_the_run_gets_past_it(aftermath):
    aftermath.client.run("held").result(PATIENCE)
    assert aftermath.during.attempt == 2
    assert aftermath.client.run("held").describe().attempt == 1
    assert [entry["attempt"] for entry in aftermath.ledger.entries("holding", run="held")] == [1, 1]


def test_runs_that_finished_behind_the_held_one_are_not_repeated(aftermath):
    aftermath.wait_drained()
    assert [run.result(PATIENCE) for run in aftermath.followers] == list(range(50))
    assert aftermath.executions("quick") == once_each(aftermath.followers)


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_race_keeps_its_winner_and_no_other_branch_acts(aftermath, branch):
    assert aftermath.client.run(branch).result(PATIENCE) == branch
    entries = aftermath.ledger.entries(run=branch)
    assert [entry["event"] for entry in entries if entry["event"].endswith(" won")] == [f"{branch} won"]
    assert [entry["pid"] for entry in entries if entry["event"] == "acted"] == [
        aftermath.victim.pid,
        aftermath.heir.pid,
    ]


def test_the_timeline_shows_the_crash_between_the_steps(aftermath):
    run = aftermath.client.run("held")
    run.result(PATIENCE)
    before, crash, *after = (span for span in run.timeline() if span.kind != "queued")
    assert (before.kind, crash.kind, [span.kind for span in after]) == ("step", "crash", ["step", "step"])
    assert crash.name.endswith("delivery 2 follows")
