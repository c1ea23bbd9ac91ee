"""Runs with long journals stay in memory for a while after their unclaim, so that fan-out is not quadratic."""

from typing import NamedTuple

from headrace.engine.replay.execution import Execution
from headrace.engine.replay.interface import Close
from headrace.fleet.runs.containment import contained
from headrace.fleet.runs.output.restoring import Restored
from headrace.model.runs import Head

_FROM_OUTCOMES = 90
_MOST_RUNS = 64
_MOST_BYTES = 32_000_000
_KEEP_MS = 30_000


class Warm(NamedTuple):
    execution: Execution
    epoch: int
    seq: int
    size: int
    since: int
    output: Restored | None = None


class WarmRuns:
    def __init__(self) -> None:
        self._runs: dict[str, Warm] = {}

    def offer(self, warm: Warm) -> bool:
        """Keep a run that has just been unclaimed. False if it is not worth keeping."""
        if (warm.execution.replay_length or 0) < _FROM_OUTCOMES or warm.size > _MOST_BYTES:
            return False
        warm.execution.suspend()
        self.discard(self._runs.pop(warm.execution.head.key, None))
        self._runs[warm.execution.head.key] = warm
        while len(self._runs) > _MOST_RUNS or sum(each.size for each in self._runs.values()) > _MOST_BYTES:
            self.discard(self._runs.pop(next(iter(self._runs))))
        return True

    def take(self, head: Head) -> Warm | None:
        """The run as this worker left it, if nobody has had it since."""
        warm = self._runs.pop(head.key, None)
        if warm is not None and (warm.epoch != head.epoch - 1 or warm.execution.head.order != head.order):
            self.discard(warm)
            return None
        return warm

    def drop_old(self, now: int) -> None:
        for key in [key for key, warm in self._runs.items() if now - warm.since > _KEEP_MS]:
            self.discard(self._runs.pop(key))

    def discard(self, warm: Warm | None) -> None:
        if warm is not None:
            contained(warm.execution, Close(), warm.since)
