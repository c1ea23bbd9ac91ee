"""A lane's room for runs: its slots and its step threads."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from headrace.engine.rules.capacity import MIN_THREADS, TAKE, Capacity, Reservation, Shares, Verdict
from headrace.engine.rules.fair_queue import ShareOf
from headrace.engine.rules.memory import Memory
from headrace.engine.rules.pace import Weights
from headrace.fleet.runs.threads import Slots, Threads
from headrace.fleet.runtime.metrics import Metrics
from headrace.fleet.runtime.tasks import Tasks, wait_for_event
from headrace.model.settings import Settings
from headrace.model.topics import ROUTER

MakeThreads = Callable[[str, Tasks, ShareOf], Threads]
_CROWDED_MS = 1500
_RECHECK_SECONDS = 0.05


class _Returning(NamedTuple):
    weight: int
    go_on: Callable[[], None]


class _Orphan(NamedTuple):
    workflow: str
    size_bytes: int
    granted: Callable[[Reservation], None]


class Lane:
    def __init__(
        self,
        settings: Settings,
        tasks: Tasks,
        metrics: Metrics,
        now: Callable[[], int],
        name: str,
        weights: Weights,
        shares: Shares,
        memory: Memory,
        make_threads: MakeThreads,
    ) -> None:
        self.name = name
        self.weights = weights
        self.capacity = Capacity(settings.max_in_flight, shares, memory, self._is_slow)
        self.threads = make_threads(name, tasks, shares.of)
        self.slots = Slots(tasks, shares.of, settings.max_in_flight)
        # Attempts that were cancelled or timed out and have not returned, each with the time when that was.
        self.lingering: dict[Any, int] = {}
        # Set whenever load leaves the lane.
        self.eased = asyncio.Event()
        self.has_partitions = False
        self._tasks = tasks
        # By workspace, the staying runs that have steps to start and wait for a slot.
        self._returning: dict[str, dict[Reservation, _Returning]] = {}
        # By workspace, a dead worker's runs that wait for room.
        self._orphans: dict[str, deque[_Orphan]] = {}
        self._watching = False
        # Runs that wait in their slots because too many stay, oldest first. Some may have gone on since.
        self._idle: deque[tuple[str, Reservation]] = deque(maxlen=settings.max_in_flight)
        self._now = now
        self._crowded_at = 0
        self._fixed_threads = settings.router_threads if name == ROUTER else settings.threads
        self.follow_partitions(0)
        metrics.threads.labels(name).set_function(lambda: self.capacity.threads)
        metrics.busy_threads.labels(name).set_function(lambda: self.threads.busy)
        metrics.blocked_threads.labels(name).set_function(lambda: self.threads.blocked)
        metrics.async_steps.labels(name).set_function(lambda: self.slots.busy)
        metrics.in_flight.labels(name).set_function(lambda: self.capacity.runs)
        metrics.staying.labels(name).set_function(lambda: self.capacity.staying)
        metrics.slots.labels(name).set_function(lambda: self.capacity.slots)

    def follow_partitions(self, count: int) -> None:
        self.has_partitions = count > 0
        self.capacity.threads = self._fixed_threads or max(MIN_THREADS, count)
        self.threads.resize(self.capacity.threads)
        self.eased.set()

    def admit(self, workspace: str, workflow: str, size_bytes: int, now: int) -> Reservation | Verdict:
        """A reservation for a run of that size, or else the reason that there is none."""
        if self._watching:
            self._let_back(now)
        verdict = self.capacity.judge(workspace, now, size_bytes)
        if verdict is TAKE:
            return self.reserve(workspace, workflow, size_bytes)
        if verdict is Verdict.OVER_SHARE:
            self.note_crowded()
        return verdict

    def take_free_room(self, workspace: str, workflow: str, size_bytes: int, now: int) -> Reservation | None:
        """A reservation for a run that has another way in, if there is room for it at once."""
        if self._watching:
            self._let_back(now)
        has_room = self.capacity.has_room(workspace, now, size_bytes)
        return self.reserve(workspace, workflow, size_bytes) if has_room else None

    def take_staying_room(self, workspace: str, size_bytes: int) -> Reservation | None:
        """A reservation with no slot, for a run that will start no step."""
        capacity = self.capacity
        if capacity.staying >= capacity.slots or not capacity.memory.admits(workspace, size_bytes):
            return None
        reservation = Reservation(capacity, workspace, 0, size_bytes)
        reservation.give_up_slot()
        return reservation

    def reserve(self, workspace: str, workflow: str, size_bytes: int = 0) -> Reservation:
        return Reservation(self.capacity, workspace, self.weights.of_run(workflow, workspace), size_bytes)

    def free(self, reservation: Reservation) -> None:
        reservation.free()
        self.eased.set()

    def give_up_slot(self, reservation: Reservation, workspace: str) -> None:
        if reservation.give_up_slot():
            self.eased.set()
        elif not (reservation.staying or reservation.idle):
            reservation.idle = True
            self._idle.append((workspace, reservation))

    def take_slot(self, reservation: Reservation, workspace: str, weight: int, go_on: Callable[[], None]) -> bool:
        """Give a staying run a slot again. If not at once, it gets one ahead of any message, and `go_on` is called."""
        while self._idle and not self._idle[0][1].idle:
            self._idle.popleft()
        if self._idle and self._idle[0][0] == workspace:
            # The two change places. Otherwise a lock's waiters could keep its holder from every slot.
            reservation.take_slot(weight)
            self._idle.popleft()[1].give_up_slot()
            return True
        if workspace not in self._returning and self.capacity.has_room(workspace, self._now()):
            reservation.take_slot(weight)
            return True
        self._returning.setdefault(workspace, {})[reservation] = _Returning(weight, go_on)
        self._watch()
        return False

    def reserve_first(
        self, workspace: str, workflow: str, size_bytes: int, granted: Callable[[Reservation], None]
    ) -> None:
        """Call `granted` with the workspace's next room, ahead of any message."""
        self._orphans.setdefault(workspace, deque()).append(_Orphan(workflow, size_bytes, granted))
        self._watch()

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._tasks.spawn(self._watch_for_room(), essential=True)

    async def _watch_for_room(self) -> None:
        self._let_back(self._now())
        while self._returning or self._orphans:
            await wait_for_event(self.eased, _RECHECK_SECONDS)
            self._let_back(self._now())
        self._watching = False

    def _let_back(self, now: int) -> None:
        granted = []
        for workspace, waiting in list(self._returning.items()):
            for reservation, (weight, go_on) in list(waiting.items()):
                if reservation.staying:
                    if not self.capacity.has_room(workspace, now):
                        break
                    reservation.take_slot(weight)
                    granted.append(go_on)
                del waiting[reservation]
            if not waiting:
                del self._returning[workspace]
        for workspace, orphans in list(self._orphans.items()):
            while orphans and self.capacity.has_room(workspace, now, orphans[0].size_bytes):
                orphan = orphans.popleft()
                orphan.granted(self.reserve(workspace, orphan.workflow, orphan.size_bytes))
            if not orphans:
                del self._orphans[workspace]
        if granted:
            self._tasks.later(0, partial(_call_all, granted))

    def note_crowded(self) -> None:
        self._crowded_at = self._now()

    @property
    def crowded(self) -> bool:
        """Whether a message has lately had to wait for room, or been turned away."""
        return self._now() - self._crowded_at < _CROWDED_MS

    def _is_slow(self, workspace: str) -> bool:
        return workspace in self.weights.slow or self.slots.holds_slow(workspace) or self.threads.holds_slow(workspace)


def _call_all(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
