"""The app of the scenario with large values."""

import asyncio

import headrace

APP = f"{__name__}:app"
RESULT_BYTES = 833_000
RESULTS = 12
LARGEST_BYTES = 31_999_000
app = headrace.App()


@app.step
async def pause() -> None:
    await asyncio.sleep(0.5)


@app.step
async def fetch() -> str:
    return "x" * RESULT_BYTES


@app.workflow
async def deaf(ctx: headrace.Context) -> str:
    return await ctx.wait_for_signal("go", type=str)


@app.workflow
async def laden(ctx: headrace.Context, text: str) -> int:
    await ctx.step(pause)
    return len(text)


@app.workflow
async def long_journal(ctx: headrace.Context) -> int:
    texts = [await ctx.step(fetch) for _ in range(RESULTS)]
    await ctx.wait_for_signal("go")
    await ctx.step(pause)
    return sum(map(len, texts))


@app.step
def fetch_largest(number: int) -> str:
    return str(number).ljust(LARGEST_BYTES)


@app.workflow
async def forgetful(ctx: headrace.Context, count: int) -> int:
    total = 0
    for number in range(count):
        total += len(await ctx.step(fetch_largest, number))
    await ctx.wait_for_signal("go")
    return total
