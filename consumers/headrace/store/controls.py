"""Limits and workflow switches. Only an erasure deletes any, so readers can follow them by time."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence

from headrace.model.controls import Control, Declaration, limits_id, workflow_id
from headrace.model.durations import parse_rate
from headrace.model.runs import STORED_FORMAT, unescape
from headrace.store.database import Database, Document, Update
from headrace.store.decoding import readable
from headrace.store.names import holds
from headrace.store.paging import by_id
from headrace.store.schema import CONTROLS, to_document, under

_DECLARED = (*Declaration.__struct_fields__, "declared", "by", "history", "has_held", "has_held_default")


class Controls:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def changed_since(self, time_ms: int) -> list[Control]:
        """The controls that have changed since that time. With 0, all of them."""
        where, index = ({"changed": {"$gte": time_ms}}, "changed") if time_ms else ({}, "_id_")
        return [each async for page in by_id(self._database, CONTROLS, where, index=index) for each in _controls(page)]

    async def get(self, ids: Collection[str]) -> list[Control]:
        return _controls(await self._database.find(CONTROLS, {"_id": {"$in": list(ids)}}))

    async def of_kind(self, kind: str) -> list[Control]:
        pages = by_id(self._database, CONTROLS, {"_id": under(kind)})
        return [each async for page in pages for each in _controls(page)]

    async def set(self, changes: Mapping[str, Mapping[str, object]]) -> None:
        """Set fields of controls, by id, creating those that do not exist."""
        updates = [Update({"_id": key}, self._setting(fields), upsert=True) for key, fields in changes.items()]
        await self._database.update(CONTROLS, updates)

    async def declare(self, controls: Sequence[Control], revision: str) -> bool:
        """Store the fields that workers declare, and no operator's switch. False if one changed since it was read."""
        updates = [
            Update(
                {"_id": control.id, "revision": control.revision, "v": {"$lte": STORED_FORMAT}},
                self._setting(
                    {name: to_document(getattr(control, name)) for name in _DECLARED} | {"revision": revision}
                ),
                upsert=True,
            )
            for control in controls
        ]
        return await self._database.update(CONTROLS, updates) == len(updates)

    async def switched(self, workflow: str, switch: Document, limit: int) -> list[str]:
        """The first workspaces whose own switches for this workflow match."""
        where = {"_id": under(workflow_id(workflow)), **switch}
        found = await self._database.find(CONTROLS, where, fields=(), sort=[("_id", 1)], limit=limit, index="_id_")
        return sorted(unescape(each["_id"].rpartition("/")[2]) for each in found)

    async def set_switched(self, workflow: str, switch: Document, fields: Mapping[str, object]) -> None:
        """Set fields in every workspace whose own switches for this workflow match."""
        where = {"_id": under(workflow_id(workflow)), "v": {"$lte": STORED_FORMAT}, **switch}
        await self._database.update(CONTROLS, [Update(where, self._setting(fields), index="_id_")])

    async def limited_workspaces(self, after: str, limit: int, search: str | None = None) -> list[str]:
        """The first workspaces, by name, that have had limits of their own."""
        return await self._names(limits_id(""), None, after, limit, search)

    async def workflows(self, workspace: str | None, after: str, limit: int, search: str | None = None) -> list[str]:
        """The first workflows, by name, with a control that holds in this workspace, or with None in any."""
        return await self._names(workflow_id(""), workspace, after, limit, search)

    async def _names(self, prefix: str, workspace: str | None, after: str, limit: int, search: str | None) -> list[str]:
        """The first names among ids with this prefix. Escaping changes their order, so every such id is read."""
        first: list[str] = []
        async for page in by_id(self._database, CONTROLS, {"_id": under(prefix.removesuffix("/"))}, fields=()):
            scopes = ([*map(unescape, each["_id"].split("/")[1:])] for each in page)
            names = {name for name, *own in scopes if name > after and (workspace is None or own in ([], [workspace]))}
            first = heapq.nsmallest(limit, {name for name in names if holds(name, search)}.union(first))
        return first

    def _setting(self, fields: Mapping[str, object]) -> Document:
        return {"$set": {**fields, "changed": self._database.now_ms(), "v": STORED_FORMAT}}


def _controls(documents: Iterable[Document]) -> list[Control]:
    controls = readable(CONTROLS, documents, Control, _check)
    return [each.under(each.declared) if each.declared else each for each in controls]


def _check(control: Control) -> None:
    for each in (control, control.declared or control):
        for rate in filter(None, (each.soft, each.hard, each.rate)):
            parse_rate(rate)
