"""Debounce and batches, on the kit."""

from datetime import date, timedelta

import pytest

import headrace
from headrace import Batch, Debounce, Status
from headrace.engine.rules import groups
from headrace.fleet.chores import groups as closing
from headrace.model.groups import Member
from headrace.sdk.catalog import Catalog
from headrace.store import schema
from headrace.testing import Kit
from tests.apps import bursts as apps
from tests.apps.bursts import Edit
from tests.support.personal import documents_in, holding, new_key


@pytest.fixture
def kit():
    with Kit(apps.app) as kit:
        yield kit


def failure_of(run):
    with pytest.raises(headrace.RunFailed) as failed:
        run.result()
    return failed.value


def taker(run):
    run.result()
    return run.describe().merged_into


def waited(kit, run):
    """The seconds from a start to that of the run which took its place."""
    other = kit.client.run(taker(run), workspace=run.workspace)
    return (other.describe().created - run.describe().created).total_seconds()


def test_a_burst_on_one_key_in_one_workspace_is_one_run_with_the_latest_input(kit):
    start = kit.client.start
    burst = [start(apps.reindex, Edit("a", value, date(2020, 2, 29))) for value in range(20)]
    others = [start(apps.reindex, Edit("b", 50)), start(apps.reindex, Edit("a", 60), workspace="acme")]
    assert "its debounce" in burst[0].describe().waiting_for
    assert [run.result() for run in burst] == [Edit("a", 19, date(2020, 2, 29))] * 20
    assert [run.result().value for run in others] == [50, 60]
    (run_id,) = set(map(taker, burst))
    assert kit.client.run(run_id).describe().merged == 20
    first = burst[0].describe()
    assert (first.status, first.error, first.input.value) == (Status.MERGED, None, 0)
    assert 5 <= waited(kit, burst[-1]) <= 6.5


def test_a_burst_that_goes_on_ends_at_max_wait(kit):
    runs = []
    for value in range(25):
        runs.append(kit.client.start(apps.reindex, Edit("a", value)))
        kit.skip(3)
    assert len(set(map(taker, runs))) == 2
    assert 60 <= waited(kit, runs[0]) <= 61.5
    assert runs[-1].result().value == 24


def test_only_the_run_that_takes_their_place_is_charged(kit):
    kit.client.limits.set("acme", soft="5/d", hard="2/d")
    runs = kit.client.start_many(apps.reindex, [Edit("a", value) for value in range(20)], workspace="acme")
    assert runs[0].result().value == 19
    limits = kit.client.limits.get("acme")
    assert (limits.soft_left, limits.hard_left) == (4, 1)


@pytest.mark.parametrize("together", [False, True])
def test_each_start_is_in_one_batch_in_order_however_often_it_is_sent(kit, together):
    edits, ids = [Edit("a", value, date(2020, 1, 1)) for value in range(10)], [f"e{n}" for n in range(10)]
    for count in (3, 6, 10, 10):
        if together:
            runs = kit.client.start_many(apps.export, edits[:count], run_ids=ids[:count])
        else:
            runs = [
                kit.client.start(apps.export, edit, run_id=id) for edit, id in zip(edits[:count], ids, strict=False)
            ]
    batches = {taker(run): run.result() for run in runs}
    assert [edit for batch in batches.values() for edit in batch] == edits
    assert all(edit in run.result() for edit, run in zip(edits, runs, strict=True))
    assert waited(kit, runs[0]) < 1
    assert 30 <= waited(kit, runs[-1]) <= 31.5
    assert not [each for name, each in documents_in(kit) if name == schema.CLOSINGS or "look" in each]


def test_batches_are_by_key_and_workspace_and_take_the_workflows_lock(kit):
    edits = [Edit(row, value) for value, row in enumerate("ababab")]
    runs = kit.client.start_many(apps.export_by_row, edits)
    other = kit.client.start(apps.export_by_row, Edit("a", 9), workspace="acme")
    assert [run.result() for run in (*runs[:2], other)] == [[0, 2, 4], [1, 3, 5], [9]]
    first, second = sorted(kit.client.run(taker(run)).describe().ended for run in runs[:2])
    assert second - first >= timedelta(seconds=1)


def test_a_debounce_feeds_a_batch(kit):
    runs = kit.client.start_many(apps.export_latest, [Edit(row, value) for value, row in enumerate("abcabca")])
    assert [run.result() for run in runs] == [{"a": 6, "b": 4, "c": 5}] * 7


