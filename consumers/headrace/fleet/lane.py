"""A lane's room for runs: its slots and its step threads."""

import asyncio
from collections.abc import Callable

from headrace.engine.capacity import MIN_THREADS, Capacity, Place, Weights
from headrace.fleet.base import Base
from headrace.fleet.tasks import Tasks
from headrace.fleet.threads import ShareOf, Threads
from headrace.model.topics import ROUTER

MakeThreads = Callable[[str, Tasks, ShareOf], Threads]
_CROWDED_MS = 1500


class Lane:
    def __init__(self, base: Base, name: str, weights: Weights, make_threads: MakeThreads) -> None:
        settings = base.settings
        self.name = name
        self.weights = weights
        self.capacity = Capacity(settings.max_in_flight, settings.lane_share, base.policy.is_tenant)
        self.threads = make_threads(name, base.tasks, self.capacity.share_of)
        # Set whenever load leaves the lane.
        self.eased = asyncio.Event()
        self._now = base.now
        self._crowded_at = 0
        self._fixed_threads = settings.router_threads if name == ROUTER else settings.threads
        self.follow_partitions(0)
        metrics = base.metrics
        metrics.threads.labels(name).set_function(lambda: self.capacity.threads)
        metrics.busy_threads.labels(name).set_function(lambda: self.threads.busy)
        metrics.blocked_threads.labels(name).set_function(lambda: self.threads.blocked)
        metrics.in_flight.labels(name).set_function(lambda: self.capacity.runs)
        metrics.slots.labels(name).set_function(lambda: self.capacity.slots)

    def follow_partitions(self, count: int) -> None:
        self.capacity.threads = self._fixed_threads or max(MIN_THREADS, count)
        self.threads.resize(self.capacity.threads)
        self.eased.set()

    def place(self, workspace: str, workflow: str) -> Place:
        return Place(self.capacity, workspace, self.weights.of_run(workflow))

    def free(self, place: Place) -> None:
        place.free()
        self.eased.set()

    def note_crowded(self) -> None:
        self._crowded_at = self._now()

    @property
    def crowded(self) -> bool:
        """Whether a message has lately had to wait for room, or been turned away."""
        return self._now() - self._crowded_at < _CROWDED_MS
