"""One of the sandbox's processes, as its parent sees it."""

import asyncio
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from headrace.engine.rules.functions import FunctionCall, outline
from headrace.fleet.runtime.pipes import Child, elapsed_while_waiting
from headrace.model.logs import log
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import AppSpec

_INTERRUPT = signal.SIGUSR2
_START_SECONDS = 120
_RESTART_SECONDS = 3
_TICK_SECONDS = 0.01
# A call that outlasts its interruption by this long is stuck in C, or has caught it.
_GRACE_SECONDS = 0.5


class BatchOutcome(NamedTuple):
    """What came of a batch of calls. Those with no result were not made, or their results died with the process."""

    results: list[Any]
    # The last call that was begun, and how long it ran.
    last: int
    seconds: float
    interrupted: bool = False
    died: bool = False


class SandboxProcess:
    def __init__(self, catalog: Catalog, memory_mb: int, app_spec: AppSpec) -> None:
        self._setup = (app_spec, outline(catalog), memory_mb)
        self._child: Child | None = None
        # The child writes a byte here as it begins each call, so the one that hangs or dies is known.
        self._progress: int | None = None

    async def start(self) -> None:
        """Make sure that a process is up, however many tries that takes."""
        while self._child is None or self._child.status is not None:
            await self.close()
            try:
                problem = await self._spawn()
            except (EOFError, OSError) as error:
                problem = f"its process did not come up ({type(error).__name__})"
            if problem is not None:
                await self.close()
                log.error("sandbox.not_started", cause=problem, outcome="trigger functions and queries wait")
                await asyncio.sleep(_RESTART_SECONDS)

    async def ask(self, calls: Sequence[FunctionCall], must_stop: Callable[[int, float], bool]) -> BatchOutcome:
        """Have the child make a batch of calls, and interrupt one that takes too long.

        `must_stop` is asked again and again, with the index of the current call and how long that has taken.
        """
        child = self._child
        assert child is not None
        answer = asyncio.ensure_future(child.ask(msgspec.msgpack.encode(calls)))
        begun, seconds, overdue = 0, 0.0, 0.0
        try:
            async for passed in elapsed_while_waiting(answer, _TICK_SECONDS):
                if more := self._newly_begun():
                    begun, seconds, overdue = begun + more, 0.0, 0.0
                    continue
                seconds += passed
                if overdue > _GRACE_SECONDS:
                    return BatchOutcome([], max(begun - 1, 0), seconds, interrupted=True)
                if must_stop(max(begun - 1, 0), seconds):
                    overdue += passed
                    child.signal(_INTERRUPT)
            begun += self._newly_begun()
            results, own_seconds, interrupted = answer.result()
            # The child's own clock runs on through a freeze, which must not count toward the deadline.
            return BatchOutcome(
                results, begun - 1, min(seconds, own_seconds) if interrupted else own_seconds, interrupted
            )
        except EOFError:
            return BatchOutcome([], max(begun - 1, 0), seconds, died=True)
        finally:
            # A child that has not answered is ended, so that no later request gets this one's answer.
            if answer.cancel() or answer.cancelled() or answer.exception() is not None:
                await self.close()

    async def close(self) -> None:
        child, progress, self._child, self._progress = self._child, self._progress, None, None
        if progress is not None:
            os.close(progress)
        if child is not None:
            await child.close()

    async def _spawn(self) -> str | None:
        """Start a child and have it load the app. Returns why it cannot serve, or None if it can."""
        self._progress, theirs = os.pipe()
        os.set_blocking(self._progress, False)
        child = Child("headrace.fleet.isolation.sandbox_child")
        try:
            await child.start([theirs])
            answer: asyncio.Future[str | None] = asyncio.ensure_future(child.ask((*self._setup, theirs, _INTERRUPT)))
            waited = 0.0
            try:
                async for passed in elapsed_while_waiting(answer, 0.5):
                    if (waited := waited + passed) > _START_SECONDS:
                        raise TimeoutError
            finally:
                answer.cancel()
            problem = answer.result()
        except BaseException:
            await child.close()
            raise
        finally:
            os.close(theirs)
        self._child = child
        return problem

    def _newly_begun(self) -> int:
        with suppress(BlockingIOError):
            return 0 if self._progress is None else len(os.read(self._progress, 1 << 16))
        return 0
