"""Limits and workflow switches. Documents are changed and never deleted, so readers can follow by time."""

from collections.abc import Mapping

from headrace.model.controls import Control
from headrace.model.runs import STORED_FORMAT
from headrace.store.database import Database, Update
from headrace.store.schema import CONTROLS, from_document


class Controls:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def changed_since(self, time_ms: int) -> list[Control]:
        found = await self._database.find(CONTROLS, {"changed": {"$gte": time_ms}}, index="changed")
        return [from_document(document, Control) for document in found]

    async def set(self, changes: Mapping[str, Mapping[str, object]]) -> None:
        """Per control id, the fields to set."""
        stamp = {"changed": self._database.now_ms(), "v": STORED_FORMAT}
        updates = [Update({"_id": key}, {"$set": {**fields, **stamp}}, upsert=True) for key, fields in changes.items()]
        await self._database.update(CONTROLS, updates)
