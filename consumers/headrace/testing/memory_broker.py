"""The Broker protocol in memory. One contract suite holds it to Kafka's behaviour."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.model.records import Outgoing, Position, Record, SendFailure
from headrace.model.topics import TOPICS
from headrace.testing.memory_cluster import MemoryCluster
from headrace.testing.operations import Interceptable, Operation

__all__ = ["MemoryBroker", "MemoryCluster", "MemorySource"]


@dataclass(slots=True)
class _Assignment:
    generation: int
    next_offset: int
    done_offset: int | None = None


class MemoryBroker(Interceptable):
    """One process's connection to a MemoryCluster."""

    def __init__(self, cluster: MemoryCluster | None = None) -> None:
        self.cluster = cluster or MemoryCluster()
        self.sources: list[MemorySource] = []

    async def ensure_topics(self) -> None:
        def create(lanes: Sequence[str]) -> None:
            for lane in lanes:
                self.cluster.create_topic(lane)

        await self.around(Operation("ensure_topics", "", [topic.name for topic in TOPICS], create, writes=True))

    def subscribe(
        self,
        lane: str,
        *,
        on_assignment: Callable[[], None],
        on_loss: Callable[[int, int], None],
        first_offsets: Mapping[int, int] | None = None,
        on_replaced: Callable[[], None] | None = None,
    ) -> "MemorySource":
        source = MemorySource(self, lane, on_assignment, on_loss, dict(first_offsets or {}))
        self.sources.append(source)
        source.join()
        return source

    async def send(self, records: Sequence[Outgoing], *, timeout_seconds: float = 30) -> list[Position | SendFailure]:
        def append(items: Sequence[Outgoing]) -> list[Position | SendFailure]:
            return [self.cluster.append(record) for record in items]

        lanes = {record.lane for record in records}
        target = lanes.pop() if len(lanes) == 1 else ""
        return await self.around(Operation("send", target, records, append, writes=True, ordered=False))

    async def unread(self, lane: str) -> dict[int, range]:
        return await self.around(Operation("unread", lane, (), lambda _: self.cluster.unread(lane)))

    async def longest_retention_ms(self, lanes: Sequence[str]) -> int:
        return self.cluster.longest_retention_ms

    async def topic_id(self, lane: str) -> str | None:
        # Nothing deletes a topic here, so its name is enough.
        return lane if lane in self.cluster.topics else None

    async def offsets(self, lane: str) -> dict[int, range]:
        return await self.around(Operation("offsets", lane, (), lambda _: self.cluster.offsets(lane)))

    async def close(self) -> None:
        await asyncio.sleep(0)
        for source in self.sources:
            await source.close()

    def evict(self) -> None:
        """What Kafka does when a dead or frozen process's sessions time out."""
        for source in self.sources:
            source.evict()


class MemorySource:
    alive = True

    def __init__(
        self,
        broker: MemoryBroker,
        lane: str,
        on_assignment: Callable[[], None],
        on_loss: Callable[[int, int], None],
        first_offsets: dict[int, int],
    ) -> None:
        self.lane = lane
        self.partitions: frozenset[int] = frozenset()
        self._broker = broker
        self._cluster = broker.cluster
        self._group = broker.cluster.groups[lane]
        self._on_assignment = on_assignment
        self._on_loss = on_loss
        self._first_offsets = first_offsets
        self._loop = asyncio.get_running_loop()
        self._assigned: dict[int, _Assignment] = {}
        self._generation = 0
        self._arrived = asyncio.Event()
        self._committer: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def partition_count(self) -> int:
        return len(self._cluster.topics.get(self.lane, ()))

    @property
    def joined(self) -> bool:
        return self in self._group.members

    async def read(self, limit: int) -> list[Record]:
        while True:
            while not any(self._waiting(partition) for partition in self._assigned):
                self._arrived.clear()
                await self._arrived.wait()
            if records := await self._broker.around(Operation("read", self.lane, (), lambda _: self._take(limit))):
                return records

    def owns(self, record: Record) -> bool:
        assignment = self._assigned.get(record.partition)
        return assignment is not None and assignment.generation == record.generation

    def done(self, records: Sequence[Record]) -> None:
        for record in records:
            if self.owns(record):
                assignment = self._assigned[record.partition]
                assignment.done_offset = max(assignment.done_offset or 0, record.offset + 1)
        # As in Kafka the commit follows later, so a crash in between redelivers what was done.
        if self._committer is None or self._committer.done():
            self._committer = self._loop.create_task(self._commit_soon())

    async def close(self) -> None:
        await asyncio.sleep(0)
        self._closed = True
        self._commit()
        self.evict()

    def join(self) -> None:
        """Join the group, or come back after `evict`."""
        if not self.joined and not self._closed:
            self._group.members.append(self)
            self._cluster.rebalance(self.lane)

    def evict(self) -> None:
        """Leave the group without committing."""
        if self._committer:
            self._committer.cancel()
            self._committer = None
        if self.joined:
            self._group.members.remove(self)
            self._assigned.clear()
            self._changed()
            self._cluster.rebalance(self.lane)

    def revoke(self, keep: frozenset[int]) -> None:
        if keep != self.partitions:
            self._commit()
            self._assigned = {partition: kept for partition, kept in self._assigned.items() if partition in keep}
            self.partitions = keep

    def assign(self, partitions: frozenset[int]) -> None:
        self._generation += 1
        for partition in sorted(partitions):
            first = self._first_offsets.get(partition, self._cluster.topics[self.lane][partition].start)
            self._assigned[partition] = _Assignment(self._generation, self._group.committed.get(partition, first))
        self._changed()

    def wake(self) -> None:
        self._arrived.set()

    def _changed(self) -> None:
        self.partitions = frozenset(self._assigned)
        self.wake()
        if not self._closed:
            self._loop.call_soon(self._on_assignment)

    def _waiting(self, partition: int) -> bool:
        return self._assigned[partition].next_offset < self._cluster.topics[self.lane][partition].end

    def _take(self, limit: int) -> list[Record]:
        taken: list[Record] = []
        for partition in [partition for partition in self._assigned if self._waiting(partition)]:
            if len(taken) == limit:
                break
            # A partition that was served goes to the back, so that a busy one starves no other.
            assignment = self._assigned[partition] = self._assigned.pop(partition)
            log = self._cluster.topics[self.lane][partition]
            if assignment.next_offset < log.start:
                self._loop.call_soon(self._on_loss, partition, log.start - assignment.next_offset)
                assignment.next_offset = log.start
            first = assignment.next_offset - log.start
            for stored in log.records[first : first + limit - len(taken)]:
                headers = dict(stored.headers) if stored.headers else None
                taken.append(replace(stored, headers=headers, generation=assignment.generation))
                assignment.next_offset += 1
        return taken

    def _commit(self) -> None:
        for partition, assignment in self._assigned.items():
            if assignment.done_offset is not None:
                self._group.committed[partition] = assignment.done_offset
                assignment.done_offset = None

    async def _commit_soon(self) -> None:
        while any(assignment.done_offset is not None for assignment in self._assigned.values()):
            await self._broker.around(Operation("commit", self.lane, (), lambda _: self._commit(), writes=True))
