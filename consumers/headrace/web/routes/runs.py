"""Starting, showing and repairing runs."""

import asyncio
import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

import msgspec
from fastapi import Query, Response
from msgspec import Meta, Raw, field

from headrace.client.connection import new_id
from headrace.client.description import FullRunDescription, RunDescription, describe_fully
from headrace.client.repair import Rerun, fork, restart
from headrace.client.retry import retry
from headrace.client.run_detail import UnreadMail
from headrace.client.timeline import Span
from headrace.model.encrypted import shown_json
from headrace.model.errors import Code
from headrace.model.features import Feature
from headrace.model.messages import Start, Tags
from headrace.model.payloads import NULL
from headrace.model.runs import ENDINGS, Head, Status, scoped
from headrace.model.topics import START_LANES
from headrace.store.saved_state import read_state
from headrace.web.contract import Body, CurrentRequest, Name, Routes, Segment, Wait, null
from headrace.web.large_values import LargeAnswer
from headrace.web.paths import API, to_segment
from headrace.web.problems import ProblemError, answer
from headrace.web.request import ApiRequest, checked

routes = Routes("runs")

RUN = "/workspaces/{workspace}/runs/{run_id}"
Brief = Annotated[bool, Query(description="Give an input or result of over 900 KB as a short text that says its size")]


class StartRun(Body):
    """A run to start. A run id that exists starts nothing. The lane `button` is for manual runs, `batch` for bulk."""

    workflow: Name
    input: Raw = field(default_factory=null)
    run_id: Name | None = None
    lane: Literal["main", "button", "batch"] = "main"
    key: Annotated[Name, Meta(description="The Kafka key, in place of the run id")] | None = None
    at: Annotated[datetime, Meta(tz=True, description="Start no earlier than this")] | None = None
    deadline: Annotated[float, Meta(gt=0, description="Seconds until the run is stopped")] | None = None
    tags: Tags | None = None


class Started(msgspec.Struct):
    """Kafka has the start. The status is UNKNOWN unless the request waited and saw the run."""

    workspace: str
    run_id: str
    status: Status


@dataclass(frozen=True, kw_only=True)
class Run(FullRunDescription):
    """A run with its input and result. `result` is null until the run has completed."""

    input: Raw
    result: Raw


class Timeline(msgspec.Struct):
    """A run's history. If `truncated`, the journal is longer, and these are the spans and children of its end."""

    spans: list[Span]
    children: list[RunDescription]
    truncated: bool
    unread: list[UnreadMail]
    more_unread: bool
    no_retry: Annotated[str | None, Meta(description="Why a failed run cannot be retried, if it cannot")]


class State(msgspec.Struct):
    """An entity's saved fields, or what a workflow last gave to `ctx.set_state`. Null until there is any."""

    state: Raw


class ForkRun(Body):
    """A fork from a call such as `charge#1`. With no `run_id`, the same request always gives the same run."""

    from_step: Annotated[str, Meta(min_length=1)]
    run_id: Name | None = None


class RestartRun(Body):
    """A restart, by default with the run's own input. With no `run_id`, the same request gives the same run."""

    input: Raw = field(default_factory=Raw)
    run_id: Name | None = None


async def start_without_waiting(request: ApiRequest, workspace: str) -> Response:
    return _accepted(Started(workspace, await _start(request, workspace), Status.UNKNOWN))


@routes.add("POST /workspaces/{workspace}/runs", {200: Run, 202: Started}, body=StartRun, idempotent=True)
async def start_run(request: CurrentRequest, workspace: Segment, wait: Wait = 0) -> Response:
    """Start a run. 202 once Kafka has acknowledged it; with `wait`, 200 and the run if that has ended in time."""
    if not wait:
        return await start_without_waiting(request, workspace)
    run_id = await _start(request, workspace)
    head = await _ended(request, scoped(workspace, run_id), wait)
    if head is not None and head.status in ENDINGS:
        return await _run(request, head)
    return _accepted(Started(workspace, run_id, head.status if head else Status.UNKNOWN))


@routes.add(f"GET {RUN}", {200: Run})
async def show_run(
    request: CurrentRequest, workspace: Segment, run_id: Segment, wait: Wait = 0, brief: Brief = False
) -> Response:
    """Show a run. 404 until a worker has stored it. With `wait`, it answers when the run ends or the time is up,
    and for a MERGED start with the run that took its place.
    """
    head = _found(await _ended(request, scoped(workspace, run_id), wait), workspace, run_id)
    return await _run(request, head, brief=brief)


