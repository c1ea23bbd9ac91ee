"""A worker's parts over the in-memory store and broker, for tests of one part."""

import asyncio

from headrace.fleet.isolation.quarantine import Quarantine
from headrace.fleet.process.executor import Executor
from headrace.fleet.runtime.lease import Lease
from headrace.model.settings import Settings
from headrace.sdk.app import App
from headrace.sdk.catalog import Catalog
from headrace.testing.inline_threads import InlineThreads
from headrace.testing.memory_broker import MemoryBroker, MemoryCluster


def executor_on(store, broker=None, *, name="w", app=None, settings=None, threads=InlineThreads, **options):
    settings = settings or Settings()
    lease = Lease(name, settings.delivery.dead_after_seconds, asyncio.get_running_loop().time)
    broker = broker or MemoryBroker(MemoryCluster(1))
    return Executor(settings, Catalog(app or App()), store.database, broker, lease, threads, **options)


def quarantine_of(executor, make_process):
    parts = (executor.settings, executor.store, executor.tasks, executor.metrics, executor.monotonic, executor.recovery)
    return Quarantine(*parts, make_process)
