"""The work that every engine is given, and the right answers."""

import asyncio
import base64
import fnmatch
import random
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# {"n": a number that every step changes, "pad": the payload that every step takes and returns}
Value = dict[str, Any]
Shape = Literal["steps", "all", "race", "order"]

HEADLINE = "steps-3"
SIGNAL = "approve"
_MODULUS = 1_000_000_007


class Job(NamedTuple):
    id: str
    value: Value


def advance(value: Value, index: int) -> Value:
    """One step. The outcome depends on order, so a skipped or swapped step changes the result."""
    return {"n": (value["n"] * 31 + index + 1) % _MODULUS, "pad": value["pad"]}


def blocking_step(value: Value, index: int, wait_seconds: float) -> Value:
    if wait_seconds:
        time.sleep(wait_seconds)
    return advance(value, index)


async def async_step(value: Value, index: int, wait_seconds: float) -> Value:
    if wait_seconds:
        await asyncio.sleep(wait_seconds)
    return advance(value, index)


def combine(values: Sequence[Value]) -> Value:
    """The result of an `all`."""
    return {"n": sum(place * value["n"] for place, value in enumerate(values, 1)), "pad": values[-1]["pad"]}


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    steps: int
    payload_bytes: int = 0
    wait_seconds: float = 0.0

    def jobs(self, count: int) -> list[Job]:
        """Fresh runs. Each payload is random, so that no store can compress it away."""
        batch, numbers = uuid.uuid4().hex[:12], random.Random(count)
        pads = (base64.b64encode(random.randbytes(self.payload_bytes * 3 // 4)).decode() for _ in range(count))
        return [Job(f"{batch}-{i:07}", {"n": numbers.randrange(_MODULUS), "pad": pad}) for i, pad in enumerate(pads)]

    def accepts(self, job: Job, result: object) -> bool:
        value = job.value
        if self.shape == "race":
            return any(result == advance(value, index) for index in range(self.steps))
        if self.shape == "all":
            return result == combine([advance(value, index) for index in range(self.steps)])
        for index in range(self.steps):
            value = advance(value, index)
        return result == (advance(value, approval(job)) if self.shape == "order" else value)


def approval(job: Job) -> int:
    """The payload of an order's signal. It goes into the result."""
    return int(job.value["n"]) % 1000


def _catalogue() -> Iterable[Workload]:
    sizes: dict[Shape, tuple[int, ...]] = {"steps": (3, 0, 1, 10, 25, 50), "all": (10, 25, 50), "race": (10, 25, 50)}
    shapes = [(shape, count) for shape, counts in sizes.items() for count in counts]
    yield from (Workload(f"{shape}-{count}", shape, count) for shape, count in shapes)
    yield Workload("io-100ms", "steps", 1, wait_seconds=0.1)
    yield Workload("order", "order", 1)
    # Last, because a store is still writing these out while the next workload runs.
    yield from (Workload(f"{shape}-{count}-10kb", shape, count, 10_000) for shape, count in shapes)


WORKLOADS = {workload.name: workload for workload in _catalogue()}


def select(patterns: Sequence[str]) -> list[Workload]:
    """The workloads named by shell-style patterns such as `race-*`."""
    for pattern in patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            raise ValueError(f"No workload matches {pattern!r}; there are {', '.join(WORKLOADS)}")
    return [load for name, load in WORKLOADS.items() if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
