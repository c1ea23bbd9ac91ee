"""All that one owned run's steps write, on its way to the run's log. One page is in flight at a time."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from enum import Enum
from typing import Protocol

from headrace.engine.replay.execution import Execution
from headrace.engine.rules.stream_log import CallId
from headrace.fleet.runs.environment import Environment
from headrace.fleet.runs.output.restoring import Restored
from headrace.model.errors import Code
from headrace.model.journal import AttemptFailed, Done, Entry, Failed, Saved
from headrace.model.logs import log
from headrace.model.runs import Failure, Head, failure
from headrace.sdk.streams import closed_error
from headrace.store.database import WriteRefused
from headrace.store.streams import DamagedLog

AWAITS_FLEET = "every live worker to be of a release that has streams and checkpoints"
# Writers wait while their run has this much to write, or the lesser amount while the whole process has too much.
_RUN_BYTES, _CROWDED_RUN_BYTES, _PROCESS_BYTES = 1_000_000, 16_000, 16_000_000
_BYTES_PER_ITEM = 100
_PAGE_BYTES = 256_000
_PAGE_ITEMS = 5000
_LOOK_SECONDS = 0.1


class Kind(Enum):
    JSON = 1
    BINARY = 2
    CLOSE = 3
    CHECKPOINT = 4
    RESTART = 5


class Source(Protocol):
    """The attempt that an item comes from."""

    identity: CallId
    # Why something that it wrote will never be stored.
    broken: Failure | None

    @property
    def is_over(self) -> bool: ...
    def may_write(self, stream: str) -> bool: ...


class Run(Protocol):
    env: Environment
    head: Head
    execution: Execution
    gone: bool
    unclaiming: bool

    def advance(self) -> None: ...
    def fenced(self) -> None: ...


class RunOutput:
    """Steps' threads call `open`, `add` and `stored` with the lock held. All else is for the event loop."""

    def __init__(self, run: Run, restored: Restored) -> None:
        self._run = run
        self._commits = run.env.output
        self.lock = self._commits.lock
        self.log, self.checkpoints = restored
        # The latest attempt of each call that has written, until its outcome is recorded.
        self.sources: dict[CallId, Source] = {}
        self._queue: deque[tuple[Source, Kind, str, bytes]] = deque()
        self.unwritten_bytes = 0
        # How many items have been added, and how many of them are stored or have failed.
        self.added = self._settled = 0
        self._waiting: list[tuple[Source, int | None, Future[None]]] = []
        self._unchecked: dict[str, None] = {}
        self._checked: set[str] = set()
        self._broken: Failure | None = None
        self.busy = self.in_flight = self.awaits_fleet = self._has_trimmed = False

    # For steps

    def open(self, stream: str) -> None:
        """Get ready for a stream while its step is still making the first chunk."""
        if self.log.has_history and stream not in self._checked:
            self._unchecked[stream] = None
        self._wake()

    def add(self, source: Source, kind: Kind, stream: str = "", data: bytes = b"") -> int:
        """Queue an item, and return its number."""
        self._queue.append((source, kind, stream, data))
        size_bytes = len(data) + _BYTES_PER_ITEM
        self.unwritten_bytes += size_bytes
        self._commits.unwritten_bytes += size_bytes
        self.added += 1
        if not self.busy:
            self._wake()
        return self.added

    @property
    def is_full(self) -> bool:
        crowded = self._commits.unwritten_bytes > _PROCESS_BYTES
        return self.unwritten_bytes > (_CROWDED_RUN_BYTES if crowded else _RUN_BYTES)

    @property
    def is_on_loop_thread(self) -> bool:
        return getattr(self._run.env.tasks.loop, "_thread_id", None) == threading.get_ident()

    def stored(self, source: Source, number: int | None) -> Future[None] | None:
        """A future for the item of that number or, with None, for room to write more. None if there is no need."""
        if self._is_met(number):
            return None
        self._waiting.append((source, number, future := Future[None]()))
        return future

    def _is_met(self, number: int | None) -> bool:
        return not self.is_full if number is None else number <= self._settled

    def _wake(self) -> None:
        if not self.busy:
            self.busy, tasks = True, self._run.env.tasks
            with suppress(RuntimeError):
                # The loop is closed only if the worker has ended, and has left this step's thread behind.
                tasks.loop.call_soon_threadsafe(tasks.guarded, self._start, context=Context())

    # For the run

    def has_written(self, identity: CallId) -> bool:
        """Whether an earlier execution of the call may have left something to void."""
        with self.lock:
            return self.log.knows(identity) or any(item[0].identity == identity for item in self._queue)

    def recorded(self, entries: Sequence[Entry]) -> None:
        """These entries are now in the journal."""
        with self.lock:
            for entry in entries:
                if isinstance(entry, Done | Failed | AttemptFailed):
                    self.sources.pop((self.log.generation, entry.call), None)
                    if type(entry) is Done:
                        self.checkpoints.pop((self.log.generation, entry.call), None)
                elif type(entry) is Saved:
                    self.sources.clear()
                    self.checkpoints.clear()
                self.log.note_recorded(entry)
            self.log.close_streams(self._is_in_use)
            if self.log.has_news or self._queue:
                self._wake()
            elif self.log.superseded and not self.busy:
                self._tidy_soon(trims=False)

    def _is_in_use(self, stream: str, writers: Iterable[CallId]) -> bool:
        """A close waits for the other calls that have the stream open, since each may yet void its chunks."""
        awaits = self._run.execution.awaits
        if any(source.may_write(stream) for source in self.sources.values()):
            return True
        return any(generation == self.log.generation and awaits(call) for generation, call in writers)

    @property
    def is_all_stored(self) -> bool:
        return not (self.busy or self._broken)

    def discard(self) -> None:
        with self.lock:
            self._commits.unwritten_bytes -= self.unwritten_bytes
            self._queue.clear()
            self.unwritten_bytes, self._settled = 0, self.added
        self.release()

    def release(self) -> None:
        """End the waits that are met, and those of attempts that are over."""
        with self.lock:
            waiting, self._waiting, met = self._waiting, [], []
            for source, number, future in waiting:
                if self._is_met(number) or source.is_over:
                    met.append(future)
                elif not future.done():
                    self._waiting.append((source, number, future))
        for future in met:
            if not future.done() and future.set_running_or_notify_cancel():
                future.set_result(None)

    # Writing

    def _start(self) -> None:
        self._run.env.tasks.spawn(self._write_all(), essential=True)

    async def _write_all(self) -> None:
        run = self._run
        while await self._may_write():
            await self._prepare()
            if not self._is_unhindered or self._unchecked:
                continue
            with self.lock:
                size_bytes, sources = self._fill_page()
                settled = self.added - len(self._queue)
                if not (sources or self.log.has_news):
                    self.busy = False
                    break
            if self.log.has_news:
                await self._write_page()
            if run.gone:
                return
            with self.lock:
                for source in sources if self._broken else ():
                    source.broken = source.broken or self._broken
                self.unwritten_bytes -= size_bytes
                self._commits.unwritten_bytes -= size_bytes
                self._settled = settled
            self.release()
        run.advance()

    @property
    def _is_unhindered(self) -> bool:
        run = self._run
        return run.env.lease.allows(run.head.owner) and not (run.gone or run.unclaiming)

    async def _may_write(self) -> bool:
        run = self._run
        while not run.gone:
            self.awaits_fleet = not (run.head.streams or self._commits.fleet_is_ready)
            if self._is_unhindered and not self.awaits_fleet:
                return True
            with self.lock:
                unwanted = self.awaits_fleet and all(source.is_over for source in self.sources.values())
                if unwanted:
                    # Nothing has been stored yet, so there is nothing that a reader or a later execution would miss.
                    self.checkpoints.clear()
                    self.busy = self.awaits_fleet = False
            if unwanted:
                self.discard()
                break
            await asyncio.sleep(_LOOK_SECONDS)
        return False

    async def _prepare(self) -> None:
        head = self._run.head
        if not (head.streams or self._broken):
            head.streams = self._is_stored(await self._commits.mark(head))
        while self._unchecked:
            with self.lock:
                self._checked.add(stream := self._unchecked.popitem()[0])
            with suppress(DamagedLog):
                if (await self._commits.logs.endings(head.key, stream))[1] is not None:
                    self.log.closed.add(stream)

    def _fill_page(self) -> tuple[int, set[Source]]:
        """Move a page's worth of items from the queue to the log. Returns their size, and whose they were."""
        queue, stream_log, sources = self._queue, self.log, set()
        size_bytes = count = 0
        while queue and size_bytes < _PAGE_BYTES and count < _PAGE_ITEMS:
            source, kind, stream, data = queue.popleft()
            if stream in self._unchecked:
                queue.appendleft((source, kind, stream, data))
                break
            values = [data]
            size_bytes, count = size_bytes + len(data), count + 1
            sources.add(source)
            if kind is Kind.JSON or kind is Kind.BINARY:
                while queue and size_bytes < _PAGE_BYTES and count < _PAGE_ITEMS:
                    if (item := queue[0])[0] is not source or item[1] is not kind or item[2] != stream:
                        break
                    values.append(queue.popleft()[3])
                    size_bytes, count = size_bytes + len(item[3]), count + 1
                if stream in stream_log.closed:
                    source.broken = source.broken or failure(Code.STEP_FAILED, str(closed_error(stream)), "Refused")
                else:
                    stream_log.add_chunks(source.identity, stream, values, kind is Kind.BINARY)
            elif kind is Kind.CHECKPOINT:
                stream_log.add_checkpoint(source.identity, data)
            elif kind is Kind.RESTART:
                stream_log.add_restart(source.identity)
            elif stream not in stream_log.closed:
                stream_log.add_close(source.identity, stream)
        return size_bytes + count * _BYTES_PER_ITEM, sources

    async def _write_page(self) -> None:
        head, commits = self._run.head, self._commits
        page = self.log.take_page(head.epoch, self._run.env.now())
        if self._broken:
            return
        self.in_flight = True
        is_stored = self._is_stored(await commits.append((head, page)))
        self.in_flight = False
        if is_stored:
            trims, self._has_trimmed = page.saved and not self._has_trimmed, self._has_trimmed or page.saved
            self._tidy_soon(trims=trims)

    def _tidy_soon(self, *, trims: bool) -> None:
        """Call it only when no page is being filled or written: one may hold what supersedes a checkpoint."""
        superseded, self.log.superseded = self.log.superseded, []
        if (superseded or trims) and not self._broken:
            self._run.env.tasks.spawn(self._tidy(superseded, trims))

    async def _tidy(self, superseded: list[int], trims: bool) -> None:
        """What this leaves undone costs only disk, until the run is removed."""
        key, commits = self._run.head.key, self._commits
        with suppress(WriteRefused, DamagedLog):
            if superseded:
                await commits.logs.drop_checkpoints([(key, seq) for seq in superseded])
            if trims:
                await commits.trim(key)

    def _is_stored(self, outcome: bool | str) -> bool:
        if isinstance(outcome, str):
            head = self._run.head
            log.error("stream.not_stored", workspace=head.workspace, run=head.run_id, reason=outcome)
            self._broken = failure(Code.STORE_REFUSED, f"MongoDB refused what the step wrote: {outcome}")
        elif not outcome and not self._run.unclaiming:
            self._run.fenced()
        return outcome is True
