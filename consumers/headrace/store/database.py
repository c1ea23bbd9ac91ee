"""The few MongoDB operations that the store is written in. The test kit implements them in memory.

Writes are majority and journaled, and reads are majority reads from the primary. A worker's database
waits out outages: it repeats an operation unchanged until it is acknowledged, so a repeated write may find its own
first try (a duplicate key, or a count that falls short) and callers read back to tell. A client's database
raises Unavailable after a few seconds instead, or ConfigError if a setting or a right is wrong.

Filters use equality (None matches a missing field), dotted paths, $in, $nin, $ne, $lt, $lte, $gt, $gte,
$exists, $or and $and. Changes use $set, $unset, $inc, $max, $min, $rename and $setOnInsert.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from headrace.model.errors import HeadraceError

Document = dict[str, Any]
Filter = Mapping[str, Any]
Sort = Sequence[tuple[str, int]]


class Index(NamedTuple):
    collection: str
    name: str
    keys: tuple[str, ...]
    # Only documents that have this field are indexed.
    only_with: str | None = None


class Update(NamedTuple):
    """Changes every document that matches. Each document changes atomically, the set of them does not."""

    where: Filter
    change: Mapping[str, Any]
    upsert: bool = False
    index: str | None = None  # type: ignore[assignment]


class Probe(NamedTuple):
    """A test for any document that matches. It cannot name an index, so only one should fit its filter."""

    collection: str
    where: Filter


@dataclass(slots=True)
class Inserted:
    """The positions that were not inserted: the id exists, or the server will never take the document."""

    duplicates: list[int] = field(default_factory=list)
    refused: dict[int, str] = field(default_factory=dict)


class WriteRefused(HeadraceError):
    """The server answered, and repeating the update would not help (a validator, a size limit)."""


def is_missing_index(error: HeadraceError) -> bool:
    """If so, no worker that could store what the index is for has started yet."""
    return "index is missing" in str(error)


class Database(Protocol):
    def now_ms(self) -> int:
        """The server's clock, as of the last `sync_clock` plus the monotonic time since."""

    async def sync_clock(self) -> None: ...

    async def prepare(self, indexes: Sequence[Index]) -> None:
        """Create missing indexes. Raises ConfigError for a deployment that cannot be durable, or may not be used."""

    async def insert(self, collection: str, documents: Sequence[Document], *, ordered: bool = False) -> Inserted:
        """Try every document. If `ordered`, none is stored before all earlier ones have their outcome."""

    async def update(self, collection: str, updates: Sequence[Update]) -> int:
        """Apply the updates in order, in one round trip; returns how many documents matched or were upserted."""

    async def delete(self, collection: str, filters: Sequence[Filter]) -> int: ...

    async def find(
        self,
        collection: str,
        where: Filter,
        *,
        fields: Sequence[str] | None = None,
        sort: Sort | None = None,
        limit: int = 0,
        index: str | None = None,
        skip: int = 0,
        one_batch: bool = False,
        spare: str | None = None,
    ) -> list[Document]:
        """Read the documents that match.

        `fields` are top-level names; `_id` always comes too. `index` names the index to use.
        With `one_batch` the answer stops at 16 MB, so a short one does not mean that nothing more matches.
        `spare` names one of `fields`. If that holds over SMALL_BYTES of bytes, their count comes in their place.
        """

    async def distinct(
        self, collection: str, name: str, where: Filter, *, limit: int, after: str = "", index: str | None = None
    ) -> list[str]:
        """The first `limit` texts of a top-level field that sort after `after`, in order. A short page is the last."""

    async def count(self, collection: str, where: Filter, *, limit: int = 0, index: str | None = None) -> int: ...

    async def any_match(self, probes: Mapping[str, Probe]) -> set[str]:
        """The names of the probes that match a document, in one round trip."""

    def watch(self, marks: Mapping[str, str]) -> AbstractAsyncContextManager[AsyncIterator[tuple[str, str]]]:
        """One change stream, open on entry, for a `{collection: field}` mapping.

        It yields (collection, _id) whenever an insert or update sets that top-level field, and raises
        Unavailable when it breaks: changes may then have been missed.
        """

    async def close(self) -> None: ...
