"""Following one collection of any MongoDB deployment, through outages, drops and lost history."""

import json
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from datetime import UTC
from typing import Any, NamedTuple

from bson import Timestamp
from pymongo.asynchronous.change_stream import AsyncChangeStream
from pymongo.errors import InvalidName, OperationFailure

from headrace.flows.row_rules import CAUSE
from headrace.model.bson_json import as_text, plain
from headrace.model.errors import ConfigError
from headrace.model.field_types import types_in
from headrace.model.logs import log
from headrace.model.messages import RowEvent
from headrace.store.connection import OutageRetries, close_client, close_stream, mongo_outage, open_client
from headrace.store.database import Document
from headrace.store.obstacles import Access, describe, is_denied
from headrace.store.worksheets import DELETING, TOLERANT

_EVENTS: dict[str, RowEvent] = {"insert": "created", "update": "updated", "replace": "updated", "delete": "deleted"}
_REMOVALS = ("drop", "rename", "dropDatabase")
# BSON is at most eight times the size of its JSON, so images above this could never fit a message.
_MAX_IMAGES_BYTES = 8_000_000
_MAX_FIELD_BYTES = 30_000
_PAGE_ROWS = 2000
_WAIT_MS = 1000
_NAMESPACE_EXISTS = 48
_HISTORY_LOST = (280, 286)
_FIRST_VERSION_WITH_IMAGES = 17  # The wire version of MongoDB 6.0.


class StreamPosition(NamedTuple):
    """A place in the stream: after a resume token, or with none, at the start of that second."""

    token: str | None
    at_ms: int


@dataclass(frozen=True, slots=True)
class Change:
    """One changed row. Values are plain JSON, and the images leave out `_cause`."""

    row_id: str
    event: RowEvent
    row: Document | None
    before: Document | None
    workspace: Any
    # The row's `_cause`, if this very write gave it a new value.
    cause: Any
    images_bytes: int
    types: Any = None


class Gap(NamedTuple):
    """The changes between these times are no longer in the oplog."""

    from_ms: int
    until_ms: int


class Removal(NamedTuple):
    """The collection went away, with no event for each of its rows."""

    operation: str


