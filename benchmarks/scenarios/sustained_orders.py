"""400 orders a second for a minute, each a start, a step and a signal, and whether LAG grows."""

import asyncio
import statistics
import time
from argparse import ArgumentParser
from typing import Any

import headrace
from benchmarks.results import Results
from benchmarks.scenarios._long_app import APP
from benchmarks.scenarios._long_load import Backlog, check_orders, send_orders, until
from benchmarks.services import Namespace, namespace, services, worker


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rate", type=int, default=400, help="orders a second")
    parser.add_argument("--seconds", type=int, default=60)


async def _measure(space: Namespace, rate: int, seconds: int) -> dict[str, Any]:
    backlog, lags, unfinished = Backlog(space), list[int](), list[int]()
    runs: list[headrace.AsyncRun[Any]] = []

    async def watch() -> None:
        while True:
            await asyncio.sleep(1)
            lags.append(await backlog.lag())
            unfinished.append(max(0, len(runs) - await asyncio.to_thread(space.count, "order")))

    async with headrace.AsyncClient(**space.settings) as client:
        await check_orders(await send_orders(client, range(1)))
        watching, began = asyncio.create_task(watch()), time.monotonic()
        while len(runs) < rate * seconds:
            await asyncio.sleep(0.05)
            owed = min(round((time.monotonic() - began) * rate), rate * seconds)
            runs += await send_orders(client, range(len(runs), owed))
        sent = time.monotonic()
        while not unfinished and not watching.done():
            await asyncio.sleep(0.1)
        if not watching.cancel():
            watching.result()
        await until(lambda: space.count("order"), len(runs) + 1)
        drained = time.monotonic()
        await check_orders(runs)
    await backlog.close()
    return {"rate": len(runs) / (sent - began), "drain_seconds": drained - sent, "lag": lags, "unfinished": unfinished}


def run(results: Results, rate: int, seconds: int) -> None:
    with services() as on, namespace(on) as space, worker(APP, space):
        figures = asyncio.run(_measure(space, rate, seconds))
    print(f"{rate * seconds:,} orders at {figures['rate']:.0f} a second, all correct")
    for name, label in (("lag", "LAG"), ("unfinished", "unfinished orders")):
        samples = figures[name]
        third = max(1, len(samples) // 3)
        first, last = statistics.mean(samples[:third]), statistics.mean(samples[-third:])
        print(f"{label}: {first:,.0f} over the first third, {last:,.0f} over the last, {max(samples):,} at most")
    print(f"the last order ended {figures['drain_seconds']:.1f} s after the load did")
    print("target: 400 a second for 60 s with no growing LAG")
    results.save(seconds=seconds, **figures)
