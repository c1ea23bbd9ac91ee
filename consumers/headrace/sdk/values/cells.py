"""Fitting a row of text, as a CSV file gives, to the fields of a class."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
import pydantic

Read = Callable[[bytes], Any]


class _Field(NamedTuple):
    hint: Any
    required: bool


def row_fitter(hint: Any, reader: Callable[[Any], Read]) -> Callable[[Any], Any] | None:
    """A function that mends plain JSON for a class with fields, or for a list of them as a batch has."""
    origin, args = typing.get_origin(hint), [each for each in typing.get_args(hint) if each is not type(None)]
    if origin is Annotated or (origin in (typing.Union, types.UnionType) and len(args) == 1):
        return row_fitter(args[0], reader)
    if origin in (list, Sequence) and args and (fit := row_fitter(args[0], reader)):
        return lambda rows: list(map(fit, rows)) if isinstance(rows, list) else rows
    if origin is None and inspect.isclass(hint):
        has_fields = issubclass(hint, pydantic.BaseModel | msgspec.Struct) or hasattr(hint, "__required_keys__")
        return _Fitter(hint, reader) if has_fields or dataclasses.is_dataclass(hint) else None
    return None


class _Fitter:
    def __init__(self, kind: type, reader: Callable[[Any], Read]) -> None:
        self._kind = kind
        self._reader = reader
        self._readers: dict[str, Read] = {}

    def __call__(self, row: Any) -> Any:
        if not isinstance(row, dict) or not all(isinstance(cell, str) for cell in row.values()):
            return row
        fitted = dict(row)
        for name, field in _fields(self._kind).items():
            if name not in row:
                continue
            if name not in self._readers:
                self._readers[name] = self._reader(field.hint)
            try:
                value = self._readers[name](msgspec.json.encode(row[name]))
            except Exception:
                if row[name].strip():
                    continue
                if field.required:
                    fitted[name] = None
                else:
                    del fitted[name]
            else:
                if issubclass(self._kind, msgspec.Struct):
                    fitted[name] = _for_struct(row[name], field.hint, value)
        return fitted


def _for_struct(cell: str, hint: Any, value: Any) -> Any:
    """msgspec makes no number of text, so a cell that it refuses gets the value that a dataclass would have."""
    with suppress(Exception):
        msgspec.convert(cell, hint)
        return cell
    with suppress(Exception):
        # NaN would turn into null.
        return msgspec.json.decode(data) if (data := msgspec.json.encode(value)) != b"null" else cell
    return cell


@lru_cache(maxsize=1024)
def _fields(kind: Any) -> dict[str, _Field]:
    """By the name that each has in JSON."""
    if issubclass(kind, msgspec.Struct):
        return {each.encode_name: _Field(each.type, each.required) for each in msgspec.structs.fields(kind)}
    if hasattr(kind, "__pydantic_fields__"):
        return {
            key: _Field(each.rebuild_annotation(), each.is_required())
            for name, each in kind.__pydantic_fields__.items()
            for key in (name, each.validation_alias)
            if isinstance(key, str)
        }
    if not dataclasses.is_dataclass(kind):
        return {
            name: _Field(hint, name in kind.__required_keys__) for name, hint in typing.get_type_hints(kind).items()
        }
    hints = typing.get_type_hints(kind, include_extras=True)
    return {
        each.name: _Field(hints[each.name], each.default is each.default_factory is dataclasses.MISSING)
        for each in dataclasses.fields(kind)
    }
