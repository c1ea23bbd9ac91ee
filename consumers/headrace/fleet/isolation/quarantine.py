"""Running crash suspects in child processes, so that a run which kills its process kills no more replicas.

Suspects run in groups. A group is of one workspace, so no other workspace's runs die with it. Two processes serve the
workspaces in turn. When long steps occupy them all, a workspace that has none gets another, as far as memory allows;
and a group that has had its time slice unclaims its runs as their steps end.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from headrace.engine.rules.delivery import group_size
from headrace.fleet.chores.recovery import Recovery
from headrace.fleet.isolation.quarantine_process import ProcessStuck
from headrace.fleet.isolation.suspects import Suspect, WaitingList
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.supervision import last_frames
from headrace.fleet.runtime.tasks import Tasks, wait_for_event
from headrace.model.logs import log
from headrace.model.runs import Head
from headrace.model.settings import Settings
from headrace.store.store import Store

PROCESSES = 2
MAX_PROCESSES = 8
# Another process opens only if it could reach its memory limit with all of them still under this many limits.
_MEMORY_LIMITS = 3
_LONG_SECONDS = 2
_SLICE_SECONDS = 10
_REVIEW_SECONDS = 0.5
_IDLE_SECONDS = 30
_REOPEN_SECONDS = 5


class QuarantineProcess(Protocol):
    """A place where a group of suspects runs, apart from everything else. `open` and `run` may raise ProcessStuck."""

    @property
    def owner(self) -> str: ...

    @property
    def memory_mb(self) -> float: ...

    async def open(self) -> bool:
        """Start the process, and say whether it came up."""

    async def run(self, epochs: dict[str, int]) -> bool:
        """Claim the runs and execute them until all are unclaimed. Returns False if the process died first."""

    def give_way(self) -> None:
        """Start no more steps for this group, and unclaim each run once its step is recorded."""

    def drain(self) -> None: ...

    async def close(self) -> None: ...


@dataclass(slots=True)
class _Assignment:
    workspace: str
    since: float


class Quarantine:
    """Runs suspects in processes from `make_process`, which is told how many in a row have failed to start."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        tasks: Tasks,
        metrics: Metrics,
        monotonic: Callable[[], float],
        recovery: Recovery,
        make_process: Callable[[int], QuarantineProcess],
    ) -> None:
        self._recovery = recovery
        self._settings = settings
        self._store = store
        self._tasks = tasks
        self._metrics = metrics
        self._monotonic = monotonic
        self._make_process = make_process
        self._waiting = WaitingList()
        self._offered = asyncio.Event()
        self._processes: dict[QuarantineProcess, asyncio.Task[None]] = {}
        # The processes that are running a group.
        self._assignments: dict[QuarantineProcess, _Assignment] = {}
        self._failed_starts = 0
        self._review_is_set = False
        self._draining = False

    def offer(self, head: Head) -> None:
        if not self._draining:
            suspect = Suspect(head.epoch, group_size(head.attempt, self._settings.delivery.max_attempts))
            self._waiting.add(head.workspace, head.key, suspect, self._monotonic())
            self._offered.set()
            self._review_soon(0)

    def report(self) -> dict[str, float]:
        """Describe the load, for the heartbeat. Any thread may call it."""
        oldest_at = self._waiting.oldest_at
        return {
            "waiting": len(self._waiting),
            "oldest_seconds": 0.0 if oldest_at is None else round(self._monotonic() - oldest_at, 1),
            "processes": len(self._processes),
            "failed_starts": self._failed_starts,
        }

    async def drain(self) -> None:
        self._draining = True
        self._offered.set()
        for process in self._processes:
            process.drain()
        await asyncio.gather(*self._processes.values(), return_exceptions=True)

    def _review_soon(self, seconds: float) -> None:
        if not self._review_is_set:
            self._review_is_set = True
            self._tasks.later(seconds, self._review)

    def _review(self) -> None:
        """Find room for the suspects that wait, unless a process is about to be free."""
        self._review_is_set = False
        if self._draining or (oldest_at := self._waiting.oldest_at) is None:
            return
        self._review_soon(_REVIEW_SECONDS)
        if len(self._assignments) < len(self._processes):
            return
        now = self._monotonic()
        if len(self._processes) < PROCESSES or self._may_grow(now):
            process = self._make_process(self._failed_starts)
            self._processes[process] = self._tasks.spawn(self._serve(process))
            self._processes[process].add_done_callback(partial(self._forget, process))
        elif now - oldest_at >= _LONG_SECONDS:
            for process, assignment in self._assignments.items():
                if now - assignment.since >= _SLICE_SECONDS:
                    process.give_way()

    def _may_grow(self, now: float) -> bool:
        limit_mb = self._settings.quarantine.memory_mb
        return (
            len(self._processes) < MAX_PROCESSES
            and self._unserved() is not None
            and all(now - assignment.since >= _LONG_SECONDS for assignment in self._assignments.values())
            and sum(min(process.memory_mb, limit_mb) for process in self._processes) <= (_MEMORY_LIMITS - 1) * limit_mb
        )

    def _unserved(self) -> str | None:
        """The next workspace that waits and has no process."""
        return self._waiting.next_workspace(but={assignment.workspace for assignment in self._assignments.values()})

    def _forget(self, process: QuarantineProcess, _: object) -> None:
        del self._processes[process]

    async def _serve(self, process: QuarantineProcess) -> None:
        try:
            try:
                well = await self._open(process)
                if well:
                    await self._use(process)
            finally:
                await process.close()
        except Exception as error:
            # The process's heartbeat lapses, and its runs are recovered like those of any dead worker.
            at = last_frames(error)
            log.error("quarantine.failed", error=type(error).__name__, at=at, outcome="another process is started")
            well = False
        if not well and not self._draining:
            await asyncio.sleep(_REOPEN_SECONDS)

    async def _open(self, process: QuarantineProcess) -> bool:
        try:
            cause = None if await process.open() else "it exited"
        except ProcessStuck:
            cause = "it took too long, and was killed"
        except OSError as error:
            cause = f"no process could be made ({error.strerror})"
        if cause is None:
            self._failed_starts = 0
        elif not self._draining:
            self._failed_starts += 1
            self._metrics.quarantine_deaths.inc()
            remedy = "the app must import and enter its lifespan within quarantine.memory_mb"
            log.error("quarantine.not_started", cause=cause, remedy=remedy)
        return cause is None

    async def _use(self, process: QuarantineProcess) -> None:
        while not self._draining:
            if not self._waiting and len(self._processes) <= PROCESSES:
                await wait_for_event(self._offered, _IDLE_SECONDS)
            workspace = self._unserved() or (
                self._waiting.next_workspace() if len(self._assignments) < PROCESSES else None
            )
            if workspace is None or self._draining or not await self._run_group(process, workspace):
                return

    async def _run_group(self, process: QuarantineProcess, workspace: str) -> bool:
        """Run a group of the workspace's suspects, and say whether the process survived."""
        group, stuck = self._waiting.take_group(workspace), False
        self._assignments[process] = _Assignment(workspace, self._monotonic())
        try:
            if await process.run(group):
                return True
        except ProcessStuck:
            stuck = True
        finally:
            del self._assignments[process]
        if self._draining and not stuck:
            await self._recovery.recover(process.owner, draining=True)
        else:
            self._metrics.quarantine_deaths.inc()
            cause = "its event loop stopped answering, so it was killed" if stuck else "it exited"
            log.warning("quarantine.died", runs=list(group)[:10], cause=cause)
        await self._store.workers.remove([process.owner])
        await self._recovery.recover(process.owner)
        return False
