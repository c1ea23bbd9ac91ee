"""Documents that were edited by hand, or written by a newer Headrace, cost only themselves."""

import pytest

from headrace import Status
from headrace.model.runs import STORED_FORMAT
from tests.integration.operations.conftest import APP
from tests.integration.workers.rig import NO_DEATHS, PATIENCE, Rig
from tests.support.waiting import wait_for

NEWER = {"v": STORED_FORMAT + 1}


@pytest.fixture(scope="module")
def rig(module_fleet):
    with Rig(module_fleet) as made:
        # It is there before the worker starts, which reads every control and publishes its own.
        made.database.controls.insert_many(
            [
                {"_id": "limits/typed", "v": 1, "changed": 1, "soft": 5},
                {"_id": "limits/worded", "v": 1, "changed": 1, "soft": "fast"},
                {"_id": "limits/newer", "changed": 1, **NEWER},
                {"_id": "workflow/echo", "v": "one", "changed": 1},
            ]
        )
        made.replica = made.worker(app=APP, **NO_DEATHS)
        yield made
        assert made.replica.alive and not made.events("chore.failed") and not made.events("lane.failed")


@pytest.fixture
def command(module_cli):
    """In a process of its own, where the log goes to stderr."""
    return module_cli


def reported(rig, collection):
    return {each["id"] for each in rig.events("store.unreadable") if each["collection"] == collection}


def test_controls_are_skipped(rig, command):
    for workspace in ("typed", "worded", "newer"):
        assert rig.client.start("echo", 1, workspace=workspace).result(PATIENCE) == 1
        assert not command("limits", "show", workspace, "--json").json()["custom"]
    assert reported(rig, "controls") == {"limits/typed", "limits/worded", "limits/newer", "workflow/echo"}
    assert "echo" in [each["workflow"] for each in command("workflows", "list", "--json").json()]


def test_schedules_are_skipped_however_many_are_due_before_a_sound_one(rig, command):
    plan = {"workflow": "echo", "cron": None, "tz": "UTC", "every_ms": 1000, "input": b"1"}
    plan |= {"overlap": "allow", "catch_up": "latest"}

    def schedule(name, due, **fields):
        sound = {
            "v": 1,
            "workspace": "clock",
            "name": name,
            "plan": plan,
            "revision": "a",
            "due": due,
            "next_tick": due,
        }
        return {"_id": f"clock/{name}", **sound, **fields}

    cron = plan | {"every_ms": None, "cron": "* * * * *"}
    plans = ["daily", plan | {"every_ms": 0}, cron | {"cron": "often"}, cron | {"tz": "Mars/Olympus"}]
    damage = [NEWER, *({"plan": each} for each in plans)]
    damaged = [schedule(f"bad{number}", 1000, **damage[number % 5]) for number in range(205)]
    rig.database.schedules.insert_many([*damaged, schedule("sound", 2000)])
    rig.wait_completed(1, workspace="clock")
    assert reported(rig, "schedules") == {each["_id"] for each in damaged}
    listed = command("schedules", "list", "--json")
    assert [each["name"] for each in listed.json()] == ["sound"]
    rig.database.schedules.delete_many({})


@pytest.mark.parametrize(("collection", "key"), [("locks", "_id"), ("tickets", "lock")])
def test_a_lock_is_granted_to_nobody_until_it_is_repaired(rig, command, collection, key):
    here, lock = {"workspace": collection}, f"{collection}/k"
    # Only a run that has had to wait has a ticket.
    rig.client.locks.set("k", **here)
    holder = rig.client.start("guarded", "k", **here)
    wait_for(lambda: rig.client.locks.get("k", **here).waiters)
    rig.client.locks.unset("k", **here)
    wait_for(lambda: "go" in (holder.describe().waiting_for or ""))
    rig.database[collection].update_one({key: lock}, {"$set": NEWER})
    waiter = rig.client.start("guarded", "k", signal=("go", None), **here)
    wait_for(lambda: reported(rig, collection))

    rig.client.start("guarded", "other", signal=("go", None), **here).result(PATIENCE)
    assert waiter.describe().status is not Status.COMPLETED
    assert [each["run_id"] for each in rig.database.locks.find_one({"_id": lock})["holders"]] == [holder.id]
    listed = [each["key"] for each in command("locks", "list", "-w", collection, "--json").json()]
    assert ("k" in listed) == (collection == "tickets")

    holder.signal("go")
    holder.result(PATIENCE)
    rig.database[collection].update_many({key: lock}, {"$set": {"v": STORED_FORMAT}})
    waiter.result(PATIENCE)


def test_heads_and_pages_are_left_out_of_lists(rig, command):
    runs = rig.client.start_many("count_up", [1] * 4, run_ids=list("abcd"), workspace="edited")
    assert [run.result(PATIENCE) for run in runs] == [1] * 4
    for run_id, change in {"a": {"attempt": "one"}, "b": {"error": "oops", "hold": "nowhere"}, "c": {"v": "x"}}.items():
        rig.database.runs.update_one({"_id": f"edited/{run_id}"}, {"$set": change})
    rig.database.journal.update_one({"_id": "edited/d/0000000000"}, {"$set": {"entries": b"{"}})

    assert [run["run_id"] for run in command("runs", "list", "-w", "edited", "--json").json()] == ["d"]
    assert command("runs", "show", "d", "-w", "edited", "--json").json()["truncated"]
    assert "edited/a in `runs` cannot be decoded" in command("runs", "show", "a", "-w", "edited", check=False).stderr
    assert sum(row["held"] for row in command("lag", "--json").json()) == 1
    wait_for(lambda: "hold=nowhere" in reported(rig, "runs"))
