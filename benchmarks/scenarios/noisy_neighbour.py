"""A quiet workspace's latency while another floods, and while another runs long blocking steps."""

import asyncio
import time
from argparse import ArgumentParser
from multiprocessing.synchronize import Event
from typing import Any

import headrace
from benchmarks.processes import Meter
from benchmarks.results import Results
from benchmarks.scenarios._sender import sending
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_latency import latency
from benchmarks.scenarios._tenant_limits import VERY_HIGH, set_limits
from benchmarks.services import Namespace, namespace, services, worker
from headrace.broker.kafka import KafkaBroker
from headrace.model.settings import load_settings
from headrace.model.topics import ROUTER

TARGET_RATIO = 10
_TICK_SECONDS = 0.01


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=15, help="how long to measure each situation")
    parser.add_argument("--flood", type=int, default=2000, help="the noisy workspace's starts a second")
    parser.add_argument("--slow-runs", type=int, default=5000, help="its backlog of runs with a 30 s step")


def _send(settings: dict[str, Any], per_second: int, stop: Event) -> None:
    with headrace.Client(**settings) as client:
        began, sent = time.monotonic(), 0
        while not stop.wait(_TICK_SECONDS):
            owed = round((time.monotonic() - began) * per_second) - sent
            sent += len(client.start_many("on_threads", [0] * owed, workspace="flooding"))


def run(results: Results, seconds: float, flood: int, slow_runs: int) -> None:
    with (
        services() as on,
        namespace(on) as space,
        worker(APP, space) as child,
        headrace.Client(**space.settings) as client,
    ):

        def stored(workspace: str) -> int:
            return space.database.runs.count_documents({"workspace": workspace})

        for workspace in ("quiet", "slow"):
            set_limits(space, workspace, soft=VERY_HIGH, hard=VERY_HIGH)
        latency(client, seconds / 5)
        figures = {"idle": latency(client, seconds)}

        # With the default hard limit, most of the flood would be failed instead of held.
        set_limits(space, "flooding", hard=VERY_HIGH)
        with sending("the flood", _send, space.settings, flood):
            child.wait_until(lambda: stored("flooding") > flood)
            before, began = stored("flooding"), time.monotonic()
            figures["flood"] = latency(client, seconds)
            absorbed = (stored("flooding") - before) / (time.monotonic() - began)

        client.start_many("blocking", [30] * slow_runs, workspace="slow")
        child.wait_until(lambda: stored("slow") == slow_runs)
        figures["30 s steps"] = latency(client, seconds)

        before = _router_messages(space)
        with Meter({"worker": [child.pid], **on.components}) as meter:
            time.sleep(seconds / 2)
        resumes = (_router_messages(space) - before) / meter.seconds

    idle_ms = figures["idle"]["p50_ms"]
    for name, each in figures.items():
        print(
            f"{name}: p50 {each['p50_ms']:.1f} ms, p99 {each['p99_ms']:.1f} ms over {each['runs']} runs; "
            f"p99 is {each['p99_ms'] / idle_ms:.1f} times the idle p50 (target: under {TARGET_RATIO})"
        )
    print(f"the flood was stored at {absorbed:,.0f} starts/s, of {flood:,} offered")
    cores = {name: round(used / meter.seconds, 3) for name, used in meter.cpu_seconds.items()}
    print(f"with {slow_runs:,} slow runs waiting: {resumes:.0f} resumes/s on the Router; cores used {cores}")
    results.save(latency=figures, offered=flood, absorbed=absorbed, resumes_per_second=resumes, backlog_cores=cores)


def _router_messages(space: Namespace) -> int:
    async def count() -> int:
        broker = KafkaBroker(load_settings(**space.settings))
        offsets = await broker.offsets(ROUTER)
        await broker.close()
        return sum(each.stop for each in offsets.values())

    return asyncio.run(count())
