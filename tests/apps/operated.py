"""Workflows in every state that an operator meets."""

import headrace
from tests.support import Ledger, record

app = headrace.App()


@app.step
async def double(number: int) -> int:
    return number * 2


@app.step(retry=headrace.Retry(max_attempts=2, delay=0.01))
async def fragile(gate: str) -> str:
    if not Ledger().is_open(gate):
        raise ValueError(f"{gate} is shut")
    return "through"


@app.step
async def note(event: str) -> None:
    record(event, run_id=headrace.current_step().run_id)


@app.workflow
async def echo(ctx, value):
    return value


@app.workflow
async def queued(ctx, value):
    return value


@app.workflow
async def count_up(ctx, steps: int) -> int:
    return len(await ctx.map(double, range(steps), concurrency=100))


@app.workflow
async def breaks(ctx, gate: str) -> str:
    return await ctx.step(fragile, gate)


@app.workflow
async def family(ctx, number: int) -> int:
    number = await ctx.step(double, number)
    number = await ctx.child(echo, number)
    await ctx.sleep(0.1)
    await ctx.wait_for_signal("go")
    return number


@app.workflow(version=3)
async def tidy(ctx) -> None:
    try:
        await ctx.wait_for_signal("never")
    finally:
        await ctx.step(note, "cleaned")


@app.workflow(lock=headrace.Lock(lambda key: key, on_conflict="queue"))
async def guarded(ctx, key: str) -> None:
    ctx.set_phase("loading")
    await ctx.wait_for_signal("go")


@app.workflow(lock=headrace.Lock(lambda key: key))
async def exclusive(ctx, key: str) -> str:
    return key


@app.workflow(trigger=headrace.OnRow("orders", when=lambda change: Ledger().is_open("mended") or 1 / 0))
async def picky(ctx, change: headrace.RowChange) -> None:
    await ctx.step(note, "picky")


@app.entity
class Tally(headrace.Entity):
    total: int = 0

    @headrace.signal
    async def add_when_open(self, ctx, gate: str) -> None:
        await ctx.step(fragile, gate)
        self.total += 1

    @headrace.update
    async def add(self, ctx, amount: int) -> int:
        if amount < 0:
            raise headrace.Rejected("no going back")
        self.total += amount
        return self.total

    @headrace.query
    def current(self) -> int:
        return self.total
