"""100,000 timers that are due in the same second: whether each fires once, and whether their backlog shows."""

import asyncio
import re
import time
from argparse import ArgumentParser
from collections import Counter

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.scenarios._long_app import APP
from benchmarks.scenarios._long_load import Backlog, clone, until
from benchmarks.services import Namespace, namespace, services, worker


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--timers", type=int, default=100_000)
    parser.add_argument("--lead", type=float, default=15, help="seconds in which to store them before they are due")


async def _watch(space: Namespace, timers: int) -> list[dict[str, int]]:
    backlog, samples = Backlog(space), []
    finishing = asyncio.create_task(until(lambda: space.count("alarm"), timers))
    while not finishing.done():
        samples.append({"due": await backlog.due(), "lag": await backlog.lag()})
        await asyncio.wait([finishing], timeout=2)
    await backlog.close()
    await finishing
    return samples


def run(results: Results, timers: int, lead: float) -> None:
    with services() as on, namespace(on) as space, worker(APP, space) as child:
        at = time.time() + lead
        with headrace.Client(**space.settings) as client:
            original = client.start("alarm", at)
        child.wait_until(lambda: space.count("alarm", "WAITING"), lead)
        clone(space, original.id, timers - 1)
        if time.time() > at:
            raise BenchmarkError("the timers were due before all were stored; give a longer --lead")
        time.sleep(max(0.0, at - 0.5 - time.time()))
        if space.count("alarm"):
            raise BenchmarkError("a timer fired early")
        time.sleep(max(0.0, at + 0.1 - time.time()))
        samples = asyncio.run(_watch(space, timers))
        (last,) = space.database.runs.find({"workflow": "alarm", "ended": {"$gte": 0}}).sort("ended", -1).limit(1)
        rings = Counter(re.findall(r"rang (\w+)", child.log.read_text()))
    if len(rings) != timers or rings.total() != timers:
        raise BenchmarkError(f"{len(rings):,} of {timers:,} timers fired, {rings.total():,} times in all")
    seconds = last["ended"] / 1000 - at
    due, lag = (max(sample[name] for sample in samples) for name in ("due", "lag"))
    print(f"{timers:,} timers fired once each within {seconds:.1f} s: {timers / seconds:,.0f} a second")
    print(f"meanwhile DUE reached {due:,} and LAG {lag:,}")
    print("target: 100,000 fire once each, and their backlog is visible")
    results.save(timers=timers, seconds=seconds, backlog=samples)
