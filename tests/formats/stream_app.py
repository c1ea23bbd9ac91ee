"""The workflow whose run the fixture of streams holds. Its calls must never change."""

import asyncio

import headrace
from tests.support import Ledger, record

app = headrace.App()


@app.step(retry=headrace.Retry(delay=0.01))
async def greet() -> None:
    step = headrace.current_step()
    await step.stream("closed").awrite(step.attempt)
    await step.stream("closed").awrite(b"\xff")
    step.stream("closed").close()
    if step.attempt == 1:
        raise ConnectionError


@app.step
async def tell() -> list[object]:
    step = headrace.current_step()
    out, found = step.stream("open"), step.last_checkpoint
    if found is None:
        await out.awrite("kept")
        await step.acheckpoint({"seen": {1}})
    await out.awrite(step.execution)
    record("telling", execution=step.execution)
    while not Ledger().is_open("upgraded"):
        step.heartbeat(progress="half")
        if step.stopping:
            raise headrace.Suspend
        await asyncio.sleep(0.05)
    return [step.execution, repr(found)]


@app.workflow
async def streaming(ctx):
    await ctx.step(greet)
    return await ctx.step(tell)
