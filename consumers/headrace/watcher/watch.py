"""`headrace watch`: sends collections' changes to the WorkSheet topic, at least once and in order per row."""

import asyncio
import signal
import time
from collections.abc import Coroutine
from contextlib import aclosing, closing, suppress
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from headrace.broker.kafka import KafkaBroker
from headrace.broker.ports import Broker
from headrace.encryption import with_encryption
from headrace.model.errors import BadInput, Code
from headrace.model.logs import log
from headrace.model.records import ERROR_CODE, Outgoing, SendFailure
from headrace.model.settings import Settings
from headrace.model.topics import ROWS
from headrace.plumbing.probes import serve_probes
from headrace.store.change_feed import Change, ChangeFeed, Gap, Removal, StreamPosition
from headrace.store.connection import mongo_outage
from headrace.store.mongo import MongoDatabase
from headrace.store.watch_lease import WatchLease
from headrace.watcher.backfill import Backfill, wait_for_upgrade
from headrace.watcher.events import RowEvents

_BATCH_RECORDS = 2000
_BATCH_BYTES = 4_000_000
_RENEWALS_PER_LEASE = 5
_RETRY_SECONDS = 1
_RELEASE_SECONDS = 3
_STALLED_SECONDS = 60


class _Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        by: dict[str, Any] = {"namespace": "headrace_watch", "labelnames": ["worksheet"], "registry": self.registry}
        self.events = Counter("events", "Row events that Kafka acknowledged", **by)
        self.dead_letters = Counter("dead_letters", "Changes and gaps that became dead letters", **by)
        self.gaps = Counter("history_lost", "Times that unread changes had left the oplog", **by)
        self.removals = Counter("removals", "Drops and renames of the collection", **by)
        self.active = Gauge("active", "1 while this process follows the collection, 0 on standby", **by)
        self.position = Gauge("position_timestamp_seconds", "The time up to which changes are in Kafka", **by)


class _Pending(NamedTuple):
    record: Outgoing
    change: Change | None
    position: StreamPosition


class Follower:
    """Follows one collection while it holds the lease, and stands by while it does not."""

    def __init__(
        self, collection: str, feed: ChangeFeed, events: RowEvents, lease: WatchLease, broker: Broker, metrics: _Metrics
    ) -> None:
        self.ready = False
        # Set once a position is saved, by any watcher: every later change is then sure to be sent.
        self.followed = asyncio.Event()
        self._collection = collection
        self._feed = feed
        self._events = events
        self._lease = lease
        self._broker = broker
        self._metrics = metrics
        self._log = log.bind(collection=collection)
        self._holding = False
        self._acknowledged: StreamPosition | None = None
        for counter in (metrics.events, metrics.dead_letters, metrics.gaps, metrics.removals, metrics.active):
            counter.labels(collection)

    async def run(self, renew_seconds: float) -> None:
        await self._feed.prepare(self._collection)
        while True:
            await self._stand_by(renew_seconds)
            self._holding, self._acknowledged = True, self._lease.bookmark
            self._metrics.active.labels(self._collection).set(1)
            # The reader adds to one batch while the sender waits for Kafka to acknowledge the one before.
            self._batch: list[_Pending] = []
            self._batch_bytes = 0
            self._read_to = self._acknowledged
            self._filled, self._taken, self._started = asyncio.Event(), asyncio.Event(), asyncio.Event()
            await _first_of(self._read(), self._send(), self._keep_lease(renew_seconds))
            self._holding = False
            self._metrics.active.labels(self._collection).set(0)
            with suppress(KeyError):
                self._metrics.position.remove(self._collection)
            self._log.warning("watch_lease_lost")

    async def release(self) -> None:
        if self._holding:
            await self._lease.release(self._acknowledged)

    async def _stand_by(self, poll_seconds: float) -> None:
        acquired = await self._lease.acquire()
        if self._lease.stored_source != self._lease.source:
            self._log.warning(
                "watch_source_differs",
                saved_for=self._lease.stored_source,
                source=self._lease.source,
                remedy="if these are two deployments, give each its own --name",
            )
        if not acquired:
            self.ready = True
            self._log.info("watch_standby")
        while not acquired:
            if self._lease.bookmark:
                self.followed.set()
            await asyncio.sleep(poll_seconds)
            acquired = await self._lease.acquire()

    async def _keep_lease(self, renew_seconds: float) -> None:
        announced = False
        while await self._lease.renew(saved := self._acknowledged):
            # Only with a saved position is it sure that no later change is missed.
            if saved and not announced:
                self.ready = announced = True
                self.followed.set()
                self._log.info("watching", database=self._feed.database)
            with suppress(TimeoutError):
                async with asyncio.timeout(renew_seconds):
                    await (asyncio.Event() if announced else self._started).wait()

    async def _read(self) -> None:
        async with aclosing(self._feed.follow(self._collection, self._acknowledged)) as changes:
            async for item, position in changes:
                if isinstance(item, Change):
                    self._add(_Pending(self._events.record(item, position), item, position))
                elif isinstance(item, Gap):
                    self._metrics.gaps.labels(self._collection).inc()
                    self._log.error("watch_history_lost", **item._asdict(), action="going on from the oldest change")
                    self._add(_Pending(self._events.gap_letter(item), None, position))
                elif isinstance(item, Removal):
                    self._metrics.removals.labels(self._collection).inc()
                    self._log.warning("watch_collection_removed", operation=item.operation)
                self._read_to = position
                self._filled.set()
                if len(self._batch) >= _BATCH_RECORDS or self._batch_bytes >= _BATCH_BYTES:
                    self._taken.clear()
                    await self._taken.wait()

    def _add(self, pending: _Pending) -> None:
        self._batch.append(pending)
        self._batch_bytes += len(pending.record.value or b"") + (pending.change.images_bytes if pending.change else 0)

    async def _send(self) -> None:
        while True:
            await self._filled.wait()
            self._filled.clear()
            batch, position, self._batch, self._batch_bytes = self._batch, self._read_to, [], 0
            self._taken.set()
            await self._deliver(batch)
            if position:
                self._acknowledged = position
                self._metrics.position.labels(self._collection).set(position.at_ms / 1000)
                self._started.set()

    async def _deliver(self, batch: list[_Pending]) -> None:
        sent = self._metrics.events.labels(self._collection)
        while batch:
            outcomes = await self._broker.send([pending.record for pending in batch])
            # Everything after a failure goes again, so that each row's last event is its newest.
            again: list[_Pending] = []
            failure = None
            for pending, outcome in zip(batch, outcomes, strict=True):
                record, change, position = pending
                if isinstance(outcome, SendFailure) and outcome.too_large and change and record.lane == ROWS:
                    error = BadInput(Code.LIMIT_EXCEEDED, f"Kafka refused {len(record.value or b''):,} bytes")
                    again.append(_Pending(self._events.dead_letter(change, position, error), change, position))
                elif isinstance(outcome, SendFailure):
                    failure = failure or outcome
                    again.append(pending)
                elif record.lane != ROWS:
                    self._metrics.dead_letters.labels(self._collection).inc()
                    code = (record.headers or {})[ERROR_CODE].decode()
                    self._log.warning("watch_dead_letter", code=code, row_id=change and change.row_id[:256])
                elif failure:
                    again.append(pending)
                else:
                    sent.inc()
            batch = again
            if failure:
                self._log.warning("watch_send_failed", cause=failure.reason, waiting=len(batch), action="retrying")
                await asyncio.sleep(_RETRY_SECONDS)


