"""Steps that stream, checkpoint and suspend, and readers that must end with what those steps recorded."""

import asyncio
from collections import defaultdict
from itertools import pairwise

import headrace
from headrace.client.streams import AsyncChunks, Streams
from headrace.model.messages import Signal
from headrace.model.runs import scoped
from tests.simulation.app import app, executing, pause
from tests.simulation.violations import expect

_CHUNKS = 5


@app.step(retry=headrace.Retry(max_attempts=3, delay=0.1), heartbeat_timeout=600)
async def narrate(voice, failures):
    """Returns all that it holds to be in the stream. No two executions write the same value."""
    step = headrace.current_step()
    world, said, out = step.resources.world, step.last_checkpoint or [], step.stream("story")
    call = scoped(step.workspace, step.run_id), voice
    # One that has been replaced knows only of its own time.
    is_current = world.server.count("runs", {"_id": call[0], "epoch": step.head.epoch})
    with world.checking():
        lost = is_current and len(said) < len(world.ledger.checkpoints.get(call, ()))
        expect("nothing lost", not lost, "a checkpoint was forgotten", call, said)
    with executing(f"narrate {voice}") as execution:
        while len(said) < _CHUNKS:
            said.append(f"{voice} {len(said)} {execution} {step.execution}")
            await out.awrite(said[-1])
            await pause(0.1)
            if len(said) == 2 or step.stopping:
                await step.acheckpoint(said)
                world.ledger.checkpoints[call] = max(world.ledger.checkpoints.get(call, []), [*said], key=len)
            if step.stopping:
                world.count("suspend")
                raise headrace.Suspend
        if voice != "p":
            out.close()
        await pause(0.1)
        if step.attempt <= failures:
            raise ConnectionError
    return said


@app.workflow
async def narrated(ctx, prologue):
    if prologue is None:
        # The next generation has a call of the same key, whose resets must spare these chunks.
        prologue = await ctx.step(narrate, "p", 0)
        # A frozen owner wakes while the stream is still open.
        await ctx.sleep(2)
        ctx.continue_as_new(prologue)
    said = await ctx.all(ctx.step(narrate, "a", 1), ctx.step(narrate, "b", 0))
    await ctx.wait_for_signal("heard")
    return dict(zip("pab", [prologue, *said], strict=True))


async def _read(user, run, *, reconnects=False):
    """Every chunk that a reader gets. One that reconnects has a client of its own each time."""
    chunks = []
    while True:
        streams = Streams(user.world.store)
        async for chunk in AsyncChunks(streams.reader(run.key, "story", chunks[-1].id if chunks else None), None):
            chunks.append(chunk)
            if reconnects and user.chance.random() < 0.3:
                break
        else:
            return chunks
        await user.pause(0.5)


def _kept(chunks):
    left, by_voice = [], defaultdict(list)
    for chunk in chunks:
        left = [each for each in left if not chunk.voids(each)] if chunk.reset else [*left, chunk]
    for chunk in left:
        by_voice[chunk.value[0]].append(chunk.value)
    return by_voice


async def streams(user):
    run = user.start("narrated")
    readers = [asyncio.create_task(_read(user, run, reconnects=each)) for each in (False, True)]
    await user.until(lambda: all(each.done() for each in readers), "never stuck", "the stream is not closed", run)
    run.mail(Signal, name="heard")
    recorded, late = await run.completes(), await _read(user, run)
    for chunks in (*(each.result() for each in readers), late):
        expect("in order", all(a.id < b.id for a, b in pairwise(chunks)), "a chunk came twice or late", chunks)
        expect("recorded once", _kept(chunks) == recorded, "a reader has other chunks", chunks, recorded)
    expect("recorded once", not any(chunk.reset for chunk in late), "a later reader saw a reset", late)
    for voice in recorded:
        # A start that left a chunk is one that the engine knows of.
        starts = {tuple(c.value.split()[3:]): None for c in readers[0].result() if (c.value or " ")[0] == voice}
        counts = [int(count) for _, count in starts]
        expect("recorded once", all(a < b for a, b in pairwise(counts)), "a start was not counted", voice, starts)
