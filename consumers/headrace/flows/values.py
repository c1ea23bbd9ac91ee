"""The values that flows work with: JSON's, and dates, durations, decimals, bytes and BSON's own."""

import base64
import dataclasses
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pydantic

from headrace.model import payloads
from headrace.model.durations import parse_duration, to_seconds
from headrace.sdk.codec import Codec
from headrace.sdk.values.hints import is_bson

CODEC = Codec(Any, "a flow's value")
_SMALL = frozenset((type(None), bool, int, float))
_KEPT = frozenset((*_SMALL, str, bytes, datetime, date, timedelta, Decimal, UUID))


def as_value(value: Any) -> Any:
    """A copy that is made of flows' own types. Records become maps, and anything else its JSON."""
    kind = type(value)
    if kind in _KEPT or is_bson(kind):
        return value
    if isinstance(value, Mapping):
        return {key if type(key) is str else as_text(key): as_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_value, value))
    if isinstance(value, pydantic.BaseModel):
        return as_value(value.model_dump(by_alias=True))
    if dataclasses.is_dataclass(value):
        return {each.name: as_value(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return as_value(msgspec.to_builtins(value, builtin_types=(bytes, datetime, date, timedelta, Decimal, UUID)))
    return payloads.decode(payloads.encode(value, "a step's result"))


def size_of(value: Any) -> int:
    """About the bytes of its JSON. Raises BadInput if it has none, or is too deep."""
    if type(value) in _SMALL:
        return 8
    return len(value) + 2 if type(value) is str else len(payloads.encode(value, "the value", large=True))


def as_text(value: Any) -> str:
    """How a value is put into text. Null is nothing, and a list or a map is its JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Decimal):
        return format(value, "f") if value.is_finite() and abs(value.adjusted()) < 100 else str(value)
    if isinstance(value, datetime):
        value = as_moment(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    json = payloads.encode(value, "the value", large=True)
    return str(payloads.decode(json)) if json.startswith(b'"') else json.decode()


def as_moment(value: Any) -> datetime:
    """A date, or its ISO text, as a time in UTC. One with no zone is in UTC. Raises ValueError."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            raise ValueError("this is not a date or a time; write it like 2030-12-31 or 2030-12-31T09:00:00Z") from None
    if isinstance(value, datetime):
        return value.replace(tzinfo=UTC) if value.tzinfo is None else value.astimezone(UTC)
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC)
    raise ValueError(f"{kind_of(value)} is not a date or a time")


def as_seconds(value: Any) -> float:
    """A duration, as a number of seconds, a CEL duration or text such as `3d`. Raises ValueError."""
    if isinstance(value, str):
        return parse_duration(value[:50])
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | timedelta):
        raise ValueError(f"{kind_of(value)} is not a duration; write it like 30s, 5min, 2h or 3d")
    return to_seconds(float(value) if isinstance(value, Decimal) else value)


def kind_of(value: Any) -> str:
    """For errors, which must not quote values."""
    names = {type(None): "null", str: "text", bool: "a boolean", dict: "a map", int: "a number", float: "a number"}
    return names.get(type(value)) or f"a {type(value).__name__.lower()}"
