"""The fleet as a whole: LAG and dead letters."""

from fastapi import Request, Response

from headrace.client.results import BulkResult, Counted, Page
from headrace.operations.backlog import Backlog
from headrace.operations.dead_letters import DeadLetter
from headrace.web.authentication import Caller
from headrace.web.contract import Body, Bound, CurrentRequest, Cursor, Filter, Name, PageSize, Routes, Segment
from headrace.web.history import History
from headrace.web.problems import answer
from headrace.web.warnings import warn

routes = Routes("fleet")


class Redrive(Body):
    """How to redrive. A letter that has been redriven is skipped, unless `again`."""

    again: bool = False


class RedriveAll(Redrive):
    """Which letters to redrive. What is not given matches every letter."""

    code: Name | None = None
    workspace: Name | None = None
    bound: Bound | None = None


@routes.add("GET /caller", {200: Caller})
async def show_caller(request: CurrentRequest) -> Response:
    """What the request's key may do."""
    return answer(request.caller)


@routes.add("GET /lag", {200: Backlog})
async def show_lag(request: CurrentRequest, ages: bool = True) -> Response:
    """LAG by lane and partition, beside held and due runs. `ages` costs a fetch from each partition that has LAG."""
    return answer(await request.operations.backlog.show(ages=ages))


@routes.add("GET /lag/history", {200: History})
async def show_lag_history(request: CurrentRequest, raw: Request, lane: Filter = None) -> Response:
    """What this server has sampled in the last 15 minutes: by lane, or by partition of one `lane`."""
    history = request.services.history
    if lane is not None and lane not in (lanes := history.lanes()):
        warn(raw, f"There is no lane {lane!r}; the lanes are: {', '.join(lanes)}")
    return answer(history.of(lane))


@routes.add("GET /dead-letters", {200: Page[DeadLetter]})
async def list_dead_letters(
    request: CurrentRequest, code: Filter = None, workspace: Filter = None, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """List dead letters, newest first. A page is short only at the end, or after 10 s of search by a filter."""
    return answer(
        await request.operations.dead_letters.list(code=code, workspace=workspace, limit=limit, cursor=cursor)
    )


@routes.add("GET /dead-letters/count", {200: Counted})
async def count_dead_letters(
    request: CurrentRequest, code: Filter = None, workspace: Filter = None, again: bool = False
) -> Response:
    """Count the letters that a redrive would try: those that have not been redriven, or with `again` all."""
    return answer(await request.operations.dead_letters.count(code=code, workspace=workspace, again=again))


@routes.add("POST /dead-letters/redrive", {200: BulkResult}, body=RedriveAll)
async def redrive_dead_letters(request: CurrentRequest) -> Response:
    body, letters = request.read(RedriveAll), request.operations.dead_letters
    return answer(
        await letters.redrive_all(code=body.code, workspace=body.workspace, again=body.again, bound=body.bound)
    )


@routes.add("POST /dead-letters/{id}/redrive", {200: BulkResult}, body=Redrive)
async def redrive_dead_letter(request: CurrentRequest, id: Segment) -> Response:
    """Send a dead letter back. 409, with the reason, if that cannot be."""
    return answer(await request.operations.dead_letters.redrive(id, again=request.read(Redrive).again))
