"""Lock documents and tickets."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from headrace.model.locks import LockState, Ticket
from headrace.model.runs import STORED_FORMAT, unscoped
from headrace.store.database import Database, Document, Update
from headrace.store.decoding import decode, readable
from headrace.store.schema import LOCKS, TICKETS, any_of, grouped, to_document

PAGE = 500
_FEW = 16


class Front(NamedTuple):
    """A lock's oldest tickets, and whether it may have others."""

    tickets: list[Ticket]
    more: bool = False
    # One of them cannot be decoded.
    damaged: bool = False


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
        return decode(LOCKS, found[0], LockState) if found else None

    async def read(self, keys: Collection[str]) -> dict[str, LockState | None]:
        """The stored locks by key, with None for one that cannot be decoded."""
        found = await self._database.find(LOCKS, {"_id": {"$in": list(keys)}})
        stored: dict[str, LockState | None] = {document["_id"]: None for document in found}
        return stored | {state.key: state for state in lock_states(found)}

    async def fronts(self, keys: Collection[str], least: int) -> dict[str, Front]:
        """Read each lock's tickets: all of them, or at least the oldest `least`. Quiet locks share a query."""
        fronts: dict[str, Front] = {}
        left = list(keys)
        while left:
            limit, sort = least + 2 * len(left), [("lock", 1), ("order", 1)]
            found = await self._database.find(TICKETS, {"lock": {"$in": left}}, sort=sort, limit=limit, index="waiting")
            pages = grouped((document["lock"], document) for document in found)
            fronts |= {key: _front(documents) for key, documents in pages.items()}
            if len(found) < limit:
                break
            cut_short = found[-1]["lock"]
            front = fronts.pop(cut_short)
            if len(pages[cut_short]) >= least:
                fronts[cut_short] = front._replace(more=True)
            left = [key for key in left if key >= cut_short and key not in fronts]
        return fronts

    async def fronts_up_to(self, last_orders: Mapping[str, str]) -> dict[str, Front]:
        """Read each lock's tickets as far as that order, in one query. Nothing, if they are more than a few."""
        where = {"$or": [{"lock": key, "order": {"$lte": order}} for key, order in last_orders.items()]}
        limit = _FEW * len(last_orders)
        found = await self._database.find(TICKETS, where, limit=limit, index="waiting")
        pages = grouped((document["lock"], document) for document in found) if len(found) < limit else {}
        return {key: _front(documents)._replace(more=True) for key, documents in pages.items()}

    async def tickets(self, ids: Collection[str]) -> tuple[list[Ticket], set[str]]:
        """Those that exist, and the ids of any that cannot be decoded."""
        found = await self._database.find(TICKETS, {"_id": {"$in": list(ids)}}) if ids else []
        tickets = readable(TICKETS, found, Ticket)
        return tickets, {document["_id"] for document in found} - {ticket.id for ticket in tickets}

    async def oldest(self, key: str, limit: int) -> list[Ticket]:
        return await self._tickets({"lock": key}, "waiting", 1, limit)

    async def impatient(self, keys: Collection[str]) -> list[Ticket]:
        """Each lock's newest tickets that do anything but queue. Few locks have any, so they share a query."""
        modes = {"on_conflict": {"$in": ["latest", "reject", "replace"]}}
        if len(keys) > 1:
            found = await self._database.find(TICKETS, {"lock": any_of(keys), **modes}, limit=PAGE, index="by_mode")
            if len(found) < PAGE:
                return readable(TICKETS, found, Ticket)
        return [ticket for key in keys for ticket in await self._tickets({"lock": key, **modes}, "by_mode", -1, PAGE)]

    async def _tickets(self, where: Document, index: str, direction: int, limit: int) -> list[Ticket]:
        found = await self._database.find(TICKETS, where, sort=[("order", direction)], limit=limit, index=index)
        return readable(TICKETS, found, Ticket)

    async def replace(self, old: LockState | None, new: LockState) -> bool:
        """Replace one lock's document. False if the lock may have changed meanwhile."""
        return not await self.replace_all([(old, new)])

    async def replace_all(self, changes: Iterable[tuple[LockState | None, LockState]]) -> set[str]:
        """Replace locks' documents if their versions are as read, and return the keys of those that may not have been.

        A lock with no holders and no due time is deleted.
        """
        inserts, updates, deletes = [], [], []
        for old, new in changes:
            if old is None:
                inserts.append(to_document(new))
                continue
            where = {"_id": old.key, "version": old.version}
            values = {"version": new.version, "holders": to_document(new.holders)}
            if new.due is not None:
                updates.append(Update(where, {"$set": {**values, "due": new.due}}))
            elif new.holders:
                updates.append(Update(where, {"$set": values, "$unset": {"due": ""}}))
            else:
                deletes.append(old)
        unsure: set[str] = set()
        if inserts:
            unsure.update(inserts[index]["_id"] for index in (await self._database.insert(LOCKS, inserts)).duplicates)
        if updates and await self._database.update(LOCKS, updates) != len(updates):
            unsure.update(each.where["_id"] for each in updates)
        if not await self.delete(deletes):
            unsure.update(each.key for each in deletes)
        return unsure

    async def delete(self, states: Sequence[LockState]) -> bool:
        """Delete the documents that are still as given, and say whether all were. Each version is one lock's own."""
        if not states:
            return True
        where = {"_id": any_of([each.key for each in states]), "version": {"$in": [each.version for each in states]}}
        return await self._database.delete(LOCKS, [where]) == len(states)

    async def postpone(self, keys: Collection[str], version: str, due: int) -> None:
        """Have these locks visited then, and change nothing else about them."""
        updates = []
        for number, key in enumerate(keys):
            blank = {"v": STORED_FORMAT, "version": f"{version}-{number}"}
            updates.append(Update({"_id": key}, {"$set": {"due": due}, "$setOnInsert": blank}, upsert=True))
        await self._database.update(LOCKS, updates)

    async def due(self) -> list[str]:
        where = {"due": {"$lte": self._database.now_ms()}}
        found = await self._database.find(LOCKS, where, fields=(), sort=[("due", 1)], limit=PAGE, index="due")
        return [document["_id"] for document in found]


def lock_states(documents: Sequence[Document]) -> list[LockState]:
    return readable(LOCKS, documents, LockState, lambda state: unscoped(state.key))


def _front(documents: Sequence[Document]) -> Front:
    tickets = readable(TICKETS, documents, Ticket)
    return Front(tickets, damaged=len(tickets) < len(documents))
