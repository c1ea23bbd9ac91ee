"""Rows of a file, debounced and then batched."""

from dataclasses import dataclass

import headrace

app = headrace.App()


@dataclass
class Stock:
    sku: str
    count: int | None


@app.workflow(
    debounce=headrace.Debounce(lambda row: row.sku, period=0.2), batch=headrace.Batch(lambda row: row.sku, max_wait=0.2)
)
async def restock(ctx, rows: list[Stock]) -> list[int | None]:
    if rows[0].sku == "bad":
        raise ValueError("no such product")
    return [row.count for row in rows]
