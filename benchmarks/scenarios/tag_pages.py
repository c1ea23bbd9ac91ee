"""A page of runs by tag, with a million stored runs beside ten thousand."""

from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any
from urllib.parse import parse_qs, urlsplit

from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._http_server import server
from benchmarks.scenarios._stored_runs import compare, get, seed
from benchmarks.services import namespace, services

TARGET_RATIO = 2
_PAGE = 50
# A customer has this many runs, however large the store.
_RUNS_OF_A_CUSTOMER = 500
# Each call gives a full page from either store.
_CALLS = {
    "a rare tag": "/runs?tag=customer:7",
    "a common tag": "/runs?tag=region:1",
    "rare, next page": "/runs?tag=customer:7&cursor={cursor}",
    "rare, in a workspace": "/workspaces/acme/runs?tag=customer:7",
    "common, in a workspace": "/workspaces/acme/runs?tag=region:1",
    "common and rare": "/runs?tag=region:1&tag=customer:7",
    "rare and a workflow": "/runs?tag=customer:7&workflow=refund",
    "common and a status": "/runs?tag=region:1&status=FAILED",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--few", type=int, default=10_000, help="runs in the smaller store; a multiple of 2,000")
    parser.add_argument("--many", type=int, default=1_000_000, help="runs in the larger store; a multiple of 2,000")
    parser.add_argument("--repeats", type=int, default=25)


def _tag(name: str, values: int) -> dict[str, Any]:
    return {"$concat": [f"{name}=", {"$toString": {"$mod": ["$copy.number", values]}}]}


def run(results: Results, few: int, many: int, repeats: int) -> None:
    if min(few, many) < 10 * _RUNS_OF_A_CUSTOMER:
        raise BenchmarkError("a store needs at least 6,000 runs, or its pages would not be full")
    figures: dict[str, dict[str, Any]] = {}
    with services() as on, ExitStack() as stack:
        targets = []
        for total in (few, many):
            space = stack.enter_context(namespace(on))
            seed(space, total, [_tag("customer", total // _RUNS_OF_A_CUSTOMER), _tag("region", 2)])
            targets.append(stack.enter_context(server(space, "--operator")))
        cursors = [get(target, _CALLS["a rare tag"])[0]["cursor"] for target in targets]
        print(f"{'median (slowest), ms':<24}{few:>20,}{many:>20,}   ratio of medians")
        for name, path in _CALLS.items():
            calls = [(target, path.format(cursor=cursor)) for target, cursor in zip(targets, cursors, strict=True)]
            figures[name] = compare(name, calls, repeats)
            for call in calls:
                _check(get(*call)[0]["items"], call[1])
    worst = max(figures, key=lambda name: figures[name]["ratio"])
    print(f"highest ratio: {figures[worst]['ratio']:.2f} ({worst}); target: at most {TARGET_RATIO}")
    results.save(few=few, many=many, calls=figures)


def _check(runs: list[dict[str, Any]], path: str) -> None:
    wanted = {tuple(tag.split(":")) for tag in parse_qs(urlsplit(path).query)["tag"]}
    if len(runs) != _PAGE or not all(wanted <= run["tags"].items() for run in runs):
        raise BenchmarkError(f"{path} did not give a full page of runs with those tags")
