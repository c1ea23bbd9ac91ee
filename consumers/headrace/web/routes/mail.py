"""Signals, updates, queries and cancels."""

import asyncio
from contextlib import suppress

import msgspec
from fastapi import Response
from msgspec import Raw, field

from headrace.client.connection import new_id
from headrace.model.errors import RunFailed
from headrace.model.messages import Cancel, Query, Signal, Update
from headrace.model.runs import scoped
from headrace.model.topics import CONTROL
from headrace.store.inbox import mail_id
from headrace.web.contract import Body, CurrentRequest, Name, Routes, Segment, Wait, null
from headrace.web.large_values import LargeAnswer
from headrace.web.problems import answer
from headrace.web.request import ApiRequest, checked
from headrace.web.routes.runs import RUN, stored_head

routes = Routes("mail")

# A start and a query travel on different topics, so a run that was just started may not be stored yet.
_ARRIVAL_SECONDS = 5


class Mail(Body):
    """A signal, update or query. It is delivered once per `id`."""

    name: Name
    payload: Raw = field(default_factory=null)
    id: Name | None = None


class CancelRun(Body):
    """A request to cancel a run. `force` skips its clean-up."""

    force: bool = False


class Accepted(msgspec.Struct):
    """Kafka has the message."""

    id: str


class Answered(Accepted):
    """What the handler returned."""

    result: Raw


@routes.add(f"POST {RUN}/signal", {202: Accepted}, body=Mail, idempotent=True)
async def signal_run(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Send a signal. It may precede its run."""
    message = _message(request, Signal, workspace, run_id)
    await _send(request, message)
    return answer(Accepted(str(message.id)), 202)


@routes.add(f"POST {RUN}/update", {200: Answered, 202: Accepted}, body=Mail, idempotent=True)
async def update_run(request: CurrentRequest, workspace: Segment, run_id: Segment, wait: Wait = 30) -> Response:
    """Send an update and wait for its answer.

    409 if the handler refuses or fails. 202 if it has not answered in time: repeat the `id` to get its answer.
    """
    return await _ask(request, _message(request, Update, workspace, run_id), wait)


@routes.add(f"POST {RUN}/query", {200: Answered, 202: Accepted}, body=Mail)
async def query_run(request: CurrentRequest, workspace: Segment, run_id: Segment, wait: Wait = 30) -> Response:
    """Ask about an entity's saved state. 202 if no worker has answered in time."""
    message = _message(request, Query, workspace, run_id)
    with suppress(TimeoutError):
        async with asyncio.timeout(min(wait, _ARRIVAL_SECONDS)):
            while await request.connection.store.heads.get(scoped(workspace, run_id)) is None:
                await asyncio.sleep(0.05)
    await stored_head(request, workspace, run_id)
    return await _ask(request, message, wait)


@routes.add(f"POST {RUN}/cancel", {202: Accepted}, body=CancelRun, idempotent=True)
async def cancel_run(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """Cancel a run. The cancel may precede it."""
    id = request.idempotency_key or new_id()
    await _send(request, Cancel(workspace=workspace, run_id=run_id, force=request.read(CancelRun).force, id=id))
    return answer(Accepted(id), 202)


def _message(
    request: ApiRequest, kind: type[Signal | Update | Query], workspace: str, run_id: str
) -> Signal | Update | Query:
    mail = request.read(Mail)
    id = mail.id or request.idempotency_key or new_id()
    payload = checked(mail.payload, "payload", large=kind is not Query)
    return kind(workspace=workspace, run_id=run_id, name=mail.name, payload=payload, id=id)


async def _send(request: ApiRequest, message: Signal | Update | Query | Cancel) -> None:
    await request.services.sender.send(request.connection.outgoing(CONTROL, message.run_id, message))


async def _ask(request: ApiRequest, message: Signal | Update | Query, wait: float) -> Response:
    """Send an update or query, and wait for its answer.

    The client's own methods are not used, because they parse the answer, which must stay as it was written.
    """
    await _send(request, message)
    id = str(message.id)
    key = scoped(message.workspace, message.run_id)
    identity = mail_id(key, f"{message.__struct_config__.tag}:{id}")
    await request.services.stopping.wait_for(request.connection.waiters.answered(identity), wait)
    reply = (await request.connection.store.inbox.answers([identity])).get(identity)
    if reply is None:
        return answer(Accepted(id), 202)
    if reply.failure is not None:
        raise RunFailed(reply.failure.code, reply.failure.message)
    large = LargeAnswer(request.connection.store.values, key)
    return large.response(Answered(id, await large.value(bytes(reply.result), reply.types, "the answer")))
