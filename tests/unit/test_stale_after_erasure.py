"""A worker's write that lands only after its workspace has been erased and reopened, when no sweep would find it."""

import asyncio

import headrace
from headrace.model.topics import PROCESS
from headrace.store.schema import JOURNAL, RUNS
from headrace.store.store import Store
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from headrace.testing.virtual_loop import VirtualLoop
from tests.engine.owner import head_of
from tests.support.executors import executor_on

app = headrace.App()
executed = []


@app.step
async def note(number):
    executed.append(number)


@app.workflow
async def twice(ctx):
    for number in (1, 2):
        await ctx.step(note, number)


class CutOff(MemoryDatabase):
    def __init__(self, server):
        super().__init__(server)
        self.writing, self.healed = asyncio.Event(), asyncio.Event()

    async def around(self, operation):
        if operation.name == "insert" and operation.target == JOURNAL:
            self.writing.set()
            await self.healed.wait()
        return await super().around(operation)


def after_an_erasure(before, after):
    """Returns the heads and pages that are left."""

    async def main():
        server = MemoryServer(asyncio.get_running_loop())
        database, operator = CutOff(server), Store(MemoryDatabase(server))
        executor = executor_on(Store(database), app=app)
        await operator.prepare()
        executor.tasks.spawn(executor.lease.keep(executor.store, dict))
        await executor.start(None)
        head, lane = head_of("twice", owner=executor.lease.owner), executor.lane(PROCESS)
        head.created = operator.now()
        await before(executor, lane, head)
        await operator.erasures.erase(await operator.erasures.close("w"))
        await operator.erasures.reopen(await operator.erasures.get("w"))
        database.healed.set()
        await after(executor, lane, head)
        await asyncio.sleep(10)
        executor.tasks.close()
        return server.find(RUNS, {}) + server.find(JOURNAL, {})

    executed.clear()
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())


async def nothing(*_):
    pass


def test_a_late_page_is_taken_back():
    async def begin(executor, lane, head):
        await executor.store.heads.insert([head])
        executor.runs.begin(lane, lane.reserve("w", "twice"), head, None)
        await executor.store.database.writing.wait()

    assert after_an_erasure(begin, nothing) == []
    assert executed == [1]


def test_a_late_head_is_deleted_by_whoever_claims_it():
    async def store_and_claim(executor, lane, head):
        head.owner = "dead"
        await executor.store.heads.insert([head])
        await executor.policy.refresh()
        executor.orphans.serve(lane, None)
        await executor.recovery.recover("dead")

    assert after_an_erasure(nothing, store_and_claim) == []
    assert executed == []
