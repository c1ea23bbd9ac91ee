"""CSV as spreadsheets save it, and what hints make of its cells."""

import io
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import msgspec
import pydantic
import pytest

from headrace.model.errors import BadInput
from headrace.operations.bulk_start import BulkStart
from headrace.operations.csv_rows import CsvOptions, CsvRows
from headrace.sdk.codec import Codec

CLEAN = 'sku,note\n007,"a, b"\n010,\n'
ROWS = [{"sku": "007", "note": "a, b"}, {"sku": "010", "note": ""}]


def opened(text):
    return io.StringIO(text, newline=None)


def rows(text, **options):
    return [row for _, row in CsvRows(opened(text), CsvOptions(**options))]


def ids(text, **options):
    return [each.key for each in BulkStart("w", "w", "lane", csv=CsvOptions(), **options).records(opened(text))]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\n", "\r\r\n"),
        "sku;note\n007;a, b\n010;\n",
        "sku\tnote\n007\ta, b\n010\t\n",
        "sku|note\n007|a, b\n010|\n",
        "sep=;\nsku;note\n007;a, b\n010;\n",
        '"sku","note"\n"007","a, b"\n"010",""\n',
        'sku, note\n007, "a, b"\n010, \n',
        'sku , note \n007,"a, b"\n010,\n',
        '\n,,\nsku,note,,\n007,"a, b",,\n,,,\n \n010,,,\n\n',
        ',sku,note\n,007,"a, b"\n,010,\n',
        "Orders of March\n" + CLEAN,
        "Orders\n\n" + CLEAN,
        'Orders,\n"Made on 1 March, 2026",\n,\n' + CLEAN,
        "Orders, March\n\nsku;note\n007;a, b\n010;\n",
    ],
)
def test_a_table_gives_the_same_runs_however_it_was_saved(text):
    assert rows(text) == ROWS
    assert ids(text) == ids(CLEAN)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, []),
        ("a,b\n", {}, []),
        ('name\n007\n\n"Doe, J"\n', {}, [{"name": "007"}, {"name": "Doe, J"}]),
        ("name\nDoe, J\n", {"header_line": 1, "delimiter": "\t"}, [{"name": "Doe, J"}]),
        ('a,b\r\n"x\r\n\r\n""y""", z \r\n', {}, [{"a": 'x\n\n"y"', "b": " z "}]),
        ("a;b\n1,5;2,5\n", {}, [{"a": "1,5", "b": "2,5"}]),
        ("a,b\n1\n", {"pad_rows": True}, [{"a": "1", "b": ""}]),
        ('"Odd title,x\n\nname;2026\nx;1\n', {"header_line": 3}, [{"name": "x", "2026": "1"}]),
        pytest.param("a,b\n1," + "x" * 800_000, {}, [{"a": "1", "b": "x" * 800_000}], id="large"),
    ],
)
def test_other_layouts(text, options, expected):
    assert rows(text, **options) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3\n", "line 3: .*has 1.*--pad-rows"),
        ('a,b\n"1\n1",2\n3,4,5\n', "line 4: .*has 3.*--delimiter"),
        ("a, a\n1,2\n", "line 1: 2 columns are named 'a'"),
        ("a,,c\n1,2,3\n", "line 2: column 2 has a value but no name"),
        ("a,b\n1,2\na,b\n", "line 3: the header is repeated"),
        ('a,b\n1,"2\n3,4\n', "line 2: a quote is not closed"),
        ("a,b;c\n1,2;3\n", "line 1: .*--delimiter"),
        ("007,x\n010,y\n", "line 1: '007' looks like a value.*--header-line"),
        ("Made by,Ann\n\n" + CLEAN, "line 1: .*line 3.*--header-line"),
        ("Our codes\n\nsku\n007\n", "line 1: .*line 3.*--header-line"),
        ("name\nDoe, J\nRoe, K\n", "line 1: .*single column"),
        ('{"a":1,"b":2}\n', "--format jsonl"),
        pytest.param("a,b\n1," + "x" * 1_000_000, "line 2: .*900 KB", id="long line"),
        pytest.param('a,b\n1,"' + "xxxxxxxxx\n" * 100_000, "line 2: .*900 KB", id="many lines"),
        pytest.param("a,b\n1," + "é" * 500_000, "line 2: .*900 KB", id="many bytes"),
    ],
)
def test_a_doubt_or_fault_is_named(text, message):
    with pytest.raises(BadInput, match=message):
        ids(text)


def test_ids_come_from_a_column_or_from_the_rows_so_far():
    assert ids(CLEAN, id_field="sku") == [b"007", b"010"]
    longer = ids(CLEAN + "010,\n")
    assert (longer[:2], len(set(longer))) == (ids(CLEAN), 3)


@dataclass
class Plain:
    sku: str
    count: int
    weight: float
    price: Decimal
    paid: bool
    day: date
    spare: int | None
    note: str | None
    due: date | None = None
    boxes: int = 1


FIELDS = {"__annotations__": Plain.__annotations__, "__module__": __name__, "due": None, "boxes": 1}
KINDS = [Plain, type("Model", (pydantic.BaseModel,), dict(FIELDS)), type("Struct", (msgspec.Struct,), dict(FIELDS))]
PRICE = "12345678901234567.10"
CELLS = {"sku": "007", "count": "012", "weight": "1.5", "price": PRICE, "paid": "TRUE", "day": "2026-03-01"}
VALUES = {"sku": "007", "count": 12, "weight": 1.5, "price": Decimal(PRICE), "paid": True, "day": date(2026, 3, 1)}
EMPTY = CELLS | {"spare": "", "note": "", "due": "", "boxes": " "}


@pytest.mark.parametrize("kind", KINDS)
def test_hints_convert_cells(kind):
    full = CELLS | {"spare": "3", "note": "0", "due": "2026-03-02", "boxes": "2"}
    expected = [
        kind(**VALUES, spare=3, note="0", due=date(2026, 3, 2), boxes=2),
        kind(**VALUES, spare=None, note="", due=None, boxes=1),
    ]
    assert [Codec(kind, "the input").decode(json.dumps(row).encode()) for row in (full, EMPTY)] == expected
    assert Codec(list[kind], "the batch").decode(json.dumps([full, EMPTY]).encode()) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "cell"), [("count", ""), ("price", "12,50"), ("day", "01/03/2026"), ("paid", "x"), ("boxes", "many")]
)
def test_a_cell_that_does_not_fit_is_named(kind, name, cell):
    with pytest.raises(BadInput, match=name) as raised:
        Codec(kind, "the input").decode(json.dumps(EMPTY | {name: cell}).encode())
    assert "spare" not in raised.value.message
