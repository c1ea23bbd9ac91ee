"""Writes the wire contract in this directory from Headrace's own message types: `python topics/generate.py`."""

import io
import json
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML

from headrace.flows.schema import SCHEMA
from headrace.model import messages, records, topics
from headrace.model.errors import Code
from headrace.model.payloads import MAX_BYTES, MAX_NAME_BYTES, MAX_NESTING

Schema = dict[str, Any]

KINDS: dict[str, type] = {
    "start": messages.Start,
    "signal": messages.Signal,
    "update": messages.Update,
    "query": messages.Query,
    "cancel": messages.Cancel,
    "resume": messages.Resume,
    "rows": messages.RowMessage,
}
_RUN = {"workspace": "acme", "run_id": "order-17"}
_SHEET = {"workspace": "acme", "worksheet": "orders"}
EXAMPLES: dict[str, dict[str, Schema]] = {
    "start": {
        "smallest": {"workflow": "hello"},
        "order": {"type": "start", **_RUN, "workflow": "fulfil", "input": {"total": 12}},
        "later": {"workflow": "remind", "run_id": "reminder-4", "at": "2030-01-01T09:00:00Z", "deadline": 3600},
    },
    "signal": {"approve": {"type": "signal", **_RUN, "name": "approve", "payload": True, "id": "click-1"}},
    "update": {"add": {"type": "update", "run_id": "cart-3", "name": "add", "payload": "tea", "id": "add-1"}},
    "query": {"total": {"type": "query", "run_id": "cart-3", "name": "total", "id": "ask-1"}},
    "cancel": {"order": {"type": "cancel", **_RUN}},
    "resume": {"order": {"type": "resume", **_RUN, "epoch": 3}},
    "rows": {
        "one": {**_SHEET, "row_id": "17", "event": "updated", "row": {"paid": True}, "before": {}, "id": "e-1"},
        "many": {**_SHEET, "rows": [{"row_id": "18", "event": "created", "row": {"paid": False}}], "id": "e-2"},
    },
}
HEADERS = {
    records.ATTEMPT: "The delivery attempt, a whole number from 1. Absent means 1.",
    records.MESSAGE_ID: "Stands in for a missing `run_id` or `id`, so that a forward or redrive keeps its identity.",
    records.REDIRECT_REASON: "Why the work was moved to a Router topic.",
    records.ORIGIN_TOPIC: "Where a forwarded or dead-lettered record was first read.",
    records.ORIGIN_TIMESTAMP: "The event's own time, in milliseconds since 1970. Absent means the record's timestamp.",
    records.ORDER_TIMESTAMP: "Set by workers: milliseconds that order a triggered run, in place of an earlier time.",
    records.EVENT_ORDER: "On a row event: 16 lower-case hex digits that order the events of one millisecond. Optional.",
    records.ENCRYPTED: "Set by Headrace on a value that it has encrypted: the workspace whose key it is under.",
    records.TRACEPARENT: "The W3C trace context of the producer.",
}
DEAD_LETTER_HEADERS = {
    records.ERROR_CODE: "Why it could not be handled.",
    records.ERROR_MESSAGE: "The cause, in words.",
    records.ORIGIN_PARTITION: "The original's partition.",
    records.ORIGIN_OFFSET: "The original's offset.",
    records.TRUNCATED_FROM: "The original's size, if the topic had no room for all of it.",
    records.WORKSPACE: "The workspace, if it is known.",
    records.RUN_ID: "The run, if it is known.",
    records.WORKFLOW: "On a trigger's dead letter, the one workflow that a redrive fires.",
}
_NAME = {"minLength": 1, "maxLength": MAX_NAME_BYTES}
_ONE_ROW = ("row_id", "event", "row", "before")
_NAMES = ("workspace", "workflow", "worksheet", "run_id", "row_id", "name", "id", "origin")


def _object(kind: type) -> Schema:
    # msgspec cannot describe a default that is raw JSON, so it is shown a twin whose defaults are plain.
    raw = [(field.name, Any, None) for field in msgspec.structs.fields(kind) if isinstance(field.default, msgspec.Raw)]
    twin = msgspec.defstruct(kind.__name__, raw, bases=(kind,), kw_only=True, namespace={"__doc__": kind.__doc__})
    _, definitions = msgspec.json.schema_components([twin])
    schema: Schema = definitions[kind.__name__]
    for name, field in schema["properties"].items():
        if name in _NAMES:
            field |= _NAME | {"description": f"At most {MAX_NAME_BYTES} bytes of UTF-8"}
        elif name == "cause":
            field["items"] |= _NAME
        elif name == "v":
            field["const"] = messages.FORMAT
        elif name in ("row", "before"):
            field["type"] = ["object", "null"]
        elif name == "field_types":
            field["description"] = 'For flows, the types that JSON hides: {"row": {"due": "date", "total": "decimal"}}'
    return schema


