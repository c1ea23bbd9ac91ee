"""Limits on steps. They span workspaces, so only operators see and change them."""

from collections.abc import Awaitable
from typing import Annotated, Literal

from fastapi import Response
from msgspec import Meta

from headrace.client.results import Page
from headrace.client.step_limits import StepLimit, UnknownLimit
from headrace.model.step_limits import MAX_CONCURRENCY
from headrace.web.contract import Body, CurrentRequest, Routes, Segment
from headrace.web.problems import ProblemError, answer

routes = Routes("step-limits")


class SetStepLimit(Body):
    """Values in place of the code's. One that is not given stays as it is."""

    rate: Annotated[str, Meta(max_length=40, examples=["10/s", "unlimited"])] | None = None
    concurrency: Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)] | Literal["unlimited"] | None = None


@routes.add("GET /step-limits", {200: Page[StepLimit]})
async def list_step_limits(request: CurrentRequest) -> Response:
    """List the limits on steps, with what is in use and what waits. They come in one page."""
    return answer(Page(await request.operations.step_limits.list(), None))


@routes.add("GET /step-limits/{name}", {200: StepLimit})
async def show_step_limit(request: CurrentRequest, name: Segment) -> Response:
    """Show a limit and its busiest divisions."""
    return await _answer(request.operations.step_limits.show(name))


@routes.add("PATCH /step-limits/{name}", {200: StepLimit}, body=SetStepLimit)
async def set_step_limit(request: CurrentRequest, name: Segment) -> Response:
    body = request.read(SetStepLimit)
    return await _answer(request.operations.step_limits.set(name, rate=body.rate, concurrency=body.concurrency))


@routes.add("DELETE /step-limits/{name}", {200: StepLimit})
async def reset_step_limit(request: CurrentRequest, name: Segment) -> Response:
    """Give a limit the code's values again."""
    return await _answer(request.operations.step_limits.reset(name))


async def _answer(limit: Awaitable[StepLimit]) -> Response:
    try:
        return answer(await limit)
    except UnknownLimit as error:
        raise ProblemError(404, "NOT_FOUND", str(error)) from None
