"""Flows' webhooks. The token in the path is the only right that a request needs, so any site may send one."""

from typing import Annotated

import msgspec
from fastapi import Path, Request, Response
from msgspec import Raw

from headrace.client import webhooks
from headrace.client.hook_forms import FORM_TYPES
from headrace.model.errors import Code, HookNotFound
from headrace.model.payloads import NULL
from headrace.model.runs import ENDINGS, Head, Status, scoped
from headrace.model.topics import START_LANES
from headrace.web.contract import Body, CurrentRequest, Managing, Routes, Segment, Wait
from headrace.web.large_values import LargeAnswer
from headrace.web.origins import own_url
from headrace.web.problems import ProblemError, answer, explain
from headrace.web.request import ApiRequest
from headrace.web.routes.flows import FLOW, flows_of
from headrace.web.routes.hooks import body_without_key, for_any_site, preflight
from headrace.web.routes.runs import _ended

routes = Routes("flows")

_WEBHOOK = "/webhooks/{token}"
_Token = Annotated[str, Path(description="The end of the webhook's address.")]
_ANY_BODY = {
    "description": "The flow's input, as JSON or a form. Any other body is read as JSON if possible, or else as text.",
    "content": {"application/json": {"schema": {}}} | {kind: {"schema": {"type": "object"}} for kind in FORM_TYPES},
}
_IS_OPEN = "This address starts a flow. Opening it does nothing: send a POST, with JSON, a form or text."
# Other messages may name a flow's hosts and rows, which are not a sender's to see.
_FOR_SENDERS = (Code.FLOW_STOPPED, Code.INVALID_INPUT)


class WebhookAddress(msgspec.Struct):
    """Whoever has it can start the flow."""

    url: str


class WebhookIsOpen(msgspec.Struct):
    detail: str


class WebhookStart(msgspec.Struct):
    """Kafka has the start. The status is UNKNOWN unless the request waited and saw the run."""

    run_id: str
    status: Status


class WebhookError(msgspec.Struct):
    code: str
    message: str


class WebhookResult(WebhookStart):
    """How the run ended. After a debounce or a batch, it is the run that took the start in."""

    result: Raw
    error: WebhookError | None


@routes.add(f"GET {FLOW}/webhook", {200: WebhookAddress})
async def show_webhook(request: Managing, http: Request, workspace: Segment, name: Segment) -> Response:
    """Give the address of a flow's webhook."""
    return await _address(request, http, workspace, name, renew=False)


@routes.add(f"POST {FLOW}/webhook/renew", {200: WebhookAddress})
async def renew_webhook(request: Managing, http: Request, workspace: Segment, name: Segment) -> Response:
    """Give a flow's webhook a new address. The old one stops working at once."""
    request.read(Body)
    return await _address(request, http, workspace, name, renew=True)


@routes.add(
    f"POST {_WEBHOOK}", {200: WebhookResult, 202: WebhookStart}, other_body=_ANY_BODY, idempotent=True, keyless=True
)
async def call_webhook(request: CurrentRequest, http: Request, token: _Token, wait: Wait = 0) -> Response:
    """Start a flow, with no key. 202 once Kafka has the start; with `wait`, 200 if the run has ended in time.

    404 if the address is not in use, and 422 if the body does not fit the flow's `input`.
    """
    try:
        webhook = await webhooks.find(request.connection, token)
        run_id = await _start(request, http, webhook)
        head = await _ended(request, scoped(webhook.workspace, run_id), wait) if wait else None
        if head is not None and head.status in ENDINGS:
            return for_any_site(await _result(request, head))
    except Exception as error:
        return _refusal(error)
    return for_any_site(answer(WebhookStart(run_id, head.status if head else Status.UNKNOWN), 202))


@routes.add(f"GET {_WEBHOOK}", {200: WebhookIsOpen}, keyless=True)
async def look_at_webhook(request: CurrentRequest, token: _Token) -> Response:
    """Say whether an address is in use. It starts nothing."""
    try:
        await webhooks.find(request.connection, token)
    except Exception as error:
        return _refusal(error)
    return for_any_site(answer(WebhookIsOpen(_IS_OPEN)))


routes.router.add_api_route(_WEBHOOK, look_at_webhook, methods=["HEAD"], include_in_schema=False)
routes.router.add_api_route(_WEBHOOK, preflight, methods=["OPTIONS"], include_in_schema=False)


async def _address(request: ApiRequest, http: Request, workspace: str, name: str, *, renew: bool) -> Response:
    entry = await flows_of(request, workspace)._entry(workspace, name)
    return answer(WebhookAddress(await webhooks.address(request.connection, entry, renew=renew, server=own_url(http))))


async def _start(request: ApiRequest, http: Request, webhook: webhooks.Webhook) -> str:
    """It is apart so that the body is not held during a wait."""
    async with body_without_key(http, webhook.workspace) as body:
        start = webhooks.start_of(webhook, body, http.headers.get("content-type", ""), request.idempotency_key)
        assert start.run_id is not None
        await request.services.sender.send(request.connection.outgoing(START_LANES["main"], start.run_id, start))
    return start.run_id


async def _result(request: ApiRequest, head: Head) -> Response:
    store, result, error = request.connection.store, Raw(NULL), None
    large = LargeAnswer(store.values, head.key)
    if head.status is Status.COMPLETED and (ending := await store.journal.ending(head.key)):
        result = await large.value(ending.result, ending.types, "the result")
    elif (why := head.error) is not None:
        error = WebhookError(why.code, why.message if why.code in _FOR_SENDERS else "The run's page has the cause")
    return large.response(WebhookResult(head.run_id, head.status, result, error))


def _refusal(error: Exception) -> Response:
    is_unknown = isinstance(error, HookNotFound)
    return for_any_site(explain(ProblemError(404, "HOOK_NOT_FOUND", str(error)) if is_unknown else error))
