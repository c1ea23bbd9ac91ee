"""Sending callbacks to hooks, and finding the hooks that a run has open."""

import asyncio
import builtins
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec import Raw

from headrace.client import hook_payloads
from headrace.client.blocking import Blocking, blocking
from headrace.client.connection import Connection, new_id
from headrace.client.description import as_datetime
from headrace.engine.replay.hook_history import hooks_in
from headrace.model import payloads
from headrace.model.errors import BadInput, Code, HeadraceError, HookNotFound, Refused
from headrace.model.features import Feature
from headrace.model.hooks import MAX_BODY_BYTES, MAX_UNREAD, MAX_UNREAD_BYTES, digest_of, is_token, letter_id, url_of
from headrace.model.letters import Letter, Request
from headrace.model.messages import DEFAULT_WORKSPACE, Signal
from headrace.model.runs import FINISHED, scoped, unscoped
from headrace.model.topics import CONTROL
from headrace.sdk.codec import encode
from headrace.store.hooks import FoundHook

_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie", "cookie2")
_MAX_HEADER_BYTES = 65_536
_TELL_SECONDS = 0.25


class HookFull(Refused):
    """The workflow has yet to read the callbacks that a hook holds."""


@dataclass(frozen=True)
class HookInfo:
    """An open hook. Whoever has its token can answer it."""

    name: str
    token: str = field(repr=False)
    # None if the worker that opened it had no `public_url`.
    url: str | None = field(repr=False)
    opened: datetime | None
    # Whether the workflow is waiting for a callback now.
    awaited: bool
    # The JSON Schema of its payloads, if it has a type.
    schema: dict[str, Any] | None = field(default=None, repr=False, hash=False)


