"""The row steps on the real MongoDB. Those that take `rows` run on the kit's stand-in too, which must agree."""

import asyncio
import base64
import itertools
import os
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from bson import Binary, Decimal128, Int64, ObjectId, Regex, Timestamp
from pymongo import MongoClient
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.errors import AutoReconnect

from headrace.fleet.flows.rows import RowSteps
from headrace.model.errors import ConfigError, Fatal
from headrace.sdk.steps import running_step
from headrace.store import worksheets
from headrace.store.mongo import MongoDatabase
from headrace.store.worksheets import RECEIPTS, MongoRows, QueryFailed
from headrace.testing.rows import MemoryRows
from tests.support.processes import changed

ID, KEY = ObjectId("65a000000000000000000001"), uuid.UUID("00000000-0000-0000-0000-00000000000a")
DAY = datetime(2030, 1, 31, tzinfo=UTC)
SHEETS = {
    **{name: {"workspace_field": "tenant"} for name in ("deals", "cased", "checked")},
    "nested": {"workspace_field": "org.id"},
    "typed": {"workspace_field": "tenant", "workspace_type": "object_id"},
}
_keys = itertools.count()


class Rows:
    def __init__(self, settings, in_memory=False):
        self.loop = asyncio.new_event_loop()
        self.database = MongoDatabase(settings, wait_out_outages=True)
        self.steps = RowSteps(settings, self.database)
        self.client = MongoClient(settings.mongo.uri)
        self.db = self.client[settings.mongo.database]
        self.memory = MemoryRows(settings.flows.worksheets, lambda _: asyncio.sleep(0), int) if in_memory else None
        self.steps.source = self.memory or self.steps.source

    async def step(self, kind, workspace="acme", key=None, filled=None, worksheet="deals", **options):
        key = key or f"key{next(_keys)}"
        running_step.set(SimpleNamespace(workspace=workspace, idempotency_key=key, cause=["flow", f"#{next(_keys)}"]))
        written = {"worksheet": worksheet, **options}
        return await self.steps.take(kind, written | (filled or {}), written)

    def __call__(self, *arguments, **options):
        return self.loop.run_until_complete(self.step(*arguments, **options))

    def together(self, steps):
        async def gather():
            return await asyncio.gather(*steps)

        return self.loop.run_until_complete(gather())

    def put(self, *documents, worksheet="deals"):
        for each in documents:
            if self.memory:
                self.loop.run_until_complete(self.memory.transact(lambda rows, e=each: rows.insert(worksheet, e)))
            else:
                self.db[worksheet].insert_one(each)

    def stored(self, worksheet="deals"):
        found = self.memory.collections[worksheet].values() if self.memory else self.db[worksheet].find()
        return [{name: value for name, value in each.items() if name != "_cause"} for each in found]

    def ids(self, **options):
        return [row["_id"] for row in self("find_rows", **{"order": "_id", **options})]

    def clear(self):
        for name in (*SHEETS, RECEIPTS):
            self.memory.collections[name].clear() if self.memory else self.db[name].delete_many({})
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.together([self.steps.close(), self.database.close()])
        self.loop.close()
        self.client.close()


@pytest.fixture(scope="module")
def both(module_settings):
    settings = changed(module_settings, flows={"worksheets": SHEETS})
    with Rows(settings) as real, Rows(settings, in_memory=True) as memory:
        yield {"mongodb": real, "kit": memory}


@pytest.fixture(params=["mongodb", "kit"])
def rows(request, both):
    return both[request.param].clear()


@pytest.fixture
def real(both):
    return both["mongodb"].clear()


@pytest.mark.parametrize("tenant", ["acme", ID, 7, Int64(7), Binary.from_uuid(KEY)], ids=repr)
def test_every_step_is_confined_to_the_workspace_whatever_the_type_of_its_field(rows, tenant):
    workspace = str(KEY if isinstance(tenant, Binary) else int(tenant) if isinstance(tenant, int) else tenant)
    others = ["other", [tenant, "other"], [tenant], 7.0, "007", workspace.upper() + "X", None, {"id": tenant}]
    theirs = [{"_id": n, "tenant": each, "name": "same"} for n, each in enumerate(others)]
    rows.put(*theirs, {"_id": 99, "tenant": tenant, "name": "same"})

    assert rows.ids(workspace=workspace) == [99]
    for n in range(len(others)):
        assert rows("get_row", workspace, id=n) is None
        assert rows("delete_row", workspace, id=n) is None
        with pytest.raises(Fatal, match="no row with this id"):
            rows("update_row", workspace, id=n, set={"name": "mine"})
    assert rows("upsert_row", workspace, where={"name": "same"}, set={"seen": True})["_id"] == 99
    rows("create_row", workspace, set={"name": "new"})
    *kept, _, created = rows.stored()
    assert kept == theirs
    assert (created["tenant"], type(created["tenant"])) == (tenant, type(tenant))


