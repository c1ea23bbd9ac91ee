"""Trigger definitions, row matching, flood detection and the client's row messages."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

import headrace
from headrace import OnRow, OnTopic
from headrace.client.connection import Connection
from headrace.client.rows import AsyncRows
from headrace.engine.rules.flood import FloodDetector
from headrace.engine.rules.functions import IdentifyCall, RowFilterCall, evaluate
from headrace.engine.rules.matching import RowIndex, loop_of, triggered_run_id
from headrace.model.durations import Rate
from headrace.model.messages import Row, decode_row, decode_rows
from headrace.model.records import Record
from headrace.sdk.catalog import Catalog

KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | KEYS, lambda inner: st.dictionaries(KEYS, inner), max_leaves=6
)
IMAGES = st.dictionaries(KEYS, VALUES)


def catalog_of(**triggers):
    app = headrace.App()
    for name, trigger in triggers.items():

        async def workflow(ctx): ...

        app.workflow(name=name, trigger=trigger)(workflow)
    return Catalog(app)


def matched(index, event="updated", row=None, before=None, worksheet="s"):
    change = Row(row_id="1", event=event, row=Raw(json.dumps(row)), before=Raw(json.dumps(before)))
    return [each.workflow for each in index.candidates(worksheet, change)]


def test_only_triggers_of_that_worksheet_and_event_match():
    index = RowIndex(
        catalog_of(all=OnRow("s"), gone=OnRow("s", "deleted"), narrow=OnRow("s", fields="a"), other=OnRow("t"))
    )
    assert matched(index, "deleted") == ["all", "gone", "narrow"]
    assert matched(index, "updated", {"a": 1, "b": 2}, {"a": 1}) == ["all"]
    assert matched(index, "updated", {"a": 1}, None) == ["all", "narrow"]
    assert matched(index, worksheet="S") == []


@pytest.mark.parametrize(
    ("field", "before", "row", "differs"),
    [
        ("a", {"a": 1}, {"a": 1.0}, False),
        ("a", {"a": 1}, {"a": True}, True),
        ("a", {"a": [{"b": 0}]}, {"a": [{"b": False}]}, True),
        ("a", {"a": None}, {}, True),
        ("a", {"a": {"x": 1, "y": 2}}, {"a": {"y": 2, "x": 1}}, False),
        ("a", {"a": 1}, None, True),
        ("a.b", {"a": 1}, {"a": 2}, False),
        ("a.b", {"a.b": 1}, {"a.b": 2}, True),
        ("a.b", {"a": 0, "a.b": 1}, {"a": 0, "a.b": 2}, True),
        ("a.1", {"a": [1, 2]}, {"a": [9, 2]}, False),
        ("a.1", {"a": [1, 2]}, {"a": [1]}, True),
        ("a.b", {"a": [{"b": 1, "c": 1}]}, {"a": [{"b": 1, "c": 2}]}, False),
        ("a.b", {"a": [{"b": 1}]}, {"a": [{"b": 1}, {"b": 1}]}, True),
    ],
)
def test_what_counts_as_a_changed_field(field, before, row, differs):
    index = RowIndex(catalog_of(w=OnRow("s", fields=[field])))
    assert matched(index, row=row, before=before) == ["w"] * differs


@given(IMAGES, IMAGES, st.lists(st.lists(KEYS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_fields_match_when_the_json_text_at_some_path_differs(before, row, paths):
    def text_at(value, path):
        for name in path:
            if not isinstance(value, dict) or name not in value:
                return "absent"
            value = value[name]
        return json.dumps(value, sort_keys=True)

    index = RowIndex(catalog_of(w=OnRow("s", fields=[".".join(path) for path in paths])))
    differs = any(text_at(before, path) != text_at(row, path) for path in paths)
    assert matched(index, row=row, before=before) == ["w"] * differs
    assert matched(index, row=row, before=row) == []


def test_images_are_decoded_only_for_fields():
    unreadable = Row(row_id="1", event="updated", row=Raw(b'{"a": 1e999}'), before=Raw(b"{}"))
    index = RowIndex(catalog_of(plain=OnRow("s"), narrow=OnRow("t", fields=["a"])))
    assert len(index.candidates("s", unreadable)) == 1
    with pytest.raises(headrace.BadInput):
        index.candidates("t", unreadable)


@given(st.lists(st.tuples(*[st.text('a/"', min_size=1, max_size=2)] * 5), unique=True))
def test_different_events_never_share_a_run_id(events):
    assert len({triggered_run_id(*event) for event in events}) == len(events)


def test_run_ids_stay_the_same_across_releases():
    assert triggered_run_id("paid", "acme", "orders", "e-1", "17") == "paid-f75845290984a939349fa929"


def test_the_loop_guard():
    index = RowIndex(catalog_of(a=OnRow("s"), b=OnRow("s", allow_self=True)))
    guarded, free = index.candidates("s", Row(row_id="1", event="created"))
    assert [loop_of(guarded, chain) for chain in ("", "xax", "x" * 9, "x" * 10)] == [None, "own_chain", None, "depth"]
    assert [loop_of(free, chain) for chain in ("b" * 9, "b" * 10)] == [None, "depth"]


def test_a_flood_lasts_until_a_whole_period_is_calm():
    flood = FloodDetector(Rate(10, 1))
    arrivals = [(0, 10), (999, 1), (1000, 1), (2000, 1)]
    assert [flood.add("w", "s", at, rows, 1.0) for at, rows in arrivals] == [False, True, True, False]
    assert not flood.add("other", "s", 999, 1, 1.0)
    assert flood.add("w", "shared by two replicas", 0, 6, 0.5)


def test_a_backlog_of_a_steady_worksheet_is_no_flood():
    flood = FloodDetector(Rate(10, 1))
    assert not any(flood.add("w", "s", at, 1, 1.0) for at in range(0, 30_000_000, 500))


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: OnRow(""), "not empty"),
        (lambda: OnRow("s", events=["update"]), "created, updated, deleted"),
        (lambda: OnRow("s", events=[]), "events must be"),
        (lambda: OnRow("s", fields=["a..b"]), "is not a field"),
        (lambda: OnRow("s", fields=[1]), "list of names"),
        (lambda: OnRow("s", events=["created"], fields=["a"]), "applies to updates"),
        (lambda: OnRow("s", when=lambda: True), "one argument"),
        (lambda: OnRow("s", when=asyncio.sleep), "plain function"),
        (lambda: OnTopic("a b"), "letters, digits"),
        (lambda: OnTopic("WorkFlow"), "own topics"),
        (lambda: OnTopic("t", start="now"), "earliest"),
        (lambda: OnTopic("t", run_id="id"), "plain function"),
        (lambda: OnTopic("t", workspace=""), "not empty"),
    ],
)
def test_a_bad_trigger_is_refused_where_it_is_defined(define, cause):
    with pytest.raises(headrace.ConfigError, match=cause):
        define()


@pytest.mark.parametrize("value", [None, True, 1.5, "", "x" * 257, {}])
def test_a_run_id_that_is_no_id_fails_its_trigger(value):
    catalog = catalog_of(w=OnTopic("t", run_id=lambda record: record.value))
    outcome = evaluate(catalog, IdentifyCall("w", 0, Record("user:t", 0, 0, 0, None, b""), json.dumps(value).encode()))
    assert outcome.code == "TRIGGER_FAILED" and "`run_id`" in outcome.message


@pytest.mark.parametrize("when", [lambda change: exit(3), lambda change: asyncio.sleep(0)])
def test_a_when_that_exits_or_returns_a_coroutine_is_no_match(when):
    change = b'{"worksheet": "s", "row_id": "1", "event": "created"}'
    assert evaluate(catalog_of(w=OnRow("s", when=when)), RowFilterCall("w", 0, change)).code == "TRIGGER_FAILED"


def sent_by(call, sent):
    async def send(records):
        sent.extend(records)

    asyncio.run(call(AsyncRows(SimpleNamespace(send=send, outgoing=lambda *given: Connection.outgoing(None, *given)))))
    return sent


def test_many_rows_are_split_under_the_size_limit_the_same_way_each_time():
    sizes = [400_000, 400_000, 890_000, *[1] * 700]
    rows = [{"row_id": at, "event": "created", "row": {"text": "x" * size}} for at, size in enumerate(sizes)]

    def call(client):
        return client.changed_many("s", iter(rows), id="import", cause=["a", "#marker"])

    sent = sent_by(call, [])
    messages = [decode_rows(each.value) for each in sent]
    assert [decode_row(row).row_id for each in messages for row in each.rows] == list(map(str, range(len(rows))))
    assert len({each.id for each in messages}) == len(messages) == 5
    assert {(each.lane, message.cause) for each, message in zip(sent, messages, strict=True)} == {
        ("WorkSheet-Batch", ("a",))
    }
    assert [(each.key, each.value) for each in sent_by(call, [])] == [(each.key, each.value) for each in sent]


@pytest.mark.parametrize("bad", [{"row_id": "1", "event": "moved"}, {"event": "created"}, {"id": "1"}, "text"])
def test_a_bad_row_of_a_list_is_named_before_anything_is_sent(bad):
    sent = []
    with pytest.raises(headrace.BadInput, match=r"rows\[9000\]"):
        sent_by(lambda client: client.changed_many("s", [{"row_id": 1, "event": "created"}] * 9000 + [bad]), sent)
    assert sent == []
