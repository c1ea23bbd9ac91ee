"""The row steps: each is confined to its run's workspace, and each write takes effect once."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cached_property, partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import msgspec
from bson import Binary, Int64, ObjectId

from headrace.flows import limits, row_filters
from headrace.flows.row_rules import CAUSE, order_of, workspace_faults
from headrace.flows.row_values import added, from_bson, id_forms, to_bson
from headrace.flows.schema import ROW_KINDS
from headrace.flows.values import CODEC
from headrace.model.encrypted import KeyMissing, is_encrypted
from headrace.model.errors import BadInput, ConfigError, Fatal
from headrace.model.payloads import types_of
from headrace.model.runs import escape
from headrace.model.settings import FlowWorksheet, Settings
from headrace.sdk.steps import current_step
from headrace.store.database import Database, Document, WriteRefused
from headrace.store.worksheets import DELETING, MongoRows, RowReader, RowSource, RowWriter, too_much

if TYPE_CHECKING:
    from headrace.encryption.keyring import Keyring

Options = Mapping[str, Any]
_USUAL_LIMIT = 100
# So that one workspace cannot take all of a worker's connections.
_AT_ONCE = 8
_FORGET_SECONDS = 10
_TYPES = {"text": str, "object_id": ObjectId, "integer": int, "uuid": Binary}


class RowSteps:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        # The kit puts its own here.
        self.source: RowSource | None = MongoRows(settings) if settings.flows.worksheets else None
        self._room: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def actions(self) -> dict[str, Callable[..., Awaitable[Any]]]:
        return {kind: partial(self.take, kind) for kind in ROW_KINDS}

    async def take(self, kind: str, options: Options, written: Options) -> Any:
        """`written` is the options as the document has them, with no value filled in."""
        name, workspace = options["worksheet"], current_step().workspace
        if self.source is None or (listed := self._settings.flows.worksheets.get(name)) is None:
            raise Fatal(f"{kind}: this worker's flows.worksheets does not list `{name}`")
        sheet = _Worksheet(name, listed, workspace)
        try:
            for _, fault in workspace_faults(kind, written, listed.workspace_field):
                raise ValueError(fault)
            async with self._room.setdefault(workspace, asyncio.Semaphore(_AT_ONCE)):
                if kind == "get_row":
                    return _shown(await sheet.get(self.source, options["id"]))
                if kind == "find_rows":
                    return list(map(_shown, await sheet.find(self.source, options, written)))
                return await self._write(self.source, kind, sheet, options)
        except (ValueError, WriteRefused) as error:
            raise Fatal(f"{kind} of {name}: {error.message if isinstance(error, BadInput) else error}") from None

    async def having(self, workspace: str, name: str, fields: Sequence[str]) -> AsyncGenerator[list[Document], None]:
        """Pages of the workspace's rows that have any of these fields, as they are stored."""
        if self.source is None or (listed := self._settings.flows.worksheets.get(name)) is None:
            raise ConfigError(f"this worker's flows.worksheets does not list `{name}`")
        some = {"$or": [{"$nor": [row_filters.equal(each, None)]} for each in fields]}
        where = {"$and": [row_filters.within(workspace, listed.workspace_field), some]}
        async with aclosing(self.source.pages(name, where)) as pages:
            async for page in pages:
                yield [{field: value for field, value in row.items() if field != CAUSE} for row in page]

    async def forget(self, workspace: str) -> None:
        """Remove an erased workspace's receipts. In an outage of the source, the next sweep does."""
        if self.source is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FORGET_SECONDS):
                    await self.source.forget(workspace)

    async def close(self) -> None:
        if self.source is not None:
            await self.source.close()

    async def _write(self, source: RowSource, kind: str, sheet: "_Worksheet", options: Options) -> Any:
        """The receipt keeps the row as this write left it, since it may have changed again by the time of a repeat."""
        step, keyring = current_step(), self._keyring
        scope = escape(step.workspace)
        encrypt = (await keyring.encrypters([scope]))[scope] if keyring else bytes
        change = {"create_row": sheet.create, "update_row": sheet.update, "upsert_row": sheet.upsert}

        async def write(rows: RowWriter) -> bytes:
            data = CODEC.encode(_shown(await change.get(kind, sheet.delete)(rows, options)))
            if len(data) > limits.VALUE_BYTES:
                raise too_much()
            return encrypt(msgspec.json.encode((msgspec.Raw(data), types_of(data))))

        # Two upserts that find no row would each create one. Equal values can be written in many ways, fields cannot.
        lock = _digest(sheet.name, *sorted(options["where"])) if kind == "upsert_row" else None
        kept: bytes | None = await source.once(step.workspace, step.idempotency_key, write, lock)
        if is_encrypted(kept):
            kept = (await keyring.decrypt([kept or b""]))[0] if keyring else None
        if kept is None:
            raise KeyMissing("The receipt of this write, which was made,")
        return CODEC.decode(*msgspec.json.decode(kept, type=tuple[msgspec.Raw, str]))

    @cached_property
    def _keyring(self) -> "Keyring | None":
        if not (keys := self._settings.encryption.keys):
            return None
        from headrace.encryption.ciphers import MasterKeys
        from headrace.encryption.keyring import Keyring

        return Keyring(self._database, MasterKeys(keys), client=False)


