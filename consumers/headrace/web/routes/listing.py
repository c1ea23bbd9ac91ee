"""Finding runs."""

from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Query, Response
from pydantic import AwareDatetime

from headrace.client.description import RunDescription
from headrace.client.results import Page
from headrace.client.runs import RunFilter
from headrace.model.runs import Status
from headrace.web.contract import CurrentRequest, Cursor, Filter, PageSize, Routes, Segment
from headrace.web.problems import answer

routes = Routes("runs")


async def _listing(
    workflow: Filter = None,
    status: Annotated[list[Status] | None, Query()] = None,
    error_code: Filter = None,
    since: AwareDatetime | None = None,
) -> RunFilter:
    return RunFilter(None, workflow, status or (), error_code, since)


Listing = Annotated[RunFilter, Depends(_listing)]


@routes.add("GET /workspaces/{workspace}/runs", {200: Page[RunDescription]})
async def list_runs(
    request: CurrentRequest, workspace: Segment, where: Listing, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """List a workspace's runs, newest first."""
    return answer(await request.operations.runs.list(replace(where, workspace=workspace), limit=limit, cursor=cursor))


@routes.add("GET /runs", {200: Page[RunDescription]})
async def list_all_runs(
    request: CurrentRequest, where: Listing, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """List the runs of every workspace, newest first."""
    return answer(await request.operations.runs.list(where, limit=limit, cursor=cursor))
