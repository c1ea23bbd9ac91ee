"""The format of a flow, as a JSON Schema. Editors get the same one, from `topics/`."""

from typing import Any, get_args

from headrace.flows import limits
from headrace.model.journal import OnConflict
from headrace.model.schedules import CatchUp, Overlap
from headrace.sdk.groups import MAX_SIZE
from headrace.sdk.locks import MAX_HOLDERS
from headrace.sdk.triggers import EVENTS

Schema = dict[str, Any]
FIELD_TYPES = ("text", "integer", "number", "decimal", "boolean", "date", "datetime", "choice", "list", "object")
ROW_KINDS = ("get_row", "find_rows", "create_row", "update_row", "upsert_row", "delete_row")
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD")


def _of(kind: str | list[str], title: str, **more: Any) -> Schema:
    """`title` completes "this must be"."""
    return {"type": kind, "title": title, **more}


def _object(needed: str = "", /, **properties: Schema) -> Schema:
    named = {name.removesuffix("_"): schema for name, schema in properties.items()}
    required = {"required": needed.split()} if needed else {}
    return _of(
        "object", f"a map with keys among {', '.join(named)}", properties=named, additionalProperties=False, **required
    )


def _whole(most: int, least: int = 1) -> Schema:
    return _of("integer", f"a whole number from {least} to {most:,}", minimum=least, maximum=most)


def _one_of(choices: tuple[str, ...]) -> Schema:
    return {"enum": list(choices), "title": f"one of {', '.join(choices)}"}


def _map_of(values: Schema, title: str, **more: Any) -> Schema:
    return _of("object", title, additionalProperties=values, **more)


def _list_of(items: Schema, title: str, **more: Any) -> Schema:
    return _of("array", title, items=items, **more)


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


_ANY: Schema = {}
_TEXT = _of("string", "text")
_NAME = _of("string", "a name of 1 to 200 characters", minLength=1, maxLength=200)
_FLAG = _of("boolean", "true or false")
_SCALAR = _of(["string", "number", "boolean"], "text or a number")
_CONDITION = _of(["string", "boolean"], "a CEL expression")
_DURATION = _of(["string", "number"], "a duration such as 30s, 5min, 2h or 3d")
_VALUES = _of(["object", "string"], "a map, or a ${{ }} that gives one")
_STEPS = _ref("steps")
_ROW = {"worksheet": _NAME, "id": _of(["string", "integer"], "a row's id")}

_FIELD = _object(
    "type",
    type=_one_of(FIELD_TYPES),
    required=_FLAG,
    label=_TEXT,
    default=_ANY,
    options=_list_of(_TEXT, "a list of texts", minItems=1),
)
_FIELDS = _map_of(
    _FIELD | {"title": "a field, such as {type: text}"},
    f"a map of up to {limits.FIELDS} fields",
    maxProperties=limits.FIELDS,
)

