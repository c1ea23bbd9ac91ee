"""Limits on steps: what the code and operators say of each, and the state of its divisions."""

from collections.abc import Collection, Mapping, Sequence

from headrace.model.runs import STORED_FORMAT, escape
from headrace.model.step_limits import Declared, Division, StoredLimit
from headrace.store.database import Database, Document, Update
from headrace.store.decoding import readable
from headrace.store.schema import DIVISIONS, STEP_LIMITS, any_of, to_document, under

_PAGE = 500


class StepLimits:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def declare(self, limits: Mapping[str, Declared]) -> None:
        updates = [
            Update({"_id": name}, {"$set": {"v": STORED_FORMAT, "declared": to_document(each)}}, upsert=True)
            for name, each in limits.items()
        ]
        if updates:
            await self._database.update(STEP_LIMITS, updates)

    async def all(self) -> list[StoredLimit]:
        found = await self._database.find(STEP_LIMITS, {"_id": {"$gt": ""}}, sort=[("_id", 1)])
        return readable(STEP_LIMITS, found, StoredLimit, lambda limit: limit.terms)

    async def override(self, name: str, values: Mapping[str, str | int | None]) -> None:
        """Set an operator's values, or with None remove them."""
        await self._database.update(STEP_LIMITS, [Update({"_id": name}, _change(dict(values)))])

    async def look_again(self, name: str, version: str, at: int) -> None:
        """Have the queues of a limit that has changed looked at."""
        where = {"_id": under(escape(name)), "queued": True}
        await self._database.update(DIVISIONS, [Update(where, {"$set": {"version": version}, "$min": {"due": at}})])

    async def read(self, ids: Collection[str]) -> dict[str, Document]:
        return {each["_id"]: each for each in await self._database.find(DIVISIONS, {"_id": any_of(ids)})}

    async def replace(self, changes: Sequence[tuple[str, Division]]) -> list[bool]:
        """Store divisions whose stored versions are as given, with "" for none. False where that may have failed."""
        inserts = [new for version, new in changes if not version]
        updates = [
            Update({"_id": new.id, "version": version}, _change(to_document(new)))
            for version, new in changes
            if version
        ]
        unsure: set[str] = set()
        if inserts:
            documents = [{name: v for name, v in to_document(each).items() if v is not None} for each in inserts]
            outcome = await self._database.insert(DIVISIONS, documents)
            unsure.update(inserts[index].id for index in (*outcome.duplicates, *outcome.refused))
        if updates and await self._database.update(DIVISIONS, updates) != len(updates):
            unsure.update(each.where["_id"] for each in updates)
        return [new.id not in unsure for _, new in changes]

    async def due(self, by: int, after: int = -1) -> list[Document]:
        where = {"due": {"$gt": after, "$lte": by}}
        return await self._database.find(DIVISIONS, where, fields=("due",), sort=[("due", 1)], limit=_PAGE, index="due")

    async def divisions(self, name: str, limit: int) -> list[Division]:
        found = await self._database.find(DIVISIONS, {"_id": under(escape(name))}, sort=[("_id", 1)], limit=limit)
        return readable(DIVISIONS, found, Division)


def _change(values: Document) -> Document:
    values.pop("_id", None)
    sets = {name: value for name, value in values.items() if value is not None}
    unsets = {name: "" for name in values if name not in sets}
    return {verb: fields for verb, fields in (("$set", sets), ("$unset", unsets)) if fields}
