"""Finding runs, and changing all that are found."""

from dataclasses import replace
from datetime import datetime
from typing import Annotated

from fastapi import Depends, Query, Request, Response
from msgspec import Meta, field
from pydantic import AwareDatetime, BeforeValidator

from headrace.client.description import RunDescription
from headrace.client.filters import RunFilter, parse_statuses, parse_tags
from headrace.client.results import BulkResult, Counted, Page
from headrace.client.runs import Change
from headrace.model.errors import BadInput, Code
from headrace.model.messages import Tags
from headrace.model.runs import Status
from headrace.web.contract import Body, Bound, CurrentRequest, Cursor, Filter, Name, PageSize, Routes, Segment
from headrace.web.problems import ProblemError, answer
from headrace.web.request import ApiRequest

routes = Routes("runs")

_AnyCase = Annotated[Status, BeforeValidator(lambda text: text.strip().upper())]
_To = Annotated[Change | None, Query(description="Count only the runs that this change applies to.")]


class ChangeRuns(Body):
    """Which runs to change. With no filter, `all` must be true. Only a cancel takes `force`, which skips clean-up."""

    workflow: Name | None = None
    status: Annotated[list[str] | str, Meta(examples=[["FAILED"]])] | None = None
    error_code: Name | None = None
    since: Annotated[datetime, Meta(tz=True)] | None = None
    tags: Tags = field(default_factory=dict)
    run_id: Name | None = None
    all: bool = False
    bound: Bound | None = None
    force: bool = False


async def _listing(
    workflow: Filter = None,
    status: Annotated[list[_AnyCase] | None, Query()] = None,
    error_code: Filter = None,
    since: AwareDatetime | None = None,
    tag: Annotated[list[str] | None, Query(description="`name:value`. A run must have all that are given.")] = None,
    run_id: Filter = None,
) -> RunFilter:
    return RunFilter(None, workflow, status or (), error_code, since, parse_tags(tag or (), "`tag`", ":"), run_id)


Listing = Annotated[RunFilter, Depends(_listing)]


@routes.add("GET /workspaces/{workspace}/runs", {200: Page[RunDescription]})
async def list_runs(
    request: CurrentRequest, workspace: Segment, where: Listing, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """List a workspace's runs, newest first. With several filters a page may be short, and still have a `cursor`."""
    return answer(await request.operations.runs.list(replace(where, workspace=workspace), limit=limit, cursor=cursor))


@routes.add("GET /runs", {200: Page[RunDescription]})
async def list_all_runs(
    request: CurrentRequest, where: Listing, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """List the runs of every workspace, newest first."""
    return answer(await request.operations.runs.list(where, limit=limit, cursor=cursor))


@routes.add("GET /workspaces/{workspace}/run-count", {200: Counted})
async def count_runs(request: CurrentRequest, workspace: Segment, where: Listing, to: _To = None) -> Response:
    return answer(await request.operations.runs.count_to(to, replace(where, workspace=workspace)))


@routes.add("GET /run-count", {200: Counted})
async def count_all_runs(request: CurrentRequest, where: Listing, to: _To = None) -> Response:
    """Count runs in every workspace."""
    return answer(await request.operations.runs.count_to(to, where))


@routes.add("POST /workspaces/{workspace}/bulk/{change}", {200: BulkResult}, body=ChangeRuns)
async def change_runs(request: CurrentRequest, raw: Request, workspace: Segment, change: Change) -> Response:
    """Cancel the matching runs that are unfinished, retry the failed ones, or restart those that have ended."""
    return answer(await _change(request, raw, workspace, change))


@routes.add("POST /bulk/{change}", {200: BulkResult}, body=ChangeRuns)
async def change_all_runs(request: CurrentRequest, raw: Request, change: Change) -> Response:
    """Cancel, retry or restart the matching runs of every workspace."""
    return answer(await _change(request, raw, None, change))


async def _change(request: ApiRequest, raw: Request, workspace: str | None, change: Change) -> BulkResult:
    if raw.query_params:
        # Ignoring what was meant as a filter would change more runs than were meant.
        raise ProblemError(422, "INVALID_PARAMETER", "This route takes no query; its filters go in the body")
    body, runs = request.read(ChangeRuns), request.operations.runs
    statuses = tuple(parse_statuses(body.status))
    where = RunFilter(workspace, body.workflow, statuses, body.error_code, body.since, body.tags, body.run_id)
    if where == RunFilter(workspace) and not body.all:
        raise BadInput(
            Code.INVALID_INPUT, f'give a filter such as `workflow` or `tags`, or "all": true to {change} every run'
        )
    if change == "cancel":
        return await runs.cancel_all(where, force=body.force, bound=body.bound)
    if body.force:
        raise BadInput(Code.INVALID_INPUT, "only a cancel takes `force`")
    return await (runs.retry_all if change == "retry" else runs.restart_all)(where, bound=body.bound)
