"""Steps that have limits."""

import os
import time

import headrace
from tests.support.ledger import Ledger, record

app = headrace.App()


def account_of(account):
    while account == "hangs":
        time.sleep(0.01)
    return account


@app.step(limit=headrace.Limit("gateway", rate="20/s"))
def call():
    record("called", workspace=headrace.current_step().workspace)


@app.step(limit=headrace.Limit("daily", rate="1/d", per="workspace", key=account_of))
def report(account):
    return account


@app.step(limit=headrace.Limit("one/place", concurrency=1))
def occupy():
    record("inside", run=headrace.current_step().run_id)
    Ledger().wait_at_gate("gate")


@app.step(limit=headrace.Limit("slow", rate="1/s"))
def crash():
    record("crashing")
    os._exit(1)


@app.workflow
async def calling(ctx):
    await ctx.step(call)


@app.workflow
async def reporting(ctx, account):
    return await ctx.step(report, account)


@app.workflow
async def occupying(ctx):
    await ctx.step(occupy)


@app.workflow
async def crashing(ctx):
    await ctx.step(crash)
