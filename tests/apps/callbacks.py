"""Workflows that wait for callbacks."""

import hashlib
import hmac
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

import headrace

app = headrace.App()
SECRET = b"shared with the sender"


@dataclass
class Approval:
    approved: bool
    amount: int = 0
    note: str = ""
    toppings: list[Literal["ham", "egg"]] = field(default_factory=list)
    day: date | None = None

    def __post_init__(self):
        if self.amount == 13:
            raise ValueError("unlucky")


def sign(body):
    return hmac.new(SECRET, body, hashlib.sha256).hexdigest()


@app.workflow
async def approve(ctx: headrace.Context, count: int = 1) -> list[Approval]:
    hook = ctx.hook(type=Approval)
    ctx.set_state(hook.url)
    return [await hook.wait() for _ in range(count)]


@app.workflow
async def signed(ctx: headrace.Context) -> dict:
    hook = ctx.hook(name="provider")
    ctx.set_state(hook.url)
    while True:
        callback = await hook.receive()
        if hmac.compare_digest(callback.headers.get("X-Signature", ""), sign(callback.body)):
            return {"payload": callback.payload, "id": callback.id, "headers": sorted(callback.headers)}


@app.step(retry=headrace.Retry(max_attempts=1))
async def call_back_at_once(token: str) -> None:
    async with headrace.AsyncClient() as client:
        await client.hooks.send(token, 7)


@app.workflow
async def answered_by_its_step(ctx: headrace.Context) -> int:
    hook = ctx.hook(type=int)
    await ctx.step(call_back_at_once, hook.token)
    return await hook.wait(timeout=30)
