"""Schedules. Every change is conditional on the revision that was read, so replicas and operators cannot clash."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from headrace.model.runs import STORED_FORMAT
from headrace.model.schedules import ScheduleState
from headrace.store.database import Database, Document, Update
from headrace.store.schema import from_document, to_document

SCHEDULES = "schedules"
_READABLE = {"v": {"$lte": STORED_FORMAT}}


class ScheduleStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, key: str) -> ScheduleState | None:
        found = await self._database.find(SCHEDULES, {"_id": key})
        return from_document(found[0], ScheduleState) if found else None

    async def all(self, workspace: str | None = None) -> list[ScheduleState]:
        return await self._find({} if workspace is None else {"workspace": workspace}, "_id")

    async def declared(self) -> list[ScheduleState]:
        """Those that come from some worker's code."""
        return await self._find({"seen": {"$gte": 0}}, "seen")

    async def due(self, until: int, declared: Collection[str], limit: int) -> list[ScheduleState]:
        """Of the operators' schedules, and of those with these keys."""
        mine = [{"seen": {"$exists": False}}, {"_id": {"$in": list(declared)}}]
        return await self._find({"due": {"$lte": until}, "$or": mine}, "due", limit)

    async def add(self, state: ScheduleState) -> bool:
        """False if the key is taken."""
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

    async def remove(self, state: ScheduleState) -> bool:
        """Unless a worker has vouched for it since it was read."""
        return bool(await self._database.delete(SCHEDULES, [{"_id": state.key, "seen": state.seen}]))

    async def _find(self, where: Document, order: str, limit: int = 0) -> list[ScheduleState]:
        found = await self._database.find(SCHEDULES, where | _READABLE, sort=[(order, 1)], limit=limit)
        return [from_document(document, ScheduleState) for document in found]


def _changing(state: ScheduleState, revision: str) -> Update:
    fields = to_document(state) | {"revision": revision}
    del fields["_id"], fields["seen"]
    change: Document = {"$set": {name: value for name, value in fields.items() if value is not None}}
    if absent := {name: "" for name, value in fields.items() if value is None}:
        change["$unset"] = absent
    if state.seen is not None:
        change["$max"] = {"seen": state.seen}
    return Update({"_id": state.key, "revision": state.revision}, change)
