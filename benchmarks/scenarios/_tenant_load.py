"""A backlog of runs from many workspaces, and how fast a worker drains it."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from confluent_kafka import Producer

from benchmarks.processes import BenchmarkError, Child, Meter, frozen
from benchmarks.services import Namespace, Services
from headrace.model.records import Outgoing
from headrace.model.runs import order_at
from headrace.model.topics import MAIN

_PATIENCE_SECONDS = 300


def limits(rate: str) -> dict[str, str]:
    return {"HEADRACE_THROTTLE__SOFT": rate, "HEADRACE_THROTTLE__HARD": rate}


def sample_sizes(runs: int, repeats: int) -> list[int]:
    """The first round warms the workers."""
    return [min(runs, 2000), *[runs] * repeats]


def in_turns(
    names: Iterable[str], sizes: Iterable[int], sample: Callable[[str, int], dict[str, Any]]
) -> list[dict[str, dict[str, Any]]]:
    """The rounds after the first. The order alternates, so that none always follows the same one's checkpoint."""
    order = list(names)
    return [
        {name: sample(name, size) for name in order[:: -1 if index % 2 else 1]} for index, size in enumerate(sizes)
    ][1:]


def _produce(on: Services, space: Namespace, starts: list[Outgoing]) -> None:
    producer = Producer({"bootstrap.servers": on.addresses.bootstrap_servers})
    for start in starts:
        producer.produce(space.prefix + start.lane, start.value, start.key)
    if producer.flush(60):
        raise BenchmarkError("Kafka did not take the whole backlog")


def drain(
    on: Services,
    space: Namespace,
    child: Child,
    workflow: str,
    input: int,
    *,
    runs: int,
    workspaces: int,
    first: int | None = None,
    before: Callable[[], None] = lambda: None,
    extra: Callable[[int], dict[str, Any]] = lambda _: {},
    send: Callable[[list[Outgoing]], None] | None = None,
) -> dict[str, Any]:
    """Workspaces are interleaved, so that every batch has as many as it can.

    Run ids count on from `first`, or from those stored. `before` is called while the worker is suspended.
    `extra` gives further fields of a start, from its number. `send` takes the place of a plain producer.
    """
    first, sent_at = space.database.runs.estimated_document_count() if first is None else first, time.time()
    meter = Meter({"worker": [child.pid], **on.components})
    with frozen([child.pid]):
        before()
        starts = []
        for number in range(first, first + runs):
            start = {"workspace": f"w{number % workspaces}", "run_id": f"{number:08}"}
            start_json = msgspec.json.encode({**start, "workflow": workflow, "input": input, **extra(number)})
            starts.append(Outgoing(MAIN, b"%d" % (number // 7), start_json))
        send(starts) if send else _produce(on, space, starts)
        meter.__enter__()  # The clock starts before the worker does.
        began_ms = time.time() * 1000
    # A count costs as much as there is to count, so it waits until each partition's last run is likely to be stored.
    latest = {"_id": {"$in": [f"w{n % workspaces}/{n:08}" for n in range(first, first + runs)[-350::7]]}}
    child.wait_until(
        lambda: space.database.runs.count_documents(latest) == len(latest["_id"]["$in"]), _PATIENCE_SECONDS
    )
    child.wait_until(lambda: space.count(workflow, since_seconds=sent_at) >= runs, _PATIENCE_SECONDS)
    meter.__exit__()
    where = {"workflow": workflow, "ended": {"$gt": 0}, "order": {"$gte": order_at(int(sent_at * 1000))}}
    (last,) = space.database.runs.find(where, hint="ended").sort("ended", -1).limit(1)
    cpu = {name: round(used * 1000 / runs, 3) for name, used in meter.cpu_seconds.items()}
    rate = runs * 1000 / (last["ended"] - began_ms)
    return {"runs_per_second": rate, "cpu_ms_per_run": cpu, "first": first, "began": began_ms / 1000}