def test_a_workspace_that_only_resembles_another_has_none_of_its_rows(rows):
    rows.put({"_id": 1, "tenant": 7}, {"_id": 2, "tenant": ID})
    assert [rows.ids(workspace=each) for each in ("007", "7.0", "+7", "\u0667", str(ID).upper())] == [[]] * 5


def test_a_nested_field_is_confined_and_written_for_a_new_row(rows):
    rows.put({"_id": 1, "org": [{"id": "acme"}, {"id": "b"}]}, {"_id": 2, "org": {"id": "acme"}}, worksheet="nested")
    assert rows.ids(worksheet="nested") == [2]
    created = rows("create_row", worksheet="nested", set={"org.name": "Acme", "a.b": 1})
    assert (created["org"], created["a"]) == ({"id": "acme", "name": "Acme"}, {"b": 1})


@pytest.mark.parametrize("field", ["org", "org.id", "org.id.x"])
@pytest.mark.parametrize(("kind", "key"), [("update_row", "set"), ("update_row", "add"), ("upsert_row", "where")])
def test_the_workspace_field_cannot_be_written(real, kind, key, field):
    real.put(row := {"_id": 1, "org": {"id": "acme"}}, worksheet="nested")
    with pytest.raises(Fatal, match="holds the row's workspace"):
        real(kind, worksheet="nested", id=1, **{key: {field: 1}})
    assert real.stored("nested") == [row]


def test_a_first_row_takes_its_type_from_the_setting_or_from_other_workspaces(rows):
    assert rows("create_row", str(ID), worksheet="typed", set={})["tenant"] == ID
    with pytest.raises(Fatal, match="not of the type object_id"):
        rows("create_row", worksheet="typed", set={})
    rows.put({"tenant": 1})
    assert rows("create_row", "2", set={})["tenant"] == 2


def test_a_collation_does_not_join_two_workspaces(real):
    real.db.drop_collection("cased")
    real.db.create_collection("cased", collation={"locale": "en", "strength": 1})
    real.put({"_id": 1, "tenant": "ACME"}, {"_id": 2, "tenant": "acme"}, worksheet="cased")
    assert real.ids(worksheet="cased") == [2]
    assert real("delete_row", worksheet="cased", id=1) is None


@pytest.mark.parametrize("value", [{"$ne": None}, {"ne": None}, {"$gt": ""}, {"any_of": []}, "$name", ".*"], ids=str)
def test_a_value_is_never_an_operator_or_a_path(rows, value):
    rows.put({"_id": 1, "tenant": "acme", "name": "a"})
    assert rows.ids(where={"name": "${{ v }}"}, filled={"where": {"name": value}}) == []
    assert rows.ids(where={"name": {"eq": "${{ v }}"}}, filled={"where": {"name": {"eq": value}}}) == []
    assert rows("delete_row", id=value) is None
    assert rows("update_row", id=1, set={"note": value})["note"] == value
    assert rows.ids(where={"note": "${{ v }}"}, filled={"where": {"note": value}}) == [1]
    assert rows("upsert_row", where={"name": "${{ v }}"}, filled={"where": {"name": value}})["name"] == value
    assert rows.stored()[0] == {"_id": 1, "tenant": "acme", "name": "a", "note": value}


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ({"in": [Regex(".*")]}, "regular expression"),
        ({"in": "won"}, "needs a list"),
        ({"in": [{"$ne": 1}]}, "no map"),
        ({"gt": None}, "cannot compare with null"),
        ({"contains": 1}, "needs text"),
    ],
)
def test_a_value_that_does_not_fit_its_operator_fails_the_step(real, condition, words):
    with pytest.raises(Fatal, match=f"where.name: .*{words}"):
        real.ids(where={"name": condition})


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"amount": {"gte": 10, "lt": 30}}, [1, 2]),
        ({"amount": Decimal("20.50")}, [2]),
        ({"amount": {"ne": 10}}, [2, 3]),
        ({"name": {"in": ["Ann", "x"]}}, [1]),
        ({"name": {"not_in": ["Ann"]}}, [2, 3]),
        ({"name": {"contains": "AN"}}, [1, 2]),
        ({"name": {"contains": "."}}, [3]),
        ({"name": {"starts_with": "J"}}, [2]),
        ({"name": {"starts_with": "\0(["}}, []),
        ({"due": {"exists": True}}, [1, 2]),
        ({"due": None}, [3]),
        ({"due": {"gt": DAY}}, [2]),
        ({"due": {"lte": "2030-01-31"}}, [1]),
        ({"owner": str(ID)}, [1]),
        ({"_id": "2"}, [2]),
        ({"tags": "red", "address.city": "Oslo"}, [3]),
        ({"any_of": [{"name": "Ann"}, {"amount": {"gt": 20}, "tags": "red"}]}, [1, 3]),
        ({"tenant": "other"}, []),
    ],
    ids=str,
)
def test_find_rows_filters(rows, where, expected):
    rows.put(
        {"_id": 1, "tenant": "acme", "name": "Ann", "amount": 10, "due": DAY, "owner": ID},
        {"_id": 2, "tenant": "acme", "name": "Jan", "amount": Decimal128("20.5"), "due": DAY + timedelta(1)},
        {"_id": 3, "tenant": "acme", "name": "x.y", "amount": 30.0, "tags": ["red"], "address": {"city": "Oslo"}},
        {"_id": 4, "tenant": "other", "name": "Ann", "amount": 10},
    )
    assert rows.ids(where=where) == expected


