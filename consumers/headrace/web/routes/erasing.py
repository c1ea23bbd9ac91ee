"""Deleting runs, erasing workspaces, and retention. Each change needs an operator's key, or one made with --manage."""

import msgspec
from fastapi import Response

from headrace.client.deletion import NoSuchRun, delete_run
from headrace.client.results import Page
from headrace.client.retention import RetentionPolicy
from headrace.client.workspaces import Erasure
from headrace.model.errors import BadInput, Code
from headrace.web.contract import Body, CurrentRequest, Managing, Name, Routes, Segment
from headrace.web.problems import ProblemError, answer
from headrace.web.request import ApiRequest

routes = Routes("erasing")


class Deleted(msgspec.Struct):
    """How many runs were deleted: the run and the children that it awaited. 0 if that had been done already."""

    deleted: int


class Erase(Body):
    """`confirm` repeats the workspace's name."""

    confirm: Name


class SetRetention(Body):
    """`keep` is a duration such as 12h, of at least an hour, or null to remove the rule."""

    keep: Name | None
    workflow: Name | None = None


@routes.add("DELETE /workspaces/{workspace}/runs/{run_id}", {200: Deleted})
async def delete_a_run(request: Managing, workspace: Segment, run_id: Segment) -> Response:
    """Delete a finished run and the children that it awaited. 409, with the reason, if that cannot be."""
    try:
        return answer(Deleted(await delete_run(request.connection, workspace, run_id)))
    except NoSuchRun as error:
        raise ProblemError(404, Code.RUN_NOT_FOUND, str(error)) from None


@routes.add("GET /erasures", {200: Page[Erasure]})
async def list_erasures(request: CurrentRequest) -> Response:
    """List the closed workspaces."""
    return answer(Page(await request.operations.workspaces.closed()))


@routes.add("GET /workspaces/{workspace}/erasure", {200: Erasure})
async def show_erasure(request: CurrentRequest, workspace: Segment) -> Response:
    return answer(await request.operations.workspaces.describe(workspace))


@routes.add("POST /workspaces/{workspace}/erasure", {202: Erasure}, body=Erase)
async def erase_workspace(request: Managing, workspace: Segment) -> Response:
    """Close the workspace. A worker then removes all that it has, for good, its keys included."""
    if request.read(Erase).confirm != workspace:
        raise BadInput(Code.INVALID_INPUT, "`confirm` must be the workspace's name; nothing was done")
    erasure = await request.operations.workspaces.erase(workspace, wait=False)
    request.services.closed.note(workspace)
    return answer(erasure, 202)


@routes.add("POST /workspaces/{workspace}/reopen", {200: Erasure})
async def reopen_workspace(request: CurrentRequest, workspace: Segment) -> Response:
    """Let an erased workspace be used again. For operators only; 409 until the erasure is finished."""
    request.read(Body)
    if request.caller.workspace is not None:
        raise ProblemError(403, "FORBIDDEN", "Only an operator's key can reopen a workspace")
    return answer(await request.operations.workspaces.reopen(workspace))


@routes.add("GET /retention", {200: RetentionPolicy})
async def show_retention(request: CurrentRequest) -> Response:
    return answer(await request.operations.retention.show())


@routes.add("PUT /retention", {200: RetentionPolicy}, body=SetRetention)
async def set_retention(request: Managing) -> Response:
    """Set how long a workflow's finished runs are kept, in workspaces with no rule of their own."""
    return await _set_retention(request, None)


@routes.add("GET /workspaces/{workspace}/retention", {200: RetentionPolicy})
async def show_workspace_retention(request: CurrentRequest, workspace: Segment) -> Response:
    return answer(await request.operations.retention.show(workspace))


@routes.add("PUT /workspaces/{workspace}/retention", {200: RetentionPolicy}, body=SetRetention)
async def set_workspace_retention(request: Managing, workspace: Segment) -> Response:
    """Set how long a workspace's finished runs are kept. Those that are older already are deleted within a minute."""
    return await _set_retention(request, workspace)


async def _set_retention(request: ApiRequest, workspace: str | None) -> Response:
    body, retention = request.read(SetRetention), request.operations.retention
    if body.keep is None:
        await retention.reset(workspace=workspace, workflow=body.workflow)
    else:
        await retention.set(body.keep, workspace=workspace, workflow=body.workflow)
    return answer(await retention.show(workspace))
