"""The collections that flows read and write, in a deployment that need not be Headrace's own."""

import asyncio
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol, TypeVar

import bson
from bson import CodecOptions, DatetimeConversion, ObjectId
from bson.raw_bson import RawBSONDocument
from pymongo import ReadPreference, WriteConcern
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.asynchronous.collection import AsyncCollection
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import (
    DocumentTooLarge,
    DuplicateKeyError,
    ExecutionTimeout,
    InvalidName,
    OperationFailure,
    PyMongoError,
)
from pymongo.read_concern import ReadConcern

from headrace.model.errors import ConfigError, HeadraceError
from headrace.model.payloads import MAX_BYTES
from headrace.model.runs import escape
from headrace.model.settings import Settings
from headrace.store.connection import OutageRetries, close_client, open_client
from headrace.store.database import Document, Filter, Sort, WriteRefused
from headrace.store.obstacles import DUPLICATE_KEY, PERMANENT, Access, describe, explain
from headrace.store.schema import COLLECTIONS, under

T = TypeVar("T")
RECEIPTS = "headrace_receipts"
DEADLINE_SECONDS = 5.0
# It begins the marker of a `_cause` that is written only so that the row's deletion, which follows at once, has one.
DELETING = "#deleting"
# Whatever a row holds must decode: an error would stop its change stream at that row for ever.
TOLERANT: CodecOptions[Document] = CodecOptions(
    unicode_decode_error_handler="replace", datetime_conversion=DatetimeConversion.DATETIME_AUTO
)
_WRITE_CONFLICT, _ILLEGAL_OPERATION = 112, 20
_PAGE_ROWS = 200
_RAW = CodecOptions(document_class=RawBSONDocument)
# Under a collection's own collation, the workspace `acme` could equal `ACME`.
_EXACTLY = {"locale": "simple"}
_REASONS = {
    DUPLICATE_KEY: "another row has that value in a unique index",
    28: "a field on the way to one that is set holds no map",
    121: "the row would break the collection's validator, which must also allow `_cause`",
    263: "a capped or time series collection cannot be written in a transaction",
    _ILLEGAL_OPERATION: "a write needs a transaction, and so a replica set",
}


class QueryFailed(HeadraceError):
    """Another attempt may do better."""


class RowReader(Protocol):
    async def find(self, worksheet: str, where: Filter, limit: int, sort: Sort = ()) -> list[Document]:
        """Raises WriteRefused for rows that come to more than a value may."""


class RowWriter(RowReader, Protocol):
    async def insert(self, worksheet: str, row: Document) -> None: ...

    async def update(self, worksheet: str, where: Filter, fields: Document) -> None: ...

    async def delete(self, worksheet: str, where: Filter) -> None: ...


class RowSource(RowReader, Protocol):
    """The kit has one in memory."""

    async def once(
        self, workspace: str, key: str, write: Callable[[RowWriter], Awaitable[bytes]], lock: str | None = None
    ) -> bytes:
        """Make all of a write or none, and keep what it gives. A repeat of the key is only given that.

        Writes that name one `lock` see each other's rows.
        """

    def pages(self, worksheet: str, where: Filter) -> AsyncGenerator[list[Document], None]:
        """All that match, with no deadline. Raises QueryFailed."""

    async def forget(self, workspace: str) -> None:
        """Remove its receipts."""

    async def close(self) -> None: ...


def too_much() -> WriteRefused:
    return WriteRefused(f"a step may read {MAX_BYTES // 1000} KB of rows; lower `limit`, or keep the rows smaller")


class _Rows:
    def __init__(self, database: AsyncDatabase[Document], session: AsyncClientSession | None = None) -> None:
        self._database = database
        self._session = session

    async def find(self, worksheet: str, where: Filter, limit: int, sort: Sort = ()) -> list[Document]:
        collection: AsyncCollection[Any] = self._database.get_collection(worksheet, _RAW)
        rows, room = [], MAX_BYTES
        async with collection.find(
            where,
            sort=list(sort) or None,
            limit=limit,
            batch_size=limit + 1,
            max_time_ms=round(DEADLINE_SECONDS * 1000),
            collation=_EXACTLY,
            session=self._session,
        ) as cursor:
            async for row in cursor:
                if (room := room - len(row.raw)) < 0:
                    raise too_much()
                rows.append(bson.decode(row.raw, TOLERANT))
        return rows

    async def insert(self, worksheet: str, row: Document) -> None:
        await self._database[worksheet].insert_one(row, session=self._session)

    async def update(self, worksheet: str, where: Filter, fields: Document) -> None:
        await self._database[worksheet].update_one(where, {"$set": fields}, collation=_EXACTLY, session=self._session)

    async def delete(self, worksheet: str, where: Filter) -> None:
        await self._database[worksheet].delete_one(where, collation=_EXACTLY, session=self._session)


class _Conflict(Exception):
    """Another transaction was first."""


