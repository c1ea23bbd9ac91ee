"""`client.limits`, `client.workflows` and `client.schedules`: what the commands of those names do."""

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

from headrace.client.async_run import AsyncRun
from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection
from headrace.client.filters import warn_of_padding
from headrace.client.limits import LimitOperations, Sort, WorkspaceLimits
from headrace.client.results import MAX_PAGE, BulkResult, Paged
from headrace.client.run import Run
from headrace.client.schedules import ScheduleInfo, ScheduleOperations, describe_schedule
from headrace.client.workflows import Switches, WorkflowOperations, WorkflowSummary
from headrace.model.durations import Duration
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.model.schedules import ScheduleState
from headrace.sdk.app import workflow_name
from headrace.sdk.schedules import Cron, Every

Workflow = str | Callable[..., Any]


class AsyncLimits:
    """Workspaces' rate limits. Workers follow a change within a second."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def get(self, workspace: str) -> WorkspaceLimits:
        return await self._on(workspace).show(workspace)

    async def set(self, workspace: str, *, soft: str | None = None, hard: str | None = None) -> WorkspaceLimits:
        """Set a rate such as "100/min", or "unlimited". A limit that is not given stays as it is."""
        return await self._on(workspace).set(workspace, soft=soft, hard=hard)

    async def reset(self, workspace: str) -> WorkspaceLimits:
        """Give a workspace the fleet's limits again."""
        return await self._on(workspace).reset(workspace)

    async def list(self, *, search: str | None = None, sort: Sort = "name") -> builtins.list[WorkspaceLimits]:
        """List workspaces: those with `search` in their names, and with sort="held", the most held runs first."""
        read = partial(self._on(None).list, search=search, sort=sort, limit=MAX_PAGE)
        return [each async for each in Paged(lambda cursor: read(cursor=cursor))]

    def _on(self, workspace: str | None) -> LimitOperations:
        warn_of_padding([("`workspace`", workspace)])
        return LimitOperations(self._connection)


class AsyncWorkflows:
    """Workflows' switches. A workflow is given as itself or by name. With no `workspace`, a switch holds in all."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def get(self, workflow: Workflow, *, workspace: str | None = None) -> Switches:
        return await self._on(workflow, workspace).switches(workflow_name(workflow), workspace=workspace)

    async def pause(
        self, workflow: Workflow, *, workspace: str | None = None, duration: Duration | None = None
    ) -> Switches:
        """Hold new runs, for a time or until `resume`. Those that have begun go on."""
        return await self._on(workflow, workspace).pause(
            workflow_name(workflow), workspace=workspace, duration=duration
        )

    async def resume(self, workflow: Workflow, *, workspace: str | None = None, keep_own: bool = False) -> Switches:
        """End a pause. With no workspace it also ends workspaces' own pauses, unless `keep_own`."""
        return await self._on(workflow, workspace).resume(
            workflow_name(workflow), workspace=workspace, keep_own=keep_own
        )

    async def disable(self, workflow: Workflow, *, workspace: str | None = None) -> Switches:
        """Have new runs recorded as cancelled."""
        return await self._on(workflow, workspace).disable(workflow_name(workflow), workspace=workspace)

    async def enable(self, workflow: Workflow, *, workspace: str | None = None, keep_own: bool = False) -> Switches:
        """Run new runs again. With no workspace, also where a workspace had disabled it, unless `keep_own`."""
        return await self._on(workflow, workspace).enable(
            workflow_name(workflow), workspace=workspace, keep_own=keep_own
        )

    async def slow(self, workflow: Workflow, on: bool | None = True, *, workspace: str | None = None) -> Switches:
        """Set whether it runs on the Router lane. None leaves that to its author again."""
        if on is not None and not isinstance(on, bool):
            raise TypeError(f"`on` must be True, False or None, not {on!r}")
        return await self._on(workflow, workspace).set_slow(workflow_name(workflow), on, workspace=workspace)

    async def purge(self, workflow: Workflow, *, workspace: str | None = None) -> BulkResult:
        """Cancel the runs that are held now."""
        return await self._on(workflow, workspace).purge(workflow_name(workflow), workspace=workspace)

    async def list(self, *, workspace: str | None = None, search: str | None = None) -> builtins.list[WorkflowSummary]:
        """List workflows by name, with their switches and queues."""
        read = partial(self._on(None, workspace).list, workspace=workspace, search=search)
        return [each async for each in Paged(lambda cursor: read(cursor=cursor))]

    def _on(self, workflow: Workflow | None, workspace: str | None) -> WorkflowOperations:
        warn_of_padding([("`workflow`", workflow), ("`workspace`", workspace)])
        return WorkflowOperations(self._connection)


