"""The journal: insert-only pages whose ids fence off an owner that has been replaced."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from headrace.model.call_keys import STATE
from headrace.model.encrypted import KeyMissing, decrypted
from headrace.model.journal import (
    Crash,
    Done,
    Ended,
    Entry,
    Fact,
    OpenHook,
    Page,
    Saved,
    decode_entries,
    encode_entries,
)
from headrace.model.large_values import MARK, references_in
from headrace.store.database import Database, Document
from headrace.store.hooks import hook_document
from headrace.store.large import Room, fill_in, size_of
from headrace.store.schema import JOURNAL, MAIL, grouped, under
from headrace.store.unreadable import report_unreadable

# Well below MongoDB's 16 MB, since one entry may carry it past the mark.
_PAGE_BYTES = 2_000_000
_AT_ONCE = 4000
_FIELDS = ("epoch", "entries", "saved", "large", "crash")
_REFERENCE = MARK.encode()
_Last = TypeVar("_Last", bound=Entry)


class Draft(msgspec.Struct, gc=False):
    """A page that is ready to store. It holds the first `size` of the entries that it was made from.

    Its `bytes` include the large values that it names, since a replay loads those.
    """

    document: Document
    size: int
    bytes: int
    # The documents of the hooks that it opens.
    hooks: tuple[Document, ...] = ()


class Appended(NamedTuple):
    """The positions of drafts that another owner's page has displaced, or that MongoDB will not take."""

    fenced: set[int]
    refused: dict[int, str]


def page_id(key: str, seq: int) -> str:
    return f"{key}/{str(seq).zfill(10)}"


