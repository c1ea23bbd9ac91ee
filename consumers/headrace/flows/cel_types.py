"""Flows' values in CEL, and the operators that it lacks for them. It needs the extra `flows`."""

import math
import operator
from collections.abc import Callable
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal, DecimalException
from itertools import product
from typing import Any
from uuid import UUID

from bson import Binary, Decimal128, ObjectId
from cel_expr_python import cel
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from headrace.flows.syntax import EXACT, Exact
from headrace.flows.values import as_moment, as_text

# CEL's own equality cannot be extended, so an expression that meets a decimal or an id calls these in its place.
EQUALITIES = {"_==_": "equals", "_!=_": "differs", "@in": "is_among"}
_AS_THEY_ARE = frozenset((type(None), bool, int, float))
_KINDS: dict[str, Callable[[str], Any]] = {"Decimal": Decimal, "ObjectId": ObjectId, "UUID": UUID}
# As Decimal128.
_MONEY = Context(prec=34, Emax=6144, Emin=-6143)
_Type = cel.Type
_EXACT, _NUMBERS = _Type(EXACT), (_Type.INT, _Type.DOUBLE)


class TooMuch(Exception):
    """The data is more than the conversion was allowed."""


class Converter:
    """Makes values into CEL's, and counts their size meanwhile."""

    __slots__ = ("has_exact", "room")

    def __init__(self, room: int) -> None:
        self.room = room
        self.has_exact = False

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        self.room -= len(value) + 8 if kind is str or kind is bytes else 32
        if self.room < 0:
            raise TooMuch
        if kind is str or kind in _AS_THEY_ARE:
            return self(Decimal(value)) if kind is int and not -(2**63) <= value < 2**63 else value
        if kind is dict:
            self.room -= sum(map(len, value))
            return {key: self(item) for key, item in value.items()}
        if kind is list:
            return list(map(self, value))
        return self._rare(value)

    def _rare(self, value: Any) -> Any:
        if isinstance(value, Decimal128):
            value = value.to_decimal()
        elif isinstance(value, Binary) and value.subtype == 4 and len(value) == 16:
            value = value.as_uuid()
        if isinstance(value, Decimal | ObjectId | UUID):
            self.has_exact = True
            return _exact(value)
        if isinstance(value, date):
            (moment := Timestamp()).FromDatetime(as_moment(value))
            return moment
        if isinstance(value, timedelta):
            (duration := Duration()).FromTimedelta(value)
            return duration
        return int(value) if isinstance(value, int) else bytes(value) if isinstance(value, bytes) else as_text(value)


def from_cel(value: Any) -> Any:
    """Raises ValueError. CEL's maps have no order, so their keys are sorted."""
    kind = type(value)
    if kind is dict:
        return dict(sorted(((as_text(key), from_cel(item)) for key, item in value.items()), key=operator.itemgetter(0)))
    if kind is list:
        return list(map(from_cel, value))
    if kind is float and not math.isfinite(value):
        raise ValueError("it gave a number that is not finite, as a division by zero does")
    if kind is Exact:
        return _KINDS[value.kind](value.text)
    return value.name() if kind is _Type else bytes(value) if kind is bytearray else value


def _exact(value: Decimal | ObjectId | UUID) -> Any:
    return Exact(kind=type(value).__name__, text=str(value))


def _decimal(value: Any) -> Decimal:
    """A double counts as it is written, so 1.19 is exactly that."""
    if type(value) is Exact and value.kind != "Decimal":
        raise ValueError("an id is not a number")
    try:
        number = _MONEY.create_decimal(value.text if type(value) is Exact else str(value).strip())
    except DecimalException:
        number = Decimal("NaN")
    if not number.is_finite():
        raise ValueError("this is not a decimal number")
    return number


def _arithmetic(operation: Callable[[Decimal, Decimal], Decimal]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        try:
            return _exact(operation(_decimal(left), _decimal(right)))
        except DecimalException:
            raise ValueError("division by zero, or a number that is too large") from None

    return apply


def _round(value: Any, places: int = 0) -> Any:
    rounded = _decimal(value).quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, _MONEY)
    return _exact(rounded) if type(value) is Exact else float(rounded) if type(value) is float else int(rounded)


