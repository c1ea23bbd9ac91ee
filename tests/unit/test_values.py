"""What goes in comes out: equal, and of the same types."""

import base64
import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import itertools
import json
import typing
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import bson
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr
from typing_extensions import TypedDict

import headrace
from headrace.model.notices import warn_once
from headrace.model.payloads import types_of
from headrace.sdk.codec import UNHINTED, Codec, encode
from headrace.sdk.values import shapes
from headrace.testing import Kit


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


class UserId(str):
    pass


ZONES = st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(hours=5, minutes=30)), ZoneInfo("Europe/Oslo")])
YEARS = (dt.datetime(1850, 1, 1), dt.datetime(2200, 1, 1))
SCALARS = {
    int: st.integers(),
    float: st.floats(allow_nan=False, allow_infinity=False),
    bool: st.booleans(),
    str: st.text(max_size=4) | st.sampled_from(["red", "1", "2020-01-01"]),
    bytes: st.binary(max_size=4),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False),
    Fraction: st.fractions(),
    complex: st.complex_numbers(allow_nan=False, allow_infinity=False),
    uuid.UUID: st.uuids(),
    dt.datetime: st.datetimes(*YEARS, timezones=ZONES),
    dt.date: st.dates(),
    dt.time: st.times(),
    dt.timedelta: st.timedeltas(dt.timedelta(days=-9999), dt.timedelta(days=9999)),
    Path: st.sampled_from([Path("/a/b"), Path("c")]),
    ipaddress.IPv4Address: st.ip_addresses(v=4),
    Colour: st.sampled_from(Colour),
    Level: st.sampled_from(Level),
    UserId: st.text(max_size=3).map(UserId),
    SecretStr: st.text(max_size=4).map(SecretStr),
    bson.ObjectId: st.binary(min_size=12, max_size=12).map(bson.ObjectId),
    bson.Int64: st.integers(0, 2**62).map(bson.Int64),
    bson.Timestamp: st.builds(bson.Timestamp, st.integers(0, 9), st.integers(0, 9)),
    bson.Binary: st.builds(bson.Binary, st.binary(max_size=4), st.sampled_from([0, 128])),
}
KEYS = (int, str, uuid.UUID, dt.date, Colour, Level, Decimal)
NUMBERS = itertools.count()


def scalar(kind):
    return kind, SCALARS[kind]


def record(family, members):
    fields, name = {f"f{index}": hint for index, (hint, _) in enumerate(members)}, f"Made{next(NUMBERS)}"
    if family == "model":
        config = ConfigDict(arbitrary_types_allowed=True)
        kind = pydantic.create_model(name, __config__=config, **{each: (hint, ...) for each, hint in fields.items()})
    elif family == "dataclass":
        kind = dataclasses.make_dataclass(name, fields.items())
    else:
        kind = typing.NamedTuple(name, fields.items()) if family == "tuple" else TypedDict(name, fields)
    parts = st.fixed_dictionaries({each: values for each, (_, values) in zip(fields, members, strict=True)})
    return kind, parts.map(lambda given: kind(**given))


def struct(members):
    kind = msgspec.defstruct(f"Made{next(NUMBERS)}", [(f"f{n}", hint) for n, (hint, _) in enumerate(members)])
    return kind, st.builds(kind, *(values for _, values in members))


def composites(inner):
    several, key = st.lists(inner, min_size=1, max_size=3), st.sampled_from(KEYS).map(scalar)
    return st.one_of(
        inner.map(lambda a: (list[a[0]], st.lists(a[1], max_size=3))),
        inner.map(lambda a: (collections.deque[a[0]], st.lists(a[1], max_size=2).map(collections.deque))),
        key.map(lambda a: (frozenset[a[0]], st.frozensets(a[1], max_size=3))),
        st.tuples(key, inner).map(lambda p: (dict[p[0][0], p[1][0]], st.dictionaries(p[0][1], p[1][1], max_size=3))),
        several.map(lambda parts: (tuple[*(h for h, _ in parts)], st.tuples(*(v for _, v in parts)))),
        several.filter(lambda parts: all(hint is not Any for hint, _ in parts)).map(
            lambda parts: (typing.Union[*(h for h, _ in parts), None], st.one_of(st.none(), *(v for _, v in parts)))
        ),
        st.builds(record, st.sampled_from(["model", "dataclass", "tuple", "dict"]), several),
    )


