"""One worker drains row events of many workspaces with five flows each, 1% of them matching, and runs the matches."""

import json
import time
import zlib
from argparse import ArgumentParser
from collections.abc import Iterable
from typing import Any

import msgspec
import psutil
from confluent_kafka import Producer

import headrace
from benchmarks.processes import BenchmarkError, Meter, frozen
from benchmarks.results import Results
from benchmarks.services import Namespace, namespace, services, worker
from headrace.flows.definition import Outline
from headrace.model.runs import scoped

TARGET_PER_SECOND = 20_000
TARGET_MB = 400
_MATCH_EVERY = 100
# The worker is frozen while a round is sent, which must end before its group sessions do.
_ROUND = 100_000
_WORKSHEETS = {name: {"workspace_field": "tenant"} for name in ("deals", "tasks")}
_BEFORE = {"_id": "65a000000000000000000001", "stage": "new", "amount": "1999.90", "due": "2030-01-31T00:00:00.000Z"}
_BEFORE |= {f"c{column}": f"value of column {column}" for column in range(6)}
_TYPES = {image: {"_id": "object_id", "amount": "decimal", "due": "date"} for image in ("row", "before")}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workspaces", type=int, default=10_000)
    parser.add_argument("--events", type=int, default=400_000)


def run(results: Results, workspaces: int, events: int) -> None:
    environment = {"HEADRACE_FLOWS__WORKSHEETS": json.dumps(_WORKSHEETS)}
    seconds = cpu_seconds = peak_mb = 0.0
    with services() as on, namespace(on) as space, worker("--flows-only", space, environment=environment) as child:
        _publish(space, workspaces)
        # Nothing is warmed up: the first round includes reading every workspace's flows.
        for first in range(0, events, _ROUND):
            numbers, meter = range(first, min(first + _ROUND, events)), Meter({"worker": [child.pid]})
            with frozen([child.pid]):
                _send(space, numbers, workspaces)
                meter.__enter__()
            peak_mb = max(peak_mb, _wait_for_matches(space, numbers.stop, psutil.Process(child.pid)))
            meter.__exit__()
            seconds, cpu_seconds = seconds + meter.seconds, cpu_seconds + meter.cpu_seconds["worker"]
    rate, cpu_us = events / seconds, cpu_seconds / events * 1e6
    print(
        f"{workspaces:,} workspaces of five flows: {rate:,.0f} row events a second (target {TARGET_PER_SECOND:,}); "
        f"{cpu_us:.1f} us of the worker's CPU an event; at most {peak_mb:.0f} MB (target {TARGET_MB})"
    )
    results.save(
        workspaces=workspaces, events=events, events_per_second=rate, worker_cpu_us_per_event=cpu_us, peak_mb=peak_mb
    )


def _flows_of(number: int) -> list[dict[str, Any]]:
    """Each workspace has its own `when`s and one field of its own, so no outline or compiled `when` is shared."""
    triggers = [
        {"events": ["updated"], "fields": ["stage"], "when": f'row.stage == "won" && row.amount > {number / 100}'},
        {"events": ["updated"], "fields": ["c0", f"custom{number}"]},
        {"events": ["created"], "when": f'row.c1 == "partner {number}"'},
        {"events": ["deleted"], "when": f"before.amount > {number}"},
        {"worksheet": "tasks", "fields": ["done"], "when": f"row.done && row.priority > {number}"},
    ]
    steps = [{"id": "gross", "set": "${{ round(input.row.amount * 1.19, 2) }}"}]
    return [
        {
            "name": f"f{n}",
            "trigger": {"row": {"worksheet": "deals", **row}},
            "steps": steps,
            "result": "${{ steps.gross }}",
        }
        for n, row in enumerate(triggers)
    ]


def _publish(space: Namespace, workspaces: int) -> None:
    """The first workspace publishes. The others' documents are made after its, since 50,000 checks take minutes."""
    with headrace.Client(**space.settings) as client:
        for flow in _flows_of(0):
            client.flows.publish(flow, workspace="w0")
    database = space.database
    entry, version = database.flows.find_one() or {}, database.flow_versions.find_one() or {}
    entries, versions = [], []
    for number in range(1, workspaces):
        for flow in _flows_of(number):
            key, data = scoped(f"w{number}", flow["name"]), msgspec.json.encode(flow)
            own = {"_id": key, "workspace": f"w{number}", "name": flow["name"], "mark": zlib.crc32(data)}
            entries.append(entry | own | {"outline": msgspec.json.encode(Outline.of(flow))})
            versions.append(version | {"_id": f"{key}/{1:09}", "document": data, "text": data.decode()})
    if entries:
        database.flow_versions.insert_many(versions)
        database.flows.insert_many(entries)


def _send(space: Namespace, numbers: Iterable[int], workspaces: int) -> None:
    """One edit in ten changes the watched field, and so is put to a `when`. One in a hundred passes it."""
    producer = Producer({"bootstrap.servers": space.addresses.bootstrap_servers, "linger.ms": 5})
    for number in numbers:
        edit = {"c5": str(number)} if number % 10 else {"stage": "lost" if number % _MATCH_EVERY else "won"}
        workspace = f"w{zlib.crc32(b'%d' % number) % workspaces}"
        names = {"workspace": workspace, "worksheet": "deals", "row_id": str(number), "id": str(number)}
        change = {"event": "updated", "row": _BEFORE | edit, "before": _BEFORE, "field_types": _TYPES}
        producer.produce(f"{space.prefix}WorkSheet", msgspec.json.encode(names | change), str(number).encode())
        if len(producer) > 50_000:
            producer.flush(60)
    if producer.flush(60):
        raise BenchmarkError("Kafka did not take the row events")


def _wait_for_matches(space: Namespace, events: int, process: psutil.Process) -> float:
    """Until the runs of that many events are complete. It gives the most MB that the worker and its children had."""
    wanted, done, progressed_at, peak = len(range(0, events, _MATCH_EVERY)), 0, time.monotonic(), 0
    family = [process, *process.children(recursive=True)]
    while True:
        now_done = space.count("f0")
        if now_done == wanted:
            family = [process, *process.children(recursive=True)]
        peak = max(peak, sum(each.memory_info().rss for each in family))
        if now_done == wanted:
            return peak / 1e6
        if now_done > done:
            done, progressed_at = now_done, time.monotonic()
        elif time.monotonic() - progressed_at > 60:
            raise BenchmarkError(f"{done:,} runs completed, and {wanted:,} events match")
        time.sleep(0.1)
