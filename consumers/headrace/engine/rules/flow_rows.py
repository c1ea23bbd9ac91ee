"""Row events as flows see them: their triggers, `when`, and an input that has the rows' types."""

import re
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import msgspec
from msgspec import Raw

from headrace.engine.rules.functions import ExpressionCall
from headrace.engine.rules.matching import RowListener
from headrace.flows.definition import decode_outline
from headrace.flows.expressions import ExpressionError, can_evaluate, data_for, evaluate_quickly
from headrace.flows.triggers import trigger_of, when_of
from headrace.flows.values import CODEC, kind_of
from headrace.model import payloads
from headrace.model.errors import BadInput, Code
from headrace.model.field_types import with_field_types
from headrace.model.flows import NEEDS_THE_EXTRA
from headrace.model.runs import Failure, failure
from headrace.sdk.triggers import OnRow, OnRowDate


class Lacking(str):
    """Why a `when` had no answer: it reads a field that the row lacks. That is routine, and is no match."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False


# Such as `row.stage == "won" && ...`, with nothing after it that could make a false beginning true.
_NEEDS_TEXT = re.compile(r"""((?:row|before|event)(?:\.\w+)*) *== *(["'])([^"'\\]*)\2(?:\s*&&[^|?]*)?""", re.ASCII)
Verdict = bool | Lacking | Failure


@lru_cache(maxsize=1000)
def listeners_of(name: str, outline: bytes, disabled: bool, dates_since: int) -> tuple[RowListener, ...]:
    """Raises ValueError or TypeError. A disabled flow's dates go on following their rows, for when it is enabled."""
    read, listeners, dates = decode_outline(outline), [], count()
    for position, (kind, options) in enumerate(read.triggers):
        if kind == "row_date" or (kind == "row" and not disabled):
            trigger = _trigger(kind, msgspec.json.encode(options | {"when": None}))
            date = f"{dates_since}/{next(dates)}" if kind == "row_date" else ""
            listeners.append(RowListener(name, position, trigger, (), read.has_lock, date, True, when_of(options)))
    return tuple(listeners)


@lru_cache(maxsize=1000)
def _trigger(kind: str, options: bytes) -> OnRow | OnRowDate:
    """Workspaces' triggers mostly differ in their `when` alone, and share the rest."""
    trigger = trigger_of(kind, msgspec.json.decode(options))
    assert isinstance(trigger, OnRow | OnRowDate)
    return trigger


class FlowChange:
    """One RowChange, decoded once for all the flows that it concerns. Its methods raise BadInput."""

    def __init__(self, change: bytes, field_types: Raw | None = None) -> None:
        """A stored date's change holds its own `field_types`."""
        self._change = change
        self._types = field_types

    @cached_property
    def value(self) -> dict[str, Any]:
        return self._typed(self._decoded[0])

    @cached_property
    def _decoded(self) -> tuple[dict[str, Any], Any]:
        value: dict[str, Any] = payloads.decode(self._change)
        return value, value.pop("field_types", None) if self._types is None else payloads.decode(self._types)

    def _typed(self, value: dict[str, Any]) -> dict[str, Any]:
        types = self._decoded[1]
        for image in ("row", "before") if type(types) is dict else ():
            if image in value:
                value[image] = with_field_types(value[image], types.get(image))
        return value

    @cached_property
    def input(self) -> tuple[bytes, str]:
        if self._types is not None and bytes(self._types) == payloads.NULL:
            return self._change, ""
        data = CODEC.encode(self.value)
        return bytes(data), payloads.types_of(data)

    def ask(self, listener: RowListener, *, here: bool) -> Verdict | ExpressionCall:
        """The verdict of its `when`, or else a call for the sandbox, whose result is for `verdict_of`."""
        if not can_evaluate():
            return _failed(listener, NEEDS_THE_EXTRA)
        try:
            if self._has_other_text(listener.when):
                return False
            # Most answers are no, so only the fields that it reads are given their types.
            texts = [listener.when]
            values = evaluate_quickly(texts, self._typed(data_for(texts, self._decoded[0]))) if here else None
            return ExpressionCall(texts, *self.input) if values is None else _of_value(listener, values[0])
        except ExpressionError as error:
            return verdict_of(listener, error)
        except ValueError as error:
            return _failed(listener, error.message if isinstance(error, BadInput) else str(error))

    def _has_other_text(self, when: str) -> bool:
        """The usual reason for a no, found with no need to compile anything. In CEL, false && an error is false."""
        if (needed := _NEEDS_TEXT.fullmatch(when)) is None:
            return False
        value: Any
        value, types = self._decoded
        for name in needed[1].split("."):
            value = value.get(name) if type(value) is dict else None
            types = types.get(name) if type(types) is dict else None
        return type(value) is str and types is None and value != needed[3]


def verdict_of(listener: RowListener, result: Any) -> Verdict:
    if isinstance(result, Failure):
        return _failed(listener, result.message)
    if not isinstance(result, ExpressionError):
        return _of_value(listener, CODEC.decode(*result)[0])
    if "no field `" not in result.message:
        return _failed(listener, result.message)
    # Only this form names nothing but what the expression spells out. A key that was computed is the row's data.
    return Lacking(result.message if result.message.startswith("`") else "it reads a field that is not there")


def _of_value(listener: RowListener, value: Any) -> Verdict:
    return value if type(value) is bool else _failed(listener, f"it gave {kind_of(value)}, not true or false")


def _failed(listener: RowListener, why: str) -> Failure:
    return failure(Code.TRIGGER_FAILED, f"The `when` of the flow {listener.workflow} failed: {why}")
