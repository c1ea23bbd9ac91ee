"""CEL's syntax trees, which its library gives only as protocol buffers. It needs the extra `flows`."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
# The fields of `cel.expr.ParsedExpr` that are read here, with their numbers. Others pass through unchanged.
_MESSAGES: dict[str, list[tuple[str, int, str]]] = {
    "Parsed": [("expr", 2, "Expr")],
    "Expr": [
        ("constant", 3, "Constant"),
        ("ident", 4, "Ident"),
        ("select", 5, "Select"),
        ("call", 6, "Call"),
        ("list", 7, "List"),
        ("struct", 8, "Struct"),
        ("loop", 9, "Loop"),
    ],
    "Constant": [("text", 6, "")],
    "Ident": [("name", 1, "")],
    "Select": [("operand", 1, "Expr"), ("field", 2, "")],
    "Call": [("target", 1, "Expr"), ("function", 2, ""), ("arguments", 3, "*Expr")],
    "List": [("elements", 1, "*Expr")],
    "Struct": [("message", 1, ""), ("entries", 2, "*Entry")],
    "Entry": [("key", 3, "Expr"), ("value", 4, "Expr")],
    "Loop": [
        ("variable", 1, ""),
        ("range", 2, "Expr"),
        ("accumulator", 3, ""),
        ("first", 4, "Expr"),
        ("condition", 5, "Expr"),
        ("step", 6, "Expr"),
        ("result", 7, "Expr"),
    ],
    # No part of CEL's: a decimal or an id, for which it has no type.
    "Exact": [("kind", 1, ""), ("text", 2, "")],
}
_PACKAGE = "headrace"
EXACT = f"{_PACKAGE}.Exact"
# Functions of CEL's extensions are written as if they were methods of these.
_NAMESPACES = ("math", "strings", "lists")


def _declare() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="headrace/flows.proto", package=_PACKAGE)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, kind in fields:
            label = _Field.LABEL_REPEATED if kind.startswith("*") else _Field.LABEL_OPTIONAL
            added = message.field.add(name=field, number=number, label=label, type=_Field.TYPE_STRING)
            if kind:
                added.type, added.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind.lstrip('*')}"
    pool = descriptor_pool.Default()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}")) for name in _MESSAGES
    }


_CLASSES = _declare()
Exact = _CLASSES["Exact"]


class Tree:
    """What a parsed expression reads and calls."""

    def __init__(self, serialized: bytes) -> None:
        self._envelope = any_pb2.Any.FromString(serialized)
        self._parsed = _CLASSES["Parsed"].FromString(self._envelope.value)
        # Each is a variable, with the fields under it that are named outright.
        self.reads: dict[tuple[str, ...], None] = {}
        self.calls: list[Any] = []
        self.size = 0
        self.has_loops = self.makes_messages = False
        self._visit(self._parsed.expr, frozenset())

    def renamed(self, functions: dict[str, str]) -> bytes:
        """The same, but calling other functions."""
        for call in self.calls:
            call.function = functions.get(call.function, call.function)
        self._envelope.value = self._parsed.SerializeToString()
        serialized: bytes = self._envelope.SerializeToString()
        return serialized

    def _visit(self, expr: Any, bound: frozenset[str]) -> None:
        self.size += 1
        if names := _names(expr):
            if names[0] not in bound:
                self.reads[names] = None
            return
        if expr.HasField("loop"):
            self.has_loops = True
            self._visit(expr.loop.range, bound)
            bound |= {expr.loop.variable, expr.loop.accumulator}
        self.makes_messages |= bool(expr.struct.message)
        if expr.HasField("call"):
            self.calls.append(expr.call)
        for part in _parts(expr):
            self._visit(part, bound)


def _names(expr: Any) -> tuple[str, ...] | None:
    if expr.HasField("ident"):
        return (expr.ident.name,)
    if expr.HasField("select"):
        return (outer := _names(expr.select.operand)) and (*outer, expr.select.field)
    if expr.call.function == "_[_]" and expr.call.arguments[1].constant.HasField("text"):
        return (outer := _names(expr.call.arguments[0])) and (*outer, expr.call.arguments[1].constant.text)
    return None


def _parts(expr: Any) -> Iterator[Any]:
    if expr.HasField("select"):
        yield expr.select.operand
    if expr.call.HasField("target") and expr.call.target.ident.name not in _NAMESPACES:
        yield expr.call.target
    yield from expr.call.arguments
    yield from expr.list.elements
    for entry in expr.struct.entries:
        yield from (entry.key, entry.value)
    if expr.HasField("loop"):
        yield from (expr.loop.first, expr.loop.condition, expr.loop.step, expr.loop.result)
