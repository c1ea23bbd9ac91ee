"""Workflows that hold, hang, die and fail on request. Every execution of a step leaves a ledger entry."""

import os
import signal
import time
from contextlib import asynccontextmanager

import structlog

import headrace
from tests.support import Ledger, record, wait_for, wait_for_async


@asynccontextmanager
async def lifespan():
    record("opened")
    yield f"pool-{os.getpid()}"
    record("closed")


app = headrace.App(lifespan=lifespan)
ONCE = headrace.Retry(max_attempts=1)


def note(event, **fields):
    step = headrace.current_step()
    record(event, run=step.run_id, key=step.idempotency_key, attempt=step.attempt, **fields)


def is_open(gate):
    """A gate opens for every process, or for one."""
    return Ledger().is_open(gate) or Ledger().is_open(f"{gate}-{os.getpid()}")


@app.step
async def mark(event):
    note(event)
    return os.getpid()


@app.step
def hold(gate):
    note("holding")
    wait_for(lambda: is_open(gate), 300)
    note("let_go")
    return os.getpid()


@app.step
async def hold_async(gate):
    note("holding")
    await wait_for_async(lambda: is_open(gate), 300, interval=0.2)
    note("let_go")
    return os.getpid()


@app.step
async def block_loop(gate):
    return hold(gate)


@app.step
def nap(seconds):
    note("napped")
    time.sleep(seconds)


@app.workflow
async def quick(ctx, value=None):
    await ctx.step(mark, "quick")
    return value


@app.workflow(slow=True)
async def unhurried(ctx):
    return await ctx.step(mark, "unhurried")


@app.workflow
async def napping(ctx, order):
    await ctx.step(nap, order["seconds"])


def _between_marks(name, step):
    @app.workflow(name=name)
    async def flow(ctx, gate):
        await ctx.step(mark, "before")
        holder = await ctx.step(step, gate)
        await ctx.step(mark, "after")
        return holder


_between_marks("gated", hold)
_between_marks("gated_async", hold_async)
_between_marks("blocking", block_loop)


@app.workflow
async def only_holds(ctx, gate):
    return await ctx.step(hold, gate)


@app.step(timeout=0.5, retry=headrace.Retry(max_attempts=2, delay=0))
def hang_once(gate):
    step = headrace.current_step()
    note("hanging")
    if step.attempt == 1:
        wait_for(lambda: is_open(gate), 300)
        note("returned", cancelled=step.cancelled)
    return step.attempt


@app.workflow
async def hanging(ctx, gate):
    return await ctx.step(hang_once, gate)


@app.step
def die(gate):
    if gate:
        wait_for(lambda: is_open(gate), 300)
    if not is_open(f"mended-{headrace.current_step().run_id}"):
        note("dying")
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


@app.workflow
async def killer(ctx, gate=None):
    return await ctx.step(die, gate)


@app.step
def leave_quietly():
    note("leaving")
    os._exit(0)


@app.workflow
async def quitter(ctx):
    await ctx.step(leave_quietly)


@app.workflow
async def wary(ctx):
    await ctx.step(mark, "before")
    try:
        return await ctx.step(die, None)
    except headrace.StepFailed as failed:
        await ctx.step(mark, "handled")
        return failed.code


@app.step
def hoard(megabytes):
    note("hoarding")
    return len([bytearray(2**20) for _ in range(megabytes)])


@app.workflow
async def hoarder(ctx, megabytes):
    return await ctx.step(hoard, megabytes)


@app.step(retry=ONCE)
def fail_until(gate):
    note("tried")
    if not is_open(gate):
        raise ValueError(f"the gate {gate} is shut")
    return "through"


@app.workflow
async def fragile(ctx, gate):
    await ctx.step(mark, "before")
    return await ctx.step(fail_until, gate)


@app.workflow
async def fragile_parent(ctx, gate):
    await ctx.step(mark, "before")
    return await ctx.child(fragile, gate, run_id=f"{ctx.run_id}-child")


@app.workflow
async def tidy(ctx, gate):
    try:
        return await ctx.step(fail_until, gate)
    finally:
        await ctx.step(mark, "cleaned")


@app.workflow
async def marathon(ctx, gate):
    while not await ctx.step(lap, gate):
        pass


@app.step
async def lap(gate):
    note("lap")
    return is_open(gate)


@app.workflow
async def brood(ctx, count):
    children = await ctx.all(*(ctx.child(quick, number) for number in range(count)))
    await ctx.step(mark, "gathered")
    return children


@app.workflow
async def listener(ctx):
    await ctx.step(mark, "listening")
    payload = await ctx.wait_for_signal("go")
    await ctx.step(mark, "heard")
    return payload


@app.workflow
async def sleeper(ctx, gate):
    await ctx.step(hold_async, gate)


@app.workflow
async def contest(ctx, winner):
    """The loser's gates open once the winner has acted, so on a replay every branch could win."""
    branches = {
        "signal": ctx.wait_for_signal("go"),
        "child": ctx.child(sleeper, "first" if winner == "child" else "late"),
        "timer": ctx.sleep(0.2 if winner == "timer" else 600),
        "step": ctx.step(hold_async, "first" if winner == "step" else "late"),
    }
    index, _ = await ctx.race(*branches.values())
    name = list(branches)[index]
    await ctx.step(mark, f"{name} won")
    await ctx.step(block_until, "finish")
    return name


@app.step
async def block_until(gate):
    note("acted")
    await wait_for_async(lambda: is_open(gate), 300)


@app.step
def use_resources():
    return headrace.current_step().resources


@app.step
async def use_resources_async():
    return headrace.current_step().resources


@app.workflow
async def resourceful(ctx):
    return await ctx.all(ctx.step(use_resources), ctx.step(use_resources_async))


@app.step
def return_unstorable(kind):
    note("returning")
    return {"object": object(), "nan": float("nan"), "huge": "x" * 40_000_000}[kind]


@app.workflow
async def unstorable(ctx, kind):
    await ctx.step(return_unstorable, kind)


@app.step
def repeat(value):
    return value


@app.workflow
async def echo(ctx, value):
    return await ctx.step(repeat, value)


@app.step(retry=headrace.Retry(max_attempts=2, delay=0))
def leak(secret):
    structlog.get_logger().info("inside.step")
    raise ValueError(secret)


@app.workflow
async def leaky(ctx, secret: str):
    await ctx.step(repeat, secret)
    await ctx.step(leak, secret)
