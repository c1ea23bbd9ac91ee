"""Values with no parts: those that need no hint, and exact forms for those that JSON blurs."""

import base64
import collections
import datetime as dt
import ipaddress
import re
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic

from headrace.sdk.values.hints import is_bson

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
_STANDARD = {
    (kind.__module__.partition(".")[0], kind.__qualname__): kind
    for kind in (
        *(int, float, bool, complex, bytes, bytearray, Decimal, Fraction, UUID, ZoneInfo, re.Pattern),
        *(dt.datetime, dt.date, dt.time, dt.timedelta, PosixPath, PurePosixPath, PureWindowsPath),
        *(
            getattr(ipaddress, f"IPv{version}{what}")
            for version in "46"
            for what in ("Address", "Network", "Interface")
        ),
        *(list, tuple, set, frozenset, dict, collections.deque, collections.OrderedDict, collections.Counter),
        *SECRETS,
    )
}


def standard_class(module: str, name: str) -> type | None:
    """A class that is given back whatever the hint says."""
    package = module.partition(".")[0]
    if package != "bson":
        return _STANDARD.get((package, name))
    import bson

    kind = getattr(bson, name, None)
    return kind if isinstance(kind, type) else None


def exact_form(value: Any) -> Any:
    """JSON that `from_exact_form` gives this value back from, or None if it has no such form."""
    kind = type(value)
    if isinstance(value, Enum):
        return value.name
    if is_bson(kind):
        import bson

        return base64.b64encode(bson.encode({"": value})).decode()
    form = _FORMS.get(kind)
    return None if form is None else form[0](value)


def from_exact_form(kind: Any, form: Any) -> Any:
    if issubclass(kind, Enum):
        return kind[form]
    if is_bson(kind):
        import bson

        options: Any = bson.CodecOptions(datetime_conversion=bson.DatetimeConversion.DATETIME_MS)
        value = bson.decode(base64.b64decode(form), options)[""]
        # Binary data of the usual subtype is decoded as bytes.
        return value if isinstance(value, kind) else kind(value)
    return _FORMS[kind][1](form)


def zone_of(value: Any) -> str | None:
    return getattr(value.tzinfo, "key", None) if isinstance(value, dt.datetime | dt.time) else None


def _time_form(value: dt.datetime | dt.time) -> list[Any]:
    return [value.isoformat(), zone_of(value), value.fold]


def _time(kind: Any, form: list[Any]) -> Any:
    value = kind.fromisoformat(form[0]).replace(fold=form[2])
    return value.replace(tzinfo=ZoneInfo(form[1])) if form[1] else value


_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),
    complex: (repr, complex),
    Decimal: (str, Decimal),
    dt.datetime: (_time_form, lambda form: _time(dt.datetime, form)),
    dt.time: (_time_form, lambda form: _time(dt.time, form)),
    dt.timedelta: (lambda value: [value.days, value.seconds, value.microseconds], lambda form: dt.timedelta(*form)),
    re.Pattern: (lambda value: [value.pattern, value.flags], lambda form: re.compile(*form)),
}
