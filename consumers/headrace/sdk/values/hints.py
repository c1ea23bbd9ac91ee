"""What a type hint can do: check a value, read JSON, and say which classes a value of it may hold."""

import dataclasses
import inspect
import re
import types
import typing
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any, NewType, cast

import msgspec
import pydantic
import pydantic_core
from pydantic_core import core_schema

from headrace.model import payloads
from headrace.sdk.values.cells import row_fitter

_LONG_NUMBER = re.compile(rb"[:,\[\s]-?[\d.]{17}|^-?[\d.]{17}")
_NEVER = core_schema.literal_schema([object()])
_ARBITRARY = pydantic.ConfigDict(arbitrary_types_allowed=True)


def unchanged(value: Any) -> Any:
    return value


class _Literal(float):
    """A JSON number that still has all its digits, for a Decimal to be made from."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_with_digits = msgspec.json.Decoder(float_hook=lambda text: float(text) if len(text) < 17 else _Literal(text)).decode
# Numbers pass through these with all their digits.
_with_decimals = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_decimals = msgspec.json.Encoder(decimal_format="number").encode


class Hint:
    def __init__(self, hint: Any) -> None:
        self.hint = hint
        self.is_any = hint is Any or hint is object
        self.from_json: Callable[[bytes], Any] = payloads.decode
        self.validate: Callable[..., Any] = unchanged
        # Whether Pydantic knows all of it without help.
        self.is_native = True
        # The classes in it that have no JSON form.
        self.unchecked: list[str] = []
        self.adapter: pydantic.TypeAdapter[Any] | None = None
        self._classes: dict[str, list[type]] = {}
        if not self.is_any:
            self._build()
        # For the parts of a value: in a union, a member that fits as it is must not lose to one that could be mended.
        self.from_exact_json = self.from_json
        if fit := row_fitter(hint, lambda field: Hint(field).from_exact_json):
            self.from_json = partial(self._fitting_rows, fit)

    def _build(self) -> None:
        hint, validator = self.hint, None
        with suppress(Exception):
            self.adapter = pydantic.TypeAdapter(hint)
            validator = self.adapter.validator
        if validator is None:
            self.is_native = False
            try:
                with warnings.catch_warnings(action="ignore"):
                    # Only a type with no configuration of its own may be given one.
                    self.adapter = pydantic.TypeAdapter(cast(Any, NewType("Value", hint)), config=_ARBITRARY)
                validator = pydantic_core.SchemaValidator(self._completed(self.adapter.core_schema))
            except Exception:
                self.unchecked.append(getattr(hint, "__name__", str(hint)))
                return
        self.from_json, self.validate = validator.validate_json, validator.validate_python
        if inspect.isclass(hint) and issubclass(hint, msgspec.Struct):
            self.from_json = msgspec.json.Decoder(hint, dec_hook=_custom).decode
        elif any(part is Decimal for part in self._parts):
            self.from_json = partial(self._keeping_digits, self.from_json)

    def _fitting_rows(self, fit: Callable[[Any], Any], data: bytes) -> Any:
        """Rows of text that fail as they are get a second reading, with their empty cells and numbers fitted."""
        try:
            return self.from_exact_json(data)
        except ValueError:
            fitted = given = None
            with suppress(Exception):
                given = fitted = _with_decimals(data)
                fitted = fit(given)
            if fitted == given:
                raise
        return self.from_exact_json(_encode_decimals(fitted))

    def _keeping_digits(self, from_json: Callable[[bytes], Any], data: bytes) -> Any:
        """Pydantic reads a number as a float, even for a Decimal."""
        if _LONG_NUMBER.search(data):
            with suppress(Exception):
                return self.validate(_with_digits(data))
        return from_json(data)

    def _completed(self, schema: Any) -> Any:
        """A copy of a core schema that can read the classes which Pydantic could only test for."""
        if type(schema) in (list, tuple):
            return type(schema)(map(self._completed, schema))
        if type(schema) is not dict:
            return schema
        if schema.get("type") != "is-instance":
            return {key: part if key == "default" else self._completed(part) for key, part in schema.items()}
        if (kind := schema["cls"]) in (Iterator, typing.Iterator):
            return core_schema.any_schema()
        if (read := _reader(kind)) is None:
            self.unchecked.append(kind.__name__)
            return core_schema.any_schema()
        # In a union, a member that the value is already goes before one that it could be converted to.
        converting = core_schema.no_info_plain_validator_function(partial(_read_as, kind, read))
        return core_schema.lax_or_strict_schema(converting, core_schema.json_or_python_schema(_NEVER, schema))

    def to_json(self, value: Any) -> bytes | None:
        """JSON by the hint's own serializers, if that works."""
        with suppress(Exception):
            return self.adapter.dump_json(value, warnings="error") if self.adapter else None
        return None

    @cached_property
    def _parts(self) -> list[Any]:
        return list(_parts_of(self.hint, {}))

    @cached_property
    def has_choices(self) -> bool:
        """Whether one piece of JSON might be read as several types."""
        unions = (each for each in self._parts if typing.get_origin(each) in (typing.Union, types.UnionType))
        return any(sum(arg is not type(None) for arg in typing.get_args(each)) > 1 for each in unions)

    def find_class(self, module: str, name: str) -> type | None:
        """The class of that name among those that the hint mentions, and their subclasses. Nothing is imported."""
        if name not in self._classes:
            self._classes = {}
            for part in (*self._parts, *_parts_of(self.hint, {}, subclasses=True)):
                if inspect.isclass(part):
                    self._classes.setdefault(part.__qualname__, []).append(part)
        # A script's module is `__main__` in one process and has its name in another.
        return max(self._classes.get(name, ()), key=lambda kind: kind.__module__ == module, default=None)