def _equals(left: Any, right: Any) -> bool:
    if type(left) is list and type(right) is list:
        return len(left) == len(right) and all(map(_equals, left, right))
    if type(left) is dict and type(right) is dict:
        return left.keys() == right.keys() and all(_equals(item, right[key]) for key, item in left.items())
    if type(right) is Exact:
        left, right = right, left
    if type(left) is not Exact:
        return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)
    if left.kind != "Decimal":
        return bool(left.text == (right.text if type(right) is Exact else right))
    is_number = type(right) in (int, float) or (type(right) is Exact and right.kind == "Decimal")
    return is_number and _decimal(left) == _decimal(right)


def _is_among(item: Any, items: Any) -> bool:
    if type(items) not in (list, dict):
        raise ValueError("`in` needs a list or a map")
    return any(_equals(item, each) for each in items)


def _text(value: Any) -> str:
    return as_text(from_cel(value))


def extension() -> cel.CelExtension:
    overloads: dict[str, list[cel.Overload]] = {}

    def add(name: str, result: cel.Type, parameters: tuple[cel.Type, ...], function: Callable[..., Any]) -> None:
        its = overloads.setdefault(name, [])
        its.append(cel.Overload(f"headrace {name} {len(its)}", result, parameters, False, function))

    def on(convert: Callable[[Any], Any], operation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: operation(*map(convert, operands))

    with_exact = [pair for pair in product((*_NUMBERS, _EXACT), repeat=2) if _EXACT in pair]
    for sign, plain, exact in (
        ("+", operator.add, _MONEY.add),
        ("-", operator.sub, _MONEY.subtract),
        ("*", operator.mul, _MONEY.multiply),
        ("/", operator.truediv, _MONEY.divide),
    ):
        for pair in (_NUMBERS, _NUMBERS[::-1]):
            add(f"_{sign}_", _Type.DOUBLE, pair, plain)
        for pair in with_exact:
            add(f"_{sign}_", _EXACT, pair, _arithmetic(exact))
    for sign, compare in (("<", operator.lt), ("<=", operator.le), (">", operator.gt), (">=", operator.ge)):
        for pair in with_exact:
            add(f"_{sign}_", _Type.BOOL, pair, on(_decimal, compare))
        for pair in ((_Type.TIMESTAMP, _Type.STRING), (_Type.STRING, _Type.TIMESTAMP)):
            add(f"_{sign}_", _Type.BOOL, pair, on(as_moment, compare))
    add("-_", _EXACT, (_EXACT,), lambda value: _exact(-_decimal(value)))
    add("string", _Type.STRING, (_EXACT,), _text)
    add("double", _Type.DOUBLE, (_EXACT,), on(_decimal, float))
    add("int", _Type.INT, (_EXACT,), on(_decimal, int))
    for kind in (*_NUMBERS, _EXACT, _Type.STRING):
        add("decimal", _EXACT, (kind,), on(_decimal, _exact))
    for kind in (*_NUMBERS, _EXACT):
        add("round", kind, (kind,), _round)
        add("round", kind, (kind, _Type.INT), _round)
    add("sum", _Type.DYN, (_Type.LIST,), _sum)
    any_two = (_Type.DYN, _Type.DYN)
    add("equals", _Type.BOOL, any_two, _equals)
    add("differs", _Type.BOOL, any_two, lambda left, right: not _equals(left, right))
    add("is_among", _Type.BOOL, any_two, _is_among)
    return cel.CelExtension("headrace", [cel.FunctionDecl(name, its) for name, its in overloads.items()])


def _sum(items: list[Any]) -> Any:
    if not all(type(each) in (int, float, Exact) for each in items):
        raise ValueError("sum needs a list of numbers")
    if Exact not in map(type, items):
        return sum(items)
    total = Decimal(0)
    for each in items:
        total = _MONEY.add(total, _decimal(each))
    return _exact(total)
