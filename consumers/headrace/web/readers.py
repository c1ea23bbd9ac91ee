"""A server's open readers of streams: how many it takes, and whether each may still read."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from headrace.model.errors import ConfigError, Unavailable
from headrace.plumbing.batching import BatchedEach, UnsupervisedTasks
from headrace.store.database import Database
from headrace.store.keys import Keys
from headrace.store.stream_urls import StreamUrl, StreamUrls
from headrace.web import events
from headrace.web.authentication import Authenticator, key_needed, key_revoked
from headrace.web.bodies import busy
from headrace.web.connections import Bounds
from headrace.web.open_stream import OpenStream
from headrace.web.problems import ProblemError

_CHECK_SECONDS = 1
_CLOCK_SECONDS = 60
# The rest of a server's connections are kept for other requests.
_READERS_SHARE = 0.75


def no_such_url() -> ProblemError:
    return ProblemError(404, "STREAM_URL_NOT_FOUND", "This address is unknown, has lapsed or has been revoked")


class Readers:
    def __init__(self, database: Database, authenticator: Authenticator) -> None:
        self.connections = Bounds.connections
        self.encoder = events.ChunkEvents()
        self.url_of = BatchedEach(UnsupervisedTasks(), self._urls_of, width=2)
        self._database = database
        self._urls, self._keys = StreamUrls(database), Keys(database)
        self._authenticator = authenticator
        self._open: set[OpenStream] = set()
        self._by_workspace: Counter[str] = Counter()
        self._clock_at = float("-inf")

    @contextmanager
    def holding(self, stream: OpenStream) -> Iterator[None]:
        """Count a reader while it is open. A workspace gets no more places than it leaves free for others."""
        workspace, places = stream.right.workspace, int(self.connections * _READERS_SHARE)
        if self._by_workspace[workspace] >= places - len(self._open):
            raise busy("The server has no room for another of this workspace's readers")
        self._open.add(stream)
        self._by_workspace[workspace] += 1
        try:
            yield
        finally:
            self._open.remove(stream)
            self._by_workspace[workspace] -= 1
            if not self._by_workspace[workspace]:
                del self._by_workspace[workspace]

    async def watch(self) -> None:
        """Pings have a task of their own, since a check may hang in an outage."""
        await asyncio.gather(self._keep_pinging(), self._keep_checking())

    async def _keep_pinging(self) -> None:
        while True:
            await asyncio.sleep(1)
            now = monotonic()
            for stream in self._open:
                stream.ping(now)

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            streams = list(self._open)
            try:
                # An outage keeps new chunks from the readers too.
                with suppress(Unavailable, ConfigError):
                    await self._check(streams)
            except Exception as error:
                last = events.stopped(error)
                for stream in self._open.intersection(streams):
                    stream.cut(last)

    async def _check(self, streams: list[OpenStream]) -> None:
        """Stop those that have lost their right. It takes two reads, however many there are."""
        rights = {stream.right for stream in streams}
        urls = await _valid({each.url_id for each in rights}, self._valid_urls)
        keys = await _valid({each.key_digest for each in rights}, self._keys.still_active)
        is_open = all(each.key_digest or each.url_id for each in rights) or await self._authenticator.is_open()
        for stream in self._open.intersection(streams):
            _, key, url = stream.right
            if url not in urls or key not in keys:
                stream.cut(events.stopped(no_such_url() if url else key_revoked()))
            elif not (key or url or is_open):
                stream.cut(events.stopped(key_needed()))

    async def _valid_urls(self, ids: Collection[str]) -> set[str]:
        await self._sync_clock()
        return await self._urls.still_valid(ids)

    async def _urls_of(self, tokens: list[str]) -> list[StreamUrl | None]:
        await self._sync_clock()
        found = await self._urls.of_tokens(tokens)
        keys = await _valid({url.made_by for url in found.values()}, self._keys.still_active)
        return [url if (url := found.get(token)) and url.made_by in keys else None for token in tokens]

    async def _sync_clock(self) -> None:
        """Addresses lapse by MongoDB's clock, so that all servers agree."""
        if monotonic() - self._clock_at > _CLOCK_SECONDS:
            await self._database.sync_clock()
            self._clock_at = monotonic()


async def _valid(ids: set[str | None], read: Callable[[Collection[str]], Awaitable[set[str]]]) -> set[str | None]:
    """None needs no check, and is always among them."""
    given = [each for each in ids if each is not None]
    return {None, *(await read(given) if given else ())}
