"""What only the real database does: durability options, refusals, outages and the clock."""

import asyncio
import json
import time

import pytest
import uvloop
from pymongo import MongoClient
from structlog.testing import capture_logs

from headrace.model.errors import ConfigError, Unavailable
from headrace.model.settings import Settings
from headrace.stack.mongo import MongoServer
from headrace.stack.server import free_port
from headrace.store.clock import ServerClock
from headrace.store.combining import combine_deletes, combine_updates
from headrace.store.database import Index, Inserted, Update, WriteRefused
from headrace.store.mongo import MongoDatabase
from tests.support.own_mongo import own_replica_set
from tests.support.processes import changed
from tests.support.waiting import wait_for_async


def run(settings, scenario, *, wait_out_outages=True):
    async def main():
        database = MongoDatabase(settings, wait_out_outages=wait_out_outages)
        try:
            async with asyncio.timeout(120):
                return await scenario(database)
        finally:
            await database.close()

    return uvloop.run(main())


@pytest.fixture
def raw(settings):
    with MongoClient(settings.mongo.uri) as client:
        yield client[settings.mongo.database]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with own_replica_set(tmp_path_factory.mktemp("own")) as uri, MongoClient(uri) as client:
        yield Settings(mongo={"uri": uri}), client


@pytest.mark.parametrize(
    "option", ["w=1", "w=0", "journal=false", "readPreference=secondaryPreferred", "readConcernLevel=local"]
)
def test_an_unsafe_option_is_refused_by_name(option):
    settings = Settings(mongo={"uri": f"mongodb://me:hunter2@127.0.0.1:{free_port()}/?{option}"})
    with pytest.raises(ConfigError, match=f"`{option.partition('=')[0]}`.*remove") as refusal:
        MongoDatabase(settings, wait_out_outages=True)
    assert "hunter2" not in str(refusal.value)


def test_a_malformed_uri_is_not_quoted():
    with pytest.raises(ConfigError, match="percent-encode") as refusal:
        MongoDatabase(Settings(mongo={"uri": "mongodb://me:hunter2/x@127.0.0.1"}), wait_out_outages=True)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_a_standalone_server_is_refused(tmp_path):
    server = MongoServer(tmp_path, free_port())
    server.configure()
    config = json.loads(server.config_file.read_text())
    del config["replication"]
    server.config_file.write_text(json.dumps(config))
    try:
        server.start()
        with pytest.raises(ConfigError, match=r"standalone.*--replSet"):
            run(Settings(mongo={"uri": f"mongodb://127.0.0.1:{server.port}"}), lambda db: db.prepare([]))
    finally:
        server.kill()


def test_status_and_a_conflicting_index(settings):
    async def scenario(database):
        for _ in range(2):
            await database.prepare([Index("c", "due", ("due",))])
        with pytest.raises(ConfigError, match="Drop the index"):
            await database.prepare([Index("c", "due", ("other",))])
        return await database.status()

    status = run(settings, scenario, wait_out_outages=False)
    assert status.topology == "replica set" and status.primary in status.members
    assert status.version[0].isdigit() and status.round_trip_ms > 0


def test_a_validator_refuses_one_document_without_quoting_it(settings, raw):
    raw.create_collection("c", validator={"n": {"$type": "int"}})

    async def scenario(database):
        documents = [{"_id": "a", "n": 1}, {"_id": "b", "n": "secret"}, {"_id": "c", "n": 3}]
        assert await database.insert("c", documents, ordered=True) == Inserted(
            refused={1: "DocumentValidationFailure (code 121)"}
        )
        with pytest.raises(WriteRefused, match=r"`c`: DocumentValidationFailure \(code 121\)$"):
            await database.update("c", [Update({"_id": "a"}, {"$set": {"n": "secret"}})])

    run(settings, scenario)


