"""Steps that stream and checkpoint, driven by their inputs."""

import asyncio
import threading
import time

import headrace
from headrace import current_step
from tests.support import Ledger, record, wait_for

app = headrace.App()
QUICK = headrace.Retry(max_attempts=3, delay=0.05, jitter=0)


@app.step(retry=QUICK)
async def act(scripts):
    """Follows the script for this execution, or else the last one. Returns its execution and first checkpoint."""
    step = current_step()
    found = [step.execution, step.attempt, step.last_checkpoint]
    for verb, *arguments in scripts[min(step.execution, len(scripts)) - 1]:
        match verb:
            case "write":
                for value in arguments[1:]:
                    await step.stream(arguments[0]).awrite(value)
            case "close":
                step.stream(arguments[0]).close()
            case "checkpoint":
                await step.acheckpoint(arguments[0])
            case "progress":
                step.heartbeat(progress=arguments[0])
            case "sleep":
                await asyncio.sleep(arguments[0])
            case "gate":
                await Ledger().wait_at_gate_async(arguments[0])
            case "suspend":
                while not step.stopping:
                    await asyncio.sleep(0.05)
                raise headrace.Suspend
            case "fail":
                raise ValueError("as scripted")
            case "fatal":
                raise headrace.Fatal("as scripted")
    return found


@app.workflow
async def play(ctx, stages):
    """A stage is a list of calls that execute together, or the name of a signal to wait for."""
    results = []
    for stage in stages:
        if isinstance(stage, str):
            await ctx.wait_for_signal(stage)
        else:
            results += await ctx.all(*(ctx.step(act, scripts) for scripts in stage))
    return results


@app.workflow
async def rounds(ctx, left):
    """Each generation's first execution fails, with the same call key every time."""
    number, pause = left
    await ctx.step(act, [[["write", "out", "void"], ["fail"]], [["write", "out", number], ["checkpoint", number]]])
    await ctx.sleep(pause)
    if number > 1:
        await ctx.continue_as_new([number - 1, pause])


@app.step(heartbeat_timeout=10)
def count(total, pause):
    """Checkpoints every tenth number, and moves when its worker drains."""
    step = current_step()
    out = step.stream("numbers")
    for number in range(step.last_checkpoint or 0, total):
        if step.stopping:
            step.checkpoint(number)
            raise headrace.Suspend
        if number % 10 == 0:
            step.checkpoint(number)
        out.write([number, step.execution])
        step.heartbeat(progress={"at": number})
        time.sleep(pause)
    out.close()
    return [step.execution, step.attempt]


@app.workflow
async def counting(ctx, arguments):
    return await ctx.step(count, *arguments)


@app.step
def flood(threads, each, size):
    out = current_step().stream("flood")

    def write(thread):
        for number in range(each):
            out.write([thread, number, "x" * size])

    writers = [threading.Thread(target=write, args=(thread,)) for thread in range(threads)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()


@app.workflow
async def flooding(ctx, arguments):
    await ctx.step(flood, *arguments)


@app.step(heartbeat_timeout=2)
def pour():
    """Writes 5 MB once its gate opens, and records how far it got if it is held for four seconds."""
    step, written, done = current_step(), [], threading.Event()
    out = step.stream("out")
    record("opened")
    while not Ledger().is_open("pour"):
        step.heartbeat()
        time.sleep(0.05)
    threading.Thread(target=lambda: done.wait(4) or record("held", written=len(written))).start()
    for number in range(50):
        written.append(out.write([number, "x" * 100_000]))
    done.set()
    return step.execution


@app.workflow
async def pouring(ctx):
    return await ctx.step(pour)


@app.step
def gather(name):
    step = current_step()
    with headrace.Client() as client:
        return kept(client.run(step.run_id, workspace=step.workspace).stream(name))


@app.workflow
async def piping(ctx):
    """The reader is called first, and the writer fails once."""
    scripts = [[["write", "out", "void"], ["fail"]], [["write", "out", "kept"], ["close", "out"]]]
    return (await ctx.all(ctx.step(gather, "out"), ctx.step(act, scripts)))[0]


@app.step(heartbeat_timeout=1, retry=QUICK)
def doze():
    """Its first attempt goes silent until it has been given up, and then tries to write."""
    step = current_step()
    out = step.stream("out")
    if step.attempt > 1:
        return out.write(step.last_checkpoint)
    step.checkpoint("in time")
    out.write("void")
    wait_for(lambda: step.cancelled)
    for late in (step.checkpoint, out.write, step.heartbeat):
        try:
            late("late")
        except headrace.Cancelled:
            record("refused")


@app.workflow
async def dozing(ctx):
    await ctx.step(doze)


def kept(chunks):
    """The values that are left once each reset has voided its chunks."""
    left = []
    for chunk in chunks:
        left = [each for each in left if not chunk.voids(each)] if chunk.reset else [*left, chunk]
    return [chunk.value for chunk in left]
