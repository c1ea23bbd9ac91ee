"""Counts of stored runs. A small one is always fresh; a large one is capped, and kept for some seconds."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

from headrace.model.errors import HeadraceError
from headrace.model.groups import BATCH, DEBOUNCE, UNGROUPED
from headrace.model.row_dates import DATE
from headrace.model.runs import Status, escape, order_at
from headrace.model.step_limits import STEP_LIMIT
from headrace.store.database import Database, Document, is_missing_index
from headrace.store.row_dates import RowDates
from headrace.store.schema import ANY_NAME, RUNS, under
from headrace.store.selection import STORED, index_for
from headrace.store.step_tickets import StepTickets

CAP = 2_000_000
_LARGE = 2000
_KEEP_MS = 5000
# Each read in flight takes a connection, and an overview asks for hundreds of counts.
_READS_AT_ONCE = 8
_Value = TypeVar("_Value")


class RunCounts:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: dict[Hashable, tuple[int, Any]] = {}
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def kept(
        self, name: Hashable, read: Callable[[], Awaitable[_Value]], size: Callable[[_Value], int]
    ) -> _Value:
        """Read a value, or reuse one from the last few seconds if it was large and therefore slow to read."""
        value: _Value
        until, value = self._kept.get(name, (0, None))
        if until > self._database.now_ms():
            return value
        async with self._reads:
            value = await read()
        if size(value) >= _LARGE:
            now = self._database.now_ms()
            self._kept = {other: each for other, each in self._kept.items() if each[0] > now}
            self._kept[name] = (now + _KEEP_MS, value)
        return value

    async def held(self, workspace: str | None = None) -> int:
        queues = ANY_NAME if workspace is None else under(escape(workspace))
        return await self._count(("held in", workspace), {"hold": queues}, "held")

    async def waiting(self, workspace: str | None = None) -> dict[str, int]:
        """All that waits in the controls on bursts, by reason."""
        count = partial(StepTickets(self._database).count, CAP, workspace=workspace)
        steps, dates = await self.kept((STEP_LIMIT, workspace), count, int), await self.pending_dates(workspace)
        return await self.waiting_starts(workspace) | {STEP_LIMIT: steps, DATE: dates}

    async def pending_dates(self, workspace: str | None = None) -> int:
        return await self.kept((DATE, workspace), lambda: RowDates(self._database).count(workspace, CAP), int)

    async def waiting_starts(self, workspace: str | None = None) -> dict[str, int]:
        """The starts that wait in a debounce or a batch, by reason. Delayed ones have not arrived there yet."""
        counts = {}
        for reason in (DEBOUNCE, BATCH, UNGROUPED):
            look = {"$lte": self._database.now_ms()} if reason == UNGROUPED else {"$gte": 0}
            where = {"reason": reason, "workspace": workspace or ANY_NAME, "look": look}
            try:
                counts[reason] = await self._count((reason, workspace), where, "look")
            except HeadraceError as error:
                if not is_missing_index(error):
                    raise
                counts[reason] = 0
        return counts

    async def due(self, lane: str, workspace: str | None = None) -> int:
        where = _scope(None, workspace) | {"lane": lane, "due": {"$lte": self._database.now_ms()}}
        return await self._count(("due", lane, workspace), where, "due")

    async def parked(self, workflow: str | None = None, workspace: str | None = None) -> int:
        where = _scope(workflow, workspace) | {"parked.since": {"$gte": 0}}
        return await self._count(("parked", workflow, workspace), where, "parked")

    async def in_status(self, workflow: str, workspace: str | None, status: Status) -> int:
        where = _scope(workflow, workspace) | {"status": status.value}
        return await self._count((status, workflow, workspace), where, index_for(workspace))

    async def added(self, workflow: str, workspace: str | None, within_ms: int) -> int:
        since = order_at(self._database.now_ms() - within_ms)
        where = _scope(workflow, workspace) | {"status": _any_of(STORED), "order": {"$gte": since}}
        return await self._count(("added", workflow, workspace, within_ms), where, index_for(workspace))

    async def finished(self, workflow: str, workspace: str | None, within_ms: int) -> int:
        where = _scope(workflow, workspace) | {"ended": {"$gte": self._database.now_ms() - within_ms}}
        return await self._count(("finished", workflow, workspace, within_ms), where, "ended")

    async def first_arrival(self, workflow: str, workspace: str | None, statuses: Sequence[Status]) -> int | None:
        where = _scope(workflow, workspace) | {"status": _any_of(statuses)}
        found = await self._database.find(
            RUNS, where, fields=("created",), sort=[("order", 1)], limit=1, index=index_for(workspace)
        )
        return first_created(found)

    async def held_in(self, queues: Sequence[str]) -> int:
        return await self._database.count(RUNS, {"hold": {"$in": list(queues)}}, limit=CAP, index="held")

    async def _count(self, name: Hashable, where: Document, index: str) -> int:
        return await self.kept(name, lambda: self._database.count(RUNS, where, limit=CAP, index=index), int)


def first_created(heads: Sequence[Document]) -> int | None:
    created = heads[0].get("created") if heads else None
    return created if isinstance(created, int) else None


def _scope(workflow: str | None, workspace: str | None) -> Document:
    return {name: value for name, value in (("workflow", workflow), ("workspace", workspace)) if value is not None}


def _any_of(statuses: Sequence[Status]) -> Document:
    return {"$in": [status.value for status in statuses]}
