"""The backlog as Prometheus metrics, from a process of its own, so that it shows while every worker is down."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from headrace.client.connection import Connection
from headrace.doctor.stored import read_stored
from headrace.model import topics
from headrace.model.errors import ConfigError, Unavailable
from headrace.model.logs import log
from headrace.model.settings import Settings
from headrace.model.topics import DEAD_LETTER
from headrace.plumbing.metrics_server import MetricsServer

_REFRESH_SECONDS = 5.0
# A reading that takes longer counts as an outage, so that old figures are never served as new.
_READ_SECONDS = 45.0


class Exporter:
    """Reads Kafka and MongoDB on a timer and answers scrapes from the last readings, so a scrape costs them nothing."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # None while that service cannot be read. Its series are then absent, not zero.
        self._readings: dict[str, list[Metric] | None] = {}

    def collect(self) -> Iterator[Metric]:
        readings = dict(self._readings)
        up = {(service,): float(families is not None) for service, families in readings.items()}
        yield _gauge("exporter_up", "Whether the last reading of a service succeeded", ["service"], up)
        for families in readings.values():
            yield from families or ()

    async def keep_reading(self) -> None:
        await asyncio.gather(self._follow("kafka", self._read_kafka), self._follow("mongodb", self._read_mongo))

    async def _follow(self, service: str, read: Callable[[], Awaitable[list[Metric]]]) -> None:
        while True:
            began = time.monotonic()
            try:
                self._readings[service] = await asyncio.wait_for(read(), _READ_SECONDS)
                # Counting a large backlog is work for a server that is behind already.
                pause = max(_REFRESH_SECONDS, 2 * (time.monotonic() - began))
            except (Unavailable, ConfigError, TimeoutError) as error:
                if self._readings.get(service, ()) is not None:
                    log.warning("exporter.cannot_read", service=service, cause=str(error) or "no answer in time")
                self._readings[service], pause = None, _REFRESH_SECONDS
            await asyncio.sleep(pause)

    async def _read_kafka(self) -> list[Metric]:
        kafka = self._connection.kafka
        lanes = await kafka.lanes()
        rows, members, dead = await asyncio.gather(kafka.lag(lanes), kafka.members(lanes), kafka.offsets(DEAD_LETTER))
        lag = {(topics.label(row.lane), str(row.partition)): row.lag for row in rows}
        by_lane = {(topics.label(lane),): [row for row in rows if row.lane == lane] for lane in lanes}
        lost = {lane: sum(row.lost for row in own) for lane, own in by_lane.items()}
        oldest = {lane: max((row.oldest_seconds or 0 for row in own), default=0) for lane, own in by_lane.items()}
        sizes = {(topics.label(lane),): len(listed) for lane, listed in members.items()}
        written = sum(offsets.stop for offsets in dead.values())
        return [
            _gauge("lag", "Unread messages", ["lane", "partition"], lag),
            _gauge("lost", "Unread messages that Kafka deleted, until a worker moves past them", ["lane"], lost),
            _gauge("oldest_message_seconds", "The age of the oldest unread message", ["lane"], oldest),
            _gauge("group_members", "Members of the lane's consumer group", ["lane"], sizes),
            CounterMetricFamily("headrace_dead_letter_records", "Records ever written as dead letters", written),
        ]

    async def _read_mongo(self) -> list[Metric]:
        stored = await read_stored(self._connection)
        waiting = await self._connection.counts.waiting()
        held = {"throttled": stored.throttled, "paused": stored.paused}
        return [
            _gauge("due", "Runs that are ready and not yet sent", ["lane"], _keyed(stored.due)),
            _gauge("held", "Runs that are held", ["reason"], _keyed(held)),
            _gauge("oldest_held_seconds", "The oldest held run's age", ["reason"], _keyed(stored.oldest_held_seconds)),
            _gauge("waiting", "Starts and steps that wait in a control on bursts", ["reason"], _keyed(waiting)),
            _gauge("parked", "Runs parked for missing or changed code", [], {(): sum(stored.parked.values())}),
        ]


async def serve_export(settings: Settings) -> None:
    """Serve on `metrics_port` until SIGTERM or SIGINT. Every path gives the metrics, so any can be a probe."""
    connection = Connection.to(settings)
    exporter, registry = Exporter(connection), CollectorRegistry()
    registry.register(exporter)
    server = MetricsServer(settings.metrics_host, settings.metrics_port, make_wsgi_app(registry))
    reading = asyncio.create_task(exporter.keep_reading())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, reading.cancel)
    log.info("exporter.started", metrics_port=server.port)
    await asyncio.wait([reading])
    server.close()
    await connection.close()
    if not reading.cancelled():
        reading.result()


def _keyed(values: Mapping[str, float]) -> dict[Sequence[str], float]:
    return {(label,): value for label, value in values.items()}


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"headrace_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
