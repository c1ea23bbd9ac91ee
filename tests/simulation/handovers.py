"""Runs that stay in memory through short waits, and pass results and locks to each other there."""

import headrace
from headrace.model.durations import Rate
from headrace.model.messages import Cancel, Signal, Update
from headrace.model.meters import hard_meter
from headrace.model.runs import Stamps
from tests.simulation.app import app, chain, work
from tests.simulation.faults import Faults
from tests.simulation.violations import expect

NAP_SECONDS = 0.8


@app.workflow
async def napper(ctx):
    await ctx.step(work, "before")
    await ctx.sleep(NAP_SECONDS)
    return await ctx.step(work, "after", await ctx.child(chain, 1))


@app.workflow(lock=headrace.Lock(lambda key: key, on_conflict="queue"))
async def brief(ctx, key):
    for _ in range(2):
        await ctx.step(work, f"inside {key}")


async def naps(user):
    """There are more of them than slots, so some wait for one when they wake."""
    runs = [user.start("napper") for _ in range(user.world.settings.max_in_flight + 1)]
    for run in runs:
        await run.completes()
        expect("in order", run.first_step_at("after") - run.first_step_at() >= NAP_SECONDS - 0.01, "woke early", run)
        expect("recorded once", len(run.children()) == 1, run)


async def long_queue(user):
    runs = []
    for _ in range(7):
        runs.append(user.start("brief", user.name))
        await user.pause(0.03)
    (cancelled := runs.pop(user.chance.randrange(7))).mail(Cancel)
    await cancelled.ends()
    for run in runs:
        await run.completes()
    user.world.ledger.no_more_inside_than(1, user.name)


async def free_locks(user):
    """Each comes about when the one before it leaves, so it may find the lock free or held."""
    runs = []
    for _ in range(4):
        runs.append(user.start("brief", user.name))
        await user.pause(0.2)
    for run in runs:
        await run.completes()
    user.world.ledger.no_more_inside_than(1, user.name)


async def busy_entity(user):
    """Its updates find it in memory, or just being let go."""
    run = user.start("Tally")
    for count in range(1, 9):
        expect("recorded once", await run.answer(run.mail(Update, name="add", payload=count)) == count, run)
        await user.pause(0.3 if count % 4 else 1.3)
    run.mail(Signal, name="close")
    await run.completes()


@app.workflow
async def last_word(ctx):
    return await ctx.wait_for_signal("go")


async def last_signal(user):
    """It comes together with the start, and nothing follows that would have the inbox read."""
    for _ in range(3):
        run = user.start("last_word")
        run.mail(Signal, name="go", payload=1)
        await run.completes()


async def leased_tokens(user):
    """Workers lease tokens for a few starts, and then the rest of the limit is drawn at once."""
    world, limit, runs = user.world, Rate(10_000, 3600), []
    is_calm = world.faults == Faults()
    await user.limit(soft="unlimited", hard=str(limit))
    for _ in range(5):
        runs.append(run := user.start("chain", 1))
        await user.until(run.head, "nothing lost", run)
    meters, meter = world.store.meters, hard_meter(user.name, limit, world.store.now())
    rest = (await meters.take({meter: limit.count}, await meters.look([meter]), Stamps(user.name)))[meter]
    runs += [user.start("chain", 1) for _ in range(2)]
    spent = rest + [await run.ends() for run in runs].count("COMPLETED")
    expect("fair", spent <= limit.count, "overspent", spent)
    expect("fair", spent == limit.count or not is_calm, "refused while tokens lay unused", spent)


async def killed_in_a_nap(user):
    """It needs a world with no other faults, so no seed draws it."""
    world, run = user.world, user.start("napper")
    await user.until(lambda: any(lane.capacity.staying for each in world.replicas for lane in each.lanes), "stays", run)
    (owner,) = (each for each in world.replicas if each.executor.lease.owner == run.head()["owner"])
    world.lose(owner)
    owner.end()
    await run.completes()
    attempts = [(old["attempt"], new["attempt"], new["status"]) for old, new in world.heads.history(run.key)]
    expect("bounded", (2, 1, "RUNNING") in attempts, "charged for a wait", attempts)
