"""Four replicas are replaced one by one under steady load: how long does a run wait, at worst?"""

import time
from argparse import ArgumentParser
from contextlib import ExitStack
from statistics import median

from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._fleet_app import APP
from benchmarks.scenarios._fleet_load import endings, longest_gap, steady_load, wait_for_all
from benchmarks.services import namespace, services, worker

TARGET_SECONDS = 5
_CALM_SECONDS = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--rate", type=int, default=100, help="starts a second")
    parser.add_argument("--protocol", choices=["classic", "consumer"], default="classic")


def run(results: Results, replicas: int, rate: int, protocol: str) -> None:
    variables = {"HEADRACE_KAFKA__GROUP_PROTOCOL": protocol}
    with services() as on, namespace(on) as space, ExitStack() as running:
        old = [running.enter_context(worker(APP, space, environment=variables)) for _ in range(replicas)]
        time.sleep(_CALM_SECONDS)
        with steady_load(space, rate, 0.02) as started:
            for leaving in old:
                time.sleep(_CALM_SECONDS)
                leaving.process.terminate()
                if leaving.process.wait() != 0:
                    raise leaving.failure("did not drain cleanly")
                running.enter_context(worker(APP, space, environment=variables))
            time.sleep(_CALM_SECONDS)
        wait_for_all(space, len(started))
        if any("worker.recovered" in log.read_text() for log in space.directory.glob("*.log")):
            raise BenchmarkError("a replica was taken for dead, which cost its runs an attempt")
        # The lane's longest gap would hide one stalled partition, and the slowest run does not.
        waits = [(head["ended"] - head["created"]) / 1000 for head in space.database.runs.find()]
        gap = longest_gap(endings(space))
    print(
        f"rolling restart of {replicas}: all {len(started):,} runs completed; the lane stalled for at most {gap:.2f} s "
        f"and the slowest run took {max(waits):.2f} s (target: under {TARGET_SECONDS}); median {median(waits):.3f} s"
    )
    results.save(replicas=replicas, rate=rate, protocol=protocol, runs=len(started))
    results.save(longest_gap_seconds=gap, slowest_run_seconds=max(waits), median_run_seconds=median(waits))
