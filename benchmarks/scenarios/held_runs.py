"""A worker's memory with a million held runs, and how much MongoDB reads to release one."""

from argparse import ArgumentParser
from typing import Any

from pymongo import WriteConcern
from pymongo.read_concern import ReadConcern

import headrace
from benchmarks.processes import BenchmarkError, Child, PeakMemory
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_limits import set_limits
from benchmarks.services import Namespace, namespace, services, worker

WORKFLOW, WORKSPACE = "three_steps", "flooding"
_FEW = 100
_CLONES_AT_ONCE = 50_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--held", type=int, default=1_000_000, help="how many runs are held")
    parser.add_argument("--releases", type=int, default=20, help="how many to release, one at a time")


def _clone(space: Namespace, count: int) -> None:
    """The server copies the newest held head. The copies sort after it, under ids of their own."""
    runs = space.database.runs
    (newest,) = runs.find({"status": "NOT_STARTED"}).sort("order", -1).limit(1)
    number = {"$toString": {"$add": ["$number", 10**9]}}
    for first in range(0, count, _CLONES_AT_ONCE):
        runs.aggregate(
            [
                {"$match": {"_id": newest["_id"]}},
                {"$set": {"number": {"$range": [first, min(count, first + _CLONES_AT_ONCE)]}}},
                {"$unwind": "$number"},
                {"$set": {name: {"$concat": [f"${name}", number]} for name in ("_id", "run_id", "order")}},
                {"$unset": "number"},
                {"$merge": {"into": "runs", "whenMatched": "fail"}},
            ]
        )


def _release(space: Namespace, child: Child, count: int) -> dict[str, Any]:
    """Each rise of the daily limit frees one token. MongoDB's profiler sees every query meanwhile."""
    database, done = (
        space.database.with_options(write_concern=WriteConcern(), read_concern=ReadConcern()),
        space.count(WORKFLOW),
    )
    database.drop_collection("system.profile")
    database.create_collection("system.profile", capped=True, size=256 * 2**20)
    database.command("profile", 2)
    with PeakMemory(child.pid) as memory:
        for total in range(done + 1, done + count + 1):
            set_limits(space, WORKSPACE, soft=f"{total}/d")
            child.wait_until(lambda: space.count(WORKFLOW) >= total)  # noqa: B023
    database.command("profile", 0)
    # The counting above is this script's, not the worker's.
    where = {"ns": f"{database.name}.runs", "command.pipeline.0.$match.status": {"$ne": "COMPLETED"}}
    queries = list(database["system.profile"].find(where))
    examined = max(max(each.get("keysExamined", 0), each.get("docsExamined", 0)) for each in queries)
    if space.count(WORKFLOW) != done + count:
        raise BenchmarkError("more runs were released than the limit allows")
    return {"peak_mb": memory.peak_mb, "queries": len(queries), "most_examined": examined}


def run(results: Results, held: int, releases: int) -> None:
    with (
        services() as on,
        namespace(on) as space,
        worker(APP, space) as child,
        headrace.Client(**space.settings) as client,
    ):
        set_limits(space, WORKSPACE, soft="1/d")
        started = client.start_many(WORKFLOW, [0] * (1 + _FEW + 2 * releases), workspace=WORKSPACE)
        child.wait_until(lambda: space.count(WORKFLOW, "NOT_STARTED") == len(started) - 1 and space.count(WORKFLOW))
        few = _release(space, child, releases)
        _clone(space, held - space.count(WORKFLOW, "NOT_STARTED"))
        if (stored := space.count(WORKFLOW, "NOT_STARTED")) != held:
            raise BenchmarkError(f"{stored:,} runs are held instead of {held:,}")
        many = _release(space, child, releases)
        ran = {head["run_id"] for head in space.database.runs.find({"workflow": WORKFLOW, "status": "COMPLETED"})}
        if not ran <= {each.run_id for each in started}:
            raise BenchmarkError("a newer run was released before an older one")
    for count, each in ((_FEW + releases, few), (held, many)):
        print(
            f"{count:,} held: worker {each['peak_mb']:.0f} MB; of {each['queries']:,} queries during {releases} "
            f"releases, none read more than {each['most_examined']:,} index keys or documents"
        )
    print("target: the same memory and the same reading at both sizes")
    results.save(held=held, few=few, many=many)
