"""A change stream of the documents in which a given field gets set."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from pymongo.asynchronous.change_stream import AsyncChangeStream
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import PyMongoError

from headrace.model.errors import ConfigError, Unavailable
from headrace.store.connection import OutageRetries, close_stream
from headrace.store.database import Document
from headrace.store.obstacles import describe

_WATCH_WAIT_MS = 5000
# MongoDB may record a combined update as a replacement.
_IMAGES = {"insert": "fullDocument", "replace": "fullDocument", "update": "updateDescription.updatedFields"}


@asynccontextmanager
async def open_marks(
    database: AsyncDatabase[Document], retrying: OutageRetries, marks: Mapping[str, str]
) -> AsyncIterator[AsyncIterator[tuple[str, str]]]:
    marked = [
        {"ns.coll": collection, "operationType": operation, f"{image}.{name}": {"$exists": True}}
        for collection, name in marks.items()
        for operation, image in _IMAGES.items()
    ]
    pipeline: list[Document] = [
        {"$match": {"ns.coll": {"$in": list(marks)}}},
        {"$match": {"$or": marked}},
        {"$project": {"ns.coll": 1, "documentKey._id": 1, "operationType": 1}},
    ]
    try:
        stream = await retrying(lambda: database.watch(pipeline, max_await_time_ms=_WATCH_WAIT_MS))
    except (ConfigError, PyMongoError) as error:
        # Callers poll instead, which needs no right to a change stream, and tells them of any other refusal.
        raise Unavailable(f"MongoDB refused a change stream: {type(error).__name__}") from None
    try:
        yield _Marks(stream)
    finally:
        await close_stream(stream)


class _Marks:
    def __init__(self, stream: AsyncChangeStream[Document]) -> None:
        self._stream = stream

    def __aiter__(self) -> "_Marks":
        return self

    async def __anext__(self) -> tuple[str, str]:
        try:
            while self._stream.alive:
                async with asyncio.timeout(_WATCH_WAIT_MS / 1000 * 3):
                    change = await self._stream.try_next()
                if change and "documentKey" in change:
                    return change["ns"]["coll"], change["documentKey"]["_id"]
        except (PyMongoError, OSError) as error:
            raise Unavailable(f"MongoDB's change stream broke: {describe(error)}") from None
        raise Unavailable("MongoDB ended the change stream")
