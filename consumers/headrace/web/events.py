"""Chunks as server-sent events. Each event's data is one line of JSON, so a value's line breaks stay in it."""

import asyncio
import random
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec

from headrace.model.streams import Chunk
from headrace.web.problems import explain

MEDIA_TYPE = "text/event-stream"
# The id of a last event. A browser that reconnects with it is answered 204, and then gives up.
LAST_ID = "end"
END = b"event: end\nid: end\ndata: {}\n\n"
PING = b": ping\n\n"
PIECE_BYTES = 16_384
HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # A proxy that compresses or buffers would hold events back.
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
)
_FAULT_RETRY_SECONDS = 2

_encode = msgspec.json.Encoder().encode


def retry(seconds: float) -> bytes:
    """Set the wait before reconnecting. It varies, so that a server's readers do not all come back at once."""
    return b"retry: %d\n" % (seconds * random.uniform(500, 1500))


def stopped(cause: Exception) -> bytes:
    return b"event: stopped\nid: end\ndata: %b\n\n" % bytes(explain(cause).body)


def interrupted(problem: bytes | memoryview) -> bytes:
    """It has no id, so the browser goes on from its last chunk."""
    return b"%bevent: interrupted\ndata: %b\n\n" % (retry(_FAULT_RETRY_SECONDS), bytes(problem))


def _event(chunk: Chunk) -> bytes:
    id, call = chunk.id.encode(), _encode(chunk.call)
    if chunk.reset:
        kind, field, data = b"event: reset\n", b"since", _encode(chunk.since)
    elif isinstance(chunk.value, bytes):
        kind, field, data = b"", b"base64", _encode(chunk.value)
    else:
        # In JSON these can only be white space.
        kind, field, data = b"", b"value", bytes(chunk.value).translate(None, b"\r\n")
    return b'%bid: %b\ndata: {"id":"%b","call":%b,"%b":%b}\n\n' % (kind, id, id, call, field, data)


def _pieces(chunks: list[Chunk]) -> Iterator[bytes]:
    piece = bytearray()
    for chunk in chunks:
        piece += _event(chunk)
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


class ChunkEvents:
    """Readers of one stream are given the same list in the same turn of the event loop, so it is encoded once."""

    def __init__(self) -> None:
        # Holding the list keeps its `id` from being used again.
        self._encoded: dict[int, tuple[list[Chunk], tuple[bytes]]] = {}

    def of(self, chunks: list[Chunk]) -> Iterable[bytes]:
        """A long list is encoded piece by piece, as its reader takes it."""
        if known := self._encoded.get(id(chunks)):
            return known[1]
        pieces = _pieces(chunks)
        if len(first := next(pieces)) >= PIECE_BYTES:
            return chain((first,), pieces)
        if not self._encoded:
            asyncio.get_running_loop().call_soon(self._encoded.clear)
        self._encoded[id(chunks)] = chunks, (first,)
        return (first,)
