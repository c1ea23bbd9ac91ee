"""A dead worker's runs go ahead of every backlog, and nothing is claimed once a drain is over."""

import asyncio

import pytest

import headrace
from headrace.engine.rules.capacity import Reservation
from headrace.model.settings import Settings
from headrace.model.topics import PROCESS, ROUTER
from headrace.store.store import Store
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from headrace.testing.virtual_loop import VirtualLoop
from tests.engine.owner import head_of
from tests.support.executors import executor_on

app = headrace.App()


@app.workflow
async def brief(ctx):
    pass


def with_an_orphan(scenario, lane_name, **fields):
    async def main():
        store = Store(MemoryDatabase(MemoryServer(asyncio.get_running_loop())))
        executor = executor_on(store, app=app, settings=Settings(max_in_flight=1))
        await store.prepare()
        executor.tasks.spawn(executor.lease.keep(store, dict))
        await executor.start(None)
        head = head_of("brief", owner="dead", **fields)
        head.lane = lane_name
        await store.heads.insert([head])
        await scenario(executor, executor.lane(lane_name), lambda: store.heads.get(head.key))
        executor.tasks.close()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())


@pytest.mark.parametrize("lane_name", [PROCESS, ROUTER])
def test_an_orphan_gets_a_full_lanes_next_room_however_late_that_comes(lane_name):
    async def scenario(executor, lane, head):
        executor.orphans.serve(lane, None)
        busy = lane.reserve("w", "brief")
        await executor.recovery.recover("dead")
        await asyncio.sleep(60)
        assert (await head()).status == "ENQUEUED"
        lane.free(busy)
        assert not isinstance(lane.admit("w", "brief", 0, executor.store.now()), Reservation)
        await asyncio.sleep(1)
        assert (await head()).status == "COMPLETED"

    with_an_orphan(scenario, lane_name)


def test_a_suspect_goes_straight_to_quarantine_once_it_is_due():
    async def scenario(executor, lane, head):
        offered = []
        executor.orphans.serve(lane, offered.append)
        await executor.recovery.recover("dead")
        await asyncio.sleep(4.9)
        assert not offered
        await asyncio.sleep(0.2)
        assert [(each.attempt, each.epoch) for each in offered] == [(3, (await head()).epoch)]

    with_an_orphan(scenario, ROUTER, attempt=2)


def test_nothing_is_claimed_after_a_drain():
    async def scenario(executor, lane, head):
        await executor.recovery.recover("dead")
        await executor.drain(1)
        before = await head()
        assert await executor.claimer.claim(lane, [(await head(), lane.reserve("w", "brief"))]) == []
        assert (await head(), lane.capacity.runs) == (before, 0)

    with_an_orphan(scenario, PROCESS)
