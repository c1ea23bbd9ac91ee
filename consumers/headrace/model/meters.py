"""Allowances that all replicas draw on.

A worker may lease a block of a large allowance, and spend it with no write. The whole block counts against the meter
until the worker reports what it spent, so tokens are never overspent.
"""

from typing import NamedTuple

from headrace.model.durations import DAY_MS, Rate
from headrace.model.runs import escape, scoped
from headrace.model.topics import RETENTION_DAYS

_KEEP_MS = (RETENTION_DAYS + 1) * DAY_MS
LEASE_MS = 60_000
_LARGEST_BLOCK = 1000
# A smaller block saves few writes. A period's count is read by people, so it stays exact for longer.
_SMALLEST_BLOCK, _SMALLEST_BLOCK_OF_PERIOD = 10, 100


class TokenLease(NamedTuple):
    id: str
    tokens: int
    # If it has not been returned by then, all of it counts as spent.
    until: int


class Reading(NamedTuple):
    used: float = 0.0
    at: int = 0
    leases: tuple[TokenLease, ...] = ()
    # When the holders of the leases were asked to return them.
    recalled: int | None = None


class Meter(NamedTuple):
    """A token bucket, or with `period_start` the count of one clock period."""

    id: str
    rate: Rate
    period_start: int | None = None

    def used(self, reading: Reading, now: int) -> float:
        if self.period_start is not None:
            return reading.used
        count, period_ms = self.rate.count, self.rate.period_seconds * 1000
        return max(0.0, min(reading.used, count) - max(0, now - reading.at) * count / period_ms)

    def left(self, reading: Reading, now: int) -> int:
        leased = sum(lease.tokens for lease in reading.leases)
        return max(0, int(self.rate.count - self.used(reading, now) - leased + 1e-9))

    def spend(self, reading: Reading, tokens: int, now: int) -> Reading:
        return reading._replace(used=self.used(reading, now) + tokens, at=max(now, reading.at))

    def end_lease(self, reading: Reading, lease: TokenLease, spent: int, now: int) -> Reading:
        """Count what was spent of a lease, and free the rest. One that has ended already changes nothing."""
        if lease not in reading.leases:
            return reading
        others = tuple(each for each in reading.leases if each != lease)
        return self.spend(reading, spent, now)._replace(leases=others, recalled=reading.recalled if others else None)

    def end_lapsed_leases(self, reading: Reading, now: int) -> Reading:
        for lease in sorted(reading.leases, key=lambda lease: lease.until):
            if lease.until <= now:
                reading = self.end_lease(reading, lease, lease.tokens, lease.until)
        return reading

    def is_low(self, reading: Reading, now: int) -> bool:
        """Whether half of it is gone. Leases are then recalled, so that they are back before it runs out."""
        return self.left(reading, now) < self.rate.count // 2

    def block(self) -> int:
        """The size of a lease: a hundredth, which bounds what a crash wastes. 0 if the allowance is too small."""
        tokens = min(self.rate.count // 100, _LARGEST_BLOCK)
        return tokens if tokens >= (_SMALLEST_BLOCK if self.period_start is None else _SMALLEST_BLOCK_OF_PERIOD) else 0

    def expires(self, reading: Reading, now: int) -> int:
        """When the meter may be deleted.

        A period's count outlives the topics, so a backlog is charged to its period.
        """
        last = max([now, *(lease.until for lease in reading.leases)])
        return last + self.rate.period_seconds * 1000 + (0 if self.period_start is None else _KEEP_MS)


def soft_meter(workspace: str, rate: Rate) -> Meter:
    return Meter(f"soft/{escape(workspace)}", rate)


def workflow_meter(workspace: str, workflow: str, rate: Rate) -> Meter:
    return Meter(f"rate/{scoped(workspace, workflow)}", rate)


def hard_meter(workspace: str, rate: Rate, time_ms: int) -> Meter:
    start = time_ms - time_ms % (rate.period_seconds * 1000)
    return Meter(f"hard/{escape(workspace)}/{rate.period_seconds}/{start}", rate, start)
