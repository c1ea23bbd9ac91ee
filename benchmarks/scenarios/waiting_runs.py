"""Throughput and worker memory beside a million waiting runs, and the disk that they take."""

import asyncio
import statistics
import time
from argparse import ArgumentParser
from typing import Any

from pymongo.read_concern import ReadConcern

import headrace
from benchmarks.processes import BenchmarkError, Child, PeakMemory
from benchmarks.results import Results
from benchmarks.scenarios._long_app import APP
from benchmarks.scenarios._long_load import check_orders, clone, send_orders
from benchmarks.services import Namespace, namespace, services, worker

_SIZES = (1_000_000, 10_000_000, 100_000_000, 400_000_000)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--waiting", type=int, default=1_000_000, help="how many runs wait")
    parser.add_argument("--orders", type=int, default=3000, help="in each sample of throughput")
    parser.add_argument("--repeats", type=int, default=3)


async def _sample(space: Namespace, child: Child, orders: int) -> dict[str, float]:
    async with headrace.AsyncClient(**space.settings) as client:
        with PeakMemory(child.pid) as memory:
            began = time.time()
            runs = await send_orders(client, range(orders))
            await check_orders(runs)
    (last,) = space.database.runs.find({"workflow": "order", "ended": {"$gte": 0}}).sort("ended", -1).limit(1)
    return {"per_second": orders / (last["ended"] / 1000 - began), "peak_mb": memory.peak_mb}


def _bytes(space: Namespace) -> dict[str, int]:
    space.database.client.admin.command("fsync")
    stats = space.database.with_options(read_concern=ReadConcern()).command("dbStats")
    return {name: int(stats[name]) for name in ("dataSize", "storageSize", "indexSize")}


def _seed(space: Namespace, child: Child, client: headrace.Client, waiting: int) -> dict[str, float]:
    """Returns the bytes per run."""
    original, before = client.start("dormant", 1), _bytes(space)
    child.wait_until(lambda: space.count("dormant", "WAITING"))
    clone(space, original.id, waiting - 1)
    if (stored := space.count("dormant", "WAITING")) != waiting:
        raise BenchmarkError(f"{stored:,} runs wait instead of {waiting:,}")
    after = _bytes(space)
    copy = client.run(f"{original.id}{10**9}")
    copy.signal("paid")
    if copy.result(60) != 2:
        raise BenchmarkError("a copy of the waiting run did not go on from its journal")
    return {name: (after[name] - before[name]) / waiting for name in after}


def run(results: Results, waiting: int, orders: int, repeats: int) -> None:
    samples: dict[str, list[dict[str, float]]] = {"empty": [], "full": []}
    with (
        services() as on,
        namespace(on) as empty,
        namespace(on) as full,
        worker(APP, empty) as on_empty,
        worker(APP, full) as on_full,
        headrace.Client(**full.settings) as client,
    ):
        size = _seed(full, on_full, client, waiting)
        # In turn, so that both meet the same state of the machine. The first round warms them up.
        for _ in range(1 + repeats):
            samples["empty"].append(asyncio.run(_sample(empty, on_empty, orders)))
            samples["full"].append(asyncio.run(_sample(full, on_full, orders)))
    figures: dict[str, Any] = {
        store: {name: statistics.median(each[name] for each in taken[1:]) for name in taken[0]}
        for store, taken in samples.items()
    }
    for store, label in (("empty", "no waiting runs"), ("full", f"{waiting:,} waiting runs")):
        print(
            f"{label}: {figures[store]['per_second']:,.0f} orders a second, worker {figures[store]['peak_mb']:.0f} MB"
        )
    ratio = figures["full"]["per_second"] / figures["empty"]["per_second"]
    print(f"ratio {ratio:.2f}; target: at least 0.85, and the same memory")
    print(
        f"bytes per waiting run: {size['dataSize']:.0f} of documents, which take {size['storageSize']:.0f} on disk,"
        f" and {size['indexSize']:.0f} of indexes"
    )
    print("The runs are copies, which compress better than real ones: expect a figure between these two.")
    print(f"{'waiting runs':>14}{'as measured':>14}{'uncompressed':>14}")
    for count in _SIZES:
        low, high = ((size[name] + size["indexSize"]) * count / 1e9 for name in ("storageSize", "dataSize"))
        print(f"{count:>14,}{low:>11,.1f} GB{high:>11,.1f} GB")
    results.save(waiting=waiting, ratio=ratio, bytes_per_run=size, samples=samples, **figures)
