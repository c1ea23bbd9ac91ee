"""Looking over locks."""

from headrace.model.locks import LockState
from headrace.model.runs import escape
from headrace.store.database import Database
from headrace.store.schema import ANY_NAME, LOCKS, TICKETS, from_document, under

TICKETS_COUNTED = 10_000


class LockListing:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def page(self, workspace: str | None, after: str, limit: int) -> list[LockState]:
        ids = ANY_NAME if workspace is None else under(escape(workspace))
        ids["$gt"] = max(ids["$gt"], after)
        found = await self._database.find(LOCKS, {"_id": ids}, sort=[("_id", 1)], limit=limit)
        return [from_document(document, LockState) for document in found]

    async def count_tickets(self, key: str) -> int:
        return await self._database.count(TICKETS, {"lock": key}, limit=TICKETS_COUNTED, index="waiting")
