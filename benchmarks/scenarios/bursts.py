"""How fast a debounce and a batch take in a backlog of edits, beside one run for each."""

import json
import time
from argparse import ArgumentParser
from typing import Any

from confluent_kafka import Producer

import headrace
from benchmarks.processes import BenchmarkError, Meter, frozen
from benchmarks.results import Results
from benchmarks.scenarios._bursts_app import APP
from benchmarks.scenarios._tenant_load import limits
from benchmarks.services import Namespace, Services, namespace, services, worker
from headrace.model.topics import MAIN

_PATIENCE_SECONDS = 600
_PERIOD_SECONDS = 5
_TARGETS = {"debounced": 1, "batched": 2.5}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--edits", type=int, default=100_000)
    parser.add_argument("--keys", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=list(_TARGETS), default=list(_TARGETS))


def run(results: Results, edits: int, keys: int, only: list[str]) -> None:
    with services() as on:
        samples = {workflow: _sample(on, workflow, edits, keys) for workflow in ("single", *only)}
    single = samples["single"]["inputs_per_second"]
    for workflow, each in samples.items():
        rate = each["inputs_per_second"]
        ratio = f", {rate / single:.2f} times single runs (target {_TARGETS[workflow]})" if workflow in _TARGETS else ""
        print(f"{workflow}: {rate:,.0f} inputs/s in {each['runs']:,} runs{ratio}; CPU ms an input {each['cpu_ms']}")
        if workflow == "debounced":
            print(f"  all were stored at {each['stored_per_second'] / single:.2f} times")
    results.save(edits=edits, keys=keys, samples=samples)


def _sample(on: Services, workflow: str, edits: int, keys: int) -> dict[str, Any]:
    """From the worker's first read to the last run's end. A debounce's one idle period is not counted."""
    with namespace(on) as space, worker(APP, space, environment=limits("unlimited")) as child:
        with headrace.Client(**space.settings) as client:
            client.start(workflow, [0, 0], workspace="warm").result(60)
        runs, meter = space.database.runs, Meter({"worker": [child.pid], **on.components})
        with frozen([child.pid]):
            _produce(on, space, workflow, edits, keys)
            meter.__enter__()
            began, before = time.time(), runs.estimated_document_count()
        child.wait_until(lambda: runs.estimated_document_count() >= before + edits, _PATIENCE_SECONDS)
        stored = time.time()
        unfinished = {"workflow": workflow, "status": {"$in": ["NOT_STARTED", "ENQUEUED", "RUNNING"]}}
        last = {"_id": {"$in": [f"w/{number:08}" for number in range(edits)[-keys:]]}, "ended": {"$exists": True}}
        child.wait_until(
            lambda: (
                not runs.find_one(unfinished, hint="by_workflow")
                and not space.database.closings.find_one()
                and runs.count_documents(last) == min(keys, edits)
                and not runs.find_one(unfinished, hint="by_workflow")
            ),
            _PATIENCE_SECONDS,
        )
        meter.__exit__()
        done = list(runs.find({"workspace": "w", "status": "COMPLETED"}, {"input": 1, "ended": 1}))
        _check(workflow, [json.loads(each["input"]) for each in sorted(done, key=lambda e: e["ended"])], edits, keys)
    seconds = max(each["ended"] for each in done) / 1000 - began - (_PERIOD_SECONDS if workflow == "debounced" else 0)
    return {
        "inputs_per_second": edits / seconds,
        "stored_per_second": edits / (stored - began),
        "runs": len(done),
        "cpu_ms": {name: round(used * 1000 / edits, 3) for name, used in meter.cpu_seconds.items()},
    }


def _produce(on: Services, space: Namespace, workflow: str, edits: int, keys: int) -> None:
    """Each row's edits have one Kafka key, as row events do."""
    producer = Producer({"bootstrap.servers": on.addresses.bootstrap_servers, "queue.buffering.max.messages": edits})
    for number in range(edits):
        start = {"workspace": "w", "run_id": f"{number:08}", "workflow": workflow, "input": [number % keys, number]}
        producer.produce(space.prefix + MAIN, json.dumps(start), str(number % keys))
    if producer.flush(60):
        raise BenchmarkError("Kafka did not take the whole backlog")


def _check(workflow: str, inputs: list[Any], edits: int, keys: int) -> None:
    if workflow == "debounced":
        is_right = dict(inputs) == {number % keys: number for number in range(edits)}
    else:
        given = [edit for batch in inputs for edit in batch] if workflow == "batched" else inputs
        is_right = sorted(number for _, number in given) == list(range(edits))
    if not is_right:
        raise BenchmarkError(f"{workflow}: the runs were not given the right inputs")
