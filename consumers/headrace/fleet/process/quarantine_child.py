"""The quarantine process: a worker with no lanes, which runs the groups that its parent names."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack

from headrace.fleet.isolation.quarantine_process import PULSE_SECONDS
from headrace.fleet.process.event_loop import run_loop
from headrace.fleet.process.executor import Executor
from headrace.fleet.process.worker_process import WorkerProcess
from headrace.fleet.runs.lane import Lane
from headrace.fleet.runtime.pipes import Pipe, limit_memory, parent_socket
from headrace.model.logs import leaving_logging_to_app, log
from headrace.model.runs import Status
from headrace.model.settings import Settings
from headrace.model.topics import ROUTER
from headrace.sdk.catalog import Catalog
from headrace.sdk.loading import load_app, resources_of


async def run_group(executor: Executor, lane: Lane, epochs: dict[str, int]) -> None:
    heads, _ = await executor.store.heads.read(epochs)
    current = [head for head in heads.values() if head.epoch == epochs[head.key] and head.status is not Status.RUNNING]
    await executor.policy.refresh()
    await executor.recovery.refresh_features()
    await executor.claimer.claim(lane, [(head, lane.reserve(head.workspace, head.workflow)) for head in current])
    await executor.emptied()


async def _serve(process: WorkerProcess, pipe: Pipe, resources: object) -> None:
    executor = process.executor
    await executor.store.database.sync_clock()
    await executor.start(resources)
    await executor.broker.ensure_topics()
    lane = executor.lane(ROUTER)
    limit_memory(executor.settings.quarantine.memory_mb)

    def report(*, free: bool) -> None:
        pipe.write((executor.lease.owner, executor.metrics.counts(), free))

    async def work(epochs: dict[str, int]) -> None:
        group = executor.tasks.spawn(run_group(executor, lane, epochs))
        # The pulse comes from the event loop, so the parent can tell a long step from a process that is stuck.
        while not (await asyncio.wait([group], timeout=PULSE_SECONDS))[0]:
            report(free=False)
        group.result()
        report(free=True)

    report(free=True)
    while True:
        try:
            epochs = await pipe.read()
        except EOFError:
            return
        if epochs is None:
            give_way(executor)
        else:
            executor.tasks.spawn(work(epochs))


def give_way(executor: Executor) -> None:
    for run in list(executor.runs.active.values()):
        run.stop()


async def _main() -> None:
    pipe = await Pipe.on(parent_socket())
    app_spec, settings_json, parent = await pipe.read()
    settings = Settings.model_validate_json(settings_json)
    with leaving_logging_to_app(settings, at_import=True):
        catalog = Catalog(load_app(app_spec))
    process = WorkerProcess(settings, catalog, parent)
    executor = process.executor
    async with AsyncExitStack() as stack:
        with leaving_logging_to_app(settings, at_import=False):
            resources = await stack.enter_async_context(resources_of(catalog.lifespan))
        process.start_heartbeat(lambda: {"role": "quarantine"})
        stop = process.stop_on_signal()
        serving = executor.tasks.spawn(_serve(process, pipe, resources))
        await asyncio.wait([stop, serving, executor.tasks.failure], return_when=asyncio.FIRST_COMPLETED)
        if executor.tasks.failure.done():
            log.error("quarantine.failed", error=type(executor.tasks.failure.result()).__name__)
            os._exit(1)
        await executor.drain(settings.drain_seconds)
        await process.sign_off()


if __name__ == "__main__":
    run_loop(_main())
    sys.stderr.flush()
    os._exit(0)
