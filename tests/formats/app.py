"""The workflows whose runs the fixtures hold. Their calls must never change, because stored journals replay them."""

import os
from dataclasses import dataclass
from typing import Any

from pydantic import SecretStr

import headrace
from tests.support import Ledger, record

WITHOUT_LATE = "FIXTURE_WITHOUT_LATE_WORKFLOW"
app = headrace.App()


@app.step
async def mark(name: str) -> str:
    record(name, run=headrace.current_step().run_id)
    return name


@app.step
async def stuck() -> str:
    record("stuck", run=headrace.current_step().run_id)
    await Ledger().wait_at_gate_async("upgraded")
    return "unstuck"


@app.step(retry=headrace.Retry(max_attempts=1))
async def broken() -> str:
    if not Ledger().is_open("upgraded"):
        raise RuntimeError("not until the upgrade")
    return "mended"


@app.workflow
async def plain(ctx, value):
    return [value, await ctx.step(mark, "last")]


async def _around(ctx, middle):
    return [await ctx.step(mark, "first"), await middle(), await ctx.step(mark, "last")]


@app.workflow
async def working(ctx):
    return await _around(ctx, lambda: ctx.step(stuck))


@app.workflow
async def sleeping(ctx):
    return await _around(ctx, lambda: ctx.sleep(20))


@app.workflow
async def listening(ctx):
    return await _around(ctx, lambda: ctx.wait_for_signal("go"))


@app.workflow
async def parent(ctx):
    return await _around(ctx, lambda: ctx.child(listening, run_id="child"))


@app.workflow
async def failing(ctx):
    return await _around(ctx, lambda: ctx.step(broken))


@app.workflow(lock=headrace.Lock("k", on_conflict="queue"))
async def locked(ctx):
    return await _around(ctx, lambda: ctx.wait_for_signal("go"))


@app.entity
class Basket(headrace.Entity):
    items: list[str] = []  # noqa: RUF012

    @headrace.update
    async def add(self, ctx, item: str) -> int:
        self.items.append(item)
        return len(self.items)

    @headrace.signal
    async def add_slowly(self, ctx, item: str):
        self.items += [await ctx.step(stuck), item]

    @headrace.signal
    async def put(self, ctx, item: str):
        self.items.append(item)

    @headrace.signal
    async def close(self, ctx):
        ctx.finish(self.items)


@app.workflow(slow=True)
async def slow(ctx):
    return await ctx.step(mark, "last")


if not os.environ.get(WITHOUT_LATE):

    @app.workflow
    async def late(ctx):
        return await ctx.step(mark, "last")


@app.workflow
async def choosing(ctx):
    async def read(name):
        return await ctx.wait_for_signal(name)

    await ctx.wait_for_signal("start")
    _, winner = await ctx.race(read("a"), read("b"))
    await ctx.step(mark, "first")
    await ctx.wait_for_signal("go")
    return [winner, await ctx.wait_for_signal("b", timeout=0.1)]


@app.workflow
async def flooded(ctx, count):
    await ctx.wait_for_signal("start")
    await ctx.step(mark, "first")
    await ctx.wait_for_signal("go")
    return [await ctx.wait_for_signal("noise") for _ in range(count)]


@app.workflow
async def undoing(ctx):
    ctx.compensate(mark, "undone")
    await ctx.child(listening, run_id=f"{ctx.run_id}-child")


@dataclass
class Approved:
    by: str


@dataclass
class Declined:
    by: str


@app.step
async def decide(token: SecretStr) -> Approved | Declined:
    return Declined(token.get_secret_value())


@app.workflow
async def typed(ctx, token: SecretStr):
    decision = await ctx.options(label="ask").step(decide, token)
    signal = await ctx.wait_for_signal("first", type=Any)
    await ctx.wait_for_signal("go")
    return [token.get_secret_value(), repr(decision), repr(signal)]


@app.workflow
async def explained(ctx):
    ctx.tag(by="workflow")
    first = await ctx.step(mark, "first")
    ctx.set_state({"after": first})
    if ctx.run_id == "undone":
        ctx.compensate(mark, "undone")
    return [first, await ctx.step(broken), await ctx.wait_for_signal("go")]
