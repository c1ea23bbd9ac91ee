"""A worker process, from its start to its drain."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

import structlog

from headrace.fleet.host import Host
from headrace.fleet.loading import load_catalog
from headrace.fleet.probes import serve_probes
from headrace.fleet.quarantine import Quarantine
from headrace.fleet.sandbox import ProcessSandbox
from headrace.fleet.worker import Worker, WorkerRole
from headrace.model.settings import Settings
from headrace.sdk.loading import resources_of

log = structlog.get_logger()


async def serve(
    app_spec: str, settings: Settings, role: WorkerRole, on_port: Callable[[int], None] | None = None
) -> None:
    """Returns after a drain, which SIGTERM or SIGINT starts. `on_port` is told where the probes are."""
    catalog = load_catalog(app_spec)
    host = Host(settings, catalog)
    base = host.base
    quarantine = Quarantine(host.core, app_spec)
    worker = Worker(host.core, role, quarantine, ProcessSandbox(base, app_spec))
    stop = host.stop_on_signal()
    probes = serve_probes(
        settings.metrics_host,
        settings.metrics_port,
        base.metrics.registry,
        lambda: not host.stalled and worker.alive,
        lambda: worker.ready,
    )
    if on_port is not None:
        on_port(probes.port)
    async with AsyncExitStack() as stack:
        base.resources = await stack.enter_async_context(resources_of(catalog.lifespan))
        log.info(
            "worker.started", worker=base.identity, role=role, metrics_port=probes.port, workflows=len(catalog.newest)
        )
        # A busy worker makes objects far faster than cycles, and the collector's default pace costs a fifth of it.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        host.start_heartbeat(worker.about)
        starting = base.tasks.spawn(worker.start())
        await asyncio.wait([stop, base.tasks.failure], return_when=asyncio.FIRST_COMPLETED)
        if base.tasks.failure.done():
            raise base.tasks.failure.result()
        log.info("worker.draining", runs=len(host.core.runs.active))
        starting.cancel()
        await asyncio.gather(worker.drain(), quarantine.drain())
        await host.sign_off()
        base.tasks.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(base.broker.close(), 1)
    log.info("worker.stopped")
