"""Reading one stream of one run."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Self

from msgspec import Raw

from headrace.client.blocking import CoroutineRunner
from headrace.client.stream_pages import Missing, ReadPage, StreamPages
from headrace.model import payloads
from headrace.model.durations import Duration, to_seconds
from headrace.model.errors import BadInput, Code, RunFailed
from headrace.model.streams import Chunk, Reset, page_of
from headrace.plumbing.batching import BatchedEach, UnsupervisedTasks
from headrace.sdk.steps import note_stream_reader
from headrace.store.schema import grouped
from headrace.store.store import Store

_OPENED_AT_ONCE = 16


class _Outline(NamedTuple):
    """What a log held when a reader began."""

    # Its last page, and the stream's first and last.
    last: int = -1
    begins: int | None = None
    closed: int | None = None
    resets: dict[str, list[Reset]] = {}  # noqa: RUF012


class Streams:
    """A client's access to streams. Its readers share their reads of MongoDB."""

    def __init__(self, store: Store) -> None:
        self.logs = store.streams
        self.heads = store.heads
        self.pages = StreamPages(store)
        self.outline = BatchedEach(UnsupervisedTasks(), self._outlines, width=2, max_items=200)

    def reader(self, key: str, name: str, after: str | None = None) -> "StreamReader":
        """Raises BadInput if `name` or `after` is malformed. It reads nothing yet, and needs no closing."""
        return StreamReader(lambda: self, key, name, after)

    async def names(self, key: str) -> list[str]:
        return await self.logs.names(key) or await self.logs.names(await self.heads.in_place_of(key))

    async def _outlines(self, streams: list[tuple[str, str]]) -> list[_Outline | Exception]:
        distinct = list(dict.fromkeys(streams))
        found: dict[tuple[str, str], _Outline | Exception] = {}
        for start in range(0, len(distinct), _OPENED_AT_ONCE):
            some = distinct[start : start + _OPENED_AT_ONCE]
            found.update(zip(some, await asyncio.gather(*(self._outline(*each) for each in some)), strict=True))
        return [found[each] for each in streams]

    async def _outline(self, key: str, name: str) -> _Outline | Exception:
        try:
            if (last := await self.logs.last(key)) is None:
                return _Outline()
            if (begins := await self.logs.beginning(key, name)) is None:
                return _Outline(last.seq, None, (await self.logs.endings(key, name))[1])
            resets, closed = await self.logs.endings(key, name)
            return _Outline(last.seq, begins, closed, grouped((reset.call, reset) for reset in resets))
        except Exception as error:
            return error


