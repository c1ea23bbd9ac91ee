"""1,000 workspaces with limits on, and retention deleting as many runs as end, against none of that."""

import statistics
import time
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

from benchmarks.processes import Child
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_limits import VERY_HIGH
from benchmarks.scenarios._tenant_load import drain, limits
from benchmarks.services import Namespace, Services, namespace, services, worker
from headrace.model.durations import DAY_MS

TARGET_PERCENT = 65
_WORKSPACES = 1000
# The worker is suspended while runs are made old, and must not be taken for dead.
_PATIENT = {"HEADRACE_DELIVERY__DEAD_AFTER_SECONDS": "60"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=30_000, help="the backlog that each sample drains")
    parser.add_argument("--repeats", type=int, default=3, help="samples of each kind, taken alternately")


def _drain(on: Services, space: Namespace, child: Child, runs: int, number: int, *, expiring: bool) -> dict[str, Any]:
    """With `expiring`, the runs of the sample before pass their retention, and the clock runs until they are gone."""

    def make_old() -> None:
        if expiring:
            space.database.runs.update_many({}, {"$inc": {"ended": -40 * DAY_MS}})

    sample = drain(
        on, space, child, "three_steps", 0, runs=runs, workspaces=_WORKSPACES, first=number * runs, before=make_old
    )
    old = {"workflow": "three_steps", "ended": {"$lt": time.time() * 1000 - DAY_MS}}
    if space.database.runs.find_one(old, hint="ended"):
        child.wait_until(lambda: not space.database.runs.find_one(old, hint="ended"), 300)
        sample["runs_per_second"] = runs / (time.time() - sample["began"])
    return sample


def run(results: Results, runs: int, repeats: int) -> None:
    kinds = {"plain": "unlimited", "steady": VERY_HIGH}
    with services() as on, ExitStack() as held:
        spaces = {name: held.enter_context(namespace(on)) for name in kinds}
        workers = {
            name: held.enter_context(worker(APP, spaces[name], environment=limits(rate) | _PATIENT))
            for name, rate in kinds.items()
        }
        # The first pair warms the workers, and stores the first runs to expire.
        pairs = [
            {name: _drain(on, spaces[name], workers[name], runs, number, expiring=name == "steady") for name in kinds}
            for number in range(repeats + 1)
        ][1:]
    rates = {name: statistics.median(pair[name]["runs_per_second"] for pair in pairs) for name in kinds}
    percent = 100 * rates["steady"] / rates["plain"]
    print(
        f"{rates['plain']:,.0f} runs/s with no limits or retention, {rates['steady']:,.0f} with both: {percent:.0f}% "
        f"(target: {TARGET_PERCENT}%); CPU ms a run {pairs[-1]['plain']['cpu_ms_per_run']} and "
        f"{pairs[-1]['steady']['cpu_ms_per_run']}"
    )
    results.save(runs=runs, percent=percent, runs_per_second=rates, samples=pairs)
