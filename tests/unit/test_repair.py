"""Forks and restarts."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

import headrace
from headrace.client.repair import RESTARTED_ALREADY, restart_all
from headrace.store.listing import Listing
from headrace.store.schema import JOURNAL, MAIL, RUNS, WORKERS, under
from headrace.testing import Kit, Stalled

app = headrace.App()
# What steps have done, as (name, run id, idempotency key), and the names of those that fail.
done = []
broken = set()


def step(name):
    def execute(value=None):
        current = headrace.current_step()
        done.append((name, current.run_id, current.idempotency_key))
        if name in broken:
            raise headrace.Fatal(f"{name} is broken")
        return f"{name} by {current.run_id}" if value is None else value

    return app.step(name=name)(execute)


check, reserve, release, charge, refund, ship = map(step, ["check", "reserve", "release", "charge", "refund", "ship"])


@pytest.fixture
def kit():
    done.clear()
    broken.clear()
    broken.add("charge")
    with Kit(app) as made:
        yield made


def fail(kit, workflow, input=None, **options):
    """The run `old` once it has failed, with its steps mended since."""
    run = kit.client.start(workflow, input, run_id="old", **options)
    with pytest.raises(headrace.RunFailed):
        run.result()
    broken.clear()
    return run


def steps_of(run):
    return [name for name, run_id, _ in done if run_id == run.id]


def documents_of(kit, run):
    server, key = kit._world.server, f"default/{run.id}"
    return server.find(RUNS, {"_id": key}) + server.find(JOURNAL, {"_id": under(key)})


@app.workflow(tags=lambda name: {"customer": name})
async def order(ctx, customer: str):
    return [await ctx.step(each) for each in (reserve, charge, ship)]


def test_a_fork_reuses_what_came_before_and_executes_the_rest_with_new_keys(kit):
    old = fail(kit, order, "amy", tags={"region": "eu"})
    before = documents_of(kit, old)
    new = old.fork("charge#1", run_id="new")
    assert new.result() == ["reserve by old", "charge by new", "ship by new"]
    assert steps_of(new) == ["charge", "ship"]
    assert len({key for _, _, key in done}) == len(done) == 4
    assert documents_of(kit, old) == before
    described = new.describe()
    assert (described.origin_id, described.origin_step, old.describe().rerun_ids) == ("old", "charge#1", ("new",))
    assert (described.input, described.tags) == ("amy", {"customer": "amy", "region": "eu"})
    spans = [(span.name, span.reused, span.forkable) for span in new.timeline()]
    assert spans == [("reserve", True, True), ("old", False, False), ("charge", False, True), ("ship", False, True)]
    assert not kit._world.server.find(MAIL, {})


def test_repeating_starts_nothing_more_unless_the_request_differs(kit):
    old = fail(kit, order, "amy")
    runs = [old.fork("charge#1"), old.fork("charge"), old.restart(), old.restart(input="amy")]
    runs += [old.fork("reserve#1"), old.restart(input="bob"), old.restart(run_id="again"), old.restart(run_id="again")]
    ids = [run.id for run in runs]
    assert [ids.index(each) for each in ids] == [0, 0, 2, 2, 4, 5, 6, 6]
    assert old.describe().rerun_ids == tuple(dict.fromkeys(ids))
    assert steps_of(runs[2]) == ["reserve", "charge", "ship"]
    assert (runs[5].describe().input, runs[5].describe().tags) == ("bob", {"customer": "bob"})


def test_bad_requests_name_the_cause_and_change_nothing(kit):
    old = fail(kit, order, "amy")
    with pytest.raises(headrace.BadInput, match="no step ship#1 to fork from; it has: reserve#1, charge#1"):
        old.fork("ship#1")
    with pytest.raises(headrace.BadInput, match="must name a call"):
        old.fork(charge)
    for request in (lambda: old.fork("charge#1", run_id="old"), lambda: old.restart(run_id="old")):
        with pytest.raises(headrace.Refused, match="taken by another run"):
            request()
    with pytest.raises(headrace.Refused, match="has no run nothing"):
        kit.client.run("nothing").restart()
    assert (len(kit._world.server.find(RUNS, {})), kit._world.server.find(MAIL, {})) == (1, [])


def test_an_older_worker_stops_forks_and_restarts(kit):
    old = fail(kit, order, "amy")
    kit._world.call(kit._connection.store.database.insert(WORKERS, [{"_id": "older", "expires": 2**60}]))
    for request in (lambda: old.fork("charge#1"), old.restart):
        with pytest.raises(headrace.Refused, match="earlier release is alive"):
            request()


@app.workflow
async def saga(ctx, style: str):
    await ctx.step(check)
    if style in ("after", "both"):
        await ctx.step(reserve)
        ctx.compensate(release)
    elif style == "before":
        ctx.compensate(release)
        await ctx.step(reserve)
    elif style == "parallel":
        await ctx.all(ctx.step(reserve), ctx.step(ship))
        ctx.compensate(release)
    elif style == "together":
        await ctx.step(reserve)
        await ctx.step(ship)
        ctx.compensate(release)
        ctx.compensate(refund)
    elif style == "loop":
        await ctx.map(reserve, "ab", concurrency=1)
        ctx.compensate(release)
    try:
        return await ctx.step(charge)
    finally:
        if style in ("by hand", "both"):
            await ctx.step(release)
        elif style == "half by hand":
            await ctx.step(release)
            await ctx.step(charge)


@pytest.mark.parametrize(
    ("style", "allowed"),
    [
        ("after", ["check#1", "reserve#1"]),
        ("before", ["check#1"]),
        ("parallel", ["check#1", "reserve#1"]),
        ("together", ["check#1", "reserve#1"]),
        ("loop", ["check#1", "reserve#1"]),
        ("by hand", ["check#1"]),
        ("half by hand", ["check#1"]),
        ("both", ["check#1"]),
    ],
)
def test_no_fork_reuses_what_has_been_undone(kit, style, allowed):
    old, forked = fail(kit, saga, style), []
    for call in [span.call for span in old.timeline() if span.forkable]:
        try:
            assert old.fork(call).result().startswith("charge by old-fork")
            forked.append(call)
        except headrace.Refused as refusal:
            assert "may have undone. Restart it" in str(refusal)
    assert forked == allowed
    assert old.restart().result().startswith("charge by old-restart")


@app.workflow
async def cancellable(ctx, tidy: bool):
    await ctx.step(reserve)
    await ctx.step(ship)
    try:
        await ctx.wait_for_signal("go")
    finally:
        if tidy:
            await ctx.step(release)


def test_a_cancelled_run_is_forked_unless_it_has_cleaned_up(kit):
    plain, tidy = (kit.client.start(cancellable, each) for each in (False, True))
    for run in (plain, tidy):
        run.cancel()
    assert plain.fork("ship#1").describe().awaits_signals == ("go",)
    with pytest.raises(headrace.Refused, match="the clean-up may have undone"):
        tidy.fork("ship#1")
    with pytest.raises(headrace.BadInput, match="no step release#1"):
        tidy.fork("release#1")


@app.workflow
async def late_saga(ctx):
    await ctx.step(reserve)
    await ctx.step(charge)
    ctx.compensate(release)
    ctx.compensate(refund)
    await ctx.step(ship)


def test_no_fork_reuses_what_another_fork_has_undone(kit):
    old = fail(kit, late_saga)
    broken.add("ship")
    first = old.fork("charge#1", run_id="first")
    assert steps_of(first) == ["charge", "ship", "refund", "release"]
    assert old.fork("charge#1", run_id="first").id == "first"
    with pytest.raises(headrace.Refused, match="refund#1 in run first"):
        old.fork("charge#1", run_id="second")


@app.workflow
async def helper(ctx, seconds):
    await ctx.sleep(seconds)
    return await ctx.step(check)


@app.workflow
async def listener(ctx):
    await ctx.wait_for_signal("stop")


@app.workflow
async def busy(ctx):
    ctx.set_phase("busy")
    drawn = [ctx.now().isoformat(), ctx.random(), str(ctx.uuid())]
    await ctx.step(reserve, drawn)
    drawn += [await ctx.child(helper, 0, detached=True), await ctx.child(helper, 1)]
    drawn.append(await ctx.wait_for_signal("approve"))
    await ctx.signal("listener", "news")
    await ctx.race(ctx.child(helper, 3600), ctx.sleep(60))
    ctx.set_state(drawn)
    await ctx.step(charge)
    return drawn, ctx.now().isoformat(), str(ctx.uuid())


def test_a_fork_repeats_no_effect_and_sees_what_its_origin_saw(kit):
    hearing = kit.client.start(listener, run_id="listener")
    old = fail(kit, busy, signal=("approve", "yes"))
    began, runs = kit.now, len(kit._world.server.find(RUNS, {}))
    new = old.fork("charge#1")
    drawn, now, uuid = new.result()
    assert (drawn, new.state(), new.describe().phase) == (old.state(), old.state(), "busy")
    assert now == began.isoformat() == kit.now.isoformat()
    assert (len(kit._world.server.find(RUNS, {})), len(hearing.timeline())) == (runs + 1, 1)
    again = new.fork("charge#1").result()
    assert again[0] == drawn and again[2] != uuid
    early = new.fork("@child helper#2")
    assert early.result()[0][:4] == drawn[:4]
    assert not kit.dead_letters


@app.workflow
async def parallel(ctx):
    await ctx.signal(ctx.run_id, "reminder", delay=7200)
    slow, limit = ctx.child(helper, 3600), ctx.sleep(10_000)
    _, values = await ctx.race(ctx.all(ctx.step(reserve), ctx.step(charge), slow), limit)
    await ctx.wait_for_signal("reminder")
    return values


def test_what_was_still_open_at_the_fork_begins_anew(kit):
    old = fail(kit, parallel)
    kit.skip(timedelta(days=1))
    began, new = kit.now, old.fork("charge#1", run_id="new")
    reserved, charged, helped = new.result()
    [child] = (span.child_id for span in new.timeline() if span.child_id)
    assert (reserved, charged, helped) == ("reserve by old", "charge by new", f"check by {child}")
    assert kit.client.run(child).describe().parent_id == "new"
    assert timedelta(hours=2) <= kit.now - began < timedelta(hours=2, minutes=1)


@app.workflow(lock=headrace.Lock("whole", on_conflict="queue"))
async def locking(ctx):
    async with ctx.lock("left", on_conflict="replace"):
        await ctx.step(reserve)
    async with ctx.lock("inside"):
        await ctx.step(check)
        return await ctx.step(charge)


@app.workflow
async def holding(ctx, key):
    async with ctx.lock(key):
        await ctx.wait_for_signal("go")


@pytest.mark.parametrize("key", ["whole", "inside"])
def test_a_fork_takes_the_locks_that_it_is_inside_and_no_others(kit, key):
    old = kit.client.start(locking, run_id="old")
    old.retry()
    bystander, holder = (kit.client.start(holding, each) for each in ("left", key))
    new = old.fork("charge#1")
    assert (steps_of(new), new.describe().waiting_for) == ([], f"lock {key}")
    holder.signal("go")
    assert (steps_of(new), new.describe().status) == (["charge"], "FAILED")
    broken.clear()
    assert new.fork("charge#1", run_id="newer").result() == "charge by newer"
    new.retry()
    assert new.result() == f"charge by {new.id}"
    assert [lock.key for lock in kit.client.locks.list()] == ["left"]
    assert bystander.describe().status == "WAITING"


@app.workflow(lock=headrace.Lock("whole", on_conflict="queue"))
async def nesting(ctx):
    await ctx.wait_for_signal("go")
    async with ctx.lock("inside"):
        pass


@pytest.mark.parametrize("again", [lambda run: run.fork("charge#1"), lambda run: run.retry() or run])
def test_nested_locks_are_taken_again_in_their_order(kit, again):
    old, other = fail(kit, locking), kit.client.start(nesting)
    new = again(old)
    kit.skip(5)
    other.signal("go")
    assert new.result(60) == f"charge by {new.id}"


@app.workflow
async def report(ctx, failed: headrace.FailedRun):
    await ctx.step(check, failed.run_id)


@app.workflow(on_failure=report)
async def reported(ctx):
    await ctx.step(charge)


def test_the_failure_of_a_fork_is_reported_though_its_origins_was(kit):
    old = kit.client.start(reported)
    old.retry()
    old.fork("charge#1")
    assert sorted(name for name, _, _ in done) == ["charge"] * 3 + ["check"] * 3


@app.workflow
async def rounds(ctx, left: int):
    value = await ctx.step(reserve, f"round {left} of {ctx.run_id}")
    if left:
        ctx.continue_as_new(left - 1)
    return [value, await ctx.step(charge)]


def test_a_fork_is_of_the_latest_continuation_and_a_restart_of_the_first(kit):
    old = fail(kit, rounds, 2)
    old.retry()
    assert old.fork("charge#1", run_id="new").result() == ["round 0 of old", "charge by new"]
    assert steps_of(old.restart()) == ["reserve"] * 3 + ["charge"]


@app.entity
class Counter(headrace.Entity):
    count: int = 0

    @headrace.update
    async def add(self, ctx):
        self.count += await ctx.step(reserve, 1)


def test_an_entity_is_restarted_and_not_forked(kit):
    counter = kit.client.start(Counter, {"count": 5})
    counter.update("add")
    with pytest.raises(headrace.Refused, match="entity"):
        counter.fork("reserve#1")
    assert (counter.restart().state(), counter.state()) == ({"count": 5}, {"count": 6})


def new_code(workflow, version=2):
    changed = headrace.App()
    changed.workflow(name="order", version=version)(workflow)
    return changed


def test_a_fork_runs_on_the_newest_version_and_takes_patches_from_its_step_on(kit):
    async def patched(ctx, customer):
        early = ctx.patched("early")
        await ctx.step(reserve)
        return [early, ctx.patched("fix") and await ctx.step(check), await ctx.wait_for_signal("go")]

    old = fail(kit, order, "amy")
    kit.deploy(new_code(patched))
    new = old.fork("charge#1", run_id="new")
    new.signal("go", 1)
    assert (new.result(), new.describe().version) == ([False, "check by new", 1], 2)


def test_a_fork_whose_code_does_not_fit_is_parked_and_executes_nothing(kit):
    async def reordered(ctx, customer):
        return [await ctx.step(each) for each in (check, reserve, charge)]

    old = fail(kit, order, "amy")
    kit.deploy(new_code(reordered))
    new = old.fork("charge#1")
    with pytest.raises(Stalled, match=r"journal has reserve#1 next.*fork from an earlier step or restart"):
        new.result()
    assert steps_of(new) == []
    assert new.fork("reserve#1", run_id="newer").result()[0] == "check by newer"
    new.cancel()
    assert new.describe().status == "CANCELLED"


@app.workflow
async def large(ctx):
    sizes = [len(await ctx.step(reserve, "x" * 800_000)) for _ in range(6)]
    await ctx.step(charge)
    return sum(sizes)


def test_a_large_fork_is_held_like_any_start_and_outlives_its_origin():
    broken.add("charge")
    with Kit(app, throttle={"soft": "1/min"}, check_replays=False) as kit:
        old = fail(kit, large)
        new = old.fork("charge#1")
        assert new.describe().status == "NOT_STARTED"
        with pytest.raises(headrace.Refused, match="has not begun"):
            new.fork("charge#1")
        pages = kit._world.server.find(MAIL, {})
        assert len(pages) > 2 and not any("expires" in page for page in pages)
        old.delete()
        assert (old.describe().status, new.describe().status) == ("UNKNOWN", "NOT_STARTED")
        assert (new.result(), steps_of(new)) == (4_800_000, ["charge"])


def test_a_fork_whose_copy_is_gone_fails_and_executes_nothing():
    broken.add("charge")
    with Kit(app, throttle={"soft": "1/min"}) as kit:
        new = fail(kit, order, "amy").fork("charge#1", run_id="lost")
        kit._world.server.delete(MAIL, [{"_id": under("default/lost")}])
        with pytest.raises(headrace.RunFailed, match="fork its origin again"):
            new.result()
        with pytest.raises(headrace.Refused, match="fork its origin again"):
            new.retry()
        assert steps_of(new) == []


@app.workflow
async def forgiving(ctx):
    with suppress(headrace.RunFailed):
        await ctx.child(order, "amy", run_id="child")
    await ctx.step(check, str(await ctx.step(asyncio.sleep, 100)))


def test_an_open_run_is_forked_from_the_step_that_it_is_executing(kit):
    old = kit.client.start(forgiving, run_id="old")
    kit.skip(5)
    new = old.fork("sleep#1")
    new.result()
    assert (steps_of(new), steps_of(old), steps_of(kit.client.run("child"))) == (
        ["check"],
        ["check"],
        ["reserve", "charge"],
    )


def test_restarting_many_reads_their_inputs_and_is_safe_to_repeat(kit):
    kit.client.start(forgiving, run_id="parent").result()
    runs = [kit.client.start(helper, "x" * size) for size in (1, 100_000)]
    keys = [f"default/{run_id}" for run_id in ("child", *(run.id for run in runs))]

    async def restart():
        return await restart_all(kit._connection, await Listing(kit._connection.store.database).heads(keys))

    assert kit._world.call(restart()) == {keys[0]: "it is an awaited child; restart its parent, parent"}
    assert [kit._world.call(restart())[key] for key in keys[1:]] == [RESTARTED_ALREADY] * 2
    for run in runs:
        [rerun] = run.describe().rerun_ids
        assert kit.client.run(rerun).describe().input == run.describe().input
        kit.client.run(rerun).delete()
    assert [kit._world.call(restart())[key] for key in keys[1:]] == [RESTARTED_ALREADY] * 2


def test_the_async_client_forks_and_restarts(kit):
    async def main():
        old = kit.async_client.run(fail(kit, order, "amy").id)
        return [(await (await rerun).result())[0] for rerun in (old.fork("charge#1"), old.restart(run_id="again"))]

    assert asyncio.run(main()) == ["reserve by old", "reserve by again"]
