"""A worker with all that surrounds it in a real process: quarantine, sandbox, checks on Kafka and the heartbeat."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import cast

from headrace.broker.kafka import KafkaBroker
from headrace.fleet.isolation.local_suspects import LocalSuspects
from headrace.fleet.isolation.quarantine import Quarantine
from headrace.fleet.isolation.quarantine_process import SpawnedProcess
from headrace.fleet.isolation.sandbox_tiers import ProcessSandbox
from headrace.fleet.process.kafka_checks import KafkaChecks
from headrace.fleet.process.worker import Worker, WorkerRole
from headrace.fleet.process.worker_process import WorkerProcess
from headrace.model.logs import log
from headrace.model.settings import Settings
from headrace.model.topics import MAIN, ROUTER
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import AppSpec


class Replica:
    """With no `app_spec`, no child process can import the app, so all of its code runs in this one.

    Suspects do too if it `has_own_resources`, which a child could not be given.
    """

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        app_spec: AppSpec | None,
        role: WorkerRole,
        *,
        embedded: bool = False,
        has_own_resources: bool = False,
    ) -> None:
        process = self.process = WorkerProcess(settings, catalog, embedded=embedded)
        executor = self.executor = process.executor
        metrics, monotonic, store, tasks = executor.metrics, executor.monotonic, executor.store, executor.tasks
        self._quarantine: Quarantine | LocalSuspects
        if app_spec is None or has_own_resources:
            self._quarantine = LocalSuspects(tasks, executor.claimer, lambda: self.worker.lane(ROUTER))
        else:
            spawn = partial(SpawnedProcess, settings, metrics, executor.lease.identity, app_spec)
            self._quarantine = Quarantine(settings, store, tasks, metrics, monotonic, executor.recovery, spawn)
        memory_mb = settings.quarantine.memory_mb
        sandbox = ProcessSandbox(catalog, memory_mb, metrics, executor.supervision, monotonic, app_spec)
        self.worker: Worker = Worker(executor, role, self._quarantine, sandbox)
        broker, lane = cast(KafkaBroker, executor.broker), ROUTER if role == "router" else MAIN
        self._checks = KafkaChecks(settings, broker, store, executor.supervision, monotonic, lane)
        self._starting: asyncio.Task[None] | None = None
        process.watch(self.worker.why_unhealthy)

    def why_not_ready(self) -> str | None:
        return self.process.why_not_ready() or self._checks.why_not_ready(self.worker.why_not_ready())

    def start(self, resources: object) -> None:
        """An error ends up in `executor.tasks.failure`."""
        self.process.start_heartbeat(lambda: self.worker.about() | {"quarantine": self._quarantine.report()})
        self._starting = self.executor.tasks.spawn(self.worker.start(resources, self._checks.start))

    async def drain(self) -> None:
        log.info("worker.draining", runs=len(self.executor.runs.active))
        if self._starting is not None:
            self._starting.cancel()
        await asyncio.gather(self.worker.drain(), self._quarantine.drain())
        await self.process.sign_off()
        self.executor.tasks.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.executor.broker.close(), 1)

    async def close(self) -> None:
        """Free its threads, connections and child processes, where the process does not end with it."""
        executor = self.executor
        self.process.closed = True
        executor.lease.end()
        executor.tasks.close()
        for run in list(executor.runs.active.values()):
            executor.runs.drop(run)
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.gather(self.worker.close(), executor.broker.close(), executor.store.database.close())
