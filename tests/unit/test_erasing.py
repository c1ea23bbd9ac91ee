"""Deleting runs, erasing workspaces and retention, on the kit."""

from datetime import timedelta

import pytest

import headrace
from headrace.model import topics
from headrace.model.controls import FOREVER
from headrace.model.durations import DAY_MS
from headrace.model.groups import Closing
from headrace.model.records import Outgoing
from headrace.model.runs import escape
from headrace.store import schema, workspace_data
from headrace.store.keys import Keys
from headrace.store.stream_urls import StreamUrls
from headrace.testing import Kit
from tests.apps import personal as apps
from tests.support.personal import documents_in, holding, new_key, records_in, use_everything

MARKER = "Zq7marker"
HOUR = timedelta(hours=1)


@pytest.fixture
def kit():
    with Kit(apps.app) as kit:
        yield kit


def deliver_again(kit, found=None):
    """As after a reset of the groups' offsets."""
    for each in found or records_in(kit):
        if each.lane != topics.DEAD_LETTER:
            kit._world.cluster.append(Outgoing(each.lane, each.key, each.value, each.headers, each.timestamp_ms))
    kit.skip(10)


def is_stored(run):
    return run.describe().status != "UNKNOWN"


def stored_ids(kit, workspace="default"):
    return sorted(
        each["run_id"] for name, each in documents_in(kit) if name == "runs" and each["workspace"] == workspace
    )


def test_deleting_takes_the_awaited_children_and_leaves_detached_ones_and_forks(kit):
    run = kit.client.start(apps.parent, "x", run_id="p")
    run.result()
    restarted = run.restart(run_id="again")
    restarted.result()
    with pytest.raises(headrace.Refused, match="delete its parent, p"):
        kit.client.run("p-child").delete()
    assert run.delete() == 3
    assert stored_ids(kit) == ["again", "again-child", "again-child-child", "again-detached", "p-detached"]
    assert run.delete() == 0
    assert restarted.result() == "x"
    with pytest.raises(headrace.RunFailed, match="deleted"):
        run.result()
    with pytest.raises(headrace.Refused, match="deleted run"):
        restarted.restart(run_id="p")


def test_a_fork_finishes_though_its_origin_is_deleted_before_it_begins(kit):
    run = kit.client.start(apps.waiting, "x", signal=("go", "on"))
    failed = kit.client.start(apps.failing, "x")
    kit.skip(1)
    kit.client.workflows.pause("failing")
    fork = failed.fork(from_step="fail#1")
    assert (failed.delete(), is_stored(run)) == (1, True)
    kit.replace(apps.fail, lambda text: "mended")
    kit.replace(apps.echo, lambda text: pytest.fail("its result was to be reused"))
    kit.client.workflows.resume("failing")
    assert fork.result() == "mended"


def test_deleting_finds_the_children_of_pages_that_were_compacted(kit):
    run = kit.client.start(apps.continuing, ["a", "b", "c"])
    run.result()
    assert run.delete() == 4


def test_an_open_or_unknown_run_is_not_deleted(kit):
    run = kit.client.start(apps.waiting, "x")
    before = repr([each for each in documents_in(kit) if each[0] in ("runs", "journal")])
    with pytest.raises(headrace.Refused, match="it is WAITING; cancel it"):
        run.delete()
    with pytest.raises(headrace.Refused, match="has no run typo"):
        kit.client.run("typo").delete()
    assert repr([each for each in documents_in(kit) if each[0] in ("runs", "journal")]) == before


@pytest.mark.parametrize("workflow", [apps.waiting, apps.failing])
def test_no_redelivery_brings_a_deleted_run_or_its_mail_back(kit, workflow):
    run = kit.client.start(workflow, MARKER, run_id="r", tags={"customer": MARKER}, signal=("go", MARKER))
    kit.skip(1)
    letters = len(kit.dead_letters)
    run.delete()
    assert holding(MARKER, documents_in(kit)) == []
    deliver_again(kit)
    assert not is_stored(run)
    assert holding(MARKER, documents_in(kit)) == []
    assert len(kit.dead_letters) == letters
    for filters in ({}, {"workspace": "default", "run_id": "r"}, {"tags": {"customer": MARKER}}):
        assert (kit.client.runs.count(**filters), list(kit.client.runs.list(**filters))) == (0, [])


