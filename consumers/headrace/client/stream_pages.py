"""The pages of runs' logs, for all the readers of streams in one process. They share one poll, and what it has read.

Nothing is pushed to a reader, so one that stalls holds only the page that it has, and delays no other.
"""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from contextvars import Context
from enum import Enum

import msgspec

from headrace.model.encrypted import KeyMissing, decrypted
from headrace.model.errors import Unavailable
from headrace.model.runs import unscoped
from headrace.model.streams import Chunk, LogPage, Section, decode_sections, undecoded_chunks
from headrace.store.store import Store
from headrace.store.streams import DamagedLog, Place

# Pages are kept for the readers that are a little behind the first.
_KEPT_BYTES = 24_000_000
_KEPT_SECONDS = 2.0
# A chunk in memory takes this much beside its value, and its JSON at least two bytes.
_BYTES_PER_CHUNK = 200
# The poll slows down as the streams go quiet, and as there are more of them.
_FASTEST_SECONDS = 0.002
_SECONDS_PER_WAIT = 0.00002
_QUIET_SECONDS = 0.025
_IDLE_SECONDS = 0.05
_IDLE_AFTER_SECONDS = 10
_HEADS_SECONDS_PER_RUN = 0.001
_RARE_SECONDS = 2.0
_MOST_AHEAD = 32
_PLACES_AT_ONCE = 4000
# A smaller answer was not cut short by MongoDB's limit of 16 MB.
_WHOLE_BYTES = 8_000_000


class Missing(Enum):
    """Why a page will never come."""

    RUN_ENDED = 1
    RUN_REMOVED = 2
    # The page has passed its retention, and the run goes on.
    TRIMMED = 3


class ReadPage:
    """A page whose streams are each decoded once, for the first of their readers."""

    def __init__(self, page: LogPage, read_at: float) -> None:
        self._page = page
        self._sections: list[Section] | None = None
        self._chunks: dict[str, list[Chunk]] = {}
        self.closes = page.closes
        self.read_at = read_at
        self.size_bytes = len(page.chunks) + _BYTES_PER_CHUNK * (1 + min(page.chunks.count(b","), 5000))
        # The next page was not asked for with this one, and may well exist.
        self.more_is_likely = False

    def chunks(self, name: str) -> list[Chunk]:
        """With undecoded values, and the resets in their places. The list is shared."""
        if (chunks := self._chunks.get(name)) is None:
            page = self._page
            try:
                if self._sections is None:
                    self._sections = decode_sections(decrypted(page.chunks, "The stream") or b"[]")
                sections = (each for each in self._sections if each.stream == name)
                chunks = [chunk for each in sections for chunk in undecoded_chunks(each, page.seq)]
            except msgspec.DecodeError:
                raise DamagedLog(f"Page {page.seq} of the run's streams cannot be decoded") from None
            if resets := [reset.chunk() for reset in page.resets if reset.stream == name]:
                chunks = sorted(chunks + resets, key=lambda chunk: chunk.id)
            self._chunks[name] = chunks
        return chunks


class _Wait:
    def __init__(self) -> None:
        self.futures: dict[asyncio.Future[ReadPage | Missing], None] = {}
        self.behind = self.is_checked = False
        self.is_new = True
        # Its run is known to have existed, so a head that is not there has been removed.
        self.had_head = False


