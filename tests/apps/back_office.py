"""The shop, with the runs that an operator has to explain and repair in the console."""

import os
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, SecretStr

import headrace
from tests.apps.shop import app, approval
from tests.support import Ledger, record

__all__ = ["app"]


class Login(BaseModel):
    user: str
    token: SecretStr


def rate_of(country: str) -> int:
    rates = {"DE": 19} | ({"ES": 21} if Ledger().is_open(headrace.current_step().workspace) else {})
    return rates[country]


@app.step
def quote(country: str) -> dict:
    record("quoted", workspace=headrace.current_step().workspace)
    return {"net": 100, "country": country}


@app.step(retry=headrace.Retry(max_attempts=3, delay=0.01))
def add_tax(country: str) -> int:
    return 100 + rate_of(country)


@app.step
async def pack(gate: str) -> str:
    await Ledger().wait_at_gate_async(gate)
    return "packed"


@app.step
def renew(login: Login) -> Login:
    record("renewed", workspace=headrace.current_step().workspace, token=login.token.get_secret_value())
    return login


@app.step
def die_once() -> None:
    workspace = headrace.current_step().workspace
    if not Ledger().entries("died", workspace=workspace):
        record("died", workspace=workspace)
        os._exit(1)


@app.workflow
async def invoice(ctx: headrace.Context, country: str) -> int:
    """Fails for ES until the gate that is named after its workspace opens."""
    await ctx.step(quote, country)
    return await ctx.step(add_tax, country)


@app.workflow
async def booking(ctx: headrace.Context, country: str) -> int:
    await ctx.step(quote, country)
    ctx.compensate(quote, "undone")
    return await ctx.step(add_tax, country)


@app.workflow
async def pay(ctx: headrace.Context, amount: Decimal) -> Decimal:
    return amount


@app.workflow
async def review(ctx: headrace.Context) -> str:
    return "approved" if await ctx.wait_for_signal("approve", type=bool) else "declined"


@app.workflow
async def collect(ctx: headrace.Context) -> list[Any]:
    """Gives the payloads that came before the first null."""
    items = []
    while (item := await ctx.wait_for_signal("item")) is not None:
        items.append(item)
    return items


@app.workflow
async def ship(ctx: headrace.Context, gate: str) -> str:
    ctx.set_state({"parcels": 2})
    return await ctx.step(pack, gate)


@app.workflow
async def sign_in(ctx: headrace.Context, login: Login) -> Login:
    ctx.set_state(login)
    return await ctx.step(renew, login)


@app.workflow
async def campaign(ctx: headrace.Context) -> None:
    await ctx.child(approval, run_id="detached", detached=True)
    await ctx.child(approval, run_id="awaited")


@app.workflow
async def fragile(ctx: headrace.Context) -> None:
    await ctx.step(die_once)
