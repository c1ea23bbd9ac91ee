"""A worker's own tasks and timers, and batching without delay."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Tasks:
    """A fault in any of them ends the worker: recovery is safer than going on with a part missing."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[BaseException] = self.loop.create_future()
        self.closed = False
        self._tasks: dict[asyncio.Task[None], None] = {}

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # An empty context, so that nothing which a step has set is inherited.
        task = self.loop.create_task(coroutine, context=Context())
        self._tasks[task] = None
        task.add_done_callback(self._ended)
        if self.closed:
            task.cancel()
        return task

    def every(self, seconds: float, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def repeat() -> None:
            while True:
                await work()
                await asyncio.sleep(seconds)

        return self.spawn(repeat())

    def later(self, seconds: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return self.loop.call_later(seconds, self.guarded, callback, context=Context())

    def guarded(self, callback: Callable[[], None]) -> None:
        if self.closed:
            return
        try:
            callback()
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    def close(self) -> None:
        self.closed = True
        for task in self._tasks:
            task.cancel()

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self.fail(error)


class Batcher(Generic[Item]):
    """Flushes whatever has gathered, `width` batches at a time, and never waits for more."""

    def __init__(
        self,
        tasks: Tasks,
        flush: Callable[[list[Item]], Awaitable[None]],
        *,
        width: int = 1,
        max_items: int = 1000,
        max_bytes: int = 8_000_000,
    ) -> None:
        self._tasks = tasks
        self._flush = flush
        self._idle = width
        self._starting = False
        self._max_items = max_items
        self._max_bytes = max_bytes
        self._queue: deque[tuple[Item, int]] = deque()

    def add(self, item: Item, size_bytes: int = 0) -> None:
        self._queue.append((item, size_bytes))
        if self._idle and not self._starting:
            self._idle -= 1
            self._starting = True
            self._tasks.spawn(self._drain())

    async def _drain(self) -> None:
        self._starting = False
        queue = self._queue
        while queue:
            batch: list[Item] = []
            size_bytes = 0
            while queue and len(batch) < self._max_items and size_bytes < self._max_bytes:
                item, size = queue.popleft()
                batch.append(item)
                size_bytes += size
            await self._flush(batch)
        self._idle += 1


class Batched(Generic[Item, Result]):
    """An operation on many items that each caller awaits for its own few. All of a batch share its result."""

    def __init__(self, tasks: Tasks, flush: Callable[[list[Item]], Awaitable[Result]]) -> None:
        self._loop = tasks.loop
        self._operation = flush
        self._batcher: Batcher[tuple[Sequence[Item], asyncio.Future[Result]]] = Batcher(
            tasks, self._flush, max_bytes=1000
        )

    def __call__(self, items: Sequence[Item]) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = self._loop.create_future()
        self._batcher.add((items, future), len(items))
        return future

    async def _flush(self, calls: list[tuple[Sequence[Item], asyncio.Future[Result]]]) -> None:
        result = await self._operation([item for items, _ in calls for item in items])
        for _, future in calls:
            if not future.done():
                future.set_result(result)


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until it is next set, but no longer than `seconds`."""
    event.clear()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
