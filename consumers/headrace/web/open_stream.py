"""One reader's answer, for as long as it lasts.

One task reads chunks into a bounded buffer, and another sends all that has gathered there. So a busy server makes
fewer and larger writes, and a reader that stalls stops being read for.
"""

import asyncio
from time import monotonic
from typing import NamedTuple

from starlette.types import Send

from headrace.client.streams import StreamReader
from headrace.model.errors import Code, ConfigError, RunFailed, Unavailable
from headrace.web import events
from headrace.web.connections import BoundedProtocol
from headrace.web.problems import ProblemError, explain

# Below the 30 or 60 s after which proxies close a silent connection.
PING_SECONDS = 15
_RETRY_SECONDS = 0.5
_LAST_WORDS_SECONDS = 1


class Right(NamedTuple):
    """What a reader was let in by. With neither, the server had no keys."""

    workspace: str
    key_digest: str | None = None
    url_id: str | None = None


class OpenStream:
    def __init__(self, right: Right, connection: BoundedProtocol) -> None:
        self.right = right
        self._connection = connection
        self._unsent = bytearray(events.retry(_RETRY_SECONDS))
        self._ready, self._room = asyncio.Event(), asyncio.Event()
        self._ended = False
        self._sent_at = monotonic()
        self._dropping: asyncio.TimerHandle | None = None

    async def serve(self, reader: StreamReader, encoder: events.ChunkEvents, send: Send) -> None:
        reading = asyncio.create_task(self._read(reader, encoder))
        try:
            self._connection.carry_stream(self.cut)
            while not self._connection.transport.is_closing():
                body, last = bytes(self._unsent), self._ended
                self._unsent.clear()
                self._ready.clear()
                await send({"type": "http.response.body", "body": body, "more_body": not last})
                if last:
                    return
                self._sent_at = monotonic()
                self._room.set()
                await self._ready.wait()
            # Returning before the server has heard of that would be logged as a fault.
            self._connection.drop()
            await asyncio.sleep(0)
        finally:
            reading.cancel()
            self._connection.carry_stream(None)
            if self._dropping is not None:
                self._dropping.cancel()

    def ping(self, now: float) -> None:
        if now - self._sent_at >= PING_SECONDS and not self._unsent:
            self._add(events.PING)

    def cut(self, last: bytes = b"") -> None:
        """End the answer soon, even if its reader has stalled. With no `last` event, a browser reconnects."""
        self._end(last)
        self._ready.set()
        if self._dropping is None:
            self._dropping = asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._connection.drop)

    async def _read(self, reader: StreamReader, encoder: events.ChunkEvents) -> None:
        try:
            while chunks := await reader.next_chunks():
                for piece in encoder.of(chunks):
                    self._add(piece)
                    while len(self._unsent) >= events.PIECE_BYTES or self._ended:
                        self._room.clear()
                        await self._room.wait()
            self._end(events.END)
        except (Unavailable, ConfigError) as error:
            self._end(events.interrupted(explain(as_refusal(error, self.right)).body))
        except RunFailed as error:
            self._end(events.stopped(as_refusal(error, self.right)))
        except Exception as error:
            self._end(events.stopped(error))

    def _add(self, data: bytes) -> None:
        if not self._ended:
            self._unsent += data
            self._ready.set()

    def _end(self, last: bytes) -> None:
        self._add(last)
        self._ended = True


def as_refusal(error: Unavailable | ConfigError | RunFailed, right: Right | None) -> ProblemError:
    if isinstance(error, RunFailed):
        return ProblemError(404, Code.RUN_NOT_FOUND, error.message)
    # The cause may name hosts and users, which are not for the public that is given addresses.
    detail = str(error) if right and right.url_id is None else "The stream cannot be read at the moment"
    return ProblemError(503, "UNAVAILABLE", detail, {"retry-after": "2"})
