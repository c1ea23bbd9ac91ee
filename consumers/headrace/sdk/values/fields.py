"""The fields of a Pydantic model, a dataclass or a Struct, and where each is in its JSON."""

import dataclasses
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import pydantic

# The key of a field whose JSON is that of the whole.
WHOLE = None


class Field(NamedTuple):
    name: str
    key: str | int | None
    # Its class keeps it out of the JSON on purpose.
    excluded: bool = False
    # It is missing from the JSON when a base class was declared in its class's place.
    may_be_cut: bool = False


@lru_cache(maxsize=1024)
def fields_of(kind: Any) -> list[Field]:
    if issubclass(kind, msgspec.Struct):
        config, names = kind.__struct_config__, kind.__struct_fields__
        first = int(config.tag is not None)
        keys = range(first, first + len(names)) if config.array_like else kind.__struct_encode_fields__
        return list(map(Field, names, keys))
    if issubclass(kind, pydantic.RootModel):
        return [Field("root", WHOLE)]
    if (declared := getattr(kind, "__pydantic_fields__", None)) is not None:
        return [
            Field(name, each.serialization_alias or name, bool(each.exclude or getattr(each, "exclude_if", None)), True)
            for name, each in declared.items()
            if not each.init_var
        ]
    first_base = next(base for base in reversed(kind.__mro__) if dataclasses.is_dataclass(base))
    inherited = first_base.__dataclass_fields__
    return [Field(each.name, each.name, False, each.name not in inherited) for each in dataclasses.fields(kind)]


def values_of(record: Any) -> list[tuple[Field, Any]]:
    """With a model's extra fields, and without any that have no value."""
    missing = msgspec.UNSET
    pairs = [(field, getattr(record, field.name, missing)) for field in fields_of(record.__class__)]
    extra = getattr(record, "__pydantic_extra__", None) or {}
    return [each for each in pairs if each[1] is not missing] + [(Field(name, name), extra[name]) for name in extra]


def writes_itself(kind: type) -> bool:
    """Whether a serializer of its own decides what all of its JSON is."""
    return bool(getattr(getattr(kind, "__pydantic_decorators__", None), "model_serializers", None))
