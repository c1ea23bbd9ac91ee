"""Erasing a workspace. Its tombstone is a control, which workers read before they store anything for it."""

import asyncio
from collections.abc import Callable, Collection

from headrace.model.controls import ERASURES, REOPEN_AFTER_MS, Control, erasure_id, names_in
from headrace.model.errors import Refused
from headrace.model.runs import STORED_FORMAT
from headrace.store.controls import Controls
from headrace.store.database import Database, Document, Update
from headrace.store.schema import CONTROLS, RUNS
from headrace.store.workspace_data import batches_of, delete_batch

# By then every worker that is not cut off has heard of the closing, and dropped the workspace's runs.
_SETTLE_MS = 4000
_ERASING_MS = 15_000
_LOOK_SECONDS = 0.5


def closed_error(workspace: str) -> Refused:
    return Refused(f"The workspace {workspace} was erased, and is closed until `headrace workspaces reopen`")


class Erasures:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, workspace: str) -> Control | None:
        return next(iter(await Controls(self._database).get([erasure_id(workspace)])), None)

    async def closed_among(self, workspaces: Collection[str]) -> list[str]:
        found = await Controls(self._database).get(list(map(erasure_id, workspaces)))
        return [names_in(control.id)[-1] for control in found if control.is_closed]

    async def refuse_closed(self, workspaces: Collection[str]) -> None:
        for workspace in await self.closed_among(workspaces):
            raise closed_error(workspace)

    async def closed(self) -> list[str]:
        return [names_in(each.id)[-1] for each in await Controls(self._database).of_kind(ERASURES) if each.is_closed]

    async def close(self, workspace: str) -> Control:
        """Close a workspace, unless it is closed already."""
        now = self._database.now_ms()
        fields = {"v": STORED_FORMAT, "changed": now, "closed_at": now, "erased_at": 0, "reopened_at": 0}
        where = {"_id": erasure_id(workspace), "reopened_at": {"$ne": 0}}
        await self._database.update(CONTROLS, [Update(where, {"$set": fields}, upsert=True)])
        if (erasure := await self.get(workspace)) is None:
            raise Refused(f"{where['_id']} in `{CONTROLS}` cannot be decoded; repair or delete it")
        return erasure

    async def erase(self, erasure: Control, progress: Callable[[int], None] = lambda runs: None) -> None:
        """Remove all that a closed workspace has, until nothing new turns up. Any number of processes may do so."""
        while True:
            settled = self._database.now_ms() >= erasure.closed_at + _SETTLE_MS
            found = await self.sweep(erasure, progress)
            if settled and not found:
                break
            if not found:
                await asyncio.sleep(_LOOK_SECONDS)
        now = self._database.now_ms()
        await self._change(erasure, {"erased_at": now, "changed": now}, erased_at=0)

    async def sweep(self, erasure: Control, progress: Callable[[int], None] = lambda runs: None) -> bool:
        """Remove what is there now, and say whether there was anything."""
        database, found = self._database, False
        clock = asyncio.get_running_loop().time
        began = clock()
        async for collection, ids in batches_of(database, names_in(erasure.id)[-1]):
            # Between finding and deleting, so that a slow process deletes nothing that came after a reopening.
            if not await self._change(erasure, {"erasing_until": database.now_ms() + _ERASING_MS}):
                return False
            await delete_batch(database, collection, ids)
            found = True
            if collection == RUNS:
                progress(len(ids))
            # Half of the time is left to other workspaces.
            await asyncio.sleep(min(clock() - began, 1))
            began = clock()
        return found

    async def reopen(self, erasure: Control) -> None:
        await asyncio.sleep(max(0, erasure.erased_at + REOPEN_AFTER_MS - self._database.now_ms()) / 1000)
        await self.sweep(erasure)
        now = self._database.now_ms()
        await self._change(erasure, {"reopened_at": now, "changed": now})

    async def _change(self, erasure: Control, fields: Document, **also: int) -> bool:
        """False if the workspace has been reopened since."""
        where = {"_id": erasure.id, "closed_at": erasure.closed_at, "reopened_at": 0, **also}
        return bool(await self._database.update(CONTROLS, [Update(where, {"$set": fields})]))
