"""The kit's clock. It jumps over the polls of an idle worker, and keeps real time while a step does real I/O."""

import asyncio
import heapq
import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

from headrace.client.stream_pages import StreamPages
from headrace.fleet.runtime.tasks import Tasks
from headrace.sdk.steps import running_step
from headrace.testing.virtual_loop import JumpingSelector, VirtualLoop

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Every poll comes round within this time, so after it a worker that has written nothing has nothing to do.
_QUIET_SECONDS = 1.05
# A step that waits for the test itself must not keep the test from going on.
_SETTLE_REAL_SECONDS = 2.0

# The loop's time at which something that is stored falls due, and whether polls alone will move it on.
Outlook = Callable[[], tuple[float | None, bool]]


class _Selector(JumpingSelector):
    idle: Callable[[float | None], list[tuple[selectors.SelectorKey, int]]]

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0) if timeout == 0 else self.wait(0) or self.idle(timeout)

    def wait(self, seconds: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        return selectors.DefaultSelector.select(self, seconds)


class SkippingLoop(VirtualLoop):
    """Timers that a caller, a step or a run has set are met exactly. The rest are polls, and may be late."""

    def __init__(self, start_seconds: float, outlook: Outlook, on_stall: Callable[[], None]) -> None:
        self._waiter = _Selector()
        self._waiter.now, self._waiter.idle = start_seconds, self._idle
        super().__init__(self._waiter)
        # Coarse enough for a float that has counted a thousand years.
        self._clock_resolution = 1e-4
        self.caller: asyncio.Task[Any] | None = None
        self._outlook = outlook
        self._on_stall = on_stall
        self._alarms: list[asyncio.TimerHandle] = []
        self._in_users_code: set[asyncio.Task[Any]] = set()
        self._settled: asyncio.Future[None] | None = None
        self._settle_by = 0.0
        self._changed: asyncio.Future[None] | None = None
        self._changed_at = self._landed_at = start_seconds

    def note_change(self) -> None:
        self._changed_at = self.time()
        if self._changed is not None and not self._changed.done():
            self._changed.set_result(None)

    async def next_change(self) -> None:
        """Wait until something has been written, and all that follows from it at once has been done."""
        self._changed = self.create_future()
        await self._changed
        await self.settled()

    @contextmanager
    def users_code(self) -> Iterator[None]:
        """Unless this task is in asyncio.sleep or waits for a stream, what it waits for is taken to be real."""
        task = asyncio.current_task(self)
        assert task is not None
        self._in_users_code.add(task)
        try:
            yield
        finally:
            self._in_users_code.discard(task)

    async def settled(self) -> None:
        """Wait until all that is left to do needs time to pass."""
        self._settled, self._settle_by = self.create_future(), time.monotonic() + _SETTLE_REAL_SECONDS
        try:
            await self._settled
        finally:
            self._settled = None

    def call_at(
        self, when: float, callback: Callable[[*Arguments], object], *args: *Arguments, context: Context | None = None
    ) -> asyncio.TimerHandle:
        timer = super().call_at(when, callback, *args, context=context)
        is_runs = getattr(callback, "__func__", None) is Tasks.guarded
        if is_runs or running_step.get() is not None or asyncio.current_task(self) is self.caller:
            heapq.heappush(self._alarms, timer)
        return timer

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        return asyncio.SelectorEventLoop.run_in_executor(self, executor, func, *args)

    def _idle(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        settled = self._settled if self._settled is not None and not self._settled.done() else None
        is_real = any(not _sleeps(task) for task in self._in_users_code)
        if settled is not None and (not is_real or time.monotonic() > self._settle_by):
            settled.set_result(None)
        elif is_real or timeout is None:
            began = time.monotonic()
            events = self._waiter.wait(timeout)
            passed = time.monotonic() - began
            self._waiter.now += passed if timeout is None else min(passed, timeout)
            return events
        else:
            self._pass_time(self.time() + timeout)
        return []

    def _pass_time(self, next_timer: float) -> None:
        now = self.time()
        while self._alarms and (self._alarms[0].cancelled() or self._alarms[0].when() < now + self._clock_resolution):
            heapq.heappop(self._alarms)
        if next_timer > max(self._changed_at, self._landed_at) + _QUIET_SECONDS:
            due, polled = self._outlook()
            stops = [alarm.when() for alarm in self._alarms[:1]] + ([] if due is None else [due])
            if polled:
                stops.append(now + (now - self._changed_at) / 10)
            if not stops:
                self._on_stall()
            self._landed_at = next_timer = max(next_timer, min(stops, default=now))
        self._waiter.now = next_timer


def _sleeps(task: asyncio.Task[Any]) -> bool:
    awaited: Any = task.get_coro()
    while (code := getattr(awaited, "cr_code", None)) is not None:
        if code is asyncio.sleep.__code__ or code is StreamPages.wait.__code__:
            return True
        awaited = awaited.cr_await
    return False
