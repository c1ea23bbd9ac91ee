"""The same three steps, for a Python workflow and for flows."""

import headrace
from benchmarks.scenarios import _tenant_app

APP = f"{__name__}:app"
app = headrace.App()
app.include(_tenant_app.app)


@app.step(offer=True)
async def echo(number: int) -> int:
    return number


@app.workflow
async def in_python(ctx: headrace.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.step(echo, number + 1)
    return number