KINDS: dict[str, Schema] = {
    "set": _ANY,
    "call": _object("step", step=_NAME, input=_ANY),
    "http": _object(
        "url",
        method=_one_of((*METHODS, *map(str.lower, METHODS))) | {"title": f"one of {', '.join(METHODS)}"},
        url=_TEXT,
        query=_VALUES,
        headers=_VALUES,
        json=_ANY,
        form=_VALUES,
        text=_TEXT,
        accept=_list_of(_whole(599, 100), "a list of status codes"),
    ),
    "get_row": _object("worksheet id", **_ROW),
    "find_rows": _object(
        "worksheet",
        worksheet=_NAME,
        where=_of("object", "a map of fields to conditions"),
        order=_of(["string", "array"], "a field such as amount or -amount, or a list of them", items=_TEXT),
        limit=_whole(limits.ROUNDS),
    ),
    "create_row": _object("worksheet set", worksheet=_NAME, set=_of("object", "a map of fields to values")),
    "update_row": _object(
        "worksheet id",
        **_ROW,
        set=_of("object", "a map of fields to values"),
        add=_of("object", "a map of fields to numbers"),
    ),
    "upsert_row": _object(
        "worksheet where",
        worksheet=_NAME,
        where=_of("object", "a map of fields to values", minProperties=1),
        set=_of("object", "a map of fields to values"),
        add=_of("object", "a map of fields to numbers"),
    ),
    "delete_row": _object("worksheet id", **_ROW),
    "switch": _list_of(_object("steps", when=_CONDITION, steps=_STEPS), "a list of cases", minItems=1),
    "parallel": _map_of(
        _STEPS, f"a map of 1 to {limits.CONCURRENCY} branches", minProperties=1, maxProperties=limits.CONCURRENCY
    ),
    "for_each": _object(
        "items steps",
        items=_of(["array", "string"], "a list, or a ${{ }} that gives one"),
        steps=_STEPS,
        concurrency=_whole(limits.CONCURRENCY),
    ),
    "while": _object("when steps", when=_CONDITION, steps=_STEPS, max=_whole(limits.ROUNDS)),
    "sleep": _object("until", until=_TEXT) | _of(["string", "number", "object"], "a duration, or {until: TIME}"),
    "form": _object("title", title=_TEXT, fields=_FIELDS, assignee=_TEXT, notify=_STEPS, timeout=_DURATION),
    "flow": _object("name", name=_NAME, input=_ANY, wait=_FLAG),
    "stop": _object(result=_ANY, error=_TEXT) | {"type": ["object", "null"]},
}
_STEP = _object(
    id=_of("string", "a name of letters, digits and _", pattern="^[A-Za-z_][A-Za-z0-9_]*$", maxLength=64),
    if_=_CONDITION,
    retry=_object(
        max_attempts=_whole(limits.ATTEMPTS),
        delay=_DURATION,
        backoff=_of("number", "a number from 1 to 100", minimum=1, maximum=100),
        max_delay=_DURATION,
    ),
    timeout=_DURATION,
    continue_on_error=_FLAG,
    **KINDS,
) | {"title": "a step, such as {set: 1}"}

TRIGGERS: dict[str, Schema] = {
    "row": _object(
        "worksheet",
        worksheet=_NAME,
        events=_list_of(_one_of(EVENTS), f"a list of some of {', '.join(EVENTS)}", minItems=1),
        fields=_list_of(_NAME, "a list of fields"),
        when=_CONDITION,
    ),
    "row_date": _object(
        "worksheet field", worksheet=_NAME, field=_NAME, offset=_DURATION, at=_TEXT, tz=_TEXT, when=_CONDITION
    ),
    "cron": _object(
        "expression",
        expression=_TEXT,
        tz=_TEXT,
        input=_ANY,
        overlap=_one_of(get_args(Overlap)),
        catch_up=_one_of(get_args(CatchUp)),
    )
    | _of(["string", "object"], "a cron expression, or a map with `expression`"),
    "webhook": _object() | _of(["object", "null"], "{}"),
}
_TRIGGER = _object(**TRIGGERS) | {"minProperties": 1, "maxProperties": 1, "title": f"one of {', '.join(TRIGGERS)}"}

SCHEMA: Schema = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    **_object(
        "name steps",
        name=_of(
            "string",
            "a name of up to 100 letters, digits, dots, hyphens and _",
            pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$",
        ),
        description=_of("string", "text of up to 2,000 characters", maxLength=2000),
        input=_FIELDS,
        trigger=_TRIGGER
        | _of(
            ["object", "array"],
            f"one of {', '.join(TRIGGERS)}, as in {{webhook: {{}}}}, or a list of up to {limits.TRIGGERS} such maps",
        )
        | {"items": _TRIGGER, "maxItems": limits.TRIGGERS},
        lock=_object(
            key=_SCALAR, on_conflict=_one_of(get_args(OnConflict)), limit=_whole(MAX_HOLDERS), max_hold=_DURATION
        ),
        rate=_of("string", "a rate such as 10/s or 100/min"),
        debounce=_object(key=_SCALAR, period=_DURATION, max_wait=_DURATION),
        batch=_object(key=_SCALAR, max_size=_whole(MAX_SIZE), max_wait=_DURATION),
        deadline=_DURATION,
        tags=_map_of(_SCALAR, "a map of up to 16 tags", maxProperties=16),
        steps=_STEPS,
        on_failure=_STEPS,
        result=_ANY,
    ),
    "title": "a flow, with a `name` and `steps`",
    "$defs": {"steps": _list_of(_ref("step"), "a list of steps"), "step": _STEP},
}
