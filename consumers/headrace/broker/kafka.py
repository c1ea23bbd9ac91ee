"""The `Broker` that speaks to Apache Kafka."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from headrace.broker import lag, provision, reader, versions
from headrace.broker.admin import Admin
from headrace.broker.producer import Sender
from headrace.broker.source import KafkaSource
from headrace.broker.topic_monitor import TopicMonitor
from headrace.model import durability, topics
from headrace.model.durability import ClusterState, Weakness
from headrace.model.errors import Unavailable
from headrace.model.lag import GroupMember, PartitionLag
from headrace.model.records import Outgoing, Position, Record, SendFailure
from headrace.model.settings import Settings
from headrace.model.sizing import TopicPlan

_RETRY_SECONDS = 1
# With no linger, a large send leaves in thousands of tiny requests, and the broker's CPU becomes the limit.
_BULK_FROM = 150
_BULK_LINGER_MS = 10


class KafkaBroker:
    """Headrace's connection to Kafka, made on first use. Use it from one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._admin = Admin(settings)
        self._sender = Sender(self._admin)
        self._bulk_sender = Sender(self._admin, _BULK_LINGER_MS)
        self._monitor = TopicMonitor(self._admin)
        self._watch: asyncio.Task[None] | None = None

    @property
    def refusal(self) -> str | None:
        """What Kafka has lately refused a source or a send, with the remedy, if waiting cannot mend it."""
        return self._admin.refusals.summary()

    @property
    def silence(self) -> str | None:
        """What is known of the outage, while there is one."""
        return self._admin.availability.silence

    @property
    def rebalances(self) -> int:
        return sum(source.rebalances for source in self._monitor.sources)

    @property
    def send_timeouts(self) -> int:
        return self._sender.timeouts + self._bulk_sender.timeouts

    def join_as(self, database_id: str) -> None:
        """Have later subscriptions tell their groups which database they store runs in."""
        self._admin.options.database_id = database_id

    async def ensure_topics(self) -> None:
        while True:
            try:
                return await self.apply_topics([each for each in await self.plan_topics() if each.action == "create"])
            except Unavailable as error:
                if self._admin.closed:
                    raise
                if self.silence is None:
                    self._admin.availability.unanswered(str(error))
            await asyncio.sleep(_RETRY_SECONDS)

    async def plan_topics(self) -> list[TopicPlan]:
        """Compare every topic's size with what the settings ask for. Raises Unavailable in an outage."""
        return await self._admin.run(provision.plan, self._admin, self._settings)

    async def apply_topics(self, plans: Sequence[TopicPlan]) -> None:
        """Create and grow topics. Raises ConfigError, with what to ask for, if Kafka denies any of it."""
        await self._admin.run(provision.apply, self._admin, self._settings, plans)

    async def cluster_state(self) -> ClusterState:
        """Read the real copies and options of those of Headrace's topics that exist."""
        return await self._admin.run(provision.state, self._admin)

    async def longest_retention_ms(self, lanes: Sequence[str]) -> int:
        return durability.longest_retention_ms(await self._admin.run(provision.state, self._admin, lanes))

    def weaknesses(self, state: ClusterState) -> list[Weakness]:
        return durability.weaknesses(state, self._settings.kafka.replication_factor, self._settings.retention_days)

    async def version_weaknesses(self) -> list[Weakness]:
        return await self._admin.run(versions.weaknesses, self._admin)

    def subscribe(
        self,
        lane: str,
        *,
        on_assignment: Callable[[], None],
        on_loss: Callable[[int, int], None],
        first_offsets: Mapping[int, int] | None = None,
        on_replaced: Callable[[], None] | None = None,
    ) -> KafkaSource:
        source = KafkaSource(self._admin, lane, on_assignment, on_loss, first_offsets or {}, on_replaced)
        self._monitor.sources = [each for each in self._monitor.sources if not each.closed] + [source]
        if self._watch is None:
            self._watch = asyncio.create_task(self._monitor.run())
        return source

    async def send(self, records: Sequence[Outgoing], *, timeout_seconds: float = 30) -> list[Position | SendFailure]:
        sender = self._bulk_sender if len(records) >= _BULK_FROM else self._sender
        return await sender.send(records, timeout_seconds)

    async def unread(self, lane: str) -> dict[int, range]:
        return await self._admin.run(self._admin.unread, lane)

    async def topic_id(self, lane: str) -> str | None:
        found = await self._admin.run(self._admin.topic_id, lane)
        return None if found is None else found.topic

    async def offsets(self, lane: str) -> dict[int, range]:
        """Per partition, the offsets from the log's start to its end. A topic that does not exist has none."""
        return await self._admin.run(self._admin.offsets, lane)

    async def lanes(self) -> list[str]:
        """Headrace's lanes, then those on users' own topics that this prefix has a group for."""
        return [*topics.LANES, *await self._admin.run(lag.user_lanes, self._admin)]

    async def lag(self, lanes: Sequence[str] | None = None, *, ages: bool = True) -> list[PartitionLag]:
        """Measure the LAG of each partition that exists. `ages` costs a fetch from every one that has LAG."""
        return await self._admin.run(lag.lag, self._admin, await self.lanes() if lanes is None else lanes, ages)

    async def members(self, lanes: Sequence[str]) -> dict[str, list[GroupMember]]:
        """The members of each lane's group, including those with no partition."""
        return await self._admin.run(lag.members, self._admin, lanes)

    async def scan(self, lane: str, *, limit: int = 50, cursor: str | None = None) -> tuple[list[Record], str | None]:
        """A page of records, newest first, and the cursor of the next page if there is one."""
        return await self._admin.run(reader.scan, self._admin, lane, limit, cursor)

    async def fetch(self, lane: str, partition: int, offset: int) -> Record | None:
        return await self._admin.run(reader.fetch, self._admin, lane, partition, offset)

    async def records(self, lane: str, within: Mapping[int, range] | None = None) -> AsyncIterator[Record]:
        """The records that exist now, or those `within` offsets. Oldest first in each partition, in bounded memory."""
        logs = await self.offsets(lane) if within is None else within
        found = reader.read(self._admin, {(lane, index): log for index, log in logs.items()})
        try:
            while chunk := await self._admin.run(reader.next_chunk, found):
                for record in chunk:
                    yield record
        finally:
            # After a cancellation a thread may still be reading. The consumer is then closed when that thread is done.
            with contextlib.suppress(Unavailable, ValueError):
                await self._admin.run(found.close)

    async def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
        await asyncio.gather(
            self._sender.close(), self._bulk_sender.close(), *(source.close() for source in self._monitor.sources)
        )
        self._admin.close()