def test_commands_are_durable_few_and_read_only_what_they_need(settings, raw):
    raw.c.insert_many([{"_id": f"{n:04}"} for n in range(1000)])
    raw.command("profile", 2)

    async def scenario(database):
        outcome = await database.insert("c", [{"_id": f"{n:04}"} for n in range(500, 1001)], ordered=True)
        assert outcome.duplicates == list(range(500))
        await database.find("c", {"_id": {"$in": ["0001", "0999"]}})
        await database.find("c", {"$or": [{"_id": {"$gte": f"0{n}00", "$lt": f"0{n}02"}} for n in (1, 9)]})

    run(settings, scenario)
    seen = list(raw.system.profile.find({"ns": f"{raw.name}.c"}))
    assert [entry["op"] for entry in seen] == ["insert", "query", "insert", "query", "query"]
    assert seen[0]["command"]["writeConcern"].items() >= {"w": "majority", "j": True}.items()
    assert seen[-1]["command"]["readConcern"]["level"] == "majority"
    assert seen[-2]["keysExamined"] <= 4 and seen[-1]["keysExamined"] <= 6


@pytest.mark.parametrize(
    ("fault", "duplicates", "event"),
    [
        ({"closeConnection": True}, [], "mongodb_unavailable"),
        ({"errorCode": 189}, [], "mongodb_unavailable"),
        ({"errorCode": 14031}, [], "mongodb_refused"),
        ({"errorCode": 13}, [], "mongodb_refused"),
        ({"writeConcernError": {"code": 64, "errmsg": "secret"}}, [0], "mongodb_no_majority"),
    ],
)
def test_a_write_is_repeated_and_the_outage_logged_once(own, fault, duplicates, event):
    settings, client = own
    client.admin.command(
        "configureFailPoint", "failCommand", mode={"times": 2}, data={"failCommands": ["insert"], **fault}
    )
    with capture_logs() as logs:
        outcome = run(settings, lambda database: database.insert("c", [{"_id": str(fault)}]))
    assert outcome == Inserted(duplicates)
    assert client.headrace.c.count_documents({"_id": str(fault)}) == 1
    assert [line["event"] for line in logs] == [event, "mongodb_recovered"]
    assert "secret" not in str(logs)


def test_a_transient_error_on_one_document_repeats_the_write(own):
    settings, client = own
    client.admin.command("configureFailPoint", "failAllInserts", mode={"times": 2})
    with capture_logs() as logs:
        assert run(settings, lambda database: database.insert("one", [{"_id": "a"}])) == Inserted()
    assert client.headrace.one.count_documents({}) == 1
    assert len(logs) == 2


@pytest.mark.slow
def test_a_clients_database_waits_for_a_slow_query_but_not_for_a_silent_server(own, mongo_proxy):
    settings, client = own
    slow = {"failCommands": ["find"], "blockConnection": True, "blockTimeMS": 4000}
    client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=slow)

    async def scenario(database):
        silent = MongoDatabase(mongo_proxy.settings, wait_out_outages=False)
        await silent.count("c", {})
        mongo_proxy.stall()
        outcomes = await asyncio.gather(database.find("none", {}), silent.count("c", {}), return_exceptions=True)
        mongo_proxy.restore()
        await silent.close()
        return outcomes

    answer, failure = run(settings, scenario, wait_out_outages=False)
    assert answer == []
    # Its own limit on one answer is a minute: it was the driver's monitor that ended the wait.
    assert isinstance(failure, Unavailable) and "stopped answering" in str(failure)


def test_an_outage_breaks_a_watch_and_holds_a_write(mongo_proxy):
    async def scenario(database):
        async with database.watch({"c": "done"}) as changes:
            mongo_proxy.cut()
            writing = asyncio.create_task(database.insert("c", [{"_id": "a"}]))
            with pytest.raises(Unavailable):
                await anext(changes)
        assert not writing.done()
        mongo_proxy.restore()
        assert await writing == Inserted()

    run(mongo_proxy.settings, scenario)


