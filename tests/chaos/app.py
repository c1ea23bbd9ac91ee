"""The workflows that the replicas run.

Every start of a step goes in the ledger with a new token, which is also the step's result and the next step's
argument. So the ledger shows which start was recorded, and whether the run ever went on from another.
"""

import asyncio
import os
import secrets
import signal
import socket
import time
from contextlib import suppress

import psutil

import headrace
from tests.support import record

app = headrace.App()

_QUIET = bool(os.environ.get("CHAOS_NO_LEDGER"))
_MOUTHFUL = 16 * 2**20
# If nothing has stopped the hog by then, it gives up rather than take the machine down.
_MOST_MOUTHFULS = 100


def note(name, after):
    token = secrets.token_hex(5)
    if not _QUIET:
        step = headrace.current_step()
        head = step.head
        place = {"owner": head.owner, "epoch": head.epoch, "delivery": head.attempt, "attempt": step.attempt}
        record(name, run=head.key, token=token, after=after, key=step.idempotency_key, **place)
    return token


@app.step
async def first() -> str:
    return note("first", None)


@app.step
async def linger(after: str) -> str:
    token = note("linger", after)
    await asyncio.sleep(2)
    return token


@app.step
def hold(after: str) -> str:
    token = note("hold", after)
    time.sleep(0.03)
    return token


@app.step
async def last(after: str) -> str:
    return note("last", after)


@app.step
def devour():
    note("devour", None)
    eaten = []
    for _ in range(_MOST_MOUTHFULS):
        eaten.append(b"x" * _MOUTHFUL)
        time.sleep(0.02)
    raise headrace.Fatal("nothing stopped it")


@app.workflow
async def quick(ctx, _):
    return [await ctx.step(last, await ctx.step(first))]


@app.workflow
async def slow(ctx, _):
    return [await ctx.step(last, await ctx.step(linger, await ctx.step(first)))]


@app.workflow
async def parent(ctx, _):
    token = await ctx.step(first)
    children = await ctx.all(*(ctx.child(quick, None, run_id=f"{ctx.run_id}.{n}") for n in range(2)))
    return [await ctx.step(last, token), *children]


@app.workflow
async def signalled(ctx, _):
    token = await ctx.step(first)
    payloads = [await ctx.wait_for_signal("go") for _ in range(2)]
    return [await ctx.step(last, token), *sorted(payloads)]


@app.workflow(lock=headrace.Lock(lambda key: key, on_conflict="queue"))
async def locked(ctx, key):
    return [await ctx.step(last, await ctx.step(hold, await ctx.step(first)))]


@app.workflow
async def hog(ctx, _):
    await ctx.step(devour)


def _cut_connections(*_):
    """Break this process's own connections under its clients, as a failing network would."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            with suppress(OSError), socket.fromfd(connection.fd, connection.family, connection.type) as copy:
                # The descriptor may have become another's since it was listed.
                if copy.getpeername() == tuple(connection.raddr):
                    copy.shutdown(socket.SHUT_RDWR)


signal.signal(signal.SIGUSR1, _cut_connections)
