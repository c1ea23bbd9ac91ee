"""The workflows of the scenarios about long-lived runs."""

import time

import headrace

APP = f"{__name__}:app"
app = headrace.App()


@app.step
async def increment(number: int) -> int:
    return number + 1


@app.workflow
async def order(ctx: headrace.Context, number: int) -> int:
    return await ctx.step(increment, number) + await ctx.wait_for_signal("paid", type=int)


@app.workflow
async def dormant(ctx: headrace.Context, number: int) -> int:
    number = await ctx.step(increment, number)
    await ctx.wait_for_signal("paid", timeout=365 * 86_400)
    return number


@app.workflow
async def chain(ctx: headrace.Context, steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await ctx.step(increment, number)
    return number


@app.workflow
async def incremented(ctx: headrace.Context, number: int) -> int:
    return number + 1


@app.workflow
async def fan_out(ctx: headrace.Context, job: tuple[int, bool]) -> int:
    count, children = job
    if children:
        return sum(await ctx.map(incremented, range(count), concurrency=500))
    return sum(await ctx.map(increment, range(count), concurrency=500))


@app.step
async def ring() -> float:
    """Each execution adds a line to the worker's log, so that firings are counted outside the store."""
    print(f"rang {headrace.current_step().run_id}\n", end="", flush=True)
    return time.time()


@app.workflow
async def alarm(ctx: headrace.Context, at: float) -> float:
    await ctx.sleep(at - ctx.now().timestamp())
    return await ctx.step(ring)


@app.entity
class Tally(headrace.Entity):
    count: int = 0

    @headrace.signal
    async def bump(self, ctx: headrace.Context) -> None:
        self.count = await ctx.step(increment, self.count)

    @headrace.update
    async def add(self, ctx: headrace.Context) -> int:
        self.count = await ctx.step(increment, self.count)
        return self.count
