"""What workers and clients need of Kafka. The test kit implements it in memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from headrace.model.records import Outgoing, Position, Record, SendFailure


class Source(Protocol):
    """One lane's membership of its consumer group. Call it from the event loop that subscribed."""

    @property
    def partitions(self) -> frozenset[int]:
        """The partitions assigned now."""

    @property
    def partition_count(self) -> int:
        """How many partitions the topic has; 0 until that is known."""

    @property
    def joined(self) -> bool:
        """Whether it is a member of its group, even with no partition."""

    @property
    def alive(self) -> bool:
        """Whether polling goes on: it has neither died nor stalled. An outage of Kafka is neither."""

    async def read(self, limit: int) -> list[Record]:
        """Wait for a record, then return those already fetched, in order within each partition."""

    def owns(self, record: Record) -> bool:
        """Whether the record's partition has stayed assigned here since the record was read."""

    def done(self, records: Sequence[Record]) -> None:
        """Let these offsets be committed. Records are given in the order that they were read."""

    async def close(self) -> None:
        """Commit what is done and leave the group. It returns within seconds, even in an outage."""


class ForwardingSource:
    """A source that passes everything on to another."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def partitions(self) -> frozenset[int]:
        return self._source.partitions

    @property
    def partition_count(self) -> int:
        return self._source.partition_count

    @property
    def joined(self) -> bool:
        return self._source.joined

    @property
    def alive(self) -> bool:
        return self._source.alive

    async def read(self, limit: int) -> list[Record]:
        return await self._source.read(limit)

    def owns(self, record: Record) -> bool:
        return self._source.owns(record)

    def done(self, records: Sequence[Record]) -> None:
        self._source.done(records)

    async def close(self) -> None:
        await self._source.close()


class Broker(Protocol):
    async def ensure_topics(self) -> None:
        """Create missing topics, waiting out an outage. Raises ConfigError if Kafka denies it."""

    def subscribe(
        self,
        lane: str,
        *,
        on_assignment: Callable[[], None],
        on_loss: Callable[[int, int], None],
        first_offsets: Mapping[int, int] | None = None,
        on_replaced: Callable[[], None] | None = None,
    ) -> Source:
        """Join the lane's group.

        A partition with no commit starts at `first_offsets`, else at its beginning. The callbacks run on
        the event loop: `on_assignment` after any change, `on_loss(partition, count)` when unread
        records were deleted, and `on_replaced` before a topic that was made again is read from its start.
        """

    async def send(self, records: Sequence[Outgoing], *, timeout_seconds: float = 30) -> list[Position | SendFailure]:
        """Send in order, and wait until every in-sync replica has each record or it has failed."""

    async def unread(self, lane: str) -> dict[int, range]:
        """List, per partition, the offsets that still exist and that the group has not committed.

        Raises Unavailable in an outage. A topic that does not exist has no partitions.
        """

    async def longest_retention_ms(self, lanes: Sequence[str]) -> int:
        """How old a record in any of these topics can be. Raises Unavailable in an outage."""

    async def topic_id(self, lane: str) -> str | None:
        """What tells the topic from any other that has had its name. None if it does not exist."""

    async def close(self) -> None: ...
