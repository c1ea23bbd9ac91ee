"""Sends the records of one turn of the event loop together. Nothing waits for more to come."""

import asyncio

from headrace.client.connection import Connection
from headrace.model.errors import Code, Unavailable
from headrace.model.records import Outgoing, Position, SendFailure
from headrace.web.problems import Refusal

_Outcomes = list[Position | SendFailure]


class Batcher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._open: tuple[list[Outgoing], asyncio.Task[_Outcomes]] | None = None

    async def send(self, record: Outgoing) -> None:
        """Returns when Kafka has acknowledged this record, whatever became of its neighbours."""
        if self._open is None:
            fresh: list[Outgoing] = []
            self._open = (fresh, asyncio.create_task(self._flush(fresh)))
        records, sending = self._open
        index = len(records)
        records.append(record)
        # Unshielded, for speed: a request is cancelled only at shutdown, together with its neighbours.
        outcome = (await sending)[index]
        if not isinstance(outcome, SendFailure):
            return
        if outcome.too_large:
            raise Refusal(413, Code.LIMIT_EXCEEDED, f"Kafka refused the body as too large: {outcome.reason}")
        raise Unavailable(f"{outcome.reason}. Sending again with the same id or Idempotency-Key is safe")

    async def _flush(self, records: list[Outgoing]) -> _Outcomes:
        self._open = None
        return await self._connection.offer(records)
