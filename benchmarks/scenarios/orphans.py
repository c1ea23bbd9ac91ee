"""From a replica's SIGKILL until the last of its runs is executing again, with default settings."""

import asyncio
import re
import time
from argparse import ArgumentParser

import headrace
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.services import Services, namespace, services, worker

TARGET_SECONDS = 13
APP = f"{__name__}:app"
_BACKLOG = 150_000
app = headrace.App()


@app.step
async def announce(seconds: float) -> None:
    if seconds:
        print(f"executing {headrace.current_step().run_id} at {time.time()}", flush=True)
        await asyncio.sleep(seconds)


@app.workflow
async def long_step(ctx: headrace.Context) -> None:
    await ctx.step(announce, 3600)


@app.workflow
async def short_steps(ctx: headrace.Context) -> None:
    for _ in range(3):
        await ctx.step(announce, 0)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--orphans", type=int, default=200)


def _seconds(on: Services, orphans: int, backlog: int) -> float:
    with namespace(on) as space, worker(APP, space) as victim, headrace.Client(**space.settings) as client:
        client.start_many("long_step", [None] * orphans)
        victim.wait_until(lambda: victim.log.read_text().count("executing") == orphans)
        with worker(APP, space) as heir:
            # A worker declares nobody dead until its own heartbeats have been good for as long.
            time.sleep(10)
            for _ in range(backlog // 1000):
                client.start_many("short_steps", [None] * 1000)
            victim.process.kill()
            killed = time.time()
            heir.wait_until(lambda: heir.log.read_text().count("executing") >= orphans, 120)
            if backlog and space.count("short_steps") > backlog * 0.9:
                raise BenchmarkError("the backlog was gone too soon to matter")
            times = [float(at) for at in re.findall(r"executing \S+ at (\S+)", heir.log.read_text())]
            heir.process.kill()
    return max(times) - killed


def run(results: Results, orphans: int) -> None:
    with services() as on:
        calm, busy = (_seconds(on, orphans, backlog) for backlog in (0, _BACKLOG))
    print(f"the last of {orphans} orphans is executing after {calm:.1f} s, and after {busy:.1f} s behind a backlog")
    print(f"target: {TARGET_SECONDS} s")
    results.save(orphans=orphans, seconds=calm, seconds_with_backlog=busy, backlog=_BACKLOG)
