"""One log line when Kafka stops answering and one when it is back, however many clients notice."""

import threading
import time

import structlog
from confluent_kafka import KafkaError

from headrace.broker.options import Options

_log = structlog.get_logger(__name__)
_CAUSE_SECONDS = 60


class Outage:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._since: float | None = None
        self._cause = ""
        self._cause_at = 0.0

    def note(self, error: KafkaError) -> None:
        """Remember why a connection failed. That alone is no outage: other brokers may answer."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._cause, self._cause_at = self._options.describe(error), time.monotonic()

    def cause(self, otherwise: str) -> str:
        return self._cause if self._cause and time.monotonic() - self._cause_at < _CAUSE_SECONDS else otherwise

    def began(self, symptom: str) -> str:
        """Returns the sentence that explains it."""
        cause = self.cause(symptom)
        with self._lock:
            if self._since is None:
                self._since = time.monotonic()
                _log.warning("kafka_unavailable", servers=self._options.servers, cause=cause)
        return f"Kafka at {self._options.servers} is not answering ({cause}); check kafka.bootstrap_servers"

    def ended(self) -> None:
        with self._lock:
            if self._since is not None:
                _log.info("kafka_available", after_seconds=round(time.monotonic() - self._since, 1))
                self._since, self._cause = None, ""
