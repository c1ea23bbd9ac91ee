"""Trials of drafts, and the paths of runs on the kit."""

import asyncio
import json
from datetime import UTC, datetime

import msgspec
import pytest

import headrace
from headrace.engine.replay import flow_host
from headrace.flows.trial import Samples, try_flow
from headrace.model.errors import BadInput
from headrace.model.runs import scoped
from headrace.operations.flow_paths import run_path, trial
from headrace.operations.flow_processes import FlowProcesses, TooManyWaiting
from headrace.testing import Kit
from tests.apps import offering
from tests.support.processes import run_cli

DEAL = """
name: deal
steps:
  - id: review
    if: input.amount > 100
    form:
      title: Approve ${{ input.amount }}?
      fields: {approved: {type: boolean}, note: {type: text, required: false}}
      notify: [{call: {step: mail, input: "${{ form.url }}"}}]
  - if: steps.review != null && !steps.review.approved
    stop: {result: declined}
  - id: invoice
    http:
      url: https://billing.example/${{ input.amount }}
      headers: {Authorization: "Bearer ${{ secrets.billing }}"}
  - sleep: 3d
  - id: row
    update_row: {worksheet: deals, id: "7", set: {invoice: "${{ steps.invoice.json.number * 2 }}"}}
result: ${{ steps.row.invoice }}
"""
INVOICE = {"invoice": {"json": {"number": 21}}}


def tried(source=DEAL, **samples):
    samples = Samples(**{"input": {"amount": 500}} | samples)
    return json.loads(msgspec.json.encode(try_flow(source, samples, "acme", datetime(2030, 1, 1, tzinfo=UTC))))


def outcomes(path):
    return {step["id"] or step["place"]: step["counts"] for step in path["steps"]}


def visits(path, label):
    return next(step["visits"] for step in path["steps"] if label in (step["id"], step["place"]))


def test_a_trial_takes_samples_makes_up_the_rest_and_names_secrets():
    path = tried(steps=INVOICE)
    assert (path["status"], path["result"]) == ("COMPLETED", {"value": 42})
    assert path["assumed"] == ["steps[0].form.notify[0]", "review", "row"]
    assert visits(path, "review")[0]["result"] == {"value": {"approved": True, "note": None}}
    assert visits(path, "invoice")[0]["arguments"]["value"] == {
        "url": "https://billing.example/500",
        "headers": {"Authorization": "Bearer ${{ secrets.billing }}"},
    }
    assert tried(steps={"review": {"approved": False}})["result"] == {"value": "declined"}
    assert outcomes(tried(input={"amount": 1}, steps=INVOICE))["review"] == {"skipped": 1}