def draft(key: str, seq: int, epoch: int, entries: Sequence[Entry]) -> Draft:
    """Encode as many of the entries as fit one page.

    The epoch also identifies the write: one worker has it, and that worker writes each page once.
    """
    document: Document = {"_id": page_id(key, seq), "epoch": epoch}
    if not entries:
        return Draft(document, 0, 0)
    data = encode_entries(entries)
    while len(data) > _PAGE_BYTES and len(entries) > 1:
        entries = entries[: max(1, len(entries) * _PAGE_BYTES // (2 * len(data)))]
        data = encode_entries(entries)
    document["entries"] = data
    hooks: tuple[Document, ...] = ()
    # A reference is among a value's types.
    may_have_types = False
    for entry in entries:
        if (type(entry) is Done and entry.notes is None) or (type(entry) is Ended and not entry.types):
            continue
        may_have_types = True
        if type(entry) is Saved:
            document["saved"] = True
        elif type(entry) is Fact and entry.call == STATE:
            document["state"] = True
        elif type(entry) is OpenHook and not entry.reused:
            hooks += (hook_document(key, entry),)
    size_bytes = len(data)
    if may_have_types and data.find(_REFERENCE) >= 0:
        document["large"] = sum(each.size for each in references_in(data))
        size_bytes += document["large"]
    return Draft(document, len(entries), size_bytes, hooks)


def claim_draft(key: str, seq: int, epoch: int, crash: Crash | None) -> Draft:
    claim = draft(key, seq, epoch, ())
    if crash is not None:
        claim.document["crash"] = list(crash)
    return claim


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def append(self, drafts: Sequence[Draft]) -> Appended:
        """A page's hooks are stored before it, since the page itself may show a token: in a state or a result."""
        hooks = [(index, hook) for index, each in enumerate(drafts) if each.hooks for hook in each.hooks]
        if not hooks:
            return await self._append(drafts)
        inserted = await self._database.insert(MAIL, [hook for _, hook in hooks])
        refused = {hooks[position][0]: why for position, why in inserted.refused.items()}
        places = [index for index in range(len(drafts)) if index not in refused]
        outcome = await self._append([drafts[index] for index in places])
        fenced = {places[each] for each in outcome.fenced}
        refused |= {places[each]: why for each, why in outcome.refused.items()}
        await self._withdraw_hooks([drafts[index] for index in (*fenced, *refused)])
        return Appended(fenced, refused)

    async def _withdraw_hooks(self, drafts: Sequence[Draft]) -> None:
        if filters := [{"_id": hook["_id"]} for each in drafts for hook in each.hooks]:
            await self._database.delete(MAIL, filters)

    async def _append(self, drafts: Sequence[Draft]) -> Appended:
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

    async def read(
        self, first_seqs: Mapping[str, int], room: Room | None = None, encrypted: set[str] | None = None
    ) -> dict[str, list[Page]]:
        """Each run's pages from that sequence number on.

        A run is left out if `room` refuses the bytes that it has come to, or if a page of its cannot be decoded.
        The runs that there is no key for are added to `encrypted`, or else raise KeyMissing.
        """
        found: dict[str, list[Document]] = {}
        if first_seqs:
            await self._outline(first_seqs, room or (lambda key, size_bytes: True), found)
        await fill_in(self._database, JOURNAL, "entries", [each for pages in found.values() for each in pages])
        pages = {}
        for key, documents in found.items():
            try:
                pages[key] = sorted(map(_page, documents), key=lambda page: page.seq)
            except KeyMissing:
                if encrypted is None:
                    raise
                encrypted.add(key)
            except (msgspec.DecodeError, TypeError, KeyError, ValueError):
                report_unreadable(JOURNAL, key)
        return pages

    async def _outline(self, first_seqs: Mapping[str, int], room: Room, found: dict[str, list[Document]]) -> None:
        """Find the pages, with sizes in place of the entries of large ones."""
        if len(first_seqs) == 1:
            [(key, seq)] = first_seqs.items()
            return await self._outline_one(key, seq, room, found)
        ranges = [{"_id": _from(key, seq)} for key, seq in first_seqs.items()]
        documents = await self._database.find(JOURNAL, {"$or": ranges}, fields=_FIELDS, limit=_AT_ONCE, spare="entries")
        if len(documents) == _AT_ONCE:
            del documents
            wanted = list(first_seqs.items())
            for half in (wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :]):
                await self._outline(dict(half), room, found)
            return
        by_run = grouped((document["_id"].rpartition("/")[0], document) for document in documents)
        for key in first_seqs:
            if room(key, sum(map(_size, by_run[key]))):
                found[key] = by_run[key]

    async def _outline_one(self, key: str, seq: int, room: Room, found: dict[str, list[Document]]) -> None:
        documents: list[Document] = []
        ids, size_bytes = _from(key, seq), 0
        while True:
            more = await self._database.find(
                JOURNAL, {"_id": ids}, fields=_FIELDS, sort=[("_id", 1)], limit=_AT_ONCE, spare="entries"
            )
            documents += more
            size_bytes += sum(map(_size, more))
            if not room(key, size_bytes):
                return
            if len(more) < _AT_ONCE:
                found[key] = documents
                return
            ids = {"$gt": more[-1]["_id"], "$lt": f"{key}0"}

    async def latest(self, key: str, limit: int) -> list[Page]:
        """The last pages, oldest first."""
        found = await self._database.find(JOURNAL, {"_id": under(key)}, sort=[("_id", -1)], limit=limit)
        return [_page(document) for document in reversed(found)]

    async def ending(self, key: str) -> Ended | None:
        return await self._last(key, {"entries": {"$exists": True}}, Ended)

    async def endings(self, last_seqs: Mapping[str, int]) -> dict[str, Ended]:
        """Read the endings of runs whose last pages are known."""
        if not last_seqs:
            return {}
        ids = [page_id(key, seq) for key, seq in last_seqs.items()]
        found = await self._database.find(JOURNAL, {"_id": {"$in": ids}})
        pages = ((document["_id"].rpartition("/")[0], _page(document)) for document in found)
        return {key: entry for key, page in pages for entry in page.entries if isinstance(entry, Ended)}

    async def last_saved(self, key: str, base: int) -> Saved | None:
        return await self._last(key, {"saved": True}, Saved, base)

    async def last_state(self, key: str) -> bytes | None:
        """What the workflow last gave to `ctx.set_state`."""
        entries = await self._last_entries(key, {"state": True})
        return next((bytes(each.state) for each in entries if type(each) is Fact and each.call == STATE), None)

    async def _last(self, key: str, where: Document, kind: type[_Last], base: int = 0) -> _Last | None:
        return next((entry for entry in await self._last_entries(key, where, base) if isinstance(entry, kind)), None)

    async def _last_entries(self, key: str, where: Document, base: int = 0) -> list[Entry]:
        """Those of the last page that matches, the latest first."""
        found = await self._database.find(JOURNAL, {"_id": _from(key, base), **where}, sort=[("_id", -1)], limit=1)
        return _page(found[0]).entries[::-1] if found else []

    async def withdraw(self, drafts: Sequence[Draft]) -> None:
        """Delete pages that have just been written for runs which were erased."""
        await self._database.delete(JOURNAL, [{name: e.document[name] for name in ("_id", "epoch")} for e in drafts])
        await self._withdraw_hooks(drafts)

    async def compact(self, bases: Mapping[str, int]) -> None:
        """Delete all pages below each run's base, and so whatever a crash has left. Claims stay: they are the fence."""
        filters = [
            {"_id": {"$gte": page_id(key, 0), "$lt": page_id(key, base)}, "entries": {"$exists": True}}
            for key, base in bases.items()
        ]
        if filters:
            await self._database.delete(JOURNAL, filters)


def _from(key: str, seq: int) -> Document:
    return {"$gte": page_id(key, seq), "$lt": f"{key}0"}


def _size(document: Document) -> int:
    return size_of(document, "entries") + size_of(document, "large")


def _page(document: Document) -> Page:
    data = document.get("entries")
    entries: list[Entry] = [] if data is None else list(decode_entries(decrypted(data, "The journal")))
    seq = int(document["_id"].rpartition("/")[2])
    queued, crash = document.get("queued"), document.get("crash")
    return Page(
        seq,
        document["epoch"],
        entries,
        "saved" in document,
        _size(document),
        (int(queued[0]), int(queued[-1])) if queued else None,
        Crash(*crash) if crash else None,
    )