@pytest.mark.slow
def test_a_duplicate_is_reported_only_once_a_majority_has_the_original(tmp_path):
    with own_replica_set(tmp_path, members=2) as uri, MongoClient(uri, w=1) as client:

        async def scenario(database):
            await database.insert("c", [{"_id": "first"}])
            (address,) = await wait_for_async(lambda: client.secondaries)
            with MongoClient(*address, directConnection=True) as secondary:
                secondary.admin.command("configureFailPoint", "stopReplProducer", mode="alwaysOn")
                client.headrace.c.insert_one({"_id": "a"})
                inserting = asyncio.create_task(database.insert("c", [{"_id": "a"}]))

                def waiting_for_replication():
                    return client.admin.command("serverStatus")["metrics"]["repl"]["waiters"]["replication"]

                await wait_for_async(lambda: inserting.done() or waiting_for_replication())
                assert not inserting.done()
                assert await database.find("c", {"_id": "a"}) == []
                secondary.admin.command("configureFailPoint", "stopReplProducer", mode="off")
            assert await inserting == Inserted([0])
            assert await database.find("c", {"_id": "a"}) == [{"_id": "a"}]

        run(changed(Settings(), mongo__uri=uri), scenario)


def test_the_clock_stands_still_through_a_small_correction_and_follows_a_large_one(monkeypatch):
    monotonic = 50.0
    monkeypatch.setattr(time, "monotonic", lambda: monotonic)
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    clock = ServerClock()
    assert clock.now_ms() == 1_000_000
    clock.correct(999_499, monotonic, monotonic)
    assert clock.now_ms() == 1_000_000
    monotonic += 1
    assert clock.now_ms() == 1_000_500
    clock.correct(400_000, monotonic, monotonic)
    assert clock.now_ms() == 400_001
    clock.correct(2_000_000, monotonic - 0.5, monotonic)
    assert clock.now_ms() == 2_000_000


def test_combined_statements_do_what_they_would_have_done_singly(settings, raw):
    """Values that look like expressions stay values, and a guard holds for its own document only."""
    ids = [f"$id{number}" for number in range(600)]
    updates = [
        Update(
            {"_id": identity if number % 2 else {"$in": [identity]}, "epoch": number % 7, "gone": None},
            {
                "$set": {"text": f"${number}", "data": b"%d" % number, "error": {"n": [number]}, "k": "$k"},
                "$unset": {"due": ""},
            },
        )
        for number, identity in enumerate(ids)
    ]
    ranges = [{"_id": {"$gte": f"$id{n}", "$lt": f"$id{n}5"}, "due": {"$exists": True}} for n in range(10, 30)]
    assert len(combine_updates(updates)) == 3 and len(combine_deletes(ranges)) == 1

    async def scenario(database):
        counts = {}
        for name, size in (("together", len(ids)), ("singly", 3)):
            await database.insert(
                name, [{"_id": each, "epoch": n % 5, "due": 1, "error": {"m": 1}} for n, each in enumerate(ids)]
            )
            counts[name] = [
                sum([await write(name, items[first : first + size]) for first in range(0, len(items), size)])
                for write, items in ((database.update, updates), (database.delete, ranges))
            ]
        return counts

    counts = run(settings, scenario)
    assert counts["together"] == counts["singly"] and all(0 < count < 200 for count in counts["singly"])
    assert list(raw.together.find().sort("_id")) == list(raw.singly.find().sort("_id"))


def test_updates_of_one_document_and_large_values_are_not_combined():
    again = [Update({"_id": f"{number % 9}"}, {"$set": {"n": number}}) for number in range(10)]
    large = [Update({"_id": f"{number}"}, {"$set": {"n": bytes([number]) * 900_000}}) for number in range(20)]
    assert combine_updates(again) == again and combine_updates(large) == large


def test_a_change_stream_sees_the_marks_that_a_combined_update_sets(settings):
    ids = [f"w/r/{number}" for number in range(10)]

    async def scenario(database):
        await database.insert("notes", [{"_id": identity, "letter": b"x" * 500} for identity in ids])
        async with database.watch({"notes": "answered"}) as changes:
            answers = [
                {"$set": {"answer": each.encode() * 90, "answered": 1}, "$unset": {"letter": ""}} for each in ids
            ]
            await database.update(
                "notes", [Update({"_id": each}, answer) for each, answer in zip(ids, answers, strict=True)]
            )
            return {(await anext(changes))[1] for _ in ids}

    assert run(settings, scenario) == set(ids)
