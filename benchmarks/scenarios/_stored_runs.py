"""A store of very many runs, and timed calls of the HTTP API on it."""

import http.client
import json
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import headrace
from benchmarks.processes import HOST, BenchmarkError
from benchmarks.scenarios._http_server import Server
from benchmarks.scenarios._tenant_app import APP
from benchmarks.services import Namespace, worker
from headrace.model.runs import order_at, scoped

_WORKFLOW = "three_steps"
_WORKFLOWS = (_WORKFLOW, "fulfil", "refund", "newsletter")
_WORKSPACES = ("acme", "globex", "initech", "umbrella", "hooli")
PERCENTAGES = {"COMPLETED": 85, "FAILED": 5, "WAITING": 5, "NOT_STARTED": 5}
_HISTORY_MS = 20 * 86_400_000


def seed(space: Namespace, total: int, tags: Sequence[Any] = ()) -> None:
    """One real run, then copies of its head that the server makes, spread over twenty days.

    Each of `tags` is an expression, in which `$copy.number` counts the copies.
    """
    with worker(APP, space), headrace.Client(**space.settings) as client:
        client.start(_WORKFLOW, 0, run_id="real").result(timeout=90)
    kinds = [(each, workflow, status) for each in _WORKSPACES for workflow in _WORKFLOWS for status in PERCENTAGES]
    first = time.time_ns() // 1_000_000 - _HISTORY_MS - 3_600_000
    made = 0
    for workspace, workflow, status in kinds:
        copies = total * PERCENTAGES[status] // (100 * len(_WORKSPACES) * len(_WORKFLOWS))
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
            **({"tags": list(tags)} if tags else {}),
            **_state(status, scoped(workspace, workflow)),
        }
        listed = [{"at": at, "order": order_at(at), "number": made + index} for index, at in enumerate(times)]
        made += copies
        space.database.runs.aggregate(
            [
                {"$match": {"_id": scoped("default", "real")}},
                {"$set": {"copy": {"$literal": listed}}},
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


def get(target: Server, path: str) -> tuple[Any, float]:
    with closing(http.client.HTTPConnection(HOST, target.port, timeout=120)) as connection:
        connection.connect()
        began = time.perf_counter()
        connection.request("GET", f"/api/v1{path}", headers={"authorization": f"Bearer {target.key}"})
        response = connection.getresponse()
        body, milliseconds = response.read(), (time.perf_counter() - began) * 1000
    if response.status != 200:
        raise BenchmarkError(f"{path} was answered with {response.status}: {body.decode()}")
    return json.loads(body), milliseconds


def compare(name: str, calls: Sequence[tuple[Server, str]], repeats: int) -> dict[str, Any]:
    """Time a call on the small store and on the large, and print a row."""
    # In turns, so that both sizes meet the same noise. The slowest call is the one that fills a cache.
    times = list(zip(*([get(*call)[1] for call in calls] for _ in range(repeats)), strict=True))
    medians, slowest = [*map(statistics.median, times)], [*map(max, times)]
    cells = "".join(f"{f'{a:.1f} ({b:.0f})':>20}" for a, b in zip(medians, slowest, strict=True))
    print(f"{name:<24}{cells}   {medians[1] / medians[0]:.2f}")
    return {"median_ms": medians, "slowest_ms": slowest, "ratio": medians[1] / medians[0]}