LEAVES = st.sampled_from(list(SCALARS)).map(scalar)
ANYTHING = st.sampled_from([each for each in SCALARS if each not in (Colour, Level, UserId)]).map(
    lambda k: (Any, SCALARS[k])
)
HINTS = st.recursive(LEAVES | ANYTHING | st.lists(LEAVES, min_size=1, max_size=3).map(struct), composites, max_leaves=5)


def outline(value):
    """The types throughout a value, with its secrets in the open. It shares no code with the product's comparison."""
    if isinstance(value, SecretStr):
        inner = value.get_secret_value()
    elif isinstance(value, dict):
        inner = sorted(((outline(key), outline(item)) for key, item in value.items()), key=lambda pair: repr(pair[0]))
    elif isinstance(value, frozenset | set):
        inner = sorted(map(str, map(outline, value)))
    elif isinstance(value, list | tuple | collections.deque):
        inner = list(map(outline, value))
    elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        inner = outline(vars(value))
    elif isinstance(value, msgspec.Struct):
        inner = outline(msgspec.structs.asdict(value))
    else:
        inner = (value.isoformat(), getattr(value.tzinfo, "key", None)) if isinstance(value, dt.datetime) else value
    return type(value), inner


def back(hint, value):
    codec = Codec(hint, "the value")
    data = codec.store(value)
    return codec.decode(data, types_of(data))


@pytest.fixture
def warned(caplog):
    warn_once.cache_clear()
    return lambda: [each.getMessage() for each in caplog.records if each.name == "headrace"]


@pytest.mark.parametrize("examples", [400, pytest.param(8000, marks=pytest.mark.slow)])
def test_a_value_of_any_type_comes_back_whether_or_not_its_sender_knows_the_hint(examples):
    @settings(max_examples=examples, deadline=None)
    @given(st.data())
    def check(data):
        hint, values = data.draw(HINTS)
        value, codec = data.draw(values), Codec(hint, "the value")
        for stored in (codec.store(value), encode(value, "the value")):
            assert outline(codec.decode(stored, types_of(stored))) == outline(value)

    check()


@dataclasses.dataclass
class Approved:
    by: str


@dataclasses.dataclass
class Declined:
    by: str


class Item(msgspec.Struct):
    sku: str


class Login(BaseModel):
    user: str
    token: Annotated[SecretStr, Field(min_length=12)]


class Priced(BaseModel, extra="forbid"):
    cents: int

    @pydantic.computed_field
    def euros(self) -> float:
        return self.cents / 100


class Doubled(BaseModel):
    n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]


class Renamed(BaseModel):
    user_id: int = Field(validation_alias="in", serialization_alias="out")
    image: bytes = b""
    ratio: float | None = None
    coded: pydantic.Base64Bytes = b""


class Pet(BaseModel):
    name: str


class Dog(Pet):
    tricks: int


class Home(BaseModel):
    pet: Pet


class Sealed(BaseModel):
    card: str

    @pydantic.field_serializer("card")
    def seal(self, card):
        return f"{uuid.uuid4().hex}:{card[::-1]}"

    @pydantic.field_validator("card")
    @classmethod
    def unseal(cls, card):
        return card.partition(":")[2][::-1] or card


class Parsed(BaseModel):
    numbers: pydantic.Json[list[int]]
    tags: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]


class Exacting(BaseModel, strict=True):
    at: dt.datetime


class Mixed(msgspec.Struct, rename="camel", tag=True):
    my_model: Exacting
    key: pydantic.SecretBytes


