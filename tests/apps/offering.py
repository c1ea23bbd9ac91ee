"""An app that offers steps and a workflow to flows."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import headrace

app = headrace.App()


@dataclass
class Quote:
    total: Decimal
    due: date


@app.step(offer=True)
def double(number: int) -> int:
    return 2 * number


@app.step(offer=True)
async def quote(price: Decimal, count: int = 1) -> Quote:
    return Quote(price * count, date(2030, 1, 31))


@app.step(offer=True, retry=headrace.Retry(max_attempts=1))
def succeed_at(attempt: int) -> int:
    if headrace.current_step().attempt < attempt:
        raise ValueError("not yet")
    return attempt


@app.step
def private() -> str:
    return "secret"


@app.workflow(offer=True)
async def greet(ctx, name: str) -> str:
    return f"hello {name}"


@app.workflow(lock=headrace.Lock(lambda key: key))
async def hold(ctx, key: str) -> None:
    await ctx.sleep(3600)