class _Worksheet:
    """One workspace's rows of one collection. Its methods raise ValueError."""

    def __init__(self, name: str, listed: FlowWorksheet, workspace: str) -> None:
        self.name = name
        self._listed = listed
        self._workspace = workspace
        self._own = row_filters.within(workspace, listed.workspace_field)

    async def get(self, rows: RowReader, id: Any) -> Document | None:
        why = "one row has this id as text and another as a number or an ObjectId"
        return await self._only(rows, [row_filters.with_id(id)], why)

    async def find(self, rows: RowReader, options: Options, written: Options) -> list[Document]:
        where = row_filters.matching(written.get("where", {}), options.get("where", {}))
        limit = options.get("limit", _USUAL_LIMIT)
        return await rows.find(self.name, {"$and": [self._own, *where]}, limit, order_of(options))

    async def create(self, rows: RowWriter, options: Options) -> Document:
        fields = {self._listed.workspace_field: await self._owner(rows)}
        fields |= _values(options, "where") | _changes(options, {}) | {CAUSE: current_step().cause}
        row: Document = {} if self._listed.workspace_field.startswith("_id.") else {"_id": ObjectId()}
        for name, value in fields.items():
            *parents, leaf = name.split(".")
            holder = row
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[leaf] = value
        await rows.insert(self.name, row)
        return await self._again(rows, row)

    async def update(self, rows: RowWriter, options: Options) -> Document:
        if (row := await self.get(rows, options["id"])) is None:
            raise ValueError("the workspace has no row with this id")
        return await self._change(rows, row, options)

    async def upsert(self, rows: RowWriter, options: Options) -> Document:
        if empty := [name for name, value in options["where"].items() if value is None]:
            raise ValueError(f"where.{empty[0]} is null, which would match any row that lacks the field")
        where = [row_filters.equal(*each) for each in options["where"].items()]
        row = await self._only(rows, where, "`where` matches more than one row")
        return await (self.create(rows, options) if row is None else self._change(rows, row, options))

    async def delete(self, rows: RowWriter, options: Options) -> Document | None:
        if (row := await self.get(rows, options["id"])) is not None:
            # A delete has no new values, so the row's last image must hold its cause.
            *chain, marker = current_step().cause
            await rows.update(self.name, self._just(row), {CAUSE: [*chain, DELETING + marker]})
            await rows.delete(self.name, self._just(row))
        return row

    async def _only(self, rows: RowReader, where: list[Document], if_several: str) -> Document | None:
        if len(found := await rows.find(self.name, {"$and": [self._own, *where]}, 2)) > 1:
            raise ValueError(if_several)
        return found[0] if found else None

    async def _change(self, rows: RowWriter, row: Document, options: Options) -> Document:
        if not (fields := _changes(options, row)):
            return row
        await rows.update(self.name, self._just(row), fields | {CAUSE: current_step().cause})
        return await self._again(rows, row)

    async def _again(self, rows: RowReader, row: Document) -> Document:
        return (await rows.find(self.name, self._just(row), 1))[0]

    def _just(self, row: Document) -> Document:
        """The workspace may be part of a shard key."""
        field = self._listed.workspace_field
        return {field: {"$eq": _at(row, field)}, "_id": {"$eq": row["_id"]}}

    async def _owner(self, rows: RowReader) -> Any:
        """The workspace, in the type that is set, or else that its rows have, or else that the collection's have."""
        forms, field = id_forms(self._workspace), self._listed.workspace_field
        if named := self._listed.workspace_type:
            if not isinstance(form := forms[0 if named == "text" else -1], _TYPES[named]):
                raise ValueError(f"the workspace's name is not of the type {named}, which `{field}` has")
            return form
        if len(forms) > 1:
            for row in await rows.find(self.name, self._own, 1) or await rows.find(self.name, {}, 1):
                if isinstance(other := _at(row, field), type(forms[1])):
                    return Int64(forms[1]) if type(other) is Int64 else forms[1]
        return forms[0]


def _at(row: Any, field: str) -> Any:
    for name in field.split("."):
        if isinstance(row, list) and name.isascii() and name.isdigit():
            row = row[int(name)] if int(name) < len(row) else None
        else:
            row = row.get(name) if isinstance(row, dict) else None
    return row


def _values(options: Options, key: str, convert: Callable[[str, Any], Any] | None = None) -> Document:
    values = {}
    for name, value in options.get(key, {}).items():
        try:
            values[name] = convert(name, value) if convert else to_bson(value)
        except ValueError as error:
            raise ValueError(f"{key}.{name}: {error}") from None
    return values


def _changes(options: Options, row: Document) -> Document:
    """The transaction fails if the row has changed since it was read, so a sum loses nothing."""
    return _values(options, "set") | _values(options, "add", lambda name, amount: added(_at(row, name), amount))


def _shown(row: Document | None) -> Any:
    return None if row is None else {name: from_bson(value) for name, value in row.items() if name != CAUSE}


def _digest(*parts: str) -> str:
    return "upsert-" + blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()
