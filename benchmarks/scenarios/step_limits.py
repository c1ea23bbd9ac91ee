"""Whether a limit on steps is kept and used under a backlog, how a quiet workspace fares, and what a limit costs."""

import socket
import statistics
import threading
import time
from argparse import ArgumentParser
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import headrace
from benchmarks.processes import BenchmarkError, Child, frozen
from benchmarks.results import Results
from benchmarks.scenarios._step_limits_app import APP, PORT_VARIABLE, RATE
from benchmarks.scenarios._tenant_load import limits
from benchmarks.services import Namespace, namespace, services, worker

_REPLICAS = 3
_PAIRS = 3
_PATIENCE_SECONDS = 120
# The time at which a request arrived, and its workspace.
Arrival = tuple[float, str]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=30, help="how long the backlog is served for")
    parser.add_argument("--runs", type=int, default=6000, help="in each sample of the cost")


def run(results: Results, waiting: int, seconds: int, runs: int) -> None:
    with services() as on, namespace(on) as space, _recording_server() as (port, arrivals), ExitStack() as stack:
        environment = limits("unlimited") | {PORT_VARIABLE: str(port)}
        replicas = [stack.enter_context(worker(APP, space, environment=environment)) for _ in range(_REPLICAS)]
        client = stack.enter_context(headrace.Client(**space.settings))
        cost = _cost(space, client, replicas, runs)
        backlog = _backlog(space, client, arrivals, waiting, seconds)
    print(f"{_REPLICAS} replicas, a limit of {RATE}/s, and {backlog['waiting']:,} steps waiting at first:")
    print(f"  the fullest second held {backlog['fullest_second']} requests (target at most {RATE})")
    print(f"  {backlog['used']:.1%} of the limit was used (target 90%)")
    print(f"  a quiet workspace's step arrived {backlog['quiet_ms']} ms after its run was stored (median and worst),")
    print(f"  behind {backlog['quiet_behind']} requests of the backlog")
    print(f"A limit that is far from full: {cost['limited']:,.0f} runs/s beside {cost['plain']:,.0f} with none,")
    print(f"  which is a cost of {1 - cost['limited'] / cost['plain']:.1%} (target under 25%)")
    results.save(backlog=backlog, runs_per_second=cost)
    if backlog["fullest_second"] > RATE:
        raise BenchmarkError("the limit was passed")


def _cost(space: Namespace, client: headrace.Client, replicas: Sequence[Child], runs: int) -> dict[str, float]:
    """Runs of three steps a second, from a backlog in Kafka. The two kinds take turns, after a pair that warms up."""
    samples: dict[str, list[float]] = {"plain": [], "limited": []}
    for _ in range(_PAIRS + 1):
        for workflow, rates in samples.items():
            total = space.count(workflow) + runs
            with frozen([each.pid for each in replicas]):
                client.start_many(workflow, [None] * runs)
            began = time.time()
            while space.count(workflow) < total:
                if time.time() > began + _PATIENCE_SECONDS:
                    raise BenchmarkError(f"the runs of {workflow} did not all complete")
                time.sleep(0.25)
            ended = {"workflow": workflow, "ended": {"$gte": 0}}
            (last,) = space.database.runs.find(ended, sort=[("ended", -1)], limit=1, hint="ended")
            rates.append(runs / (last["ended"] / 1000 - began))
    return {workflow: statistics.median(rates[1:]) for workflow, rates in samples.items()}


def _backlog(
    space: Namespace, client: headrace.Client, arrivals: list[Arrival], waiting: int, seconds: int
) -> dict[str, Any]:
    """The fullest second is of the whole time. Use is measured from when all the steps have been queued."""
    started = 0
    while (queued := space.database.step_tickets.estimated_document_count()) < waiting:
        started += len(client.start_many("gateway", [None] * (waiting - queued + 3 * RATE), workspace="loud"))
        deadline = time.time() + _PATIENCE_SECONDS
        while (taken := space.database.step_tickets.estimated_document_count() + len(arrivals)) < started - RATE:
            if time.time() > deadline:
                raise BenchmarkError(f"only {taken:,} of {started:,} steps were queued or served")
            time.sleep(0.25)
    began, quiet = time.time(), list[tuple[float, float]]()
    while time.time() < began + seconds:
        workspace = f"quiet-{len(quiet)}"
        client.start("gateway", workspace=workspace).result(_PATIENCE_SECONDS)
        (head,) = space.database.runs.find({"workspace": workspace})
        quiet.append((head["created"] / 1000, next(at for at, whose in arrivals if whose == workspace)))
        time.sleep(1.37)
    ended = time.time()
    if not space.database.step_tickets.find_one():
        raise BenchmarkError("the backlog ran out; give more --waiting or fewer --seconds")
    times = sorted(at for at, _ in arrivals[:])
    delays = [round((arrived - stored) * 1000) for stored, arrived in quiet]
    behind = [bisect_left(times, arrived) - bisect_left(times, stored) for stored, arrived in quiet]
    return {
        "waiting": queued,
        "fullest_second": max(bisect_left(times, at + 1) - index for index, at in enumerate(times)),
        "used": (bisect_left(times, began + seconds) - bisect_left(times, began))
        / (RATE * min(seconds, ended - began)),
        "quiet_ms": [statistics.median_high(delays), max(delays)],
        "quiet_behind": [statistics.median_high(behind), max(behind)],
    }


@contextmanager
def _recording_server() -> Iterator[tuple[int, list[Arrival]]]:
    arrivals: list[Arrival] = []

    def serve() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile() as lines:
                    workspace = lines.readline().strip()
                    arrivals.append((time.time(), workspace))

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], arrivals
