"""What checking limits costs in throughput, with the limits set too high to stop anything."""

import statistics
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

import headrace
from benchmarks.processes import BenchmarkError, Child
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_limits import VERY_HIGH
from benchmarks.scenarios._tenant_load import drain, limits
from benchmarks.services import Namespace, Services, namespace, services, worker

TARGET_PERCENT = {20: 20, 1000: 15}
LIMITS = {"off": "unlimited", "on": VERY_HIGH}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=6000, help="the backlog that each sample drains")
    parser.add_argument("--repeats", type=int, default=3, help="samples of each kind, taken alternately")


def _drain(on: Services, space: Namespace, child: Child, workspaces: int, runs: int) -> dict[str, Any]:
    sample = drain(on, space, child, "three_steps", 0, runs=runs, workspaces=workspaces)
    if space.database.runs.find_one({"reason": {"$in": ["soft-limit", "behind-held-runs"]}}):
        raise BenchmarkError("a run was throttled, so the limits were not high enough")
    return sample


def run(results: Results, runs: int, repeats: int) -> None:
    figures = {}
    with services() as on, ExitStack() as held:
        spaces = {name: held.enter_context(namespace(on)) for name in LIMITS}
        workers = {
            name: held.enter_context(worker(APP, spaces[name], environment=limits(LIMITS[name]))) for name in LIMITS
        }
        for workspaces in TARGET_PERCENT:
            # The first pair warms the workers and makes the meters.
            pairs = [
                {name: _drain(on, spaces[name], workers[name], workspaces, size) for name in LIMITS}
                for size in (min(runs, 2000), *[runs] * repeats)
            ][1:]
            rates = {name: statistics.median(pair[name]["runs_per_second"] for pair in pairs) for name in LIMITS}
            cost = 100 * (1 - rates["on"] / rates["off"])
            target = f" (target: under {TARGET_PERCENT[workspaces]}%)"
            print(
                f"{workspaces:,} workspaces: {rates['off']:,.0f} runs/s without limits, {rates['on']:,.0f} with; "
                f"admission costs {cost:.0f}%{target}; CPU ms a run "
                f"{pairs[-1]['off']['cpu_ms_per_run']} and {pairs[-1]['on']['cpu_ms_per_run']}"
            )
            figures[str(workspaces)] = {"cost_percent": cost, "runs_per_second": rates, "samples": pairs}
        for space in spaces.values():
            with headrace.Client(**space.settings) as client:
                if client.run(f"{0:08}", workspace="w0").result(10) != 3:
                    raise BenchmarkError("a run has a wrong result")
        if not spaces["on"].database.meters.count_documents({}) or spaces["off"].database.meters.count_documents({}):
            raise BenchmarkError("the two workers did not differ in their limits")
    results.save(runs=runs, workspaces=figures)
