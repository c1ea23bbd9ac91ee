"""One app at two releases, chosen by the variable RELEASE."""

import os

import headrace
from tests.support import record

app = headrace.App()
RELEASE = os.environ.get("RELEASE", "old")


def _step(name):
    @app.step(name=name)
    async def step():
        record(name, release=RELEASE)

    return step


first, renamed, last = map(_step, ("first", "renamed", "last"))


@app.workflow
async def edited(ctx):
    await ctx.step(renamed if RELEASE == "broken" else first)
    await ctx.wait_for_signal("go")
    await ctx.step(last)


if RELEASE == "new":

    @app.workflow
    async def added(ctx):
        await ctx.step(last)
        return RELEASE
