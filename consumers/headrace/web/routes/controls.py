"""Limits, workflows' switches and locks. A workspace may read its limits and switches; operators change them."""

from typing import Annotated, Literal

import msgspec
from fastapi import Query, Response
from msgspec import Meta

from headrace.client.limits import Sort, WorkspaceLimits
from headrace.client.locks import DEFAULT_TTL_SECONDS, LockHolder, LockInfo
from headrace.client.results import BulkResult, Page
from headrace.client.workflows import PAGE, Switches, WorkflowSummary
from headrace.web.contract import Body, Bound, CurrentRequest, Cursor, Name, PageSize, Routes, Search, Segment
from headrace.web.problems import ProblemError, answer

routes = Routes("controls")

_LOCK = "/workspaces/{workspace}/locks/{key}"
_Rate = Annotated[str, Meta(max_length=40, examples=["100/min", "unlimited"])]
_Seconds = Annotated[float, Meta(gt=0)]


class SetLimits(Body):
    """A workspace's new limits. One that is not given stays as it is."""

    soft: _Rate | None = None
    hard: _Rate | None = None


class Switch(Body):
    """Where a switch applies. With no workspace, it holds in all of them."""

    workspace: Name | None = None


class Pause(Switch):
    """A pause. With no `seconds`, it lasts until the workflow is resumed. With no workspace, it holds in all."""

    seconds: _Seconds | None = None


class Turn(Switch):
    """With no workspace, resuming and enabling also turn off workspaces' own switches, unless `keep_own`."""

    keep_own: bool = False


class Purge(Switch):
    """Whose held runs to cancel. A `bound` comes from a count of this workflow's NOT_STARTED runs."""

    bound: Bound | None = None


class SetLock(Body):
    """A hold on a lock. The `token` that taking it gave renews it. A `ttl` of null never lapses."""

    value: Name = "started"
    ttl: _Seconds | None = DEFAULT_TTL_SECONDS
    token: int | None = None


class Unlocked(msgspec.Struct):
    """Whether the lock was freed. It is false if there was no such hold."""

    freed: bool


@routes.add("GET /limits", {200: Page[WorkspaceLimits]})
async def list_limits(
    request: CurrentRequest, search: Search = None, sort: Sort = "name", limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """Every workspace, with its tokens and held runs. `sort=held` puts those with the most held runs first."""
    return answer(await request.operations.limits.list(search=search, sort=sort, limit=limit, cursor=cursor))


@routes.add("GET /workspaces/{workspace}/limits", {200: WorkspaceLimits})
async def show_limits(request: CurrentRequest, workspace: Segment) -> Response:
    return answer(await request.operations.limits.show(workspace))


@routes.add("PATCH /limits/{workspace}", {200: WorkspaceLimits}, body=SetLimits)
async def set_limits(request: CurrentRequest, workspace: Segment) -> Response:
    body = request.read(SetLimits)
    return answer(await request.operations.limits.set(workspace, soft=body.soft, hard=body.hard))


@routes.add("DELETE /limits/{workspace}", {200: WorkspaceLimits})
async def reset_limits(request: CurrentRequest, workspace: Segment) -> Response:
    """Give a workspace the fleet's limits again."""
    return answer(await request.operations.limits.reset(workspace))


@routes.add("GET /workflows", {200: Page[WorkflowSummary]})
async def list_all_workflows(
    request: CurrentRequest, search: Search = None, limit: PageSize = PAGE, cursor: Cursor = None
) -> Response:
    """List workflows with their queues, summed over all workspaces."""
    return answer(await request.operations.workflows.list(search=search, limit=limit, cursor=cursor))


@routes.add("GET /workspaces/{workspace}/workflows", {200: Page[WorkflowSummary]})
async def list_workflows(
    request: CurrentRequest, workspace: Segment, search: Search = None, limit: PageSize = PAGE, cursor: Cursor = None
) -> Response:
    return answer(
        await request.operations.workflows.list(workspace=workspace, search=search, limit=limit, cursor=cursor)
    )


@routes.add("POST /workflows/{workflow}/pause", {200: Switches}, body=Pause)
async def pause_workflow(request: CurrentRequest, workflow: Segment) -> Response:
    """Hold new runs. Those that have begun go on."""
    body = request.read(Pause)
    return answer(await request.operations.workflows.pause(workflow, workspace=body.workspace, duration=body.seconds))


@routes.add("POST /workflows/{workflow}/purge", {200: BulkResult}, body=Purge)
async def purge_workflow(request: CurrentRequest, workflow: Segment) -> Response:
    """Cancel the runs that are held now."""
    body = request.read(Purge)
    return answer(await request.operations.workflows.purge(workflow, workspace=body.workspace, bound=body.bound))


@routes.add("POST /workflows/{workflow}/{switch}", {200: Switches}, body=Turn)
async def switch_workflow(
    request: CurrentRequest, workflow: Segment, switch: Literal["resume", "disable", "enable"]
) -> Response:
    """Resume, disable or enable a workflow. A disabled workflow's new runs are recorded as cancelled."""
    body, workflows = request.read(Turn), request.operations.workflows
    if switch == "disable":
        return answer(await workflows.disable(workflow, workspace=body.workspace))
    change = workflows.resume if switch == "resume" else workflows.enable
    return answer(await change(workflow, workspace=body.workspace, keep_own=body.keep_own))


@routes.add("GET /locks", {200: Page[LockInfo]})
async def list_all_locks(request: CurrentRequest, limit: PageSize = 50, cursor: Cursor = None) -> Response:
    """List the locks that are held or waited for, in every workspace."""
    return answer(await request.operations.locks.page(limit=limit, cursor=cursor))


@routes.add("GET /workspaces/{workspace}/locks", {200: Page[LockInfo]})
async def list_locks(
    request: CurrentRequest, workspace: Segment, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    return answer(await request.operations.locks.page(workspace=workspace, limit=limit, cursor=cursor))


@routes.add(f"GET {_LOCK}", {200: LockInfo})
async def show_lock(request: CurrentRequest, workspace: Segment, key: Segment) -> Response:
    """Show who holds a lock and who waits for it. 404 if it is free."""
    if (lock := await request.operations.locks.get(key, workspace=workspace)) is None:
        raise ProblemError(404, "LOCK_FREE", f"Nothing holds or waits for the lock {key}")
    return answer(lock)


@routes.add(f"PUT {_LOCK}", {200: LockHolder}, body=SetLock)
async def set_lock(request: CurrentRequest, workspace: Segment, key: Segment) -> Response:
    """Hold a lock from outside a workflow. 409 if it is taken."""
    body = request.read(SetLock)
    return answer(
        await request.operations.locks.set(key, body.value, ttl=body.ttl, token=body.token, workspace=workspace)
    )


@routes.add(f"DELETE {_LOCK}", {200: Unlocked})
async def unset_lock(
    request: CurrentRequest, workspace: Segment, key: Segment, token: Annotated[int | None, Query(ge=1)] = None
) -> Response:
    """Free a lock that was set from outside. 409 if a run holds it."""
    return answer(Unlocked(await request.operations.locks.unset(key, token=token, workspace=workspace)))
