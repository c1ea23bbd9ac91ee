"""The last quarter of an hour of LAG and throughput, so that the console has a chart as soon as it opens."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import NamedTuple

import msgspec

from headrace.model.errors import HeadraceError
from headrace.model.lag import PartitionLag
from headrace.model.topics import LANES

SAMPLE_SECONDS = 3
_SAMPLES = 300


class Series(msgspec.Struct):
    """A value for each of the history's times; null where Kafka did not answer."""

    name: str
    lag: list[int | None]
    read_per_second: list[float | None]


class History(msgspec.Struct):
    """LAG and throughput over time. `times` are Unix seconds."""

    times: list[float]
    series: list[Series]


class _Point(NamedTuple):
    lag: int
    position: int


class _Sample(NamedTuple):
    at: float
    lanes: dict[str, dict[int, _Point]]


class LagHistory:
    def __init__(self, read_lag: Callable[[], Awaitable[list[PartitionLag]]]) -> None:
        self._read_lag = read_lag
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)

    async def keep(self) -> None:
        while True:
            try:
                rows = await self._read_lag()
            except HeadraceError:
                rows = []
            self.add(time.time(), rows)
            await asyncio.sleep(SAMPLE_SECONDS)

    def add(self, at: float, rows: list[PartitionLag]) -> None:
        lanes: dict[str, dict[int, _Point]] = {}
        for row in rows:
            lanes.setdefault(row.lane, {})[row.partition] = _Point(row.lag, row.end - row.lag)
        self._samples.append(_Sample(round(at, 3), lanes))

    def lanes(self) -> list[str]:
        return list(dict.fromkeys([*LANES, *(lane for sample in self._samples for lane in sample.lanes)]))

    def of(self, lane: str | None) -> History:
        """A series for each lane, or for each partition of one lane."""
        if lane is None:
            groups = [sample.lanes for sample in self._samples]
        else:
            partitions = (sorted(sample.lanes.get(lane, {}).items()) for sample in self._samples)
            groups = [{str(index): {index: point} for index, point in each} for each in partitions]
        times = [sample.at for sample in self._samples]
        names = dict.fromkeys(name for group in groups for name in group)
        return History(times, [_series(name, times, [group.get(name) for group in groups]) for name in names])


def _series(name: str, times: list[float], samples: list[dict[int, _Point] | None]) -> Series:
    lag = [sum(point.lag for point in points.values()) if points else None for points in samples]
    rates: list[float | None] = [None]
    for (then, before), (now, after) in pairwise(zip(times, samples, strict=True)):
        if before and after and now > then:
            # A rewound group has read nothing, and a new partition has no earlier position.
            read = sum(max(0, point.position - before.get(index, point).position) for index, point in after.items())
            rates.append(round(read / (now - then), 1))
        else:
            rates.append(None)
    return Series(name, lag, rates)