def test_find_rows_has_an_order_a_limit_and_a_size(rows):
    rows.put(*({"_id": n, "tenant": "acme", "odd": n % 2, "text": "x" * 8000} for n in range(120)))
    assert rows.ids(order=["-odd", "_id"], limit=3) == [1, 3, 5]
    assert len(rows.ids()) == 100
    with pytest.raises(Fatal, match="900 KB"):
        rows.ids(limit=1000)


def test_find_rows_has_a_deadline(real, monkeypatch):
    real.db.deals.insert_many({"tenant": "acme", "name": "x" * 500} for _ in range(10_000))
    monkeypatch.setattr(worksheets, "DEADLINE_SECONDS", 0.001)
    with pytest.raises(QueryFailed, match="needs an index"):
        real.ids(where={"any_of": [{"name": {"contains": f"x{n}"}} for n in range(40)]})


@pytest.mark.parametrize(("id", "text"), [(ID, str(ID)), (17, "17"), ("17", "17"), (Binary.from_uuid(KEY), str(KEY))])
def test_the_text_of_an_id_finds_its_row(rows, id, text):
    rows.put({"_id": id, "tenant": "acme"})
    assert rows("get_row", id=rows("update_row", id=text, set={"n": 1})["_id"])["n"] == 1
    assert rows("delete_row", id=text)["n"] == 1
    assert rows.stored() == []


def test_an_id_that_fits_two_rows_changes_neither(rows):
    rows.put({"_id": 17, "tenant": "acme"}, {"_id": "17", "tenant": "acme"})
    with pytest.raises(Fatal, match="as text and another"):
        rows("delete_row", id="17")
    assert len(rows.stored()) == 2


def test_values_keep_their_types_from_one_row_to_another(rows):
    values = {
        "id": ID,
        "long": Int64(1),
        "whole": 1,
        "double": 1.0,
        "money": Decimal128("1234567890123456789.10"),
        "day": datetime(2030, 1, 31),
        "key": Binary.from_uuid(KEY),
        "bytes": b"\xff\0",
        "stamp": Timestamp(1, 2),
    }
    rows.put({"_id": 1, "tenant": "acme", "all": [values]})
    read = rows("update_row", id=1, set={"n": 1})["all"]
    assert (read[0]["money"], read[0]["day"], read[0]["key"]) == (Decimal("1234567890123456789.10"), DAY, KEY)
    rows("create_row", set={"all": read})
    assert repr(rows.stored()[1]["all"]) == repr([values])


def test_add_keeps_cents_and_counts_nothing_as_zero(rows):
    rows.put({"_id": 1, "tenant": "acme", "money": Decimal128("0.20"), "long": Int64(1), "none": None, "text": "1"})
    rows("update_row", id=1, add={"money": 0.1, "long": 1, "none": 2, "new.count": Decimal("1.5")})
    row = rows.stored()[0]
    assert (row["money"], row["none"], row["new"]) == (Decimal128("0.30"), 2, {"count": Decimal128("1.5")})
    assert (row["long"], type(row["long"])) == (2, Int64)
    with pytest.raises(Fatal, match=r"add\.text: .*holds text"):
        rows("update_row", id=1, add={"text": 1})


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"name.x": 1}, "holds no map"), ({"big": "x" * 900_000}, "900 KB"), ({"wait": timedelta(1)}, "a duration")],
    ids=["path", "size", "type"],
)
def test_a_write_that_is_refused_changes_nothing(rows, fields, words):
    rows.put(row := {"_id": 1, "tenant": "acme", "name": "a"})
    with pytest.raises(Fatal, match=words):
        rows("update_row", id=1, set={"n": 1, **fields})
    assert rows.stored() == [row]


