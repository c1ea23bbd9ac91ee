"""Trying a draft of a flow, and the path that a flow's run has taken."""

from collections.abc import Awaitable
from typing import Annotated, Any

from fastapi import Response
from msgspec import Meta, Raw, field

from headrace.flows.trial import Samples, Trial
from headrace.model import payloads
from headrace.operations.flow_paths import RunPath, run_path, trial
from headrace.operations.flow_processes import TooManyWaiting
from headrace.web.bodies import busy
from headrace.web.contract import Body, CurrentRequest, Managing, Routes, Segment, null
from headrace.web.problems import answer
from headrace.web.request import checked
from headrace.web.routes.runs import RUN, stored_head

routes = Routes("flows")


class TryFlow(Body):
    """A draft and its samples. `steps` and `errors` are by a step's id or, if it has none, its place."""

    flow: Annotated[str | dict[str, Any], Meta(description="The YAML or JSON as text, or the document itself")]
    input: Raw = field(default_factory=null)
    steps: Annotated[dict[str, Raw], Meta(description="The values that steps give")] = field(default_factory=dict)
    errors: Annotated[dict[str, str], Meta(description="The messages that steps fail with")] = field(
        default_factory=dict
    )


@routes.add("POST /workspaces/{workspace}/flow-trial", {200: Trial}, body=TryFlow)
async def try_flow(request: Managing, workspace: Segment) -> Response:
    """Run a draft on samples. Nothing is stored, and no offered step, URL, row, form or sub-process is reached."""
    body = request.read(TryFlow)
    steps = {label: payloads.decode(checked(value, "steps")) for label, value in body.steps.items()}
    samples = Samples(payloads.decode(checked(body.input, "input")), steps, body.errors)
    return await _answered(trial(request.services.flow_processes, body.flow, samples, workspace))


@routes.add(f"GET {RUN}/path", {200: RunPath})
async def show_path(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """The steps that a flow's run has come to, with their values. 409 for a run that is not a flow's.
    A key without `manage` gets no arguments, no values that the flow computed, and only the shape of the document.
    """
    head, caller = await stored_head(request, workspace, run_id), request.caller
    in_full = caller.manage or caller.workspace is None
    processes, store = request.services.flow_processes, request.connection.store
    return await _answered(run_path(processes, store, head, in_full=in_full))


async def _answered(json: Awaitable[bytes]) -> Response:
    try:
        return answer(Raw(await json))
    except TooManyWaiting as error:
        raise busy(str(error)) from None
