"""Waiting for endings and answers. All waiters share one change stream, or one poll when that is cheaper."""

import asyncio
import logging
import math
from collections.abc import Collection
from contextlib import suppress

from headrace.engine.rules.admission import REMEDIES
from headrace.model.encrypted import KeyMissing
from headrace.model.errors import Code, Unavailable
from headrace.model.letters import Reply
from headrace.model.runs import Failure, escape, unescape
from headrace.plumbing.batching import BatchedEach, UnsupervisedTasks
from headrace.plumbing.log_limiter import LogLimiter
from headrace.store.erasures import closed_error
from headrace.store.schema import MAIL, RUNS, grouped
from headrace.store.store import Store

log = logging.getLogger("headrace.client")

_MARKS = {RUNS: "ended", MAIL: "answered"}
# With more waiters than this, or more of other callers' events in a second, polling costs less.
_MANY = 300
_POLL_SECONDS = 0.05
# A few waiters that have only just begun are polled faster, at a pace that bounds the keys read in a second.
_FASTEST_POLL_SECONDS = 0.002
_POLL_SECONDS_PER_WAITER = 0.0005
_STREAM_IDLE_SECONDS = 10
_CLOSED_SECONDS = 2
_CHUNK = 2000

Mark = tuple[str, str]


class Waiters:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[Mark, list[asyncio.Future[Reply | None]]] = {}
        self._unchecked: dict[Mark, None] = {}
        self._wake = asyncio.Event()
        self._checking: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._streaming = False
        self._joined_at = 0.0
        self._read_answer = BatchedEach(UnsupervisedTasks(), self._read_answers, max_items=_MANY)

    async def ended(self, key: str) -> None:
        await self._wait((RUNS, key))

    async def answered(self, mail_id: str) -> None:
        await self._wait((MAIL, mail_id))

    async def answer(self, mail_id: str) -> Reply:
        return await self._wait((MAIL, mail_id)) or await self._read_answer(mail_id)

    async def _read_answers(self, ids: list[str]) -> list[Reply]:
        answers = await self._store.inbox.answers(ids)
        return [answers[identity] for identity in ids]

    async def close(self) -> None:
        for task in (self._checking, self._following):
            if task is not None:
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
        self._fail_all(Unavailable("the client was closed"))

    async def _wait(self, mark: Mark) -> Reply | None:
        """Gives the answer too, if it was found by reading it."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Reply | None] = loop.create_future()
        self._joined_at = loop.time()
        self._waiting.setdefault(mark, []).append(future)
        self._unchecked[mark] = None
        self._wake.set()
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        try:
            return await future
        finally:
            with suppress(KeyError, ValueError):
                self._waiting[mark].remove(future)
                if not self._waiting[mark]:
                    del self._waiting[mark]

    async def _check(self) -> None:
        """Read new waiters' documents at once, and everyone's periodically: often without a stream, rarely with one."""
        loop = asyncio.get_running_loop()
        all_at = loop.time()
        closed_at = all_at + _CLOSED_SECONDS / 4
        hold_warnings = LogLimiter(math.inf)
        while self._waiting:
            pause = 1.0 if self._streaming else self._poll_seconds(loop.time())
            marks, self._unchecked = self._unchecked, {}
            if loop.time() >= all_at + pause - 1e-3:
                marks, all_at = dict.fromkeys(self._waiting), loop.time()
            self._wake.clear()
            try:
                await self._read(marks, hold_warnings)
                if loop.time() >= closed_at:
                    closed_at = loop.time() + _CLOSED_SECONDS
                    await self._end_in_closed_workspaces()
            except KeyMissing as error:
                self._fail_all(error)
            except Unavailable:
                await asyncio.sleep(0.5)
            except Exception as error:
                self._fail_all(error)
            if 0 < len(self._waiting) <= _MANY and (self._following is None or self._following.done()):
                self._following = asyncio.create_task(self._follow())
            with suppress(TimeoutError):
                async with asyncio.timeout_at(all_at + pause):
                    await self._wake.wait()

    def _poll_seconds(self, now: float) -> float:
        count = len(self._waiting)
        eager = max((now - self._joined_at) / 8, _FASTEST_POLL_SECONDS + count * _POLL_SECONDS_PER_WAITER)
        return min(eager, _POLL_SECONDS * (1 + count / 1000))

    async def _read(self, marks: Collection[Mark], hold_warnings: LogLimiter) -> None:
        keys = [key for collection, key in marks if collection == RUNS]
        for start in range(0, len(keys), _CHUNK):
            heads = await self._store.heads.peek(keys[start : start + _CHUNK], ("ended", "hold", "reason", "run_id"))
            for key, head in heads.items():
                if "ended" in head:
                    self._resolve((RUNS, key))
                elif "hold" in head and hold_warnings.allows(head["hold"], asyncio.get_running_loop().time()):
                    log.warning("Run %r is held: %s", head["run_id"], REMEDIES.get(head["reason"], head["reason"]))
        if ids := [identity for collection, identity in marks if collection == MAIL]:
            for identity, reply in (await self._store.inbox.answers(ids)).items():
                self._resolve((MAIL, identity), reply)

    async def _end_in_closed_workspaces(self) -> None:
        """Their runs are gone, and their messages are dropped, so nothing else would ever end these waits."""
        waiting = grouped((key.partition("/")[0], (collection, key)) for collection, key in self._waiting)
        for workspace in await self._store.erasures.closed_among(list(map(unescape, waiting))):
            reply = Reply(failure=Failure(Code.WORKSPACE_CLOSED.value, str(closed_error(workspace))))
            for mark in waiting[escape(workspace)]:
                self._resolve(mark, reply)

    async def _follow(self) -> None:
        with suppress(Unavailable):
            async with self._store.database.watch(_MARKS) as changes:
                self._switch(streaming=True)
                loop = asyncio.get_running_loop()
                second, unwanted = loop.time(), 0
                try:
                    async with asyncio.timeout(_STREAM_IDLE_SECONDS) as idle:
                        async for mark in changes:
                            if mark in self._waiting:
                                self._resolve(mark)
                                idle.reschedule(loop.time() + _STREAM_IDLE_SECONDS)
                            elif loop.time() - second > 1:
                                second, unwanted = loop.time(), 0
                            elif (unwanted := unwanted + 1) > _MANY:
                                break
                            if len(self._waiting) > _MANY:
                                return
                except TimeoutError:
                    return
                finally:
                    self._switch(streaming=False)
        # It broke, or is too busy: polling takes over for a while.
        await asyncio.sleep(5)

    def _switch(self, *, streaming: bool) -> None:
        """Switch between the stream and polling. A change may fall between the two, so everyone is read again."""
        self._streaming = streaming
        self._unchecked = dict.fromkeys(self._waiting)
        self._wake.set()

    def _resolve(self, mark: Mark, reply: Reply | None = None) -> None:
        for future in self._waiting.pop(mark, ()):
            if not future.done():
                future.set_result(reply)

    def _fail_all(self, error: Exception) -> None:
        waiting, self._waiting = self._waiting, {}
        for future in (future for futures in waiting.values() for future in futures if not future.done()):
            future.set_exception(error)
