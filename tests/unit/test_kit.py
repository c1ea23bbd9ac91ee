"""The test kit's own promises."""

import asyncio
import itertools
import socketserver
import threading
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock, Mock

import pytest

import headrace
from headrace.testing import Kit, NonDeterminism, Stalled

START = datetime(2024, 2, 28, tzinfo=UTC)
app = headrace.App()
counter = itertools.count()


@app.step
def charge(cents: int) -> str:
    raise AssertionError("the real gateway was called")


@app.step
async def same(value):
    return value


@app.step
def append_to(items: list) -> None:
    items[0].append("more")


@app.workflow
async def pay(ctx, cents):
    return await ctx.step(charge, cents)


@app.workflow
async def sleeper(ctx, days):
    await ctx.sleep(timedelta(days=days))
    return ctx.now()


@app.workflow
async def approval(ctx):
    try:
        return await ctx.wait_for_signal("approve", timeout=timedelta(days=3))
    except TimeoutError:
        return "lapsed"


@app.workflow
async def patient(ctx):
    await ctx.wait_for_signal("go")


@app.workflow
async def drifts(ctx, how):
    if how == "argument":
        await ctx.step(same, {"at": next(counter)})
    elif how == "order":
        await (ctx.step(same, 1) if next(counter) % 2 else ctx.sleep(1))
    elif how == "child":
        await ctx.child(sleeper, next(counter))
    elif how == "mutation":
        inner = []
        await ctx.step(append_to, [inner])
        await ctx.step(same, inner)
    elif how == "late":
        for number in range(300):
            await ctx.step(same, number)
    return next(counter) if how in ("result", "late") else None


@app.workflow
async def passes_objects(ctx):
    await ctx.step(append_to, [[], object(), (each for each in "ab"), {(1, 2): 3}])
    await ctx.sleep(next(counter) % 2 + 1)
    return "fine"


@app.entity
class Dice(headrace.Entity):
    last: int = 0

    @headrace.update
    async def roll(self, ctx, keep: bool) -> int:
        if keep:
            self.last = next(counter)
            return 0
        return next(counter)


@pytest.fixture
def kit():
    with Kit(app, start=START) as kit:
        yield kit


@pytest.mark.parametrize("days", [365, 900 * 365])
def test_a_long_sleep_ends_on_time_and_costs_no_attempt(kit, days):
    run = kit.client.start(sleeper, days)
    assert datetime.fromisoformat(run.result()) == kit.now == START + timedelta(days=days)
    assert run.describe().attempt == 1


def test_time_passes_only_as_far_as_the_test_waits(kit):
    run = kit.client.start(sleeper, 10)
    assert (kit.now, run.describe().status) == (START, "WAITING")
    with pytest.raises(TimeoutError):
        run.result(timedelta(days=4))
    kit.skip(timedelta(days=6, seconds=-1))
    assert run.describe().status == "WAITING"
    kit.skip(1.1)
    assert run.describe().status == "COMPLETED"


def test_the_clock_starts_now_by_default():
    before = datetime.now(UTC) - timedelta(seconds=1)
    with Kit(app) as kit:
        assert before <= kit.now <= datetime.now(UTC)


@pytest.mark.parametrize(("days", "result"), [(0, "yes"), (2.9, "yes"), (3.1, "lapsed")])
def test_an_injected_signal_comes_at_its_time(kit, days, result):
    run = kit.client.start(approval)
    kit.signal(run.id, "approve", "yes", after=timedelta(days=days))
    assert run.result() == result
    assert kit.now == START + timedelta(days=min(days, 3))


def test_a_wait_that_nothing_can_end_says_what_for(kit):
    run = kit.client.start(patient, run_id="p")
    with pytest.raises(Stalled, match="run p waits for signal go"):
        run.result()
    run.signal("go")
    assert run.result() is None


def test_held_runs_go_as_their_tokens_return():
    with Kit(app, start=START, throttle={"soft": "1/h"}) as kit:
        runs = kit.client.start_many(sleeper, [0, 0], workspace="acme")
        assert runs[1].describe().status == "NOT_STARTED"
        assert timedelta(hours=1) <= datetime.fromisoformat(runs[1].result()) - START < timedelta(hours=1.2)


