"""A quiet workspace's latency while another, with 100,000 runs, is being erased."""

import math
import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_latency import latency
from benchmarks.scenarios._tenant_limits import VERY_HIGH
from benchmarks.scenarios._tenant_load import drain, limits
from benchmarks.services import namespace, services, worker

TARGET_RATIO = 10
_ERASED = "w0"
_AT_ONCE = 20_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=100_000, help="finished three-step runs to erase")


def run(results: Results, runs: int) -> None:
    with (
        services() as on,
        namespace(on) as space,
        worker(APP, space, environment=limits(VERY_HIGH)) as child,
        headrace.Client(**space.settings) as client,
        headrace.Client(**space.settings) as operator,
        ThreadPoolExecutor(1) as thread,
    ):
        for first in range(0, runs, _AT_ONCE):
            drain(on, space, child, "three_steps", 0, runs=min(_AT_ONCE, runs - first), workspaces=1)
        latency(client, 3)
        idle, began = latency(client, 7), time.monotonic()
        erasing = thread.submit(operator.workspaces.erase, _ERASED)
        beside = latency(client, math.inf, erasing.done)
        seconds, its = time.monotonic() - began, {"_id": {"$regex": f"^{_ERASED}/"}}
        if not erasing.result().erased or space.database.runs.find_one(its) or space.database.journal.find_one(its):
            raise BenchmarkError("the workspace was not erased")
    print(
        f"{runs:,} runs erased in {seconds:.0f} s; the quiet workspace's p50 {beside['p50_ms']:.1f} ms, "
        f"p99 {beside['p99_ms']:.1f} ms, slowest {beside['max_ms']:.0f} ms over {beside['runs']} runs; p99 is "
        f"{beside['p99_ms'] / idle['p50_ms']:.1f} times the idle p50 of {idle['p50_ms']:.1f} ms "
        f"(target: under {TARGET_RATIO})"
    )
    results.save(runs=runs, seconds=seconds, idle=idle, beside=beside)
