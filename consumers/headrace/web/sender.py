"""Sends requests' records to Kafka. Those of one turn of the event loop go together."""

import sys

from headrace.client.connection import Connection
from headrace.client.large_values import LargeOutgoing
from headrace.model.errors import Code, SendDenied, Unavailable
from headrace.model.records import Outgoing, SendFailure
from headrace.plumbing.batching import BatchedEach, UnsupervisedTasks
from headrace.web.problems import ProblemError


class RecordSender:
    def __init__(self, connection: Connection) -> None:
        self._offer = connection.offer
        # No record waits for an earlier batch, whose topic may be down. The limit on connections bounds both numbers.
        self._send = BatchedEach(UnsupervisedTasks(), connection.offer, width=sys.maxsize, max_items=sys.maxsize)

    async def send(self, record: Outgoing) -> None:
        """Send a record and wait for Kafka to acknowledge it, whatever becomes of the rest of its batch."""
        # Storing a large value takes time, and may fail, and neither should touch other requests.
        outcome = (await self._offer([record]))[0] if isinstance(record, LargeOutgoing) else await self._send(record)
        if not isinstance(outcome, SendFailure):
            return
        if outcome.too_large:
            raise ProblemError(413, Code.LIMIT_EXCEEDED, f"Kafka refused the body as too large: {outcome.reason}")
        if outcome.refused:
            raise SendDenied(outcome.reason)
        raise Unavailable(f"{outcome.reason}. Sending again with the same id or Idempotency-Key is safe")