class AsyncHooks:
    """Answers the hooks that workflows open with `ctx.hook`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def send(self, token: str, payload: Any = None, *, id: str | None = None) -> None:
        """Send a callback, and return once it is stored. It counts once per `id`.

        Raises HookNotFound for an unknown or ended token, and BadInput for a payload that is not of the hook's type.
        """
        request = Request(_id_or_new(id), {"content-type": "application/json"})
        data = encode(payload, "the callback's payload")
        check_size(data)
        hook = await find_hook(self._connection, token)
        hook_payloads.check(data, hook.about.schema)
        await _deliver(self._connection, token, hook, data, request)

    async def forward(self, token: str, body: bytes, headers: Mapping[str, str], *, id: str | None = None) -> None:
        """As `send`, for an HTTP request that your own server has had, or that a test has signed."""
        if not isinstance(body, bytes):
            raise BadInput(Code.INVALID_INPUT, f"`body` must be bytes, not {type(body).__name__}")
        await accept(self._connection, token, await find_hook(self._connection, token), body, headers, id)

    async def list(self, run_id: str, *, workspace: str = DEFAULT_WORKSPACE) -> builtins.list[HookInfo]:
        """The hooks that a run has open, oldest first."""
        store = self._connection.store
        key = scoped(payloads.check_name(workspace, "`workspace`"), payloads.check_name(run_id, "`run_id`"))
        while await store.hooks.digests(key):
            head = await store.heads.get(key)
            if head is None or head.status.finished:
                break
            pages = (await store.journal.read({key: head.base})).get(key, [])
            later = await store.heads.peek([key], ("base",))
            # Otherwise some of the pages may have been deleted while they were read.
            if later.get(key, {}).get("base", 0) == head.base:
                hooks = hooks_in([entry for page in pages for entry in page.entries])
                return [
                    HookInfo(
                        each.entry.call.name,
                        each.entry.token,
                        each.public_url and url_of(each.public_url, each.entry.token),
                        as_datetime(each.entry.at),
                        each.is_awaited,
                        payloads.decode(each.entry.schema.encode()) if each.entry.schema else None,
                    )
                    for each in hooks
                    if not (each.closed or each.entry.reused or each.entry.form)
                ]
        return []


class Hooks(Blocking):
    """Answers the hooks that workflows open with `ctx.hook`."""

    __slots__ = ()

    send = blocking(AsyncHooks.send)
    forward = blocking(AsyncHooks.forward)
    list = blocking(AsyncHooks.list)


async def find_hook(connection: Connection, token: str) -> FoundHook:
    """Raises HookNotFound unless the hook is open."""
    if not is_token(token):
        raise HookNotFound("This is not a hook's token, which is the 32 characters at the end of its URL")
    await connection.prepare()
    hook = await connection.store.hooks.find(digest_of(token))
    if hook is None or (await statuses(connection, [hook.key])).get(hook.key) in (None, *FINISHED):
        raise _not_found()
    return hook


async def accept(
    connection: Connection, token: str, hook: FoundHook, body: bytes, headers: Mapping[str, str], id: str | None
) -> str:
    """Store a request as a callback, and return its id."""
    check_size(body)
    kept = _kept(headers)
    id = _id_or_new(kept.get("idempotency-key") if id is None else id)
    payload = hook_payloads.payload_of(body, kept.get("content-type", ""), hook.about.schema)
    await _deliver(connection, token, hook, payload, Request(id, kept, None if body == payload else body))
    return id


async def _deliver(connection: Connection, token: str, hook: FoundHook, payload: bytes, request: Request) -> None:
    store, identity = connection.store, letter_id(token, request.id)
    letter = Letter(
        "signal", identity, hook.about.signal, Raw(payload), types=payloads.types_of(payload), request=request
    )
    await connection.require(Feature.HOOKS)
    if not await store.hooks.has_room(hook, letter):
        raise HookFull(
            f"The hook holds {MAX_UNREAD:,} callbacks, or {MAX_UNREAD_BYTES // 1_000_000} MB of them, that its "
            "workflow has not read. This one had no effect: send it again later"
        )
    if (reason := await store.hooks.add(hook, letter, connection.stamps)) is not None:
        raise BadInput(Code.STORE_REFUSED, f"MongoDB refused the callback: {reason}")
    if not await tell_run(connection, hook, letter):
        raise _not_found()


async def tell_run(connection: Connection, hook: FoundHook, letter: Letter) -> bool:
    """Wake the run for a letter that is stored. False if the run is gone."""
    if not await statuses(connection, [hook.key]):
        # The run's mail may have been deleted before this letter came.
        await connection.store.hooks.withdraw(hook.key, letter)
        return False
    # A signal of the same id is a repeat: it stores nothing, and has a worker wake the run at once and not at a poll.
    workspace, run_id = unscoped(hook.key)
    repeat = Signal(workspace=workspace, run_id=run_id, name="@hook", id=letter.id)
    with suppress(HeadraceError, TimeoutError):
        async with asyncio.timeout(_TELL_SECONDS):
            await connection.send([connection.outgoing(CONTROL, run_id, repeat)])
    return True


async def statuses(connection: Connection, keys: Collection[str]) -> dict[str, str]:
    """Those of the runs that are stored, and are not being removed."""
    if not keys:
        return {}
    heads, closed = await asyncio.gather(
        connection.store.heads.peek(list(keys), ("status", "expiring", "deleted")),
        connection.store.erasures.closed_among(list({unscoped(key)[0] for key in keys})),
    )
    return {
        key: head["status"]
        for key, head in heads.items()
        if "status" in head and not (head.get("expiring") or head.get("deleted") or unscoped(key)[0] in closed)
    }


def _kept(headers: Mapping[str, str]) -> dict[str, str]:
    kept: dict[str, str] = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise BadInput(Code.INVALID_INPUT, "the names and values of `headers` must be text")
        if (name := name.lower()) not in _SECRET_HEADERS:
            kept[name] = f"{kept[name]}, {value}" if name in kept else value
    if len(payloads.encode(kept, "the headers")) > _MAX_HEADER_BYTES:
        raise BadInput(Code.LIMIT_EXCEEDED, f"the headers are over {_MAX_HEADER_BYTES:,} bytes")
    return kept


def _id_or_new(id: str | None) -> str:
    return new_id() if id is None else payloads.check_name(id, "the callback's id")


def check_size(body: bytes, what: str = "the callback") -> None:
    if len(body) > MAX_BODY_BYTES:
        raise BadInput(Code.LIMIT_EXCEEDED, f"{what} is {len(body):,} bytes; the size limit is 900 KB")


def _not_found() -> HookNotFound:
    return HookNotFound("No hook has this token: it is mistyped, or the hook has been closed, or its run has ended")
