"""A worker process, from its start to its drain."""

import asyncio
import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import NoReturn

from headrace.fleet.process.event_loop import run_loop
from headrace.fleet.process.replica import Replica
from headrace.fleet.process.worker import WorkerRole
from headrace.fleet.runtime.loading import load_catalog
from headrace.model.errors import HeadraceError
from headrace.model.logs import leaving_logging_to_app, log
from headrace.model.settings import Settings
from headrace.model.text import one_line
from headrace.model.tracing import flush_traces
from headrace.plumbing.probes import serve_probes
from headrace.sdk.loading import resources_of


def run_worker(
    app_spec: str, settings: Settings, role: WorkerRole, supervisor: Callable[[int | str], None] | None = None
) -> NoReturn:
    """A `supervisor` is told one thing: the port of the probes, or why the worker could not start."""
    status = 1

    def on_port(port: int) -> None:
        nonlocal supervisor
        if supervisor is not None:
            supervisor(port)
            supervisor = None

    try:
        run_loop(_serve(app_spec, settings, role, supervisor and on_port))
        status = 0
    except HeadraceError as error:
        if supervisor is None:
            print(f"Error: {one_line(str(error))}", file=sys.stderr)
        else:
            supervisor(str(error))
    except Exception:
        traceback.print_exc()
    # A step that was handed back may still be running, and must not keep the process alive.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


async def _serve(app_spec: str, settings: Settings, role: WorkerRole, on_port: Callable[[int], None] | None) -> None:
    """Returns after a drain, which SIGTERM or SIGINT starts."""
    with leaving_logging_to_app(settings, at_import=True):
        catalog = load_catalog(app_spec)
    replica = Replica(settings, catalog, app_spec, role)
    process, executor = replica.process, replica.executor
    stop = process.stop_on_signal()
    probes = serve_probes(
        settings.metrics_host,
        settings.metrics_port,
        executor.metrics.registry,
        lambda: process.why_unhealthy() or True,
        lambda: replica.why_not_ready() or True,
    )
    async with AsyncExitStack() as stack:
        with leaving_logging_to_app(settings, at_import=False):
            resources = await stack.enter_async_context(resources_of(catalog.lifespan))
        # Under a supervisor, the port to announce is the shared one.
        port = {"metrics_port": probes.port} if on_port is None else {"pid": os.getpid()}
        log.info("worker.started", worker=executor.lease.identity, role=role, **port, workflows=len(catalog.newest))
        if on_port is not None:
            on_port(probes.port)
        # A busy worker makes objects far faster than cycles, and the collector's default pace costs a fifth of it.
        # The threshold is above the objects of a full lane, so runs that come and go do not set it off.
        gc.freeze()
        gc.set_threshold(100_000, 20, 20)
        replica.start(resources)
        await asyncio.wait([stop, executor.tasks.failure], return_when=asyncio.FIRST_COMPLETED)
        if executor.tasks.failure.done():
            raise executor.tasks.failure.result()
        await replica.drain()
    flush_traces()
    log.info("worker.stopped")
