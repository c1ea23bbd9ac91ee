"""The virtual loop, and the faults that only the in-memory doubles can be given."""

import asyncio
import threading

import pytest

from headrace.model.errors import Unavailable
from headrace.model.records import Outgoing
from headrace.model.topics import MAIN
from headrace.store.database import Inserted
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster
from headrace.testing.memory_database import MemoryDatabase
from headrace.testing.virtual_loop import START_MS, Stalled, run

YEAR = 365 * 86400


def test_years_pass_at_once_on_both_clocks():
    async def scenario():
        database, broker = MemoryDatabase(), MemoryBroker()
        await broker.ensure_topics()
        await asyncio.sleep(10 * YEAR)
        await asyncio.sleep(0.001)
        await broker.send([Outgoing(MAIN, None, b"")])
        return database.now_ms(), broker.cluster.records(MAIN)[0].timestamp_ms

    assert run(scenario()) == (START_MS + 10 * YEAR * 1000 + 1,) * 2


def test_a_wait_that_nothing_can_end_is_an_error():
    with pytest.raises(Stalled):
        run(asyncio.Event().wait())


def test_time_stands_still_for_real_work():
    async def scenario():
        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        async with asyncio.timeout(1):
            assert await asyncio.to_thread(threading.get_ident) == threading.get_ident()
            with loop.held():
                threading.Timer(0.02, loop.call_soon_threadsafe, [finished.set]).start()
                await finished.wait()
        return loop.time()

    assert run(scenario()) == 0


def test_a_write_can_be_made_to_meet_its_own_partial_first_try():
    class Repeating(MemoryDatabase):
        async def around(self, operation):
            if operation.writes:
                operation.apply(operation.items[:1])
            return await super().around(operation)

    assert run(Repeating().insert("c", [{"_id": "a"}, {"_id": "b"}])) == Inserted(duplicates=[0])


def test_a_broken_stream_is_unavailable():
    async def scenario():
        database = MemoryDatabase()
        async with database.watch({"c": "done"}) as changes:
            database.server.break_streams()
            await anext(changes)

    with pytest.raises(Unavailable):
        run(scenario())


def test_a_crash_before_the_commit_redelivers_and_deleted_records_are_counted():
    async def scenario():
        cluster, losses = MemoryCluster(partitions=1), []
        dying, next_one = MemoryBroker(cluster), MemoryBroker(cluster)
        callbacks = {"on_assignment": lambda: None, "on_loss": lambda *loss: losses.append(loss)}
        await dying.ensure_topics()
        await dying.send([Outgoing(MAIN, None, b"")] * 5)
        source, standby = dying.subscribe(MAIN, **callbacks), next_one.subscribe(MAIN, **callbacks)
        source.done(await source.read(5))
        dying.evict()
        cluster.delete_before(MAIN, 0, 2)
        records = await standby.read(5)
        standby.done(records)
        await asyncio.sleep(1)
        return [record.offset for record in records], losses, cluster.unread(MAIN)

    assert run(scenario()) == ([2, 3, 4], [(0, 2)], {0: range(5, 5)})
