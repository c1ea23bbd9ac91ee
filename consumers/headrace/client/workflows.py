"""Workflows' queues, and the switches for when one floods. With no workspace, a switch holds in all of them."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from headrace.client.connection import Connection
from headrace.client.description import as_datetime
from headrace.client.filters import RunFilter
from headrace.client.limits import read_policy
from headrace.client.results import (
    BulkResult,
    Counted,
    Page,
    Progress,
    check_limit,
    check_search,
    from_cursor,
    no_progress,
    to_cursor,
)
from headrace.client.runs import RunOperations, cancel_held, walk
from headrace.model.controls import FOREVER, Control, workflow_id
from headrace.model.durations import Duration, seconds_since, to_ms
from headrace.model.errors import BadInput, Code
from headrace.model.payloads import check_name
from headrace.model.runs import OPEN, Failure, Status
from headrace.store.counts import CAP
from headrace.store.database import Document
from headrace.store.listing import Listing
from headrace.store.selection import Selection

RECENT_MS = 300_000
PAGE = 500
WORKSPACES_NAMED = 100
_DISABLED = {"disabled": True}
_VERSIONS_READ = 2000
_QUEUED = (Status.NOT_STARTED, Status.ENQUEUED)
_PURGED = Failure(Code.CANCELLED.value, "The run was purged while it was held")


@dataclass(frozen=True)
class Switches:
    """A workflow's switches in one workspace, or with None in all of them."""

    workflow: str
    workspace: str | None
    paused: bool
    # None while paused means until it is resumed.
    paused_until: datetime | None
    disabled: bool
    slow: bool
    # As the newest worker declares them. No version means that no worker has had this workflow.
    version: int | None
    rate: str | None
    # The first hundred workspaces that have a switch of their own.
    paused_in: list[str]
    disabled_in: list[str]
    slow_in: list[str]
    # One of those lists leaves some out.
    workspaces_partial: bool
    # The switch for all workspaces is on. A workspace cannot turn that off for itself.
    paused_everywhere: bool
    disabled_everywhere: bool
    # The first hundred workspaces whose own switch this call turned off, by resuming or enabling in all of them.
    ended_in: list[str]


@dataclass(frozen=True)
class WorkflowSummary(Switches):
    """A workflow's switches, and its runs by what they are doing."""

    held: int
    enqueued: int
    running: int
    waiting: int
    parked: int
    # Since the oldest held or enqueued run arrived.
    oldest_wait_seconds: float | None
    # In the last five minutes.
    added: int
    finished: int
    # Open runs by version. A run that has not begun has none.
    versions: dict[int, int]
    # `versions` counts only the oldest open runs.
    versions_partial: bool
    # A count stopped at two million.
    capped: bool


class WorkflowOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._store = connection.store
        self._listing = Listing(connection.store.database)

    async def switches(self, workflow: str, *, workspace: str | None = None) -> Switches:
        _check(workflow, workspace)
        return (await self._switches([workflow], workspace))[0]

    async def pause(self, workflow: str, *, workspace: str | None = None, duration: Duration | None = None) -> Switches:
        """Hold new runs, for a time or until `resume`. Those that have begun go on."""
        if duration is not None and not to_ms(duration):
            raise BadInput(Code.INVALID_INPUT, "the duration of a pause must be above zero")
        await self._connection.prepare()
        until = FOREVER if duration is None else self._store.now() + to_ms(duration)
        return await self._set(workflow, workspace, {"paused_until": until})

    async def resume(self, workflow: str, *, workspace: str | None = None, keep_own: bool = False) -> Switches:
        """End a pause. With no workspace it also ends the pauses of single workspaces, unless `keep_own`."""
        await self._store.database.sync_clock()
        now = self._store.now()
        # The pause ends now instead of being cleared, because workers look for held runs only of workflows that were
        # ever paused.
        return await self._set(workflow, workspace, {"paused_until": now}, also=None if keep_own else _paused(now))

    async def disable(self, workflow: str, *, workspace: str | None = None) -> Switches:
        """Have new runs recorded as cancelled. Held ones stay held."""
        return await self._set(workflow, workspace, {"disabled": True})

    async def enable(self, workflow: str, *, workspace: str | None = None, keep_own: bool = False) -> Switches:
        return await self._set(workflow, workspace, {"disabled": False}, also=None if keep_own else _DISABLED)

    async def set_slow(self, workflow: str, slow: bool | None, *, workspace: str | None = None) -> Switches:
        """Set whether the workflow runs on the Router. None leaves that to its author again."""
        return await self._set(workflow, workspace, {"slow": slow})

    async def count_held(self, workflow: str, *, workspace: str | None = None) -> Counted:
        return await RunOperations(self._connection).count_to("cancel", _held(workflow, workspace))

    async def purge(
        self, workflow: str, *, workspace: str | None = None, bound: str | None = None, progress: Progress = no_progress
    ) -> BulkResult:
        """Cancel the runs that are held now, or with a `bound`, those of them that were counted."""
        result = BulkResult()
        async for heads in walk(self._connection, _held(workflow, workspace).selection(bound=bound)):
            ended = len(await cancel_held(self._connection, heads, _PURGED))
            result.done += ended
            result.skipped += len(heads) - ended
            progress(len(heads))
        return result

    async def _set(
        self, workflow: str, workspace: str | None, fields: dict[str, object], also: Document | None = None
    ) -> Switches:
        """Change a workflow's switches. With no workspace, those of single workspaces that match `also` change too."""
        _check(workflow, workspace)
        await self._connection.prepare(workspace)
        await self._store.controls.set({workflow_id(workflow, workspace): fields})
        ended = []
        if also is not None and workspace is None:
            ended = await self._store.controls.switched(workflow, also, WORKSPACES_NAMED)
            await self._store.controls.set_switched(workflow, also, fields)
        return replace(await self.switches(workflow, workspace=workspace), ended_in=ended)

    async def _switches(self, workflows: Sequence[str], workspace: str | None) -> Sequence[Switches]:
        ids = {workflow_id(workflow, where) for workflow in workflows for where in (workspace, None)}
        controls = (await read_policy(self._connection, ids)).controls
        return [await self._switches_of(workflow, workspace, controls) for workflow in workflows]

    async def _switches_of(self, workflow: str, workspace: str | None, controls: Mapping[str, Control]) -> Switches:
        now = self._store.now()
        everywhere = controls.get(workflow_id(workflow)) or Control("")
        here = controls.get(workflow_id(workflow, workspace)) or Control("")
        if workspace is None:
            switches: Sequence[Document] = (_paused(now), _DISABLED, {"slow": True})
            own = await asyncio.gather(
                *(self._store.controls.switched(workflow, each, WORKSPACES_NAMED + 1) for each in switches)
            )
        else:
            own = [[workspace] if on else [] for on in (here.paused_until > now, here.disabled, here.slow)]
        paused_in, disabled_in, slow_in = (names[:WORKSPACES_NAMED] for names in own)
        until = max(everywhere.paused_until, here.paused_until)
        return Switches(
            workflow=workflow,
            workspace=workspace,
            paused=until > now,
            paused_until=as_datetime(until) if now < until < FOREVER else None,
            disabled=everywhere.disabled or here.disabled,
            slow=next(slow for slow in (here.slow, everywhere.slow, everywhere.declared_slow) if slow is not None),
            version=everywhere.version,
            rate=everywhere.rate,
            paused_in=paused_in,
            disabled_in=disabled_in,
            slow_in=slow_in,
            workspaces_partial=any(len(names) > WORKSPACES_NAMED for names in own),
            paused_everywhere=everywhere.paused_until > now,
            disabled_everywhere=everywhere.disabled,
            ended_in=[],
        )

    async def _summary(self, switches: Switches, every_version: bool) -> WorkflowSummary:
        counts, scope = self._connection.counts, (switches.workflow, switches.workspace)
        held, enqueued, running, waiting, parked, added, finished = totals = await asyncio.gather(
            *(counts.in_status(*scope, status) for status in OPEN),
            counts.parked(*scope),
            counts.added(*scope, RECENT_MS),
            counts.finished(*scope, RECENT_MS),
        )
        first = await counts.first_arrival(*scope, _QUEUED) if held or enqueued else None
        versions: dict[int, int] = {}
        partial = False
        if begun := enqueued + running + waiting:
            versions, partial = await counts.kept(
                ("versions", *scope, every_version), lambda: self._versions(*scope, every_version), lambda _: begun
            )
        return WorkflowSummary(
            **vars(switches),
            held=held,
            enqueued=enqueued,
            running=running,
            waiting=waiting,
            parked=parked,
            oldest_wait_seconds=seconds_since(first, self._store.now()),
            added=added,
            finished=finished,
            versions=versions,
            versions_partial=partial,
            capped=CAP in totals,
        )

    async def _versions(self, workflow: str, workspace: str | None, every: bool) -> tuple[dict[int, int], bool]:
        """Count open runs by version, and say whether some were left out.

        No index holds versions, so heads are read: the oldest first, since they are the ones that keep old code.
        """
        counts: Counter[int] = Counter()
        rest: Selection | None = Selection(workspace, workflow, (Status.ENQUEUED, Status.RUNNING, Status.WAITING))
        while rest is not None:
            heads, rest = await self._listing.page(rest, _VERSIONS_READ, newest_first=False)
            counts.update(head.version for head in heads if head.version is not None)
            if not every:
                break
        return dict(sorted(counts.items())), rest is not None

    async def list(
        self,
        *,
        workspace: str | None = None,
        search: str | None = None,
        every_version: bool = False,
        limit: int = PAGE,
        cursor: str | None = None,
    ) -> Page[WorkflowSummary]:
        """List a page of workflows by name. `every_version` reads all open runs, however many there are."""
        if workspace is not None:
            check_name(workspace, "`workspace`")
        check_search(search)
        after, limit = from_cursor(cursor or ""), check_limit(limit)
        stored, known = await asyncio.gather(
            self._listing.workflows(workspace).search(search, limit + 1, after),
            self._store.controls.workflows(workspace, after, limit + 1, search),
        )
        names = sorted({*stored, *known})
        every = await self._switches(names[:limit], workspace)
        # One after another: after a failure, nothing more should be asked.
        summaries = [await self._summary(each, every_version) for each in every]
        return Page(summaries, to_cursor(names[limit - 1]) if len(names) > limit else None)


def _check(workflow: str, workspace: str | None) -> None:
    check_name(workflow, "`workflow`")
    if workspace is not None:
        check_name(workspace, "`workspace`")


def _held(workflow: str, workspace: str | None) -> RunFilter:
    _check(workflow, workspace)
    return RunFilter(workspace, workflow, [Status.NOT_STARTED])


def _paused(now: int) -> Document:
    return {"paused_until": {"$gt": now}}
