"""What operators do to schedules."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec import Raw

from headrace.client.connection import Connection, new_id
from headrace.client.description import as_datetime
from headrace.engine.rules import schedules
from headrace.model.errors import Refused
from headrace.model.messages import Start
from headrace.model.payloads import check_name
from headrace.model.runs import scoped
from headrace.model.schedules import CatchUp, Overlap, Plan, ScheduleState
from headrace.model.topics import BUTTON
from headrace.sdk.schedules import check_schedule_name
from headrace.store.schedules import ScheduleStore

# Workers vouch for their code's schedules three times in this span.
_UNSERVED_MS = 60_000


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule, with its next tick and its last run. `by` says whether the app's code declares it."""

    workspace: str
    name: str
    workflow: str
    cron: str | None
    tz: str
    every_seconds: int | None
    state: Literal["active", "paused", "no worker"]
    next: datetime | None
    last_run: str | None
    skipped: int
    overlap: Overlap
    catch_up: CatchUp
    by: Literal["code", "operator"]


def describe_schedule(state: ScheduleState, now: int) -> ScheduleInfo:
    plan = state.plan
    unserved = state.seen is not None and now - state.seen > _UNSERVED_MS
    return ScheduleInfo(
        workspace=state.workspace,
        name=state.name,
        workflow=plan.workflow,
        cron=plan.cron,
        tz=plan.tz,
        every_seconds=None if plan.every_ms is None else plan.every_ms // 1000,
        state="paused" if state.paused else "no worker" if unserved else "active",
        next=None if state.paused else as_datetime(state.next_tick),
        last_run=state.last_run,
        skipped=state.skipped,
        overlap=plan.overlap,
        catch_up=plan.catch_up,
        by="operator" if state.seen is None else "code",
    )


class ScheduleOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._store = ScheduleStore(connection.store.database)

    async def now(self) -> int:
        await self._connection.store.database.sync_clock()
        return self._connection.store.now()

    def pages(self, workspace: str | None = None) -> AsyncIterator[list[ScheduleState]]:
        return self._store.pages(None if workspace is None else check_name(workspace, "workspace"))

    async def find(self, workspace: str, name: str) -> ScheduleState | None:
        return await self._store.get(_key(workspace, name))

    async def pause(self, workspace: str, name: str) -> ScheduleState:
        return await self._change(workspace, name, schedules.paused)

    async def resume(self, workspace: str, name: str) -> ScheduleState:
        now = await self.now()
        return await self._change(workspace, name, lambda state: schedules.resumed(state, now))

    async def trigger(self, workspace: str, name: str) -> str:
        """Start a manual run, outside the overlap rule. Returns its id."""
        state = await self._get(workspace, name)
        plan, run_id = state.plan, f"{name}-manual-{new_id()}"
        start = Start(
            workspace=workspace,
            workflow=plan.workflow,
            run_id=run_id,
            input=Raw(plan.input),
            types=plan.types,
            only_python=state.seen is not None,
        )
        await self._connection.send([self._connection.outgoing(BUTTON, run_id, start)])
        return run_id

    async def set(self, workspace: str, name: str, plan: Plan) -> ScheduleState:
        check_name(plan.workflow, "the workflow's name")
        key, now = _key(workspace, name), await self.now()
        await self._connection.prepare(workspace)
        blank = ScheduleState(key=key, workspace=workspace, name=name, plan=plan, revision=new_id())
        if await self._store.add(new := schedules.planned(blank, plan, now)):
            return new
        return await self._change(workspace, name, lambda state: schedules.planned(_made_by_operator(state), plan, now))

    async def delete(self, workspace: str, name: str) -> None:
        await self._store.remove(_made_by_operator(await self._get(workspace, name)))

    async def _get(self, workspace: str, name: str) -> ScheduleState:
        if (state := await self.find(workspace, name)) is None:
            raise Refused(f"The workspace {workspace} has no schedule {name}; see `headrace schedules list`")
        return state

    async def _change(
        self, workspace: str, name: str, change: Callable[[ScheduleState], ScheduleState]
    ) -> ScheduleState:
        while not (stored := await self._store.change([change(await self._get(workspace, name))], new_id())):
            pass
        return stored[0]


def _key(workspace: str, name: str) -> str:
    return scoped(check_name(workspace, "workspace"), check_schedule_name(name))


def _made_by_operator(state: ScheduleState) -> ScheduleState:
    if state.seen is not None:
        raise Refused(f"The schedule {state.name} comes from the app's code: change it there, or pause it")
    return state
