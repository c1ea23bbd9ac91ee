"""Workflows with debounces and batches."""

import time
from dataclasses import dataclass
from datetime import date

import headrace
from headrace import Batch, Debounce

app = headrace.App()


@dataclass
class Edit:
    row: str
    value: int
    day: date | None = None


def row_of(edit):
    if edit.row == "raises":
        raise KeyError("no such row")
    if edit.row == "hangs":
        time.sleep(3600)
    return None if edit.row == "none" else edit.row


@app.workflow(debounce=Debounce(row_of, period=5, max_wait=60))
async def reindex(ctx, edit: Edit) -> Edit:
    return edit


@app.workflow(debounce=Debounce(row_of, period=1, max_wait=60))
async def reindex_soon(ctx, edit: Edit) -> Edit:
    return edit


@app.workflow(batch=Batch(max_size=4, max_wait=30))
async def export(ctx, edits: list[Edit]) -> list[Edit]:
    return edits


@app.workflow(batch=Batch(max_size=10, max_wait=2))
async def export_soon(ctx, values: list[int]) -> list[int]:
    return values


@app.workflow(batch=Batch(row_of, max_size=3, max_wait=30), lock=headrace.Lock(on_conflict="queue"))
async def export_by_row(ctx, edits: list[Edit]) -> list[int]:
    await ctx.sleep(1)
    return [each.value for each in edits]


@app.workflow(debounce=Debounce(row_of, period=5), batch=Batch(max_size=10, max_wait=20))
async def export_latest(ctx, edits: list[Edit]) -> dict[str, int]:
    return {each.row: each.value for each in edits}


@app.workflow(batch=Batch(max_size=100, max_wait=3600))
async def measure(ctx, texts: list[str]) -> list[int]:
    return list(map(len, texts))


@app.workflow(debounce=Debounce(lambda text: text[0]))
async def measure_latest(ctx, text: str) -> int:
    return len(text)


@app.workflow(batch=Batch(max_size=2, max_wait=30))
async def collect_notes(ctx, values: list[int]) -> list[str]:
    return [await ctx.wait_for_signal("note") for _ in range(3)]


@app.workflow
async def parent(ctx) -> list[int]:
    first = await ctx.child(reindex, Edit("a", 1))
    return [first.value, *[each.value for each in await ctx.child(export, [Edit("b", 2), Edit("c", 3)])]]


@app.workflow(trigger=headrace.OnRow("deals"), batch=Batch(max_size=2, max_wait=30))
async def on_deals(ctx, changes: list[headrace.RowChange]) -> list[str]:
    return [each.row_id for each in changes]
