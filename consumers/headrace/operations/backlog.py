"""Work that has not begun: LAG in Kafka, beside the runs that are held, due or parked in MongoDB."""

import asyncio
from dataclasses import dataclass

from headrace.client.connection import Connection
from headrace.model import topics
from headrace.model.durations import seconds_since
from headrace.model.lag import PartitionLag
from headrace.model.payloads import check_name
from headrace.store.counts import CAP, first_created


@dataclass(frozen=True)
class StoredBacklog:
    held: int
    oldest_held_seconds: float | None
    # By lane: runs that are ready, and whose resume has not been sent.
    due: dict[str, int]
    parked: int
    # A count stopped at two million.
    capped: bool
    # What waits in debounces, batches and limits on steps, by reason.
    waiting: dict[str, int]


@dataclass(frozen=True)
class LaneBacklog:
    lane: str
    topic: str
    lag: int
    # Held runs count on the Router, which is where they are released to.
    held: int
    due: int
    oldest_seconds: float | None
    # Empty if the topic does not exist.
    partitions: list[PartitionLag]


@dataclass(frozen=True)
class Backlog:
    lanes: list[LaneBacklog]
    lag: int
    held: int
    due: int
    parked: int
    oldest_held_seconds: float | None
    capped: bool
    # Those whose heartbeat is not late. With none, nothing that waits will move.
    workers: int
    # What waits in debounces, batches and limits on steps, by reason.
    waiting: dict[str, int]


class BacklogOperations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def show(self, *, ages: bool = True, workspace: str | None = None) -> Backlog:
        """Measure the backlog.

        `ages` costs a fetch from each partition that has LAG. `workspace` narrows all but LAG.
        """
        store = self._connection.store
        partitions, stored, heartbeats = await asyncio.gather(
            self._connection.kafka.lag(ages=ages), self.stored(workspace), store.workers.all()
        )
        workers = sum(each["expires"] >= store.now() for each in heartbeats)
        lanes = []
        for lane in dict.fromkeys([*topics.LANES, *(each.lane for each in partitions), *stored.due]):
            own = sorted((each for each in partitions if each.lane == lane), key=lambda each: each.partition)
            lanes.append(
                LaneBacklog(
                    lane=lane,
                    topic=topics.kafka_topic(lane, self._connection.settings.kafka.topic_prefix),
                    lag=sum(each.lag for each in own),
                    held=stored.held if lane == topics.ROUTER else 0,
                    due=stored.due.get(lane, 0),
                    oldest_seconds=max((e.oldest_seconds for e in own if e.oldest_seconds is not None), default=None),
                    partitions=own,
                )
            )
        lag, due = sum(lane.lag for lane in lanes), sum(stored.due.values())
        return Backlog(
            lanes,
            lag,
            stored.held,
            due,
            stored.parked,
            stored.oldest_held_seconds,
            stored.capped,
            workers,
            stored.waiting,
        )

    async def stored(self, workspace: str | None = None) -> StoredBacklog:
        """Measure the part of the backlog that is in MongoDB. It works while Kafka is down."""
        store, counts = self._connection.store, self._connection.counts
        if workspace is not None:
            check_name(workspace, "`workspace`")
        await store.database.sync_clock()
        held, parked = await asyncio.gather(counts.held(workspace), counts.parked(None, workspace))
        by_lane = await asyncio.gather(*(counts.due(lane, workspace) for lane in topics.RUN_LANES))
        due = dict(zip(topics.RUN_LANES, by_lane, strict=True))
        first = await counts.kept(("first held", workspace), lambda: self._first_held(workspace), lambda _: held)
        age = seconds_since(first, store.now())
        return StoredBacklog(held, age, due, parked, CAP in (held, parked, *by_lane), await counts.waiting(workspace))

    async def _first_held(self, workspace: str | None) -> int | None:
        held = self._connection.store.held
        longest = held.longest_held()
        async for queues in held.pages(workspace):
            await longest.add(queues)
        return first_created(longest.heads)
