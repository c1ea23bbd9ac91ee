"""Runs that use no streams, hooks or large values, beside a worker from before there were any."""

import os
import statistics
import subprocess
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

import headrace
from benchmarks.processes import ROOT, BenchmarkError, rss_mb
from benchmarks.results import Results
from benchmarks.scenarios._tenant_app import APP
from benchmarks.scenarios._tenant_load import drain, in_turns, limits, sample_sizes
from benchmarks.services import Namespace, namespace, services, worker

BEFORE_STREAMS = "e4c19f7"
_WORKSPACES = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--revision", default=BEFORE_STREAMS, help="the commit to compare with")
    parser.add_argument("--runs", type=int, default=8000, help="the backlog that each sample drains")
    parser.add_argument("--repeats", type=int, default=30, help="samples of each worker, taken in turns")


def _source_of(revision: str, space: Namespace) -> dict[str, str]:
    """The environment of a worker that runs the revision's code."""
    archive = subprocess.run(["git", "archive", revision, "consumers"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise BenchmarkError(f"{revision} is not in this clone's history: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", space.directory], input=archive.stdout, check=True)
    return {"PYTHONPATH": os.pathsep.join([str(space.directory / "consumers"), str(ROOT)])}


def _stored(space: Namespace, runs: int) -> dict[str, float]:
    """For each run, in all collections."""
    database, size_bytes, documents, keys = space.database, 0, 0, 0
    for name in database.list_collection_names():
        checked = database.command("validate", name)
        documents, keys = documents + checked["nrecords"], keys + sum(checked["keysPerIndex"].values())
        size_bytes += database.command("collStats", name)["size"]
    return {"documents": documents / runs, "bytes": size_bytes / runs, "index_keys": keys / runs}


def run(results: Results, revision: str, runs: int, repeats: int) -> None:
    sizes = sample_sizes(runs, repeats)
    with services() as on, ExitStack() as held:
        spaces = {name: held.enter_context(namespace(on)) for name in (revision, "now")}
        environments = {revision: _source_of(revision, spaces[revision]), "now": {}}
        workers = {
            name: held.enter_context(worker(APP, space, environment=limits("unlimited") | environments[name]))
            for name, space in spaces.items()
        }

        def sample(name: str, size: int) -> dict[str, Any]:
            return drain(on, spaces[name], workers[name], "three_steps", 0, runs=size, workspaces=_WORKSPACES)

        rounds = in_turns(spaces, sizes, sample)
        figures = {}
        for name, space in spaces.items():
            with headrace.Client(**space.settings) as client:
                if client.run(f"{0:08}", workspace="w0").result(10) != 3:
                    raise BenchmarkError(f"{name}: a run has a wrong result")
            figures[name] = {
                "runs_per_second": statistics.median(each[name]["runs_per_second"] for each in rounds),
                "worker_ms": statistics.median(each[name]["cpu_ms_per_run"]["worker"] for each in rounds),
                "worker_mb": rss_mb(workers[name].pid),
                **_stored(space, sum(sizes)),
            }
        features = [space.database.workers.distinct("features") for space in spaces.values()]
        if revision == BEFORE_STREAMS and features[0] == features[1]:
            raise BenchmarkError("both workers ran the same code")
    for name, each in figures.items():
        print(
            f"{name}: {each['runs_per_second']:,.0f} runs/s; the worker takes {each['worker_ms']:.3f} ms a run and "
            f"{each['worker_mb']:.0f} MB; a run stores {each['documents']:.2f} documents, {each['bytes']:.0f} bytes "
            f"and {each['index_keys']:.2f} index keys"
        )
    ratios = [each["now"]["runs_per_second"] / each[revision]["runs_per_second"] for each in rounds]
    ratio = statistics.median(ratios)
    print(f"now ÷ {revision}, turn by turn: {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}; target: 1)")
    results.save(revision=revision, runs=runs, ratio=ratio, workers=figures, samples=rounds)
