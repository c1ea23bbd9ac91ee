"""What a run says of itself: tracebacks, its timeline, its state and its tags."""

import asyncio
import time
from dataclasses import dataclass
from decimal import Decimal

import pytest
from msgspec import Raw
from pydantic import SecretStr

import headrace
from headrace.cli.run_view import print_detail
from headrace.client.run_detail import read_detail
from headrace.client.shown import encode_exactly, shown
from headrace.engine.tracebacks import MAX_CHARACTERS, traceback_of
from headrace.store.schema import JOURNAL, RUNS
from headrace.testing import Kit, NonDeterminism
from tests.engine.owner import Owner, head_of, signal

app = headrace.App()
ONCE = headrace.Retry(max_attempts=1)


@dataclass
class Order:
    customer: str
    total: int = 1


def rate_of(country):
    password = "hunter" + "2"
    return {"FR": password}[country]


@app.step(retry=headrace.Retry(max_attempts=2, delay=1))
def tax(country: str) -> str:
    try:
        return rate_of(country)
    except KeyError as error:
        raise ValueError("no rate") from error


@app.step
async def give(value, seconds=0):
    await asyncio.sleep(seconds)
    return value


@app.workflow
async def taxed(ctx, country: str):
    await ctx.step(give, {"net": 12})
    return await ctx.step(tax, country)


@app.workflow
async def approval(ctx, order: Order):
    ctx.set_state({"stage": "asking"})
    approved = await ctx.wait_for_signal("approve", type=bool)
    ctx.set_state({"stage": "done", "approved": approved})


@pytest.fixture
def kit():
    with Kit(app) as made:
        yield made


def failed(run):
    with pytest.raises(headrace.RunFailed):
        run.result()
    return run.describe()


def stored(kit, collection):
    return kit._world.server.find(collection, {})


def told(run, kind):
    return [(span.name, span.status) for span in run.timeline() if span.kind == kind]


def test_a_failed_step_shows_its_own_frames_its_causes_and_the_workflows_line(kit):
    run = kit.client.start(taxed, "ES")
    text = failed(run).error.traceback
    parts = [
        f'File "{__file__}", line {rate_of.__code__.co_firstlineno + 2}, in rate_of',
        "KeyError: 'ES'",
        "direct cause",
        "ValueError: no rate",
        "That failed tax#1",
        "return await ctx.step(tax, country)",
    ]
    assert sorted(parts, key=text.index) == parts
    assert "hunter2" not in text and "attempts.py" not in text
    gave, taxing = run.timeline()
    assert (gave.result, [each.attempt for each in taxing.failures]) == ({"net": 12}, [1, 2])
    assert all("in rate_of" in each.error.traceback for each in taxing.failures)
    assert stored(kit, RUNS)[0]["error"] == {"code": "STEP_FAILED", "message": "no rate", "type": "ValueError"}


@app.workflow
async def reporting(ctx, report: headrace.FailedRun):
    return report.error.traceback


@app.workflow(on_failure=reporting)
async def parent(ctx):
    await ctx.child(taxed, "ES")


def test_a_parent_shows_where_its_child_failed_and_no_input_gets_a_traceback(kit):
    run = kit.client.start(parent)
    text = failed(run).error.traceback
    assert text.index("in rate_of") < text.index("in taxed") < text.index("in parent")
    report = kit.client.run(run.timeline()[-1].child_id)
    assert report.result() == ""
    assert "traceback" not in report.describe().input["error"]


@app.step(retry=ONCE, timeout=5)
async def hang():
    await asyncio.sleep(60)


@app.step(retry=ONCE)
async def fan_out():
    raise ExceptionGroup("both", [await caught(rate_of, "DE"), await caught(int, "x")])


async def caught(function, argument):
    try:
        function(argument)
    except Exception as error:
        return error


@app.workflow
async def calling(ctx, name):
    await ctx.step(globals()[name]) if name else 1 / 0


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("hang", ["in hang", "await asyncio.sleep(60)", "did not end within 5 s"]),
        ("fan_out", ["ExceptionGroup: both", "in rate_of", "invalid literal"]),
        ("", ["in calling", "ZeroDivisionError"]),
    ],
)
def test_timeouts_groups_and_the_workflows_own_errors_have_tracebacks(kit, name, parts):
    text = failed(kit.client.start(calling, name)).error.traceback
    assert [part for part in parts if part not in text] == []


def test_a_traceback_is_bounded_and_storable_whatever_was_raised():
    class Hostile(Exception):
        @property
        def __notes__(self):
            raise SystemExit

    error = KeyError("first")
    for number in range(500):
        error, cause = ValueError(f"{number} \ud800" + "x" * 100_000), error
        error.__cause__ = cause
    text = traceback_of(error)
    assert len(text.encode()) <= MAX_CHARACTERS and "first" in text and "499" in text
    assert "SystemExit" not in traceback_of(Hostile())


