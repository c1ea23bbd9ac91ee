"""How much a lane takes: what it can start within about a second, and no tenant more than its share.

Load is counted in runs, in bytes, and in the thread time of `def` steps that are queued or executing. A step weighs
what it usually takes, up to a second, so a lane is full at one second's work per thread.

A message that waits holds up those behind it. So a lane waits only for room that is about to come, and turns away the
runs of a tenant that has its share, or whose work is slow.
"""

import math
from collections.abc import Callable
from enum import Enum, auto

from headrace.engine.rules.memory import Memory, MemoryReservation
from headrace.engine.rules.pace import FULL_WEIGHT

MIN_THREADS = 10
# A burst may hold up the lane this long before its overflow is turned away.
_GRACE_MS = 150
_CALM_MS = 5000
_STUCK_MS = 1000
# A quick workspace always gets at least 1/8 of the tenants' slots: turning its runs away costs more than executing
# them.
_MOST_QUICK_SHARES = 8


class Verdict(Enum):
    TAKE = auto()
    WAIT = auto()
    OVER_SHARE = auto()


# Python 3.11 is slow to look up an enum's member, and this one is wanted for every start.
TAKE = Verdict.TAKE


class Shares:
    """The part of anything that tenants may fill between them. The rest is a reserve."""

    def __init__(self, share: float, is_tenant: Callable[[str], bool]) -> None:
        self._share = share
        self.is_tenant = is_tenant

    def of(self, total: int, workspace: str) -> int:
        return max(1, math.floor(total * self._share + 1e-9)) if self.is_tenant(workspace) else total


class Usage:
    __slots__ = ("runs", "unweighed", "weight")

    def __init__(self) -> None:
        self.runs = 0
        self.weight = 0
        # Runs that were taken on a guess, because their workflow is new to this worker.
        self.unweighed = 0


_UNUSED = Usage()


class _Standstill:
    """Tells when a counter, such as that of freed slots, has not moved for a while."""

    def __init__(self) -> None:
        self._count, self._since = -1, 0

    def has_lasted(self, count: int, now: int) -> bool:
        if count != self._count:
            self._count, self._since = count, now
        return now - self._since >= _STUCK_MS


