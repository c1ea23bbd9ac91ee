"""Workflows for tests of admission, fair lanes, locks and cancelling. Every effect goes to the ledger."""

import os
import signal
import threading

import headrace
from tests.support import Ledger, record

app = headrace.App()
ONCE = headrace.Retry(max_attempts=1)


def _note(event, **fields):
    step = headrace.current_step()
    record(event, workspace=step.workspace, run=step.run_id, **fields)


@app.step
async def note(event):
    _note(event)


@app.step
async def inside(gate=None):
    """Between its two entries the run is at work."""
    _note("enter")
    try:
        if gate:
            await Ledger().wait_at_gate_async(gate)
    finally:
        _note("exit")


def _block(gate):
    _note("enter", thread=threading.current_thread().name)
    if gate:
        Ledger().wait_at_gate(gate)
    _note("exit", cancelled=headrace.current_step().cancelled)


@app.step
def block(gate=None):
    _block(gate)


@app.step(timeout=0.3, retry=ONCE)
def block_past_timeout(gate):
    _block(gate)


@app.step(retry=ONCE)
async def fail_until(gate):
    if not Ledger().is_open(gate):
        raise RuntimeError("not yet")


async def _plain(ctx):
    await ctx.step(note, "ran")


for _name in ("plain", "other"):
    app.workflow(name=_name)(_plain)
app.workflow(name="rated", rate="2/h")(_plain)


@app.workflow
async def napper(ctx):
    await ctx.step(block)
    await ctx.sleep(0.2)
    await ctx.step(block)


app.workflow(name="slow_napper", slow=True)(napper)


@app.workflow
async def blocker(ctx, gate):
    await ctx.step(block, gate)


@app.workflow
async def spawner(ctx, children):
    """Each child is a workflow's name and its input."""
    return await ctx.all(
        *(ctx.child(name, input, run_id=f"{ctx.run_id}.{n}") for n, (name, input) in enumerate(children))
    )


@app.workflow
async def fan_out(ctx, gates):
    await ctx.all(*(ctx.step(block, gate) for gate in gates))


@app.workflow
async def listener(ctx):
    value = await ctx.wait_for_signal("go")
    await ctx.step(note, "heard")
    try:
        return [value, await ctx.wait_for_signal("go", timeout=0.2)]
    except TimeoutError:
        return [value]


async def _guarded(ctx, job):
    ctx.set_phase("loading")
    try:
        if "needs" in job:
            await ctx.step(fail_until, job["needs"])
        if "child" in job:
            await ctx.child(*job["child"])
        await ctx.step(block if job.get("thread") else inside, job.get("gate"))
    except headrace.Cancelled:
        await ctx.step(inside, job.get("clean_up_gate"))
        raise


def _key(job):
    return job["key"]


for _mode in ("reject", "queue", "latest", "replace"):
    app.workflow(name=_mode, lock=headrace.Lock(_key, on_conflict=_mode))(_guarded)
    app.workflow(name=f"{_mode}_2", lock=headrace.Lock(_key, on_conflict=_mode, limit=2))(_guarded)
app.workflow(name="queue_40", lock=headrace.Lock(_key, on_conflict="queue", limit=40))(_guarded)
app.workflow(name="brief", lock=headrace.Lock(_key, on_conflict="queue", max_hold=1))(_guarded)
app.workflow(name="serial", lock=headrace.Lock())(_guarded)


@app.workflow(lock=headrace.Lock(_key, on_conflict="queue"))
async def times_out(ctx, job):
    await ctx.step(block_past_timeout, job["gate"])


@app.step
def crash():
    _note("crash")
    os.kill(os.getpid(), signal.SIGKILL)


@app.workflow(lock=headrace.Lock(_key, on_conflict="queue"))
async def crasher(ctx, job):
    await ctx.step(inside, job["gate"])
    await ctx.step(crash)


@app.workflow
async def section(ctx, job):
    await ctx.step(note, "before")
    async with ctx.lock(job["key"]):
        await ctx.step(inside, job.get("gate"))
        if job.get("nested"):
            async with ctx.lock(job["key"]):
                await ctx.step(note, "nested")
    if job.get("linger"):
        await ctx.wait_for_signal("go")


@app.workflow
async def tidy(ctx, how):
    """Waits for ever in the way that `how` names, and cleans up."""
    try:
        await ctx.step(note, "began")
        if how == "children":
            await ctx.all(*(ctx.child(tidy, each, run_id=f"{ctx.run_id}.{each}") for each in ("sleep", "step")))
        elif how == "lock":
            async with ctx.lock("k"):
                await ctx.step(note, "locked")
        elif how == "step":
            await ctx.step(inside, "never")
        elif how == "signal":
            await ctx.wait_for_signal("never")
        else:
            await ctx.sleep(86400)
    finally:
        await ctx.step(note, "cleaned")


@app.step
def block_long(gate):
    """Under a name of its own, so that no worker has seen it return quickly."""
    _block(gate)


@app.workflow
async def long_blocker(ctx, gate):
    await ctx.step(block_long, gate)


@app.workflow
async def waker(ctx):
    await ctx.step(block)
    await ctx.wait_for_signal("go")
    await ctx.step(block)


@app.workflow
async def announcer(ctx):
    """By the time that it says so, its other step is waiting for a thread."""
    await ctx.all(ctx.step(block), ctx.step(note, "queued"))
