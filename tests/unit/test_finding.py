"""Tags, listing and bulk changes, through the kit's clients."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import headrace
from headrace import BadInput, Status
from headrace.testing import Kit

START = datetime(2024, 2, 28, tzinfo=UTC)
AMY, BOB = {"customer": "amy"}, {"customer": "bob"}
app = headrace.App()


@app.step
def charge(cents: int) -> int:
    if cents < 0:
        raise headrace.Fatal("no refunds")
    return cents


@app.workflow
async def order(ctx, cents: int) -> int:
    return await ctx.step(charge, cents)


@app.workflow
async def approval(ctx) -> None:
    await ctx.wait_for_signal("approve")


@pytest.fixture
def kit():
    with Kit(app, start=START) as made:
        yield made


@pytest.fixture
def runs(kit):
    """Five runs, an hour apart."""
    for run_id, workflow, input, workspace, tags in (
        ("a", order, 1, "acme", AMY | {"region": "eu"}),
        ("b", order, -1, "acme", AMY),
        ("c", approval, None, "acme", BOB | {"region": "eu"}),
        ("d", order, -1, "globex", AMY),
        ("e", approval, None, "globex", None),
    ):
        kit.client.start(workflow, input, run_id=run_id, workspace=workspace, tags=tags)
        kit.skip(3600)
    return kit.client.runs


def ids(found):
    return "".join(each.run_id for each in found)


def test_every_filter_lists_and_counts_the_same_runs_newest_first(runs):
    for filters, expected in (
        ({}, "edcba"),
        ({"tags": AMY}, "dba"),
        ({"tags": AMY, "workspace": "acme"}, "ba"),
        ({"tags": AMY | {"region": "eu"}}, "a"),
        ({"tags": {"customer": "am"}}, ""),
        ({"tags": {"region": "eu"}, "workflow": approval}, "c"),
        ({"tags": AMY, "status": "failed"}, "db"),
        ({"tags": AMY, "error_code": "step_failed", "workspace": "globex"}, "d"),
        ({"workflow": "order", "status": None, "tags": {}}, "dba"),
        ({"status": [Status.COMPLETED, " Waiting"]}, "eca"),
        ({"status": Status.UNKNOWN, "tags": AMY}, ""),
        ({"since": timedelta(hours=2.5)}, "ed"),
        ({"since": 9000, "tags": AMY}, "d"),
        ({"since": "150min"}, "ed"),
        ({"since": START + timedelta(hours=2)}, "edc"),
        ({"since": "2024-02-28T03:00"}, "ed"),
        ({"run_id": "d"}, "d"),
        ({"run_id": "d", "tags": BOB}, ""),
        ({"run_id": "d", "workspace": "acme"}, ""),
    ):
        assert (ids(runs.list(**filters)), runs.count(**filters)) == (expected, len(expected)), filters
    assert next(runs.list(tags=BOB)).tags == {"customer": "bob", "region": "eu"}


@pytest.mark.parametrize("value", ["a=b:c", "$gt", ".*", "\x00\n", "🌊", " "])
def test_a_tag_is_only_text(kit, value):
    kit.client.start(order, 1, run_id="x", tags={"$a.b": value})
    kit.client.start(order, 1, run_id="y", tags={"$a.b": value + "y"})
    assert [(each.run_id, each.tags) for each in kit.client.runs.list(tags={"$a.b": value})] == [("x", {"$a.b": value})]


def test_the_async_client_iterates_past_its_first_page(kit):
    async def use(client):
        await client.start_many(order, range(120), tags=lambda cents: {"parity": str(cents % 2)})
        return [each async for each in client.runs.list(tags={"parity": "1"})], await client.runs.count()

    found, count = asyncio.run(use(kit.async_client))
    assert (len({each.run_id for each in found}), count) == (60, 120)
    assert list(kit.client.runs.list(tags={"parity": "1"})) == found


def test_a_held_run_is_found_by_its_tags(kit):
    kit.client.workflows.pause(order)
    kit.skip(2)
    kit.client.start_many(order, [1, 2], tags=AMY)
    kit.client.start_many(order, iter([3, 4]), run_ids="xy", tags=lambda cents: {"cents": str(cents)})
    assert [each.status for each in kit.client.runs.list(tags=AMY)] == [Status.NOT_STARTED] * 2
    assert ids(kit.client.runs.list(tags={"cents": "4"})) == "y"
    assert kit.client.runs.cancel(tags=AMY).done == 2
    assert ids(kit.client.runs.list(status="not_started")) == "yx"


def test_cancel_and_retry_reach_only_the_runs_that_match(kit, runs):
    assert runs.cancel(tags={"region": "eu"}).done == 1
    kit.replace(charge, lambda cents: 0)
    assert runs.retry(tags=AMY, workspace="acme").done == 1
    kit.skip(10)
    assert [each.status for each in runs.list()] == ["WAITING", "FAILED", "CANCELLED", "COMPLETED", "COMPLETED"]


def test_repeating_a_restart_does_nothing_twice(kit, runs):
    kit.replace(charge, lambda cents: 0)
    first = runs.restart(tags=AMY)
    kit.skip(10)
    again = runs.restart(tags=AMY)
    kit.skip(10)
    assert (first.done, again.done, again.skipped) == (3, 0, 6)
    assert (runs.count(tags=AMY, status="completed"), runs.count(status="failed")) == (4, 2)
    assert runs.restart(workflow=approval).done == 0


@pytest.mark.parametrize("change", ["cancel", "retry", "restart"])
def test_a_change_with_no_filter_must_say_so(runs, change):
    for filters in ({}, {"tags": {}}, {"workspace": None, "status": None}):
        with pytest.raises(BadInput, match="all=True"):
            getattr(runs, change)(**filters)
    assert runs.count(status="waiting") == runs.count(status="failed") == 2
    assert getattr(runs, change)(all=True).done == (3 if change == "restart" else 2)


@pytest.mark.parametrize(
    ("filters", "error", "said"),
    [
        ({"customer": "amy"}, TypeError, "goes in tags="),
        ({"workflow": charge}, TypeError, "not a workflow"),
        ({"status": "done"}, BadInput, "'done' is not a status; give one of NOT_STARTED"),
        ({"status": [], "workflow": order}, BadInput, "is empty"),
        ({"tags": {"customer": None}}, BadInput, "customer"),
        ({"tags": "customer=amy"}, BadInput, "map names to text"),
        ({"since": datetime(2024, 1, 1)}, BadInput, "time zone"),
        ({"since": "yesterday"}, BadInput, "neither a duration"),
        ({"since": 1_700_000_000}, BadInput, "Unix time"),
        ({"since": timedelta(hours=-1)}, BadInput, "negative"),
        ({"workspace": ""}, BadInput, "workspace"),
    ],
)
def test_a_bad_filter_is_refused_at_the_call(kit, filters, error, said):
    for call in (kit.client.runs.list, kit.client.runs.cancel, kit.async_client.runs.list):
        with pytest.raises(error, match=said):
            call(**filters)


@pytest.mark.parametrize(
    ("tags", "said"),
    [
        ({str(number): "x" for number in range(17)}, "17 tags"),
        ({"a": "x" * 257}, "257 bytes"),
        ({"a" * 65: "x"}, "65 bytes"),
        ({"order": 17}, "must be text"),
        ({"a=b": "c"}, "in its name"),
        ([], "map names to text"),
    ],
)
def test_bad_tags_start_nothing(kit, tags, said):
    with pytest.raises(BadInput, match=said):
        kit.client.start(order, 1, tags=tags)
    for given in (tags, lambda cents: tags if cents else AMY):
        with pytest.raises(BadInput, match=said):
            kit.client.start_many(order, [0, 1], tags=given)
    assert kit.client.runs.count() == 0


def test_a_padded_name_is_taken_exactly_and_warned_of(runs, caplog):
    assert runs.count(workspace="acme  ") == 0
    assert "`workspace` is 'acme  ', with white space" in caplog.text