def test_a_validator_or_a_unique_index_fails_the_step_and_quotes_no_value(real):
    real.db.drop_collection("checked")
    real.db.create_collection("checked", validator={"name": {"$type": "string"}}).create_index("name", unique=True)
    real("create_row", worksheet="checked", set={"name": "private"})
    for name, words in (("private", "unique index"), (1, "validator")):
        with pytest.raises(Fatal, match=words) as refused:
            real("create_row", worksheet="checked", set={"name": name})
        assert "private" not in str(refused.value)


def test_a_repeated_write_changes_nothing_and_gives_what_it_gave(rows):
    rows.put({"_id": 1, "tenant": "acme", "n": 0}, {"_id": 2, "tenant": "acme"})
    writes = {
        "create_row": {"set": {"name": "new"}},
        "update_row": {"id": 1, "add": {"n": 1}},
        "upsert_row": {"where": {"name": "other"}, "add": {"n": 1}},
        "delete_row": {"id": 2},
    }
    keys = {kind: f"key{next(_keys)}" for kind in writes}
    first = [rows(kind, key=keys[kind], **options) for kind, options in writes.items()]
    rows("update_row", id=1, add={"n": 10})
    rows.put({"_id": 2, "tenant": "acme", "back": True})
    before = rows.stored()
    assert [rows(kind, key=keys[kind], **options) for kind, options in writes.items()] == first
    assert rows.stored() == before


@pytest.mark.parametrize("is_made", [True, False])
def test_a_write_whose_commit_is_cut_off_takes_effect_once(real, monkeypatch, is_made):
    commit, cuts = AsyncClientSession.commit_transaction, [1]

    async def cut_off(session):
        if is_made or not cuts:
            await commit(session)
        if cuts and cuts.pop():
            raise AutoReconnect("cut")

    real.put({"_id": 1, "tenant": "acme"})
    monkeypatch.setattr(AsyncClientSession, "commit_transaction", cut_off)
    assert real("update_row", id=1, add={"n": 1})["n"] == real.stored()[0]["n"] == 1
    assert not cuts


def test_writes_at_the_same_time_lose_nothing_and_double_nothing(rows):
    counts = rows.together([rows.step("upsert_row", where={"name": "a"}, add={"n": 1}) for _ in range(12)])
    assert sorted(row["n"] for row in counts) == list(range(1, 13))
    key = f"key{next(_keys)}"
    rows.together([rows.step("create_row", key=key, set={"n": 0}) for _ in range(5)])
    assert [row["n"] for row in rows.stored()] == [12, 0]


def test_an_upsert_refuses_to_guess_its_row(rows):
    rows.put({"tenant": "acme", "name": "a"}, {"tenant": "acme", "name": "a"})
    for where, words in (({"name": "a"}, "more than one row"), ({"email": None}, "is null")):
        with pytest.raises(Fatal, match=words):
            rows("upsert_row", where=where, set={"n": 1})


def test_receipts_are_encrypted_lapse_and_go_with_their_workspace(settings):
    keys = {"keys": [base64.b64encode(os.urandom(32)).decode()]}
    with Rows(changed(settings, flows={"worksheets": SHEETS}, encryption=keys)) as rows:
        made = [rows("create_row", each, key="k", set={"name": "private"}) for each in ("acme", "acme", "acme2")]
        assert made[0] == made[1] != made[2]
        assert "private" not in repr(list(rows.db[RECEIPTS].find()))
        assert rows.db[RECEIPTS].index_information()["expires_1"]["expireAfterSeconds"] == 0
        rows.together([rows.steps.forget("acme")])
        assert rows.db[RECEIPTS].distinct("_id") == ["acme2/k"]


def test_only_listed_collections_are_worksheets_and_never_headraces_own(real, module_settings):
    with pytest.raises(Fatal, match="does not list `runs`"):
        real.ids(worksheet="runs")
    with pytest.raises(ConfigError, match="which Headrace uses"):
        MongoRows(changed(module_settings, flows={"worksheets": {"runs": {"workspace_field": "workspace"}}}))
