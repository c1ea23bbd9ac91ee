"""Crash suspects in a worker that can have no quarantine processes."""

from collections.abc import Callable
from typing import Any

from headrace.fleet.runs.claims import Claimer
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runtime.tasks import Tasks
from headrace.model.runs import Head


class LocalSuspects:
    """They run beside the other runs. The delivery cap still ends one that keeps killing the process."""

    def __init__(self, tasks: Tasks, claimer: Claimer, lane: Callable[[], Lane]) -> None:
        self._tasks = tasks
        self._claimer = claimer
        self._lane = lane

    def offer(self, head: Head) -> None:
        self._tasks.spawn(self._claim(head))

    def report(self) -> dict[str, Any]:
        return {}

    async def drain(self) -> None:
        """The worker's own drain covers them."""

    async def _claim(self, head: Head) -> None:
        lane = self._lane()
        if lane.capacity.runs < lane.capacity.slots:
            await self._claimer.claim(lane, [(head, lane.reserve(head.workspace, head.workflow))])
