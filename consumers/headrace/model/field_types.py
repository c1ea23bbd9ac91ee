"""The types in a row that its JSON hides. A row event names them for flows, in a tree that follows its images."""

import base64
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal, Inexact, InvalidOperation
from typing import Any
from uuid import UUID

import msgspec
from bson import Binary, Decimal128, Int64, ObjectId
from bson.binary import UUID_SUBTYPE
from bson.decimal128 import create_decimal128_context
from bson.errors import InvalidId

from headrace.model.payloads import MAX_BYTES, NULL

_NAMES = {ObjectId: "object_id", UUID: "uuid", Int64: "long", bytes: "binary"}
_NAMES |= dict.fromkeys((datetime, date), "date") | dict.fromkeys((Decimal, Decimal128), "decimal")
_ENVELOPE_BYTES = 30_000
_DECIMAL128 = create_decimal128_context()
_DECIMAL128.traps.update(dict.fromkeys((InvalidOperation, Inexact), True))
_PLAIN = frozenset((str, int, float, bool, type(None)))


def _date(text: str) -> datetime:
    given = datetime.fromisoformat(text)
    return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)


_READERS: dict[tuple[str, type], Callable[[Any], Any]] = {
    ("date", str): _date,
    ("object_id", str): ObjectId,
    ("uuid", str): UUID,
    ("binary", str): lambda text: base64.b64decode(text, validate=True),
    ("long", int): lambda number: Int64(number) if -(2**63) <= number < 2**63 else number,
    **{("decimal", kind): lambda given: _DECIMAL128.create_decimal(str(given)) for kind in (str, int, float)},
}


def field_types(row: Any, before: Any, images_bytes: int) -> msgspec.Raw:
    return if_room(types_in(row, before), images_bytes)


def types_in(row: Any, before: Any) -> Any:
    return _types_in({"row": row, "before": before})


def if_room(types: Any, images_bytes: int) -> msgspec.Raw:
    """Null if they would not fit beside the images' JSON, since the event matters more than its types."""
    data = msgspec.json.encode(types)
    return msgspec.Raw(data if images_bytes + len(data) <= MAX_BYTES - _ENVELOPE_BYTES else NULL)


def _types_in(value: Any) -> Any:
    """A type's name, or a map by field or by index of those that have any, or None."""
    kind = type(value)
    if kind is dict or kind is list:
        parts = value.items() if kind is dict else enumerate(value)
        return {str(key): its for key, item in parts if type(item) not in _PLAIN and (its := _types_in(item))} or None
    if kind is Binary and value.subtype == UUID_SUBTYPE and len(value) == 16:
        return "uuid"
    return _NAMES.get(kind)


def with_field_types(value: Any, types: Any) -> Any:
    """Give decoded JSON its types, in place. A part that they do not fit, or that has them, stays as it is."""
    if type(types) is str:
        with suppress(KeyError, ValueError, ArithmeticError, InvalidId):
            return _READERS[types, type(value)](value)
    elif type(types) is dict and type(value) is dict:
        for name in types.keys() & value.keys():
            value[name] = with_field_types(value[name], types[name])
    elif type(types) is dict and type(value) is list:
        return [with_field_types(item, types.get(str(index))) for index, item in enumerate(value)]
    return value
