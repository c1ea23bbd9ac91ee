"""The calls behind every console page, with a million stored runs beside ten thousand."""

from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._http_server import server
from benchmarks.scenarios._stored_runs import PERCENTAGES, compare, get, seed
from benchmarks.services import namespace, services

TARGET_RATIO = 2
_CALLS = {
    "overview": "/lag",
    "charts": "/lag/history",
    "runs": "/runs",
    "runs, next page": "/runs?cursor={cursor}",
    "runs by status": "/runs?status=FAILED",
    "runs by workflow": "/runs?workflow=refund",
    "runs by error": "/runs?error_code=STEP_FAILED",
    "a workspace's runs": "/workspaces/acme/runs",
    "runs by all three": "/workspaces/acme/runs?workflow=refund&status=WAITING",
    "a run": "/workspaces/default/runs/real",
    "its timeline": "/workspaces/default/runs/real/timeline",
    "workflows": "/workflows",
    "a workspace's workflows": "/workspaces/acme/workflows",
    "workspaces": "/limits",
    "locks": "/locks",
    "dead letters": "/dead-letters",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--few", type=int, default=10_000, help="runs in the smaller store; a multiple of 2,000")
    parser.add_argument("--many", type=int, default=1_000_000, help="runs in the larger store; a multiple of 2,000")
    parser.add_argument("--repeats", type=int, default=15)


def run(results: Results, few: int, many: int, repeats: int) -> None:
    figures: dict[str, dict[str, Any]] = {}
    with services() as on, ExitStack() as stack:
        targets = []
        for total in (few, many):
            space = stack.enter_context(namespace(on))
            seed(space, total)
            targets.append(stack.enter_context(server(space, "--operator")))
        cursors = [get(target, "/runs")[0]["cursor"] for target in targets]
        print(f"{'median (slowest), ms':<24}{few:>20,}{many:>20,}   ratio of medians")
        for name, path in _CALLS.items():
            calls = [(target, path.format(cursor=cursor)) for target, cursor in zip(targets, cursors, strict=True)]
            figures[name] = compare(name, calls, repeats)
        for target, total in zip(targets, (few, many), strict=True):
            if (held := get(target, "/lag")[0]["held"]) != total * PERCENTAGES["NOT_STARTED"] // 100:
                raise BenchmarkError(f"the overview of {total:,} runs shows {held:,} held")
    worst = max(figures, key=lambda name: figures[name]["ratio"])
    print(f"highest ratio: {figures[worst]['ratio']:.2f} ({worst}); target: at most {TARGET_RATIO}")
    results.save(few=few, many=many, calls=figures)
