"""A token works the moment that anyone has it, and each callback that was accepted is read once, in order."""

from contextlib import suppress

import headrace
from headrace.client.connection import Connection
from headrace.client.hooks import AsyncHooks
from headrace.model.hooks import digest_of
from headrace.store import journal
from headrace.store.hooks import Hooks
from headrace.testing.memory_broker import MemoryBroker
from headrace.testing.memory_database import MemoryDatabase
from tests.simulation.app import app, effect, work
from tests.simulation.violations import expect


@app.step
async def give_out(token):
    world = headrace.current_step().resources.world
    with world.checking():
        expect("never stuck", world.server.count("mail", {"hook": digest_of(token)}), "a step had an unknown token")
    await effect(f"token {token}")


@app.workflow
async def called_back(ctx, earlier):
    hook, read = ctx.hook(type=int), []
    await ctx.step(give_out, hook.token)
    while len(read) < 2:
        with suppress(TimeoutError):
            read.append((await ctx.race(hook.wait(timeout=1), ctx.wait_for_signal("never")))[1])
            await ctx.step(work, "read")
    return [*earlier, *read] if earlier else ctx.continue_as_new(read)


class _Sender(Connection):
    """It may die once its callback is stored, before it has told Kafka."""

    def __init__(self, user):
        super().__init__(user.world.settings, MemoryDatabase(user.world.server), MemoryBroker(user.world.cluster))
        self._chance = user.chance

    async def send(self, records):
        if self._chance.random() < 0.5:
            await super().send(records)


async def _is_accepted(hooks, token, payload, id):
    try:
        await hooks.send(token, payload, id=id)
    except headrace.HookNotFound:
        return False
    return True


async def callbacks(user):
    run, hooks = user.start("called_back", []), AsyncHooks(_Sender(user))

    def tokens():
        return list(dict.fromkeys(label[6:] for label in run.labels() if label.startswith("token ")))

    for generation in range(2):
        await user.until(lambda count=generation: len(tokens()) > count, "nothing lost", "no hook was opened", run)
        for payload, id in ((generation * 2, "first"), (-1, "first"), (generation * 2 + 1, "second")):
            expect("nothing lost", await _is_accepted(hooks, tokens()[generation], payload, id), "unknown token", run)
            await user.pause(0.7)
    expect("in order", await run.completes() == [0, 1, 2, 3], "callbacks were lost, repeated or mixed up", run)
    expect("recorded once", len(tokens()) == 2, "a replay made another token", run)
    for token in tokens():
        expect("never stuck", not await _is_accepted(hooks, token, 9, None), "an ended hook took a callback", run)
    left = user.world.server.count("mail", {"hook": digest_of(tokens()[0])})
    expect("idle is free", not left, "a hook outlived its generation", run)


def with_hooks_stored_late(monkeypatch):
    append = journal.Journal._append

    async def page_first(self, drafts):
        outcome = await append(self, drafts)
        if hooks := [hook for each in drafts for hook in each.hooks]:
            await self._database.insert("mail", hooks)
        return outcome

    monkeypatch.setattr(journal.Journal, "append", page_first)


def with_hooks_left_open(monkeypatch):
    async def nothing(*_):
        pass

    monkeypatch.setattr(Hooks, "close", nothing)
