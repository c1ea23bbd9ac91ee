"""Steps, logs, hooks and changes of code, as an existing application has them."""

import asyncio
import functools
import logging
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import bson
import pytest

import headrace
from headrace.client.runs import RunOperations
from headrace.model.notices import warn_once
from headrace.operations.replay_check import check_open_runs
from headrace.sdk.catalog import Catalog
from headrace.testing import Kit, Stalled

if TYPE_CHECKING:
    from sqlite3 import Connection

    from headrace import Context

ONCE = headrace.Retry(max_attempts=1)


@pytest.fixture
def app():
    warn_once.cache_clear()
    return headrace.App()


def failure_of(run):
    with pytest.raises(headrace.RunFailed) as failed:
        run.result()
    return failed.value


def shown(kit, run):
    return kit._world.call(RunOperations(kit._connection).show(run.id))


def check(kit, app):
    checked = kit._world.call(check_open_runs(kit._connection, Catalog(app), 10, None, None))
    return {each.run_id: (each.would, each.reason) for each in checked.misfits}


# Steps


def test_any_callable_is_a_step_and_takes_keywords(app):
    def loud(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            calls.append(function.__name__)
            return function(*args, **kwargs)

        return wrapper

    class Service:
        tries = 0

        def flaky(self, n: int) -> int:
            self.tries += 1
            if self.tries < 5:
                raise ConnectionError
            return n

        @app.step
        async def declared(self, n: int) -> int:
            return n + self.tries

        async def __call__(self, n):
            return -n

    @loud
    @app.step
    def scaled(n: int, *, by: int = 1, db: "Connection | None" = None) -> int:
        return n * by

    @loud
    @app.step
    async def waited(id: bson.ObjectId) -> str:
        return type(id).__name__

    calls, service = [], Service()
    app.step(retry=headrace.Retry(max_attempts=5))(service.flaky)

    @app.workflow
    async def flow(ctx: "Context") -> list:
        return [
            await ctx.step(scaled, 2, by="3"),
            await ctx.step(waited, "a" * 24),
            await ctx.step(service.flaky, n=4),
            await ctx.step(service.declared, 1),
            await ctx.step(service, 5),
            await ctx.step(functools.partial(scaled, by=10), 7),
            await ctx.step(lambda: service(8)),
            await ctx.map(abs, [-1, -2]),
        ]

    with Kit(app) as kit:
        assert kit.client.start(flow).result() == [6, "ObjectId", 4, 6, -5, 70, -8, [1, 2]]
    assert calls == ["scaled", "waited", "scaled"]


def test_options_are_one_calls_own_and_leave_its_key_alone(app):
    keys = []

    @app.step
    async def slow(seconds):
        keys.append(headrace.current_step().idempotency_key)
        await asyncio.sleep(seconds)

    @app.workflow
    async def flow(ctx):
        with pytest.raises(headrace.StepFailed, match="STEP_TIMEOUT"):
            await ctx.options(label="hurry", retry=ONCE, timeout=1).step(slow, 5)
        await ctx.step(slow, seconds=5)

    with Kit(app) as kit:
        (run := kit.client.start(flow)).result()
        spans = [(each.name, each.call, each.attempts) for each in shown(kit, run).timeline]
    assert spans == [("hurry", "slow#1", 1), ("slow", "slow#2", 1)] and len(set(keys)) == 2


def namesakes(order):
    app, steps = headrace.App(), {}
    for channel in ("email", "sms"):

        def notify(channel=channel):
            return channel

        notify.__module__, steps[channel] = channel, notify
        app.step(notify)

    @app.workflow
    async def flow(ctx):
        results = {channel: await ctx.step(steps[channel]) for channel in order}
        await ctx.wait_for_signal("go")
        return results

    return app, steps


def test_steps_of_one_name_are_warned_of_and_told_apart(app, caplog):
    old, steps = namesakes(["email", "sms"])
    with Kit(old) as kit:
        kit.replace(steps["sms"], lambda: "replaced")
        assert kit.client.start("flow", signal=("go", None)).result() == {"email": "email", "sms": "replaced"}
        run = kit.client.start("flow")
        kit.deploy(namesakes(["sms", "email"])[0])
        run.signal("go")
        with pytest.raises(Stalled, match=r"journal has email\..* but the code calls sms\."):
            run.result()
    (warning,) = (each.getMessage() for each in caplog.records if "both named" in each.getMessage())
    assert "email.namesakes" in warning and "sms.namesakes" in warning


def test_a_step_that_is_renamed_between_its_attempts_parks_the_run():
    def version(name):
        app = headrace.App()

        @app.step(name=name, retry=headrace.Retry(delay=60))
        def charge():
            attempts.append(name)
            raise ConnectionError

        @app.workflow
        async def flow(ctx):
            await ctx.step(charge)

        return app

    attempts = []
    with Kit(version("charge")) as kit:
        run = kit.client.start("flow")
        kit.deploy(version("pay"))
        kit.skip(120)
        assert "charge#1" in run.describe().waiting_for and attempts == ["charge"]


@pytest.mark.parametrize(("kind", "attempts"), [(ValueError, 3), (headrace.Fatal, 1)])
def test_an_error_in_a_task_group_is_named(app, kind, attempts):
    async def fails():
        raise kind("X marks it")

    @app.step
    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(fails())

    @app.workflow
    async def flow(ctx):
        await ctx.step(grouped)

    with Kit(app) as kit:
        assert f"{kind.__name__}: X marks it" in failure_of(run := kit.client.start(flow)).message
        assert shown(kit, run).timeline[0].attempts == attempts


def test_a_type_checker_sees_wrong_inputs_and_keywords(tmp_path):
    (tmp_path / "user.py").write_text("""
import headrace
app = headrace.App()
@app.step
def scale(n: int, *, by: int = 1) -> int: return n * by
@app.workflow
async def flow(ctx: headrace.Context, n: int) -> int:
    await ctx.step(scale, n, by="two")  # wrong
    await ctx.options(label="x").step(scale, "one")  # wrong
    return await ctx.options(timeout=5).step(scale, n, by=2)
@app.workflow
async def bare(ctx: headrace.Context) -> None: ...
async def main(client: headrace.Client, other: headrace.AsyncClient) -> int:
    client.start(flow, "one")  # wrong
    client.start(flow)  # wrong
    await other.start(flow, "one", run_id="a")  # wrong
    client.start(bare, run_id="a")
    client.start_many(flow, [1, 2])
    return client.start(flow, 1).result() + await other.run("a", workflow=flow).result()
""")
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"], capture_output=True
    ).stdout
    faulted = {int(line.split(b":")[1]) for line in output.splitlines() if b": error" in line}
    lines = (tmp_path / "user.py").read_text().splitlines()
    assert faulted == {number for number, line in enumerate(lines, 1) if "# wrong" in line}, output.decode()


