"""What every client call is made through."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from headrace.broker.ports import Broker
from headrace.client.endings import RunEndings
from headrace.client.fleet_features import FleetFeatures
from headrace.client.large_values import LargeOutgoing, encode_apart, withdraw_unsent
from headrace.client.streams import Streams
from headrace.client.waiters import Waiters
from headrace.encryption import with_encryption
from headrace.model.errors import BadInput, Code, ConfigError, SendDenied, Unavailable
from headrace.model.features import Feature
from headrace.model.messages import Message, RowMessage, encode_message
from headrace.model.records import Outgoing, Position, SendFailure
from headrace.model.runs import Stamps
from headrace.model.settings import Settings
from headrace.model.tracing import trace_headers
from headrace.store.counts import RunCounts
from headrace.store.database import Database
from headrace.store.store import Store

if TYPE_CHECKING:
    from headrace.broker.kafka import KafkaBroker

_SEND_SECONDS = 10.0
_SUSPICIOUS_SECONDS = 0.5
_CREATE_SECONDS = 45.0


def new_id() -> str:
    """Make a unique id. Ids sort by time, which keeps MongoDB's index writes together."""
    return f"{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}"


class Connection:
    """A client's access to Kafka and MongoDB. Use it from one event loop. Nothing connects until it is needed."""

    def __init__(self, settings: Settings, database: Database, broker: Broker) -> None:
        self.settings = settings
        database, broker = with_encryption(settings, database, broker, client=True)
        self.store = Store(database)
        self.broker = broker
        self.waiters = Waiters(self.store)
        self.streams = Streams(self.store)
        self.endings = RunEndings(self.store)
        self.stamps = Stamps(secrets.token_hex(5))
        self.counts = RunCounts(database)
        self.send_seconds = _SEND_SECONDS
        self._features = FleetFeatures(self.store)
        self._prepared = False
        self._lanes_seen: set[str] = set()
        self._creating = asyncio.Lock()
        self._looked_at = float("-inf")
        self._were_missing = False

    @classmethod
    def to(cls, settings: Settings) -> "Connection":
        from headrace.broker.kafka import KafkaBroker
        from headrace.store.mongo import MongoDatabase

        return cls(settings, MongoDatabase(settings, wait_out_outages=False), KafkaBroker(settings))

    def outgoing(self, lane: str, key: str, message: Message | RowMessage) -> Outgoing:
        try:
            return Outgoing(lane, key.encode(), encode_message(message), trace_headers())
        except BadInput as refusal:
            value, apart = encode_apart(message, refusal)
        return LargeOutgoing(lane, key.encode(), value, trace_headers(), apart=apart)

    @property
    def kafka(self) -> "KafkaBroker":
        """The broker, for what only a real Kafka can tell: LAG, and the records of a topic."""
        return cast("KafkaBroker", self.broker)

    async def prepare(self, workspace: str | None = None) -> None:
        """Sync the clock and, the first time, make the indexes. Call it before a write that may be the first.

        It raises Refused if the write is for a `workspace` that is closed.
        """
        await (self.store.database.sync_clock() if self._prepared else self.store.prepare())
        self._prepared = True
        if workspace is not None:
            await self.store.erasures.refuse_closed([workspace])

    async def require(self, feature: Feature) -> None:
        """Raise Refused while a live worker lacks the feature. Call it before writing that form; it is cached."""
        await self._features.require(feature)

    async def send(self, records: Sequence[Outgoing]) -> None:
        """Send records, and wait until Kafka has acknowledged them all. Raises if any failed."""
        self.check([each for each in await self.offer(records) if isinstance(each, SendFailure)], len(records))

    async def offer(self, records: Sequence[Outgoing]) -> list[Position | SendFailure]:
        """Store the records' large values, send the records, and return each one's outcome."""
        if self.settings.encryption.keys:
            await self.require(Feature.ENCRYPTION)
        if not (large := [record.apart for record in records if type(record) is LargeOutgoing]):
            return await self._offer(records)
        await self.require(Feature.LARGE_VALUES)
        sender = new_id()
        for each in large:
            await self.prepare(each.workspace)
            await self.store.values.put(each.key, each.reference, each.json, sender=sender)
        outcomes = await self._offer(records)
        await withdraw_unsent(self.store.values, records, outcomes, sender)
        return outcomes

    async def _offer(self, records: Sequence[Outgoing]) -> list[Position | SendFailure]:
        """If the records' topics turn out not to exist, they are created."""
        lanes = {record.lane for record in records}
        if lanes <= self._lanes_seen:
            return await self.broker.send(records, timeout_seconds=self.send_seconds)
        # A producer says nothing of a missing topic, and waits for it to appear. So a slow send is the only sign.
        sending = asyncio.create_task(self.broker.send(records, timeout_seconds=self.send_seconds))
        try:
            await asyncio.wait([sending], timeout=_SUSPICIOUS_SECONDS)
            created = not sending.done() and await self._create_topics(lanes)
            outcomes = await sending
        finally:
            sending.cancel()
        if created and all(isinstance(each, SendFailure) for each in outcomes):
            outcomes = await self.broker.send(records, timeout_seconds=self.send_seconds)
        self._lanes_seen.update(r.lane for r, each in zip(records, outcomes, strict=True) if isinstance(each, Position))
        return outcomes

    @staticmethod
    def check(failures: Sequence[SendFailure], total: int) -> None:
        if not failures:
            return
        what = "the message" if total == 1 else f"{len(failures):,} of {total:,} messages"
        if failures[0].too_large:
            raise BadInput(Code.LIMIT_EXCEEDED, f"Kafka refused {what} as too large: {failures[0].reason}")
        if refusal := next((each for each in failures if each.refused), None):
            raise SendDenied(f"Could not send {what}: {refusal.reason}")
        raise Unavailable(
            f"Kafka did not acknowledge {what}: {failures[0].reason}. Sending again with the same id is safe"
        )

    async def _create_topics(self, lanes: set[str]) -> bool:
        """Create the topics if any is missing, and say whether one was. Raises ConfigError if Kafka denies it."""
        asked = asyncio.get_running_loop().time()
        async with self._creating:
            # Senders that waited here share the answer of the one that asked.
            if self._looked_at < asked:
                missing = False
                # A client that may only write cannot ask, and its send will tell whether anything is wrong.
                with suppress(Unavailable, ConfigError):
                    unknown = sorted(lanes - self._lanes_seen)
                    missing = not all([await self.broker.unread(lane) for lane in unknown])
                if missing:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_CREATE_SECONDS):
                            await self.broker.ensure_topics()
                self._looked_at, self._were_missing = asyncio.get_running_loop().time(), missing
            return self._were_missing

    async def close(self) -> None:
        await self._features.close()
        await self.waiters.close()
        await self.streams.pages.close()
        await self.broker.close()
        await self.store.database.close()
