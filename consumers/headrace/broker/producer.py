"""Sending, with an outcome for every record from its delivery report."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import structlog
from confluent_kafka import KafkaError, KafkaException, Producer

from headrace.broker.admin import Admin
from headrace.broker.options import BATCH_BYTES
from headrace.broker.prefetch import wake
from headrace.model.records import Outgoing, Position, SendFailure

_log = structlog.get_logger(__name__)
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_RECORDS_PER_TURN = 1000
_FULL_QUEUE_SECONDS = 0.005
_CLOSED = SendFailure("the connection to Kafka was closed")

Outcome = Position | SendFailure


class _Delivery:
    """The outcomes of one call to `send`."""

    __slots__ = ("finished", "outcomes", "pending")

    def __init__(self, count: int, finished: asyncio.Future[None]) -> None:
        self.outcomes: list[Outcome | None] = [None] * count
        self.pending = count
        self.finished = finished

    def finish(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)


class _Connection:
    """A producer, and the thread that waits for its delivery reports."""

    def __init__(self, admin: Admin, loop: asyncio.AbstractEventLoop) -> None:
        self.broken = False
        self._admin = admin
        self._loop = loop
        self._reports: list[tuple[_Delivery, int, Outcome]] = []
        self._closing = False
        self.producer = admin.options.create(Producer, admin.options.producer() | {"error_cb": self._on_error})
        threading.Thread(target=self._serve, name="kafka-reports", daemon=True).start()

    def close(self) -> None:
        self._closing = True

    def failure(self, error: KafkaError) -> SendFailure:
        if error.fatal() or error.code() == KafkaError._FATAL:
            self.broken = True
        return SendFailure(self._admin.options.describe(error), too_large=error.code() in _TOO_LARGE)

    def report(self, delivery: _Delivery, index: int, error: KafkaError | None, message: Any) -> None:
        if error is not None:
            self._reports.append((delivery, index, self.failure(error)))
        else:
            # Kafka gives no offset for a retry that it already had.
            offset = message.offset()
            self._reports.append((delivery, index, Position(message.partition(), -1 if offset is None else offset)))

    def _serve(self) -> None:
        while not self._closing:
            try:
                self.producer.poll(0.5)
            except KafkaException as error:
                self._on_error(error.args[0])
            self._hand_over()
        self.producer.purge()
        self.producer.poll(0)
        self._hand_over()

    def _hand_over(self) -> None:
        if self._reports:
            reports, self._reports = self._reports, []
            wake(self._loop, _settle, reports)

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal():
            self.broken = True
            _log.warning("kafka_producer_replaced", cause=self._admin.options.describe(error))
        else:
            self._admin.outage.note(error)


def _settle(reports: list[tuple[_Delivery, int, Outcome]]) -> None:
    for delivery, index, outcome in reports:
        delivery.outcomes[index] = outcome
        delivery.pending -= 1
        if not delivery.pending:
            delivery.finish()


class Sender:
    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()
        self._alone = asyncio.Lock()
        self._waiting: set[_Delivery] = set()
        self._closed = False

    async def send(self, records: Sequence[Outgoing], timeout_seconds: float) -> list[Outcome]:
        if not records:
            return []
        clock = asyncio.get_running_loop().time
        deadline = clock() + timeout_seconds
        outcomes = await self._attempt(records, timeout_seconds)
        for index, outcome in enumerate(outcomes):
            if type(outcome) is SendFailure and outcome.too_large and len(records[index].value or b"") < BATCH_BYTES:
                # A topic with a low limit refuses a whole batch, so the fault may be a neighbour's.
                async with self._alone:
                    [outcomes[index]] = await self._attempt([records[index]], deadline - clock())
        return outcomes

    async def close(self, grace_seconds: float = 2) -> None:
        self._closed = True
        if self._waiting:
            await asyncio.wait([delivery.finished for delivery in self._waiting], timeout=grace_seconds)
        for delivery in self._waiting:
            delivery.finish()
        async with self._connecting:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    async def _attempt(self, records: Sequence[Outgoing], timeout_seconds: float) -> list[Outcome]:
        connection = self._connection
        if connection is None or connection.broken or self._closed or self._connecting.locked():
            connection = await self._connect()
            if connection is None:
                return [_CLOSED] * len(records)
        loop = asyncio.get_running_loop()
        delivery = _Delivery(len(records), loop.create_future())
        timer = loop.call_later(timeout_seconds, delivery.finish)
        self._waiting.add(delivery)
        try:
            if timeout_seconds > 0:
                await self._enqueue(connection, records, delivery)
            await delivery.finished
        finally:
            timer.cancel()
            self._waiting.discard(delivery)
        if delivery.pending and not self._waiting and not self._closed:
            # Nobody awaits what is still queued, and a caller who was told of a failure does not expect it later.
            connection.producer.purge(in_queue=True, in_flight=False, blocking=False)
        return [outcome or self._unanswered(records[index]) for index, outcome in enumerate(delivery.outcomes)]

    async def _enqueue(self, connection: _Connection, records: Sequence[Outgoing], delivery: _Delivery) -> None:
        produce: Callable[..., None] = connection.producer.produce
        topic, report = self._admin.topic, connection.report
        index = 0
        while index < len(records) and not delivery.finished.done():
            record = records[index]
            try:
                produce(
                    topic(record.lane),
                    record.value,
                    record.key,
                    on_delivery=partial(report, delivery, index),
                    timestamp=max(record.timestamp_ms or 0, 0),
                    headers=record.headers,
                )
            except BufferError:
                await asyncio.sleep(_FULL_QUEUE_SECONDS)
                continue
            except KafkaException as error:
                _settle([(delivery, index, connection.failure(error.args[0]))])
            index += 1
            if index % _RECORDS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _connect(self) -> _Connection | None:
        async with self._connecting:
            if self._closed:
                return None
            if self._connection is not None and self._connection.broken:
                self._connection.close()
                self._connection = None
            if self._connection is None:
                # Making a client reads certificates, which is too slow for the event loop.
                self._connection = await self._admin.run(_Connection, self._admin, asyncio.get_running_loop())
            return self._connection

    def _unanswered(self, record: Outgoing) -> SendFailure:
        if self._closed:
            return _CLOSED
        cause = self._admin.outage.cause("if the topic does not exist, run `headrace topics apply`")
        return SendFailure(
            f"Kafka at {self._admin.options.servers} did not acknowledge a record"
            f" for {self._admin.topic(record.lane)} in time ({cause})"
        )
