"""Type hints turned into validation and conversion, so that a value comes back as it was given."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pydantic

from headrace.model import large_values, payloads
from headrace.model.errors import BadInput, Code
from headrace.model.notices import warn_once
from headrace.sdk.values import shapes
from headrace.sdk.values.compare import difference
from headrace.sdk.values.hints import Hint, unchanged
from headrace.sdk.values.rebuild import Rebuilder
from headrace.sdk.values.shapes import Place, Shape, is_plain

# In place of a hint that was not written. Unlike `Any`, it gives plain JSON for whatever JSON can stand for.
UNHINTED: Any = inspect.Parameter.empty
_ADD_A_HINT = "give it a type hint that names its class"


class Codec:
    """Writes and reads values of one type. `what` names them in errors and warnings."""

    def __init__(self, hint: Any, what: str, code: Code = Code.INVALID_INPUT, *, classes_of: Any = None) -> None:
        self._what = what
        self._code = code
        self._is_hinted = hint is not UNHINTED
        self.hint = Hint(hint if self._is_hinted else Any)
        self._classes = self.hint if classes_of is None else Hint(classes_of)
        self._has_choices = self.hint.has_choices
        self._from_json = self.hint.from_json
        # For a step's argument, which is never stored and so may be of any class.
        self.validate = self.hint.validate if self.hint.is_native else self._converted_if_possible

    def for_storing(self) -> "Codec":
        if unchecked := self.hint.unchecked:
            warn_once(
                f"The type hint of {self._what} cannot be checked, because {unchecked[0]} has no JSON form: that part "
                "comes back as plain JSON. Make it a dataclass, a Pydantic model or a msgspec Struct"
            )
        return self

    def decode(self, data: bytes | msgspec.Raw, types: str = "") -> Any:
        if types:
            if types.startswith(large_values.MARK):
                raise large_values.missing(self._what)
            return self.read(data, shapes.unpack(types))
        try:
            return self._from_json(bytes(data))
        except Exception as error:
            raise self._invalid(error) from None

    def read(self, data: bytes | msgspec.Raw, shape: Shape) -> Any:
        """A shape that does not fit, such as one from before a change of the code, leaves the JSON to the hint."""
        if shape is not None:
            with suppress(Exception):
                rebuilder = Rebuilder(self._classes, as_json=not (self._is_hinted or shapes.is_beyond_json(shape)))
                value = self.hint.validate(rebuilder.value(payloads.decode(data), shape))
                if rebuilder.unknown and self.hint.is_any:
                    warn_once(f"{self._what} has a {rebuilder.unknown[0]} that comes back as plain JSON; {_ADD_A_HINT}")
                return value
        return self.decode(data)

    def check(self, value: Any) -> Any:
        try:
            return self.validate(value)
        except Exception as error:
            raise self._invalid(error) from None

    def encode(self, value: Any) -> bytes:
        """JSON, which is `Typed` if it needs a shape. A value that does not fit the hint fails when it is read."""
        data = self._to_json(value)
        if not self._has_choices and is_plain(value):
            return data
        return typed(data, self.shape_of(value, data), self._what)

    def store(self, value: Any) -> bytes:
        """Encode a value, and check that it reads back as this type."""
        data = self.encode(value)
        self.decode(data, payloads.types_of(data))
        return data

    def write(self, value: Any) -> tuple[bytes, Shape]:
        """As `store`, for a part of a larger value."""
        data = self._to_json(value)
        shape = None if not self._has_choices and is_plain(value) else self.shape_of(value, data)
        self.read(data, shape)
        return data, shape

    def shape_of(self, value: Any, data: bytes) -> Shape:
        """None if the JSON is enough. It warns of whatever will not come back."""
        if isinstance(value, Iterator):
            return None
        if self.hint.is_any:
            return _every_type(value, data, self._what)
        try:
            expected = self.hint.validate(value)
        except Exception:
            return None
        if self._lost(expected, data, None, with_unset=True) is None:
            return None
        excluded: list[str] = []
        shape = shapes.describe(value, payloads.decode(data), Place(self._what, "", excluded))
        if (path := self._lost(expected, data, shape, with_unset=False)) is None:
            return shape
        if self._lost(expected, data, None, with_unset=False) is None:
            return None
        if path not in excluded:
            warn_once(
                f"{Place(self._what, path, excluded)} does not come back as it was given: its type hint does not "
                "name its class, or it is private, or its serializer and validator do not undo each other"
            )
        return shape

    def _lost(self, expected: Any, data: bytes, shape: Shape, *, with_unset: bool) -> str | None:
        try:
            return difference(
                expected, self.read(data, shape), with_unset=with_unset, quick=len(data) > payloads.MAX_BYTES
            )
        except Exception:
            return ""

    def _to_json(self, value: Any) -> bytes:
        try:
            return payloads.encode(value, self._what, large=True)
        except BadInput as error:
            if error.code != Code.INVALID_JSON:
                raise
            if "NaN" not in error.message and (data := self.hint.to_json(value)) is not None:
                payloads.check_limits(data, self._what, large=True)
                return data
            raise BadInput(self._code, error.message) from None

    def _converted_if_possible(self, value: Any) -> Any:
        with suppress(Exception):
            return (unchanged if self.hint.unchecked else self.hint.validate)(value)
        return value

    def _invalid(self, error: Exception) -> BadInput:
        if isinstance(error, MemoryError):
            remedy = "make it smaller or, if the run is in quarantine, raise `quarantine.memory_mb`"
            return BadInput(Code.LIMIT_EXCEEDED, f"{self._what} takes more memory than this process may have; {remedy}")
        cause = str(error)
        if isinstance(error, pydantic.ValidationError):
            cause = "; ".join(
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
                for fault in error.errors(include_input=False, include_url=False)[:5]
            )
        return BadInput(self._code, f"{self._what} is not valid: {cause}")


def encode(value: Any, what: str, codec: Codec | None = None) -> bytes:
    """Encode a value that is sent. With no `codec`, its reader's hint is not known, so all its types go along."""
    data = payloads.encode(value, what, large=True)
    if is_plain(value) and not (codec and codec.hint.has_choices):
        return data
    return typed(data, codec.shape_of(value, data) if codec else _every_type(value, data, what), what)


def plain_if_possible(value: Any, data: bytes, what: str, remedy: str) -> Any:
    """A value's plain JSON, for a caller that has not asked for types, unless that would lose some of it."""
    if is_plain(value) or shapes.is_beyond_json(_every_type(value, data, what), or_secret=True):
        return value
    warn_once(f"{what} is given as plain JSON; {remedy}")
    return payloads.decode(data)


def typed(data: bytes, shape: Shape, what: str) -> bytes:
    types = shapes.pack(shape)
    # A large value is stored apart, and its reference goes among its types.
    room = payloads.MAX_TYPES_BYTES - 100 if len(data) > payloads.MAX_BYTES else payloads.MAX_BYTES - 2000 - len(data)
    if types and len(types) > min(payloads.MAX_TYPES_BYTES, room):
        warn_once(f"{what} is too large for its types to be stored beside it, so it is read from its JSON alone")
        return data
    return payloads.with_types(data, types)


def _every_type(value: Any, data: bytes, what: str) -> Shape:
    return shapes.describe(value, payloads.decode(data), Place(what, "", []))