def payload_schema(name: str) -> Schema:
    schema = _object(KINDS[name])
    if name == "start":
        schema["required"].remove("type")
    if name == "rows":
        schema["properties"]["rows"] = {"type": ["array", "null"], "items": _object(messages.Row)}
        about = "Rows that exist already, for date triggers alone. `rows` must then be []"
        schema["properties"]["existing"] = schema["properties"]["rows"] | {"description": about}
        schema["if"] = {"required": ["existing"], "properties": {"existing": {"type": "array"}}}
        schema["then"] = {"required": ["rows"], "properties": {"rows": {"type": "array", "maxItems": 0}}}
        text, absent = {"type": "string"}, {"type": "null"}
        schema["oneOf"] = [
            {"required": ["row_id", "event"], "properties": {"row_id": text, "event": text, "rows": absent}},
            {"required": ["rows"], "properties": {"rows": {"type": "array"}, **dict.fromkeys(_ONE_ROW, absent)}},
        ]
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}


def _headers(described: dict[str, str]) -> Schema:
    properties: Schema = {name: {"type": "string", "description": text} for name, text in described.items()}
    properties[records.ATTEMPT]["pattern"] = "^[1-9][0-9]{0,8}$"
    if records.ERROR_CODE in properties:
        properties[records.ERROR_CODE]["examples"] = [code.value for code in Code]
    return {"type": "object", "properties": properties}


def _message(name: str) -> Schema:
    key = "The workspace, worksheet and row" if name == "rows" else "The run id, or any key that should keep order"
    return {
        "name": name,
        "summary": KINDS[name].__doc__,
        "headers": {"$ref": "#/components/schemas/headers"},
        "payload": {"$ref": f"./schemas/{name}.json"},
        "bindings": {"kafka": {"key": {"type": "string", "description": key}}},
        "examples": [{"name": title, "payload": example} for title, example in EXAMPLES[name].items()],
    }


def _carried_by(topic: str) -> list[str]:
    if topic == topics.DEAD_LETTER:
        return ["deadLetter"]
    return ["rows"] if topic in topics.ROW_LANES else [name for name in KINDS if name != "rows"]


def asyncapi() -> Schema:
    operations: Schema = {
        f"read{lane}": {
            "action": "receive",
            "channel": {"$ref": f"#/channels/{lane}"},
            "bindings": {"kafka": {"groupId": {"type": "string", "const": topics.kafka_group(lane, "")}}},
        }
        for lane in topics.LANES
    }
    operations["writeDeadLetter"] = {"action": "send", "channel": {"$ref": f"#/channels/{topics.DEAD_LETTER}"}}
    dead_letter = {
        "name": "deadLetter",
        "summary": "The original key and bytes of what could not be handled.",
        "contentType": "application/octet-stream",
        "headers": _headers(HEADERS | DEAD_LETTER_HEADERS),
    }
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Headrace",
            "version": str(messages.FORMAT),
            "description": (
                f"Messages are UTF-8 JSON of at most {MAX_BYTES:,} bytes, whose values nest at most {MAX_NESTING} deep."
                " Unknown fields are ignored. `kafka.topic_prefix` goes in front of every topic and group."
            ),
        },
        "defaultContentType": "application/json",
        "channels": {
            topic.name: {
                "address": topic.name,
                "description": topic.carries,
                "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in _carried_by(topic.name)},
            }
            for topic in topics.TOPICS
        },
        "operations": operations,
        "components": {
            "messages": {name: _message(name) for name in KINDS} | {"deadLetter": dead_letter},
            "schemas": {"headers": _headers(HEADERS)},
        },
    }


def render() -> dict[str, str]:
    """Each generated file's text, by its path within this directory."""
    document = io.StringIO()
    document.write("# Written by generate.py; do not edit.\n")
    yaml = YAML()
    yaml.width = 1000
    yaml.dump(msgspec.json.decode(msgspec.json.encode(asyncapi())), document)
    files = {"asyncapi.yaml": document.getvalue(), "flow.schema.json": json.dumps(SCHEMA, indent=2) + "\n"}
    for name in KINDS:
        files[f"schemas/{name}.json"] = msgspec.json.format(msgspec.json.encode(payload_schema(name))).decode() + "\n"
        # One line each, so that a console producer sends a file as one record.
        files |= {f"examples/{name}-{title}.json": json.dumps(each) + "\n" for title, each in EXAMPLES[name].items()}
    return files


if __name__ == "__main__":
    for relative, content in render().items():
        path = Path(__file__).parent / relative
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