class MongoRows:
    """It waits out an outage, as a worker's own database does."""

    def __init__(self, settings: Settings) -> None:
        uri = settings.flows.source_uri or settings.mongo.uri
        setting = "flows.source_uri" if settings.flows.source_uri else "mongo.uri"
        self._client = open_client(uri, setting, wait_out_outages=True)
        try:
            name = settings.mongo.database
            name = self._client.get_default_database(name).name if settings.flows.source_uri else name
        except InvalidName as error:
            raise ConfigError(f"the database in {setting} has no valid name: {error}") from None
        taken = {RECEIPTS, *(COLLECTIONS if name == settings.mongo.database else ())}
        for worksheet in taken.intersection(settings.flows.worksheets):
            raise ConfigError(
                f"flows.worksheets names `{worksheet}`, which Headrace uses in the database `{name}`: "
                "name your own database in flows.source_uri"
            )
        self._database = self._client.get_database(
            name, TOLERANT, ReadPreference.PRIMARY, WriteConcern("majority", j=True), ReadConcern("majority")
        )
        self._access = Access(setting, name)
        self._with_retries = OutageRetries(wait_out_outages=True, access=self._access)
        self._kept = timedelta(days=settings.retention_days)
        self._is_prepared = False

    async def find(self, worksheet: str, where: Filter, limit: int, sort: Sort = ()) -> list[Document]:
        return await self._request(lambda: _Rows(self._database).find(worksheet, where, limit, sort))

    async def once(
        self, workspace: str, key: str, write: Callable[[RowWriter], Awaitable[bytes]], lock: str | None = None
    ) -> bytes:
        if not self._is_prepared:
            await self._request(lambda: self._database[RECEIPTS].create_index("expires", expireAfterSeconds=0))
            self._is_prepared = True
        scope, pause_seconds = escape(workspace), 0.01
        while True:
            with suppress(_Conflict):
                return await self._request(lambda: self._transact(f"{scope}/{key}", write, lock and f"{scope}/{lock}"))
            await asyncio.sleep(random.uniform(0, pause_seconds))
            pause_seconds = min(2 * pause_seconds, 0.5)

    async def pages(self, worksheet: str, where: Filter) -> AsyncGenerator[list[Document], None]:
        try:
            async with self._database[worksheet].find(where, batch_size=_PAGE_ROWS, collation=_EXACTLY) as cursor:
                while page := await cursor.to_list(_PAGE_ROWS):
                    yield page
        except PyMongoError as error:
            raise QueryFailed(f"`{worksheet}` could not be read: {describe(error)}") from None

    async def forget(self, workspace: str) -> None:
        await self._request(lambda: self._database[RECEIPTS].delete_many({"_id": under(escape(workspace))}))

    async def close(self) -> None:
        await close_client(self._client)

    async def _transact(self, id: str, write: Callable[[RowWriter], Awaitable[bytes]], lock: str | None) -> bytes:
        """If the commit's answer is lost, all of this is repeated, and the receipt tells whether it was made."""
        receipts, expires = self._database[RECEIPTS], datetime.now(UTC) + self._kept
        async with self._client.start_session() as session:
            await session.start_transaction(
                ReadConcern("snapshot"), self._database.write_concern, ReadPreference.PRIMARY
            )
            if receipt := await receipts.find_one({"_id": id}, session=session):
                result: bytes = receipt["result"]
            else:
                if lock:
                    taken = {"$set": {"expires": expires, "turn": ObjectId()}}
                    await _first(receipts.update_one({"_id": lock}, taken, upsert=True, session=session))
                result = await write(_Rows(self._database, session))
                await _first(receipts.insert_one({"_id": id, "result": result, "expires": expires}, session=session))
            await session.commit_transaction()
        return result

    async def _request(self, request: Callable[[], Awaitable[T]]) -> T:
        """A refusal that a tenant's own step can bring about is never waited out."""

        async def judged() -> T:
            try:
                return await request()
            except (DocumentTooLarge, bson.InvalidDocument, OverflowError, UnicodeError) as error:
                raise WriteRefused(f"MongoDB cannot take this value ({type(error).__name__})") from None
            except OperationFailure as error:
                if error.has_error_label("UnknownTransactionCommitResult"):
                    raise
                if error.code == _WRITE_CONFLICT or error.has_error_label("TransientTransactionError"):
                    raise _Conflict from None
                if isinstance(error, ExecutionTimeout):
                    raise QueryFailed(f"the query took over {DEADLINE_SECONDS:g} s; it needs an index") from None
                if error.code in _REASONS or error.code in PERMANENT:
                    why = ": ".join(filter(None, (describe(error), _REASONS.get(error.code or 0))))
                    raise WriteRefused(f"MongoDB refused it, with {why}") from None
                if explain(error, self._access).event:
                    raise
                raise QueryFailed(f"MongoDB answered {describe(error)}") from None

        return await self._with_retries(judged)


async def _first(write: Awaitable[object]) -> None:
    try:
        await write
    except DuplicateKeyError:
        raise _Conflict from None