LOGIN = Login(user="amy", token="correct horse")
DOCUMENT = {
    "_id": bson.ObjectId(),
    "at": dt.datetime(2030, 1, 1),
    "more": [
        bson.Decimal128("1.10"),
        bson.Regex("a+", 2),
        bson.MinKey(),
        bson.Code("f()"),
        bson.DBRef("c", 1),
        b"\x89",
    ],
}


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Approved | Declined, Declined("amy")),
        (list[Item], [Item("a")]),
        (bytes, b"\x89PNG"),
        (bytearray, bytearray(b"\x89")),
        (Priced, Priced(cents=5)),
        (Doubled, Doubled(n=2)),
        (Renamed, Renamed(**{"in": 1}, image=b"\xff", ratio=float("inf"), coded=base64.b64encode(b"\xfe"))),
        (Pet, Dog(name="rex", tricks=2)),
        (Home, Home(pet=Dog(name="rex", tricks=2))),
        (Sealed, Sealed(card="4242")),
        (pydantic.RootModel[list[SecretStr]], pydantic.RootModel[list[SecretStr]]([SecretStr("a")])),
        (pydantic.HttpUrl | str, pydantic.HttpUrl("https://shop.example/")),
        (dict[tuple[int, int], str], {(1, 2): "a"}),
        (collections.Counter[str], collections.Counter("aab")),
        (tuple[int, ...] | list[int], [1]),
        (Parsed, Parsed(numbers="[1]", tags="a,b")),
        (Mixed, Mixed(Exacting(at=dt.datetime(2030, 1, 1)), pydantic.SecretBytes(b"\xff"))),
        (dict, DOCUMENT),
        (UNHINTED, DOCUMENT),
    ],
    ids=lambda each: type(each).__name__,
)
def test_it_comes_back(hint, value, warned):
    assert outline(back(hint, value)) == outline(value)
    assert [each for each in warned() if "is a secret" not in each] == []


def test_a_model_still_knows_which_fields_were_set():
    class Patch(BaseModel):
        name: str | None = None
        age: int | None = None

    assert back(Patch, Patch(age=None)).model_dump(exclude_unset=True) == {"age": None}


def test_the_json_is_what_it_would_be_with_no_types_and_most_values_need_none():
    assert json.loads(Codec(Login, "it").store(LOGIN)) == {"user": "amy", "token": "**********"}
    for hint, value in [(Pet, Pet(name="rex")), (list[Decimal], [Decimal(1)]), (Any, {"a": [1]})]:
        assert types_of(Codec(hint, "it").store(value)) == ""


def test_what_a_class_hides_is_not_stored_and_is_named_once(warned):
    class Account(BaseModel):
        cache: str = Field("", exclude=True)
        sealed: Sealed

    for _ in range(2):
        data = Codec(Account, "the account").store(Account(cache="hidden", sealed=Sealed(card="4242x")))
    assert not any(each in str(shapes.unpack(types_of(data))) + data.decode() for each in ("hidden", "4242x"))
    (warning,) = warned()
    assert "the field cache of the account is excluded" in warning


def test_what_cannot_come_back_is_named(warned):
    class Opaque:
        pass

    class Box(BaseModel):
        anything: Any

    assert back(Box, Box(anything=Approved("amy"))).anything == {"by": "amy"}
    assert back(UNHINTED, (dt.date(2030, 1, 1), Approved("amy"))) == ["2030-01-01", {"by": "amy"}]
    Codec(list[Opaque], "the list").for_storing()
    expected = ["the field anything of the value does not come back", "has a date that", "because Opaque has no JSON"]
    assert [part in warning for part, warning in zip(expected, warned(), strict=True)] == [True] * 3


def test_other_producers_json_is_checked_and_keeps_its_digits():
    assert Codec(dict[str, Decimal], "it").decode(b'{"a":1234567890.123456789}') == {
        "a": Decimal("1234567890.123456789")
    }
    assert Codec(Item | None, "it").decode(b'{"sku":"a"}') == Item("a")
    assert Codec(bson.ObjectId, "it").decode(b'"%s"' % (b"a" * 24)) == bson.ObjectId("a" * 24)
    with pytest.raises(headrace.BadInput, match="INVALID_INPUT"):
        Codec(Item | None, "it").decode(b'"not an item"')