class ChangeFeed:
    def __init__(
        self,
        uri: str,
        database: str | None,
        *,
        default_database: str,
        workspace_fields: Mapping[str, str | None],
        enable_images: bool,
    ) -> None:
        """Make a feed, with no I/O yet. With no `database` it follows the URI's, if any, else `default_database`."""
        self._client = open_client(uri, "the source URI", wait_out_outages=True)
        try:
            self.database = database or self._client.get_default_database(default_database).name
            self._database = self._client.get_database(self.database, TOLERANT)
        except InvalidName as error:
            raise ConfigError(f"the source database's name is not valid: {error}") from None
        if self.database in ("admin", "config", "local"):
            raise ConfigError(f"MongoDB's own database `{self.database}` cannot be watched: give --source-database")
        # By collection.
        self.workspace_fields = workspace_fields
        self._enable_images = enable_images
        self.outage = mongo_outage()
        access = Access("the source URI", self.database, "read")
        self._with_retries = OutageRetries(wait_out_outages=True, outage=self.outage, access=access)
        self.hosts = uri.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]

    async def prepare(self, collection: str) -> None:
        """Make sure that the collection's changes can be followed with images, or raise ConfigError with the remedy."""
        hello = await self._with_retries(lambda: self._database.command("hello"), starting=True)
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise ConfigError(
                "the source is a standalone server, which has no change streams: "
                "start mongod with --replSet rs0 and run rs.initiate() once (one member is enough)"
            )
        if hello["maxWireVersion"] < _FIRST_VERSION_WITH_IMAGES:
            raise ConfigError("the source has no pre- and post-images: upgrade it to MongoDB 6.0 or later")
        try:
            await self._with_retries(lambda: self._ensure_images(collection, create=True), starting=True)
        except OperationFailure as error:
            raise ConfigError(f"MongoDB refused the collection `{collection}`: {describe(error)}") from None

    async def follow(
        self, collection: str, start: StreamPosition | None
    ) -> AsyncGenerator[tuple[Change | Gap | Removal | None, StreamPosition], None]:
        """Yield the changes after `start`, each with the position just after it.

        While nothing changes, None comes about every second.
        """
        stream: AsyncChangeStream[Document] | None = None
        position = start

        async def advance() -> tuple[Change | Gap | Removal | None, StreamPosition | None]:
            nonlocal stream
            try:
                if stream is None or not stream.alive:
                    stream = await self._open(collection, position)
                event = await stream.try_next()
                item = event and await self._interpret(collection, event)
            except BaseException as error:
                # Reopening at `position` repeats an event that was read but not handed over.
                broken, stream = stream, None
                await close_stream(broken)
                code = error.code if isinstance(error, OperationFailure) else None
                if code in _HISTORY_LOST and position:
                    oldest = await self._oldest_kept(position)
                    return Gap(position.at_ms, oldest.at_ms), oldest
                if is_denied(error):
                    raise ConfigError(
                        f"the source's user may not watch `{self.database}`: grant it the `read` role on that database"
                    ) from None
                raise
            # After a batch's last event the stream's token may be further on, and would not name that event.
            token = event["_id"] if event else stream.resume_token
            return item or None, _position(token["_data"], event) if token else position

        try:
            while True:
                item, position = await self._with_retries(advance)
                if position:
                    yield item, position
        except OperationFailure as error:
            raise ConfigError(f"MongoDB refused to follow `{collection}`: {describe(error)}") from None
        finally:
            await close_stream(stream)

    async def existing(self, collection: str) -> AsyncGenerator[tuple[list[Change], int], None]:
        """Yield every row as if it had been created, a page at a time, with the source's time before each was read."""
        last: list[Any] = []

        async def page() -> tuple[list[Document], int]:
            hello = await self._database.command("hello")
            # Unlike a filter, an index bound passes from one type of `_id` to the next. One batch is at most 16 MB.
            query: Document = {"find": collection, "sort": {"_id": 1}, "hint": {"_id": 1}, "singleBatch": True}
            query |= {"limit": _PAGE_ROWS, "batchSize": _PAGE_ROWS, "readConcern": {"level": "majority"}}
            if last:
                query |= {"min": {"_id": last[0]}, "filter": {"$expr": {"$ne": ["$_id", {"$literal": last[0]}]}}}
            answer = await self._database.command(query, codec_options=TOLERANT)
            return answer["cursor"]["firstBatch"], round(hello["localTime"].replace(tzinfo=UTC).timestamp() * 1000)

        try:
            while True:
                found, read_at = await self._with_retries(page)
                if not found:
                    return
                last = [found[-1]["_id"]]
                yield [_change(_event(None, each, self.workspace_fields[collection])) for each in found], read_at
        except OperationFailure as error:
            raise ConfigError(f"MongoDB refused to read `{collection}`: {describe(error)}") from None

    async def close(self) -> None:
        await close_client(self._client)

    async def _open(self, collection: str, position: StreamPosition | None) -> AsyncChangeStream[Document]:
        # A stream on the database outlives a drop or rename of the collection. `start_after` outlives the database.
        return await self._database.watch(
            _pipeline(collection, self.workspace_fields[collection]),
            full_document="whenAvailable",
            full_document_before_change="whenAvailable",
            show_expanded_events=True,
            max_await_time_ms=_WAIT_MS,
            start_after={"_data": position.token} if position and position.token else None,
            start_at_operation_time=Timestamp(position.at_ms // 1000, 0) if position and not position.token else None,
        )

    async def _oldest_kept(self, lost: StreamPosition) -> StreamPosition:
        """Find the oplog's oldest position by bisection: reading the oplog takes a privilege that few users have."""
        hello = await self._database.command("hello")
        high = hello["operationTime"].time + 1
        low = min(lost.at_ms // 1000, high)
        while low < high:
            middle = (low + high) // 2
            try:
                async with await self._database.watch(
                    [{"$project": {"_id": 1}}],
                    start_at_operation_time=Timestamp(middle, 0),
                    batch_size=1,
                    max_await_time_ms=1,
                ) as probe:
                    await probe.try_next()
                high = middle
            except OperationFailure as error:
                if error.code not in _HISTORY_LOST:
                    raise
                low = middle + 1
        return StreamPosition(None, low * 1000)

    async def _interpret(self, collection: str, event: Document) -> Change | Removal | None:
        operation = event["operationType"]
        if operation in _EVENTS:
            return _unless_deleting(event)
        if operation == "create" or event.get("to") == {"db": self.database, "coll": collection}:
            try:
                await self._ensure_images(collection, create=False)
            except ConfigError as error:
                log.error("watch_images_off", collection=collection, remedy=str(error))
        return Removal(operation) if operation in _REMOVALS else None

    async def _ensure_images(self, collection: str, *, create: bool) -> None:
        images = {"changeStreamPreAndPostImages": {"enabled": True}}
        verb = "collMod"
        try:
            found = await (await self._database.list_collections(filter={"name": collection})).to_list()
            if found and found[0]["type"] != "collection":
                raise ConfigError(f"`{collection}` is a {found[0]['type']}, which has no change stream of its own")
            if images.items() <= found[0]["options"].items() if found else not create:
                return
            verb = "collMod" if found else "create"
            if self._enable_images:
                await self._database.command({verb: collection, **images, "writeConcern": {"w": "majority"}})
                log.info("watch_images_enabled" if found else "watch_collection_created", collection=collection)
                return
        except OperationFailure as error:
            if error.code == _NAMESPACE_EXISTS:
                return await self._ensure_images(collection, create=False)
            if not is_denied(error):
                raise
        raise ConfigError(
            f"watching `{collection}` takes the `read` role on `{self.database}`, and pre- and post-images, which "
            f"the watcher may not turn on. Have an administrator run: db.getSiblingDB({json.dumps(self.database)})"
            f".runCommand({json.dumps({verb: collection, **images})})"
        )


def _pipeline(collection: str, workspace_field: str | None) -> list[Document]:
    """Make the stream's pipeline. It leaves out images that are too large, so no event reaches the 16 MB limit."""

    def small(expression: object) -> Document:
        return {"$cond": [{"$lte": [{"$bsonSize": {"value": expression}}, _MAX_FIELD_BYTES]}, expression, False]}

    row, before = "$fullDocument", "$fullDocumentBeforeChange"
    size = {"$add": [{"$ifNull": [{"$bsonSize": image}, 0]} for image in (row, before)]}
    fields: Document = {
        **dict.fromkeys(("operationType", "wallTime", "to", "documentKey._id"), 1),
        "size": size,
        "row": {"$cond": [{"$lte": [size, _MAX_IMAGES_BYTES]}, row, None]},
        "before": {"$cond": [{"$lte": [size, _MAX_IMAGES_BYTES]}, before, None]},
        "cause": {"$cond": [{"$eq": [f"{row}.{CAUSE}", f"{before}.{CAUSE}"]}, None, small(f"{row}.{CAUSE}")]},
    }
    fields["last_cause"] = {"$cond": [{"$eq": ["$operationType", "delete"]}, small(f"{before}.{CAUSE}"), None]}
    if workspace_field:
        fields["workspace"] = small({"$ifNull": [f"{row}.{workspace_field}", f"{before}.{workspace_field}"]})
    wanted = [
        {"ns.coll": collection, "operationType": {"$in": [*_EVENTS, "create", "drop", "rename"]}},
        {"to.coll": collection, "operationType": "rename"},
        {"operationType": {"$in": ["dropDatabase", "invalidate"]}},
    ]
    return [{"$match": {"$or": wanted}}, {"$project": fields}]


def change_between(before: Document | None, row: Document | None, workspace_field: str) -> Change | None:
    """What the stream would give for a write with these images. It is for the kit."""
    event, causes = _event(before, row, workspace_field), [(each or {}).get(CAUSE) for each in (before, row)]
    return _unless_deleting(event | {"last_cause": causes[0], "cause": None if causes[0] == causes[1] else causes[1]})


def _event(before: Document | None, row: Document | None, workspace_field: str | None) -> Document:
    workspace: Any = row or before
    for name in (workspace_field or "").split("."):
        workspace = workspace.get(name) if isinstance(workspace, dict) else None
    kind = "insert" if before is None else "delete" if row is None else "update"
    images = {"row": row and dict(row), "before": before and dict(before)}
    return {"operationType": kind, "documentKey": row or before, **images, "workspace": workspace, "size": 1}


def _unless_deleting(event: Document) -> Change | None:
    """A delete that has a cause is two writes in one transaction, and one event."""
    if event["operationType"] == "delete":
        event["cause"] = event["last_cause"] if _is_deleting(event.get("last_cause")) else None
    return None if event["operationType"] == "update" and _is_deleting(event.get("cause")) else _change(event)


def _is_deleting(cause: Any) -> bool:
    return isinstance(cause, list) and any(isinstance(each, str) and each.startswith(DELETING) for each in cause[-1:])


def _change(event: Document) -> Change:
    row, before = event.get("row"), event.get("before")
    for image in (row, before):
        if image:
            image.pop(CAUSE, None)
    return Change(
        row_id=as_text(event["documentKey"]["_id"]),
        event=_EVENTS[event["operationType"]],
        row=plain(row),
        before=plain(before),
        workspace=plain(event.get("workspace")),
        cause=plain(event.get("cause")),
        images_bytes=event["size"],
        types=types_in(row, before),
    )


def _position(token: str, event: Document | None) -> StreamPosition:
    if event and "wallTime" in event:
        return StreamPosition(token, round(event["wallTime"].replace(tzinfo=UTC).timestamp() * 1000))
    # Without an event, only the token tells how far the server has read: a type byte, then the oplog's seconds.
    return StreamPosition(token, int(token[2:10], 16) * 1000)