# Errors and logs


def test_a_steps_last_failure_and_the_runs_are_each_logged_once_with_the_exception(app, caplog):
    @app.step
    def fails():
        raise ValueError("4242")

    @app.workflow
    async def flow(ctx):
        await ctx.step(fails)

    with Kit(app) as kit:
        failure_of(kit.client.start(flow, run_id="r"))
    errors = [each for each in caplog.records if each.levelno >= logging.ERROR]
    assert [(each.exc_info[0], each.run) for each in errors] == [(ValueError, "r"), (headrace.StepFailed, "r")]
    assert not any("4242" in each.getMessage() for each in caplog.records)


def test_workflow_code_logs_once_with_its_runs_ids(app, caplog):
    log = logging.getLogger("shop")

    @app.workflow
    async def flow(ctx, again: bool):
        try:
            log.warning("first", extra={"again": again})
            await ctx.wait_for_signal("go")
            log.warning("second")
            await ctx.step(log.warning, "in a step")
            await ctx.sleep(60)
        finally:
            log.warning("last")
        if again:
            ctx.continue_as_new(False)

    with Kit(app) as kit:
        run = kit.client.start(flow, True, run_id="r")
        for after in (10, 200):
            kit.signal("r", "go", after=after)
        run.result()
    logged = [(each.getMessage(), each.run) for each in caplog.records if each.name == "shop"]
    assert logged == [(text, "r") for text in ("first", "second", "in a step", "last")] * 2