class StreamReader:
    """Gives a stream's chunks a page at a time. Whatever was voided before it began, it leaves out."""

    def __init__(self, streams: Callable[[], Streams], key: str, name: str, after: str | None) -> None:
        """`streams` is called only on an event loop, since a client has a connection for each loop."""
        self._streams = streams
        self._key = key
        self.name = payloads.check_name(name, "the stream's name")
        self._seq = 0 if after is None else page_of(after)
        self._after = after or ""
        self._outline: _Outline | None = None
        self._began = 0.0
        self._behind = self._ended = self.has_given = False
        note_stream_reader(key)

    async def open(self) -> None:
        """Find where to begin. Raises BadInput if the run has no such chunk as `after`. Calling it is optional."""
        if self._outline is not None:
            return
        self._began = asyncio.get_running_loop().time()
        if isinstance(outline := await self._streams().outline((self._key, self.name)), Exception):
            raise outline
        if not self._after:
            self._seq = outline.last + 1 if outline.begins is None else outline.begins
        elif outline.last < 0 and await self._follow_merge():
            return await self.open()
        elif self._seq > outline.last:
            raise BadInput(Code.INVALID_MESSAGE, f"`after` is {self._after}, and the run has no such chunk")
        elif await self._streams().logs.first_from(self._key, self._seq) != self._seq:
            raise self._removed()
        self._ended = outline.closed is not None and self._seq > outline.closed
        self._outline = outline

    async def next_chunks(self) -> list[Chunk]:
        """Wait for more chunks. An empty list is the end. It may be cancelled and called again, and loses nothing.

        A value is `bytes` if bytes were written, and otherwise JSON as a `msgspec.Raw`. Do not change the list.
        """
        await self.open()
        outline, pages = self._outline, self._streams().pages
        assert outline is not None
        while not self._ended:
            place, existed = (self._key, self._seq), self._seq <= outline.last
            # What was read before may be of a run that has been deleted since.
            page: ReadPage | Missing | None = pages.kept(place, float("-inf") if existed else self._began)
            page = page or await pages.wait(place, behind=existed or self._behind)
            if isinstance(page, Missing):
                if existed or page is Missing.TRIMMED:
                    raise self._removed()
                if self._seq == 0 and page is Missing.RUN_ENDED and await self._follow_merge():
                    return await self.next_chunks()
                self._ended = True
                break
            chunks = page.chunks(self.name)
            if outline.resets or (chunks and chunks[0].id <= self._after):
                chunks = [chunk for chunk in chunks if self._is_wanted(chunk, outline)]
            self._seq, self._behind, self._ended = self._seq + 1, page.more_is_likely, self.name in page.closes
            if chunks:
                self.has_given = True
                return chunks
        return []

    async def _follow_merge(self) -> bool:
        """A merged start has no log. Its streams are those of the run that took its place."""
        if (key := await self._streams().heads.in_place_of(self._key)) == self._key:
            return False
        self._key, self._outline = key, None
        return True

    def _removed(self) -> RunFailed:
        return RunFailed(
            Code.RUN_NOT_FOUND, f"The rest of the stream {self.name} has passed its retention, or has been deleted"
        )

    def _is_wanted(self, chunk: Chunk, outline: _Outline) -> bool:
        if chunk.id <= self._after:
            return False
        for reset in outline.resets.get(chunk.call, ()):
            if reset.since <= chunk.id <= reset.id:
                # Only a reader that resumes may hold chunks which that reset voids.
                return chunk.id == reset.id and reset.since <= self._after
        return True


async def next_within(reader: StreamReader, seconds: float | None) -> list[Chunk]:
    if seconds is None:
        return await reader.next_chunks()
    try:
        # Never less than it takes to read what is there.
        async with asyncio.timeout(max(seconds, 0.1)):
            return await reader.next_chunks()
    except TimeoutError:
        raise TimeoutError(f"the stream {reader.name} has had no chunk for {seconds:g} s") from None


def _decoded(chunk: Chunk) -> Chunk:
    return Chunk(chunk.id, payloads.decode(chunk.value), chunk.call) if type(chunk.value) is Raw else chunk


class AsyncChunks:
    """What `AsyncRun.stream` gives. Unlike a generator, it can go on after a timeout."""

    def __init__(self, reader: StreamReader, timeout: Duration | None) -> None:
        self._next = partial(next_within, reader, None if timeout is None else to_seconds(timeout))
        self._unread: Iterator[Chunk] = iter(())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if (chunk := next(self._unread, None)) is None:
            self._unread = iter(await self._next())
            if (chunk := next(self._unread, None)) is None:
                raise StopAsyncIteration
        return _decoded(chunk)

    async def aclose(self) -> None:
        """There is nothing to release."""


class Chunks:
    """What `Run.stream` gives."""

    def __init__(self, runner: CoroutineRunner, reader: StreamReader, timeout: Duration | None) -> None:
        self._runner = runner
        self._next = partial(next_within, reader, None if timeout is None else to_seconds(timeout))
        self._unread: Iterator[Chunk] = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if (chunk := next(self._unread, None)) is None:
            self._unread = iter(self._runner.call(self._next()))
            chunk = next(self._unread)
        return _decoded(chunk)

    def close(self) -> None:
        """There is nothing to release."""
