"""Workflows that pass large values about."""

import hashlib
from dataclasses import dataclass
from datetime import date

import pydantic

import headrace

app = headrace.App()
executed = []


@dataclass
class Document:
    text: str
    written: date


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


@app.step
def make(letter: str, size: int) -> str:
    executed.append(letter)
    return letter * size


@app.step
async def same(document: Document) -> Document:
    return document


@app.step
def rows(count: int):
    for number in range(count):
        yield {"number": number, "name": f"row {number}", "tags": ["a", "b"]}


class Row(pydantic.BaseModel):
    number: int
    day: date


@app.workflow
async def echo(ctx, value):
    return value


@app.workflow
async def twice(ctx, text: str) -> str:
    return text * 2


@app.workflow
async def keep(ctx, document: Document) -> Document:
    document = await ctx.step(same, document)
    await ctx.sleep(2)
    return await ctx.step(same, document)


@app.workflow
async def produce(ctx, size: int) -> str:
    return await ctx.step(make, "p", size)


@app.workflow
async def table(ctx, count: int):
    found = await ctx.step(rows, count)
    await ctx.sleep(2)
    return found


@app.workflow
async def pile(ctx, sizes: list[int]) -> int:
    total = 0
    for number, size in enumerate(sizes):
        total += len(await ctx.step(make, chr(ord("a") + number % 26), size))
    await ctx.wait_for_signal("go")
    return total


@app.workflow
async def listen(ctx, names: list[str]) -> list[str]:
    heard = [digest(await ctx.wait_for_signal(name)) for name in names]
    await ctx.sleep(2)
    return heard


@app.workflow
async def tell(ctx, run_id: str) -> None:
    await ctx.signal(run_id, "text", await ctx.step(make, "t", 1_000_000), delay=5)


@app.workflow
async def delegate(ctx, texts: list[str]) -> list[str]:
    results = await ctx.map(echo, texts)
    await ctx.sleep(2)
    return list(map(digest, results))


@app.workflow
async def repeat(ctx, text: str) -> str:
    await ctx.sleep(2)
    if not text.endswith("!!"):
        ctx.continue_as_new(text + "!")
    return digest(text)


@app.workflow
async def report(ctx, failed: headrace.FailedRun[Document]) -> None:
    await ctx.signal("reported", "text", f"{failed.input.written:%Y} {failed.input.text}")


@app.workflow(on_failure=report)
async def fail(ctx, document: Document) -> None:
    raise ValueError("no")


@app.workflow
async def two_steps(ctx, text: str) -> list[str]:
    first = await ctx.step(make, "1", 1_000_000)
    return [digest(text), digest(first), await ctx.step(make, "2", 1)]


@app.entity
class Shelf(headrace.Entity):
    last: str = ""

    @headrace.update
    async def put(self, ctx, text: str) -> str:
        self.last = digest(text)
        return text.upper()

    @headrace.query
    def everything(self) -> str:
        return "q" * 1_000_000
