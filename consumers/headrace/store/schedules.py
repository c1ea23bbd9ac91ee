"""Schedules. Every change is conditional on the revision that was read, so replicas and operators cannot clash."""

from collections.abc import AsyncIterator, Collection, Sequence

from msgspec.structs import replace

from headrace.engine.rules.schedules import check
from headrace.model.runs import escape
from headrace.model.schedules import ScheduleState
from headrace.store.database import Database, Document, Update
from headrace.store.decoding import decode, readable
from headrace.store.paging import PAGE, by_id
from headrace.store.schema import ANY_NAME, SCHEDULES, to_document, under


class ScheduleStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, key: str) -> ScheduleState | None:
        found = await self._database.find(SCHEDULES, {"_id": key})
        return decode(SCHEDULES, found[0], ScheduleState, check) if found else None

    async def pages(self, workspace: str | None = None) -> AsyncIterator[list[ScheduleState]]:
        """All schedules, or one workspace's, in the order of their keys. Inputs may be large: a page ends at 16 MB."""
        ids = ANY_NAME if workspace is None else under(escape(workspace))
        while found := await self._database.find(
            SCHEDULES, {"_id": ids}, sort=[("_id", 1)], limit=PAGE, one_batch=True
        ):
            yield _states(found)
            ids = ids | {"$gt": found[-1]["_id"]}

    async def declared(self) -> list[ScheduleState]:
        """The schedules that come from some worker's code."""
        pages = by_id(self._database, SCHEDULES, {"seen": {"$gte": 0}}, index=None)
        return [state async for page in pages for state in _states(page)]

    async def due(self, until: int, declared: Collection[str], limit: int) -> list[ScheduleState]:
        """The first few of the operators' schedules, and of those with these keys."""
        where = {"due": {"$lte": until}, "$or": [{"seen": {"$exists": False}}, {"_id": {"$in": list(declared)}}]}
        skip = 0
        # Those that cannot be read stay at the front.
        while found := await self._database.find(
            SCHEDULES, where, sort=[("due", 1)], limit=limit, skip=skip, one_batch=True
        ):
            if states := _states(found):
                return states
            skip += len(found)
        return []

    async def add(self, state: ScheduleState) -> bool:
        """Store a new schedule. False if its key is taken."""
        document = {name: value for name, value in to_document(state).items() if value is not None}
        outcome = await self._database.insert(SCHEDULES, [document])
        return not outcome.duplicates and not outcome.refused

    async def change(self, states: Sequence[ScheduleState], revision: str) -> list[ScheduleState]:
        """Store those that nobody has changed since they were read, and return them under their new revision."""
        if not states:
            return []
        matched = await self._database.update(SCHEDULES, [_changing(state, revision) for state in states])
        if matched < len(states):
            where = {"_id": {"$in": [state.key for state in states]}, "revision": revision}
            won = {document["_id"] for document in await self._database.find(SCHEDULES, where, fields=())}
            states = [state for state in states if state.key in won]
        return [replace(state, revision=revision) for state in states]

    async def vouch(self, keys: Collection[str]) -> None:
        """Say that a living worker's code has these schedules."""
        if keys:
            change = {"$max": {"seen": self._database.now_ms()}}
            await self._database.update(SCHEDULES, [Update({"_id": {"$in": list(keys)}}, change)])

    async def remove_all(self, keys: Sequence[str]) -> None:
        await self._database.delete(SCHEDULES, [{"_id": {"$in": list(keys)}}])

    async def remove(self, state: ScheduleState) -> bool:
        """Delete a schedule, unless a worker has vouched for it since it was read."""
        return bool(await self._database.delete(SCHEDULES, [{"_id": state.key, "seen": state.seen}]))


def _states(documents: Sequence[Document]) -> list[ScheduleState]:
    return readable(SCHEDULES, documents, ScheduleState, check)


def _changing(state: ScheduleState, revision: str) -> Update:
    fields = to_document(state) | {"revision": revision}
    del fields["_id"], fields["seen"]
    change: Document = {"$set": {name: value for name, value in fields.items() if value is not None}}
    if absent := {name: "" for name, value in fields.items() if value is None}:
        change["$unset"] = absent
    if state.seen is not None:
        change["$max"] = {"seen": state.seen}
    return Update({"_id": state.key, "revision": state.revision}, change)
