"""One real worker over the in-memory database and broker, driven by whoever calls it."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from headrace.encryption import with_encryption
from headrace.fleet.isolation.sandbox import LocalSandbox
from headrace.fleet.process.executor import Executor
from headrace.fleet.process.worker import Worker
from headrace.fleet.runtime.lease import Lease
from headrace.model.encrypted import shown_text
from headrace.model.errors import HeadraceError
from headrace.model.runs import OPEN, Head
from headrace.model.settings import Settings
from headrace.sdk.app import App
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import FROM_LIFESPAN, resources_of
from headrace.store.schema import RUNS, WORKERS
from headrace.testing.direct_calls import code_of
from headrace.testing.http import StandInNetwork
from headrace.testing.inline_threads import InlineThreads
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster
from headrace.testing.memory_database import MemoryDatabase, MemoryServer
from headrace.testing.operations import Interceptable, Operation
from headrace.testing.replay import CheckedExecution
from headrace.testing.rows import MemoryRows
from headrace.testing.skipping_loop import SkippingLoop
from headrace.testing.stand_ins import StandIns
from headrace.testing.virtual_loop import START_MS, Stalled, clock_ms

T = TypeVar("T")
# Longer than any jump of the clock, which would otherwise look like the worker's death.
_LEASE_SECONDS = 1e12


class _Noticed(Interceptable):
    async def around(self, operation: Operation[T]) -> T:
        loop = asyncio.get_running_loop()
        if not isinstance(loop, SkippingLoop):
            raise HeadraceError("the kit's database and broker work on the kit's loop alone")
        if operation.writes and operation.target != WORKERS:
            loop.note_change()
        return await super().around(operation)


class _Database(_Noticed, MemoryDatabase):
    pass


class _Broker(_Noticed, MemoryBroker):
    pass


class _NoSuspects:
    def offer(self, head: Head) -> None:
        raise HeadraceError(f"run {head.run_id} needs quarantine, which the kit does not have")


class World:
    """Runs the calls of the kit's client. Its loop runs only while one is being made."""

    def __init__(self, settings: Settings, start_ms: int, check_replays: bool, resources: Any) -> None:
        self._given_resources = self.resources = resources
        self.catalog: Catalog
        self.settings = settings
        self.loop = SkippingLoop((start_ms - START_MS) / 1000, self._outlook, self._stalled)
        self.server = MemoryServer(self.loop)
        self.cluster = MemoryCluster(1, self.loop)
        self.stand_ins = StandIns(self.loop)
        self.network = StandInNetwork(self._interrupt)
        self._check_replays = check_replays
        _, watcher = with_encryption(settings, *self.connect(), client=False)
        self.rows = MemoryRows(settings.flows.worksheets, watcher.send, partial(clock_ms, self.loop))
        self._deploys = 0
        self._worker: Worker | None = None
        self._lifespan: tuple[asyncio.Task[None], asyncio.Event] | None = None
        self._interruption: asyncio.Future[BaseException] = self.loop.create_future()

    def connect(self) -> tuple[MemoryDatabase, MemoryBroker]:
        return _Database(self.server), _Broker(self.cluster)

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.loop.is_closed() or self.loop.is_running():
            coroutine.close()
            raise HeadraceError("the kit is closed" if self.loop.is_closed() else "the kit takes one call at a time")
        return _off_any_loop(lambda: self.loop.run_until_complete(self._supervised(coroutine)))

    def close(self) -> None:
        if not self.loop.is_closed():
            try:
                _off_any_loop(lambda: self.loop.run_until_complete(self._shut_down()))
            finally:
                self.loop.close()

    async def deploy(self, app: App) -> None:
        catalog = Catalog(app)
        if self._worker is not None:
            await self._worker.drain()
        await self._stop_worker()
        self._deploys += 1
        database, broker = self.connect()
        self.catalog, given = catalog, self._given_resources
        self.resources = await self._enter(catalog.lifespan) if given is FROM_LIFESPAN else given
        executor = Executor(
            self.settings,
            catalog,
            database,
            broker,
            Lease(f"kit{self._deploys}", _LEASE_SECONDS, self.loop.time),
            InlineThreads,
            stays=False,
            make_execution=partial(
                CheckedExecution,
                catalog,
                self.settings.delivery.max_attempts,
                public_url=self.settings.public_url,
                stand_in=self.stand_ins.of,
                steps=code_of(catalog.steps),
                report=self._interrupt if self._check_replays else None,
            ),
            on_error=self._interrupt,
        )
        executor.flow_actions.rows.source = self.rows
        executor.flow_actions.http.network = self.network
        executor.tasks.failure.add_done_callback(lambda failure: self._interrupt(failure.result()))
        self._worker = Worker(executor, "all", _NoSuspects(), LocalSandbox(catalog))
        executor.tasks.spawn(executor.lease.keep(executor.store, self._worker.about))
        await self._worker.start(self.resources)

    async def _enter(self, lifespan: Any) -> Any:
        """One task enters and leaves it, as on a worker, because task groups insist on that."""
        entered: asyncio.Future[Any] = self.loop.create_future()
        leave = asyncio.Event()

        async def hold() -> None:
            stack = AsyncExitStack()
            with self.loop.users_code():
                entered.set_result(await stack.enter_async_context(resources_of(lifespan)))
            await leave.wait()
            with self.loop.users_code():
                await stack.aclose()

        holding = self.loop.create_task(hold())
        await asyncio.wait([entered, holding], return_when=asyncio.FIRST_COMPLETED)
        if not entered.done():
            await holding
        self._lifespan = (holding, leave)
        return entered.result()

    async def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.executor.tasks.close()
            self.server.delete(WORKERS, [{"_id": worker.executor.lease.owner}])
            for run in list(worker.executor.runs.active.values()):
                worker.executor.runs.drop(run)
        lifespan, self._lifespan = self._lifespan, None
        if lifespan is not None:
            lifespan[1].set()
            await lifespan[0]

    async def _shut_down(self) -> None:
        try:
            await self._stop_worker()
        finally:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self.loop.shutdown_asyncgens()

    async def _supervised(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Make the call, and let the worker do all that follows from it at once."""

        async def call() -> T:
            value = await coroutine
            await self.loop.settled()
            return value

        task = self.loop.create_task(call())
        self.loop.caller = task
        either: list[asyncio.Future[Any]] = [task, self._interruption]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._interruption.done():
            return task.result()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        error, self._interruption = self._interruption.result(), self.loop.create_future()
        raise error

    def _interrupt(self, error: BaseException) -> None:
        if not self._interruption.done():
            self._interruption.set_result(error)

    def _outlook(self) -> tuple[float | None, bool]:
        now = clock_ms(self.loop)
        documents = [each for collection in self.server.collections.values() for each in collection.documents.values()]
        times = (each.get(name, now) for each in documents for name in ("due", "look"))
        due = min((time for time in times if time > now), default=None)
        return None if due is None else (due - START_MS) / 1000, any("hold" in each for each in documents)

    def _stalled(self) -> None:
        heads = self.server.find(RUNS, {"status": {"$in": [status.value for status in OPEN]}}, limit=5)
        waits = "; ".join(
            f"run {head['run_id']} waits for {shown_text(head.get('waiting_for', 'a step'))}" for head in heads
        )
        self._interrupt(Stalled(f"This call would wait for ever: {waits or 'no run is open'}"))


def _off_any_loop(work: Callable[[], T]) -> T:
    """A thread runs one event loop at a time, so an async test's call is made on another."""
    if asyncio._get_running_loop() is None:
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
