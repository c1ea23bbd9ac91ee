"""Replicas and partitions change under steady load."""

import pytest

from headrace.model.topics import CONTROL, MAIN, PROCESS
from tests.integration.workers.rig import NO_DEATHS, PATIENCE, once_each
from tests.support import wait_for


def assert_nothing_lost_or_charged(rig, ids, event="quick"):
    rig.wait_completed(len(ids), run_id={"$regex": "^load-"})
    rig.wait_drained()
    assert rig.executions(event) == once_each(ids)
    assert not rig.events("worker.recovered") and not rig.events("run.fenced")
    assert not rig.dead_letters()


@pytest.mark.parametrize(("before", "after"), [(4, 8), pytest.param(10, 40, marks=pytest.mark.slow)])
def test_growing_topics_skips_no_start_or_signal_although_keys_move(rig, before, after):
    grown = (MAIN, PROCESS, CONTROL)
    worker = rig.worker(partitions={"default": 1, **dict.fromkeys(grown, before)}, **NO_DEATHS)
    ids = [f"listener-{number}" for number in range(40)]
    listeners = rig.client.start_many("listener", [None] * 40, run_ids=ids)
    with rig.load() as started:
        rig.ledger.wait("listening", 40)
        rig.grow(after, *grown)
        wait_for(lambda: all(len(rig.partitions(lane)) == after for lane in grown))
        # A new client knows of the new partitions before the group does.
        fresh = rig.connect()
        fresh.start_many("listener", [None] * 40, run_ids=ids)
        for name in ids:
            fresh.run(name).signal("go", name)
        rig.wait_shared([worker], after)
        wait_for(lambda: all(rig.ends().values()), PATIENCE, what="records on every partition", interval=0.3)
    assert [run.result(PATIENCE) for run in listeners] == ids
    assert rig.executions("listening") == rig.executions("heard") == once_each(ids)
    assert_nothing_lost_or_charged(rig, started)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_going_from_one_replica_to_four_two_and_five_never_rewinds_a_commit(rig, protocol):
    options = {"kafka__group_protocol": protocol, "partitions": {"default": 1, MAIN: 10}, **NO_DEATHS}
    workers, history = rig.workers(1, **options), [{}]

    def advanced():
        history.append(rig.commits())
        assert all(history[-1][partition] >= offset for partition, offset in history[-2].items())
        return sum(history[-1].values()) >= goal

    with rig.load() as started:
        for size in (4, 2, 5):
            workers += [rig.worker(ready=False, **options) for _ in range(size - len(workers))]
            while len(workers) > size:
                assert workers.pop(0).terminate() == 0
            goal = len(started)
            wait_for(advanced, PATIENCE)
            rig.wait_shared(workers, 10)
            goal = len(started)
            wait_for(advanced, PATIENCE)
    assert all(worker.alive for worker in workers)
    assert_nothing_lost_or_charged(rig, started)


@pytest.mark.slow
def test_a_rolling_restart_of_four_replicas_loses_nothing_and_costs_no_attempt(rig):
    options = {"partitions": {"default": 1, MAIN: 8, PROCESS: 4, CONTROL: 4}, **NO_DEATHS}
    workers = rig.workers(4, **options)
    with rig.load("napping", {"seconds": 0.3}, per_second=20) as started:
        for _ in range(4):
            rig.wait_shared(workers, 8)
            leaving = workers.pop(0)
            rig.ledger.wait("napped", rig.ledger.count("napped", pid=leaving.pid) + 1, pid=leaving.pid)
            assert leaving.terminate() == 0
            assert rig.count(attempt={"$gt": 1}) == 0
            workers.append(rig.worker(**options))
    assert_nothing_lost_or_charged(rig, started, "napped")
    assert not rig.database.runs.distinct("owner")
