"""Running crash suspects in child processes, so that a run which kills its process kills no more replicas."""

import asyncio
from typing import Protocol

import structlog

from headrace.engine.delivery import group_size
from headrace.fleet.core import Core
from headrace.fleet.metrics import Counts
from headrace.fleet.pipes import Child
from headrace.fleet.tasks import wait_for_event
from headrace.model.runs import Head

log = structlog.get_logger()

CELLS = 2
_MAX_WAITING = 2000
_IDLE_SECONDS = 30


class Cell(Protocol):
    """A place where a group of suspects runs, apart from everything else."""

    @property
    def owner(self) -> str: ...

    async def open(self) -> bool:
        """False if it could not start."""

    async def run(self, epochs: dict[str, int]) -> bool:
        """Claim the runs and work until all are released. False if it died first."""

    def drain(self) -> None: ...

    async def close(self) -> None: ...


class Quarantine:
    def __init__(self, core: Core, app_spec: str) -> None:
        self._core = core
        self._base = core.base
        self._app_spec = app_spec
        # Per run, its epoch and the size of the group that it may be in.
        self._waiting: dict[str, tuple[int, int]] = {}
        self._offered = asyncio.Event()
        self._cells: dict[Cell, asyncio.Task[None]] = {}
        self._idle = 0
        self._draining = False

    def make_cell(self) -> Cell:
        return ProcessCell(self._core, self._app_spec)

    def offer(self, head: Head) -> None:
        if self._draining or len(self._waiting) >= _MAX_WAITING:
            return
        self._waiting[head.key] = (head.epoch, group_size(head.attempt, self._base.settings.delivery.max_attempts))
        self._offered.set()
        if not self._idle and len(self._cells) < CELLS:
            self._open_cell()

    async def drain(self) -> None:
        self._draining = True
        self._offered.set()
        for cell in self._cells:
            cell.drain()
        await asyncio.gather(*self._cells.values())

    def _open_cell(self) -> None:
        cell = self.make_cell()
        self._cells[cell] = self._base.tasks.spawn(self._serve(cell))

    async def _serve(self, cell: Cell) -> None:
        if await cell.open():
            await self._use(cell)
        elif not self._draining:
            log.error("quarantine.not_started", remedy="the app must start within quarantine.memory_mb")
            await asyncio.sleep(5)
        await cell.close()
        del self._cells[cell]
        if self._waiting and not self._draining and not self._idle:
            self._open_cell()

    async def _use(self, cell: Cell) -> None:
        while not self._draining:
            if not self._waiting:
                self._idle += 1
                await wait_for_event(self._offered, _IDLE_SECONDS)
                self._idle -= 1
            if not self._waiting or self._draining:
                return
            group = self._next_group()
            if self._waiting and len(self._cells) < CELLS:
                self._open_cell()
            if not await cell.run(group):
                if self._draining:
                    await self._core.recovery.recover(cell.owner, draining=True)
                else:
                    self._base.metrics.quarantine_deaths.inc()
                    log.warning("quarantine.died", runs=list(group)[:10])
                await self._base.store.workers.remove([cell.owner])
                await self._core.recovery.recover(cell.owner)
                return

    def _next_group(self) -> dict[str, int]:
        """The longest waiting, with others that may share a process with as many."""
        size = next(iter(self._waiting.values()))[1]
        keys = [key for key, (_, allowed) in self._waiting.items() if allowed == size][:size]
        return {key: self._waiting.pop(key)[0] for key in keys}


class ProcessCell:
    def __init__(self, core: Core, app_spec: str) -> None:
        self._base = core.base
        self._app_spec = app_spec
        self._child = Child("headrace.fleet.cell")
        self._counts: Counts = {}
        self.owner = ""

    async def open(self) -> bool:
        base = self._base
        await self._child.start()
        return await self._ask((self._app_spec, base.settings.model_dump_json(exclude_unset=True), base.parker))

    async def run(self, epochs: dict[str, int]) -> bool:
        return await self._ask(epochs)

    def drain(self) -> None:
        self._child.terminate()

    async def close(self) -> None:
        await self._child.close(3)

    async def _ask(self, request: object) -> bool:
        try:
            self.owner, counts = await self._child.ask(request)
        except EOFError:
            # Whatever its exit status: a step can end the process with 0 too.
            await self._child.close(3)
            return False
        self._base.metrics.add_counts(self._counts, counts)
        self._counts = counts
        return True
