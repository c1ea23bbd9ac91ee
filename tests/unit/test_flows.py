"""Flows on the kit: each kind of step, versions, and the limits on cost."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from bson import Decimal128, ObjectId

import headrace
from headrace.flows import cel_programs, limits
from headrace.flows.expressions import ExpressionError, evaluate
from headrace.testing import Kit
from tests.apps import offering


@pytest.fixture
def kit():
    with Kit(offering.app) as kit:
        yield kit


def publish(kit, steps, result=None, name="flow", workspace="default", **top):
    return kit.client.flows.publish({"name": name, "steps": steps, "result": result, **top}, workspace=workspace)


def start(kit, steps, result=None, input=None, **top):
    publish(kit, steps, result, **top)
    return kit.client.start("flow", input)


def value_of(kit, step, input=None):
    return start(kit, [{"id": "it", **step}], "${{ steps.it }}", input).result()


def failure_of(run):
    with pytest.raises(headrace.RunFailed) as failed:
        run.result()
    return str(failed.value)


def call(step, input, **more):
    return {"call": {"step": step, "input": input}, **more}


DAY = datetime(2030, 1, 31, tzinfo=UTC)
ID = ObjectId("65a000000000000000000001")
ROW = {
    "money": Decimal128("1234567890123456.78"),
    "price": Decimal("0.10"),
    "due": DAY,
    "owner": ID,
    "n": 3,
    "no": None,
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10 / 4", 2),
        ("10 / 4.0 + row.n * 0.5", 4.0),
        ("row.money * 1.19", Decimal("1469135789246913.5682")),
        ("round(row.money * 1.19, 2)", Decimal("1469135789246913.57")),
        ("row.price + 0.2 == 0.3 && row.price != 1 && row.price in [0.1] && 1 > row.price", True),
        ("sum([row.price, row.price, 1]) - decimal('0.2')", Decimal(1)),
        ("row.due + duration('24h')", DAY + timedelta(days=1)),
        ("row.due > '2030-01-30' && row.due < timestamp('2031-01-01T00:00:00Z')", True),
        (f"row.owner == '{ID}' ? [row.owner] : null", [ID]),
        ("row.no != null && row.no.x || has(row.none)", False),
        ("{'b': 1, 'a': [1, 2].map(x, x * row.n)}", {"a": [3, 6], "b": 1}),
    ],
)
def test_an_expression_gives(text, expected):
    (value,) = evaluate([text], {"row": ROW})
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("row.amount > 1", "`row` has no field `amount`"),
        ("row.no.x == 1", "`row.no` is null, and has no field `x`"),
        ("row.n + 'a'", "types do not fit"),
        ("row.price / 0", "division by zero"),
        ("1.0 / 0.0", "not finite"),
    ],
)
def test_an_expression_errs(text, words):
    with pytest.raises(ExpressionError, match=words):
        evaluate([text], {"row": ROW})


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"set": {"a": ["${{ input.n + 1 }}", "n=${{ input.n }}, ${{ {'k': '}}'} }}"]}}, {"a": [4, 'n=3, {"k":"}}"}']}),
        ({"set": "${{ input.text }} and ${{ input.text }}"}, "${{ 1 }} and ${{ 1 }}"),
        ({"if": "input.n > 5", "set": 1}, None),
        (call("double", "${{ input.n }}"), 6),
        (call("quote", {"price": "1.10", "count": 3}), {"total": "3.30", "due": "2030-01-31"}),
        (call("succeed_at", 3, retry={"max_attempts": 3}), 3),
        (call("succeed_at", 3, continue_on_error=True), None),
        ({"switch": [{"when": "input.n < 0", "steps": [{"set": 1}]}, {"steps": [{"set": 2}, {"set": 3}]}]}, 3),
        ({"parallel": {"a": [{"sleep": "2s"}, {"set": 1}], "b": [call("double", 2)]}}, {"a": 1, "b": 4}),
        (
            {"for_each": {"items": [5, 6, 7], "concurrency": 2, "steps": [call("double", "${{ item + index }}")]}},
            [10, 14, 18],
        ),
        ({"while": {"when": "previous != 3", "steps": [{"set": "${{ index + 1 }}"}]}}, [1, 2, 3]),
        ({"set": "${{ [1, 2, 3].filter(x, x < input.n) }}"}, [1, 2]),
        ({"flow": {"name": "greet", "input": "you"}}, "hello you"),
    ],
)
def test_a_steps_value(kit, step, expected):
    assert value_of(kit, step, {"n": 3, "text": "${{ 1 }}"}) == expected


def test_money_and_dates_keep_their_types_from_step_to_step(kit):
    steps = [
        call("quote", {"price": "${{ input.price }}", "count": 3}, id="q"),
        {"sleep": {"until": "${{ input.at }}"}},
    ]
    fields = {"price": {"type": "decimal"}, "at": {"type": "datetime"}, "note": {"type": "text", "required": False}}
    publish(kit, steps, "${{ [steps.q.total * 1.19, steps.q.due.getMonth(), input.note] }}", input=fields)
    at = kit.now + timedelta(days=2)
    assert kit.client.start("flow", {"price": "0.10", "at": at.isoformat()}).result() == ["0.3570", 0, None]
    assert kit.now >= at
    assert "INVALID_INPUT" in (why := failure_of(kit.client.start("flow", {"price": "x"})))
    assert "`price` must be a number such as 12.50; `at` is missing" in why


def test_an_expression_that_errs_fails_its_step_with_its_place(kit):
    run = start(kit, [{"set": 1}, {"if": "input.row.amount > 1", "stop": {"result": "taken"}}], input={"row": {}})
    assert failure_of(run) == "EXPRESSION_FAILED: steps[1].if: `input.row` has no field `amount`"
    assert "it gave text, not true or false" in failure_of(start(kit, [{"if": "input", "set": 1}], input="yes"))


def test_errors_are_handled(kit):
    steps = [call("succeed_at", 2, id="a", continue_on_error=True), call("double", "${{ errors.a.message }}", id="b")]
    run = start(kit, steps, on_failure=[{"stop": {"result": "${{ [error.code, error.step, errors.a.code] }}"}}])
    assert run.result() == ["INVALID_INPUT", "b", "STEP_FAILED"]
    run = start(kit, [{"stop": {"error": "no ${{ run.workspace }}"}}], on_failure=[call("double", 1)])
    assert failure_of(run) == "FLOW_STOPPED: no default"
    assert [span.name for span in run.timeline() if span.kind == "step"] == ["on_failure[0]"]


def test_a_stop_or_a_timeout_ends_the_branches(kit):
    began, slow = kit.now, [{"sleep": "1d"}, call("double", 1)]
    assert start(kit, [{"parallel": {"a": slow, "b": [{"stop": {"result": "early"}}]}}], "late").result() == "early"
    assert "STEP_TIMEOUT" in failure_of(start(kit, [{"switch": [{"steps": slow}], "timeout": "5s"}]))
    run = start(kit, slow, deadline="5s", on_failure=[call("double", 1)])
    assert "DEADLINE_EXCEEDED" in failure_of(run)
    assert "on_failure[0]" in [span.name for span in run.timeline()]
    assert kit.now - began < timedelta(minutes=1)


def test_a_failed_step_can_be_retried_or_forked_onto_a_newer_version(kit):
    run = start(kit, [call("double", 1, id="a"), call("succeed_at", "${{ 1 + 1 }}", id="b")], "${{ steps.b }}")
    failure_of(run)
    publish(kit, [call("double", 1, id="a"), call("succeed_at", "${{ 1 + 0 }}", id="b")], "${{ steps.b }}")
    assert run.fork("succeed_at#1").result() == run.fork("b").result() == run.restart().result() == 1
    run.retry()
    assert "not yet" in failure_of(run)


def test_a_misspelt_flow_gets_a_suggestion(kit):
    publish(kit, [{"id": "a", "set": 1}], name="invoice")
    with pytest.raises(headrace.HeadraceError, match="did you mean invoice"):
        kit.client.flows.rollback("invoce")


def test_a_run_stays_on_its_version_and_on_the_values_that_it_has_had(kit, monkeypatch):
    flows = kit.client.flows
    steps = [{"id": "a", "set": "${{ 1 + 1 }}"}, {"sleep": "1h"}]
    old = start(kit, steps, "${{ steps.a }}")
    assert [publish(kit, steps, result).version for result in ("${{ steps.a }}", "new", "new")] == [1, 2, 2]
    assert kit.client.start("flow").result() == "new"
    waiting = kit.client.start("flow")
    assert flows.rollback("flow").version == 1
    last = kit.client.start("flow")
    flows.delete("flow")
    assert "UNKNOWN_WORKFLOW" in failure_of(kit.client.start("flow"))
    monkeypatch.setattr(cel_programs.Program, "run", lambda *_: 3)
    assert (old.result(), waiting.result(), last.result(), last.describe().version) == (2, "new", 2, 1)
    assert publish(kit, []).version == 3


def test_workspaces_have_their_own_flows_locks_and_rates(kit):
    top = {"lock": {"key": "${{ input }}"}, "rate": "2/h", "tags": {"key": "${{ input }}"}}
    publish(kit, [{"sleep": 5}], "ours", workspace="a", **top)
    publish(kit, [], "theirs", workspace="b")
    kit.client.start(offering.hold, "door", workspace="a")
    first, second, third = (kit.client.start("flow", "door", workspace="a") for _ in range(3))
    assert (first.result(), first.describe().tags) == ("ours", {"key": "door"})
    assert "ALREADY_EXECUTING" in failure_of(second)
    assert third.describe().reason == "workflow-rate"
    assert [kit.client.start("flow", workspace="b").result() for _ in range(3)] == ["theirs"] * 3


def test_a_flow_has_a_debounce_and_a_batch(kit):
    top = {"debounce": {"key": "${{ input.row }}"}, "batch": {"max_wait": "10s"}, "input": {"n": {"type": "integer"}}}
    publish(kit, [], "${{ input.map(each, each.n) }}", **top)
    edits = [{"row": "a", "n": "1"}, {"row": "a", "n": 2}, {"row": "b", "n": 3}, {"row": "b"}, {"n": 4}]
    runs = kit.client.start_many("flow", edits)
    assert sorted(runs[0].result()) == [2, 3]
    assert [failure_of(run).partition(":")[0] for run in runs[3:]] == ["INVALID_INPUT", "KEY_FAILED"]


def test_sub_processes_are_flows_of_the_workspace(kit):
    publish(kit, [], "${{ input * 2 }}", name="twice")
    assert value_of(kit, {"flow": {"name": "twice", "input": "${{ decimal('0.1') }}"}}) == "0.2"
    detached = value_of(kit, {"flow": {"name": "twice", "input": 4, "wait": False}})
    assert kit.client.run(detached).result() == 8
    with pytest.raises(headrace.Refused, match="sub-process of flow"):
        kit.client.flows.delete("twice")
    kit.client.flows.disable("twice")
    assert "WORKFLOW_DISABLED" in failure_of(kit.client.start("twice"))
    assert "WORKFLOW_DISABLED" in failure_of(start(kit, [{"flow": {"name": "twice"}}]))


def test_a_name_that_a_later_deploy_takes_stays_the_flows_for_starts_by_name(kit):
    publish(kit, [], "flow", name="taken")
    app = headrace.App()

    @app.workflow
    async def taken(ctx):
        return "python"

    @app.workflow
    async def parent(ctx):
        return await ctx.child("taken")

    kit.deploy(app)
    assert publish(kit, [], "flow 2", name="taken").version == 2
    results = [
        kit.client.start(name, workspace=where).result()
        for name, where in (("taken", "default"), ("parent", "default"), ("taken", "other"))
    ]
    assert results == ["flow 2", "python", "python"]


def test_a_run_waits_for_a_step_that_is_no_longer_offered(kit):
    run = start(kit, [{"sleep": 60}, call("double", 2, id="a")], "${{ steps.a }}")
    kit.deploy(headrace.App())
    kit.skip(120)
    assert "offers the step double" in run.describe().waiting_for
    kit.deploy(offering.app)
    assert run.result() == 4


def loop(steps, rounds=1000, **more):
    return {"while": {"when": f"index < {rounds}", "max": 1000, "steps": steps}, **more}


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([{"while": {"when": True, "steps": []}}], "after 100 rounds"),
        ([{"for_each": {"items": "${{ lists.range(1001) }}", "steps": []}}], "1,000 rounds"),
        ([loop([loop([{"set": 1}], continue_on_error=True)])], "may take 300 steps"),
        ([loop([{"set": ["${{ previous }}"] * 20}])], "may give 900 KB"),
        ([loop([{"set": ["${{ previous }}"]}])], "nested"),
        ([{"id": "a", "set": "x" * 60_000}, loop([{"set": ["${{ steps.a }}"] * 10}])], "may come to 16 MB"),
        ([{"set": "${{ ['aaaaaaaaaa']" + ".map(x, x + x)" * 17 + " }}"}], "900 KB"),
        ([{"for_each": {"items": [0] * 20, "concurrency": 5, "steps": [{"flow": {"name": "leaf"}}]}}], "sub-processes"),
    ],
)
def test_a_limit_on_cost_fails_the_run(steps, words, monkeypatch):
    monkeypatch.setattr(limits, "STEPS_A_RUN", 300)
    with Kit(offering.app, check_replays=False) as kit:
        publish(kit, [{"set": 1}] * 30, name="leaf")
        why = failure_of(start(kit, steps))
    assert why.startswith("LIMIT_EXCEEDED")
    assert words in why
