"""A type hint as JSON Schema, for a process that must check values and does not have the app's code.

A schema may accept more than its hint, since validators are left out. It must not refuse what only a validator reads.
"""

import warnings
from contextlib import suppress
from typing import Any

import msgspec
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from headrace.sdk.values.hints import Hint


class _Lenient(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """Such a validator may take any value, unless it says what it takes."""
        declared = schema.get("json_schema_input_schema")
        return self.generate_inner(declared) if declared else {}

    def function_wrap_schema(self, schema: Any) -> JsonSchemaValue:
        # Pydantic's own types, such as URLs, are made of these.
        module = getattr(schema["function"]["function"], "__module__", None) or ""
        is_own = module.startswith("pydantic.")
        return super().function_wrap_schema(schema) if is_own else self.function_before_schema(schema)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().decimal_schema(schema)
        members = [each | {"format": "decimal"} if each["type"] == "string" else each for each in found["anyOf"]]
        return found | {"anyOf": members}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema_of(hint: Hint) -> str:
    """Empty for a hint that takes anything, or that no schema can be made of."""
    if not (hint.is_any or hint.is_native):
        with suppress(Exception):
            return msgspec.json.encode(msgspec.json.schema(hint.hint, schema_hook=_of_class)).decode()
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if hint.adapter is not None:
            return msgspec.json.encode(hint.adapter.json_schema(schema_generator=_Lenient)).decode()
    return ""


def _of_class(kind: type) -> dict[str, Any]:
    """For a class that msgspec does not know. It takes an empty schema for none."""
    return {"title": kind.__name__}
