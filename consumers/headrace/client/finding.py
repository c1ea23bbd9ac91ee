"""`client.runs`: finding runs, and changing all that are found."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypedDict, Unpack, cast

from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection
from headrace.client.description import RunDescription
from headrace.client.filters import RunFilter, parse_since, parse_statuses, tag_texts, warn_of_padding
from headrace.client.results import BulkResult, Page, Paged
from headrace.client.runs import RunOperations
from headrace.model.durations import Duration, to_datetime
from headrace.model.errors import BadInput, Code
from headrace.model.runs import Status
from headrace.model.tags import check_tags
from headrace.sdk.app import workflow_name

# The first page is small, for the many callers who want only the newest.
_FIRST_PAGE = 50
_LATER_PAGES = 500


class RunFilters(TypedDict, total=False):
    """The keywords that choose runs. A run must match all that are given; None is as if not given.

    With no `workspace`, every workspace is searched. `status` is one or several, in any letter case. `since` is a time,
    or a duration before now.
    """

    workspace: str | None
    workflow: str | Callable[..., Any] | None
    status: Status | str | Iterable[Status | str] | None
    tags: Mapping[str, str] | None
    since: datetime | Duration | str | None
    error_code: str | None
    run_id: str | None


class AsyncRuns:
    """Finds runs, and changes many at once. A run is found once a worker has stored it.

    A change reaches the runs that are stored when it begins. With no filter, it needs `all=True`.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list(self, **filters: Unpack[RunFilters]) -> AsyncIterator[RunDescription]:
        """Iterate over the matching runs, newest first. They are read a page at a time, so stop wherever you like."""
        where = _checked(filters)

        async def read(cursor: str | None) -> Page[RunDescription]:
            nonlocal where
            if cursor is None:
                where = await self._timed(where, filters)
            size = _FIRST_PAGE if cursor is None else _LATER_PAGES
            return await RunOperations(self._connection).list(where, limit=size, cursor=cursor)

        return Paged(read)

    async def count(self, **filters: Unpack[RunFilters]) -> int:
        """Count the matching runs. It is exact, so it takes longer the more there are."""
        return await RunOperations(self._connection).count(await self._timed(_checked(filters), filters))

    async def cancel(self, *, force: bool = False, all: bool = False, **filters: Unpack[RunFilters]) -> BulkResult:
        """Cancel the matching runs that are unfinished. It does not wait for their clean-up, which `force` skips."""
        return await RunOperations(self._connection).cancel_all(await self._chosen(filters, all), force=force)

    async def retry(self, *, all: bool = False, **filters: Unpack[RunFilters]) -> BulkResult:
        """Have the matching runs that failed go on from the step that failed."""
        return await RunOperations(self._connection).retry_all(await self._chosen(filters, all))

    async def restart(self, *, all: bool = False, **filters: Unpack[RunFilters]) -> BulkResult:
        """Start anew the matching runs that have ended, completed ones too unless `status` leaves them out."""
        return await RunOperations(self._connection).restart_all(await self._chosen(filters, all))

    async def _chosen(self, filters: RunFilters, every: bool) -> RunFilter:
        where = _checked(filters)
        if where == RunFilter() and not every:
            raise BadInput(Code.INVALID_INPUT, "give a filter such as workflow= or tags=, or all=True for every run")
        return await self._timed(where, filters)

    async def _timed(self, where: RunFilter, filters: RunFilters) -> RunFilter:
        """Count a duration back on the database's clock, which in the test kit is not the machine's."""
        if (since := filters.get("since")) is None or isinstance(since, datetime):
            return where
        await self._connection.store.database.sync_clock()
        return replace(where, since=parse_since(since, to_datetime(self._connection.store.now()), "`since`"))


class Runs(Blocking):
    """Finds runs, and changes many at once."""

    __slots__ = ()

    def list(self, **filters: Unpack[RunFilters]) -> Iterator[RunDescription]:
        """Iterate over the matching runs, newest first. They are read a page at a time, so stop wherever you like."""
        return cast(Paged[RunDescription], self._wrapped.list(**filters)).blocking(self._runner.call)

    count = blocking(AsyncRuns.count)
    cancel = blocking(AsyncRuns.cancel)
    retry = blocking(AsyncRuns.retry)
    restart = blocking(AsyncRuns.restart)


def _checked(filters: RunFilters) -> RunFilter:
    if unknown := filters.keys() - RunFilters.__annotations__.keys():
        known = ", ".join(RunFilters.__annotations__)
        raise TypeError(f"{min(unknown)}= is not a filter; give {known}. A tag goes in tags={{name: value}}")
    workflow, since, tags = filters.get("workflow"), filters.get("since"), filters.get("tags")
    where = RunFilter(
        workspace=filters.get("workspace"),
        workflow=None if workflow is None else workflow_name(workflow),
        statuses=tuple(parse_statuses(filters.get("status"))),
        error_code=filters.get("error_code"),
        since=None if since is None else parse_since(since, datetime.now(UTC), "`since`"),
        tags={} if tags is None else check_tags(tags),
        run_id=filters.get("run_id"),
    )
    where.selection()
    names = [(f"`{name}`", getattr(where, name)) for name in ("workspace", "workflow", "run_id")]
    warn_of_padding([*names, *tag_texts(where.tags)])
    return where
