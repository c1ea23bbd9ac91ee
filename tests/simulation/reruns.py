"""Runs that say what they are at, fail, and are forked or restarted."""

import json

import headrace
from headrace.client import repair
from headrace.client.connection import Connection
from headrace.model import records
from headrace.model.messages import Signal
from headrace.model.tags import from_stored
from headrace.store.saved_state import read_state
from headrace.testing.memory_broker import MemoryBroker
from tests.simulation.app import ONCE, app, chain, effect, work
from tests.simulation.users import Run
from tests.simulation.violations import expect


@app.step(retry=ONCE)
async def fails_at_first(given):
    value = await effect("mended", given)
    if not headrace.current_step().head.origin:
        raise ValueError
    return value


@app.workflow(tags=lambda key: {"key": key}, lock=headrace.Lock(lambda key: key, on_conflict="queue"))
async def forkable(ctx, key):
    drawn = ctx.random()
    first = await ctx.step(work, "first")
    await ctx.child(chain, 1, detached=True)
    approval = await ctx.wait_for_signal("approve", type=str)
    ctx.tag(stage="approved")
    ctx.set_state([drawn, first, approval])
    await ctx.all(ctx.step(fails_at_first, first), ctx.child(chain, 2))
    ctx.tag(stage="done")
    return [drawn, first, approval]


async def _shows(user, run, stage):
    """The run's state, once it is known to have its tags."""
    tags = from_stored(run.head().get("tags", ()))
    expect("nothing lost", tags == {"key": user.name, "stage": stage}, "a tag is missing", run)
    state, _ = await read_state(user.world.store, run.key)
    expect("nothing lost", state is not None, "the state is missing", run)
    return json.loads(state)


async def forks(user):
    world, old = user.world, user.start("forkable", user.name)
    for payload in (0, "yes"):
        old.mail(Signal, name="approve", payload=payload)
    expect("nothing lost", await old.ends() == "STEP_FAILED", old)
    state = await _shows(user, old, "approved")
    connection = Connection(world.settings, world.store.database, MemoryBroker(world.cluster))
    head, reruns = await world.store.heads.get(old.key), []
    for _ in range(2):
        reruns += [await repair.fork(connection, head, "fails_at_first#1"), await repair.restart(connection, head)]
        await user.pause(0.1)
    fork, restart = (Run(user, each.run_id) for each in reruns[:2])
    restart.mail(Signal, name="approve", payload="again")
    expect("recorded once", await fork.completes() == state == await _shows(user, fork, "done"), "it differs", fork)
    expect("recorded once", set(fork.labels()) == {"mended"}, "a reused step ran again", fork)
    repeated = [child for child in fork.children() if not child.head().get("awaited")]
    repeated += [each for each in fork.dead_letters() if each.headers[records.ERROR_CODE] == b"INVALID_INPUT"]
    expect("recorded once", not repeated, "an effect was repeated", repeated, fork)
    expect("nothing lost", await restart.completes() == await _shows(user, restart, "done"), restart)
    expect("recorded once", len(user.runs(origin=old.run_id)) == 2, "a repeat started a run")
    expect("recorded once", old.head()["epoch"] == head.epoch, "the origin has changed", old)
