"""The workflow of the scenario about pending dates."""

import time

import headrace

APP = f"{__name__}:app"
app = headrace.App()


@app.step
async def seconds_since(due_ms: int) -> float:
    return time.time() - due_ms / 1000


@app.workflow(trigger=headrace.OnRowDate("deals", "due", past="fire"))
async def remind(ctx: headrace.Context, change: headrace.RowChange) -> float:
    return await ctx.step(seconds_since, change.row["due"])