def test_a_batch_closes_before_it_is_too_large_and_a_large_value_goes_alone(kit):
    sizes = [400_000, 400_000, 400_000, 2_000_000]
    runs = [kit.client.start(apps.measure, "x" * size) for size in sizes]
    assert [run.result() for run in runs] == [sizes[:2], sizes[:2], sizes[2:3], sizes[3:]]
    assert max(waited(kit, run) for run in runs) < 5


def test_a_large_value_is_debounced_by_its_key(kit):
    runs = [kit.client.start(apps.measure_latest, text) for text in ("a", "a" * 2_000_000, "b" * 1_000_000, "b")]
    assert [run.result() for run in runs] == [2_000_000, 2_000_000, 1, 1]


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(
    ("bad", "code", "words"),
    [
        ({"row": "a", "value": "many"}, "INVALID_INPUT", "value"),
        ({"row": "raises", "value": 1}, "KEY_FAILED", "no such row"),
        ({"row": "none", "value": 1}, "KEY_FAILED", "it gave None"),
    ],
)
@pytest.mark.parametrize("workflow", ["export_by_row", "reindex"])
def test_a_bad_start_fails_alone(kit, workflow, bad, code, words, later):
    good = kit.client.start(workflow, {"row": "a", "value": 7})
    run = kit.client.start(workflow, bad, at=kit.now + timedelta(seconds=2) if later else None)
    failure = failure_of(run)
    assert (failure.code, words in failure.message) == (code, True)
    assert good.result() in ([7], {"row": "a", "value": 7, "day": None})
    with pytest.raises(headrace.Refused, match="restart it"):
        run.retry()
    assert run.restart(input={"row": "a", "value": 8}).result() in ([8], {"row": "a", "value": 8, "day": None})


def test_a_batchs_run_is_restarted_with_its_list(kit):
    runs = kit.client.start_many(apps.export_soon, [1, 2])
    assert kit.client.run(taker(runs[0])).restart().result() == [1, 2]
    with pytest.raises(headrace.Refused, match="took its place"):
        runs[0].fork("step")


def test_a_cancel_withdraws_a_waiting_input_and_spares_the_run_later(kit):
    start = kit.client.start
    first, second = (start(apps.reindex, Edit("a", value)) for value in (1, 2))
    second.cancel()
    assert (first.result().value, failure_of(second).code) == (1, "CANCELLED")
    assert waited(kit, first) < 7
    gone = start(apps.collect_notes, 0)
    gone.cancel()
    kept = [start(apps.collect_notes, value) for value in (1, 2)]
    kit.skip(1)
    kept[0].cancel()
    run = kit.client.run(kept[0].describe().merged_into, workflow=apps.collect_notes).describe()
    assert (run.status, run.input) == (Status.WAITING, [1, 2])


def test_signals_follow_a_start_whenever_they_come(kit):
    kit.client.run("first").signal("note", "before", id="1")
    first = kit.client.start(apps.collect_notes, 1, run_id="first")
    first.signal("note", "waiting")
    second = kit.client.start(apps.collect_notes, 2)
    kit.skip(1)
    for _ in range(2):
        second.signal("note", "after", id="1")
    assert second.result() == ["before", "waiting", "after"]


def test_a_delayed_start_arrives_at_its_time(kit):
    at = kit.now + timedelta(days=2)
    late = kit.client.start(apps.reindex, Edit("a", 1), at=at)
    assert (late.describe().waiting_for, late.describe().due) == ("its start time", at)
    assert kit.client.start(apps.reindex, Edit("a", 2)).result().value == 2
    kit.skip(at - kit.now - timedelta(seconds=1))
    assert kit.client.start(apps.reindex, Edit("a", 3)).result().value == late.result().value == 1


def test_children_skip_both_controls(kit):
    began = kit.now
    assert kit.client.start(apps.parent).result() == [1, 2, 3]
    assert kit.now - began < timedelta(seconds=1)


def test_a_pause_holds_the_run_and_a_disabled_workflow_refuses_its_starts(kit):
    kit.client.workflows.pause("export_soon")
    runs = kit.client.start_many(apps.export_soon, [1, 2])
    kit.skip(10)
    assert kit.client.run(runs[0].describe().merged_into).describe().reason == "paused"
    kit.client.workflows.resume("export_soon")
    assert runs[1].result() == [1, 2]
    kit.client.workflows.disable("export_soon")
    kit.skip(1)
    assert failure_of(kit.client.start(apps.export_soon, 3)).code == "WORKFLOW_DISABLED"


