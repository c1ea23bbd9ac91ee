"""What every Database does. Each test runs in memory and on MongoDB."""

import asyncio

import pytest
import uvloop
from hypothesis import Phase, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from headrace.model.errors import HeadraceError
from headrace.model.payloads import SMALL_BYTES
from headrace.store.database import Index, Inserted, Probe, Update, WriteRefused
from headrace.store.mongo import MongoDatabase
from headrace.testing.memory_database import MemoryDatabase
from headrace.testing.virtual_loop import VirtualLoop


class Blocking:
    """Calls a database's coroutines on a loop of its own."""

    def __init__(self, database, loop_factory):
        self.database = database
        self.runner = asyncio.Runner(loop_factory=loop_factory)

    def __getattr__(self, name):
        return lambda *args, **options: self.runner.run(getattr(self.database, name)(*args, **options))

    def ids(self, where=None, **options):
        return [document["_id"] for document in self.find("c", where or {}, **{"sort": [("_id", 1)], **options})]

    def finish(self):
        self.close()
        self.runner.close()


@pytest.fixture
def memory():
    database = Blocking(MemoryDatabase(), VirtualLoop)
    yield database
    database.finish()


@pytest.fixture
def mongo(settings):
    database = Blocking(MongoDatabase(settings, wait_out_outages=True), uvloop.new_event_loop)
    yield database
    database.finish()


