"""Streams as server-sent events, and the addresses at which a browser reads one with no key."""

from datetime import datetime
from typing import Annotated

import msgspec
from fastapi import Depends, Header, Path, Query, Request, Response
from msgspec import Meta
from starlette.types import Receive, Scope, Send

from headrace.client import stream_urls
from headrace.client.streams import StreamReader
from headrace.model.durations import DAY_MS, to_datetime
from headrace.model.errors import ConfigError, Refused, RunFailed, Unavailable
from headrace.model.runs import scoped
from headrace.store.stream_urls import TOKEN_LENGTH
from headrace.web import events
from headrace.web.authentication import key_digest
from headrace.web.contract import EVENTS, Body, CurrentRequest, Routes, Segment
from headrace.web.open_stream import OpenStream, Right, as_refusal
from headrace.web.origins import own_url
from headrace.web.problems import answer
from headrace.web.readers import Readers, no_such_url
from headrace.web.request import ApiRequest
from headrace.web.routes.runs import RUN, stored_head

routes = Routes("streams")

_MAX_TTL_SECONDS = stream_urls.MAX_TTL_DAYS * DAY_MS // 1000


class StreamNames(msgspec.Struct):
    """The streams that a run has written, oldest first."""

    streams: list[str]


class MakeStreamUrl(Body):
    ttl: Annotated[float, Meta(gt=0, le=_MAX_TTL_SECONDS, description="Seconds")] = stream_urls.DEFAULT_TTL_SECONDS


class NewStreamUrl(msgspec.Struct):
    """Whoever has `url` can read the stream until it `expires`. It cannot be shown again."""

    url: str
    expires: datetime


class RevokeStreamUrls(Body):
    """With no `url`, every address of the stream is revoked."""

    url: Annotated[str, Meta(max_length=8192)] | msgspec.UnsetType = msgspec.UNSET


class Revoked(msgspec.Struct):
    revoked: int


async def _position(
    after: Annotated[str | None, Query(description="The id of the last chunk that the caller has.")] = None,
    last_event_id: Annotated[str | None, Header(description="The same. It wins over `after`.")] = None,
) -> str | None:
    return last_event_id or after or None


async def _key(request: Request) -> str | None:
    """The hash of the key that the request was let in with."""
    sent: bytes | None = dict(request.scope["headers"]).get(b"authorization")
    return None if sent is None else key_digest(sent)


_Position = Annotated[str | None, Depends(_position)]
_Key = Annotated[str | None, Depends(_key)]


@routes.add(f"GET {RUN}/streams", {200: StreamNames})
async def list_streams(request: CurrentRequest, workspace: Segment, run_id: Segment) -> Response:
    head = await stored_head(request, workspace, run_id)
    return answer(StreamNames(await request.connection.streams.names(head.key)))


@routes.add(f"GET {RUN}/streams/{{name}}", {200: EVENTS, 204: None})
async def read_stream(
    request: CurrentRequest, workspace: Segment, run_id: Segment, name: Segment, after: _Position, key: _Key
) -> Response:
    """Read a stream as server-sent events. It waits for a run that has not begun. 204 after the last event."""
    return await _read(request, Right(workspace, key), run_id, name, after)


@routes.add("GET /streams/{token}", {200: EVENTS, 204: None}, keyless=True)
async def read_stream_by_url(request: CurrentRequest, token: Annotated[str, Path()], after: _Position) -> Response:
    """Read the stream that an address was made for. 404 if it is unknown, has lapsed or has been revoked."""
    try:
        url = await request.services.readers.url_of(token) if len(token) == TOKEN_LENGTH else None
    except (Unavailable, ConfigError) as error:
        raise as_refusal(error, None) from None
    if url is None:
        raise no_such_url()
    return await _read(request, Right(url.workspace, url.made_by, url.id), url.run_id, url.name, after)


@routes.add(f"POST {RUN}/streams/{{name}}/urls", {201: NewStreamUrl}, body=MakeStreamUrl)
async def make_stream_url(
    request: CurrentRequest, http: Request, workspace: Segment, run_id: Segment, name: Segment, key: _Key
) -> Response:
    """Make an address that reads this stream with no key. It may precede the run, and ends with the caller's key."""
    ttl, connection = request.read(MakeStreamUrl).ttl, request.connection
    own = own_url(http)
    if not (connection.settings.public_url or own):
        raise Refused(stream_urls.NO_PUBLIC_URL)
    url, expires = await stream_urls.make_url(connection, workspace, run_id, name, ttl, server=own, made_by=key)
    return answer(NewStreamUrl(url, to_datetime(expires)), 201)


@routes.add(f"POST {RUN}/streams/{{name}}/urls/revoke", {200: Revoked}, body=RevokeStreamUrls)
async def revoke_stream_urls(request: CurrentRequest, workspace: Segment, run_id: Segment, name: Segment) -> Response:
    """Revoke one address of this stream, or all. Their open readers are stopped."""
    url, key = request.read(RevokeStreamUrls).url, scoped(workspace, run_id)
    if url is msgspec.UNSET:
        return answer(Revoked(await stream_urls.revoke_urls(request.connection, key, name)))
    return answer(Revoked(await stream_urls.revoke_url(request.connection, key, url, name)))


async def _read(request: ApiRequest, right: Right, run_id: str, name: str, after: str | None) -> Response:
    if after == events.LAST_ID:
        return Response(None, 204)
    reader = request.connection.streams.reader(scoped(right.workspace, run_id), name, after)
    try:
        await reader.open()
    except (Unavailable, ConfigError, RunFailed) as error:
        raise as_refusal(error, right) from None
    return _Events(request.services.readers, reader, right)


class _Events(Response):
    """The framework's own streaming answers write each event by itself, and cannot end one whose reader has stalled."""

    def __init__(self, readers: Readers, reader: StreamReader, right: Right) -> None:
        super().__init__()
        self.raw_headers = list(events.HEADERS)
        self._readers, self._reader, self._right = readers, reader, right

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = OpenStream(self._right, scope["headrace.connection"])
        with self._readers.holding(stream):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await stream.serve(self._reader, self._readers.encoder, send)
