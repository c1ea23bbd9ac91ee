"""Flows on a real collection: `headrace watch`, a worker with no app, and an application's own edits."""

from datetime import UTC, datetime, timedelta

import pytest
from bson import Decimal128, ObjectId
from pymongo import MongoClient

import headrace
from tests.integration.test_watcher import Watcher
from tests.support.own_mongo import own_replica_set
from tests.support.processes import changed
from tests.support.waiting import wait_for

TENANT = ObjectId("65a000000000000000000001")
INVOICE = """
name: invoice
trigger:
  row: {worksheet: deals, when: 'event == "deleted" || row.amount > 99.99 && ["won"].exists(x, x == row.stage)'}
steps:
  - {if: input.event == "deleted", stop: {}}
  - update_row: {worksheet: deals, id: "${{ input.row_id }}", set: {gross: "${{ input.row.amount * 1.19 }}"}}
  - create_row:
      worksheet: tasks
      set: {deal: "${{ input.row._id }}", due: "${{ input.row.closed + duration('24h') }}"}
  - delete_row: {worksheet: deals, id: "${{ input.row_id }}"}
"""
AUDIT = """
name: audit
trigger: {row: {worksheet: deals}}
steps: []
result: ${{ input.event }}
"""
REMIND = """
name: remind
trigger: {row_date: {worksheet: tasks, field: due, offset: -1d}}
steps:
  - update_row: {worksheet: tasks, id: "${{ input.row_id }}", set: {reminded: "${{ input.row.due }}"}}
"""


@pytest.fixture(scope="module")
def crm(module_settings, module_fleet):
    """The rows are in a database of their own, which only `flows.source_uri` names."""
    name = f"{module_settings.mongo.database}_crm"
    server, _, options = module_settings.mongo.uri.partition("?")
    worksheets = {"deals": {"workspace_field": "tenant"}, "tasks": {"workspace_field": "org.id"}}
    flows = {"source_uri": f"{server.rstrip('/')}/{name}?{options}", "worksheets": worksheets}
    watcher = Watcher(changed(module_settings, flows=flows), module_fleet.directory)
    try:
        module_fleet.start("--flows-only", flows=flows, partitions=1)
        watcher.ready()
        with MongoClient(module_settings.mongo.uri, tz_aware=True) as mongo:
            yield mongo[name]
            mongo.drop_database(name)
    finally:
        watcher.kill()


@pytest.fixture
def client(module_settings):
    with headrace.Client(**module_settings.model_dump(exclude_unset=True)) as client:
        yield client


def results(client, name, count):
    def enough():
        found = list(client.runs.list(workflow=name, workspace=str(TENANT)))
        return len(found) >= count and found

    return [client.run(each.run_id, workspace=str(TENANT)).result(timeout=60) for each in wait_for(enough)]


def test_a_flows_writes_keep_their_types_and_trigger_other_flows_but_not_itself(crm, client, module_fleet):
    crm.tasks.insert_one({"org": {"id": ObjectId()}})
    for flow in (INVOICE, AUDIT):
        client.flows.publish(flow, workspace=str(TENANT))
    closed = datetime(2030, 1, 1, tzinfo=UTC)
    deal = {"stage": "won", "amount": Decimal128("1234567890123456.78"), "closed": closed}
    crm.deals.insert_one(theirs := deal | {"tenant": ObjectId()})
    with crm.deals.watch([{"$match": {"updateDescription.updatedFields.gross": {"$exists": True}}}]) as updates:
        id = crm.deals.insert_one(deal | {"tenant": TENANT}).inserted_id
        gross = wait_for(updates.try_next)["updateDescription"]["updatedFields"]["gross"]
    assert gross == Decimal128("1469135789246913.5682")
    assert sorted(results(client, "audit", 3)) == ["created", "deleted", "updated"]
    task = crm.tasks.find_one({"deal": id}, {"_id": 0, "_cause": 0})
    assert task == {"org": {"id": TENANT}, "deal": id, "due": closed + timedelta(days=1)}
    assert list(crm.deals.find()) == [theirs]

    wait_for(lambda: module_fleet.metric("headrace_trigger_loops_stopped_total", workflow="flow") == 2)
    assert len(results(client, "invoice", 1)) == 1
    assert "invoice" not in module_fleet.workers[0].get("/metrics")[1]

    crm.deals.insert_one({"_id": 1, "tenant": TENANT, "stage": "new", "_cause": ["invoice", "#1"]})
    crm.deals.delete_one({"_id": 1})
    assert len(results(client, "invoice", 2)) == 2


@pytest.mark.slow
def test_a_date_fires_for_a_row_that_was_there_before_its_flow(crm, client):
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1, seconds=4)
    id = crm.tasks.insert_one({"org": {"id": "early"}, "due": due}).inserted_id
    client.flows.publish(REMIND, workspace="early")
    assert wait_for(lambda: crm.tasks.find_one(id).get("reminded")) == due
    assert datetime.now(UTC) >= due - timedelta(days=1)


@pytest.fixture
def impatient_source(tmp_path):
    """By default MongoDB holds a dead worker's transaction for a minute."""
    with own_replica_set(tmp_path, "--setParameter=transactionLifetimeLimitSeconds=3") as uri:
        yield uri


@pytest.mark.slow
def test_writes_take_effect_once_though_their_worker_is_killed_again_and_again(settings, fleet, impatient_source):
    flows = {"source_uri": impatient_source, "worksheets": {"counts": {"workspace_field": "tenant"}}}
    count = {"upsert_row": {"worksheet": "counts", "where": {"name": "${{ run.id }}"}, "add": {"n": 1}}}
    loop = {"id": "all", "for_each": {"items": list(range(40)), "steps": [count]}}
    flow = {"name": "count", "steps": [loop], "result": "${{ steps.all.map(row, row.n) }}"}
    worker = fleet.start("--flows-only", flows=flows, partitions=1, restart=True, delivery={"dead_after_seconds": 2})
    with headrace.Client(**settings.model_dump(exclude_unset=True)) as client, MongoClient(impatient_source) as mongo:
        counts = mongo[settings.mongo.database].counts
        for workspace in "abcdefgh":
            client.flows.publish(flow, workspace=workspace)
        runs = [client.start("count", workspace=workspace) for workspace in "abcdefgh"]
        for reached in (5, 15, 25):
            wait_for(lambda least=reached: counts.find_one({"n": {"$gte": least}}), 90, interval=0.01)
            worker.kill()
        assert [run.result(timeout=180) for run in runs] == [list(range(1, 41))] * 8
        assert counts.distinct("n") == [40]


@pytest.mark.parametrize(
    ("arguments", "flows", "words"),
    [
        ((), {}, "flows.worksheets"),
        (("deals", "--workspace-field", "org"), {"worksheets": {"deals": {"workspace_field": "t"}}}, "field `t`"),
    ],
)
def test_the_watcher_refuses_what_would_not_match_the_flows(module_cli, arguments, flows, words):
    done = module_cli("watch", *arguments, flows=flows, check=False)
    assert done.returncode
    assert words in done.stderr