@pytest.mark.parametrize("deleted", ["7", "7:second"])
def test_a_record_that_two_workflows_hear_brings_neither_back(deleted):
    app = headrace.App()

    async def hear(ctx, value):
        pass

    for name in ("first", "second"):
        trigger = headrace.OnTopic("theirs", run_id=lambda record: record.value["id"], start="earliest")
        app.workflow(name=name, trigger=trigger)(hear)
    with Kit(app) as kit:
        kit._world.cluster.create_topic(lane := topics.user_lane("theirs"))
        kit.deploy(app)
        kit._world.cluster.append(Outgoing(lane, b"k", b'{"id": "7"}'))
        kit.skip(10)
        assert stored_ids(kit) == ["7", "7:second"]
        kit.client.run(deleted).delete()
        deliver_again(kit)
        assert stored_ids(kit) == sorted({"7", "7:second"} - {deleted})


@pytest.mark.parametrize(("topic_days", "days"), [(1, 8), (40, 41), (FOREVER, None)])
def test_a_tombstone_outlives_what_the_topics_really_keep(kit, topic_days, days):
    kit._world.cluster.longest_retention_ms = min(topic_days * DAY_MS, FOREVER)
    run = kit.client.start(apps.quick, "first", run_id="r")
    run.result()
    run.delete()
    kit.skip(timedelta(days=days or 400) - HOUR)
    assert not is_stored(kit.client.start(apps.quick, "second", run_id="r"))
    kit.skip(2 * HOUR)
    assert is_stored(kit.client.start(apps.quick, "third", run_id="r")) == (days is not None)


def test_the_most_specific_rule_of_retention_holds(kit):
    client, retention = kit.client, kit.client.retention
    retention.set("2h", workflow=apps.quick)
    retention.set(HOUR, workspace="short")
    retention.set("90d", workspace="long")
    retention.set("3h", workspace="long", workflow="failing")
    hours = {
        ("other", apps.quick): 2,
        ("other", apps.failing): 30 * 24,
        ("short", apps.quick): 1,
        ("short", apps.failing): 1,
        ("long", apps.quick): 90 * 24,
        ("long", apps.failing): 3,
    }
    runs = {client.start(workflow, "x", workspace=name): kept for (name, workflow), kept in hours.items()}
    still_open, began = client.start(apps.waiting, "x", workspace="short"), kit.now
    for hour in sorted(set(hours.values())):
        for moment in (hour - 0.05, hour + 0.05):
            kit.skip(began + moment * HOUR - kit.now)
            assert [is_stored(run) for run in runs] == [kept > moment for kept in runs.values()], moment
    assert is_stored(still_open)


def test_a_run_that_went_early_is_not_run_again_and_a_rule_can_be_removed(kit):
    client = kit.client
    client.retention.set("1h", workspace="acme")
    run = client.start(apps.quick, MARKER, workspace="acme")
    kit.skip(1.1 * HOUR)
    deliver_again(kit)
    assert holding(MARKER, documents_in(kit)) == []
    assert not is_stored(run)
    client.retention.reset(workspace="acme")
    assert client.retention.show().rules == []
    kept = client.start(apps.quick, "x", workspace="acme")
    kit.skip(5 * HOUR)
    assert is_stored(kept)


@pytest.mark.parametrize(
    ("keep", "where", "cause"),
    [("59min", "w", "at least an hour"), (30, "w", "at least an hour"), ("soon", "w", "soon"), ("1d", None, "name a")],
)
def test_a_bad_rule_is_refused(kit, keep, where, cause):
    with pytest.raises(headrace.BadInput, match=cause):
        kit.client.retention.set(keep, workspace=where)
    assert kit.client.retention.show().rules == []


def test_a_rule_for_a_misspelt_workflow_gets_a_warning(kit, caplog):
    kit.client.retention.set("1d", workflow="quick")
    assert "No worker" not in caplog.text
    kit.client.retention.set("1d", workflow="qick")
    assert "No worker has had a workflow named 'qick'" in caplog.text


def test_every_collection_is_erased_or_holds_nothing_of_a_workspace():
    erased = {collection for collection, _, _ in workspace_data._places("w")}
    assert sorted([*erased, *workspace_data.OF_THE_FLEET]) == sorted(schema.COLLECTIONS)


