"""When an order is paid, get an invoice from the billing service and write its number back to the order."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.request import Request, urlopen

from pymongo import MongoClient
from pymongo.collection import Collection

import headrace

BILLING_URL = os.environ.get("BILLING_URL", "http://127.0.0.1:8099")


@contextmanager
def orders() -> Iterator[Collection[Any]]:
    with MongoClient[Any](os.environ["HEADRACE_MONGO__URI"]) as mongo:
        yield mongo[os.environ.get("SHOP_DATABASE", "shop")].orders


app = headrace.App(lifespan=orders)


@app.step(retry=headrace.Retry(max_attempts=10), timeout=30)
def issue_invoice(order_id: str, total: float) -> str:
    body = json.dumps({"order": order_id, "total": total}).encode()
    # The key is the same on every attempt, so a retry issues no second invoice.
    request = Request(BILLING_URL, body, {"Idempotency-Key": headrace.current_step().idempotency_key})
    with urlopen(request, timeout=10) as response:
        return str(json.load(response)["invoice"])


@app.step
def write_back(order_id: str, invoice: str) -> None:
    step = headrace.current_step()
    # The order is still paid after this write, so it matches the trigger again. `_cause` stops the loop.
    step.resources.update_one({"_id": order_id}, {"$set": {"invoice": invoice, "_cause": step.cause}})


@app.workflow(
    trigger=headrace.OnRow("orders", events=["created", "updated"], when=lambda c: c.row.get("status") == "paid")
)
async def invoice_order(ctx: headrace.Context, change: headrace.RowChange) -> str:
    invoice = await ctx.step(issue_invoice, change.row_id, change.row.get("total", 0))
    await ctx.step(write_back, change.row_id, invoice)
    return invoice
