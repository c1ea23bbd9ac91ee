"""A step that calls a recording server under a limit, and one empty step with a roomy limit and with none."""

import asyncio
import os

import headrace

APP = f"{__name__}:app"
PORT_VARIABLE = "RECORDING_SERVER_PORT"
RATE = 100
app = headrace.App()


@app.step(limit=headrace.Limit("gateway", rate=f"{RATE}/s"))
async def call_gateway() -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ[PORT_VARIABLE]))
    writer.write(f"{headrace.current_step().workspace}\n".encode())
    await reader.read()
    writer.close()


@app.step(limit=headrace.Limit("roomy", rate="1000000/s", concurrency=100_000))
async def limited_step() -> None:
    pass


@app.step
async def plain_step() -> None:
    pass


@app.workflow
async def gateway(ctx: headrace.Context) -> None:
    await ctx.step(call_gateway)


@app.workflow
async def limited(ctx: headrace.Context) -> None:
    for _ in range(3):
        await ctx.step(limited_step)


@app.workflow
async def plain(ctx: headrace.Context) -> None:
    for _ in range(3):
        await ctx.step(plain_step)
