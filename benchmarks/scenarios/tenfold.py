"""The cost per unit at ten times the backlog, the steps, the fan-out and the workspaces, with limits off."""

from argparse import ArgumentParser
from statistics import median
from typing import NamedTuple

import headrace
from benchmarks.processes import BenchmarkError, Child
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_load import drain, limits
from benchmarks.services import Namespace, Services, namespace, services, worker

TARGET = 1.2


class Load(NamedTuple):
    """Each run has `steps` steps, and that is its result too."""

    workflow: str
    steps: int
    runs: int
    workspaces: int = 100


# The runs of a pair are as many, so that only the one thing changes.
PAIRS = {
    "backlog": (Load("in_turn", 3, 5000), Load("in_turn", 3, 50_000)),
    "steps": (Load("in_turn", 50, 200), Load("in_turn", 500, 200)),
    "fan-out": (Load("at_once", 100, 200), Load("at_once", 1000, 200)),
    "workspaces": (Load("in_turn", 3, 6000, 100), Load("in_turn", 3, 6000, 1000)),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3, help="samples of each size, taken alternately")
    parser.add_argument("--of", nargs="+", choices=PAIRS, default=list(PAIRS))


def _cost(on: Services, space: Namespace, child: Child, load: Load) -> dict[str, float]:
    """Microseconds a step: elapsed, and of CPU in the worker, MongoDB and Kafka together."""
    sample = drain(on, space, child, load.workflow, load.steps, runs=load.runs, workspaces=load.workspaces)
    with headrace.Client(**space.settings) as client:
        first = client.run(f"{sample['first']:08}", workspace=f"w{sample['first'] % load.workspaces}")
        if first.result(10) != load.steps:
            raise BenchmarkError(f"a run of {load} has a wrong result")
    cpu_ms = sum(used for name, used in sample["cpu_ms_per_run"].items() if name != "client")
    return {"elapsed": 1e6 / sample["runs_per_second"] / load.steps, "cpu": 1000 * cpu_ms / load.steps}


def run(results: Results, repeats: int, of: list[str]) -> None:
    figures = {}
    with services() as on, namespace(on) as space, worker(APP, space, environment=limits("unlimited")) as child:
        _cost(on, space, child, PAIRS["backlog"][0])  # Warms the worker and the servers.
        for name in of:
            samples = [[_cost(on, space, child, load) for load in PAIRS[name]] for _ in range(repeats)]
            for kind in ("elapsed", "cpu"):
                small, large = (median(pair[size][kind] for pair in samples) for size in (0, 1))
                print(
                    f"{name:11}{kind:8} {small:6.1f} µs a step, and {large:6.1f} at ten times: "
                    f"{large / small:.2f} (target: at most {TARGET})"
                )
            figures[name] = {"loads": PAIRS[name], "microseconds_per_step": samples}
    results.save(pairs=figures)