def test_a_hook_is_around_every_attempt_and_cannot_hide_a_failure(app):
    seen = []

    @app.around_step
    def watch(step):
        try:
            yield
        except ValueError as error:
            seen.append((step.workflow, step.name, step.attempt, str(error)))
        else:
            seen.append(step.name)

    @app.step
    async def fails():
        raise ValueError("no")

    @app.workflow
    async def flow(ctx):
        await ctx.step(abs, 1)
        await ctx.options(retry=headrace.Retry(max_attempts=2)).step(fails)

    with Kit(app) as kit:
        assert failure_of(kit.client.start(flow)).code == "STEP_FAILED"
    assert seen == ["abs", ("flow", "fails", 1, "no"), ("flow", "fails", 2, "no")]
    with pytest.raises(headrace.ConfigError, match="yields once"):
        app.around_step(lambda: None)


@dataclass
class Order:
    note: str


def test_on_failure_starts_once_for_each_failure_and_never_for_itself():
    app, reports = headrace.App(on_failure="alert"), []

    @app.step(retry=ONCE)
    def fails():
        raise ValueError("no")

    @app.workflow
    async def helper(ctx):
        await ctx.step(fails)

    @app.workflow
    async def alert(ctx, failed):
        await ctx.step(reports.append, failed)
        await ctx.child(helper)

    @app.workflow
    async def refund(ctx, failed: headrace.FailedRun[Order]):
        await ctx.step(reports.append, failed)

    @app.workflow(on_failure=refund)
    async def ship(ctx, order: Order):
        await ctx.step(fails)

    @app.workflow(deadline=5, lock=headrace.Lock("k"))
    async def late(ctx):
        await ctx.sleep(60)

    largest = Order("x" * 899_800)
    with Kit(app, throttle={"hard": "3/h"}) as kit:
        failure_of(run := kit.client.start(ship, largest, run_id="big"))
        run.retry()
        failure_of(run)
        assert [(each.run_id, each.workflow, each.input, each.error.code) for each in reports] == [
            ("big", "ship", largest, "STEP_FAILED")
        ] * 2
        reports.clear()
        runs = [kit.client.start(late, run_id=name) for name in ("overdue", "locked out", "throttled")]
        codes = [failure_of(each).code for each in runs]
        kit.skip(60)
    assert codes == ["DEADLINE_EXCEEDED", "ALREADY_EXECUTING", "THROTTLE_LIMIT_REACHED"]
    assert [(type(each), each.run_id) for each in reports] == [(headrace.FailedRun, "overdue")]


def test_on_failure_must_name_a_workflow():
    with pytest.raises(headrace.ConfigError, match="on_failure names alret"):
        Kit(headrace.App(on_failure="alret"))


# Changing code


def shop(change=None):
    app = headrace.App()

    @app.workflow
    async def flow(ctx, n: int):
        done = []
        for _ in range(2):
            if change == "bare" or (change == "patched" and ctx.patched("audit")):
                done.append(await ctx.step(str, "audit"))
            await ctx.wait_for_signal("go")
            done.append(await ctx.step(abs, n))
        return done

    counted = list[int] if change == "bare" else int

    @app.entity
    class Tally(headrace.Entity):
        count: counted = 0

    return app


def test_a_patch_is_taken_only_by_runs_that_reach_it_first_under_the_new_code():
    with Kit(shop()) as kit:
        waiting, halfway = (kit.client.start("flow", 1) for _ in range(2))
        halfway.signal("go")
        kit.deploy(shop("patched"))
        new = kit.client.start("flow", 1)
        for run in (waiting, waiting, halfway, new, new):
            run.signal("go")
        assert [each.result() for each in (waiting, halfway, new)] == [[1, 1], [1, 1], ["audit", 1, "audit", 1]]


