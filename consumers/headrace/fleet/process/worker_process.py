"""What a real process adds to a worker: connections, the heartbeat's thread and a watch on the event loop."""

import asyncio
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvloop

from headrace.broker.kafka import KafkaBroker
from headrace.fleet.isolation.watchdog import Watchdog
from headrace.fleet.process.executor import Executor
from headrace.fleet.runs.threads import ThreadPool
from headrace.fleet.runtime.lease import Lease
from headrace.model.logs import log
from headrace.model.settings import Settings
from headrace.model.tracing import export_traces, flush_traces
from headrace.sdk.catalog import Catalog
from headrace.store.connection import mongo_outage
from headrace.store.database import Document
from headrace.store.mongo import MongoDatabase
from headrace.store.store import Store

# What handing back, leaving the groups and closing the lifespan may add to `drain_seconds`.
_EXIT_MARGIN_SECONDS = 12


class WorkerProcess:
    def __init__(
        self, settings: Settings, catalog: Catalog, parent: str | None = None, *, embedded: bool = False
    ) -> None:
        if not embedded:
            export_traces()
        self._outage = mongo_outage()
        executor = self.executor = Executor(
            settings,
            catalog,
            MongoDatabase(settings, wait_out_outages=True, outage=self._outage),
            KafkaBroker(settings),
            Lease(secrets.token_hex(5), settings.delivery.dead_after_seconds, time.monotonic),
            ThreadPool,
            parent=parent,
            # A line per completed run is for a person watching; a fleet would spend its time on it.
            log_completions=settings.log_format == "console" or settings.log_level == "debug",
        )
        self.watchdog = Watchdog(
            executor.tasks,
            executor.metrics,
            executor.blockers,
            settings.delivery.stall_seconds,
            parent is not None,
            not embedded,
        )
        self._check: Callable[[], str | None] = lambda: None
        self._parent = parent
        self._exit_by = float("inf")
        # Set to end the heartbeat's thread, in a process that goes on.
        self.closed = False

    def watch(self, why_unhealthy: Callable[[], str | None]) -> None:
        """Add a reason for a restart to that of a stalled event loop."""
        self._check = why_unhealthy

    def why_unhealthy(self) -> str | None:
        if self.watchdog.stalled:
            return f"the event loop has not answered for {self.watchdog.limit_seconds:g} s"
        return self._check()

    def why_not_ready(self) -> str | None:
        """A restart would mend neither a refusal nor an outage, so they leave /healthz alone."""
        why = self._outage.why_stuck(self.executor.settings.delivery.stall_seconds)
        return why and f"it is waiting for MongoDB: {why}"

    def stop_on_signal(self) -> asyncio.Future[Any]:
        """Done at SIGTERM or SIGINT. The handler is not the loop's, because it must run while a step blocks that."""
        loop = self.executor.tasks.loop
        stop: asyncio.Future[Any] = loop.create_future()

        def handle(*_: object) -> None:
            deadline = time.monotonic() + self.executor.settings.drain_seconds + _EXIT_MARGIN_SECONDS
            self._exit_by = min(self._exit_by, deadline)
            loop.call_soon_threadsafe(stop.cancel)

        signal.signal(signal.SIGTERM, handle)
        signal.signal(signal.SIGINT, handle)
        return stop

    def start_heartbeat(self, about: Callable[[], Document]) -> None:
        """On a thread and a connection of its own, so that no step can stop it."""
        loop_thread = threading.get_native_id()

        def keep() -> None:
            try:
                uvloop.run(self._keep_alive(about, loop_thread))
            except Exception as error:
                if not self.closed:
                    self.executor.tasks.loop.call_soon_threadsafe(self.executor.tasks.fail, error)

        threading.Thread(target=keep, name="headrace-heartbeat", daemon=True).start()

    async def sign_off(self) -> None:
        """Remove the heartbeat of a worker that owns nothing more."""
        self.executor.lease.end()
        await asyncio.to_thread(flush_traces)
        if self.executor.handed_back:
            try:
                await asyncio.wait_for(self.executor.store.workers.remove([self.executor.lease.owner]), 1)
            except TimeoutError:
                log.warning("worker.not_signed_off")

    async def _keep_alive(self, about: Callable[[], Document], loop_thread: int) -> None:
        process = {"host": socket.gethostname(), "pid": os.getpid()}
        store = Store(MongoDatabase(self.executor.settings, wait_out_outages=True, outage=self._outage))

        def report() -> Document:
            load = {"cpu_seconds": time.process_time(), "loop_delay_seconds": self.watchdog.delay_seconds}
            load["cpu_wait_seconds"] = _cpu_wait_seconds(loop_thread)
            news = about() | {"unhealthy": self.why_unhealthy(), "stuck": self.why_not_ready()}
            return news | process | load | {"clock_skew_ms": store.now() - time.time_ns() // 1_000_000}

        beating = asyncio.create_task(self.executor.lease.keep(store, report))
        try:
            await self._watch_loop(beating)
        finally:
            beating.cancel()
            await store.database.close()

    async def _watch_loop(self, beating: asyncio.Task[None]) -> None:
        logged = None
        while not self.closed:
            if beating.done():
                beating.result()
            await self.watchdog.look()
            # A quarantine process has no probes, and its parent reports on it.
            if (why := self.why_unhealthy()) is not None and why != logged and self._parent is None:
                log.error("worker.unhealthy", why=why, outcome="/healthz fails, so that it is restarted")
            logged = why
            if time.monotonic() > self._exit_by:
                log.error("worker.stalled", outcome="it could not drain, so other workers take its runs")
                os._exit(1)


def _cpu_wait_seconds(thread: int) -> float:
    """How long a thread has been ready to run and had no core. Only Linux says."""
    try:
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, LookupError, ValueError):
        return 0.0