async def watch(
    settings: Settings,
    feed: ChangeFeed,
    *,
    name: str,
    backfill: bool = False,
) -> None:
    """Run until SIGTERM or SIGINT."""
    outage = mongo_outage()
    database = MongoDatabase(settings, wait_out_outages=True, outage=outage)
    broker, metrics = KafkaBroker(settings), _Metrics()
    _, sender = with_encryption(settings, database, broker, client=False)
    lease_seconds = settings.delivery.dead_after_seconds
    collections, followers = feed.workspace_fields, []
    for collection, workspace_field in collections.items():
        lease = WatchLease(database, f"{name}/{feed.database}.{collection}", feed.hosts, lease_seconds)
        followers.append(Follower(collection, feed, RowEvents(collection, workspace_field), lease, sender, metrics))
    stop, ticked = asyncio.Event(), time.monotonic()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def tick() -> None:
        nonlocal ticked
        while True:
            await asyncio.sleep(5)
            ticked = time.monotonic()

    async def fill() -> None:
        for collection, follower in zip(collections, followers, strict=True) if backfill else ():
            await follower.followed.wait()
            await wait_for_upgrade(database)
            await Backfill(collection, feed, RowEvents(collection, collections[collection]), sender).run()
        await stop.wait()

    async def follow() -> None:
        await database.prepare([])
        await broker.ensure_topics()
        await _first_of(*(follower.run(lease_seconds / _RENEWALS_PER_LEASE) for follower in followers))

    def ready() -> bool | str:
        for name, each in (("MongoDB", outage), ("the source", feed.outage)):
            if why := each.why_stuck(settings.delivery.stall_seconds):
                return f"it is waiting for {name}: {why}"
        if refusal := broker.refusal:
            return refusal
        return all(follower.ready for follower in followers) and not stop.is_set()

    probes = serve_probes(
        settings.metrics_host,
        settings.metrics_port,
        metrics.registry,
        healthy=lambda: time.monotonic() - ticked < _STALLED_SECONDS,
        ready=ready,
    )
    with closing(probes):
        log.info("watcher_started", collections=list(collections), metrics_port=probes.port)
        try:
            await _first_of(follow(), fill(), tick(), stop.wait())
        finally:
            # What was sent but not yet acknowledged is sent again by the next watcher, under the same ids.
            with suppress(TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await asyncio.gather(*(follower.release() for follower in followers))
            await asyncio.gather(broker.close(), feed.close(), database.close())
    log.info("watcher_stopped")


async def _first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Run coroutines until one ends, then stop the others and raise its error, if it had one."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
