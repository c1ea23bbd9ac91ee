"""Evaluating expressions. One that is sure to be quick is evaluated on the spot, and any other in the sandbox."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from headrace.flows import limits
from headrace.flows.values import kind_of

if TYPE_CHECKING:
    from headrace.flows.cel_programs import Program

Scope = Mapping[str, Any]


class ExpressionError(Exception):
    """`index` says which of the expressions erred."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(index, message)
        self.index, self.message = index, message


@cache
def can_evaluate() -> bool:
    """Whether the extra `flows` is installed."""
    return all(map(find_spec, ("cel_expr_python", "httpx", "google"))) and bool(find_spec("google.protobuf"))


def look_up(names: Sequence[str], scope: Scope) -> Any:
    """Raises ValueError."""
    value: Any = scope
    for depth, name in enumerate(names):
        if type(value) is not dict or name not in value:
            what = "has" if type(value) is dict else f"is {kind_of(value)}, and has"
            raise ValueError(f"`{'.'.join(names[:depth])}` {what} no field `{name}`")
        value = value[name]
    return value


def data_for(texts: Iterable[str], scope: Scope) -> dict[str, Any]:
    """As much of the scope as these expressions can read."""
    return dict(_pruned(scope, [names for text in texts for names in _program(text).reads]))


def evaluate_quickly(texts: Sequence[str], scope: Scope) -> list[Any] | None:
    """None if any of them might be slow or large. Raises ExpressionError."""
    from headrace.flows.cel_types import TooMuch

    try:
        return _evaluate(texts, scope, quickly=True)
    except TooMuch:
        return None


def evaluate(texts: Sequence[str], scope: Scope) -> list[Any]:
    """For the sandbox, which bounds its time and memory. Raises ExpressionError."""
    return _evaluate(texts, scope, quickly=False) or []


def _evaluate(texts: Sequence[str], scope: Scope, *, quickly: bool) -> list[Any] | None:
    values = []
    for index, text in enumerate(texts):
        try:
            program = _program(text)
            if quickly and (program.quick_bytes < 0 or index >= limits.QUICK_EXPRESSIONS):
                return None
            data = _pruned(scope, program.reads)
            values.append(program.run(data, program.quick_bytes // len(texts) if quickly else 2**62))
        except ValueError as error:
            raise ExpressionError(index, _with_field(str(error), text, scope)) from None
    return values


def _with_field(message: str, text: str, scope: Scope) -> str:
    """CEL does not say which field it took of null, nor what lacked a field."""
    if "field" in message:
        for names in _program(text).reads:
            try:
                look_up(names, scope)
            except ValueError as error:
                if "no field `" not in message or message.rpartition(" ")[2] == str(error).rpartition(" ")[2]:
                    return str(error)
    return message


def _program(text: str) -> "Program":
    from headrace.flows.cel_programs import program

    return program(text)


def _pruned(value: Any, reads: Sequence[Sequence[str]]) -> Any:
    if type(value) is not dict or () in reads:
        return value
    under: dict[str, list[Sequence[str]]] = {}
    for names in reads:
        under.setdefault(names[0], []).append(names[1:])
    return {name: _pruned(value[name], rest) for name, rest in under.items() if name in value}