def test_a_replaced_step_keeps_its_retries_and_hints_and_stays_in_its_kit(kit):
    gateway = Mock(side_effect=[ConnectionError(), "ch_1"])
    kit.replace(charge, gateway)
    assert kit.client.start(pay, "12").result() == "ch_1"
    assert [call.args for call in gateway.call_args_list] == [(12,), (12,)]
    kit.replace("charge", AsyncMock(return_value=5))
    with pytest.raises(headrace.RunFailed, match="INVALID_RESULT"):
        kit.client.start(pay, 1).result()
    with Kit(app) as other, pytest.raises(headrace.RunFailed, match="the real gateway"):
        other.client.start(pay, 1).result()


@pytest.mark.parametrize(("step", "replacement"), [("chrage", print), (pay, print), (charge, "ch_1")])
def test_a_bad_replacement_is_refused(kit, step, replacement):
    with pytest.raises(headrace.ConfigError, match="charge"):
        kit.replace(step, replacement)


def test_a_steps_own_sleep_is_skipped(kit):
    async def slow(cents):
        await asyncio.sleep(86_400)
        return "done"

    kit.replace(charge, slow)
    assert kit.client.start(pay, 1).result() == "done"
    assert kit.now == START + timedelta(days=1)


def test_real_io_is_not_cut_short_by_skipped_time(kit):
    class SlowEcho(socketserver.StreamRequestHandler):
        def handle(self):
            line = self.rfile.readline()
            time.sleep(0.2)
            self.wfile.write(line)

    async def over_tcp(cents):
        async with asyncio.timeout(60):
            await asyncio.to_thread(time.sleep, 0.1)
            reader, writer = await asyncio.open_connection(*server.server_address)
            writer.write(b"%d\n" % cents)
            answer = await reader.readline()
            writer.close()
        return answer.decode().strip()

    with socketserver.TCPServer(("127.0.0.1", 0), SlowEcho) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        kit.replace(charge, over_tcp)
        assert kit.client.start(pay, 42).result(timeout=60) == "42"


def test_a_def_step_may_run_an_event_loop_of_its_own(kit):
    kit.replace(charge, lambda cents: asyncio.run(same("inner")))
    assert kit.client.start(pay, 1).result() == "inner"


def test_it_works_inside_an_async_test():
    async def test():
        with Kit(app, start=START) as kit:
            return kit.client.start(sleeper, 1).result(), await asyncio.to_thread(kit.client.start(approval).result)

    assert asyncio.run(test()) == ("2024-02-29T00:00:00Z", "lapsed")


def test_the_lifespan_is_entered_and_left_once_per_deploy():
    events = []

    @asynccontextmanager
    async def lifespan():
        async with asyncio.TaskGroup():
            events.append("entered")
            yield
            events.append("left")

    with Kit(headrace.App(lifespan=lifespan)) as kit:
        kit.deploy(headrace.App(lifespan=lifespan))
    assert events == ["entered", "left"] * 2
    with pytest.raises(headrace.HeadraceError, match="closed"):
        kit.skip(1)


@pytest.mark.parametrize(
    ("how", "first", "again"),
    [
        ("argument", r'calls ctx.step\(same, {"at":\d+}\)', r'calls ctx.step\(same, {"at":\d+}\)'),
        ("order", r"calls ctx.(step|sleep).*", r"calls ctx.(step|sleep)"),
        ("child", r"calls ctx.child\(sleeper, \d+\)", r"calls ctx.child"),
        ("mutation", r'calls ctx.step\(same, \["more"\]\)', r"calls ctx.step\(same, \[\]\)"),
        ("result", r"returns \d+", r"returns \d+"),
        ("late", r"returns \d+", r"returns \d+"),
    ],
)
def test_a_replay_that_differs_is_reported_with_both_versions(kit, how, first, again):
    report = rf"drifts \(run d\) is not deterministic:\n  at first it  {first}\n  on replay it {again}"
    with pytest.raises(NonDeterminism, match=report):
        kit.client.start(drifts, how, run_id="d").result()


@pytest.mark.parametrize(("keep", "difference"), [(True, "leaves the state"), (False, "answers")])
def test_an_entitys_state_and_answers_are_checked_too(kit, keep, difference):
    with pytest.raises(NonDeterminism, match=f"on replay it {difference}"):
        kit.client.start(Dice).update("roll", keep)


def test_harmless_differences_are_not_reported(kit):
    assert kit.client.start(passes_objects).result() == "fine"


def test_the_check_can_be_turned_off():
    with Kit(app, check_replays=False) as kit:
        assert isinstance(kit.client.start(drifts, "result").result(), int)
