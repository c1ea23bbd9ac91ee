"""Users' values as opaque JSON, and the limits on them."""

import base64
import dataclasses
import re
from collections import deque
from collections.abc import Mapping
from itertools import accumulate
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pydantic_core

from headrace.model.errors import BadInput, Code

MAX_BYTES = 900_000
# For the values that may be stored apart; see `large_values.py`.
MAX_LARGE_BYTES = 32_000_000
# Values up to this size are held without counting; larger ones are read only once there is room for them.
SMALL_BYTES = 4096
MAX_TYPES_BYTES = 64_000
MAX_NESTING = 100
MAX_NAME_BYTES = 256
NULL = b"null"

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
# As signed bytes, 1 and -1.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_decode = msgspec.json.Decoder().decode


class Typed(bytes):
    """JSON, with what `sdk/values` stores beside it so that Python gets the same types back."""

    types: str


def with_types(data: bytes | msgspec.Raw, types: str) -> bytes:
    if not types:
        return bytes(data)
    typed = Typed(data)
    typed.types = types
    return typed


def types_of(data: bytes) -> str:
    return data.types if type(data) is Typed else ""


def _plain(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=lambda part: _decode(_to_json(part)))
    if type(value).__module__.startswith("bson."):
        from headrace.model.bson_json import plain

        return plain(value)
    if isinstance(value, ZoneInfo):
        return value.key
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _to_json(value: object) -> bytes:
    try:
        return pydantic_core.to_json(value, fallback=_plain)
    except pydantic_core.PydanticSerializationError as error:
        if "utf-8" not in str(error) or isinstance(value, str):
            raise
    return pydantic_core.to_json(_without_binary(value), fallback=_plain)


def _without_binary(value: Any) -> Any:
    """The same for JSON, but with bytes that are not text in base64."""
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {
            _without_binary(key) if type(key) is bytes else key: _without_binary(each) for key, each in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(map(_without_binary, value))
    # Secrets and URLs have a serializer too, but no fields.
    if hasattr(type(value), "__pydantic_fields__"):
        return _fields_without_binary(value, type(value).__pydantic_serializer__)
    if dataclasses.is_dataclass(value):
        return {each.name: _without_binary(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return value


def _fields_without_binary(model: Any, serializer: pydantic_core.SchemaSerializer) -> Any:
    """Field by field, so that the others still pass through their own serializers."""
    if getattr(model, "__pydantic_root_model__", False):
        return _without_binary(model.root)
    fields: dict[str, Any] = {}
    for name in serializer.to_python(model, by_alias=False):
        try:
            fields |= _decode(serializer.to_json(model, include={name}, by_alias=True, fallback=_plain))
        except pydantic_core.PydanticSerializationError:
            (key,) = serializer.to_python(model, include={name}, by_alias=True)
            fields[key] = _without_binary(getattr(model, name))
    return fields


def encode(value: object, what: str, *, large: bool = False) -> bytes:
    """JSON for a value, a Pydantic model or a dataclass. `what` names it in the error."""
    try:
        data = _to_json(value)
    except (pydantic_core.PydanticSerializationError, TypeError, ValueError) as error:
        if "depth exceeded" in str(error):
            raise _too_deep(what) from None
        raise BadInput(Code.INVALID_JSON, f"{what} cannot be stored as JSON: {error}") from None
    if len(data) > MAX_NESTING:
        check_limits(data, what, large=large)
    # `in` is several times slower than `find` on short bytes.
    if (data.find(b"NaN") >= 0 or data.find(b"Infinity") >= 0) and re.search(rb"NaN|Infinity", _STRING.sub(b"", data)):
        raise BadInput(Code.INVALID_JSON, f"{what} cannot be stored as JSON: it holds NaN or an infinity")
    return data


def decode(data: bytes | msgspec.Raw) -> Any:
    """Decode JSON. Valid JSON raises BadInput too, if it holds a number such as 1e999 that Python cannot."""
    try:
        return _decode(data)
    except msgspec.DecodeError as error:
        raise BadInput(Code.INVALID_JSON, f"the value cannot be read: {error}") from None


def check_limits(data: bytes, what: str, *, envelope: int = 0, large: bool = False) -> None:
    """Raise BadInput if JSON is too large or too deep. `envelope` is how many levels wrap the users' values."""
    if len(data) > (MAX_LARGE_BYTES if large else MAX_BYTES):
        limit = "32 MB" if large else "900 KB"
        raise BadInput(Code.LIMIT_EXCEEDED, f"{what} is {len(data):,} bytes; the size limit is {limit}")
    allowed = MAX_NESTING + envelope
    if data.count(b"[") + data.count(b"{") <= allowed:
        return
    # Most strings hold no bracket, and dropping their pairs of quotes is far quicker than matching them.
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    changes = memoryview(_STRING.sub(b"", structure).translate(_DEPTH_CHANGES)).cast("b")
    if max(accumulate(changes), default=0) > allowed:
        raise _too_deep(what)


def _too_deep(what: str) -> BadInput:
    return BadInput(Code.LIMIT_EXCEEDED, f"{what} is nested too deeply; the nesting limit is {MAX_NESTING}")


def check_name(name: object, what: str) -> str:
    """Return an id or name if it is valid, which is any text of 1 to 256 bytes. Otherwise raise BadInput."""
    if not isinstance(name, str) or not name:
        raise BadInput(Code.INVALID_MESSAGE, f"{what} must be text that is not empty")
    try:
        size = len(name) if name.isascii() else len(name.encode())
    except UnicodeEncodeError:
        raise BadInput(Code.INVALID_MESSAGE, f"{what} is not valid Unicode") from None
    if size > MAX_NAME_BYTES:
        raise BadInput(Code.LIMIT_EXCEEDED, f"{what} is {size:,} bytes; the limit is {MAX_NAME_BYTES} bytes")
    return name
