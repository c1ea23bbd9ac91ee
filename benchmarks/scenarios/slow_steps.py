"""Four threads drain a backlog of 20 ms steps: back-pressure should leave them no idle time."""

from argparse import ArgumentParser

import headrace
from benchmarks.processes import frozen
from benchmarks.results import Results
from benchmarks.scenarios._fleet_app import APP
from benchmarks.scenarios._fleet_load import WORKFLOW, endings, longest_gap, wait_for_all
from benchmarks.services import namespace, services, worker

THREADS = 4
STEP_SECONDS = 0.02


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=5000, help="the size of the backlog")


def run(results: Results, runs: int) -> None:
    threads = {"ENV_WORKFLOW_CONSUMER_THREADS": str(THREADS)}
    with services() as on, namespace(on) as space, worker(APP, space, environment=threads) as child:
        with headrace.Client(**space.settings) as client, frozen([child.pid]):
            client.start_many(WORKFLOW, [STEP_SECONDS] * runs)
        wait_for_all(space, runs)
        times = endings(space)
    rate, ideal, gap = (runs - 1) / (times[-1] - times[0]), THREADS / STEP_SECONDS, longest_gap(times)
    print(f"slow steps: {rate:.0f} a second (at most {ideal:.0f} is possible); longest gap {gap * 1000:.0f} ms")
    results.save(runs=runs, steps_per_second=rate, ideal_per_second=ideal, longest_gap_seconds=gap)
