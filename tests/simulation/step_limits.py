"""A limit on steps is never passed, and every step that waits for one gets its turn."""

import headrace
from headrace import Limit
from headrace.engine.rules import step_limits as rules
from headrace.fleet.runs.limits.queues import Queues
from headrace.model.messages import Cancel
from headrace.store.step_limits import StepLimits
from tests.simulation.app import app, executing, pause
from tests.simulation.violations import expect

RATE, PLACES = 3, 2


@app.step(limit=Limit("rate", rate=f"{RATE}/s"), retry=headrace.Retry(delay=0.1))
async def rated(refused: bool):
    world = headrace.current_step().resources.world
    with executing("rated"):
        recent = [each for each in world.ledger.starts if each.label == "rated" and each.at > world.loop.time() - 1]
        with world.checking():
            expect("bounded", len(recent) <= RATE, "the rate was passed", recent)
        await pause(0.2)
    if refused and headrace.current_step().attempt == 1:
        raise headrace.RetryAfter(1)


@app.step(limit=Limit("places", concurrency=PLACES))
async def placed():
    world = headrace.current_step().resources.world
    with executing("placed"):
        beside = [each for each in world.ledger._executing if each.label == "placed" and not each.is_orphan]
        with world.checking():
            expect("bounded", len(beside) <= PLACES, "the concurrency was passed", beside)
        await pause(1.5)


@app.workflow
async def rate_limited(ctx, number):
    await ctx.all(ctx.step(rated, number == 2), ctx.step(rated, False))


@app.workflow
async def place_limited(ctx, number):
    await ctx.race(ctx.step(placed), ctx.sleep(1 if number == 3 else 3600))
    await ctx.step(placed)


async def _limited(user, workflow):
    neighbour, runs = user.neighbour(), []
    for number in range(9):
        runs.append((user if number % 3 else neighbour).start(workflow, number))
        await user.pause(0.3)
    await user.pause(2)
    runs[-1].mail(Cancel)
    for run in runs[:-1]:
        await run.completes()
    await runs[-1].ends()
    server = user.world.server
    await user.until(lambda: not server.count("step_tickets", {"division": {"$gt": ""}}), "idle is free", "tickets")


async def rates(user):
    await _limited(user, "rate_limited")


async def places(user):
    await _limited(user, "place_limited")


def with_starts_forgotten_early(monkeypatch):
    monkeypatch.setattr(rules, "period_ms", lambda terms: 700)


def with_the_last_write_winning(monkeypatch):
    replace = StepLimits.replace

    async def blindly(self, changes):
        stored = await self.read([new.id for _, new in changes])
        return await replace(self, [(stored.get(new.id, {}).get("version", ""), new) for _, new in changes])

    monkeypatch.setattr(StepLimits, "replace", blindly)


def with_places_of_the_dead_kept(monkeypatch):
    monkeypatch.setattr(rules, "drop_dead", lambda *_: [])


def with_nobody_woken(monkeypatch):
    async def nothing(*_):
        pass

    monkeypatch.setattr(Queues, "_wake", nothing)
