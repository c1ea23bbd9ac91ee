"""A workspace's flows. All but the list needs an operator's key, or one made with --manage."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import Query, Response

from headrace.client.flows import AsyncFlows, FlowInfo, FlowText, VersionInfo
from headrace.client.results import Page
from headrace.model.flows import FlowMistake, Offers
from headrace.web.contract import Body, CurrentRequest, Managing, Routes, Segment
from headrace.web.problems import answer
from headrace.web.request import ApiRequest

routes = Routes("flows")

FLOW = "/workspaces/{workspace}/flows/{name}"
_MOST_VERSIONS = 999_999_999
_A_FLOW = {
    "required": True,
    "description": "The flow, as `topics/flow.schema.json` describes it.",
    "content": {"application/yaml": {"schema": {"type": "string"}}, "application/json": {"schema": {"type": "object"}}},
}


@dataclass(frozen=True)
class ShownFlow(FlowInfo):
    """A flow, with the version that is in force or the one that was asked for."""

    shown: FlowText


class FlowCheck(msgspec.Struct):
    """`document` is the flow as it was read, even if it has mistakes; null if it could not be read."""

    mistakes: list[FlowMistake]
    document: Any


class Rollback(Body):
    """With no `to`, the version before the one in force."""

    to: Annotated[int, msgspec.Meta(ge=1, le=_MOST_VERSIONS)] | None = None


class FlowOffers(msgspec.Struct):
    """What flows may name."""

    steps: tuple[str, ...]
    workflows: tuple[str, ...]
    worksheets: tuple[str, ...]


def flows_of(request: ApiRequest, workspace: str) -> AsyncFlows:
    return AsyncFlows(request.connection, partial(request.services.flow_checks.run, workspace), request.caller.key_id)


@routes.add("GET /workspaces/{workspace}/flows", {200: Page[FlowInfo]})
async def list_flows(request: CurrentRequest, workspace: Segment) -> Response:
    """List the flows, by name."""
    return answer(Page(await flows_of(request, workspace).list(workspace=workspace)))


@routes.add(f"GET {FLOW}", {200: ShownFlow})
async def show_flow(
    request: Managing,
    workspace: Segment,
    name: Segment,
    version: Annotated[int | None, Query(ge=1, le=_MOST_VERSIONS)] = None,
) -> Response:
    """Show a flow with its text."""
    flows = flows_of(request, workspace)
    info = await flows.get(name, workspace=workspace)
    return answer(
        ShownFlow(**vars(info), shown=await flows.show(name, version=version or info.version, workspace=workspace))
    )


@routes.add(f"GET {FLOW}/versions", {200: Page[VersionInfo]})
async def list_flow_versions(request: Managing, workspace: Segment, name: Segment) -> Response:
    """List a flow's latest hundred versions, newest first."""
    return answer(Page(await flows_of(request, workspace).versions(name, workspace=workspace)))


@routes.add(f"PUT {FLOW}", {200: FlowInfo}, other_body=_A_FLOW)
async def publish_flow(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Publish a flow, whose `name` must be the path's. 422 has each mistake on a line of its `detail`."""
    return answer(await flows_of(request, workspace)._publish_as(name, request.body, workspace))


@routes.add("POST /workspaces/{workspace}/flow-check", {200: FlowCheck}, other_body=_A_FLOW)
async def check_flow(request: Managing, workspace: Segment) -> Response:
    """Find every mistake in a flow. It changes nothing."""
    document, mistakes = await flows_of(request, workspace)._examine(request.body, workspace)
    return answer(FlowCheck(mistakes, document and document.content))


@routes.add("GET /workspaces/{workspace}/flow-offers", {200: FlowOffers})
async def show_flow_offers(request: Managing, workspace: Segment) -> Response:
    """List the steps, workflows and worksheets that flows may name."""
    offers = await request.connection.store.flows.offers() or Offers()
    return answer(FlowOffers(offers.steps, offers.workflows, offers.worksheets))


@routes.add(f"POST {FLOW}/rollback", {200: FlowInfo}, body=Rollback)
async def roll_flow_back(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Put another version in force."""
    return answer(await flows_of(request, workspace).rollback(name, to=request.read(Rollback).to, workspace=workspace))


@routes.add(f"POST {FLOW}/disable", {200: FlowInfo})
async def disable_flow(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Stop a flow's triggers, and refuse its starts."""
    request.read(Body)
    return answer(await flows_of(request, workspace).disable(name, workspace=workspace))


@routes.add(f"POST {FLOW}/enable", {200: FlowInfo})
async def enable_flow(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Undo a disable."""
    request.read(Body)
    return answer(await flows_of(request, workspace).enable(name, workspace=workspace))


@routes.add(f"DELETE {FLOW}", {204: None})
async def delete_flow(request: Managing, workspace: Segment, name: Segment) -> Response:
    """Delete a flow that no other starts. Its runs go on."""
    await flows_of(request, workspace).delete(name, workspace=workspace)
    return Response(status_code=204)