def test_a_description_has_the_input_with_the_types_of_its_handle(kit):
    run = kit.client.start(approval, Order("amy"))
    assert run.describe().input == Order("amy")
    assert kit.client.run(run.id).describe().input == {"customer": "amy", "total": 1}
    assert kit.client.start("approval", "no order").describe().input == "no order"
    assert kit.client.run("nothing").describe().input is None


def test_the_timeline_says_what_became_of_each_signal(kit):
    run = kit.client.start(approval, Order("amy"))
    assert run.describe().awaits_signals == ("approve",)
    run.signal("approve", "perhaps")
    run.signal("approve ", True)
    assert told(run, "signal") == [("approve", "refused"), ("approve ", "unread")]
    run.signal("approve", True)
    kit.skip(1)
    run.signal("approve", False, id="late")
    signals = [(span.payload, span.status, span.error and span.error.code) for span in run.timeline()]
    assert signals == [
        ("perhaps", "refused", "INVALID_INPUT"),
        (True, "refused", "RUN_FINISHED"),
        (True, "completed", None),
        (False, "refused", "RUN_FINISHED"),
    ]
    assert (run.timeline()[-1].id, run.describe().awaits_signals) == ("late", ())


def test_a_failed_run_shows_the_signals_that_it_keeps_for_a_retry(kit):
    run = kit.client.start(taxed, "ES", signal=("go", 1))
    failed(run)
    assert told(run, "signal") == [("go", "unread")]


@app.workflow
async def giving(ctx, values):
    await ctx.step(give, SecretStr("hunter2"))
    for value, seconds in values:
        await ctx.step(give, value, seconds)


def test_values_are_masked_cut_and_exact(kit):
    run = kit.client.start(giving, [["é" * 5000, 0], [2**70, 0]])
    secret, long, large = run.timeline()
    assert (secret.result, long.result, large.result) == ("**********", None, 2**70)
    assert long.preview == '"' + "é" * 999
    data = b"[1234567890123456.78,0.1,1E+999]"
    assert shown(Raw(data)) == ([Decimal("1234567890123456.78"), 0.1, Decimal("1e999")], None)
    assert encode_exactly(shown(data)[0]) == data


def test_a_slow_step_is_shown_while_it_executes_and_a_quick_one_costs_no_write(kit):
    quick = kit.client.start(giving, [[1, 0.4]] * 8)
    quick.result()
    assert "ongoing" not in stored(kit, RUNS)[0]
    run = kit.client.start(giving, [[1, 10]])
    kit.skip(3)
    assert told(run, "step") == [("give", "completed"), ("give", "running")]
    run.result()
    assert told(run, "step") == [("give", "completed")] * 2


def test_time_in_a_queue_is_shown_while_it_lasts_and_afterwards():
    with Kit(app, throttle={"soft": "1/min"}) as kit:
        _, held = (kit.client.start(taxed, "FR") for _ in range(2))
        assert told(held, "queued") == [("for its release", "waiting")]
        held.result()
        queued = held.timeline()[0]
        assert (queued.kind, round((queued.ended - queued.started).total_seconds() / 60)) == ("queued", 1)


def test_show_tells_deliveries_from_attempts_and_prints_each_traceback_once(kit, capsys):
    run = kit.client.start(taxed, "\x1b[2J")
    failed(run)
    print_detail(kit._world.call(read_detail(kit._connection, "default", run.id)))
    text = capsys.readouterr().out
    assert "\ndelivery " in text and "\nattempt" not in text and "\x1b" not in text
    assert '{"net":12}' in text and "tax#1" in text and text.count("in rate_of") == 1


@app.workflow
async def counting(ctx, rounds: int):
    if rounds == 2:
        ctx.tag(first="yes")
        for number in range(100):
            ctx.set_state(number)
    ctx.tag(left=str(rounds))
    await ctx.wait_for_signal("go")
    if rounds:
        ctx.continue_as_new(rounds - 1)


def test_state_is_the_latest_value_and_outlives_the_run(kit):
    assert kit.client.start(taxed, "FR").state() is None
    run = kit.client.start(approval, Order("amy"))
    assert run.state() == {"stage": "asking"}
    run.signal("approve", True)
    assert run.state() == {"stage": "done", "approved": True}


def test_state_and_tags_outlive_continuations_and_replays_store_nothing_more(kit):
    run = kit.client.start(counting, 2, tags={"own": "tag"})
    run.signal("other")
    assert sum(page.get("entries", b"").count(b"@state") for page in stored(kit, JOURNAL)) == 1
    for left in "10":
        run.signal("go")
        assert (run.state(), run.describe().tags) == (99, {"own": "tag", "first": "yes", "left": left})
    run.cancel(force=True)
    assert run.describe().tags["left"] == "0"


