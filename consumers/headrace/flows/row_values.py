"""Flows' values as BSON's and back, and the stored values that a text can stand for."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal, DecimalException
from typing import Any
from uuid import UUID

from bson import Binary, DBRef, Decimal128, Int64, ObjectId
from bson.binary import UUID_SUBTYPE
from bson.decimal128 import create_decimal128_context

from headrace.flows.values import as_moment, kind_of
from headrace.model.bson_json import plain
from headrace.sdk.values.hints import is_bson

_AS_THEY_ARE = frozenset((type(None), bool, str, bytes))
_OBJECT_ID = re.compile(r"[0-9a-f]{24}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d\d:\d\d)")
_MONEY = create_decimal128_context()
# MongoDB stores 100 levels, and a row event has levels around its rows.
_MOST_DEPTH = 60


def to_bson(value: Any, depth: int = 0) -> Any:
    """Raises ValueError."""
    kind = type(value)
    if kind in _AS_THEY_ARE or kind is float or is_bson(kind):
        return value
    if kind is int:
        return value if _fits(value) else to_bson(Decimal(value))
    if kind in (dict, list) and depth >= _MOST_DEPTH:
        raise ValueError(f"a row's value may be nested {_MOST_DEPTH} levels deep")
    if kind is dict:
        if any("\0" in key for key in value):
            raise ValueError("a field's name cannot hold a null character")
        return {key: to_bson(item, depth + 1) for key, item in value.items()}
    if kind is list:
        return [to_bson(item, depth + 1) for item in value]
    if kind is Decimal:
        try:
            return Decimal128(value)
        except DecimalException:
            raise ValueError("a row's number may have 34 digits") from None
    if isinstance(value, date):
        moment = as_moment(value)
        return moment.replace(tzinfo=None, microsecond=moment.microsecond // 1000 * 1000)
    if kind is UUID:
        return Binary.from_uuid(value)
    raise ValueError(f"a row cannot hold {kind_of(value).replace('timedelta', 'duration')}")


def from_bson(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {name: from_bson(item) for name, item in value.items()}
    if kind is list:
        return list(map(from_bson, value))
    if kind is datetime:
        return value.replace(tzinfo=UTC)
    if kind is Decimal128:
        return value.to_decimal()
    if kind is Binary and value.subtype == UUID_SUBTYPE and len(value) == 16:
        return value.as_uuid()
    if kind is DBRef:
        return from_bson(dict(value.as_doc()))
    # JSON has no such number, so it is text, as in a row event.
    return plain(value) if kind is float and not math.isfinite(value) else value


def id_forms(text: str, *, numbers: bool = True) -> list[Any]:
    """The text, and the id that a row event would write just so. No two texts have a form in common."""
    if _OBJECT_ID.fullmatch(text):
        return [text, ObjectId(text)]
    if _UUID.fullmatch(text):
        return [text, Binary.from_uuid(UUID(text))]
    return [text, int(text)] if numbers and _WHOLE.fullmatch(text) and _fits(int(text)) else [text]


def forms_of(value: Any, field: str) -> list[Any]:
    """What a value equals in a filter. As in an expression, text stands for the id or the date that it spells."""
    if type(value) is not str:
        return [to_bson(value)]
    if _DATE.match(value):
        with suppress(ValueError, OverflowError):
            return [value, to_bson(as_moment(value))]
    return id_forms(value, numbers=field == "_id")


def added(stored: Any, amount: Any) -> Any:
    """The sum, in the wider of the two types. Nothing counts as 0. Raises ValueError."""
    numbers = 0 if stored is None else stored, to_bson(amount)
    kinds = set(map(type, numbers))
    for number, what in zip(numbers, ("the field holds", "it is given"), strict=True):
        if type(number) not in (int, Int64, float, Decimal128):
            raise ValueError(f"`add` needs numbers, and {what} {kind_of(from_bson(number))}")
    if Decimal128 in kinds:
        try:
            # A double counts as it is written, so 0.1 is ten cents.
            return Decimal128(
                _MONEY.add(*(Decimal(str(int(each) if type(each) is Int64 else each)) for each in numbers))
            )
        except DecimalException:
            raise ValueError("the sum does not fit a Decimal128") from None
    total = sum(numbers)
    if not (math.isfinite(total) if float in kinds else _fits(total)):
        raise ValueError("the sum is too large")
    return Int64(total) if Int64 in kinds and float not in kinds else total


def _fits(number: int) -> bool:
    return -(2**63) <= number < 2**63
