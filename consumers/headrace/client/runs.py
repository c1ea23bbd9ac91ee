"""Listing and showing runs, and changing many."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal

from headrace.client.connection import Connection, new_id
from headrace.client.description import RunDescription, describe
from headrace.client.filters import RunFilter, to_bound
from headrace.client.repair import RESTARTED_ALREADY, restart_all
from headrace.client.results import (
    BulkResult,
    Counted,
    Page,
    Progress,
    Refusal,
    check_limit,
    from_cursor,
    no_progress,
    to_cursor,
)
from headrace.client.retry import retry_all
from headrace.client.run_detail import RunDetail, read_detail
from headrace.model.errors import Code
from headrace.model.messages import DEFAULT_WORKSPACE, Cancel
from headrace.model.runs import ENDINGS, OPEN, Failure, Head, Status, order_at
from headrace.model.topics import CONTROL
from headrace.store.listing import Listing
from headrace.store.selection import STORED, Selection

_AT_ONCE = 500
_CANCELLED = Failure(Code.CANCELLED.value, "The run was cancelled")

Change = Literal["cancel", "retry", "restart"]
_APPLIES_TO: dict[Change | None, Sequence[Status]] = {
    None: STORED,
    "cancel": OPEN,
    "retry": (Status.FAILED,),
    "restart": ENDINGS,
}


class RunOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._store = connection.store
        self._listing = Listing(connection.store.database)

    async def list(
        self, where: RunFilter | None = None, *, limit: int = 50, cursor: str | None = None
    ) -> Page[RunDescription]:
        """List a page of runs, newest first."""
        selection = (where or RunFilter()).selection()
        if cursor:
            selection = selection._replace(before=from_cursor(cursor))
        heads, rest = await self._listing.page(selection, check_limit(limit))
        return Page([describe(head) for head in heads], to_cursor(rest.before) if rest else None)

    async def show(self, run_id: str, *, workspace: str = DEFAULT_WORKSPACE, load: bool = False) -> RunDetail:
        return await read_detail(self._connection, workspace, run_id, load=load)

    async def count(self, where: RunFilter, among: Sequence[Status] = STORED, *, limit: int = 0) -> int:
        """Count the matching runs. It is exact unless `limit` stops it, and so is slow for a large count."""
        return await self._listing.count(where.selection(among), limit)

    async def count_to(self, change: Change | None, where: RunFilter) -> Counted:
        """Count the matching runs that a change applies to, with the bound that keeps the change to them."""
        selection = where.selection(_APPLIES_TO[change])
        await self._store.database.sync_clock()
        now = self._store.now()
        # A run's place in the order is when it was sent. So a time would also let in what Kafka still holds.
        newest, rest = await self._listing.page(selection, 1)
        before = f"{newest[0].order}!" if newest else rest.before if rest else ""
        count = await self._listing.count(selection._replace(before=before)) if before else 0
        return Counted(count, to_bound(count, now, before))

    async def cancel_all(
        self, where: RunFilter, *, force: bool = False, bound: str | None = None, progress: Progress = no_progress
    ) -> BulkResult:
        """Cancel the matching runs. Held ones have ended when it returns; for the others, Kafka has the request."""
        connection, result = self._connection, BulkResult()
        async for heads in walk(connection, where.selection(_APPLIES_TO["cancel"], bound)):
            ended = await cancel_held(
                connection, [head for head in heads if head.status is Status.NOT_STARTED], _CANCELLED
            )
            cancels = [
                Cancel(workspace=head.workspace, run_id=head.run_id, force=force, id=new_id())
                for head in heads
                if head.key not in ended
            ]
            await connection.send([connection.outgoing(CONTROL, each.run_id, each) for each in cancels])
            result.done += len(heads)
            progress(len(heads))
        return result

    async def retry_all(
        self, where: RunFilter, *, bound: str | None = None, progress: Progress = no_progress
    ) -> BulkResult:
        result = BulkResult()
        async for heads in walk(self._connection, where.selection(_APPLIES_TO["retry"], bound)):
            _note(result, heads, await retry_all(self._store, heads))
            progress(len(heads))
        return result

    async def restart_all(
        self, where: RunFilter, *, bound: str | None = None, progress: Progress = no_progress
    ) -> BulkResult:
        """Restart the matching runs that have ended. One that has been restarted already is skipped."""
        # The new runs may match too, and must not be restarted in their turn.
        bound = (await self.count_to("restart", where)).bound if bound is None else bound
        result = BulkResult()
        async for heads in walk(self._connection, where.selection(_APPLIES_TO["restart"], bound)):
            # Otherwise repeating the call would do again what its first restarts have completed.
            mended = [head for head in heads if head.origin and head.status is Status.COMPLETED and not where.statuses]
            reasons = dict.fromkeys((head.key for head in mended), RESTARTED_ALREADY)
            reasons |= await restart_all(self._connection, [head for head in heads if head.key not in reasons])
            _note(result, heads, reasons)
            progress(len(heads))
        return result


def _note(result: BulkResult, heads: Sequence[Head], reasons: Mapping[str, str]) -> None:
    for head in heads:
        if head.key not in reasons:
            result.done += 1
        elif reasons[head.key] == RESTARTED_ALREADY:
            result.skipped += 1
        else:
            result.refuse(Refusal(head.run_id, reasons[head.key], head.workspace))


async def walk(connection: Connection, selection: Selection) -> AsyncIterator[list[Head]]:
    """List, in batches, the runs that had arrived when it began, so that it ends even while a flood goes on."""
    database = connection.store.database
    await database.sync_clock()
    before = min(selection.before, order_at(database.now_ms() + 1))
    async for heads in Listing(database).walk(selection._replace(before=before), _AT_ONCE):
        yield heads


async def cancel_held(connection: Connection, heads: Sequence[Head], why: Failure) -> set[str]:
    """Cancel held runs, and return the keys of those that it did. A worker may have claimed the others meanwhile."""
    store, keys = connection.store, [head.key for head in heads]
    if not keys or await store.held.cancel(keys, why, then_due=True) == len(keys):
        return set(keys)
    stored = await store.heads.peek(keys, ("status",))
    return {key for key, head in stored.items() if head["status"] == Status.CANCELLED}