class Capacity:
    """One lane's load, and the decision whether it can take another run."""

    def __init__(self, slots: int, shares: Shares, memory: Memory, is_slow: Callable[[str], bool]) -> None:
        """Start with no load. `is_slow` says whether a workspace's steps are taking long."""
        self.slots = slots
        self.threads = MIN_THREADS
        self.runs = 0
        # Runs that are in memory with no slot, for a short wait. There may be as many as there are slots.
        self.staying = 0
        self.memory = memory
        self._shares = shares
        self._is_slow = is_slow
        self._weight = 0
        self._frees = 0
        self._usage: dict[str, Usage] = {}
        # Per workspace, when it first and last met its share in the present burst; the latest last.
        self._bursts: dict[str, tuple[int, int]] = {}
        self._slots_standstill, self._memory_standstill = _Standstill(), _Standstill()

    def has_room(self, workspace: str, now: int, size_bytes: int = 0) -> bool:
        """Whether `judge` would take a run. Unlike that, it does not count a no against the workspace."""
        verdict = self._judge_load(workspace, self._usage.get(workspace, _UNUSED), now)
        return verdict is TAKE and self.memory.admits(workspace, size_bytes)

    def judge(self, workspace: str, now: int, size_bytes: int = 0) -> Verdict:
        usage = self._usage.get(workspace, _UNUSED)
        verdict = self._judge_load(workspace, usage, now)
        if verdict is None:
            return self._turn_away(workspace, usage, now)
        if verdict is not TAKE or self.memory.admits(workspace, size_bytes):
            return verdict
        if self.memory.is_giant(size_bytes) or self._memory_standstill.has_lasted(self.memory.frees, now):
            return Verdict.OVER_SHARE
        return self._turn_away(workspace, usage, now) if self._shares.is_tenant(workspace) else Verdict.WAIT

    def change(self, workspace: str, runs: int = 0, weight: int = 0, unweighed: int = 0) -> None:
        usage = self._usage.get(workspace) or self._usage.setdefault(workspace, Usage())
        usage.runs += runs
        usage.weight += weight
        usage.unweighed += unweighed
        self.runs += runs
        self._frees += runs < 0
        self._weight += weight
        if not usage.runs and not usage.weight:
            del self._usage[workspace]

    def _judge_load(self, workspace: str, usage: Usage, now: int) -> Verdict | None:
        """None if the workspace is a tenant that has its share."""
        if not self._shares.is_tenant(workspace):
            full = self.runs >= self.slots or (self._weight and usage is not _UNUSED and self._threads_are_full())
            return Verdict.WAIT if full else TAKE
        slots = self._shares.of(self.slots, workspace)
        # Its share shrinks as others are turned away, so that what it gives up goes to them.
        rivals = self._turned_away_besides(workspace, now) + 1 if self._bursts else 1
        if usage.weight and self._has_its_threads(workspace, usage, rivals):
            return None
        if self.runs < slots and usage.runs * rivals < slots:
            return TAKE
        competing = max(rivals, len(self._usage))
        if usage.runs * min(competing, _MOST_QUICK_SHARES) >= slots or self._is_slow(workspace):
            return None
        if self.runs < slots or usage.runs * competing**2 < self.slots - self.runs:
            return Verdict.TAKE
        return Verdict.OVER_SHARE if self._slots_standstill.has_lasted(self._frees, now) else Verdict.WAIT

    def _has_its_threads(self, workspace: str, usage: Usage, rivals: int) -> bool:
        share = self._shares.of(self.threads, workspace)
        if usage.weight * rivals >= share * FULL_WEIGHT:
            return True
        # On a full lane it may still have its part of the reserve.
        reserve = max(1, self.threads - share)
        return usage.weight * len(self._usage) >= reserve * FULL_WEIGHT and self._threads_are_full()

    def _threads_are_full(self) -> bool:
        """Whether there is a second's work for every thread.

        A tenant's work counts only up to its share, because it gets no more threads than that.
        """
        full = self.threads * FULL_WEIGHT
        if self._weight < full:
            return False
        weights = (
            min(usage.weight, self._shares.of(self.threads, workspace) * FULL_WEIGHT)
            for workspace, usage in self._usage.items()
        )
        return sum(weights) >= full

    def _turned_away_besides(self, workspace: str, now: int) -> int:
        while self._bursts and now - self._bursts[oldest := next(iter(self._bursts))][1] >= _CALM_MS:
            del self._bursts[oldest]
        return len(self._bursts) - (workspace in self._bursts)

    def _turn_away(self, workspace: str, usage: Usage, now: int) -> Verdict:
        """Turn a tenant's run away, after a short wait in case this is only a burst.

        Every tenant's wait holds up the lane, so there is none while others are being turned away too.
        """
        rivals = self._turned_away_besides(workspace, now)
        first, _ = self._bursts.pop(workspace, (now, now))
        first = now if usage.unweighed else first
        self._bursts[workspace] = (first, now)
        return Verdict.WAIT if now - first < _GRACE_MS and (usage.unweighed or not rivals) else Verdict.OVER_SHARE


class Reservation:
    """One run's share of a lane, from before its head is stored until it is unclaimed."""

    __slots__ = ("_capacity", "_guess", "_unweighed", "_workspace", "guessed", "idle", "memory", "staying")

    def __init__(self, capacity: Capacity, workspace: str, weight: int | None, size_bytes: int = 0) -> None:
        self._capacity = capacity
        self._workspace = workspace
        self._guess = FULL_WEIGHT if weight is None else weight
        self._unweighed = int(weight is None)
        self.guessed = weight != 0
        # It is `idle` if it would be staying, had there been room for that.
        self.staying = self.idle = False
        self.memory = MemoryReservation(capacity.memory, workspace, size_bytes)
        capacity.change(workspace, 1, self._guess, self._unweighed)

    def begun(self) -> None:
        """Drop the estimate of the run's weight: from here on its steps are weighed one by one."""
        self._capacity.change(self._workspace, 0, -self._guess, -self._unweighed)
        self._guess = self._unweighed = 0
        self.guessed = False

    def give_up_slot(self) -> bool:
        """Go on without a slot, unless too many runs do so already. Its bytes still count."""
        capacity = self._capacity
        if self.staying or capacity.staying >= capacity.slots:
            return False
        capacity.change(self._workspace, -1, -self._guess, -self._unweighed)
        self._guess = self._unweighed = 0
        self.staying, self.idle = True, False
        capacity.staying += 1
        return True

    def take_slot(self, weight: int) -> None:
        """Have a slot again, for steps of that weight."""
        self.staying, self.guessed, self._guess = False, weight != 0, weight
        self._capacity.staying -= 1
        self._capacity.change(self._workspace, 1, weight)

    def free(self) -> None:
        self.idle = False
        if self.staying:
            self.staying = False
            self._capacity.staying -= 1
        else:
            self._capacity.change(self._workspace, -1, -self._guess, -self._unweighed)
        if self.memory.size:
            self.memory.resize(0)
