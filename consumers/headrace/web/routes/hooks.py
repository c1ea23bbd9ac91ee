"""Callbacks. The token in the path is the only right that they need, so any site may send one."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated

import msgspec
from fastapi import Path, Request, Response
from starlette.responses import PlainTextResponse

from headrace.client import hooks
from headrace.client.hook_forms import FORM_TYPES
from headrace.client.hooks import AsyncHooks, HookFull, HookInfo
from headrace.model.errors import HookNotFound
from headrace.model.hooks import MAX_BODY_BYTES
from headrace.model.runs import unscoped
from headrace.web.bodies import HeldBody
from headrace.web.contract import CurrentRequest, Routes, Segment
from headrace.web.problems import ProblemError, answer, explain
from headrace.web.routes.runs import RUN

routes = Routes("hooks")

_HOOK = "/hooks/{token}"
_Token = Annotated[str, Path(description="`hook.token`, with which `hook.url` ends.")]
_ANY_SITE = {"access-control-allow-origin": "*", "access-control-expose-headers": "retry-after"}
_ANY_BODY = {
    "description": "JSON or a form, of the hook's type. Any other body is read as JSON if possible, or else as text.",
    "content": {"application/json": {"schema": {}}} | {kind: {"schema": {"type": "object"}} for kind in FORM_TYPES},
}
_IS_OPEN = "This address is waiting for a callback. Opening it does nothing: send a POST, with JSON or a form."
# Apart from the bodies of callers with keys, so that neither kind can crowd the other out.
_held_bytes: Counter[str | None] = Counter()


class CallbackStored(msgspec.Struct):
    """The callback is stored, now or by an earlier request with this `id`."""

    id: str


class HookIsOpen(msgspec.Struct):
    detail: str


class OpenHooks(msgspec.Struct):
    items: list[HookInfo]


@routes.add(f"POST {_HOOK}", {202: CallbackStored}, other_body=_ANY_BODY, idempotent=True, keyless=True)
async def send_callback(request: CurrentRequest, http: Request, token: _Token) -> Response:
    """Send a callback. It needs no key, and may come before the workflow waits for it.

    404 if the hook is unknown or has ended, 422 if the payload is not of its type, and 429 if it holds too many unread.
    """
    connection = request.connection
    try:
        with _as_problems():
            hook = await hooks.find_hook(connection, token)
            async with body_without_key(http, unscoped(hook.key)[0]) as body:
                id = await hooks.accept(connection, token, hook, body, http.headers, request.idempotency_key)
    except Exception as error:
        return for_any_site(explain(error))
    return _say(http, "Thank you. Your answer has been received.", CallbackStored(id), 202)


@routes.add(f"GET {_HOOK}", {200: HookIsOpen}, keyless=True)
async def look_at_hook(request: CurrentRequest, http: Request, token: _Token) -> Response:
    """Say whether a hook is open. It does nothing else, since mail and chat programs open links by themselves."""
    try:
        with _as_problems():
            await hooks.find_hook(request.connection, token)
    except Exception as error:
        return for_any_site(explain(error))
    return _say(http, _IS_OPEN, HookIsOpen(_IS_OPEN), 200)


@routes.add(f"GET {RUN}/hooks", {200: OpenHooks})
async def list_hooks(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    """The hooks that a run has open, with their tokens."""
    return answer(OpenHooks(await AsyncHooks(request.connection).list(run_id, workspace=workspace)))


async def preflight(http: Request) -> Response:
    allowed = {"access-control-allow-methods": "GET, HEAD, POST", "access-control-max-age": "7200"}
    allowed["access-control-allow-headers"] = http.headers.get("access-control-request-headers", "*")
    return for_any_site(Response(None, 204, allowed))


routes.router.add_api_route(_HOOK, look_at_hook, methods=["HEAD"], include_in_schema=False)
routes.router.add_api_route(_HOOK, preflight, methods=["OPTIONS"], include_in_schema=False)


@asynccontextmanager
async def body_without_key(http: Request, workspace: str) -> AsyncIterator[bytes]:
    """The body of a request whose token is known to be one of that workspace's."""
    held = HeldBody(_held_bytes)
    held.most_bytes = MAX_BODY_BYTES
    try:
        yield await held.read_any(dict(http.headers.raw), http.receive, workspace)
    finally:
        held.free()


@contextmanager
def _as_problems() -> Iterator[None]:
    try:
        yield
    except HookNotFound as error:
        raise ProblemError(404, "HOOK_NOT_FOUND", str(error)) from None
    except HookFull as error:
        raise ProblemError(429, "HOOK_FULL", str(error), {"retry-after": "10"}) from None


def _say(http: Request, for_people: str, value: object, status: int) -> Response:
    """A browser shows the answer to a link or a plain form, and a person reads it."""
    is_shown = http.headers.get("accept", "").startswith("text/html")
    return for_any_site(PlainTextResponse(f"{for_people}\n", status) if is_shown else answer(value, status))


def for_any_site(response: Response) -> Response:
    response.headers.update(_ANY_SITE)
    return response