class StreamPages:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waits: dict[Place, _Wait] = {}
        self._kept: OrderedDict[Place, ReadPage] = OrderedDict()
        self._kept_bytes = 0
        self._wake = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None
        self._forgetting: asyncio.TimerHandle | None = None
        self._active_at = self._heads_at = self._rare_at = float("-inf")

    def kept(self, place: Place, not_before: float) -> ReadPage | None:
        page = self._kept.get(place)
        return page if page is not None and page.read_at >= not_before else None

    async def wait(self, place: Place, *, behind: bool) -> ReadPage | Missing:
        """Wait for a page. A reader that is `behind` expects it to exist, and others after it."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[ReadPage | Missing] = loop.create_future()
        if (wait := self._waits.get(place)) is None:
            wait = self._waits[place] = _Wait()
            wait.had_head, self._active_at = place[1] > 0, loop.time()
        wait.futures[future] = None
        if behind:
            wait.behind = True
            self._wake.set()
        if self._polling is None or self._polling.done():
            self._polling = loop.create_task(self._poll(), context=Context())
        try:
            return await future
        finally:
            del wait.futures[future]
            if not wait.futures and self._waits.get(place) is wait:
                del self._waits[place]

    async def close(self) -> None:
        if self._polling is not None:
            self._polling.cancel()
            with suppress(asyncio.CancelledError):
                await self._polling
        self._fail_all(Unavailable("the client was closed"))

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waits:
            began = loop.time()
            self._wake.clear()
            try:
                await self._look(began)
            except KeyMissing as error:
                self._fail_all(error)
            except Unavailable:
                await asyncio.sleep(0.5)
            except Exception as error:
                self._fail_all(error)
            # The readers that were answered ask for their next pages first.
            await asyncio.sleep(0)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(began + self._pause(loop.time())):
                    await self._wake.wait()

    def _pause(self, now: float) -> float:
        quiet = now - self._active_at
        slowest = _IDLE_SECONDS if quiet > _IDLE_AFTER_SECONDS else _QUIET_SECONDS
        return max(min(quiet / 8, slowest), _FASTEST_SECONDS + len(self._waits) * _SECONDS_PER_WAIT)

    async def _look(self, now: float) -> None:
        """Heads are read before pages. A run that had ended by then has all its pages."""
        waits = dict(self._waits)
        over: dict[Place, Missing] = {}
        eager = min(max((now - self._active_at) / 4, 0.02), 0.25)
        if now - self._heads_at >= eager + len(waits) * _HEADS_SECONDS_PER_RUN:
            self._heads_at = now
            over = await self._over(waits, now)
        ahead = max(2, min(_MOST_AHEAD // 4, 256 // len(waits))) if waits else 0
        asked: dict[Place, None] = {}
        for (key, seq), wait in waits.items():
            count = _MOST_AHEAD if wait.behind else ahead if wait.is_new or len(waits) < 100 else 1
            wait.behind = wait.is_new = False
            asked.update(((key, each), None) for each in range(seq, seq + count))
        places, whole = list(asked), True
        for start in range(0, len(places), _PLACES_AT_ONCE):
            pages = await self._store.streams.read(places[start : start + _PLACES_AT_ONCE])
            whole = whole and sum(len(page.chunks) for page in pages.values()) < _WHOLE_BYTES
            for place, page in pages.items():
                read = self._keep(place, ReadPage(page, now))
                read.more_is_likely = not whole or ((place[0], place[1] + 1) not in asked and place not in waits)
                self._answer(place, read)
        for place, why in over.items() if whole else ():
            self._answer(place, why)

    async def _over(self, waits: dict[Place, _Wait], now: float) -> dict[Place, Missing]:
        """The places at which no page will be written from now on."""
        store, keys = self._store, list({key: None for key, _ in waits})
        heads = await store.heads.peek(keys, ("ended", "deleted", "expiring", "base"))
        rare = now - self._rare_at >= _RARE_SECONDS
        self._rare_at = now if rare else self._rare_at
        unknown = {unscoped(key)[0] for key in keys if rare and key not in heads}
        closed = await store.erasures.closed_among(unknown) if unknown else []
        over = {}
        for place, wait in waits.items():
            if (head := heads.get(place[0])) is None:
                if wait.had_head or unscoped(place[0])[0] in closed:
                    over[place] = Missing.RUN_REMOVED
            elif "deleted" in head or "expiring" in head:
                over[place] = Missing.RUN_REMOVED
            elif "ended" in head:
                over[place] = Missing.RUN_ENDED
            elif rare and "base" in head and not wait.is_checked:
                # The last page is never trimmed, so a reader that has once been at the end is safe.
                wait.is_checked = True
                if await store.streams.first_from(*place) not in (None, place[1]):
                    over[place] = Missing.TRIMMED
            wait.had_head = wait.had_head or head is not None
        return over

    def _answer(self, place: Place, answer: ReadPage | Missing) -> None:
        if (wait := self._waits.pop(place, None)) is not None:
            for future in wait.futures:
                if not future.done():
                    future.set_result(answer)

    def _fail_all(self, error: Exception) -> None:
        waits, self._waits = self._waits, {}
        for future in (each for wait in waits.values() for each in wait.futures if not each.done()):
            future.set_exception(error)

    def _keep(self, place: Place, page: ReadPage) -> ReadPage:
        if (old := self._kept.pop(place, None)) is not None:
            self._kept_bytes -= old.size_bytes
        self._kept[place] = page
        self._kept_bytes += page.size_bytes
        self._forget()
        return page

    def _forget(self, *, by_timer: bool = False) -> None:
        loop, kept = asyncio.get_running_loop(), self._kept
        too_old = loop.time() - _KEPT_SECONDS
        while kept and (self._kept_bytes > _KEPT_BYTES or next(iter(kept.values())).read_at <= too_old):
            self._kept_bytes -= kept.popitem(last=False)[1].size_bytes
        if by_timer or self._forgetting is None:
            self._forgetting = loop.call_later(_KEPT_SECONDS, lambda: self._forget(by_timer=True)) if kept else None
