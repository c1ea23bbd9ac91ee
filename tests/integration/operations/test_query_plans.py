"""MongoDB's profiler watches a worker and an operator, over a store with enough runs that a scan would show."""

import pytest
from pymongo import MongoClient

from headrace import Client, Status
from headrace.client.runs import RunFilter
from headrace.model.runs import Failure
from headrace.store.schema import JOURNAL, MAIL, RUNS, TICKETS
from tests.integration.operations.conftest import APP
from tests.integration.operations.test_without_workers import head
from tests.support.waiting import wait_for

BYSTANDERS = 6000
# What a query may read beyond twice what it gives: a key for each range that it merges, and a few near misses.
SLACK = 300


def seed(on, database):
    on.call(on.connection.prepare())
    now = on.connection.store.now() - 3_600_000
    kinds = (
        {"ended": now},
        {"ended": now, "status": Status.FAILED, "error": Failure("STEP_FAILED", "")},
        {"status": Status.WAITING, "due": now + 86_400_000},
    )
    heads = [
        head(index, now, workspace=f"old-{index % 2}", workflow=f"old-{index % 40}", **kinds[index % 3])
        for index in range(BYSTANDERS)
    ]
    on.call(on.connection.store.heads.insert(heads))
    database[JOURNAL].insert_many({"_id": f"{each.key}/0000000000", "epoch": 1} for each in heads)
    database[MAIL].insert_many({"_id": f"{each.key}/signal:a", "run": each.key, "expires": 2**50} for each in heads)
    tickets = ({"_id": each.key, "lock": each.key, "order": each.order, "on_conflict": "queue"} for each in heads)
    database[TICKETS].insert_many(tickets)


def work(client, on, ledger):
    acme = {"workspace": "acme"}
    family = client.start("family", 1, run_id="family", signal=("go", None), **acme)
    guarded = client.start_many("guarded", ["k"] * 3, **acme)
    broken, tidy, tally = (client.start(*each, **acme) for each in (("breaks", "gate"), ("tidy",), ("Tally",)))
    parked = client.start("missing", **acme)
    assert (tally.update("add", 2), tally.query("current"), tally.state()) == (2, 2, {"total": 2})
    wait_for(lambda: (lock := client.locks.get("k", **acme)) and lock.waiting == 2)
    on.call(on.locks.page())
    for run in guarded:
        run.signal("go")
    wait_for(lambda: broken.describe().status is Status.FAILED and tidy.describe().status is Status.WAITING)
    wait_for(lambda: parked.describe().status is Status.WAITING)
    ledger.open_gate("gate")
    on.call(on.runs.retry_all(RunFilter("acme")))
    on.call(on.runs.cancel_all(RunFilter(workflow="tidy")))
    for run in (family, broken, *guarded):
        run.result(60)
    held = client.start_many("queued", range(3), **acme)
    wait_for(lambda: on.call(on.workflows.count_held("queued")).count == 3)
    on.call(on.backlog.show())
    on.call(on.limits.list())
    on.call(on.workflows.list(workspace="acme"))
    on.call(on.workflows.resume("queued"))
    assert [run.result(60) for run in held] == [0, 1, 2]
    on.call(on.workflows.list())
    on.call(on.runs.show("family", **acme))


def list_bystanders(on):
    for where in (
        RunFilter(),
        RunFilter("old-1"),
        RunFilter(workflow="old-7"),
        RunFilter("old-1", "old-7"),
        RunFilter(statuses=[Status.FAILED]),
        RunFilter(error_code="STEP_FAILED"),
    ):
        cursor = on.call(on.runs.list(where)).cursor
        assert on.call(on.runs.list(where, cursor=cursor)).items


def wasteful(entry):
    if "COLLSCAN" in entry.get("planSummary", ""):
        return True
    read = max(entry.get("docsExamined", 0), entry.get("keysExamined", 0))
    given = max(entry.get(name, 0) for name in ("nreturned", "nMatched", "ndeleted"))
    return read > 2 * given + SLACK


@pytest.fixture
def database(settings):
    with MongoClient(settings.mongo.uri) as mongo:
        yield mongo[settings.mongo.database]


def test_no_query_scans_or_reads_far_more_than_it_gives(settings, database, fleet, connect):
    on = connect(settings)
    seed(on, database)
    on.call(on.workflows.pause("queued"))
    database.create_collection("system.profile", capped=True, size=200_000_000)
    database.command("profile", 2)
    fleet.start(APP, delivery__dead_after_seconds=10)
    with Client(settings) as client:
        work(client, on, fleet.ledger)
    list_bystanders(on)
    database[RUNS].find_one({"not_indexed": True})
    database.command("profile", 0)

    watched = [f"{database.name}.{name}" for name in (RUNS, JOURNAL, MAIL, TICKETS)]
    entries = list(database["system.profile"].find({"ns": {"$in": watched}, "planSummary": {"$exists": True}}))
    assert {entry["ns"] for entry in entries} == set(watched)
    found = [entry for entry in entries if wasteful(entry)]
    report = {
        str(entry["command"])[:400]: (entry["planSummary"][:80], entry["keysExamined"], entry["docsExamined"])
        for entry in found
    }
    # The one scan is the one made on purpose, which shows that the check can fail.
    assert [entry["command"].get("filter") for entry in found] == [{"not_indexed": True}], report


def test_finding_by_tag_reads_a_bounded_part_of_the_store(settings, database, connect):
    on = connect(settings)
    on.call(on.connection.prepare())
    now = on.connection.store.now() - 3_600_000

    def stored(index):
        tags = ("all=1", *(["rare=1"] if index % 100 == 99 else []), "zone=1")
        status = Status.WAITING if index % 1000 == 999 else Status.COMPLETED
        return head(index, now, workspace="small" if index >= BYSTANDERS - 60 else "large", status=status, tags=tags)

    on.call(on.connection.store.heads.insert([head(BYSTANDERS, now), *map(stored, range(BYSTANDERS))]))
    assert database[RUNS].count_documents({}, hint="tagged") == BYSTANDERS
    common, rare = {"all": "1"}, {"rare": "1"}
    database.create_collection("system.profile", capped=True, size=20_000_000)

    def most_read(operation):
        seen = database["system.profile"].count_documents({})
        database.command("profile", 2)
        answer = on.call(operation)
        database.command("profile", 0)
        entries = [each for each in list(database["system.profile"].find())[seen:] if "keysExamined" in each]
        return answer, max(max(each["keysExamined"], each["docsExamined"]) for each in entries)

    for where, matches, allowed in (
        (RunFilter(tags=common), BYSTANDERS, 52),
        (RunFilter(tags=rare), 60, 52),
        (RunFilter("small", tags=common), 60, 52),
        (RunFilter(tags=common | rare | {"zone": "1"}), 60, 510),
        (RunFilter("large", "flow", tags=rare), 59, 510),
        (RunFilter(statuses=[Status.WAITING], tags=common), 6, 510),
        (RunFilter(run_id="r4000"), 1, 10),
    ):
        page, read = most_read(on.runs.list(where))
        assert (len(page.items), read <= allowed) == (min(matches, 50), True), (where, read)
        count, read = most_read(on.runs.count(where))
        assert (count, read <= max(matches + 2, allowed)) == (matches, True), (where, read)
