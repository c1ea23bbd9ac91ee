"""Workflows that each wear out one resource."""

import asyncio
import time

import headrace

app = headrace.App()


@app.step
def block() -> None:
    time.sleep(2)


@app.step
async def compute() -> None:
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass


@app.step
async def idle(seconds: float) -> None:
    await asyncio.sleep(seconds)


@app.step
def refuse(text: str) -> None:
    raise headrace.Fatal(text)


@app.workflow
async def blocking(ctx: headrace.Context, _: int) -> None:
    await ctx.step(block)


@app.workflow
async def computing(ctx: headrace.Context, _: int) -> None:
    await ctx.step(compute)


@app.workflow
async def light(ctx: headrace.Context, steps: int) -> None:
    for _ in range(steps):
        await ctx.step(idle, 0)


@app.workflow
async def failing(ctx: headrace.Context, text: str) -> None:
    await ctx.child(light, 1)
    await ctx.sleep(0.2)
    await ctx.step(refuse, text)