class AsyncSchedules:
    """What starts by the clock. A schedule that does not exist raises Refused, except in `get`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def get(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> ScheduleInfo | None:
        state = await ScheduleOperations(self._connection).find(workspace, name)
        return None if state is None else await self._described(state)

    async def set(self, workflow: Workflow, schedule: Cron | Every) -> ScheduleInfo:
        """Make a schedule, or replace one that was made this way. It has the workflow's name unless it has its own."""
        if not isinstance(schedule, Cron | Every):
            raise TypeError(f'a schedule is headrace.Cron("0 2 * * *") or headrace.Every(60), not {schedule!r}')
        plan = schedule.plan(workflow_name(workflow))
        name = schedule.name or plan.workflow
        warn_of_padding([("`workflow`", workflow), ("`workspace`", schedule.workspace), ("`name`", schedule.name)])
        return await self._described(await ScheduleOperations(self._connection).set(schedule.workspace, name, plan))

    async def pause(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> ScheduleInfo:
        """Start no runs until it is resumed."""
        return await self._described(await ScheduleOperations(self._connection).pause(workspace, name))

    async def resume(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> ScheduleInfo:
        """Go on from the next tick. Ticks that fell in the pause are dropped."""
        return await self._described(await ScheduleOperations(self._connection).resume(workspace, name))

    async def trigger(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> AsyncRun[Any]:
        """Start one run now, even if the schedule is paused or has an open run."""
        run_id = await ScheduleOperations(self._connection).trigger(workspace, name)
        return AsyncRun(self._connection, workspace, run_id)

    async def delete(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> None:
        """Remove a schedule that was made with `set`. Open runs go on."""
        await ScheduleOperations(self._connection).delete(workspace, name)

    async def list(self, *, workspace: str | None = None) -> builtins.list[ScheduleInfo]:
        """List the schedules of every workspace, unless one is named."""
        warn_of_padding([("`workspace`", workspace)])
        schedules = ScheduleOperations(self._connection)
        now = await schedules.now()
        return [describe_schedule(state, now) async for page in schedules.pages(workspace) for state in page]

    async def _described(self, state: ScheduleState) -> ScheduleInfo:
        return describe_schedule(state, await ScheduleOperations(self._connection).now())


class Limits(Blocking):
    """Workspaces' rate limits."""

    __slots__ = ()

    get = blocking(AsyncLimits.get)
    set = blocking(AsyncLimits.set)
    reset = blocking(AsyncLimits.reset)
    list = blocking(AsyncLimits.list)


class Workflows(Blocking):
    """Workflows' switches."""

    __slots__ = ()

    get = blocking(AsyncWorkflows.get)
    pause = blocking(AsyncWorkflows.pause)
    resume = blocking(AsyncWorkflows.resume)
    disable = blocking(AsyncWorkflows.disable)
    enable = blocking(AsyncWorkflows.enable)
    slow = blocking(AsyncWorkflows.slow)
    purge = blocking(AsyncWorkflows.purge)
    list = blocking(AsyncWorkflows.list)


class Schedules(Blocking):
    """What starts by the clock."""

    __slots__ = ()

    def trigger(self, name: str, *, workspace: str = DEFAULT_WORKSPACE) -> Run[Any]:
        """Start one run now, even if the schedule is paused or has an open run."""
        return Run(self._runner, self._runner.call(self._wrapped.trigger(name, workspace=workspace)))

    get = blocking(AsyncSchedules.get)
    set = blocking(AsyncSchedules.set)
    pause = blocking(AsyncSchedules.pause)
    resume = blocking(AsyncSchedules.resume)
    delete = blocking(AsyncSchedules.delete)
    list = blocking(AsyncSchedules.list)
