"""What checking limits costs in throughput, with the limits set too high to stop anything."""

import statistics
import time
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

import msgspec
from confluent_kafka import Producer

import headrace
from benchmarks.processes import BenchmarkError, Child, Meter, frozen
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_limits import VERY_HIGH
from benchmarks.services import Namespace, Services, namespace, services, worker
from headrace.model.topics import MAIN

TARGET_PERCENT = 20
WORKFLOW = "three_steps"
LIMITS = {"off": "unlimited", "on": VERY_HIGH}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=6000, help="the backlog that each sample drains")
    parser.add_argument("--repeats", type=int, default=3, help="samples of each kind, taken alternately")


def _drain(on: Services, space: Namespace, child: Child, workspaces: int, runs: int) -> dict[str, Any]:
    """Workspaces are interleaved, so that every batch draws on as many meters as it can."""
    total = space.count(WORKFLOW) + runs
    meter = Meter({"worker": [child.pid], **on.components})
    producer = Producer({"bootstrap.servers": on.addresses.bootstrap_servers})
    with frozen([child.pid]):
        for number in range(total - runs, total):
            start = {"workspace": f"w{number % workspaces}", "workflow": WORKFLOW, "run_id": f"{number:08}", "input": 0}
            producer.produce(space.prefix + MAIN, msgspec.json.encode(start), f"{number // 7}")
        producer.flush(60)
        meter.__enter__()  # The clock starts before the worker does.
        began_ms = time.time() * 1000
    child.wait_until(lambda: space.count(WORKFLOW) >= total)
    meter.__exit__()
    if space.database.runs.find_one({"reason": {"$in": ["soft-limit", "behind-held-runs"]}}):
        raise BenchmarkError("a run was throttled, so the limits were not high enough")
    (last,) = space.database.runs.find({"workflow": WORKFLOW, "ended": {"$gt": 0}}).sort("ended", -1).limit(1)
    cpu = {name: round(used * 1000 / runs, 3) for name, used in meter.cpu_seconds.items()}
    return {"runs_per_second": runs * 1000 / (last["ended"] - began_ms), "cpu_ms_per_run": cpu}


def _limits(rate: str) -> dict[str, str]:
    return {"HEADRACE_THROTTLE__SOFT": rate, "HEADRACE_THROTTLE__HARD": rate}


def run(results: Results, runs: int, repeats: int) -> None:
    figures = {}
    with services() as on, ExitStack() as held:
        spaces = {name: held.enter_context(namespace(on)) for name in LIMITS}
        workers = {
            name: held.enter_context(worker(APP, spaces[name], environment=_limits(LIMITS[name]))) for name in LIMITS
        }
        for workspaces in (20, 1000):
            # The first pair warms the workers and makes the meters.
            pairs = [
                {name: _drain(on, spaces[name], workers[name], workspaces, size) for name in LIMITS}
                for size in (min(runs, 2000), *[runs] * repeats)
            ][1:]
            rates = {name: statistics.median(pair[name]["runs_per_second"] for pair in pairs) for name in LIMITS}
            cost = 100 * (1 - rates["on"] / rates["off"])
            target = f" (target: under {TARGET_PERCENT}%)" if workspaces == 20 else ""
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