hint_of: Callable[[Any], Hint] = lru_cache(maxsize=1024)(Hint)


def is_record(kind: type) -> bool:
    return issubclass(kind, pydantic.BaseModel | msgspec.Struct) or dataclasses.is_dataclass(kind)


def is_bson(kind: type) -> bool:
    return kind.__module__.startswith("bson.")


def _reader(kind: Any) -> Callable[[Any], Any] | None:
    if issubclass(kind, msgspec.Struct):
        return lambda value: hint_of(kind).from_exact_json(payloads.encode(value, kind.__name__, large=True))
    if kind is bytearray:
        return lambda value: bytearray(value.encode() if isinstance(value, str) else value)
    if is_bson(kind) and kind.__name__ in ("ObjectId", "Decimal128"):
        return lambda value: kind(_typed(value, str))
    base = next((each for each in (str, int, float) if issubclass(kind, each)), None)
    if base is not None:
        return lambda value: kind(hint_of(base).validate(value))
    return partial(_bson_value, kind) if is_bson(kind) else None


def _bson_value(kind: Any, value: Any) -> Any:
    """As near as its JSON gets. Its shape has the rest."""
    from bson import json_util

    if issubclass(kind, bytes):
        return kind(value.encode() if isinstance(value, str) else value)
    return kind(value) if issubclass(kind, dict) else _typed(json_util.object_hook(value), kind)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"it is not a {kind.__name__}")
    return value


def _read_as(kind: type, read: Callable[[Any], Any], value: Any) -> Any:
    try:
        return value if isinstance(value, kind) else read(value)
    except Exception as error:
        # Pydantic tries a union's next member only after a ValueError. Only msgspec's text quotes no value.
        raise ValueError(str(error) if isinstance(error, msgspec.MsgspecError) else f"not a {kind.__name__}") from None


def _custom(kind: Any, value: Any) -> Any:
    """Read a field of a Struct whose type msgspec does not know."""
    try:
        return hint_of(kind).from_exact_json(msgspec.json.encode(value))
    except pydantic.ValidationError as error:
        # Its own text quotes the value.
        raise ValueError(error.errors()[0]["msg"]) from None


def _parts_of(hint: Any, seen: dict[int, Any], *, subclasses: bool = False) -> Iterator[Any]:
    """A hint and all that it is made of, down to the fields of its classes."""
    if id(hint) in seen or hint is Any or hint is object:
        return
    seen[id(hint)] = hint
    yield hint
    origin = typing.get_origin(hint)
    inner: list[Any] = [origin, *typing.get_args(hint)] if origin else []
    if origin is typing.Literal:
        inner = [type(each) for each in inner[1:]]
    elif origin is None and inspect.isclass(hint):
        inner += _field_hints(hint)
        inner += reversed(type.__subclasses__(hint)) if subclasses and is_record(hint) else ()
    elif origin is None:
        inner += [getattr(hint, name, None) for name in ("__supertype__", "__value__", "__bound__")]
    for each in inner:
        yield from _parts_of(each, seen, subclasses=subclasses)


def _field_hints(kind: type) -> list[Any]:
    if issubclass(kind, pydantic.BaseModel):
        return [field.annotation for field in getattr(kind, "__pydantic_fields__", {}).values()]
    with suppress(Exception):
        if is_record(kind) or issubclass(kind, dict | tuple):
            return list(typing.get_type_hints(kind).values())
    return []
