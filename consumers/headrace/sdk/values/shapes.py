"""Describing a value's types, in step with its JSON.

A shape is one of these, where a class is its module and name:

    None                                      not known: the hint reads the JSON
    0                                         the JSON is the value
    ["scalar", class]                         the class reads the JSON
    ["base64", class]                         bytes that are not text
    ["exact", class, form]                    a scalar that its JSON blurs
    ["secret", class, JSON, shape]            a value that its JSON masks
    ["own", JSON, shape]                      a value that the JSON leaves out
    ["items", class, shapes]
    ["mapping", class, key shapes, shapes]
    ["record", class, [[name, key, shape], ...], the names that were not set]

What a class's own serializer has changed or left out is never put in a shape, since it may have been hidden on purpose.
"""

import base64
import math
import zlib
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

import msgspec

from headrace.model import payloads
from headrace.model.errors import BadInput
from headrace.model.notices import warn_once
from headrace.sdk.values.compare import difference
from headrace.sdk.values.fields import WHOLE, values_of, writes_itself
from headrace.sdk.values.hints import hint_of, is_record
from headrace.sdk.values.scalars import SECRETS, exact_form

Shape = Any
PLAIN = 0
_SCALARS = frozenset((str, int, float, bool, type(None)))
_MASKS = ("**********", "")
_MOST_UNPACKED_BYTES = 32_000_000


class Place(NamedTuple):
    """Where in a value a part is, for warnings."""

    what: str
    path: str
    # The paths of the fields that were found to be excluded.
    excluded: list[str]

    def within(self, step: str) -> "Place":
        return Place(self.what, self.path + step, self.excluded)

    def __str__(self) -> str:
        return f"the field {self.path.removeprefix('.')} of {self.what}" if self.path else self.what


def is_plain(value: Any) -> bool:
    """Whether it is made of JSON's own types alone."""
    kind = type(value)
    if kind is dict:
        for key, item in value.items():
            if type(key) is not str or not (type(item) in _SCALARS or is_plain(item)):
                return False
        return True
    if kind is list:
        return _SCALARS.issuperset(map(type, value)) or all(map(is_plain, value))
    return kind in _SCALARS


def pack(shape: Shape) -> str:
    """Shapes repeat themselves, so even a long list's is short once it is compressed."""
    return "" if shape is None else base64.b64encode(zlib.compress(msgspec.json.encode(shape))).decode()


def unpack(types: str) -> Shape:
    """None for what cannot be read, which leaves the JSON to the hint."""
    with suppress(ValueError, zlib.error, msgspec.DecodeError, RecursionError):
        if types:
            return msgspec.json.decode(zlib.decompressobj().decompress(base64.b64decode(types), _MOST_UNPACKED_BYTES))
    return None


def is_beyond_json(shape: Shape, *, or_secret: bool = False) -> bool:
    """Whether the value has binary data, or a BSON type that is not text or a number."""
    match shape:
        case ["base64", [_, _]]:
            return True
        case ["secret", [_, _], _, _] if or_secret:
            return True
        case ["scalar" | "exact", [str(module), name], *_]:
            return module.startswith("bson.") and name not in ("Int64", "Code")
    return isinstance(shape, list) and any(is_beyond_json(each, or_secret=or_secret) for each in shape)


def of_object(shapes: Mapping[str, Shape]) -> Shape:
    """The shape of a JSON object whose values have these."""
    if all(each is None for each in shapes.values()):
        return None
    return ["record", ["", ""], [[name, name, shape] for name, shape in shapes.items()], []]


def by_key(shape: Shape, keys: list[str]) -> dict[str, Shape]:
    """The shapes of the values of a JSON object that has these keys."""
    match shape:
        case ["mapping", _, _, list(shapes)]:
            return dict(zip(keys, shapes, strict=False))
        case ["record", _, list(fields), _]:
            return {each[1]: each[2] for each in fields if isinstance(each, list) and len(each) == 3}
    return {}


def describe(value: Any, json: Any, place: Place) -> Shape:
    """The shape of a value whose JSON has been decoded to `json`."""
    kind = type(value)
    if kind in _SCALARS:
        if kind is type(json) and value == json:
            return PLAIN
        return ["exact", _name(kind), repr(value)] if kind is float and not math.isfinite(value) else None
    if isinstance(value, SECRETS):
        return _secret(value, json, place)
    if is_record(kind) and not writes_itself(kind):
        return _record(value, json, place)
    inner = place.within("[...]")
    if isinstance(value, Mapping) and type(json) is dict and len(value) == len(json):
        keys = [_key(key, text, place) for key, text in zip(value, json, strict=True)]
        items = [describe(a, b, inner) for a, b in zip(value.values(), json.values(), strict=True)]
        is_json = kind is dict and all(each == PLAIN for each in (*keys, *items))
        return PLAIN if is_json else ["mapping", _name(kind), keys, items]
    if isinstance(value, list | tuple | set | frozenset | deque) and type(json) is list and len(value) == len(json):
        items = [describe(a, b, inner) for a, b in zip(value, json, strict=True)]
        return PLAIN if kind is list and all(each == PLAIN for each in items) else ["items", _name(kind), items]
    return _scalar(value, json)


def _name(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _scalar(value: Any, json: Any) -> Shape:
    kind = type(value)
    with suppress(Exception):
        if difference(value, hint_of(kind).validate(json)) is None:
            return ["scalar", _name(kind)]
    if kind in (bytes, bytearray):
        return ["base64", _name(kind)] if json == base64.b64encode(value).decode() else None
    with suppress(Exception):
        usual = (
            payloads.decode(payloads.encode(value, "", large=True)),
            msgspec.to_builtins(value, enc_hook=lambda _: None),
        )
        if json in usual and (form := exact_form(value)) is not None:
            return ["exact", _name(kind), form]
    return None


def _key(key: Any, text: str, place: Place) -> Shape:
    if type(key) is str:
        return PLAIN
    return shape if (shape := _scalar(key, text)) and shape[0] == "scalar" else _own(key, place)


def _own(value: Any, place: Place) -> Shape:
    try:
        json = payloads.decode(payloads.encode(value, place.what, large=True))
    except BadInput:
        return None
    return ["own", json, describe(value, json, place)]


def _secret(value: Any, json: Any, place: Place) -> Shape:
    if json not in _MASKS or (own := _own(value.get_secret_value(), place)) is None:
        return None
    warn_once(
        f"{place} is a secret. It is masked wherever it is shown, but it is stored in MongoDB and may "
        "pass through Kafka; pass a reference to it instead, if that must not be"
    )
    return ["secret", _name(type(value)), *own[1:]]


def _record(record: Any, json: Any, place: Place) -> Shape:
    fields = []
    for field, value in values_of(record):
        key, where = field.key, place.within(f".{field.name}")
        if type(json) is dict and key not in json and field.name in json:
            key = field.name
        if key is WHOLE:
            fields.append([field.name, key, describe(value, json, place)])
        elif type(json) is not (list if isinstance(key, int) else dict):
            return None
        elif key < len(json) if isinstance(key, int) else key in json:
            fields.append([field.name, key, describe(value, cast(Any, json)[key], where)])
        elif field.excluded:
            place.excluded.append(where.path)
            warn_once(f"{where} is excluded from its JSON, so it is not stored and does not come back")
        elif field.may_be_cut and (own := _own(value, where)) is not None:
            fields.append([field.name, key, own])
    given = getattr(record, "model_fields_set", None)
    return ["record", _name(type(record)), fields, [] if given is None else [n for n, _, _ in fields if n not in given]]
