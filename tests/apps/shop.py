"""A small shop, for the tests of the HTTP API and the console."""

import asyncio
from typing import Any

import headrace
from tests.support import Ledger, record

app = headrace.App()


@app.step
async def price(order: dict) -> int:
    await asyncio.sleep(order.get("pace", 0))
    return order.get("total", 0)


@app.step(retry=headrace.Retry(max_attempts=3, delay=0.3))
async def charge(order: dict) -> str:
    await asyncio.sleep(order.get("pace", 0))
    if order.get("flaky") and headrace.current_step().attempt == 1:
        raise ConnectionError("the payment gateway timed out")
    return "charged"


@app.step
async def take_from_stock(order: dict) -> None:
    await asyncio.sleep(order.get("pace", 0))


@app.step
def fail_once(message: str) -> str:
    run_id = headrace.current_step().run_id
    if not Ledger().entries("failed", run_id=run_id):
        record("failed", run_id=run_id)
        raise headrace.Fatal(message)
    return "mended"


@app.workflow
async def reserve(ctx: headrace.Context, order: dict) -> None:
    await ctx.step(take_from_stock, order)


@app.workflow
async def fulfil(ctx: headrace.Context, order: dict) -> Any:
    total = await ctx.step(price, order)
    await ctx.all(ctx.child(reserve, order), ctx.step(charge, order))
    return await ctx.wait_for_signal("approve") if total > 1000 else "shipped"


@app.workflow
async def echo(ctx: headrace.Context, value: Any) -> Any:
    return value


@app.workflow
async def approval(ctx: headrace.Context) -> Any:
    return await ctx.wait_for_signal("approve")


@app.workflow
async def refund(ctx: headrace.Context, message: str) -> str:
    return await ctx.step(fail_once, message)


@app.workflow(lock=headrace.Lock(lambda sku: sku, on_conflict="queue"))
async def restock(ctx: headrace.Context, sku: str) -> None:
    await ctx.wait_for_signal("delivered")


@app.workflow
async def newsletter(ctx: headrace.Context) -> None: ...


@app.workflow(trigger=headrace.OnRow("orders"))
async def order_changed(ctx: headrace.Context, change: headrace.RowChange) -> Any:
    return change.row


@app.entity
class Cart(headrace.Entity):
    items: list[str] = []  # noqa: RUF012

    @headrace.update
    async def add(self, ctx: headrace.Context, item: str) -> int:
        if item in self.items:
            raise headrace.Rejected("already in the cart")
        self.items.append(item)
        return len(self.items)

    @headrace.query
    def contents(self) -> list[str]:
        return self.items
