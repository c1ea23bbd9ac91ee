"""A form as a payload. Its fields are all text, so the hook's schema says which stand for something else."""

import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from headrace.model import payloads
from headrace.model.errors import BadInput, Code

FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
_MAX_FIELDS = 1000
_BOOLEANS = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_MAX_REFERENCES = 20

_Schema = dict[str, Any]


def form_payload(body: bytes, content_type: str, schema: str) -> bytes:
    fields: dict[str, list[str]] = {}
    for name, text in fields_of(body, content_type):
        fields.setdefault(name.removesuffix("[]"), []).append(text)
    root = payloads.decode(schema.encode()) if schema else {}
    form = _Form(root)
    records = [each for each in form.choices(root) if "object" in _types([each])]
    # Of a union, the member that the form fills in best.
    record = max(records, key=lambda each: form.fit(each, fields), default={})
    return payloads.encode(form.record(record, fields), "the form")


def fields_of(body: bytes, content_type: str) -> list[tuple[str, str]]:
    try:
        if content_type.lstrip().lower().startswith("multipart/"):
            return _parts(body, content_type)
        return parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MAX_FIELDS)
    except UnicodeDecodeError:
        raise BadInput(Code.INVALID_INPUT, "the form cannot be read: a field is not valid UTF-8") from None
    except ValueError as error:
        raise BadInput(Code.INVALID_INPUT, f"the form cannot be read: {str(error)[:200]}") from None


def _parts(body: bytes, content_type: str) -> list[tuple[str, str]]:
    """Files are left out; they are in the raw body."""
    from python_multipart.multipart import Field, FormParser, parse_options_header

    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise ValueError("its Content-Type names no boundary")
    if body.count(b"--" + boundary) > _MAX_FIELDS + 1:
        raise ValueError(f"it has over {_MAX_FIELDS:,} fields")
    found: list[Field] = []
    ended: list[bool] = []
    parser = FormParser(FORM_TYPES[1], found.append, lambda _: None, lambda: ended.append(True), boundary)
    parser.write(body)
    if not ended:
        raise ValueError("it ends before its last boundary")
    return [((each.field_name or b"").decode(), (each.value or b"").decode()) for each in found]


class _Form:
    def __init__(self, root: _Schema) -> None:
        self._root = root

    def choices(self, schema: Any, depth: int = 0) -> Iterator[_Schema]:
        """The members of a union, or the schema itself, with references followed."""
        if not isinstance(schema, dict) or depth > _MAX_REFERENCES:
            yield {}
        elif "$ref" in schema:
            yield from self.choices(self._root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), depth + 1)
        elif members := schema.get("anyOf") or schema.get("oneOf"):
            for member in members:
                yield from self.choices(member, depth + 1)
        else:
            yield schema

    def fit(self, schema: _Schema, fields: dict[str, list[str]]) -> tuple[bool, bool, int]:
        properties, record = schema.get("properties", {}), self.record(schema, fields)
        constants = {name: _constants(list(self.choices(each))) for name, each in properties.items()}
        is_meant = all(record[name] in values for name, values in constants.items() if values and name in record)
        return is_meant, record.keys() >= set(schema.get("required", ())), len(fields.keys() & properties.keys())

    def record(self, schema: _Schema, fields: dict[str, list[str]]) -> dict[str, Any]:
        properties, required = schema.get("properties", {}), schema.get("required", ())
        record: dict[str, Any] = {}
        for name, texts in fields.items():
            choices = list(self.choices(properties.get(name, schema.get("additionalProperties"))))
            types = _types(choices)
            # An input that was left blank has no value, unless text is wanted.
            if any(texts) or not types or "string" in types - _types([e for e in choices if _needs_content(e)]):
                record[name] = self._value(choices, texts)
            elif name in required and not types & {"null", "boolean", "array"}:
                record[name] = ""
        # A browser sends nothing for a box that is not ticked, or a list from which nothing is chosen.
        for name in (name for name in required if name not in record):
            types = _types(list(self.choices(properties.get(name))))
            empty: dict[str, Any] = {"null": None, "boolean": False, "array": []}
            record |= next(({name: value} for kind, value in empty.items() if kind in types), {})
        return record

    def _value(self, choices: list[_Schema], texts: list[str]) -> Any:
        types = _types(choices)
        if not types:
            return texts[0] if len(texts) == 1 else texts
        if "array" in types and (len(texts) > 1 or types <= {"array", "null"}):
            array = next(each for each in choices if "array" in _types([each]))
            items = [*array.get("prefixItems", ()), *[array.get("items")] * len(texts)]
            return [_scalar(list(self.choices(item)), text) for item, text in zip(items, texts, strict=False)]
        # The last counts, so that a hidden field can give the value of a box that is not ticked.
        return _scalar(choices, texts[-1])


def _scalar(choices: list[_Schema], text: str) -> Any:
    """Text that cannot be converted stays as it is, for the check to name."""
    types, word = _types(choices), text.strip()
    if text in _constants(choices) or "string" in _types([each for each in choices if not _constants([each])]):
        return text
    if types & {"integer", "number"} and _INTEGER.fullmatch(word):
        return int(word)
    if types & {"integer", "number"} and _NUMBER.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    if "boolean" in types and word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    if "object" in types and word.startswith("{"):
        payloads.check_limits(word.encode(), "a field of the form")
        return payloads.decode(word.encode())
    return text


def _needs_content(schema: _Schema) -> bool:
    """Whether its text stands for something else, such as a date or one of a few words."""
    return "format" in schema or "pattern" in schema or "" not in (_constants([schema]) or [""])


def _constants(choices: list[_Schema]) -> list[Any]:
    return [value for each in choices for value in each.get("enum", [each["const"]] if "const" in each else ())]


def _types(choices: list[_Schema]) -> set[str]:
    named = (each["type"] for each in choices if "type" in each)
    listed = {name for each in named for name in ([each] if isinstance(each, str) else each)}
    return listed | {_TYPES.get(type(value), "") for value in _constants(choices)}
