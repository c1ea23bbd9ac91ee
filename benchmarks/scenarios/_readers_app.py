"""The workflows of `stream-readers`."""

import asyncio
import random
import time

import headrace

APP = f"{__name__}:app"
app = headrace.App()


@app.step
async def write_times(plan: tuple[int, float]) -> None:
    """Each chunk is the moment of its write, on a clock that all of this machine's processes share."""
    (count, per_second), out = plan, headrace.current_step().stream("tokens")
    await asyncio.sleep(random.random() / per_second)
    began = time.monotonic()
    for number in range(count):
        await asyncio.sleep(began + number / per_second - time.monotonic())
        await out.awrite(time.monotonic())


@app.workflow
async def timed(ctx: headrace.Context, plan: tuple[int, float]) -> None:
    await ctx.step(write_times, plan)


@app.step
async def write_bulk(megabytes: int) -> None:
    out = headrace.current_step().stream("tokens")
    for _ in range(megabytes * 1000):
        await out.awrite("x" * 1000)


@app.workflow
async def bulky(ctx: headrace.Context, megabytes: int) -> None:
    await ctx.step(write_bulk, megabytes)
