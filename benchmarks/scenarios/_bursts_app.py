"""One step, as a plain run, behind a debounce and behind a batch."""

import headrace

APP = f"{__name__}:app"
app = headrace.App()


@app.step
async def last_value(edits: list[list[int]]) -> int:
    return edits[-1][1]


@app.workflow
async def single(ctx: headrace.Context, edit: list[int]) -> int:
    return await ctx.step(last_value, [edit])


@app.workflow(debounce=headrace.Debounce(lambda edit: edit[0], period=5, max_wait=60))
async def debounced(ctx: headrace.Context, edit: list[int]) -> int:
    return await ctx.step(last_value, [edit])


@app.workflow(batch=headrace.Batch(max_size=100, max_wait=1))
async def batched(ctx: headrace.Context, edits: list[list[int]]) -> int:
    return await ctx.step(last_value, edits)
