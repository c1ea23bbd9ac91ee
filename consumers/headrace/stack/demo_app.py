"""The app of `headrace demo`, and of `headrace dev` when it is given none."""

import asyncio
import os
import secrets
from dataclasses import dataclass

from headrace.sdk.app import App
from headrace.sdk.context import Context
from headrace.sdk.steps import Retry, current_step

LEDGER_VARIABLE = "DEMO_LEDGER"

app = App()


@dataclass
class Order:
    sku: str = "teapot"
    count: int = 1


@app.step
def greet(name: str) -> str:
    return f"Hello, {name}!"


@app.workflow
async def hello(ctx: Context, name: str | None = None) -> str:
    return await ctx.step(greet, name or "world")


@app.step
async def reserve(order: Order) -> str:
    return await _call_service("reserve")


@app.step(retry=Retry(max_attempts=5), timeout=30)
async def charge(order: Order) -> str:
    return await _call_service("charge")


@app.step
async def book_courier(order: Order) -> str:
    return await _call_service("book_courier")


@app.workflow
async def ship(ctx: Context, order: Order) -> str:
    return await ctx.step(book_courier, order)


@app.workflow
async def fulfil(ctx: Context, order: Order) -> dict[str, str]:
    reservation = await ctx.step(reserve, order)
    payment = await ctx.step(charge, order)
    parcel = await ctx.child(ship, order)
    return {"reservation": reservation, "payment": payment, "parcel": parcel}


async def _call_service(name: str) -> str:
    """Stands in for another system. It takes a moment, and notes every call in a file of its own."""
    step, receipt = current_step(), secrets.token_hex(6)
    if ledger := os.environ.get(LEDGER_VARIABLE):
        with open(ledger, "ab", buffering=0) as file:
            file.write(f"{step.workspace}\t{step.run_id}\t{name}\t{receipt}\n".encode())
    await asyncio.sleep(0.2)
    return receipt
