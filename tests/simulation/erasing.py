"""What has been deleted or erased stays gone, whatever is delivered again and whoever wakes up late."""

import asyncio

from headrace.client.connection import Connection
from headrace.client.deletion import delete_run
from headrace.client.workspaces import AsyncWorkspaces
from headrace.model.controls import erasure_id
from headrace.model.messages import Signal
from headrace.model.records import Outgoing
from headrace.model.topics import CONTROL, MAIN
from headrace.testing.memory_broker import MemoryBroker
from headrace.testing.memory_database import MemoryDatabase
from tests.simulation.app import app, work
from tests.simulation.violations import Lazy, expect

PERSONAL = "personal data"


@app.workflow
async def with_a_child(ctx, text):
    await ctx.step(work, "link")
    return [await ctx.child(small_child, text), await ctx.wait_for_signal("go")]


@app.workflow
async def small_child(ctx, text):
    await ctx.step(work, "link")
    return text


@app.workflow
async def endless(ctx, text):
    async with ctx.lock("door"):
        while True:
            await ctx.step(work, "busy", None, 0.5)
            await ctx.child(small_child, text)


def _connection(world):
    return Connection(world.settings, MemoryDatabase(world.server), MemoryBroker(world.cluster))


def _documents(world, text):
    everything = (each for collection in world.server.collections.values() for each in collection.documents.values())
    return [each for each in everything if text in repr(each)]


async def _deliver_again(user):
    cluster = user.world.cluster
    for each in [each for lane in (MAIN, CONTROL) for each in cluster.records(lane)]:
        if f'"{user.name}"'.encode() in each.value:
            cluster.append(Outgoing(each.lane, each.key, each.value, None, each.timestamp_ms))
    await user.until(user.world.is_calm, "never stuck")


async def deletions(user):
    world, text = user.world, f"{PERSONAL} of {user.name}"
    world.checkers.erased.add(user.name)
    run = user.start("with_a_child", text)
    run.mail(Signal, name="go", payload=text)
    await run.completes()
    await user.until(lambda: all("ended" in each.head() for each in run.children()), "never stuck", run)
    expect("erased", await delete_run(_connection(world), user.name, run.run_id) == 2, run)
    await _deliver_again(user)
    await user.until(lambda: not _documents(world, text), "erased", Lazy(lambda: _documents(world, text)))
    expect("erased", not run.dead_letters(), "its mail was kept as a dead letter", run)


async def erasures(user):
    world = user.world
    world.checkers.erased.add(user.name)
    runs = [user.start("endless", PERSONAL) for _ in range(2)]
    runs[0].mail(Signal, name="unread", payload=PERSONAL)
    await user.pause(2)
    workspaces = AsyncWorkspaces(_connection(world))
    await workspaces.erase(user.name, wait=user.chance.random() < 0.5)

    def remains():
        return [each for each in _documents(world, f"{user.name}/") if each["_id"] != erasure_id(user.name)]

    [tombstone] = world.server.find("controls", {"_id": erasure_id(user.name)})
    await user.until(
        lambda: world.server.count("controls", {"_id": tombstone["_id"], "erased_at": {"$gt": 0}}), "erased"
    )
    await _deliver_again(user)
    await user.until(lambda: not remains(), "erased", "it came back while closed", Lazy(remains))
    await workspaces.reopen(user.name)
    steps = len([each for run in runs for each in run.labels()])
    await asyncio.sleep(0.3)
    await _deliver_again(user)
    expect("erased", not remains(), "it came back after reopening", remains())
    expect("erased", len([each for run in runs for each in run.labels()]) == steps, "a step ran after the erasure")
    await user.start("chain", 1).completes("nothing lost")
