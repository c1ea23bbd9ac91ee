"""A producer, and the way that its delivery reports reach the event loop.

A thread waits for reports, so that none waits for a timer. But the client gives up the GIL between any two, and
a thread that competes with a busy loop takes milliseconds to get it back. So when reports come in numbers the
thread stands aside and the loop collects them itself.
"""

import asyncio
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakMethod

import structlog
from confluent_kafka import KafkaError, KafkaException, Producer

from headrace.broker.admin import Admin
from headrace.broker.prefetch import wake
from headrace.broker.refusals import remedy_for
from headrace.model.records import Position, SendFailure

_log = structlog.get_logger(__name__)
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_REPORTS_ON_THREAD = 2
_REPORTS_ON_LOOP = 1000
_WAIT_SECONDS = 0.5
_CAUSE_SECONDS = 2

SendOutcome = Position | SendFailure


class PendingSend:
    """The outcomes of one call to `send`. They belong to the event loop."""

    __slots__ = ("finished", "outcomes", "pending")

    def __init__(self, count: int, finished: asyncio.Future[None]) -> None:
        self.outcomes: list[SendOutcome | None] = [None] * count
        self.pending = count
        self.finished = finished

    def settle(self, index: int, outcome: SendOutcome) -> None:
        self.outcomes[index] = outcome
        self.pending -= 1
        if not self.pending:
            self.finish()

    def finish(self) -> None:
        if not self.finished.done():
            self.finished.set_result(None)


_Reports = list[tuple[PendingSend, int, SendOutcome]]


class _StopPolling(Exception):
    """Ends `poll` from inside a callback, and leaves the other reports queued."""


class ProducerConnection:
    def __init__(self, admin: Admin, loop: asyncio.AbstractEventLoop, linger_ms: int) -> None:
        self.broken = False
        self._fatal: KafkaError | None = None
        self._fatal_is_known = asyncio.Event()
        self._admin = admin
        self._loop = loop
        # The thread and the loop take turns to poll, so these need no lock.
        self._reports: _Reports = []
        self._limit = 0
        # The client never frees an exception that a callback raised, so there is one, and it keeps no frames.
        self._stop_polling = _StopPolling()
        self._threads_turn = threading.Event()
        self._threads_turn.set()
        self._closing = False
        # Held weakly, or the producer's threads and sockets would outlive this until a full garbage collection.
        on_error = WeakMethod(self._on_error)
        callback = {"error_cb": lambda error: (method := on_error()) and method(error)}
        self.producer = admin.options.create(Producer, admin.options.producer(linger_ms) | callback)
        threading.Thread(target=self._watch, name="kafka-reports", daemon=True).start()

    def close(self) -> None:
        """Stop the producer. Records that are still unacknowledged fail."""
        self._closing = True

    def failure(self, error: KafkaError, topic: str) -> SendFailure:
        if error.fatal() or error.code() == KafkaError._FATAL:
            self.broken = True
        # After a fatal error, records fail with no word of it.
        error = self._fatal or error
        cause, remedy = self._admin.options.describe(error), remedy_for(error, "Write on it")
        if remedy is None:
            return SendFailure(cause, too_large=error.code() in _TOO_LARGE)
        return SendFailure(f"Kafka refuses records for {topic} ({cause}); {remedy}", refused=True)

    async def rejection(self, error: KafkaError, topic: str) -> SendFailure:
        """Why `produce` raised. It can meet a fatal error before the polling thread has been told its cause."""
        if error.code() == KafkaError._FATAL and not self.broken:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._fatal_is_known.wait(), _CAUSE_SECONDS)
        return self.failure(error, topic)

    def report(self, delivery: PendingSend, index: int, error: KafkaError | None, message: Any) -> None:
        if error is not None:
            self._reports.append((delivery, index, self.failure(error, message.topic())))
        else:
            # Kafka may give no offset for a retry that it already had.
            offset = message.offset()
            self._reports.append((delivery, index, Position(message.partition(), -1 if offset is None else offset)))
        if len(self._reports) == self._limit:
            raise self._stop_polling

    def _poll(self, seconds: float, limit: int) -> _Reports:
        self._reports, self._limit = [], limit
        try:
            self.producer.poll(seconds)
        except _StopPolling:
            self._stop_polling.__traceback__ = self._stop_polling.__context__ = None
        except KafkaException as error:
            self._on_error(error.args[0])
        return self._reports

    def _watch(self) -> None:
        while not self._loop.is_closed():
            if not self._threads_turn.wait(_WAIT_SECONDS):
                continue
            if self._closing:
                break
            reports = self._poll(_WAIT_SECONDS, _REPORTS_ON_THREAD)
            if len(reports) >= _REPORTS_ON_THREAD:
                self._threads_turn.clear()
                wake(self._loop, self._collect, reports)
            elif reports:
                wake(self._loop, _settle, reports)
        self.producer.purge()
        wake(self._loop, _settle, self._poll(0, limit=0))

    def _collect(self, earlier: _Reports) -> None:
        reports = self._poll(0, _REPORTS_ON_LOOP)
        _settle(earlier + reports)
        if len(reports) >= _REPORTS_ON_LOOP:
            self._loop.call_soon(self._collect, [])
        else:
            self._threads_turn.set()

    def _on_error(self, error: KafkaError) -> None:
        if error.fatal():
            self._fatal, self.broken = error, True
            wake(self._loop, self._fatal_is_known.set)
            _log.warning("kafka_producer_replaced", cause=self._admin.options.describe(error))
        else:
            self._admin.availability.note_error(error)


def _settle(reports: _Reports) -> None:
    for delivery, index, outcome in reports:
        delivery.settle(index, outcome)