@routes.add(f"GET {RUN}/timeline", {200: Timeline})
async def show_timeline(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Steps, waits, children and unread mail."""
    detail = await request.operations.runs.show(run_id, workspace=workspace)
    if detail.run.status is Status.UNKNOWN and not detail.unread:
        _found(None, workspace, run_id)
    return answer(
        Timeline(detail.timeline, detail.children, detail.truncated, detail.unread, detail.more_unread, detail.no_retry)
    )


@routes.add(f"GET {RUN}/state", {200: State})
async def show_state(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Read a run's state straight from storage."""
    head = await stored_head(request, workspace, run_id)
    data, _ = await read_state(request.connection.store, head.key)
    return answer(State(Raw(data or NULL)))


@routes.add(f"POST {RUN}/fork", {202: Rerun}, body=ForkRun, idempotent=True)
async def fork_run(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Start a new run that reuses the results from before a call. 409, with the reason, if that is not safe."""
    body, head = request.read(ForkRun), await stored_head(request, workspace, run_id)
    return _accepted(await fork(request.connection, head, body.from_step, body.run_id or _keyed_id(request)))


@routes.add(f"POST {RUN}/restart", {202: Rerun}, body=RestartRun, idempotent=True)
async def restart_run(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Start a new run of the same workflow that reuses nothing."""
    body, head = request.read(RestartRun), await stored_head(request, workspace, run_id)
    input = bytes(checked(body.input, "input", large=True)) or None
    return _accepted(await restart(request.connection, head, input, body.run_id or _keyed_id(request)))


@routes.add(f"POST {RUN}/retry", {200: Run})
async def retry_run(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Go on from the step that failed. 409, with the reason, if that cannot be."""
    request.read(Body)
    await retry(request.connection.store, await stored_head(request, workspace, run_id))
    return await _run(request, await stored_head(request, workspace, run_id), brief=True)


async def stored_head(request: ApiRequest, workspace: str, run_id: str) -> Head:
    return _found(await request.connection.store.heads.get(scoped(workspace, run_id)), workspace, run_id)


def _found(head: Head | None, workspace: str, run_id: str) -> Head:
    if head is None:
        detail = f"The workspace {workspace} has no run {run_id}. It may still be in Kafka, or have been deleted"
        raise ProblemError(404, Code.RUN_NOT_FOUND, detail)
    return head


async def _start(request: ApiRequest, workspace: str) -> str:
    body = request.read(StartRun)
    run_id = body.run_id or _keyed_id(request) or new_id()
    start = Start(
        workspace=workspace,
        workflow=body.workflow,
        run_id=run_id,
        input=checked(body.input, "input", large=True),
        at=body.at,
        deadline=body.deadline,
        tags=body.tags or None,
    )
    record = request.connection.outgoing(START_LANES[body.lane], body.key or run_id, start)
    if start.tags:
        await request.connection.require(Feature.TAGS)
    await request.services.sender.send(record)
    return run_id


def _keyed_id(request: ApiRequest) -> str | None:
    """A run id from the idempotency key, if there is one. It is hashed, so it never lands on a run that was named."""
    key = request.idempotency_key
    return hashlib.blake2b(key.encode(), digest_size=16).hexdigest() if key else None


def _accepted(started: Started | Rerun) -> Response:
    location = f"{API}/workspaces/{to_segment(started.workspace)}/runs/{to_segment(started.run_id)}"
    return answer(started, 202, {"location": location})


async def _ended(request: ApiRequest, key: str, wait: float) -> Head | None:
    """Read the head once the run has ended or the time is up. With a wait, a merged start leads to its run.

    It is read before waiting too, so that an outage is reported at once: waiters would sit it out.
    """
    heads, loop = request.connection.store.heads, asyncio.get_running_loop()
    until, head, merged = loop.time() + wait, await heads.get(key), None
    while wait:
        if head is None or not head.status.finished:
            await request.services.stopping.wait_for(request.connection.waiters.ended(key), max(until - loop.time(), 0))
            head = await heads.get(key)
        if head is None or head.merged_into is None:
            break
        merged, key = head, scoped(head.workspace, head.merged_into)
        head = await heads.get(key)
    return head or merged


async def _run(request: ApiRequest, head: Head, *, brief: bool = False) -> Response:
    store = request.connection.store
    ending = await store.journal.ending(head.key) if head.status is Status.COMPLETED else None
    input, result = Raw(shown_json(head.input)), ending.result if ending else Raw(NULL)
    large = LargeAnswer(store.values, head.key)
    if not brief:
        input = await large.value(input, head.types, "the input", required=False)
        result = await large.value(result, ending.types if ending else "", "the result")
    return large.response(Run(**vars(await describe_fully(store, head, input)), result=result))
