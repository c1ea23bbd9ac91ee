"""Row events as a plain Kafka producer sends them, one in a hundred a match."""

import time
from collections.abc import Callable, Iterable

import msgspec
from confluent_kafka import Producer

from benchmarks.processes import BenchmarkError
from benchmarks.scenarios._rows_app import COLUMNS
from benchmarks.services import Namespace

MATCH_EVERY = 100
_BEFORE = {f"c{column}": f"value of column {column}" for column in range(COLUMNS)}


class RowProducer:
    def __init__(self, space: Namespace) -> None:
        self._topic = f"{space.prefix}WorkSheet"
        self._producer = Producer({"bootstrap.servers": space.addresses.bootstrap_servers, "linger.ms": 5})

    def send(self, numbers: Iterable[int], worksheet_of: Callable[[int], str]) -> None:
        for number in numbers:
            row = _BEFORE | {"sent": time.time()} | ({} if number % MATCH_EVERY else {"c0": "changed"})
            names = {"worksheet": worksheet_of(number), "row_id": str(number), "id": str(number)}
            value = msgspec.json.encode(names | {"event": "updated", "row": row, "before": _BEFORE})
            self._producer.produce(self._topic, value, str(number).encode())
            if len(self._producer) > 50_000:
                self._flush()
        self._flush()

    def _flush(self) -> None:
        if self._producer.flush(60):
            raise BenchmarkError("Kafka did not take the row events")


def wait_for_matches(space: Namespace, events: int, patience_seconds: float = 60) -> None:
    """Until the runs of that many events are complete. One run too many is an error too."""
    wanted, done, progressed_at = len(range(0, events, MATCH_EVERY)), 0, time.monotonic()
    completed = {"workspace": "default", "status": "COMPLETED"}
    while (now_done := space.database.runs.count_documents(completed)) != wanted:
        if now_done > done:
            done, progressed_at = now_done, time.monotonic()
        elif time.monotonic() - progressed_at > patience_seconds:
            raise BenchmarkError(f"{done:,} runs completed, and {wanted:,} events match")
        time.sleep(0.1)
