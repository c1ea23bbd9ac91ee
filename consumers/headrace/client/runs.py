"""Listing and showing runs, and cancelling or retrying many."""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from headrace.client.connection import Connection, new_id
from headrace.client.description import RunDescription, describe
from headrace.client.results import (
    BulkResult,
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
from headrace.model import payloads
from headrace.model.errors import BadInput, Code
from headrace.model.messages import DEFAULT_WORKSPACE, Cancel
from headrace.model.runs import OPEN, Failure, Head, Status, order_at
from headrace.model.topics import CONTROL
from headrace.store.listing import STORED, Listing, Selection

_AT_ONCE = 500
_CANCELLED = Failure(Code.CANCELLED.value, "The run was cancelled")


@dataclass(frozen=True)
class RunFilter:
    """Which runs an operation applies to. A field that is not given matches everything."""

    workspace: str | None = None
    workflow: str | None = None
    statuses: Collection[Status] = ()
    error_code: str | None = None
    since: datetime | None = None

    def selection(self, among: Sequence[Status] = STORED) -> Selection:
        for name in ("workspace", "workflow", "error_code"):
            if (value := getattr(self, name)) is not None:
                payloads.check_name(value, f"`{name}`")
        if self.since is not None and self.since.tzinfo is None:
            raise BadInput(Code.INVALID_INPUT, "`since` needs a time zone, such as Z")
        statuses = [status for status in among if not self.statuses or status in self.statuses]
        if self.error_code is not None:
            statuses = [status for status in statuses if status in (Status.FAILED, Status.CANCELLED)]
        after = "" if self.since is None else order_at(max(0, round(self.since.timestamp() * 1000)))
        return Selection(self.workspace, self.workflow, statuses, self.error_code, after)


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

    async def show(self, run_id: str, *, workspace: str = DEFAULT_WORKSPACE) -> RunDetail:
        return await read_detail(self._connection, workspace, run_id)

    async def count(self, where: RunFilter, among: Sequence[Status] = STORED, *, limit: int = 0) -> int:
        """Count the matching runs. It is exact unless `limit` stops it, and so is slow for a large count."""
        return await self._listing.count(where.selection(among), limit)

    async def count_cancellable(self, where: RunFilter) -> int:
        return await self.count(where, OPEN)

    async def count_retryable(self, where: RunFilter) -> int:
        return await self.count(where, [Status.FAILED])

    async def cancel_all(
        self, where: RunFilter, *, force: bool = False, progress: Progress = no_progress
    ) -> BulkResult:
        """Cancel the matching runs. Held ones have ended when it returns; for the others, Kafka has the request."""
        connection, result = self._connection, BulkResult()
        async for heads in walk(connection, where.selection(OPEN)):
            ended = await cancel_held(connection, [head for head in heads if head.hold], _CANCELLED)
            cancels = [
                Cancel(workspace=head.workspace, run_id=head.run_id, force=force, id=new_id())
                for head in heads
                if head.key not in ended
            ]
            await connection.send([connection.outgoing(CONTROL, each.run_id, each) for each in cancels])
            result.done += len(heads)
            progress(len(heads))
        return result

    async def retry_all(self, where: RunFilter, *, progress: Progress = no_progress) -> BulkResult:
        result = BulkResult()
        async for heads in walk(self._connection, where.selection([Status.FAILED])):
            reasons = await retry_all(self._store, heads)
            for head in heads:
                if head.key in reasons:
                    result.refuse(Refusal(head.run_id, reasons[head.key], head.workspace))
                else:
                    result.done += 1
            progress(len(heads))
        return result


async def walk(connection: Connection, selection: Selection) -> AsyncIterator[list[Head]]:
    """List, in batches, the runs that had arrived when it began, so that it ends even while a flood goes on."""
    database = connection.store.database
    await database.sync_clock()
    async for heads in Listing(database).walk(selection._replace(before=order_at(database.now_ms() + 1)), _AT_ONCE):
        yield heads


async def cancel_held(connection: Connection, heads: Sequence[Head], why: Failure) -> set[str]:
    """Cancel held runs, and return the keys of those that it did. A worker may have claimed the others meanwhile."""
    store, keys = connection.store, [head.key for head in heads]
    if not keys or await store.held.cancel(keys, why, then_due=True) == len(keys):
        return set(keys)
    stored = await store.heads.peek(keys, ("status",))
    return {key for key, head in stored.items() if head["status"] == Status.CANCELLED}
