"""Short waits, children, locks and mail between two replicas, with no trip through Kafka where there is room."""

import time
from itertools import islice

import pytest

import headrace
from headrace.engine.replay.letting_go import LOCAL_CHILDREN
from headrace.model.durations import Rate
from headrace.model.meters import hard_meter
from headrace.model.settings import DeliverySettings
from headrace.model.topics import CONTROL, PROCESS
from tests.integration.workers.rig import NO_DEATHS, PATIENCE, Rig, once_each
from tests.support import wait_for
from tests.support.processes import run_cli

APP = "tests.apps.waits:app"


@pytest.fixture(scope="module")
def pair(module_fleet):
    with Rig(module_fleet) as rig:
        rig.pair = rig.workers(2, app=APP, **NO_DEATHS)
        for lane in (PROCESS, CONTROL):
            rig.wait_shared(rig.pair, 2, lane)
        # A workflow that a worker has never run counts as slow, and few of those fit at once.
        for run in [*rig.client.start_many("leaf", [None] * 30), *rig.client.start_many("nap", [0] * 30)]:
            run.result(PATIENCE)
        yield rig


def resumes(rig):
    return sum(rig.ends(PROCESS).values())


def wait_idle(rig):
    """A run may stay for a few seconds, and no longer."""

    def held():
        return sum(rig.fleet.metric(name) for name in ("headrace_lane_runs", "headrace_lane_staying_runs"))

    wait_for(lambda: not held() and not rig.count(status="RUNNING"), what="every run to let go")


def test_a_short_sleep_keeps_its_owner_and_a_long_one_lets_go(pair):
    before = resumes(pair)
    short, long = pair.client.start_many("nap", [0.3] * 10), pair.client.start("nap", 3600)
    assert all(len(set(run.result(PATIENCE))) == 1 for run in short)
    wait_idle(pair)
    assert long.describe().status == "WAITING"
    assert pair.count(run_id={"$in": [run.run_id for run in short]}, epoch=2) == 10
    assert resumes(pair) == before


def test_a_child_runs_beside_its_parent(pair):
    before = resumes(pair)
    runs = pair.client.start_many("parent", [[None, None]] * 10)
    assert all(len(set(run.result(PATIENCE))) == 1 for run in runs)
    assert resumes(pair) == before
    assert pair.fleet.metric("headrace_runs_taken_directly_total", kind="child") >= 20


def test_a_parent_lets_go_of_a_slow_child_and_still_gets_its_result(pair):
    run = pair.client.start("parent", ["slow"])
    wait_for(lambda: run.describe().status == "WAITING")
    pair.ledger.open_gate("slow")
    assert len(run.result(PATIENCE)) == 2


def test_a_wide_fan_out_spreads_over_the_replicas(pair):
    before = resumes(pair)
    pids = pair.client.start("parent", [None] * 100).result(PATIENCE)
    assert set(pids) == {worker.pid for worker in pair.pair}
    assert resumes(pair) - before >= 100 - LOCAL_CHILDREN


def test_long_queues_pass_their_locks_on_one_holder_at_a_time(pair):
    keys = ["a", "b", "c"]
    runs = pair.client.start_many("keyed", keys * 40)
    for run in runs:
        run.result(PATIENCE)
    for key in keys:
        entries = [(each["event"], each["run"]) for each in pair.ledger.entries() if each["event"].endswith(f" {key}")]
        assert len(entries) == 80
        assert entries == [(f"{side} {key}", run) for _, run in entries[::2] for side in ("in", "out")]
    assert not pair.database.tickets.count_documents({}) + pair.database.locks.count_documents({})


def test_a_free_lock_is_one_write_to_take_and_one_to_leave(pair):
    watched = [{"$match": {"ns.coll": {"$in": ["locks", "tickets", "end"]}}}]
    with pair.database.watch(watched) as changes:
        for _ in range(4):
            pair.client.start("keyed", "free").result(PATIENCE)
            assert pair.client.locks.get("free") is None
        pair.database.end.insert_one({})
        writes = [(each["operationType"], each["ns"]["coll"]) for each in islice(changes, 9)]
    assert writes == [("insert", "locks"), ("delete", "locks")] * 4 + [("insert", "end")]


def test_a_stray_ticket_keeps_no_outside_holder_out_for_long(pair):
    ticket = {"_id": "stray", "v": 1, "lock": "default/stray", "run_id": "gone", "order": "0"}
    pair.database.tickets.insert_one(ticket | {"on_conflict": "queue", "limit": 1})
    with pytest.raises(headrace.Refused, match="gone is waiting"):
        pair.client.locks.set("stray")
    wait_for(lambda: not pair.database.tickets.count_documents({}))
    pair.client.locks.set("stray")
    assert pair.client.locks.unset("stray")
    wait_for(lambda: not pair.database.locks.count_documents({}))


def test_a_large_hard_limit_is_used_to_its_last_token_across_replicas(pair):
    limit, now = Rate(10_000, 86_400), round(time.time() * 1000)
    meter = {"_id": hard_meter("big", limit, now).id}

    def start(count):
        runs = pair.client.start_many("leaf", [None] * count, workspace="big")
        wait_for(lambda: pair.count(run_id={"$in": [run.id for run in runs]}, ended={"$gt": 0}) == count, PATIENCE)

    run_cli("limits", "set", "big", "--soft", "unlimited", "--hard", str(limit), settings=pair.fleet.settings)
    wait_for(lambda: start(10) or len((pair.database.meters.find_one(meter) or {}).get("leases", ())) == 2)
    # A new token keeps out a write that was based on the old count.
    pair.database.meters.update_one(meter, {"$inc": {"used": 9000}, "$set": {"token": "edited"}})
    start(1100)
    assert pair.count(workspace="big", status="COMPLETED") == 1000


def test_mail_wakes_a_waiting_run_in_the_worker_that_read_it(pair):
    runs = pair.client.start_many("order", [None] * 10)
    counter = pair.client.start("Counter")
    wait_for(lambda: all(run.describe().status == "WAITING" for run in (*runs, counter)))
    before = resumes(pair)
    for number, run in enumerate(runs):
        run.signal("go", number)
    assert [run.result(PATIENCE) for run in runs] == list(range(10))
    assert [counter.update("add") for _ in range(20)] == list(range(1, 21))
    assert counter.state() == {"count": 20}
    assert resumes(pair) == before
    wait_idle(pair)


def test_a_dead_replicas_runs_are_taken_directly_by_default(fleet):
    fleet.settings = fleet.settings.model_copy(update={"delivery": DeliverySettings(dead_after_seconds=3)})
    with Rig(fleet) as rig:
        victim = rig.worker(app=APP)
        runs = rig.client.start_many("leaf", ["gate"] * 10)
        rig.ledger.wait("holding", 10)
        heir = rig.worker(app=APP)
        victim.kill()
        rig.ledger.wait("holding", 20, timeout=PATIENCE)
        rig.ledger.open_gate("gate")
        assert [run.result(PATIENCE) for run in runs] == [heir.pid] * 10
        assert rig.executions("holding") == once_each(runs) + once_each(runs)
        assert heir.metric("headrace_runs_taken_directly_total", kind="orphan") > 0