@pytest.mark.parametrize(
    ("samples", "code", "step"),
    [
        ({}, "EXPRESSION_FAILED", "row"),
        ({"errors": {"invoice": "down"}}, "STEP_FAILED", "invoice"),
        ({"errors": {"review": "late"}}, "STEP_TIMEOUT", "review"),
        ({"steps": {"invoice": {"status": 404}}}, "STEP_FAILED", "invoice"),
    ],
)
def test_a_trial_fails_where_a_run_would(samples, code, step):
    path = tried(**samples)
    assert (path["status"], path["error"]["code"], outcomes(path)[step]) == ("FAILED", code, {"failed": 1})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"invoce": {}}, "no step has that id; did you mean .?invoice"),
        ({"steps[3]": 1}, "a `sleep` step is really taken"),
        ({"invoice": {"number": 1}}, "put the body under `json`"),
        ({"invoice": {"status": "200"}}, "`status` must be a whole number"),
        ({"row": {"due": {"$date": "soon"}}}, "`.date` in a sample must be a time"),
        ({"review": True}, "it must be a map"),
        ({"review": {"approved": "perhaps", "nota": ""}}, "`approved` must be true or false; `nota` is not a field"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(steps, message):
    with pytest.raises(BadInput, match=message):
        tried(steps=steps)


def test_a_long_path_keeps_its_counts_its_failures_and_its_end_within_a_size():
    steps = [{"id": f"s{n}", "set": "${{ input }}"} for n in range(7)]
    steps.append({"id": "odd", "set": "${{ 1 / (item - 500) }}", "continue_on_error": True})
    path = tried(
        {"name": "long", "steps": [{"for_each": {"items": list(range(1000)), "steps": steps}}]}, input="é" * 99
    )
    assert outcomes(path)["odd"] == {"completed": 999, "failed": 1}
    assert [visit["rounds"][0] for visit in visits(path, "odd")] == [*range(18), 500, 999]
    large = tried(
        {"name": "large", "steps": [{"for_each": {"items": [1] * 20, "steps": steps[:7]}}]}, input="é" * 50_000
    )
    assert visits(large, "s0")[0]["result"]["preview"].startswith('"éé')
    assert len(msgspec.json.encode(large)) < 1_100_000


def one_expression(text):
    return {"name": "costly", "steps": [], "result": f"${{{{ {text} }}}}"}


def test_a_sample_may_hold_dates_and_decimals():
    row = {"due": {"$date": "2030-01-02"}, "prices": [{"$numberDecimal": "0.10"}]}
    path = tried(one_expression("[input.due > run.started, input.prices[0] * 3]"), input=row)
    assert path["result"] == {"value": [True, "0.30"]}


@pytest.mark.slow
def test_a_costly_trial_is_stopped_and_keeps_no_other_workspace_waiting():
    slow = {"for_each": {"items": [1] * 1000, "steps": [{"set": "${{ input.map(x, input.map(y, x)).size() }}"}] * 9}}
    greedy = one_expression("['aaaaaaaaaa']" + ".map(x, x.replace('a', x))" * 4)

    async def session():
        processes = FlowProcesses(cpu_seconds=3)
        samples = Samples(list(range(95)))
        costly = [
            asyncio.create_task(trial(processes, {"name": "a", "steps": [slow]}, samples, "loud")) for _ in "1234"
        ]
        try:
            await asyncio.sleep(0)
            with pytest.raises(TooManyWaiting):
                await trial(processes, one_expression("1"), Samples(), "loud")
            assert json.loads(await trial(processes, one_expression("1"), Samples(), "quiet"))["result"]["value"] == 1
            assert not costly[1].done()
            with pytest.raises(BadInput, match="3 s of CPU time"):
                await costly[0]
            for each in costly:
                each.cancel()
            await asyncio.wait(costly)
            with pytest.raises(BadInput, match="400 MB of memory"):
                await trial(processes, greedy, Samples(), "loud")
            with pytest.raises(headrace.InvalidFlow, match="line 1"):
                await trial(processes, "name: x", Samples(), "loud")
        finally:
            await processes.close()

    asyncio.run(session())


class Here:
    """In place of child processes."""

    async def run(self, workspace, what, prepare):
        return (await prepare())()


@pytest.fixture
def kit():
    with Kit(
        offering.app,
        public_url="https://headrace.example",
        flows={"worksheets": {"deals": {"workspace_field": "tenant"}}},
    ) as kit:
        yield kit


def start(kit, steps, input=None, **top):
    kit.client.flows.publish({"name": "flow", "steps": steps, **top})
    run = kit.client.start("flow", input)
    kit.skip(10)
    return run


def path_of(kit, run, in_full=True):
    async def read():
        store = kit._connection.store
        return await run_path(Here(), store, await store.heads.get(scoped("default", run.id)), in_full=in_full)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flow_host, "evaluate_quickly", lambda *_: pytest.fail("the path evaluated an expression"))
        return json.loads(kit._world.call(read()))


def double(input, **more):
    return {"call": {"step": "double", "input": input}, **more}


