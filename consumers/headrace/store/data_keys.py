"""Workspaces' data keys, as stored: wrapped by master keys."""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from headrace.model.runs import STORED_FORMAT
from headrace.store.database import Database, Document, Update, WriteRefused
from headrace.store.decoding import readable
from headrace.store.paging import by_id
from headrace.store.schema import COLLECTIONS, DATA_KEYS, to_document, under


class DataKey(msgspec.Struct, kw_only=True, frozen=True):
    # The scope, a slash and a count, so that processes which race to make a key end up with the same one.
    place: str = msgspec.field(name="_id")
    v: int = STORED_FORMAT
    # The workspace, escaped as in a run's key. It is empty for dead letters whose workspace is not known.
    scope: str
    # Random, so that a key which replaces a destroyed one is not taken for it.
    id: str
    # By the fingerprint of the master key. There are two during a rotation.
    wrapped: dict[str, bytes]


class DataKeys:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._prepared = False

    async def of_scopes(self, scopes: Collection[str]) -> tuple[list[DataKey], set[str]]:
        """Their keys, and the places that are taken. A key that cannot be decoded still has its place."""
        found = await self._database.find(DATA_KEYS, {"$or": [{"_id": under(scope)} for scope in scopes]})
        return _keys(found), {document["_id"] for document in found}

    async def with_ids(self, ids: Collection[str]) -> list[DataKey]:
        return _keys(await self._database.find(DATA_KEYS, {"id": {"$in": list(ids)}}, index="by_id"))

    async def count(self, ids: Collection[str]) -> int:
        return await self._database.count(DATA_KEYS, {"id": {"$in": list(ids)}}, index="by_id")

    async def add(self, keys: Sequence[DataKey]) -> None:
        """Store those whose places are free. A client may be the first to use the database, so it makes the indexes."""
        if not self._prepared:
            await self._database.prepare(COLLECTIONS[DATA_KEYS].indexes)
            self._prepared = True
        if refused := (await self._database.insert(DATA_KEYS, to_document(keys))).refused:
            raise WriteRefused(f"MongoDB refused a data key: {next(iter(refused.values()))}")

    async def all(self) -> list[DataKey]:
        return [key async for page in by_id(self._database, DATA_KEYS, {}) for key in _keys(page)]

    async def rewrap(self, changes: Sequence[tuple[DataKey, Mapping[str, bytes]]]) -> None:
        """Replace the wrappings of those keys that have not changed since they were read."""
        updates = [
            Update(
                {"_id": key.place, "id": key.id} | {f"wrapped.{name}": data for name, data in key.wrapped.items()},
                {"$set": {"wrapped": dict(wrapped)}},
            )
            for key, wrapped in changes
        ]
        await self._database.update(DATA_KEYS, updates)


def _keys(documents: Sequence[Document]) -> list[DataKey]:
    return readable(DATA_KEYS, documents, DataKey)