def test_row_changes_are_batched_with_all_their_causes(kit):
    for row_id, cause in (("1", ["a", "b"]), ("2", ["c"])):
        kit.client.rows.changed("deals", row_id, "created", {}, cause=cause)
    kit.skip(1)
    (run,) = kit.client.runs.list(status="COMPLETED")
    assert sorted(kit.client.run(run.run_id).result()) == ["1", "2"]
    assert next(each["cause"] for _, each in documents_in(kit) if each.get("merged")) == ["c", "a", "b"]


def test_the_run_has_the_tags_that_its_starts_share(kit):
    runs = [kit.client.start(apps.export_soon, n, tags={"shop": "7", "order": str(n)}) for n in (1, 2)]
    assert kit.client.run(taker(runs[0])).describe().tags == {"shop": "7"}


def test_past_its_cap_a_workspaces_groups_close_early_and_nothing_is_lost():
    with Kit(apps.app, max_waiting_starts=5) as kit:
        quiet = kit.client.start(apps.reindex, Edit("a", 0), workspace="quiet")
        runs = [kit.client.start(apps.reindex, Edit(str(value), value)) for value in range(12)]
        waiting = kit._world.call(kit._connection.counts.waiting("default"))
        assert waiting["debounce"] == 5
        assert [run.result().value for run in runs] == list(range(12))
        assert waited(kit, runs[0]) < 1 < 5 <= waited(kit, quiet)


def test_a_burst_too_long_for_one_closing_is_still_one_run(kit, monkeypatch):
    monkeypatch.setattr(closing, "_MEMBERS_AT_ONCE", 8)
    runs = kit.client.start_many(apps.reindex, [Edit("a", value) for value in range(30)])
    assert {run.result().value for run in runs} == {29}
    assert len(list(kit.client.runs.list(status="COMPLETED"))) == 1


def test_inputs_are_encrypted_while_they_wait_and_erased_with_their_workspace():
    with Kit(apps.app, encryption={"keys": [new_key()]}) as kit:
        runs = kit.client.start_many(apps.export, [Edit("Zq7marker", n) for n in range(5)], workspace="acme")
        assert [each.value for each in runs[0].result()] == [0, 1, 2, 3]
        assert not holding("Zq7marker", documents_in(kit))
        kit.client.workspaces.erase("acme")
        kit.skip(60)
        assert not [each for name, each in documents_in(kit) if name == schema.RUNS]


def test_the_depth_of_a_joint_cause_is_that_of_the_longest_chain():
    members = [Member("", "", 0, 0, cause=cause) for cause in (("a",), ("a", "a", "a"), (), ("b", "a"))]
    assert groups.joint_cause(members) == groups.joint_cause(groups.cause_bearers(members)) == ("b", "a", "a", "a")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Debounce("row_id"), "plain function"),
        (lambda: Debounce(None, period=300), "max_wait must be at least"),
        (lambda: Debounce(None, period="5s"), "not a duration"),
        (lambda: Batch(max_size=0), "from 1 to 1,000"),
        (lambda: Batch(max_wait=0), "above zero"),
    ],
)
def test_bad_options_are_errors_at_import(make, words):
    with pytest.raises(headrace.ConfigError, match=words):
        make()


def test_a_batchs_workflow_must_take_a_list():
    app = headrace.App()

    @app.workflow(batch=Batch())
    async def single(ctx, edit: Edit): ...

    with pytest.raises(headrace.ConfigError, match="must take a list"):
        Catalog(app)


@pytest.mark.parametrize("batch", [None, Batch(max_size=5, max_wait=3)])
def test_a_merged_start_gives_the_streams_and_state_of_the_run_in_its_place(batch):
    app = headrace.App()

    @app.step
    async def tell() -> None:
        for word in ("a", "b"):
            await headrace.current_step().stream("words").awrite(word)

    @app.workflow(debounce=Debounce(lambda _: "key", period=5, max_wait=60), batch=batch)
    async def narrate(ctx, value) -> None:
        await ctx.step(tell)
        ctx.set_state("told")

    with Kit(app) as kit:
        first, second = (kit.client.start(narrate, number) for number in range(2))
        assert (first.state(), first.streams()) == (None, [])
        chunks = list(first.stream("words"))
        assert [chunk.value for chunk in chunks] == ["a", "b"]
        assert list(second.stream("words", after=chunks[0].id)) == chunks[1:]
        assert list(second.stream("other")) == []
        assert (second.describe().status, second.state(), second.streams()) == (Status.MERGED, "told", ["words"])
