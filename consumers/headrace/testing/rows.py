"""The kit's worksheets: rows in memory, whose changes become row events as `headrace watch` would make them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

import bson
from bson import ObjectId

from headrace.flows.row_rules import CAUSE
from headrace.flows.row_values import from_bson, to_bson
from headrace.flows.values import as_value
from headrace.model.errors import ConfigError, Refused
from headrace.model.payloads import MAX_BYTES
from headrace.model.records import Outgoing
from headrace.model.settings import FlowWorksheet
from headrace.store.change_feed import StreamPosition, change_between
from headrace.store.database import Document, Filter, Sort, WriteRefused
from headrace.store.worksheets import TOLERANT, RowWriter, too_much
from headrace.testing.documents import Key
from headrace.testing.row_matching import key, matches, sort_key
from headrace.watcher.events import RowEvents

_Collections = dict[str, dict[Key, Document]]


class _Transaction:
    """Rows are replaced and never changed, so that `changes` keeps their images."""

    def __init__(self, collections: _Collections) -> None:
        self._collections = collections
        self.changes: list[tuple[str, Document | None, Document | None]] = []

    async def find(self, worksheet: str, where: Filter, limit: int, sort: Sort = ()) -> list[Document]:
        found = self._matching(worksheet, where)
        for name, direction in reversed(sort):
            found.sort(key=partial(sort_key, name, direction), reverse=direction < 0)
        if sum(len(bson.encode(row)) for row in found[:limit]) > MAX_BYTES:
            raise too_much()
        return found[:limit]

    async def insert(self, worksheet: str, row: Document) -> None:
        if key(row.setdefault("_id", ObjectId())) in self._collections[worksheet]:
            raise WriteRefused("another row has that `_id`")
        self._put(worksheet, None, _copy(row))

    async def update(self, worksheet: str, where: Filter, fields: Document) -> None:
        for before in self._matching(worksheet, where)[:1]:
            row = _copy(before)
            for name, value in fields.items():
                _set(row, name, value)
            self._put(worksheet, before, _copy(row))

    async def delete(self, worksheet: str, where: Filter) -> None:
        for before in self._matching(worksheet, where)[:1]:
            self._put(worksheet, before, None)

    def undo(self) -> None:
        for worksheet, before, row in self.changes[::-1]:
            self._put(worksheet, row, before)

    def _matching(self, worksheet: str, where: Filter) -> list[Document]:
        return [row for row in self._collections[worksheet].values() if matches(row, where)]

    def _put(self, worksheet: str, before: Document | None, row: Document | None) -> None:
        if row is not None:
            self._collections[worksheet][key(row["_id"])] = row
        elif before is not None:
            del self._collections[worksheet][key(before["_id"])]
        self.changes.append((worksheet, before, row))


class MemoryRows:
    """A `RowSource`. Transactions take turns."""

    def __init__(
        self,
        worksheets: Mapping[str, FlowWorksheet],
        send: Callable[[list[Outgoing]], Awaitable[object]],
        now: Callable[[], int],
    ) -> None:
        self.worksheets = worksheets
        self.collections: _Collections = defaultdict(dict)
        self._send = send
        self._now = now
        self._receipts: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._turn = asyncio.Lock()
        self._events = 0

    async def find(self, worksheet: str, where: Filter, limit: int, sort: Sort = ()) -> list[Document]:
        return await _Transaction(self.collections).find(worksheet, where, limit, sort)

    async def once(
        self, workspace: str, key: str, write: Callable[[RowWriter], Awaitable[bytes]], lock: str | None = None
    ) -> bytes:
        receipts = self._receipts[workspace]

        async def unless_made(rows: RowWriter) -> None:
            if key not in receipts:
                receipts[key] = await write(rows)

        # A step that is cancelled must not lose the events of what it has written.
        await asyncio.shield(self.transact(unless_made))
        return receipts[key]

    async def transact(self, write: Callable[[RowWriter], Awaitable[None]]) -> None:
        async with self._turn:
            rows = _Transaction(self.collections)
            try:
                await write(rows)
            except BaseException:
                rows.undo()
                raise
            await self._send([record for each in rows.changes if (record := self._record(*each))])

    async def pages(self, worksheet: str, where: Filter) -> AsyncGenerator[list[Document], None]:
        yield [row for row in self.collections[worksheet].values() if matches(row, where)]

    async def forget(self, workspace: str) -> None:
        self._receipts.pop(workspace, None)

    async def close(self) -> None:
        """Rows outlast a deploy."""

    def _record(self, worksheet: str, before: Document | None, row: Document | None) -> Outgoing | None:
        field = self.worksheets[worksheet].workspace_field
        if row == before or (change := change_between(before, row, field)) is None:
            return None
        self._events += 1
        return RowEvents(worksheet, field).record(change, StreamPosition(f"82{self._events:016x}", self._now()))


class KitRows:
    """One worksheet, with the rows of every workspace. Each change here sends its row event, as a flow's does."""

    def __init__(self, source: MemoryRows, worksheet: str, call: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        if worksheet not in source.worksheets:
            example = {"worksheets": {worksheet: {"workspace_field": "tenant"}}}
            raise ConfigError(f"the kit has no worksheet {worksheet}; make it with Kit(app, flows={example})")
        self._source = source
        self._name = worksheet
        self._rows = source.collections[worksheet]
        self._call = call

    def insert(self, row: Mapping[str, Any]) -> Any:
        """Give the row's `_id`, which is a new ObjectId unless it has one."""
        stored = {"_id": ObjectId()} | _stored(row)
        self._write(lambda rows: rows.insert(self._name, stored))
        return from_bson(stored["_id"])

    def update(self, id: Any, fields: Mapping[str, Any]) -> None:
        """Set fields, which may be dotted paths."""
        where = self._just(id)
        self._write(lambda rows: rows.update(self._name, where, _stored(fields)))

    def delete(self, id: Any) -> None:
        where = self._just(id)
        self._write(lambda rows: rows.delete(self._name, where))

    def get(self, id: Any) -> dict[str, Any] | None:
        """The row as a flow would see it."""
        row = self._rows.get(key(_stored(id)))
        return None if row is None else {name: from_bson(value) for name, value in row.items() if name != CAUSE}

    def all(self) -> list[dict[str, Any]]:
        return [self.get(row["_id"]) or {} for row in self._rows.values()]

    def _just(self, id: Any) -> Filter:
        if self.get(id) is None:
            raise Refused(f"{self._name} has no row whose _id is {id!r}")
        return {"_id": {"$eq": _stored(id)}}

    def _write(self, write: Callable[[RowWriter], Awaitable[None]]) -> None:
        self._call(self._source.transact(write))


def _stored(value: Any) -> Any:
    return to_bson(as_value(value))


def _copy(row: Document) -> Document:
    return bson.decode(bson.encode(row), TOLERANT)


def _set(holder: Any, name: str, value: Any) -> None:
    part, _, rest = name.partition(".")
    place: Any = int(part) if isinstance(holder, list) and part.isdigit() else part
    if type(place) is int:
        holder += [None] * (place - len(holder)) + [{}] * (place >= len(holder))
    elif not isinstance(holder, dict):
        raise WriteRefused("PathNotViable (code 28): a field on the way to one that is set holds no map")
    if not rest:
        holder[place] = value
    else:
        _set(holder[place] if type(place) is int else holder.setdefault(place, {}), rest, value)
