"""Flows' row triggers and row steps on the kit, and what is checked of them before they run."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from bson import Int64, ObjectId
from prometheus_client import generate_latest

import headrace
from headrace.engine.rules.flow_rows import FlowChange
from headrace.engine.rules.matching import RowListener
from headrace.fleet.isolation.sandbox import LocalSandbox
from headrace.fleet.triggers import flow_index
from headrace.model import payloads
from headrace.model.field_types import field_types, with_field_types
from headrace.model.settings import load_settings
from headrace.store import schema
from headrace.testing import Kit

FLOWS = {"worksheets": {"deals": {"workspace_field": "tenant"}, "tasks": {"workspace_field": "org.id"}}}
NOW, ID = datetime(2030, 1, 1, tzinfo=UTC), ObjectId("65a000000000000000000001")
DAY = timedelta(days=1)


@pytest.fixture
def kit():
    with Kit(headrace.App(), start=NOW, flows=FLOWS) as kit:
        yield kit


def publish(kit, name="flow", steps=(), result="${{ input }}", workspace="acme", kind="row", **trigger):
    flow = {"name": name, "trigger": {kind: {"worksheet": "deals", **trigger}}, "steps": list(steps), "result": result}
    kit.client.flows.publish(flow, workspace=workspace)


def runs(kit, name="flow", workspace="acme"):
    found = kit.client.runs.list(workflow=name, workspace=workspace)
    return [kit.client.run(each.run_id, workspace=workspace) for each in found][::-1]


def results(kit, name="flow", workspace="acme"):
    return [run.result() for run in runs(kit, name, workspace)]


def app_with(trigger, name="python"):
    app = headrace.App()

    @app.workflow(name=name, trigger=trigger)
    async def seen(ctx, change: headrace.RowChange):
        return repr(change.row)

    return app


def metrics(kit):
    return generate_latest(kit._world._worker.executor.metrics.registry).decode()


def test_each_workspace_has_its_own_triggers_and_an_edit_that_matches_none_leaves_nothing(kit):
    publish(kit, result="${{ input.row.name }}", events=["updated"], fields=["stage"], when='row.stage == "won"')
    publish(kit, result="theirs", workspace="globex", events=["deleted"])
    deals = kit.rows("deals")
    ours, theirs = (deals.insert({"tenant": each, "name": "Tower", "stage": "won"}) for each in ("acme", "globex"))
    for fields in ({"name": "Bridge"}, {"stage": "lost"}):
        deals.update(ours, fields)
        deals.update(theirs, fields)
    stored = kit._world.server.collections
    assert not any(stored[name].documents for name in (schema.RUNS, schema.METERS) if name in stored)

    for id in (ours, theirs):
        deals.update(id, {"stage": "won"})
        deals.delete(id)
    assert (results(kit), results(kit, workspace="globex"), kit.dead_letters) == (["Bridge"], ["theirs"], [])


def test_triggers_follow_a_publish_a_disable_and_a_delete(kit):
    deals, flows = kit.rows("deals"), kit.client.flows
    changes = [
        lambda: None,
        lambda: publish(kit, result="${{ input.row.n }}"),
        lambda: flows.disable("flow", workspace="acme"),
        lambda: flows.enable("flow", workspace="acme"),
        lambda: publish(kit, result="${{ input.row.n }}", when=False),
        lambda: flows.rollback("flow", workspace="acme"),
        lambda: flows.delete("flow", workspace="acme"),
    ]
    for n, change in enumerate(changes):
        change()
        deals.insert({"tenant": "acme", "n": n})
    assert results(kit) == [1, 3, 5]


@pytest.mark.parametrize(
    ("step", "event"),
    [
        ({"update_row": {"worksheet": "deals", "id": "${{ input.row_id }}", "add": {"n": 1}}}, "updated"),
        ({"create_row": {"worksheet": "deals", "set": {}}}, "created"),
        ({"upsert_row": {"worksheet": "deals", "where": {"n": "${{ run.id }}"}}}, "created"),
        ({"delete_row": {"worksheet": "deals", "id": "${{ input.row_id }}"}}, "deleted"),
    ],
)
def test_a_write_triggers_another_flow_and_not_its_own(kit, step, event):
    publish(kit, "writer", [step])
    publish(kit, "reader", result="${{ input.event }}")
    kit.rows("deals").insert({"tenant": "acme"})
    assert (len(results(kit, "writer")), sorted(results(kit, "reader"))) == (1, sorted(["created", event]))
    assert "writer" not in metrics(kit)
    assert 'headrace_trigger_loops_stopped_total{reason="own_chain",workflow="flow"} 1' in metrics(kit)


def test_a_persons_edit_or_delete_after_a_flows_write_triggers_it_again(kit):
    write = {"update_row": {"worksheet": "deals", "id": "${{ input.row_id }}", "add": {"n": 1}}}
    publish(kit, steps=[{"if": "input.row != null", **write}], result="${{ input.event }}")
    deals = kit.rows("deals")
    deals.update(id := deals.insert({"tenant": "acme"}), {"name": "x"})
    assert deals.all() == [{"_id": id, "tenant": "acme", "n": 2, "name": "x"}]
    deals.delete(id)
    assert results(kit) == ["created", "updated", "deleted"]


ROW = {
    "_id": ID,
    "tenant": "acme",
    "due": NOW,
    "lines": [1, {"price": Decimal("1234567890123456.78")}],
    "key": uuid.UUID(int=10),
    "count": Int64(1),
    "text": "2030-01-01T00:00:00.000Z",
}
TYPED = (
    f'row.lines[1].price * 2 == decimal("2469135780246913.56") && row.due.getFullYear() == 2030 && row._id == "{ID}"'
)


@pytest.mark.parametrize("when", [TYPED, f"[1].all(x, {TYPED})"], ids=["on the spot", "in the sandbox"])
@pytest.mark.parametrize("sender", ["watcher", "client", "batch"])
def test_a_flow_has_the_rows_types_and_python_has_its_json(kit, when, sender):
    kit.deploy(app_with(headrace.OnRow("deals")))
    copy = {"create_row": {"worksheet": "tasks", "set": {"copy": "${{ input.row }}"}}}
    publish(kit, steps=[copy], when=when)
    if sender == "watcher":
        kit.rows("deals").insert(ROW)
    elif sender == "client":
        kit.client.rows.changed("deals", str(ID), "created", ROW, workspace="acme")
    else:
        kit.client.rows.changed_many("deals", [{"row_id": str(ID), "event": "created", "row": ROW}], workspace="acme")
    (task,) = kit.rows("tasks").all()
    assert (repr(task["copy"]), task["org"]) == (repr(ROW), {"id": "acme"})
    (seen,) = results(kit, "python")
    assert f"'_id': '{ID}'" in seen
    assert "'price': '1234567890123456.78'" in seen


@pytest.mark.parametrize(
    "types", ["date", ["date"], {"a": "date", "b": "decimal", "c": {"9": "uuid", "0": []}, "d": "x"}]
)
def test_types_that_do_not_fit_change_nothing(types):
    row = {"a": "soon", "b": "1e99999999", "c": [5], "d": 1}
    assert with_field_types(json.loads(json.dumps(row)), types) == row


@pytest.mark.parametrize("wrap", ["{}", "[1].map(x, {})[0]"], ids=["on the spot", "in the sandbox"])
@pytest.mark.parametrize(
    ("when", "letter"),
    [
        ("row.nothing != 1", None),
        ("before.name != 'x'", None),
        ("row.name > 1", "types do not fit"),
        ("1 / row.zero == 0", "by zero"),
        ("row.name", "gave text, not true or false"),
    ],
)
def test_a_when_that_errs_is_never_true_and_harms_no_other_flow(kit, wrap, when, letter):
    publish(kit, when=wrap.format(when))
    publish(kit, "other", when="${{ event == 'created' && before == null }}")
    kit.rows("deals").insert({"tenant": "acme", "name": "true", "zero": 0})
    assert (len(runs(kit)), len(runs(kit, "other"))) == (0, 1)
    assert [(each.code, letter in each.message) for each in kit.dead_letters] == [("TRIGGER_FAILED", True)] * bool(
        letter
    )
    assert f"headrace_flow_trigger_fields_missing_total {int(not letter)}" in metrics(kit)


@pytest.mark.parametrize("rest", ["", " && row.none", " && false || true", " && false ? false : true", " == false"])
@pytest.mark.parametrize("text", ['"won"', "'lost'", r'"w\x6fn"', '"""won"""', f'"{ID}"'])
def test_the_short_way_to_a_no_agrees_with_cel(text, rest):
    for stage in ("won", "", None, 1, ["won"], ID, NOW, Decimal(1)):
        row, when = {"deal": {"stage": stage}}, f"row.deal.stage == {text}{rest}"
        types = field_types(row, None, 0)
        change = FlowChange(payloads.encode({"row": row}, "it"), types)
        answers = [change.ask(RowListener("flow", 0, None, (), when=each), here=True) for each in (when, f"({when})")]
        assert answers[0] == answers[1], (when, stage)


def test_a_when_goes_to_the_sandbox_if_it_may_be_slow_or_its_workspace_has_had_its_time(kit, monkeypatch):
    kinds, submit = [], LocalSandbox.submit
    monkeypatch.setattr(LocalSandbox, "submit", lambda *given: (kinds.append(given[1]), submit(*given)))
    publish(kit, when="row.name.size() > 0", result=None)
    deals = kit.rows("deals")
    deals.insert({"tenant": "acme", "name": "x"})
    assert kinds == []
    deals.insert({"tenant": "acme", "name": "x" * 100_000})
    monkeypatch.setattr(flow_index, "_SECONDS_A_BATCH", 0)
    deals.insert({"tenant": "acme", "name": "x"})
    assert (kinds, len(runs(kit))) == (["expressions"] * 2, 3)


@pytest.mark.parametrize(
    ("python", "own"),
    [(headrace.OnRow("deals"), {}), (headrace.OnRowDate("deals", "due"), {"kind": "row_date", "field": "due"})],
)
def test_a_python_workflow_that_takes_a_flows_name_is_triggered_beside_it(kit, python, own):
    publish(kit, result="the flow", **own)
    kit.deploy(app_with(python, "flow"))
    kit.rows("deals").insert({"_id": 1, "tenant": "acme", "due": NOW + DAY})
    kit.skip(2 * DAY)
    assert sorted(each[:8] for each in results(kit)) == ["the flow", "{'_id': "]


def remind(kit, **more):
    result = "${{ [input.row_id, (input.row.due - run.started + duration('30m')).getHours()] }}"
    publish(kit, kind="row_date", result=result, **{"field": "due", "offset": "-1d", **more})


def test_a_date_fires_for_rows_old_and_new_and_follows_their_edits(kit):
    deals = kit.rows("deals")
    row = {"tenant": "acme", "due": NOW + 5 * DAY, "open": True}
    deals.insert(row | {"_id": "old"})
    deals.insert(row | {"_id": "past", "due": NOW})
    deals.insert(row | {"_id": "theirs", "tenant": "globex"})
    remind(kit, when="row.open && row.due > timestamp('2020-01-01T00:00:00Z')")
    for id in ("moved", "closed", "deleted"):
        deals.insert(row | {"_id": id})
    deals.update("moved", {"due": NOW + 7 * DAY})
    deals.update("closed", {"open": False})
    deals.delete("deleted")
    kit.skip(10 * DAY)
    assert (results(kit), kit.dead_letters) == ([["old", 24], ["moved", 24]], [])
    assert 'headrace_row_dates_total{outcome="set",workflow="flow"}' in metrics(kit)


def test_dates_follow_a_change_of_their_trigger(kit):
    remind(kit)
    kit.rows("deals").insert({"_id": 1, "tenant": "acme", "due": NOW + 5 * DAY})
    remind(kit, offset="-2d", at="09:00", tz="Europe/Berlin")
    kit.skip(60)
    assert len(kit._world.server.collections[schema.DATES].documents) == 1
    kit.skip(10 * DAY)
    assert results(kit) == [["1", 40]]


def test_a_disabled_flows_dates_follow_their_rows_and_pass_by_and_a_deleted_ones_go(kit):
    remind(kit, offset=0)
    deals, flows = kit.rows("deals"), kit.client.flows
    for id in (1, 2, 3, 6):
        deals.insert({"_id": id, "tenant": "acme", "due": NOW + id * DAY})
    flows.disable("flow", workspace="acme")
    deals.delete(2)
    kit.skip(1.5 * DAY)
    flows.enable("flow", workspace="acme")
    kit.skip(3 * DAY)
    flows.delete("flow", workspace="acme")
    deals.delete(6)
    remind(kit, offset=0)
    kit.skip(3 * DAY)
    assert results(kit) == [["3", 0]]


def test_a_value_that_looks_like_an_operator_is_only_a_value(kit):
    kit.rows("deals").insert({"_id": 1, "tenant": "default", "n": 5})
    steps = [
        {"id": "value", "find_rows": {"worksheet": "deals", "where": {"n": "${{ input }}"}}},
        {"id": "operator", "find_rows": {"worksheet": "deals", "where": {"n": {"gt": "${{ input.gt }}"}}}},
    ]
    kit.client.flows.publish(
        {"name": "flow", "steps": steps, "result": "${{ [size(steps.value), size(steps.operator)] }}"}
    )
    assert kit.client.start("flow", {"gt": 1}).result() == [0, 1]


def test_erasing_a_workspace_removes_its_receipts(kit):
    for workspace in ("acme", "globex"):
        publish(kit, steps=[{"create_row": {"worksheet": "tasks", "set": {}}}], workspace=workspace)
        kit.rows("deals").insert({"tenant": workspace})
    kit.client.workspaces.erase("acme")
    kit.skip(20)
    assert list(kit._world.rows._receipts) == ["globex"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("find_rows: {worksheet: deals, where: {n: {$gt: 1}}}", "`$gt` is not an operator; did you mean gt?"),
        ("find_rows: {worksheet: deals, where: {address: {city: x}}}", "is written address.city"),
        ("find_rows: {worksheet: deals, where: {$where: x}}", "is not a field"),
        ("find_rows: {worksheet: deals, where: {$or: [{a: 1}]}}", "written `any_of`"),
        ("find_rows: {worksheet: deals, where: {any_of: '${{ input }}'}}", "is a list of conditions"),
        ("find_rows: {worksheet: deals, where: {any_of: [{any_of: [{a: 1}]}]}}", "inside another"),
        ("find_rows: {worksheet: deals, where: {n: {in: 1}}}", "needs a list"),
        ("find_rows: {worksheet: deals, order: amount desc}", "like -amount"),
        ("find_rows: {worksheet: deals, order: '${{ input }}'}", "cannot be computed"),
        ("create_row: {worksheet: deals, set: {'${{ input }}': 1}}", "cannot be computed"),
        ("create_row: {worksheet: deals, set: {_id: 1}}", "`_id` cannot be written"),
        ("create_row: {worksheet: deals, set: {_cause.0: x}}", "`_cause` cannot be written"),
        ("create_row: {worksheet: tasks, set: {org: {id: globex}}}", "holds the row's workspace"),
        ("update_row: {worksheet: deals, id: 1}", "needs `set` or `add`"),
        ("update_row: {worksheet: deals, id: 1, set: {a.$.b: 1}}", "is not a field"),
        ("update_row: {worksheet: deals, id: 1, set: {a: 1, a-b: 1}, add: {a.b: 1}}", "written twice"),
        ("update_row: {worksheet: deals, id: 1, add: {a: one}}", "needs a number"),
        ("upsert_row: {worksheet: deals, where: {n: {gt: 1}}}", "plain values"),
        ("upsert_row: {worksheet: deals, where: {tenant: globex}}", "holds the row's workspace"),
        ("row_date: {worksheet: deals, field: due, offset: 3 days before}", "like -3d"),
        ("row_date: {worksheet: deals, field: due, offset: -2h, at: '09:00'}", "`at` sets the time of day"),
        ("row_date: {worksheet: deals, field: due, tz: Berlin}", "not a time zone"),
        ("row_date: {worksheet: deals, field: $due}", "is not a field"),
        ("row: {worksheet: deals, events: [created], fields: [stage]}", "applies to updates"),
    ],
)
def test_a_mistake_is_found_with_its_line(kit, text, words):
    rest = f"trigger:\n  {text}\nsteps: []" if text.startswith("row") else f"steps:\n- {text}"
    (mistake,) = kit.client.flows.check(f"name: flow\n{rest}")
    assert (mistake.line, words in mistake.message, "OnRow" in mistake.message) == (3, True, False), mistake


def test_the_kit_names_the_setting_that_a_worksheet_needs(kit):
    with pytest.raises(headrace.ConfigError, match=r"Kit\(app, flows="):
        kit.rows("people")


def test_worksheets_come_from_a_file_or_the_environment(tmp_path, monkeypatch):
    (file := tmp_path / "headrace.yaml").write_text(
        "flows:\n  source_uri: mongodb://db/crm\n  worksheets:\n    Deals.v2: {workspace_field: Org.id}\n"
    )
    from_file = load_settings(file).flows
    monkeypatch.setenv("HEADRACE_FLOWS__SOURCE_URI", "mongodb://db/crm")
    monkeypatch.setenv("HEADRACE_FLOWS__WORKSHEETS", '{"Deals.v2": {"workspace_field": "Org.id"}}')
    assert load_settings().flows == from_file
    assert from_file.worksheets["Deals.v2"].workspace_field == "Org.id"


@pytest.mark.parametrize(
    ("flows", "words"),
    [
        ({"worksheets": "deals"}, "each collection with its field"),
        ({"worksheets": {"deals": "tenant"}}, "each collection with its field"),
        ({"worksheets": {"deals": {}}}, "required"),
        ({"worksheets": {"system.users": {"workspace_field": "t"}}}, "not a collection's name"),
        *(({"worksheets": {"deals": {"workspace_field": f}}}, "dotted path") for f in ("", "a..b", "$t", "_id")),
        ({"source_uri": "db:27017"}, "should begin with mongodb://"),
    ],
)
def test_a_wrong_setting_is_named(flows, words):
    with pytest.raises(headrace.ConfigError, match=rf"flows\.{next(iter(flows))}.*{words}"):
        load_settings(flows=flows)
