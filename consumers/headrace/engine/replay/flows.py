"""A flow as a workflow's definition. Those in use are kept, up to a size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from headrace.engine.replay.context import RunContext
from headrace.engine.replay.flow_host import EngineHost
from headrace.engine.replay.generation import Mismatch
from headrace.engine.replay.loading import Loading
from headrace.flows.definition import Flow
from headrace.flows.expressions import can_evaluate
from headrace.flows.interpreter import FlowRun, Visit
from headrace.model.durations import to_datetime
from headrace.model.flows import FlowVersion
from headrace.model.runs import Head
from headrace.sdk.app import WorkflowDefinition
from headrace.sdk.catalog import Catalog
from headrace.sdk.signatures import Signature

# Of JSON, which takes some ten times as much once it is parsed.
_KEPT_BYTES = 4_000_000
_MakeHost = Callable[[RunContext, Catalog, Flow], EngineHost]


def _any_flow(ctx: Any, input: Any) -> Any: ...


_SIGNATURE = Signature(_any_flow, 1, "the flow")


def find_flow(catalog: Catalog, head: Head) -> Loading[WorkflowDefinition]:
    """Raises Mismatch if this worker cannot run it."""
    version = FlowVersion(head.workspace, head.workflow, head.flow or 0)
    if not can_evaluate():
        raise Mismatch("a worker that has the extra `headrace[flows]`")
    # An erased workspace's numbers are used again, so a mark of the content tells the two apart.
    if (kept := catalog.flows.pop(key := (version, head.flow_mark), None)) is not None:
        return catalog.flows.setdefault(key, kept)[0]
    if (document := (yield version)) is None:
        raise Mismatch(f"version {version.version} of its flow, which is not in MongoDB")
    definition = definition_of_flow(catalog, document, version.version)
    if key not in catalog.flows:
        catalog.flows[key] = definition, len(document)
        catalog.flow_bytes += len(document)
    while catalog.flow_bytes > _KEPT_BYTES:
        catalog.flow_bytes -= catalog.flows.pop(next(iter(catalog.flows)))[1]
    return definition


def definition_of_flow(
    catalog: Catalog, document: bytes, version: int, visits: list[Visit] | None = None, host: _MakeHost = EngineHost
) -> WorkflowDefinition:
    """With `visits`, it is for one replay, whose path is noted there."""
    try:
        flow = Flow(msgspec.json.decode(document))
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
        raise Mismatch(f"a worker that can read version {version} of its flow") from None
    definition = WorkflowDefinition(
        partial(_run, catalog, flow, visits, host), flow.name, version, deadline_ms=flow.deadline_ms
    )
    definition.signature = _SIGNATURE
    return definition


async def _run(
    catalog: Catalog, flow: Flow, visits: list[Visit] | None, host: _MakeHost, ctx: RunContext, input: Any
) -> Any:
    head = ctx._head
    run = {"id": head.run_id, "workspace": head.workspace, "started": to_datetime(head.not_before or head.created)}
    return await FlowRun(flow, host(ctx, catalog, flow), run, visits)(input)
