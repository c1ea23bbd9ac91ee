"""Making a value again from its JSON and its shape. A shape may come from anywhere, so classes come from the hint."""

import base64
import dataclasses
from contextlib import suppress
from typing import Annotated, Any, Protocol

import msgspec
import pydantic

from headrace.sdk.values.fields import WHOLE
from headrace.sdk.values.hints import Hint, hint_of, is_record
from headrace.sdk.values.scalars import SECRETS, from_exact_form, standard_class
from headrace.sdk.values.shapes import PLAIN, Shape

_PARSERS: Any = (pydantic.Json, pydantic.BeforeValidator, pydantic.PlainValidator, pydantic.WrapValidator)


class Classes(Protocol):
    def find_class(self, module: str, name: str) -> type | None: ...


class Rebuilder:
    """It raises if the shape does not fit.

    With `as_json`, and within a class that the hint does not name, only what the JSON has lost is put back.
    """

    def __init__(self, classes: Classes, *, as_json: bool = False) -> None:
        self._classes = classes
        self._as_json = as_json
        self._guesses = 0
        # The classes that it could not give back.
        self.unknown: list[str] = []

    def value(self, json: Any, shape: Shape) -> Any:
        match shape:
            case ["own", own, inner]:
                return self.value(own, inner)
            case ["record", name, fields, unset]:
                return self._record(json, name, fields, unset)
            case ["items", name, shapes]:
                return self._container(name, [self.value(*each) for each in zip(json, shapes, strict=True)])
            case ["mapping", name, keys, shapes]:
                pairs = zip(json.items(), keys, shapes, strict=True)
                return self._container(name, {self._key(key, k): self.value(item, s) for (key, item), k, s in pairs})
            case ["base64", name]:
                return (bytearray if name[1] == "bytearray" else bytes)(base64.b64decode(json))
            case ["secret", name, own, inner]:
                kind = standard_class(*name) or self._classes.find_class(*name) or pydantic.Secret
                return kind(self.value(own, inner)) if issubclass(kind, SECRETS) else json
            case ["scalar", name] if found := self._class(name):
                return hint_of(found).validate(json)
            case ["exact", name, form] if found := self._class(name):
                return from_exact_form(found, form)
        self._guesses += shape != PLAIN
        return json

    def _class(self, name: list[str]) -> type | None:
        kind = None if self._as_json else standard_class(*name) or self._classes.find_class(*name)
        if kind is None and name[1] not in ("list", "dict"):
            self.unknown.append(name[1])
        return kind

    def _key(self, text: str, shape: Shape) -> Any:
        key = self.value(text, shape)
        return text if self._as_json or isinstance(key, list | dict) else key

    def _container(self, name: list[str], items: Any) -> Any:
        if (kind := self._class(name)) is type(items):
            return items
        # A set's items may have come back as dicts, and a defaultdict takes its factory first.
        with suppress(TypeError):
            if kind is not None:
                return kind(*items) if hasattr(kind, "_fields") else kind(items)
        self._guesses += 1
        return items

    def _record(self, json: Any, name: list[str], fields: list[list[Any]], unset: list[str]) -> Any:
        kind = self._class(name)
        if kind is None or not is_record(kind):
            return self._unnamed_record(json, fields)
        values, stored, exact = {}, {}, []
        for field, key, shape in fields:
            guesses = self._guesses
            stored[field] = _part(json, key, shape)
            values[field] = self.value(stored[field], shape)
            if self._guesses == guesses:
                exact.append(field)
        if issubclass(kind, msgspec.Struct):
            record = hint_of(kind).from_json(msgspec.json.encode(json))
            for field in exact:
                if field in kind.__struct_fields__:
                    msgspec.structs.force_setattr(record, field, values[field])
            return record
        try:
            record = _validated(kind, values, stored)
        except Exception:
            if kind.__module__ != name[0] or len(exact) < len(values) or not _parses_its_input(kind):
                raise
            record = _checked_by_types(kind, values)
        if kind.__module__ == name[0]:
            _undo_validators(record, {field: values[field] for field in exact})
        if isinstance(record, pydantic.BaseModel):
            record.model_fields_set.difference_update(unset)
        return record

    def _unnamed_record(self, json: Any, fields: list[list[Any]]) -> Any:
        self._guesses += 1
        as_json, self._as_json = self._as_json, True
        for _, key, shape in fields:
            if key is WHOLE:
                json = self.value(json, shape)
            elif not _is_own(shape):
                json[key] = self.value(json[key], shape)
        self._as_json = as_json
        return json


def _is_own(shape: Shape) -> bool:
    return isinstance(shape, list) and shape[0] == "own"


def _part(json: Any, key: Any, shape: Shape) -> Any:
    return shape[1] if _is_own(shape) else json if key is WHOLE else json[key]


def _validated(kind: type, values: dict[str, Any], stored: dict[str, Any]) -> Any:
    if issubclass(kind, pydantic.RootModel):
        return kind.model_validate(values["root"], strict=False)
    validate = hint_of(kind).validate
    try:
        return validate(values, strict=False, by_alias=False, by_name=True)
    except pydantic.ValidationError as error:
        # Their validators may expect what their serializers write.
        failed = {str(fault["loc"][0]) for fault in error.errors() if fault["loc"]} & stored.keys()
        return validate(values | {name: stored[name] for name in failed}, strict=False, by_alias=False, by_name=True)


def _parses_its_input(kind: type) -> bool:
    """Whether a model has validators that take something other than what they give, such as text for a list."""
    if not issubclass(kind, pydantic.BaseModel):
        return False
    declared = kind.__pydantic_decorators__
    modes = [each.info.mode for each in declared.field_validators.values()]
    marks = [mark for field in kind.model_fields.values() for mark in field.metadata]
    return any(mode != "after" for mode in modes) or any(isinstance(mark, _PARSERS) for mark in marks)


def _checked_by_types(kind: Any, values: dict[str, Any]) -> Any:
    """Make a model whose validators cannot take their own output. Its types and constraints are still checked."""
    for name, field in kind.model_fields.items():
        if name in values or field.is_required():
            marks = [mark for mark in field.metadata if not isinstance(mark, _PARSERS)]
            hint: Any = Annotated[field.annotation, *marks] if marks else field.annotation
            Hint(hint).validate(values[name])
    return kind.model_construct(**values)


def _undo_validators(record: Any, values: dict[str, Any]) -> None:
    """These values had been through the validators before they were stored, and must not be changed a second time."""
    computed = (
        {each.name for each in dataclasses.fields(record) if not each.init}
        if hasattr(record, "__dataclass_fields__")
        else ()
    )
    for name, value in values.items():
        now = getattr(record, name, None)
        is_scalar = type(now) is type(value) and not isinstance(value, list | dict | set | frozenset | tuple)
        if (
            now is not value
            and (is_scalar or name in computed)
            and name not in (getattr(record, "model_extra", None) or ())
        ):
            object.__setattr__(record, name, value)
