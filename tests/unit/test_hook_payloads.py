"""What a server with no app code makes of a body, and whether the workflow's own type agrees."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Literal
from uuid import UUID

import msgspec
import pydantic
import pytest

import headrace
from headrace.client.hook_payloads import payload_of
from headrace.sdk.codec import UNHINTED, Codec
from headrace.sdk.values.schemas import json_schema_of

FORM, JSON = "application/x-www-form-urlencoded", "application/json"
MULTIPART = "multipart/form-data; boundary=B"


class Stars(IntEnum):
    ONE = 1
    TWO = 2


class Size(Enum):
    SMALL = "small"


@dataclass
class Needed:
    agreed: bool
    picks: list[int]
    age: int | None


@dataclass
class Optional:
    text: str = "default"
    count: int = 5
    ratio: float = 0
    agreed: bool = False
    price: Decimal | None = None
    when: datetime | None = None
    id: UUID | None = None
    stars: Stars | None = None
    size: Size = Size.SMALL
    pair: tuple[str, int] = ("", 0)
    flags: set[bool] = field(default_factory=set)
    inner: Needed | None = None


class Strict(pydantic.BaseModel, extra="forbid"):
    code: Annotated[str, pydantic.Field(pattern=r"^\p{Lu}+$", alias="Code")] = "A"
    count: Annotated[int, pydantic.Field(gt=0)] = 1
    words: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split())] = []
    link: pydantic.HttpUrl | None = None


class Packed(msgspec.Struct):
    count: int
    agreed: bool = False


class Yes(pydantic.BaseModel):
    kind: Literal["yes"]
    value: int


class No(pydantic.BaseModel):
    kind: Literal["no"]
    value: str


def read(hint, body, kind):
    codec = Codec(hint, "it")
    return codec, payload_of(body.encode(errors="surrogateescape"), kind, json_schema_of(codec.hint))


def part(name, value, more=""):
    return f'--B\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n{value}\r\n'


@pytest.mark.parametrize(
    ("hint", "body", "kind", "value"),
    [
        (Needed, "", FORM, Needed(False, [], None)),
        (Needed, "agreed=on&picks[]=1&picks[]=2&age=", FORM, Needed(True, [1, 2], None)),
        (Needed, "agreed=false&agreed=True&picks=7&age=+042", FORM, Needed(True, [7], 42)),
        (Optional, "text=&count=&when=&price=&size=&stars=&submit=Send", FORM, Optional(text="")),
        (
            Optional,
            "text=123&ratio=1e3&price=0.10&stars=2",
            FORM,
            Optional("123", ratio=1000, price=Decimal("0.10"), stars=Stars.TWO),
        ),
        (
            Optional,
            "when=2027-01-02T03:04&pair=1&pair=2&flags=no",
            FORM,
            Optional(when=datetime(2027, 1, 2, 3, 4), pair=("1", 2), flags={False}),
        ),
        (Optional, 'inner={"agreed":true,"picks":[],"age":1}', FORM, Optional(inner=Needed(True, [], 1))),
        (
            Optional,
            part("count", 3) + part("text", "é\r\n") + part("f", "\udcff", '; filename="a"') + "--B--\r\n",
            MULTIPART,
            Optional("é\r\n", 3),
        ),
        (Optional, "", "", Optional()),
        (
            Optional,
            '\ufeff{"count": 1, "unknown": 2}',
            "application/cloudevents+json; charset=utf-8",
            Optional(count=1),
        ),
        (
            Strict,
            '{"Code": "É", "words": "a b", "link": "https://a.example/é"}',
            JSON,
            Strict(Code="É", words="a b", link="https://a.example/é"),
        ),
        (Packed, "count=2&agreed=1", FORM, Packed(2, True)),
        (list[Packed], '[{"count": 2}]', "", [Packed(2)]),
        (Yes | No, "kind=no&value=1", FORM, No(kind="no", value="1")),
        (Yes | No, "kind=yes&value=1", FORM, Yes(kind="yes", value=1)),
        (dict[str, int], "a=1", FORM, {"a": 1}),
        (UNHINTED, "a=1&b=&b=x", FORM, {"a": "1", "b": ["", "x"]}),
        (UNHINTED, "", JSON, None),
        (str, "123", "text/plain", "123"),
        (int, "123", FORM, 123),
    ],
)
def test_a_body_becomes_the_hooks_type(hint, body, kind, value):
    codec, payload = read(hint, body, kind)
    assert codec.decode(payload) == value


@pytest.mark.parametrize(
    ("hint", "body", "kind", "cause"),
    [
        (Needed, '{"agreed": true}', JSON, "picks.* is a required"),
        (Needed, "picks=1&picks=x", FORM, r"picks\.1: "),
        (Needed, "agreed=perhaps", FORM, "agreed: "),
        (Optional, "count=1.5", FORM, "count: "),
        (Optional, "ratio=nan", FORM, "ratio: "),
        (Optional, "ratio=1e999", FORM, "ratio: "),
        (Optional, "when=tomorrow", FORM, "when: "),
        (Optional, '{"id": "1"}', JSON, "id: "),
        (Optional, "price=cheap", FORM, "price: "),
        (Optional, "stars=3", FORM, "stars: "),
        (Optional, "text=%ff", FORM, "UTF-8"),
        (Optional, "a=1&" * 1001, FORM, "form cannot be read"),
        (Optional, part("count", 3), MULTIPART, "last boundary"),
        (Optional, "nonsense", MULTIPART, "form cannot be read"),
        (Optional, part("count", 3), "multipart/form-data", "no boundary"),
        (Optional, "<xml/>", "text/xml", '"object"'),
        (Strict, '{"count": 0}', JSON, "count: "),
        (Strict, '{"Code": "a"}', JSON, "Code: "),
        (Strict, '{"other": 0}', JSON, "other"),
        (Packed, '{"count": "2"}', JSON, "count: "),
        (list[Packed], "[{}]", JSON, "count"),
        (UNHINTED, '"\udcff"', JSON, "INVALID_JSON"),
        (UNHINTED, '"\\ud800"', JSON, "INVALID_JSON"),
        (UNHINTED, "1e999", JSON, "INVALID_JSON"),
        (UNHINTED, "[" * 5000, JSON, "nested too deeply"),
        (UNHINTED, "\x01" * 200_000, "text/plain", "900 KB"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_body_that_does_not_fit_is_refused_with_the_cause(hint, body, kind, cause):
    with pytest.raises(headrace.BadInput, match=cause):
        read(hint, body, kind)
