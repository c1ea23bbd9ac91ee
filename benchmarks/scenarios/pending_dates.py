"""What a million pending dates cost: disk, and beside none, idle CPU, worker memory, and setting and firing others."""

import statistics
import time
from argparse import ArgumentParser
from typing import Any

from pymongo.read_concern import ReadConcern

import headrace
from benchmarks.processes import BenchmarkError, Child, Meter, PeakMemory
from benchmarks.results import Results
from benchmarks.scenarios._dates_app import APP
from benchmarks.services import Namespace, Services, namespace, services, worker

_YEAR_MS = 365 * 86_400_000
_COPIES_AT_ONCE = 50_000
_WORKSPACES = 100
# By then the worker has read a new limit.
_LIMITS_SECONDS = 0.5
_PENDING = {"due": {"$gte": 0}}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--pending", type=int, default=1_000_000, help="how many dates wait")
    parser.add_argument("--dates", type=int, default=15_000, help="set and fired in each sample")
    parser.add_argument("--idle", type=float, default=8, help="seconds over which idle CPU is measured")
    parser.add_argument("--repeats", type=int, default=3)


def _send(client: headrace.Client, workspace: str, count: int, due_ms: int) -> None:
    row = {"name": "A deal with an ordinary name", "amount": 1200, "due": due_ms}
    rows = [{"row_id": number, "event": "created", "row": row} for number in range(count)]
    client.rows.changed_many("deals", rows, workspace=workspace)


def _sample(space: Namespace, child: Child, name: str, count: int) -> dict[str, float]:
    """Dates that are due already, timed until all their runs have ended."""
    with headrace.Client(**space.settings) as client, PeakMemory(child.pid) as memory:
        client.limits.set(name, soft="unlimited", hard="unlimited")
        time.sleep(_LIMITS_SECONDS)
        began = time.time()
        _send(client, name, count, round(began * 1000))
        child.wait_until(lambda: space.count("remind", since_seconds=began) >= count)
        seconds = time.time() - began
    if space.database.runs.count_documents({"workspace": name}) != count:
        raise BenchmarkError("the dates and their runs differ in number")
    return {"per_second": count / seconds, "peak_mb": memory.peak_mb}


def _seed(space: Namespace, child: Child, pending: int) -> dict[str, float]:
    """The server copies a date that a worker has set, over many workspaces and times. Returns the bytes for each."""
    dates = space.database.dates
    with headrace.Client(**space.settings) as client:
        _send(client, "seed", 1, round(time.time() * 1000) + _YEAR_MS)
    child.wait_until(lambda: dates.count_documents(_PENDING))
    (original,) = dates.find(_PENDING)
    workspace = {"$concat": ["tenant", {"$toString": {"$mod": ["$number", _WORKSPACES]}}]}
    key = {"$concat": [workspace, "/", "0" * 14, {"$toString": {"$add": ["$number", 10**9]}}]}
    later = {"$add": ["$due", {"$multiply": ["$number", 1000]}]}
    for first in range(1, pending, _COPIES_AT_ONCE):
        dates.aggregate(
            [
                {"$match": {"_id": original["_id"]}},
                {"$set": {"number": {"$range": [first, min(pending, first + _COPIES_AT_ONCE)]}}},
                {"$unwind": "$number"},
                {"$set": {"_id": key, "workspace": workspace, "due": later, "time": later}},
                {"$unset": "number"},
                {"$merge": {"into": "dates", "whenMatched": "fail"}},
            ]
        )
    if (stored := dates.count_documents(_PENDING, hint="due")) != pending:
        raise BenchmarkError(f"{stored:,} dates are pending instead of {pending:,}")
    space.database.client.admin.command("fsync")
    stats = space.database.with_options(read_concern=ReadConcern()).command("collStats", "dates")
    return {name: stats[name] / pending for name in ("size", "storageSize", "totalIndexSize")}


def _measure(on: Services, label: str, pending: int, dates: int, idle: float, repeats: int) -> dict[str, Any]:
    """With a new worker each time, so that its memory owes nothing to the other measurement."""
    with namespace(on) as space, worker(APP, space) as child:
        size = _seed(space, child, pending) if pending else {}
        samples = [_sample(space, child, f"{label} {number}", dates) for number in range(1 + repeats)][1:]
        with Meter({"worker": [child.pid], **on.components}) as meter:
            time.sleep(idle)
    figures: dict[str, Any] = {name: statistics.median(each[name] for each in samples) for name in samples[0]}
    cpu = {name: 100 * seconds / idle for name, seconds in meter.cpu_seconds.items() if name != "kafka"}
    print(
        f"{label}: {figures['per_second']:,.0f} dates a second set, fired and run; worker {figures['peak_mb']:.0f} MB; "
        f"idle CPU {', '.join(f'{name} {percent:.1f}%' for name, percent in cpu.items())}"
    )
    return figures | {"idle_cpu_percent": cpu, "samples": samples, "bytes_per_date": size}


def run(results: Results, pending: int, dates: int, idle: float, repeats: int) -> None:
    with services() as on:
        empty = _measure(on, "none pending", 0, dates, idle, repeats)
        full = _measure(on, f"{pending:,} pending", pending, dates, idle, repeats)
    size = full["bytes_per_date"]
    ratio = full["per_second"] / empty["per_second"]
    print(f"ratio {ratio:.2f}; target: at least 0.85, with the same memory and idle CPU")
    print(
        f"bytes per pending date: {size['size']:.0f} of documents, which take {size['storageSize']:.0f} on disk,"
        f" and {size['totalIndexSize']:.0f} of indexes. They are copies, which compress better than real ones."
    )
    results.save(pending=pending, ratio=ratio, empty=empty, full=full)
