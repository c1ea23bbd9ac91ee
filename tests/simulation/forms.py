"""A form has one link and one answer, and the answer that was accepted is the one that its run goes on with."""

import asyncio

import headrace
from headrace.client.flows import AsyncFlows
from headrace.client.forms import AsyncForms
from headrace.store.forms import Forms
from tests.simulation.hooks import _Sender
from tests.simulation.violations import expect

_TIMEOUT_SECONDS = 3
_FORM = {"title": "?", "fields": {"n": {"type": "integer"}}}
_STEPS = [
    {"id": "patient", "form": _FORM},
    {"id": "hasty", "form": _FORM | {"timeout": _TIMEOUT_SECONDS}, "continue_on_error": True},
]


async def _accepted(client, form, numbers):
    async def answer(number):
        try:
            await client.answer(form.url, {"n": number})
        except headrace.HookNotFound:
            return None
        return {"n": number}

    return list(filter(None, await asyncio.gather(*map(answer, numbers))))


async def forms(user):
    world, connection = user.world, _Sender(user)
    await user.until(lambda: world.server.count("offers", {}), "never stuck", "no worker has started")
    flow = {"name": "asking", "steps": _STEPS, "result": ["${{ steps.patient }}", "${{ steps.hasty }}"]}
    await AsyncFlows(connection).publish(flow, workspace=user.name)
    run, client, expected = user.start("asking"), AsyncForms(connection), []

    def is_asked():
        return world.server.count("mail", {"run": run.key, "form_in": {"$exists": True}}) or "ended" in run.head()

    for wait_seconds in (0, _TIMEOUT_SECONDS - 0.05):
        await user.until(is_asked, "nothing lost", "no form was opened", run)
        listed = await client.list(run_id=run.run_id, workspace=user.name)
        expect("recorded once", len(listed) <= 1, "one step has two forms", run)
        await asyncio.sleep(wait_seconds * user.chance.uniform(0.9, 1))
        accepted = await _accepted(client, listed[0], (1, 2, 3)) if listed else []
        expect("recorded once", len(accepted) <= 1, "a form took two answers", run)
        expected.append(accepted[0] if accepted else None)
    expect("nothing lost", await run.completes() == expected, "the run has other answers than were accepted", run)
    expect(
        "idle is free", not world.server.count("mail", {"run": run.key, "form_in": {"$exists": True}}), "form left", run
    )


def with_every_answer_accepted(monkeypatch):
    settle = Forms._settle

    async def carelessly(*arguments):
        return await settle(*arguments) or True

    monkeypatch.setattr(Forms, "_settle", carelessly)
