"""What every client call is made through."""

import secrets
import time
from collections.abc import Sequence

from headrace.broker.ports import Broker
from headrace.client.waiters import Waiters
from headrace.model.errors import BadInput, Code, Unavailable
from headrace.model.messages import Message, RowMessage, encode_message
from headrace.model.records import Outgoing, SendFailure
from headrace.model.runs import Stamps
from headrace.model.settings import Settings
from headrace.store.database import Database
from headrace.store.store import Store

_SEND_SECONDS = 10.0


def new_id() -> str:
    """Unique, and sorted by time, which keeps MongoDB's index writes together."""
    return f"{time.time_ns() // 1_000_000:011x}{secrets.token_hex(8)}"


class Connection:
    """Use it from one event loop. Nothing connects until it is needed."""

    def __init__(self, settings: Settings, database: Database, broker: Broker) -> None:
        self.settings = settings
        self.store = Store(database)
        self.broker = broker
        self.waiters = Waiters(self.store)
        self.stamps = Stamps(secrets.token_hex(5))
        self.send_seconds = _SEND_SECONDS

    @classmethod
    def to(cls, settings: Settings) -> "Connection":
        from headrace.broker.kafka import KafkaBroker
        from headrace.store.mongo import MongoDatabase

        return cls(settings, MongoDatabase(settings, patient=False), KafkaBroker(settings))

    def outgoing(self, lane: str, key: str, message: Message | RowMessage) -> Outgoing:
        return Outgoing(lane, key.encode(), encode_message(message))

    async def send(self, records: Sequence[Outgoing]) -> None:
        """Returns when Kafka has acknowledged every record."""
        outcomes = await self.broker.send(records, timeout_seconds=self.send_seconds)
        failures = [outcome for outcome in outcomes if isinstance(outcome, SendFailure)]
        if not failures:
            return
        what = "the message" if len(records) == 1 else f"{len(failures):,} of {len(records):,} messages"
        if failures[0].too_large:
            raise BadInput(Code.LIMIT_EXCEEDED, f"Kafka refused {what} as too large: {failures[0].reason}")
        raise Unavailable(
            f"Kafka did not acknowledge {what}: {failures[0].reason}. Sending again with the same id is safe"
        )

    async def close(self) -> None:
        await self.waiters.close()
        await self.broker.close()
        await self.store.database.close()