@pytest.mark.parametrize(
    "shape",
    [["scalar", ["os", "system"]], ["record", ["subprocess", "Popen"], [["args", None, 0]], []], ["items", 1], [], "x"],
)
def test_a_shape_names_no_class_outside_the_hint_and_cannot_spoil_the_json(shape):
    for types in (shapes.pack(shape), "not a shape"):
        assert Codec(Any, "it").decode(b'"true"', types) == "true"


def test_a_shape_does_not_get_a_value_past_validation():
    data = encode(Login.model_construct(user="amy", token=SecretStr("short")), "it")
    with pytest.raises(headrace.BadInput, match="token"):
        Codec(Login, "it").decode(data, types_of(data))


def test_a_long_list_has_short_types():
    rows = [{"at": dt.date(2030, 1, 1), "n": n} for n in range(20_000)]
    assert len(types_of(Codec(list[dict], "it").store(rows))) < 10_000 and back(list[dict], rows) == rows


def test_a_secret_reaches_every_place_that_a_value_can_go(warned):
    app = headrace.App()

    @app.step
    def echo(login: Login) -> Login:
        return login

    @app.workflow
    async def inner(ctx, login: Login) -> Login:
        return await ctx.step(echo, login)

    @app.workflow
    async def outer(ctx, given: tuple[int, Login]) -> list[Login]:
        if given[0]:
            ctx.continue_as_new((0, given[1]))
        await ctx.signal(ctx.run_id, "again", await ctx.child(inner, given[1]), delay=5)
        return [await ctx.wait_for_signal(name, type=Login) for name in ("again", "outside")]

    @app.entity
    class Vault(headrace.Entity):
        login: Login
        total: Decimal = Decimal(0)

        @headrace.update
        async def swap(self, ctx, login: Login) -> Login:
            old, self.login, self.total = self.login, login, Decimal("1.50")
            return old

        @headrace.query
        def peek(self) -> Login:
            return self.login

        @headrace.query
        def sum(self) -> Decimal:
            return self.total

        @headrace.signal
        async def close(self, ctx):
            ctx.finish(self.login)

    other = Login(user="bo", token="battery staple")
    with Kit(app) as kit:
        run = kit.client.start(outer, (1, LOGIN), signal=("outside", other))
        assert run.result() == [LOGIN, other]
        assert kit.client.run(run.id).result()[0] == {"user": "amy", "token": "**********"}
        vault = kit.client.start(Vault, {"login": LOGIN})
        assert (vault.update("swap", other), vault.query("peek")) == (LOGIN, other)
        typed = kit.client.run(vault.id, workflow=Vault)
        assert typed.state() == {"login": other, "total": Decimal("1.50")}
        assert (vault.query("sum"), vault.query(Vault.sum), typed.query("sum")) == ("1.50", *[Decimal("1.50")] * 2)
        vault.signal("close")
        assert vault.result() == other
    assert "the field token of the result of step echo is a secret" in "".join(warned())


def test_a_serializer_that_never_writes_the_same_twice_passes_the_kits_replays():
    app = headrace.App()

    @app.workflow
    async def keep(ctx, card: Sealed) -> Sealed:
        await ctx.sleep(1)
        return card

    with Kit(app) as kit:
        assert kit.client.start(keep, Sealed(card="4242")).result() == Sealed(card="4242")


def test_a_secret_comes_back_beside_bytes_that_are_not_text():
    codec = Codec(tuple[Any, Any], "the value")
    stored = codec.store((b"\x80", SecretStr("hidden")))
    assert b"hidden" not in stored
    assert codec.decode(stored, types_of(stored)) == (b"\x80", SecretStr("hidden"))
