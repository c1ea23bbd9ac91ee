"""Runs' logs of chunks and checkpoints. As in the journal, a page's id fences off an owner that has been replaced.

An owner has one page of a run in flight, so a reader that sees a page can see all before it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from headrace.model.errors import HeadraceError
from headrace.model.streams import LogPage, Reset
from headrace.store.database import Database, Document, Update
from headrace.store.journal import Appended, page_id
from headrace.store.schema import STREAMS, to_document, under

# The few pages that say more than chunks are indexed by marks. These two are followed by a stream's name.
_OPENS, _ENDS = "opens ", "ends "
_ANY_OPENS, _STATES, _SAVED = "opens", "states", "saved"
_FOR_READERS = ("epoch", "chunks", "resets", "closes")
_NAMES_LISTED = 1000
_TRIMMED_AT_ONCE = 2000

Place = tuple[str, int]


class StreamLogs:
    def __init__(self, database: Database) -> None:
        self._database = database

    # For owners

    async def append(self, pages: Sequence[tuple[str, LogPage]]) -> Appended:
        documents = [_document(key, page) for key, page in pages]
        outcome = await self._database.insert(STREAMS, documents)
        if not outcome.duplicates:
            return Appended(set(), outcome.refused)
        ids = [documents[index]["_id"] for index in outcome.duplicates]
        found = await self._database.find(STREAMS, {"_id": {"$in": ids}}, fields=("epoch",))
        epochs = {document["_id"]: document["epoch"] for document in found}
        fenced = {i for i in outcome.duplicates if epochs.get(documents[i]["_id"]) != documents[i]["epoch"]}
        return Appended(fenced, outcome.refused)

    async def last(self, key: str) -> LogPage | None:
        """Without its contents."""
        found = await self._find({"_id": under(key)}, ("states_from", "generation"), -1, limit=1)
        return found[0] if found else None

    async def states(self, key: str, first: int) -> list[LogPage]:
        """The pages from `first` on that have calls' states."""
        return await self._marked(key, _STATES, ("states",), first)

    async def checkpoints(self, key: str, seqs: Collection[int]) -> list[LogPage]:
        return await self._find({"_id": {"$in": [page_id(key, seq) for seq in seqs]}}, ("checkpoints",))

    async def drop_checkpoints(self, places: Sequence[Place]) -> None:
        updates = [Update({"_id": page_id(*place)}, {"$unset": {"checkpoints": ""}}) for place in places]
        await self._database.update(STREAMS, updates)

    async def withdraw(self, pages: Sequence[tuple[str, LogPage]]) -> None:
        """Delete pages that have just been written for runs which are gone."""
        await self._database.delete(STREAMS, [{"_id": page_id(key, e.seq), "epoch": e.epoch} for key, e in pages])

    async def trim(self, key: str, ended_before: int) -> None:
        """Delete the pages of generations that ended before that time."""
        oldest = await self._marked(key, _SAVED, ("at",), limit=2)
        if sum(page.at < ended_before for page in oldest) == 2:
            oldest = await self._marked(key, _SAVED, ("at",), limit=_TRIMMED_AT_ONCE)
        if seq := max((page.seq for page in oldest if page.at < ended_before), default=0):
            await self._database.delete(STREAMS, [{"_id": {"$gte": page_id(key, 0), "$lt": page_id(key, seq)}}])

    # For readers

    async def read(self, places: Collection[Place]) -> dict[Place, LogPage]:
        """Those of these pages that exist, up to 16 MB of them, and without their checkpoints."""
        where = {"_id": {"$in": [page_id(*place) for place in places]}}
        found = await self._database.find(STREAMS, where, fields=_FOR_READERS, one_batch=True)
        pages = ((document["_id"].rpartition("/")[0], _page(document)) for document in found)
        return {(key, page.seq): page for key, page in pages}

    async def first_from(self, key: str, seq: int) -> int | None:
        found = await self._find({"_id": _from(key, seq)}, (), 1, limit=1)
        return found[0].seq if found else None

    async def beginning(self, key: str, name: str) -> int | None:
        """The first page of a stream."""
        found = await self._marked(key, _OPENS + name, (), limit=1)
        return found[0].seq if found else None

    async def endings(self, key: str, name: str, first: int = 0) -> tuple[list[Reset], int | None]:
        """A stream's resets from the page `first` on, and the page that closes it."""
        pages = await self._marked(key, _ENDS + name, ("resets", "closes"), first)
        resets = [reset for page in pages for reset in page.resets if reset.stream == name]
        return resets, next((page.seq for page in pages if name in page.closes), None)

    async def names(self, key: str) -> list[str]:
        """Those of a run's latest streams, oldest first."""
        pages = await self._marked(key, _ANY_OPENS, ("opens",), direction=-1, limit=_NAMES_LISTED)
        return list(dict.fromkeys(name for page in reversed(pages) for name in page.opens))[-_NAMES_LISTED:]

    async def _marked(
        self, key: str, mark: str, fields: Sequence[str], first: int = 0, *, direction: int = 1, limit: int = 0
    ) -> list[LogPage]:
        return await self._find({"marks": mark, "_id": _from(key, first)}, fields, direction, limit, "marked")

    async def _find(
        self, where: Document, fields: Sequence[str], direction: int = 0, limit: int = 0, index: str | None = None
    ) -> list[LogPage]:
        sort = [("_id", direction)] if direction else None
        found = await self._database.find(
            STREAMS, where, fields=("epoch", *fields), sort=sort, limit=limit, index=index
        )
        return list(map(_page, found))


class DamagedLog(HeadraceError):
    """A page was edited by hand, or is in a newer format."""


def _from(key: str, seq: int) -> Document:
    return {"$gte": page_id(key, seq), "$lt": f"{key}0"}


def _document(key: str, page: LogPage) -> Document:
    document: Document = to_document(page)
    document["_id"] = page_id(key, document.pop("seq"))
    ended = dict.fromkeys((*page.closes, *(reset.stream for reset in page.resets)))
    marks = [_OPENS + name for name in page.opens] + [_ENDS + name for name in ended]
    marks += [mark for mark, has in ((_ANY_OPENS, page.opens), (_STATES, page.states), (_SAVED, page.saved)) if has]
    if marks:
        document["marks"] = marks
    return document


def _page(document: dict[str, Any]) -> LogPage:
    try:
        document["seq"] = int(document["_id"].rpartition("/")[2])
        return msgspec.convert(document, LogPage, builtin_types=(bytes,))
    except ValueError:
        raise DamagedLog(f"{document['_id']} in `{STREAMS}` cannot be decoded") from None