def test_the_path_of_a_run_follows_it_as_it_waits_and_ends(kit):
    loop = {"items": "${{ input.map(x, x + 1) }}", "concurrency": 2, "steps": [double("${{ item }}", id="twice")]}
    branches = {"a": [{"id": "nap", "sleep": "1h"}], "b": [{"id": "hi", "flow": {"name": "greet", "input": "amy"}}]}
    cases = [{"when": "size(steps.all) > 5", "steps": [{"id": "many", "set": 1}]}, {"steps": [{"id": "few", "set": 2}]}]
    steps = [{"id": "all", "for_each": loop}, {"id": "both", "parallel": branches}, {"switch": cases}]
    run = start(kit, steps, [1, 2, 3], lock={})
    waiting = path_of(kit, run)
    done = {"all": {"completed": 1}, "twice": {"completed": 3}, "hi": {"completed": 1}}
    assert outcomes(waiting) == done | {"both": {"running": 1}, "nap": {"running": 1}}
    assert [(each["rounds"], each["result"]["value"]) for each in visits(waiting, "twice")] == [
        ([0], 4),
        ([1], 6),
        ([2], 8),
    ]
    kit.client.flows.publish({"name": "flow", "steps": []})
    run.result()
    ended = path_of(kit, run)
    assert (ended["whole"], ended["document"]["steps"]) == (True, steps)
    assert outcomes(ended) == done | {label: {"completed": 1} for label in ("both", "nap", "steps[2]", "few")}
    assert visits(ended, "both")[0]["result"]["value"] == {"a": None, "b": "hello amy"}


@pytest.mark.parametrize("force", [False, True])
def test_the_path_of_a_cancelled_run_ends_where_it_was(kit, force):
    run = start(kit, [double(1, id="first"), {"id": "nap", "sleep": "1h"}, double(2)])
    run.cancel(force=force)
    kit.skip(10)
    assert outcomes(path_of(kit, run)) == {"first": {"completed": 1}, "nap": {"cancelled": 1}}


@pytest.mark.parametrize(
    ("wrong", "code"),
    [(double("no number"), "INVALID_INPUT"), ({"call": {"step": "succeed_at", "input": 9}}, "STEP_FAILED")],
)
def test_the_path_shows_failures_that_were_passed_over_and_handled(kit, wrong, code):
    steps = [wrong | {"id": "passed", "continue_on_error": True}, double(1, id="good"), wrong | {"id": "fatal"}]
    path = path_of(kit, start(kit, steps, on_failure=[double(2, id="rescue")]))
    failed, completed = {"failed": 1}, {"completed": 1}
    assert outcomes(path) == {"passed": failed, "good": completed, "fatal": failed, "rescue": completed}
    assert (path["whole"], visits(path, "fatal")[0]["error"]["code"]) == (True, code)
    assert visits(path, "rescue")[0]["result"] == {"value": 4}


def test_the_path_of_a_retried_run_is_its_latest(kit):
    run = start(kit, [{"id": "it", "call": {"step": "succeed_at", "input": 2}}])
    kit.replace(offering.succeed_at, lambda attempt: 7)
    run.retry()
    run.result()
    assert visits(path_of(kit, run), "it")[0]["result"] == {"value": 7}


def test_only_the_full_path_has_a_forms_link(kit):
    notify = [{"id": "link", "set": "${{ form.url }}"}, {"stop": {"error": "see ${{ form.url }}"}}]
    run = start(kit, [{"id": "ask", "form": {"title": "Well?", "notify": notify}}])
    token = visits(path_of(kit, run), "link")[0]["result"]["value"].rpartition("/")[2]
    path = path_of(kit, run, in_full=False)
    assert token not in json.dumps(path)
    assert visits(path, "ask")[0]["error"]["message"].endswith("/(hidden)")


def test_the_command_tries_a_file_with_no_services(tmp_path):
    (file := tmp_path / "deal.yaml").write_text(DEAL)
    done = run_cli("flows", "try", file, "--input", '{"amount": 5}', "--step", 'invoice={"json": {"number": 21}}')
    assert done.stdout.splitlines()[1].split()[:4] == ["review", "form", "1", "skipped"]
    assert done.stdout.endswith("COMPLETED: 42\n")


def test_the_path_shows_the_rows_that_steps_gave(kit):
    create = {"worksheet": "deals", "set": {"amount": "${{ decimal('9.50') }}"}}
    update = {"worksheet": "deals", "id": "${{ steps.made._id }}", "add": {"amount": 1}}
    path = path_of(kit, start(kit, [{"id": "made", "create_row": create}, {"id": "more", "update_row": update}]))
    made, more = (visits(path, label)[0] for label in ("made", "more"))
    assert more["arguments"]["value"]["id"] == made["result"]["value"]["_id"]
    assert more["result"]["value"]["amount"] == "10.50"
