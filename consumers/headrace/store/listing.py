"""Runs in order of arrival, and the end of one run's history. Every read here is bounded."""

import asyncio
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from typing import NamedTuple

import msgspec

from headrace.model.journal import Page
from headrace.model.runs import Head, Status, scoped
from headrace.store.database import Database, Document
from headrace.store.decoding import readable
from headrace.store.journal import _page, page_id
from headrace.store.merging import Merge
from headrace.store.names import Names
from headrace.store.schema import JOURNAL, RUNS, under
from headrace.store.selection import Selection, index_for
from headrace.store.unreadable import report_unreadable

_SIFTED_AT_ONCE = 500
_SIFTINGS = 4
_JOURNAL_BYTES = 8_000_000
_PAGES_AT_ONCE = 25
# What decoding raises for a document that was edited by hand.
_UNDECODABLE = (msgspec.MsgspecError, KeyError, TypeError, ValueError)
_WITHOUT_INPUT = tuple(name for name in Head.__struct_encode_fields__ if name not in ("_id", "input", "types"))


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

        What the index does not hold is looked for in a bounded number of runs, so a short page may not be the last.
        """
        if not selection.statuses:
            return Found([], None)
        size = max(limit + 1, _SIFTED_AT_ONCE if selection.sifted else 0)
        tag = await self._rarest(selection, newest_first)
        heads: list[Head] = []
        for _ in range(_SIFTINGS):
            window = await self._window(selection, tag, among, size, newest_first)
            for head in filter(selection.admits, readable(RUNS, window, Head)):
                if len(heads) == limit:
                    return Found(heads, selection.past(heads[-1].order, newest_first))
                heads.append(head)
            if len(window) < size:
                return Found(heads, None)
            selection = selection.past(window[-1]["order"], newest_first)
        return Found(heads, selection)

    async def walk(self, selection: Selection, at_once: int) -> AsyncIterator[list[Head]]:
        """All heads of a selection, oldest first within each page of workflows' names."""
        left = sys.maxsize if selection.at_most is None else selection.at_most
        async for workflows in self._parts_of(selection):
            rest: Selection | None = selection
            while rest is not None and left:
                heads, rest = await self.page(rest, min(at_once, left), newest_first=False, among=workflows)
                if heads:
                    left -= len(heads)
                    yield heads

    async def count(self, selection: Selection, limit: int = 0) -> int:
        if selection.run_id is not None:
            count = sum([len(heads) async for heads in self.walk(selection, _SIFTED_AT_ONCE)])
            return min(count, limit or count)
        tag = await self._rarest(selection, True) if selection.statuses else None
        return await self._database.count(RUNS, selection.whole(tag), limit=limit, index=selection.index_name(tag))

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

    async def _workflows_of(self, selection: Selection) -> AsyncIterator[list[str]]:
        if selection.workflow is not None:
            yield [selection.workflow]
            return
        async for workflows in self.workflows(selection.workspace).pages():
            yield workflows

    async def _parts_of(self, selection: Selection) -> AsyncIterator[list[str] | None]:
        if selection.tags or selection.run_id is not None:
            yield None
            return
        async for workflows in self._workflows_of(selection):
            yield workflows

    async def _rarest(self, selection: Selection, newest_first: bool) -> str | None:
        """Choose what to read by: a tag, or with None the workflow and status.

        The rarest is the one whose next few hundred runs reach furthest, and so leave the fewest to sift.
        """
        choices = [*selection.tags, *([None] if selection.narrows_state else [])]
        if len(choices) < 2 or selection.run_id is not None:
            return choices[0] if choices else None

        async def reach(tag: str | None) -> str:
            if tag is None:
                found = await self._by_state(selection, None, _SIFTED_AT_ONCE, newest_first, ("order",))
                last = found[_SIFTED_AT_ONCE - 1 :]
            else:
                last = await self._by_tag(selection, tag, 1, newest_first, ("order",), skip=_SIFTED_AT_ONCE - 1)
            return str(last[0]["order"]) if last else "" if newest_first else "~"

        reaches = await asyncio.gather(*map(reach, choices))
        return choices[reaches.index(min(reaches) if newest_first else max(reaches))]

    async def _window(
        self, selection: Selection, tag: str | None, among: Sequence[str] | None, size: int, newest_first: bool
    ) -> list[Document]:
        if selection.run_id is not None:
            return await self._by_id(selection, selection.run_id, size, newest_first)
        if tag is not None:
            return await self._by_tag(selection, tag, size, newest_first, _WITHOUT_INPUT)
        return await self._by_state(selection, among, size, newest_first, _WITHOUT_INPUT)

    async def _by_id(self, selection: Selection, run_id: str, size: int, newest_first: bool) -> list[Document]:
        """A key begins with its workspace, so with none given, the id is tried in each."""
        found: list[Document] = []

        async def look_in(workspaces: Sequence[str]) -> None:
            where = {
                "_id": {"$in": [scoped(each, run_id) for each in workspaces]},
                "order": selection.indexed()["order"],
            }
            found.extend(await self._database.find(RUNS, where, fields=_WITHOUT_INPUT))
            found.sort(key=lambda head: head["order"], reverse=newest_first)
            del found[size:]

        if selection.workspace is not None:
            await look_in([selection.workspace])
        else:
            async for workspaces in self.workspaces().pages():
                await look_in(workspaces)
        return found

    async def _by_tag(
        self, selection: Selection, tag: str, size: int, newest_first: bool, fields: Sequence[str], skip: int = 0
    ) -> list[Document]:
        sort, index = [("order", -1 if newest_first else 1)], selection.index_name(tag)
        return await self._database.find(
            RUNS, selection.indexed(tag), fields=fields, sort=sort, limit=size, skip=skip, index=index
        )

    async def _by_state(
        self, selection: Selection, among: Sequence[str] | None, size: int, newest_first: bool, fields: Sequence[str]
    ) -> list[Document]:
        merge = Merge(
            self._database,
            selection.index_name(),
            "workflow",
            selection.indexed(),
            fields=fields,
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
