"""BSON values as plain JSON. `docs/watcher.md` has the table."""

import base64
import math
from datetime import datetime
from typing import Any
from uuid import UUID

import msgspec
from bson import Binary, Code, DBRef, Decimal128, ObjectId, json_util
from bson.binary import UUID_SUBTYPE

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


def plain(value: Any) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is dict:
        return {name: item if type(item) in _AS_THEY_ARE else plain(item) for name, item in value.items()}
    if kind is list:
        return [plain(item) for item in value]
    if kind is float:
        return value if math.isfinite(value) else "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"
    if kind is ObjectId or kind is Decimal128:
        return str(value)
    if kind is datetime:
        return value.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"
    if kind is Binary and value.subtype == UUID_SUBTYPE and len(value) == 16:
        return str(UUID(bytes=bytes(value)))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, int):
        return int(value)
    if kind is DBRef:
        return plain(dict(value.as_doc()))
    if kind is Code:
        return str(value)
    return plain(json_util.default(value, json_util.RELAXED_JSON_OPTIONS))


def as_text(value: Any) -> str:
    """An id of any type: its JSON, without the quotes if that is a string."""
    converted = plain(value)
    return converted if isinstance(converted, str) else msgspec.json.encode(converted).decode()