def test_a_check_names_the_runs_that_would_park_and_changes_nothing():
    with Kit(shop()) as kit:
        kit.client.start("flow", 1, run_id="halfway").signal("go")
        kit.client.start("Tally", {"count": 2}, run_id="tally")
        before = repr({name: each.documents for name, each in kit._world.server.collections.items()})
        assert check(kit, shop()) == check(kit, shop("patched")) == {}
        found = check(kit, shop("bare"))
        assert {run: would for run, (would, _) in found.items()} == {"halfway": "park", "tally": "park"}
        assert "abs#1" in found["halfway"][1]
        assert check(kit, headrace.App())["tally"][1].startswith("a worker that has workflow Tally")
        assert repr({name: each.documents for name, each in kit._world.server.collections.items()}) == before


# Embedding and the kit


def test_an_included_app_keeps_its_own_lifespan(app):
    def lifespan(value):
        return contextmanager(lambda: (yield value))

    def resources():
        return headrace.current_step().resources

    outer, billing = headrace.App(lifespan=lifespan("outer")), headrace.App(lifespan=lifespan("billing"))
    outer.include(billing)
    outer.include(app)
    own, shared = billing.step(name="own")(lambda: resources()), app.step(name="shared")(lambda: resources())

    @billing.workflow
    async def flow(ctx):
        return [await ctx.step(each) for each in (own, shared, resources)]

    with Kit(outer) as kit:
        assert kit.client.start(flow).result() == ["billing", "outer", "outer"]
    (twin := headrace.App()).workflow(flow)
    with pytest.raises(headrace.ConfigError, match="flow version 1 is defined in"):
        outer.include(twin)


def test_the_kit_calls_a_step_with_the_resources_that_it_was_given(app):
    @app.step
    async def look_up(key: str, *, exact: bool = False) -> Order:
        return {"note": headrace.current_step().resources[key]}

    with Kit(app, resources={"a": "found"}) as kit:
        assert kit.call(look_up, "a", exact=True) == Order("found")
        with pytest.raises(KeyError):
            kit.call(look_up, "b")


def test_the_kits_async_client_works_on_any_loop(app):
    @app.workflow
    async def flow(ctx, n: int):
        await ctx.sleep(3600)
        return n + await ctx.wait_for_signal("go")

    async def use(client):
        runs = await client.start_many(flow, [1, 2])
        await asyncio.gather(*(client.run(run.id).signal("go", 10) for run in runs))
        return await asyncio.gather(*(run.result() for run in runs)), await client.locks.get("k")

    with Kit(app) as kit:
        assert [asyncio.run(use(kit.async_client)) for _ in range(2)] == [([11, 12], None)] * 2


def test_the_kit_warns_of_a_step_that_is_called_without_ctx(app, caplog):
    @app.step
    def charge():
        return 1

    @app.workflow
    async def flow(ctx, direct: bool):
        return charge() if direct else await ctx.step(charge)

    with Kit(app) as kit:
        kit.client.start(flow, False).result()
        assert "directly" not in caplog.text
        kit.client.start(flow, True).result()
    assert caplog.text.count("flow calls the step charge directly") == 1


def test_a_taken_id_is_said_to_be_taken(app):
    @app.workflow
    async def first(ctx) -> str:
        return await ctx.wait_for_signal("go")

    @app.workflow
    async def second(ctx) -> int:
        return 1

    with Kit(app) as kit:
        run, shut_out = kit.client.start(first, run_id="r"), kit.client.start(second, run_id="r")
        with pytest.raises(headrace.RunFailed, match="r is taken by a run of first"):
            shut_out.result(1)
        run.signal("go", "text")
        assert failure_of(shut_out).code == "ALREADY_EXECUTING" and run.result(0) == "text"
