"""Durable writes and majority reads, as raw commands: the driver's bulk helpers spend Python on every document.

A duplicate key is safe to read back. The server makes a write that failed wait for its write concern at the
newest operation that it has applied, so the conflicting document is majority-committed when the answer comes.
Reads name the time of the last acknowledged write, which keeps that true on a newly elected primary.
"""

from collections.abc import Sequence
from typing import Any

from bson import Timestamp
from bson.errors import InvalidDocument
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import DocumentTooLarge, OperationFailure

from headrace.model.errors import HeadraceError
from headrace.store.connection import OutageRetries
from headrace.store.database import Document
from headrace.store.obstacles import DUPLICATE_KEY, PERMANENT, describe, request_remedy

# The server takes 100,000 writes a command, but the answer must have room for an error about each.
MAX_WRITES = 20_000
_UNENCODABLE = (InvalidDocument, OverflowError, UnicodeEncodeError)


class Commands:
    def __init__(self, database: AsyncDatabase[Document], retrying: OutageRetries, majority_seconds: int) -> None:
        self._durable = {"w": "majority", "j": True, "wtimeout": majority_seconds * 1000}
        self._database = database
        self._retrying = retrying
        self._written_at = Timestamp(0, 0)
        self._read_concern: Document = {"level": "majority"}

    async def write(
        self, verb: str, collection: str, key: str, items: Sequence[Any], *, ordered: bool
    ) -> tuple[int, list[Document]]:
        """Write a batch, halving it until it can go. Returns the count and the permanent errors."""
        if not items:
            return 0, []
        if len(items) <= MAX_WRITES:
            try:
                answer = await self.commit({verb: collection, "ordered": ordered, key: items})
                return answer["n"], answer.get("writeErrors", [])
            except OperationFailure as error:
                failure = {"code": error.code, "errmsg": (error.details or {}).get("errmsg", "")}
            except _UNENCODABLE as error:
                failure = {"code": 10334 if isinstance(error, DocumentTooLarge) else 22}
            if len(items) == 1:
                return 0, [{"index": 0, **failure}]
        half = len(items) // 2
        count, errors = await self.write(verb, collection, key, items[:half], ordered=ordered)
        if errors and ordered:
            return count, errors
        more, later = await self.write(verb, collection, key, items[half:], ordered=ordered)
        return count + more, errors + [error | {"index": error["index"] + half} for error in later]

    async def commit(self, command: Document, *, starting: bool = False) -> Document:
        async def attempt() -> Document:
            # The driver writes its session into the command, so each attempt gets a copy.
            answer = await self._database.command({**command, "writeConcern": self._durable})
            if unknown := answer.get("writeConcernError"):
                raise OperationFailure("", None, unknown)
            for error in answer.get("writeErrors", ()):
                if error["code"] != DUPLICATE_KEY and error["code"] not in PERMANENT:
                    raise OperationFailure("", None, error)
            return answer

        answer = await self._retrying(attempt, writes=True, starting=starting)
        if (written_at := answer.get("operationTime")) and written_at > self._written_at:
            self._written_at = written_at
            self._read_concern = {"level": "majority", "afterClusterTime": written_at}
        return answer

    async def read(self, collection: str, command: Document) -> list[Document]:
        async def attempt() -> list[Document]:
            request = {**command, "readConcern": self._read_concern}
            return await (await self._database.cursor_command(request)).to_list()

        try:
            return await self._retrying(attempt)
        except OperationFailure as error:
            through = f" through the index `{command['hint']}`" if "hint" in command else ""
            why = describe(error) + request_remedy(error.details or {})
            if "hint provided does not correspond" in str((error.details or {}).get("errmsg")):
                why += ". A worker of this release creates the index when it starts"
            raise HeadraceError(f"MongoDB refused to read `{collection}`{through}: {why}") from None
