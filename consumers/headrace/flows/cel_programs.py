"""Compiled CEL expressions. It needs the extra `flows`, so others import it only when they have an expression."""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_lists, ext_math, ext_strings
from google.protobuf.message import DecodeError

from headrace.flows import limits
from headrace.flows.cel_types import EQUALITIES, Converter, extension, from_cel
from headrace.flows.syntax import Tree

VARIABLES = ("input", "steps", "errors", "error", "run", "item", "index", "previous", "form", "row", "before", "event")
TYPE_NAMES = ("int", "uint", "double", "string", "bytes", "bool", "list", "map", "null_type", "type")
# Beside the operators, the functions whose time and result grow no faster than their arguments.
_LINEAR = re.compile(
    r"\W.*|_\W.*|size|u?int|double|string|bool|type|dyn|decimal|round|sum|timestamp|duration|(start|end)sWith"
    r"|(lower|upper)Ascii|trim|substring|get[A-Z]\w+|abs|ceil|floor"
)
_QUICK_SIZE = 200
# Each operation may copy all that came before it.
_QUICK_WORK = 400_000
_QUICK_BYTES = 32_000
_WRAPPING = re.compile(r"^[A-Z_]+: (ERROR: <input>:\d+:\d+: )?| \[[A-Z_]+\]$| \(in container ''\)")


@cache
def _environment() -> cel.Env:
    extensions = [extension(), ext_strings.ExtStrings(), ext_math.ExtMath(), ext_lists.ExtLists()]
    return cel.NewEnv(variables=dict.fromkeys(VARIABLES, cel.Type.DYN), extensions=extensions)


class Program:
    """Types are checked as it runs, since CEL's checker would refuse `1 < 1.5`. Raises ValueError."""

    __slots__ = ("_compiled", "_exact", "_makes_decimals", "quick_bytes", "reads")

    def __init__(self, text: str) -> None:
        if len(text) > limits.EXPRESSION_CHARACTERS:
            raise ValueError(f"an expression may have {limits.EXPRESSION_CHARACTERS:,} characters")
        try:
            self._compiled = _environment().compile(text, disable_check=True)
            tree = Tree(self._compiled.serialize())
        except RuntimeError as error:
            raise ValueError(_plain_words(str(error))) from None
        except (DecodeError, RecursionError):
            raise ValueError("the expression is nested too deeply") from None
        if tree.makes_messages:
            raise ValueError("a map is written {'key': value}, with no name before it")
        functions = {call.function for call in tree.calls}
        is_linear = all(map(_LINEAR.fullmatch, functions))
        # How much data it may be given in a worker's own process.
        self.quick_bytes = -1
        if is_linear and not tree.has_loops and tree.size <= _QUICK_SIZE:
            self.quick_bytes = min(_QUICK_BYTES, _QUICK_WORK // tree.size**2 * 4)
        self.reads = list(tree.reads)
        self._makes_decimals = "decimal" in functions
        self._exact: cel.Expression | None = self._compiled if functions.isdisjoint(EQUALITIES) else None

    def run(self, data: Mapping[str, Any], room: int) -> Any:
        """Raises TooMuch if the data takes more than `room`, and ValueError if the expression errs."""
        convert = Converter(room)
        try:
            given, compiled = {name: convert(value) for name, value in data.items()}, self._compiled
            if convert.has_exact or self._makes_decimals:
                if self._exact is None:
                    self._exact = _environment().deserialize(Tree(compiled.serialize()).renamed(EQUALITIES))
                compiled = self._exact
            value = compiled.eval(data=given)
            # An error is returned, and its text would count as true.
            if value.type() == cel.Type.ERROR:
                raise RuntimeError(value.plain_value())
            return from_cel(value.plain_value())
        except (RuntimeError, OverflowError, TypeError) as error:
            raise ValueError(_plain_words(str(error))) from None


program = lru_cache(maxsize=10_000)(Program)


def unknown_functions(text: str) -> list[str]:
    try:
        _environment().compile(text)
    except RuntimeError as error:
        variables = {names[0] for names in program(text).reads}
        return [
            name
            for name in re.findall(r"undeclared reference to '([\w.]+)'", str(error))
            if name.partition(".")[0] not in variables
        ]
    return []


def check_constants(text: str) -> None:
    """Raises ValueError for a call such as `duration("3d")`, which could never give a value."""
    for call in Tree(_environment().compile(text, disable_check=True).serialize()).calls:
        converts = call.function in ("duration", "timestamp", "decimal") and len(call.arguments) == 1
        if converts and (constant := call.arguments[0].constant).HasField("text"):
            program(f"{call.function}(input)").run({"input": constant.text}, limits.VALUE_BYTES)


def _plain_words(error: str) -> str:
    message = _WRAPPING.sub("", error.partition("\n")[0])[:300]
    if missing := re.fullmatch(r'Key not found in map : "?(.*?)"?', message):
        return f"there is no field `{missing[1]}`"
    if "to Duration conversion" in message:
        return 'duration() takes text such as "90m" or "72h", and has no days'
    if "to Timestamp conversion" in message:
        return 'timestamp() takes text such as "2030-12-31T09:00:00Z"'
    if "Iteration budget" in message:
        return "its loops make over 10,000 rounds"
    if "SELECT to non-message" in message:
        return "it takes a field of null, or of a value that is not a map"
    message = re.sub(r"_([-+*/%<>=!]+)_\((\S+), (\S+)\)$", r"\2 \1 \3", message)
    return message.replace("No matching overloads found :", "these types do not fit:").replace(
        "headrace.Exact", "decimal"
    )
