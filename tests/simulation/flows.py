"""A flow's run stays on the version that admitted it, and on the values that its expressions first gave."""

import asyncio

from headrace.client.connection import Connection
from headrace.client.flows import AsyncFlows
from headrace.fleet.runtime.flows import FlowDirectory
from headrace.testing.memory_broker import MemoryBroker
from headrace.testing.memory_database import MemoryDatabase
from tests.simulation.app import app, effect
from tests.simulation.violations import expect


@app.step(offer=True)
async def noted(value: int) -> int:
    await effect(f"value {value}")
    return value


def _outer(version):
    call = {"call": {"step": "noted", "input": f"${{{{ item + {version}00 }}}}"}}
    steps = [
        {"id": "each", "for_each": {"items": "${{ input.map(n, n * 2) }}", "concurrency": 2, "steps": [call]}},
        {
            "id": "both",
            "parallel": {"nap": [{"sleep": 2}], "sub": [{"flow": {"name": "sub-flow", "input": "${{ steps.each }}"}}]},
        },
    ]
    return {
        "name": "main-flow",
        "lock": {"on_conflict": "queue"},
        "steps": steps,
        "result": [version, "${{ steps.both.sub }}"],
    }


async def flows(user):
    world, runs = user.world, []
    await user.until(lambda: world.server.count("offers", {}), "never stuck", "no worker has started")
    client = AsyncFlows(Connection(world.settings, MemoryDatabase(world.server), MemoryBroker(world.cluster)))
    await client.publish({"name": "sub-flow", "steps": [], "result": "${{ sum(input) }}"}, workspace=user.name)
    for version in (1, 2):
        await client.publish(_outer(version), workspace=user.name)
        runs.append(run := user.start("main-flow", [1, 2]))
        await user.until(run.head, "nothing lost", run.run_id)
        await asyncio.sleep(0.3)
    for least, run in enumerate(runs, 1):
        version = run.head().get("flow")
        expect("in order", version == least, "it was admitted on a version that was not in force", run)
        expect("in order", await run.completes() == [version, 200 * version + 6], "it changed its version", run)


def with_publishes_unnoticed(monkeypatch):
    monkeypatch.setattr(FlowDirectory, "_is_stale", lambda _: False)
