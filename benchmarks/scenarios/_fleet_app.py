"""A workflow of one blocking step, for the scenarios that measure threads and lanes."""

import time

import headrace

APP = f"{__name__}:app"
app = headrace.App()


@app.step
def block(seconds: float) -> None:
    time.sleep(seconds)


@app.workflow
async def blocking(ctx: headrace.Context, seconds: float) -> None:
    await ctx.step(block, seconds)
