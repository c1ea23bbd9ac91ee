import json
from dataclasses import dataclass
from datetime import datetime

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from headrace.model import messages, payloads, records
from headrace.model.errors import BadInput, Code
from headrace.model.messages import RowMessage, Signal, Start, decode_message, decode_rows, encode_message
from headrace.model.records import Record
from tests.fuzz.checks import check_message

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12)
VALID = [
    {"workflow": "w", "run_id": "r", "input": [1], "at": "2030-01-01T00:00:00Z", "deadline": 1, "cause": ["a"]},
    {"type": "signal", "run_id": "r", "name": "n", "payload": {}, "id": "i", "v": 1, "workspace": "acme"},
    {"type": "resume", "run_id": "r", "epoch": 1},
    {"worksheet": "s", "row_id": "1", "event": "created", "row": {}, "before": None},
    {"worksheet": "s", "rows": [{"row_id": "1", "event": "deleted"}]},
]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def start_with(text):
    return b'{"workflow": "w", "input": %s}' % text


def record(offset=5, headers=None):
    return Record("WorkFlow", 1, offset, 1000, None, b"{}", headers)


def test_the_smallest_message_is_a_start_in_the_default_workspace():
    message = decode_message(b'{"workflow": "hello", "unknown": 1}')
    assert message == Start(workflow="hello", workspace="default", run_id=None, input=Raw(b"null"))


def test_a_byte_order_mark_and_line_ends_are_ignored():
    assert decode_message('\ufeff{"workflow":\r\n"é"}\r\n'.encode()) == Start(workflow="é")


@pytest.mark.parametrize(
    ("value", "code", "cause"),
    [
        (None, Code.INVALID_MESSAGE, "tombstone"),
        (b"", Code.INVALID_JSON, "truncated"),
        (b"hello", Code.INVALID_JSON, "malformed"),
        (b'{"workflow": "\xff"}', Code.INVALID_JSON, "UTF-8"),
        (start_with(b"NaN"), Code.INVALID_JSON, "malformed"),
        (b"[]", Code.INVALID_MESSAGE, "object"),
        (b"{}", Code.INVALID_MESSAGE, "workflow"),
        (b'{"workflow": 1}', Code.INVALID_MESSAGE, "workflow"),
        (b'{"workflow": ""}', Code.INVALID_MESSAGE, "empty"),
        (b'{"type": "stop"}', Code.INVALID_MESSAGE, "`type` must be one of"),
        (b'{"v": 2, "workflow": []}', Code.UNSUPPORTED_VERSION, "`v` is 2"),
        (b'{"v": %s}' % (b"9" * 4000), Code.UNSUPPORTED_VERSION, "`v` is 99"),
        (('{"workflow": "%s"}' % ("é" * 129)).encode(), Code.LIMIT_EXCEEDED, "258 bytes"),
        (start_with(b"[" * 101 + b"]" * 101), Code.LIMIT_EXCEEDED, "nesting limit is 100"),
        (b"[" * 500_000, Code.LIMIT_EXCEEDED, "nesting"),
        (start_with(b'"%s"' % (b"x" * 900_000)), Code.LIMIT_EXCEEDED, "900 KB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_message_names_its_cause(value, code, cause):
    with pytest.raises(BadInput) as refusal:
        decode_message(value)
    assert refusal.value.code == code
    assert cause in refusal.value.message
    assert len(refusal.value.message) <= 300


@pytest.mark.parametrize(
    "message",
    [
        Start(workflow="w", deadline=0),
        Start(workflow="w", deadline=float("inf")),
        Start(workflow="w", at=datetime(2030, 1, 1)),
        Start(workflow="w", cause=("a",) * 101),
        Start(workflow="\ud800"),
        Signal(run_id="", name="n"),
        RowMessage(worksheet="s"),
        RowMessage(worksheet="s", row_id="1", event="created", row=Raw(b"[]")),
    ],
)
def test_what_a_worker_would_refuse_is_not_sent(message):
    with pytest.raises(BadInput):
        encode_message(message)


def test_one_bad_row_does_not_cost_the_others():
    good, bad = decode_rows(b'{"worksheet": "s", "rows": [{"row_id": "1", "event": "created"}, {"row_id": 2}]}').rows
    assert messages.decode_row(good).row_id == "1"
    with pytest.raises(BadInput, match="row_id"):
        messages.decode_row(bad)


def test_a_derived_id_follows_the_record_and_survives_forwarding():
    derived = messages.message_id(record())
    assert derived == messages.message_id(record()) != messages.message_id(record(offset=6))
    assert messages.message_id(record(offset=9, headers={records.MESSAGE_ID: derived.encode()})) == derived


def test_the_attempt_header_is_a_whole_number_from_one():
    assert messages.delivery_attempt(record()) == 1
    assert messages.delivery_attempt(record(headers={records.ATTEMPT: b" 64 "})) == 64
    for garbled in (b"", b"0", b"-1", b"1.5", b"\x00\x00\x00\x02", b"9" * 5000, "٣".encode()):
        with pytest.raises(BadInput, match=records.ATTEMPT):
            messages.delivery_attempt(record(headers={records.ATTEMPT: garbled}))


@given(st.binary())
def test_any_bytes_give_a_message_or_bad_input(data):
    check_message(data)


@given(st.sampled_from(VALID), st.data())
def test_a_damaged_message_gives_a_message_or_bad_input(valid, data):
    check_message(json.dumps({**valid, data.draw(st.sampled_from(sorted(valid))): data.draw(VALUES)}).encode())
    text = json.dumps(valid).encode()
    at = data.draw(st.integers(0, len(text)))
    check_message(text[:at] + data.draw(st.binary(max_size=3)) + text[at + data.draw(st.integers(0, 3)) :])


def survives(value):
    ours = encode_message(Start(workflow="w", input=Raw(payloads.encode(value, "the input"))))
    for data in (ours, start_with(json.dumps(value).encode())):
        assert repr(payloads.decode(decode_message(data).input)) == repr(value)


@given(VALUES)
def test_any_json_value_survives(value):
    survives(value)


@pytest.mark.parametrize(
    "value",
    [
        2**63,
        -(2**200),
        -0.0,
        "\x00",
        {"$ref": 1, "a.b": 2, "": 3},
        "🦆",
        ["NaN", '\\"Infinity'],
        "[" * 500,
        nested(100),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_an_awkward_value_survives(value):
    survives(value)


def test_models_and_dataclasses_are_stored_as_objects():
    class Line(pydantic.BaseModel):
        count: int

    @dataclass
    class Order:
        lines: list

    assert payloads.encode(Order([Line(count=2)]), "the result") == b'{"lines":[{"count":2}]}'


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "object is not JSON"),
        ([float("nan")], "NaN"),
        ({"a": float("-inf")}, "infinity"),
        ("\ud800", "cannot be stored"),
        (nested(101), "nesting limit"),
        (nested(400), "nesting limit"),
        ("x" * 900_000, "900 KB"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_value_that_cannot_be_stored_is_named(value, cause):
    with pytest.raises(BadInput, match=f"the result .*{cause}"):
        payloads.encode(value, "the result")


@pytest.mark.parametrize("number", [b"1e999", b"9" * 5000], ids=["float", "integer"])
def test_a_number_that_python_cannot_hold_is_bad_input(number):
    with pytest.raises(BadInput, match="out of range"):
        payloads.decode(decode_message(start_with(number)).input)
