"""Lock documents and tickets."""

from collections.abc import Collection, Sequence

from headrace.model.locks import LockState, Ticket
from headrace.store.database import Database, Document, Update
from headrace.store.schema import LOCKS, TICKETS, from_document, to_document

PAGE = 500


class Locks:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def join(self, tickets: Sequence[Ticket]) -> None:
        if tickets:
            await self._database.insert(TICKETS, to_document(tickets))

    async def leave(self, ticket_ids: Collection[str]) -> None:
        if ticket_ids:
            await self._database.delete(TICKETS, [{"_id": {"$in": list(ticket_ids)}}])

    async def get(self, key: str) -> LockState | None:
        found = await self._database.find(LOCKS, {"_id": key})
        return from_document(found[0], LockState) if found else None

    async def tickets(self, ids: Collection[str]) -> list[Ticket]:
        return await self._tickets({"_id": {"$in": list(ids)}}, None, 1, 0) if ids else []

    async def oldest(self, key: str, limit: int) -> list[Ticket]:
        return await self._tickets({"lock": key}, "waiting", 1, limit)

    async def impatient(self, key: str) -> list[Ticket]:
        """The newest tickets that do anything but queue."""
        where = {"lock": key, "on_conflict": {"$in": ["latest", "reject", "replace"]}}
        return await self._tickets(where, "by_mode", -1, PAGE)

    async def _tickets(self, where: Document, index: str | None, direction: int, limit: int) -> list[Ticket]:
        found = await self._database.find(TICKETS, where, sort=[("order", direction)], limit=limit, index=index)
        return [from_document(document, Ticket) for document in found]

    async def replace(self, old: LockState | None, new: LockState) -> bool:
        """False if the lock may have changed meanwhile. A lock with nothing to remember is deleted."""
        if old is None:
            return not (await self._database.insert(LOCKS, [to_document(new)])).duplicates
        where = {"_id": old.key, "version": old.version}
        if not new.holders and new.due is None:
            return bool(await self._database.delete(LOCKS, [where]))
        values = {"version": new.version, "holders": to_document(new.holders)}
        change = {"$set": values, "$unset": {"due": ""}} if new.due is None else {"$set": {**values, "due": new.due}}
        return bool(await self._database.update(LOCKS, [Update(where, change)]))

    async def due(self) -> list[str]:
        where = {"due": {"$lte": self._database.now_ms()}}
        found = await self._database.find(LOCKS, where, fields=(), sort=[("due", 1)], limit=PAGE, index="due")
        return [document["_id"] for document in found]
