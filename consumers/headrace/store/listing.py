"""Runs in order of arrival, and the end of one run's history. Every read here is bounded."""

from collections.abc import AsyncIterator, Collection, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from headrace.model.journal import Page
from headrace.model.letters import Letter
from headrace.model.payloads import NULL
from headrace.model.runs import FINISHED, OPEN, Head, Status
from headrace.store.database import Database, Document
from headrace.store.decoding import readable
from headrace.store.journal import _page, page_id
from headrace.store.large import fill_in
from headrace.store.merging import Merge
from headrace.store.names import Names
from headrace.store.schema import ANY_NAME, JOURNAL, MAIL, RUNS, is_newer, under
from headrace.store.unreadable import report_unreadable

STORED = (*OPEN, *FINISHED)
_SIFTED_AT_ONCE = 500
_SIFTINGS = 4
_JOURNAL_BYTES = 8_000_000
_PAGES_AT_ONCE = 25
# What decoding raises for a document that was edited by hand.
_UNDECODABLE = (msgspec.MsgspecError, KeyError, TypeError, ValueError)
_WITHOUT_INPUT = tuple(name for name in Head.__struct_encode_fields__ if name not in ("_id", "input", "types"))
_letter = msgspec.json.Decoder(Letter).decode


class Selection(NamedTuple):
    """Which runs to list. `after` and `before` are `order` values, and exclusive."""

    workspace: str | None = None
    workflow: str | None = None
    statuses: Sequence[Status] = STORED
    error_code: str | None = None
    after: str = ""
    before: str = "~"

    def indexed(self) -> Document:
        where: Document = {} if self.workspace is None else {"workspace": self.workspace}
        return where | {
            "workflow": self.workflow or ANY_NAME,
            "status": {"$in": [status.value for status in self.statuses]},
            "order": {"$gt": self.after, "$lt": self.before},
        }

    def admits(self, head: Head) -> bool:
        return self.error_code in (None, head.error and head.error.code)


def index_for(workspace: str | None) -> str:
    return "by_workflow" if workspace is None else "by_workspace"


class Found(NamedTuple):
    """Heads without their inputs, and what is still to be read, if anything."""

    heads: list[Head]
    rest: Selection | None


class Listing:
    def __init__(self, database: Database) -> None:
        self._database = database

    def workflows(self, workspace: str | None = None) -> Names:
        where: Document = {} if workspace is None else {"workspace": workspace}
        return Names(self._database, "workflow", where, index_for(workspace))

    async def oldest_and_newest(self, workspace: str | None, workflow: str, status: Status, count: int) -> list[str]:
        """The keys of up to `count` runs, half from each end."""
        where = Selection(workspace, workflow).indexed() | {"status": status.value}
        keys: dict[str, None] = {}
        for direction, limit in ((1, count - count // 2), (-1, count // 2)):
            sort, index = [("order", direction)], index_for(workspace)
            found = (
                await self._database.find(RUNS, where, fields=(), sort=sort, limit=limit, index=index) if limit else []
            )
            keys |= dict.fromkeys(head["_id"] for head in found)
        return list(keys)

    def workspaces(self) -> Names:
        return Names(self._database, "workspace", {}, "by_workspace")

    async def page(
        self, selection: Selection, limit: int, *, newest_first: bool = True, among: Sequence[str] | None = None
    ) -> Found:
        """Read one page of a selection.

        An error code has no index and is looked for in a bounded number of runs, so a short page may not be the last.
        """
        if not selection.statuses:
            return Found([], None)
        size = max(limit + 1, 0 if selection.error_code is None else _SIFTED_AT_ONCE)
        heads: list[Head] = []
        for _ in range(_SIFTINGS):
            window = await self._window(selection, among, size, newest_first)
            for head in filter(selection.admits, readable(RUNS, window, Head)):
                if len(heads) == limit:
                    return Found(heads, _past(selection, heads[-1].order, newest_first))
                heads.append(head)
            if len(window) < size:
                return Found(heads, None)
            selection = _past(selection, window[-1]["order"], newest_first)
        return Found(heads, selection)

    async def walk(self, selection: Selection, at_once: int) -> AsyncIterator[list[Head]]:
        """All heads of a selection, oldest first within each page of workflows' names."""
        async for workflows in self._workflows_of(selection):
            rest: Selection | None = selection
            while rest is not None:
                heads, rest = await self.page(rest, at_once, newest_first=False, among=workflows)
                if heads:
                    yield heads

    async def count(self, selection: Selection, limit: int = 0) -> int:
        where = selection.indexed()
        if selection.error_code is not None:
            where["error.code"] = selection.error_code
        return await self._database.count(RUNS, where, limit=limit, index=index_for(selection.workspace))

    async def heads(self, keys: Collection[str]) -> list[Head]:
        found = await self._database.find(RUNS, {"_id": {"$in": list(keys)}}, fields=_WITHOUT_INPUT) if keys else []
        return readable(RUNS, found, Head)

    async def history(self, key: str, entries: int) -> tuple[list[Page], bool]:
        """The journal's last pages, oldest first, and whether they are all of it."""
        pages: list[Page] = []
        ids, size, whole = under(key), 0, True
        while entries > 0 and size < _JOURNAL_BYTES:
            found = await self._database.find(
                JOURNAL, {"_id": ids}, sort=[("_id", -1)], limit=_PAGES_AT_ONCE, one_batch=True
            )
            for document in found:
                if entries <= 0 or size >= _JOURNAL_BYTES:
                    return pages[::-1], False
                try:
                    pages.append(_page(document))
                except _UNDECODABLE:
                    report_unreadable(JOURNAL, document["_id"])
                    entries, whole = entries - 1, False
                    continue
                entries -= len(pages[-1].entries) or 1
                size += len(document.get("entries", b""))
            if not found or found[-1]["_id"] == page_id(key, 0):
                return pages[::-1], whole
            ids = ids | {"$lt": found[-1]["_id"]}
        return pages[::-1], False

    async def unread(self, key: str, limit: int) -> list[Letter]:
        """A run's unread letters, without payloads. Large ones are read singly: a name is stored with its payload."""
        where, sort = {"run": key, "rank": {"$gte": 0}}, [("run", 1), ("rank", 1), ("order", 1)]
        found = await self._database.find(
            MAIL, where, fields=("v", "letter"), sort=sort, limit=limit, index="unread", spare="letter"
        )
        letters = []
        for document in found:
            await fill_in(self._database, MAIL, "letter", [document])
            data = document.pop("letter", None)
            try:
                if data is not None and not is_newer(document):
                    letters.append(replace(_letter(data), payload=msgspec.Raw(NULL)))
            except _UNDECODABLE:
                report_unreadable(MAIL, document["_id"])
        return letters

    async def _workflows_of(self, selection: Selection) -> AsyncIterator[list[str]]:
        if selection.workflow is not None:
            yield [selection.workflow]
            return
        async for workflows in self.workflows(selection.workspace).pages():
            yield workflows

    async def _window(
        self, selection: Selection, among: Sequence[str] | None, size: int, newest_first: bool
    ) -> list[Document]:
        merge = Merge(
            self._database,
            index_for(selection.workspace),
            "workflow",
            selection.indexed(),
            fields=_WITHOUT_INPUT,
            size=size,
            ranges=len(selection.statuses),
            newest_first=newest_first,
        )
        if among is not None:
            await merge.add(among)
        else:
            async for workflows in self._workflows_of(selection):
                await merge.add(workflows)
        return merge.heads


def _past(selection: Selection, order: str, newest_first: bool) -> Selection:
    return selection._replace(before=order) if newest_first else selection._replace(after=order)