@pytest.fixture(params=["memory", "mongo"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("ordered", [False, True])
def test_insert_tries_every_document(db, ordered):
    db.insert("c", [{"_id": "b", "n": 0}, {"_id": "d"}])
    documents = [
        {"_id": "a"},
        {"_id": "b", "n": 1},
        {"_id": "c", "n": 2**63},
        {"_id": "c", "n": 3},
        {"_id": "d"},
        {"_id": "a"},
        {"_id": "e", "text": "\ud800"},
        {"_id": "f"},
    ]
    outcome = db.insert("c", documents, ordered=ordered)
    assert outcome == Inserted([1, 4, 5], dict.fromkeys((2, 6), "InvalidBSON (code 22)"))
    assert db.find("c", {"n": {"$exists": True}}, sort=[("n", 1)]) == [{"_id": "b", "n": 0}, {"_id": "c", "n": 3}]
    assert db.ids() == ["a", "b", "c", "d", "f"]
    assert db.insert("c", [], ordered=ordered) == Inserted()


def test_a_batch_above_the_message_limit_is_stored_and_an_oversized_document_refused(db):
    sizes = [9_000_000, 17_000_000, 9_000_000, 1]
    outcome = db.insert("c", [{"_id": str(n), "data": bytes(size)} for n, size in enumerate(sizes)])
    assert outcome == Inserted(refused={1: "BSONObjectTooLarge (code 10334)"})
    assert [len(found["data"]) for found in db.find("c", {}, sort=[("_id", 1)])] == [9_000_000, 9_000_000, 1]


def test_documents_are_copied_in_and_out(db):
    document = {"_id": "a", "list": [{"n": 1}], "pair": (1, b"x")}
    db.insert("c", [document])
    document["list"][0]["n"] = 2
    db.find("c", {})[0]["list"].clear()
    assert db.find("c", {}) == [{"_id": "a", "list": [{"n": 1}], "pair": [1, b"x"]}]


def test_any_match_names_the_probes_that_find_something(db):
    db.insert("c", [{"_id": "a", "n": 1}, {"_id": "b", "n": 1}])
    db.insert("d", [{"_id": "a", "n": 2}])
    probes = {
        "no collection": Probe("e", {}),
        "$many": Probe("c", {"n": 1}),
        "elsewhere": Probe("c", {"n": 2}),
        "one": Probe("d", {"n": {"$gte": 2}}),
    }
    assert db.any_match(probes) == {"$many", "one"}


def test_updates_apply_in_order_and_count_matches(db):
    db.insert("c", [{"_id": name, "epoch": 1} for name in "abc"])
    updates = [
        Update({"_id": {"$in": ["a", "b", "z"]}, "epoch": 1}, {"$inc": {"epoch": 1}}),
        Update({"_id": "a", "epoch": 1}, {"$set": {"stale": True}}),
        Update({"_id": "c"}, {"$set": {"epoch": 1}}),
        Update({"_id": "d", "kind": "new"}, {"$setOnInsert": {"epoch": 7}}, upsert=True),
    ]
    assert db.update("c", updates) == 4
    assert db.find("c", {"_id": {"$ne": "b"}}, sort=[("epoch", -1)]) == [
        {"_id": "d", "kind": "new", "epoch": 7},
        {"_id": "a", "epoch": 2},
        {"_id": "c", "epoch": 1},
    ]


def test_an_upsert_that_meets_its_id_under_another_condition_is_no_match(db):
    db.insert("c", [{"_id": "a", "version": 2}])
    upserts = [Update({"_id": name, "version": 1}, {"$set": {"taken": True}}, upsert=True) for name in "aab"]
    assert db.update("c", upserts) == 1
    assert db.ids({"taken": True}) == ["b"]


def test_a_refused_update_stops_the_rest_and_quotes_nothing(db):
    db.insert("c", [{"_id": "a", "n": "secret"}])
    changes = [{"$set": {"first": 1}}, {"$inc": {"n": 1}}, {"$set": {"last": 1}}]
    with pytest.raises(WriteRefused, match="TypeMismatch") as refusal:
        db.update("c", [Update({"_id": "a"}, change) for change in changes])
    assert "secret" not in str(refusal.value)
    assert db.find("c", {}) == [{"_id": "a", "n": "secret", "first": 1}]


def test_reads_by_id_range_and_index(db):
    db.prepare([Index("c", "due", ("lane", "due"), only_with="due")])
    db.insert("c", [{"_id": f"{n:03}", "lane": n % 2} | ({"due": -n} if n < 6 else {}) for n in range(300)])
    ranges = {"$or": [{"_id": {"$gt": "297"}}, {"_id": {"$gte": "010", "$lt": "012"}}]}
    assert db.ids(ranges) == ["010", "011", "298", "299"]
    assert len(db.find("c", {})) == 300
    assert db.find("c", {"_id": "001"}, fields=["due", "absent"]) == [{"_id": "001", "due": -1}]
    assert db.find("c", {"_id": "001"}, fields=[]) == [{"_id": "001"}]
    assert db.ids({"due": {"$lte": 0}}, index="due", sort=None, limit=4) == ["004", "002", "000", "005"]
    assert db.ids({"lane": 0}, skip=2, limit=2) == ["004", "006"]
    assert db.update("c", [Update({"lane": 1, "due": {"$lt": 0}}, {"$unset": {"due": 1}}, index="due")]) == 3
    assert db.count("c", {"due": {"$lte": 0}}, index="due") == 3
    assert db.count("c", {}, limit=7) == 7
    assert db.delete("c", [ranges, {"_id": "010"}, {"_id": "000"}]) == 5
    assert db.count("c", {"due": {"$lte": 0}}, index="due") == 2
    assert (db.count("absent", {}), db.find("absent", {}, index="due")) == (0, [])
    with pytest.raises(HeadraceError, match="`typo`"):
        db.find("c", {}, index="typo")


@pytest.mark.parametrize("index", ["due", "_id_"])
def test_distinct_gives_texts_in_order_a_page_at_a_time(db, index):
    """Only `due` lets MongoDB skip from name to name. Through `_id_` it groups them in no order."""
    db.prepare([Index("c", "due", ("lane", "due"), only_with="due")])
    names = [f"{n:03}" for n in range(100)]
    db.insert("c", [{"_id": str(n), "lane": names[n * 7 % 100], "due": n // 100} for n in range(300)])
    db.insert("c", [{"_id": "late", "lane": "000-", "due": 9}, {"_id": "number", "lane": 1, "due": 0}])

    def page(**options):
        return db.distinct("c", "lane", {"due": {"$lte": 2}}, index=index, **options)

    assert page(limit=1) == names[:1]
    assert page(limit=40, after="009") == names[10:50]
    assert page(limit=40, after="089") == names[90:]
    db.insert("c", [{"_id": "list", "lane": ["001-"], "due": 0}])
    assert page(limit=200) == names


def test_a_spared_field_comes_as_its_size_when_it_is_large(db):
    values = [b"x" * SMALL_BYTES, b"x" * (SMALL_BYTES + 1), "x" * 5000]
    db.insert("c", [{"_id": "-", "n": 1}, *({"_id": str(n), "data": each} for n, each in enumerate(values))])
    found = db.find("c", {}, fields=("data",), sort=[("_id", 1)], spare="data")
    assert [each.get("data", "absent") for each in found] == ["absent", values[0], SMALL_BYTES + 1, values[2]]


def test_one_batch_is_at_most_16_megabytes(db):
    db.insert("c", [{"_id": str(n), "data": bytes(6_000_000)} for n in range(3)])
    assert db.ids({}, one_batch=True) == ["0", "1"]
    assert db.ids({}, one_batch=True, fields=()) == ["0", "1", "2"]


@pytest.mark.parametrize("where", [{}, {"due": None}, {"due": {"$ne": 1}}, {"$or": [{"due": 1}, {"lane": 1}]}])
def test_memory_refuses_a_partial_index_that_could_miss_documents(memory, where):
    memory.prepare([Index("c", "due", ("due",), only_with="due")])
    with pytest.raises(HeadraceError, match="holds only documents with `due`"):
        memory.find("c", where, index="due")


def test_watch_reports_only_writes_that_set_the_mark(db):
    async def scenario(database):
        await database.insert("c", [{"_id": "early", "done": 1}])
        async with database.watch({"c": "done", "answers": "value"}) as changes:
            await database.insert("c", [{"_id": "a"}, {"_id": "b", "done": None}])
            await database.insert("other", [{"_id": "x", "done": 1}])
            for change in ({"$set": {"done": 1}}, {"$set": {"done": 1, "n": 1}}, {"$unset": {"done": 1}}):
                await database.update("c", [Update({"_id": "a"}, change)])
            await database.delete("c", [{"_id": "b"}])
            await database.update("answers", [Update({"_id": "q"}, {"$set": {"value": 1}}, upsert=True)])
            return [await anext(changes) for _ in range(3)]

    assert db.runner.run(scenario(db.database)) == [("c", "b"), ("c", "a"), ("answers", "q")]


scalars = st.sampled_from([None, 0, 1, 2, 1.0, 2.5, True, False, "", "a", "b", b"a", b"ab"])
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just("x"), scalars)
paths = st.sampled_from(["a", "b", "a.x"])
ids = st.sampled_from("pqrs")


def conditions(operands):
    return operands | st.one_of(
        st.dictionaries(st.sampled_from(["$lt", "$lte", "$gt", "$gte", "$ne"]), operands, min_size=1, max_size=2),
        st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(operands, max_size=3), min_size=1, max_size=1),
        st.fixed_dictionaries({"$exists": st.booleans()}),
    )


clauses = st.fixed_dictionaries({}, optional={"_id": conditions(ids)}) | st.dictionaries(
    paths, conditions(scalars) | values, min_size=1, max_size=2
)
filters = clauses | st.dictionaries(st.sampled_from(["$or", "$and"]), st.lists(clauses, min_size=1, max_size=3))
changes = st.fixed_dictionaries(
    {"$set": st.dictionaries(paths, values, max_size=1)},
    optional={"$unset": st.dictionaries(paths, st.just(1), max_size=1)},
) | st.one_of(
    st.dictionaries(st.sampled_from(["$max", "$min", "$setOnInsert"]), st.dictionaries(paths, scalars), min_size=1),
    st.fixed_dictionaries({"$inc": st.dictionaries(paths, st.sampled_from([1, 0.5]), max_size=1)}),
    st.sampled_from([{"$rename": {"a": "b"}}, {"$rename": {"b": "a"}}]),
)
documents = st.fixed_dictionaries({"_id": ids}, optional={"a": values, "b": values})
updates = st.builds(
    Update, st.fixed_dictionaries({"_id": ids}, optional={"b": scalars}), changes, st.booleans(), st.none()
)


def test_memory_agrees_with_mongodb(memory, mongo):
    def outcomes(db, stored, ordered, updates, filters, sort):
        db.delete("c", [{}])
        yield db.insert("c", stored, ordered=ordered)
        for update in updates:
            try:
                yield db.update("c", [update])
            except WriteRefused:
                yield "refused"
        for where in filters:
            yield db.find("c", where, sort=[sort, ("_id", 1)])
        yield db.update("c", [Update(filters[0], {"$inc": {"touched": 1}})])
        yield db.count("c", filters[-1], limit=3), db.distinct("c", "b", filters[-1], limit=2)
        yield db.delete("c", filters[-1:]), db.find("c", {}, sort=[("_id", 1)])

    @hypothesis_settings(max_examples=60, phases=[Phase.generate])
    @given(
        st.lists(documents, min_size=3, max_size=7),
        st.booleans(),
        st.lists(updates, max_size=4),
        st.lists(filters, min_size=3, max_size=8),
        st.tuples(st.sampled_from("ab"), st.sampled_from([1, -1])),
    )
    def agree(stored, ordered, updates, filters, sort):
        arguments = stored, ordered, updates, filters, sort
        assert list(outcomes(memory, *arguments)) == list(outcomes(mongo, *arguments))

    agree()


def test_a_partial_index_on_an_array_gives_each_document_once_and_in_order(db):
    db.prepare([Index("c", "tagged", ("tags", "order"), "tags")])
    tags = {"a": ["x", "y"], "b": ["w", "x"], "c": ["y"], "d": [], "e": ["x", "x", "z"]}
    db.insert("c", [{"_id": "f", "order": "f"}, *({"_id": id, "order": id, "tags": tags[id]} for id in tags)])
    by_tag = {"index": "tagged", "sort": [("order", -1)]}
    assert db.ids({"tags": "x"}, **by_tag) == ["e", "b", "a"]
    assert db.ids({"tags": "x", "order": {"$gt": "", "$lt": "e"}}, skip=1, limit=1, **by_tag) == ["a"]
    assert db.count("c", {"tags": "x"}, index="tagged") == 3
    assert db.count("c", {"tags": "x", "$and": [{"tags": "y"}]}, index="tagged") == 1
    db.update("c", [Update({"_id": "f"}, {"$set": {"tags": ["x"]}}), Update({"_id": "a"}, {"$unset": {"tags": ""}})])
    assert db.ids({"tags": "x"}, **by_tag) == ["f", "e", "b"]
