"""One replica with 100 ms blocking steps, before and after its topics grow from 10 to 40 partitions."""

import os
import subprocess
import sys
import time
from argparse import ArgumentParser

from benchmarks.results import Results
from benchmarks.scenarios._fleet_app import APP
from benchmarks.scenarios._fleet_load import WORKFLOW, steady_load, wait_for_all
from benchmarks.services import Namespace, namespace, services, worker

STEP_SECONDS = 0.1
BEFORE, AFTER = 10, 40
# More than forty threads can do, so that there is always a backlog.
_STARTS_PER_SECOND = 440


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=6, help="of each measurement")


def _rate(space: Namespace, seconds: float) -> float:
    before, began = space.count(WORKFLOW), time.perf_counter()
    time.sleep(seconds)
    return (space.count(WORKFLOW) - before) / (time.perf_counter() - began)


def run(results: Results, seconds: float) -> None:
    with services() as on, namespace(on) as space, worker(APP, space) as child:

        def has_followed() -> bool:
            lanes = [lane for each in space.database.workers.find() for lane in each["lanes"]]
            return any(lane["lane"] == "WorkFlow" and lane["threads"] == AFTER for lane in lanes)

        with steady_load(space, _STARTS_PER_SECOND, STEP_SECONDS) as started:
            time.sleep(2)
            before = _rate(space, seconds)
            variables = {**os.environ, **space.environment, "HEADRACE_PARTITIONS": str(AFTER)}
            command = [sys.executable, "-m", "headrace", "topics", "apply"]
            subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
            grown_at = time.perf_counter()
            child.wait_until(has_followed)
            followed = time.perf_counter() - grown_at
            time.sleep(1)
            after = _rate(space, seconds)
        wait_for_all(space, len(started))
    print(
        f"{BEFORE} to {AFTER} partitions: {before:.0f} to {after:.0f} runs a second, {after / before:.1f} times "
        f"(target: about 4); the worker followed in {followed:.1f} s (under 30); all {len(started):,} runs completed"
    )
    results.save(before_per_second=before, after_per_second=after, followed_seconds=followed, runs=len(started))
