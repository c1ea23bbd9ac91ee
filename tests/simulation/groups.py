"""Each start of a debounce or a batch ends in one run or is withdrawn, and its signals follow it."""

from itertools import chain

import msgspec

from headrace import Batch, Debounce
from headrace.fleet.effects.merges import Merger
from headrace.fleet.effects.unattended import UnattendedMail
from headrace.model.messages import Cancel, Signal
from tests.simulation.app import app, work
from tests.simulation.users import Run
from tests.simulation.violations import expect


@app.workflow(batch=Batch(max_size=3, max_wait=1))
async def batched(ctx, values: list[int]):
    await ctx.step(work, "batch")
    return [values, await ctx.wait_for_signal("note") if 0 in values else None]


@app.workflow(debounce=Debounce(lambda edit: edit[0], period=1, max_wait=3))
async def debounced(ctx, edit: tuple[str, int]):
    return edit


async def _taker(user, start):
    await start.ends()
    return Run(user, into) if (into := start.head().get("merged_into")) else None


async def batches(user):
    starts = []
    for value in range(8):
        starts.append(user.start("batched", value))
        if value % 4 == 3:
            await user.pause(1.5)
    starts[0].mail(Signal, name="note", payload="followed")
    starts[-1].mail(Cancel)
    wrong = user.start("batched", "text")
    kept = []
    for value, start in enumerate(starts):
        if run := await _taker(user, start):
            values, note = await run.completes()
            expect("nothing lost", value in values and len(values) <= 3, "a start is not in its batch", start)
            expect("nothing lost", value or note == "followed", "a signal did not follow its start", start)
            kept.append(value)
    expect("nothing lost", kept[:7] == list(range(7)), "a start was not merged", kept)
    inputs = [msgspec.json.decode(run.head()["input"]) for run in user.runs(merged={"$gt": 0})]
    expect("recorded once", sorted(chain(*inputs)) == kept, "batches and starts differ", inputs)
    expect("bounded", await wrong.ends() == "INVALID_INPUT", wrong)


async def bursts(user):
    starts = {}
    for value in range(8):
        edit = ("ab"[value % 2], value)
        starts[edit] = user.start("debounced", edit)
        await user.pause(0.6)
    takers = {edit: await _taker(user, start) for edit, start in starts.items()}
    for edit, run in takers.items():
        burst = [each for each, its in takers.items() if its.run_id == run.run_id]
        latest = max(burst, key=lambda each: starts[each].head()["order"])
        expect("in order", tuple(await run.completes()) == latest and latest[0] == edit[0], "not the latest", run)
    runs = {run.run_id for run in user.runs(merged={"$gt": 0})}
    expect("recorded once", runs == {run.run_id for run in takers.values()}, "runs and bursts differ", runs)


def with_closings_abandoned(monkeypatch):
    async def nothing(_):
        pass

    monkeypatch.setattr(Merger, "finish_abandoned", nothing)


def with_every_listed_start_taken(monkeypatch):
    merge = Merger._merge

    async def unchecked(self, work, new):
        return list(work), (await merge(self, work, new))[1]

    monkeypatch.setattr(Merger, "_merge", unchecked)


def with_signals_left_at_their_starts(monkeypatch):
    async def nothing(*_):
        pass

    monkeypatch.setattr(UnattendedMail, "_pass_on", nothing)
