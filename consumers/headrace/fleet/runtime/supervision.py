"""Keeping lanes and chores going: one that fails is reported and started again, and the rest goes on."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.errors import HeadraceError
from headrace.model.logs import log

Kind = Literal["lane", "chore"]
_PAUSES_SECONDS = (0.1, 0.5, 1, 2, 5, 10)


@dataclass(slots=True)
class Fault:
    kind: Kind
    name: str
    cause: str
    since: int
    count: int = 1


class Supervision:
    def __init__(
        self,
        tasks: Tasks,
        metrics: Metrics,
        now: Callable[[], int],
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self._tasks = tasks
        self._metrics = metrics
        self._now = now
        # What has failed and has not worked since. Any thread may read it.
        self.faults: dict[str, Fault] = {}
        # The test kit uses this to raise every fault in the test.
        self._on_error = on_error

    def keep(
        self, kind: Kind, name: str, work: Callable[[], Awaitable[None]], rest_seconds: float = 0
    ) -> "SupervisedTask":
        """Do `work` again and again, with a rest after each time."""

        async def repeat() -> None:
            while True:
                if await self.attempt(kind, name, work) and rest_seconds:
                    await asyncio.sleep(rest_seconds)

        def cancelled() -> None:
            self._note(kind, name, "its task was cancelled", [])
            del self.faults[name]

        return SupervisedTask(self._tasks, repeat, cancelled)

    async def attempt(self, kind: Kind, name: str, work: Callable[[], Awaitable[None]]) -> bool:
        """Do `work` once. After a failure it returns only when it is time to try again."""
        try:
            await work()
        except Exception as error:
            if self._on_error is not None:
                self._on_error(error)
            fault = self._note(kind, name, cause_of(error), last_frames(error))
            await asyncio.sleep(_PAUSES_SECONDS[min(fault.count, len(_PAUSES_SECONDS)) - 1])
            return False
        self.worked(name)
        return True

    def worked(self, name: str) -> None:
        if self.faults and (fault := self.faults.pop(name, None)):
            log.info(f"{fault.kind}.recovered", **{fault.kind: name}, failures=fault.count)

    def lasting(self, kind: Kind, seconds: float) -> list[Fault]:
        """List the faults of that kind that have kept recurring for that long."""
        since = self._now() - seconds * 1000
        return [
            each for each in list(self.faults.values()) if each.kind == kind and each.count > 1 and each.since < since
        ]

    def _note(self, kind: Kind, name: str, cause: str, at: list[str]) -> Fault:
        fault = self.faults.setdefault(name, Fault(kind, name, cause, self._now(), 0))
        fault.cause, fault.count = cause, fault.count + 1
        self._metrics.restarts.labels(name).inc()
        log.error(f"{kind}.failed", **{kind: name}, cause=fault.cause, at=at, outcome="it is started again")
        return fault


class SupervisedTask:
    """A task that comes back if anything but `stop` cancels it."""

    def __init__(self, tasks: Tasks, work: Callable[[], Awaitable[None]], on_cancel: Callable[[], object]) -> None:
        self._tasks = tasks
        self._work = work
        self._on_cancel = on_cancel
        self._stopped = False
        self._start()

    def stop(self) -> None:
        self._stopped = True
        self._task.cancel()

    def _start(self) -> None:
        async def work() -> None:
            await self._work()

        self._task = self._tasks.spawn(work())
        self._task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() and not (self._stopped or self._tasks.closed):
            self._on_cancel()
            self._start()


def last_frames(error: Exception) -> list[str]:
    """The files and lines that an error came through last. Unlike a traceback, they quote no payload."""
    return [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[-5:]]


def cause_of(error: Exception) -> str:
    """Describe an error for the log: by its message if it is Headrace's, else by its type, which quotes no payload."""
    return str(error)[:500] if isinstance(error, HeadraceError) else type(error).__name__
