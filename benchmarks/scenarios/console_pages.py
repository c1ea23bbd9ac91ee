"""The calls behind every console page, with a million stored runs beside ten thousand."""

import http.client
import json
import statistics
import time
from argparse import ArgumentParser
from contextlib import ExitStack, closing
from typing import Any

import headrace
from benchmarks.processes import HOST, BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._http_server import Server, server
from benchmarks.scenarios._tenant_app import APP
from benchmarks.services import Namespace, namespace, services, worker
from headrace.model.runs import order_at, scoped

TARGET_RATIO = 2
_WORKFLOW = "three_steps"
_WORKFLOWS = (_WORKFLOW, "fulfil", "refund", "newsletter")
_WORKSPACES = ("acme", "globex", "initech", "umbrella", "hooli")
_PERCENTAGES = {"COMPLETED": 85, "FAILED": 5, "WAITING": 5, "NOT_STARTED": 5}
_HISTORY_MS = 20 * 86_400_000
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


def _seed(space: Namespace, total: int) -> None:
    """One real run, then copies of its head that the server makes, spread over twenty days."""
    with worker(APP, space), headrace.Client(**space.settings) as client:
        client.start(_WORKFLOW, 0, run_id="real").result(timeout=90)
    kinds = [(each, workflow, status) for each in _WORKSPACES for workflow in _WORKFLOWS for status in _PERCENTAGES]
    first = time.time_ns() // 1_000_000 - _HISTORY_MS - 3_600_000
    for workspace, workflow, status in kinds:
        copies = total * _PERCENTAGES[status] // (100 * len(_WORKSPACES) * len(_WORKFLOWS))
        # A pipeline cannot write hexadecimal, so the times and their `order` prefixes are made here.
        times = [first + _HISTORY_MS * index // copies for index in range(copies)]
        name = f"{workflow}-{status}-"
        fields: dict[str, Any] = {
            "_id": {"$concat": [scoped(workspace, name), "$copy.order"]},
            "run_id": {"$concat": [name, "$copy.order"]},
            "order": {"$concat": ["$copy.order", workspace, name]},
            "created": "$copy.at",
            "ended": "$copy.at" if status in ("COMPLETED", "FAILED") else "$$REMOVE",
            "workspace": workspace,
            "workflow": workflow,
            "status": status,
            **_state(status, scoped(workspace, workflow)),
        }
        space.database.runs.aggregate(
            [
                {"$match": {"_id": scoped("default", "real")}},
                {"$set": {"copy": {"$literal": [{"at": at, "order": order_at(at)} for at in times]}}},
                {"$unwind": "$copy"},
                {"$set": fields},
                {"$unset": "copy"},
                {"$merge": {"into": "runs", "whenMatched": "fail"}},
            ]
        )
    if (stored := space.database.runs.estimated_document_count() - 1) != total:
        raise BenchmarkError(f"{stored:,} runs were stored instead of {total:,}: give a multiple of 2,000")


def _state(status: str, queue: str) -> dict[str, Any]:
    states: dict[str, dict[str, Any]] = {
        "FAILED": {"error": {"code": "STEP_FAILED", "message": "the card has expired"}},
        "WAITING": {"waiting_for": "the signal approve"},
        "NOT_STARTED": {"hold": queue, "reason": "paused", "version": "$$REMOVE"},
    }
    return states.get(status, {})


def _get(target: Server, path: str) -> tuple[Any, float]:
    with closing(http.client.HTTPConnection(HOST, target.port, timeout=120)) as connection:
        connection.connect()
        began = time.perf_counter()
        connection.request("GET", f"/api/v1{path}", headers={"authorization": f"Bearer {target.key}"})
        response = connection.getresponse()
        body, milliseconds = response.read(), (time.perf_counter() - began) * 1000
    if response.status != 200:
        raise BenchmarkError(f"{path} was answered with {response.status}: {body.decode()}")
    return json.loads(body), milliseconds


def run(results: Results, few: int, many: int, repeats: int) -> None:
    figures: dict[str, dict[str, Any]] = {}
    with services() as on, ExitStack() as stack:
        targets = []
        for total in (few, many):
            space = stack.enter_context(namespace(on))
            _seed(space, total)
            targets.append(stack.enter_context(server(space, "--operator")))
        cursors = [_get(target, "/runs")[0]["cursor"] for target in targets]
        print(f"{'median (slowest), ms':<24}{few:>20,}{many:>20,}   ratio of medians")
        for name, path in _CALLS.items():
            # In turns, so that both sizes meet the same noise. The slowest call is the one that fills a cache.
            pairs = [(target, path.format(cursor=cursor)) for target, cursor in zip(targets, cursors, strict=True)]
            times = list(zip(*([_get(*pair)[1] for pair in pairs] for _ in range(repeats)), strict=True))
            medians, slowest = [*map(statistics.median, times)], [*map(max, times)]
            figures[name] = {"median_ms": medians, "slowest_ms": slowest, "ratio": medians[1] / medians[0]}
            cells = "".join(f"{f'{a:.1f} ({b:.0f})':>20}" for a, b in zip(medians, slowest, strict=True))
            print(f"{name:<24}{cells}   {figures[name]['ratio']:.2f}")
        for target, total in zip(targets, (few, many), strict=True):
            if (held := _get(target, "/lag")[0]["held"]) != total * _PERCENTAGES["NOT_STARTED"] // 100:
                raise BenchmarkError(f"the overview of {total:,} runs shows {held:,} held")
    worst = max(figures, key=lambda name: figures[name]["ratio"])
    print(f"highest ratio: {figures[worst]['ratio']:.2f} ({worst}); target: at most {TARGET_RATIO}")
    results.save(few=few, many=many, calls=figures)
