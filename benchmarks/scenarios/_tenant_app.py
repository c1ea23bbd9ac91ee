"""The app of the fairness scenarios."""

import time

import headrace

APP = f"{__name__}:app"
app = headrace.App()


@app.step
async def add_one(number: int) -> int:
    return number + 1


@app.step
def add_one_on_a_thread(number: int) -> int:
    return number + 1


@app.step
def block(seconds: float) -> None:
    time.sleep(seconds)


@app.workflow
async def three_steps(ctx: headrace.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.step(add_one, number)
    return number


@app.workflow
async def in_turn(ctx: headrace.Context, steps: int) -> int:
    number = 0
    for _ in range(steps):
        number = await ctx.step(add_one, number)
    return number


@app.workflow
async def at_once(ctx: headrace.Context, steps: int) -> int:
    return sum(await ctx.all(*(ctx.step(add_one, 0) for _ in range(steps))))


@app.workflow
async def on_threads(ctx: headrace.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.step(add_one_on_a_thread, number)
    return number


@app.workflow
async def blocking(ctx: headrace.Context, seconds: float) -> None:
    await ctx.step(block, seconds)
