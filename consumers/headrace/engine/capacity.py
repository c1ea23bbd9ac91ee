"""How much a lane takes: what it can start within about a second, and no tenant more than its share.

Load is counted twice: in runs, and in the thread time of `def` steps that are queued or executing. A step
weighs what it usually takes, up to a second, so a lane is full at one second's work per thread.
"""

import math
from collections.abc import Callable
from enum import Enum, auto

MIN_THREADS = 10
# A burst may hold up the lane this long before its overflow is turned away.
_GRACE_MS = 150
_CALM_MS = 5000
_FULL_WEIGHT = 1_000_000


class Verdict(Enum):
    TAKE = auto()
    WAIT = auto()
    OVER_SHARE = auto()


class Usage:
    __slots__ = ("runs", "unweighed", "weight")

    def __init__(self) -> None:
        self.runs = 0
        self.weight = 0
        # Runs that were taken on a guess, because their workflow is new to this worker.
        self.unweighed = 0


class Weights:
    """What a worker has learnt about its steps and workflows, in microseconds of thread time."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}
        # The steps that each workflow last began with.
        self.openings: dict[str, list[str]] = {}

    def of_step(self, name: str) -> int:
        return self._steps.get(name, _FULL_WEIGHT)

    def of_run(self, workflow: str) -> int | None:
        opening = self.openings.get(workflow)
        return None if opening is None else sum(map(self.of_step, opening)) if opening else 0

    def learn(self, name: str, seconds: float) -> None:
        took = min(round(seconds * 1e6), _FULL_WEIGHT)
        self._steps[name] = (7 * self._steps.get(name, took) + took) // 8


class Capacity:
    def __init__(self, slots: int, share: float, is_tenant: Callable[[str], bool]) -> None:
        self.slots = slots
        self.threads = MIN_THREADS
        self.runs = 0
        self._share = share
        self._is_tenant = is_tenant
        self._weight = 0
        self._usage: dict[str, Usage] = {}
        # Per workspace, when it first and last met its share in the present burst.
        self._bursts: dict[str, tuple[int, int]] = {}

    def share_of(self, total: int, workspace: str) -> int:
        return max(1, math.floor(total * self._share + 1e-9)) if self._is_tenant(workspace) else total

    def judge(self, workspace: str, now: int) -> Verdict:
        usage = self._usage.get(workspace)
        if usage is None:
            return Verdict.TAKE if self.runs < self.slots else Verdict.WAIT
        if self._is_tenant(workspace) and (
            usage.runs >= self.share_of(self.slots, workspace)
            or usage.weight >= self.share_of(self.threads, workspace) * _FULL_WEIGHT
        ):
            return Verdict.WAIT if self._in_grace(workspace, usage, now) else Verdict.OVER_SHARE
        if self.runs >= self.slots or (self._weight >= self.threads * _FULL_WEIGHT and self._threads_are_full()):
            return Verdict.WAIT
        return Verdict.TAKE

    def change(self, workspace: str, runs: int = 0, weight: int = 0, unweighed: int = 0) -> None:
        usage = self._usage.get(workspace) or self._usage.setdefault(workspace, Usage())
        usage.runs += runs
        usage.weight += weight
        usage.unweighed += unweighed
        self.runs += runs
        self._weight += weight
        if not usage.runs and not usage.weight:
            del self._usage[workspace]

    def _threads_are_full(self) -> bool:
        """One tenant's fan-out counts only up to its share, because it gets no more threads than that."""
        weights = (
            min(usage.weight, self.share_of(self.threads, workspace) * _FULL_WEIGHT)
            for workspace, usage in self._usage.items()
        )
        return sum(weights) >= self.threads * _FULL_WEIGHT

    def _in_grace(self, workspace: str, usage: Usage, now: int) -> bool:
        first, last = self._bursts.get(workspace, (0, -_CALM_MS))
        if now - last >= _CALM_MS:
            self._bursts = {each: burst for each, burst in self._bursts.items() if now - burst[1] < _CALM_MS}
            first = now
        self._bursts[workspace] = (now if usage.unweighed else first, now)
        return now - self._bursts[workspace][0] < _GRACE_MS


class Place:
    """One run's hold on a lane, from before its head is stored until it is released."""

    __slots__ = ("_capacity", "_guess", "_unweighed", "_workspace")

    def __init__(self, capacity: Capacity, workspace: str, weight: int | None) -> None:
        self._capacity = capacity
        self._workspace = workspace
        self._guess = _FULL_WEIGHT if weight is None else weight
        self._unweighed = int(weight is None)
        capacity.change(workspace, 1, self._guess, self._unweighed)

    def begun(self) -> None:
        """From here on its steps are weighed one by one."""
        if self._guess or self._unweighed:
            self._capacity.change(self._workspace, 0, -self._guess, -self._unweighed)
            self._guess = self._unweighed = 0

    def free(self) -> None:
        self._capacity.change(self._workspace, -1, -self._guess, -self._unweighed)
