"""The journal: insert-only pages whose ids fence off an owner that has been replaced."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from headrace.model.journal import AnyEntry, Ended, Entry, Page, Saved
from headrace.store.database import Database, Document
from headrace.store.schema import JOURNAL, under

# Well below MongoDB's 16 MB, since one entry may carry it past the mark.
_PAGE_BYTES = 2_000_000
_Last = TypeVar("_Last", bound=Entry)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[AnyEntry]).decode


class Draft(msgspec.Struct, gc=False):
    """A page that is ready to store. It holds the first `size` of the entries that it was made from."""

    document: Document
    size: int
    bytes: int


class Appended(NamedTuple):
    """The positions of drafts that another owner's page has displaced, or that MongoDB will not take."""

    fenced: set[int]
    refused: dict[int, str]


def page_id(key: str, seq: int) -> str:
    return f"{key}/{seq:010d}"


def draft(key: str, seq: int, epoch: int, entries: Sequence[Entry]) -> Draft:
    """The epoch is the write's token too: one worker has it, and that worker writes each page once."""
    document: Document = {"_id": page_id(key, seq), "epoch": epoch}
    if not entries:
        return Draft(document, 0, 0)
    data = _encode(entries)
    while len(data) > _PAGE_BYTES and len(entries) > 1:
        entries = entries[: max(1, len(entries) * _PAGE_BYTES // (2 * len(data)))]
        data = _encode(entries)
    document["entries"] = data
    for entry in entries:
        if type(entry) is Saved:
            document["saved"] = True
    return Draft(document, len(entries), len(data))


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def append(self, drafts: Sequence[Draft]) -> Appended:
        if not drafts:
            return Appended(set(), {})
        documents = [each.document for each in drafts]
        outcome = await self._database.insert(JOURNAL, documents)
        if not outcome.duplicates:
            return Appended(set(), outcome.refused)
        ids = [documents[index]["_id"] for index in outcome.duplicates]
        found = await self._database.find(JOURNAL, {"_id": {"$in": ids}}, fields=("epoch",))
        epochs = {document["_id"]: document["epoch"] for document in found}
        fenced = {i for i in outcome.duplicates if epochs.get(documents[i]["_id"]) != documents[i]["epoch"]}
        return Appended(fenced, outcome.refused)

    async def read(self, first_seqs: Mapping[str, int]) -> dict[str, list[Page]]:
        """Each run's pages from that sequence number on."""
        pages: dict[str, list[Page]] = {key: [] for key in first_seqs}
        if not pages:
            return pages
        ranges = [{"_id": {"$gte": page_id(key, seq), "$lt": f"{key}0"}} for key, seq in first_seqs.items()]
        for document in await self._database.find(JOURNAL, {"$or": ranges}):
            pages[document["_id"].rpartition("/")[0]].append(_page(document))
        for each in pages.values():
            each.sort(key=lambda page: page.seq)
        return pages

    async def latest(self, key: str, limit: int) -> list[Page]:
        """The last pages, oldest first."""
        found = await self._database.find(JOURNAL, {"_id": under(key)}, sort=[("_id", -1)], limit=limit)
        return [_page(document) for document in reversed(found)]

    async def ending(self, key: str) -> Ended | None:
        return await self._last(key, {"entries": {"$exists": True}}, Ended)

    async def endings(self, last_seqs: Mapping[str, int]) -> dict[str, Ended]:
        """Of runs whose last pages are known."""
        if not last_seqs:
            return {}
        ids = [page_id(key, seq) for key, seq in last_seqs.items()]
        found = await self._database.find(JOURNAL, {"_id": {"$in": ids}})
        pages = ((document["_id"].rpartition("/")[0], _page(document)) for document in found)
        return {key: entry for key, page in pages for entry in page.entries if isinstance(entry, Ended)}

    async def last_saved(self, key: str, base: int) -> Saved | None:
        return await self._last(key, {"saved": True}, Saved, base)

    async def _last(self, key: str, where: Document, kind: type[_Last], base: int = 0) -> _Last | None:
        ids = {"$gte": page_id(key, base), "$lt": f"{key}0"}
        found = await self._database.find(JOURNAL, {"_id": ids, **where}, sort=[("_id", -1)], limit=1)
        entries = _page(found[0]).entries if found else []
        return next((entry for entry in reversed(entries) if isinstance(entry, kind)), None)

    async def compact(self, spans: Iterable[tuple[str, int, int]]) -> None:
        """Delete pages from each first sequence number up to each last. Claims stay, because they are the fence."""
        filters = [
            {"_id": {"$gte": page_id(key, first), "$lt": page_id(key, last)}, "entries": {"$exists": True}}
            for key, first, last in spans
        ]
        if filters:
            await self._database.delete(JOURNAL, filters)


def _page(document: Document) -> Page:
    entries: list[Entry] = list(_decode(document["entries"])) if "entries" in document else []
    return Page(int(document["_id"].rpartition("/")[2]), document["epoch"], entries, "saved" in document)