def fill(kit, workspace):
    client = kit.client
    client.limits.set(workspace, soft="500/s", hard="9000/h")
    client.retention.set("9d", workspace=workspace)
    use_everything(client, MARKER, workspace)
    client.schedules.set("quick", headrace.Cron("0 3 * * *", input=MARKER, workspace=workspace))
    client.workflows.pause("middle", workspace=workspace)
    client.start(apps.middle, MARKER, workspace=workspace)
    client.start(apps.limited, MARKER, workspace=workspace)
    client.start(apps.narrating, MARKER, workspace=workspace).result()
    client.flows.publish({"name": "leaf", "trigger": {"webhook": {}}, "steps": []}, workspace=workspace)
    client.flows.publish({"name": "root", "steps": [{"flow": {"name": "leaf"}}]}, workspace=workspace)
    client.flows.webhook("leaf", workspace=workspace)
    client.start("root", workspace=workspace).result()
    store, later = kit._connection.store, 2**60
    kit._world.call(store.groups.begin([Closing(f"{escape(workspace)}/quick", 1, "token", 0, later, [])]))
    date = {"_id": f"{escape(workspace)}/date", "workspace": workspace, "due": later}
    kit._world.call(store.database.insert(schema.DATES, [date]))
    kit._world.call(StreamUrls(kit._connection.store.database).create(workspace, "unborn", "tokens", 10**9, None))
    kit._world.call(Keys(kit._connection.store.database).create(workspace))
    kit._world.call(store.database.insert(schema.SECRETS, [{"_id": f"{escape(workspace)}/token", "value": b"value"}]))


@pytest.mark.parametrize("settings", [{}, {"encryption": {"keys": [new_key()]}}], ids=["plain", "encrypted"])
def test_erasing_leaves_only_a_tombstone_and_nothing_comes_back(settings):
    with Kit(apps.app, **settings) as kit:
        client, name = kit.client, "gone/é"

        def its(documents):
            return holding("gone/é", documents) + holding("gone%2Fé", documents)

        fill(kit, name)
        client.start(apps.ticking, MARKER, workspace=name)
        neighbours = [client.start(apps.waiting, "x", workspace=other) for other in ("gone", "gone/", "gone0")]
        expected = (
            set(schema.COLLECTIONS) - set(workspace_data.OF_THE_FLEET) - ({"data_keys"} if not settings else set())
        )
        assert {collection for collection, _ in its(documents_in(kit))} == expected
        sent, letters, removed = records_in(kit), len(kit.dead_letters), []

        assert client.workspaces.erase(name, progress=removed.append).erased
        assert sum(removed) > 15
        deliver_again(kit, sent)
        with pytest.raises(headrace.Refused if settings else headrace.RunFailed, match="is closed until"):
            client.start("quick", workspace=name).result()
        assert [each["_id"] for _, each in its(documents_in(kit))] == ["erased/gone%2Fé"]
        assert client.workspaces.erase(name).erased
        assert [each.workspace for each in client.workspaces.closed()] == [name]

        assert not client.workspaces.reopen(name).closed
        deliver_again(kit, sent)
        assert [each["_id"] for _, each in its(documents_in(kit))] == ["erased/gone%2Fé"]
        assert len(kit.dead_letters) == letters
        # Its old pause is gone too, and its old ids are free.
        assert client.start(apps.middle, "new", run_id="parent", workspace=name).result() == "new"
        for run in neighbours:
            run.signal("go", "on")
            assert run.result() == ["x", "on"]
        assert kit._world.call(Keys(kit._connection.store.database).ever_made())
        if settings:
            assert holding(MARKER, kit.dead_letters) == []
            assert "data_keys" in {collection for collection, _ in its(documents_in(kit))}


def test_a_worker_finishes_an_erasure_that_was_cut_off(kit):
    client = kit.client
    client.start_many(apps.waiting, ["x"] * 30, workspace="acme")
    assert client.workspaces.erase("acme", wait=False).runs_left == 30
    with pytest.raises(headrace.Refused, match="still being erased"):
        client.workspaces.reopen("acme")
    kit.skip(30)
    erasure = client.workspaces.describe("acme")
    assert (erasure.closed, erasure.erased, erasure.runs_left) == (True, True, 0)
    with pytest.raises(headrace.Refused, match="never erased"):
        client.workspaces.reopen("acne")