@app.workflow(tags=lambda order: {"customer": order.customer, "size": "large" if 10 / order.total < 1 else "small"})
async def tagged(ctx, order: Order):
    await ctx.step(give, 1, order.total)


@app.workflow
async def tagging(ctx, tags):
    ctx.tag(**tags)
    await ctx.child(tagged, Order("child"), run_id=f"{ctx.run_id}-child")


def test_a_workflow_tags_its_runs_and_a_starts_own_tags_stand(kit):
    run = kit.client.start(tagged, Order("amy", 60), tags={"customer": "bob"})
    kit.skip(3)
    assert (run.describe().status, run.describe().tags) == ("RUNNING", {"customer": "bob", "size": "large"})
    kit.client.start(tagging, {}, run_id="a").result()
    assert kit.client.run("a-child").describe().tags == {"customer": "child", "size": "small"}


@pytest.mark.parametrize(
    ("workflow", "input", "own", "code", "cause"),
    [
        (tagged, Order("amy", 0), 0, "WORKFLOW_ERROR", "tags function of tagged failed: ZeroDivisionError"),
        (tagged, Order("a" * 300), 0, "LIMIT_EXCEEDED", "tags function of tagged failed: the value of the tag"),
        (tagged, Order("amy"), 15, "LIMIT_EXCEEDED", "17 tags; a run may have 16"),
        (tagging, {"a": "1", "b": "2"}, 15, "LIMIT_EXCEEDED", "17 tags; a run may have 16"),
        (tagging, {"total": 12}, 0, "INVALID_MESSAGE", "the value of the tag 'total' must be text"),
    ],
)
def test_bad_tags_fail_that_run_alone_and_add_none(kit, workflow, input, own, code, cause):
    tags = {f"t{number}": "x" for number in range(own)}
    described = failed(kit.client.start(workflow, input, tags=tags))
    assert (described.error.code, described.tags) == (code, tags)
    assert cause in described.error.message
    assert kit.client.start(taxed, "FR").result()


def test_tags_must_be_a_function():
    with pytest.raises(headrace.ConfigError, match="tags= takes a plain function"):
        headrace.App().workflow(tags={"a": "b"})(taxed)


@app.entity
class Cart(headrace.Entity):
    @headrace.signal
    async def own(self, ctx, owner: str):
        ctx.tag(owner=owner)

    @headrace.update
    async def misuse(self, ctx):
        ctx.set_state(1)


def test_an_entity_takes_tags_names_its_signals_and_shows_where_a_handler_failed(kit):
    cart = kit.client.start(Cart, signal=("own", "amy"))
    with pytest.raises(headrace.RunFailed, match="fields are its state"):
        cart.update("misuse")
    assert (cart.describe().tags, cart.describe().awaits_signals) == ({"owner": "amy"}, ("own",))
    [update] = (span for span in cart.timeline() if span.kind == "update")
    assert "in misuse" in update.error.traceback


def test_an_entitys_refused_signal_is_still_shown_after_later_messages(kit):
    cart = kit.client.start(Cart, signal=("own ", "amy"))
    assert told(cart, "signal") == [("own ", "refused")]
    for owner in ("bob", "cat"):
        kit.skip(1)
        cart.signal("own", owner)
    assert told(cart, "signal") == [("own ", "refused"), ("own", "completed")]


@app.workflow
async def restless(ctx):
    ctx.set_state(time.time_ns())


def test_the_kit_notices_state_that_differs_on_a_replay(kit):
    with pytest.raises(NonDeterminism, match="set_state"):
        kit.client.start(restless)


@app.workflow
async def stubborn(ctx):
    await ctx.options(retry=headrace.Retry(max_attempts=103, delay=0, jitter=0)).step(tax, "ES")


def test_a_step_that_is_retried_for_long_keeps_its_first_tracebacks_and_its_last():
    with Kit(app, check_replays=False) as kit:
        failed(run := kit.client.start(stubborn))
        assert [each.attempt for each in run.timeline()[0].failures if not each.error.traceback] == [101, 102]


def test_tags_reach_the_head_even_if_the_owner_dies_once_the_journal_has_a_save_or_the_end():
    head = head_of("counting", 2)
    owner, journals = Owner(app, head), []
    for id in "abc":
        owner.settle(owner.deliver(signal("go", None, id)))
        journals.append(owner.journal[:])
    assert owner.decision.ended
    tags = [Owner(app, head, journal).execution.tags for journal in journals]
    assert tags == [("first=yes", f"left={left}") for left in "100"]
