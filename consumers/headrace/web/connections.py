"""Bounds on what one client, and all of them together, may make the server hold or wait for.

Uvicorn's fast parser has none: it collects a request's head for as long as that keeps coming.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace.model.errors import Code
from headrace.web.bodies import SMALL_BODY_BYTES, busy
from headrace.web.problems import ProblemError, explain

MAX_LINE_BYTES = 16_384
MAX_HEAD_BYTES = 32_768
MAX_HEADERS = 100
MAX_PIPELINED = 16
# Connections with a large body that nothing has begun to read, as while their keys are looked up.
_MAX_UNREAD_BODIES = 128
_MAX_UNSENT_BYTES = 64_000_000
_LINGER_SECONDS = 2
# What the kernel may queue for a stream's reader, beside what is on its way. By itself it would take megabytes.
_QUEUED_STREAM_BYTES = 65_536
# What the server may hold for it before it stops sending. By default that is 64 KB.
_BUFFERED_STREAM_BYTES = 4096


@dataclass(frozen=True)
class Bounds:
    connections: int = 4096
    head_seconds: float = 10
    body_seconds: float = 30
    answer_seconds: float = 30
    # Longer than load balancers' usual 60 s, so that they never reuse a connection as it closes.
    idle_seconds: int = 75


class Connections:
    """All open connections. One check a second enforces their deadlines, which is cheaper than timers per request."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.open: set[BoundedProtocol] = set()
        # The connections that owe no answer, longest idle first.
        self.idle: dict[BoundedProtocol, None] = {}
        self._unread: set[BoundedProtocol] = set()

    def admit(self, connection: "BoundedProtocol") -> bool:
        """Take a new connection if there is room.

        A full server drops an idle one, so silent clients keep nobody out.
        """
        if len(self.open) >= self.bounds.connections:
            if not self.idle:
                return False
            next(iter(self.idle)).drop()
        self.open.add(connection)
        self.idle[connection] = None
        return True

    def forget(self, connection: "BoundedProtocol") -> None:
        self.open.discard(connection)
        self.idle.pop(connection, None)
        self._unread.discard(connection)

    def may_buffer(self, connection: "BoundedProtocol") -> bool:
        if len(self._unread) >= _MAX_UNREAD_BODIES:
            self._unread = {each for each in self._unread if each.cycle.body}
        if len(self._unread) < _MAX_UNREAD_BODIES:
            self._unread.add(connection)
        return connection in self._unread

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            now, unsent_bytes = monotonic(), 0
            for connection in list(self.open):
                unsent_bytes += (own := connection.look(now))
                if own and unsent_bytes > _MAX_UNSENT_BYTES:
                    connection.drop()


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, connections: Connections, **uvicorn_options: Any) -> None:
        super().__init__(**uvicorn_options)
        self._connections = connections
        self._bounds = connections.bounds
        self._in_head = self._in_body = False
        # Whether input is thrown away, because the connection is ending.
        self._closing = False
        self._unanswered = 0
        # Bytes since the last that belonged to a body: a head, or a chunked body's framing and trailers.
        self._framing_bytes = 0
        self._since = self._sent_all_at = monotonic()
        self._end_stream: Callable[[], None] | None = None
        self._is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if not self._connections.admit(self):
            self._refuse(busy(f"The server is answering on {self._bounds.connections:,} connections"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.forget(self)
        super().connection_lost(exc)
        if self._end_stream is not None:
            self._end_stream()

    def shutdown(self) -> None:
        super().shutdown()
        self._is_stopping = True
        if self._end_stream is not None:
            self._end_stream()

    def carry_stream(self, end: Callable[[], None] | None) -> None:
        """Have an answer that does not end by itself told when the client goes or the server drains."""
        self._end_stream = end
        if end is None:
            return
        if not self.transport.is_closing():
            self.transport.set_write_buffer_limits(_BUFFERED_STREAM_BYTES)
        with suppress(OSError, AttributeError):
            own = self.transport.get_extra_info("socket")
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _QUEUED_STREAM_BYTES)
        if self._is_stopping:
            end()

    def resume_writing(self) -> None:
        super().resume_writing()
        # A stream's slow reader may never have read all, and is not stalled for that.
        if self._end_stream is not None:
            self._sent_all_at = monotonic()

    def data_received(self, data: bytes) -> None:
        """Feed the parser no more than a head may hold: it reports a header only once that is whole."""
        start = 0
        while start < len(data) and not self._closing:
            piece = data[start : start + MAX_HEAD_BYTES - self._framing_bytes]
            start += len(piece)
            self._framing_bytes += len(piece)
            super().data_received(piece)
            if self._framing_bytes >= MAX_HEAD_BYTES:
                self._refuse(_head_too_large())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head, self._since = True, monotonic()

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_LINE_BYTES:
            self._refuse(
                ProblemError(414, Code.LIMIT_EXCEEDED, f"The path and query are over {MAX_LINE_BYTES:,} bytes")
            )

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < MAX_HEADERS:
            super().on_header(name, value)
        else:
            self._refuse(_head_too_large())

    def on_headers_complete(self) -> None:
        if self._unanswered >= MAX_PIPELINED:
            self._refuse(busy("Too many requests were sent ahead of their answers"))
        if self._closing:
            return
        self.scope["headrace.connection"] = self  # type: ignore[typeddict-unknown-key]
        super().on_headers_complete()
        self._in_head, self._in_body, self._framing_bytes, self._since = False, True, 0, monotonic()
        self._unanswered += 1
        self._connections.idle.pop(self, None)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        # Nothing would ever take a read's body out of the buffer.
        if self._closing or self.scope["method"] in ("GET", "HEAD"):
            return
        super().on_body(body)
        if len(self.cycle.body) > SMALL_BODY_BYTES and not self._connections.may_buffer(self):
            self._refuse(busy("Too many large bodies are arriving"))

    def on_message_complete(self) -> None:
        if not self._closing:
            self._in_body, self._framing_bytes = False, 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        self._since = monotonic()
        if not self._unanswered:
            self.cycle.body = bytearray()
            if self in self._connections.open:
                self._connections.idle[self] = None
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ProblemError(400, "BAD_REQUEST", "The request is not well-formed HTTP/1.1"))

    def look(self, now: float) -> int:
        """End it if it is overdue. Returns the bytes of answers that the client has left unread for a while."""
        bounds, waited = self._bounds, now - self._since
        if unsent_bytes := self.transport.get_write_buffer_size():
            if now - self._sent_all_at > bounds.answer_seconds:
                self.drop()
            return unsent_bytes if now - self._sent_all_at > 2 else 0
        self._sent_all_at = now
        if self._owes_earlier():
            return 0
        if self._in_head and waited > bounds.head_seconds:
            self._refuse(_too_slow("headers", bounds.head_seconds))
        elif self._in_body and waited > bounds.body_seconds:
            self._refuse(_too_slow("body", bounds.body_seconds))
        elif waited > bounds.idle_seconds:
            self.drop()
        return 0

    def drop(self) -> None:
        self._closing = True
        self._connections.forget(self)
        self.transport.abort()

    def _owes_earlier(self) -> bool:
        """Whether a request that has wholly arrived is still to be answered."""
        return self._unanswered > self._in_body

    def _refuse(self, refusal: ProblemError) -> None:
        if self._closing:
            return
        self._closing = True
        if self._owes_earlier():
            # Answers go in order, so this one would be taken for an earlier request's.
            self.cycle.keep_alive = False
            if self._in_body:
                self.drop()
            return
        if not (self._in_body and self.cycle.response_started):
            self.transport.write(_on_the_wire(refusal))
        if self._unanswered:
            self.cycle.disconnected, self.cycle.body = True, bytearray()
            self.cycle.message_event.set()
        # Closing with input unread resets the connection, and the client may then never see the answer.
        self.flow.resume_reading()
        self.transport.write_eof()
        self.loop.call_later(_LINGER_SECONDS, self.drop)


def _on_the_wire(refusal: ProblemError) -> bytes:
    response = explain(refusal)
    status = f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}".encode()
    headers = (b"%s: %s" % header for header in response.raw_headers)
    return b"\r\n".join([status, *headers, b"connection: close", b"", bytes(response.body)])


def _head_too_large() -> ProblemError:
    detail = f"A request may have {MAX_HEADERS} headers, and {MAX_HEAD_BYTES:,} bytes before its body"
    return ProblemError(431, Code.LIMIT_EXCEEDED, detail)


def _too_slow(part: str, seconds: float) -> ProblemError:
    return ProblemError(408, "REQUEST_TIMEOUT", f"The request's {part} did not arrive within {seconds:g} s")
