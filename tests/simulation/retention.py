"""Old finished runs go, with all that is theirs, and nothing else does."""

from headrace.fleet.chores.retention import Retention
from headrace.model.durations import DAY_MS
from headrace.model.errors import Refused
from headrace.model.messages import Signal
from headrace.store.schema import JOURNAL, MAIL, PER_RUN, under
from tests.simulation.app import app, until_fixed, work
from tests.simulation.violations import expect


@app.workflow
async def kept(ctx, fails):
    value = await ctx.step(work, "link")
    await ctx.wait_for_signal("go")
    return await (ctx.step(until_fixed) if fails else ctx.step(work, "link", value))


def _remains(world, run):
    parts = [name for name in PER_RUN if world.server.count(name, {"_id": under(run.key)})]
    return parts + ["head"] * bool(run.head())


def _age(world, run, days):
    """Backdate a run, in place of a month of virtual time."""
    [head] = world.server.find("runs", {"_id": run.key})
    earlier = {name: head[name] - round(days * DAY_MS) for name in ("created", "ended") if name in head}
    world.heads.edit_unrecorded(head | earlier)


async def _expire_until(user, condition, *about):
    """Run the chore again and again. Left alone it runs every 20 s, by when the faults would have stopped."""
    world, rounds = user.world, {}

    def look():
        for replica in (each for each in world.replicas if each.worker.ready):
            if replica not in rounds or rounds[replica].done():
                executor = replica.executor
                parts = (executor.store, executor.broker, executor.policy, executor.share)
                rounds[replica] = executor.tasks.spawn(Retention(*parts, world.settings.retention_days, ()).expire())
        return condition()

    await user.until(look, "idle is free", "an old run was not removed", *about)


async def retention(user):
    world, days = user.world, user.world.settings.retention_days
    old, young, waiting, failed = (user.start("kept", fails) for fails in (False, False, False, True))
    for run in (old, young, failed):
        run.mail(Signal, name="go")
    for run in (old, young, failed):
        await run.ends()
    # Retention outlasts the topics, so no message or write for an old run can still be on its way.
    await user.until(world.is_calm, "never stuck")
    for run, age in ((old, days + 1), (young, days - 1), (waiting, days + 1), (failed, days + 1)):
        _age(world, run, age)
    stale = await world.store.heads.get(failed.key)
    await _expire_until(user, lambda: True)
    await user.pause(0.02)
    try:
        await failed.retry(stale)
    except Refused:
        gone = [old, failed]
    else:
        gone = [old]
    await _expire_until(user, lambda: not any(run.head() for run in gone), *gone)
    for run in gone:
        expect("idle is free", not _remains(world, run), "part of a removed run remains", _remains(world, run), run)
    waiting.mail(Signal, name="go")
    for run in (each for each in (young, waiting, failed) if each not in gone):
        expect("nothing lost", run.head(), "removed too soon", run)
        await run.completes()
        expect("nothing lost", {"head", JOURNAL, MAIL} <= set(_remains(world, run)), "removed in part", run)
